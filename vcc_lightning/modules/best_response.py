"""The best teacher for a module's trained learner, where the data are symbols."""

from typing import Any

import torch
from torch import Tensor

from vcc_lightning.agents.base import eval_mode
from vcc_lightning.channels.base import Channel
from vcc_lightning.datamodules.hypotheses import HypothesisSource
from vcc_lightning.errors import InputError
from vcc_lightning.exact.best_response import SampledTeacher, sampled_best_teacher
from vcc_lightning.objective import Objective
from vcc_lightning.tables.images import Hypotheses, row_batches

_POTENTIAL_ENTRIES = 200_000


class BestResponse:
    """With δ > 0 the best teacher depends on ν, through potentials that `solve` finds and a checkpoint keeps."""

    def __init__(self, objective: Objective) -> None:
        self._objective = objective
        self.potentials: dict[str, Any] = {}  # with the objective that they were solved for

    @property
    def is_solved(self) -> bool:
        return not self._objective.delta or self.potentials.get("objective") == self._objective.as_dict()

    def solve(self, channel: Channel, source: HypothesisSource) -> None:
        """Solve for the learner as it is now, on a sample of ν from `source`. At δ = 0 there is nothing to solve."""
        if not (self._objective.delta and channel.has_best_response):
            return
        weights, size = self._objective.as_dict(), max(_POTENTIAL_ENTRIES // channel.size, 2_000)
        cost, self.potentials = learner_cost(channel, source.sample(size, "potentials")), {}
        if cost.isfinite().all():
            found = sampled_best_teacher(
                cost, log_prior_of(channel), epsilon=weights["epsilon"], delta=weights["delta"]
            )
            if found.converged:
                self.potentials = {"objective": weights, "potentials": found.potentials, "epsilon": found.epsilon}

    def __call__(self, channel: Channel, hypotheses: Hypotheses) -> Tensor:
        """q(d|h) [N, K], in float64 on the CPU."""
        if not channel.has_best_response:
            raise InputError(
                "the exact best response is only for data that are single symbols, without observations or candidates"
            )
        if not self.is_solved:
            raise InputError("with delta > 0 the best response needs the training data: fit at this epsilon and delta")
        log_prior = log_prior_of(channel)
        potentials, epsilon = torch.zeros_like(log_prior), self._objective.epsilon
        if self._objective.delta:
            potentials, epsilon = self.potentials["potentials"].cpu(), self.potentials["epsilon"]
        return (
            SampledTeacher(potentials, log_prior, epsilon, True).log_teacher(learner_cost(channel, hypotheses)).exp().T
        )


@torch.no_grad()
def learner_cost(channel: Channel, hypotheses: Hypotheses) -> Tensor:
    """-log p(h|d) [K, N] for every datum, in float64 on the CPU."""
    device = channel.standardizer.centre.device
    with eval_mode(channel):
        parts = (part for batch in row_batches(hypotheses) for part in channel.in_parts(batch.to(device)))
        return -torch.cat([channel.log_learner(part).cpu() for part in parts], 1).double()


def log_prior_of(channel: Channel) -> Tensor:
    """log μ [K], in float64 on the CPU."""
    return channel.log_data_prior.detach().cpu().double().log_softmax(0)
