"""A run's folder, and the config.yaml in it that repeats the run."""

import inspect
import re
from contextlib import suppress
from pathlib import Path
from typing import Any

import yaml
from lightning.pytorch import Trainer

from vcc_lightning.callbacks.checkpointing import CHECKPOINT_EVERY
from vcc_lightning.errors import InputError
from vcc_lightning.files import FORMAT_VERSION, replacing

CONFIG_FILE = "config.yaml"
TABLE_FILE = "table.csv"


def new_folder(settings: dict[str, Any]) -> Path:
    """Make `<root>/<name>/version_N`, after the highest N so far."""
    name = Path(settings["name"])
    if name.is_absolute() or ".." in name.parts or not name.parts:
        raise InputError(f"name is the run's folder under the root, and cannot be {settings['name']!r}")
    parent = Path(settings["trainer"].get("default_root_dir", "logs")) / name
    try:
        parent.mkdir(parents=True, exist_ok=True)
        version = max(versions(parent), default=-1) + 1
        while True:
            folder = parent / f"version_{version}"
            # Another run may take the same number at the same moment.
            with suppress(FileExistsError):
                folder.mkdir()
                return folder
            version += 1
    except OSError as error:
        raise InputError(
            f"cannot make a folder in {parent}: {error.strerror}. Set --trainer.default_root_dir"
        ) from error


def versions(parent: Path) -> dict[int, Path]:
    """The runs of one name, by their number."""
    matches = ((re.fullmatch(r"version_(\d+)", path.name), path) for path in parent.glob("version_*"))
    return {int(match[1]): path for match, path in matches if match}


def run_settings(parsed: dict[str, Any]) -> dict[str, Any]:
    """The settings to keep, out of all that the parser knows."""
    defaults = inspect.signature(Trainer).parameters
    trainer = {name: value for name, value in parsed["trainer"].items() if value != defaults[name].default}
    if "default_root_dir" in trainer:
        trainer["default_root_dir"] = str(Path(trainer["default_root_dir"]).expanduser().resolve())
    kept = {name: parsed[name] for name in ("task", "name", "seed_everything", "model", "data")}
    if parsed["checkpoint_every"] != CHECKPOINT_EVERY:
        kept["checkpoint_every"] = parsed["checkpoint_every"]
    return {"format_version": FORMAT_VERSION, **kept, "trainer": trainer}


def portable(settings: dict[str, Any], folder: Path) -> dict[str, Any]:
    """`settings` with data.path relative if the table is in `folder`, so that the folder can move."""
    if settings["data"].get("path") is None:
        return settings
    path = Path(settings["data"]["path"]).resolve()
    if path.is_relative_to(folder.resolve()):
        path = path.relative_to(folder.resolve())
    return settings | {"data": settings["data"] | {"path": str(path)}}


def write_config(settings: dict[str, Any], folder: Path) -> None:
    with replacing(folder / CONFIG_FILE) as file:
        file.write(as_yaml(settings).encode())


def as_yaml(settings: dict[str, Any]) -> str:
    return yaml.dump(settings, Dumper=_Dumper, sort_keys=False, allow_unicode=True)


class _Dumper(yaml.SafeDumper):
    """Writes a vector on one line, and quotes text such as 5e-4, which jsonargparse would read as a number."""

    def ignore_aliases(self, data: Any) -> bool:
        return True

    def represent_sequence(self, tag: str, sequence: Any, flow_style: bool | None = None) -> yaml.SequenceNode:
        return super().represent_sequence(tag, sequence, not any(isinstance(item, list | dict) for item in sequence))


_Dumper.add_implicit_resolver("tag:yaml.org,2002:float", re.compile(r"[-+]?[\d.]+[eE][-+]?\d+$"), list("-+.0123456789"))
