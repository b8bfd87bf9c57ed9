"""The best teacher for a module's trained learner, where the data are symbols."""

from typing import Any

import torch
from torch import Tensor

from vcc_lightning.agents.base import eval_mode
from vcc_lightning.agents.channel import SymbolChannel
from vcc_lightning.datamodules.hypotheses import HypothesisSource
from vcc_lightning.errors import InputError
from vcc_lightning.exact.best_response import log_teacher_from_potentials, sampled_best_teacher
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

    def solve(self, channel: SymbolChannel, source: HypothesisSource) -> None:
        """Solve for the learner as it is now, on a sample of ν from `source`."""
        weights, size = self._objective.as_dict(), max(_POTENTIAL_ENTRIES // len(channel.data), 2_000)
        (cost, log_prior), self.potentials = _cost(channel, source.sample(size, "potentials")), {}
        if cost.isfinite().all():
            found = sampled_best_teacher(cost, log_prior, epsilon=weights["epsilon"], delta=weights["delta"])
            if found.converged:
                self.potentials = {"objective": weights, "potentials": found.potentials, "epsilon": found.epsilon}

    def __call__(self, channel: SymbolChannel, hypotheses: Hypotheses) -> Tensor:
        """q(d|h) [N, K], in float64 on the CPU."""
        if not self.is_solved:
            raise InputError("with delta > 0 the best response needs the training data: fit at this epsilon and delta")
        cost, log_prior = _cost(channel, hypotheses)
        potentials, epsilon = torch.zeros_like(log_prior), self._objective.epsilon
        if self._objective.delta:
            potentials, epsilon = self.potentials["potentials"].cpu(), self.potentials["epsilon"]
        return log_teacher_from_potentials(cost, potentials, log_prior, epsilon).exp().T


@torch.no_grad()
def _cost(channel: SymbolChannel, hypotheses: Hypotheses) -> tuple[Tensor, Tensor]:
    """-log p(h|d) [K, N] and log μ [K], in float64 on the CPU."""
    device = channel.standardizer.centre.device
    with eval_mode(channel):
        parts = [channel.log_learner(part.to(device)).cpu() for part in row_batches(hypotheses)]
    return -torch.cat(parts, 1).double(), channel.log_data_prior.cpu().double().log_softmax(0)
