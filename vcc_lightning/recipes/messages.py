"""The default recipe for messages: the rate's weight moves to ε in a straight line, over most of the run.

Where messages are summed over they are few, and a pair keeps the first clashes between them that chance gives it. So
the weight falls from near 1, where speaking gains nothing, as in deterministic annealing. Where they are drawn, a
teacher would fall silent before the learner had heard anything in the noise. So there the weight rises from 0.

Annealing still leaves a clash about half of the time. So a small problem is first annealed several times, from other
weights, and the run starts from the best pair.
"""

import math
from collections.abc import Collection
from copy import deepcopy
from typing import Any

import torch
from torch import Tensor

from vcc_lightning.agents.base import Role
from vcc_lightning.agents.messages import MessageChannel
from vcc_lightning.objective import Terms
from vcc_lightning.recipes.base import OneCycleRecipe, PeakRates, Sampler, network_rate, one_cycle

_ANNEALED_SHARE = 0.7
_HIGHEST_WEIGHT = 0.9
_RATE_SHARE = 0.6
# At its full rates, Adam can throw a pair that has settled out of its language.
_SETTLING_SHARE = 0.1
_MOST_STARTS, _MESSAGES_OF_ALL_STARTS, _SEARCH_STEPS = 12, 4_000, 600
_SEARCH_ROWS, _MOST_COMBINATIONS = 10_000, 500
# With so little distortion and marginal_kl, another start has nothing to gain.
_FAULTLESS_NATS = 0.03


class MessageRecipe(OneCycleRecipe):
    annealing_steps, is_rising = 0, False

    def start(
        self,
        channel: MessageChannel,
        sample: Sampler,
        generator: torch.Generator,
        *,
        steps: int,
        trained: Collection[Role],
    ) -> None:
        given = self.peaks
        teacher, learner = (_RATE_SHARE * network_rate(agent) for agent in (channel.teacher, channel.learner))
        self.peaks = PeakRates(self.peaks.teacher or teacher, self.peaks.learner or learner)
        # A language that exists already would only be disturbed.
        self.annealing_steps = 0 if trained else int(_ANNEALED_SHARE * steps)
        self.is_rising = bool(channel.training_draws)
        starts = min(_MESSAGES_OF_ALL_STARTS // channel.count, _MOST_STARTS)
        if starts > 1 and channel.value_counts and self.objective.epsilon < 1 and not (trained or self.is_rising):
            rows = sample(_SEARCH_ROWS)
            if len(rows.unique(dim=0)) <= _MOST_COMBINATIONS:
                self._search(channel, rows, generator, starts, min(_SEARCH_STEPS, max(steps // 3, 1)))
                self.peaks = PeakRates(
                    given.teacher or _SETTLING_SHARE * teacher, given.learner or _SETTLING_SHARE * learner
                )

    def rate_penalty(self, rate: Tensor, step: int) -> Tensor | float:
        if step >= self.annealing_steps:
            return 0.0
        epsilon = self.objective.epsilon
        first = 0.0 if self.is_rising else max(_HIGHEST_WEIGHT, epsilon)
        return (first - epsilon) * (1 - step / self.annealing_steps) * rate

    def get_extra_state(self) -> dict[str, Any]:
        return super().get_extra_state() | {"annealing_steps": self.annealing_steps, "is_rising": self.is_rising}

    def set_extra_state(self, state: dict[str, Any]) -> None:
        super().set_extra_state(state)
        self.annealing_steps, self.is_rising = state["annealing_steps"], state["is_rising"]

    def _search(
        self, channel: MessageChannel, rows: Tensor, generator: torch.Generator, starts: int, steps: int
    ) -> None:
        """Give `channel` the best weights of up to `starts` short runs on all of `rows` [N, A]."""
        lowest, self.annealing_steps = math.inf, int(_ANNEALED_SHARE * steps)
        for _ in range(starts):
            copy = deepcopy(channel)
            with torch.random.fork_rng(devices=[]):
                torch.default_generator.manual_seed(int(torch.randint(2**62, (), generator=generator)))
                for layer in copy.modules():
                    getattr(layer, "reset_parameters", lambda: None)()
                terms = self._anneal(copy, rows, steps)
            if terms.loss < lowest:
                lowest = float(terms.loss)
                channel.load_state_dict(copy.state_dict())
            if terms.distortion + terms.marginal_kl < _FAULTLESS_NATS:
                break
        self.annealing_steps = 0

    def _anneal(self, channel: MessageChannel, rows: Tensor, steps: int) -> Terms:
        """Train `channel` on `rows`, and return the terms of the last step."""
        groups = [{"params": agent.parameters()} for agent in (channel.teacher, channel.learner)]
        optimizer = torch.optim.Adam(groups, betas=self.adam_betas, fused=True)
        for step in range(steps):
            for group, peak in zip(optimizer.param_groups, self.peak_rates, strict=False):
                group["lr"] = peak * one_cycle(step / steps)
            distortion, rate, data_marginal = (estimates := channel(rows)).expectations()
            terms = self.objective.terms(distortion, rate, estimates.marginal_kl(data_marginal))
            optimizer.zero_grad()
            (terms.loss + self.rate_penalty(rate, step)).backward()
            optimizer.step()
        return Terms(*(term.detach() for term in terms))
