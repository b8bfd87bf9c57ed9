"""Climbing the dual of a scaling problem from given scales, by Sinkhorn sweeps and Newton steps."""

import logging
from itertools import count

import torch
from torch import Tensor

from vcc_lightning.exact.chain import solve_chain
from vcc_lightning.exact.equation import FULL_PRECISION, Scaled, Scaling
from vcc_lightning.exact.layout import finite_part, joined, members
from vcc_lightning.exact.point import Point
from vcc_lightning.exact.sweeps import sweep

_MAX_BACKTRACKS = 20
# In nats. A longer step than the last radius would take digits from the teacher.
_FIRST_RADIUS, _LAST_RADIUS = 8.0, 1e4
_log = logging.getLogger(__name__)


def ascend(problem: Scaling, scales: Tensor, tolerance: float, max_steps: int) -> Scaled:
    """Sweeps for as long as they are quick, then Newton steps. Solved members drop out."""
    point = Point.at(problem, scales)
    positions = torch.arange(len(scales), device=scales.device)
    radius = torch.full_like(problem.slack, _FIRST_RADIUS)
    last_error = earlier_error = scales.new_full((len(scales),), torch.inf)
    finished, has_cycled, has_swept = [], False, False
    for steps in count(1):
        residual = (point.log_wanted.exp() - point.log_use.exp()).abs_().sum(1)
        # Relative, so that a rare datum gets its digits too.
        error = (point.gap.abs() / (1 - finite_part(point.log_use))).amax(1)
        stalled = (residual <= 100 * FULL_PRECISION) & (error > 0.9 * earlier_error)
        done = (error <= tolerance) | stalled | residual.isnan() | (steps > max_steps)
        if tolerance > FULL_PRECISION:
            done |= residual <= tolerance
        if _log.isEnabledFor(logging.DEBUG):
            _log.debug("step %d, residual %.1e", steps, residual.max())
        earlier_error, last_error = last_error, error
        if bool(done.any()):
            ended, residual = members(point, done), members(residual, done)
            result = Scaled(ended.log_teacher(), ended.scales, residual, torch.full_like(residual, steps))
            finished.append((members(positions, done), result))
            if bool(done.all()):
                break
            point = members(point, ~done)
            positions, radius, earlier_error, last_error = (
                members(part, ~done) for part in (positions, radius, earlier_error, last_error)
            )
        if point.is_plain and not has_cycled:
            point, has_cycled, has_swept = point.moved(_sweeps(point, tolerance))[0], True, True
        # A Newton step is poor for a datum whose use is off by a large factor, and one sweep mends that.
        elif not has_swept and float(point.gap.abs().max()) > 1:
            point, has_swept = point.moved((1 - point.problem.slack) * point.gap)[0], True
        else:
            (point, radius), has_swept = _newton_step(point, radius), False
    return joined(finished)


def _sweeps(point: Point, tolerance: float) -> Tensor:
    """The step that Sinkhorn sweeps take."""
    problem, kernel = point.problem, point.kernel
    anchor = ((1 - problem.slack) * point.log_wanted + problem.slack * point.offset).exp_()
    start = point.offset.exp().masked_fill_(point.unusable, 0)
    slack = problem.slack if bool(problem.slack.any()) else None
    factors = sweep(problem.layout, kernel.values, start, anchor, kernel.hypothesis_prior, slack, tolerance / 4).factors
    return factors.log().sub_(point.offset).nan_to_num_(0, 0, 0)


def _newton_step(point: Point, radius: Tensor) -> tuple[Point, Tensor]:
    """A higher point, with no scale moved by more than `radius`, and the radius for the next step."""
    problem, kappa = point.problem, point.problem.kappa
    # Each row of the system is divided by the larger of its two shares, then by its diagonal.
    use, wanted = (-point.gap).clamp_max(0).exp(), point.gap.clamp_max(0).exp()
    excess = (-point.gap.abs()).expm1() * -point.gap.sign()
    leaving = kappa * wanted + excess.abs() / radius
    direction = solve_chain(
        problem.layout, *point.agents(), leaving / (use + leaving), excess / (use + leaving)
    ).nan_to_num(0, 0, 0)
    wanted = point.log_wanted.exp()
    slope = ((wanted - point.log_use.exp()) * direction).sum(1, keepdim=True)
    length = torch.ones_like(slope)
    for _ in range(_MAX_BACKTRACKS):
        step = length * direction
        moved, growth = point.moved(step)
        spent = (point.kernel.hypothesis_prior * growth).sum(1, keepdim=True)
        rounding = 2e-15 * (1 + (wanted * step.abs()).sum(1, keepdim=True))
        accepted = _soft_mean(step, point.log_wanted, kappa) - spent >= 0.1 * length * slope - rounding
        if bool(accepted.all()):
            break
        length = torch.where(accepted, length, length / 3)
    reach = step.abs().amax(1, keepdim=True)
    return moved, torch.where(length == 1, 4 * radius, 2 * reach).clamp(1, _LAST_RADIUS)


def _soft_mean(step: Tensor, log_weights: Tensor, kappa: Tensor) -> Tensor:
    """-log Σ w exp(-κ step) / κ, with its digits kept as κ nears 0."""
    weights = log_weights.exp()
    mean = (weights * step).sum(1, keepdim=True)
    exponent = kappa * (mean - step)
    surplus = torch.where(exponent < 1, weights * exponent.expm1(), (log_weights + exponent).exp() - weights)
    return mean - surplus.sum(1, keepdim=True).log1p() / kappa.masked_fill(kappa == 0, 1)
