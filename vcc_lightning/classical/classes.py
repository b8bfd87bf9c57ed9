"""EM for symbols whose learner gives each coordinate its own probabilities: Bernoulli mixtures, or latent classes.

A hypothesis is a row of sufficient statistics [F], in groups that each sum to 1. The best learner for a datum is the
mean θ_d of the statistics that the teacher sends with that datum, and cost(d, h) = -Σ_f h_f log θ_df.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from vcc_lightning.classical.em import Problem, alternate, order_by_loss
from vcc_lightning.classical.kmeans import seeded_teacher

SEARCH_ROWS = 10_000
_MOST_STARTS, _FEWEST_STARTS, _WORK = 24, 4, 2e8
_SCREENING_ROUNDS, _MOST_ROUNDS = 14, 500
# A share of one row, so that a value that a datum has never met does not cost ∞ on other rows.
_PSEUDO_COUNT = 0.01


class ClassProblem(Problem):
    """A problem whose learner is a table log θ, [..., K, F]."""

    def cost(self, learner: Tensor, points: Tensor) -> tuple[Tensor, None]:
        return -learner @ points.T, None

    def best_learner(self, teacher: Tensor, points: Tensor) -> Tensor:
        typical = (points.mean(0) + 1e-12) * _PSEUDO_COUNT
        return ((teacher @ points + typical) / (teacher.sum(-1, keepdim=True) + _PSEUDO_COUNT)).log()


class LatentClasses(NamedTuple):
    """The result of EM on a ClassProblem."""

    log_table: Tensor  # log θ, [K, F]
    log_data_prior: Tensor  # [K]
    potentials: Tensor  # the teacher's, [K]
    loss: Tensor
    settled: Tensor  # whether the loss had stopped falling


def search_classes(statistics: Tensor, problem: ClassProblem, generator: torch.Generator) -> LatentClasses:
    """The best fit that EM finds for `statistics` [N, F] from several starts."""
    size = len(problem.log_data_prior)
    starts = int(min(max(_WORK / (size * statistics.numel()), _FEWEST_STARTS), _MOST_STARTS))
    teachers = torch.stack([seeded_teacher(statistics, size, generator) for _ in range(starts)])
    *fits, losses, _ = alternate(
        *problem.learner_step(teachers, statistics), None, statistics, problem, _SCREENING_ROUNDS
    )
    log_table, log_prior, potentials = (part[order_by_loss(losses)[0]] for part in fits)
    return LatentClasses(*alternate(log_table, log_prior, potentials, statistics, problem, _MOST_ROUNDS))
