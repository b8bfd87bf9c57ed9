"""Every teacher against every learner: with the data as they are, and after the best relabelling.

The rate and marginal_kl depend on the teacher alone, and are weighed by its own ε, δ and μ. So a learner changes only
the distortion, which is a sum over pairs of data, and the best relabelling is an assignment problem.
"""

from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

import numpy as np
import torch
from scipy.optimize import linear_sum_assignment
from torch import Tensor

from vcc_lightning.agents.pair import Tables
from vcc_lightning.objective import Expectations, combine, expectations


class Player(NamedTuple):
    """One run's teacher and learner, on a batch of hypotheses, and the weights of its objective."""

    tables: Callable[[Tensor], Tables]
    epsilon: float
    delta: float


class Pairings(NamedTuple):
    """Losses in nats, with teachers in rows and learners in columns."""

    as_they_are: np.ndarray  # [R, R]
    relabelled: np.ndarray  # [R, R]
    relabellings: np.ndarray  # the learner's datum that stands for each of the teacher's, [R, R, K]


@torch.no_grad()
def play(players: Sequence[Player], batches: Iterable[tuple[Tensor, Tensor]]) -> Pairings:
    """A batch is some hypotheses and their weights under ν [N]. All the batches' weights sum to 1."""
    sums: list[Tensor] = []
    for hypotheses, weights in batches:
        tables = zip(*(player.tables(hypotheses) for player in players), strict=True)
        log_teacher, log_learner, log_prior = (torch.stack([part.double() for part in parts]) for parts in tables)
        own = expectations(log_teacher, log_learner, log_prior, weights)
        parts = [own.rate, own.data_marginal, _distortions(log_teacher, log_learner, weights)]
        sums = [total + part for total, part in zip(sums, parts, strict=True)] if sums else parts
    rate, marginal, distortions = sums

    chosen = np.array([[_best_relabelling(cost) for cost in row] for row in distortions.numpy()])
    epsilon, delta = torch.tensor([[player.epsilon, player.delta] for player in players], dtype=torch.float64).T

    def losses(by_datum: Tensor) -> np.ndarray:
        # Learners go first, so that each teacher's own terms broadcast.
        parts = Expectations(by_datum.sum(-1).T, rate, marginal)
        return combine(parts, log_prior, epsilon=epsilon, delta=delta).loss.T.numpy()

    matched = distortions.take_along_dim(torch.from_numpy(chosen).unsqueeze(-1), -1).squeeze(-1)
    return Pairings(losses(distortions.diagonal(dim1=-2, dim2=-1)), losses(matched), chosen)


def _distortions(log_teacher: Tensor, log_learner: Tensor, weights: Tensor) -> Tensor:
    """What it costs if teacher t says d and learner l hears e, [t, l, d, e]."""
    ruled_out, pattern = log_learner.isneginf(), "tdn,len->tlde"
    plan = log_teacher.exp() * weights
    distortions = -torch.einsum(pattern, plan, log_learner.masked_fill(ruled_out, 0))
    if not ruled_out.any():
        return distortions
    return distortions.masked_fill(torch.einsum(pattern, (plan > 0).double(), ruled_out.double()) > 0, torch.inf)


def _best_relabelling(cost: np.ndarray) -> np.ndarray:
    """The labels stay unless others do better: data that mean the same would otherwise swap by rounding."""
    unchanged = np.arange(len(cost))
    try:
        best = linear_sum_assignment(cost)[1]
    except ValueError:
        # Every relabelling meets one of the learner's zeros.
        return unchanged
    return best if cost[unchanged, best].sum() < cost.trace() - 1e-9 else unchanged
