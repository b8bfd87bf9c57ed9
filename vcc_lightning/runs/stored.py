"""A stored run: its checkpoint, settings and summary, and the callback that records those settings."""

import os
from collections.abc import Mapping
from contextlib import redirect_stdout, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, cast

from lightning.pytorch import Callback, Trainer
from lightning.pytorch.cli import LightningArgumentParser

from vcc_lightning._utils.files import atomic_write
from vcc_lightning.callbacks.logging import RunLogger
from vcc_lightning.callbacks.summary import SUMMARY_FILE, Summary, read_summary
from vcc_lightning.errors import InputError
from vcc_lightning.modules.base import AgentsModule
from vcc_lightning.modules.communication import CommunicationModule
from vcc_lightning.modules.lexicon import LexiconModule
from vcc_lightning.modules.queries import has_best_response, solved_potentials
from vcc_lightning.runs.configs import CONFIG_FILE, differing_flags, flatten_settings, resolve_paths
from vcc_lightning.runs.tasks import TASKS
from vcc_lightning.storage.checkpoints import (
    BEST_CHECKPOINT,
    LAST_CHECKPOINT,
    checkpoint_path,
    is_on_lexicon,
    read_checkpoint,
    read_run,
)
from vcc_lightning.tables.reading import file_and_sheet


@dataclass(frozen=True)
class StoredRun:
    """A checkpoint that has been read, with the run's folder around it."""

    path: Path
    checkpoint: dict[str, Any]
    written_at: int  # the time of the file that was read

    @classmethod
    def open(cls, path: str | os.PathLike[str], *, to_resume: bool = False) -> "StoredRun":
        """Read the checkpoint at `path`. A run's folder gives the one that the run reports, or `to_resume` the last."""
        file = checkpoint_path(path)
        written_at = file.stat().st_mtime_ns if file.is_file() else 0
        return cls(*read_run(file if to_resume else path), written_at)

    def load_module(self) -> CommunicationModule | LexiconModule:
        """The trained module, on the CPU and in its own precision. The run's data are not needed."""
        module_class = LexiconModule if is_on_lexicon(self.checkpoint) else CommunicationModule
        return module_class.load_from_checkpoint(self.path, map_location="cpu")

    def load_datamodule(self) -> Any:
        """The run's DataModule, with its input read again."""
        parser = LightningArgumentParser()
        parser.add_lightning_class_args(TASKS[self.settings["task"]].datamodule, "data")
        data = parser.instantiate(parser.parse_object({"data": self.settings["data"]})).data
        data.trained_on = self.fingerprint
        data.serve(self.load_module())
        data.load(self.settings["seed_everything"])
        return data

    def prepare_best_response(self, module: CommunicationModule) -> None:
        """Give `module` the potentials that a checkpoint of format 1 lacks, from the run's own data."""
        if not has_best_response(module) and module.channel.has_best_response:
            with redirect_stdout(None):
                data = self.load_datamodule()
            data.require_same_input(self.data_state)
            module.potentials = solved_potentials(module, data)

    @property
    def folder(self) -> Path | None:
        """The run's folder, unless the checkpoint was moved out of it."""
        parent = self.path.resolve().parent
        has_files = any((parent.parent / name).is_file() for name in (CONFIG_FILE, SUMMARY_FILE))
        return parent.parent if parent.name == LAST_CHECKPOINT.parent.name and has_files else None

    @property
    def settings(self) -> dict[str, Any]:
        if "settings" not in self.checkpoint:
            raise InputError(
                f"{self.path} has no record of its data and settings, since vcc fit did not write it with its "
                "optimiser: open it with vcc.load, or start from it with --model.init_from"
            )
        settings = {key: value for key, value in self.checkpoint["settings"].items() if key != "format_version"}
        return resolve_paths(settings, self.folder or self.path.parent)

    @property
    def files(self) -> list[Path]:
        """The checkpoint, and the table that the run was trained on."""
        table = self.settings["data"].get("path")
        return [self.path, *([file_and_sheet(Path(table))[0]] if table else [])]

    @property
    def is_latest(self) -> bool:
        """Whether no later step is saved as last.ckpt in the run's folder, which a resume there would replace."""
        last = self.folder and self.folder / LAST_CHECKPOINT
        if not last or not last.is_file() or last.samefile(self.path):
            return True
        # A damaged last.ckpt is a reason to resume from a copy.
        with suppress(InputError):
            return read_checkpoint(last)["global_step"] <= self.step
        return True

    def copy_best_to(self, folder: Path) -> None:
        """Give the `folder` of a run that resumes this checkpoint the best checkpoint up to this step."""
        best = self.folder and self.folder / BEST_CHECKPOINT
        if best and best.is_file() and read_checkpoint(best)["global_step"] <= self.step:
            with atomic_write(folder / BEST_CHECKPOINT) as file:
                file.write(best.read_bytes())

    def require_unchanged(self) -> None:
        if self.path.stat().st_mtime_ns != self.written_at:
            raise InputError(f"another command has just written {self.path}: give this one again")

    @property
    def step(self) -> int:
        return self.checkpoint["global_step"]

    @property
    def summary(self) -> dict[str, Any] | None:
        path = self.folder and self.folder / SUMMARY_FILE
        if not path or not path.is_file():
            return None
        summary = read_summary(path)
        # A summary from another step describes other weights.
        step = summary["steps"] if summary.get("best_step") is None else summary["best_step"]
        return summary if step == self.step else None

    @property
    def data_state(self) -> dict[str, Any]:
        # Lightning files a DataModule's state under its class's name.
        return self.checkpoint[TASKS[self.settings["task"]].datamodule.__name__]

    @property
    def fingerprint(self) -> str | None:
        """The checksum of the table that the run was trained on."""
        return self.data_state["fingerprint"]

    def require_same(self, settings: dict[str, Any], keys: tuple[str, ...]) -> None:
        """Refuse `settings` that differ from the checkpoint's at or under any of the dotted `keys`."""
        stored, given = flatten_settings(self.settings), flatten_settings(settings)
        for key in differing_flags(stored, given):
            if not key.startswith(("model.stop_early", "model.compile")) and any(
                f"{key}.".startswith(f"{held}.") for held in keys
            ):
                raise InputError(
                    f"{key} is {_shown(given.get(key))}, but {self.path} was trained with {_shown(stored.get(key))}"
                )


def _shown(value: Any) -> str:
    return "the default" if value is None else str(value)


class RunRecord(Callback):
    """Puts the settings into checkpoints, and with the final scores on TensorBoard's HParams page.

    It must come after `summary` among the callbacks. `tags` are more columns for that page.
    """

    settings: dict[str, Any]  # as config.yaml has them

    def __init__(self, summary: Summary, tags: Mapping[str, Any]) -> None:
        self._summary, self._tags = summary, tags

    def on_save_checkpoint(self, trainer: Trainer, module: AgentsModule, checkpoint: dict[str, Any]) -> None:
        checkpoint["settings"] = self.settings

    def on_fit_end(self, trainer: Trainer, module: AgentsModule) -> None:
        summary = cast(dict[str, Any], self._summary.values)
        shown = {**self._tags, "name": self.settings["name"], "seed": summary["seed"], "steps": summary["steps"]}
        for flag, value in flatten_settings(self.settings).items():
            if flag.startswith(("model.", "data.")) and "_prior." not in flag and _fits_a_cell(value):
                shown[flag.removeprefix("model.")] = value
        shown |= module.objective.as_dict()
        # TensorBoard sorts its groups by name, and these single points belong after the curves.
        scores = {name: value for name, value in summary.items() if isinstance(value, float) and name not in shown}
        metrics = {f"verdict/{name}": value for name, value in scores.items()}
        for logger in trainer.loggers:
            if isinstance(logger, RunLogger):
                logger.log_verdict(shown, metrics, summary["notes"], trainer.global_step)
            else:
                logger.log_hyperparams(shown)
                logger.log_metrics(metrics, trainer.global_step)


def _fits_a_cell(value: Any) -> bool:
    is_matrix = isinstance(value, list) and any(isinstance(item, list) for item in value)
    return value is not None and not is_matrix
