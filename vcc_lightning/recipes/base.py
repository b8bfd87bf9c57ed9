"""What a recipe provides."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor, nn

from vcc_lightning.agents.pair import Pair, Tables
from vcc_lightning.exact.em import GaussianProblem
from vcc_lightning.objective import Expectations, expectations, loss_alone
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
    """A module, so that what it finds at the start is saved in checkpoints."""

    adam_betas: tuple[float, float]

    def __init__(self, problem: GaussianProblem, dimension: int, peaks: PeakRates) -> None:
        super().__init__()
        self.problem, self.peaks = problem, peaks

    def start(self, pair: Pair, sample: Sampler, generator: torch.Generator, *, steps: int) -> None:
        """Prepare `pair` for a run of `steps` steps."""

    def loss(self, pair: Pair, hypotheses: Tensor, step: int, ranks: Ranks) -> Tensor:
        """What step number `step`, counted from 0, minimises. `hypotheses` are this rank's share of its batch."""
        tables = pair(hypotheses)
        return self._objective(self._expectations(tables, ranks), tables)

    @abstractmethod
    def rates(self, step: int, steps: int) -> Rates:
        """The rates follow from the step alone, so a resume needs no scheduler's state."""

    def _expectations(self, tables: Tables, ranks: Ranks) -> Expectations:
        """Those of the whole batch. The KL of each rank's own f_T would be another objective."""
        return Expectations(*ranks.pooled(tables.log_teacher.shape[1], *expectations(*tables)))

    def _objective(self, parts: Expectations, tables: Tables) -> Tensor:
        return loss_alone(parts, tables.log_data_prior, epsilon=self.problem.epsilon, delta=self.problem.delta)
