"""Every use of Lightning's private names. Each stands where Lightning has no public way."""

from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta
from typing import Any, cast

from lightning.fabric.utilities.imports import _IS_INTERACTIVE
from lightning.pytorch import LightningDataModule, LightningModule, Trainer
from lightning.pytorch.strategies import DDPStrategy, Strategy
from lightning.pytorch.tuner.lr_finder import _LRCallback

from vcc_lightning._utils.distributed import Ranks


def is_interactive() -> bool:
    """Whether Lightning takes this process for a notebook."""
    return _IS_INTERACTIVE


def timeout_of(strategy: DDPStrategy) -> timedelta | None:
    return strategy._timeout


def ranks_of(strategy: Strategy) -> Ranks:
    """The processes of a Trainer's `strategy`, with its timeout."""
    timeout = timeout_of(strategy) if isinstance(strategy, DDPStrategy) else None
    return Ranks(getattr(strategy, "global_rank", 0), getattr(strategy, "world_size", 1), timeout)


def ranks_running(module: LightningModule) -> Ranks:
    """The processes of the Trainer that has `module`, or this process alone."""
    return ranks_of(module._trainer.strategy) if module._trainer else Ranks()


def ignore_hpc_checkpoints(trainer: Any) -> None:
    """Under SLURM, Lightning would load any hpc_ckpt_N.ckpt in the root folder in place of the module's weights."""
    trainer._checkpoint_connector._parse_ckpt_path = lambda state_fn, ckpt_path, **_: ckpt_path


def data_source(trainer: Trainer, stage: str) -> Any:
    """The Trainer's data source for a stage, or None. The source's `instance` is a loader or a DataModule.

    `trainer.train_dataloader` is empty until training starts, and to fill it early would start a resumed run's
    batches from step 0. The stage "val" is the validation within a fit.
    """
    loops = {
        "fit": trainer.fit_loop,
        "val": trainer.fit_loop.epoch_loop.val_loop,
        "validate": trainer.validate_loop,
        "test": trainer.test_loop,
        "predict": trainer.predict_loop,
    }
    source = loops[stage]._data_source  # type: ignore[attr-defined]
    return source if source.is_defined() else None


def attach(trainer: Trainer, module: LightningModule, datamodule: LightningDataModule) -> None:
    """Attach the module and the data to the Trainer as `trainer.fit` does, so that both can be set up earlier."""
    trainer._data_connector.attach_data(module, datamodule=datamodule)


def validation_interval(trainer: Any) -> int | timedelta | None:
    """The batches or the time between validations, or None if those follow the epochs."""
    if (seconds := trainer._val_check_time_interval) is not None:
        return timedelta(seconds=seconds)
    return trainer.val_check_interval if isinstance(trainer.val_check_interval, int) else None


def is_last_scored_batch(trainer: Any) -> bool:
    """Whether validation or testing has reached the last batch of its last loader."""
    return trainer._active_loop.batch_progress.is_last_batch


def batches_taken(trainer: Trainer) -> int:
    """The number of training batches so far, over all epochs and resumes. Accumulation makes it exceed the steps."""
    return trainer.fit_loop.total_batch_idx + 1


@contextmanager
def without_lightnings_signals(trainer: Any) -> Iterator[None]:
    """Turn off Lightning's signal handling: it can deadlock under DDP, and its poll waits for the GPU."""
    connector, loop = trainer._signal_connector, trainer.fit_loop.epoch_loop
    connector.register_signal_handlers = loop._broadcast_sigterm_tensor = lambda: None
    try:
        yield
    finally:
        del connector.register_signal_handlers, loop._broadcast_sigterm_tensor


def is_running(module: LightningModule) -> bool:
    """Whether a Trainer is running `module`. Reading `module.trainer` would raise without a Trainer."""
    return module._trainer is not None and module._trainer.state.status == "running"


def is_searching_rate(trainer: Trainer) -> bool:
    """Whether the present steps are the trial steps of `Tuner.lr_find`."""
    return any(isinstance(callback, _LRCallback) for callback in cast(Any, trainer).callbacks)
