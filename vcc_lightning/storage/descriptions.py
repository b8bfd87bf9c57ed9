"""Settings as plain values that a checkpoint or a config can hold, and the classes that those describe.

A description is `{"class_path": ..., "init_args": {...}}`. It may come from someone else's file, so only a subclass of
the expected base is ever built from it.
"""

import ast
import hashlib
import inspect
import os
import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from copy import deepcopy
from functools import partial
from pathlib import Path
from pkgutil import resolve_name
from typing import Any, get_args, get_origin, get_type_hints

import pandas as pd
from jsonargparse import ArgumentError, ArgumentParser
from lightning.pytorch import Trainer
from lightning.pytorch.utilities import rank_zero_only
from torch import nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from vcc_lightning._utils.recorded import RecordsArguments
from vcc_lightning._utils.terminal import echo
from vcc_lightning.agents.base import Learner, Teacher
from vcc_lightning.agents.likelihoods import Likelihood
from vcc_lightning.agents.population import Population
from vcc_lightning.channels.base import Channel
from vcc_lightning.errors import InputError, require_distinct
from vcc_lightning.marginals import Marginal
from vcc_lightning.tables.lexicon import read_numbers

FACTORY_BASES = {"teacher": Teacher, "learner": Learner, "optimizer": Optimizer, "lr_scheduler": LRScheduler}
_BASES = FACTORY_BASES | {"channel": Channel, "likelihood": Likelihood, "marginal": Marginal}


def require_expected_classes(settings: Any, source: str, hints: Mapping[str, Any] = _BASES) -> None:
    """Refuse `settings` that name a function, or a class that is not a subclass of what its place expects.

    `hints` are the annotations of the settings, by name. Any other setting may only describe a torch module.
    """
    for name, value in settings.items() if isinstance(settings, Mapping) else ():
        if name in ("model", "data", "trainer") and hints is _BASES and "class_path" not in (value or ()):
            require_expected_classes(value, source, _annotations(Trainer) if name == "trainer" else hints)
        else:
            _require_subclasses(
                value, _classes_in(hints.get(name)), f"{source}: {name}", is_class=hints is _BASES and name in hints
            )


def _require_subclasses(value: Any, bases: tuple[type, ...], place: str, *, is_class: bool = False) -> None:
    """Check every description in `value`. If the value `is_class`, plain text is a class's path too."""
    if isinstance(value, str) and is_class:
        value = {"class_path": value}
    if not isinstance(value, Mapping) or "class_path" not in value:
        for item in value.values() if isinstance(value, Mapping) else value if isinstance(value, list | tuple) else ():
            _require_subclasses(item, bases, place)
        return
    path, bases, found = str(value["class_path"]), bases or (nn.Module,), None
    # The parser takes a bare name from among the base's subclasses. What cannot be imported cannot be called either.
    if "." in path and ".__main__" not in path:
        with suppress(ImportError, AttributeError, ValueError):
            found = resolve_name(path)
    if ".__main__" in path or not (found is None or (isinstance(found, type) and issubclass(found, bases))):
        wanted = " or ".join(base.__name__ for base in bases)
        raise InputError(f"{place} is {path}, which is not a subclass of {wanted}, so it was not called")
    for arguments in (own for name, own in value.items() if name != "class_path"):
        require_expected_classes(arguments, place, _annotations(found))


def _annotations(cls: Any) -> dict[str, Any]:
    """The annotations of the constructors of `cls` and of its bases, to which it may pass arguments on."""
    hints: dict[str, Any] = {}
    for own in reversed(getattr(cls, "__mro__", ())):
        with suppress(NameError, TypeError):
            hints |= get_type_hints(own.__init__)
    return hints


def _classes_in(hint: Any) -> tuple[type, ...]:
    """The classes that an annotation asks for, other than Python's own. A callable stands for what it returns."""
    if get_origin(hint):
        parts = get_args(hint)[-1:] if get_origin(hint) is Callable else get_args(hint)
        return tuple(cls for part in parts for cls in _classes_in(part))
    is_own = isinstance(hint, type) and hint.__module__.partition(".")[0] not in sys.stdlib_module_names
    return (hint,) if is_own else ()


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
    if isinstance(value, Population):
        return to_plain(vars(value), key)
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
    if one["class_path"].rpartition(".")[2] != other["class_path"].rpartition(".")[2]:
        return False
    defaults = {}
    for argument in inspect.signature(resolve_name(one["class_path"])).parameters.values():
        with suppress(InputError):
            defaults[argument.name] = to_plain(argument.default, argument.name)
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


def make_agent(given: Any, kind: Any, role: str, *shapes: Any) -> Any:
    """`given` if it is a ready module, or else a new agent for those `shapes` from that factory or description."""
    return given if isinstance(given, nn.Module) else make_factory(given, kind, role)(*shapes)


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
    require_expected_classes({name: given}, "model")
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


def source_checksums(settings: Any) -> dict[str, str]:
    """A checksum of the source of each module that defines a user's class in `settings`, or one of its bases."""
    if not isinstance(settings, Mapping | list):
        return {}
    found = {
        name: own
        for item in (settings.values() if isinstance(settings, Mapping) else settings)
        for name, own in source_checksums(item).items()
    }
    for cls in (
        resolve_name(settings["class_path"]).__mro__
        if isinstance(settings, Mapping) and "class_path" in settings
        else ()
    ):
        if cls.__module__.partition(".")[0] not in {*sys.stdlib_module_names, "torch", "lightning", "vcc_lightning"}:
            # The syntax tree, so that a comment or a change of layout does not count.
            tree = ast.dump(ast.parse(inspect.getsource(sys.modules[cls.__module__])))
            found[cls.__module__] = hashlib.blake2b(tree.encode(), digest_size=16).hexdigest()
    return found


def plain_hyperparameters(values: Mapping[str, Any], *, keeps_parser: bool) -> dict[str, Any]:
    """A module's arguments as `weights_only` can load them, without those that nothing describes, such as lambdas.

    The package's own constructors take descriptions. A subclass's may need the parser that built it: `keeps_parser`.
    """
    plain: dict[str, Any] = {}
    for name, value in values.items():
        if name in FACTORY_BASES and value is not None:
            plain |= {name: described} if (described := describe_factory(value, FACTORY_BASES[name])) else {}
        elif name != "_instantiator" or keeps_parser:
            try:
                plain[name] = to_plain(value, name)
            except InputError:
                # A subclass answers for its own arguments.
                plain |= {} if isinstance(value, RecordsArguments) else {name: value}
    return plain
