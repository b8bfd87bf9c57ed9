"""Objects that remember their constructor's arguments, so that a config or a checkpoint can make them again."""

import inspect
from typing import Any, Self

import numpy as np
import torch


class RecordsArguments:
    """A base class whose subclasses' instances have `init_args`."""

    _call: tuple[tuple[Any, ...], dict[str, Any]]

    def __new__(cls, *args: Any, **kwargs: Any) -> Self:
        instance = super().__new__(cls)
        vars(instance)["_call"] = args, kwargs
        return instance

    @property
    def init_args(self) -> dict[str, Any]:
        """The constructor's arguments by name, with the defaults filled in."""
        signature = inspect.signature(type(self).__init__)
        bound = signature.bind(self, *self._call[0], **self._call[1])
        bound.apply_defaults()
        arguments = dict(list(bound.arguments.items())[1:])
        for name, parameter in signature.parameters.items():
            if parameter.kind in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD):
                arguments |= dict(arguments.pop(name))
        return arguments

    def changed_attributes(self) -> dict[str, Any]:
        """The plain public attributes that were set after construction, to other values than the constructor gave."""
        with torch.random.fork_rng([]):
            fresh = type(self)(*self._call[0], **self._call[1])
        # The package's own classes declare what a module sets once it has seen the data.
        users = [own for own in type(self).__mro__ if not own.__module__.startswith(("vcc_lightning.", "torch."))]
        names = {name for own in (fresh, *users) for name in vars(own) if name[0] != "_" and name != "training"}
        return {
            name: value.item() if isinstance(value, np.generic) else value
            for name, value in vars(self).items()
            if name in names and _is_plain(value) and _plain(value) != _plain(getattr(fresh, name))
        }


def _is_plain(value: Any) -> bool:
    if isinstance(value, list | tuple | dict):
        return all(map(_is_plain, value.values() if isinstance(value, dict) else value))
    return value is None or isinstance(value, str | int | float | torch.Tensor | np.generic)


def _plain(value: Any) -> str:
    return repr(value.tolist() if hasattr(value, "tolist") else value)
