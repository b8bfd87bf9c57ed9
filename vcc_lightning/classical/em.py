"""EM: exact alternation between the best teacher and the best learner, and for Gaussians a search over many starts.

At ε = 1 and δ = 0 the alternation is ordinary EM for a mixture with weights μ.
"""

import logging
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import one_hot

from vcc_lightning._utils.float64 import float64_device
from vcc_lightning._utils.terminal import log_progress
from vcc_lightning.classical.gaussians import (
    Covariance,
    Gaussians,
    Mixtures,
    by_component,
    has_correlations,
    is_round,
    m_step,
)
from vcc_lightning.classical.kmeans import merged_kmeans, seeded_teacher
from vcc_lightning.exact.best_response import log_teacher_from_potentials, sampled_best_teacher
from vcc_lightning.objective import Objective, compute_terms

# With δ > 0 a smaller ε makes each teacher step far dearer, and barely moves the learner.
_SMALLEST_COUPLED_EPSILON = 0.05
_TEACHER_TOLERANCE = 1e-3
_ROUNDS_PER_CHECK = 10
_MIXTURE_ROUNDS, _POLISHING_ROUNDS = 100, 300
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
# A cluster whose own variance is below this share of the rounding's is constant in that direction.
_CONSTANT_SHARE = 0.1
_log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Problem:
    """The objective and μ. A subclass adds the family that the learner comes from."""

    objective: Objective
    log_data_prior: Tensor  # [K]
    learn_data_prior: bool

    @property
    def acting_delta(self) -> float:
        """The δ that matters under exact steps. It is 0 if μ is learned, since μ then equals f_T."""
        return 0.0 if self.learn_data_prior else self.objective.delta

    def cost(self, learner: Any, points: Tensor) -> tuple[Tensor, Tensor | None]:
        """-log p(h|d) [..., K, N] of `points`, and if the `learner` has C components, their shares [..., K, C, N]."""
        raise NotImplementedError

    def best_learner(self, teacher: Tensor, points: Tensor) -> Any:
        """The best learner for a `teacher` that is given by component, [..., K · C, N]."""
        raise NotImplementedError

    def learner_step(self, teacher: Tensor, points: Tensor) -> tuple[Any, Tensor]:
        """The learner and log μ after one M step, for a `teacher` that is given by component, [..., K · C, N]."""
        learner, size = self.best_learner(teacher, points), len(self.log_data_prior)
        if self.learn_data_prior:
            use = teacher.mean(-1).unflatten(-1, (size, -1)).sum(-1)
            return learner, use.clamp_min(1e-12).log().log_softmax(-1)
        return learner, self.log_data_prior.expand(*teacher.shape[:-2], size)


@dataclass(frozen=True)
class GaussianProblem(Problem):
    """A problem whose learner has a Gaussian, or a mixture of them, for each datum."""

    covariance: Covariance
    variance_floor: float
    components: int = 1  # C, the Gaussians in each datum's mixture
    rounding: Tensor | None = None  # the variance [D] of the noise that the points are taken to have

    @property
    def gaussian_count(self) -> int:
        return len(self.log_data_prior) * self.components

    def cost(self, learner: Mixtures, points: Tensor) -> tuple[Tensor, Tensor | None]:
        return learner.cost_and_responsibilities(points, self.rounding)

    def best_learner(self, teacher: Tensor, points: Tensor) -> Mixtures:
        floor = self.variance_floor if self.rounding is None else self.variance_floor + self.rounding
        return m_step(points, teacher, len(self.log_data_prior), self.covariance, floor)

    def is_constant(self, gaussians: Gaussians) -> Tensor:
        """Whether the points that each of the fitted `gaussians` holds are constant in some direction, [..., K · C]."""
        own = gaussians if self.rounding is None else gaussians.less((1 + _CONSTANT_SHARE) * self.rounding)
        return own.on_floor(self.variance_floor)

    def dequantised(self, points: Tensor) -> "GaussianProblem":
        """A copy of this problem that treats each column of `points` [N, D] as spread over its rounding step.

        A step Δ is noise of variance Δ²/12, so no fit gains by a smaller variance.
        """
        gaps = points[:_SCREENING_POINTS].sort(0).values.diff(dim=0)
        has_repeats = (gaps == 0).any(0)
        if not has_repeats.any():
            return self
        # The lower quartile, since a stray value makes a few gaps smaller, and the tails make some larger.
        steps = gaps.where(gaps > 0, torch.nan).nanquantile(0.25, 0, interpolation="lower").nan_to_num() * has_repeats
        rounding = (steps.square() / 12 - self.variance_floor).clamp_min(0)
        rounding = rounding.mean().expand_as(rounding) if is_round(self.covariance) else rounding
        return replace(self, rounding=rounding) if rounding.any() else self


@dataclass(frozen=True)
class GaussianFits:
    """The results of EM on Gaussians from each of S starts."""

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
    learner, log_prior = problem.learner_step(teacher, points)
    loss = points.new_full(teacher.shape[:1], torch.inf)
    return GaussianFits.of(learner, log_prior, torch.zeros_like(log_prior), loss, loss < 0)


def run_em(
    fits: GaussianFits, points: Tensor, problem: GaussianProblem, *, rounds: int, tolerance: float = _SETTLED_NATS
) -> GaussianFits:
    """Run `alternate` from each of the `fits`."""
    return GaussianFits.of(
        *alternate(fits.learner, fits.log_data_prior, fits.potentials, points, problem, rounds, tolerance)
    )


def alternate(
    learner: Any,
    log_prior: Tensor,
    potentials: Tensor | None,
    points: Tensor,
    problem: Problem,
    rounds: int,
    tolerance: float = _SETTLED_NATS,
) -> tuple[Any, Tensor, Tensor, Tensor, Tensor]:
    """Run EM on `points` [N, D] until no start's loss falls by `tolerance` nats in a round, or for `rounds` rounds.

    Returns each start's learner, log μ, teacher's potentials and loss, and whether that loss had stopped falling.
    """
    delta = problem.acting_delta
    epsilon = max(problem.objective.epsilon, _SMALLEST_COUPLED_EPSILON if delta else 0.0)
    previous_loss: Any = torch.inf
    for done in range(rounds + 1):
        cost, shares = problem.cost(learner, points)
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
        learner, log_prior = problem.learner_step(by_component(response.teacher(cost), shares), points)
    return learner, log_prior, response.potentials, loss, settled


def best_mixtures(teacher: Tensor, points: Tensor, problem: GaussianProblem) -> Mixtures:
    """The best learner for a fixed `teacher` [K, N]. A mixture is found by EM, from slices of each datum's points."""
    order = points[:, 0].argsort()
    mass_before = (teacher[:, order].cumsum(1) / teacher.sum(1, keepdim=True).clamp_min(1e-300))[:, order.argsort()]
    slices = one_hot((mass_before * problem.components).long().clamp_max(problem.components - 1), problem.components)
    learner = problem.best_learner((teacher.unsqueeze(1) * slices.mT).flatten(0, 1), points)
    for _ in range(_MIXTURE_ROUNDS if problem.components > 1 else 0):
        learner = problem.best_learner(by_component(teacher, problem.cost(learner, points)[1]), points)
    return learner


def search_gaussians(
    points: Tensor, problem: GaussianProblem, generator: torch.Generator, device: torch.device | str = "cpu"
) -> GaussianFits:
    """The best single fit found for `points` [N, D], which are float64 and in random order.

    Fits are compared on the dequantised points, so none wins by a spike on a rounded value. A fit with a Gaussian that
    has collapsed onto a few points loses to any other. A large search runs on `device`. The result is on the CPU.
    """
    is_large = problem.gaussian_count * points.shape[1] >= _LARGE
    smooth, device = problem.dequantised(points), float64_device(torch.device(device if is_large else "cpu"))
    problem, smooth, points = _on_device(problem, device), _on_device(smooth, device), points.to(device)
    with log_progress("searching for Gaussians", delay=5):
        fit = (_search_few_starts if is_large else _search_many_starts)(points, smooth, generator)
        if smooth.rounding is not None:
            tolerance = _SETTLED_NATS * (points.shape[1] if is_large else 1)
            plain = run_em(fit, _by_coordinate(points), problem, rounds=_POLISHING_ROUNDS, tolerance=tolerance)
            # Plain EM may slide into a spike, unless that cluster was constant all along.
            slid = problem.is_constant(plain.learner.components) & ~smooth.is_constant(fit.learner.components)
            fit = fit if slid.cpu().any() else plain
    return GaussianFits(*(part.cpu() for part in vars(fit[0]).values()))


def _on_device(problem: GaussianProblem, device: torch.device) -> GaussianProblem:
    moved: dict[str, Any] = {name: part.to(device) for name, part in vars(problem).items() if isinstance(part, Tensor)}
    return replace(problem, **moved)


def _search_few_starts(points: Tensor, problem: GaussianProblem, generator: torch.Generator) -> GaussianFits:
    size, dimension = problem.gaussian_count, points.shape[1]
    some, points = map(_by_coordinate, (points[: max(_RANKING_POINTS, _POINTS_PER_GAUSSIAN * size)], points))
    starts = min(_FEWEST_STARTS, max(1, _affordable_starts(dimension, problem) // 4))
    fits = GaussianFits.join(
        [init_from_teacher(merged_kmeans(some, size, generator)[None], some, problem) for _ in range(starts)]
    )
    if starts > 1:
        fits = _run_em_and_rank(fits, some, problem, rounds=20)
    return run_em(fits[:1], points, problem, rounds=300, tolerance=_SETTLED_NATS * dimension)


def _search_many_starts(points: Tensor, problem: GaussianProblem, generator: torch.Generator) -> GaussianFits:
    few, more, points = map(_by_coordinate, (points[:_SCREENING_POINTS], points[:_RANKING_POINTS], points))
    size = problem.gaussian_count
    starts = number_of_starts(points.shape[1], problem)

    def tournament(draw_teacher: Callable[[], Tensor], count: int) -> GaussianFits:
        fits = GaussianFits.join([init_from_teacher(draw_teacher()[None], few, problem) for _ in range(count)])
        fits = _run_em_and_rank(fits, few, problem, rounds=30)
        return _run_em_and_rank(fits[: max(2, count // 6)], more, problem, rounds=50)

    fits = tournament(partial(seeded_teacher, few, size, generator), starts if size > 1 else 1)
    for _ in range(_SPLIT_AND_MERGE_ROUNDS if size > 1 else 0):
        rivals = tournament(partial(_split_and_merge, fits[0], few, generator), starts // 2)
        fits = _ranked(GaussianFits.join([fits, rivals]), few, problem)
    fits = _run_em_and_rank(fits[: max(2, starts // 12)], more, problem, rounds=200)
    return run_em(fits[:1], points, problem, rounds=10 * starts)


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


def order_by_loss(losses: Tensor) -> Tensor:
    """The starts' indices, from the lowest of `losses` [S].

    Starts often reach the same fit with the data numbered differently. The earliest wins, so rounding cannot choose.
    """
    return losses.round(decimals=9).argsort(stable=True)


def rank_fits(fits: GaussianFits, points: Tensor, problem: GaussianProblem) -> Tensor:
    """The starts' indices in order of loss. A start whose Gaussian has collapsed onto a few `points` comes last.

    A large cluster that is constant in some direction rests on the variance floor too, but is real.
    """
    is_collapsed = problem.is_constant(fits.learner.components)
    sample = points[:_SCREENING_POINTS]
    few = max(min(0.4 * len(sample) / problem.gaussian_count, _FEW_POINTS), _FEWEST_POINTS)
    for start in is_collapsed.any(-1).cpu().nonzero()[:, 0].tolist():
        fit = fits[start]
        log_prior = (fit.log_data_prior.unsqueeze(-1) + fit.log_weights).reshape(-1, 1)
        held = (log_prior - fit.learner.components.cost(sample)).softmax(0).sum(1)
        is_collapsed[start] &= held < few
    order = order_by_loss(fits.loss)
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
