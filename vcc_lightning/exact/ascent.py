"""Climbing the dual of a scaling problem from given scales, by Sinkhorn sweeps and Newton steps."""

import logging
import math
from dataclasses import dataclass
from itertools import count

import torch
from torch import Tensor

from vcc_lightning.exact.chain import solve_chain
from vcc_lightning.exact.equation import FULL_PRECISION, Scaled, Scaling
from vcc_lightning.exact.layout import NEGLIGIBLE_LOG, finite_part, joined, members

_MAX_BACKTRACKS = 20
# In nats. A longer step than the last radius would take digits from the teacher.
_FIRST_RADIUS, _LAST_RADIUS = 8.0, 1e4
# In nats: the range within which the work can leave the logs.
_PLAIN_RANGE = 100.0
# A Newton step costs about one sweep for this many lines on the shorter side.
_LINES_PER_SWEEP = 32
_log = logging.getLogger(__name__)


@dataclass(frozen=True)
class _Point:
    """A teacher on the way up. It is moved itself, since large scales would not keep a small step's digits."""

    problem: Scaling
    scales: Tensor
    log_teacher: Tensor
    teacher: Tensor
    log_use: Tensor  # log f_T
    log_wanted: Tensor  # the equation's other side
    gap: Tensor  # log_wanted - log_use, and 0 for a datum that cannot be used
    log_totals: Tensor  # of the columns, before they were normalised

    @staticmethod
    def at(problem: Scaling, scales: Tensor, logits: Tensor) -> "_Point":
        """It takes `logits` over."""
        rows, columns = problem.layout.rows, problem.layout.columns
        top = finite_part(columns.max(logits))
        teacher = _exp(logits.sub_(columns.spread(top)))
        totals = columns.sum(teacher).clamp_min(1)
        log_teacher, teacher = logits.sub_(columns.spread(totals.log())), teacher.div_(columns.spread(totals))
        log_use = rows.dot(teacher, problem.log_hypothesis_prior.exp()).log()
        if not _is_plain(log_use):
            log_use = problem.bayes(log_teacher)[1]
        unusable = log_use.isneginf()
        log_wanted = (problem.log_data_prior - problem.kappa * scales).masked_fill(unusable, -torch.inf).log_softmax(1)
        gap = (log_wanted - log_use).masked_fill(unusable, 0)
        return _Point(problem, scales, log_teacher, teacher, log_use, log_wanted, gap, top + totals.log())

    def moved(self, step: Tensor) -> "_Point":
        return _Point.at(self.problem, self.scales + step, self.log_teacher + self.problem.layout.rows.spread(step))

    def learner(self) -> Tensor:
        if not _is_plain(self.log_use):
            return _exp(self.problem.bayes(self.log_teacher)[0])
        layout = self.problem.layout
        plan = self.teacher * layout.columns.spread(self.problem.log_hypothesis_prior.exp())
        return plan.div_(layout.rows.spread(self.log_use.exp()))


def _exp(logs: Tensor) -> Tensor:
    return torch.threshold_(logs.clamp_min(NEGLIGIBLE_LOG).exp_(), 2 * math.exp(NEGLIGIBLE_LOG), 0)


def _is_plain(log_use: Tensor) -> bool:
    return float(log_use.min()) > -_PLAIN_RANGE


def ascend(problem: Scaling, scales: Tensor, tolerance: float, max_steps: int) -> Scaled:
    """Sweeps, with a Newton step in between for as long as they are slow. Solved members drop out."""
    point = _Point.at(problem, scales, problem.logits(scales))
    positions = torch.arange(len(scales), device=scales.device)
    radius = torch.full_like(problem.slack, _FIRST_RADIUS)
    history = scales.new_full((len(scales), 2), torch.inf)
    finished, swept, last_residual = [], False, history[:, 0]
    extra_sweeps = min(problem.layout.shape) // _LINES_PER_SWEEP
    for steps in count(1):
        residual = (point.log_wanted.exp() - point.log_use.exp()).abs().sum(1)
        # Relative, so that a rare datum gets its digits too.
        error = (point.gap.abs() / (1 - finite_part(point.log_use))).amax(1)
        stalled = (residual <= 100 * FULL_PRECISION) & (error > 0.9 * history[:, 0])
        done = (error <= tolerance) | stalled | residual.isnan() | (steps > max_steps)
        if tolerance > FULL_PRECISION:
            done |= residual <= tolerance
        if _log.isEnabledFor(logging.DEBUG):
            _log.debug("step %d, residual %.1e", steps, residual.max())
        history = torch.stack([history[:, 1], error], 1)
        slow = swept and bool((residual > last_residual / 100)[~done].any())
        if bool(done.any()):
            result = Scaled(point.log_teacher, point.scales, residual, torch.full_like(residual, steps))
            finished.append((positions[done], members(result, done)))
            if bool(done.all()):
                break
            point = members(point, ~done)
            positions, radius, history, residual = (part[~done] for part in (positions, radius, history, residual))
        # Close to the top, a cheap Newton step leaves a sweep nothing to add.
        swept = not slow and (extra_sweeps > 0 or float(point.gap.abs().max()) > 1)
        if swept:
            point = point.moved(_sweeps(point, extra_sweeps, tolerance))
        else:
            point, radius = _newton_step(point, radius)
        last_residual = residual
    return joined(finished)


def _sweeps(point: _Point, extra: int, tolerance: float) -> Tensor:
    """The step of a damped Sinkhorn update, and of up to `extra` more."""
    layout, slack = point.problem.layout, point.problem.slack
    step = (1 - slack) * point.gap
    if extra == 0 or float(step.abs().max()) > _PLAIN_RANGE:
        return step
    # These need two products each and no exponential of a matrix.
    learner = point.learner()
    for _ in range(extra):
        totals = layout.columns.dot(point.teacher, step.exp())
        growth = layout.rows.dot(learner, 1 / totals.masked_fill(totals == 0, 1))
        better = (1 - slack) * (point.gap - finite_part(growth.log()))
        if float(better.abs().max()) > _PLAIN_RANGE:
            break
        step, change = better, (better - step).abs().max()
        if float(change) <= tolerance / 4:
            break
    return step


def _newton_step(point: _Point, radius: Tensor) -> tuple[_Point, Tensor]:
    """A higher point, with no scale moved by more than `radius`, and the radius for the next step."""
    problem, kappa = point.problem, point.problem.kappa
    # Each row of the system is divided by the larger of its two shares, then by its diagonal.
    use, wanted = (-point.gap).clamp_max(0).exp(), point.gap.clamp_max(0).exp()
    excess = (-point.gap.abs()).expm1() * -point.gap.sign()
    leaving = kappa * wanted + excess.abs() / radius
    direction = solve_chain(
        problem.layout, point.learner(), point.teacher, leaving / (use + leaving), excess / (use + leaving)
    ).nan_to_num(0, 0, 0)
    wanted = point.log_wanted.exp()
    slope = ((wanted - point.log_use.exp()) * direction).sum(1, keepdim=True)
    length = torch.ones_like(slope)
    for _ in range(_MAX_BACKTRACKS):
        step = length * direction
        moved = point.moved(step)
        spent = (problem.log_hypothesis_prior.exp() * moved.log_totals).sum(1, keepdim=True)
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
