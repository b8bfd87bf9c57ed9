"""What a recipe provides."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection
from typing import NamedTuple

import torch
from torch import Tensor, nn

from vcc_lightning.agents.base import Role
from vcc_lightning.agents.pair import Pair, Tables
from vcc_lightning.exact.em import GaussianProblem
from vcc_lightning.ranks import Ranks

# Up to that many hypotheses from ν, in random order.
Sampler = Callable[[int], Tensor]


class Rates(NamedTuple):
    """Adam's learning rates."""

    teacher: float
    learner: float
    data_prior: float


class PeakRates(NamedTuple):
    """The highest rates of a run. None leaves one to the recipe."""

    teacher: float | None
    learner: float | None


class Recipe(nn.Module, ABC):
    """A module, so that what it finds at the start is saved in checkpoints.

    Where a method takes `hypotheses`, they are this rank's share of a batch. Steps are counted from 0.
    """

    adam_betas: tuple[float, float]

    def __init__(self, problem: GaussianProblem, dimension: int, peaks: PeakRates) -> None:
        super().__init__()
        self.problem, self.peaks = problem, peaks

    def start(
        self, pair: Pair, sample: Sampler, generator: torch.Generator, *, steps: int, trained: Collection[Role]
    ) -> None:
        """Prepare `pair` for a run of `steps` steps. The agents that are `trained` keep their weights."""

    def is_imitating(self, step: int) -> bool:
        """Whether the step minimises `imitation_loss`, and not the objective."""
        return False

    def imitation_loss(self, pair: Pair, hypotheses: Tensor, ranks: Ranks) -> Tensor:
        raise NotImplementedError

    def control_variate(self, data_marginal: Tensor, pair: Pair, hypotheses: Tensor, ranks: Ranks) -> Tensor:
        """A batch's f_T [K], with less of its sampling error if the recipe can take some away."""
        return data_marginal

    def outlier_penalty(self, tables: Tables, ranks: Ranks) -> Tensor | float:
        """What is added to the objective where that has no gradient left."""
        return 0.0

    @property
    @abstractmethod
    def peak_rates(self) -> Rates: ...

    @abstractmethod
    def rates(self, step: int, steps: int) -> Rates:
        """The rates follow from the step alone, so a resume needs no scheduler's state."""
