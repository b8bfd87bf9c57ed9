"""A recipe's learning rates as a scheduler, and how Lightning is to step a user's own."""

from collections.abc import Callable, Sequence
from typing import Any

from lightning.pytorch import Trainer
from torch import Tensor
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler, ReduceLROnPlateau


class RecipeScheduler(LRScheduler):
    """Sets the recipe's rates. They follow from the Trainer's step, so a resumed run may be made longer."""

    def __init__(self, optimizer: Optimizer, rates: Callable[[], Sequence[float]]) -> None:
        # Torch's constructor would ask for the rates before a resumed Trainer knows its step.
        self.optimizer, self._rates = optimizer, rates

    def step(self, epoch: int | None = None) -> None:
        for group, rate in zip(self.optimizer.param_groups, self._rates(), strict=True):
            group["lr"] = rate

    def get_last_lr(self) -> list[float | Tensor]:
        return [group["lr"] for group in self.optimizer.param_groups]

    def state_dict(self) -> dict[str, Any]:
        return {}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        pass


def scheduler_config(scheduler: LRScheduler, trainer: Trainer) -> dict[str, Any]:
    """Lightning's config for `scheduler`: it is stepped at each step under `max_steps`, and otherwise each epoch."""
    if isinstance(scheduler, ReduceLROnPlateau):
        config = {"scheduler": scheduler, "monitor": getattr(scheduler, "monitor", "val/loss")}
        interval = trainer.val_check_interval
        return config | ({"interval": "step", "frequency": interval} if isinstance(interval, int) else {})
    by_steps = isinstance(scheduler, RecipeScheduler) or trainer.max_steps != -1 or trainer.max_epochs == -1
    return {"scheduler": scheduler, "interval": "step" if by_steps else "epoch"}


def rebind_optimizer(configured: Any, weights: list[Tensor]) -> None:
    """Give `weights` to the optimiser that a stock LightningCLI has made for its --optimizer."""
    while not isinstance(configured, Optimizer):
        configured = configured["optimizer"] if isinstance(configured, dict) else configured[0]
    configured.param_groups[0]["params"] = weights
