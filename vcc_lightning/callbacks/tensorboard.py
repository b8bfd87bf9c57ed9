"""A run's TensorBoard log, and pictures for any TensorBoardLogger."""

import html
import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import matplotlib.image
from lightning.pytorch import Trainer
from lightning.pytorch.loggers import TensorBoardLogger

from vcc_lightning.errors import RunError


class RunLogger(TensorBoardLogger):
    """Writes its events straight into `folder`."""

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

    def log_verdict(self, settings: dict[str, Any], metrics: dict[str, float], notes: list[str], step: int) -> None:
        with _writing(self):
            self.log_hyperparams(settings, metrics, step=step)
            self.experiment.add_text("verdict/notes", _as_markdown(notes), step)

    def save(self) -> None:
        """Leaves out hparams.yaml, since config.yaml is the record."""

    def finalize(self, status: str) -> None:
        # A run that has failed keeps its own error.
        with suppress(OSError) if status == "failed" else _writing(self):
            super().finalize(status)


def log_picture(trainer: Trainer, path: Path) -> None:
    """To each of the Trainer's loggers that writes for TensorBoard."""
    for logger in trainer.loggers:
        if isinstance(logger, TensorBoardLogger):
            with _writing(logger):
                picture = matplotlib.image.imread(path)
                logger.experiment.add_image(path.stem, picture, trainer.global_step, dataformats="HWC")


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
    """Notes may name labels, which must stay text."""
    return re.sub(r"([\\`*_\[\]])", r"\\\1", html.escape("\n\n".join(notes), quote=False))
