"""Many small maximisations in a box, side by side. SciPy's would take them one at a time."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

_MOST_STEPS = 100
_NUDGE = 1e-6
_LEAST_RADIUS = 1e-9
_LEAST_CURVATURE = 1e-9
# In nats: a climb that stalls with less than this to gain has arrived.
NEGLIGIBLE = 1e-5

# Points [M, P] and their members' positions [M], to heights [M] and gradients [M, P].
Slopes = Callable[[Tensor, Tensor], tuple[Tensor, Tensor]]
# Heights [M] and their members' positions [M], to the gains that are not worth another step [M].
Enough = Callable[[Tensor, Tensor], Tensor]


@dataclass(frozen=True)
class Peaks:
    points: Tensor  # [M, P]
    heights: Tensor  # [M]
    converged: Tensor  # [M]

    def __getitem__(self, chosen: Tensor) -> "Peaks":
        return Peaks(self.points[chosen], self.heights[chosen], self.converged[chosen])


def climb(slopes: Slopes, starts: Tensor, top: Tensor, enough: Enough, pinned: Tensor | None = None) -> Peaks:
    """From each start to a local maximum between 0 and `top` [P]. The `pinned` coordinates [M, P] stay as they are."""
    pinned = torch.zeros_like(starts, dtype=torch.bool) if pinned is None else pinned
    points, active = starts.clone(), torch.arange(len(starts))
    heights, gradients, hessians = _expansion(slopes, points, active, pinned)
    radius, converged = torch.ones_like(heights), torch.zeros_like(heights, dtype=torch.bool)
    for _ in range(_MOST_STEPS):
        at, gradient, height = points[active], gradients[active], heights[active]
        held = pinned[active] | ((at <= 0) & (gradient <= 0)) | ((at >= top) & (gradient >= 0))
        step, gain = _step(gradient, hessians[active], held, radius[active])
        small = enough(height, active)
        converged[active] = (gain <= small.clamp_min(NEGLIGIBLE)) & height.isfinite()
        going = (gain > small) & (radius[active] > _LEAST_RADIUS)
        if not bool(going.any()):
            break
        active, step, trial = active[going], step[going], (at + step)[going].clamp_min(0).minimum(top)
        found = _expansion(slopes, trial, active, pinned[active])
        higher = found[0] > heights[active]
        for kept, new in zip((points, heights, gradients, hessians), (trial, *found), strict=True):
            kept[active[higher]] = new[higher]
        shorter = step.abs().amax(1).minimum(radius[active]) / 4
        radius[active] = torch.where(higher, (2 * radius[active]).clamp_max(2), shorter)
    return Peaks(points, heights, converged)


def _expansion(slopes: Slopes, points: Tensor, members: Tensor, pinned: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Heights, gradients and Hessians. A speaker with δ has first derivatives only, so those are differenced."""
    count, (member, axis) = len(points), (~pinned).nonzero().T
    nudge = torch.where(points[member, axis] > _NUDGE, -_NUDGE, _NUDGE).to(points.dtype)
    nudged = points[member].index_put((torch.arange(len(axis)), axis), nudge, accumulate=True)
    heights, gradients = slopes(torch.cat([points, nudged]), torch.cat([members, members[member]]))
    hessians = points.new_zeros(*points.shape, points.shape[1])
    hessians[member, axis] = (gradients[count:] - gradients[member]) / nudge[:, None]
    return heights[:count], gradients[:count], (hessians + hessians.mT) / 2


def _step(gradient: Tensor, hessian: Tensor, held: Tensor, radius: Tensor) -> tuple[Tensor, Tensor]:
    """Newton's step, turned uphill and cut to `radius` along each axis of curvature, and the gain of a full one."""
    curvature, axes = torch.linalg.eigh(hessian.masked_fill(held[:, :, None] | held[:, None], 0))
    slope = (gradient.masked_fill(held, 0)[:, None] @ axes)[:, 0]
    # Along a flat ridge, both are rounding.
    lengths = slope / curvature.abs().clamp_min(_LEAST_CURVATURE)
    step = axes @ lengths.clamp(-radius[:, None], radius[:, None])[:, :, None]
    return step[:, :, 0].masked_fill(held, 0), (slope * lengths.clamp(-1, 1)).sum(1) / 2
