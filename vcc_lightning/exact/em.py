"""Exact alternation with Gaussian learners. At ε = 1 and δ = 0 it is EM for a mixture with weights μ."""

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.functional import one_hot

from vcc_lightning.exact.gaussians import Covariance, Gaussians
from vcc_lightning.exact.mixtures import Mixtures, by_component, refitted
from vcc_lightning.exact.sampled import best_response
from vcc_lightning.objective import Objective, objective

# With δ > 0 a smaller ε makes each teacher step far dearer, and barely moves the learner.
_SMALLEST_COUPLED_EPSILON = 0.05
_TEACHER_TOLERANCE = 1e-3
_ROUNDS_PER_CHECK = 10
_MIXTURE_ROUNDS = 100
_SETTLED_NATS_PER_ROUND = 1e-5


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
        """Under exact steps a learned μ follows f_T, which leaves δ nothing to act on."""
        return 0.0 if self.learn_data_prior else self.objective.delta


@dataclass(frozen=True)
class GaussianFits:
    """Where alternation led from each of S starts."""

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


def start_from(teacher: Tensor, points: Tensor, problem: GaussianProblem) -> GaussianFits:
    """Starts whose learners answer the teachers q(d|h), given by component as [S, K · C, N]."""
    learner, log_prior = learner_step(teacher, points, problem)
    loss = points.new_full(teacher.shape[:1], torch.inf)
    return GaussianFits.of(learner, log_prior, torch.zeros_like(log_prior), loss, loss < 0)


def alternate(fits: GaussianFits, points: Tensor, problem: GaussianProblem, *, rounds: int) -> GaussianFits:
    """Alternate on `points` [N, D] until every start's loss settles, or for `rounds` rounds."""
    delta = problem.acting_delta
    epsilon = max(problem.objective.epsilon, _SMALLEST_COUPLED_EPSILON if delta else 0.0)
    learner, log_prior, potentials = fits.learner, fits.log_data_prior, fits.potentials
    previous_loss = torch.full_like(fits.loss, torch.inf)
    for done in range(rounds + 1):
        cost, shares = learner.explain(points)
        response = best_response(
            cost, log_prior, epsilon=epsilon, delta=delta, start=potentials, tolerance=_TEACHER_TOLERANCE
        )
        potentials = response.potentials
        if done % _ROUNDS_PER_CHECK == 0 or done == rounds:
            log_teacher = response.log_teacher(cost)
            loss = objective(log_teacher, -cost, log_prior, epsilon=problem.objective.epsilon, delta=delta).loss
            settled = (previous_loss - loss).abs() < _SETTLED_NATS_PER_ROUND * _ROUNDS_PER_CHECK
            previous_loss = loss
            if done == rounds or bool(settled.all()):
                break
        learner, log_prior = learner_step(by_component(response.teacher(cost), shares), points, problem)
    return GaussianFits.of(learner, log_prior, potentials, loss, settled)


def best_learner(teacher: Tensor, points: Tensor, problem: GaussianProblem) -> Mixtures:
    """The learner that answers a fixed q(d|h) [K, N]. Mixtures get there by EM, from slices across each datum."""
    order = points[:, 0].argsort()
    mass_before = (teacher[:, order].cumsum(1) / teacher.sum(1, keepdim=True).clamp_min(1e-300))[:, order.argsort()]
    slices = one_hot((mass_before * problem.components).long().clamp_max(problem.components - 1), problem.components)
    learner, _ = learner_step((teacher.unsqueeze(1) * slices.mT).flatten(0, 1), points, problem)
    for _ in range(_MIXTURE_ROUNDS if problem.components > 1 else 0):
        learner, _ = learner_step(by_component(teacher, learner.explain(points)[1]), points, problem)
    return learner


def learner_step(teacher: Tensor, points: Tensor, problem: GaussianProblem) -> tuple[Mixtures, Tensor]:
    """The learner and log μ that answer q(d|h), given by component."""
    size = len(problem.log_data_prior)
    learner = refitted(points, teacher, size, problem.covariance, problem.variance_floor)
    if problem.learn_data_prior:
        use = teacher.mean(-1).unflatten(-1, (size, -1)).sum(-1)
        return learner, use.clamp_min(1e-12).log().log_softmax(-1)
    return learner, problem.log_data_prior.expand(*teacher.shape[:-2], size)
