"""Figures, in the run's folder and in TensorBoard."""

from pathlib import Path
from typing import Any

from lightning.pytorch import Callback, Trainer
from matplotlib.figure import Figure

from vcc_lightning.callbacks.summary import Summary
from vcc_lightning.callbacks.tensorboard import RunLogger
from vcc_lightning.reports.figures import code_figure
from vcc_lightning.reports.saving import save_png

FIGURE_FILE = "code.png"
_DRAWN_POINTS = 3_000


class CodeFigure(Callback):
    """Comes after `summary` among the callbacks, since it shows its numbers."""

    def __init__(self, folder: Path, summary: Summary) -> None:
        self._path, self._summary = folder / FIGURE_FILE, summary

    def on_fit_end(self, trainer: Trainer, module: Any) -> None:
        module.ranks.by_first(lambda: self._draw(trainer, module))

    def _draw(self, trainer: Trainer, module: Any) -> None:
        data = module.datamodule
        figure = code_figure(module.pair, data.sample(_DRAWN_POINTS, "figure"), data.coordinates, self._summary.values)
        record_figure(figure, self._path, trainer)


def record_figure(figure: Figure, path: Path, trainer: Trainer) -> None:
    save_png(figure, path)
    if isinstance(trainer.logger, RunLogger):
        trainer.logger.log_picture(path, trainer.global_step)
