"""The settings that say what a datum is and how the learner sees a hypothesis, and the parts that follow from them."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any, get_args

import torch
from torch import Tensor

from vcc_lightning.agents.base import DEFAULT_VARIANCE_FLOOR, MOST_GAUSSIANS, Learner, Teacher
from vcc_lightning.agents.channel import Channel, SymbolChannel
from vcc_lightning.agents.spaces import Family, Likelihood, Vectors
from vcc_lightning.agents.vectors import VectorChannel
from vcc_lightning.datamodules.hypotheses import HypothesisSource
from vcc_lightning.errors import InputError, normalised_weights, require_at_most, require_one_of, require_positive
from vcc_lightning.exact.em import GaussianProblem
from vcc_lightning.exact.gaussians import Covariance
from vcc_lightning.exact.linear import principal_components
from vcc_lightning.objective import Objective
from vcc_lightning.recipes.base import PaperRecipe, PeakRates, Recipe
from vcc_lightning.recipes.classes import ClassRecipe
from vcc_lightning.recipes.fast import FastRecipe
from vcc_lightning.recipes.vectors import VectorRecipe

USUAL_VOCABULARY = 10
_MOST_DATA_DIMENSIONS = 2_048
_RANK_POINTS = 5_000
UNBOUNDED_ADVICE = "Raise model.epsilon, lower model.data_dimension, or set model.learner.variance_floor, as in 0.01"


@dataclass(frozen=True)
class Representation:
    """The module's arguments of these names, checked."""

    vocabulary_size: int | None
    data_dimension: int | None
    likelihood: Likelihood
    covariance: Covariance
    data_prior: list[float] | None
    learn_data_prior: bool

    def __post_init__(self) -> None:
        require_one_of("model.likelihood", self.likelihood, get_args(Likelihood))
        require_one_of("model.covariance", self.covariance, get_args(Covariance))
        if self.likelihood != "gaussian" and self.covariance != "diagonal":
            raise InputError(f"model.covariance is for a Gaussian, and model.likelihood is {self.likelihood}")
        if self.data_dimension is None:
            require_positive("model.vocabulary_size", self.data)
            require_at_most("model.vocabulary_size", self.data, MOST_GAUSSIANS)
            if unusable := self.log_data_prior.isneginf().nonzero()[:1, 0].tolist():
                raise InputError(
                    f"model.data_prior[{unusable[0]}] is 0, which rules that datum out: lower model.vocabulary_size"
                )
            return
        require_positive("model.data_dimension", self.data_dimension)
        require_at_most("model.data_dimension", self.data_dimension, _MOST_DATA_DIMENSIONS)
        for name in ("vocabulary_size", "data_prior", "learn_data_prior"):
            if getattr(self, name) not in (None, False):
                raise InputError(f"model.{name} is for symbols, and model.data_dimension makes the data vectors")

    @property
    def data(self) -> int:
        """What an agent is told of the data: K, or J."""
        if self.data_dimension is not None:
            return Vectors(self.data_dimension)
        return USUAL_VOCABULARY if self.vocabulary_size is None else int(self.vocabulary_size)

    @property
    def family(self) -> Family:
        return self.covariance if self.likelihood == "gaussian" else self.likelihood

    @cached_property
    def log_data_prior(self) -> Tensor:
        """log μ [K] over symbols, in float64."""
        prior = normalised_weights("model.data_prior", self.data_prior, self.data, of="datum")
        return torch.tensor(prior, dtype=torch.float64).log()

    def channel(self, teacher: Teacher, learner: Learner, shape: tuple[int, ...]) -> Channel:
        channel: Channel
        if self.data_dimension:
            channel = VectorChannel(teacher, learner, shape, self.data_dimension)
        else:
            channel = SymbolChannel(teacher, learner, shape, self.log_data_prior, learn_prior=self.learn_data_prior)
        channel.standardizer.is_identity = self.likelihood != "gaussian"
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
        if self.likelihood != "gaussian":
            return ClassRecipe(objective, self.data, peaks)
        return FastRecipe(self.problem(objective, channel), len(channel.standardizer.centre), peaks)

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
        source.require_trainable(2 if self.data_dimension else self.data, must_vary=is_gaussian and not may_be_constant)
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
