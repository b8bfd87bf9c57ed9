"""A point cloud from the numeric columns of a table."""

import re
from dataclasses import dataclass, replace

import numpy as np
import pandas as pd

from vcc_lightning.errors import InputError, format_labels, pluralize
from vcc_lightning.tables.arrays import list_columns, spread_lists
from vcc_lightning.tables.cells import as_label
from vcc_lightning.tables.doubts import find_totals, is_row_numbers
from vcc_lightning.tables.reading import Table, spelling_in

# Wider than what is read as a number, so that 1,234 or 5% is reported and not passed over as text.
_LOOKS_NUMERIC = r"[-+−]?[$€£]?[\d.,'’ \u00a0\u202f]*\d[.]?([eE][-+]?\d+)? ?[%€]?"
# What R and pandas call a column of row names.
ROW_NAMES = re.compile(r"|Unnamed: 0")
_DISTINCT_SHARE, _LARGE_CELLS = 0.9, 10**7


@dataclass(frozen=True)
class Points:
    """The rows of a table that a run can use."""

    values: np.ndarray  # the complete rows [N, D], in float64 unless they are a large array of float32
    columns: list[str]
    rows: np.ndarray  # each one's position in the table, counted from 0, [N]
    dropped: int
    source: str
    description: str  # one line on how the table was read
    doubts: list[str]


def has_only_text(table: Table, columns: list[str] | None) -> bool:
    """Whether `table` cannot be points: one of the named `columns` has no number, or without names, all have none."""
    has_numbers = (
        cells.notna().any()
        if pd.api.types.is_numeric_dtype(cells) and not pd.api.types.is_bool_dtype(cells)
        else cells.astype(str).str.strip().str.fullmatch(_LOOKS_NUMERIC).any()
        for cells in map(table.column, columns or table.frame)
    )
    return not all(has_numbers) if columns else not any(has_numbers)


def with_lists_spread(table: Table, columns: list[str] | None) -> tuple[Table, list[str] | None]:
    """`table` with a column for each entry of its lists of numbers, and the `columns` to take from that.

    Unless `columns` are named, a table's one column of lists holds its points.
    """
    lists = list_columns(table.frame)
    if columns is None and len(lists) > 1:
        raise InputError(f"{table.source} has lists of numbers in {format_labels(lists)}: name some in data.columns")
    used = [name for name in lists if columns is None or any(own.partition("[")[0] == name for own in columns)]
    spread = {name: spread_lists(table.column(name), table.source) for name in used}
    if not spread:
        return table, columns
    taken = [own for name in columns or used for own in spread.get(name, [name])]
    others = [label for label in table.frame if label and label not in used and columns is None]
    left_out = [
        *table.left_out,
        *([f"the {'columns' if others[1:] else 'column'} {format_labels(others)}"] if others else []),
    ]
    frame = pd.concat([table.frame.drop(columns=used), *spread.values()], axis=1)
    return replace(table, frame=frame, left_out=left_out), taken


def select_points(table: Table, columns: list[str] | None) -> Points:
    """Take the rows that have a value in each of `columns`. None stands for all numeric ones but row numbers."""
    table.require_rows()
    is_named, row_numbers = columns is not None, list[str]()
    if columns is None:
        columns = _numeric_columns(table)
        row_numbers = [label for label in columns if _counts_rows(table, label)]
        row_numbers = row_numbers if len(row_numbers) < len(columns) else []
        columns = [label for label in columns if label not in row_numbers]
    if not columns:
        raise InputError("data.columns is empty")
    values = _large_array(table, columns)
    values = np.column_stack([table.numbers(column) for column in columns]) if values is None else values
    if repeated := [column for column in columns if columns.count(column) > 1]:
        raise InputError(f"data.columns names {repeated[0]!r} more than once")
    complete = ~np.isnan(values).any(1)
    if not complete.any():
        raise InputError(f"{table.source} has no row with a value in each of {format_labels(columns, 12, show=str)}")
    # A column of formulas without values looks empty, and so would not be taken.
    relevant = columns if is_named else [*columns, *(c for c in table.uncalculated if table.column(c).isna().all())]
    doubts, frame = table.doubts_about(relevant, named=is_named), table.frame
    if (total := find_totals(values, frame.iloc[0], frame.iloc[-1], named_only=table.header_line is None)) is not None:
        doubts.append(
            f"{table.source}, {table.row_word} {frame.index[total]} holds the totals of the others: remove it"
        )

    description, dropped = describe_rows(table, columns, complete, row_numbers, is_named=is_named), (~complete).sum()
    return Points(
        values[complete] if dropped else values,
        columns,
        np.flatnonzero(complete),
        int(dropped),
        table.source,
        description,
        doubts,
    )


def _large_array(table: Table, columns: list[str]) -> np.ndarray | None:
    """All of a large `table` of finite float32 numbers, without a copy. None for any other table."""
    frame = table.frame
    if frame.size < _LARGE_CELLS or columns != list(frame) or set(frame.dtypes) != {np.dtype(np.float32)}:
        return None
    values = np.ascontiguousarray(frame.to_numpy())
    return values if np.isfinite(values).all() else None


def row_labels(table: Table, points: Points) -> dict[str, np.ndarray]:
    """The column that names the rows of `points`, under its header: the first unused one that seldom repeats."""
    used = {spelling_in(table.frame.columns, name) for name in points.columns}
    for name, column in ((name, column) for name, column in table.frame.items() if name not in used):
        cells = column.iloc[points.rows]
        is_measured = pd.api.types.is_float_dtype(cells) and (cells % 1 != 0).any()
        cells = pd.Series(table.texts[name]).iloc[points.rows] if name in table.texts else cells
        if not is_measured and cells.astype(str).nunique() >= _DISTINCT_SHARE * len(cells):
            header = "label" if ROW_NAMES.fullmatch(name) else name
            return {f"{header}_input" if header == "row" else header: cells.map(as_label).to_numpy()}
    return {}


def describe_rows(
    table: Table, columns: list[str], complete: np.ndarray, row_numbers: list[str], *, is_named: bool
) -> str:
    """One line on the `columns` and the `complete` rows [N] that were taken, and on what was left out."""
    dropped = int((~complete).sum())
    others = [label for label in table.frame if label not in (*columns, *row_numbers, "")]
    left_out = [
        *([f"{pluralize(dropped, 'row')} with missing values"] if dropped else []),
        *([f"the row numbers in {format_labels(row_numbers)}"] if row_numbers else []),
        *([f"the {'columns' if others[1:] else 'column'} {format_labels(others)}"] if others and not is_named else []),
    ]
    return table.describe(f"{pluralize(int(complete.sum()), 'row')} of {format_labels(columns, 12)}", *left_out)


def _counts_rows(table: Table, label: str) -> bool:
    first = table.column(label).iloc[0]
    return not (isinstance(first, np.floating) and first % 1) and is_row_numbers(label, table.numbers(label))


def _numeric_columns(table: Table) -> list[str]:
    columns = [label for label, cells in table.frame.items() if not ROW_NAMES.fullmatch(label) and _is_numeric(cells)]
    if not columns:
        raise InputError(
            f"{table.source} has no numeric column; cells must be parted by commas, semicolons, tabs or spaces"
        )
    require_header(table, columns)
    return columns


def require_header(table: Table, columns: list[str]) -> None:
    """Refuse a file whose first line was taken for the names of `columns`, though it may be a row of numbers."""
    if table.header_line is None or not all(re.fullmatch(_LOOKS_NUMERIC, name) for name in columns):
        return
    # pandas numbers the columns 0, 1, …, but among whole numbers that may be a row like any other.
    is_counted = columns == [str(position) for position in range(len(columns))]
    cells = table.frame.head(100).loc[:, lambda frame: frame.columns.isin(columns)].astype(str).to_numpy().ravel()
    if not is_counted or (len(columns) > 1 and all(re.fullmatch(r"\d(\.0)?", cell) for cell in cells)):
        raise InputError(
            f"the first line of {table.source} holds numbers ({', '.join(columns[:3])}): add a header, or if "
            "they are the columns' names, list them in data.columns"
        )


def _is_numeric(cells: pd.Series) -> bool:
    """Whether a column is meant to hold numbers, even if some of its cells do not."""
    if pd.api.types.is_float_dtype(cells) and cells.head(1).notna().any():
        return True
    cells = cells.dropna()
    if cells.empty or pd.api.types.is_bool_dtype(cells):
        return False
    if pd.api.types.is_numeric_dtype(cells):
        return True
    if isinstance(cells.dtype, pd.CategoricalDtype):
        return False
    return bool(cells.astype(str).str.strip().str.fullmatch(_LOOKS_NUMERIC).mean() >= 0.5)
