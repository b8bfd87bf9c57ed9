"""The built-in learner whose belief is a mixture of Gaussians."""

import torch
from torch import Tensor
from torch.distributions import Categorical, MixtureSameFamily

from vcc_lightning.agents.base import DEFAULT_VARIANCE_FLOOR, MOST_GAUSSIANS
from vcc_lightning.agents.formats import Dimension, format_of
from vcc_lightning.agents.learner import GaussianLearner
from vcc_lightning.agents.likelihoods import likelihood_of
from vcc_lightning.errors import InputError, require_at_most, require_positive


class MixtureLearner(GaussianLearner):
    """p(h|d) = Σ_c w_c(d) N(h; mean_c(d), covariance_c(d)), so that one datum may mean several things.

    Args:
        vocabulary_size: K, the number of data.
        dimension: D, the number of coordinates of a hypothesis.
        covariance: As for GaussianLearner. "tied" is one matrix for all components of all data.
        components: C, the number of Gaussians for each datum.
        depth: The number of linear layers.
        width: The number of units in each hidden layer.
        variance_floor: Added to every variance, as a share of the hypotheses' own variance.

    Examples:
        >>> learner = vcc.MixtureLearner(vocabulary_size=3, dimension=2, covariance="diagonal", components=4)
        >>> learner(torch.tensor([0])).component_distribution.mean.shape
        torch.Size([1, 4, 2])
    """

    def __init__(
        self,
        vocabulary_size: int,
        dimension: Dimension,
        covariance: str,
        components: int = 3,
        depth: int = 3,
        width: int = 256,
        variance_floor: float = DEFAULT_VARIANCE_FLOOR,
    ) -> None:
        require_positive("the learner's components", components)
        require_at_most(
            "model.vocabulary_size × model.learner.components",
            format_of(vocabulary_size).size * components,
            MOST_GAUSSIANS,
        )
        if not likelihood_of(covariance).has_density:
            raise InputError("a MixtureLearner gives densities, and model.likelihood contrastive needs scores")
        self.components = components
        super().__init__(vocabulary_size, dimension, covariance, depth, width, variance_floor)

    def forward(self, context: Tensor, candidates: Tensor | None = None) -> MixtureSameFamily:
        head = self._outputs(context).unflatten(-1, (self.components, -1))
        weights = Categorical(logits=head[..., 0], validate_args=False)
        return MixtureSameFamily(weights, self._belief(head[..., 1:]), validate_args=False)

    def _head_size(self, outputs: int) -> int:
        return self.components * (1 + outputs)

    def _head(self, outputs: Tensor, log_weights: Tensor) -> Tensor:
        return torch.cat([log_weights.reshape(-1, 1), outputs], -1).reshape(len(log_weights), -1)
