"""The default recipe for symbols and a Gaussian likelihood.

1. Exact alternation finds Gaussians for the learner, and the learner is fitted to them.
2. For a quarter of the steps the learner rests, and the teacher imitates the best response to it.
3. The other steps minimise the objective itself, with both agents free.

A teacher too small for that best response takes part in the search of step 1, and skips step 2. A skip connection
gives the teacher the best response at once, in place of step 2. An agent that is trained already stays as it is in
step 1, and a newcomer starts as the best response to that agent.
"""

from dataclasses import replace
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from vcc_lightning.agents.base import has_frozen_parameters
from vcc_lightning.agents.teacher import MLPTeacher
from vcc_lightning.channels.base import Channel
from vcc_lightning.channels.estimates import LogProbs
from vcc_lightning.channels.symbols import Symbols
from vcc_lightning.classical.em import SEARCH_POINTS, GaussianProblem, best_mixtures, search_gaussians
from vcc_lightning.classical.gaussians import Gaussians, Mixtures, has_correlations
from vcc_lightning.exact.best_response import log_teacher_from_potentials, sampled_best_teacher
from vcc_lightning.marginals import MANY_COORDINATES
from vcc_lightning.objective import Objective
from vcc_lightning.recipes.base import LearningRates, OneCycleRecipe, PeakRates, Start, Step, one_cycle
from vcc_lightning.recipes.warm_start import (
    SMALLEST_EPSILON,
    fit_learner,
    init_teacher_,
    input_scale,
    is_small,
    learner_rate,
    search_with_teacher,
    teacher_rate,
)

_IMITATION_SHARE = 0.25
_RELEASE_SHARE = 0.05
_MARGINAL_ENTRIES = 2_000_000
_DISASTROUS_NATS = 1_000.0
_RESPONSE_ENTRIES = 1_000_000
_CHUNK = 10_000


class ImitatingRecipe(OneCycleRecipe):
    """At first the learner rests, and the teacher imitates the best response to the learner."""

    saved: ClassVar[tuple[str, ...]] = (*OneCycleRecipe.saved, "imitation_steps")
    imitation_steps = 0

    def __init__(self, objective: Objective) -> None:
        super().__init__(objective)
        self.solved_for = replace(objective)  # the ε and δ of that best response

    def best_response(self, channel: Symbols, hypotheses: Tensor) -> Tensor:
        """The q(d|h) [K, N] that the teacher imitates on `hypotheses` [N, D]."""
        raise NotImplementedError

    def loss(self, channel: Any, step: Step) -> Tensor:
        if not self.is_resting_learner(step.number):
            return super().loss(channel, step)
        log_teacher = channel.log_teacher(step.hypotheses)
        cross_entropy = -(self.best_response(channel, step.hypotheses).to(log_teacher) * log_teacher).sum(0).mean()
        return step.ranks.all_reduce_mean(len(step.hypotheses), cross_entropy)[0]

    @property
    def opening_steps(self) -> int:
        return self.imitation_steps

    def set_length(self, steps: int, *, imitates: bool | None = None) -> None:
        imitates = bool(self.imitation_steps) if imitates is None else imitates
        self.imitation_steps = int(_IMITATION_SHARE * steps) * imitates

    def is_resting_learner(self, step: int) -> bool:
        # Under another ε or δ, the teacher would imitate something that is no best response.
        return step < self.imitation_steps and self.solved_for == self.objective

    def rates(self, step: int, steps: int) -> LearningRates:
        share = one_cycle(step / steps)
        if step < self.imitation_steps:
            return LearningRates(share * self.peak_rates.teacher, 0.0, 0.0)
        # Adam's moments do not fit the new loss at first, so the rates rise again from 0.
        share *= min(1.0, (step + 1 - self.imitation_steps) / (_RELEASE_SHARE * steps))
        return LearningRates(*(share * peak for peak in self.peak_rates))

    def get_extra_state(self) -> dict[str, Any]:
        return super().get_extra_state() | {"exact_teacher": self.solved_for.as_dict()}

    def set_extra_state(self, state: dict[str, Any]) -> None:
        super().set_extra_state(state)
        vars(self.solved_for).update(state["exact_teacher"])


class FastRecipe(ImitatingRecipe):
    skip_connection = False  # the module sets this, from `can_skip` and `needs_skip`

    def __init__(self, objective: Objective, channel: Symbols) -> None:
        super().__init__(objective)
        self.problem = channel.gaussian_problem(objective)
        self.exact_teacher = ExactTeacher(self.problem, channel.dimension, self.solved_for)

    def can_skip(self, channel: Channel) -> bool:
        """Whether a skip connection can make the teacher the best response."""
        teacher = channel.teacher
        return type(teacher) is MLPTeacher and not has_frozen_parameters(teacher) and self.exact_teacher.is_diagonal

    def needs_skip(self, channel: Channel) -> bool:
        """Whether the teacher gets a skip connection by default. In many coordinates, imitation is slow."""
        return channel.dimension >= MANY_COORDINATES and not is_small(channel.teacher)

    def start(self, channel: Symbols, start: Start) -> None:
        teacher, generator, points = channel.teacher, start.generator, channel.standardizer(start.sample(SEARCH_POINTS))
        is_writable = start.may_write("teacher", channel)
        is_new = not start.trained and "learner" not in start.kept
        joins_search = (
            is_new and is_writable and is_small(teacher) and not self.skip_connection and channel.shares_units
        )
        seen = channel.teacher_standardizer(start.sample(SEARCH_POINTS))
        if is_new:
            fit = search_gaussians(points, self.problem, generator, start.device)
            fit = search_with_teacher(teacher, fit, points, self.problem, generator) if joins_search else fit  # type: ignore[arg-type]
            mixtures, self.start_in_words = fit.learner, "EM's search found the learner"
            if channel.learn_prior:
                channel.data_logits.detach().copy_(fit.log_data_prior)
        elif "learner" in start.kept:
            mixtures = channel.mixtures()
        else:
            choices = channel.log_teacher(start.sample(SEARCH_POINTS)).detach().double().exp()
            mixtures = best_mixtures(choices, points, self.problem)
            self.start_in_words = "the learner was fitted to the given teacher"
        log_prior = fit.log_data_prior if is_new else channel.log_data_prior.detach().double()
        if is_writable and not joins_search:
            init_teacher_(teacher, seen)
        if "learner" not in start.kept:
            fit_learner(channel, mixtures, generator)
        if self.objective.delta:
            points = channel.standardizer(start.sample(max(SEARCH_POINTS, _MARGINAL_ENTRIES // points.shape[1])))
        # A narrow learner misses the Gaussians that it was given, so the exact teacher takes the learner as it is.
        self.exact_teacher.fit(channel.mixtures(), log_prior, points, self.objective)
        skips = self.skip_connection and is_writable
        if skips:
            (offset, mean, deviation), learners, own = (
                self.exact_teacher.quadratic(),
                channel.standardizer,
                channel.teacher_standardizer,
            )
            teacher.start_from(
                offset, own(learners.centre + learners.scale * mean), deviation * learners.scale / own.scale
            )  # type: ignore[operator]
        if skips or joins_search:
            how = "a skip connection made the teacher its best response" if skips else "the teacher took part"
            self.start_in_words = ", and ".join(filter(None, [self.start_in_words, how]))
        self.set_length(start.steps, imitates="teacher" not in start.trained and not (skips or joins_search))
        self.peaks = PeakRates(
            teacher_rate(teacher) / (input_scale(seen) if is_small(teacher) else 1),
            learner_rate(channel, mixtures, generator),
        )

    def best_response(self, channel: Symbols, hypotheses: Tensor) -> Tensor:
        return self.exact_teacher(channel.standardizer(hypotheses))

    def control_variate(self, data_marginal: Tensor, channel: Symbols, step: Step) -> Tensor:
        own = self.best_response(channel, step.hypotheses).mean(1)
        return self.exact_teacher.control_variate(data_marginal, *step.ranks.all_reduce_mean(len(step.hypotheses), own))

    def penalty(self, estimates: LogProbs, step: Step) -> Tensor:
        """A pull that frees a teacher whose softmax has saturated on a wrong datum, as on a far outlier. Usually 0."""
        with torch.no_grad():
            highest, best = estimates.log_learner.max(0, keepdim=True)
            lost = highest - (estimates.log_teacher.exp() * estimates.log_learner).sum(0) > _DISASTROUS_NATS
        pull = -estimates.log_teacher.gather(0, best).masked_fill(~lost, 0).mean()
        return step.ranks.all_reduce_mean(best.numel(), pull)[0]


class ExactTeacher(nn.Module):
    """The best response to the learner as the warm start left that learner. It takes points in standardised units."""

    mean: Tensor
    spread: Tensor
    log_weights: Tensor
    log_data_prior: Tensor
    potentials: Tensor
    data_marginal: Tensor

    def __init__(self, problem: GaussianProblem, dimension: int, solved_for: Objective) -> None:
        super().__init__()
        self.solved_for = solved_for
        size, count = len(problem.log_data_prior), problem.gaussian_count
        spread = (count, dimension, dimension) if has_correlations(problem.covariance) else (count, dimension)
        vectors = dict.fromkeys(("log_data_prior", "potentials", "data_marginal"), (size,))
        for name, shape in {"mean": (count, dimension), "spread": spread, **vectors}.items():
            self.register_buffer(name, torch.zeros(shape, dtype=torch.float64))
        # The checkpoints of Gaussian learners have no such entry.
        weights = torch.zeros(size, problem.components, dtype=torch.float64)
        self.register_buffer("log_weights", weights, persistent=problem.components > 1)

    @property
    def epsilon(self) -> float:
        return max(self.solved_for.epsilon, SMALLEST_EPSILON)

    @property
    def is_diagonal(self) -> bool:
        """Whether each datum has one Gaussian, without correlations."""
        return self.spread.ndim == 2 and self.log_weights.shape[1] == 1

    def quadratic(self) -> tuple[Tensor, Tensor, Tensor]:
        """The arguments of `MLPTeacher.start_from` that give this teacher, where `is_diagonal` holds."""
        offset = self.log_data_prior + (self.potentials - self.spread.log().sum(1) / 2) / self.epsilon
        return offset - offset.max(), self.mean, (self.epsilon * self.spread).sqrt()

    def fit(self, learner: Mixtures, log_data_prior: Tensor, points: Tensor, objective: Objective) -> None:
        """Solve for the best response to `learner`, and measure its f_T on `points` [N, D], a large sample of ν."""
        vars(self.solved_for).update(objective.as_dict())
        matrices = learner.components.covariance_matrix
        self.mean.copy_(learner.components.mean)
        self.spread.copy_(matrices if self.spread.ndim == 3 else matrices.diagonal(dim1=1, dim2=2))
        self.log_weights.copy_(learner.log_weights)
        self.log_data_prior.copy_(log_data_prior)
        cost = self._cost(points[: _RESPONSE_ENTRIES // len(log_data_prior)])
        self.potentials.copy_(
            sampled_best_teacher(cost, self.log_data_prior, epsilon=self.epsilon, delta=objective.delta).potentials
        )
        self.data_marginal.copy_(
            torch.stack([self(chunk).sum(1) for chunk in points.split(_CHUNK)]).sum(0) / len(points)
        )

    def forward(self, points: Tensor) -> Tensor:
        """q(d|h), [K, N]."""
        return log_teacher_from_potentials(self._cost(points), self.potentials, self.log_data_prior, self.epsilon).exp()

    def control_variate(self, data_marginal: Tensor, exact_marginal: Tensor) -> Tensor:
        """The network's f_T on a batch, less the sampling error that this teacher's f_T shows on the same batch.

        That error adds δ (K - 1) / (2 · batch size) to the loss, which a teacher could shed only by saying less.
        """
        error = (exact_marginal - self.data_marginal).to(data_marginal)
        # A rare datum's share must stay positive.
        return torch.maximum(data_marginal - error, data_marginal / 10)

    def _cost(self, points: Tensor) -> Tensor:
        return Mixtures(Gaussians(self.mean, self.spread), self.log_weights).cost(points.to(self.mean))
