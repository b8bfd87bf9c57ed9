"""The learner's families: how a network's outputs become p(h|d), and which hypotheses each family takes."""

import math
from collections.abc import Sequence
from typing import Any, Literal, Self, cast, get_args

import torch
from torch import Tensor, nn
from torch.distributions import Bernoulli, Categorical, Distribution, Independent, MultivariateNormal, Normal
from torch.nn.functional import one_hot

from vcc_lightning._utils.recorded import RecordsArguments
from vcc_lightning._utils.resources import require_memory
from vcc_lightning.agents.formats import Dimension, dimension_of, of_symbols, shape_of, size_of
from vcc_lightning.agents.standardizer import reshaped
from vcc_lightning.classical.gaussians import Covariance, has_correlations, is_round
from vcc_lightning.errors import InputError, require_at_most, require_one_of
from vcc_lightning.marginals import log_densities

LikelihoodName = Literal["gaussian", "squared_error", "bernoulli", "categorical", "contrastive"]
USUAL_CANDIDATES = 16
_MOST_CANDIDATES = 16_384
_EMBEDDING_SIZE = 64
# Copies of one candidate may get scores that differ by rounding.
_TIE = 1e-5


class Likelihood(RecordsArguments):
    """The base class of the learner's families. Give an instance of a subclass as `likelihood`.

    A subclass defines `distribution`, and `output_count` unless that is one output for each coordinate. With
    `is_standardised`, the networks see hypotheses with mean 0 and variance 1, and results return to the data's units.

    Examples:
        >>> class Poisson(vcc.Likelihood):
        ...     def distribution(self, outputs, dimension, variance_floor):
        ...         return torch.distributions.Independent(torch.distributions.Poisson(outputs.exp()), 1)
        >>> model = vcc.CommunicationModule(vocabulary_size=3, likelihood=Poisson(), hypothesis_shape=[2])
        >>> model.infer([0]).mean.shape
        torch.Size([1, 2])
    """

    is_standardised = False
    has_density = True  # false if the learner only picks among candidates
    # Whether a table's cells are labels: always, never, or (None) if the table has text.
    takes_attributes: bool | None = False
    candidates = 1  # the rows of a batch are scored in groups of this many
    distractors = 0  # that each row brings with it, in place of the other rows of its group
    shares_spread = False  # whether the last `spread_count` outputs are the same for all data
    spread_gain = 1.0  # multiplies the parameters of a shared spread, so that Adam moves them more quickly
    # The module sets these two once it has seen the data.
    shape: tuple[int, ...]  # of one hypothesis
    value_counts: list[int] | None = None  # of each attribute, if a hypothesis is a row of positions among values

    def __init__(self) -> None:
        super().__init__()

    @property
    def name(self) -> str:
        return type(self).__name__.removesuffix("Likelihood").lower()

    @property
    def family(self) -> str:
        """A learner's `covariance` argument."""
        return self.name

    @property
    def dimension(self) -> Dimension:
        """An agent's `dimension` argument."""
        if self.value_counts:
            return len(self.value_counts), max(self.value_counts)
        return dimension_of(self.shape)

    @property
    def entries_per_pair(self) -> int:
        """About how many numbers `log_prob_table` holds for one datum with one hypothesis."""
        return math.prod(self.shape)

    def output_count(self, dimension: Dimension) -> int:
        """The number of a network's outputs for one belief about hypotheses of that `dimension`."""
        return size_of(dimension) + self.spread_count(dimension)

    def spread_count(self, dimension: Dimension) -> int:
        """How many of the outputs, at their end, give the belief's spread."""
        return 0

    def distribution(self, outputs: Tensor, dimension: Dimension, variance_floor: float) -> Distribution:
        """p(h|d) over rows [D], from a network's `outputs` [B, output_count]."""
        raise NotImplementedError(f"{type(self).__name__} must define distribution")

    def require_range(self, low: float, high: float) -> None:
        """Raise a ValueError if the family cannot take hypotheses whose values run from `low` to `high`."""

    def network_input(self, rows: Tensor) -> Tensor:
        """`rows` [N, D] as a network takes them: in their own shape, or if they are attributes one-hot, [N, A, V]."""
        if self.value_counts:
            return one_hot(rows.long(), max(self.value_counts)).to(rows.dtype)
        return rows.unflatten(1, self.shape) if len(self.shape) > 1 else rows

    def belief(self, learner: nn.Module, data: Tensor) -> Distribution:
        """The `learner`'s p(h|d) for a batch of `data`, over rows [D] in the networks' units."""
        return reshaped(learner(data), (math.prod(self.shape),))

    def log_prob(self, learner: nn.Module, data: Tensor, rows: Tensor) -> Tensor:
        """log p(h|d) [S, N] for `rows` [N, D], and the S `data` [S, N, ...] that were drawn for each row."""
        belief = self.belief(learner, data.flatten(0, 1))
        with torch.autocast(rows.device.type, enabled=False):
            return belief.log_prob(rows.expand(len(data), -1, -1).flatten(0, 1)).view(data.shape[:2])

    def log_prob_table(self, learner: nn.Module, data: Tensor, rows: Tensor) -> Tensor:
        """log p(h|d) [M, N] for each of M `data` with each of `rows` [N, D]."""
        belief = self.belief(learner, data)
        with torch.autocast(rows.device.type, enabled=False):
            return log_densities(belief, rows)

    def require_learner_fits(self, learner: nn.Module, data: Tensor, rows: Tensor) -> None:
        """Refuse a learner whose answer for `data` has the wrong shape. Broadcasting could hide that in the loss."""
        belief = learner(data)
        shapes = [((len(data),), shape) for shape in (self.shape, (math.prod(self.shape),))]
        if not isinstance(belief, Distribution) or (belief.batch_shape, belief.event_shape) not in shapes:
            raise InputError(
                f"{type(learner).__name__} must return a distribution with batch shape [B] and event shape "
                f"{list(self.shape)}; got {belief!r:.80}"
            )
        values = getattr(getattr(belief, "base_dist", None), "_num_events", None)
        if self.value_counts and values != max(self.value_counts):
            raise InputError(
                f"{type(learner).__name__} must return Independent(Categorical(logits=[B, A, V]), 1); "
                f"got {belief!r:.80}"
            )


class GaussianLikelihood(Likelihood):
    """A Gaussian. Its covariance matrix is U diag(variances) Uᵀ, where U is lower triangular with a unit diagonal."""

    is_standardised = True

    def __init__(self, covariance: Covariance = "diagonal") -> None:
        require_one_of("model.covariance", covariance, get_args(Covariance))
        self.covariance, self.shares_spread = covariance, covariance == "tied"

    @property
    def family(self) -> str:
        return self.covariance

    @property
    def entries_per_pair(self) -> int:
        return super().entries_per_pair if has_correlations(self.covariance) else min(math.prod(self.shape), 16)

    def variance_count(self, dimension: Dimension) -> int:
        return 1 if is_round(self.covariance) else size_of(dimension)

    def spread_count(self, dimension: Dimension) -> int:
        rows = size_of(dimension) if has_correlations(self.covariance) else 0
        require_memory(16 * rows**2, f"a {self.covariance} covariance", "set model.covariance to diagonal or spherical")
        return self.variance_count(dimension) + rows * (rows - 1) // 2

    def distribution(self, outputs: Tensor, dimension: Dimension, variance_floor: float) -> Distribution:
        size = size_of(dimension)
        mean, log_variance, shear = outputs.tensor_split([size, size + self.variance_count(dimension)], -1)
        deviation = (log_variance.exp() + variance_floor).sqrt().expand_as(mean)
        if not has_correlations(self.covariance):
            return Independent(Normal(mean, deviation, validate_args=False), 1, validate_args=False)
        rows, columns = torch.tril_indices(size, size, -1, device=mean.device)
        unit = torch.diag_embed(torch.ones_like(mean))
        unit[..., rows, columns] = shear
        return MultivariateNormal(mean, scale_tril=unit * deviation.unsqueeze(-2), validate_args=False)


class SquaredErrorLikelihood(GaussianLikelihood):
    """A Gaussian with one variance for all data and coordinates: the distortion is (D/2) log(2πe · squared error)."""

    name, spread_gain = "squared_error", 10.0

    def __init__(self) -> None:
        self.covariance, self.shares_spread = cast(Covariance, self.name), True

    def require_learner_fits(self, learner: nn.Module, data: Tensor, rows: Tensor) -> None:
        super().require_learner_fits(learner, data, rows)
        normal = getattr(self.belief(learner, data), "base_dist", None)
        if not isinstance(normal, Normal) or normal.scale.min() < normal.scale.max():
            raise InputError(
                f"under model.likelihood squared_error, {type(learner).__name__} must return Independent(Normal(means, "
                "scale), 1), with one scale for all data and coordinates"
            )


class DiscreteLikelihood(Likelihood):
    """A family whose log p(h|d) is linear in statistics of h, so that the best learner is a table of their means."""

    entries_per_pair = 1

    def statistics(self, rows: Tensor) -> Tensor:
        """The sufficient statistics [N, F] of `rows` [N, D], in groups that each sum to 1."""
        raise NotImplementedError

    def expected_log_prob(self, belief: Any, means: Tensor) -> Tensor:
        """E[log p(h|d)] [B] under each of B beliefs, for hypotheses whose statistics have those `means` [B, F]."""
        raise NotImplementedError


class BernoulliLikelihood(DiscreteLikelihood):
    """A chance for each coordinate. A value between 0 and 1 counts as a share."""

    def distribution(self, outputs: Tensor, dimension: Dimension, variance_floor: float) -> Distribution:
        return Independent(Bernoulli(logits=outputs, validate_args=False), 1, validate_args=False)

    def require_range(self, low: float, high: float) -> None:
        if not 0 <= low <= high <= 1:
            remedy = "divide them by 255" if low >= 0 and 127 < high <= 255 else "take (h - min) / (max - min)"
            raise InputError(
                f"model.likelihood bernoulli needs values in [0, 1], and these run from {low:g} to {high:g}: {remedy}"
            )

    def statistics(self, rows: Tensor) -> Tensor:
        return torch.cat([rows, 1 - rows], 1)

    def expected_log_prob(self, belief: Any, means: Tensor) -> Tensor:
        return belief.log_prob(means.chunk(2, 1)[0])


class CategoricalLikelihood(DiscreteLikelihood):
    """A softmax over each attribute's values."""

    takes_attributes = True

    def distribution(self, outputs: Tensor, dimension: Dimension, variance_floor: float) -> Distribution:
        values = Categorical(logits=outputs.unflatten(-1, (shape_of(dimension)[0], -1)), validate_args=False)
        return Independent(values, 1, validate_args=False)

    def belief(self, learner: nn.Module, data: Tensor) -> Distribution:
        """The learner's belief, in which an attribute with fewer values than the others has none to spare."""
        belief, counts = learner(data), self.value_counts or [0]
        if min(counts) == max(counts) and not belief._validate_args:
            return belief
        logits = belief.base_dist.logits
        positions = torch.arange(logits.shape[-1], device=logits.device)
        logits = logits.masked_fill(torch.stack([positions >= count for count in counts]), -torch.inf)
        return Independent(Categorical(logits=logits, validate_args=False), 1, validate_args=False)

    def statistics(self, rows: Tensor) -> Tensor:
        return self.network_input(rows).flatten(1)

    def expected_log_prob(self, belief: Any, means: Tensor) -> Tensor:
        return (means * belief.base_dist.logits.flatten(1).clamp_min(-1e9)).sum(1)


class ContrastiveLikelihood(Likelihood):
    """A softmax of the learner's scores over `candidates` hypotheses, so that the distortion is the InfoNCE loss.

    A batch is cut into games of `candidates` rows, and each row is its game's target once.
    """

    is_standardised, has_density, takes_attributes = True, False, None
    _distractors = 0

    def __init__(self, candidates: int = USUAL_CANDIDATES) -> None:
        if candidates < 2:
            raise InputError(f"model.candidates counts the target too, and must be 2 or more; got {candidates}")
        require_at_most("model.candidates", candidates, _MOST_CANDIDATES)
        self._candidates = candidates

    @property
    def candidates(self) -> int:  # type: ignore[override]
        return 1 if self._distractors else self._candidates

    @property
    def distractors(self) -> int:  # type: ignore[override]
        return self._distractors

    @property
    def entries_per_pair(self) -> int:
        return 1 + self._distractors

    def use_distractors(self, count: int) -> None:
        """From now on, each row brings so many distractors. The methods then take `rows` [N, C, D], target first."""
        self._distractors = count

    def output_count(self, dimension: Dimension) -> int:
        return _EMBEDDING_SIZE

    def log_choices(self, learner: Any, data: Tensor, rows: Tensor) -> Tensor:
        """log p(candidate|d) [S, N, candidates] in the games of `rows` [N, D], for `data` [S, N, ...]."""
        games = data.unflatten(1, (-1, self.candidates)).transpose(0, 1).flatten(1, 2)
        candidates = self.network_input(self._hidden(rows)).unflatten(0, (-1, self.candidates + self.distractors))
        if hasattr(learner, "candidate_network") and hasattr(learner, "game_scores"):
            scores = learner.game_scores(games, candidates)
        else:
            scores = torch.stack([_scores(learner, *game) for game in zip(games, candidates, strict=True)])
        return scores.to(rows.dtype).log_softmax(-1).unflatten(1, (len(data), -1)).transpose(0, 1).flatten(1, 2)

    def log_prob(self, learner: nn.Module, data: Tensor, rows: Tensor) -> Tensor:
        return of_symbols(self.log_choices(learner, data, rows), self._places(rows).expand(data.shape[:2]))

    def log_prob_table(self, learner: nn.Module, data: Tensor, rows: Tensor) -> Tensor:
        games = self.scores(learner, data, self._hidden(rows)).unflatten(1, (-1, self.candidates + self.distractors))
        games = games.log_softmax(-1)
        return of_symbols(games, self._places(rows).expand(games.shape[:2])) if self.distractors else games.flatten(1)

    def hits(self, learner: nn.Module, data: Tensor, rows: Tensor) -> Tensor:
        """Whether the likeliest candidate is the target, [N], for one datum [N, ...] for each row. A tie is shared."""
        games = self.log_choices(learner, data[None], rows)[0]
        is_best = (games >= games.amax(-1, keepdim=True) - _TIE).to(games)
        return of_symbols(is_best, self._places(rows)) / is_best.sum(-1)

    def _places(self, rows: Tensor) -> Tensor:
        """The place [N] of each row's target among the candidates of its game."""
        return torch.arange(len(rows), device=rows.device) % (self.candidates + self.distractors)

    def _hidden(self, rows: Tensor) -> Tensor:
        """All the candidates as rows. Targets move to their `_places`, so that no learner can win by position."""
        if not self.distractors:
            return rows
        order = (torch.arange(rows.shape[1], device=rows.device) - self._places(rows).unsqueeze(1)) % rows.shape[1]
        return rows.take_along_dim(order.unsqueeze(-1), 1).flatten(0, 1)

    def scores(self, learner: nn.Module, data: Tensor, rows: Tensor) -> Tensor:
        """The score [B, N] of each of B `data` with each of `rows` [N, D]."""
        return _scores(learner, data, self.network_input(rows)).to(rows.dtype)

    def require_learner_fits(self, learner: nn.Module, data: Tensor, rows: Tensor) -> None:
        wanted = f"{type(learner).__name__} must map data [B, ...] and candidates [N, ...] to scores [B, N]"
        try:
            scores = _scores(learner, data, self.network_input(rows))
        except TypeError as error:
            raise InputError(f"{wanted}: {error}") from error
        if getattr(scores, "shape", None) != (len(data), len(rows)):
            raise InputError(f"{wanted}; got {getattr(scores, 'shape', scores)!r:.80}")


def _scores(learner: nn.Module, data: Tensor, candidates: Tensor) -> Tensor:
    scores = learner(data, candidates)
    return scores.logits if isinstance(scores, Categorical) else scores


_BY_NAME = {
    "squared_error": SquaredErrorLikelihood,
    "bernoulli": BernoulliLikelihood,
    "categorical": CategoricalLikelihood,
}


def named_likelihood(name: str, covariance: Covariance = "diagonal", candidates: int | None = None) -> Likelihood:
    """The built-in likelihood for the module's arguments `likelihood`, `covariance` and `candidates`."""
    require_one_of("model.likelihood", name, get_args(LikelihoodName))
    if name == "contrastive":
        return ContrastiveLikelihood(USUAL_CANDIDATES if candidates is None else candidates)
    return GaussianLikelihood(covariance) if name == "gaussian" else _BY_NAME[name]()


class Family(str):
    """A learner's `covariance` argument: a covariance or a family's name, with the attribute `likelihood`."""

    likelihood: Likelihood

    @classmethod
    def of(cls, likelihood: Likelihood) -> Self:
        family = cls(likelihood.family)
        family.likelihood = likelihood
        return family


def likelihood_of(family: str) -> Likelihood:
    """The likelihood that a learner's `covariance` argument stands for."""
    if isinstance(family, Family):
        return family.likelihood
    covariances: Sequence[Any] = get_args(Covariance)
    return named_likelihood("gaussian", family) if family in covariances else named_likelihood(family)  # type: ignore[arg-type]
