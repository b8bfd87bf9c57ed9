"""What a recipe provides."""

from abc import ABC, abstractmethod
from typing import NamedTuple

import torch
from torch import Tensor, nn

from vcc_lightning.agents.pair import Pair, Tables
from vcc_lightning.exact.em import GaussianProblem
from vcc_lightning.objective import objective


class Rates(NamedTuple):
    """Adam's learning rates."""

    teacher: float
    learner: float
    data_prior: float


class Recipe(nn.Module, ABC):
    """A module, so that what it learns at the start is saved in checkpoints.

    `teacher_rate` and `learner_rate` replace the recipe's own peak rates.
    """

    adam_betas: tuple[float, float]

    def __init__(
        self, problem: GaussianProblem, teacher_rate: float | None, learner_rate: float | None
    ) -> None:
        super().__init__()
        self.problem, self.teacher_rate, self.learner_rate = problem, teacher_rate, learner_rate

    def start(self, pair: Pair, hypotheses: Tensor, generator: torch.Generator, *, steps: int) -> None:
        """Prepare `pair` for a run of `steps` steps, given a sample of ν in random order."""

    def loss(self, tables: Tables, step: int) -> Tensor:
        """What step number `step`, counted from 0, minimises."""
        return objective(*tables, epsilon=self.problem.epsilon, delta=self.problem.delta).loss

    @abstractmethod
    def rates(self, step: int, steps: int) -> Rates:
        """The rates follow from the step alone, so a resume needs no scheduler's state."""
