"""Maximum likelihood by Newton's method, in a batch. SciPy would take the many small problems one at a time.

1. Evaluate the likelihood on a grid.
2. Profile each parameter at its grid values: maximise over the other parameters.
3. Maximise from every local maximum of every profile. The highest result is the estimate.
4. Profile again, closely spaced around the estimate.
5. For each bootstrap sample, maximise from the best of all those points, and from each rival maximum.
"""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import pandas as pd
import torch
from scipy.interpolate import CubicSpline
from torch import Tensor

from vcc_lightning.calibration.likelihood import IMPOSSIBLE, ChoiceModel

_MOST_STEPS = 100
_DIFFERENCE_STEP = 1e-6
_LEAST_RADIUS = 1e-9
_LEAST_CURVATURE = 1e-9
# In nats: a search that stalls with less than this to gain has arrived.
NEGLIGIBLE = 1e-5
# Half of the 95% point of χ² with one degree of freedom: a likelihood ratio test rejects a larger drop.
REJECTED_DROP = 1.920729410347062
# Points [M, P] and their members' positions [M], to values [M] and gradients [M, P].
ValueAndGrad = Callable[[Tensor, Tensor], tuple[Tensor, Tensor]]
# Values [M] and their members' positions [M], to the gains that are not worth another step [M].
Tolerance = Callable[[Tensor, Tensor], Tensor]
# Distances from the estimate, in coordinates.
_CLOSE = [sign * 0.003 * 2**power for sign in (-1, 1) for power in range(8)]
_MOST_MAXIMA, _FEW_AT_ONCE = 12, 20
_MOST_RIVALS = 3
# In nats: the estimate's accuracy. The bootstrap's own noise is far above NEGLIGIBLE, so its fits stop there.
EXACTLY = 1e-9
_ROUNDING = 1e-14
# A point far below the best needs only this share of the distance as its accuracy.
_ROUGHLY = 1e-3
# In nats: maxima whose likelihoods agree this well for every sample are the same.
_ALIKE = 0.1
# In nats: a sample gains less than this by moving away from a maximum of the real data.
REACH = 4.0


@dataclass(frozen=True)
class Maxima:
    """Where each of M maximisations ended."""

    points: Tensor  # [M, P]
    log_likelihoods: Tensor  # [M]
    converged: Tensor  # [M]

    def __getitem__(self, chosen: Tensor) -> "Maxima":
        return Maxima(self.points[chosen], self.log_likelihoods[chosen], self.converged[chosen])


def maximize(
    value_and_grad: ValueAndGrad,
    starts: Tensor,
    upper: Tensor,
    tolerance: Tolerance,
    pinned: Tensor | None = None,
    curvatures: Tensor | None = None,
) -> Maxima:
    """From each of `starts` [M, P] to a local maximum between 0 and `upper` [P]. `pinned` [M, P] coordinates stay.

    From given `curvatures` [M, P, P], BFGS keeps the Hessians up to date, so that a step takes one gradient and not P.
    """
    pinned = torch.zeros_like(starts, dtype=torch.bool) if pinned is None else pinned
    points, active = starts.clone(), torch.arange(len(starts))
    skipped = pinned | (curvatures is not None)
    log_likelihoods, gradients, hessians = quadratic_model(value_and_grad, points, active, skipped)
    hessians = hessians if curvatures is None else -curvatures
    radius, converged = torch.ones_like(log_likelihoods), torch.zeros_like(log_likelihoods, dtype=torch.bool)
    for _ in range(_MOST_STEPS):
        at, gradient, log_likelihood = points[active], gradients[active], log_likelihoods[active]
        held = pinned[active] | ((at <= 0) & (gradient <= 0)) | ((at >= upper) & (gradient >= 0))
        step, gain = _newton_step(gradient, hessians[active], held, radius[active])
        small = tolerance(log_likelihood, active)
        converged[active] = (gain <= small.clamp_min(NEGLIGIBLE)) & log_likelihood.isfinite()
        going = (gain > small) & (radius[active] > _LEAST_RADIUS)
        if not bool(going.any()):
            break
        active, step, trial = active[going], step[going], (at + step)[going].clamp_min(0).minimum(upper)
        found = quadratic_model(value_and_grad, trial, active, skipped[active])
        if curvatures is not None:
            hessians[active] = -_bfgs(-hessians[active], trial - points[active], gradients[active] - found[1])
            found = *found[:2], hessians[active]
        higher = found[0] > log_likelihoods[active]
        for kept, new in zip((points, log_likelihoods, gradients, hessians), (trial, *found), strict=True):
            kept[active[higher]] = new[higher]
        shorter = step.abs().amax(1).minimum(radius[active]) / 4
        radius[active] = torch.where(higher, (2 * radius[active]).clamp_max(2), shorter)
    return Maxima(points, log_likelihoods, converged)


def _bfgs(curvature: Tensor, step: Tensor, change: Tensor) -> Tensor:
    """`curvature` [M, P, P] after a `step` [M, P], over which the gradient fell by `change` [M, P]."""
    expected = (curvature @ step[:, :, None])[:, :, 0]
    new, old = (own[:, :, None] * own[:, None] / (own * step).sum(1)[:, None, None] for own in (change, expected))
    is_concave = ((change * step).sum(1) > 1e-8 * (expected * step).sum(1)) & (new - old).isfinite().all(2).all(1)
    return torch.where(is_concave[:, None, None], curvature + new - old, curvature)


def quadratic_model(
    value_and_grad: ValueAndGrad, points: Tensor, members: Tensor, pinned: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    """Values, gradients and Hessians. The Hessians are finite differences, since δ allows first derivatives only."""
    count, (member, axis) = len(points), (~pinned).nonzero().T
    nudge = torch.where(points[member, axis] > _DIFFERENCE_STEP, -_DIFFERENCE_STEP, _DIFFERENCE_STEP).to(points.dtype)
    nudged = points[member].index_put((torch.arange(len(axis)), axis), nudge, accumulate=True)
    log_likelihoods, gradients = value_and_grad(torch.cat([points, nudged]), torch.cat([members, members[member]]))
    hessians = points.new_zeros(*points.shape, points.shape[1])
    hessians[member, axis] = (gradients[count:] - gradients[member]) / nudge[:, None]
    return log_likelihoods[:count], gradients[:count], (hessians + hessians.mT) / 2


def _newton_step(gradient: Tensor, hessian: Tensor, held: Tensor, radius: Tensor) -> tuple[Tensor, Tensor]:
    """Newton's step, turned uphill and cut to `radius` along each axis of curvature, and the uncut step's gain."""
    curvature, axes = torch.linalg.eigh(hessian.masked_fill(held[:, :, None] | held[:, None], 0))
    slope = (gradient.masked_fill(held, 0)[:, None] @ axes)[:, 0]
    # Along a flat ridge, both are rounding.
    lengths = slope / curvature.abs().clamp_min(_LEAST_CURVATURE)
    step = axes @ lengths.clamp(-radius[:, None], radius[:, None])[:, :, None]
    return step[:, :, 0].masked_fill(held, 0), (slope * lengths.clamp(-1, 1)).sum(1) / 2


@dataclass(frozen=True)
class Profile:
    """The best log-likelihood at several values of one parameter."""

    coordinates: np.ndarray  # rising, with the estimate among them
    drops: np.ndarray  # in log-likelihood, from the estimate's

    @staticmethod
    def around(estimate: float, coordinates: np.ndarray, drops: np.ndarray) -> "Profile":
        coordinates, order = np.unique(np.append(estimate, coordinates), return_index=True)
        return Profile(coordinates, np.append(0, drops)[order])


@dataclass(frozen=True)
class Fit:
    """One model's estimate, with its profiles and its bootstrap fits."""

    point: Tensor  # [P]
    log_likelihood: float
    converged: bool
    profiles: list[Profile]  # one for each parameter
    refits: Maxima  # one for each bootstrap sample


@dataclass(frozen=True)
class Maximizer:
    """Maximises the likelihood of many samples side by side."""

    model: ChoiceModel
    samples: Tensor  # [S, C]
    goals: Tensor  # the best log-likelihoods that are known, [S]
    accuracy: float

    def maximize(self, starts: Tensor, sample: Tensor | None = None, pinned_axes: Tensor | None = None) -> Maxima:
        """From `starts` [M, P], each on its own `sample` [M]. `pinned_axes` [M] names a parameter to hold fixed."""
        own = torch.zeros(len(starts), dtype=torch.long) if sample is None else sample
        upper = self.model.space.upper
        if pinned_axes is not None and len(upper) == 1:
            found = self.model.log_likelihoods(starts, self.samples, own)
            return Maxima(starts.clone(), found, found.isfinite())
        curvature = self.model.curvature
        maxima = maximize(
            lambda points, members: self.model.value_and_grad(points, self.samples, own[members]),
            starts,
            upper,
            lambda log_likelihoods, members: self._tolerance(log_likelihoods, self.goals[own[members]]),
            None if pinned_axes is None else pinned_axes[:, None] == torch.arange(len(upper)),
            None if curvature is None else self.samples.sum(1)[own, None, None] * curvature,
        )
        # Where the likelihood levels off, Newton's method stops at a large value that means nothing, so try the bound.
        for axis, parameter in enumerate(self.model.space.parameters if pinned_axes is None else ()):
            moved = maxima.points.clone()
            moved[:, axis] = upper[axis] * (moved[:, axis] > upper[axis] / 2 if parameter.signed else 1)
            log_likelihoods = self.model.log_likelihoods(moved, self.samples, own)
            level = log_likelihoods >= maxima.log_likelihoods - self._tolerance(log_likelihoods, log_likelihoods)
            maxima.points[level], maxima.log_likelihoods[level] = moved[level], log_likelihoods[level]
        return maxima

    def _tolerance(self, log_likelihoods: Tensor, goals: Tensor) -> Tensor:
        return (self.accuracy + _ROUNDING * goals.abs()).maximum(_ROUGHLY * (goals - log_likelihoods))


def fit_model(model: ChoiceModel, counts: Tensor, samples: Tensor) -> Fit:
    """Fit `model` to the `counts` [C] of its cells, and to their bootstrap `samples` [S, C]."""
    grid = model.space.grid()
    log_likelihoods = model.log_likelihood_grid(grid, counts[None])[:, 0]
    no_refits = Maxima(grid[:0], log_likelihoods[:0], log_likelihoods[:0].bool())
    if not model.space.parameters:
        return Fit(grid[0], float(log_likelihoods[0]), True, [], no_refits)

    def maximizer(known: Tensor) -> Maximizer:
        return Maximizer(model, counts[None], known.amax(0, keepdim=True), EXACTLY)

    wide_axes, starts = _best_of_each_slice(grid, log_likelihoods)
    wide = maximizer(log_likelihoods).maximize(starts, pinned_axes=wide_axes)
    maxima = maximizer(wide.log_likelihoods).maximize(_profile_maxima(wide_axes, wide))
    maxima = maxima[maxima.log_likelihoods.argsort(descending=True, stable=True)]
    point, log_likelihood = maxima.points[0], maxima.log_likelihoods[0]
    close_axes, starts = _around(point, model.space.upper)
    close = maximizer(maxima.log_likelihoods).maximize(starts, pinned_axes=close_axes)
    axes, points = torch.cat([wide_axes, close_axes]), torch.cat([wide.points, close.points])
    drops = log_likelihood - torch.cat([wide.log_likelihoods, close.log_likelihoods])
    profiles = [
        Profile.around(own, points[axes == axis, axis].numpy(), drops[axes == axis].clamp_min(0).numpy())
        for axis, own in enumerate(point.tolist())
    ]
    converged = bool(maxima.converged[0]) and bool(drops.min() > -NEGLIGIBLE - _ROUNDING * log_likelihood.abs())
    refits = no_refits
    if len(samples) and len(point) == 1 and model.chunk_size < _FEW_AT_ONCE:
        refits = _interpolated_fits(model, samples, points.unique(dim=0))
    elif len(samples):
        refits = _bootstrap_fits(model, samples, torch.cat([maxima.points, points, grid]), maxima)
    return Fit(point, float(log_likelihood), converged, profiles, refits)


def _best_of_each_slice(grid: Tensor, log_likelihoods: Tensor) -> tuple[Tensor, Tensor]:
    """For each parameter and each of its grid values: that parameter's axis, and the best grid point there."""
    slices = [(axis, grid[:, axis] == value) for axis in range(grid.shape[1]) for value in grid[:, axis].unique()]
    starts = torch.stack([grid[inside][log_likelihoods[inside].argmax()] for _, inside in slices])
    return torch.tensor([axis for axis, _ in slices]), starts


def _around(point: Tensor, upper: Tensor) -> tuple[Tensor, Tensor]:
    """Axes and starts for the closely spaced profiles around `point`."""
    axes = torch.arange(len(point)).repeat_interleave(len(_CLOSE))
    starts = point + torch.eye(len(point))[axes] * point.new_tensor(_CLOSE * len(point))[:, None]
    inside = ((starts >= 0) & (starts <= upper)).all(1)
    return axes[inside], starts[inside]


def _profile_maxima(axes: Tensor, profiles: Maxima) -> Tensor:
    """The highest local maxima of the profiles, each with its neighbours, since a narrow peak may lie between."""
    log_likelihoods, joined = profiles.log_likelihoods, axes[1:] == axes[:-1]
    is_maximum = torch.ones_like(axes, dtype=torch.bool)
    is_maximum[1:] &= ~joined | (log_likelihoods[1:] > log_likelihoods[:-1])
    is_maximum[:-1] &= ~joined | (log_likelihoods[:-1] >= log_likelihoods[1:])
    best = log_likelihoods.masked_fill(~is_maximum, -torch.inf).topk(min(_MOST_MAXIMA, int(is_maximum.sum()))).indices
    starts = torch.cat([best - 1, best, best + 1]).clamp(0, len(axes) - 1).unique()
    # Twice as unlikely in logs, a start is on a cliff that takes dozens of steps and leads to no other peak.
    return profiles.points[starts[log_likelihoods[starts] >= 2 * log_likelihoods.max() - REACH]]


def _bootstrap_fits(model: ChoiceModel, samples: Tensor, visited: Tensor, maxima: Maxima) -> Maxima:
    """The maximum for each of `samples`. `visited` starts with the real data's `maxima`, the highest first."""
    values = model.log_likelihood_grid(visited, samples)
    goals, best = values.max(0)
    rivals = [0]
    for position in range(1, len(maxima.points)):
        is_new = bool(((values[rivals] - values[position]).abs().amax(1) > _ALIKE).all())
        if is_new and len(rivals) <= _MOST_RIVALS:
            rivals.append(position)
    # A sample with only one maximum in reach has nothing to choose between.
    in_reach = values[rivals] > goals - REACH
    rival, sample = (in_reach & (in_reach.sum(0) > 1)).nonzero().T
    start = torch.cat([best, torch.tensor(rivals)[rival]])
    start, sample = torch.stack([start, torch.cat([torch.arange(len(samples)), sample])]).unique(dim=1)
    return highest_of_each(Maximizer(model, samples, goals, NEGLIGIBLE).maximize(visited[start], sample), sample)


def _interpolated_fits(model: ChoiceModel, samples: Tensor, points: Tensor) -> Maxima:
    """The maximum for each of `samples`, on a spline through rising `points` [M, 1]. For a costly model."""
    values, knots = model.log_likelihood_grid(points, samples).clamp_min(IMPOSSIBLE).numpy(), points[:, 0].numpy()
    found = []
    for column in values.T:
        # Only the neighbours of the best point count, since a far one may be impossible.
        near = slice(max(column.argmax() - 3, 0), column.argmax() + 4)
        spline = CubicSpline(knots[near], column[near])
        tried = np.append(spline.derivative().roots(extrapolate=False), knots[column.argmax()])
        found.append(tried[np.nanargmax(spline(tried))])
    return Maxima(
        torch.tensor(found)[:, None], torch.from_numpy(values.max(0)), torch.ones(len(found), dtype=torch.bool)
    )


def highest_of_each(found: Maxima, sample: Tensor) -> Maxima:
    """The best of the maxima that were `found` for each `sample` [M], in the samples' order."""
    highest = pd.Series(found.log_likelihoods.numpy()).groupby(sample.numpy()).idxmax()
    return found[torch.tensor(highest.to_numpy())]
