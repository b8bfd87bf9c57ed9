"""Hypothesis priors ν to sample from: mixtures and point clouds."""

from abc import ABC, abstractmethod

import torch
from torch import Tensor
from torch.distributions import MultivariateNormal

from vcc_lightning.densities import log_densities
from vcc_lightning.errors import InputError, normalised_weights

_GATHERED_ENTRIES = 2**20


class Marginal(ABC):
    """A distribution ν over hypotheses, which are points with D coordinates."""

    @abstractmethod
    def sample(self, count: int, generator: torch.Generator) -> Tensor:
        """Draw [count, D] hypotheses on the CPU, with `generator` as the only source of chance."""

    def log_density(self, hypotheses: Tensor) -> Tensor | None:
        """log ν(h), [N]. None means that it is unknown, and then a run has no cc."""
        return None


class GaussianMixture(Marginal):
    """A mixture of Gaussians.

    Args:
        means: One mean for each component.
        covariances: One symmetric, positive definite matrix for each component.
        weights: The components' weights, which need not sum to 1. Equal by default.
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
    """The uniform distribution on the rows [N, D] of a table."""

    def __init__(self, rows: Tensor) -> None:
        self.rows = rows

    def sample(self, count: int, generator: torch.Generator) -> Tensor:
        return self.rows[torch.randint(len(self.rows), (count,), generator=generator)]


def _finite(name: str, values: list, shape: tuple[int, ...]) -> Tensor:
    try:
        tensor = torch.as_tensor(values, dtype=torch.float64)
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
