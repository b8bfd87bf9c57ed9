"""What a run of `vcc fit` shows while it trains: its TensorBoard log and its progress bar."""

import html
import re
import sys
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import fsspec
import matplotlib.image
from lightning.pytorch import Trainer
from lightning.pytorch.callbacks import ProgressBar
from lightning.pytorch.loggers import TensorBoardLogger
from lightning.pytorch.utilities import rank_zero_only
from rich.progress import TimeRemainingColumn

from vcc_lightning._utils.files import Target
from vcc_lightning._utils.terminal import ProgressDisplay
from vcc_lightning.errors import RunError
from vcc_lightning.modules.base import AgentsModule

_LINES_WITHOUT_TERMINAL = 10
_UPDATE_SECONDS = 0.1


class RunLogger(TensorBoardLogger):
    """A TensorBoardLogger that writes straight into `folder`, and reports a failed write in one line."""

    def __init__(self, folder: Path) -> None:
        super().__init__(folder.parent.parent, folder.parent.name, folder.name, default_hp_metric=False, flush_secs=5)

    @property
    def experiment(self) -> Any:
        with _writing(self):
            return super().experiment

    def log_metrics(self, metrics: Mapping[str, float], step: int | None = None) -> None:
        with _writing(self):
            # Most runs are one endless epoch.
            super().log_metrics({name: value for name, value in metrics.items() if name != "epoch"}, step)

    @rank_zero_only
    def log_verdict(self, settings: dict[str, Any], metrics: dict[str, float], notes: list[str], step: int) -> None:
        from torch.utils.tensorboard.summary import hparams

        with _writing(self):
            # Without the summary that lists the columns, TensorBoard takes those of all runs, and not of any one.
            plain = {name: str(value) if isinstance(value, list) else value for name, value in settings.items()}
            for session in hparams(plain, metrics)[1:]:
                self.experiment.file_writer.add_summary(session, step)
            self.log_metrics(metrics, step)
            self.experiment.add_text("verdict/notes", _as_markdown(notes), step)

    def save(self) -> None:
        """Leaves out hparams.yaml, since config.yaml is the record."""

    def finalize(self, status: str) -> None:
        # A run that has failed keeps its own error.
        with suppress(OSError) if status == "failed" else _writing(self):
            super().finalize(status)


def log_picture(trainer: Trainer, path: Target) -> None:
    """Log the PNG file at `path` to each of the Trainer's TensorBoard loggers."""
    for logger in trainer.loggers:
        if isinstance(logger, TensorBoardLogger):
            with _writing(logger), fsspec.open(path) if isinstance(path, str) else path.open("rb") as file:
                picture = matplotlib.image.imread(file)
                logger.experiment.add_image(Path(path).stem, picture, trainer.global_step, dataformats="HWC")


@contextmanager
def _writing(logger: TensorBoardLogger) -> Iterator[None]:
    try:
        yield
    except (OSError, ValueError) as error:
        # Lightning takes any error in writing a number for a value of the wrong type.
        cause = error if isinstance(error, OSError) else error.__cause__
        if not isinstance(cause, OSError):
            raise
        raise RunError(f"cannot write the TensorBoard log in {logger.log_dir}: {cause.strerror or cause}") from error


def _as_markdown(notes: list[str]) -> str:
    """`notes` as Markdown, escaped so that the labels in them stay text."""
    return re.sub(r"([\\`*_\[\]])", r"\\\1", html.escape("\n\n".join(notes), quote=False))


class StepProgress(ProgressBar):
    """Shows the step, the loss and cc: as a bar in a terminal, and otherwise as ten plain lines."""

    def __init__(self) -> None:
        super().__init__()
        self._enabled, self._next_update = True, 0.0
        self._display = ProgressDisplay(sys.stdout, TimeRemainingColumn(elapsed_when_finished=True), transient=False)

    def disable(self) -> None:
        self._enabled = False

    def enable(self) -> None:
        self._enabled = True

    def on_train_start(self, trainer: Trainer, module: AgentsModule) -> None:
        self._latest_step, self._steps = trainer.global_step, module.known_steps or module.usual_steps
        self._may_stop = getattr(module, "stop_early", False) or getattr(module, "has_stopping_rule", False)

    def on_train_batch_end(self, trainer: Trainer, module: AgentsModule, *_: Any) -> None:
        step, steps = trainer.global_step, self._steps
        is_line = step % max(1, steps // _LINES_WITHOUT_TERMINAL) == 0 and step != self._latest_step
        self._latest_step = step
        if is_line or time.monotonic() >= self._next_update:
            self._next_update = time.monotonic() + _UPDATE_SECONDS
            self._show(trainer, steps, "at most" if self._may_stop else "", log=is_line)

    def on_train_end(self, trainer: Trainer, module: AgentsModule) -> None:
        # A run may converge before its last step.
        self._show(trainer, trainer.global_step, "", log=False)
        self._display.close()

    def on_exception(self, *_: Any) -> None:
        self._display.close()

    def _show(self, trainer: Trainer, steps: int, bound: str, *, log: bool) -> None:
        step, latest = trainer.global_step, trainer.progress_bar_metrics
        values = [f"{name} {latest[f'train/{name}']:z.4f}" for name in ("loss", "cc") if f"train/{name}" in latest]
        parts = [f"step {step}/{steps}", *values, *([bound] if bound and self._display.is_terminal else [])]
        if self._enabled:
            self._display.update("  ".join(parts), step / max(1, steps), log=log and bool(values))
