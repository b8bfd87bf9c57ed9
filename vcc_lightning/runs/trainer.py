"""The Trainer of a run: the settings that it refuses, and those that it fills in."""

import logging
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from lightning.pytorch import Trainer
from lightning.pytorch.utilities.exceptions import MisconfigurationException

from vcc_lightning.callbacks.checkpointing import ReplacingCheckpointIO
from vcc_lightning.errors import InputError

_NO_EPOCHS = "a run has no epochs, and each batch is one step. Set its length with trainer.max_steps"
_EPOCH_SETTINGS = {
    "max_epochs": None,
    "min_epochs": None,
    "limit_train_batches": None,
    "overfit_batches": 0,
    "accumulate_grad_batches": 1,
    "check_val_every_n_epoch": 1,
}
_PRECISIONS = {"32-true": torch.float32, "64-true": torch.float64, "bf16-mixed": torch.float32}
_WHEN_UNSET = {"val_check_interval": 250, "num_sanity_val_steps": 0, "enable_model_summary": False}
# None of these applies to batches that are drawn in memory from (seed, step), or can be acted on by a user.
_IDLE_WARNINGS = (
    ".*does not have many workers",
    ".*resuming from a checkpoint that ended before the epoch ended",
    r"(?s).*(instantiate_classes.* was deprecated|only one JsonargparseDeprecationWarning)",
    r".*isinstance\(treespec, LeafSpec\)",
)


def build_trainer(settings: dict[str, Any]) -> Trainer:
    for name, neutral in _EPOCH_SETTINGS.items():
        if settings[name] != neutral:
            raise InputError(f"trainer.{name} does not apply: {_NO_EPOCHS}")
    for name in ("max_steps", "val_check_interval", "log_every_n_steps"):
        if settings[name] is not None and not (isinstance(settings[name], int) and settings[name] >= 1):
            raise InputError(f"trainer.{name} must be a whole number of steps, 1 or more; got {settings[name]}")
    settings = settings | {name: value for name, value in _WHEN_UNSET.items() if settings[name] is None}
    if settings["devices"] == "auto":
        settings["devices"] = 1
    # Apple's GPUs lack float64, which the units and the metrics need.
    if settings["accelerator"] == "auto" and not torch.cuda.is_available():
        settings["accelerator"] = "cpu"
    try:
        trainer = Trainer(**settings)
    except (MisconfigurationException, ValueError, TypeError) as error:
        raise InputError(f"trainer: {error}") from error
    if trainer.world_size > 1:
        # Lightning would take each rank's own f_T, and so train on another objective without a word.
        raise InputError("a run uses one device: set trainer.devices and trainer.num_nodes to 1")
    if trainer.precision not in _PRECISIONS:
        raise InputError(f"trainer.precision must be one of {', '.join(_PRECISIONS)}; got {trainer.precision}")
    trainer.strategy.checkpoint_io = ReplacingCheckpointIO()
    return trainer


def weight_dtype(trainer: Trainer) -> torch.dtype:
    return _PRECISIONS[trainer.precision]


@contextmanager
def quiet_lightning() -> Iterator[None]:
    """Keep Lightning's banners and tips out of the run's output. Its other warnings still show."""
    loggers = [logging.getLogger(name) for name in ("lightning.pytorch", "lightning.fabric")]
    levels = [logger.level for logger in loggers]
    try:
        with warnings.catch_warnings():
            for logger in loggers:
                logger.setLevel(logging.WARNING)
            for message in _IDLE_WARNINGS:
                warnings.filterwarnings("ignore", message)
            yield
    finally:
        for logger, level in zip(loggers, levels, strict=True):
            logger.setLevel(level)
