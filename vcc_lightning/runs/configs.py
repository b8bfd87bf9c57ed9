"""Configs: reading a preset or a YAML file, and writing the config.yaml that repeats a run in its folder."""

import inspect
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import yaml
from jsonargparse import get_loader
from lightning.pytorch import Trainer

from vcc_lightning._utils.files import (
    FORMAT_VERSION,
    atomic_write,
    is_url,
    preset_files,
    require_known_format,
    sweep_files,
)
from vcc_lightning.callbacks.checkpointing import CHECKPOINT_EVERY
from vcc_lightning.errors import InputError
from vcc_lightning.storage.descriptions import read_prior, require_expected_classes
from vcc_lightning.storage.migrations import upgrade_settings

DEFAULT_PRESET = "gaussian5"
PRIORS = ("data_prior", "hypothesis_prior")
CONFIG_FILE = "config.yaml"
# What a run had for settings that did not exist when it was stored. Any other was unset.
_EARLIER_VALUES = {
    "model.channel.learn_prior": False,
    "model.likelihood": "gaussian",
    "model.estimator": "auto",
    "model.warm_start_ready": False,
    "model.compile": False,
}
# An earlier run, or one that leaves them open, goes with any value of these.
_OPEN_IF_UNSET = ("model.skip_connection", "model.stop_early")


class Preset(dict[str, Any]):
    """The settings of a config that ships with the package."""


def read_config(name: str, folder: Path = Path()) -> dict[str, Any]:
    """The settings of the config called `name`. A file of that name in `folder` comes before a preset."""
    path = folder / Path(name).expanduser()
    if is_preset := not path.is_file():
        known = preset_files()
        if name in sweep_files():
            raise InputError(f"{name!r} is a sweep: run vcc sweep --config {name}")
        if name not in known:
            raise InputError(f"{name!r} is neither a file nor a preset. The presets are {', '.join(known)}")
        path = known[name]
    with reading_yaml(path):
        settings = parse_settings(path.read_text(encoding="utf-8-sig"), path)
    return Preset(settings) if is_preset else settings


def parse_settings(text: str, path: Path) -> dict[str, Any]:
    """The settings in the YAML `text`, which is all or part of the file at `path`."""
    # This loader reads 5e-4 as a number, which PyYAML's does not.
    settings = get_loader("yaml")(text) or {}
    if not isinstance(settings, dict):
        raise InputError(f"{path} must hold settings, such as 'model: {{epsilon: 0.5}}'")
    if "grid" in settings:
        raise InputError(f"{path} is a sweep: run it with vcc sweep")
    if "format_version" in settings:
        require_known_format(settings.pop("format_version"), path)
        upgrade_settings(settings)
    require_expected_classes(settings, str(path))
    _keep_labels_as_text(settings, text)
    return resolve_paths(settings, path.parent)


@contextmanager
def reading_yaml(path: Path) -> Iterator[None]:
    """Turn any error in reading the YAML file at `path` into one line."""
    try:
        yield
    except InputError:
        raise
    except yaml.MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        raise InputError(f"{path}{line} is not valid YAML: {error.problem}") from error
    except (OSError, ValueError, yaml.YAMLError) as error:
        raise InputError(f"cannot read {path}: {error}") from error


def resolve_paths(settings: dict[str, Any], folder: Path) -> dict[str, Any]:
    """`settings`, with relative paths taken to start at `folder`. A prior in a file or in text becomes its numbers."""
    data, model = settings.get("data"), settings.get("model")
    if isinstance(data, dict) and isinstance(data.get("path"), str):
        settings = settings | {"data": data | {"path": str((folder / Path(data["path"]).expanduser()).resolve())}}
    if isinstance(model, dict):
        texts = {name: model[name] for name in PRIORS if isinstance(model.get(name), str)}
        priors = {name: read_prior(f"model.{name}", text, folder) for name, text in texts.items()}
        settings = settings | {"model": model | priors}
        if isinstance(model.get("init_from"), str):
            settings["model"]["init_from"] = str((folder / Path(model["init_from"]).expanduser()).resolve())
    return settings


def flatten_settings(settings: dict[str, Any], prefix: str = "") -> dict[str, Any]:
    """Nested settings under their flags' names, such as model.teacher.width."""
    flat: dict[str, Any] = {}
    for name, value in settings.items():
        if isinstance(value, dict):
            flat |= flatten_settings(value, prefix if name == "init_args" else f"{prefix}{name}.")
        else:
            flat[prefix + name] = value
    return flat


def differing_flags(one: dict[str, Any], other: dict[str, Any]) -> list[str]:
    """The flags on which two sets of settings disagree. One that is absent counts as unset."""
    # A config cannot hold the ready modules on which an unset `standardise` differs from true.
    one, other = (
        _EARLIER_VALUES | own | {"model.standardise": own.get("model.standardise") is not False} for own in (one, other)
    )
    flags = (flag for flag in {**one, **other} if one.get(flag) != other.get(flag))
    return [flag for flag in flags if flag not in _OPEN_IF_UNSET or None not in (one.get(flag), other.get(flag))]


def column_names(flag: str, text: str) -> list[str] | None:
    """Parse a list of column names as text. YAML would read NO as false, and 007 as 7."""
    if text == "null":
        return None
    try:
        names = yaml.load(text if text.lstrip().startswith("[") else f"[{text}]", yaml.BaseLoader)
    except yaml.YAMLError:
        names = [None]
    if not all(isinstance(name, str) for name in names):
        raise InputError(f"{flag} must be a list such as '[length, \"mass [g]\"]'; got {text}")
    return list(names)


def _keep_labels_as_text(settings: dict[str, Any], text: str) -> None:
    as_text = yaml.load(text, yaml.BaseLoader)
    if settings.get("name") is not None:
        settings["name"] = as_text.get("name", settings["name"])
    data, model = settings.get("data"), settings.get("model")
    for name in ("columns", "long", "datum_columns", "attribute_columns"):
        if isinstance(data, dict) and isinstance(data.get(name), list):
            data[name] = as_text["data"].get(name, data[name])
    for name in PRIORS:
        if isinstance(model, dict) and isinstance(model.get(name), dict):
            # YAML would even merge the keys 1 and true, so the numbers come from the text too.
            written = as_text["model"].get(name, model[name]).items()
            model[name] = {label: get_loader("yaml")(str(number)) for label, number in written}


def runs_folder(settings: dict[str, Any]) -> Path:
    """`<root>/<name>`, which holds the versions of a run."""
    name, root = Path(settings["name"]), settings["trainer"].get("default_root_dir", "logs")
    if name.is_absolute() or ".." in name.parts or not name.parts:
        raise InputError(f"name is the run's folder under the root, and cannot be {settings['name']!r}")
    return Path(root) / name


def new_folder(settings: dict[str, Any]) -> Path:
    """Make `<root>/<name>/version_N`, after the highest N so far."""
    parent = runs_folder(settings)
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
    """The folders `version_N` in `parent`, by N."""
    matches = ((re.fullmatch(r"version_(\d+)", path.name), path) for path in parent.glob("version_*"))
    return {int(match[1]): path for match, path in matches if match}


def run_settings(parsed: dict[str, Any]) -> dict[str, Any]:
    """What config.yaml keeps of the `parsed` settings: all but the Trainer's defaults."""
    defaults = inspect.signature(Trainer).parameters
    trainer = {name: value for name, value in parsed["trainer"].items() if value != defaults[name].default}
    if is_url(root := trainer.get("default_root_dir")):
        raise InputError(f"trainer.default_root_dir must be a local folder, since a run locks it; got {root}")
    if "default_root_dir" in trainer:
        trainer["default_root_dir"] = str(Path(trainer["default_root_dir"]).expanduser().resolve())
    kept = {name: parsed[name] for name in ("task", "name", "seed_everything", "model", "data")}
    if parsed["checkpoint_every"] != CHECKPOINT_EVERY:
        kept["checkpoint_every"] = parsed["checkpoint_every"]
    return {"format_version": FORMAT_VERSION, **kept, "trainer": trainer}


def with_relative_table(settings: dict[str, Any], folder: Path) -> dict[str, Any]:
    """`settings` with data.path relative if the table is in `folder`, so that the folder can move."""
    if settings["data"].get("path") is None:
        return settings
    path = Path(settings["data"]["path"]).resolve()
    if path.is_relative_to(folder.resolve()):
        path = path.relative_to(folder.resolve())
    return settings | {"data": settings["data"] | {"path": str(path)}}


def write_config(settings: dict[str, Any], folder: Path) -> None:
    with atomic_write(folder / CONFIG_FILE) as file:
        file.write(as_yaml(settings).encode())


def as_yaml(settings: dict[str, Any]) -> str:
    return yaml.dump(settings, Dumper=_Dumper, sort_keys=False, allow_unicode=True)


class _Dumper(yaml.SafeDumper):
    """Writes a vector on one line, and quotes text such as 5e-4, which jsonargparse would read as a number."""

    def ignore_aliases(self, data: Any) -> bool:
        return True

    def represent_sequence(self, tag: str, sequence: Any, flow_style: bool | None = None) -> yaml.SequenceNode:
        return super().represent_sequence(tag, sequence, not any(isinstance(item, list | dict) for item in sequence))


_Dumper.add_representer(Preset, yaml.SafeDumper.represent_dict)
_Dumper.add_implicit_resolver("tag:yaml.org,2002:float", re.compile(r"[-+]?[\d.]+[eE][-+]?\d+$"), list("-+.0123456789"))
