"""Stopping on a signal: at the end of a batch, on all ranks, with a checkpoint."""

import shlex
import shutil
import signal
import sys
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Self

from lightning.pytorch import Callback, Trainer

from vcc_lightning.callbacks.checkpointing import LastCheckpoint
from vcc_lightning.errors import Stopped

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

    def __enter__(self) -> Self:
        self._handling = handling(_SIGNALS, self._note)
        self._handling.__enter__()
        return self

    def __exit__(self, *_: Any) -> None:
        self._handling.__exit__(None, None, None)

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


class SafeStop(Callback):
    """A signal may reach any one rank, so they compare notes after every batch."""

    def __init__(self, signals: StopSignals, checkpoint: LastCheckpoint | None, *, has_launcher: bool) -> None:
        self._signals, self._checkpoint, self._has_launcher = signals, checkpoint, has_launcher

    def on_train_batch_end(self, trainer: Any, module: Any, *_: Any) -> None:
        if module.ranks.largest(self._signals.received):
            if self._checkpoint:
                self._checkpoint.save(trainer, module)
            # Lightning then leaves with a SIGTERMException, once it has logged this step.
            trainer._signal_connector.received_sigterm = True

    def raise_if_asked(self, trainer: Trainer, module: Any) -> None:
        """After `fit`. A signal that came while the result was scored counts too: the caller may have more to run."""
        if not (number := module.ranks.largest(self._signals.received)):
            return
        name = "Ctrl-C" if number == signal.SIGINT else signal.Signals(number).name
        stopped = f"stopped by {name} at step {trainer.global_step:,}"
        if self._checkpoint is None:
            raise Stopped(f"{stopped}. Nothing was saved, since checkpoints are off")
        command = shlex.join([*_program(), "fit", "--ckpt_path", str(self._checkpoint.path.resolve())])
        launcher = ", under the same launcher" if self._has_launcher else ""
        raise Stopped(f"{stopped}, which is saved. To resume{launcher}:\n  {command}")


def _program() -> list[str]:
    """How to call this installation, whose environment may not be activated."""
    script = Path(sys.executable).with_name("vcc")
    if not script.is_file():
        return [sys.executable, "-m", "vcc_lightning"]
    return ["vcc" if shutil.which("vcc") == str(script) else str(script)]
