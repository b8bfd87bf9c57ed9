"""Converting hypotheses, and beliefs about them, between the data's own units and shape and those of the networks."""

from typing import cast

import torch
from torch import Tensor, nn
from torch.distributions import (
    AffineTransform,
    Bernoulli,
    Distribution,
    Independent,
    MixtureSameFamily,
    MultivariateNormal,
    Normal,
    ReshapeTransform,
    TransformedDistribution,
)

from vcc_lightning._utils.float64 import KeepsFloat64

_TAIL = 0.01
# A bounded column spans at most so many of its scales. The middle 98% of a Gaussian span 4.7.
_WIDEST_SPAN = 6.0


class Standardizer(nn.Module, KeepsFloat64):
    """(h - centre) / scale, in float64 so that a large offset costs no digits. It starts as the identity."""

    centre: Tensor
    scale: Tensor

    def __init__(self, dimension: int, *, is_identity: bool = False) -> None:
        super().__init__()
        self.is_identity = is_identity  # true under a likelihood whose values must stay as they are
        self.register_buffer("centre", torch.zeros(dimension, dtype=torch.float64))
        self.register_buffer("scale", torch.ones(dimension, dtype=torch.float64))

    @classmethod
    def of(cls, agent: nn.Module, dimension: int, *, is_identity: bool) -> "Standardizer":
        """A standardizer for `agent`, in the units of the agent's last fit if it had one.

        The agent keeps the result as a plain attribute, so its own state dictionary does not change.
        """
        standardizer, earlier = cls(dimension, is_identity=is_identity), getattr(agent, "_vcc_standardizer", None)
        if earlier is not None and len(earlier.centre) == dimension:
            standardizer.load_state_dict(earlier.state_dict())
        vars(agent)["_vcc_standardizer"] = standardizer
        return standardizer

    @property
    def is_fitted(self) -> bool:
        return bool(self.centre.any() or (self.scale != 1).any())

    def fit(self, hypotheses: Tensor, *, isotropic: bool, bounded: bool = False) -> None:
        """Give each column of `hypotheses` [N, D] mean 0 and variance 1.

        `isotropic` takes one scale for all columns. `bounded` scales a column less if it seldom varies, since its rare
        values would swamp a network's other inputs.
        """
        # One wild value would otherwise squeeze all the others into a spot that the teacher cannot resolve.
        ordered, tail = hypotheses.sort(0).values, int(_TAIL * len(hypotheses))
        low, high = ordered[tail], ordered[-1 - tail]
        clipped = torch.where(low < high, hypotheses.clamp(low, high), hypotheses)
        variance = clipped.var(0, correction=0)
        if isotropic:
            variance = variance.mean()
        elif bounded:
            variance = variance.maximum(((clipped.amax(0) - clipped.amin(0)) / _WIDEST_SPAN).square())
        self.centre.copy_(clipped.mean(0))
        self.scale.copy_(torch.where(variance > 0, variance, 1).sqrt())

    def forward(self, hypotheses: Tensor) -> Tensor:
        if self.is_identity:
            return hypotheses
        return (hypotheses.to(self.centre.device) - self.centre) / self.scale

    def restored(self, rows: Tensor) -> Tensor:
        """Standardised `rows` [N, D] in the data's own units."""
        return rows if self.is_identity else self.centre + self.scale * rows.to(self.centre.device)

    @property
    def log_volume(self) -> Tensor:
        """The log-determinant of the scaling, which a log-density loses on the way back to the data's units."""
        return self.scale.log().sum()

    def inverse(self, belief: Distribution) -> Distribution:
        """Convert `belief` from standardised units to the data's units. Gaussians and mixtures keep their class."""
        if self.is_identity:
            return belief
        if isinstance(belief, MixtureSameFamily):
            return MixtureSameFamily(belief.mixture_distribution, self.inverse(belief.component_distribution))
        if isinstance(belief, MultivariateNormal):
            mean, factor = (part.to(self.centre.device) for part in (belief.mean, belief.scale_tril))
            return MultivariateNormal(self.centre + self.scale * mean, scale_tril=self.scale.unsqueeze(-1) * factor)
        if isinstance(belief, Independent) and isinstance(belief.base_dist, Normal):
            mean, deviation = (part.to(self.centre.device) for part in (belief.mean, belief.stddev))
            return Independent(Normal(self.centre + self.scale * mean, self.scale * deviation), 1)
        return _Transformed(belief, AffineTransform(self.centre, self.scale, event_dim=1))


def reshaped(belief: Distribution, shape: tuple[int, ...]) -> Distribution:
    """`belief` with the event shape `shape`. A Bernoulli belief then takes any values in [0, 1]."""
    base = belief.base_dist if isinstance(belief, Independent) else None
    whole = (*belief.batch_shape, *shape)
    if isinstance(base, Bernoulli) and (base._validate_args or belief._validate_args or belief.event_shape != shape):
        return Independent(Bernoulli(logits=base.logits.reshape(whole), validate_args=False), len(shape), False)
    if belief.event_shape == shape:
        return belief
    if isinstance(base, Normal):
        return Independent(Normal(base.loc.reshape(whole), base.scale.reshape(whole), False), len(shape), False)
    return _Transformed(belief, ReshapeTransform(belief.event_shape, shape), validate_args=False)  # type: ignore[arg-type]


class _Transformed(TransformedDistribution):
    """A distribution after one affine transform or one change of shape. Torch's own class has no moments."""

    @property
    def mean(self) -> Tensor:
        return self.transforms[0](self.base_dist.mean)

    @property
    def mode(self) -> Tensor:
        return self.transforms[0](self.base_dist.mode)

    @property
    def variance(self) -> Tensor:
        if isinstance(self.transforms[0], ReshapeTransform):
            return self.transforms[0](self.base_dist.variance)
        return cast(AffineTransform, self.transforms[0]).scale ** 2 * self.base_dist.variance
