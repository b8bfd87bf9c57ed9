"""The best teacher for a sample of hypotheses, as a rule that holds for new ones too.

q(d|h) ∝ μ(d) exp((g(d) - cost(d, h)) / ε),    cost = -log p(h|d)
"""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from vcc_lightning.exact.equation import Scaling
from vcc_lightning.exact.layout import Layout
from vcc_lightning.exact.scaling import scale

# At ε = 0 with δ > 0 the dual has corners. This ε stands in, and costs at most ε · max(-log μ) in loss.
_NEARLY_HARD = 1e-5


@dataclass(frozen=True)
class TeacherResponse:
    """q(d|h) as a rule for any hypothesis, with the evidence that it is the best one."""

    potentials: Tensor  # g, [..., K]
    log_data_prior: Tensor  # [..., K]
    epsilon: float
    converged: bool

    def log_teacher(self, cost: Tensor) -> Tensor:
        return log_teacher(cost, self.potentials, self.log_data_prior, self.epsilon)

    def teacher(self, cost: Tensor) -> Tensor:
        return _logits(cost, self.potentials, self.log_data_prior, self.epsilon).softmax(-2)


def log_teacher(cost: Tensor, potentials: Tensor, log_data_prior: Tensor, epsilon: float) -> Tensor:
    """log q(d|h), [..., K, N]. At ε = 0 the cheapest data share a hypothesis in proportion to μ."""
    return _logits(cost, potentials, log_data_prior, epsilon).log_softmax(-2)


def _logits(cost: Tensor, potentials: Tensor, log_data_prior: Tensor, epsilon: float) -> Tensor:
    log_prior, potentials = log_data_prior.unsqueeze(-1), potentials.unsqueeze(-1)
    if epsilon > 0:
        return torch.add(potentials / epsilon + log_prior, cost, alpha=-1 / epsilon)
    gain = (potentials - cost).masked_fill(log_prior.isneginf(), -torch.inf)
    return torch.where(gain == gain.amax(-2, keepdim=True), log_prior, -torch.inf)


def best_response(
    cost: Tensor,
    log_data_prior: Tensor,
    *,
    epsilon: float,
    delta: float,
    start: Tensor | None = None,
    tolerance: float = 1e-9,
) -> TeacherResponse:
    """Solve for the potentials g, given a finite `cost` [..., K, N] and a finite δ. `start` holds nearby ones."""
    if delta == 0:
        return TeacherResponse(cost.new_zeros(cost.shape[:-1]), log_data_prior, epsilon, True)
    epsilon = epsilon or _NEARLY_HARD
    data, hypotheses = cost.shape[-2:]
    # A column's offset changes nothing, and would take digits from cost / ε.
    log_kernel = (cost.amin(-2, keepdim=True) - cost).div_(epsilon).reshape(-1, data, hypotheses)
    problem = Scaling(
        Layout((data, hypotheses)),
        log_kernel,
        log_data_prior.expand(cost.shape[:-1]).reshape(-1, data),
        cost.new_full((len(log_kernel), hypotheses), -math.log(hypotheses)),
        cost.new_full((len(log_kernel), 1), epsilon / (epsilon + delta)),
    )
    found = scale(problem, None if start is None else start.reshape(-1, data) / epsilon, tolerance)
    potentials = epsilon * found.scales.reshape(cost.shape[:-1])
    return TeacherResponse(potentials, log_data_prior, epsilon, bool((found.residual <= tolerance).all()))
