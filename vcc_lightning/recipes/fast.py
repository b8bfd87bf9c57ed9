"""The default recipe.

1. Exact alternation finds Gaussians for the learner, and the learner is fitted to them.
2. For a quarter of the steps the learner rests, and the teacher imitates the best response to it.
3. The other steps minimise the objective itself, with both agents free.
"""

from typing import Any

import torch
from torch import Tensor

from vcc_lightning.agents.pair import Pair, Tables
from vcc_lightning.exact.search import search_gaussians
from vcc_lightning.exact.teacher import best_response, log_teacher
from vcc_lightning.recipes.base import Rates, Recipe
from vcc_lightning.recipes.schedules import one_cycle
from vcc_lightning.recipes.warm_start import fit_learner, learner_rate, teacher_rate

_IMITATION_SHARE = 0.25
_RELEASE_SHARE = 0.05
_DATA_PRIOR_RATE = 1e-2
_RESPONSE_POINTS = 10_000
# Imitating a harder teacher drives the logits so far apart that the objective's gradient vanishes.
_SOFTEST_EPSILON = 0.05


class FastRecipe(Recipe):
    adam_betas = (0.9, 0.99)

    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        self.imitation_steps = 0
        self.imitated_epsilon = max(self.problem.epsilon, _SOFTEST_EPSILON)
        self.potentials: Tensor
        self.register_buffer("potentials", torch.zeros_like(self.problem.log_data_prior))

    def start(self, pair: Pair, hypotheses: Tensor, generator: torch.Generator, *, steps: int) -> None:
        fit = search_gaussians(pair.units(hypotheses), self.problem, generator)
        fit_learner(pair.learner, pair.data, fit.learner, generator)
        with torch.no_grad():
            if self.problem.learn_data_prior:
                pair.data_logits.copy_(fit.log_data_prior)
            # A narrow learner misses the Gaussians, so the teacher answers the learner that there is.
            cost = -pair.log_learner(hypotheses[:_RESPONSE_POINTS]).cpu().double()
            response = best_response(
                cost, fit.log_data_prior, epsilon=self.imitated_epsilon, delta=self.problem.delta
            )
            self.potentials.copy_(response.potentials)
        self.imitation_steps = int(_IMITATION_SHARE * steps)
        self.teacher_rate = self.teacher_rate or teacher_rate(pair.teacher)
        self.learner_rate = self.learner_rate or learner_rate(pair.learner, pair.data, fit.learner, generator)

    def loss(self, tables: Tables, step: int) -> Tensor:
        if step >= self.imitation_steps:
            return super().loss(tables, step)
        with torch.no_grad():
            target = log_teacher(
                -tables.log_learner, self.potentials, tables.log_data_prior, self.imitated_epsilon
            )
        return -(target.exp() * tables.log_teacher).sum(0).mean()

    def rates(self, step: int, steps: int) -> Rates:
        assert self.teacher_rate and self.learner_rate, "start() sets the rates"
        share = one_cycle(step / steps)
        if step < self.imitation_steps:
            return Rates(share * self.teacher_rate, 0.0, 0.0)
        # Adam's moments do not fit the new loss at first, so the rates rise again from 0.
        share *= min(1.0, (step + 1 - self.imitation_steps) / (_RELEASE_SHARE * steps))
        return Rates(share * self.teacher_rate, share * self.learner_rate, share * _DATA_PRIOR_RATE)

    def get_extra_state(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in ("imitation_steps", "teacher_rate", "learner_rate")}

    def set_extra_state(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
