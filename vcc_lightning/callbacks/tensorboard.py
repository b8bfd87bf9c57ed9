"""A run's TensorBoard log, and the row that it adds to the HParams page."""

import html
import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import matplotlib.image
from lightning.pytorch import Callback, Trainer
from lightning.pytorch.loggers import TensorBoardLogger

from vcc_lightning.callbacks.summary import Summary
from vcc_lightning.errors import RunError


class RunLogger(TensorBoardLogger):
    """Writes its events straight into `folder`."""

    def __init__(self, folder: Path) -> None:
        super().__init__(folder.parent.parent, folder.parent.name, folder.name, default_hp_metric=False, flush_secs=5)

    @property
    def experiment(self) -> Any:
        with self._writing():
            return super().experiment

    def log_metrics(self, metrics: Mapping[str, float], step: int | None = None) -> None:
        with self._writing():
            # A run is one endless epoch.
            super().log_metrics({name: value for name, value in metrics.items() if name != "epoch"}, step)

    def log_picture(self, path: Path, step: int) -> None:
        with self._writing():
            self.experiment.add_image(path.stem, matplotlib.image.imread(path), step, dataformats="HWC")

    def log_verdict(self, settings: dict[str, Any], metrics: dict[str, float], notes: list[str], step: int) -> None:
        with self._writing():
            self.log_hyperparams(settings, metrics, step=step)
            self.experiment.add_text("verdict/notes", _as_markdown(notes), step)

    def save(self) -> None:
        """Leaves out hparams.yaml, since config.yaml is the record."""

    def finalize(self, status: str) -> None:
        # A run that has failed keeps its own error.
        with suppress(OSError) if status == "failed" else self._writing():
            super().finalize(status)

    @contextmanager
    def _writing(self) -> Iterator[None]:
        try:
            yield
        except (OSError, ValueError) as error:
            # Lightning takes any error in writing a number for a value of the wrong type.
            cause = error if isinstance(error, OSError) else error.__cause__
            if not isinstance(cause, OSError):
                raise
            raise RunError(f"cannot write the TensorBoard log in {self.log_dir}: {cause.strerror or cause}") from error


class Hyperparameters(Callback):
    """Logs `tags` and `settings`, keyed by flag, with the final metrics. Comes after `summary` among the callbacks."""

    def __init__(self, settings: dict[str, Any], tags: Mapping[str, Any], summary: Summary) -> None:
        self._settings, self._tags, self._summary = settings, tags, summary

    def on_fit_end(self, trainer: Trainer, module: Any) -> None:
        summary, settings = self._summary.values, self._settings
        shown = {**self._tags, "name": settings["name"], "seed": summary["seed"], "steps": summary["steps"]}
        for flag, value in settings.items():
            if flag.startswith(("model.", "data.")) and "_prior." not in flag and _fits_a_cell(value):
                shown[flag.removeprefix("model.")] = value
        # TensorBoard sorts its groups by name, and these single points belong after the curves.
        metrics = {f"verdict/{name}": value for name, value in summary.items() if isinstance(value, float)}
        for logger in trainer.loggers:
            if isinstance(logger, RunLogger):
                logger.log_verdict(shown, metrics, summary["notes"], trainer.global_step)
            else:
                logger.log_hyperparams(shown)
                logger.log_metrics(metrics, trainer.global_step)


def _as_markdown(notes: list[str]) -> str:
    """Notes may name labels, which must stay text."""
    return re.sub(r"([\\`*_\[\]])", r"\\\1", html.escape("\n\n".join(notes), quote=False))


def _fits_a_cell(value: Any) -> bool:
    is_matrix = isinstance(value, list) and any(isinstance(item, list) for item in value)
    return value is not None and not is_matrix
