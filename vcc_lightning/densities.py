"""Every one of K distributions at every one of N points.

Torch would broadcast with the few coordinates innermost, which is several times slower than with the points there.
"""

import math

import torch
from torch import Tensor
from torch.distributions import Distribution, Independent, MultivariateNormal, Normal


def log_densities(distributions: Distribution, points: Tensor) -> Tensor:
    """Of `points` [N, D] under a batch [K] of distributions, as [K, N]."""
    if type(distributions) is Independent and type(distributions.base_dist) is Normal:
        mean, deviation = distributions.base_dist.loc, distributions.base_dist.scale
        whitened = (points.T.contiguous() - mean.unsqueeze(-1)) * deviation.reciprocal().unsqueeze(-1)
    elif type(distributions) is MultivariateNormal:
        factor = distributions.scale_tril
        deviation, offsets = factor.diagonal(0, -2, -1), points.T.contiguous() - distributions.loc.unsqueeze(-1)
        whitened = torch.linalg.solve_triangular(factor, offsets, upper=False)
    else:
        return distributions.log_prob(points.unsqueeze(-2)).T
    constant = points.shape[1] * math.log(2 * math.pi) / 2
    return torch.add(-constant - deviation.log().sum(1, keepdim=True), (whitened * whitened).sum(1), alpha=-0.5)
