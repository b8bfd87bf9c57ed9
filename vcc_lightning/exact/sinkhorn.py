"""Solving a scaling problem to full precision: ε-scaling, Sinkhorn iterations, and Newton's method on the dual."""

import logging
import math
from dataclasses import dataclass, replace
from itertools import count
from typing import NamedTuple

import torch
from torch import Tensor

from vcc_lightning._utils.devices import into_huge_pages
from vcc_lightning.exact.hessian import solve_hessian
from vcc_lightning.exact.layout import NEGLIGIBLE_LOG, SMALLEST, merge_members, neginf_to_zero, select_members
from vcc_lightning.exact.scaling import FULL_PRECISION, TOLERANCE, ScalingProblem, ScalingSolution, sinkhorn_iterations

_EPSILON_RATIO = 4.0
_MAX_INFLATION = 1e13
# In nats: a kernel of this range needs no ε-scaling.
_EASY_RANGE = 30.0
_NEAR = 4.0
# In nats: the range within which the work can leave the logs.
_LINEAR_RANGE = 100.0
# In nats. Larger factors would take digits from the teacher's logs, so they go into the kernel.
_LARGEST_OFFSET = 4.0
_MAX_BACKTRACKS = 20
# In nats. A longer step than the last radius would take digits from the teacher.
_FIRST_RADIUS, _LAST_RADIUS = 8.0, 1e4
_log = logging.getLogger(__name__)
# Of an iterative solve for Newton's direction. The next step mends what it leaves.
_DIRECTION_TOLERANCE = 1e-3


class _Budget(NamedTuple):
    """How exactly each stage of ε-scaling is solved, and in how many steps at most."""

    stage_tolerance: float
    max_steps: int


# Mass that a stage leaves out of place has ever further to go in the next ones, so the quick attempt can fail.
_QUICK, _CAREFUL = _Budget(1e-3, 30), _Budget(1e-11, 200)


@torch.no_grad()
def sinkhorn(
    problem: ScalingProblem, start: Tensor | None = None, tolerance: float = FULL_PRECISION
) -> ScalingSolution:
    """Solve `problem` as far as `tolerance` or rounding allows. `start` [B, K] holds the scales of a nearby problem.

    Members that a quick attempt leaves unsolved are solved again with more care.
    """
    coupled = problem.slack[:, 0] < 1
    if not bool(coupled.any()):
        nothing = torch.zeros_like(problem.slack[:, 0])
        logits = into_huge_pages(torch.add, problem.log_kernel, problem.layout.rows.broadcast(problem.log_data_prior))
        scales = torch.zeros_like(problem.log_data_prior)
        return ScalingSolution(problem.layout.columns.normalise(logits)[0], scales, nothing, nothing + 1)
    if not bool(coupled.all()):
        kinds = (coupled, ~coupled)
        parts = [sinkhorn(select_members(problem, kind), select_members(start, kind), tolerance) for kind in kinds]
        return merge_members([(kind.nonzero()[:, 0], part) for kind, part in zip(kinds, parts, strict=True)])
    if start is None:
        quick = _epsilon_scaling(problem, _quick_inflation(problem), tolerance, _QUICK)
    else:
        quick = maximize_dual(problem, start, tolerance, _QUICK.max_steps)
    solved = quick.residual <= max(tolerance, TOLERANCE / 100)
    if bool(solved.all()):
        return quick
    hard = select_members(problem, ~solved)
    slow = _epsilon_scaling(hard, _safe_inflation(hard), tolerance, _CAREFUL)
    return merge_members([(solved.nonzero()[:, 0], select_members(quick, solved)), ((~solved).nonzero()[:, 0], slow)])


def _epsilon_scaling(problem: ScalingProblem, inflation: Tensor, tolerance: float, budget: _Budget) -> ScalingSolution:
    """Start at `inflation` [B, 1] times ε, and lower it in stages, since Newton's method needs a good start."""
    # No kernel drives the scales beyond 1/κ.
    inflation = torch.minimum(inflation, 1 / (_EPSILON_RATIO * problem.kappa)).clamp(1, _MAX_INFLATION)
    scales, steps = torch.zeros_like(problem.log_data_prior), torch.zeros_like(inflation[:, 0])
    while bool((inflated := inflation[:, 0] > 1).any()):
        part, part_inflation = select_members(problem, inflated), inflation[inflated]
        kappa = part.kappa * part_inflation
        stage = replace(part, log_kernel=part.log_kernel / part_inflation.unsqueeze(-1), slack=kappa / (1 + kappa))
        found = maximize_dual(stage, scales[inflated], max(tolerance, budget.stage_tolerance), budget.max_steps)
        inflation = (inflation / _EPSILON_RATIO).clamp_min(1)
        scales[inflated] = found.scales * part_inflation / inflation[inflated]
        steps[inflated] += found.steps
        del stage, found
    final = maximize_dual(problem, scales, tolerance, budget.max_steps)
    return replace(final, steps=final.steps + steps)


def _quick_inflation(problem: ScalingProblem) -> Tensor:
    """The factor on ε at which every datum is near the best for some hypothesis, [B, 1]. Most problems need no more."""
    layout = problem.layout
    if layout.cells is not None or float(problem.log_kernel.min()) == -torch.inf:
        return _safe_inflation(problem)
    return layout.rows.max(layout.columns.subtract_max(problem.log_kernel)[0]).amin(1, keepdim=True) / -_NEAR


def _safe_inflation(problem: ScalingProblem) -> Tensor:
    """The factor on ε at which the scales stay small, [B, 1]."""
    logs = problem.layout.columns.subtract_max(problem.log_kernel)[0]
    has_zeros = logs.amin((1, 2)).isneginf() | (problem.layout.cells is not None)
    inflation = logs.nan_to_num_(neginf=0).amin((1, 2)).unsqueeze(1) / -_EASY_RANGE
    # Zeros that keep f_T from μ drive the scales to 1/κ.
    return inflation.masked_fill(has_zeros.unsqueeze(1) & (problem.slack > 0), torch.inf)


@dataclass(frozen=True)
class _Kernel:
    """A teacher whose columns peak at 1. Large offsets are absorbed into it, so that small steps keep their digits."""

    logs: Tensor  # entries
    values: Tensor
    scales: Tensor  # [B, K]
    hypothesis_prior: Tensor  # [B, N]


@dataclass(frozen=True)
class _DualPoint:
    """The teacher q(d|h) = exp(offset(d)) kernel(d, h) / totals(h) at one point of the dual."""

    problem: ScalingProblem
    kernel: _Kernel
    offset: Tensor  # [B, K]
    totals: Tensor  # [B, N]
    unusable: Tensor  # the data that no scale brings into use, [B, K]
    log_use: Tensor  # log f_T
    log_wanted: Tensor  # the equation's other side
    gap: Tensor  # log_wanted - log_use, and 0 for an unusable datum
    is_linear_domain: bool  # whether no datum is so rare that it needs logs

    @staticmethod
    def at(problem: ScalingProblem, scales: Tensor) -> "_DualPoint":
        kernel, _ = _make_kernel(problem, problem.logits(scales), scales, problem.log_hypothesis_prior.exp())
        return _make_point(problem, kernel, torch.zeros_like(scales), None)

    @property
    def scales(self) -> Tensor:
        return self.kernel.scales + self.offset

    def shifted(self, step: Tensor) -> tuple["_DualPoint", Tensor]:
        """The point after adding `step` [B, K] to the scales, and the log of the factor by which each column grew."""
        kernel, offset, tops = self.kernel, self.offset + step, None
        if float(offset.abs().max()) > _LARGEST_OFFSET:
            logits = kernel.logs + self.problem.layout.rows.broadcast(offset)
            kernel, tops = _make_kernel(self.problem, logits, kernel.scales + offset, kernel.hypothesis_prior)
            offset = torch.zeros_like(offset)
        shifted = _make_point(self.problem, kernel, offset, self.unusable)
        growth = (shifted.totals / self.totals).log_()
        return shifted, growth if tops is None else growth.add_(tops)

    def log_teacher(self) -> Tensor:
        return _log_teacher(self.problem, self.kernel, self.offset, self.totals)

    def learner_and_teacher(self) -> tuple[Tensor, Tensor]:
        """The entries of p(h|d) and of q(d|h)."""
        rows, columns = self.problem.layout.rows, self.problem.layout.columns
        teacher = (self.kernel.values * rows.broadcast(self.offset.exp())).mul_(columns.broadcast(1 / self.totals))
        if not self.is_linear_domain:
            return _exp(self.problem.posterior(self.log_teacher())[0]), teacher
        plan = teacher * columns.broadcast(self.kernel.hypothesis_prior)
        return plan.mul_(rows.broadcast(neginf_to_zero(self.log_use).neg().exp_())), teacher


def _make_kernel(
    problem: ScalingProblem, logits: Tensor, scales: Tensor, hypothesis_prior: Tensor
) -> tuple[_Kernel, Tensor]:
    """The kernel of `logits`, which are overwritten, and each column's maximum [B, N]."""
    columns = problem.layout.columns
    tops = neginf_to_zero(columns.max(logits))
    logs = logits.sub_(columns.broadcast(tops))
    return _Kernel(logs, _exp(logs), scales, hypothesis_prior), tops


def _make_point(problem: ScalingProblem, kernel: _Kernel, offset: Tensor, unusable: Tensor | None) -> _DualPoint:
    """Evaluate both sides of the equation for f_T. They are taken in logs only if some datum is very rare."""
    rows, columns = problem.layout.rows, problem.layout.columns
    # Only an empty column is under the bound.
    totals = columns.dot(kernel.values, offset.exp()).clamp_min_(SMALLEST)
    log_use = rows.dot(kernel.values, kernel.hypothesis_prior / totals).log_().add_(offset)
    is_linear_domain = _is_linear_domain(log_use if unusable is None else log_use.masked_fill(unusable, 0))
    if not is_linear_domain:
        log_use = problem.posterior(_log_teacher(problem, kernel, offset, totals))[1]
    if unusable is None:
        unusable = log_use.isneginf()
        is_linear_domain = is_linear_domain or _is_linear_domain(log_use.masked_fill(unusable, 0))
    logits = problem.log_data_prior - problem.kappa * (kernel.scales + offset)
    log_wanted = logits.masked_fill_(unusable, -torch.inf).log_softmax(1)
    gap = (log_wanted - log_use).masked_fill_(unusable, 0)
    return _DualPoint(problem, kernel, offset, totals, unusable, log_use, log_wanted, gap, is_linear_domain)


def _log_teacher(problem: ScalingProblem, kernel: _Kernel, offset: Tensor, totals: Tensor) -> Tensor:
    layout = problem.layout
    return (kernel.logs + layout.rows.broadcast(offset)).sub_(layout.columns.broadcast(totals.log()))


def _exp(logs: Tensor) -> Tensor:
    return torch.threshold_(logs.clamp_min(NEGLIGIBLE_LOG).exp_(), 2 * math.exp(NEGLIGIBLE_LOG), 0)


def _is_linear_domain(log_use: Tensor) -> bool:
    return float(log_use.min()) > -_LINEAR_RANGE


def maximize_dual(problem: ScalingProblem, scales: Tensor, tolerance: float, max_steps: int) -> ScalingSolution:
    """From `scales` [B, K], take Sinkhorn iterations while they are quick, and then Newton steps.

    A member drops out once it is within `tolerance`, has stalled at rounding, or has taken `max_steps`.
    """
    point = _DualPoint.at(problem, scales)
    positions = torch.arange(len(scales), device=scales.device)
    radius = torch.full_like(problem.slack, _FIRST_RADIUS)
    last_error = earlier_error = scales.new_full((len(scales),), torch.inf)
    finished, has_cycled, has_iterated = [], False, False
    for steps in count(1):
        residual = (point.log_wanted.exp() - point.log_use.exp()).abs_().sum(1)
        # Relative, so that a rare datum gets its digits too.
        error = (point.gap.abs() / (1 - neginf_to_zero(point.log_use))).amax(1)
        stalled = (residual <= 100 * FULL_PRECISION) & (error > 0.9 * earlier_error)
        done = (error <= tolerance) | stalled | residual.isnan() | (steps > max_steps)
        if tolerance > FULL_PRECISION:
            done |= residual <= tolerance
        if _log.isEnabledFor(logging.DEBUG):
            _log.debug("step %d, residual %.1e", steps, residual.max())
        earlier_error, last_error = last_error, error
        if bool(done.any()):
            ended, residual = select_members(point, done), select_members(residual, done)
            result = ScalingSolution(ended.log_teacher(), ended.scales, residual, torch.full_like(residual, steps))
            finished.append((select_members(positions, done), result))
            if bool(done.all()):
                break
            point = select_members(point, ~done)
            positions, radius, earlier_error, last_error = (
                select_members(part, ~done) for part in (positions, radius, earlier_error, last_error)
            )
        if point.is_linear_domain and not has_cycled:
            point, has_cycled, has_iterated = point.shifted(_sinkhorn_step(point, tolerance))[0], True, True
        # A Newton step is poor for a datum whose use is off by a large factor, and one Sinkhorn iteration mends that.
        elif not has_iterated and float(point.gap.abs().max()) > 1:
            point, has_iterated = point.shifted((1 - point.problem.slack) * point.gap)[0], True
        else:
            (point, radius), has_iterated = _newton_step(point, radius), False
    return merge_members(finished)


def _sinkhorn_step(point: _DualPoint, tolerance: float) -> Tensor:
    """The change in the scales [B, K] that Sinkhorn iterations make from `point`."""
    problem, kernel = point.problem, point.kernel
    anchor = ((1 - problem.slack) * point.log_wanted + problem.slack * point.offset).exp_()
    start = point.offset.exp().masked_fill_(point.unusable, 0)
    slack = problem.slack if bool(problem.slack.any()) else None
    factors = sinkhorn_iterations(
        problem.layout, kernel.values, start, anchor, kernel.hypothesis_prior, slack, tolerance / 4
    ).factors
    return factors.log().sub_(point.offset).nan_to_num_(0, 0, 0)


def _newton_step(point: _DualPoint, radius: Tensor) -> tuple[_DualPoint, Tensor]:
    """A damped Newton step with backtracking, of at most `radius` [B, 1]. Returns the new point and the next radius."""
    problem, kappa = point.problem, point.problem.kappa
    # Each row of the system is divided by the larger of its two shares, then by its diagonal.
    use, wanted = (-point.gap).clamp_max(0).exp(), point.gap.clamp_max(0).exp()
    excess = (-point.gap.abs()).expm1() * -point.gap.sign()
    leaving = kappa * wanted + excess.abs() / radius
    system = point.kernel.hypothesis_prior, leaving / (use + leaving), excess / (use + leaving)
    direction, _ = solve_hessian(problem.layout, point.learner_and_teacher(), *system, tolerance=_DIRECTION_TOLERANCE)
    direction = direction.nan_to_num(0, 0, 0)
    wanted = point.log_wanted.exp()
    slope = ((wanted - point.log_use.exp()) * direction).sum(1, keepdim=True)
    length = torch.ones_like(slope)
    for _ in range(_MAX_BACKTRACKS):
        step = length * direction
        shifted, growth = point.shifted(step)
        spent = (point.kernel.hypothesis_prior * growth).sum(1, keepdim=True)
        rounding = 2e-15 * (1 + (wanted * step.abs()).sum(1, keepdim=True))
        accepted = _soft_mean(step, point.log_wanted, kappa) - spent >= 0.1 * length * slope - rounding
        if bool(accepted.all()):
            break
        length = torch.where(accepted, length, length / 3)
    reach = step.abs().amax(1, keepdim=True)
    return shifted, torch.where(length == 1, 4 * radius, 2 * reach).clamp(1, _LAST_RADIUS)


def _soft_mean(step: Tensor, log_weights: Tensor, kappa: Tensor) -> Tensor:
    """-log Σ w exp(-κ step) / κ, with its digits kept as κ nears 0."""
    weights = log_weights.exp()
    mean = (weights * step).sum(1, keepdim=True)
    exponent = kappa * (mean - step)
    surplus = torch.where(exponent < 1, weights * exponent.expm1(), (log_weights + exponent).exp() - weights)
    return mean - surplus.sum(1, keepdim=True).log1p() / kappa.masked_fill(kappa == 0, 1)
