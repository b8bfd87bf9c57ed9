"""EM: exact alternation between the best teacher and Gaussian learners, and a search over many starts.

At ε = 1 and δ = 0 it is ordinary EM for a mixture with weights μ.
"""

import logging
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial

import torch
from torch import Tensor
from torch.nn.functional import one_hot

from vcc_lightning._utils.devices import float64_device
from vcc_lightning._utils.terminal import log_progress
from vcc_lightning.exact.best_response import log_teacher_from_potentials, sampled_best_teacher
from vcc_lightning.exact.gaussians import Covariance, Gaussians, Mixtures, by_component, has_correlations, m_step
from vcc_lightning.exact.starts import kmeans_plus_plus, merged_kmeans
from vcc_lightning.objective import Objective, compute_terms

# With δ > 0 a smaller ε makes each teacher step far dearer, and barely moves the learner.
_SMALLEST_COUPLED_EPSILON = 0.05
_TEACHER_TOLERANCE = 1e-3
_ROUNDS_PER_CHECK = 10
_MIXTURE_ROUNDS = 100
_SETTLED_NATS = 1e-5
SEARCH_POINTS = 50_000
_SCREENING_POINTS = 3_000
_RANKING_POINTS = 10_000
_FEW_POINTS, _FEWEST_POINTS = 30, 10
_MOST_STARTS, _FEWEST_STARTS = 48, 8
_WORK_PER_POINT = 60_000
_SPLIT_AND_MERGE_ROUNDS = 2
# Starts run in groups that fit the processor's cache, which also bounds the memory.
_GROUP_ENTRIES = 2**19
# From this many coordinates in all the means, a few careful starts beat many random ones.
_LARGE = 1_000
_POINTS_PER_GAUSSIAN = 150
_log = logging.getLogger(__name__)


@dataclass(frozen=True)
class GaussianProblem:
    """The objective, and the family that the learner comes from."""

    objective: Objective
    log_data_prior: Tensor  # [K]
    learn_data_prior: bool
    covariance: Covariance
    variance_floor: float
    components: int = 1  # C, the Gaussians in each datum's mixture

    @property
    def gaussian_count(self) -> int:
        return len(self.log_data_prior) * self.components

    @property
    def acting_delta(self) -> float:
        """The δ that matters under exact steps. It is 0 if μ is learned, since μ then equals f_T."""
        return 0.0 if self.learn_data_prior else self.objective.delta


@dataclass(frozen=True)
class GaussianFits:
    """The results of EM from each of S starts."""

    mean: Tensor  # [S, K · C, D]
    spread: Tensor  # [S, K · C, D] or [S, K · C, D, D]
    log_weights: Tensor  # [S, K, C]
    log_data_prior: Tensor  # [S, K]
    potentials: Tensor  # the teacher's, [S, K]
    loss: Tensor  # [S]
    settled: Tensor  # whether the loss had stopped falling, [S]

    @property
    def learner(self) -> Mixtures:
        return Mixtures(Gaussians(self.mean, self.spread), self.log_weights)

    def __getitem__(self, starts: Tensor | slice | int) -> "GaussianFits":
        return GaussianFits(*(field[starts] for field in vars(self).values()))

    @staticmethod
    def of(learner: Mixtures, *others: Tensor) -> "GaussianFits":
        return GaussianFits(learner.components.mean, learner.components.spread, learner.log_weights, *others)

    @staticmethod
    def join(parts: "list[GaussianFits]") -> "GaussianFits":
        return GaussianFits(*map(torch.cat, zip(*(vars(part).values() for part in parts), strict=True)))


def init_from_teacher(teacher: Tensor, points: Tensor, problem: GaussianProblem) -> GaussianFits:
    """S starts, whose learners are the best responses to teachers given by component, [S, K · C, N]."""
    learner, log_prior = learner_step(teacher, points, problem)
    loss = points.new_full(teacher.shape[:1], torch.inf)
    return GaussianFits.of(learner, log_prior, torch.zeros_like(log_prior), loss, loss < 0)


def run_em(
    fits: GaussianFits, points: Tensor, problem: GaussianProblem, *, rounds: int, tolerance: float = _SETTLED_NATS
) -> GaussianFits:
    """Run EM on `points` [N, D] until no loss falls by `tolerance` nats in a round, or for `rounds` rounds."""
    delta = problem.acting_delta
    epsilon = max(problem.objective.epsilon, _SMALLEST_COUPLED_EPSILON if delta else 0.0)
    learner, log_prior, potentials = fits.learner, fits.log_data_prior, fits.potentials
    previous_loss = torch.full_like(fits.loss, torch.inf)
    for done in range(rounds + 1):
        cost, shares = learner.cost_and_responsibilities(points)
        response = sampled_best_teacher(
            cost, log_prior, epsilon=epsilon, delta=delta, start=potentials, tolerance=_TEACHER_TOLERANCE
        )
        potentials = response.potentials
        if done % _ROUNDS_PER_CHECK == 0 or done == rounds:
            log_teacher = response.log_teacher(cost)
            loss = compute_terms(log_teacher, -cost, log_prior, epsilon=problem.objective.epsilon, delta=delta).loss
            settled = (previous_loss - loss).abs() < tolerance * _ROUNDS_PER_CHECK
            _log.debug("round %d of EM on %d points", done, len(points))
            previous_loss = loss
            if done == rounds or bool(settled.all()):
                break
        learner, log_prior = learner_step(by_component(response.teacher(cost), shares), points, problem)
    return GaussianFits.of(learner, log_prior, potentials, loss, settled)


def best_learner(teacher: Tensor, points: Tensor, problem: GaussianProblem) -> Mixtures:
    """The best learner for a fixed `teacher` [K, N]. A mixture is found by EM, from slices of each datum's points."""
    order = points[:, 0].argsort()
    mass_before = (teacher[:, order].cumsum(1) / teacher.sum(1, keepdim=True).clamp_min(1e-300))[:, order.argsort()]
    slices = one_hot((mass_before * problem.components).long().clamp_max(problem.components - 1), problem.components)
    learner, _ = learner_step((teacher.unsqueeze(1) * slices.mT).flatten(0, 1), points, problem)
    for _ in range(_MIXTURE_ROUNDS if problem.components > 1 else 0):
        learner, _ = learner_step(by_component(teacher, learner.cost_and_responsibilities(points)[1]), points, problem)
    return learner


def learner_step(teacher: Tensor, points: Tensor, problem: GaussianProblem) -> tuple[Mixtures, Tensor]:
    """The learner and log μ after one M step, for a `teacher` given by component, [..., K · C, N]."""
    size = len(problem.log_data_prior)
    learner = m_step(points, teacher, size, problem.covariance, problem.variance_floor)
    if problem.learn_data_prior:
        use = teacher.mean(-1).unflatten(-1, (size, -1)).sum(-1)
        return learner, use.clamp_min(1e-12).log().log_softmax(-1)
    return learner, problem.log_data_prior.expand(*teacher.shape[:-2], size)


def search_gaussians(
    points: Tensor, problem: GaussianProblem, generator: torch.Generator, device: torch.device | str = "cpu"
) -> GaussianFits:
    """The best single fit found for `points` [N, D], which are float64 and in random order.

    A fit with a Gaussian that has collapsed onto a few points loses to any other: only the variance floor keeps its
    loss from -∞. A large search runs on `device`. The result is on the CPU.
    """
    with log_progress("searching for Gaussians", delay=5):
        if problem.gaussian_count * points.shape[1] < _LARGE:
            return _search_many_starts(points, problem, generator)
        device = float64_device(torch.device(device))
        moved = replace(problem, log_data_prior=problem.log_data_prior.to(device))
        return GaussianFits(
            *(part.cpu() for part in vars(_search_few_starts(points.to(device), moved, generator)).values())
        )


def _search_few_starts(points: Tensor, problem: GaussianProblem, generator: torch.Generator) -> GaussianFits:
    size, dimension = problem.gaussian_count, points.shape[1]
    some, points = map(_by_coordinate, (points[: max(_RANKING_POINTS, _POINTS_PER_GAUSSIAN * size)], points))
    starts = min(_FEWEST_STARTS, max(1, _affordable_starts(dimension, problem) // 4))
    fits = GaussianFits.join(
        [init_from_teacher(merged_kmeans(some, size, generator)[None], some, problem) for _ in range(starts)]
    )
    if starts > 1:
        fits = _run_em_and_rank(fits, some, problem, rounds=20)
    return run_em(fits[:1], points, problem, rounds=300, tolerance=_SETTLED_NATS * dimension)[0]


def _search_many_starts(points: Tensor, problem: GaussianProblem, generator: torch.Generator) -> GaussianFits:
    few, more, points = map(_by_coordinate, (points[:_SCREENING_POINTS], points[:_RANKING_POINTS], points))
    size = problem.gaussian_count
    starts = number_of_starts(points.shape[1], problem)

    def tournament(draw_teacher: Callable[[], Tensor], count: int) -> GaussianFits:
        fits = GaussianFits.join([init_from_teacher(draw_teacher()[None], few, problem) for _ in range(count)])
        fits = _run_em_and_rank(fits, few, problem, rounds=30)
        return _run_em_and_rank(fits[: max(2, count // 6)], more, problem, rounds=50)

    fits = tournament(partial(kmeans_plus_plus, few, size, generator), starts if size > 1 else 1)
    for _ in range(_SPLIT_AND_MERGE_ROUNDS if size > 1 else 0):
        rivals = tournament(partial(_split_and_merge, fits[0], few, generator), starts // 2)
        fits = _ranked(GaussianFits.join([fits, rivals]), few, problem)
    fits = _run_em_and_rank(fits[: max(2, starts // 12)], more, problem, rounds=200)
    return run_em(fits[:1], points, problem, rounds=10 * starts)[0]


def _by_coordinate(points: Tensor) -> Tensor:
    """`points` [N, D], stored so that no round of EM must copy them."""
    return points.T.contiguous().T


def number_of_starts(dimension: int, problem: GaussianProblem) -> int:
    """From 8 to 48: fewer for a large vocabulary or dimension, and for mixtures, which settle slowly."""
    return min(_MOST_STARTS, max(_FEWEST_STARTS, _affordable_starts(dimension, problem)))


def _affordable_starts(dimension: int, problem: GaussianProblem) -> int:
    each = 50 + (dimension**2 if has_correlations(problem.covariance) else dimension)
    return _WORK_PER_POINT // (problem.gaussian_count * problem.components * each)


def _run_em_and_rank(fits: GaussianFits, points: Tensor, problem: GaussianProblem, *, rounds: int) -> GaussianFits:
    group = max(1, _GROUP_ENTRIES // (problem.gaussian_count * len(points)))
    parts = [
        run_em(fits[first : first + group], points, problem, rounds=rounds) for first in range(0, len(fits.loss), group)
    ]
    return _ranked(GaussianFits.join(parts), points, problem)


def _ranked(fits: GaussianFits, points: Tensor, problem: GaussianProblem) -> GaussianFits:
    return fits[rank_fits(fits, points, problem)]


def rank_fits(fits: GaussianFits, points: Tensor, problem: GaussianProblem) -> Tensor:
    """The starts' indices in order of loss. Those with a Gaussian that has collapsed onto a few `points` come last.

    A large cluster that is constant in some direction rests on the variance floor too, but is real.
    """
    is_collapsed = fits.learner.components.on_floor(problem.variance_floor)
    sample = points[:_SCREENING_POINTS]
    few = max(min(0.4 * len(sample) / problem.gaussian_count, _FEW_POINTS), _FEWEST_POINTS)
    for start in is_collapsed.any(-1).cpu().nonzero()[:, 0].tolist():
        fit = fits[start]
        log_prior = (fit.log_data_prior.unsqueeze(-1) + fit.log_weights).reshape(-1, 1)
        held = (log_prior - fit.learner.components.cost(sample)).softmax(0).sum(1)
        is_collapsed[start] &= held < few
    order = fits.loss.argsort(stable=True)
    return order[is_collapsed.any(-1)[order].argsort(stable=True)]


def _split_and_merge(fit: GaussianFits, points: Tensor, generator: torch.Generator) -> Tensor:
    """A teacher [K · C, N] that frees one Gaussian and hands it half of another's points.

    Alternation cannot carry a Gaussian from one cluster to another, which is what its local minima need.
    """
    freed, shared = torch.randperm(len(fit.mean), generator=generator)[:2].tolist()
    cost = fit.learner.components.cost(points)
    cost[freed] = torch.inf
    log_prior = (fit.log_data_prior.unsqueeze(-1) + fit.log_weights).flatten()
    teacher = log_teacher_from_potentials(
        cost, fit.potentials.repeat_interleave(fit.log_weights.shape[-1]), log_prior, 1.0
    ).exp()
    normal = torch.randn(points.shape[1], generator=generator, dtype=points.dtype)
    teacher[freed] = teacher[shared] * ((points - fit.mean[shared]) @ normal > 0)
    teacher[shared] -= teacher[freed]
    return teacher
