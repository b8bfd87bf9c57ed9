"""EM for symbols whose learner gives each coordinate its own probabilities: Bernoulli mixtures, or latent classes.

A hypothesis is a row of features [F], in groups that each sum to 1. The best learner for a datum is the mean of the
features that the teacher sends with it, and cost(d, h) = -Σ_f h_f log θ_df.
"""

from dataclasses import dataclass

import torch
from torch import Tensor

from vcc_lightning.exact.best_response import sampled_best_teacher
from vcc_lightning.exact.starts import kmeans_plus_plus
from vcc_lightning.objective import Objective

SEARCH_ROWS = 10_000
_MOST_STARTS, _FEWEST_STARTS, _WORK = 24, 4, 2e8
_SCREENING_ROUNDS, _MOST_ROUNDS, _SETTLED_NATS = 15, 500, 1e-5
# A share of one row, so that a value that a datum has never met does not cost ∞ on other rows.
_PSEUDO_COUNT = 0.01


@dataclass(frozen=True)
class LatentClasses:
    """A learner as a table, with μ."""

    log_table: Tensor  # log θ, [..., K, F]
    log_data_prior: Tensor  # [..., K]
    loss: Tensor  # [...]
    settled: bool

    def cost(self, features: Tensor) -> Tensor:
        """-log p(h|d) [..., K, N] for `features` [N, F]."""
        return -self.log_table @ features.T


def search_classes(
    features: Tensor, objective: Objective, log_data_prior: Tensor, generator: torch.Generator, *, learn_prior: bool
) -> LatentClasses:
    """The best fit that EM finds for `features` [N, F] from several starts."""
    size = len(log_data_prior)
    starts = int(min(max(_WORK / (size * features.numel()), _FEWEST_STARTS), _MOST_STARTS))
    teacher = torch.stack([kmeans_plus_plus(features, size, generator) for _ in range(starts)])
    fits, teacher = _run_em(teacher, features, objective, log_data_prior, learn_prior, _SCREENING_ROUNDS)
    return _run_em(teacher[fits.loss.argmin()], features, objective, log_data_prior, learn_prior, _MOST_ROUNDS)[0]


def _run_em(
    teacher: Tensor, features: Tensor, objective: Objective, log_prior: Tensor, learn_prior: bool, rounds: int
) -> tuple[LatentClasses, Tensor]:
    """Alternate from `teacher` [..., K, N], and return the fit with its best teacher."""
    # A learned μ equals f_T, so δ has no effect.
    objective = Objective(objective.epsilon, 0 if learn_prior else objective.delta)
    loss, potentials = torch.tensor(torch.inf), None
    typical = (features.mean(0) + 1e-12) * _PSEUDO_COUNT
    for _ in range(rounds):
        mass = teacher.sum(-1, keepdim=True) + _PSEUDO_COUNT
        log_table = ((teacher @ features + typical) / mass).log()
        log_prior = mass[..., 0].log().log_softmax(-1) if learn_prior else log_prior
        cost = -log_table @ features.T
        found = sampled_best_teacher(cost, log_prior, **objective.as_dict(), start=potentials, tolerance=1e-6)
        log_teacher, potentials, before = found.log_teacher(cost), found.potentials, loss
        teacher, loss = log_teacher.exp(), objective(log_teacher, -cost, log_prior).loss
        if settled := bool(((before - loss).abs() < _SETTLED_NATS).all()):
            break
    return LatentClasses(log_table, log_prior, loss, settled), teacher
