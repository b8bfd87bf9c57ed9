"""What the modules must do for Lightning's Tuner, and for its callbacks that change the weights or the steps."""

import math
from typing import Any, cast

from lightning.pytorch import Callback, LightningModule, Trainer
from lightning.pytorch.callbacks import (
    BatchSizeFinder,
    GradientAccumulationScheduler,
    LearningRateFinder,
    ModelPruning,
    StochasticWeightAveraging,
    WeightAveraging,
)


def is_tuner(callback: Callback) -> bool:
    return isinstance(callback, LearningRateFinder | BatchSizeFinder)


def is_weight_average(callback: Callback) -> bool:
    return isinstance(callback, StochasticWeightAveraging | WeightAveraging)


def repeat_setup(trainer: Trainer, module: LightningModule) -> None:
    """Let callbacks that copy or list the weights do so again. They first did before there were agents, or a start."""
    for callback in cast(Any, trainer).callbacks:
        if is_weight_average(callback) or isinstance(callback, ModelPruning):
            callback.setup(trainer, module, "fit")


def stepping_batches(trainer: Any, batches_per_epoch: int | None = None) -> float:
    """The run's number of optimiser steps. It is -1 or ∞ if unknown, unless `batches_per_epoch` can tell.

    Lightning's own estimate takes no account of a GradientAccumulationScheduler.
    """
    steps, epochs = trainer.estimated_stepping_batches, trainer.max_epochs or 0
    schedulers = [own for own in trainer.callbacks if isinstance(own, GradientAccumulationScheduler)]
    if epochs <= 0 or (0 <= steps < math.inf and not schedulers):
        return steps
    batches = trainer.num_training_batches if trainer.num_training_batches < math.inf else batches_per_epoch
    if not batches:
        return steps
    factor = schedulers[0].get_accumulate_grad_batches if schedulers else lambda _: trainer.accumulate_grad_batches
    total = sum(math.ceil(batches / factor(epoch)) for epoch in range(epochs))
    return total if trainer.max_steps == -1 else min(total, trainer.max_steps)
