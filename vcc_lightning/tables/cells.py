"""What the text of a cell means."""

import math
import re
from collections.abc import Iterable, Sequence

import numpy as np

MISSING = frozenset(("", "na", "n/a", "#n/a", "nan", "null", "none"))
_TRUTH = {"true": True, "false": False}
_NUMBER = re.compile(r"[-+]?((\d+[.,]?\d*|[.,]\d+)(e[-+]?\d+)?|inf|infinity)")
_LEADING_ZERO = re.compile(r"0\d+")
# Its mark may part thousands.
_UNCLEAR = re.compile(r"[-+]?[1-9]\d{0,2}[.,]\d{3}")


def has_decimal_commas(cells: Iterable[str]) -> bool:
    """Whether some number has a comma that cannot part thousands, and none has such a point."""
    cells = set(cells)
    return _has_decimal_mark(cells, ",") and not _has_decimal_mark(cells, ".")


def _has_decimal_mark(cells: set[str], mark: str) -> bool:
    texts = (cell.strip().lower() for cell in cells if mark in cell)
    return any(_NUMBER.fullmatch(text) and not _UNCLEAR.fullmatch(text) for text in texts)


def value_of(cell: str, decimal_commas: bool) -> float | bool | str:
    """A number, a truth value, NaN if it is missing, or else the text. 1,234 is a number only beside clear ones."""
    text = cell.strip().lower().replace("−", "-")
    if text in MISSING:
        return math.nan
    if _NUMBER.fullmatch(text) and not (_UNCLEAR.fullmatch(text) and ("," in text) != decimal_commas):
        return float(text.replace(",", "."))
    return _TRUTH.get(text, cell.strip())


def is_value(cell: str) -> bool:
    """Whether it is written as a number or a truth value, with either decimal mark."""
    text = cell.strip().lower().replace("−", "-")
    return text in _TRUTH or text == "nan" or bool(_NUMBER.fullmatch(text))


def mostly_text(cells: list[str]) -> bool:
    """A stray word among numbers is a mistake, which is better reported than taken for a label."""
    words = sum(bool(cell) and (not is_value(cell) or bool(_LEADING_ZERO.fullmatch(cell))) for cell in cells)
    return 2 * words > len(cells)


def values_of(cells: Sequence[str], decimal_commas: bool) -> np.ndarray:
    """float64 if every cell is a number or missing, and objects otherwise."""
    joined = "\n".join(cells)
    # Python would read 1_0 as ten.
    if "_" not in joined and not (decimal_commas and "." in joined):
        try:
            return np.array([cell.replace(",", ".") for cell in cells] if decimal_commas else cells, dtype=np.float64)
        except ValueError:
            pass
    values = {cell: value_of(cell, decimal_commas) for cell in set(cells)}
    numeric = all(isinstance(value, float) for value in values.values())
    return np.array([values[cell] for cell in cells], dtype=np.float64 if numeric else object)
