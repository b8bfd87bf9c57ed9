"""Progress over a study's runs, with an estimate of the time, on standard error."""

import sys
import time
from collections.abc import Sequence
from typing import Any, Self

from lightning.pytorch import Callback, Trainer
from rich.console import Console
from rich.progress import BarColumn, Progress, TextColumn

from vcc_lightning.studies.jobs import Job

_LINE_SECONDS = 60
# The jobs' own guesses count as this much evidence of the machine's pace.
_PRIOR_SECONDS = 30


class ProgressLine:
    """A bar in a terminal. Elsewhere, a line for each piece of news, and one a minute."""

    def __init__(self) -> None:
        self._last_line = time.monotonic()
        console = Console(stderr=True)
        self._bar = Progress(
            BarColumn(20),
            TextColumn("{task.description}", markup=False),
            console=console,
            disable=not console.is_terminal,
            transient=True,
            redirect_stdout=False,
        )
        self._task = self._bar.add_task("", total=1)

    def __enter__(self) -> Self:
        self._bar.start()
        return self

    def __exit__(self, *_: Any) -> None:
        if self._bar.live.is_started:
            self._bar.stop()

    def show(self, text: str, share: float, *, is_news: bool = False) -> None:
        self._bar.update(self._task, completed=share, description=text)
        if self._bar.disable and (is_news or time.monotonic() - self._last_line > _LINE_SECONDS):
            self._last_line = time.monotonic()
            print(text, file=sys.stderr, flush=True)


class StudyProgress(ProgressLine, Callback):
    """For jobs that run one after another in this process."""

    def __init__(self, jobs: Sequence[Job]) -> None:
        super().__init__()
        self._jobs, self._position = jobs, -1
        self._share = self._resumed_seconds = 0.0
        self._started = time.monotonic()

    def begin(self, job: Job) -> None:
        self._position, self._share = self._jobs.index(job), 0.0
        self._show("", is_news=True)

    def on_train_start(self, trainer: Trainer, module: Any) -> None:
        job = self._jobs[self._position]
        self._resumed_seconds += job.seconds * min(trainer.global_step / job.steps, 1)

    def on_train_batch_end(self, trainer: Trainer, *_: Any) -> None:
        self._share = min(trainer.global_step / self._jobs[self._position].steps, 0.99)
        self._show(f", step {trainer.global_step:,}")

    def _show(self, detail: str, *, is_news: bool = False) -> None:
        now, job = time.monotonic(), self._jobs[self._position]
        total = sum(job.seconds for job in self._jobs)
        done = sum(job.seconds for job in self._jobs[: self._position]) + self._share * job.seconds
        pace = (now - self._started + _PRIOR_SECONDS) / (max(done - self._resumed_seconds, 0) + _PRIOR_SECONDS)
        left = duration(pace * (total - done))
        text = f"run {self._position + 1} of {len(self._jobs)}, {job.name}{detail}: about {left} left"
        self.show(text, done / total, is_news=is_news)


def duration(seconds: float) -> str:
    if seconds < 90:
        return f"{max(seconds, 1):.0f} s"
    return f"{seconds / 60:.0f} min" if seconds < 5400 else f"{seconds / 3600:.1f} h"
