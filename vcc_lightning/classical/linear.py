"""The best linear pair for data that are vectors, with a spherical learner. At ε = 1 it is probabilistic PCA.

With the hypotheses' variances λ₁ ≥ … ≥ λ_D and m dimensions in use, σ² = (λ_{m+1} + … + λ_D) / (D - mε), and
loss = (D/2) log(2πe σ²) + (ε/2) Σ_{j≤m} log(λ_j / εσ²). A dimension is worth using if λ_j > εσ².
"""

import math
from collections.abc import Iterable
from dataclasses import dataclass

import torch
from torch import Tensor

from vcc_lightning.objective import Objective, Terms

LINEAR_POINTS = 50_000
# Less than this share of the whole variance is rounding.
_NO_VARIANCE = 1e-10
_SMALLEST_EPSILON = 1e-12


@dataclass(frozen=True)
class LinearPair:
    """q(d_j|h) = N(gain_j / λ_j · u_j·(h - centre), εσ² / λ_j), and p(h|d) = N(centre + Σ_j gain_j d_j u_j, σ² I)."""

    centre: Tensor  # [D]
    directions: Tensor  # u, [m, D]
    variances: Tensor  # λ, [m]
    noise: float  # σ²
    epsilon: float

    @property
    def gains(self) -> Tensor:
        return (self.variances - self.epsilon * self.noise).sqrt()

    @property
    def scales(self) -> Tensor:
        """The teacher's standard deviations, [m]."""
        return (self.epsilon * self.noise / self.variances).sqrt()

    def terms(self, batches: Iterable[Tensor]) -> Terms:
        """The exact terms on the hypotheses in `batches` [N, D], without the δ term."""
        count, whole, along = 0, torch.zeros(()).double(), torch.zeros_like(self.variances)
        for points in batches:
            offsets = points - self.centre
            count, whole = count + len(points), whole + offsets.square().sum()
            along = along + (offsets @ self.directions.T).square().sum(0)
        whole, along, kept = whole / count, along / count, self.scales.square()
        error = whole - (along * (1 - kept.square())).sum() + (self.gains.square() * kept).sum()
        distortion = (len(self.centre) * math.log(2 * math.pi * self.noise) + error / self.noise) / 2
        rate = ((self.gains / self.variances).square() * along + kept - 1 - kept.log()).sum() / 2
        return Objective(self.epsilon).terms(distortion, rate, torch.zeros_like(rate))


def principal_components(points: Tensor) -> tuple[Tensor, Tensor]:
    """The variances [R] of `points` [N, D] along their principal directions [R, D], without those that have none."""
    _, lengths, directions = torch.linalg.svd(points - points.mean(0), full_matrices=False)
    variances = lengths.square() / len(points)
    is_real = variances > _NO_VARIANCE * variances.sum()
    return variances[is_real], directions[is_real]


def best_linear_pair(points: Tensor, data_dimension: int, epsilon: float) -> LinearPair | None:
    """The best pair for `points` [N, D] at δ = 0, or None if their loss has no lower bound."""
    (variances, directions), dimension = principal_components(points), points.shape[1]
    epsilon, rank = max(epsilon, _SMALLEST_EPSILON), len(variances)
    if rank <= data_dimension and rank * epsilon < dimension:
        return None

    def noise(used: int) -> float:
        return float(variances[used:].sum()) / (dimension - used * epsilon)

    used = 0
    while used < min(data_dimension, rank - 1) and variances[used] > epsilon * noise(used):
        used += 1
    return LinearPair(points.mean(0), directions[:used], variances[:used], noise(used), epsilon)
