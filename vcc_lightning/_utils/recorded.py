"""Objects that remember their constructor's arguments, so that a config or a checkpoint can make them again."""

import inspect
from typing import Any, Self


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
