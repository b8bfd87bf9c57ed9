"""Each agent's best response to the other, for any ε and δ.

    q(d|h) ∝ μ(d) u(d) p(h|d)^(1/ε),    u = (μ / f_T)^(δ/ε)
    p(h|d) ∝ q(d|h) ν(h)

TeacherProblem is for finitely many hypotheses. For a sample of continuous ones, SampledTeacher holds the potentials
g = ε log u, which give the best teacher at new hypotheses too.
"""

import math
from dataclasses import dataclass, replace
from functools import cached_property

import torch
from torch import Tensor

from vcc_lightning._utils.devices import into_huge_pages
from vcc_lightning.exact.gradients import forbid_gradient, needs_grad, with_implicit_gradient
from vcc_lightning.exact.layout import Layout, neginf_to_zero
from vcc_lightning.exact.scaling import ScalingProblem, ScalingSolution
from vcc_lightning.exact.sinkhorn import sinkhorn
from vcc_lightning.exact.zeros import SAME_LOAD, Blocks

# Below this slack, the scales that a bottleneck needs are too large to search for, and come from the blocks.
TIGHT = 1e-12
# Log-probabilities that a learner step leaves this close were equal.
ROUNDED_TIE = 1e-13
# Logs that each round magnifies would overflow in the gradient.
_VANISHED = -1e100
# At ε = 0 with δ > 0 the dual has corners. This ε stands in, and costs at most ε · max(-log μ) in loss.
_NEARLY_HARD = 1e-5


def slack_of(epsilon: Tensor, delta: Tensor) -> Tensor:
    """ε / (ε + δ), which is 0 at δ = ∞, and 1 if both are 0."""
    total = epsilon + delta.masked_fill(delta.isinf(), 0)
    return torch.where(total == 0, 1, epsilon / total.masked_fill(total == 0, 1)).masked_fill(delta.isinf(), 0)


@dataclass(frozen=True)
class TeacherProblem:
    """The priors and the weights of a batch of B problems: all that a best response needs but the other agent."""

    layout: Layout
    log_data_prior: Tensor  # [B, K]
    log_hypothesis_prior: Tensor  # [B, N]
    alpha: Tensor  # 1/ε, and ∞ for the hard teacher, whose slack must be 1. [B, 1]
    slack: Tensor  # [B, 1]
    blocks: Blocks | None  # needed if some slack is under TIGHT

    @property
    def log_priors(self) -> tuple[Tensor, Tensor]:
        return self.log_data_prior, self.log_hypothesis_prior

    @property
    def hard(self) -> Tensor:
        """The members whose teacher takes the best datum, [B]."""
        return self.alpha[:, 0].isinf()

    @cached_property
    def _alpha_extremes(self) -> list[float]:
        # Read once, since each reading waits for a GPU.
        return torch.stack(self.alpha.detach().aminmax()).cpu().tolist()

    def best_teacher(
        self, log_learner: Tensor, *, start: Tensor | None = None, tie: float = ROUNDED_TIE
    ) -> ScalingSolution:
        """The best response to the entries of `log_learner`. `start` holds the scales of a nearby answer.

        For the hard teacher, data within `tie` of the best share a hypothesis in proportion to μ.
        """
        columns, hard = self.layout.columns, self.hard[:, None, None]
        gain, (lowest, highest) = columns.subtract_max(log_learner)[0], self._alpha_extremes
        alpha = self.alpha.unsqueeze(-1).masked_fill(hard, 1)
        if needs_grad(gain, alpha) or lowest == 0:
            log_kernel = (neginf_to_zero(gain) * alpha).masked_fill_(gain.isneginf(), -torch.inf)
        else:
            log_kernel = into_huge_pages(torch.mul, gain, alpha)
        log_kernel = torch.threshold_(log_kernel, _VANISHED, -torch.inf)
        if highest == math.inf:
            best = gain >= -tie
            log_kernel = torch.where(hard, torch.zeros_like(gain).masked_fill(~best, -torch.inf), log_kernel)
            log_kernel = forbid_gradient(
                log_kernel,
                log_learner,
                lambda: (columns.sum((best & hard).to(alpha.dtype)) > 1).any(),
                "what the hard teacher (epsilon = 0) chooses by: it has a tie, which any change would break",
            )
        del gain
        return self.solve(log_kernel, self.slack, start)

    def solve(self, log_kernel: Tensor, slack: Tensor, start: Tensor | None = None) -> ScalingSolution:
        """Solve the scaling problem of `log_kernel` and `slack` [B, 1], with its gradient."""
        problem = self.scaling(log_kernel, slack)
        found = sinkhorn(problem, start)
        return replace(found, log_teacher=with_implicit_gradient(problem, found.log_teacher, found.scales))

    def scaling(self, log_kernel: Tensor, slack: Tensor) -> ScalingProblem:
        """The scaling problem. If the slack is under TIGHT, it is restated by blocks so that f_T = μ can hold."""
        layout, log_data_prior = self.layout, self.log_data_prior
        tight = slack.abs() < TIGHT
        if self.blocks is not None and not self.blocks.whole and bool(tight.any()):
            data_loads, hypothesis_loads = self.blocks.log_loads(log_data_prior, self.log_hypothesis_prior)
            log_data_prior = log_data_prior + data_loads.masked_fill(~tight, 0)
            crossing = ~self.blocks.inside(layout)
            loose = (tight & (slack > 0)).unsqueeze(-1)
            if bool(loose.any()):
                drop = layout.rows.broadcast(neginf_to_zero(data_loads)) - layout.columns.broadcast(
                    neginf_to_zero(hypothesis_loads)
                )
                penalty = drop / slack.unsqueeze(-1).masked_fill(~loose, 1).clamp_min(1e-90)
                log_kernel = log_kernel - torch.where(loose & crossing & (drop > SAME_LOAD), penalty, 0)
            log_kernel = log_kernel.masked_fill(crossing & (slack == 0).unsqueeze(-1), -torch.inf)
        return ScalingProblem(layout, log_kernel, log_data_prior, self.log_hypothesis_prior, slack)

    def best_learner(self, log_teacher: Tensor, previous: Tensor) -> Tensor:
        """The entries of log p(h|d) ∝ q ν. A datum that the teacher never picks keeps its `previous` row."""
        log_learner, log_use = self.layout.posterior(log_teacher, self.log_hypothesis_prior)
        unused = log_use.isneginf()
        return torch.where(self.layout.rows.broadcast(unused), previous, log_learner) if unused.any() else log_learner


@dataclass(frozen=True)
class SampledTeacher:
    """q(d|h) ∝ μ(d) exp((g(d) - cost(d, h)) / ε) for any hypothesis, where cost = -log p(h|d) is [..., K, N]."""

    potentials: Tensor  # g, [..., K]
    log_data_prior: Tensor  # [..., K]
    epsilon: float
    converged: bool

    def log_teacher(self, cost: Tensor) -> Tensor:
        return log_teacher_from_potentials(cost, self.potentials, self.log_data_prior, self.epsilon)

    def teacher(self, cost: Tensor) -> Tensor:
        return _logits(cost, self.potentials, self.log_data_prior, self.epsilon).softmax(-2)


def log_teacher_from_potentials(cost: Tensor, potentials: Tensor, log_data_prior: Tensor, epsilon: float) -> Tensor:
    """log q(d|h), [..., K, N]. At ε = 0 the cheapest data share a hypothesis in proportion to μ."""
    return _logits(cost, potentials, log_data_prior, epsilon).log_softmax(-2)


def _logits(cost: Tensor, potentials: Tensor, log_data_prior: Tensor, epsilon: float) -> Tensor:
    log_prior, potentials = log_data_prior.unsqueeze(-1), potentials.unsqueeze(-1)
    if epsilon > 0:
        return torch.add(potentials / epsilon + log_prior, cost, alpha=-1 / epsilon)
    gain = (potentials - cost).masked_fill(log_prior.isneginf(), -torch.inf)
    return torch.where(gain == gain.amax(-2, keepdim=True), log_prior, -torch.inf)


def sampled_best_teacher(
    cost: Tensor,
    log_data_prior: Tensor,
    *,
    epsilon: float,
    delta: float,
    start: Tensor | None = None,
    tolerance: float = 1e-9,
) -> SampledTeacher:
    """The best teacher for a finite `cost` [..., K, N] on N samples, at a finite δ. `start` holds nearby potentials."""
    if delta == 0:
        return SampledTeacher(cost.new_zeros(cost.shape[:-1]), log_data_prior, epsilon, True)
    epsilon = epsilon or _NEARLY_HARD
    data, hypotheses = cost.shape[-2:]
    # A column's offset changes nothing, and would take digits from cost / ε.
    log_kernel = (cost.amin(-2, keepdim=True) - cost).div_(epsilon).reshape(-1, data, hypotheses)
    problem = ScalingProblem(
        Layout((data, hypotheses)),
        log_kernel,
        log_data_prior.expand(cost.shape[:-1]).reshape(-1, data),
        cost.new_full((len(log_kernel), hypotheses), -math.log(hypotheses)),
        cost.new_full((len(log_kernel), 1), epsilon / (epsilon + delta)),
    )
    found = sinkhorn(problem, None if start is None else start.reshape(-1, data) / epsilon, tolerance)
    potentials = epsilon * found.scales.reshape(cost.shape[:-1])
    return SampledTeacher(potentials, log_data_prior, epsilon, bool((found.residual <= tolerance).all()))
