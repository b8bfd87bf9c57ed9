"""Gaussian learners as tables: their densities, and their best response to a teacher.

Both are one matrix product with the points' first and second powers, so many starts run as one batch.
That form needs float64.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal

import torch
from torch import Tensor

Covariance = Literal["diagonal", "full", "tied", "spherical"]

_CHUNK_ENTRIES = 2**21
# Every datum takes this weight from every point, so one that is out of use has a defined meaning.
_BACKGROUND_WEIGHT = 1e-12
_NEAR_FLOOR = 3.0


def has_correlations(covariance: Covariance) -> bool:
    return covariance in ("full", "tied")


@dataclass(frozen=True)
class Gaussians:
    """One Gaussian for each datum."""

    mean: Tensor  # [..., K, D]
    spread: Tensor  # variances [..., K, D], or covariance matrices [..., K, D, D]

    @property
    def correlated(self) -> bool:
        return self.spread.ndim > self.mean.ndim

    @property
    def covariance_matrix(self) -> Tensor:
        return self.spread if self.correlated else torch.diag_embed(self.spread)

    def on_floor(self, variance_floor: float) -> Tensor:
        """Whether the floor makes up much of a datum's variance in some direction, [..., K]."""
        variances = torch.linalg.eigvalsh(self.spread) if self.correlated else self.spread
        return variances.amin(-1) < _NEAR_FLOOR * variance_floor

    def cost(self, points: Tensor) -> Tensor:
        """-log p(h|d) of `points` [N, D], as [..., K, N]."""
        centre = points.mean(0)
        mean = self.mean - centre
        if self.correlated:
            factor = torch.linalg.cholesky(self.spread)
            precision = torch.cholesky_inverse(factor)
            log_determinant = 2 * factor.diagonal(dim1=-2, dim2=-1).log().sum(-1)
            pull = (precision @ mean.unsqueeze(-1)).squeeze(-1)
            precision = precision.flatten(-2)
        else:
            precision = 1 / self.spread
            log_determinant = self.spread.log().sum(-1)
            pull = precision * mean
        constant = (pull * mean).sum(-1) + log_determinant + points.shape[1] * math.log(2 * math.pi)
        coefficients = torch.cat([constant.unsqueeze(-1) / 2, -pull, precision / 2], -1)
        chunks = [coefficients @ powers.T for _, powers in _powers(points - centre, self.correlated)]
        return chunks[0] if len(chunks) == 1 else torch.cat(chunks, -1)


def best_gaussians(
    points: Tensor, teacher: Tensor, covariance: Covariance, variance_floor: float
) -> Gaussians:
    """The mean and covariance of `points` [N, D] under each row of q(d|h) [..., K, N], plus the floor."""
    dimension = points.shape[1]
    correlated = has_correlations(covariance)
    centre = points.mean(0)
    sums = points.new_zeros(())
    for columns, powers in _powers(points - centre, correlated):
        sums = sums + teacher[..., columns] @ powers + _BACKGROUND_WEIGHT * powers.sum(0)
    mass = sums[..., :1]
    mean, second = (sums[..., 1:] / mass).tensor_split([dimension], -1)
    spread = second - _products(mean, correlated)
    if covariance == "tied":
        spread = ((spread * mass).sum(-2, keepdim=True) / mass.sum(-2, keepdim=True)).expand_as(spread)
    elif covariance == "spherical":
        spread = spread.mean(-1, keepdim=True).expand_as(spread)
    # The second term outweighs the rounding in `spread`, so the result is positive definite.
    floor = variance_floor + 1e-13 * second.abs().amax(-1, keepdim=True)
    if correlated:
        identity = torch.eye(dimension, dtype=points.dtype, device=points.device)
        return Gaussians(mean + centre, (spread + floor * identity.flatten()).unflatten(-1, identity.shape))
    return Gaussians(mean + centre, spread + floor)


def _powers(points: Tensor, correlated: bool) -> Iterator[tuple[slice, Tensor]]:
    """The rows (1, h, h h), in chunks of bounded size."""
    count, dimension = points.shape
    size = max(1, _CHUNK_ENTRIES // (dimension * dimension if correlated else dimension))
    for first in range(0, count, size):
        rows = slice(first, first + size)
        chunk = points[rows]
        yield rows, torch.cat([torch.ones_like(chunk[:, :1]), chunk, _products(chunk, correlated)], 1)


def _products(vectors: Tensor, correlated: bool) -> Tensor:
    return (vectors.unsqueeze(-1) * vectors.unsqueeze(-2)).flatten(-2) if correlated else vectors.square()
