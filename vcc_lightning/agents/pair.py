"""A teacher and a learner, with all that they share."""

from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.distributions import Categorical, Distribution, Independent, MultivariateNormal, Normal

from vcc_lightning.agents.base import Learner, Teacher
from vcc_lightning.agents.mixture import MixtureLearner
from vcc_lightning.agents.teacher import MLPTeacher
from vcc_lightning.agents.units import Units
from vcc_lightning.densities import log_densities
from vcc_lightning.devices import in_float64
from vcc_lightning.errors import InputError
from vcc_lightning.exact.gaussians import Gaussians
from vcc_lightning.exact.mixtures import Mixtures

_MOMENT_SAMPLES = 10_000


class Tables(NamedTuple):
    """The objective's first three arguments, on N hypotheses in the data's own units."""

    log_teacher: Tensor  # log q(d|h), [K, N]
    log_learner: Tensor  # log p(h|d), [K, N]
    log_data_prior: Tensor  # [K]

    def for_scoring(self) -> "Tables":
        """In float64, and normalised again: in float32 they miss 1 by enough to show in a KL near 0."""
        log_teacher, log_learner, log_prior = map(in_float64, self)
        return Tables(log_teacher.log_softmax(0), log_learner, log_prior.log_softmax(0))


class Pair(nn.Module):
    """Both agents, the data prior μ and the units. Hypotheses go in and come out in the data's own units."""

    def __init__(
        self,
        teacher: Teacher,
        learner: Learner,
        log_data_prior: Tensor,
        *,
        learn_data_prior: bool,
        dimension: int,
    ) -> None:
        super().__init__()
        self.teacher, self.learner = teacher, learner
        self.data_logits = nn.Parameter(log_data_prior, requires_grad=learn_data_prior)
        self.units = Units(dimension)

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
        size, dimension = len(self.data), len(self.units.centre)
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

    def forward(self, hypotheses: Tensor) -> Tables:
        standard = self._standard(hypotheses)
        return Tables(self._log_teacher(standard), self._log_learner(standard), self.log_data_prior)

    def teach(self, hypotheses: Tensor) -> Categorical:
        return self.teacher(self._standard(hypotheses))

    def infer(self, data: Tensor) -> Distribution:
        return self.units.restore(self.learner(data))

    def log_teacher(self, hypotheses: Tensor) -> Tensor:
        """log q(d|h), [K, N]."""
        return self._log_teacher(self._standard(hypotheses))

    def log_learner(self, hypotheses: Tensor) -> Tensor:
        """log p(h|d) for every datum, [K, N]."""
        return self._log_learner(self._standard(hypotheses))

    @property
    def components(self) -> int:
        """The Gaussians in each of `meanings`."""
        return self.learner.components if isinstance(self.learner, MixtureLearner) else 1

    @torch.no_grad()
    def meanings(self) -> Mixtures:
        """What each datum means, in the agents' units. A learner of another family is given by its moments."""
        belief = self.learner(self.data)
        if not isinstance(self.learner, MixtureLearner):
            return Mixtures.of(_moments(belief))
        parts = _moments(belief.component_distribution)
        components = Gaussians(parts.mean.flatten(0, 1), parts.spread.flatten(0, 1))
        return Mixtures(components, belief.mixture_distribution.logits.cpu().double())

    def _standard(self, hypotheses: Tensor) -> Tensor:
        return self.units(hypotheses).to(self.data_logits)

    def _log_teacher(self, standard: Tensor) -> Tensor:
        # A subclass may do more than its network does.
        if type(self.teacher) is MLPTeacher:
            return self.teacher.network(standard).to(standard.dtype).T.contiguous().log_softmax(0)
        return self.teacher(standard).logits.T

    def _log_learner(self, standard: Tensor) -> Tensor:
        # Half precision is too coarse for densities, and K rows gain no speed from it.
        with torch.autocast(standard.device.type, enabled=False):
            return log_densities(self.learner(self.data), standard) - self.units.log_volume.to(standard)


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
