"""Stopping on a signal: at the end of a batch, on all ranks, with a checkpoint."""

import signal
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, Self

from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.plugins.io import TorchCheckpointIO

from vcc_lightning.callbacks.checkpointing import BetweenSteps, ReplacingCheckpointIO, save_if_finite
from vcc_lightning.checkpoints import LAST_CHECKPOINT
from vcc_lightning.errors import Stopped
from vcc_lightning.internals import without_lightnings_signals

# Lightning's SLURM scripts ask for SIGUSR1 before the time limit.
_SIGNALS = [getattr(signal, name) for name in ("SIGINT", "SIGTERM", "SIGUSR1") if hasattr(signal, name)]
# Tools such as `timeout` deliver one Ctrl-C twice.
_SAME_PRESS_SECONDS = 1.0


@contextmanager
def handling(signals: Iterable[int], handler: Any) -> Iterator[None]:
    """Only the main thread can handle signals."""
    is_main = threading.current_thread() is threading.main_thread()
    before = {number: signal.signal(number, handler) for number in signals if is_main}
    try:
        yield
    finally:
        for number, previous in before.items():
            signal.signal(number, signal.SIG_DFL if previous is None else previous)


class StopSignals:
    """Notes the first signal, and tells `listener`. Only a second Ctrl-C interrupts."""

    def __init__(self, listener: Callable[[int], None] | None = None) -> None:
        self.received, self._listener, self._time = 0, listener, 0.0
        self._entered: list[Any] = []

    def __enter__(self) -> Self:
        """It may be entered again from within, and then keeps a signal that it has noted."""
        self.received = self.received if self._entered else 0
        self._entered.append(handling(_SIGNALS, self._note))
        self._entered[-1].__enter__()
        return self

    def __exit__(self, *_: Any) -> None:
        self._entered.pop().__exit__(None, None, None)

    def error(self, message: str) -> BaseException:
        """Ctrl-C must pass through a script's `except RuntimeError`."""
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
                trainer.strategy.checkpoint_io = ReplacingCheckpointIO()

    def on_train_batch_start(self, trainer: Trainer, *_: Any) -> None:
        # By now the step that was saved has been logged and validated, as it would be in an unbroken run.
        self._raise_if_agreed(trainer)
        super().on_train_batch_start(trainer)

    def teardown(self, trainer: Trainer, module: Any, stage: str) -> None:
        if stage == "fit":
            # A signal that came while the result was scored counts too: the caller may have more to run.
            with self._exits:
                self.after_step(trainer, module)
            self._raise_if_agreed(trainer)

    def on_exception(self, *_: Any) -> None:
        self._exits.close()

    def after_step(self, trainer: Trainer, module: Any) -> None:
        if not self._agreed_signal:
            self._agreed_signal = module.ranks.largest(self.signals.received)
            if self._agreed_signal and self.saves:
                save_if_finite(trainer, module, self.folder / LAST_CHECKPOINT)

    def _raise_if_agreed(self, trainer: Trainer) -> None:
        if self._agreed_signal:
            name = "Ctrl-C" if self._agreed_signal == signal.SIGINT else signal.Signals(self._agreed_signal).name
            fate = f", which is saved in {self.folder / LAST_CHECKPOINT}"
            fate = fate if self.saves else ". Nothing was saved, since checkpoints are off"
            raise Stopped(f"stopped by {name} at step {trainer.global_step:,}{fate}")
