"""A model's log-likelihood Σ count · log p for many parameter values and samples at once.

Shapes use M parameter points, P free parameters, C cells and S samples.
"""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from vcc_lightning.calibration.parameters import ParameterSpace

# It stands in for log 0, whose product with a count of 0 would be NaN.
LOG_ZERO = -1e100
# A log-likelihood under this has such a term.
IMPOSSIBLE = -1e80


@dataclass(frozen=True)
class ChoiceModel:
    """A function from each parameter's values [M, 1] to the cells' log-probabilities [M, C], and whether those hold."""

    function: Callable[[dict[str, Tensor]], tuple[Tensor, Tensor]]
    space: ParameterSpace
    chunk_size: int  # how many points fit in memory at once
    curvature: Tensor | None = None  # minus the Hessian for a count of 1 [P, P], from which a search may start

    def log_probs(self, points: Tensor) -> tuple[Tensor, Tensor]:
        """Each cell's log-probability [M, C] at `points` [M, P], and whether the speakers converged [M]."""
        return self.function(self.space.values(points))

    def log_likelihood_grid(self, points: Tensor, samples: Tensor) -> Tensor:
        """The log-likelihood [M, S] of each of `samples` [S, C] at each of M points, from one prediction per point."""
        rows = []
        for chunk in points.split(self.chunk_size):
            logs, trusted = self.log_probs(chunk)
            rows.append((logs @ samples.T).masked_fill(~trusted[:, None], -torch.inf))
        return torch.cat(rows)

    def log_likelihoods(self, points: Tensor, samples: Tensor, sample: Tensor) -> Tensor:
        """The log-likelihood [M] at each point of the row of `samples` [S, C] that `sample` [M] names."""
        log_likelihoods = []
        for chunk, own in zip(points.split(self.chunk_size), sample.split(self.chunk_size), strict=True):
            logs, trusted = self.log_probs(chunk)
            log_likelihoods.append((logs * samples[own]).sum(1).masked_fill(~trusted, -torch.inf))
        return torch.cat(log_likelihoods)

    def value_and_grad(self, points: Tensor, samples: Tensor, sample: Tensor) -> tuple[Tensor, Tensor]:
        """`log_likelihoods` [M], and their gradients [M, P]."""
        log_likelihoods, gradients = [], []
        for chunk, own in zip(points.split(self.chunk_size), sample.split(self.chunk_size), strict=True):
            with torch.enable_grad():
                chunk = chunk.clone().requires_grad_()
                log_likelihood = self.log_likelihoods(chunk, samples, own)
                (gradient,) = torch.autograd.grad(log_likelihood.sum(), chunk)
            log_likelihoods.append(log_likelihood.detach().masked_fill(~gradient.isfinite().all(1), -torch.inf))
            gradients.append(gradient.nan_to_num(0, 0, 0))
        return torch.cat(log_likelihoods), torch.cat(gradients)
