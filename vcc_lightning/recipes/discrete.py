"""What each step of a run on a lexicon does to an ensemble, and when a member is finished.

The recipe knows the lexicons and the teacher's best response. It is never given the exact plans.
"""

from dataclasses import dataclass

import torch
from torch import Tensor, nn

from vcc_lightning.agents.ensemble import ROLES, Ensemble, Role
from vcc_lightning.exact.alternation import Game, largest_rise
from vcc_lightning.exact.layout import finite_part
from vcc_lightning.objective import entropy
from vcc_lightning.ranks import Ranks
from vcc_lightning.recipes.least_squares import OutputLayer
from vcc_lightning.recipes.phases import Phase

# Joint minimisation stops a member here. From ε = 1 up no pair has a cc below 0.
SOLVED_CC = 1e-6
_PATIENCE = 10
_OTHER: dict[Role, Role] = {"teacher": "learner", "learner": "teacher"}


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

    def __init__(self, ensemble: Ensemble, game: Game, *, may_solve: tuple[Role, ...]) -> None:
        super().__init__()
        # In a tuple, so that it is saved only where it belongs.
        self._ensemble = (ensemble,)
        self._teaching, layout = game.teaching, game.teaching.layout
        self._resolution = _RESOLUTIONS[next(ensemble.parameters()).dtype]
        log_start = layout.unpack(layout.columns.normalise(game.log_lexicon)[0], -torch.inf)
        self.register_buffer("log_start", log_start, persistent=False)
        self.register_buffer("stopped_at", torch.zeros(len(log_start), dtype=torch.long))
        self.register_buffer("lowest_rise", torch.full((len(log_start),), torch.inf, dtype=torch.float64))
        self.register_buffer("waited", torch.zeros_like(self.stopped_at))
        self.register_buffer("scales", torch.zeros_like(self._teaching.log_data_prior))
        self._solvable, self._is_resumed = may_solve, False
        self._layers: dict[Role, OutputLayer] = {}
        self._resting: dict[Role, Tensor] = {}  # the tables of networks that have not moved since

    @property
    def ensemble(self) -> Ensemble:
        return self._ensemble[0]

    @property
    def active(self) -> Tensor:
        return self.stopped_at == 0

    def prepare(self, ranks: Ranks) -> tuple[Role, ...]:
        """Once the weights are in place: the agents whose phases are solved. A resume keeps the run's own choice."""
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

    @torch.no_grad()
    def solve(self, phase: Phase, *, faces_lexicon: bool) -> Tensor:
        """Write an agent's best response to the other network's table. Returns each member's loss."""
        with self.ensemble.full_precision():
            if phase.aim == "pretraining":
                self._write("teacher", self.log_start)
            elif phase.aim == "learner":
                log_teacher = self.log_start if faces_lexicon else self._rested("teacher")
                log_learner = self._teaching.learn(self._entries(log_teacher), self._entries(self._rested("learner")))
                self._write("learner", self._whole(log_learner))
            else:
                self._solve_teacher(phase)
            return self.ensemble.terms(*map(self._rested, ROLES)).loss

    def loss(self, phase: Phase, step: int, *, faces_lexicon: bool) -> Tensor:
        """What each member's gradient step minimises, [B]. A member that is finished contributes no gradient."""
        losses = self._losses(phase, step, faces_lexicon)
        return torch.where(self.active, losses, losses.detach())

    def _losses(self, phase: Phase, step: int, faces_lexicon: bool) -> Tensor:
        ensemble = self.ensemble
        if phase.aim == "joint":
            self._resting.clear()
            terms = ensemble.terms(*map(ensemble.table, ROLES))
            if ensemble.epsilon >= 1:
                # The rule is about the tables that are reported.
                is_mixed = torch.is_autocast_enabled(ensemble.network_device.type)
                judged = ensemble.terms(*ensemble.tables()) if is_mixed else terms
                self._stop(judged.cc(entropy(ensemble.log_hypothesis_prior)) < SOLVED_CC, step)
            return terms.loss
        role: Role = "learner" if phase.aim == "learner" else "teacher"
        self._resting.pop(role, None)
        table = ensemble.table(role)
        if phase.aim == "pretraining":
            return -((self.log_start + ensemble.log_hypothesis_prior).exp() * finite_part(table)).sum((1, 2))
        other = self.log_start if role == "learner" and faces_lexicon else self._rested(_OTHER[role])
        return ensemble.terms(*((table, other) if role == "teacher" else (other, table))).loss

    def _solve_teacher(self, phase: Phase) -> None:
        start = self.scales.cpu() if phase.round > 1 else None
        found = self._teaching.respond(self._entries(self._rested("learner")), start=start, tie=self._resolution.tie)
        self.scales.copy_(found.scales)
        before = self._rested("teacher")
        self._write("teacher", self._whole(found.log_teacher))
        if len(self._layers) == len(ROLES) and phase.round > 1:
            rise = largest_rise(before, self._rested("teacher")).maximum(found.residual.to(before))
            self.waited.add_(1).masked_fill_(rise < self.lowest_rise, 0)
            self.lowest_rise.clamp_max_(rise)
            is_noise = (rise <= self._resolution.noise) & (self.waited > _PATIENCE)
            self._stop((rise <= self._resolution.still) | is_noise, phase.start + 1)

    def _stop(self, finished: Tensor, steps: int) -> None:
        self.stopped_at.masked_fill_(finished & self.active, max(steps, 1))

    def _write(self, role: Role, table: Tensor) -> None:
        wanted, where = table.clamp_min(self._resolution.floor), self.ensemble.support & self.active[:, None, None]
        logits = self._layers[role].write(*((wanted, where) if role == "teacher" else (wanted.mT, where.mT)))
        self._resting[role] = self.ensemble.table(role, logits)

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
        return self._teaching.layout.unpack(entries, -torch.inf).to(self.log_start.device)
