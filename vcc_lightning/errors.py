"""The ways in which a command fails or warns, and the checks on plain numbers."""

import math
from collections import Counter
from collections.abc import Sequence


class InputError(ValueError):
    """A mistake in the user's settings or files. Commands exit with status 2."""


class RunError(RuntimeError):
    """A run that started and cannot go on. Commands exit with status 1."""


class Stopped(RunError):
    """A run that a signal asked to stop."""


class ResultWarning(UserWarning):
    """Something that the reader of a result must know. Commands print it and go on."""


def require_non_negative(name: str, value: float) -> None:
    if not (math.isfinite(value) and value >= 0):
        raise InputError(f"{name} must be a finite number, 0 or more; got {value}")


def require_positive(name: str, value: float) -> None:
    if not (math.isfinite(value) and value > 0):
        raise InputError(f"{name} must be a finite number above 0; got {value}")


def require_one_of(name: str, value: object, choices: Sequence[str]) -> None:
    if value not in choices:
        raise InputError(f"{name} must be one of {listed(choices)}; got {value!r}")


def normalised_weights(name: str, weights: Sequence[float] | None, count: int, *, of: str) -> list[float]:
    """`count` weights that sum to 1, equal if none are given. `of` says what each one belongs to."""
    if weights is None:
        return [1 / count] * count
    if len(weights) != count:
        raise InputError(f"{name} needs {count} weights, one for each {of}; got {len(weights)}")
    for index, weight in enumerate(weights):
        require_non_negative(f"{name}[{index}]", weight)
    total = math.fsum(weights)
    if total == 0:
        raise InputError(f"{name} are all zero")
    return [weight / total for weight in weights]


def require_distinct(name: str, labels: Sequence[object]) -> None:
    repeated = [label for label, times in Counter(labels).items() if times > 1]
    if repeated:
        raise InputError(f"{name} has the label {repeated[0]!r} more than once")


def listed(labels: Sequence[object], most: int = 6) -> str:
    """Labels for a message, cut short if there are many."""
    shown = ", ".join(map(repr, labels[:most]))
    return f"{shown} and {len(labels) - most:,} more" if len(labels) > most else shown


def counted(count: int, noun: str) -> str:
    """As in 1 row, or 2,000 rows."""
    return f"{count:,} {noun}{'' if count == 1 else 's'}"
