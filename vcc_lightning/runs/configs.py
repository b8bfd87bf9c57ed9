"""Reading what --config names: a preset, or a YAML file."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import yaml
from jsonargparse import get_loader

from vcc_lightning.errors import InputError
from vcc_lightning.files import FORMAT_VERSION, require_known_format
from vcc_lightning.shipped import presets, sweeps
from vcc_lightning.tables.numbers import read_numbers

DEFAULT_PRESET = "gaussian5"
PRIORS = ("data_prior", "hypothesis_prior")


def read_config(name: str, folder: Path = Path()) -> dict[str, Any]:
    """A config's settings. A file of that name in `folder` comes before a preset."""
    path = folder / Path(name).expanduser()
    if not path.is_file():
        known = presets()
        if name in sweeps():
            raise InputError(f"{name!r} is a sweep: run vcc sweep --config {name}")
        if name not in known:
            raise InputError(f"{name!r} is neither a file nor a preset. The presets are {', '.join(known)}")
        path = known[name]
    with reading_yaml(path):
        return settings_in(path.read_text(encoding="utf-8-sig"), path)


def settings_in(text: str, path: Path) -> dict[str, Any]:
    """`text` is all or part of the file at `path`."""
    # This loader reads 5e-4 as a number, which PyYAML's does not.
    settings = get_loader("yaml")(text) or {}
    if not isinstance(settings, dict):
        raise InputError(f"{path} must hold settings, such as 'model: {{epsilon: 0.5}}'")
    if "grid" in settings:
        raise InputError(f"{path} is a sweep: run it with vcc sweep")
    require_known_format(settings.pop("format_version", FORMAT_VERSION), path)
    _keep_labels_as_text(settings, text)
    return anchored(settings, path.parent)


@contextmanager
def reading_yaml(path: Path) -> Iterator[None]:
    try:
        yield
    except InputError:
        raise
    except yaml.MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        raise InputError(f"{path}{line} is not valid YAML: {error.problem}") from error
    except (OSError, ValueError, yaml.YAMLError) as error:
        raise InputError(f"cannot read {path}: {error}") from error


def anchored(settings: dict[str, Any], folder: Path) -> dict[str, Any]:
    """`settings`, with relative paths taken to start at `folder`. A prior in a file or in text becomes its numbers."""
    data, model = settings.get("data"), settings.get("model")
    if isinstance(data, dict) and isinstance(data.get("path"), str):
        settings = settings | {"data": data | {"path": str((folder / Path(data["path"]).expanduser()).resolve())}}
    if isinstance(model, dict):
        texts = {name: model[name] for name in PRIORS if isinstance(model.get(name), str)}
        priors = {name: read_numbers(f"model.{name}", text, folder) for name, text in texts.items()}
        settings = settings | {"model": model | priors}
        if isinstance(model.get("init_from"), str):
            settings["model"]["init_from"] = str((folder / Path(model["init_from"]).expanduser()).resolve())
    return settings


def by_flag(settings: dict[str, Any], prefix: str = "") -> dict[str, Any]:
    """Nested settings under their flags' names, such as model.teacher.width."""
    flat: dict[str, Any] = {}
    for name, value in settings.items():
        if isinstance(value, dict):
            flat |= by_flag(value, prefix if name == "init_args" else f"{prefix}{name}.")
        else:
            flat[prefix + name] = value
    return flat


def differing(one: dict[str, Any], other: dict[str, Any]) -> list[str]:
    """The flags on which two sets of settings disagree. One that is absent counts as unset."""
    return [flag for flag in {**one, **other} if one.get(flag) != other.get(flag)]


def column_names(flag: str, text: str) -> list[str] | None:
    """A list of columns as text, where YAML would read NO as false and 007 as 7."""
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
    for name in ("columns", "long"):
        if isinstance(data, dict) and isinstance(data.get(name), list):
            data[name] = as_text["data"].get(name, data[name])
    for name in PRIORS:
        if isinstance(model, dict) and isinstance(model.get(name), dict):
            # YAML would even merge the keys 1 and true, so the numbers come from the text too.
            written = as_text["model"].get(name, model[name]).items()
            model[name] = {label: get_loader("yaml")(str(number)) for label, number in written}
