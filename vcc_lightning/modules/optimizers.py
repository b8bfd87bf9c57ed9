"""The optimiser and the scheduler: the recipe's, or the user's own."""

from collections.abc import Callable, Mapping, Sequence
from functools import cached_property
from typing import TYPE_CHECKING, Any

import torch
from lightning.pytorch import Trainer
from lightning.pytorch.cli import LRSchedulerCallable, OptimizerCallable
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler, ReduceLROnPlateau

from vcc_lightning.agents.base import trainable_parameters
from vcc_lightning.errors import InputError, require_positive
from vcc_lightning.storage.descriptions import make_factory

if TYPE_CHECKING:
    from vcc_lightning.modules.base import AgentsModule

_NEVER = 10**18
# A run of unknown length keeps the small rates that the recipe has this far into its usual length.
_OPEN_END = 0.9


class RecipeScheduler(LRScheduler):
    """Sets the recipe's rates. They follow from the Trainer's step, so a resumed run may be made longer."""

    share = 1.0  # of the rates, which StopEarly lowers

    def __init__(
        self, optimizer: Optimizer, module: "AgentsModule", rates: Callable[[int, int], Sequence[float]]
    ) -> None:
        # Torch's constructor would ask for the rates before a resumed Trainer knows its step.
        self.optimizer, self._module, self._rates = optimizer, module, rates

    @cached_property
    def _length(self) -> tuple[int, int]:
        """The last step that has a rate of its own, and the number of steps that the rates follow."""
        known, usual = self._module.known_steps, self._module.usual_steps
        return (known - 1, known) if known else (int(_OPEN_END * usual), usual)

    def step(self, epoch: int | None = None) -> None:
        last, steps = self._length
        for group, rate in zip(
            self.optimizer.param_groups, self._rates(min(self._module.global_step, last), steps), strict=True
        ):
            group["lr"] = self.share * rate

    def get_last_lr(self) -> list[float | Tensor]:
        return [group["lr"] for group in self.optimizer.param_groups]

    def state_dict(self) -> dict[str, Any]:
        return {}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        pass


def _scheduler_config(scheduler: LRScheduler, trainer: Trainer, validation_loss: str) -> dict[str, Any]:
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
    """Step the scheduler that `optimizer_config` has left for the end of each validation, if there is one."""
    for config in trainer.lr_scheduler_configs if trainer.state.fn == "fit" and not trainer.sanity_checking else ():
        if isinstance(config.scheduler, ReduceLROnPlateau) and config.frequency == _NEVER:
            if config.monitor not in trainer.callback_metrics:
                raise InputError(f"ReduceLROnPlateau watches {config.monitor}, which is not logged")
            config.scheduler.step(trainer.callback_metrics[config.monitor])


def optimizer_config(
    module: "AgentsModule", adam: Callable[..., Optimizer], rates: Callable[[int, int], Sequence[float]], monitor: str
) -> Any:
    """The result of `configure_optimizers`: the user's optimiser and scheduler, or the recipe's `adam` and `rates`.

    `rates` gives each group's learning rate at a step of so many. `monitor` is the validation loss's name.
    """
    trainer = module.trainer
    own_optimizer = module.factories["optimizer"]
    own_scheduler = module.factories["lr_scheduler"]
    if own_optimizer is None:
        # Lightning cannot clip a fused optimiser's gradients under mixed precision.
        optimizer = adam(fused=not (trainer.gradient_clip_val and "mixed" in trainer.precision))
    else:
        optimizer = make_factory(own_optimizer, OptimizerCallable, "optimizer")(trainable_parameters(module))
    if own_scheduler is not None:
        scheduler = make_factory(own_scheduler, LRSchedulerCallable, "lr_scheduler")(optimizer)
    elif own_optimizer is None:
        scheduler = RecipeScheduler(optimizer, module, rates)
    else:
        return optimizer
    return {"optimizer": optimizer, "lr_scheduler": _scheduler_config(scheduler, trainer, monitor)}


def require_valid_rates(rates: Mapping[str, float | None], optimizer: Any) -> None:
    """Refuse the recipe's peak `rates`, by role, beside a user's `optimizer`, and an optimiser that refuses its own."""
    for role, rate in rates.items():
        if rate is not None:
            require_positive(f"model.{role}_learning_rate", rate)
            if optimizer is not None:
                raise InputError(f"model.{role}_learning_rate is for the recipe: give model.optimizer its own lr")
    if isinstance(optimizer, Mapping):
        make = make_factory(optimizer, OptimizerCallable, "optimizer")
        try:
            make([nn.Parameter(torch.zeros(2, 2))])
        except ValueError as error:
            raise InputError(f"model.optimizer: {error}") from error
