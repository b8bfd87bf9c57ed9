"""The one reader of users' tables: delimited text, `.xlsx` and `.npy`."""

import csv
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import chain, islice
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from vcc_lightning.errors import InputError
from vcc_lightning.tables.cells import has_decimal_commas, values_of
from vcc_lightning.tables.header import Header, find_header, is_comment
from vcc_lightning.tables.limits import MOST_CELLS, require_bytes_fit, require_cells_fit
from vcc_lightning.tables.records import (
    SNIFFED_ROWS,
    WORKBOOKS,
    Record,
    Records,
    encodings,
    sheet_records,
    text_records,
)
from vcc_lightning.tables.writing import unescape

_CHUNK_CELLS = 500_000
_TOTAL = re.compile(r"(grand )?(total|sum)s?:?", re.IGNORECASE)
_WITH_SHEET = re.compile(r"(.*\.xls[xm]):(.+)", re.IGNORECASE)

# Given the header: the positions of the columns that are kept as they are written.
TextColumns = Callable[[list[str]], list[int]]


@dataclass(frozen=True)
class Table:
    """Cells under text labels. The frame's index numbers the rows as the user would count them."""

    frame: pd.DataFrame
    source: str
    row_word: str = "row"
    header_line: int | None = None  # None if the labels were not read from a row
    decimal_commas: bool = False

    def place(self, row: int, column: str | int) -> str:
        return f"{self.source}, {self.row_word} {row}, column {column!r}"

    def require_rows(self) -> None:
        if self.frame.empty:
            raise InputError(f"{self.source} has no rows")

    def column(self, label: str) -> pd.Series:
        labels = list(self.frame.columns)
        if label not in labels and label.lstrip("# ") in labels[:1]:
            # The reader took its # for the mark of a commented header.
            label = labels[0]
        if label not in labels:
            raise InputError(f"{self.source} has no column {label!r}; it has {', '.join(map(repr, labels))}")
        if labels.count(label) > 1:
            raise InputError(f"{self.source} has more than one column named {label!r}")
        return self.frame[label]

    def numbers(self, label: str) -> np.ndarray:
        """A column as float64, with NaN where a value is missing."""
        cells = self.column(label)
        if pd.api.types.is_complex_dtype(cells):
            raise InputError(f"{self.source}, column {label!r} holds complex numbers")
        if not pd.api.types.is_numeric_dtype(cells):
            if self.header_line is None:
                cells = pd.Series(values_of(cells.astype("string").fillna("").tolist(), False), cells.index)
            if (unread := cells.map(lambda cell: isinstance(cell, str))).any():
                raise InputError(f"{self.place(unread.idxmax(), label)}: {cells[unread.idxmax()]!r} is not a number")
        numbers = cells.to_numpy(dtype=np.float64, na_value=np.nan)
        if np.isinf(numbers).any():
            raise InputError(f"{self.place(cells.index[np.isinf(numbers).argmax()], label)}: the value is infinite")
        return numbers


def as_table(values: Any, source: str = "the table") -> Table:
    """A table from a DataFrame or anything like an array. An array's columns are named 0, 1, …"""
    if not isinstance(values, pd.DataFrame):
        try:
            values = pd.DataFrame(values if isinstance(values, dict | pd.Series) else np.asarray(values))
        except (ValueError, TypeError) as error:
            raise InputError(f"{source} must have rows and columns: {error}") from error
    frame = values.set_axis([str(label) for label in values.columns], axis=1)
    return Table(frame.reset_index(drop=True), source)


def file_and_sheet(path: Path) -> tuple[Path, str | None]:
    """A worksheet is named as in book.xlsx:SHEET."""
    parts = _WITH_SHEET.fullmatch(str(path))
    return (Path(parts[1]), parts[2]) if parts else (path, None)


def read_table(
    path: Path, text: TextColumns = lambda header: [], most_cells: int = MOST_CELLS, names: Sequence[str] = ()
) -> Table:
    """A column holds floats if it can. Otherwise each cell is a float, a truth value or its text.

    A row with all of `names`, which are in lower case, is the header whatever stands above it.
    """
    source, (path, sheet) = str(path), file_and_sheet(path)
    try:
        if not path.is_file():
            raise InputError(f"{path} is a folder, not a file" if path.is_dir() else f"there is no file {path}")
        require_bytes_fit(path, path.stat().st_size)
        if not path.stat().st_size:
            raise InputError(f"{path} has no rows: it is empty")
        if path.suffix.lower() == ".npy":
            array = np.lib.format.open_memmap(path, "r")
            require_cells_fit(path, array.size, most_cells)
            return as_table(array, source)
        if path.suffix.lower() in WORKBOOKS:
            with sheet_records(path, sheet) as records:
                return _table(source, records, text, most_cells, names)
        for encoding in encodings(path):
            with suppress(UnicodeDecodeError), text_records(path, encoding, most_cells) as records:
                return _table(source, records, text, most_cells, names)
        raise InputError(f"{path} is not in UTF-8, UTF-16 or Windows-1252: save it as UTF-8")
    except InputError:
        raise
    except (OSError, EOFError, ValueError, csv.Error) as error:
        raise InputError(f"cannot read {path}: {error}") from error


def _table(source: str, records: Records, text: TextColumns, most_cells: int, names: Sequence[str]) -> Table:
    head = list(islice(records.rows, SNIFFED_ROWS))
    if not head:
        raise InputError(f"{source} has no rows")
    named = (at for at, (_, cells) in enumerate(head) if {cell.strip().lower() for cell in cells}.issuperset(names))
    head = head[next(named, 0) :]
    header, word = find_header(head, records), "line" if records.delimiter else "row"
    below = (row for row in chain(head, records.rows) if row[0] > header.line)
    body = _body(below, header, source, word, in_sheet=records.delimiter is None)
    kept = text(header.labels)
    lines: list[int] = []
    columns: list[list[np.ndarray]] = [[] for _ in header.labels]
    decimal_commas = has_decimal_commas(header.labels)
    while chunk := list(islice(body, 1 + _CHUNK_CELLS // len(columns))):
        numbers, rows = zip(*chunk, strict=True)
        if not lines:
            decimal_commas = has_decimal_commas(chain(header.labels, *rows))
        lines += numbers
        require_cells_fit(source, len(lines) * len(columns), most_cells)
        for position, cells in enumerate(zip(*rows, strict=True)):
            columns[position].append(_labels(cells) if position in kept else values_of(cells, decimal_commas))
    whole = {position: np.concatenate(parts or [np.empty(0)]) for position, parts in enumerate(columns)}
    frame = pd.DataFrame(whole, index=pd.Index(np.array(lines, dtype=np.int64)), copy=False)
    return Table(frame.set_axis(header.labels, axis=1), source, word, header.line, decimal_commas)


def _labels(cells: tuple[str, ...]) -> np.ndarray:
    labels = {cell: unescape(cell.strip()) for cell in set(cells)}
    return np.array([labels[cell] for cell in cells], dtype=object)


def _body(rows: Iterator[Record], header: Header, source: str, word: str, *, in_sheet: bool) -> Iterator[Record]:
    """The rows under the header, each with exactly its columns."""
    start, end = header.margin, header.margin + len(header.labels)
    # The first column may hold row names.
    unnamed = [start + position for position, label in enumerate(header.labels) if position and not label]
    for line, cells in rows:
        if start or unnamed or len(cells) != end or not cells[-1]:
            if is_comment(cells) and (len(cells) != end or not any(map(str.strip, cells[1:]))):
                continue
            if in_sheet:
                cells = cells + [""] * (end - len(cells))
            elif len(cells) < end or any(map(str.strip, cells[header.written_cells :])):
                raise InputError(
                    f"{source}, line {line} has {len(cells)} {'cell' if len(cells) == 1 else 'cells'}, but the "
                    f"table's first row, line {header.line}, has {header.written_cells}"
                )
            for position in (*range(start), *unnamed, *range(end, len(cells))):
                if cells[position].strip():
                    raise InputError(
                        f"{source}, {word} {header.line} is empty in column {position + 1}, above "
                        f"{cells[position].strip()!r}: every column needs a name, and every weight a value"
                    )
        yield line, cells[start:end]


def refuse_totals(place: str, labels: Iterable[Any], numbers: np.ndarray) -> None:
    """A spreadsheet's last row of sums, with one of `labels` to say so, would pass for one more row."""
    named = any(isinstance(label, str) and _TOTAL.fullmatch(label) for label in labels)
    if named and len(numbers) > 2 and np.allclose(np.nansum(numbers[:-1], 0), numbers[-1], rtol=1e-3):
        raise InputError(f"{place} holds the totals of the others: remove it")
