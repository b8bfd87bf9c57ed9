"""Users' arguments as checked tensors."""

import warnings
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from numbers import Integral
from typing import Any

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from vcc_lightning.errors import InputError, listed, require_distinct
from vcc_lightning.tables.limits import require_lexicon_fits


@dataclass(frozen=True)
class Rule:
    allows: Callable[[Any], Any]  # an interval, so the extremes decide
    wording: str


WEIGHT = Rule(lambda values: (values >= 0) & (values < torch.inf), "a finite number, 0 or more")
UP_TO_INFINITY = Rule(lambda values: values >= 0, "a number from 0 to inf")
COST = Rule(lambda values: values > -torch.inf, "a number or +inf")


@dataclass(frozen=True)
class Matrix:
    values: Tensor  # [..., K, N]
    data: Sequence[Any]  # labels, which are positions unless a DataFrame gave them
    hypotheses: Sequence[Any]
    extremes: tuple[float, float]


def matrix(name: str, given: Any, rule: Rule) -> Matrix:
    labels = None
    if isinstance(given, pd.DataFrame):
        labels = given.index.tolist(), given.columns.tolist()
        for side in labels:
            require_distinct(name, side)
    if hasattr(given, "toarray"):
        require_lexicon_fits(name, *given.shape)
        given = given.toarray()
    values = _tensor(name, given, labels)
    if values.ndim < 2 or not values.numel():
        raise InputError(f"{name} needs data in rows and hypotheses in columns; its shape is {tuple(values.shape)}")
    extremes = _require(name, values, rule, labels)
    data, hypotheses = labels or map(range, values.shape[-2:])
    return Matrix(values, data, hypotheses, extremes)


def _vector(name: str, given: Any, labels: Sequence[Any], of: str, default: float) -> Tensor:
    """A number for each label, [..., count]. A Series or a dict is matched by label."""
    if given is None:
        return torch.full((len(labels),), default, dtype=torch.float64, device="cpu")
    if isinstance(given, pd.Series | Mapping):
        given = _matched(name, list(given.items()), labels, of)
    values = _tensor(name, given)
    if values.shape[-1:] != (len(labels),):
        got = values.shape[-1] if values.ndim == 1 else f"the shape {tuple(values.shape)}"
        raise InputError(f"{name} needs {len(labels)} numbers, one for each {of}; got {got}")
    _require(name, values, WEIGHT, None if isinstance(labels, range) or values.ndim > 1 else (labels,))
    return values


def prior(name: str, given: Any, labels: Sequence[Any], of: str) -> Tensor:
    values = _vector(name, given, labels, of, 1.0)
    if given is not None and bool((empty := ~values.any(-1)).any()):
        raise InputError(f"{entry(name, empty)} is all zeros")
    return values


def costs(name: str, given: Any, labels: Sequence[Any], of: str) -> Tensor:
    return _vector(name, given, labels, of, 0.0)


def setting(name: str, given: Any, rule: Rule) -> Tensor:
    if isinstance(given, float) and rule.allows(given):
        return torch.scalar_tensor(given, dtype=torch.float64, device="cpu")
    values = _tensor(name, given)
    _require(name, values, rule)
    return values


def whole_number(name: str, given: Any) -> int:
    if isinstance(given, bool) or not isinstance(given, Integral) or int(given) < 0:
        raise InputError(f"{name} must be a whole number, 0 or more; got {given!r}")
    return int(given)


def choice(name: str, given: Any, choices: Sequence[str]) -> str:
    if not isinstance(given, str) or given not in choices:
        raise InputError(f"{name} must be one of {listed(choices)}; got {given!r}")
    return str(given)


def first(mask: Tensor) -> int:
    """The flat position of the first entry that `mask` picks."""
    return int(mask.flatten().byte().argmax())


def entry(name: str, where: Tensor, labels: Sequence[Sequence[Any]] | None = None) -> str:
    """The first entry that the mask `where` picks, as in lexicon[0, 2]."""
    return _subscript(name, np.unravel_index(first(where), where.shape), labels)


def _subscript(name: str, index: Sequence[Any], labels: Sequence[Sequence[Any]] | None) -> str:
    keys = [int(at) for at in index] if labels is None else [side[at] for side, at in zip(labels, index, strict=True)]
    return f"{name}[{', '.join(map(repr, keys))}]" if keys else name


def _require(
    name: str, values: Tensor, rule: Rule, labels: Sequence[Sequence[Any]] | None = None
) -> tuple[float, float]:
    """Returns the smallest and the largest value."""
    if not values.numel():
        raise InputError(f"{name} is empty")
    lowest, highest = map(float, values.detach().aminmax())
    if not (rule.allows(lowest) and rule.allows(highest)):
        wrong = ~rule.allows(values.detach())
        raise InputError(f"{entry(name, wrong, labels)} must be {rule.wording}; got {values[wrong][0].item():g}")
    return lowest, highest


def _matched(name: str, pairs: list[tuple[Any, Any]], labels: Sequence[Any], of: str) -> list[Any]:
    require_distinct(name, [label for label, _ in pairs])
    by_label, known = dict(pairs), set(labels)
    if unknown := [label for label in by_label if label not in known]:
        raise InputError(f"{name} has the unknown {of} {listed(unknown)}; the labels are {listed(labels)}")
    if missing := [label for label in labels if label not in by_label]:
        raise InputError(f"{name} has no entry for the {of} {listed(missing)}")
    return [by_label[label] for label in labels]


def _tensor(name: str, given: Any, labels: Sequence[Sequence[Any]] | None = None) -> Tensor:
    """It keeps its precision, which decides the result's, and may share the caller's memory."""
    if isinstance(given, Tensor):
        if given.is_complex():
            raise InputError(f"{name} holds complex numbers")
        return given.to_dense()
    try:
        array = np.asarray(given)
    except (ValueError, TypeError, RuntimeError) as error:
        raise InputError(_raggedness(name, given) or f"{name} is not an array of numbers: {error}") from error
    if array.dtype.kind not in "biuf":
        array = _parsed(name, array, labels)
    array = np.asarray(array, np.float32 if array.dtype == np.float32 else np.float64, order="C")
    if array.flags.writeable:
        return torch.from_numpy(array)
    with warnings.catch_warnings():
        # Nothing writes to an argument.
        warnings.filterwarnings("ignore", "The given NumPy array is not writable")
        return torch.from_numpy(array)


def _parsed(name: str, array: np.ndarray, labels: Sequence[Sequence[Any]] | None) -> np.ndarray:
    numbers = np.empty(array.shape)
    for index, cell in np.ndenumerate(array.astype(object)):
        try:
            numbers[index] = float(cell)
        except (ValueError, TypeError):
            advice = ": move a column of labels to the index" if labels and isinstance(cell, str) else ""
            raise InputError(f"{_subscript(name, index, labels)} must be a number; got {cell!r}{advice}") from None
    return numbers


def _raggedness(name: str, rows: Any) -> str | None:
    lengths = [len(row) if isinstance(row, list | tuple | np.ndarray) else 1 for row in rows]
    for position, length in enumerate(lengths):
        if length != lengths[0]:
            return f"{name} is ragged: {name}[{position}] has length {length}, but {name}[0] has {lengths[0]}"
    return None
