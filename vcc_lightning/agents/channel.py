"""A channel joins a teacher and a learner, and converts between the data's own units and theirs."""

from abc import ABC, abstractmethod
from typing import NamedTuple, cast

import torch
from torch import Tensor, nn
from torch.distributions import (
    AffineTransform,
    Categorical,
    Distribution,
    Independent,
    MixtureSameFamily,
    MultivariateNormal,
    Normal,
    TransformedDistribution,
)

from vcc_lightning._utils.devices import to_float64
from vcc_lightning.agents.base import Learner, Teacher
from vcc_lightning.agents.mixture import MixtureLearner
from vcc_lightning.agents.teacher import MLPTeacher
from vcc_lightning.errors import InputError
from vcc_lightning.exact.gaussians import Gaussians, Mixtures
from vcc_lightning.marginals import log_densities

_TAIL = 0.01
_MOMENT_SAMPLES = 10_000


class Standardizer(nn.Module):
    """(h - centre) / scale, in float64 so that a large offset costs no digits. It starts as the identity."""

    centre: Tensor
    scale: Tensor

    def __init__(self, dimension: int) -> None:
        super().__init__()
        self.register_buffer("centre", torch.zeros(dimension, dtype=torch.float64))
        self.register_buffer("scale", torch.ones(dimension, dtype=torch.float64))

    def fit(self, hypotheses: Tensor, *, isotropic: bool) -> None:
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
        """The log-determinant of the scaling, which a log-density loses on the way back to the data's units."""
        return self.scale.log().sum()

    def inverse(self, belief: Distribution) -> Distribution:
        """`belief`, a distribution in standardised units, in the data's own. Gaussians and mixtures stay so."""
        if isinstance(belief, MixtureSameFamily):
            return MixtureSameFamily(belief.mixture_distribution, self.inverse(belief.component_distribution))
        if isinstance(belief, MultivariateNormal):
            factor = self.scale.unsqueeze(-1) * belief.scale_tril
            return MultivariateNormal(self.centre + self.scale * belief.mean, scale_tril=factor)
        if isinstance(belief, Independent) and isinstance(belief.base_dist, Normal):
            return Independent(Normal(self.centre + self.scale * belief.mean, self.scale * belief.stddev), 1)
        return _Rescaled(belief, AffineTransform(self.centre, self.scale, event_dim=1))


class _Rescaled(TransformedDistribution):
    """A distribution after one affine transform. Torch's own class has no moments."""

    @property
    def mean(self) -> Tensor:
        return self.transforms[0](self.base_dist.mean)

    @property
    def mode(self) -> Tensor:
        return self.transforms[0](self.base_dist.mode)

    @property
    def variance(self) -> Tensor:
        return cast(AffineTransform, self.transforms[0]).scale ** 2 * self.base_dist.variance


class LogProbs(NamedTuple):
    """The objective's first three arguments, on N hypotheses in the data's own units."""

    log_teacher: Tensor  # log q(d|h), [K, N]
    log_learner: Tensor  # log p(h|d), [K, N]
    log_data_prior: Tensor  # [K]

    def in_float64(self) -> "LogProbs":
        """A copy in float64, normalised again: in float32 the sums miss 1 by enough to show in a KL near 0."""
        log_teacher, log_learner, log_prior = map(to_float64, self)
        return LogProbs(log_teacher.log_softmax(0), log_learner, log_prior.log_softmax(0))


class Channel(nn.Module, ABC):
    """A teacher and a learner, joined by one kind of datum. Hypotheses go in and come out in the data's own units.

    A subclass says what a datum is, what μ is, and how the objective's arguments are computed.
    """

    def __init__(self, teacher: Teacher, learner: Learner, dimension: int) -> None:
        super().__init__()
        self.teacher, self.learner, self.standardizer = teacher, learner, Standardizer(dimension)

    @abstractmethod
    def forward(self, hypotheses: Tensor) -> LogProbs:
        """The objective's arguments on `hypotheses` [N, D]."""

    def teach(self, hypotheses: Tensor) -> Categorical:
        """q(d|h) for `hypotheses` [N, D]."""
        return self.teacher(self._standardized(hypotheses))

    def infer(self, data: Tensor) -> Distribution:
        """p(h|d) for a batch of `data`."""
        return self.standardizer.inverse(self.learner(data))

    @abstractmethod
    def _standardized(self, hypotheses: Tensor) -> Tensor:
        """`hypotheses` [N, D] as the agents take them: standardized, and in their precision."""


class SymbolChannel(Channel):
    """A datum is one of K symbols, so every expectation over the data is an exact sum."""

    def __init__(
        self, teacher: Teacher, learner: Learner, log_data_prior: Tensor, *, learn_data_prior: bool, dimension: int
    ) -> None:
        super().__init__(teacher, learner, dimension)
        self.data_logits = nn.Parameter(log_data_prior, requires_grad=learn_data_prior)

    @property
    def log_data_prior(self) -> Tensor:
        return self.data_logits.log_softmax(-1)

    @property
    def data(self) -> Tensor:
        return torch.arange(len(self.data_logits), device=self.data_logits.device)

    @torch.no_grad()
    def require_agents_fit(self) -> None:
        """Refuse a user's agent of the wrong shape, which broadcasting could turn into a wrong loss."""
        for agent in (self.teacher, self.learner):
            if not any(weight.requires_grad for weight in agent.parameters()):
                raise InputError(f"{type(agent).__name__} has no parameters to train")
        size, dimension = len(self.data), len(self.standardizer.centre)
        choice, belief = self.teach(torch.zeros(2, dimension)), self.learner(self.data)
        if not isinstance(choice, Categorical) or choice.logits.shape != (2, size):
            raise InputError(
                f"{type(self.teacher).__name__} must return a Categorical with logits [N, {size}]; got {choice!r:.80}"
            )
        if not isinstance(belief, Distribution) or (belief.batch_shape, belief.event_shape) != (
            (size,),
            (dimension,),
        ):
            raise InputError(
                f"{type(self.learner).__name__} must return a distribution with batch shape [B] and event shape "
                f"[{dimension}]; got {belief!r:.80}"
            )

    def forward(self, hypotheses: Tensor) -> LogProbs:
        standardized = self._standardized(hypotheses)
        return LogProbs(self._log_teacher(standardized), self._log_learner(standardized), self.log_data_prior)

    def log_teacher(self, hypotheses: Tensor) -> Tensor:
        """log q(d|h), [K, N]."""
        return self._log_teacher(self._standardized(hypotheses))

    def log_learner(self, hypotheses: Tensor) -> Tensor:
        """log p(h|d) for every datum, [K, N]."""
        return self._log_learner(self._standardized(hypotheses))

    @property
    def components(self) -> int:
        """C, the number of Gaussians that the learner has for each datum."""
        return self.learner.components if isinstance(self.learner, MixtureLearner) else 1

    @torch.no_grad()
    def mixtures(self) -> Mixtures:
        """The learner as Gaussian mixtures, in standardised units. A learner of another family gives its moments."""
        belief = self.learner(self.data)
        if not isinstance(self.learner, MixtureLearner):
            return Mixtures.of(_moments(belief))
        parts = _moments(belief.component_distribution)
        components = Gaussians(parts.mean.flatten(0, 1), parts.spread.flatten(0, 1))
        return Mixtures(components, belief.mixture_distribution.logits.cpu().double())

    def _standardized(self, hypotheses: Tensor) -> Tensor:
        return self.standardizer(hypotheses).to(self.data_logits)

    def _log_teacher(self, standardized: Tensor) -> Tensor:
        # A subclass may do more than its network does.
        if type(self.teacher) is MLPTeacher:
            return self.teacher.network(standardized).to(standardized.dtype).T.contiguous().log_softmax(0)
        return self.teacher(standardized).logits.T

    def _log_learner(self, standardized: Tensor) -> Tensor:
        # Half precision is too coarse for densities, and K rows gain no speed from it.
        with torch.autocast(standardized.device.type, enabled=False):
            return log_densities(self.learner(self.data), standardized) - self.standardizer.log_volume.to(standardized)


def _moments(belief: Distribution) -> Gaussians:
    """Means and covariances, from samples unless `belief` is Gaussian."""
    if isinstance(belief, MultivariateNormal):
        factor = belief.scale_tril.cpu().double()
        return Gaussians(belief.mean.cpu().double(), factor @ factor.mT)
    if isinstance(belief, Independent) and isinstance(belief.base_dist, Normal):
        return Gaussians(belief.mean.cpu().double(), belief.variance.cpu().double())
    samples = belief.sample((_MOMENT_SAMPLES,)).cpu().double().movedim(0, -1)
    centred = samples - samples.mean(-1, keepdim=True)
    return Gaussians(samples.mean(-1), centred @ centred.mT / _MOMENT_SAMPLES)
