"""The change between the data's own units and those that the agents work in."""

import torch
from torch import Tensor, nn
from torch.distributions import (
    AffineTransform,
    Distribution,
    Independent,
    MixtureSameFamily,
    MultivariateNormal,
    Normal,
    TransformedDistribution,
)

_TAIL = 0.01


class Units(nn.Module):
    """(h - centre) / scale, in float64 so that a large offset costs no digits. It starts as the identity."""

    centre: Tensor
    scale: Tensor

    def __init__(self, dimension: int) -> None:
        super().__init__()
        self.register_buffer("centre", torch.zeros(dimension, dtype=torch.float64))
        self.register_buffer("scale", torch.ones(dimension, dtype=torch.float64))

    def standardise(self, hypotheses: Tensor, *, isotropic: bool) -> None:
        """Give `hypotheses` [N, D] mean 0 and variance 1. `isotropic` takes one scale, to keep spheres round."""
        # One wild value would otherwise squeeze all the others into a spot that the teacher cannot resolve.
        ordered, tail = hypotheses.sort(0).values, int(_TAIL * len(hypotheses))
        low, high = ordered[tail], ordered[-1 - tail]
        tamed = torch.where(low < high, hypotheses.clamp(low, high), hypotheses)
        variance = tamed.var(0, correction=0)
        variance = variance.mean() if isotropic else variance
        self.centre.copy_(tamed.mean(0))
        self.scale.copy_(torch.where(variance > 0, variance, 1).sqrt())

    def forward(self, hypotheses: Tensor) -> Tensor:
        return (hypotheses - self.centre.to(hypotheses.device)) / self.scale.to(hypotheses.device)

    @property
    def log_volume(self) -> Tensor:
        """What a log-density loses on the way back to the data's units."""
        return self.scale.log().sum()

    def restore(self, belief: Distribution) -> Distribution:
        """A distribution over hypotheses, in the data's units. Gaussians and their mixtures keep their moments."""
        if isinstance(belief, MixtureSameFamily):
            return MixtureSameFamily(belief.mixture_distribution, self.restore(belief.component_distribution))
        if isinstance(belief, MultivariateNormal):
            factor = self.scale.unsqueeze(-1) * belief.scale_tril
            return MultivariateNormal(self.centre + self.scale * belief.mean, scale_tril=factor)
        if isinstance(belief, Independent) and isinstance(belief.base_dist, Normal):
            return Independent(Normal(self.centre + self.scale * belief.mean, self.scale * belief.stddev), 1)
        return TransformedDistribution(belief, AffineTransform(self.centre, self.scale, event_dim=1))
