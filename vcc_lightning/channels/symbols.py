"""The channel whose data are single symbols."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.distributions import Distribution, Independent, MixtureSameFamily, MultivariateNormal, Normal

from vcc_lightning.agents.base import DEFAULT_VARIANCE_FLOOR, MOST_GAUSSIANS
from vcc_lightning.agents.mixture import MixtureLearner
from vcc_lightning.agents.teacher import MLPTeacher
from vcc_lightning.channels.base import Channel
from vcc_lightning.classical.em import GaussianProblem
from vcc_lightning.classical.gaussians import Gaussians, Mixtures
from vcc_lightning.errors import InputError, normalised_weights, require_at_most, require_positive
from vcc_lightning.objective import Objective

_MOMENT_SAMPLES = 10_000


class Symbols(Channel):
    """A datum is one of K symbols, so every expectation over the data is an exact sum.

    Args:
        vocabulary_size: K, the number of symbols.
        prior: μ, as K positive weights. Uniform by default.
        learn_prior: Whether μ is trained too.

    Examples:
        >>> model = vcc.CommunicationModule(channel=vcc.Symbols(3), hypothesis_shape=[2])
        >>> model.teach([[0.0, 1.0]]).probs.shape
        torch.Size([1, 3])
    """

    def __init__(self, vocabulary_size: int, prior: list[float] | None = None, learn_prior: bool = False) -> None:
        require_positive("model.vocabulary_size", vocabulary_size)
        require_at_most("model.vocabulary_size", vocabulary_size, MOST_GAUSSIANS)
        super().__init__(int(vocabulary_size))
        shares = normalised_weights("model.data_prior", prior, self.size, of="datum")
        if 0 in shares:
            raise InputError(
                f"model.data_prior[{shares.index(0)}] is 0, which rules that datum out: lower model.vocabulary_size"
            )
        self.learn_prior, self.given_log_prior = learn_prior, torch.tensor(shares, dtype=torch.float64).log()

    def connect(self, *parts: Any) -> None:
        super().connect(*parts)
        self.data_logits = nn.Parameter(self.given_log_prior.to(self.anchor, copy=True), self.learn_prior)
        self.has_best_response = self.is_reconstructing and self.has_known_noise

    def cast(self, dtype: torch.dtype) -> None:
        super().cast(dtype)
        # μ is taken afresh, to have all its digits.
        self.data_logits.data = self.given_log_prior.to(self.data_logits, copy=True)

    @property
    def log_data_prior(self) -> Tensor:
        return self.data_logits.log_softmax(-1)

    @property
    def meaning(self) -> str:
        return f"vocabulary_size {self.size}"

    def log_teacher(self, hypotheses: Tensor) -> Tensor:
        # This spares a Categorical. A subclass of MLPTeacher may do more than its network does.
        if type(self.teacher) is MLPTeacher:
            return self.teacher.outputs(self.teacher_input(hypotheses).flatten(1)).T.contiguous().log_softmax(0)
        return super().log_teacher(hypotheses)

    def log_learner(self, hypotheses: Tensor, data: Tensor | None = None) -> Tensor:
        # Half precision is too coarse for densities, and K rows gain no speed from it.
        with torch.autocast(self.anchor.device.type, enabled=False):
            return super().log_learner(hypotheses, data)

    def gaussian_problem(self, objective: Objective) -> GaussianProblem:
        """The objective, μ and the form of the covariance, with which EM fits this channel's learner."""
        floor = getattr(self.learner, "variance_floor", DEFAULT_VARIANCE_FLOOR)
        covariance = getattr(self.likelihood, "covariance", "diagonal")
        components = self.learner.components if isinstance(self.learner, MixtureLearner) else 1
        return GaussianProblem(objective, self.given_log_prior, self.learn_prior, covariance, floor, components)  # type: ignore[arg-type]

    @torch.no_grad()
    def mixtures(self) -> Mixtures:
        """The learner as Gaussian mixtures, in standardised units. A learner of another family gives its moments."""
        belief: Any = self.belief(self.all_data())
        if not (isinstance(self.learner, MixtureLearner) and isinstance(belief, MixtureSameFamily)):
            return Mixtures.of(_moments(belief))
        parts = _moments(belief.component_distribution)
        components = Gaussians(parts.mean.flatten(0, 1), parts.spread.flatten(0, 1))
        return Mixtures(components, belief.mixture_distribution.logits.cpu().double())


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
