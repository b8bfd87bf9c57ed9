"""`fit`: check everything, then make the folder and train."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from contextlib import nullcontext, redirect_stdout, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from lightning.pytorch import Callback, Trainer
from lightning.pytorch.callbacks import ProgressBar
from lightning.pytorch.utilities.exceptions import SIGTERMException

from vcc_lightning.callbacks.checkpointing import CheckpointLabel, FiniteLoss, LastCheckpoint
from vcc_lightning.callbacks.progress import StepProgress
from vcc_lightning.callbacks.stopping import SafeStop, StopSignals
from vcc_lightning.callbacks.summary import Summary
from vcc_lightning.callbacks.tensorboard import Hyperparameters, RunLogger
from vcc_lightning.errors import InputError, Stopped
from vcc_lightning.files import shown_path
from vcc_lightning.runs.checkpoints import StoredRun, checkpoint_label
from vcc_lightning.runs.command import RunCommand, listed
from vcc_lightning.runs.configs import by_flag
from vcc_lightning.runs.delegation import delegated_folder, fit_by_command, require_delegable
from vcc_lightning.runs.folder import LAST_CHECKPOINT, TABLE_FILE, new_folder, portable, write_config
from vcc_lightning.runs.invocation import Invocation
from vcc_lightning.runs.launch import starts_processes
from vcc_lightning.runs.run import Run
from vcc_lightning.runs.trainer import build_trainer


@dataclass(frozen=True)
class Extras:
    """What a caller in Python adds to an invocation."""

    table: Any = None  # stands in for data.path
    callbacks: Sequence[Callback] = ()  # objects, which a config cannot hold
    folder: Path | None = None  # in place of the next version_N
    tags: Mapping[str, Any] = field(default_factory=dict)  # more columns for TensorBoard's HParams page
    only_check: bool = False


class FitCommand(RunCommand, ABC):
    figure: tuple[str, str]  # what the run's main figure shows, and its file
    folder: Path | None = None  # None under fast_dev_run
    summary: Summary | None = None
    is_delegated = False  # to other processes, so that the agents here are not the trained ones

    def __init__(self, invocation: Invocation, extras: Extras) -> None:
        self._extras, self._table = extras, extras.table
        super().__init__(invocation)

    @abstractmethod
    def load_data(self, table: Any) -> None:
        """Read and check the input."""

    @abstractmethod
    def build(self, trainer: Trainer) -> dict[str, Any]:
        """Make the agents. Returns the names of their inputs, for the checkpoint."""

    def start(self) -> None:
        """Work on the agents that comes before a new run's first step, once the ranks have met."""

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
        # This Trainer writes nothing, so that its settings and the agents are checked before a folder exists.
        trainer = self._trainer_with([], [])
        self.share_among(trainer)
        self._has_launcher = trainer.world_size > 1 and not starts_processes(trainer)
        self.is_delegated = starts_processes(trainer) and not self.invocation.is_command_line
        # The other processes will say the same.
        with redirect_stdout(None) if self.is_delegated else nullcontext():
            self.load_data(self._table)
            if self.invocation.stored:
                self._require_resumable(self.invocation.stored)
            self._names = self.build(trainer)
        return trainer

    def fit(self, **kwargs: Any) -> None:
        if self.is_delegated:
            require_delegable(self.settings, self._extras.callbacks)
        if self._extras.only_check:
            return
        if self.is_delegated:
            self._delegate()
            return
        with self.with_other_ranks(), StopSignals() as signals:
            try:
                self._train(signals)
            except Stopped as stopped:
                raise signals.error(str(stopped)) from None
            except SystemExit as ending:
                # Lightning turns a KeyboardInterrupt into an exit.
                if isinstance(ending.__context__, KeyboardInterrupt):
                    raise KeyboardInterrupt(f"interrupted at step {self.trainer.global_step:,}") from None
                raise

    def _train(self, signals: StopSignals) -> None:
        stored, guard, checkpoint = self.invocation.stored, FiniteLoss(), None
        callbacks: list[Callback] = [guard]
        if not self.trainer_settings["fast_dev_run"]:
            self.folder = self.ranks.by_first(self._prepare_folder)
            callbacks += self._recorders(self.folder)
            if self.trainer_settings["enable_checkpointing"] is not False:
                checkpoint = LastCheckpoint(self.folder / LAST_CHECKPOINT, guard, self.checkpoint_every)
        stop = SafeStop(signals, checkpoint, has_launcher=self._has_launcher)
        self.trainer = self._trainer_with(
            callbacks, [RunLogger(self.folder)] if self.folder else [], [*listed(checkpoint), stop]
        )

        action = f"Resuming from step {stored.step:,}" if stored else "Training"
        self.ranks.say(action + (f" in {shown_path(self.folder)}…" if self.folder else "…"))
        if not stored:
            self.start()
        path = stored.path if stored else None
        with suppress(SIGTERMException):
            self.trainer.fit(self.model, datamodule=self.datamodule, ckpt_path=path, weights_only=True)
        stop.raise_if_asked(self.trainer, self.model)
        if self.folder:
            subject, file = self.figure
            self.ranks.say(f"\n{subject} drawn in {shown_path(self.folder / file)}")
            if isinstance(self.trainer.logger, RunLogger):
                self.ranks.say(f"The curves are in TensorBoard: tensorboard --logdir {shown_path(self.folder.parent)}")

    def _delegate(self) -> None:
        self.folder, stored = self._prepare_folder(), self.invocation.stored
        fit_by_command(self.folder, stored.path if stored else None)

    def _require_resumable(self, stored: StoredRun) -> None:
        if "optimizer_states" not in stored.checkpoint:
            raise InputError(f"{stored.path} has no optimiser state, so it can be scored but not resumed")
        data_keys = tuple(f"data.{key}" for key in self.settings["data"] if key != "path")
        stored.require_same(self.settings, ("seed_everything", *data_keys))
        if self.rows_changed:
            source = "the table" if self._table is not None else self.settings["data"]["path"]
            raise InputError(f"{source} does not hold the rows that {stored.path} was trained on")
        steps = self.trainer_settings["max_steps"]
        if steps < stored.step:
            raise InputError(f"trainer.max_steps is {steps}, but {stored.path} is already at step {stored.step}")

    def _prepare_folder(self) -> Path:
        stored = self.invocation.stored
        folder = self._extras.folder or delegated_folder() or (stored and stored.folder) or new_folder(self.settings)
        if self._table is not None:
            self.save_table(folder / TABLE_FILE)
        write_config(self._kept_settings(folder), folder)
        return folder

    def _kept_settings(self, folder: Path) -> dict[str, Any]:
        if self._table is not None:
            self.settings["data"]["path"] = str(folder / TABLE_FILE)
        return portable(self.settings, folder)

    def _recorders(self, folder: Path) -> list[Callback]:
        settings = self._kept_settings(folder)
        self.summary, others = self.reports(folder)
        label = CheckpointLabel(checkpoint_label(settings, self._names))
        return [label, self.summary, *others, Hyperparameters(by_flag(settings), self._extras.tags, self.summary)]

    def _trainer_with(self, first: list[Callback], loggers: list[RunLogger], last: Sequence[Callback] = ()) -> Trainer:
        """Ours are added in code, since a config's lists replace each other."""
        settings = self.trainer_settings
        callbacks = [*first, *settings["callbacks"], *self._extras.callbacks, *last]
        if settings["enable_progress_bar"] is not False and not any(isinstance(c, ProgressBar) for c in callbacks):
            callbacks.append(StepProgress())
        logger = settings["logger"] is not False and [*loggers, *listed(settings["logger"])]
        return build_trainer(settings | {"callbacks": callbacks, "logger": logger or False})
