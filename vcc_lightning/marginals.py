"""Distributions ν of hypotheses to sample from, and their densities."""

import math
from abc import ABC, abstractmethod
from typing import Any

import torch
from torch import Tensor
from torch.distributions import Bernoulli, Categorical, Distribution, Independent, MultivariateNormal, Normal
from torch.nn.functional import one_hot, softplus

from vcc_lightning._utils.float64 import has_float64
from vcc_lightning.errors import InputError, normalised_weights

_GATHERED_ENTRIES = 2**20
MANY_COORDINATES = 16


class Marginal(ABC):
    """A distribution ν over hypotheses, which are points with D coordinates.

    Subclass it to train on a distribution of your own. Only `sample` is required.

    Examples:
        >>> class Square(vcc.Marginal):
        ...     def sample(self, count, generator):
        ...         return torch.rand(count, 2, generator=generator)
        >>> data = vcc.MixtureDataModule(Square(), batch_size=100)
        >>> next(iter(data.train_dataloader())).shape
        torch.Size([100, 2])
    """

    @abstractmethod
    def sample(self, count: int, generator: torch.Generator) -> Tensor:
        """Return `count` hypotheses [count, D] on the CPU. All randomness must come from `generator`."""

    def log_density(self, hypotheses: Tensor) -> Tensor | None:
        """Return log ν(h) [N] for `hypotheses` [N, D], or None if it is unknown. A run then reports no cc."""
        return None


class GaussianMixture(Marginal):
    """ν(h) = Σ_c w_c N(h; mean_c, covariance_c), a mixture of C Gaussians in D dimensions.

    Args:
        means: One mean for each component, [C, D].
        covariances: One symmetric, positive definite matrix for each component, [C, D, D].
        weights: The components' weights [C], which need not sum to 1. Equal by default.

    Examples:
        >>> mixture = vcc.GaussianMixture(means=[[-2.0], [2.0]], covariances=[[[1.0]], [[1.0]]])
        >>> mixture.sample(5, torch.Generator()).shape
        torch.Size([5, 1])
        >>> round(mixture.log_density(torch.zeros(1, 1)).item(), 4)
        -2.9189
    """

    def __init__(
        self,
        means: list[list[float]],
        covariances: list[list[list[float]]],
        weights: list[float] | None = None,
    ) -> None:
        if len(means) == 0 or len(means[0]) == 0:
            raise InputError("the mixture's means are empty")
        if len(covariances) != len(means):
            raise InputError(f"the mixture has {len(means)} means but {len(covariances)} covariances")
        dimension = len(means[0])
        self._means = torch.stack([_finite(f"means[{i}]", mean, (dimension,)) for i, mean in enumerate(means)])
        self._factors = torch.stack(
            [_cholesky(f"covariances[{i}]", matrix, dimension) for i, matrix in enumerate(covariances)]
        )
        weights = weights.cpu().tolist() if isinstance(weights, Tensor) else weights
        shares = normalised_weights("the mixture's weights", weights, len(means), of="component")
        self._weights = torch.tensor(shares, dtype=torch.float64)

    def sample(self, count: int, generator: torch.Generator) -> Tensor:
        components = torch.multinomial(self._weights, count, replacement=True, generator=generator)
        noise = torch.randn(count, self._means.shape[1], dtype=torch.float64, generator=generator)
        if noise.numel() * noise.shape[1] <= _GATHERED_ENTRIES:
            means, factors = self._means.index_select(0, components), self._factors.index_select(0, components)
            return torch.baddbmm(means.unsqueeze(-1), factors, noise.unsqueeze(-1)).squeeze(-1)
        points = torch.empty_like(noise)
        # One product for each component: a factor for each point takes count × D² memory.
        for component, (mean, factor) in enumerate(zip(self._means, self._factors, strict=True)):
            points = torch.where((components == component)[:, None], torch.addmm(mean, noise, factor.T), points)
        return points

    def log_density(self, hypotheses: Tensor) -> Tensor:
        components = MultivariateNormal(self._means, scale_tril=self._factors, validate_args=False)
        return (log_densities(components, hypotheses.double()) + self._weights.log().unsqueeze(1)).logsumexp(0)


class PointCloud(Marginal):
    """The uniform distribution on the rows [N, D] of a table, or on anything else that can be indexed so."""

    def __init__(self, rows: Any) -> None:
        self.rows = rows

    def sample(self, count: int, generator: torch.Generator) -> Tensor:
        return self.rows[torch.randint(len(self.rows), (count,), generator=generator)]


def _finite(name: str, values: list, shape: tuple[int, ...]) -> Tensor:
    try:
        tensor = torch.as_tensor(values.cpu() if isinstance(values, Tensor) else values, dtype=torch.float64)
    except ValueError:
        tensor = None
    if tensor is None or tensor.shape != shape:
        size = " × ".join(map(str, shape))
        raise InputError(f"the mixture's {name} must hold {size} numbers, to match means[0]; got {values}")
    if not tensor.isfinite().all():
        raise InputError(f"the mixture's {name} must be finite; got {values}")
    return tensor


def _cholesky(name: str, values: list[list[float]], dimension: int) -> Tensor:
    matrix = _finite(name, values, (dimension, dimension))
    if not torch.allclose(matrix, matrix.T, rtol=1e-6, atol=1e-12 * float(matrix.abs().max())):
        raise InputError(f"the mixture's {name} is not symmetric: {values}")
    factor, failed = torch.linalg.cholesky_ex(matrix)
    if failed:
        raise InputError(f"the mixture's {name} is not positive definite: {values}")
    return factor


def log_densities(distributions: Distribution, points: Tensor) -> Tensor:
    """The log-density [K, N] of each of `points` [N, D] under each of a batch [K] of `distributions`.

    For the built-in families this is several times quicker than torch's `log_prob`.
    """
    if isinstance(distributions, Independent) and type(distributions.base_dist) is Categorical:
        logits = distributions.base_dist.logits
        # 0 · -∞ would be NaN.
        return logits.flatten(1).clamp_min(-1e30) @ one_hot(points.long(), logits.shape[-1]).flatten(1).T.to(
            logits.dtype
        )
    if type(distributions) is Independent and type(distributions.base_dist) is Bernoulli:
        logits = distributions.base_dist.logits
        return torch.addmm(-softplus(logits).sum(1, keepdim=True), logits, points.T)
    if type(distributions) is Independent and type(distributions.base_dist) is Normal:
        mean, deviation = distributions.base_dist.loc, distributions.base_dist.scale
        distances = squared_distances(points, mean, deviation)
    elif type(distributions) is MultivariateNormal:
        factor = distributions.scale_tril
        deviation, offsets = factor.diagonal(0, -2, -1), points.T.contiguous() - distributions.loc.unsqueeze(-1)
        whitened = torch.linalg.solve_triangular(factor, offsets, upper=False)
        distances = (whitened * whitened).sum(1)
    else:
        return distributions.log_prob(points.unsqueeze(-2)).T
    constant = points.shape[1] * math.log(2 * math.pi) / 2
    return torch.add(-constant - deviation.log().sum(1, keepdim=True), distances, alpha=-0.5)


def squared_distances(points: Tensor, mean: Tensor, deviation: Tensor) -> Tensor:
    """Σ ((h - mean) / deviation)², [K, N], for `points` [N, D] and the other two [K, D]."""
    if points.shape[1] < MANY_COORDINATES or not has_float64(points.device):
        whitened = (points.T.contiguous() - mean.unsqueeze(-1)) * deviation.reciprocal().unsqueeze(-1)
        return (whitened * whitened).sum(1)
    # One matrix product, with no [K, D, N] in between. Its terms cancel, so it needs float64 and a near origin.
    origin = mean.detach().double().mean(0)
    rows, mean, precision = points.double() - origin, mean.double() - origin, deviation.double().pow(-2)
    weights, powers = torch.cat([precision, -2 * precision * mean], 1), torch.cat([rows * rows, rows], 1)
    distances = torch.addmm((precision * mean * mean).sum(1, keepdim=True), weights, powers.T)
    return distances.to(torch.promote_types(points.dtype, deviation.dtype))
