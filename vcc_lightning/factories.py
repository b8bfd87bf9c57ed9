"""Settings as plain values, which YAML and `weights_only` loading can hold, and classes from their descriptions."""

import inspect
import os
import sys
from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import partial
from importlib import import_module
from typing import Any

import pandas as pd
from jsonargparse import ArgumentError, ArgumentParser

from vcc_lightning.errors import InputError, require_distinct
from vcc_lightning.tables.numbers import read_numbers


def plain(value: Any, key: str) -> Any:
    """`value` as YAML can hold it. A class, or a `partial` of one, becomes a description. `key` names it in errors."""
    if isinstance(value, Mapping):
        return {str(name): plain(item, f"{key}.{name}") for name, item in value.items()}
    if isinstance(value, list | tuple | range):
        return [plain(item, key) for item in value]
    if isinstance(value, type):
        return _class_path(value, key)
    if isinstance(value, partial) and isinstance(value.func, type) and not value.args:
        return {"class_path": _class_path(value.func, key), "init_args": plain(value.keywords, key)}
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if hasattr(value, "tolist"):
        return plain(value.tolist(), key)
    if value is None or isinstance(value, str | int | float):
        return value
    raise InputError(
        f"{key} cannot be a {type(value).__name__} object, which config.yaml could not repeat: "
        "give {'class_path': TheClass, 'init_args': {...}}"
    )


def plain_prior(prior: Any, key: str) -> Any:
    """A lexicon's prior. A Series keeps its labels unless they are its default numbering, and text is read."""
    if isinstance(prior, pd.Series) and not isinstance(prior.index, pd.RangeIndex):
        require_distinct(key, list(prior.index))
        prior = prior.to_dict()
    prior = plain(prior, key)
    return read_numbers(key, prior) if isinstance(prior, str) else prior


def description_of(factory: Any, base: type) -> dict[str, Any] | None:
    """`{"class_path": ..., "init_args": ...}` for a subclass of `base`. None for a lambda, an object and the like."""
    cls = factory.func if isinstance(factory, partial) else factory
    if not isinstance(factory, str | Mapping) and not (isinstance(cls, type) and issubclass(cls, base)):
        return None
    try:
        described = plain(factory, base.__name__)
    except InputError:
        return None
    return described if isinstance(described, dict) else {"class_path": described}


def describe_the_same(one: Mapping[str, Any], other: Mapping[str, Any]) -> bool:
    """Whether two descriptions name one class with the same arguments. One that is left out has its default."""
    module, _, name = one["class_path"].rpartition(".")
    if name != other["class_path"].rpartition(".")[2]:
        return False
    defaults = {}
    for argument in inspect.signature(getattr(import_module(module), name)).parameters.values():
        with suppress(InputError):
            defaults[argument.name] = plain(argument.default, name)
    ours, theirs = (defaults | own.get("init_args", {}) for own in (one, other))
    return all(ours[key] == theirs[key] for key in ours.keys() & theirs.keys())


def factory_of(given: Any, kind: Any, name: str) -> Callable[..., Any]:
    """A callable as it is, or the one that a description stands for. `kind` is its annotation, a Callable."""
    if callable(given):
        return given

    def takes(factory: Any) -> None: ...

    takes.__annotations__["factory"] = kind
    parser = ArgumentParser(exit_on_error=False)
    parser.add_function_arguments(takes, fail_untyped=False)
    try:
        return parser.instantiate(parser.parse_object({"factory": given})).factory
    except ArgumentError as error:
        cause = str(error).strip().splitlines()[-1].strip(" -")
        raise InputError(f"cannot make the {name} from {given}: {cause}") from error


def _class_path(cls: type, key: str) -> str:
    """The shortest, which is the public one, so that files can move inside a package."""
    parts = cls.__module__.split(".")
    for module in (".".join(parts[:end]) for end in range(1, len(parts) + 1)):
        if getattr(sys.modules.get(module), cls.__name__, None) is cls:
            return f"{module}.{cls.__name__}"
    raise InputError(f"{key} is {cls.__qualname__}, which cannot be imported: define it at the top of a module")
