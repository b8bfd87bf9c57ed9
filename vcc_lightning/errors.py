"""The package's errors and its warning, checks on plain numbers, and wording for messages."""

import math
import re
from collections import Counter
from collections.abc import Callable, Collection, Sequence


class InputError(ValueError):
    """A mistake in the user's settings or files. Commands exit with status 2."""


class RunError(RuntimeError):
    """A run that started and cannot go on. Commands exit with status 1."""


class Stopped(RunError):
    """A run that a signal asked to stop."""


class ResultWarning(UserWarning):
    """A warning about a result. Commands print the warning and go on."""


def require_non_negative(name: str, value: float) -> None:
    if not (hasattr(value, "__float__") and math.isfinite(value) and value >= 0):
        raise InputError(f"{name} must be a finite number, 0 or more; got {value}")


def require_positive(name: str, value: float) -> None:
    if not (hasattr(value, "__float__") and math.isfinite(value) and value > 0):
        raise InputError(f"{name} must be a finite number above 0; got {value}")


def require_one_of(name: str, value: object, choices: Sequence[str]) -> None:
    if value not in choices:
        raise InputError(f"{name} must be one of {format_labels(choices)}; got {value!r}")


def normalised_weights(name: str, weights: Sequence[float] | None, count: int, *, of: str) -> list[float]:
    """Check `count` weights and scale them to sum to 1. None gives equal weights. `of` names an item in errors."""
    if weights is None:
        return [1 / count] * count
    if len(weights) != count:
        raise InputError(f"{name} needs {count} weights, one for each {of}; got {len(weights)}")
    for index, weight in enumerate(weights):
        require_non_negative(f"{name}[{index}]", weight)
    if not any(weights):
        raise InputError(f"{name} are all zero")
    # Scaling by a power of two loses no digit, and keeps the sum from overflowing.
    scaled = (
        [math.ldexp(weight, -math.frexp(max(weights))[1]) for weight in weights] if max(weights) > 1e300 else weights
    )
    total = math.fsum(scaled)
    return [weight / total for weight in scaled]


def require_distinct(name: str, labels: Sequence[object]) -> None:
    repeated = [label for label, times in Counter(labels).items() if times > 1]
    if repeated:
        raise InputError(f"{name} has the label {repeated[0]!r} more than once")


def format_labels(labels: Sequence[object], most: int = 6, *, show: Callable[[object], str] = repr) -> str:
    """Quote `labels` for a message. After the first `most`, only their number is given."""
    shown = ", ".join(map(show, labels[:most]))
    return f"{shown} and {len(labels) - most:,} more" if len(labels) > most else shown


def pluralize(count: int, noun: str) -> str:
    """A count with its noun, as in `1 row` or `2,000 rows`."""
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def format_range(values: Collection[float], form: str = ".1e") -> str:
    """The smallest and the largest of `values`, as in `0.1 to 0.4`."""
    return " to ".join(dict.fromkeys(f"{value:{form}}" for value in (min(values), max(values))))


def printable(text: str) -> str:
    """`text` with its control characters spelt out, so that a label in it cannot steer the terminal."""
    return re.sub(r"[\x00-\x09\x0b-\x1f\x7f-\x9f\udc80-\udcff]", lambda match: repr(match[0])[1:-1], text)


def require_at_most(name: str, value: float, limit: float) -> None:
    if value > limit:
        raise InputError(f"{name} is {value:,.16g}, and the limit is {limit:,.16g}")
