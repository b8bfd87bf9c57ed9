"""The teacher's best response to a fixed learner.

    q(d|h) ∝ μ(d) exp((g(d) - cost(d, h)) / ε),    cost = -log p(h|d)

The potentials g are 0 at δ = 0. Otherwise they solve f_T = μ exp(-g/δ), which marks the top of the
concave dual

    -ε Σ_h ν(h) log Σ_d μ(d) exp((g(d) - cost(d, h)) / ε)  -  δ Σ_d μ(d) (exp(-g(d)/δ) - 1).
"""

from dataclasses import dataclass, replace

import torch
from torch import Tensor

# At ε = 0 with δ > 0 the dual has corners. This ε stands in, and costs at most ε · max(-log μ) in loss.
_NEARLY_HARD = 1e-5
_EPSILON_RATIO = 4.0
_STAGE_TOLERANCE = 1e-6
_MAX_STEPS = 100
_MAX_BACKTRACKS = 30


@dataclass(frozen=True)
class TeacherResponse:
    """q(d|h) as a rule for any hypothesis, with the evidence that it is the best one."""

    potentials: Tensor  # g, [..., K]
    log_data_prior: Tensor  # [..., K]
    epsilon: float
    residual: Tensor  # ‖f_T - μ exp(-g/δ)‖₁, [...]
    converged: bool

    def log_teacher(self, cost: Tensor) -> Tensor:
        return log_teacher(cost, self.potentials, self.log_data_prior, self.epsilon)


def log_teacher(cost: Tensor, potentials: Tensor, log_data_prior: Tensor, epsilon: float) -> Tensor:
    """log q(d|h), [..., K, N]. At ε = 0 the cheapest data share a hypothesis in proportion to μ."""
    log_prior = log_data_prior.unsqueeze(-1)
    gain = potentials.unsqueeze(-1) - cost
    if epsilon > 0:
        return gain.div_(epsilon).add_(log_prior).log_softmax(-2)
    gain = gain.masked_fill(log_prior.isneginf(), -torch.inf)
    return torch.where(gain == gain.amax(-2, keepdim=True), log_prior, -torch.inf).log_softmax(-2)


def best_response(
    cost: Tensor,
    log_data_prior: Tensor,
    *,
    epsilon: float,
    delta: float,
    hypothesis_prior: Tensor | None = None,
    start: Tensor | None = None,
    tolerance: float = 1e-9,
) -> TeacherResponse:
    """Solve for the teacher, given a finite `cost` [..., K, N], a positive μ and a finite δ.

    `start` holds the potentials of a nearby problem. Without it, ε comes down in stages from the costs'
    own scale, since Newton's method needs a good start where ε is small.
    """
    potentials = cost.new_zeros(cost.shape[:-1]) if start is None else start
    if delta == 0:
        return TeacherResponse(potentials, log_data_prior, epsilon, cost.new_zeros(cost.shape[:-2]), True)
    if hypothesis_prior is None:
        hypothesis_prior = cost.new_full(cost.shape[-1:], 1 / cost.shape[-1])
    # A column's offset changes nothing, and would take digits from cost / ε.
    cost = cost - cost.amin(-2, keepdim=True)
    dual = _Dual(cost, log_data_prior, hypothesis_prior, epsilon or _NEARLY_HARD, delta)
    stage = min(delta, float(cost.mean())) if start is None else 0.0
    while stage > dual.epsilon * _EPSILON_RATIO:
        potentials = replace(dual, epsilon=stage).maximise(potentials, _STAGE_TOLERANCE).potentials
        stage /= _EPSILON_RATIO
    return dual.maximise(potentials, tolerance)


@dataclass(frozen=True)
class _Dual:
    cost: Tensor
    log_data_prior: Tensor
    hypothesis_prior: Tensor
    epsilon: float
    delta: float

    def maximise(self, potentials: Tensor, tolerance: float) -> TeacherResponse:
        value, teacher = self._evaluate(potentials)
        for step in range(_MAX_STEPS + 1):
            plan = teacher * self.hypothesis_prior.unsqueeze(-2)
            marginal = plan.sum(-1)
            wanted = (self.log_data_prior - potentials / self.delta).exp()
            gradient = wanted - marginal
            residual = gradient.abs().sum(-1)
            # The potentials' last digit moves q by this much, so no smaller residual can be had.
            resolution = torch.finfo(residual.dtype).eps * potentials.abs().amax(-1) / self.epsilon
            solved = residual <= tolerance + resolution
            if step == _MAX_STEPS or bool(solved.all()):
                break
            spread = torch.diag_embed(marginal) - plan @ teacher.mT
            # The ridge keeps the system regular where a datum is out of use or δ/ε is huge.
            ridge = 1e-13 * marginal / self.epsilon + 1e-6 * residual.unsqueeze(-1) / self.delta + 1e-300
            curvature = spread / self.epsilon + torch.diag_embed(wanted / self.delta + ridge)
            direction = torch.linalg.solve(curvature, gradient).masked_fill(solved.unsqueeze(-1), 0)
            potentials, value, teacher = self._line_search(potentials, value, gradient, direction)
        return TeacherResponse(potentials, self.log_data_prior, self.epsilon, residual, bool(solved.all()))

    def _line_search(
        self, potentials: Tensor, value: Tensor, gradient: Tensor, direction: Tensor
    ) -> tuple[Tensor, Tensor, Tensor]:
        slope = (gradient * direction).sum(-1)
        rounding = 16 * torch.finfo(value.dtype).eps * (self.epsilon + potentials.abs().amax(-1) + value.abs())
        length = torch.ones_like(value)
        for _ in range(_MAX_BACKTRACKS):
            moved = potentials + length.unsqueeze(-1) * direction
            new_value, teacher = self._evaluate(moved)
            accepted = new_value >= value + 0.1 * length * slope - rounding
            if bool(accepted.all()):
                break
            length = torch.where(accepted, length, length / 3)
        return moved, new_value, teacher

    def _evaluate(self, potentials: Tensor) -> tuple[Tensor, Tensor]:
        """The dual's value and q(d|h)."""
        scores = (potentials.unsqueeze(-1) - self.cost).div_(self.epsilon)
        scores += self.log_data_prior.unsqueeze(-1)
        top = scores.amax(-2, keepdim=True)
        teacher = scores.sub_(top).exp_()
        total = teacher.sum(-2, keepdim=True)
        soft_minimum = -self.epsilon * ((top + total.log()).squeeze(-2) * self.hypothesis_prior).sum(-1)
        penalty = self.delta * (self.log_data_prior.exp() * torch.expm1(-potentials / self.delta)).sum(-1)
        return soft_minimum - penalty, teacher.div_(total)
