"""Building the Trainer of a run, and keeping Lightning's banners out of its output."""

import logging
import os
import sys
import threading
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta
from typing import Any

import torch
from lightning.pytorch import Trainer
from lightning.pytorch.plugins.environments import TorchElasticEnvironment
from lightning.pytorch.strategies import DDPStrategy, StrategyRegistry
from lightning.pytorch.utilities.exceptions import MisconfigurationException

from vcc_lightning._lightning import ignore_hpc_checkpoints
from vcc_lightning._utils.devices import unusable_gpu
from vcc_lightning.callbacks.checkpointing import AtomicCheckpointIO
from vcc_lightning.datamodules.base import DEFAULT_EPOCH
from vcc_lightning.errors import InputError
from vcc_lightning.modules.distributed import EnsembleDDPStrategy
from vcc_lightning.runs.launch import starts_processes
from vcc_lightning.runs.slurm import is_in_slurm, slurm_settings

# They mean nothing in the one endless epoch of a run that counts steps.
_EPOCH_SETTINGS = {"min_epochs": None, "limit_train_batches": None, "overfit_batches": 0, "check_val_every_n_epoch": 1}
_DDP_NAMES = [name for name in StrategyRegistry if name.startswith("ddp")]
_WHEN_UNSET = {"num_sanity_val_steps": 0, "enable_model_summary": False}
_VALIDATIONS = 10
# Batches are drawn in memory from (seed, step), and logged values are pooled already.
_IDLE_WARNINGS = (
    ".*does not have many workers",
    ".*The `srun` command is available",
    ".*resuming from a checkpoint that ended before the epoch ended",
    r"(?s).*(instantiate_classes|add_instantiator|skip_none).* was deprecated",
    r"(?s).*only one JsonargparseDeprecationWarning",
    # Under version 5, which pyproject.toml rules out, a new class_path would lose the depth and width set before it.
    r"(?s).*Changing class_path from .* kept init_args",
    "You have overridden `transfer_batch_to_device`",
    ".*is smaller than the logging interval",
    ".*It is recommended to use `self.log.*sync_dist=True",
    # Older versions of torch lack its successor.
    "`broadcast_buffers` is deprecated",
    r".*isinstance\(treespec, LeafSpec\)",
)


def build_trainer(settings: dict[str, Any]) -> Trainer:
    """The Trainer for the parsed `settings`, with defaults filled in. Settings that cannot work are refused."""
    settings = settings | {name: value for name, value in _WHEN_UNSET.items() if settings[name] is None}
    settings |= _length(settings) | _processes(settings) | {"enable_autolog_hparams": False}
    # Apple's GPUs are used only on request, since all float64 work would go back and forth to the CPU.
    if settings["accelerator"] == "auto" and not torch.cuda.is_available():
        settings["accelerator"] = "cpu"
        if cause := unusable_gpu():
            print(f"vcc: warning: this machine has a GPU, but the run is on the CPU: {cause}", file=sys.stderr)
    try:
        trainer = Trainer(**settings | {"strategy": _strategy(settings)})
        if TorchElasticEnvironment.detect():
            TorchElasticEnvironment().validate_settings(trainer.num_devices, trainer.num_nodes)
        elif isinstance(trainer.strategy, DDPStrategy) and trainer.strategy.cluster_environment:
            trainer.strategy.cluster_environment.validate_settings(trainer.num_devices, trainer.num_nodes)
    except (MisconfigurationException, ValueError, TypeError) as error:
        raise InputError(f"trainer: {error}") from error
    if trainer.num_nodes > 1 and starts_processes(trainer) and "MASTER_PORT" not in os.environ:
        raise InputError(
            f"trainer.num_nodes is {trainer.num_nodes}, but nothing starts the other nodes: use torchrun or srun, "
            "or add --trainer.num_nodes 1"
        )
    ignore_hpc_checkpoints(trainer)
    trainer.strategy.checkpoint_io = AtomicCheckpointIO()
    return trainer


def _length(settings: dict[str, Any]) -> dict[str, Any]:
    """Check the run's length, and return the settings for its length and its validation."""
    by_epochs = settings["max_epochs"] is not None
    counts = {name: settings[name] for name in ("max_epochs", "log_every_n_steps", "accumulate_grad_batches")}
    if not by_epochs or settings["max_steps"] != -1:
        counts["max_steps"] = settings["max_steps"]
    interval = settings["val_check_interval"]
    is_time = isinstance(interval, str | dict | timedelta)
    for name, count in (counts if by_epochs or is_time else counts | {"val_check_interval": interval}).items():
        if count is not None and not (isinstance(count, int) and count >= 1):
            raise InputError(f"trainer.{name} must be a whole number, 1 or more; got {count}")
    if by_epochs:
        # A number of batches then runs on across the epochs.
        return {"check_val_every_n_epoch": None} if isinstance(interval, int) or is_time else {}
    for name, neutral in _EPOCH_SETTINGS.items():
        if settings[name] != neutral:
            raise InputError(f"trainer.{name} needs trainer.max_epochs: under trainer.max_steps a run has no epochs")
    steps_apart = max(DEFAULT_EPOCH, settings["max_steps"] // _VALIDATIONS)
    return {"val_check_interval": interval or steps_apart * settings["accumulate_grad_batches"]}


def _processes(settings: dict[str, Any]) -> dict[str, Any]:
    """Defaults for `devices` and `num_nodes`: one device, or the processes that torchrun or SLURM has started."""
    if not TorchElasticEnvironment.detect():
        one = {"devices": 1} if settings["devices"] == "auto" else {}
        return one | (slurm_settings(settings) if is_in_slurm() else {})
    devices = int(os.environ["LOCAL_WORLD_SIZE"])
    unset = {"devices": settings["devices"] == "auto", "num_nodes": settings["num_nodes"] == 1}
    started = {"devices": devices, "num_nodes": int(os.environ["WORLD_SIZE"]) // devices}
    return {name: number for name, number in started.items() if unset[name]}


def _strategy(settings: dict[str, Any]) -> Any:
    """The strategy to use. Any form of ddp becomes EnsembleDDPStrategy on several devices, and "auto" on one."""
    asked, devices = settings["strategy"], settings["devices"]
    # As text they are a number, or a list such as "0,2".
    named = (
        [name for name in devices.split(",") if name.strip()]
        if isinstance(devices, str) and "," in devices
        else devices
    )
    is_single = settings["num_nodes"] == 1 and (len(named) == 1 if isinstance(named, list) else str(named) == "1")
    if asked == "auto" or asked in _DDP_NAMES or type(asked) is DDPStrategy:
        given = asked if isinstance(asked, DDPStrategy) else DDPStrategy()
        return "auto" if is_single else EnsembleDDPStrategy.in_place_of(given)
    if not is_single:
        name = asked if isinstance(asked, str) else type(asked).__name__
        raise ValueError(f"on several devices the strategy must be ddp; got {name}")
    return asked


@contextmanager
def quiet_lightning() -> Iterator[None]:
    """Keep Lightning's banners and tips out of the run's output. Its other warnings still show."""
    loggers = [logging.getLogger(name) for name in ("lightning.pytorch", "lightning.fabric")]
    levels = [logger.level for logger in loggers]
    report = threading.excepthook
    # TensorBoard's writer prints a traceback from its thread, and raises the same error in ours.
    threading.excepthook = lambda failure: None if _is_tensorboards(failure) else report(failure)
    try:
        with warnings.catch_warnings():
            for logger in loggers:
                logger.setLevel(logging.WARNING)
            for message in _IDLE_WARNINGS:
                warnings.filterwarnings("ignore", message)
            yield
    finally:
        threading.excepthook = report
        for logger, level in zip(loggers, levels, strict=True):
            logger.setLevel(level)


def _is_tensorboards(failure: threading.ExceptHookArgs) -> bool:
    return issubclass(failure.exc_type, OSError) and type(failure.thread).__module__.startswith("tensorboard.")
