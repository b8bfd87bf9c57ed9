"""The information bottleneck by Blahut and Arimoto's method: the two best responses in turn, with μ learned.

    loss = H(h) - I(h;d) + ε I(o;d)

The method has local minima. So a path starts with one datum for each observation at a small ε, and raises ε in steps
that depend on the problem alone. Data are merged wherever that lowers the loss. Shapes use K data, O observations and
N hypotheses.
"""

import logging
import math
from bisect import bisect_left
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import torch
from torch import Tensor
from torch.special import entr

from vcc_lightning.exact.best_response import log_teacher_from_potentials

_log = logging.getLogger(__name__)
# In nats: a cycle of three rounds that gains less has converged. A small problem asks for all the digits at first,
# and for fewer with each cycle, since near a split or a merge the rounds slow down without limit.
_TOLERANCE, _FINE_TOLERANCE, _SMALL_WORK, _RELAXATION = 3e-7, 1e-14, 20_000, 1.15
_MOST_CYCLES, _CYCLES_PER_MERGE = 5_000, 4
# Far below rounding. Underflow is several times slower.
_LEAST_LOG_CHANCE, _LEAST_MASS = -80.0, 1e-300
_STORED_CHANCE = 1e-18
# The path's ε, as shares of the ε at which silence turns stable, are even in their logit between these.
_FIRST_LOGIT, _LAST_LOGIT, _PATH_POINTS = -7.0, 6.5, 91


class Code(NamedTuple):
    """A teacher at one ε, with the best learner and μ for it."""

    epsilon: float
    stored: Tensor  # q(d|o) [K, O], as a sparse tensor if that is smaller
    complexity: float  # I(o;d)
    accuracy: float  # I(h;d)
    residual: float  # what the last cycle gained
    converged: bool

    @property
    def teacher(self) -> Tensor:
        return self.stored.to_dense()

    def loss_at(self, epsilon: float) -> float:
        """The loss less H(h)."""
        return epsilon * self.complexity - self.accuracy


@dataclass(frozen=True)
class BottleneckProblem:
    """Beliefs b(h|o) [O, N] whose rows sum to 1, and a prior [O] over the observations. Both are float64."""

    beliefs: Tensor
    prior: Tensor

    @cached_property
    def joint(self) -> Tensor:
        """P(o, h), [O, N]."""
        return self.prior.unsqueeze(1) * self.beliefs

    @cached_property
    def entropy(self) -> float:
        """H(h)."""
        return float(entr(self.joint.sum(0)).sum())

    def measure(self, teacher: Tensor) -> tuple[float, float]:
        """The complexity I(o;d) and the accuracy I(h;d) of a `teacher` q(d|o) [K, O]."""
        return mutual_information(teacher * self.prior), mutual_information(teacher @ self.joint)

    def path(self) -> list[Code]:
        """Codes from a small ε up to silence."""
        codes = list[Code]()
        teacher = self._merged(torch.eye(len(self.prior), dtype=torch.float64), 0.0, _FINE_TOLERANCE)
        codes.append(self._code(0.0, teacher, 0.0, True))
        for number, epsilon in enumerate(epsilons := self._path_epsilons(), 1):
            _log.debug("step %d of %d, with %d data", number, len(epsilons), len(teacher))
            codes.append(self.solve(teacher, epsilon))
            if len(teacher := codes[-1].teacher) == 1:
                break
        # The path may hold on to a datum for too long, so each ε also tries the code that the next one found.
        for at in range(len(codes) - 2, 0, -1):
            codes[at] = self._improved(codes[at], codes[at + 1])
        return codes

    def at(self, epsilon: float, path: list[Code]) -> Code:
        """The best code that the neighbours of `epsilon` on the `path` lead to."""
        above = bisect_left([code.epsilon for code in path], epsilon)
        if above == len(path) or path[above].epsilon == epsilon:
            return path[min(above, len(path) - 1)]._replace(epsilon=epsilon)
        return self._improved(self.solve(path[above - 1].teacher, epsilon), path[above])

    def solve(self, teacher: Tensor, epsilon: float) -> Code:
        """The local minimum that `teacher` [K, O] leads to at `epsilon`. From ε = 1 up, silence is best."""
        if epsilon >= 1:
            return self._code(epsilon, torch.ones_like(teacher[:1]), 0.0, True)
        teacher, loss = self._respond(self._log_plan(teacher), epsilon)
        longest = 4.0
        for cycle in range(1, _MOST_CYCLES + 1):
            is_small = self.beliefs.numel() * len(teacher) <= _SMALL_WORK
            tolerance = min(_FINE_TOLERANCE * _RELAXATION**cycle, _TOLERANCE) if is_small else _TOLERANCE
            teacher, lower, longest = self._cycle(teacher, epsilon, longest)
            gain, loss = loss - lower, lower
            if gain <= tolerance or cycle % _CYCLES_PER_MERGE == 0:
                merged = self._merged(teacher, epsilon, tolerance / len(teacher))
                if len(merged) < len(teacher):
                    teacher, loss = self._respond(self._log_plan(merged), epsilon)
                elif gain <= tolerance:
                    break
        return self._code(epsilon, teacher, max(gain, 0), gain <= tolerance)

    def _improved(self, code: Code, rival: Code) -> Code:
        """The better of `code` and the optimum that `rival` reaches at the same ε. The rival must have fewer data."""
        step = (rival.epsilon - code.epsilon) * max(code.complexity - rival.complexity, 0)
        if len(rival.stored) >= len(code.stored) or rival.loss_at(code.epsilon) > code.loss_at(code.epsilon) + step / 2:
            return code
        return min(code, self.solve(rival.teacher, code.epsilon), key=lambda own: own.loss_at(code.epsilon))

    def _log_plan(self, teacher: Tensor) -> Tensor:
        """log P(d, h) [K, N], which holds both the best learner and the best μ for `teacher`."""
        return (teacher @ self.joint).clamp_min_(_LEAST_MASS).log_()

    def _respond(self, log_plan: Tensor, epsilon: float) -> tuple[Tensor, float]:
        """The best teacher for the learner and the μ of `log_plan`, and their loss."""
        log_use = log_plan.logsumexp(1)
        cost, log_prior = (log_use.unsqueeze(1) - log_plan) @ self.beliefs.T, log_use.log_softmax(0)
        log_teacher = log_teacher_from_potentials(cost, torch.zeros_like(log_prior), log_prior, epsilon)
        # Under the best teacher, every datum's cost plus its rate is the observation's whole loss.
        loss = float((cost[0] + epsilon * (log_teacher[0] - log_prior[0])) @ self.prior)
        return log_teacher.clamp_min_(_LEAST_LOG_CHANCE).exp_(), loss

    def _cycle(self, teacher: Tensor, epsilon: float, longest: float) -> tuple[Tensor, float, float]:
        """Two rounds, and a leap along them by SQUAREM (Varadhan and Roland, 2008) if that lowers the loss.

        Returns the teacher, its loss, and the `longest` leap for the next cycle.
        """
        start = self._log_plan(teacher)
        middle = self._log_plan(self._respond(start, epsilon)[0])
        teacher, loss = self._respond(middle, epsilon)
        first = middle - start
        bend, weights = self._log_plan(teacher).sub_(middle).sub_(first), middle.exp()
        ratio = float((weights * first.square()).sum()) / (float((weights * bend.square()).sum()) + _LEAST_MASS)
        length = min(max(math.sqrt(ratio), 1.0), longest)
        leapt, lower = self._respond(start.add_(first, alpha=2 * length).add_(bend, alpha=length**2), epsilon)
        if lower <= loss:
            return leapt, lower, 2 * longest if length == longest else longest
        return teacher, loss, max(length / 2, 1.0)

    def _merged(self, teacher: Tensor, epsilon: float, allowance: float) -> Tensor:
        """`teacher`, with each datum merged into its nearest one while that raises the loss by at most `allowance`."""
        while len(teacher) > 1:
            plan, said = teacher @ self.joint, teacher * self.prior
            roots = (plan / plan.sum(1, keepdim=True).clamp_min(_LEAST_MASS)).sqrt()
            nearest = (roots @ roots.T).fill_diagonal_(-1).argmax(1)
            rises = _merging_loss(plan, nearest) - epsilon * _merging_loss(said, nearest)
            gone, kept, taken = list[int](), list[int](), set[int]()
            for datum in rises.argsort(stable=True)[: int((rises <= allowance).sum())].tolist():
                if not taken & (pair := {datum, other := int(nearest[datum])}):
                    gone, kept, taken = [*gone, datum], [*kept, other], taken | pair
            if not gone:
                break
            teacher = teacher.index_add(0, torch.tensor(kept), teacher[gone])[
                sorted(set(range(len(teacher))) - set(gone))
            ]
        return teacher

    def _path_epsilons(self) -> list[float]:
        """Rising values of ε, which are dense near 0 and near the squared maximal correlation of o and h."""
        outer = self.prior.unsqueeze(1) * self.joint.sum(0)
        top = min(
            float(torch.linalg.matrix_norm((self.joint - outer) / outer.sqrt().clamp_min(_LEAST_MASS), 2)) ** 2, 1.0
        )
        shares = torch.linspace(_FIRST_LOGIT, _LAST_LOGIT, _PATH_POINTS, dtype=torch.float64).sigmoid()
        # Speech can outlast the stability of silence.
        beyond = top + (1 - top) * torch.linspace(0, 1, 21, dtype=torch.float64)[1:].square()
        return sorted({epsilon for epsilon in (*(top * shares).tolist(), *beyond.tolist()) if epsilon > 1e-12})

    def _code(self, epsilon: float, teacher: Tensor, residual: float, converged: bool) -> Code:
        teacher = teacher[(teacher @ self.prior).argsort(descending=True, stable=True)]
        teacher = teacher.where(teacher > _STORED_CHANCE, 0)
        stored = teacher.to_sparse() if 4 * int(teacher.count_nonzero()) < teacher.numel() else teacher
        return Code(epsilon, stored, *self.measure(teacher), residual, converged)


def mutual_information(joint: Tensor) -> float:
    """Between the rows and the columns of a `joint` distribution, in nats."""
    return (
        max(float(entr(joint.sum(0)).sum() + entr(joint.sum(1)).sum() - entr(joint).sum()), 0.0)
        if len(joint) > 1
        else 0.0
    )


def _merging_loss(joint: Tensor, others: Tensor) -> Tensor:
    """The information [K] about the columns that is lost if each row of `joint` is merged with one of the `others`."""

    def conditional_entropy(rows: Tensor) -> Tensor:
        return entr(rows).sum(1) - entr(rows.sum(1))

    own = conditional_entropy(joint)
    return conditional_entropy(joint + joint[others]) - own - own[others]
