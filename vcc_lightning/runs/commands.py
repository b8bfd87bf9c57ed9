"""The LightningCLI subclasses behind `fit`, `validate`, `test` and `predict`."""

import math
import os
import secrets
import shlex
import shutil
import sys
from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, nullcontext, redirect_stdout
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, cast

import torch
from jsonargparse import ActionYesNo, get_loader
from lightning.pytorch import Callback, Trainer
from lightning.pytorch.callbacks import ProgressBar
from lightning.pytorch.cli import LightningArgumentParser, LightningCLI

from vcc_lightning._lightning import attach, ranks_of
from vcc_lightning._utils.devices import device_name
from vcc_lightning._utils.distributed import Ranks
from vcc_lightning._utils.files import display_path, locked, require_replaceable
from vcc_lightning._utils.terminal import echo, format_table, wrap_text
from vcc_lightning.callbacks.base import FolderCallback
from vcc_lightning.callbacks.best import BestCheckpoint
from vcc_lightning.callbacks.checkpointing import CHECKPOINT_EVERY, LastCheckpoint, SafeStop
from vcc_lightning.callbacks.figures import CodeFigure
from vcc_lightning.callbacks.logging import RunLogger, StepProgress
from vcc_lightning.callbacks.summary import Summary
from vcc_lightning.channels.flags import USUAL_VOCABULARY
from vcc_lightning.errors import InputError, RunError, Stopped, require_positive
from vcc_lightning.evaluation.base import scored_on
from vcc_lightning.metrics import format_metric
from vcc_lightning.modules.communication import CommunicationModule
from vcc_lightning.modules.lexicon import LexiconModule
from vcc_lightning.modules.monitor import Monitor
from vcc_lightning.modules.queries import best_response, disagreement
from vcc_lightning.modules.tools import callback_of
from vcc_lightning.runs.configs import (
    flatten_settings,
    new_folder,
    run_settings,
    with_relative_table,
    write_config,
)
from vcc_lightning.runs.launch import (
    delegated_folder,
    delegated_tags,
    fit_by_command,
    process_group,
    require_delegable,
    starts_processes,
)
from vcc_lightning.runs.parser import BriefParser, Invocation
from vcc_lightning.runs.slurm import job_key, mark_job, requeued_run
from vcc_lightning.runs.stored import RunRecord, StoredRun
from vcc_lightning.runs.tasks import TASKS
from vcc_lightning.runs.trainer import build_trainer, quiet_lightning
from vcc_lightning.storage.checkpoints import BEST_CHECKPOINT, LAST_CHECKPOINT
from vcc_lightning.storage.descriptions import require_expected_classes
from vcc_lightning.tables.pictures import SUFFIXES
from vcc_lightning.tables.reading import file_and_sheet
from vcc_lightning.tables.writing import write_csv

SEEDS = 2**32
# These may differ from node to node.
_LOCAL_SETTINGS = ("data.path", "trainer.default_root_dir", "trainer.devices", "trainer.logger")
# The printed count and the predictions' row numbers rely on it.
_EVERY_POINT = {"fast_dev_run": False, **{f"limit_{stage}_batches": None for stage in ("val", "test", "predict")}}


class RunCommand(LightningCLI):
    """Parses, checks and runs one invocation. Subclasses make the Trainer and act."""

    model: CommunicationModule | LexiconModule
    datamodule: Any

    def __init__(self, invocation: Invocation) -> None:
        self.invocation, self.task = invocation, TASKS[invocation.task]
        with quiet_lightning():
            super().__init__(
                self.task.module,
                self.task.datamodule,
                save_config_callback=None,
                seed_everything_default=0,
                parser_class=BriefParser,
                auto_configure_optimizers=False,
            )

    def subcommands(self) -> dict[str, set[str]]:  # type: ignore[override]
        """Only the command that was asked for, since each one's parser takes a while to build."""
        command = self.invocation.command
        return {command: LightningCLI.subcommands()[command] | {"weights_only", "verbose", "return_predictions"}}

    def add_core_arguments_to_parser(self, parser: LightningArgumentParser) -> None:
        """In the order of interest, which is that of --help."""
        self._command_parser = cast(BriefParser, parser)
        self._command_parser.command = self.invocation.command
        task = self.invocation.task
        parser.add_argument("--task", default=task, help=f"Where hypotheses come from: {', '.join(TASKS)}.")
        parser.add_argument("--name", default=task, help="The run goes to logs/NAME/version_N.")
        parser.add_argument(
            "--checkpoint_every", type=int, default=CHECKPOINT_EVERY, help="Steps between writes of last.ckpt."
        )
        parser.add_lightning_class_args(self.task.module, "model")
        parser.add_lightning_class_args(self.task.datamodule, "data")
        parser.add_lightning_class_args(Trainer, "trainer")
        parser.set_defaults({f"trainer.{name}": value for name, value in self.task.trainer.items()})

    def parse_arguments(self, parser: LightningArgumentParser, args: Any) -> None:
        self.config = parser.parse_args(self.invocation.arguments)
        config = self.config[self.invocation.command]
        if config.seed_everything is True:
            config.seed_everything = secrets.randbelow(SEEDS)
        if config.seed_everything is False or not 0 <= config.seed_everything < SEEDS:
            raise InputError(f"seed_everything must be true or from 0 to {SEEDS - 1}; got {config.seed_everything}")
        require_positive("checkpoint_every", config.checkpoint_every)
        self.checkpoint_every = config.checkpoint_every

    def before_instantiate_classes(self) -> None:
        dump = self._command_parser.dump(self.config[self.invocation.command], skip_unset=False)
        self.settings = run_settings(get_loader("yaml")(dump))
        require_expected_classes(self.settings, "the settings")
        model = self.settings["model"]
        if all(model.get(name, 0) is None for name in ("channel", "data_dimension", "vocabulary_size")):
            model["vocabulary_size"] = USUAL_VOCABULARY
        if self.invocation.stored:
            self.invocation.stored.require_same(self.settings, ("model", "trainer.precision"))

    def instantiate_classes(self) -> None:
        try:
            super().instantiate_classes()
        except InputError:
            raise
        except (ValueError, TypeError, AssertionError) as error:
            # The parser wraps a constructor's refusal in an error of its own, with the whole description.
            cause: BaseException = error
            while cause.__cause__ and not isinstance(cause, InputError):
                cause = cause.__cause__
            raise InputError(" ".join(str(cause).split())) from error

    @property
    def ranks(self) -> Ranks:
        return ranks_of(self.trainer.strategy)

    def set_up_data(self, stage: str) -> None:
        attach(self.trainer, self.model, self.datamodule)
        self.datamodule.trained_on = self.invocation.stored and self.invocation.stored.fingerprint
        self.datamodule.serve(self.model)
        self.datamodule.setup(stage)
        self.settings["data"] |= self.datamodule.settings_taken()

    def with_other_ranks(self) -> AbstractContextManager[None]:
        """A context in which this process has joined the others, and has checked that their settings are the same."""
        stored = self.invocation.stored
        shared = {
            key: value for key, value in flatten_settings(self.settings).items() if not key.startswith(_LOCAL_SETTINGS)
        }
        shared |= {"the table's checksum": self.datamodule.fingerprint, "the checkpoint's step": stored and stored.step}
        return process_group(self.trainer, self.ranks, shared)

    @property
    def trainer_settings(self) -> dict[str, Any]:
        settings = dict(vars(self.config_init[self.invocation.command].trainer))
        return settings | {"callbacks": as_list(settings["callbacks"])}


def as_list(value: Any) -> list[Any]:
    """Lightning's `callbacks` or `logger` setting as a list. It may also be one object, a switch or None."""
    return [] if value is None or isinstance(value, bool) else value if isinstance(value, list) else [value]


@dataclass(frozen=True)
class FitOptions:
    """The options that `vcc.fit` adds to the command's settings."""

    table: Any = None  # stands in for data.path
    callbacks: Sequence[Callback] = ()  # objects, which a config cannot hold
    folder: Path | None = None  # in place of the next version_N
    tags: Mapping[str, Any] = field(default_factory=dict)  # more columns for TensorBoard's HParams page
    only_check: bool = False


class FitCommand(RunCommand):
    """`vcc fit`: assembles the parts, checks them, and only then makes the folder and trains."""

    folder: Path | None = None  # None under fast_dev_run
    is_delegated = False  # to other processes, so that the agents here are not the trained ones

    def __init__(self, invocation: Invocation, options: FitOptions) -> None:
        self._options = options
        super().__init__(invocation)

    def instantiate_trainer(self, **kwargs: Any) -> Trainer:
        """The Trainer with our callbacks. They are added in code, since stacked configs' lists replace each other."""
        if self._options.table is not None:
            self.datamodule = self.task.datamodule(**self.settings["data"] | {"path": self._options.table})
        settings = self.trainer_settings
        own = [*settings["callbacks"], *self._options.callbacks]
        usual = [Summary(), CodeFigure(), *self.task.callbacks(self.datamodule), SafeStop()]
        # A user's own Summary, say, takes the place of ours.
        ours: list[Any] = [next((c for c in own if isinstance(c, type(one))), one) for one in usual]
        *reports, self._stop = ours
        self.summary, self._figure = reports[:2]
        self._record = RunRecord(self.summary, self._options.tags or delegated_tags())
        callbacks = [] if settings["fast_dev_run"] else [*reports, self._record]
        callbacks += [*(callback for callback in own if callback not in ours), self._stop]
        self._stop.saves = settings["enable_checkpointing"] is not False and not settings["fast_dev_run"]
        if self._stop.saves:
            callbacks.append(last := LastCheckpoint(self.checkpoint_every))
            if getattr(self.datamodule, "holdout", 0) or self.settings["data"].get("holdout_column"):
                callbacks.insert(0, BestCheckpoint(last, self.summary))
        if settings["enable_progress_bar"] is not False and not any(isinstance(c, ProgressBar) for c in own):
            callbacks.append(StepProgress())
        return build_trainer(settings | {"callbacks": callbacks, "logger": as_list(settings["logger"]) or False})

    def before_fit(self) -> None:
        """Set the parts up early, since bad input must be refused before the loggers make their folders."""
        trainer, stored = self.trainer, self.invocation.stored
        self._has_launcher = trainer.world_size > 1 and not starts_processes(trainer)
        self.is_delegated = starts_processes(trainer) and not self.invocation.is_command_line
        # The other processes will say the same.
        with redirect_stdout(None) if self.is_delegated else nullcontext():
            self.set_up_data("fit")
            self._job = None if self._options.folder else job_key(self.settings, self.datamodule.fingerprint)
            if self._job and not stored and (begun := requeued_run(self.settings, self._job)):
                stored = StoredRun.open(begun, to_resume=True)
                self.invocation = replace(self.invocation, stored=stored)
            if (
                trainer.max_epochs
                and not self.trainer_settings["fast_dev_run"]
                and self.datamodule.batches_per_pass is None
            ):
                raise InputError("trainer.max_epochs does not apply to data without an end: set trainer.max_steps")
            if stored:
                self._require_resumable(stored)
            if trainer.precision == "32-true" and self.model.dtype != torch.float32:
                self.model.float()
            self.model.setup("fit")
            self.settings["data"] |= self.datamodule.settings_taken()
        if not stored:
            # This copies the agents of any init_from, and so refuses a run that does not fit.
            self.model.on_validation_start()
            if "skip_connection" in self.settings["model"]:
                self.settings["model"]["skip_connection"] = self.model.hparams["skip_connection"]
        if self.is_delegated:
            require_delegable(self.settings, self._options.callbacks)

    def fit(self, **kwargs: Any) -> None:
        stored = self.invocation.stored
        if self._options.only_check:
            return
        if self.is_delegated:
            with ExitStack() as lock:
                self.folder = self._prepare_folder(lock)
            fit_by_command(self.folder, stored.path if stored else None, self._options.tags)
            return
        with self.with_other_ranks(), self._stop.signals as signals, ExitStack() as lock:
            try:
                self._train(stored, lock)
            except Stopped as stopped:
                raise signals.error(f"{stopped}{self._how_to_resume()}") from None
            except SystemExit as ending:
                # Lightning turns a KeyboardInterrupt into an exit.
                if isinstance(ending.__context__, KeyboardInterrupt):
                    raise KeyboardInterrupt(f"interrupted at step {self.trainer.global_step:,}") from None
                raise

    def _train(self, stored: StoredRun | None, lock: ExitStack) -> None:
        trainer: Any = self.trainer
        if not trainer.fast_dev_run:
            self.folder = self.ranks.run_on_rank_zero(lambda: self._prepare_folder(lock))
            self._record.settings = self._kept_settings(self.folder)
            if self.trainer_settings["logger"] is not False:
                trainer.loggers = [RunLogger(self.folder), *trainer.loggers]
            for callback in trainer.callbacks:
                if isinstance(callback, FolderCallback):
                    callback.dirpath = self.folder
        processes = f", in each of {trainer.world_size} processes" if trainer.world_size > 1 else ""
        self.ranks.print(f"The device is {device_name(trainer.strategy.root_device)}{processes}.")
        action = f"Resuming from step {stored.step:,}" if stored else "Training"
        self.ranks.print(action + (f" in {display_path(self.folder)}…" if self.folder else "…"))
        trainer.fit(self.model, datamodule=self.datamodule, ckpt_path=stored and stored.path, weights_only=True)
        if self.folder:
            self.ranks.print(f"\nThe result is drawn in {display_path(self._figure.path)}")
            if isinstance(trainer.logger, RunLogger):
                self.ranks.print(
                    f"The curves are in TensorBoard: tensorboard --logdir {display_path(self.folder.parent)}"
                )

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

    def _prepare_folder(self, lock: ExitStack) -> Path:
        """Choose the run's folder, hold it until `lock` is closed, and write the config there."""
        stored, delegated = self.invocation.stored, delegated_folder()
        own = stored.folder if stored and stored.is_latest else None
        folder = self._options.folder or delegated or own or new_folder(self.settings)
        lock.enter_context(locked(folder, "wait for it, or stop it"))
        if stored:
            stored.require_unchanged()
        if stored and stored.folder and not folder.samefile(stored.folder):
            stored.copy_best_to(folder)
        if self._job and not delegated:
            mark_job(folder, self._job)
        if self._options.table is not None:
            self.datamodule.save_table(folder / self.datamodule.table_file)
        write_config(self._kept_settings(folder), folder)
        return folder

    def _kept_settings(self, folder: Path) -> dict[str, Any]:
        if self._options.table is not None:
            self.settings["data"]["path"] = str(folder / self.datamodule.table_file)
        return with_relative_table(self.settings, folder)

    def _how_to_resume(self) -> str:
        if not (self.folder and self._stop.saves):
            return ""
        command = shlex.join([*_program(), "fit", "--ckpt_path", str((self.folder / LAST_CHECKPOINT).resolve())])
        return f". To resume{', under the same launcher' if self._has_launcher else ''}:\n  {command}"


def _program() -> list[str]:
    """The command that calls this installation, whose environment may not be activated."""
    script = Path(sys.executable).with_name("vcc")
    if not script.is_file():
        return [sys.executable, "-m", "vcc_lightning"]
    return ["vcc" if shutil.which("vcc") == str(script) else str(script)]


class EvaluateCommand(RunCommand):
    """`vcc validate`, `test` and `predict`, on the agents of a checkpoint."""

    def add_arguments_to_parser(self, parser: LightningArgumentParser) -> None:
        if self.invocation.command == "predict":
            parser.add_argument("--out", help="The CSV file to write. By default, a file in the run's folder.")
            parser.add_argument(
                "--exact",
                action=ActionYesNo,
                nargs="?",
                default=False,
                help="Write the best response to the trained learner, in place of the teacher's network.",
            )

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
        self.stored.require_same(self.settings, self.datamodule.prepare_scoring(self.stored.data_state))
        self.model.setup(self.invocation.command)
        if self.stored.path.name == BEST_CHECKPOINT.name:
            self.ranks.print(f"These are the agents of step {self.stored.step:,}, which did best on the held-out rows.")

    def validate(self, **kwargs: Any) -> None:
        """Print the metrics. This is also `test`, which differs only in the DataModule's points."""
        score = getattr(self.trainer, self.invocation.command)
        with self.with_other_ranks():
            (metrics,) = score(self.model, datamodule=self.datamodule, verbose=False)
            values = {name.partition("/")[2]: value for name, value in metrics.items()}
            if self.model.is_on_lexicon:
                rows = self.datamodule.scoring_in_words()
            else:
                (scores,) = cast(Monitor, callback_of(self.trainer, Monitor)).scores.values()
                values |= {f"{name}_bounds": both for name, both in scores.bounds.items()}
                is_seen = next(iter(metrics)).startswith("training_rows/")
                # If there are fewer rows than ranks, every rank has scored them all.
                count = min(scores.rows, len(self.datamodule.scoring_points))
                rows = f"{count:,} {'training ' * is_seen}{scored_on(self.datamodule, scores)}"
            if not all(map(math.isfinite, metrics.values())):
                raise RunError(f"the agents give no finite loss on {rows}")
        self.ranks.print(f"In nats, on {rows}:")
        names = [name for name in values if not name.endswith("_bounds")]
        self.ranks.print(format_table([[f"  {name}", format_metric(values, name, "z.6f")] for name in names]))

    test = validate

    def predict(self, **kwargs: Any) -> None:
        out = Path(self.config["predict"].out or (self.stored.folder or Path()) / self._usual_name()).expanduser()
        source, typed = self.settings["data"].get("path"), list(self.invocation.words)
        if self.config["predict"].out in typed:
            typed.remove(self.config["predict"].out)
        if out.suffix.lower() in SUFFIXES:
            raise InputError(f"--out is a CSV file to write, and {out} has a picture's name: choose another --out")
        named = filter(os.path.isfile, typed)
        require_replaceable([out], [*self.stored.files, source and file_and_sheet(Path(source))[0], *named])
        with self.with_other_ranks():
            shards: list[Any] = self.ranks.gather_object(self.trainer.predict(self.model, datamodule=self.datamodule))
            self.ranks.run_on_rank_zero(lambda: self._write([batch for shard in shards for batch in shard], out))

    def _usual_name(self) -> str:
        """predictions.csv for the run's own data. Other data get a name of their own, with their checksum."""
        fingerprint = self.datamodule.fingerprint
        if fingerprint in (None, self.stored.fingerprint) or not (path := getattr(self.datamodule, "path", None)):
            return "predictions.csv"
        return f"predictions_{file_and_sheet(Path(path))[0].stem}_{fingerprint[:6]}.csv"

    def _write(self, batches: list[Any], out: Path) -> None:
        is_exact = self.config["predict"].exact
        exact = self._best_response(is_needed=is_exact)
        # With fewer hypotheses than ranks, each has given them all.
        network = torch.cat(batches).cpu()[: None if exact is None else len(exact)]
        predictions = self.task.predictions(exact if is_exact else network, self.model, self.datamodule)
        write_csv(predictions, out)
        whose = "the best response" if is_exact else "the teacher's choice"
        echo(f"Wrote {whose} for {len(predictions):,} hypotheses to {out}")
        if exact is not None:
            finding = disagreement(network, exact)
            advice = " --exact writes the best response." if finding and not is_exact else ""
            echo(wrap_text(f"{finding or 'The network agrees with the best response to its learner on all'}.{advice}"))

    def _best_response(self, *, is_needed: bool) -> Any:
        """q(d|h) [N, K] on the predicted hypotheses. None if that needs a table which is gone, unless `is_needed`."""
        module = self.model.cpu()
        if isinstance(module, LexiconModule):
            return module.best_response()
        if not (module.channel.has_best_response or is_needed):
            return None
        try:
            self.stored.prepare_best_response(module)
        except InputError as error:
            if is_needed:
                raise
            echo(wrap_text(f"The network was not compared with the best response: {error}."))
            return None
        return best_response(module, self.datamodule.predicted_hypotheses())
