"""`validate`, `test` and `predict`: a checkpoint's agents, scored or put to use."""

import math
from abc import ABC, abstractmethod
from pathlib import Path
from typing import Any

import pandas as pd
from lightning.pytorch import Trainer
from lightning.pytorch.cli import LightningArgumentParser

from vcc_lightning.errors import InputError, RunError
from vcc_lightning.runs.checkpoints import StoredRun
from vcc_lightning.runs.command import RunCommand
from vcc_lightning.runs.launch import starts_processes
from vcc_lightning.runs.trainer import build_trainer
from vcc_lightning.tables.reading import file_and_sheet
from vcc_lightning.tables.writing import write_csv

# The printed count and the predictions' row numbers rely on it.
_EVERY_POINT = {"fast_dev_run": False, **{f"limit_{stage}_batches": None for stage in ("val", "test", "predict")}}


class EvaluateCommand(RunCommand, ABC):
    @abstractmethod
    def restore(self, trainer: Trainer) -> None:
        """Check the data against the checkpoint, and give the model its weights."""

    @property
    @abstractmethod
    def scored_on(self) -> str:
        """What the metrics are taken on, in words."""

    @abstractmethod
    def predictions(self, batches: Any) -> pd.DataFrame:
        """A row for each hypothesis, from what the model's `predict_step` returned."""

    def add_arguments_to_parser(self, parser: LightningArgumentParser) -> None:
        if self.invocation.command == "predict":
            parser.add_argument("--out", help="The CSV file to write. By default, predictions.csv in the run's folder.")

    @property
    def stored(self) -> StoredRun:
        if self.invocation.stored is None:
            raise InputError(f"{self.invocation.command} needs trained agents: add --ckpt_path CKPT")
        return self.invocation.stored

    def instantiate_trainer(self, **kwargs: Any) -> Trainer:
        trainer = build_trainer(self.trainer_settings | _EVERY_POINT | {"logger": False, "enable_progress_bar": False})
        if starts_processes(trainer) and not self.invocation.is_command_line:
            raise InputError(f"on several devices, {self.invocation.command} must be started from a command line")
        self.share_among(trainer)
        self.restore(trainer)
        return trainer

    def validate(self, **kwargs: Any) -> None:
        """Also `test`, which differs only in the data module's points."""
        score = getattr(self.trainer, self.invocation.command)
        with self.with_other_ranks():
            (metrics,) = score(self.model, datamodule=self.datamodule, verbose=False)
            if not all(map(math.isfinite, metrics.values())):
                raise RunError(f"the agents give no finite loss on {self.scored_on}")
        self.ranks.say(f"In nats, on {self.scored_on}:")
        for name, value in metrics.items():
            self.ranks.say(f"  {name.partition('/')[2]:<20}{value:z12.6f}")

    test = validate

    def predict(self, **kwargs: Any) -> None:
        out = Path(self.config["predict"].out or (self.stored.folder or Path()) / "predictions.csv").expanduser()
        source = self.settings["data"].get("path")
        if source and out.resolve() == file_and_sheet(Path(source))[0].resolve():
            raise InputError(f"the predictions would replace their own input, {out}: choose another --out")
        with self.with_other_ranks():
            shares: list[Any] = self.ranks.gathered(self.trainer.predict(self.model, datamodule=self.datamodule))
            self.ranks.by_first(lambda: self._write([batch for share in shares for batch in share], out))

    def _write(self, batches: list[Any], out: Path) -> None:
        predictions = self.predictions(batches)
        write_csv(predictions, out)
        print(f"Wrote the teacher's choice for {len(predictions):,} hypotheses to {out}")
