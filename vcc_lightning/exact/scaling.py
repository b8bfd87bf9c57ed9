"""Solving the scaling equation from any start, or from none."""

from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor

from vcc_lightning.exact.ascent import ascend
from vcc_lightning.exact.equation import FULL_PRECISION, TOLERANCE, Scaled, Scaling
from vcc_lightning.exact.layout import joined, members
from vcc_lightning.exact.memory import roomy


class _Pace(NamedTuple):
    stage_tolerance: float
    max_steps: int


# Mass that a stage leaves out of place has ever further to go in the next ones, so haste can fail.
_HASTY, _CAREFUL = _Pace(1e-3, 30), _Pace(1e-11, 200)
_COOLING = 4.0
_HOTTEST = 1e13
# In nats: a kernel of this range needs no cooling.
_EASY_RANGE = 30.0
_NEAR = 4.0


@torch.no_grad()
def scale(problem: Scaling, start: Tensor | None = None, tolerance: float = FULL_PRECISION) -> Scaled:
    """Solve `problem` as far as `tolerance` or rounding allows. `start` holds the scales of a nearby one."""
    coupled = problem.slack[:, 0] < 1
    if not bool(coupled.any()):
        nothing = torch.zeros_like(problem.slack[:, 0])
        logits = roomy(torch.add, problem.log_kernel, problem.layout.rows.spread(problem.log_data_prior))
        scales = torch.zeros_like(problem.log_data_prior)
        return Scaled(problem.layout.columns.normalise(logits)[0], scales, nothing, nothing + 1)
    if not bool(coupled.all()):
        kinds = (coupled, ~coupled)
        parts = [scale(members(problem, kind), members(start, kind), tolerance) for kind in kinds]
        return joined([(kind.nonzero()[:, 0], part) for kind, part in zip(kinds, parts, strict=True)])
    if start is None:
        quick = _cool(problem, _hopeful_heat(problem), tolerance, _HASTY)
    else:
        quick = ascend(problem, start, tolerance, _HASTY.max_steps)
    solved = quick.residual <= max(tolerance, TOLERANCE / 100)
    if bool(solved.all()):
        return quick
    hard = members(problem, ~solved)
    slow = _cool(hard, _safe_heat(hard), tolerance, _CAREFUL)
    return joined([(solved.nonzero()[:, 0], members(quick, solved)), ((~solved).nonzero()[:, 0], slow)])


def _cool(problem: Scaling, heat: Tensor, tolerance: float, pace: _Pace) -> Scaled:
    """Bring ε down from `heat` times itself in stages, since Newton's method needs a good start."""
    # No kernel drives the scales beyond 1/κ.
    heat = torch.minimum(heat, 1 / (_COOLING * problem.kappa)).clamp(1, _HOTTEST)
    scales, steps = torch.zeros_like(problem.log_data_prior), torch.zeros_like(heat[:, 0])
    while bool((hot := heat[:, 0] > 1).any()):
        part, part_heat = members(problem, hot), heat[hot]
        kappa = part.kappa * part_heat
        stage = replace(part, log_kernel=part.log_kernel / part_heat.unsqueeze(-1), slack=kappa / (1 + kappa))
        found = ascend(stage, scales[hot], max(tolerance, pace.stage_tolerance), pace.max_steps)
        heat = (heat / _COOLING).clamp_min(1)
        scales[hot] = found.scales * part_heat / heat[hot]
        steps[hot] += found.steps
        del stage, found
    final = ascend(problem, scales, tolerance, pace.max_steps)
    return replace(final, steps=final.steps + steps)


def _hopeful_heat(problem: Scaling) -> Tensor:
    """The factor on ε at which every datum is near the best for some hypothesis, [B, 1]. Most problems need no more."""
    layout = problem.layout
    if layout.cells is not None or float(problem.log_kernel.min()) == -torch.inf:
        return _safe_heat(problem)
    return layout.rows.max(layout.columns.centre(problem.log_kernel)[0]).amin(1, keepdim=True) / -_NEAR


def _safe_heat(problem: Scaling) -> Tensor:
    """The factor on ε at which the scales stay small, [B, 1]."""
    logs = problem.layout.columns.centre(problem.log_kernel)[0]
    has_zeros = logs.amin((1, 2)).isneginf() | (problem.layout.cells is not None)
    heat = logs.nan_to_num_(neginf=0).amin((1, 2)).unsqueeze(1) / -_EASY_RANGE
    # Zeros that keep f_T from μ drive the scales to 1/κ.
    return heat.masked_fill(has_zeros.unsqueeze(1) & (problem.slack > 0), torch.inf)
