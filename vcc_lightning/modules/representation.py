"""The settings that say what a datum is and how the learner sees a hypothesis, and the parts that follow from them."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any, get_args

import torch
from torch import Tensor

from vcc_lightning.agents.base import DEFAULT_VARIANCE_FLOOR, MOST_GAUSSIANS, Learner, Teacher
from vcc_lightning.agents.channel import Channel, SymbolChannel
from vcc_lightning.agents.messages import Estimator, MessageChannel
from vcc_lightning.agents.spaces import Family, Likelihood, Messages, Vectors
from vcc_lightning.agents.vectors import VectorChannel
from vcc_lightning.datamodules.hypotheses import HypothesisSource, extremes_of, require_finite
from vcc_lightning.errors import InputError, normalised_weights, require_at_most, require_one_of, require_positive
from vcc_lightning.exact.em import GaussianProblem
from vcc_lightning.exact.gaussians import Covariance
from vcc_lightning.exact.linear import principal_components
from vcc_lightning.objective import Objective
from vcc_lightning.recipes.base import PaperRecipe, PeakRates, Recipe
from vcc_lightning.recipes.classes import ClassRecipe
from vcc_lightning.recipes.fast import FastRecipe
from vcc_lightning.recipes.messages import MessageRecipe
from vcc_lightning.recipes.vectors import VectorRecipe
from vcc_lightning.tables.attributes import MOST_VALUES

USUAL_VOCABULARY = 10
_MOST_DATA_DIMENSIONS = 2_048
_LONGEST_MESSAGE, _MOST_FORCED_MESSAGES = 256, 1_000_000
_RANK_POINTS = 5_000
UNBOUNDED_ADVICE = "Raise model.epsilon, lower model.data_dimension, or set model.learner.variance_floor, as in 0.01"


@dataclass(frozen=True)
class Representation:
    """The module's arguments of these names, checked."""

    vocabulary_size: int | None
    data_dimension: int | None
    message_length: int | None
    estimator: Estimator
    likelihood: Likelihood
    covariance: Covariance
    data_prior: list[float] | None
    learn_data_prior: bool

    def __post_init__(self) -> None:
        require_one_of("model.likelihood", self.likelihood, get_args(Likelihood))
        require_one_of("model.covariance", self.covariance, get_args(Covariance))
        if self.likelihood != "gaussian" and self.covariance != "diagonal":
            raise InputError(f"model.covariance is for a Gaussian, and model.likelihood is {self.likelihood}")
        require_one_of("model.estimator", self.estimator, get_args(Estimator))
        if self.data_dimension is None:
            self._check_messages()
            require_positive("model.vocabulary_size", self.data)
            require_at_most("model.vocabulary_size", self.data, MOST_GAUSSIANS)
            if unusable := self.log_data_prior.isneginf().nonzero()[:1, 0].tolist():
                raise InputError(
                    f"model.data_prior[{unusable[0]}] is 0, which rules that datum out: lower model.vocabulary_size"
                )
            return
        require_positive("model.data_dimension", self.data_dimension)
        require_at_most("model.data_dimension", self.data_dimension, _MOST_DATA_DIMENSIONS)
        for name in ("message_length", "vocabulary_size", "data_prior", "learn_data_prior"):
            if getattr(self, name) not in (None, False):
                raise InputError(f"model.{name} is for symbols, and model.data_dimension makes the data vectors")
        self._check_messages()

    def _check_messages(self) -> None:
        if self.message_length is not None:
            require_positive("model.message_length", self.message_length)
            require_at_most("model.message_length", self.message_length, _LONGEST_MESSAGE)
        if not isinstance(self.data, Messages):
            if self.estimator == ("enumerate" if self.data_dimension else "sample"):
                raise InputError(f"model.estimator {self.estimator} needs messages: set model.message_length above 1")
        elif self.data_prior is not None or self.learn_data_prior:
            raise InputError("μ is uniform over messages, so model.message_length does not go with a data prior")
        elif self.estimator == "enumerate" and self.data**self.data.length > _MOST_FORCED_MESSAGES:
            raise InputError(
                f"model.estimator enumerate would sum over {self.data}^{self.data.length} messages, and the limit is "
                f"{_MOST_FORCED_MESSAGES:,}"
            )

    @property
    def data(self) -> int:
        """What an agent is told of the data: K, or J."""
        if self.data_dimension is not None:
            return Vectors(self.data_dimension)
        size = USUAL_VOCABULARY if self.vocabulary_size is None else int(self.vocabulary_size)
        return Messages(size, int(self.message_length)) if self.message_length and self.message_length > 1 else size

    @property
    def family(self) -> Family:
        return self.covariance if self.likelihood == "gaussian" else self.likelihood

    @cached_property
    def log_data_prior(self) -> Tensor:
        """log μ [K] over symbols, in float64."""
        prior = normalised_weights("model.data_prior", self.data_prior, self.data, of="datum")
        return torch.tensor(prior, dtype=torch.float64).log()

    def channel(
        self, teacher: Teacher, learner: Learner, shape: tuple[int, ...], value_counts: list[int] | None
    ) -> Channel:
        channel: Channel
        if self.data_dimension:
            channel = VectorChannel(teacher, learner, shape, self.data_dimension)
        elif isinstance(self.data, Messages):
            channel = MessageChannel(teacher, learner, shape, self.data, self.estimator)
        else:
            channel = SymbolChannel(teacher, learner, shape, self.log_data_prior, learn_prior=self.learn_data_prior)
        channel.standardizer.is_identity, channel.value_counts = self.likelihood != "gaussian", value_counts
        channel.require_agents_fit()
        return channel

    def problem(self, objective: Objective, channel: Any) -> GaussianProblem:
        """What EM needs to know, where the data are symbols."""
        return GaussianProblem(
            objective, self.log_data_prior, self.learn_data_prior, self.covariance, _floor(channel), channel.components
        )

    def recipe(self, name: str, objective: Objective, channel: Channel, peaks: PeakRates) -> Recipe:
        if name == "paper":
            return PaperRecipe(objective, peaks)
        if self.data_dimension:
            return VectorRecipe(objective, peaks)
        if isinstance(self.data, Messages):
            return MessageRecipe(objective, peaks)
        if self.likelihood != "gaussian":
            return ClassRecipe(objective, self.data, peaks)
        return FastRecipe(self.problem(objective, channel), len(channel.standardizer.centre), peaks)

    def attribute_values(self, source: HypothesisSource) -> list[list[str]] | None:
        """Each attribute's values under a categorical likelihood. Unless `source` has labels, they count from 0."""
        if self.likelihood != "categorical" or source.attribute_values:
            return source.attribute_values
        rows = source.sample(10**6, "values")
        if len(source.shape) > 1 or (rows % 1).any() or rows.min() < 0 or rows.max() >= MOST_VALUES:
            raise InputError(
                f"model.likelihood categorical needs a table, or batches [N, A] of whole numbers below {MOST_VALUES:,}"
            )
        return [[str(value) for value in range(int(highest) + 1)] for highest in rows.amax(0)]

    def checked(self, hypotheses: Tensor, value_counts: list[int] | None) -> Tensor:
        """A batch of `hypotheses` [N, D], if the likelihood can take their values."""
        require_finite(hypotheses, "batch")
        if self.likelihood == "bernoulli":
            self.require_values(*extremes_of(hypotheses.detach()))
        if value_counts:
            is_unknown = (
                (hypotheses % 1 != 0) | (hypotheses < 0) | (hypotheses >= torch.tensor(value_counts).to(hypotheses))
            )
            for row, at in is_unknown.cpu().nonzero()[:1].tolist():
                raise InputError(
                    f"batch[{row}, {at}] is {hypotheses[row, at]:g}, but that attribute runs from 0 to "
                    f"{value_counts[at] - 1}"
                )
        return hypotheses

    def require_values(self, low: float, high: float) -> None:
        """Refuse hypotheses with these extremes, if the likelihood cannot take them."""
        if self.likelihood == "bernoulli" and not 0 <= low <= high <= 1:
            remedy = "divide them by 255" if low >= 0 and 127 < high <= 255 else "take (h - min) / (max - min)"
            raise InputError(
                f"model.likelihood bernoulli needs values in [0, 1], and these run from {low:g} to {high:g}: {remedy}"
            )

    def require_trainable(self, source: HypothesisSource, channel: Channel, epsilon: float) -> None:
        """Refuse hypotheses on which training cannot give an answer."""
        self.require_values(*source.extremes)
        is_gaussian, is_floored = self.likelihood == "gaussian", _floor(channel) > DEFAULT_VARIANCE_FLOOR
        # In a table for symbols, a constant column is more likely a mistake than a border of an image.
        may_be_constant = (self.data_dimension or len(source.shape) > 1) and (
            is_floored or self.covariance == "spherical"
        )
        source.require_trainable(
            self.data if isinstance(channel, SymbolChannel) else 2, must_vary=is_gaussian and not may_be_constant
        )
        if self.data_dimension and is_gaussian and _floor(channel) == DEFAULT_VARIANCE_FLOOR:
            points = source.sample(_RANK_POINTS, "rank")
            rank = len(principal_components(points / points.std(0).clamp_min(1e-300).where(points.std(0) > 0, 1))[0])
            if rank <= self.data_dimension and rank * epsilon < source.dimension:
                raise InputError(
                    f"the loss would fall to -∞: the teacher can send all {rank} dimensions of the hypotheses, and at "
                    f"ε = {epsilon:g} each further digit gains more than it costs. {UNBOUNDED_ADVICE}"
                )


def _floor(channel: Channel) -> float:
    return getattr(channel.learner, "variance_floor", DEFAULT_VARIANCE_FLOOR)
