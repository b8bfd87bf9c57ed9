"""`validate`, `test` and `predict`: a checkpoint's agents on its own data, or on other data."""

import math
import warnings
from pathlib import Path
from typing import Any

import pandas as pd
import torch
from lightning.pytorch import Trainer
from lightning.pytorch.cli import LightningArgumentParser

from vcc_lightning.datamodules.points import PointsDataModule
from vcc_lightning.errors import InputError, RunError
from vcc_lightning.runs.checkpoints import StoredRun
from vcc_lightning.runs.command import RunCommand
from vcc_lightning.runs.trainer import build_trainer, weight_dtype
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
        trained_on = self.stored.checkpoint["coordinates"]
        self.load_data()
        given = self.datamodule.coordinates
        if len(given) != len(trained_on) or (given != trained_on and set(given) == set(trained_on)):
            raise InputError(
                f"the hypotheses have the coordinates {', '.join(given)}, but {self.stored.path} was trained on "
                f"{', '.join(trained_on)}"
            )
        if self.rows_changed:
            print("These are not the rows of the run, so all of them are used.")
            self.datamodule.hold_out(0)
        elif self.datamodule.scored_on == "held-out rows":
            # Another split would pass training rows off as held out.
            self.stored.require_same(self.settings, ("seed_everything", "data.holdout"))
        # The run's callbacks, such as early stopping, have no part in a score.
        warnings.filterwarnings("ignore", "Be aware that when using `ckpt_path`")
        trainer = build_trainer(self.trainer_settings | _EVERY_POINT | {"logger": False, "enable_progress_bar": False})
        self.model.build(trained_on, weight_dtype(trainer))
        return trainer

    def validate(self, **kwargs: Any) -> None:
        """Also `test`, which differs only in the data module's points."""
        score = getattr(self.trainer, self.invocation.command)
        (metrics,) = score(**kwargs | self._checkpoint_arguments(), verbose=False)
        if not all(map(math.isfinite, metrics.values())):
            raise RunError(f"the agents give no finite loss on these {self.datamodule.scored_on}")
        print(f"In nats, on {len(self.datamodule.scoring_points):,} {self.datamodule.scored_on}:")
        for name, value in metrics.items():
            print(f"  {name.partition('/')[2]:<20}{value:z12.6f}")

    test = validate

    def predict(self, **kwargs: Any) -> None:
        out = Path(self.config["predict"].out or (self.stored.folder or Path()) / "predictions.csv").expanduser()
        data = self.datamodule
        if isinstance(data, PointsDataModule) and out.resolve() == file_and_sheet(Path(str(data.path)))[0].resolve():
            raise InputError(f"the predictions would replace their own input, {out}: choose another --out")
        batches: Any = self.trainer.predict(**kwargs | self._checkpoint_arguments())
        hypotheses, teacher = (torch.cat(parts) for parts in zip(*batches, strict=True))
        if not teacher.isfinite().all():
            raise RunError("the teacher gives no finite answer for some hypotheses: they are far outside its range")
        parts = [
            pd.DataFrame(hypotheses.numpy(), columns=data.coordinates),
            pd.Series(teacher.argmax(1).numpy(), name="datum"),
            pd.DataFrame(teacher.numpy()).add_prefix("q_"),
        ]
        if isinstance(data, PointsDataModule):
            parts.insert(0, pd.Series(data.points.rows, name="row"))
        write_csv(pd.concat(parts, axis=1), out)
        print(f"Wrote the teacher's choice for {len(teacher):,} hypotheses to {out}")

    def _checkpoint_arguments(self) -> dict[str, Any]:
        return {"ckpt_path": self.stored.path, "weights_only": True}
