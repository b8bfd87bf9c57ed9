"""A checkpoint with its run's folder and settings, and holding a command to those that it was trained with."""

import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from vcc_lightning.callbacks.summary import SUMMARY_FILE, read_summary
from vcc_lightning.checkpoints import LAST_CHECKPOINT, checkpoint_path, is_on_lexicon, read_checkpoint
from vcc_lightning.errors import InputError
from vcc_lightning.modules.communication import CommunicationModule
from vcc_lightning.modules.lexicon import LexiconModule
from vcc_lightning.runs.configs import anchored, by_flag, differing
from vcc_lightning.runs.folder import CONFIG_FILE
from vcc_lightning.runs.tasks import TASKS


@dataclass(frozen=True)
class StoredRun:
    path: Path
    checkpoint: dict[str, Any]

    @classmethod
    def open(cls, path: str | os.PathLike[str]) -> "StoredRun":
        """`path` is a checkpoint or a run's folder."""
        file = checkpoint_path(path)
        return cls(file, read_checkpoint(file))

    def load_module(self) -> Any:
        """On the CPU and in its own precision. The run's data are not needed."""
        module_class = LexiconModule if is_on_lexicon(self.checkpoint) else CommunicationModule
        return module_class.load_from_checkpoint(self.path, map_location="cpu")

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
        return anchored(settings, self.folder or self.path.parent)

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
        return summary if summary["steps"] == self.step else None

    @property
    def data_state(self) -> dict[str, Any]:
        # Lightning files a DataModule's state under its class's name.
        return self.checkpoint[TASKS[self.settings["task"]].datamodule.__name__]

    @property
    def fingerprint(self) -> str | None:
        """That of the table that it was trained on."""
        return self.data_state["fingerprint"]

    def require_same(self, settings: dict[str, Any], keys: tuple[str, ...]) -> None:
        """Refuse `settings` that differ from the checkpoint's at or under any of the dotted `keys`."""
        stored, given = by_flag(self.settings), by_flag(settings)
        for key in differing(stored, given):
            if any(f"{key}.".startswith(f"{held}.") for held in keys):
                raise InputError(
                    f"{key} is {_shown(given.get(key))}, but {self.path} was trained with {_shown(stored.get(key))}"
                )


def _shown(value: Any) -> str:
    return "the default" if value is None else str(value)
