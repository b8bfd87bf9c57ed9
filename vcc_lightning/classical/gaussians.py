"""Gaussian and mixture learners as plain tensors: their costs, and their best response to a teacher.

Both are matrix products with the points' first and second powers, so many starts run as one batch. That form needs
float64. A Gaussian learner is a mixture of C = 1 components.
"""

import math
from dataclasses import dataclass
from typing import Literal

import torch
from torch import Tensor

Covariance = Literal["diagonal", "full", "tied", "spherical"]
_CHUNK_ENTRIES = 2**19
# Every datum takes this weight from every point, so one that is out of use has a defined meaning.
_BACKGROUND_WEIGHT = 1e-12
_NEAR_FLOOR = 3.0
# A component that is out of use keeps this weight, so that its logit is finite.
_LEAST_MASS = 1e-12
# Far below rounding. Underflow is several times slower.
_LEAST_LOG_SHARE = -100.0


def is_round(covariance: str) -> bool:
    """Whether all coordinates have one variance. Under "squared_error" all data share it too."""
    return covariance in ("spherical", "squared_error")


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

    def less(self, variances: Tensor) -> "Gaussians":
        """A copy of these Gaussians, with `variances` [D] taken from each covariance's diagonal."""
        return Gaussians(self.mean, self.spread - (variances.diag() if self.correlated else variances))

    def cost_of_noise(self, variances: Tensor) -> Tensor:
        """The rise in each mean cost [..., K, 1], if the points get independent noise with `variances` [D]."""
        precisions = torch.linalg.inv(self.spread).diagonal(dim1=-2, dim2=-1) if self.correlated else 1 / self.spread
        return (precisions * variances).sum(-1, keepdim=True) / 2

    def cost(self, points: Tensor) -> Tensor:
        """-log p(h|d) of `points` [N, D], as [..., K, N]."""
        columns, centre = _centred_columns(points)
        mean = self.mean - centre
        constant = len(centre) * math.log(2 * math.pi)
        if not self.correlated:
            offset = (mean.square() / self.spread + self.spread.log()).sum(-1, keepdim=True) + constant
            return torch.cat([offset, -2 * mean / self.spread, 1 / self.spread], -1) / 2 @ _powers(columns)
        # On a GPU the check would wait for the result. There a failure shows as a loss that is not finite.
        factor = torch.linalg.cholesky_ex(self.spread, check_errors=self.spread.is_cpu).L
        offset = 2 * factor.diagonal(dim1=-2, dim2=-1).log().sum(-1, keepdim=True) + constant
        # One matrix takes (1, h) to the whitened distance from each mean.
        shift = torch.cat([-mean.unsqueeze(-1), torch.diag_embed(torch.ones_like(mean))], -1)
        whiten = torch.linalg.solve_triangular(factor, shift, upper=False).contiguous()
        chunks = _with_ones(columns).split(_chunk_size(mean.numel()), 1)
        return torch.cat([(whiten @ chunk).square_().sum(-2) for chunk in chunks], -1).add_(offset).div_(2)


def best_gaussians(
    points: Tensor, teacher: Tensor, covariance: Covariance, variance_floor: float | Tensor
) -> Gaussians:
    """The mean and covariance of `points` [N, D] under each row of q(d|h) [..., K, N], plus the floor."""
    columns, centre = _centred_columns(points)
    correlated = has_correlations(covariance)
    mass, mean, second = (_full_moments if correlated else _diagonal_moments)(columns, teacher)
    # The second term outweighs the rounding in the subtraction below, so variances stay positive.
    floor = variance_floor + 1e-13 * (second.diagonal(dim1=-2, dim2=-1) if correlated else second)
    if correlated:
        spread = second - mean.unsqueeze(-1) * mean.unsqueeze(-2) + torch.diag_embed(floor)
    else:
        spread = second - mean.square() + floor
    if covariance in ("tied", "squared_error"):
        share = (mass / mass.sum(-1, keepdim=True))[..., *[None] * (1 + correlated)]
        spread = (share * spread).sum(-2 - correlated, keepdim=True).expand_as(spread)
    if is_round(covariance):
        spread = spread.mean(-1, keepdim=True).expand_as(spread)
    return Gaussians(mean + centre, spread)


def _diagonal_moments(columns: Tensor, teacher: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Each datum's total weight, and its means of h and of h²."""
    powers = _powers(columns)
    sums = teacher @ powers.T + _BACKGROUND_WEIGHT * powers.sum(1)
    mean, second = (sums[..., 1:] / sums[..., :1]).chunk(2, -1)
    return sums[..., 0], mean, second


def _full_moments(columns: Tensor, teacher: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Each datum's total weight, and its means of h and of h hᵀ."""
    columns = _with_ones(columns)
    sums = _BACKGROUND_WEIGHT * columns @ columns.T
    count, width = teacher.shape[:-1].numel(), len(columns)
    size = _chunk_size(min(count, width) * width)
    for chunk, weights in zip(columns.split(size, 1), teacher.split(size, -1), strict=True):
        # Of the two orders of multiplying, take the one with the smaller product in between.
        if width < count:
            sums = sums + (weights @ (chunk.unsqueeze(1) * chunk).flatten(0, 1).T).unflatten(-1, (width, width))
        else:
            sums = sums + (weights.unsqueeze(-2) * chunk) @ chunk.T
    mass = sums[..., 0, 0]
    moments = sums / mass[..., None, None]
    return mass, moments[..., 0, 1:], moments[..., 1:, 1:]


def _centred_columns(points: Tensor) -> tuple[Tensor, Tensor]:
    """The points less their mean as [D, N], in which every pass is quickest, and that mean."""
    columns = points.T.contiguous()
    centre = columns.mean(1)
    return columns - centre.unsqueeze(1), centre


def _with_ones(columns: Tensor) -> Tensor:
    return torch.cat([torch.ones_like(columns[:1]), columns])


def _powers(columns: Tensor) -> Tensor:
    return torch.cat([torch.ones_like(columns[:1]), columns, columns * columns])


def _chunk_size(entries_per_point: int) -> int:
    return max(256, _CHUNK_ENTRIES // entries_per_point)


@dataclass(frozen=True)
class Mixtures:
    """A mixture of C Gaussians for each of K data."""

    components: Gaussians  # K · C of them, datum by datum
    log_weights: Tensor  # [..., K, C]

    @staticmethod
    def of(gaussians: Gaussians) -> "Mixtures":
        """One Gaussian for each datum."""
        return Mixtures(gaussians, torch.zeros_like(gaussians.mean[..., :1]))

    @property
    def is_single(self) -> bool:
        return self.log_weights.shape[-1] == 1

    def on_floor(self, variance_floor: float) -> Tensor:
        """Whether any component of a datum rests on the variance floor, [..., K]."""
        return self.components.on_floor(variance_floor).reshape(self.log_weights.shape).any(-1)

    def cost(self, points: Tensor) -> Tensor:
        """-log p(h|d) of `points` [N, D], as [..., K, N]."""
        return self.cost_and_responsibilities(points)[0]

    def cost_and_responsibilities(self, points: Tensor, noise: Tensor | None = None) -> tuple[Tensor, Tensor | None]:
        """The cost [..., K, N], and each component's share of p(h|d), [..., K, C, N]. At C = 1 the shares are None.

        With `noise` [D], a component's cost is its mean under independent noise of those variances in the points.
        """
        cost = self.components.cost(points)
        cost = cost if noise is None else cost.add_(self.components.cost_of_noise(noise))
        if self.is_single:
            return cost, None
        log_joint = cost.unflatten(-2, self.log_weights.shape[-2:]).neg_().add_(self.log_weights.unsqueeze(-1))
        highest = log_joint.amax(-2, keepdim=True)
        shares = log_joint.sub_(highest).clamp_min_(_LEAST_LOG_SHARE).exp_()
        total = shares.sum(-2, keepdim=True)
        return -(total.log() + highest).squeeze(-2), shares.div_(total)


def by_component(teacher: Tensor, shares: Tensor | None) -> Tensor:
    """q(d|h) [..., K, N], divided among each datum's components: [..., K · C, N]."""
    return teacher if shares is None else (teacher.unsqueeze(-2) * shares).flatten(-3, -2)


def m_step(
    points: Tensor, weights: Tensor, size: int, covariance: Covariance, variance_floor: float | Tensor
) -> Mixtures:
    """EM's M step for `size` data, given `weights` [..., K · C, N] on `points` [N, D]."""
    components = best_gaussians(points, weights, covariance, variance_floor)
    if weights.shape[-2] == size:
        return Mixtures.of(components)
    mass = weights.mean(-1).clamp_min(_LEAST_MASS).unflatten(-1, (size, -1))
    return Mixtures(components, mass.log().log_softmax(-1))
