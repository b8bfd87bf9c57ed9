"""k-means: starts for EM as hard teachers, and the residual quantiser that starts a tokeniser."""

import torch
from torch import Tensor

_CANDIDATES, _LLOYD_ROUNDS = 6, 15
# A cluster's variances count as if it also had this many points with the pooled ones, or small ones would look tight.
_PRIOR_POINTS = 20
_CHUNK_ENTRIES = 2**20
_CODEBOOK_ROWS, _CODEBOOK_ENTRIES, _SEEDS_PER_CENTRE = 100_000, 20_000_000, 20


def kmeans_plus_plus(points: Tensor, count: int, generator: torch.Generator, candidates: int = 1) -> Tensor:
    """Centres [count, D] that are drawn apart from `points` [N, D]. Each is the best of so many `candidates`."""
    centred, chosen = points - points.mean(0), []
    norms = centred.square().sum(1)
    nearest = torch.full_like(norms, 4 * float(norms.max()))
    for _ in range(count):
        drawn = torch.multinomial(nearest.cpu() + 1e-30, candidates, candidates > 1, generator=generator).to(
            points.device
        )
        distances = torch.addmm(norms + norms[drawn, None], centred[drawn], centred.T, alpha=-2)
        distances = distances.clamp_min_(0).minimum(nearest)
        best = distances.sum(1).argmin(0, keepdim=True)
        nearest = distances[best][0]
        chosen.append(drawn[best])
    return points[torch.cat(chosen)]


def nearest_centre(points: Tensor, centres: Tensor) -> Tensor:
    """The index [N] of the nearest of `centres` [K, D] to each of `points` [N, D]."""
    offsets, chunks = centres.square().sum(1), points.split(_CHUNK_ENTRIES // len(centres))
    return torch.cat([torch.addmm(offsets, chunk, centres.T, alpha=-2).min(1).indices for chunk in chunks])


def kmeans(points: Tensor, count: int, generator: torch.Generator, rounds: int, seeds: int | None = None) -> Tensor:
    """The centres [count, D] that Lloyd's method finds for `points` [N, D], after k-means++ on the first `seeds`."""
    centres = kmeans_plus_plus(points[:seeds], count, generator, _CANDIDATES)
    for _ in range(rounds):
        labels = nearest_centre(points, centres)
        counts = labels.bincount(minlength=count).unsqueeze(1)
        centres = torch.where(counts > 0, torch.zeros_like(centres).index_add_(0, labels, points) / counts, centres)
    return centres


def codebook_rows(dimension: int) -> int:
    """The most rows of so many numbers that codebooks are fitted to."""
    return max(min(_CODEBOOK_ROWS, _CODEBOOK_ENTRIES // dimension), 1)


def residual_kmeans(
    points: Tensor, count: int, stages: int, generator: torch.Generator, rounds: int = 2 * _LLOYD_ROUNDS
) -> list[Tensor]:
    """A codebook [count, D] for each of `stages`, fitted to what the stages before it leave of `points` [N, D]."""
    codebooks = []
    for _ in range(stages):
        codebooks.append(kmeans(points, count, generator, rounds, seeds=max(_SEEDS_PER_CENTRE * count, 5_000)))
        points = residuals(points, codebooks[-1:])
    return codebooks


def residuals(points: Tensor, codebooks: list[Tensor]) -> Tensor:
    """What is left of `points` [N, D] once each of the `codebooks` in turn has taken its nearest centre away."""
    for centres in codebooks:
        points = points - centres[nearest_centre(points, centres)]
    return points


def seeded_teacher(points: Tensor, size: int, generator: torch.Generator) -> Tensor:
    """A hard teacher [K, N] that names the nearest of K centres from k-means++."""
    points = points - points.mean(0)
    return _hard_teacher(nearest_centre(points, kmeans_plus_plus(points, size, generator)), size).to(points.dtype)


def merged_kmeans(points: Tensor, size: int, generator: torch.Generator) -> Tensor:
    """A hard teacher [K, N]: k-means with 2K centres, whose clusters are then merged in pairs.

    Among many clusters K centres always miss some, and EM cannot move a Gaussian there.
    """
    points = (points - points.mean(0)).contiguous()
    labels = nearest_centre(points, kmeans(points, 2 * size, generator, _LLOYD_ROUNDS - 1))
    powers = torch.cat([torch.ones_like(points[:, :1]), points, points.square()], 1)
    moments = powers.new_zeros(2 * size, powers.shape[1]).index_add_(0, labels, powers)
    return _hard_teacher(_agglomerate(moments.cpu(), size).to(points.device)[labels], size).to(points.dtype)


def _hard_teacher(labels: Tensor, size: int) -> Tensor:
    return labels == torch.arange(size, device=labels.device).unsqueeze(1)


def _agglomerate(moments: Tensor, size: int) -> Tensor:
    """Merge the pair that costs the least likelihood, until `size` diagonal Gaussians are left.

    `moments` [M, 1 + 2D] has each cluster's count, sums and sums of squares. Returns each cluster's new number, [M].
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
