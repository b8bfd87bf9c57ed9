"""What an agent is told about the data and the hypotheses when it is built, and beliefs over either shape of them."""

import math
from collections.abc import Sequence
from typing import Literal, Self

from torch import Tensor, nn
from torch.distributions import Bernoulli, Distribution, Independent, Normal, ReshapeTransform, TransformedDistribution

from vcc_lightning.exact.gaussians import Covariance

Likelihood = Literal["gaussian", "bernoulli", "categorical"]
# A learner's family: the form of a Gaussian's covariance, or the name of another likelihood.
Family = Literal[Covariance, "bernoulli", "categorical"]
# D if a hypothesis is a row of D numbers, and otherwise its shape. That of A attributes of up to V values is [A, V].
Dimension = int | Sequence[int]


class Vectors(int):
    """J, where an agent would get K: a datum is a vector of J numbers, and not one of K symbols."""


class Messages(int):
    """K, where a datum is a message of `length` symbols."""

    length: int

    def __new__(cls, vocabulary_size: int, length: int = 1) -> Self:
        messages = super().__new__(cls, vocabulary_size)
        messages.length = length
        return messages


def draw_symbols(log_probs: Tensor, uniform: Tensor) -> Tensor:
    """The symbols [...] that `uniform` numbers [...] pick under `log_probs` [..., K]."""
    return (log_probs.detach().exp().cumsum(-1)[..., :-1] <= uniform.unsqueeze(-1)).sum(-1)


def shape_of(dimension: Dimension) -> tuple[int, ...]:
    return (dimension,) if isinstance(dimension, int) else tuple(dimension)


def size_of(dimension: Dimension) -> int:
    """The number of coordinates of a hypothesis."""
    return math.prod(shape_of(dimension))


def reshaped(belief: Distribution, shape: tuple[int, ...]) -> Distribution:
    """`belief` with the event shape `shape`. A Bernoulli one then takes any values in [0, 1]."""
    base = belief.base_dist if isinstance(belief, Independent) else None
    whole = (*belief.batch_shape, *shape)
    if isinstance(base, Bernoulli) and (base._validate_args or belief._validate_args or belief.event_shape != shape):
        return Independent(Bernoulli(logits=base.logits.reshape(whole), validate_args=False), len(shape), False)
    if belief.event_shape == shape:
        return belief
    if isinstance(base, Normal):
        return Independent(Normal(base.loc.reshape(whole), base.scale.reshape(whole), False), len(shape), False)
    return _Reshaped(belief, ReshapeTransform(belief.event_shape, shape), validate_args=False)  # type: ignore[arg-type]


class _Reshaped(TransformedDistribution):
    @property
    def mean(self) -> Tensor:
        return self.transforms[0](self.base_dist.mean)

    @property
    def variance(self) -> Tensor:
        return self.transforms[0](self.base_dist.variance)


class Flattened(nn.Module):
    """A learner whose beliefs are over rows [D], whatever the hypotheses' shape is."""

    def __init__(self, learner: nn.Module, dimension: int) -> None:
        super().__init__()
        self.learner, self._shape = learner, (dimension,)

    def forward(self, data: Tensor) -> Distribution:
        return reshaped(self.learner(data), self._shape)
