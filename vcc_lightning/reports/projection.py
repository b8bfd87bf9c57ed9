"""The plane in which hypotheses of two or more dimensions are drawn."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from vcc_lightning.agents.units import Units
from vcc_lightning.exact.gaussians import Gaussians


@dataclass(frozen=True)
class Plane:
    """An affine map from the agents' units to a figure's two axes."""

    units: Units
    matrix: Tensor  # [D, 2]
    offset: Tensor  # [2]
    labels: list[str]

    @classmethod
    def through(cls, units: Units, hypotheses: Tensor, coordinates: list[str]) -> "Plane":
        """The data's own axes in two dimensions, and above that the first two principal components."""
        if len(coordinates) == 2:
            return cls(units, units.scale.diag(), units.centre, coordinates)
        standard = units(hypotheses)
        variances, directions = torch.linalg.eigh(standard.T.cov())
        matrix = directions[:, [-1, -2]]
        shares = (variances[[-1, -2]] / variances.sum()).tolist()
        labels = [f"principal component {rank} ({share:.0%} of variance)" for rank, share in enumerate(shares, 1)]
        return cls(units, matrix, -standard.mean(0) @ matrix, labels)

    def project(self, hypotheses: Tensor) -> np.ndarray:
        return (self.units(hypotheses) @ self.matrix + self.offset).numpy()

    def project_gaussians(self, gaussians: Gaussians) -> tuple[np.ndarray, np.ndarray]:
        """Means [K, 2] and covariances [K, 2, 2] of Gaussians that are in the agents' units."""
        means = gaussians.mean @ self.matrix + self.offset
        return means.numpy(), (self.matrix.T @ gaussians.covariance_matrix @ self.matrix).numpy()
