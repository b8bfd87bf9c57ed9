"""The default recipe for symbols under a likelihood that is not Gaussian.

EM finds a table of probabilities, and the learner is fitted to it. The teacher then imitates the best response to
that learner, before both minimise the objective.
"""

from collections.abc import Collection
from typing import Any

import torch
from torch import Tensor

from vcc_lightning._utils.distributed import Ranks
from vcc_lightning.agents.base import Role
from vcc_lightning.agents.channel import SymbolChannel
from vcc_lightning.exact.best_response import log_teacher_from_potentials, sampled_best_teacher
from vcc_lightning.exact.classes import SEARCH_ROWS, search_classes
from vcc_lightning.objective import Objective
from vcc_lightning.recipes.base import PeakRates, Sampler, network_rate, one_cycle
from vcc_lightning.recipes.fast import IMITATION_SHARE, ImitatingRecipe
from vcc_lightning.recipes.warm_start import SMALLEST_EPSILON, teacher_rate

_FITTING_STEPS = 400
# The learner starts at its optimum, and a batch's noise can only move it away.
_LEARNER_SHARE = 0.2


class ClassRecipe(ImitatingRecipe):
    potentials: Tensor

    def __init__(self, objective: Objective, vocabulary_size: int, peaks: PeakRates) -> None:
        super().__init__(objective, peaks)
        self.register_buffer("potentials", torch.zeros(vocabulary_size, dtype=torch.float64))

    def start(
        self,
        channel: SymbolChannel,
        sample: Sampler,
        generator: torch.Generator,
        *,
        steps: int,
        trained: Collection[Role],
    ) -> None:
        self.peaks = PeakRates(
            self.peaks.teacher or teacher_rate(channel.teacher),
            self.peaks.learner or network_rate(channel.learner) * (1 if trained else _LEARNER_SHARE),
        )
        self.imitation_steps, self.solved_for = 0, Objective(**self.objective.as_dict())
        points, log_prior = sample(SEARCH_ROWS), channel.log_data_prior.detach().double()
        if not trained:
            learn_prior = channel.data_logits.requires_grad
            fit = search_classes(
                channel.features(points), self.objective, log_prior, generator, learn_prior=learn_prior
            )
            log_prior = fit.log_data_prior
            if learn_prior:
                channel.data_logits.detach().copy_(log_prior)
            _fit_learner(channel, fit.log_table.exp().to(channel.weight))
        if "teacher" not in trained:
            cost, self.imitation_steps = -channel.log_learner(points).detach().double(), int(IMITATION_SHARE * steps)
            found = sampled_best_teacher(cost, log_prior, epsilon=self._epsilon, delta=self.objective.delta)
            self.potentials.copy_(found.potentials)

    def imitation_loss(self, channel: SymbolChannel, hypotheses: Tensor, ranks: Ranks) -> Tensor:
        with torch.no_grad():
            cost = -channel.log_learner(hypotheses)
            wanted = log_teacher_from_potentials(cost, self.potentials.to(cost), channel.log_data_prior, self._epsilon)
        loss = -(wanted.exp() * channel.log_teacher(hypotheses)).sum(0).mean()
        return ranks.all_reduce_mean(len(hypotheses), loss)[0]

    @property
    def _epsilon(self) -> float:
        return max(self.solved_for.epsilon, SMALLEST_EPSILON)


def _fit_learner(channel: SymbolChannel, means: Tensor) -> None:
    """Fit the learner to the `means` [K, F] of the features, in which its log-probability is linear."""
    optimizer, peak = torch.optim.Adam(channel.learner.parameters(), betas=(0.9, 0.99)), network_rate(channel.learner)
    for step in range(_FITTING_STEPS):
        optimizer.param_groups[0]["lr"] = peak * one_cycle(step / _FITTING_STEPS)
        belief: Any = channel.belief(channel.data)
        if channel.value_counts:
            log_probs = (means * belief.base_dist.logits.flatten(1).clamp_min(-1e9)).sum(1)
        else:
            log_probs = belief.log_prob(means.chunk(2, 1)[0])
        (-log_probs.mean()).backward()
        optimizer.step()
        optimizer.zero_grad()
