"""Learners that give each datum a mixture of C Gaussians. A Gaussian learner is the case C = 1."""

from dataclasses import dataclass

import torch
from torch import Tensor

from vcc_lightning.exact.gaussians import Covariance, Gaussians, best_gaussians

# A component that is out of use keeps this weight, so that its logit is finite.
_LEAST_MASS = 1e-12
# Far below rounding. Underflow is several times slower.
_LEAST_LOG_SHARE = -100.0


@dataclass(frozen=True)
class Mixtures:
    components: Gaussians  # K · C of them, datum by datum
    log_weights: Tensor  # [..., K, C]

    @staticmethod
    def of(gaussians: Gaussians) -> "Mixtures":
        """One Gaussian for each datum."""
        return Mixtures(gaussians, torch.zeros_like(gaussians.mean[..., :1]))

    @property
    def is_single(self) -> bool:
        return self.log_weights.shape[-1] == 1

    def on_floor(self, variance_floor: float) -> Tensor:
        """Whether any of a datum's components is, [..., K]."""
        return self.components.on_floor(variance_floor).reshape(self.log_weights.shape).any(-1)

    def cost(self, points: Tensor) -> Tensor:
        """-log p(h|d) of `points` [N, D], as [..., K, N]."""
        return self.explain(points)[0]

    def explain(self, points: Tensor) -> tuple[Tensor, Tensor | None]:
        """The cost, and each component's share of p(h|d) as [..., K, C, N]. A single component has no shares."""
        cost = self.components.cost(points)
        if self.is_single:
            return cost, None
        log_joint = cost.unflatten(-2, self.log_weights.shape[-2:]).neg_().add_(self.log_weights.unsqueeze(-1))
        highest = log_joint.amax(-2, keepdim=True)
        shares = log_joint.sub_(highest).clamp_min_(_LEAST_LOG_SHARE).exp_()
        total = shares.sum(-2, keepdim=True)
        return -(total.log() + highest).squeeze(-2), shares.div_(total)


def by_component(teacher: Tensor, shares: Tensor | None) -> Tensor:
    """q(d|h) [..., K, N], divided among each datum's components: [..., K · C, N]."""
    return teacher if shares is None else (teacher.unsqueeze(-2) * shares).flatten(-3, -2)


def refitted(points: Tensor, weights: Tensor, size: int, covariance: Covariance, variance_floor: float) -> Mixtures:
    """One step of EM for `size` data, from `by_component`'s weights. For single Gaussians it is the best response."""
    components = best_gaussians(points, weights, covariance, variance_floor)
    if weights.shape[-2] == size:
        return Mixtures.of(components)
    mass = weights.mean(-1).clamp_min(_LEAST_MASS).unflatten(-1, (size, -1))
    return Mixtures(components, mass.log().log_softmax(-1))
