"""A recipe's learning rates as a scheduler, and how Lightning is to step a user's own."""

from collections.abc import Callable, Sequence
from typing import Any

from lightning.pytorch import Trainer
from torch import Tensor
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler, ReduceLROnPlateau

from vcc_lightning.errors import InputError

_NEVER = 10**18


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


def scheduler_config(scheduler: LRScheduler, trainer: Trainer, validation_loss: str) -> dict[str, Any]:
    """Lightning's config for `scheduler`: it is stepped at each step under `max_steps`, and otherwise each epoch.

    ReduceLROnPlateau watches the metric `validation_loss` by default, and is stepped after each validation.
    """
    if isinstance(scheduler, ReduceLROnPlateau):
        monitor = getattr(scheduler, "monitor", validation_loss)
        if monitor.startswith("train/"):
            return {"scheduler": scheduler, "monitor": monitor}
        if not trainer.enable_validation:
            raise InputError(f"ReduceLROnPlateau watches {monitor}, and this run has no validation")
        # No frequency in steps or epochs fits every schedule of validations, so Lightning only saves this scheduler.
        return {"scheduler": scheduler, "monitor": monitor, "frequency": _NEVER}
    by_steps = isinstance(scheduler, RecipeScheduler) or trainer.max_steps != -1 or trainer.max_epochs == -1
    return {"scheduler": scheduler, "interval": "step" if by_steps else "epoch"}


def step_on_validation(trainer: Trainer) -> None:
    """Step the scheduler that `scheduler_config` has left for the end of each validation, if there is one."""
    for config in trainer.lr_scheduler_configs:
        if isinstance(config.scheduler, ReduceLROnPlateau) and config.frequency == _NEVER:
            if config.monitor not in trainer.callback_metrics:
                raise InputError(f"ReduceLROnPlateau watches {config.monitor}, which is not logged")
            config.scheduler.step(trainer.callback_metrics[config.monitor])


def rebind_optimizer(configured: Any, weights: list[Tensor]) -> None:
    """Give `weights` to the optimiser that a stock LightningCLI has made for its --optimizer."""
    while not isinstance(configured, Optimizer):
        configured = configured["optimizer"] if isinstance(configured, dict) else configured[0]
    configured.param_groups[0]["params"] = weights
