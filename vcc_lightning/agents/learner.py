"""The built-in learners: a softmax over finitely many hypotheses, and a network's belief under a likelihood."""

import torch
from torch import Tensor, nn
from torch.distributions import Bernoulli, Categorical, Distribution, Independent, MultivariateNormal, Normal

from vcc_lightning._utils.resources import require_memory
from vcc_lightning.agents.base import DEFAULT_VARIANCE_FLOOR, Learner, data_dependent_init_, mlp
from vcc_lightning.agents.spaces import Dimension, Family, Messages, Vectors, shape_of, size_of
from vcc_lightning.errors import require_positive
from vcc_lightning.exact.gaussians import Gaussians, Mixtures, has_correlations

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
    """A learner whose `network` maps a datum to the parameters of a belief over rows [D].

    If it `is_tied`, the Gaussian's covariance is a weight of its own, and does not depend on the datum.
    """

    network: nn.Sequential
    identity: Tensor
    below_diagonal: Tensor

    def __init__(
        self, data: int, dimension: Dimension, family: Family, variance_floor: float, *, is_tied: bool
    ) -> None:
        super().__init__()
        require_positive("the learner's variance_floor", variance_floor)
        self.dimension, self.covariance, self.variance_floor = size_of(dimension), family, variance_floor
        self.reads_vectors, self.input_count = isinstance(data, Vectors), data * getattr(data, "length", 1)
        self._attributes = shape_of(dimension)[0]
        self.register_buffer("identity", torch.eye(0 if self.reads_vectors else data), persistent=False)
        # A covariance matrix is U diag(variances) Uᵀ, where U has ones on its diagonal and these below.
        rows = self.dimension if family in ("full", "tied") else 0
        require_memory(16 * rows**2, f"a {family} covariance", "set model.covariance to diagonal or spherical")
        self.register_buffer("below_diagonal", torch.tril_indices(rows, rows, -1), persistent=False)
        self.variance_count = {"spherical": 1, "bernoulli": 0, "categorical": 0}.get(family, self.dimension)
        spread_size = self.variance_count + self.below_diagonal.shape[1]
        self.tied_spread = nn.Parameter(torch.zeros(spread_size)) if is_tied and spread_size else None
        self.output_count = self.dimension + (0 if is_tied else spread_size)

    def _outputs(self, context: Tensor) -> Tensor:
        inputs = context if self.reads_vectors else self.identity[context].flatten(1)
        # The cast takes the belief out of mixed precision.
        return self.network(inputs).to(inputs.dtype)

    def _belief(self, outputs: Tensor) -> Distribution:
        if self.covariance == "categorical":
            values = Categorical(logits=outputs.unflatten(-1, (self._attributes, -1)), validate_args=False)
            return Independent(values, 1, validate_args=False)
        if self.covariance == "bernoulli":
            return Independent(Bernoulli(logits=outputs, validate_args=False), 1, validate_args=False)
        mean, spread = outputs.tensor_split([self.dimension], -1)
        if self.tied_spread is not None:
            spread = self.tied_spread.expand(*mean.shape[:-1], -1)
        log_variance, shear = spread.tensor_split([self.variance_count], -1)
        deviation = (log_variance.exp() + self.variance_floor).sqrt().expand_as(mean)
        if not has_correlations(self.covariance):
            return Independent(Normal(mean, deviation, validate_args=False), 1, validate_args=False)
        unit = torch.diag_embed(torch.ones_like(mean))
        unit[..., self.below_diagonal[0], self.below_diagonal[1]] = shear
        return MultivariateNormal(mean, scale_tril=unit * deviation.unsqueeze(-2), validate_args=False)


class MLPLearner(NetworkLearner):
    """p(h|d) from a multilayer perceptron that reads one-hot symbols or a vector, under any likelihood.

    Args:
        vocabulary_size: K, the number of data. A run whose data are vectors passes their dimension.
        dimension: D, the number of coordinates of a hypothesis, or its shape.
        covariance: "bernoulli", "categorical", or for a Gaussian "diagonal", "full", "tied" (one full matrix for all
            data) or "spherical".
        depth: The number of linear layers. On vectors, 1 is a linear learner, whose variances do not depend on them.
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
        covariance: Family,
        depth: int = 3,
        width: int = 256,
        variance_floor: float = DEFAULT_VARIANCE_FLOOR,
    ) -> None:
        is_tied = covariance == "tied" or (depth == 1 and isinstance(vocabulary_size, Vectors))
        super().__init__(vocabulary_size, dimension, covariance, variance_floor, is_tied=is_tied)
        outputs, smooth = self._head_size(self.output_count), isinstance(vocabulary_size, Vectors | Messages)
        self.network = mlp(self.input_count, outputs, depth=depth, width=width, owner="learner", smooth=smooth)

    def forward(self, context: Tensor) -> Distribution:
        return self._belief(self._outputs(context))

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
        """Fit the output layer to `mixtures` by least squares. Returns whether it now gives them exactly."""
        *hidden, last = self.network
        assert isinstance(last, nn.Linear)
        gaussians = mixtures.components
        spread = self._spread_outputs(gaussians)
        if self.tied_spread is not None:
            self.tied_spread.copy_(spread[0])
        outputs = gaussians.mean if self.tied_spread is not None else torch.cat([gaussians.mean, spread], -1)
        wanted = self._head(outputs, mixtures.log_weights)

        is_exact = _least_squares_(last, data_dependent_init_(hidden, self.identity), wanted)
        if is_exact or not _MANY_DATA < len(self.identity) <= last.in_features:
            return is_exact
        # Random features are nearly dependent if there are hardly more than data, so each datum gets its own unit.
        for layer in hidden:
            if isinstance(layer, nn.Linear):
                nn.init.eye_(layer.weight)
                layer.bias.zero_()
        return _least_squares_(last, self.network[:-1](self.identity), wanted)

    def _head(self, outputs: Tensor, log_weights: Tensor) -> Tensor:
        """The network's outputs for all the data, given the `outputs` for each Gaussian."""
        return outputs

    def _spread_outputs(self, gaussians: Gaussians) -> Tensor:
        if gaussians.correlated:
            factor = torch.linalg.cholesky(gaussians.spread)
            deviation = factor.diagonal(dim1=-2, dim2=-1)
            rows, columns = self.below_diagonal.cpu()
            variance, shear = deviation.square(), (factor / deviation.unsqueeze(-2))[:, rows, columns]
        else:
            variance, shear = gaussians.spread[:, : self.variance_count], gaussians.spread[:, :0]
        above_floor = (variance - self.variance_floor).clamp_min(self.variance_floor / 100)
        return torch.cat([above_floor.log(), shear], -1)


def _least_squares_(layer: nn.Linear, inputs: Tensor, wanted: Tensor) -> bool:
    """Fit `layer` to give `wanted` [K, outputs] on `inputs` [K, width]. Returns whether it does so exactly."""
    features = torch.cat([inputs, torch.ones_like(inputs[:, :1])], -1).cpu().double()
    # Directions weaker than this would need weights so large that the first step undid the fit.
    weights = torch.linalg.pinv(features, rtol=1e-3) @ wanted
    layer.weight.copy_(weights[:-1].T)
    layer.bias.copy_(weights[-1])
    return torch.allclose(features @ weights, wanted, atol=1e-6)
