"""Progress over the run's steps, with the current loss and cc."""

import time
from typing import Any

from lightning.pytorch import Trainer
from lightning.pytorch.callbacks import ProgressBar
from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeRemainingColumn

_LINES_WITHOUT_TERMINAL = 10
_UPDATE_SECONDS = 0.1


class StepProgress(ProgressBar):
    """A bar in a terminal. A log file or a notebook gets ten plain lines."""

    def __init__(self) -> None:
        super().__init__()
        self._enabled, self._next_update = True, 0.0
        console = Console(force_jupyter=False)
        time_left = (TextColumn("{task.fields[bound]}"), TimeRemainingColumn(elapsed_when_finished=True))
        columns = (MofNCompleteColumn(), BarColumn(), *time_left)
        self._bar = Progress(
            *columns, TextColumn("{task.description}"), console=console, disable=not console.is_terminal
        )

    def disable(self) -> None:
        self._enabled = False

    def enable(self) -> None:
        self._enabled = True

    def on_train_start(self, trainer: Trainer, module: Any) -> None:
        self._latest_step = trainer.global_step
        bound = "at most" if module.has_stopping_rule else ""
        self._task = self._bar.add_task("", total=module.total_steps, completed=trainer.global_step, bound=bound)
        if self._enabled:
            self._bar.start()

    def on_train_batch_end(self, trainer: Trainer, module: Any, *_: Any) -> None:
        step, steps = trainer.global_step, module.total_steps
        is_line = self._enabled and self._bar.disable and step % max(1, steps // _LINES_WITHOUT_TERMINAL) == 0
        is_line, self._latest_step = is_line and step != self._latest_step, step
        if not is_line and step < steps and time.monotonic() < self._next_update:
            return
        self._next_update = time.monotonic() + _UPDATE_SECONDS
        latest = trainer.progress_bar_metrics
        text = "  ".join(
            f"{name} {latest[f'train/{name}']:z.4f}" for name in ("loss", "cc") if f"train/{name}" in latest
        )
        self._bar.update(self._task, completed=step, description=text)
        if is_line and text:
            print(f"step {step}/{steps}  {text}", flush=True)

    def on_train_end(self, trainer: Trainer, module: Any) -> None:
        # A run may finish before its last step.
        self._bar.update(self._task, completed=trainer.global_step, total=trainer.global_step, bound="")
        self.on_exception()

    def on_exception(self, *_: Any) -> None:
        if self._bar.live.is_started:
            self._bar.stop()
