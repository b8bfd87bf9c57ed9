"""The built-in learners: a softmax over finitely many hypotheses, and a network's belief under a likelihood."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributions import Categorical, Distribution

from vcc_lightning.agents.base import DEFAULT_VARIANCE_FLOOR, Learner, data_dependent_init_, mlp
from vcc_lightning.agents.formats import DataFormat, Dimension, format_of, size_of, sum_of_rows
from vcc_lightning.agents.likelihoods import likelihood_of
from vcc_lightning.classical.gaussians import Gaussians, Mixtures
from vcc_lightning.errors import require_positive

_MANY_DATA = 64


class CategoricalLearner(Learner):
    """p(h|d) = softmax(network(d)), for a one-hot datum and finitely many hypotheses.

    Args:
        vocabulary_size: K, the number of data.
        hypotheses: N, the number of hypotheses.
        depth: The number of linear layers.
        width: The number of units in each hidden layer.

    Examples:
        >>> learner = vcc.CategoricalLearner(vocabulary_size=3, hypotheses=4)
        >>> learner(torch.tensor([0, 2])).probs.shape
        torch.Size([2, 4])
    """

    def __init__(self, vocabulary_size: int, hypotheses: int, depth: int = 3, width: int = 256) -> None:
        super().__init__()
        self.vocabulary_size = vocabulary_size
        self.network = mlp(vocabulary_size, hypotheses, depth=depth, width=width, owner="learner")

    def forward(self, context: Tensor) -> Categorical:
        one_hot = nn.functional.one_hot(context, self.vocabulary_size).to(next(self.parameters()))
        return Categorical(logits=self.network(one_hot).to(one_hot.dtype), validate_args=False)


class NetworkLearner(Learner):
    """A learner whose `network` maps a datum to the parameters that the likelihood turns into p(h|d).

    If it `is_tied`, the belief's spread is the parameter `tied_spread`, and does not depend on the datum. Under the
    contrastive likelihood, `network` embeds the datum and `candidate_network` each candidate. A score is their product.
    """

    network: nn.Sequential
    candidate_network: nn.Module
    format: DataFormat

    def __init__(
        self, vocabulary_size: int, dimension: Dimension, family: str, variance_floor: float, *, is_tied: bool = False
    ) -> None:
        super().__init__()
        require_positive("the learner's variance_floor", variance_floor)
        # Not as a submodule, since the channel holds the learner.
        vars(self)["format"] = format_of(vocabulary_size)
        self.likelihood: Any = likelihood_of(family)
        self.dimension, self.variance_floor = dimension, variance_floor
        tied = self.likelihood.spread_count(dimension) if is_tied or self.likelihood.shares_spread else 0
        self.tied_spread = nn.Parameter(torch.zeros(tied)) if tied else None
        self.output_count = self.likelihood.output_count(dimension) - tied

    def forward(self, context: Tensor, candidates: Tensor | None = None) -> Distribution:
        if candidates is None:
            return self._belief(self._outputs(context))
        return Categorical(logits=self.game_scores(context[None], candidates[None])[0], validate_args=False)

    def game_scores(self, data: Tensor, candidates: Tensor) -> Tensor:
        """The scores [G, B, N] in G games, each with B `data` [G, B, ...] and N `candidates` [G, N, ...]."""
        heard = self._outputs(data.flatten(0, 1)).unflatten(0, data.shape[:2])
        seen = self.candidate_network(candidates.flatten(0, 1)).to(heard.dtype).unflatten(0, candidates.shape[:2])
        with torch.autocast(heard.device.type, enabled=False):
            return heard @ seen.mT

    def _embed_candidates_with(self, make_network: Callable[[], nn.Module]) -> None:
        if not self.likelihood.has_density:
            self.candidate_network = make_network()

    def _candidate_mlp(self, depth: int, width: int) -> nn.Module:
        inputs = size_of(self.dimension)
        layers = mlp(inputs, self.output_count, depth=depth, width=width, owner="learner", smooth=True)
        return nn.Sequential(nn.Flatten(), *layers)

    def _inputs(self, data: Tensor) -> Tensor:
        return self.format.encode(data).to(next(self.parameters()).dtype)

    def _outputs(self, data: Tensor) -> Tensor:
        first, dtype = self.network[0], next(self.parameters()).dtype
        if self.format.has_large_vocabulary and isinstance(first, nn.Linear) and not data.is_floating_point():
            return self.network[1:](sum_of_rows(first.weight.T, data) + first.bias).to(dtype)
        # The cast takes the belief out of mixed precision.
        return self.network(self._inputs(data)).to(dtype)

    def _belief(self, outputs: Tensor) -> Distribution:
        if self.tied_spread is not None:
            spread = self.likelihood.spread_gain * self.tied_spread
            outputs = torch.cat([outputs, spread.expand(*outputs.shape[:-1], -1)], -1)
        return self.likelihood.distribution(outputs, self.dimension, self.variance_floor)


class MLPLearner(NetworkLearner):
    """p(h|d) from a multilayer perceptron that reads one-hot symbols or a vector, under any likelihood.

    Args:
        vocabulary_size: K, the number of symbols, or a channel such as `vcc.Vectors(2)`.
        dimension: D, the number of coordinates of a hypothesis, or its shape.
        covariance: "squared_error", "bernoulli", "categorical", "contrastive", or for a Gaussian "diagonal", "full",
            "tied" (one full matrix for all data) or "spherical".
        depth: The number of linear layers. 1 is a linear learner, whose variances do not depend on a vector datum.
        width: The number of units in each hidden layer.
        variance_floor: Added to every variance, as a share of the hypotheses' own variance. It keeps a
            datum from shrinking onto a few repeated points.

    Examples:
        >>> learner = vcc.MLPLearner(vocabulary_size=3, dimension=64, covariance="bernoulli")
        >>> learner(torch.tensor([0, 2])).mean.shape
        torch.Size([2, 64])
    """

    def __init__(
        self,
        vocabulary_size: int,
        dimension: Dimension,
        covariance: str,
        depth: int = 3,
        width: int = 256,
        variance_floor: float = DEFAULT_VARIANCE_FLOOR,
    ) -> None:
        data = format_of(vocabulary_size)
        super().__init__(
            vocabulary_size, dimension, covariance, variance_floor, is_tied=depth == 1 and data.is_continuous
        )
        inputs, outputs = data.learner_inputs, self._head_size(self.output_count)
        self.network = mlp(inputs, outputs, depth=depth, width=width, owner="learner", smooth=data.is_smooth)
        self._embed_candidates_with(lambda: self._candidate_mlp(depth, width))

    def _head_size(self, outputs: int) -> int:
        """The number of the network's outputs for a datum, if one belief takes `outputs`."""
        return outputs


class GaussianLearner(MLPLearner):
    """p(h|d) = N(h; mean(d), covariance(d)). It is an MLPLearner that the warm start can set to Gaussians exactly.

    It is the default learner. Under another likelihood it acts as a plain MLPLearner.

    Args:
        vocabulary_size: K, the number of data.
        dimension: D, the number of coordinates of a hypothesis.
        covariance: "diagonal", "full", "tied" (one full matrix for all data) or "spherical".
        depth: The number of linear layers.
        width: The number of units in each hidden layer.
        variance_floor: Added to every variance, as a share of the hypotheses' own variance.

    Examples:
        >>> learner = vcc.GaussianLearner(vocabulary_size=3, dimension=2, covariance="full")
        >>> learner(torch.tensor([0, 2])).covariance_matrix.shape
        torch.Size([2, 2, 2])
    """

    @torch.no_grad()
    def assign(self, mixtures: Mixtures) -> bool:
        """Fit the output layer to `mixtures` by least squares. Returns whether the fit is exact."""
        *hidden, last = self.network
        assert isinstance(last, nn.Linear)
        gaussians, inputs = mixtures.components, torch.eye(self.format.size).to(last.weight)
        spread = self._spread_outputs(gaussians)
        if self.tied_spread is not None:
            self.tied_spread.copy_(spread[0] / self.likelihood.spread_gain)
        outputs = gaussians.mean if self.tied_spread is not None else torch.cat([gaussians.mean, spread], -1)
        wanted = self._head(outputs, mixtures.log_weights)

        is_exact = _least_squares_(last, data_dependent_init_(hidden, inputs), wanted)
        if is_exact or not _MANY_DATA < len(inputs) <= last.in_features:
            return is_exact
        # Random features are nearly dependent if there are hardly more than data, so each datum gets its own unit.
        for layer in hidden:
            if isinstance(layer, nn.Linear):
                nn.init.eye_(layer.weight)
                layer.bias.zero_()
        return _least_squares_(last, self.network[:-1](inputs), wanted)

    def _head(self, outputs: Tensor, log_weights: Tensor) -> Tensor:
        """The network's outputs for all the data, given the `outputs` for each Gaussian."""
        return outputs

    def _spread_outputs(self, gaussians: Gaussians) -> Tensor:
        if gaussians.correlated:
            factor = torch.linalg.cholesky(gaussians.spread)
            deviation = factor.diagonal(dim1=-2, dim2=-1)
            rows, columns = torch.tril_indices(factor.shape[-1], factor.shape[-1], -1)
            variance, shear = deviation.square(), (factor / deviation.unsqueeze(-2))[:, rows, columns]
        else:
            variance = gaussians.spread[:, : self.likelihood.variance_count(self.dimension)]
            shear = variance[:, :0]
        above_floor = (variance - self.variance_floor).clamp_min(self.variance_floor / 100)
        return torch.cat([above_floor.log(), shear], -1)


def _least_squares_(layer: nn.Linear, inputs: Tensor, wanted: Tensor) -> bool:
    """Fit `layer` to give `wanted` [K, outputs] on `inputs` [K, width]. Returns whether the fit is exact."""
    features = torch.cat([inputs, torch.ones_like(inputs[:, :1])], -1).cpu().double()
    # Directions weaker than this would need weights so large that the first step undid the fit.
    weights = torch.linalg.pinv(features, rtol=1e-3) @ wanted
    layer.weight.copy_(weights[:-1].T)
    layer.bias.copy_(weights[-1])
    return torch.allclose(features @ weights, wanted, atol=1e-6)
