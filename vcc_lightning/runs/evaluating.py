"""`validate`, `test` and `predict`: a checkpoint's agents, scored or put to use."""

import math
from pathlib import Path
from typing import Any

import torch
from lightning.pytorch import Trainer
from lightning.pytorch.cli import LightningArgumentParser

from vcc_lightning.errors import InputError, RunError
from vcc_lightning.runs.command import RunCommand
from vcc_lightning.runs.launch import starts_processes
from vcc_lightning.runs.stored import StoredRun
from vcc_lightning.runs.trainer import build_trainer
from vcc_lightning.tables.reading import file_and_sheet
from vcc_lightning.tables.writing import write_csv

# The printed count and the predictions' row numbers rely on it.
_EVERY_POINT = {"fast_dev_run": False, **{f"limit_{stage}_batches": None for stage in ("val", "test", "predict")}}


class EvaluateCommand(RunCommand):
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
        return trainer

    def after_instantiate_classes(self) -> None:
        self.model = self.stored.load_module()
        self.set_up_data(self.invocation.command)
        self.model.setup(self.invocation.command)
        self.stored.require_same(self.settings, self.datamodule.prepare_scoring(self.stored.data_state))

    def validate(self, **kwargs: Any) -> None:
        """Also `test`, which differs only in the data module's points."""
        score, scored_on = getattr(self.trainer, self.invocation.command), self.datamodule.scoring_in_words()
        with self.with_other_ranks():
            (metrics,) = score(self.model, datamodule=self.datamodule, verbose=False)
            if not all(map(math.isfinite, metrics.values())):
                raise RunError(f"the agents give no finite loss on {scored_on}")
        self.ranks.say(f"In nats, on {scored_on}:")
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
        predictions = self.task.predictions(torch.cat(batches), self.model, self.datamodule)
        write_csv(predictions, out)
        print(f"Wrote the teacher's choice for {len(predictions):,} hypotheses to {out}")
