"""A table whose columns are attributes, and whose cells are labels of their values."""

from collections.abc import Callable
from itertools import product
from typing import Any

import numpy as np
import pandas as pd

from vcc_lightning.errors import InputError, format_labels, pluralize, require_at_most
from vcc_lightning.tables.cells import MISSING, SPREADSHEET_ERROR, as_label
from vcc_lightning.tables.doubts import is_row_numbers, misspellings
from vcc_lightning.tables.points import ROW_NAMES, Points, describe_rows, require_header
from vcc_lightning.tables.reading import Table

MOST_VALUES = 1_000
_ZIPF_MEANINGS, _ZIPF_FIRST_COUNT = 30, 1_000
_FULL_WIDTH = str.maketrans("０１２３４５６７８９．－＋", "0123456789.-+")
_BUNDLED = {
    "colour": ("red", "green", "blue", "grey"),
    "shape": ("circle", "square", "star", "cross"),
    "size": ("tiny", "small", "large", "huge"),
}


def bundled_attributes(name: str) -> pd.DataFrame:
    """The built-in table of that name: "attributes", "triples" or "zipf"."""
    if name == "zipf":
        ranks = np.arange(1, _ZIPF_MEANINGS + 1)
        return pd.DataFrame({"rank": ranks.repeat(np.rint(_ZIPF_FIRST_COUNT / ranks).astype(int))})
    values = dict.fromkeys("abc", range(10)) if name == "triples" else _BUNDLED
    return pd.DataFrame(product(*values.values()), columns=list(values))


def select_attributes(
    table: Table, columns: list[str] | None, known: list[list[str]] | None
) -> tuple[Points, list[list[str]]]:
    """The complete rows of `columns` as positions among each attribute's values, and those values.

    None stands for all columns but row numbers. If a trained model's values are `known`, any other is refused.
    """
    table.require_rows()
    is_named = columns is not None
    if not is_named:
        require_header(table, list(table.frame))
    names = [name for name in table.frame if not ROW_NAMES.fullmatch(name)] if columns is None else columns
    labels = pd.DataFrame({name: table.column(name).map(as_label) for name in names})
    row_numbers = [] if is_named else [name for name in names if _counts_rows(name, labels[name])]
    labels = labels.drop(columns=[] if is_named else [*row_numbers, *labels.columns[(labels == "").all()]])
    if not labels.shape[1] or len(set(names)) < len(names):
        raise InputError(f"{table.source} needs columns of attributes, each named once; got {format_labels(names)}")
    complete = (labels != "").all(axis=1).to_numpy()
    if not complete.any():
        raise InputError(f"{table.source} has no row with a value in each of {format_labels(list(labels))}")
    labels = labels[complete]
    values = known or [
        _values_of(table.source, cells.map(_with_plain_digits), is_named=is_named) for _, cells in labels.items()
    ]
    codes = encode(labels, values, lambda row, name: table.place(labels.index[row], name))
    description = describe_rows(table, list(labels), complete, row_numbers, is_named=is_named)
    for name, cells in labels.items() if known is None else ():
        for rare, usual in misspellings(cells.map(_with_plain_digits).tolist(), None):
            description += f"\nThe column {name!r} has both {rare!r} and {usual!r}, as two values: is one misspelt?"
        if odd := _placeholders(cells):
            description += (
                f"\nThe column {name!r} has {format_labels(odd)} as a value: if it is missing, empty those cells."
            )
    doubts = table.doubts_about(list(labels), named=is_named)
    dropped = int((~complete).sum())
    return Points(codes, list(labels), np.flatnonzero(complete), dropped, table.source, description, doubts), values


def encode(labels: pd.DataFrame, values: list[list[str]], place: Callable[[int, Any], str]) -> np.ndarray:
    """The position [N, A] of each of `labels` among its attribute's `values`. `place` names a cell in an error."""
    if labels.shape[1] != len(values):
        raise InputError(f"the hypotheses have {pluralize(labels.shape[1], 'attribute')}, and the model {len(values)}")
    codes = np.column_stack([_positions(labels.iloc[:, at], own) for at, own in enumerate(values)])
    for row, at in np.argwhere(codes < 0)[:1]:
        raise InputError(
            f"{place(row, labels.columns[at])}: the model has never seen {labels.iat[row, at]!r}; "
            f"it knows {format_labels(values[at])}"
        )
    return codes.astype(np.float64)


def _positions(labels: pd.Series, values: list[str]) -> np.ndarray:
    """The position of each of `labels` among `values`, or -1."""
    positions = (known := pd.Index(values)).get_indexer(labels)
    positions[positions < 0] = known.get_indexer(labels[positions < 0].map(_with_plain_digits))
    return positions


def _with_plain_digits(label: str) -> str:
    """`label` with full-width digits and signs, as East Asian keyboards type them, as ordinary ones."""
    return label if label.isascii() else as_label(label.translate(_FULL_WIDTH))


def decode(codes: np.ndarray, values: list[list[str]], columns: list[str]) -> pd.DataFrame:
    """The labels for `codes` [N, A]."""
    return pd.DataFrame(
        {name: np.array(own)[at.astype(int)] for name, own, at in zip(columns, values, codes.T, strict=True)}
    )


def _placeholders(cells: pd.Series) -> list[str]:
    """The values that may mean "missing": NA and its like, and a spreadsheet's errors."""
    return [label for label in cells.unique() if label.casefold() in MISSING or SPREADSHEET_ERROR.fullmatch(label)]


def _counts_rows(name: str, cells: pd.Series) -> bool:
    numbers = pd.to_numeric(cells, errors="coerce").to_numpy(np.float64)
    return bool(np.isfinite(numbers).all()) and is_row_numbers(name, numbers)


def _values_of(source: str, cells: pd.Series, *, is_named: bool) -> list[str]:
    """The distinct `cells`, sorted as numbers if all are numbers, and otherwise as text."""
    values = cells.drop_duplicates()
    if len(values) == len(cells) > 2 and not is_named:
        raise InputError(
            f"{source}, column {cells.name!r} has another value in every row, as an identifier does: "
            "say in data.columns which columns are attributes"
        )
    require_at_most(f"the number of values in {source}, column {cells.name!r},", len(values), MOST_VALUES)
    numbers = pd.to_numeric(values, errors="coerce")
    return sorted(values) if numbers.isna().any() else [label for _, label in sorted(zip(numbers, values, strict=True))]
