"""A point cloud from the numeric columns of a table."""

import re
from dataclasses import dataclass

import numpy as np
import pandas as pd

from vcc_lightning.errors import InputError
from vcc_lightning.tables.reading import Table

# Wider than what is read as a number, so that 1,234 or 5% is reported and not passed over as text.
_LOOKS_NUMERIC = r"[-+−]?[$€£]?[\d.,'’ \u00a0\u202f]*\d[.]?([eE][-+]?\d+)? ?[%€]?"
_MISSING = ("", "na", "n/a", "#n/a", "nan", "null", "none")
# What R and pandas call a column of row names.
_ROW_NAMES = re.compile(r"|Unnamed: 0")


@dataclass(frozen=True)
class Points:
    values: np.ndarray  # the complete rows, float64, [N, D]
    columns: list[str]
    rows: np.ndarray  # each one's position in the table, counted from 0, [N]
    dropped: int
    source: str


def select_points(table: Table, columns: list[str] | None) -> Points:
    """The complete rows of `columns`, which are all the numeric ones by default."""
    frame = table.frame
    if columns is None:
        columns = _numeric_columns(table)
    if not columns:
        raise InputError("data.columns is empty")
    labels = list(frame.columns)
    for column in columns:
        if column not in labels:
            raise InputError(f"{table.source} has no column {column!r}; it has {', '.join(map(repr, labels))}")
        if labels.count(column) > 1:
            raise InputError(f"{table.source} has more than one column named {column!r}")
        if columns.count(column) > 1:
            raise InputError(f"data.columns names {column!r} more than once")
    values = np.column_stack([_numbers(table, column) for column in columns])
    complete = ~np.isnan(values).any(1)
    if not complete.any():
        raise InputError(f"{table.source} has no row with a value in each of {', '.join(columns)}")
    return Points(values[complete], columns, np.flatnonzero(complete), int((~complete).sum()), table.source)


def _numeric_columns(table: Table) -> list[str]:
    columns = [label for label, cells in table.frame.items() if not _ROW_NAMES.fullmatch(label) and _is_numeric(cells)]
    if not columns:
        raise InputError(f"{table.source} has no numeric column; cells must be parted by commas, semicolons or tabs")
    counted = [str(position) for position in range(len(columns))]
    if table.row_word == "line" and columns != counted and all(re.fullmatch(_LOOKS_NUMERIC, c) for c in columns):
        raise InputError(
            f"the first line of {table.source} holds numbers ({', '.join(columns[:3])}): add a header, or if "
            "they are the columns' names, list them in data.columns"
        )
    return columns


def _is_numeric(cells: pd.Series) -> bool:
    """Whether a column is meant to hold numbers, even if some of its cells do not."""
    cells = cells.dropna()
    if cells.empty or pd.api.types.is_bool_dtype(cells):
        return False
    if pd.api.types.is_numeric_dtype(cells):
        return True
    if isinstance(cells.dtype, pd.CategoricalDtype):
        return False
    return bool(cells.astype(str).str.strip().str.fullmatch(_LOOKS_NUMERIC).mean() >= 0.5)


def _numbers(table: Table, column: str) -> np.ndarray:
    cells = table.frame[column]
    if pd.api.types.is_complex_dtype(cells):
        raise InputError(f"{table.source}, column {column!r} holds complex numbers")
    if not pd.api.types.is_numeric_dtype(cells):
        cells = cells.astype("string").str.strip()
        cells = cells.mask(cells.str.lower().isin(_MISSING))
        unread = cells.notna() & pd.to_numeric(cells, errors="coerce").isna()
        if unread.any():
            # One word makes text of a whole column of decimal commas: name the word, not the first number.
            words = unread & ~cells.str.fullmatch(_LOOKS_NUMERIC).fillna(False)
            row = (words if words.any() else unread).idxmax()
            raise InputError(f"{table.place(row, column)}: {cells[row]!r} is not a number")
    numbers = cells.to_numpy(dtype=np.float64, na_value=np.nan)
    if np.isinf(numbers).any():
        raise InputError(f"{table.place(cells.index[np.isinf(numbers).argmax()], column)}: the value is infinite")
    return numbers
