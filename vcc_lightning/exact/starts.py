"""Starts for EM, as hard teachers: k-means++, and for large problems k-means followed by merging."""

import torch
from torch import Tensor
from torch.nn.functional import one_hot

_CANDIDATES, _LLOYD_ROUNDS = 6, 15
# A cluster's variances count as if it also had this many points with the pooled ones, or small ones would look tight.
_PRIOR_POINTS = 20
_CHUNK_ENTRIES = 2**20


def kmeans_plus_plus(points: Tensor, size: int, generator: torch.Generator) -> Tensor:
    """A hard teacher [K, N] that names the nearest of K centres, drawn apart as in k-means++."""
    distances = []
    nearest = torch.ones_like(points[:, 0])
    for _ in range(size):
        centre = points[torch.multinomial(nearest + 1e-30, 1, generator=generator)]
        distances.append((points - centre).square().sum(1))
        nearest = distances[0] if len(distances) == 1 else nearest.minimum(distances[-1])
    return one_hot(torch.stack(distances).min(0).indices, size).T.to(points.dtype)


def merged_kmeans(points: Tensor, size: int, generator: torch.Generator) -> Tensor:
    """A hard teacher [K, N]: k-means with 2K centres, whose clusters are then merged in pairs.

    Among many clusters K centres always miss some, and EM cannot move a Gaussian there.
    """
    points = (points - points.mean(0)).contiguous()
    centres = _greedy_centres(points, 2 * size, generator)
    for _ in range(_LLOYD_ROUNDS):
        offsets, chunks = centres.square().sum(1), points.split(_CHUNK_ENTRIES // len(centres))
        labels = torch.cat([torch.addmm(offsets, chunk, centres.T, alpha=-2).min(1).indices for chunk in chunks])
        counts = labels.bincount(minlength=len(centres)).unsqueeze(1)
        sums = torch.zeros_like(centres).index_add_(0, labels, points)
        centres = torch.where(counts > 0, sums / counts, centres)
    squares = torch.zeros_like(centres).index_add_(0, labels, points.square())
    merged = _agglomerate(torch.cat([counts, sums, squares], 1).cpu(), size).to(points.device)
    return (merged[labels] == torch.arange(size, device=points.device).unsqueeze(1)).to(points.dtype)


def _greedy_centres(points: Tensor, count: int, generator: torch.Generator) -> Tensor:
    """Greedy k-means++: each of the centres [count, D] is the best of several draws."""
    norms, chosen = points.square().sum(1), []
    nearest = torch.full_like(norms, 4 * float(norms.max()))
    for draws in torch.rand(count, _CANDIDATES, generator=generator, dtype=points.dtype).to(points.device):
        mass = nearest.cumsum(0)
        drawn = torch.searchsorted(mass, draws * mass[-1])
        distances = torch.addmm(norms + norms[drawn, None], points[drawn], points.T, alpha=-2)
        distances = distances.clamp_min_(0).minimum(nearest)
        best = distances.sum(1).argmin(0, keepdim=True)
        nearest = distances[best][0]
        chosen.append(drawn[best])
    return points[torch.cat(chosen)]


def _agglomerate(moments: Tensor, size: int) -> Tensor:
    """Merge the pair that costs the least likelihood, until `size` diagonal Gaussians are left.

    `moments` [M, 1 + 2D] has each cluster's count, sums and sums of squares. Returns each one's new number, [M].
    """

    def scatter(moments: Tensor) -> Tensor:
        sums, squares = moments[:, 1:].chunk(2, 1)
        return (squares - sums.square() / moments[:, :1].clamp_min(1)).clamp_min(0)

    prior = _PRIOR_POINTS * scatter(moments).sum(0).clamp_min(1e-100) / moments[:, 0].sum()

    def cost(moments: Tensor) -> Tensor:
        counts = moments[:, 0]
        variances = (scatter(moments) + prior) / (counts.unsqueeze(1) + _PRIOR_POINTS)
        return counts * variances.log().sum(1) / 2 - counts.xlogy(counts)

    costs, labels = cost(moments), torch.arange(len(moments))
    rises = (torch.stack([cost(moments + own) for own in moments]) - costs - costs[:, None]).fill_diagonal_(torch.inf)
    for _ in range(len(moments) - size):
        kept, gone = divmod(int(rises.argmin()), len(moments))
        moments[kept] += moments[gone]
        labels[labels == gone] = kept
        costs[kept], costs[gone] = cost(moments[kept, None])[0], -torch.inf
        rises[kept] = rises[:, kept] = cost(moments + moments[kept]) - costs - costs[kept]
        rises[gone] = rises[:, gone] = rises[kept, kept] = torch.inf
    # In the order of their means, equal starts are numbered alike, so it does not matter which of them wins.
    survivors, labels = labels.unique(return_inverse=True)
    return (moments[survivors, 1] / moments[survivors, 0].clamp_min(1)).argsort().argsort()[labels]
