"""What both modules share: their ranks, and what goes to which device."""

from abc import ABC, abstractmethod
from typing import Any, Self, cast

import torch
from lightning.pytorch import LightningModule
from torch import Tensor

from vcc_lightning.devices import exact_device, has_float64
from vcc_lightning.ranks import Ranks


class AgentsModule(LightningModule, ABC):
    ranks = Ranks()  # set before the agents are built
    shares_weights: bool  # whether all ranks train the same ones

    @abstractmethod
    def move_weights(self, device: torch.device) -> None:
        """Move all that is trained, and nothing else."""

    @property
    @abstractmethod
    def has_stopping_rule(self) -> bool:
        """Whether the run can be found to have converged, and so finish before the last step."""

    @abstractmethod
    def trial_loss(self) -> Tensor:
        """The loss that this rank's weights give now. It changes nothing."""

    def is_logged(self, steps_taken: int) -> bool:
        return steps_taken % cast(Any, self.trainer).log_every_n_steps == 0

    def to(self, device: torch.device) -> Self:  # type: ignore[override]
        """A device without float64 gets the weights alone. All else stays on `self.device`, the CPU."""
        super().to(exact_device(device))
        if not has_float64(device):
            self.move_weights(device)
        return self
