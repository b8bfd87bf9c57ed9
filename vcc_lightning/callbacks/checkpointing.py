"""Saving last.ckpt atomically and only with a finite loss: on a schedule, and on a signal that stops the run."""

import io
import signal
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, Self, cast

import torch
from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.callbacks import Checkpoint
from lightning.pytorch.plugins.io import TorchCheckpointIO
from lightning.pytorch.utilities import move_data_to_device

from vcc_lightning._lightning import without_lightnings_signals
from vcc_lightning._utils.files import Target, atomic_write
from vcc_lightning.callbacks.base import FolderCallback
from vcc_lightning.errors import Stopped
from vcc_lightning.modules.base import AgentsModule
from vcc_lightning.modules.monitor import FiniteLoss
from vcc_lightning.modules.tools import callback_of
from vcc_lightning.storage.checkpoints import LAST_CHECKPOINT

CHECKPOINT_EVERY = 500
# Lightning's SLURM scripts ask for SIGUSR1 before the time limit.
_SIGNALS = [getattr(signal, name) for name in ("SIGINT", "SIGTERM", "SIGUSR1") if hasattr(signal, name)]
# Tools such as `timeout` deliver one Ctrl-C twice.
_SAME_PRESS_SECONDS = 1.0


def save_if_finite(trainer: Trainer, module: AgentsModule, path: Target) -> None:
    """Save a checkpoint at `path`, or raise if the weights give no finite loss. All ranks must call it."""
    (check := _finite_loss(trainer)).on_train_end(trainer, module)
    trainer.save_checkpoint(path, weights_only=False)
    check.last_good_checkpoint = f"{path}, from step {trainer.global_step}"


def _finite_loss(trainer: Trainer) -> FiniteLoss:
    return cast(FiniteLoss, callback_of(trainer, FiniteLoss))


class BetweenSteps(FolderCallback):
    """Calls `after_step` wherever a checkpoint would resume exactly."""

    def after_step(self, trainer: Trainer, module: AgentsModule) -> None:
        raise NotImplementedError

    def on_train_batch_start(self, trainer: Trainer, *_: Any) -> None:
        self._step_before = trainer.global_step

    def on_train_batch_end(self, trainer: Trainer, module: AgentsModule, *_: Any) -> None:
        # Accumulated gradients are not saved, so it waits for their step.
        if trainer.global_step > self._step_before and not self._waits_for_epoch(trainer):
            self.after_step(trainer, module)

    def on_train_epoch_end(self, trainer: Trainer, module: AgentsModule) -> None:
        if self._waits_for_epoch(trainer):
            self.after_step(trainer, module)

    def _waits_for_epoch(self, trainer: Trainer) -> bool:
        """Whether to save at the epoch's end. Lightning miscounts after a resume from an epoch's last batch."""
        return trainer.is_last_batch and trainer.max_steps == -1


class LastCheckpoint(BetweenSteps, Checkpoint):
    """Writes checkpoints/last.ckpt at the start, every so many steps and at the end."""

    def __init__(self, every: int) -> None:
        super().__init__()
        self._every = every
        self._saved_step: int | None = None

    def on_train_start(self, trainer: Trainer, module: AgentsModule) -> None:
        if trainer.ckpt_path and trainer.max_epochs != -1:
            # Lightning's counts of epochs are now only half restored, and would not resume again.
            _finite_loss(trainer).last_good_checkpoint = f"{trainer.ckpt_path}, from step {trainer.global_step}"
        else:
            self._save(trainer, module)

    def after_step(self, trainer: Trainer, module: AgentsModule) -> None:
        if trainer.global_step % self._every == 0:
            self._save(trainer, module)

    def on_train_end(self, trainer: Trainer, module: AgentsModule) -> None:
        # Weight averaging and pruning may have changed the weights since the last step.
        self.save(trainer, module)

    def on_fit_end(self, trainer: Trainer, module: AgentsModule) -> None:
        # Lightning skips the training hooks if a resumed run has no step left.
        self._save(trainer, module)

    def _save(self, trainer: Trainer, module: AgentsModule) -> None:
        if self._saved_step != trainer.global_step:
            self.save(trainer, module)

    def save(self, trainer: Trainer, module: AgentsModule) -> None:
        save_if_finite(trainer, module, self.file(LAST_CHECKPOINT))
        self._saved_step = trainer.global_step


class AtomicCheckpointIO(TorchCheckpointIO):
    """Writes beside the target and renames. Lightning's writer is not atomic, and swallows a PermissionError."""

    def save_checkpoint(self, checkpoint: dict[str, Any], path: Any, storage_options: Any = None) -> None:
        # torch.save would turn a full disk into an error that does not name it.
        content = io.BytesIO()
        # From the CPU, so that it opens on a machine without this GPU.
        torch.save(move_data_to_device(checkpoint, torch.device("cpu")), content)
        with atomic_write(path) as file:
            file.write(content.getbuffer())


@contextmanager
def signal_handlers(signals: Iterable[int], handler: Any) -> Iterator[None]:
    """Handle `signals` with `handler` inside the block. Only the main thread can, so others change nothing."""
    is_main = threading.current_thread() is threading.main_thread()
    before = {number: signal.signal(number, handler) for number in signals if is_main}
    try:
        yield
    finally:
        for number, previous in before.items():
            signal.signal(number, signal.SIG_DFL if previous is None else previous)


class StopSignals:
    """A context that records the first stop signal and tells `listener`. Only a second Ctrl-C interrupts."""

    def __init__(self, listener: Callable[[int], None] | None = None) -> None:
        self.received, self._listener, self._time = 0, listener, 0.0
        self._entered: list[Any] = []

    def __enter__(self) -> Self:
        """Start to note signals. A nested entry keeps any signal that has been noted."""
        self.received = self.received if self._entered else 0
        self._entered.append(signal_handlers(_SIGNALS, self._note))
        self._entered[-1].__enter__()
        return self

    def __exit__(self, *_: Any) -> None:
        self._entered.pop().__exit__(None, None, None)

    def error(self, message: str) -> BaseException:
        """The exception to raise. Ctrl-C gets KeyboardInterrupt, so that it passes a script's `except RuntimeError`."""
        return KeyboardInterrupt(message) if self.received == signal.SIGINT else Stopped(message)

    def _note(self, number: int, frame: Any) -> None:
        if not self.received:
            self.received, self._time = number, time.monotonic()
            if self._listener:
                self._listener(number)
        elif number == signal.SIGINT and time.monotonic() - self._time > _SAME_PRESS_SECONDS:
            raise KeyboardInterrupt


class SafeStop(BetweenSteps):
    """On Ctrl-C, SIGTERM or SIGUSR1 to any one process, all finish the step, save it and raise a RuntimeError.

    The checkpoint is checkpoints/last.ckpt. A second Ctrl-C does not wait.

    Args:
        dirpath: The run's folder. By default, the Trainer's `log_dir`.

    Examples:
        The same script starts a run, and resumes it after a stop.

        >>> from pathlib import Path
        >>> last = Path("run/checkpoints/last.ckpt")
        >>> trainer = Trainer(max_steps=10, callbacks=[vcc.SafeStop(dirpath="run")])
        >>> model, data = vcc.LexiconModule(), vcc.LexiconDataModule(size=3)
        >>> trainer.fit(model, data, ckpt_path=last if last.exists() else None)
        >>> trainer.global_step
        10
    """

    saves = True

    def __init__(self, dirpath: str | None = None) -> None:
        super().__init__(dirpath)
        self.signals, self._exits = StopSignals(), ExitStack()

    def setup(self, trainer: Trainer, module: LightningModule, stage: str) -> None:
        super().setup(trainer, module, stage)
        if stage == "fit":
            self._agreed_signal = 0
            self._exits.enter_context(self.signals)
            self._exits.enter_context(without_lightnings_signals(trainer))
            if type(trainer.strategy.checkpoint_io) is TorchCheckpointIO:
                trainer.strategy.checkpoint_io = AtomicCheckpointIO()

    def on_train_batch_start(self, trainer: Trainer, *_: Any) -> None:
        # By now the step that was saved has been logged and validated, as it would be in an unbroken run.
        self._raise_if_agreed(trainer)
        super().on_train_batch_start(trainer)

    def teardown(self, trainer: Trainer, module: AgentsModule, stage: str) -> None:
        if stage == "fit":
            # A signal that came while the result was scored counts too: the caller may have more to run.
            with self._exits:
                self.after_step(trainer, module)
            self._raise_if_agreed(trainer)

    def on_exception(self, *_: Any) -> None:
        self._exits.close()

    def after_step(self, trainer: Trainer, module: AgentsModule) -> None:
        if not self._agreed_signal:
            self._agreed_signal = module.ranks.all_reduce_max(self.signals.received)
            if self._agreed_signal and self.saves:
                save_if_finite(trainer, module, self.file(LAST_CHECKPOINT))

    def _raise_if_agreed(self, trainer: Trainer) -> None:
        if self._agreed_signal:
            name = "Ctrl-C" if self._agreed_signal == signal.SIGINT else signal.Signals(self._agreed_signal).name
            fate = f", which is saved in {self.file(LAST_CHECKPOINT)}"
            fate = fate if self.saves else ". Nothing was saved, since checkpoints are off"
            raise Stopped(f"stopped by {name} at step {trainer.global_step:,}{fate}")
