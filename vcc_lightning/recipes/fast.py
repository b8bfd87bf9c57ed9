"""The default recipe for symbols and a Gaussian likelihood.

1. Exact alternation finds Gaussians for the learner, and the learner is fitted to them.
2. For a quarter of the steps the learner rests, and the teacher imitates the best response to it.
3. The other steps minimise the objective itself, with both agents free.

A teacher too small for that best response takes part in the search of step 1, and skips step 2. In many coordinates
a skip connection gives the teacher the best response at once, in place of step 2. An agent that is trained already
stays as it is in step 1, and a newcomer starts as the best response to it.
"""

from collections.abc import Collection
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from vcc_lightning._utils.distributed import Ranks
from vcc_lightning.agents.base import Role
from vcc_lightning.agents.channel import LogProbs, SymbolChannel
from vcc_lightning.agents.teacher import MLPTeacher
from vcc_lightning.exact.best_response import log_teacher_from_potentials, sampled_best_teacher
from vcc_lightning.exact.em import SEARCH_POINTS, GaussianProblem, best_learner, search_gaussians
from vcc_lightning.exact.gaussians import Gaussians, Mixtures, has_correlations
from vcc_lightning.marginals import MANY_COORDINATES
from vcc_lightning.objective import Objective
from vcc_lightning.recipes.base import LearningRates, OneCycleRecipe, PeakRates, Sampler, one_cycle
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

IMITATION_SHARE = 0.25
_RELEASE_SHARE = 0.05
_MARGINAL_ENTRIES = 2_000_000
_DISASTROUS_NATS = 1_000.0
_RESPONSE_ENTRIES = 1_000_000
_CHUNK = 10_000


class ImitatingRecipe(OneCycleRecipe):
    """At first the learner rests, and the teacher imitates the best response to it."""

    def __init__(self, objective: Objective, peaks: PeakRates) -> None:
        super().__init__(objective, peaks)
        self.imitation_steps, self.solved_for = 0, replace(objective)

    def is_imitating(self, step: int) -> bool:
        # The exact teacher is no best response under another ε or δ.
        return step < self.imitation_steps and self.solved_for == self.objective

    def rates(self, step: int, steps: int) -> LearningRates:
        share = one_cycle(step / steps)
        if step < self.imitation_steps:
            return LearningRates(share * self.peak_rates.teacher, 0.0, 0.0)
        # Adam's moments do not fit the new loss at first, so the rates rise again from 0.
        share *= min(1.0, (step + 1 - self.imitation_steps) / (_RELEASE_SHARE * steps))
        return LearningRates(*(share * peak for peak in self.peak_rates))

    def get_extra_state(self) -> dict[str, Any]:
        own = {"imitation_steps": self.imitation_steps, "exact_teacher": self.solved_for.as_dict()}
        return super().get_extra_state() | own

    def set_extra_state(self, state: dict[str, Any]) -> None:
        super().set_extra_state(state)
        self.imitation_steps = state["imitation_steps"]
        vars(self.solved_for).update(state["exact_teacher"])


class FastRecipe(ImitatingRecipe):
    def __init__(self, problem: GaussianProblem, dimension: int, peaks: PeakRates) -> None:
        super().__init__(problem.objective, peaks)
        self.problem, self.exact_teacher = problem, ExactTeacher(problem, dimension, self.solved_for)

    def start(
        self,
        channel: SymbolChannel,
        sample: Sampler,
        generator: torch.Generator,
        *,
        steps: int,
        trained: Collection[Role],
    ) -> None:
        points, self.imitation_steps = channel.standardizer(sample(SEARCH_POINTS)), 0
        mixtures, log_prior = (
            self._best_response(channel, points, trained) if trained else self._search(channel, points, generator)
        )
        if "teacher" not in trained and (trained or not is_small(channel.teacher)):
            init_teacher_(channel.teacher, points)
            self.imitation_steps = int(IMITATION_SHARE * steps)
        if "learner" not in trained:
            fit_learner(channel.flat_learner, channel.data, mixtures, generator)
        if self.problem.objective.delta:
            points = channel.standardizer(sample(max(SEARCH_POINTS, _MARGINAL_ENTRIES // points.shape[1])))
        # A narrow learner misses the Gaussians that it was given, so the exact teacher takes the learner as it is.
        self.exact_teacher.fit(channel.mixtures(), log_prior, points, self.problem.objective)
        is_wide = points.shape[1] >= MANY_COORDINATES and self.exact_teacher.is_diagonal
        if is_wide and self.imitation_steps and type(channel.teacher) is MLPTeacher:
            channel.teacher.start_from(*self.exact_teacher.quadratic())
            self.imitation_steps = 0
        self.peaks = PeakRates(
            self.peaks.teacher
            or teacher_rate(channel.teacher) / (input_scale(points) if is_small(channel.teacher) else 1),
            self.peaks.learner or learner_rate(channel.flat_learner, channel.data, mixtures, generator),
        )

    def imitation_loss(self, channel: SymbolChannel, hypotheses: Tensor, ranks: Ranks) -> Tensor:
        """The cross-entropy from the exact teacher to the network, on `hypotheses` [N, D]."""
        log_teacher = channel.log_teacher(hypotheses)
        loss = -(self.exact_teacher(channel.standardizer(hypotheses)).to(log_teacher) * log_teacher).sum(0).mean()
        return ranks.all_reduce_mean(len(hypotheses), loss)[0]

    def control_variate(
        self, data_marginal: Tensor, channel: SymbolChannel, hypotheses: Tensor, ranks: Ranks
    ) -> Tensor:
        if not self.problem.objective.delta:
            return data_marginal
        (exact_marginal,) = ranks.all_reduce_mean(
            len(hypotheses), self.exact_teacher(channel.standardizer(hypotheses)).mean(1)
        )
        return self.exact_teacher.control_variate(data_marginal, exact_marginal)

    def outlier_penalty(self, log_probs: LogProbs, ranks: Ranks) -> Tensor:
        """0, unless the teacher's choice for some hypothesis is disastrous. Then it pulls towards the best datum.

        On a far outlier the softmax saturates, and if it does so on a wrong datum the objective has no gradient left.
        """
        with torch.no_grad():
            highest, best = log_probs.log_learner.max(0, keepdim=True)
            lost = highest - (log_probs.log_teacher.exp() * log_probs.log_learner).sum(0) > _DISASTROUS_NATS
        return ranks.all_reduce_mean(best.numel(), -log_probs.log_teacher.gather(0, best).masked_fill(~lost, 0).mean())[
            0
        ]

    def _search(self, channel: SymbolChannel, points: Tensor, generator: torch.Generator) -> tuple[Mixtures, Tensor]:
        """The best Gaussians and log μ that EM finds. A small teacher and a learned μ get their weights here."""
        fit = search_gaussians(points, self.problem, generator, self.search_device)
        if is_small(channel.teacher):
            fit = search_with_teacher(channel.teacher, fit, points, self.problem, generator)
        if self.problem.learn_data_prior:
            channel.data_logits.detach().copy_(fit.log_data_prior)
        return fit.learner, fit.log_data_prior

    @torch.no_grad()
    def _best_response(
        self, channel: SymbolChannel, points: Tensor, trained: Collection[Role]
    ) -> tuple[Mixtures, Tensor]:
        """The trained learner's Gaussians, or else the best ones for the trained teacher, and log μ."""
        if "learner" in trained:
            return channel.mixtures(), channel.log_data_prior.double()
        teacher = channel.teacher(channel.shaped(points.to(channel.weight))).probs.T.double()
        return best_learner(teacher, points, self.problem), channel.log_data_prior.double()


class ExactTeacher(nn.Module):
    """The best response to the learner as the warm start left it. It takes points in standardised units."""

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
        """The arguments of `MLPTeacher.start_from` that give this teacher, if it `is_diagonal`."""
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
