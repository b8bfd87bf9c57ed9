"""`fit`: assemble the parts, check them, then make the folder and train."""

import shlex
import shutil
import sys
from collections.abc import Mapping, Sequence
from contextlib import nullcontext, redirect_stdout
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from lightning.pytorch import Callback, Trainer
from lightning.pytorch.callbacks import ProgressBar

from vcc_lightning.callbacks.base import FolderCallback
from vcc_lightning.callbacks.checkpointing import LastCheckpoint
from vcc_lightning.callbacks.figures import CodeFigure
from vcc_lightning.callbacks.progress import StepProgress
from vcc_lightning.callbacks.stopping import SafeStop
from vcc_lightning.callbacks.summary import Summary
from vcc_lightning.callbacks.tensorboard import RunLogger
from vcc_lightning.checkpoints import LAST_CHECKPOINT
from vcc_lightning.errors import InputError, Stopped
from vcc_lightning.files import shown_path
from vcc_lightning.runs.command import RunCommand, listed
from vcc_lightning.runs.delegation import delegated_folder, fit_by_command, require_delegable
from vcc_lightning.runs.folder import TABLE_FILE, new_folder, portable, write_config
from vcc_lightning.runs.invocation import Invocation
from vcc_lightning.runs.launch import starts_processes
from vcc_lightning.runs.record import RunRecord
from vcc_lightning.runs.stored import StoredRun
from vcc_lightning.runs.trainer import build_trainer


@dataclass(frozen=True)
class Extras:
    """What a caller in Python adds to an invocation."""

    table: Any = None  # stands in for data.path
    callbacks: Sequence[Callback] = ()  # objects, which a config cannot hold
    folder: Path | None = None  # in place of the next version_N
    tags: Mapping[str, Any] = field(default_factory=dict)  # more columns for TensorBoard's HParams page
    only_check: bool = False


class FitCommand(RunCommand):
    folder: Path | None = None  # None under fast_dev_run
    is_delegated = False  # to other processes, so that the agents here are not the trained ones

    def __init__(self, invocation: Invocation, extras: Extras) -> None:
        self._extras = extras
        super().__init__(invocation)

    def instantiate_trainer(self, **kwargs: Any) -> Trainer:
        """Our callbacks are added in code, since a config's lists replace each other."""
        if self._extras.table is not None:
            self.datamodule = self.task.datamodule(**self.settings["data"] | {"path": self._extras.table})
        settings = self.trainer_settings
        own = [*settings["callbacks"], *self._extras.callbacks]
        usual = [Summary(), CodeFigure(), *self.task.callbacks(self.datamodule), SafeStop()]
        # A user's own Summary, say, takes the place of ours.
        ours: list[Any] = [next((c for c in own if isinstance(c, type(one))), one) for one in usual]
        *reports, self._stop = ours
        self.summary, self._figure = reports[:2]
        self._record = RunRecord(self.summary, self._extras.tags)
        callbacks = [] if settings["fast_dev_run"] else [*reports, self._record]
        callbacks += [*(callback for callback in own if callback not in ours), self._stop]
        self._stop.saves = settings["enable_checkpointing"] is not False and not settings["fast_dev_run"]
        if self._stop.saves:
            callbacks.append(LastCheckpoint(self.checkpoint_every))
        if settings["enable_progress_bar"] is not False and not any(isinstance(c, ProgressBar) for c in own):
            callbacks.append(StepProgress())
        return build_trainer(settings | {"callbacks": callbacks, "logger": listed(settings["logger"]) or False})

    def before_fit(self) -> None:
        """Lightning sets the parts up once the loggers have made their folders, but bad input must write nothing."""
        trainer, stored = self.trainer, self.invocation.stored
        self._has_launcher = trainer.world_size > 1 and not starts_processes(trainer)
        self.is_delegated = starts_processes(trainer) and not self.invocation.is_command_line
        # The other processes will say the same.
        with redirect_stdout(None) if self.is_delegated else nullcontext():
            self.set_up_data("fit")
            if trainer.max_epochs and self.datamodule.batches_per_pass is None:
                raise InputError("trainer.max_epochs does not apply to data without an end: set trainer.max_steps")
            if stored:
                self._require_resumable(stored)
            if trainer.precision == "32-true" and self.model.dtype != torch.float32:
                self.model.float()
            self.model.setup("fit")
        if not stored:
            self.model.load_initial_agents()
        if self.is_delegated:
            require_delegable(self.settings, self._extras.callbacks)

    def fit(self, **kwargs: Any) -> None:
        stored = self.invocation.stored
        if self._extras.only_check:
            return
        if self.is_delegated:
            self.folder = self._prepare_folder()
            fit_by_command(self.folder, stored.path if stored else None)
            return
        with self.with_other_ranks(), self._stop.signals as signals:
            try:
                self._train(stored)
            except Stopped as stopped:
                raise signals.error(f"{stopped}{self._how_to_resume()}") from None
            except SystemExit as ending:
                # Lightning turns a KeyboardInterrupt into an exit.
                if isinstance(ending.__context__, KeyboardInterrupt):
                    raise KeyboardInterrupt(f"interrupted at step {self.trainer.global_step:,}") from None
                raise

    def _train(self, stored: StoredRun | None) -> None:
        trainer: Any = self.trainer
        if not trainer.fast_dev_run:
            self.folder = self.ranks.by_first(self._prepare_folder)
            self._record.settings = self._kept_settings(self.folder)
            if self.trainer_settings["logger"] is not False:
                trainer.loggers = [RunLogger(self.folder), *trainer.loggers]
            for callback in trainer.callbacks:
                if isinstance(callback, FolderCallback):
                    callback.dirpath = self.folder
        action = f"Resuming from step {stored.step:,}" if stored else "Training"
        self.ranks.say(action + (f" in {shown_path(self.folder)}…" if self.folder else "…"))
        trainer.fit(self.model, datamodule=self.datamodule, ckpt_path=stored and stored.path, weights_only=True)
        if self.folder:
            self.ranks.say(f"\nThe result is drawn in {shown_path(self._figure.path)}")
            if isinstance(trainer.logger, RunLogger):
                self.ranks.say(f"The curves are in TensorBoard: tensorboard --logdir {shown_path(self.folder.parent)}")

    def _require_resumable(self, stored: StoredRun) -> None:
        if "optimizer_states" not in stored.checkpoint:
            raise InputError(f"{stored.path} has no optimiser state, so it can be scored but not resumed")
        data_keys = tuple(f"data.{key}" for key in self.settings["data"] if key != "path")
        stored.require_same(self.settings, ("seed_everything", *data_keys))
        self.datamodule.require_same_input(stored.data_state)
        steps, epochs = self.trainer.max_steps, self.trainer.max_epochs
        if bool(epochs) != bool(stored.settings["trainer"].get("max_epochs")):
            stored.require_same(self.settings, ("trainer.max_epochs",))
        if -1 < steps < stored.step:
            raise InputError(f"trainer.max_steps is {steps}, but {stored.path} is already at step {stored.step}")
        if epochs and epochs < (epoch := stored.checkpoint["epoch"]):
            raise InputError(f"trainer.max_epochs is {epochs}, but {stored.path} is already at epoch {epoch}")

    def _prepare_folder(self) -> Path:
        stored = self.invocation.stored
        folder = self._extras.folder or delegated_folder() or (stored and stored.folder) or new_folder(self.settings)
        if self._extras.table is not None:
            self.datamodule.save_table(folder / TABLE_FILE)
        write_config(self._kept_settings(folder), folder)
        return folder

    def _kept_settings(self, folder: Path) -> dict[str, Any]:
        if self._extras.table is not None:
            self.settings["data"]["path"] = str(folder / TABLE_FILE)
        return portable(self.settings, folder)

    def _how_to_resume(self) -> str:
        if not (self.folder and self._stop.saves):
            return ""
        command = shlex.join([*_program(), "fit", "--ckpt_path", str((self.folder / LAST_CHECKPOINT).resolve())])
        return f". To resume{', under the same launcher' if self._has_launcher else ''}:\n  {command}"


def _program() -> list[str]:
    """How to call this installation, whose environment may not be activated."""
    script = Path(sys.executable).with_name("vcc")
    if not script.is_file():
        return [sys.executable, "-m", "vcc_lightning"]
    return ["vcc" if shutil.which("vcc") == str(script) else str(script)]
