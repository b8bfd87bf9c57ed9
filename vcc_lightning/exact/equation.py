"""The equation that every exact answer comes down to: find the scales a for which

    q(d|h) ∝ μ(d) exp(a(d) + log_kernel(d, h))    uses the data as    f_T ∝ μ exp(-κ a).

For the teacher's step, log_kernel = -cost / ε and κ = ε / δ. It is held as slack = κ / (1 + κ), which
runs from 0 (f_T = μ is a constraint) to 1 (a = 0). The solution is the top of the concave dual

    -Σ_h ν(h) log Σ_d μ(d) exp(a(d) + log_kernel(d, h))  -  log Σ_d μ(d) exp(-κ a(d)) / κ.
"""

from dataclasses import dataclass
from functools import cached_property

from torch import Tensor

from vcc_lightning.exact.layout import Layout, finite_part

FULL_PRECISION = 1e-14
# A residual under this counts as converged.
TOLERANCE = 1e-10
_ROUNDED_SCALE = 100.0


@dataclass(frozen=True)
class Scaling:
    layout: Layout
    log_kernel: Tensor  # entries
    log_data_prior: Tensor  # [B, K]
    log_hypothesis_prior: Tensor  # [B, N]
    slack: Tensor  # [B, 1]

    @cached_property
    def kappa(self) -> Tensor:
        return self.slack / (1 - self.slack)

    def bayes(self, log_teacher: Tensor) -> tuple[Tensor, Tensor]:
        return self.layout.bayes(log_teacher, self.log_hypothesis_prior)

    def logits(self, scales: Tensor) -> Tensor:
        """log q(d|h), up to a constant in each column."""
        rows, columns = self.layout.rows, self.layout.columns
        logits = self.log_kernel + rows.spread(scales)
        if float(scales.abs().max()) > _ROUNDED_SCALE:
            # Huge scales can be nearly equal. Their differences are exact, so those come first.
            logits = (rows.spread(scales) - columns.spread(finite_part(columns.max(logits)))).add_(self.log_kernel)
        return logits.add_(rows.spread(self.log_data_prior))


@dataclass(frozen=True)
class Scaled:
    log_teacher: Tensor  # entries
    scales: Tensor  # [B, K]
    residual: Tensor  # ℓ1 between the two sides of the equation for f_T, [B]
    steps: Tensor  # [B]
