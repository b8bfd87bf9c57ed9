"""The default recipe.

1. Exact alternation finds Gaussians for the learner, and the learner is fitted to them.
2. For a quarter of the steps the learner rests, and the teacher imitates the best response to it.
3. The other steps minimise the objective itself, with both agents free.

A teacher too small for that best response takes part in the search of step 1, and skips step 2. An agent
that is trained already stays as it is in step 1, and a newcomer starts as the best response to it.
"""

from collections.abc import Collection
from typing import Any

import torch
from torch import Tensor

from vcc_lightning.agents.base import Role
from vcc_lightning.agents.pair import Pair, Tables
from vcc_lightning.exact.em import GaussianProblem, best_learner
from vcc_lightning.exact.mixtures import Mixtures
from vcc_lightning.exact.search import SEARCH_POINTS, search_gaussians
from vcc_lightning.objective import Objective
from vcc_lightning.ranks import Ranks
from vcc_lightning.recipes.base import PeakRates, Rates, Recipe, Sampler
from vcc_lightning.recipes.guide import Guide
from vcc_lightning.recipes.schedules import one_cycle
from vcc_lightning.recipes.small_teacher import is_small, reach, search_with_teacher
from vcc_lightning.recipes.warm_start import fit_learner, learner_rate, ready_teacher, teacher_rate

_IMITATION_SHARE = 0.25
_RELEASE_SHARE = 0.05
_DATA_PRIOR_RATE = 1e-2
_MARGINAL_ENTRIES = 2_000_000
_DISASTROUS_NATS = 1_000.0


class FastRecipe(Recipe):
    adam_betas = (0.9, 0.99)

    def __init__(self, problem: GaussianProblem, dimension: int, peaks: PeakRates) -> None:
        super().__init__(problem, dimension, peaks)
        self.guide = Guide(problem, dimension)
        self.imitation_steps = 0

    def start(
        self, pair: Pair, sample: Sampler, generator: torch.Generator, *, steps: int, trained: Collection[Role]
    ) -> None:
        points, self.imitation_steps = pair.units(sample(SEARCH_POINTS)), 0
        meanings, log_prior = self._answer(pair, points, trained) if trained else self._search(pair, points, generator)
        if "teacher" not in trained and (trained or not is_small(pair.teacher)):
            ready_teacher(pair.teacher, points)
            self.imitation_steps = int(_IMITATION_SHARE * steps)
        if "learner" not in trained:
            fit_learner(pair.learner, pair.data, meanings, generator)
        if self.problem.objective.delta:
            points = pair.units(sample(max(SEARCH_POINTS, _MARGINAL_ENTRIES // points.shape[1])))
        # A narrow learner misses the Gaussians that it was given, so the guide answers the learner that there is.
        self.guide.answer(pair.meanings(), log_prior, points, self.problem.objective)
        self.peaks = PeakRates(
            self.peaks.teacher or teacher_rate(pair.teacher) / (reach(points) if is_small(pair.teacher) else 1),
            self.peaks.learner or learner_rate(pair.learner, pair.data, meanings, generator),
        )

    def is_imitating(self, step: int) -> bool:
        # The guide is no best response under another ε or δ.
        return step < self.imitation_steps and self.guide.solved_for == self.problem.objective

    def imitation_loss(self, pair: Pair, hypotheses: Tensor, ranks: Ranks) -> Tensor:
        """The cross-entropy from the guide's choices to the teacher's."""
        log_teacher = pair.log_teacher(hypotheses)
        loss = -(self.guide(pair.units(hypotheses)).to(log_teacher) * log_teacher).sum(0).mean()
        return ranks.pooled(len(hypotheses), loss)[0]

    def control_variate(self, data_marginal: Tensor, pair: Pair, hypotheses: Tensor, ranks: Ranks) -> Tensor:
        if not self.problem.objective.delta:
            return data_marginal
        (guides_marginal,) = ranks.pooled(len(hypotheses), self.guide(pair.units(hypotheses)).mean(1))
        return self.guide.steadied(data_marginal, guides_marginal)

    def outlier_penalty(self, tables: Tables, ranks: Ranks) -> Tensor:
        """0, unless the teacher's choice for some hypothesis is disastrous. Then it pulls towards the best datum.

        On a far outlier the softmax saturates, and if it does so on a wrong datum the objective has no gradient left.
        """
        with torch.no_grad():
            highest, best = tables.log_learner.max(0, keepdim=True)
            lost = highest - (tables.log_teacher.exp() * tables.log_learner).sum(0) > _DISASTROUS_NATS
        return ranks.pooled(best.numel(), -tables.log_teacher.gather(0, best).masked_fill(~lost, 0).mean())[0]

    @property
    def peak_rates(self) -> Rates:
        teacher, learner = self.peaks
        assert teacher and learner, "start() sets the rates"
        return Rates(teacher, learner, _DATA_PRIOR_RATE)

    def rates(self, step: int, steps: int) -> Rates:
        share = one_cycle(step / steps)
        if step < self.imitation_steps:
            return Rates(share * self.peak_rates.teacher, 0.0, 0.0)
        # Adam's moments do not fit the new loss at first, so the rates rise again from 0.
        share *= min(1.0, (step + 1 - self.imitation_steps) / (_RELEASE_SHARE * steps))
        return Rates(*(share * peak for peak in self.peak_rates))

    def get_extra_state(self) -> dict[str, Any]:
        solved_for = self.guide.solved_for.as_dict()
        return {"imitation_steps": self.imitation_steps, "peaks": self.peaks._asdict(), "guide": solved_for}

    def set_extra_state(self, state: dict[str, Any]) -> None:
        self.imitation_steps, self.peaks = state["imitation_steps"], PeakRates(**state["peaks"])
        self.guide.solved_for = Objective(**state["guide"])

    def _search(self, pair: Pair, points: Tensor, generator: torch.Generator) -> tuple[Mixtures, Tensor]:
        """The best Gaussians and log μ found. A small teacher and a learned μ get their weights here."""
        fit = search_gaussians(points, self.problem, generator)
        if is_small(pair.teacher):
            fit = search_with_teacher(pair.teacher, fit, points, self.problem, generator)
        if self.problem.learn_data_prior:
            pair.data_logits.detach().copy_(fit.log_data_prior)
        return fit.learner, fit.log_data_prior

    @torch.no_grad()
    def _answer(self, pair: Pair, points: Tensor, trained: Collection[Role]) -> tuple[Mixtures, Tensor]:
        """The trained learner's own Gaussians, or else those that best answer the trained teacher, and log μ."""
        if "learner" in trained:
            return pair.meanings(), pair.log_data_prior.double()
        teacher = pair.teacher(points.to(pair.data_logits)).probs.T.double()
        return best_learner(teacher, points, self.problem), pair.log_data_prior.double()
