"""The commands on a mixture or a point cloud."""

from pathlib import Path
from typing import Any

import pandas as pd
import torch
from lightning.pytorch import Callback, Trainer

from vcc_lightning.callbacks.figures import FIGURE_FILE, CodeFigure
from vcc_lightning.callbacks.summary import PairSummary, Summary
from vcc_lightning.datamodules.points import PointsDataModule
from vcc_lightning.errors import InputError, RunError, counted
from vcc_lightning.modules.semi_continuous import SemiContinuousModule
from vcc_lightning.runs.command import RunCommand
from vcc_lightning.runs.evaluating import EvaluateCommand
from vcc_lightning.runs.fitting import FitCommand
from vcc_lightning.runs.run import ContinuousRun
from vcc_lightning.runs.trainer import weight_dtype
from vcc_lightning.tables.reading import as_table
from vcc_lightning.tables.writing import write_csv


class ContinuousFit(FitCommand):
    model: SemiContinuousModule
    figure = ("The code is", FIGURE_FILE)

    def load_data(self, table: Any) -> None:
        if table is not None:
            self.datamodule.table = as_table(table)
        _load_hypotheses(self)
        self.datamodule.require_trainable(self.model.vocabulary_size)

    def build(self, trainer: Trainer) -> dict[str, Any]:
        self.model.build(self.datamodule.coordinates, weight_dtype(trainer))
        if self.model.learn_data_prior and self.model.delta > 0:
            self.ranks.say("With a learned data prior, μ follows the teacher: model.delta does not change the optimum.")
        return {"coordinates": self.datamodule.coordinates}

    def start(self) -> None:
        self.model.warm_start(self.datamodule, self.trainer.max_steps)

    def save_table(self, path: Path) -> None:
        frame = self.datamodule.table.frame
        write_csv(frame.astype(dict.fromkeys(frame.select_dtypes("floating"), "float64")), path)

    def reports(self, folder: Path) -> tuple[Summary, list[Callback]]:
        summary = PairSummary(folder)
        return summary, [CodeFigure(folder, summary)]

    def result(self) -> ContinuousRun:
        return ContinuousRun(self.model.pair, self.model.coordinates, self.folder, self.summary_values)


class ContinuousEvaluation(EvaluateCommand):
    model: SemiContinuousModule

    def restore(self, trainer: Trainer) -> None:
        trained_on = self.stored.checkpoint["coordinates"]
        _load_hypotheses(self)
        given = self.datamodule.coordinates
        if len(given) != len(trained_on) or (given != trained_on and set(given) == set(trained_on)):
            raise InputError(
                f"the hypotheses have the coordinates {', '.join(given)}, but {self.stored.path} was trained on "
                f"{', '.join(trained_on)}"
            )
        if self.rows_changed:
            self.ranks.say("These are not the rows of the run, so all of them are used.")
            self.datamodule.hold_out(0)
        elif self.datamodule.scored_on == "held-out rows":
            # Another split would pass training rows off as held out.
            self.stored.require_same(self.settings, ("seed_everything", "data.holdout"))
        self.model.restore(self.stored.checkpoint)

    @property
    def scored_on(self) -> str:
        return f"{len(self.datamodule.scoring_points):,} {self.datamodule.scored_on}"

    def predictions(self, batches: Any) -> pd.DataFrame:
        hypotheses, teacher = (torch.cat(parts) for parts in zip(*batches, strict=True))
        if not teacher.isfinite().all():
            raise RunError("the teacher gives no finite answer for some hypotheses: they are far outside its range")
        parts = [
            pd.DataFrame(hypotheses.numpy(), columns=self.datamodule.coordinates),
            pd.Series(teacher.argmax(1).numpy(), name="datum"),
            pd.DataFrame(teacher.numpy()).add_prefix("q_"),
        ]
        if isinstance(self.datamodule, PointsDataModule):
            parts.insert(0, pd.Series(self.datamodule.points.rows, name="row"))
        # Of fewer rows than ranks each has taken all, and the join drops the repeats.
        return pd.concat(parts, axis=1, join="inner")


def _load_hypotheses(command: RunCommand) -> None:
    """Read the hypotheses, and say what was taken from a table."""
    command.datamodule.load(command.settings["seed_everything"])
    if isinstance(command.datamodule, PointsDataModule):
        points = command.datamodule.points
        # The config names the columns taken, so that a column added later changes nothing.
        command.settings["data"]["columns"] = points.columns
        command.ranks.say(f"Read {len(points.values):,} rows of {', '.join(points.columns)} from {points.source}.")
        if points.dropped:
            command.ranks.say(f"Dropped {counted(points.dropped, 'row')} with missing values.")
