"""The scaling problem that every exact answer reduces to, and Sinkhorn's iteration for it.

Find the log-scales a for which

    q(d|h) ∝ μ(d) exp(a(d) + log_kernel(d, h))    uses the data as    f_T ∝ μ exp(-κ a).

For the teacher's step, log_kernel = -cost / ε and κ = ε / δ. κ is held as slack = κ / (1 + κ), which runs from 0
(f_T = μ is a constraint) to 1 (a = 0). The solution maximises the concave dual

    -Σ_h ν(h) log Σ_d μ(d) exp(a(d) + log_kernel(d, h))  -  log Σ_d μ(d) exp(-κ a(d)) / κ.
"""

import math
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import torch
from torch import Tensor

from vcc_lightning.exact.layout import SMALLEST, Layout, neginf_to_zero

FULL_PRECISION = 1e-14
# A residual under this counts as converged.
TOLERANCE = 1e-10
_ROUNDED_SCALE = 100.0
_CYCLE = 6
# Iterations go on while they promise to finish in the time of a few Newton steps: this many cycles, and one more
# for each so many lines on the shorter side.
_CYCLES, _LINES_PER_CYCLE = 8, 16
# A sparse Newton step grows no faster than an iteration does.
_SPARSE_LINES = 1_000
# The share of those cycles in which any progress will do, since extrapolation works only near the answer.
_GRACE = 0.125
_LONGEST_EXTRAPOLATION = 3.0
_RIDGE = 1e-13


@dataclass(frozen=True)
class ScalingProblem:
    """A batch of B scaling problems."""

    layout: Layout
    log_kernel: Tensor  # entries
    log_data_prior: Tensor  # [B, K]
    log_hypothesis_prior: Tensor  # [B, N]
    slack: Tensor  # [B, 1]

    @cached_property
    def kappa(self) -> Tensor:
        return self.slack / (1 - self.slack)

    def posterior(self, log_teacher: Tensor) -> tuple[Tensor, Tensor]:
        return self.layout.posterior(log_teacher, self.log_hypothesis_prior)

    def logits(self, scales: Tensor) -> Tensor:
        """The entries of log q(d|h) for `scales` [B, K], up to a constant in each column."""
        rows, columns = self.layout.rows, self.layout.columns
        logits = self.log_kernel + rows.broadcast(scales)
        if float(scales.abs().max()) > _ROUNDED_SCALE:
            # Huge scales can be nearly equal. Their differences are exact, so those come first.
            logits = (rows.broadcast(scales) - columns.broadcast(neginf_to_zero(columns.max(logits)))).add_(
                self.log_kernel
            )
        return logits.add_(rows.broadcast(self.log_data_prior))


@dataclass(frozen=True)
class ScalingSolution:
    """The teacher that solves a ScalingProblem, with the evidence for it."""

    log_teacher: Tensor  # entries
    scales: Tensor  # [B, K]
    residual: Tensor  # ℓ1 between the two sides of the equation for f_T, [B]
    steps: Tensor  # [B]


class SinkhornResult(NamedTuple):
    factors: Tensor  # of the kernel's rows, [B, K]
    error: Tensor  # the most that the last iteration changed the log of one, [B]
    cycles: Tensor  # [B]


class _Iteration(NamedTuple):
    """One Sinkhorn iteration. Vectors are rows, [B, 1, count], since torch multiplies those quickest."""

    kernel: Tensor
    anchor: Tensor
    hypothesis_prior: Tensor
    power: Tensor | None

    def of_members(self, kept: Tensor) -> "_Iteration":
        kernel = self.kernel if len(self.kernel) == 1 else self.kernel.index_select(0, kept)
        power = None if self.power is None else self.power[kept]
        return _Iteration(kernel, self.anchor[kept], self.hypothesis_prior[kept], power)

    def iterates(self, layout: Layout, factors: Tensor, length: int) -> list[Tensor]:
        """`factors`, followed by the next `length` iterates."""
        totals, growth = layout.columns.repeated_dot(self.kernel), layout.rows.repeated_dot(self.kernel)
        iterates = [factors]
        for _ in range(length):
            use = growth(self.hypothesis_prior / totals(factors))
            factors = self.anchor / (use if self.power is None else use.pow_(self.power))
            iterates.append(factors)
        return iterates


def sinkhorn_iterations(
    layout: Layout,
    kernel: Tensor,
    factors: Tensor,
    anchor: Tensor,
    hypothesis_prior: Tensor,
    slack: Tensor | None,
    tolerance: float,
) -> SinkhornResult:
    """Iterate the row `factors` u [B, K] until q ∝ u · kernel has f_T ∝ anchor (anchor/u)^κ, or progress is slow.

    An iteration takes two products with the kernel. They run in cycles, each of which ends with a reduced rank
    extrapolation. A datum whose anchor is 0 stays at 0. Without a `slack`, κ is 0. Finished members drop out.
    All members may share one dense kernel [1, K, N].
    """
    power = None if slack is None else 1 - slack.unsqueeze(1)
    equation = _Iteration(kernel, anchor.unsqueeze(1), hypothesis_prior.unsqueeze(1), power)
    budget = _CYCLES + min(layout.shape if layout.cells is None else (*layout.shape, _SPARSE_LINES)) // _LINES_PER_CYCLE
    least_gain = 1e-14 ** (1 / budget)
    start = factors = factors.unsqueeze(1)
    before = factors.new_full((len(factors), 1, 1), torch.inf)
    parts: list[tuple[Tensor | None, Tensor, Tensor, int]] = []
    length, positions = _CYCLE, None
    for cycle in range(1, 2 * budget + 1):
        iterates = equation.iterates(layout, start, length)
        logs = torch.stack(iterates)
        # A common factor changes no teacher.
        logs = logs.div_(logs.sum(-1, keepdim=True)).add_(SMALLEST).log_()
        changes = logs.diff(dim=0)
        errors = changes[-2:].abs().amax(3, keepdim=True)
        error = errors[-1]
        factors = torch.where(error < before, iterates[-1], factors)
        gain = least_gain ** (length / _CYCLE) if cycle > _GRACE * budget else 1
        going = (error > tolerance) & (error < before * gain)
        before = torch.fmin(error, before)
        # All that the loop must know is read at once, since each reading waits for a GPU.
        still, *last_two = torch.cat([going.sum().view(1), (errors * going).amax((1, 2, 3))]).cpu().tolist()
        if not still or cycle == 2 * budget:
            break
        # Copying the kernel costs about an iteration, so a few finished members are carried along.
        if still < 0.75 * len(going):
            kept = going.flatten().nonzero()[:, 0]
            parts.append((positions, factors, before, cycle))
            positions = kept if positions is None else positions[kept]
            equation = equation.of_members(kept)
            factors, before, changes = factors[kept], before[kept], changes.index_select(1, kept)
        start = _extrapolate(changes).exp_().mul_(factors)
        length = _iterations_left(*last_two, tolerance=tolerance)
    parts.append((positions, factors, before, cycle))
    _, factors, error, cycle = parts[0]
    cycles = torch.full_like(error, cycle)
    for positions, *later, cycle in parts[1:]:
        factors[positions], error[positions], cycles[positions] = *later, cycle
    return SinkhornResult(factors.squeeze(1), error.view(-1), cycles.view(-1))


def _extrapolate(changes: Tensor) -> Tensor:
    """The step [B, 1, K] from the last iterate to the mean of the iterates whose `changes` [L, B, 1, K] cancel best."""
    changes = changes.squeeze(2).transpose(0, 1)
    products = torch.bmm(changes, changes.mT)
    diagonal = products.diagonal(dim1=1, dim2=2).mul_(1 + _RIDGE).add_(1e-40)
    weights = torch.linalg.solve_ex(products, torch.ones_like(diagonal)).result.cumsum(1).unsqueeze(1)
    # Each change is taken back by the weight of the points before it.
    step = torch.bmm(weights[..., :-1], changes[:, 1:]).div_(-weights[..., -1:])
    return step.nan_to_num_().clamp_(-_LONGEST_EXTRAPOLATION, _LONGEST_EXTRAPOLATION)


def _iterations_left(earlier: float, last: float, *, tolerance: float) -> int:
    """The number of iterations that the slowest member needs at the rate of its last two, up to a cycle."""
    if not tolerance < last < earlier < math.inf:
        return _CYCLE
    return min(_CYCLE, max(2, math.ceil(math.log(tolerance / last) / math.log(last / earlier))))
