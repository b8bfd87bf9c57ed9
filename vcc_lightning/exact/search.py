"""The search for the best Gaussian learner: many starts, of which the better ones run on."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor
from torch.nn.functional import one_hot

from vcc_lightning.exact.em import GaussianFits, GaussianProblem, alternate, start_from
from vcc_lightning.exact.gaussians import has_correlations
from vcc_lightning.exact.sampled import log_teacher

SEARCH_POINTS = 50_000
_SCREENING_POINTS = 3_000
_RANKING_POINTS = 10_000
_MOST_STARTS, _FEWEST_STARTS = 48, 8
_WORK_PER_POINT = 60_000
_RESHUFFLES = 2
# Starts run in groups that fit the processor's cache, which also bounds the memory.
_GROUP_ENTRIES = 2**19


def search_gaussians(points: Tensor, problem: GaussianProblem, generator: torch.Generator) -> GaussianFits:
    """The best single fit found for `points` [N, D], which are float64 and in random order.

    A fit that stays off the variance floor beats any that rests on it: the floor is all that keeps the
    loss of those from -∞.
    """
    # Stored coordinate by coordinate, they need no copy in each round.
    few, more, points = (
        part.T.contiguous().T for part in (points[:_SCREENING_POINTS], points[:_RANKING_POINTS], points)
    )
    size = problem.gaussian_count
    starts = affordable_starts(points.shape[1], problem)

    def tournament(draw_teacher: Callable[[], Tensor], count: int) -> GaussianFits:
        fits = GaussianFits.join([start_from(draw_teacher()[None], few, problem) for _ in range(count)])
        fits = _advance(fits, few, problem, rounds=30)
        return _advance(fits[: max(2, count // 6)], more, problem, rounds=50)

    fits = tournament(partial(random_cells, few, size, generator), starts if size > 1 else 1)
    for _ in range(_RESHUFFLES if size > 1 else 0):
        rivals = tournament(partial(_reassign_a_gaussian, fits[0], few, generator), starts // 2)
        fits = _ranked(GaussianFits.join([fits, rivals]), problem)
    fits = _advance(fits[: max(2, starts // 12)], more, problem, rounds=200)
    return alternate(fits[:1], points, problem, rounds=10 * starts)[0]


def affordable_starts(dimension: int, problem: GaussianProblem) -> int:
    """Fewer starts where each is dear: for a large vocabulary or dimension, and for mixtures, which settle slowly."""
    each = 50 + (dimension**2 if has_correlations(problem.covariance) else dimension)
    work = problem.gaussian_count * problem.components * each
    return min(_MOST_STARTS, max(_FEWEST_STARTS, _WORK_PER_POINT // work))


def _advance(fits: GaussianFits, points: Tensor, problem: GaussianProblem, *, rounds: int) -> GaussianFits:
    group = max(1, _GROUP_ENTRIES // (problem.gaussian_count * len(points)))
    parts = [
        alternate(fits[first : first + group], points, problem, rounds=rounds)
        for first in range(0, len(fits.loss), group)
    ]
    return _ranked(GaussianFits.join(parts), problem)


def _ranked(fits: GaussianFits, problem: GaussianProblem) -> GaussianFits:
    return fits[ranking(fits, problem)]


def ranking(fits: GaussianFits, problem: GaussianProblem) -> Tensor:
    """The starts by their loss, with those on the floor last."""
    order = fits.loss.argsort(stable=True)
    return order[fits.learner.on_floor(problem.variance_floor).any(-1)[order].argsort(stable=True)]


def random_cells(points: Tensor, size: int, generator: torch.Generator) -> Tensor:
    """A hard teacher [K, N] that names the nearest of K centres, drawn apart as in k-means++."""
    distances = []
    nearest = torch.ones_like(points[:, 0])
    for _ in range(size):
        centre = points[torch.multinomial(nearest + 1e-30, 1, generator=generator)]
        distances.append((points - centre).square().sum(1))
        nearest = distances[0] if len(distances) == 1 else nearest.minimum(distances[-1])
    return one_hot(torch.stack(distances).min(0).indices, size).T.to(points.dtype)


def _reassign_a_gaussian(fit: GaussianFits, points: Tensor, generator: torch.Generator) -> Tensor:
    """A teacher [K · C, N] that frees one Gaussian and hands it half of another's points.

    Alternation cannot carry a Gaussian from one cluster to another, which is what its local minima need.
    """
    freed, shared = torch.randperm(len(fit.mean), generator=generator)[:2].tolist()
    cost = fit.learner.components.cost(points)
    cost[freed] = torch.inf
    log_prior = (fit.log_data_prior.unsqueeze(-1) + fit.log_weights).flatten()
    teacher = log_teacher(cost, fit.potentials.repeat_interleave(fit.log_weights.shape[-1]), log_prior, 1.0).exp()
    normal = torch.randn(points.shape[1], generator=generator, dtype=points.dtype)
    teacher[freed] = teacher[shared] * ((points - fit.mean[shared]) @ normal > 0)
    teacher[shared] -= teacher[freed]
    return teacher
