"""A model's maximum likelihood, its profiles, and its fits to bootstrap samples.

1. The likelihood on a grid.
2. Each parameter's profile at its grid values: the best that the other parameters can do.
3. A climb from every peak of every profile. The highest is the estimate.
4. The profiles again, closely spaced around the estimate.
5. For each sample, a climb from whichever of all those points suits it best, and from each rival peak.
"""

from dataclasses import dataclass

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from vcc_lightning.calibration.likelihood import Model
from vcc_lightning.calibration.newton import NEGLIGIBLE, Peaks, climb

# Distances from the estimate, in coordinates.
_CLOSE = [sign * 0.003 * 2**power for sign in (-1, 1) for power in range(8)]
_MOST_PEAKS = 12
_MOST_RIVALS = 3
# In nats: the estimate's accuracy. The bootstrap's own noise is far above NEGLIGIBLE, so its fits stop there.
_EXACTLY = 1e-9
_ROUNDING = 1e-14
# A point far below the best needs only this share of the distance as its accuracy.
_ROUGHLY = 1e-3
# In nats: peaks whose likelihoods agree this well for every sample are one peak.
_ALIKE = 0.1
# In nats: a sample gains less than this by climbing from a peak of the real data.
_REACH = 4.0


@dataclass(frozen=True)
class Profile:
    coordinates: np.ndarray  # rising, with the estimate among them
    drops: np.ndarray  # in log-likelihood, from the estimate's


@dataclass(frozen=True)
class Fit:
    point: Tensor  # [P]
    log_likelihood: float
    converged: bool
    profiles: list[Profile]  # one for each parameter
    refits: Peaks  # one for each bootstrap sample


@dataclass(frozen=True)
class _Climbers:
    """Each member climbs the likelihood of its own sample."""

    model: Model
    samples: Tensor  # [S, C]
    goals: Tensor  # the best heights that are known, [S]
    accuracy: float

    def climb(self, starts: Tensor, sample: Tensor | None = None, pinned_axes: Tensor | None = None) -> Peaks:
        own = torch.zeros(len(starts), dtype=torch.long) if sample is None else sample
        top = self.model.space.top
        peaks = climb(
            lambda points, members: self.model.slopes(points, self.samples, own[members]),
            starts,
            top,
            lambda heights, members: self._enough(heights, self.goals[own[members]]),
            None if pinned_axes is None else pinned_axes[:, None] == torch.arange(len(top)),
        )
        # Where the likelihood levels off, a climb stops at a large value that means nothing. It belongs on the bound.
        for axis in range(len(top) if pinned_axes is None else 0):
            moved = peaks.points.index_fill(1, torch.tensor(axis), top[axis])
            heights = self.model.heights(moved, self.samples, own)
            level = heights >= peaks.heights - self._enough(heights, heights)
            peaks.points[level], peaks.heights[level] = moved[level], heights[level]
        return peaks

    def _enough(self, heights: Tensor, goals: Tensor) -> Tensor:
        return (self.accuracy + _ROUNDING * goals.abs()).maximum(_ROUGHLY * (goals - heights))


def fit(model: Model, counts: Tensor, samples: Tensor) -> Fit:
    """`counts` is [C], and its bootstrap `samples` are [S, C]."""
    grid = model.space.grid()
    heights = model.table(grid, counts[None])[:, 0]
    no_refits = Peaks(grid[:0], heights[:0], heights[:0].bool())
    if not model.space.parameters:
        return Fit(grid[0], float(heights[0]), True, [], no_refits)

    def climbers(known: Tensor) -> _Climbers:
        return _Climbers(model, counts[None], known.amax(0, keepdim=True), _EXACTLY)

    wide_axes, starts = _best_of_each_slice(grid, heights)
    wide = climbers(heights).climb(starts, pinned_axes=wide_axes)
    peaks = climbers(wide.heights).climb(_peaks_of_profiles(wide_axes, wide))
    peaks = peaks[peaks.heights.argsort(descending=True, stable=True)]
    point, height = peaks.points[0], peaks.heights[0]
    close_axes, starts = _around(point, model.space.top)
    close = climbers(peaks.heights).climb(starts, pinned_axes=close_axes)
    axes, points = torch.cat([wide_axes, close_axes]), torch.cat([wide.points, close.points])
    drops = height - torch.cat([wide.heights, close.heights])
    profiles = []
    for axis in range(len(point)):
        coordinates, order = np.unique(np.append(point[axis], points[axes == axis, axis]), return_index=True)
        profiles.append(Profile(coordinates, np.append(0, drops[axes == axis].clamp_min(0))[order]))
    converged = bool(peaks.converged[0]) and bool(drops.min() > -NEGLIGIBLE - _ROUNDING * height.abs())
    refits = _refits(model, samples, torch.cat([peaks.points, points, grid]), peaks) if len(samples) else no_refits
    return Fit(point, float(height), converged, profiles, refits)


def _best_of_each_slice(grid: Tensor, heights: Tensor) -> tuple[Tensor, Tensor]:
    slices = [(axis, grid[:, axis] == value) for axis in range(grid.shape[1]) for value in grid[:, axis].unique()]
    starts = torch.stack([grid[inside][heights[inside].argmax()] for _, inside in slices])
    return torch.tensor([axis for axis, _ in slices]), starts


def _around(point: Tensor, top: Tensor) -> tuple[Tensor, Tensor]:
    axes = torch.arange(len(point)).repeat_interleave(len(_CLOSE))
    starts = point + torch.eye(len(point))[axes] * point.new_tensor(_CLOSE * len(point))[:, None]
    inside = ((starts >= 0) & (starts <= top)).all(1)
    return axes[inside], starts[inside]


def _peaks_of_profiles(axes: Tensor, profiles: Peaks) -> Tensor:
    """The highest of the local maxima, each with its two neighbours: a narrow peak may lie on either side."""
    heights, joined = profiles.heights, axes[1:] == axes[:-1]
    is_peak = torch.ones_like(axes, dtype=torch.bool)
    is_peak[1:] &= ~joined | (heights[1:] > heights[:-1])
    is_peak[:-1] &= ~joined | (heights[:-1] >= heights[1:])
    best = heights.masked_fill(~is_peak, -torch.inf).topk(min(_MOST_PEAKS, int(is_peak.sum()))).indices
    starts = torch.cat([best - 1, best, best + 1]).clamp(0, len(axes) - 1).unique()
    # Twice as unlikely in logs, a start is on a cliff that takes dozens of steps and leads to no other peak.
    return profiles.points[starts[heights[starts] >= 2 * heights.max() - _REACH]]


def _refits(model: Model, samples: Tensor, visited: Tensor, peaks: Peaks) -> Peaks:
    """`visited` starts with the points of `peaks`, which are those of the real data, the highest first."""
    table = model.table(visited, samples)
    goals, best = table.max(0)
    rivals = [0]
    for position in range(1, len(peaks.points)):
        is_new = bool(((table[rivals] - table[position]).abs().amax(1) > _ALIKE).all())
        if is_new and len(rivals) <= _MOST_RIVALS:
            rivals.append(position)
    # A sample with only one peak in reach has nothing to choose between.
    in_reach = table[rivals] > goals - _REACH
    rival, sample = (in_reach & (in_reach.sum(0) > 1)).nonzero().T
    start = torch.cat([best, torch.tensor(rivals)[rival]])
    start, sample = torch.stack([start, torch.cat([torch.arange(len(samples)), sample])]).unique(dim=1)
    found = _Climbers(model, samples, goals, NEGLIGIBLE).climb(visited[start], sample)
    highest = pd.Series(found.heights.numpy()).groupby(sample.numpy()).idxmax()
    return found[torch.tensor(highest.to_numpy())]
