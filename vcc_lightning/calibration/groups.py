"""Fitting one model to many parts of the choices at once: to each person or condition, or to each training fold.

A part is a row of counts over the same cells, as a bootstrap sample is. Shapes use S parts and P free parameters.
"""

import math
from dataclasses import replace

import pandas as pd
import torch
from torch import Tensor

from vcc_lightning.calibration.likelihood import ChoiceModel
from vcc_lightning.calibration.optimize import (
    EXACTLY,
    NEGLIGIBLE,
    REACH,
    REJECTED_DROP,
    Fit,
    Maxima,
    Maximizer,
    Profile,
    highest_of_each,
    quadratic_model,
)

# Parts whose likelihoods on the grid are in memory at once.
_CHUNK = 1_000
_FIRST_STEP, _GROWTH, _MOST_STEPS = 0.3, 4.0, 16
# How near the root of the drop must come to that of REJECTED_DROP. Interpolation does the rest.
_NEAR = 0.02
# In nats: a profile that rises by this much has found another maximum.
_HIGHER = 1e-3
_MOST_RESTARTS, _FEW_PARAMETERS, _LEAST_CURVATURE = 3, 2, 0.01


def fit_parts(model: ChoiceModel, parts: Tensor, shared: Tensor) -> Maxima:
    """The maximum for each of `parts` [S, C], from the `shared` estimate [P] and from the peaks on the grid."""
    grid = model.space.grid()
    values = model.log_likelihood_grid(torch.cat([shared[None], grid]), parts)
    if not len(shared):
        return Maxima(grid.expand(len(parts), 0), values[0], torch.ones(len(parts), dtype=torch.bool))
    goals = values.amax(0)
    slices = [values[1:].masked_fill(grid[:, :1] != value, -torch.inf).max(0) for value in grid[:, 0].unique()]
    heights, places = (torch.stack(side) for side in zip(*slices, strict=True))
    is_peak = heights > heights.amax(0) - REACH
    is_peak[1:] &= heights[1:] > heights[:-1]
    is_peak[:-1] &= heights[:-1] >= heights[1:]
    starts = torch.cat([shared.expand(len(parts), -1), grid[places[is_peak]]])
    part = torch.cat([torch.arange(len(parts)), is_peak.nonzero()[:, 1]])
    return highest_of_each(Maximizer(model, parts, goals, EXACTLY).maximize(starts, part), part)


def fit_groups(model: ChoiceModel, groups: Tensor, shared: Tensor) -> list[Fit]:
    """A Fit for each of `groups` [S, C], with profiles as far as a likelihood ratio test allows and no bootstrap."""
    return [fit for parts in groups.split(_CHUNK) for fit in _profiled(model, parts, fit_parts(model, parts, shared))]


def _profiled(model: ChoiceModel, parts: Tensor, maxima: Maxima, restarts: int = _MOST_RESTARTS) -> list[Fit]:
    part, axis, visited = _walk_profiles(model, parts, maxima)
    drops = maxima.log_likelihoods[part] - visited.log_likelihoods
    coordinates = visited.points.gather(1, axis[:, None])[:, 0].numpy()
    walks = pd.Series(coordinates).groupby([part.numpy(), axis.numpy()]).indices
    fits, clamped, no_refits = [], drops.clamp_min(0).numpy(), maxima[torch.arange(0)]
    outdone = part[drops < -_HIGHER].unique()
    converged = maxima.converged.index_fill(0, outdone, False).tolist()
    for position, point in enumerate(maxima.points):
        walk = (walks[position, at] for at in range(len(point)))
        profiles = [
            Profile.around(own, coordinates[at], clamped[at]) for own, at in zip(point.tolist(), walk, strict=True)
        ]
        fits.append(Fit(point, float(maxima.log_likelihoods[position]), converged[position], profiles, no_refits))
    if len(outdone) and restarts:
        best = highest_of_each(visited[torch.isin(part, outdone)], part[torch.isin(part, outdone)])
        maximizer = Maximizer(model, parts[outdone], best.log_likelihoods, EXACTLY)
        again = _profiled(
            model, parts[outdone], maximizer.maximize(best.points, torch.arange(len(outdone))), restarts - 1
        )
        for position, fit in zip(outdone.tolist(), again, strict=True):
            fits[position] = fit
    return fits


def _walk_profiles(model: ChoiceModel, parts: Tensor, maxima: Maxima) -> tuple[Tensor, Tensor, Maxima]:
    """Follow each profile both ways from its maximum, until it has dropped by REJECTED_DROP or reached its bound.

    The root of the drop is nearly linear, so this is the secant method on it. Returns each point that was visited, with
    its part and its axis.
    """
    upper, goal = model.space.upper, math.sqrt(REJECTED_DROP)
    part, axis, is_up = torch.ones(len(parts), len(upper), 2).nonzero().T
    if not len(part):
        return part, axis, maxima[part]
    maximizer = Maximizer(model, parts, maxima.log_likelihoods, NEGLIGIBLE)
    points, sign = maxima.points[part], 2 * is_up - 1
    centre, bound = maxima.points[part, axis], upper[axis] * is_up
    # The distance and the root of the drop, at the farthest point inside the interval and the nearest one outside.
    inside, outside = centre.new_zeros(len(part), 2), centre.new_full((len(part), 2), torch.inf)
    distance, active, steps = torch.full_like(centre, _FIRST_STEP), torch.arange(len(part)), []
    for _ in range(_MOST_STEPS):
        reached = (centre + sign * distance).clamp_min(0).minimum(upper[axis])[active]
        found = maximizer.maximize(
            points[active].scatter(1, axis[active, None], reached[:, None]), part[active], axis[active]
        )
        steps.append((part[active], axis[active], *vars(found).values()))
        root = (maxima.log_likelihoods[part[active]] - found.log_likelihoods).clamp(0, 1e12).sqrt()
        latest, is_inside = torch.stack([(reached - centre[active]).abs(), root], 1), root < goal
        inside[active[is_inside]], outside[active[~is_inside]] = latest[is_inside], latest[~is_inside]
        points[active[is_inside]] = found.points[is_inside]
        share = ((goal - inside[:, 1]) / (outside[:, 1] - inside[:, 1])).clamp(0.05, 0.95)
        onwards = inside[:, 0] * (1.1 * goal / inside[:, 1]).clamp_max(_GROWTH)
        distance = torch.where(outside[:, 0].isinf(), onwards, inside[:, 0].lerp(outside[:, 0], share))
        is_found = ((root - goal).abs() < _NEAR) & outside[active, 0].isfinite()
        active = active[~is_found & ~(is_inside & (reached == bound[active]))]
        if not len(active):
            break
    part, axis, *visited = map(torch.cat, zip(*steps, strict=True))
    return part, axis, Maxima(*visited)


def fit_from_starts(model: ChoiceModel, counts: Tensor, samples: Tensor, starts: Tensor) -> tuple[ChoiceModel, Fit]:
    """Fit `counts` [C] and their `samples` [S, C] from a few `starts`, with no grid. The model gains its curvature."""
    goals = model.log_likelihood_grid(starts, counts[None]).amax(0)
    found = Maximizer(model, counts[None], goals, EXACTLY).maximize(starts)
    best, zero = found[found.log_likelihoods.argmax()[None]], torch.zeros(1, dtype=torch.long)
    if starts.shape[1] > _FEW_PARAMETERS:
        unpinned = torch.zeros_like(best.points, dtype=torch.bool)
        hessian = quadratic_model(
            lambda at, own: model.value_and_grad(at, counts[None], own), best.points, zero, unpinned
        )[2]
        sizes, axes = torch.linalg.eigh(hessian[0])
        model = replace(model, curvature=axes * sizes.abs().clamp_min(_LEAST_CURVATURE) @ axes.T / counts.sum())
    (fit,) = _profiled(model, counts[None], best)
    if len(samples):
        maximizer = Maximizer(model, samples, model.log_likelihood_grid(fit.point[None], samples)[0], NEGLIGIBLE)
        fit = replace(fit, refits=maximizer.maximize(fit.point.repeat(len(samples), 1), torch.arange(len(samples))))
    return model, fit


def held_out_log_probs(model: ChoiceModel, folds: Tensor, shared: Tensor) -> tuple[Tensor, bool]:
    """The cells' log-probabilities [S, C] under the fit to all `folds` [S, C] but one, and whether those converged."""
    fits = [fit_parts(model, (folds.sum(0) - held).clamp_min(0), shared) for held in folds.split(_CHUNK)]
    points = torch.cat([own.points for own in fits]).split(model.chunk_size)
    return torch.cat([model.log_probs(own)[0] for own in points]), all(bool(own.converged.all()) for own in fits)


def compare_with_shared(shared: dict, groups: pd.DataFrame) -> dict[str, float]:
    """The scores of one model's `groups` taken together, beside those in the row of its `shared` fit."""
    log_likelihood, parameters = float(groups["log_likelihood"].sum()), shared["parameters"] * len(groups)
    return {
        "log_likelihood": log_likelihood,
        "parameters": parameters,
        **information_criteria(log_likelihood, parameters, groups["choices"].sum()),
        **{f"shared_{name}": shared[name] for name in ("log_likelihood", "parameters", "aic", "bic")},
    }


def information_criteria(log_likelihood: float, parameters: int, choices: float) -> dict[str, float]:
    return {"aic": 2 * parameters - 2 * log_likelihood, "bic": math.log(choices) * parameters - 2 * log_likelihood}
