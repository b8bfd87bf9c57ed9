"""Exact alternation with Gaussian learners. At ε = 1 and δ = 0 it is EM for a mixture with weights μ."""

from dataclasses import dataclass

import torch
from torch import Tensor

from vcc_lightning.exact.gaussians import Covariance, Gaussians, best_gaussians
from vcc_lightning.exact.sampled import best_response
from vcc_lightning.objective import objective

# With δ > 0 a smaller ε makes each teacher step far dearer, and barely moves the learner.
_SMALLEST_COUPLED_EPSILON = 0.05
_TEACHER_TOLERANCE = 1e-3
_ROUNDS_PER_CHECK = 10
_SETTLED_NATS_PER_ROUND = 1e-5


@dataclass(frozen=True)
class GaussianProblem:
    """The objective's settings, and the family that the learner comes from."""

    epsilon: float
    delta: float
    log_data_prior: Tensor  # [K]
    learn_data_prior: bool
    covariance: Covariance
    variance_floor: float


@dataclass(frozen=True)
class GaussianFits:
    """Where alternation led from each of S starts."""

    mean: Tensor  # [S, K, D]
    spread: Tensor  # [S, K, D] or [S, K, D, D]
    log_data_prior: Tensor  # [S, K]
    potentials: Tensor  # the teacher's, [S, K]
    loss: Tensor  # [S]
    settled: Tensor  # whether the loss had stopped falling, [S]

    @property
    def learner(self) -> Gaussians:
        return Gaussians(self.mean, self.spread)

    def __getitem__(self, starts: Tensor | slice | int) -> "GaussianFits":
        return GaussianFits(*(field[starts] for field in vars(self).values()))

    @staticmethod
    def join(parts: "list[GaussianFits]") -> "GaussianFits":
        return GaussianFits(*map(torch.cat, zip(*(vars(part).values() for part in parts), strict=True)))


def start_from(teacher: Tensor, points: Tensor, problem: GaussianProblem) -> GaussianFits:
    """Starts whose learners answer the teachers q(d|h) [S, K, N]."""
    learner, log_prior = _learner_step(teacher, points, problem)
    loss = points.new_full(teacher.shape[:1], torch.inf)
    return GaussianFits(learner.mean, learner.spread, log_prior, torch.zeros_like(log_prior), loss, loss < 0)


def alternate(fits: GaussianFits, points: Tensor, problem: GaussianProblem, *, rounds: int) -> GaussianFits:
    """Alternate on `points` [N, D] until every start's loss settles, or for `rounds` rounds."""
    # A learned μ follows f_T, which leaves δ nothing to act on.
    delta = 0.0 if problem.learn_data_prior else problem.delta
    epsilon = max(problem.epsilon, _SMALLEST_COUPLED_EPSILON) if delta else problem.epsilon
    learner, log_prior, potentials = fits.learner, fits.log_data_prior, fits.potentials
    previous_loss = torch.full_like(fits.loss, torch.inf)
    for done in range(rounds + 1):
        cost = learner.cost(points)
        response = best_response(
            cost, log_prior, epsilon=epsilon, delta=delta, start=potentials, tolerance=_TEACHER_TOLERANCE
        )
        potentials = response.potentials
        log_teacher = response.log_teacher(cost)
        if done % _ROUNDS_PER_CHECK == 0 or done == rounds:
            loss = objective(log_teacher, -cost, log_prior, epsilon=problem.epsilon, delta=delta).loss
            settled = (previous_loss - loss).abs() < _SETTLED_NATS_PER_ROUND * _ROUNDS_PER_CHECK
            previous_loss = loss
            if done == rounds or bool(settled.all()):
                break
        learner, log_prior = _learner_step(log_teacher.exp_(), points, problem)
    return GaussianFits(learner.mean, learner.spread, log_prior, potentials, loss, settled)


def _learner_step(teacher: Tensor, points: Tensor, problem: GaussianProblem) -> tuple[Gaussians, Tensor]:
    learner = best_gaussians(points, teacher, problem.covariance, problem.variance_floor)
    if problem.learn_data_prior:
        return learner, teacher.mean(-1).clamp_min(1e-12).log().log_softmax(-1)
    return learner, problem.log_data_prior.expand(teacher.shape[:-1])
