"""A channel joins a teacher and a learner, and converts between the data's own units and theirs."""

import math
import sys
from abc import ABC, abstractmethod
from typing import Any, NamedTuple, Protocol, Self, cast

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
from torch.nn.functional import one_hot

from vcc_lightning._utils.devices import to_float64
from vcc_lightning._utils.distributed import Ranks
from vcc_lightning.agents.base import Learner, Teacher
from vcc_lightning.agents.learner import MLPLearner
from vcc_lightning.agents.mixture import MixtureLearner
from vcc_lightning.agents.spaces import Flattened, reshaped
from vcc_lightning.agents.teacher import MLPTeacher
from vcc_lightning.errors import InputError
from vcc_lightning.exact.gaussians import Gaussians, Mixtures
from vcc_lightning.marginals import log_densities
from vcc_lightning.objective import Expectations, expectations, kl_of_marginal

_TAIL = 0.01
_MOMENT_SAMPLES = 10_000


class Standardizer(nn.Module):
    """(h - centre) / scale, in float64 so that a large offset costs no digits. It starts as the identity."""

    centre: Tensor
    scale: Tensor
    is_identity = False  # for good, under a likelihood that has no units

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
        if self.is_identity:
            return hypotheses
        return (hypotheses - self.centre.to(hypotheses.device)) / self.scale.to(hypotheses.device)

    @property
    def log_volume(self) -> Tensor:
        """The log-determinant of the scaling, which a log-density loses on the way back to the data's units."""
        return self.scale.log().sum()

    def inverse(self, belief: Distribution) -> Distribution:
        """`belief`, a distribution in standardised units, in the data's own. Gaussians and mixtures stay so."""
        if self.is_identity:
            return belief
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


class Estimates(Protocol):
    """What a channel computes on a batch of hypotheses, from which the objective's terms follow."""

    def expectations(self, *, with_marginal: bool = True) -> Expectations:
        """The parts that may be averaged over batches. The last may be left out if it is not wanted."""

    def marginal_kl(self, data_marginal: Tensor) -> Tensor:
        """KL(f_T | μ), from the last of those parts once it has been averaged."""

    def success(self) -> Tensor:
        """E[p(h|d)], the chance that the learner recovers a hypothesis that is discrete."""

    def in_float64(self) -> Self: ...


class LogProbs(NamedTuple):
    """Every datum with each of N hypotheses in the data's own units, so that the terms are exact sums."""

    log_teacher: Tensor  # log q(d|h), [K, N]
    log_learner: Tensor  # log p(h|d), [K, N]
    log_data_prior: Tensor  # [K]

    def expectations(self, *, with_marginal: bool = True) -> Expectations:
        return expectations(*self)

    def marginal_kl(self, data_marginal: Tensor) -> Tensor:
        return kl_of_marginal(data_marginal, self.log_data_prior)

    def success(self) -> Tensor:
        return (self.log_teacher + self.log_learner).exp().sum(0).mean()

    def in_float64(self) -> "LogProbs":
        """A copy in float64, normalised again: in float32 the sums miss 1 by enough to show in a KL near 0."""
        log_teacher, log_learner, log_prior = map(to_float64, self)
        return LogProbs(log_teacher.log_softmax(0), log_learner, log_prior.log_softmax(0))


class Channel(nn.Module, ABC):
    """A teacher and a learner, joined by one kind of datum.

    Hypotheses go in as rows [N, D] in the data's own units, and the agents see them in their `shape`. A subclass says
    what a datum is, what μ is, and how the objective's terms are computed or estimated.
    """

    training_draws = 0  # of a datum for each hypothesis in a step. Exact sums need none
    scores_exactly = True  # whether metrics are exact sums
    value_counts: list[int] | None = None  # of each attribute, if a hypothesis is a row of their positions

    def __init__(self, teacher: Teacher, learner: Learner, shape: tuple[int, ...]) -> None:
        super().__init__()
        self.teacher, self.learner, self.standardizer = teacher, learner, Standardizer(math.prod(shape))
        self.shape = shape
        for agent in (teacher, learner):
            if not any(weight.requires_grad for weight in agent.parameters()):
                raise InputError(f"{type(agent).__name__} has no parameters to train")

    @property
    def weight(self) -> Tensor:
        """Some weight of the agents', for its precision and its device."""
        return next(self.teacher.parameters())

    @property
    def rows_at_once(self) -> int:
        """The most hypotheses to score exactly in one call."""
        return sys.maxsize

    @abstractmethod
    def forward(self, hypotheses: Tensor, noise: Tensor | None = None) -> Estimates:
        """What the objective needs on `hypotheses` [N, D]. A channel that draws its data does so with `noise`."""

    def noise(self, count: int, draws: int, generator: torch.Generator) -> Tensor | None:
        """The random numbers [count, draws, ...] for `forward`, or None if it takes exact sums."""
        return None

    def track_marginal(self, estimates: Any, ranks: Ranks, *, batch: int, is_needed: bool) -> None:
        """Update any estimate of f_T with that training `batch`. It `is_needed` if δ > 0."""

    def entries_per_hypothesis(self) -> int:
        """About how many numbers a step holds for one: the activations, and some tables over the coordinates."""
        layers = [*self.teacher.modules(), *(self.learner.modules() if self.training_draws else ())]
        units = sum(layer.out_features for layer in layers if isinstance(layer, nn.Linear))
        beliefs = self.training_draws or len(self.some_data()) * getattr(self.learner, "components", 1)
        return units + beliefs * (4 if self.standardizer.is_identity else 2 * math.prod(self.shape) + 4)

    def prior_weights(self) -> list[Tensor]:
        """Those of μ."""
        return list(self.parameters(recurse=False))

    def cast(self, dtype: torch.dtype) -> None:
        """Give the weights that precision. The standardizer stays in float64."""
        for part in self.children():
            if part is not self.standardizer:
                part.to(dtype)

    def move_weights(self, device: torch.device) -> None:
        """Move all but the standardizer, for a device without float64."""
        for part in self.children():
            if part is not self.standardizer:
                part.to(device)
        for name, weight in list(self.named_parameters(recurse=False)):
            setattr(self, name, nn.Parameter(weight.detach().to(device), weight.requires_grad))

    def has_collapsed(self, estimates: Any) -> bool:
        """Whether the loss is on its way to -∞."""
        return False

    def teach(self, hypotheses: Tensor) -> Distribution:
        """q(d|h) for `hypotheses` [N, D]."""
        return self.teacher(self.shaped(self.standardized(hypotheses)))

    def infer(self, data: Tensor) -> Distribution:
        """p(h|d) for a batch of `data`, over hypotheses in their own shape."""
        return reshaped(self.standardizer.inverse(self.belief(data)), self.shape)

    def belief(self, data: Tensor) -> Distribution:
        """p(h|d) over rows [D], in standardised units."""
        belief: Any = self.learner(data)
        if not self.value_counts:
            return reshaped(belief, tuple(self.standardizer.centre.shape))
        if min(self.value_counts) == max(self.value_counts) and not belief._validate_args:
            return belief
        logits = belief.base_dist.logits
        is_padding = torch.arange(logits.shape[-1]) >= torch.tensor(self.value_counts).unsqueeze(1)
        logits = logits.masked_fill(is_padding.to(logits.device, non_blocking=True), -torch.inf)
        return Independent(Categorical(logits=logits, validate_args=False), 1, validate_args=False)

    @property
    def flat_learner(self) -> nn.Module:
        """The learner, as a module that gives `belief`."""
        is_flat = len(self.shape) == 1 or isinstance(self.learner, MLPLearner)
        return self.learner if is_flat else Flattened(self.learner, math.prod(self.shape))

    def log_learner_of(self, hypotheses: Tensor, data: Tensor) -> Tensor:
        """log p(h|d) [S, N] for `hypotheses` [N, D] and the `data` [S, N, ...] that were drawn for them."""
        return self._log_learner_of(
            self.standardized(hypotheses), data.to(self.weight) if data.is_floating_point() else data
        )

    def _log_learner_of(self, standardized: Tensor, data: Tensor) -> Tensor:
        belief = self.belief(data.flatten(0, 1))
        with torch.autocast(standardized.device.type, enabled=False):
            log_probs = belief.log_prob(standardized.expand(len(data), -1, -1).flatten(0, 1)).view(data.shape[:2])
        return log_probs - self.standardizer.log_volume.to(log_probs)

    @abstractmethod
    def predictions(self, hypotheses: Tensor) -> Tensor:
        """The parameters [N, ...] of q(d|h)."""

    def standardized(self, hypotheses: Tensor) -> Tensor:
        """`hypotheses` [N, D] in the agents' units and precision."""
        return self.standardizer(hypotheses).to(self.weight)

    def shaped(self, rows: Tensor) -> Tensor:
        """`rows` as the teacher takes them: in their shape, or if they are attributes one-hot, [N, A, V]."""
        if self.value_counts:
            return one_hot(rows.long(), max(self.value_counts)).to(rows.dtype)
        return rows.unflatten(1, self.shape) if len(self.shape) > 1 else rows

    @abstractmethod
    def some_data(self) -> Tensor:
        """A batch of data to try the learner on."""

    @abstractmethod
    def require_choice_fits(self, choice: Distribution) -> None:
        """Refuse `choice` unless it is q(d|h) for two hypotheses."""

    @torch.no_grad()
    def require_agents_fit(self) -> None:
        """Refuse a user's agent of the wrong shape, which broadcasting could turn into a wrong loss."""
        self.require_choice_fits(self.teach(torch.zeros(2, math.prod(self.shape))))
        belief, name = self.learner(data := self.some_data()), type(self.learner).__name__
        shapes = [((len(data),), shape) for shape in (self.shape, (math.prod(self.shape),))]
        if not isinstance(belief, Distribution) or (belief.batch_shape, belief.event_shape) not in shapes:
            raise InputError(
                f"{name} must return a distribution with batch shape [B] and event shape {list(self.shape)}; "
                f"got {belief!r:.80}"
            )
        values = getattr(getattr(belief, "base_dist", None), "_num_events", None)
        if self.value_counts and values != max(self.value_counts):
            raise InputError(f"{name} must return Independent(Categorical(logits=[B, A, V]), 1); got {belief!r:.80}")


class SymbolChannel(Channel):
    """A datum is one of K symbols, so every expectation over the data is an exact sum."""

    def __init__(
        self, teacher: Teacher, learner: Learner, shape: tuple[int, ...], log_data_prior: Tensor, *, learn_prior: bool
    ) -> None:
        super().__init__(teacher, learner, shape)
        self._exact_prior = log_data_prior
        self.data_logits = nn.Parameter(log_data_prior.to(self.weight.dtype, copy=True), requires_grad=learn_prior)

    def cast(self, dtype: torch.dtype) -> None:
        super().cast(dtype)
        # μ is taken afresh, to have all its digits.
        self.data_logits.data = self._exact_prior.to(self.data_logits.device, dtype, copy=True)

    @property
    def log_data_prior(self) -> Tensor:
        return self.data_logits.log_softmax(-1)

    @property
    def data(self) -> Tensor:
        return torch.arange(len(self.data_logits), device=self.data_logits.device)

    def some_data(self) -> Tensor:
        return self.data

    def require_choice_fits(self, choice: Distribution) -> None:
        size = len(self.data)
        if not isinstance(choice, Categorical) or choice.logits.shape != (2, size):
            raise InputError(
                f"{type(self.teacher).__name__} must return a Categorical with logits [N, {size}]; got {choice!r:.80}"
            )

    def predictions(self, hypotheses: Tensor) -> Tensor:
        """q(d|h), [N, K]."""
        return cast(Categorical, self.teach(hypotheses)).probs

    def forward(self, hypotheses: Tensor, noise: Tensor | None = None) -> LogProbs:
        standardized = self.standardized(hypotheses)
        return LogProbs(self._log_teacher(standardized), self._log_learner(standardized), self.log_data_prior)

    def log_teacher(self, hypotheses: Tensor) -> Tensor:
        """log q(d|h), [K, N]."""
        return self._log_teacher(self.standardized(hypotheses))

    def log_learner(self, hypotheses: Tensor) -> Tensor:
        """log p(h|d) for every datum, [K, N]."""
        return self._log_learner(self.standardized(hypotheses))

    def features(self, hypotheses: Tensor) -> Tensor:
        """Those [N, F] in which log p(h|d) is linear, under a Bernoulli or a categorical likelihood."""
        return self.shaped(hypotheses).flatten(1) if self.value_counts else torch.cat([hypotheses, 1 - hypotheses], 1)

    @property
    def components(self) -> int:
        """C, the number of Gaussians that the learner has for each datum."""
        return self.learner.components if isinstance(self.learner, MixtureLearner) else 1

    @torch.no_grad()
    def mixtures(self) -> Mixtures:
        """The learner as Gaussian mixtures, in standardised units. A learner of another family gives its moments."""
        belief = self.belief(self.data)
        if not isinstance(self.learner, MixtureLearner):
            return Mixtures.of(_moments(belief))
        parts = _moments(cast(MixtureSameFamily, belief).component_distribution)
        components = Gaussians(parts.mean.flatten(0, 1), parts.spread.flatten(0, 1))
        return Mixtures(components, cast(MixtureSameFamily, belief).mixture_distribution.logits.cpu().double())

    def _log_teacher(self, standardized: Tensor) -> Tensor:
        # A subclass may do more than its network does.
        if type(self.teacher) is MLPTeacher:
            return self.teacher.outputs(self.shaped(standardized).flatten(1)).T.contiguous().log_softmax(0)
        return self.teacher(self.shaped(standardized)).logits.T

    def _log_learner(self, standardized: Tensor) -> Tensor:
        # Half precision is too coarse for densities, and K rows gain no speed from it.
        with torch.autocast(standardized.device.type, enabled=False):
            return log_densities(self.belief(self.data), standardized) - self.standardizer.log_volume.to(standardized)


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
