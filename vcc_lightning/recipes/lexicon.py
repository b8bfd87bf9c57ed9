"""Training an ensemble on a lexicon: phases that least squares solves, and the rules that finish a member.

The recipe knows the lexicons and the best responses. It is never given the exact plans.
"""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from vcc_lightning._utils.distributed import Ranks
from vcc_lightning._utils.float64 import KeepsFloat64, to_float64
from vcc_lightning.agents.base import ROLES, Role, partner_of
from vcc_lightning.agents.ensemble import Ensemble, StackedAgent
from vcc_lightning.exact.alternation import max_log_increase
from vcc_lightning.exact.layout import neginf_to_zero
from vcc_lightning.exact.problem import SolverInput, alternation_of
from vcc_lightning.exact.scaling import TOLERANCE
from vcc_lightning.objective import Terms, entropy
from vcc_lightning.recipes.phases import Phase

# Joint minimisation stops a member here. From ε = 1 up no pair has a cc below 0.
SOLVED_CC = 1e-6
_PATIENCE = 10


@dataclass(frozen=True)
class _Tolerances:
    """The smallest differences that least squares can resolve in one precision."""

    floor: float  # the lowest log-probability: below ε = 1 they fall without end, and would take the digits along
    unchanged: float  # a round that raises no log-probability by more has changed nothing
    noise: float  # a rise that is this small, and has stopped falling, is rounding
    tie: float  # for the hard teacher


_TOLERANCES = {
    torch.float64: _Tolerances(floor=-1000, unchanged=1e-14, noise=1e-9, tie=1e-9),
    torch.float32: _Tolerances(floor=-50, unchanged=1e-7, noise=1e-4, tie=1e-4),
}


class LexiconRecipe(nn.Module, KeepsFloat64):
    """Solves phases and tracks each member's progress. It is a module, so that checkpoints hold that progress."""

    log_start: Tensor
    stopped_at: Tensor  # the number of steps that each member took, and 0 while it goes on
    lowest_rise: Tensor
    waited: Tensor
    scales: Tensor

    def __init__(self, ensemble: Ensemble, *, may_solve: tuple[Role, ...]) -> None:
        super().__init__()
        # In a tuple, so that the ensemble is saved only where it belongs.
        self._ensemble = (ensemble,)
        members, data = len(ensemble), len(ensemble.log_data_prior)
        self.register_buffer("log_start", None, persistent=False)
        self.register_buffer("stopped_at", torch.zeros(members, dtype=torch.long))
        self.register_buffer("lowest_rise", torch.full((members,), torch.inf, dtype=torch.float64))
        self.register_buffer("waited", torch.zeros_like(self.stopped_at))
        self.register_buffer("scales", torch.zeros(members, data, dtype=torch.float64))
        self.is_steady = True  # whether ε and δ are those of the step before. No member finishes unless they are
        self.latest_objective = ensemble.objective.as_dict()
        self.kept_objective = True  # whether ε and δ have been the same at every step
        self.starts_from_lexicon = True  # and not from agents that were trained before
        self.is_reported = False  # whether the latest batch ended a step whose metrics were logged
        self.first_optimizer_state: dict[Tensor, Any] = {}
        self._solvable, self._is_resumed = may_solve, False
        self._layers: dict[Role, LastLayerSolver] = {}
        self._cache: dict[Role, Tensor] = {}  # the tables of networks that have not moved since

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
        self._tolerances = _TOLERANCES[next(self.ensemble.parameters()).dtype]
        log_lexicon, layout = self._update_problem(), self._teacher_problem.layout
        self.log_start = self._unpack(layout.columns.normalise(log_lexicon)[0])
        self._layers, self._cache = {}, {}
        for role in self._solvable:
            layer = LastLayerSolver.of(self.ensemble.stacked(role))
            # All members follow one schedule, whichever rank has them.
            if not ranks.all_reduce_any(layer is None) and layer:
                self._layers[role] = layer
        if not self._is_resumed:
            self._solvable = tuple(self._layers)
        return self._solvable

    def get_extra_state(self) -> list[Role]:
        return list(self._solvable)

    def set_extra_state(self, state: list[Role]) -> None:
        self._solvable, self._is_resumed = tuple(state), True

    def follow_objective(self) -> None:
        """If ε or δ has changed, restate the teacher's problem, and mark every member as unfinished."""
        self.is_steady = self.latest_objective == self.ensemble.objective.as_dict()
        if self.is_steady:
            return
        self.latest_objective, self.kept_objective = self.ensemble.objective.as_dict(), False
        self._update_problem()
        self.stopped_at.zero_()
        self.waited.zero_()
        self.lowest_rise.fill_(torch.inf)

    @torch.no_grad()
    def solve(self, phase: Phase, *, faces_lexicon: bool) -> None:
        """Solve `phase` by least squares: set its agent to the best response to the other network."""
        if phase.kind == "pretraining":
            self._write("teacher", self.log_start)
        elif phase.kind == "learner":
            log_teacher = self.log_start if faces_lexicon else self._detached("teacher")
            log_learner = self._teacher_problem.best_learner(
                self._pack(log_teacher), self._pack(self._detached("learner"))
            )
            self._write("learner", self._unpack(log_learner))
            if not phase.round:
                self._stop(self.active, phase.start + 1)
        else:
            self._solve_teacher(phase)

    def pretraining_loss(self) -> Tensor:
        """The cross-entropy from the lexicon's teacher to each member's, [B]."""
        wanted = (self.log_start + self.ensemble.log_hypothesis_prior).exp()
        return -(wanted * neginf_to_zero(self._with_gradient("teacher"))).sum((1, 2))

    def log_probs(self, phase: Phase, *, faces_lexicon: bool) -> tuple[Tensor, Tensor]:
        """log q(d|h) and log p(h|d), [B, K, N]. Only an agent that takes a gradient step has a gradient."""
        if phase.solved:
            return self._detached("teacher"), self._detached("learner")
        if phase.kind == "joint":
            return self._with_gradient("teacher"), self._with_gradient("learner")
        role: Role = "learner" if phase.kind == "learner" else "teacher"
        log_prob = self._with_gradient(role)
        other = self.log_start if role == "learner" and faces_lexicon else self._detached(partner_of(role))
        return (log_prob, other) if role == "teacher" else (other, log_prob)

    def total(self, losses: Tensor) -> Tensor:
        """The sum of the unfinished members' `losses` [B], so that each member has its gradient as if alone."""
        total = torch.where(self.active, losses, losses.detach()).sum()
        # After a solved phase nothing has a gradient, and the optimiser's step is empty.
        return total if total.requires_grad else total.requires_grad_()

    def stop_solved_members(self, terms: Terms, step: int) -> None:
        """Finish the members whose cc is under SOLVED_CC, given the `terms` that a joint step starts from."""
        ensemble = self.ensemble
        if ensemble.objective.epsilon >= 1:
            # The rule is about the tables that are reported.
            is_mixed = torch.is_autocast_enabled(ensemble.network_device.type)
            judged = ensemble.terms(*ensemble.log_probs()) if is_mixed else terms
            self._stop(judged.cc(entropy(ensemble.log_hypothesis_prior)) < SOLVED_CC, step)

    def _update_problem(self) -> Tensor:
        """State the teacher's exact problem under the present ε and δ. Returns the log-lexicons' entries."""
        alternation, _ = alternation_of(
            SolverInput.of("lexicon", self._lexicons, self._priors, self.ensemble.objective.as_dict())
        )
        self._teacher_problem = alternation.teacher_problem
        return alternation.log_lexicon

    def _solve_teacher(self, phase: Phase) -> None:
        start = self.scales.cpu() if phase.round > 1 else None
        found = self._teacher_problem.best_teacher(
            self._pack(self._detached("learner")), start=start, tie=self._tolerances.tie
        )
        self.scales.copy_(found.scales)
        before = self._detached("teacher")
        self._write("teacher", self._unpack(found.log_teacher))
        if not phase.round:
            self._stop((found.residual <= TOLERANCE).to(self.active), phase.start + 1)
        elif len(self._layers) == len(ROLES) and phase.round > 1:
            rise = max_log_increase(before, self._detached("teacher")).maximum(found.residual.to(before))
            self.waited.add_(1).masked_fill_(rise < self.lowest_rise, 0)
            self.lowest_rise.clamp_max_(rise)
            is_noise = (rise <= self._tolerances.noise) & (self.waited > _PATIENCE)
            self._stop((rise <= self._tolerances.unchanged) | is_noise, phase.start + 1)

    def _stop(self, finished: Tensor, steps: int) -> None:
        if self.is_steady:
            self.stopped_at.masked_fill_(finished & self.active, max(steps, 1))

    def _write(self, role: Role, log_prob: Tensor) -> None:
        wanted, where = log_prob.clamp_min(self._tolerances.floor), self.ensemble.support & self.active[:, None, None]
        logits = self._layers[role].write(*((wanted, where) if role == "teacher" else (wanted.mT, where.mT)))
        self._cache[role] = self.ensemble.log_prob(role, logits)

    def _with_gradient(self, role: Role) -> Tensor:
        self._cache.pop(role, None)
        return self.ensemble.log_prob(role)

    @torch.no_grad()
    def _detached(self, role: Role) -> Tensor:
        if role not in self._cache:
            with self.ensemble.full_precision():
                self._cache[role] = self.ensemble.log_prob(role)
        return self._cache[role]

    def _pack(self, log_prob: Tensor) -> Tensor:
        """The solver's entries for `log_prob` [B, K, N]. An entry on the floor becomes -∞.

        They are on the CPU: the solver branches on its results, and a GPU's sparse sums differ from run to run.
        """
        return self._teacher_problem.layout.pack(
            log_prob.masked_fill(log_prob < self._tolerances.floor + 1, -torch.inf).cpu()
        )

    def _unpack(self, entries: Tensor) -> Tensor:
        return self._teacher_problem.layout.unpack(entries, -torch.inf).to(self.scales.device)


@dataclass(frozen=True)
class LastLayerSolver:
    """Sets a stacked perceptron's logits by least squares on its last layer, while the hidden layers stay still."""

    stacked: StackedAgent
    features: Tensor | None
    inverse: Tensor | None  # of the features with a row of ones, [B, contexts, width + 1]

    @staticmethod
    @torch.no_grad()
    def of(stacked: StackedAgent) -> "LastLayerSolver | None":
        """The solver for `stacked`. None if the last layer is frozen, or its inputs cannot tell contexts apart."""
        if not stacked.is_mlp or not all(weight.requires_grad for weight in stacked.layers[-1]):
            return None
        if len(stacked.layers) == 1:
            return LastLayerSolver(stacked, None, None)
        if stacked.width + 1 < stacked.contexts:
            return None
        features = stacked.features()
        assert features is not None
        design = to_float64(torch.cat([features, torch.ones_like(features[:, :1])], 1))
        left, strengths, right = torch.linalg.svd(design, full_matrices=False)
        # A weaker direction would need weights so large that their rounding took half of the digits.
        if bool((strengths[:, -1] < strengths[:, 0] * torch.finfo(features.dtype).eps ** 0.5).any()):
            return None
        return LastLayerSolver(stacked, features, (right.mT / strengths.unsqueeze(1)) @ left.mT)

    @torch.no_grad()
    def write(self, wanted: Tensor, where: Tensor) -> Tensor:
        """Set the logits to `wanted` wherever `where` is true, by the least change of weights. Returns all logits."""
        weight, bias = self.stacked.layers[-1]
        gap = torch.where(where, wanted - to_float64(self.stacked.output(self.features)), 0)
        if self.inverse is None:
            weight += gap.to(weight)
        else:
            change = (gap @ self.inverse).to(weight)
            weight += change[..., :-1]
            bias += change[..., -1]
        return self.stacked.output(self.features)
