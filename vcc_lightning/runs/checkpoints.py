"""Reading a checkpoint, and holding a command to the settings that it was trained with."""

import zipfile
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from vcc_lightning.callbacks.summary import SUMMARY_FILE, read_summary
from vcc_lightning.errors import InputError
from vcc_lightning.files import FORMAT_VERSION, require_known_format
from vcc_lightning.runs.configs import anchored, by_flag, differing
from vcc_lightning.runs.folder import CONFIG_FILE, LAST_CHECKPOINT
from vcc_lightning.runs.tasks import TASKS

_ENTRIES = ("state_dict", "global_step")


def checkpoint_label(settings: dict[str, Any], names: dict[str, Any]) -> dict[str, Any]:
    """What a checkpoint holds besides Lightning's own entries. Plain values, for `weights_only` loading."""
    return {"format_version": FORMAT_VERSION, "settings": settings, **names}


@dataclass(frozen=True)
class StoredRun:
    path: Path
    checkpoint: dict[str, Any]

    @classmethod
    def open(cls, path: str | Path) -> "StoredRun":
        """`path` is a checkpoint or a run's folder."""
        path = Path(path).expanduser()
        path = path / LAST_CHECKPOINT if path.is_dir() else path
        if not path.is_file():
            raise InputError(f"there is no checkpoint {path}")
        try:
            checkpoint = _load_intact(path)
        except Exception as error:  # A damaged file fails in any of a dozen ways.
            raise InputError(f"cannot read {path}: it is damaged, or not a vcc_lightning checkpoint") from error
        if not isinstance(checkpoint, dict) or not {"format_version", "settings"} <= checkpoint.keys():
            raise InputError(f"{path} is not a vcc_lightning checkpoint")
        require_known_format(checkpoint["format_version"], path)
        if missing := [entry for entry in _ENTRIES if entry not in checkpoint]:
            raise InputError(f"{path} is not a whole vcc_lightning checkpoint: it has no {missing[0]}")
        return cls(path, checkpoint)

    @property
    def folder(self) -> Path | None:
        """The run's folder, unless the checkpoint was moved out of it."""
        parent = self.path.resolve().parent
        in_run = parent.name == LAST_CHECKPOINT.parent.name and (parent.parent / CONFIG_FILE).is_file()
        return parent.parent if in_run else None

    @property
    def settings(self) -> dict[str, Any]:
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
    def fingerprint(self) -> str | None:
        """That of the table that it was trained on."""
        # Lightning files a data module's state under its class's name.
        name = TASKS[self.checkpoint["settings"]["task"]].datamodule.__name__
        return self.checkpoint.get(name, {}).get("fingerprint")

    def require_same(self, settings: dict[str, Any], keys: tuple[str, ...]) -> None:
        """Refuse `settings` that differ from the checkpoint's at or under any of the dotted `keys`."""
        stored, given = by_flag(self.settings), by_flag(settings)
        for key in differing(stored, given):
            if any(f"{key}.".startswith(f"{held}.") for held in keys):
                raise InputError(
                    f"{key} is {_shown(given.get(key))}, but {self.path} was trained with {_shown(stored.get(key))}"
                )


def _load_intact(path: Path) -> Any:
    """torch.load does not look at the archive's checksums, and would take changed bytes for weights."""
    with path.open("rb") as file:
        if damaged := zipfile.ZipFile(file).testzip():
            raise zipfile.BadZipFile(f"wrong checksum in {damaged}")
        file.seek(0)
        return torch.load(file, map_location="cpu", weights_only=True)


def _shown(value: Any) -> str:
    return "the default" if value is None else str(value)
