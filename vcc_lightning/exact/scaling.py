"""The equation that every exact answer comes down to: find the scales a for which

    q(d|h) ∝ μ(d) exp(a(d) + log_kernel(d, h))    uses the data as    f_T ∝ μ exp(-κ a).

For the teacher's step, log_kernel = -cost / ε and κ = ε / δ. It is held as slack = κ / (1 + κ), which
runs from 0 (f_T = μ is a constraint) to 1 (a = 0). The solution is the top of the concave dual

    -Σ_h ν(h) log Σ_d μ(d) exp(a(d) + log_kernel(d, h))  -  log Σ_d μ(d) exp(-κ a(d)) / κ.
"""

import logging
from dataclasses import dataclass, replace
from itertools import count

import torch
from torch import Tensor

from vcc_lightning.exact.chain import solve_chain
from vcc_lightning.exact.layout import Layout, finite_part, joined, members

FULL_PRECISION = 1e-14
# A residual under this counts as converged.
TOLERANCE = 1e-10
# Mass that a stage leaves out of place has ever further to go in the next ones.
_STAGE_TOLERANCE = 1e-11
_MAX_STEPS = 200
_MAX_WARM_STEPS = 30
_MAX_BACKTRACKS = 20
_COOLING = 4.0
_HOTTEST = 1e13
# In nats. A longer step than the last radius would take digits from the teacher.
_EASY_RANGE = 30.0
_FIRST_RADIUS, _LAST_RADIUS = 8.0, 1e4
_PLAIN_RANGE = 100.0
_log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Scaling:
    layout: Layout
    log_kernel: Tensor  # entries
    log_data_prior: Tensor  # [B, K]
    log_hypothesis_prior: Tensor  # [B, N]
    slack: Tensor  # [B, 1]

    @property
    def kappa(self) -> Tensor:
        return self.slack / (1 - self.slack)

    def bayes(self, log_teacher: Tensor) -> tuple[Tensor, Tensor]:
        """log p(h|d) ∝ q ν, and log f_T."""
        return self.layout.rows.normalise(log_teacher + self.layout.columns.spread(self.log_hypothesis_prior))

    def log_teacher(self, scales: Tensor | None = None) -> Tensor:
        rows, columns = self.layout.rows, self.layout.columns
        logits = self.log_kernel
        if scales is not None:
            # Scales can be huge and nearly equal. Their differences are exact, so those come first.
            top = finite_part(columns.max(logits + rows.spread(scales)))
            logits = (rows.spread(scales) - columns.spread(top)).add_(logits)
        return columns.normalise(logits + rows.spread(self.log_data_prior))[0]


@dataclass(frozen=True)
class Scaled:
    log_teacher: Tensor  # entries
    scales: Tensor  # [B, K]
    residual: Tensor  # ℓ1 between the two sides of the equation for f_T, [B]
    steps: Tensor  # [B]


@torch.no_grad()
def scale(problem: Scaling, start: Tensor | None = None, tolerance: float = FULL_PRECISION) -> Scaled:
    """Solve `problem` as far as `tolerance` or rounding allows. `start` holds the scales of a nearby one."""
    coupled = problem.slack[:, 0] < 1
    if not bool(coupled.any()):
        nothing = torch.zeros_like(problem.slack[:, 0])
        return Scaled(problem.log_teacher(), torch.zeros_like(problem.log_data_prior), nothing, nothing + 1)
    if not bool(coupled.all()):
        kinds = (coupled, ~coupled)
        parts = [scale(members(problem, kind), members(start, kind), tolerance) for kind in kinds]
        return joined([(kind.nonzero()[:, 0], part) for kind, part in zip(kinds, parts, strict=True)])
    if start is None:
        return _cool(problem, tolerance)
    warm = _ascend(problem, start, tolerance, _MAX_WARM_STEPS)
    solved = warm.residual <= max(tolerance, TOLERANCE / 100)
    if bool(solved.all()):
        return warm
    cold = _cool(members(problem, ~solved), tolerance)
    return joined([(solved.nonzero()[:, 0], members(warm, solved)), ((~solved).nonzero()[:, 0], cold)])


def _cool(problem: Scaling, tolerance: float) -> Scaled:
    """Bring ε down in stages, since Newton's method needs a good start where the kernel's range is wide."""
    heat = _first_heat(problem)
    scales, steps = torch.zeros_like(problem.log_data_prior), torch.zeros_like(heat[:, 0])
    while bool((hot := heat[:, 0] > 1).any()):
        part, part_heat = members(problem, hot), heat[hot]
        kappa = part.kappa * part_heat
        stage = replace(part, log_kernel=part.log_kernel / part_heat.unsqueeze(-1), slack=kappa / (1 + kappa))
        found = _ascend(stage, scales[hot], max(tolerance, _STAGE_TOLERANCE), _MAX_STEPS)
        heat = (heat / _COOLING).clamp_min(1)
        scales[hot] = found.scales * part_heat / heat[hot]
        steps[hot] += found.steps
        del stage, found
    final = _ascend(problem, scales, tolerance, _MAX_STEPS)
    return replace(final, steps=final.steps + steps)


def _first_heat(problem: Scaling) -> Tensor:
    """The factor on ε at which the scales stay small, [B, 1]."""
    logs = problem.layout.columns.centre(problem.log_kernel)[0]
    has_zeros = logs.amin((1, 2)).isneginf() | (problem.layout.cells is not None)
    heat = logs.nan_to_num_(neginf=0).amin((1, 2)).unsqueeze(1) / -_EASY_RANGE
    # Zeros that keep f_T from μ drive the scales to 1/κ, and no kernel drives them further.
    heat = heat.masked_fill(has_zeros.unsqueeze(1) & (problem.slack > 0), torch.inf)
    return torch.minimum(heat, 1 / (_COOLING * problem.kappa)).clamp(1, _HOTTEST)


@dataclass(frozen=True)
class _Point:
    """A teacher on the way up. It is moved itself, since large scales would not keep a small step's digits."""

    problem: Scaling
    log_teacher: Tensor
    scales: Tensor
    learner: Tensor
    log_use: Tensor  # log f_T
    log_wanted: Tensor  # the equation's other side
    gap: Tensor  # log_wanted - log_use, and 0 for a datum that cannot be used

    @staticmethod
    def at(problem: Scaling, log_teacher: Tensor, scales: Tensor) -> "_Point":
        log_learner, log_use = problem.bayes(log_teacher)
        unusable = log_use.isneginf()
        log_wanted = (problem.log_data_prior - problem.kappa * scales).masked_fill(unusable, -torch.inf).log_softmax(1)
        gap = (log_wanted - log_use).masked_fill(unusable, 0)
        return _Point(problem, log_teacher, scales, log_learner.exp_(), log_use, log_wanted, gap)

    def moved(self, step: Tensor) -> tuple[Tensor, Tensor]:
        """The log-teacher after `step`, and the change in the log of each column's sum."""
        layout = self.problem.layout
        return layout.columns.normalise(self.log_teacher + layout.rows.spread(step))


def _ascend(problem: Scaling, scales: Tensor, tolerance: float, max_steps: int) -> Scaled:
    """Sweeps, with a Newton step in between for as long as they are slow. Solved members drop out."""
    point = _Point.at(problem, problem.log_teacher(scales), scales)
    positions = torch.arange(len(scales), device=scales.device)
    radius = torch.full_like(problem.slack, _FIRST_RADIUS)
    history = scales.new_full((len(scales), 2), torch.inf)
    finished, swept, last_residual = [], False, history[:, 0]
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
        if bool(done.any()):
            result = Scaled(point.log_teacher, point.scales, residual, torch.full_like(residual, steps))
            finished.append((positions[done], members(result, done)))
            if bool(done.all()):
                break
        slow = swept and bool((residual > last_residual / 100)[~done].any())
        history = torch.stack([history[:, 1], error], 1)
        point = members(point, ~done)
        positions, radius, history, last_residual = (part[~done] for part in (positions, radius, history, residual))
        if slow:
            step, log_teacher, radius = _newton_step(point, radius)
        else:
            step = _sweeps(point, tolerance)
            log_teacher = point.moved(step)[0]
        point, swept = _Point.at(point.problem, log_teacher, point.scales + step), not slow
    return joined(finished)


def _sweeps(point: _Point, tolerance: float) -> Tensor:
    """Damped Sinkhorn updates, for about as long as a Newton step would take."""
    layout, slack = point.problem.layout, point.problem.slack
    step = (1 - slack) * point.gap
    budget = min(layout.shape) // 32
    if budget == 0 or float(step.abs().max()) > _PLAIN_RANGE:
        return step
    # The further ones need two products each and no exponential of a matrix.
    teacher = point.log_teacher.exp()
    for _ in range(budget):
        totals = layout.columns.dot(teacher, step.exp())
        growth = layout.rows.dot(point.learner, 1 / totals.masked_fill(totals == 0, 1))
        better = (1 - slack) * (point.gap - finite_part(growth.log()))
        change = (better - step).abs().max()
        if float(better.abs().max()) > _PLAIN_RANGE:
            break
        step = better
        if float(change) <= tolerance / 4:
            break
    return step


def _newton_step(point: _Point, radius: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """A step that raises the dual and moves no scale by more than `radius`; its log-teacher; the next radius."""
    problem, kappa = point.problem, point.problem.kappa
    # Each row of the system is divided by the larger of its two shares, then by its diagonal.
    use, wanted = (-point.gap).clamp_max(0).exp(), point.gap.clamp_max(0).exp()
    excess = (-point.gap.abs()).expm1() * -point.gap.sign()
    leaving = kappa * wanted + excess.abs() / radius
    direction = solve_chain(
        problem.layout, point.learner, point.log_teacher.exp(), leaving / (use + leaving), excess / (use + leaving)
    ).nan_to_num(0, 0, 0)
    wanted = point.log_wanted.exp()
    slope = ((wanted - point.log_use.exp()) * direction).sum(1, keepdim=True)
    length = torch.ones_like(slope)
    for _ in range(_MAX_BACKTRACKS):
        step = length * direction
        log_teacher, log_totals = point.moved(step)
        spent = (problem.log_hypothesis_prior.exp() * finite_part(log_totals)).sum(1, keepdim=True)
        rounding = 2e-15 * (1 + (wanted * step.abs()).sum(1, keepdim=True))
        accepted = _soft_mean(step, point.log_wanted, kappa) - spent >= 0.1 * length * slope - rounding
        if bool(accepted.all()):
            break
        length = torch.where(accepted, length, length / 3)
    reach = step.abs().amax(1, keepdim=True)
    return step, log_teacher, torch.where(length == 1, 4 * radius, 2 * reach).clamp(1, _LAST_RADIUS)


def _soft_mean(step: Tensor, log_weights: Tensor, kappa: Tensor) -> Tensor:
    """-log Σ w exp(-κ step) / κ, with its digits kept as κ nears 0."""
    weights = log_weights.exp()
    mean = (weights * step).sum(1, keepdim=True)
    exponent = kappa * (mean - step)
    surplus = torch.where(exponent < 1, weights * exponent.expm1(), (log_weights + exponent).exp() - weights)
    return mean - surplus.sum(1, keepdim=True).log1p() / kappa.masked_fill(kappa == 0, 1)
