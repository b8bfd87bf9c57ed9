"""The default recipe.

1. Exact alternation finds Gaussians for the learner, and the learner is fitted to them.
2. For a quarter of the steps the learner rests, and the teacher imitates the best response to it.
3. The other steps minimise the objective itself, with both agents free.

A teacher too small for that best response takes part in the search of step 1, and skips step 2.
"""

from functools import partial
from typing import Any

import torch
from torch import Tensor

from vcc_lightning.agents.pair import Pair, Tables
from vcc_lightning.exact.em import GaussianProblem
from vcc_lightning.exact.search import SEARCH_POINTS, search_gaussians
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

    def start(self, pair: Pair, sample: Sampler, generator: torch.Generator, *, steps: int) -> None:
        points = pair.units(sample(SEARCH_POINTS))
        fit = search_gaussians(points, self.problem, generator)
        if is_small(pair.teacher):
            fit = search_with_teacher(pair.teacher, fit, points, self.problem, generator)
        else:
            ready_teacher(pair.teacher, points)
            self.imitation_steps = int(_IMITATION_SHARE * steps)
        fit_learner(pair.learner, pair.data, fit.learner, generator)
        if self.problem.learn_data_prior:
            pair.data_logits.detach().copy_(fit.log_data_prior)
        if self.problem.delta:
            points = pair.units(sample(max(SEARCH_POINTS, _MARGINAL_ENTRIES // points.shape[1])))
        # A narrow learner misses the Gaussians that it was given, so the guide answers the learner that there is.
        self.guide.answer(pair.meanings(), fit.log_data_prior, points)
        self.peaks = PeakRates(
            self.peaks.teacher or teacher_rate(pair.teacher) / (reach(points) if is_small(pair.teacher) else 1),
            self.peaks.learner or learner_rate(pair.learner, pair.data, fit.learner, generator),
        )

    def loss(self, pair: Pair, hypotheses: Tensor, step: int, ranks: Ranks) -> Tensor:
        pooled = partial(ranks.pooled, len(hypotheses))
        if step < self.imitation_steps:
            log_teacher = pair.log_teacher(hypotheses)
            return pooled(-(self.guide(pair.units(hypotheses)).to(log_teacher) * log_teacher).sum(0).mean())[0]
        tables = pair(hypotheses)
        parts = self._expectations(tables, ranks)
        if not self.problem.delta:
            return self._objective(parts, tables) + pooled(_rescue(tables))[0]
        rescue, guides_marginal = pooled(_rescue(tables), self.guide(pair.units(hypotheses)).mean(1))
        parts = parts._replace(data_marginal=self.guide.steadied(parts.data_marginal, guides_marginal))
        return self._objective(parts, tables) + rescue

    def rates(self, step: int, steps: int) -> Rates:
        teacher, learner = self.peaks
        assert teacher and learner, "start() sets the rates"
        share = one_cycle(step / steps)
        if step < self.imitation_steps:
            return Rates(share * teacher, 0.0, 0.0)
        # Adam's moments do not fit the new loss at first, so the rates rise again from 0.
        share *= min(1.0, (step + 1 - self.imitation_steps) / (_RELEASE_SHARE * steps))
        return Rates(share * teacher, share * learner, share * _DATA_PRIOR_RATE)

    def get_extra_state(self) -> dict[str, Any]:
        return {"imitation_steps": self.imitation_steps, "peaks": self.peaks._asdict()}

    def set_extra_state(self, state: dict[str, Any]) -> None:
        self.imitation_steps, self.peaks = state["imitation_steps"], PeakRates(**state["peaks"])


def _rescue(tables: Tables) -> Tensor:
    """0, unless the teacher's choice for some hypothesis is disastrous. Then it pulls towards the best datum.

    On a far outlier the softmax saturates, and if it does so on a wrong datum the objective has no gradient left.
    """
    with torch.no_grad():
        highest, best = tables.log_learner.max(0, keepdim=True)
        lost = highest - (tables.log_teacher.exp() * tables.log_learner).sum(0) > _DISASTROUS_NATS
    return -tables.log_teacher.gather(0, best).masked_fill(~lost, 0).mean()
