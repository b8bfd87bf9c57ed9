"""What a checkpoint holds: reading and upgrading it, and hyperparameters as plain values that it can store."""

import inspect
import os
import pickle
import sys
import zipfile
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from copy import deepcopy
from functools import partial
from importlib import import_module
from pathlib import Path
from typing import Any

import pandas as pd
import torch
from jsonargparse import ArgumentError, ArgumentParser
from lightning.pytorch.utilities import rank_zero_only
from torch import Tensor

from vcc_lightning._utils.files import require_known_format
from vcc_lightning._utils.recorded import RecordsArguments
from vcc_lightning._utils.terminal import echo
from vcc_lightning.channels.flags import channel_from_flags
from vcc_lightning.errors import InputError, require_distinct
from vcc_lightning.tables.lexicon import read_numbers

# A change to what a checkpoint holds needs a new number, and a step in `upgrade`.
CHECKPOINT_FORMAT = 3
LAST_CHECKPOINT = Path("checkpoints/last.ckpt")
_RENAMED_IN_FORMAT_2 = {
    "pair.units.": "channel.standardizer.",
    "pair.": "channel.",
    "recipe.guide.": "recipe.exact_teacher.",
}
_COMPILED = "_orig_mod."
_DATAMODULES = {"mixture": "MixtureDataModule", "points": "PointsDataModule", "lexicon": "LexiconDataModule"}


def checkpoint_path(path: str | os.PathLike[str]) -> Path:
    """The checkpoint's file, where `path` is that file or a run's folder."""
    path = Path(path).expanduser()
    return path / LAST_CHECKPOINT if path.is_dir() else path


def read_checkpoint(path: Path, *, weights_only: bool = True) -> dict[str, Any]:
    """The checkpoint in the file at `path`, on the CPU and in the present format."""
    if not path.is_file():
        raise InputError(f"there is no checkpoint {path}")
    try:
        checkpoint = _load_intact(path, weights_only)
    except pickle.UnpicklingError as error:
        raise InputError(
            f"cannot read {path}: it holds Python objects, which could run code. "
            "If you trust it, use load_from_checkpoint with weights_only=False"
        ) from error
    except Exception as error:  # A damaged file fails in any of a dozen ways.
        raise InputError(f"cannot read {path}: it is damaged, or not a vcc_lightning checkpoint") from error
    upgrade(checkpoint, path)
    return checkpoint


def upgrade(checkpoint: Any, source: Path | str) -> None:
    """Check `checkpoint`, and bring it to the present format in place. `source` names it in errors."""
    if not isinstance(checkpoint, dict) or "format_version" not in checkpoint:
        raise InputError(f"{source} is not a vcc_lightning checkpoint")
    require_known_format(checkpoint["format_version"], source, CHECKPOINT_FORMAT)
    is_first = checkpoint["format_version"] == 1
    for entry in ("state_dict", "global_step", "settings" if is_first else "hyper_parameters"):
        if entry not in checkpoint:
            raise InputError(f"{source} is not a whole vcc_lightning checkpoint: it has no {entry}")
    if is_first:
        _from_format_1(checkpoint)
    if checkpoint["format_version"] == 2:
        _from_format_2(checkpoint)


def is_on_lexicon(checkpoint: Mapping[str, Any]) -> bool:
    return "ensemble.support" in checkpoint["state_dict"]


def require_same_shapes(saved: Mapping[str, Any], own: Mapping[str, Any], source: Path | str) -> None:
    """Refuse the state dictionary `saved` unless it has the entries and the shapes of `own`."""
    for name in {**own, **saved}:
        theirs, ours = (_shape_text(state, name) for state in (saved, own))
        if theirs != ours:
            raise InputError(
                f"{source} holds agents of another shape: {name.partition('.')[2]} is {theirs} there and {ours} here. "
                "Give the data, the vocabulary and the networks that it was trained with"
            )


def _shape_text(state: Mapping[str, Any], name: str) -> str:
    if name not in state:
        return "absent"
    return str(list(state[name].shape)) if isinstance(state[name], Tensor) else "present"


def _from_format_1(checkpoint: dict[str, Any]) -> None:
    """Upgrade from format 1, which had the run's settings, no hyperparameters, and other names for some weights."""
    settings, state = checkpoint["settings"], checkpoint["state_dict"]
    for old, new in _RENAMED_IN_FORMAT_2.items():
        state = {new + name.removeprefix(old) if name.startswith(old) else name: value for name, value in state.items()}
    checkpoint["state_dict"] = state
    weights = {name: settings["model"][name] for name in ("epsilon", "delta")}
    checkpoint |= {"format_version": 2, "hyper_parameters": dict(settings["model"]), "initial_objective": weights}
    data = checkpoint.setdefault(_DATAMODULES[settings["task"]], {"fingerprint": None})
    data["seed"] = settings["seed_everything"]
    if not is_on_lexicon(checkpoint):
        checkpoint["hyper_parameters"]["hypothesis_shape"] = [len(checkpoint["coordinates"])]
        if "recipe._extra_state" in state:
            state["recipe._extra_state"]["exact_teacher"] = weights
        return
    checkpoint |= {"starts_from_lexicon": True, "kept_objective": True}
    data |= {"labels": checkpoint["labels"], "noise_scales": settings["data"]["noise_scales"] or []}
    if "loops" in checkpoint:
        # Lightning counts the steps of manual optimisation, which this was, in another place.
        loop = checkpoint["loops"]["fit_loop"]
        steps = loop["epoch_loop.manual_optimization.optim_step_progress"]
        loop["epoch_loop.automatic_optimization.optim_progress"]["optimizer"]["step"] = steps


def _from_format_2(checkpoint: dict[str, Any]) -> None:
    """Upgrade from format 2, which did not say what the weights mean, and kept attributes' values apart."""
    checkpoint["format_version"], settings = 3, checkpoint["hyper_parameters"]
    if not is_on_lexicon(checkpoint):
        likelihood = settings.get("likelihood", "gaussian")
        family = settings.get("covariance", "diagonal") if likelihood == "gaussian" else likelihood
        checkpoint["meaning"] = {
            "channel": channel_from_flags(settings).meaning,
            "likelihood": likelihood,
            "family": family,
        }
        if values := checkpoint.get("attribute_values"):
            settings["attribute_values"] = values


def with_own_names(saved: Mapping[str, Any], own: Mapping[str, Any]) -> dict[str, Any]:
    """The state dictionary `saved` under the names of `own`, which differ where only one side has a compiled agent."""
    names = {name.replace(_COMPILED, ""): name for name in own}
    return {names.get(plain := name.replace(_COMPILED, ""), plain): value for name, value in saved.items()}


def _load_intact(path: Path, weights_only: bool) -> Any:
    """`torch.load`, after checking the archive's checksums. Torch would take changed bytes for weights."""
    with path.open("rb") as file:
        if damaged := zipfile.ZipFile(file).testzip():
            raise zipfile.BadZipFile(f"wrong checksum in {damaged}")
        file.seek(0)
        return torch.load(file, map_location="cpu", weights_only=weights_only)


def to_plain(value: Any, key: str) -> Any:
    """`value` as YAML can hold it. A class, or a `partial` of one, becomes a description. `key` names it in errors."""
    if isinstance(value, Mapping):
        return {str(name): to_plain(item, f"{key}.{name}") for name, item in value.items()}
    if isinstance(value, list | tuple | range):
        return [to_plain(item, key) for item in value]
    if isinstance(value, type):
        return _class_path(value, key)
    if isinstance(value, partial) and isinstance(value.func, type) and not value.args:
        return {"class_path": _class_path(value.func, key), "init_args": to_plain(value.keywords, key)}
    if isinstance(value, RecordsArguments):
        return {"class_path": _class_path(type(value), key), "init_args": to_plain(value.init_args, key)}
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if hasattr(value, "tolist"):
        return to_plain(value.tolist(), key)
    if value is None or isinstance(value, str | int | float):
        return value
    raise InputError(
        f"{key} cannot be a {type(value).__name__} object, which config.yaml could not repeat: "
        "give {'class_path': TheClass, 'init_args': {...}}"
    )


def to_plain_prior(prior: Any, key: str) -> Any:
    """A lexicon's prior as a list or a dict. A Series keeps its labels unless they are its default numbering."""
    if isinstance(prior, pd.Series) and not isinstance(prior.index, pd.RangeIndex):
        require_distinct(key, list(prior.index))
        prior = prior.to_dict()
    prior = to_plain(prior, key)
    return read_prior(key, prior) if isinstance(prior, str) else prior


def read_prior(key: str, text: str, folder: Path = Path()) -> list[float] | dict[str, float]:
    """The numbers that `text` gives or names. The line on a file goes to standard error, to spare --print_config."""
    return read_numbers(key, text, rank_zero_only(partial(echo, file=sys.stderr)), folder)


def describe_factory(factory: Any, base: type) -> dict[str, Any] | None:
    """`{"class_path": ..., "init_args": ...}` for a subclass of `base`. None for a lambda, an object and the like."""
    cls = factory.func if isinstance(factory, partial) else factory
    if not isinstance(factory, str | Mapping) and not (isinstance(cls, type) and issubclass(cls, base)):
        return None
    try:
        described = to_plain(factory, base.__name__)
    except InputError:
        return None
    return described if isinstance(described, dict) else {"class_path": described}


def same_description(one: Mapping[str, Any], other: Mapping[str, Any]) -> bool:
    """Whether two descriptions name one class with the same arguments. One that is left out has its default."""
    module, _, name = one["class_path"].rpartition(".")
    if name != other["class_path"].rpartition(".")[2]:
        return False
    defaults = {}
    for argument in inspect.signature(getattr(import_module(module), name)).parameters.values():
        with suppress(InputError):
            defaults[argument.name] = to_plain(argument.default, name)
    ours, theirs = (defaults | own.get("init_args", {}) for own in (one, other))
    return all(ours[key] == theirs[key] for key in ours.keys() & theirs.keys())


def make_factory(given: Any, kind: Any, name: str) -> Callable[..., Any]:
    """`given` if it is callable, or else the factory that this description stands for. `kind` is its annotation."""
    if callable(given):
        return given

    def takes(factory: Any) -> None: ...

    takes.__annotations__["factory"] = kind
    parser = ArgumentParser(exit_on_error=False)
    parser.add_function_arguments(takes, fail_untyped=False)
    with _describing(name, given):
        return parser.instantiate(parser.parse_object({"factory": given})).factory


def make_instance(given: Any, base: type, name: str) -> Any:
    """A copy of `given` if it is an instance of `base`, or else the instance that this description stands for."""
    if isinstance(given, base):
        return deepcopy(given)
    parser = ArgumentParser(exit_on_error=False)
    parser.add_argument("--instance", type=base)
    with _describing(name, given):
        return parser.instantiate(parser.parse_object({"instance": given})).instance


@contextmanager
def _describing(name: str, given: Any) -> Iterator[None]:
    """Turn a parser's error about the description `given` into one line."""
    try:
        yield
    except ArgumentError as error:
        cause = str(error).strip().splitlines()[-1].strip(" -")
        raise InputError(f"cannot make the {name} from {given}: {cause}") from error


def _class_path(cls: type, key: str) -> str:
    """The shortest import path of `cls`. That is the public one, so files can move inside a package."""
    parts = cls.__module__.split(".")
    for module in (".".join(parts[:end]) for end in range(1, len(parts) + 1)):
        if getattr(sys.modules.get(module), cls.__name__, None) is cls:
            return f"{module}.{cls.__name__}"
    raise InputError(f"{key} is {cls.__qualname__}, which cannot be imported: define it at the top of a module")
