"""The teacher's best response to a learner over finitely many hypotheses, for any ε and δ.

q(d|h) ∝ μ(d) u(d) p(h|d)^(1/ε),    u = (μ / f_T)^(δ/ε)
"""

from dataclasses import dataclass, replace

import torch
from torch import Tensor

from vcc_lightning.exact.equation import Scaled, Scaling
from vcc_lightning.exact.gradients import differentiable, guarded, tracked
from vcc_lightning.exact.layout import Layout, finite_part
from vcc_lightning.exact.memory import roomy
from vcc_lightning.exact.scaling import scale
from vcc_lightning.exact.zeros import SAME_LOAD, Blocks

# Below this slack, the scales that a bottleneck needs are too large to search for, and come from the blocks.
TIGHT = 1e-12
# Log-probabilities that a learner step leaves this close were equal.
ROUNDED_TIE = 1e-13
# Logs that each round magnifies would overflow in the gradient.
_VANISHED = -1e100


def slack_of(epsilon: Tensor, delta: Tensor) -> Tensor:
    """ε / (ε + δ), which is 0 at δ = ∞, and 1 if both are 0."""
    total = epsilon + delta.masked_fill(delta.isinf(), 0)
    return torch.where(total == 0, 1, epsilon / total.masked_fill(total == 0, 1)).masked_fill(delta.isinf(), 0)


@dataclass(frozen=True)
class Teaching:
    """All that the teacher's step needs besides the learner."""

    layout: Layout
    log_data_prior: Tensor  # [B, K]
    log_hypothesis_prior: Tensor  # [B, N]
    alpha: Tensor  # 1/ε, and ∞ for the hard teacher, whose slack must be 1. [B, 1]
    slack: Tensor  # [B, 1]
    blocks: Blocks | None  # needed if some slack is under TIGHT

    @property
    def hard(self) -> Tensor:
        """The members whose teacher takes the best datum, [B]."""
        return self.alpha[:, 0].isinf()

    def respond(self, log_learner: Tensor, *, start: Tensor | None = None, tie: float = ROUNDED_TIE) -> Scaled:
        """The best teacher. For the hard one, data within `tie` of the best share in proportion to μ."""
        columns, hard = self.layout.columns, self.hard[:, None, None]
        gain = columns.centre(log_learner)[0]
        alpha = self.alpha.unsqueeze(-1).masked_fill(hard, 1)
        if tracked(gain, alpha) or not bool(alpha.all()):
            log_kernel = (finite_part(gain) * alpha).masked_fill_(gain.isneginf(), -torch.inf)
        else:
            log_kernel = roomy(torch.mul, gain, alpha)
        log_kernel = torch.threshold_(log_kernel, _VANISHED, -torch.inf)
        if bool(hard.any()):
            best = gain >= -tie
            log_kernel = torch.where(hard, torch.zeros_like(gain).masked_fill(~best, -torch.inf), log_kernel)
            log_kernel = guarded(
                log_kernel,
                log_learner,
                lambda: (columns.sum((best & hard).to(alpha.dtype)) > 1).any(),
                "what the hard teacher (epsilon = 0) chooses by: it has a tie, which any change would break",
            )
        del gain
        return self.solve(log_kernel, self.slack, start)

    def solve(self, log_kernel: Tensor, slack: Tensor, start: Tensor | None = None) -> Scaled:
        problem = self.scaling(log_kernel, slack)
        found = scale(problem, start)
        return replace(found, log_teacher=differentiable(problem, found.log_teacher, found.scales))

    def scaling(self, log_kernel: Tensor, slack: Tensor) -> Scaling:
        """The scaling problem. For a tight member it is restated so that f_T = μ can hold, with the same answer."""
        layout, log_data_prior = self.layout, self.log_data_prior
        tight = slack.abs() < TIGHT
        if self.blocks is not None and bool(tight.any()) and not self.blocks.whole:
            data_loads, hypothesis_loads = self.blocks.log_loads(log_data_prior, self.log_hypothesis_prior)
            log_data_prior = log_data_prior + data_loads.masked_fill(~tight, 0)
            crossing = ~self.blocks.inside(layout)
            loose = (tight & (slack > 0)).unsqueeze(-1)
            if bool(loose.any()):
                drop = layout.rows.spread(finite_part(data_loads)) - layout.columns.spread(
                    finite_part(hypothesis_loads)
                )
                penalty = drop / slack.unsqueeze(-1).masked_fill(~loose, 1).clamp_min(1e-90)
                log_kernel = log_kernel - torch.where(loose & crossing & (drop > SAME_LOAD), penalty, 0)
            log_kernel = log_kernel.masked_fill(crossing & (slack == 0).unsqueeze(-1), -torch.inf)
        return Scaling(layout, log_kernel, log_data_prior, self.log_hypothesis_prior, slack)

    def learn(self, log_teacher: Tensor, previous: Tensor) -> Tensor:
        """The best learner. A datum that the teacher never picks keeps its `previous` meaning."""
        log_learner, log_use = self.layout.bayes(log_teacher, self.log_hypothesis_prior)
        unused = log_use.isneginf()
        return torch.where(self.layout.rows.spread(unused), previous, log_learner) if unused.any() else log_learner
