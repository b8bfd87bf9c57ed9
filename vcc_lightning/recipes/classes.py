"""The default recipe for symbols under a Bernoulli or a categorical likelihood.

EM finds a table of probabilities, and the learner is fitted to the table. The teacher then imitates the best response
to that learner, before both minimise the objective.
"""

import torch
from torch import Tensor

from vcc_lightning.agents.base import trainable_parameters
from vcc_lightning.agents.likelihoods import DiscreteLikelihood
from vcc_lightning.channels.symbols import Symbols
from vcc_lightning.classical.classes import SEARCH_ROWS, ClassProblem, search_classes
from vcc_lightning.exact.best_response import log_teacher_from_potentials, sampled_best_teacher
from vcc_lightning.objective import Objective
from vcc_lightning.recipes.base import PeakRates, Start, descend, network_rate, one_cycle_rates
from vcc_lightning.recipes.fast import ImitatingRecipe
from vcc_lightning.recipes.warm_start import SMALLEST_EPSILON, teacher_rate

_FITTING_STEPS = 400
# The learner starts at its optimum, and a batch's noise can only move it away.
_LEARNER_SHARE = 0.2


class ClassRecipe(ImitatingRecipe):
    potentials: Tensor

    def __init__(self, objective: Objective, channel: Symbols) -> None:
        super().__init__(objective)
        self.register_buffer("potentials", torch.zeros(channel.size, dtype=torch.float64))

    def start(self, channel: Symbols, start: Start) -> None:
        likelihood, learner, points = channel.likelihood, channel.learner, start.sample(SEARCH_ROWS)
        assert isinstance(likelihood, DiscreteLikelihood)
        is_new, log_prior = not start.trained and "learner" not in start.kept, channel.log_data_prior.detach().double()
        self.peaks = PeakRates(teacher_rate(channel.teacher), network_rate(learner) * (_LEARNER_SHARE if is_new else 1))
        self.solved_for = Objective(**self.objective.as_dict())
        if is_new:
            problem = ClassProblem(self.objective, log_prior, channel.learn_prior)
            fit = search_classes(likelihood.statistics(points), problem, start.generator)
            log_prior, means = fit.log_data_prior, fit.log_table.exp().to(channel.first_parameter)
            if channel.learn_prior:
                channel.data_logits.detach().copy_(log_prior)
            descend(
                trainable_parameters(learner),
                lambda: -likelihood.expected_log_prob(channel.belief(channel.all_data()), means).mean(),
                one_cycle_rates(network_rate(learner), _FITTING_STEPS),
            )
            self.start_in_words = "EM's search found the learner"
        self.set_length(start.steps, imitates="teacher" not in start.trained)
        if self.imitation_steps:
            cost = -channel.log_learner(points).detach().double()
            found = sampled_best_teacher(cost, log_prior, epsilon=self._epsilon, delta=self.objective.delta)
            self.potentials.copy_(found.potentials)

    @torch.no_grad()
    def best_response(self, channel: Symbols, hypotheses: Tensor) -> Tensor:
        cost = -channel.log_learner(hypotheses)
        return log_teacher_from_potentials(cost, self.potentials.to(cost), channel.log_data_prior, self._epsilon).exp()

    @property
    def _epsilon(self) -> float:
        return max(self.solved_for.epsilon, SMALLEST_EPSILON)
