"""The Trainer of a run: the settings that it refuses, and those that it fills in."""

import os
from copy import deepcopy
from typing import Any

import torch
from lightning.pytorch import Trainer
from lightning.pytorch.plugins.environments import TorchElasticEnvironment
from lightning.pytorch.strategies import DDPStrategy, StrategyRegistry
from lightning.pytorch.utilities.exceptions import MisconfigurationException

from vcc_lightning.callbacks.checkpointing import ReplacingCheckpointIO
from vcc_lightning.devices import has_float64
from vcc_lightning.errors import InputError
from vcc_lightning.runs.launch import starts_processes
from vcc_lightning.runs.strategy import SharedRunStrategy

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
_DDP_NAMES = [name for name in StrategyRegistry if name.startswith("ddp")]
_WHEN_UNSET = {"num_sanity_val_steps": 0, "enable_model_summary": False}
# A validation costs as much as dozens of steps.
_VALIDATIONS, _LEAST_STEPS_APART = 10, 250


def build_trainer(settings: dict[str, Any]) -> Trainer:
    for name, neutral in _EPOCH_SETTINGS.items():
        if settings[name] != neutral:
            raise InputError(f"trainer.{name} does not apply: {_NO_EPOCHS}")
    for name in ("max_steps", "val_check_interval", "log_every_n_steps"):
        if settings[name] is not None and not (isinstance(settings[name], int) and settings[name] >= 1):
            raise InputError(f"trainer.{name} must be a whole number of steps, 1 or more; got {settings[name]}")
    interval = max(_LEAST_STEPS_APART, (settings["max_steps"] or 0) // _VALIDATIONS)
    defaults = _WHEN_UNSET | {"val_check_interval": interval}
    settings = settings | {name: value for name, value in defaults.items() if settings[name] is None}
    settings |= _processes(settings) | {"use_distributed_sampler": False}
    # Apple's GPUs are used only on request, since all float64 work would go back and forth to the CPU.
    if settings["accelerator"] == "auto" and not torch.cuda.is_available():
        settings["accelerator"] = "cpu"
    try:
        trainer = _with_own_strategy(settings)
    except (MisconfigurationException, ValueError, TypeError) as error:
        raise InputError(f"trainer: {error}") from error
    if trainer.precision not in _PRECISIONS:
        raise InputError(f"trainer.precision must be one of {', '.join(_PRECISIONS)}; got {trainer.precision}")
    if trainer.precision == "64-true" and not has_float64(trainer.strategy.root_device):
        raise InputError("this accelerator has no float64: set trainer.precision to 32-true")
    if trainer.num_nodes > 1 and starts_processes(trainer) and "MASTER_PORT" not in os.environ:
        raise InputError(
            f"trainer.num_nodes is {trainer.num_nodes}, but nothing starts the other nodes: use torchrun or srun, "
            "or add --trainer.num_nodes 1"
        )
    trainer.strategy.checkpoint_io = ReplacingCheckpointIO()
    _drop_lightnings_signals(trainer)
    return trainer


def _processes(settings: dict[str, Any]) -> dict[str, Any]:
    """What is unset is one device, or what torchrun has started."""
    if not TorchElasticEnvironment.detect():
        return {"devices": 1} if settings["devices"] == "auto" else {}
    devices = int(os.environ["LOCAL_WORLD_SIZE"])
    unset = {"devices": settings["devices"] == "auto", "num_nodes": settings["num_nodes"] == 1}
    started = {"devices": devices, "num_nodes": int(os.environ["WORLD_SIZE"]) // devices}
    return {name: number for name, number in started.items() if unset[name]}


def _with_own_strategy(settings: dict[str, Any]) -> Trainer:
    # A strategy that is given as an object can serve only one Trainer.
    asked: Any = "auto" if settings["strategy"] in _DDP_NAMES else deepcopy(settings["strategy"])
    trainer = Trainer(**settings | {"strategy": asked})
    given = trainer.strategy
    if type(given) is DDPStrategy and given.cluster_environment:
        given.cluster_environment.validate_settings(trainer.num_devices, trainer.num_nodes)
        own: Any = SharedRunStrategy.in_place_of(given) if trainer.world_size > 1 else "auto"
        return Trainer(**settings | {"strategy": own})
    if trainer.world_size > 1:
        raise ValueError(f"on several devices the strategy must be ddp; got {type(given).__name__}")
    if TorchElasticEnvironment.detect():
        TorchElasticEnvironment().validate_settings(trainer.num_devices, trainer.num_nodes)
    return trainer


def _drop_lightnings_signals(trainer: Any) -> None:
    """SafeStop takes their place, and Lightning has no switch for them.

    Its handlers talk to the other ranks in the middle of a step, which deadlocks, and its poll waits for the GPU.
    """
    trainer._signal_connector.register_signal_handlers = lambda: None
    trainer.fit_loop.epoch_loop._broadcast_sigterm_tensor = lambda: None


def weight_dtype(trainer: Trainer) -> torch.dtype:
    return _PRECISIONS[trainer.precision]
