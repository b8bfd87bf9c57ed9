"""What each step of a run on a lexicon does to an ensemble, and when a member is finished.

The recipe knows the lexicons and the teacher's best response. It is never given the exact plans.
"""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from vcc_lightning.agents.base import ROLES, Role, partner_of
from vcc_lightning.agents.ensemble import Ensemble
from vcc_lightning.exact.alternation import largest_rise
from vcc_lightning.exact.equation import TOLERANCE
from vcc_lightning.exact.layout import finite_part
from vcc_lightning.objective import Terms, entropy
from vcc_lightning.ranks import Ranks
from vcc_lightning.recipes.least_squares import OutputLayer
from vcc_lightning.recipes.phases import Phase
from vcc_lightning.solver.api import game_of
from vcc_lightning.solver.problem import Problem

# Joint minimisation stops a member here. From ε = 1 up no pair has a cc below 0.
SOLVED_CC = 1e-6
_PATIENCE = 10


@dataclass(frozen=True)
class _Resolution:
    """What least squares can hold in a precision."""

    floor: float  # the lowest log-probability: below ε = 1 they fall without end, and would take the digits along
    still: float  # a round that raises no log-probability by more has changed nothing
    noise: float  # a rise that is this small, and has stopped falling, is rounding
    tie: float  # for the hard teacher


_RESOLUTIONS = {
    torch.float64: _Resolution(floor=-1000, still=1e-14, noise=1e-9, tie=1e-9),
    torch.float32: _Resolution(floor=-50, still=1e-7, noise=1e-4, tie=1e-4),
}


class DiscreteRecipe(nn.Module):
    """A module, so that each member's progress is saved in checkpoints."""

    log_start: Tensor
    stopped_at: Tensor  # the number of steps that each member took, and 0 while it goes on
    lowest_rise: Tensor
    waited: Tensor
    scales: Tensor

    def __init__(self, ensemble: Ensemble, *, may_solve: tuple[Role, ...]) -> None:
        super().__init__()
        # In a tuple, so that it is saved only where it belongs.
        self._ensemble = (ensemble,)
        members, data = len(ensemble), len(ensemble.log_data_prior)
        self.register_buffer("log_start", None, persistent=False)
        self.register_buffer("stopped_at", torch.zeros(members, dtype=torch.long))
        self.register_buffer("lowest_rise", torch.full((members,), torch.inf, dtype=torch.float64))
        self.register_buffer("waited", torch.zeros_like(self.stopped_at))
        self.register_buffer("scales", torch.zeros(members, data, dtype=torch.float64))
        self.is_steady = True  # whether ε and δ are those of the step before. No member finishes unless they are
        self._solvable, self._is_resumed = may_solve, False
        self._layers: dict[Role, OutputLayer] = {}
        self._resting: dict[Role, Tensor] = {}  # the tables of networks that have not moved since

    @property
    def ensemble(self) -> Ensemble:
        return self._ensemble[0]

    @property
    def active(self) -> Tensor:
        return self.stopped_at == 0

    def prepare(self, lexicons: Tensor, priors: dict[str, Any], ranks: Ranks) -> tuple[Role, ...]:
        """Once the weights are in place, take the members' `lexicons` [B, K, N].

        Returns the agents whose phases are solved. A resume keeps the run's own choice.
        """
        self._lexicons, self._priors = lexicons, priors
        self._resolution = _RESOLUTIONS[next(self.ensemble.parameters()).dtype]
        log_lexicon, layout = self._pose(), self._teaching.layout
        self.log_start = self._whole(layout.columns.normalise(log_lexicon)[0])
        self._layers, self._resting = {}, {}
        for role in self._solvable:
            layer = OutputLayer.of(self.ensemble.stack(role))
            # All members follow one schedule, whichever rank has them.
            if not ranks.any(layer is None) and layer:
                self._layers[role] = layer
        if not self._is_resumed:
            self._solvable = tuple(self._layers)
        return self._solvable

    def get_extra_state(self) -> list[Role]:
        return list(self._solvable)

    def set_extra_state(self, state: list[Role]) -> None:
        self._solvable, self._is_resumed = tuple(state), True

    def follow_objective(self) -> None:
        """After a change of ε or δ, under which no member is known to be finished."""
        self._pose()
        self.stopped_at.zero_()
        self.waited.zero_()
        self.lowest_rise.fill_(torch.inf)

    @torch.no_grad()
    def solve(self, phase: Phase, *, faces_lexicon: bool) -> None:
        """Write an agent's best response to the other network's table."""
        if phase.aim == "pretraining":
            self._write("teacher", self.log_start)
        elif phase.aim == "learner":
            log_teacher = self.log_start if faces_lexicon else self._rested("teacher")
            log_learner = self._teaching.learn(self._entries(log_teacher), self._entries(self._rested("learner")))
            self._write("learner", self._whole(log_learner))
            if not phase.round:
                self._stop(self.active, phase.start + 1)
        else:
            self._solve_teacher(phase)

    def pretraining_loss(self) -> Tensor:
        """The cross-entropy from the lexicon's teacher to each member's, [B]."""
        wanted = (self.log_start + self.ensemble.log_hypothesis_prior).exp()
        return -(wanted * finite_part(self._moving("teacher"))).sum((1, 2))

    def tables(self, phase: Phase, *, faces_lexicon: bool) -> tuple[Tensor, Tensor]:
        """log q(d|h) and log p(h|d), [B, K, N]. Only an agent that takes a gradient step has a gradient."""
        if phase.solved:
            return self._rested("teacher"), self._rested("learner")
        if phase.aim == "joint":
            return self._moving("teacher"), self._moving("learner")
        role: Role = "learner" if phase.aim == "learner" else "teacher"
        table = self._moving(role)
        other = self.log_start if role == "learner" and faces_lexicon else self._rested(partner_of(role))
        return (table, other) if role == "teacher" else (other, table)

    def total(self, losses: Tensor) -> Tensor:
        """A sum, so that each member's gradient is the one that it would have alone. A finished one has none."""
        total = torch.where(self.active, losses, losses.detach()).sum()
        # After a solved phase nothing has a gradient, and the optimiser's step is empty.
        return total if total.requires_grad else total.requires_grad_()

    def stop_solved_members(self, terms: Terms, step: int) -> None:
        """Joint minimisation's rule, given the `terms` that the step starts from."""
        ensemble = self.ensemble
        if ensemble.objective.epsilon >= 1:
            # The rule is about the tables that are reported.
            is_mixed = torch.is_autocast_enabled(ensemble.network_device.type)
            judged = ensemble.terms(*ensemble.tables()) if is_mixed else terms
            self._stop(judged.cc(entropy(ensemble.log_hypothesis_prior)) < SOLVED_CC, step)

    def _pose(self) -> Tensor:
        """State the teacher's exact problem under the present ε and δ. Returns the log-lexicons' entries."""
        game, _ = game_of(Problem.of("lexicon", self._lexicons, self._priors, self.ensemble.objective.as_dict()))
        self._teaching = game.teaching
        return game.log_lexicon

    def _solve_teacher(self, phase: Phase) -> None:
        start = self.scales.cpu() if phase.round > 1 else None
        found = self._teaching.respond(self._entries(self._rested("learner")), start=start, tie=self._resolution.tie)
        self.scales.copy_(found.scales)
        before = self._rested("teacher")
        self._write("teacher", self._whole(found.log_teacher))
        if not phase.round:
            self._stop((found.residual <= TOLERANCE).to(self.active), phase.start + 1)
        elif len(self._layers) == len(ROLES) and phase.round > 1:
            rise = largest_rise(before, self._rested("teacher")).maximum(found.residual.to(before))
            self.waited.add_(1).masked_fill_(rise < self.lowest_rise, 0)
            self.lowest_rise.clamp_max_(rise)
            is_noise = (rise <= self._resolution.noise) & (self.waited > _PATIENCE)
            self._stop((rise <= self._resolution.still) | is_noise, phase.start + 1)

    def _stop(self, finished: Tensor, steps: int) -> None:
        if self.is_steady:
            self.stopped_at.masked_fill_(finished & self.active, max(steps, 1))

    def _write(self, role: Role, table: Tensor) -> None:
        wanted, where = table.clamp_min(self._resolution.floor), self.ensemble.support & self.active[:, None, None]
        logits = self._layers[role].write(*((wanted, where) if role == "teacher" else (wanted.mT, where.mT)))
        self._resting[role] = self.ensemble.table(role, logits)

    def _moving(self, role: Role) -> Tensor:
        self._resting.pop(role, None)
        return self.ensemble.table(role)

    @torch.no_grad()
    def _rested(self, role: Role) -> Tensor:
        if role not in self._resting:
            with self.ensemble.full_precision():
                self._resting[role] = self.ensemble.table(role)
        return self._resting[role]

    def _entries(self, table: Tensor) -> Tensor:
        """For the exact step, to which an entry on the floor is a zero.

        That step stays on the CPU: it branches on its own results, and a GPU's sparse sums differ from run to run.
        """
        return self._teaching.layout.pack(table.masked_fill(table < self._resolution.floor + 1, -torch.inf).cpu())

    def _whole(self, entries: Tensor) -> Tensor:
        return self._teaching.layout.unpack(entries, -torch.inf).to(self.scales.device)
