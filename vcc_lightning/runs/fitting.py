"""`fit`: check everything, then make the folder and train."""

import sys
from abc import ABC, abstractmethod
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from lightning.pytorch import Callback, Trainer
from lightning.pytorch.callbacks import ProgressBar
from lightning.pytorch.utilities.exceptions import SIGTERMException

from vcc_lightning.callbacks.checkpointing import CheckpointLabel, FiniteLoss, LastCheckpoint
from vcc_lightning.callbacks.progress import StepProgress
from vcc_lightning.callbacks.summary import Summary
from vcc_lightning.callbacks.tensorboard import Hyperparameters, RunLogger
from vcc_lightning.errors import InputError, RunError
from vcc_lightning.files import shown_path
from vcc_lightning.runs.checkpoints import StoredRun, checkpoint_label
from vcc_lightning.runs.command import RunCommand, listed
from vcc_lightning.runs.configs import by_flag
from vcc_lightning.runs.folder import LAST_CHECKPOINT, TABLE_FILE, new_folder, portable, write_config
from vcc_lightning.runs.invocation import Invocation
from vcc_lightning.runs.run import Run
from vcc_lightning.runs.trainer import build_trainer


class FitCommand(RunCommand, ABC):
    """`table` stands in for data.path, and `callbacks` are objects that a config cannot hold."""

    figure: tuple[str, str]  # what the run's main figure shows, and its file
    folder: Path | None = None  # None under fast_dev_run
    summary: Summary | None = None

    def __init__(self, invocation: Invocation, table: Any = None, callbacks: Sequence[Callback] = ()) -> None:
        self._table, self._callbacks = table, list(callbacks)
        super().__init__(invocation)

    @abstractmethod
    def load_data(self, table: Any) -> None:
        """Read and check the input."""

    @abstractmethod
    def build(self, trainer: Trainer) -> dict[str, Any]:
        """Make the agents. Returns the names of their inputs, for the checkpoint."""

    @abstractmethod
    def save_table(self, path: Path) -> None:
        """Write the table that was given in Python."""

    @abstractmethod
    def reports(self, folder: Path) -> tuple[Summary, list[Callback]]:
        """The callback that writes the summary, and those that follow it."""

    @abstractmethod
    def result(self) -> Run: ...

    @property
    def summary_values(self) -> dict[str, Any] | None:
        return self.summary.values if self.summary else None

    def instantiate_trainer(self, **kwargs: Any) -> Trainer:
        self.load_data(self._table)
        stored = self.invocation.stored
        if stored:
            self._require_resumable(stored)
        # This Trainer writes nothing, so that its settings and the agents are checked before a folder exists.
        trainer = self._trainer_with([], [])
        names = self.build(trainer)
        if self.trainer_settings["fast_dev_run"]:
            return trainer
        self.folder = stored.folder if stored and stored.folder else new_folder(self.settings)
        return self._recording_trainer(self.folder, names)

    def fit(self, **kwargs: Any) -> None:
        stored, model = self.invocation.stored, self.model
        action = f"Resuming from step {stored.step:,}" if stored else "Training"
        print(action + (f" in {shown_path(self.folder)}…" if self.folder else "…"), flush=True)
        try:
            self.trainer.fit(
                model, datamodule=self.datamodule, ckpt_path=stored.path if stored else None, weights_only=True
            )
        except SIGTERMException as error:
            # Lightning would exit with status 0, as if the run had finished.
            raise RunError(f"stopped by SIGTERM at step {self.trainer.global_step}") from error
        except SystemExit:
            print(f"Interrupted at step {self.trainer.global_step:,}.", file=sys.stderr)
            raise
        if self.folder:
            subject, file = self.figure
            print(f"\n{subject} drawn in {shown_path(self.folder / file)}")
            if isinstance(self.trainer.logger, RunLogger):
                print(f"The curves are in TensorBoard: tensorboard --logdir {shown_path(self.folder.parent)}")

    def _require_resumable(self, stored: StoredRun) -> None:
        data_keys = tuple(f"data.{key}" for key in self.settings["data"] if key != "path")
        stored.require_same(self.settings, ("seed_everything", *data_keys))
        if self.rows_changed:
            source = "the table" if self._table is not None else self.settings["data"]["path"]
            raise InputError(f"{source} does not hold the rows that {stored.path} was trained on")
        steps = self.trainer_settings["max_steps"]
        if steps < stored.step:
            raise InputError(f"trainer.max_steps is {steps}, but {stored.path} is already at step {stored.step}")

    def _recording_trainer(self, folder: Path, names: dict[str, Any]) -> Trainer:
        if self._table is not None:
            self.settings["data"]["path"] = str(folder / TABLE_FILE)
            self.save_table(folder / TABLE_FILE)
        settings = portable(self.settings, folder)
        write_config(settings, folder)
        self.summary, others = self.reports(folder)
        label = CheckpointLabel(checkpoint_label(settings, names))
        reports = [self.summary, *others, Hyperparameters(by_flag(settings), self.summary)]
        return self._trainer_with([label, *reports], [RunLogger(folder)], folder / LAST_CHECKPOINT)

    def _trainer_with(
        self, callbacks: list[Callback], loggers: list[RunLogger], checkpoint: Path | None = None
    ) -> Trainer:
        """Ours are added in code, since a config's lists replace each other."""
        settings, guard = self.trainer_settings, FiniteLoss()
        callbacks = [guard, *callbacks, *settings["callbacks"], *self._callbacks]
        if checkpoint and settings["enable_checkpointing"] is not False:
            callbacks.append(LastCheckpoint(checkpoint, guard))
        if settings["enable_progress_bar"] is not False and not any(isinstance(c, ProgressBar) for c in callbacks):
            callbacks.append(StepProgress())
        logger = settings["logger"] is not False and [*loggers, *listed(settings["logger"])]
        return build_trainer(settings | {"callbacks": callbacks, "logger": logger or False})
