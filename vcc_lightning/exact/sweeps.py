"""Sinkhorn sweeps on a fixed kernel: two products each, and no exponential of a matrix.

They run in cycles. A cycle ends with a jump to where its changes point (reduced rank extrapolation).
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from vcc_lightning.exact.layout import SMALLEST, Layout

_CYCLE = 6
# Sweeps go on while they promise to finish in the time of a few Newton steps: this many cycles, and one more for
# each so many lines on the shorter side.
_CYCLES, _LINES_PER_CYCLE = 8, 16
# The share of those cycles in which any progress will do, since jumps work only near the answer.
_GRACE = 0.125
_LONGEST_JUMP = 3.0
_RIDGE = 1e-13


class Swept(NamedTuple):
    factors: Tensor  # of the kernel's rows, [B, K]
    error: Tensor  # the most that the last sweep changed the log of one, [B]
    cycles: Tensor  # [B]


class _Equation(NamedTuple):
    """Vectors are rows, [B, 1, count], since torch multiplies those quickest."""

    kernel: Tensor
    anchor: Tensor
    hypothesis_prior: Tensor
    power: Tensor | None

    def trail(self, layout: Layout, factors: Tensor, length: int) -> list[Tensor]:
        """`factors`, and what each of `length` sweeps makes of them."""
        totals, growth = layout.columns.divisor(self.kernel), layout.rows.divisor(self.kernel)
        trail = [factors]
        for _ in range(length):
            use = growth(self.hypothesis_prior / totals(factors))
            factors = self.anchor / (use if self.power is None else use.pow_(self.power))
            trail.append(factors)
        return trail


def sweep(
    layout: Layout,
    kernel: Tensor,
    factors: Tensor,
    anchor: Tensor,
    hypothesis_prior: Tensor,
    slack: Tensor | None,
    tolerance: float,
) -> Swept:
    """Move `factors` u until the teacher q ∝ u · kernel uses the data as f_T ∝ anchor (anchor/u)^κ, or it is slow.

    A datum whose anchor is 0 starts and stays at 0. Without a `slack`, κ is 0. Finished members drop out.
    """
    power = None if slack is None else 1 - slack.unsqueeze(1)
    equation = _Equation(kernel, anchor.unsqueeze(1), hypothesis_prior.unsqueeze(1), power)
    budget = _CYCLES + min(layout.shape) // _LINES_PER_CYCLE
    least_gain = 1e-14 ** (1 / budget)
    start = factors = factors.unsqueeze(1)
    before = factors.new_full((len(factors), 1, 1), torch.inf)
    parts: list[tuple[Tensor | None, Tensor, Tensor, int]] = []
    length, positions = _CYCLE, None
    for cycle in range(1, 2 * budget + 1):
        trail = equation.trail(layout, start, length)
        logs = torch.stack(trail)
        # A common factor changes no teacher.
        logs = logs.div_(logs.sum(-1, keepdim=True)).add_(SMALLEST).log_()
        changes = logs.diff(dim=0)
        error = changes[-1].abs().amax(2, keepdim=True)
        factors = torch.where(error < before, trail[-1], factors)
        gain = least_gain ** (length / _CYCLE) if cycle > _GRACE * budget else 1
        going = (error > tolerance) & (error < before * gain)
        before = torch.fmin(error, before)
        still = int(going.sum())
        if not still or cycle == 2 * budget:
            break
        # Copying the kernel costs about a sweep, so a few finished members are carried along.
        if still < 0.75 * len(going):
            kept = going.flatten().nonzero()[:, 0]
            parts.append((positions, factors, before, cycle))
            positions = kept if positions is None else positions[kept]
            equation = _Equation(*(None if part is None else part.index_select(0, kept) for part in equation))  # type: ignore[arg-type]
            factors, before, changes = factors[kept], before[kept], changes.index_select(1, kept)
        start = _jump(changes).exp_().mul_(factors)
        length = _sweeps_left(changes, tolerance)
    parts.append((positions, factors, before, cycle))
    _, factors, error, cycle = parts[0]
    cycles = torch.full_like(error, cycle)
    for positions, *later, cycle in parts[1:]:
        factors[positions], error[positions], cycles[positions] = *later, cycle
    return Swept(factors.squeeze(1), error.view(-1), cycles.view(-1))


def _jump(changes: Tensor) -> Tensor:
    """From the end of a trail to the mean of its points whose `changes` [L, B, 1, K] cancel best."""
    changes = changes.squeeze(2).transpose(0, 1)
    products = torch.bmm(changes, changes.mT)
    diagonal = products.diagonal(dim1=1, dim2=2).mul_(1 + _RIDGE).add_(1e-40)
    weights = torch.linalg.solve_ex(products, torch.ones_like(diagonal)).result.cumsum(1).unsqueeze(1)
    # Each change is taken back by the weight of the points before it.
    jump = torch.bmm(weights[..., :-1], changes[:, 1:]).div_(-weights[..., -1:])
    return jump.nan_to_num_().clamp_(-_LONGEST_JUMP, _LONGEST_JUMP)


def _sweeps_left(changes: Tensor, tolerance: float) -> int:
    """How many the slowest member needs at its present rate, up to a cycle."""
    earlier, last = changes[-2:].abs().amax((1, 2, 3)).tolist()
    if not tolerance < last < earlier < math.inf:
        return _CYCLE
    return min(_CYCLE, max(2, math.ceil(math.log(tolerance / last) / math.log(last / earlier))))
