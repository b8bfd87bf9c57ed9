"""What the modules must do for Lightning's Tuner, and for its callbacks that change the weights or the steps."""

import math
from typing import Any, TypeVar, cast

from lightning.pytorch import Callback, LightningModule, Trainer
from lightning.pytorch.callbacks import (
    BatchSizeFinder,
    GradientAccumulationScheduler,
    LearningRateFinder,
    ModelPruning,
    StochasticWeightAveraging,
    WeightAveraging,
)

Wanted = TypeVar("Wanted")


def callback_of(trainer: Trainer, kind: type[Wanted]) -> Wanted | None:
    """The Trainer's first callback of that `kind`."""
    return next((callback for callback in cast(Any, trainer).callbacks if isinstance(callback, kind)), None)


def is_logged_step(trainer: Any) -> bool:
    """Whether the coming step is written to the logs, or may be read by a monitor. `self.log` is too slow for all."""
    steps_taken, interval = trainer.global_step + 1, trainer.log_every_n_steps
    return bool((interval and steps_taken % interval == 0) or trainer.is_last_batch or steps_taken == trainer.max_steps)


def is_tuner(callback: Callback) -> bool:
    return isinstance(callback, LearningRateFinder | BatchSizeFinder)


def is_weight_average(callback: Callback) -> bool:
    return isinstance(callback, StochasticWeightAveraging | WeightAveraging)


def repeat_setup(trainer: Trainer, module: LightningModule) -> None:
    """Let callbacks that copy or list the weights do so again. They first did before there were agents, or a start."""
    for callback in cast(Any, trainer).callbacks:
        if is_weight_average(callback) or isinstance(callback, ModelPruning):
            callback.setup(trainer, module, "fit")


def stepping_batches(trainer: Any, batches_per_epoch: int | None = None) -> int | None:
    """The run's number of optimiser steps, or None if only the clock or a callback can end it.

    `batches_per_epoch` stands in for the length of a loader that does not tell it.

    Lightning's own estimate takes no account of a GradientAccumulationScheduler.
    """
    steps, epochs = trainer.estimated_stepping_batches, trainer.max_epochs or 0
    schedulers = [own for own in trainer.callbacks if isinstance(own, GradientAccumulationScheduler)]
    known = max(1, int(steps)) if 0 <= steps < math.inf else None
    if epochs <= 0 or (known and not schedulers):
        return known
    batches = trainer.num_training_batches if trainer.num_training_batches < math.inf else batches_per_epoch
    if not batches:
        return known
    factor = schedulers[0].get_accumulate_grad_batches if schedulers else lambda _: trainer.accumulate_grad_batches
    total = sum(math.ceil(batches / factor(epoch)) for epoch in range(epochs))
    return total if trainer.max_steps == -1 else min(total, trainer.max_steps)
