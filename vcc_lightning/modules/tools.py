"""What the modules must do for Lightning's Tuner and its weight averaging."""

from typing import Any, cast

from lightning.pytorch import Callback, LightningModule, Trainer
from lightning.pytorch.callbacks import BatchSizeFinder, LearningRateFinder, StochasticWeightAveraging, WeightAveraging


def is_tuner(callback: Callback) -> bool:
    return isinstance(callback, LearningRateFinder | BatchSizeFinder)


def is_weight_average(callback: Callback) -> bool:
    return isinstance(callback, StochasticWeightAveraging | WeightAveraging)


def refresh_weight_averages(trainer: Trainer, module: LightningModule) -> None:
    """Let each averaging callback copy `module` again. It made its first copy before there were agents, or a start."""
    for callback in filter(is_weight_average, cast(Any, trainer).callbacks):
        callback.setup(trainer, module, "fit")
