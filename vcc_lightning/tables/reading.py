"""The one reader of users' tables: it finds the header under any titles, and parses the columns below it."""

import csv
import re
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import chain, islice
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from vcc_lightning.errors import InputError
from vcc_lightning.tables.cells import (
    MISSING,
    MOST_CELLS,
    SNIFFED_ROWS,
    WHITESPACE,
    WORKBOOKS,
    Record,
    Records,
    has_decimal_commas,
    is_value,
    mostly_text,
    parse_cells,
    require_bytes_fit,
    require_cells_fit,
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
class _Header:
    """The table's first row. In a lexicon without labels it holds weights."""

    line: int
    labels: list[str]  # the first is blank over R's row names
    margin: int  # empty columns to the table's left
    written_cells: int


def _find_header(head: list[Record], records: Records) -> _Header:
    """Pick the header among `head`, the file's first rows: the first row that is as wide as the table."""
    plain = [cells for _, cells in head if not _is_comment(cells)] or [cells for _, cells in head]
    tabular = [cells for cells in plain if len(_filled(cells)) > 1] or plain
    length = Counter(len(cells) for cells in reversed(tabular)).most_common(1)[0][0]
    usual = [cells for cells in tabular if len(cells) == length or records.delimiter is None]
    margin, end = min(_filled(cells)[0] for cells in tabular), max(_filled(cells)[-1] for cells in usual) + 1

    def is_full(cells: list[str]) -> bool:
        filled = _filled(cells)
        if _is_comment(cells) and (cells[0].strip() == "#" or not any(map(is_value, cells))):
            return False
        return filled[-1] + 1 == end and (len(filled) > 1 or end - margin <= 2)

    first = next((position for position, (_, cells) in enumerate(head) if is_full(cells)), 0)
    line, cells = head[first]
    if first and not _reads_as_labels(cells[margin:end]):
        names = [row[margin] for _, row in head[first:] if len(row) > margin]
        if (above := _as_header(head[first - 1][1], end, names, records)) is not None:
            line, cells = head[first - 1][0], above
    # Numbers further up are no title, but the first of some ragged rows.
    line, cells = next((row for row in head if row[0] < line and _is_numbers(row[1])), (line, cells))
    end = max(end, _filled(cells)[-1] + 1)
    labels = [unescape(cell.strip()) for cell in cells[margin:end]]
    return _Header(line, labels, margin, len(cells))


def _is_comment(cells: list[str]) -> bool:
    return cells[0].lstrip().startswith("#")


def _filled(cells: list[str]) -> list[int]:
    return [position for position, cell in enumerate(cells) if cell.strip()]


def _as_header(cells: list[str], end: int, names: list[str], records: Records) -> list[str] | None:
    """`cells`, the row just above the values, as a header. None if it is a title or a note."""
    bare = _uncommented(cells, records) if _is_comment(cells) else cells
    if _is_short(bare, end, names, records):
        return ["", *bare]
    if _is_comment(cells):
        return bare if _filled(bare)[-1:] == [end - 1] else None
    return cells if len(_filled(cells)) > 1 else None


def _is_numbers(cells: list[str]) -> bool:
    return not _is_comment(cells) and 2 * sum(map(is_value, cells)) > len(_filled(cells))


def _uncommented(cells: list[str], records: Records) -> list[str]:
    first = cells[0].strip().lstrip("#").strip().strip('"')
    return cells[1:] if records.delimiter == WHITESPACE and not first else [first, *cells[1:]]


def _reads_as_labels(cells: list[str]) -> bool:
    if len(cells) > 1 and not cells[0].strip():
        return True
    return not any(map(is_value, cells)) and any(cell.strip().lower() not in MISSING for cell in cells[1:] or cells)


def _is_short(cells: list[str], end: int, names: list[str], records: Records) -> bool:
    """Whether `cells` is a header as R writes it, with nothing over the row names, `names`."""
    if len(cells) != end - 1 or records.delimiter is None or len(_filled(cells)) != len(cells) or not cells:
        return False
    if records.quotes_first_cell:
        return True
    if len(cells) > 1 and not is_value(cells[0]) and all(map(is_value, cells[1:])):
        return False
    if mostly_text(names):
        return True
    # Under one name, 1,5 and 2,5 may be single numbers.
    counts = [[str(start + step) for step in range(len(names))] for start in (0, 1)]
    return (
        len(names) > 2 and names in counts and not any(map(is_value, cells)) and (end > 2 or records.delimiter != ",")
    )


@dataclass(frozen=True)
class Table:
    """A user's table: a DataFrame with text labels, indexed by the row numbers that the user sees in the file."""

    frame: pd.DataFrame
    source: str
    row_word: str = "row"
    header_line: int | None = None  # None if the labels were not read from a row
    decimal_commas: bool = False

    def place(self, row: int, column: str | int) -> str:
        """A cell's position for a message, as in `t.csv, line 4, column 'y'`."""
        return f"{self.source}, {self.row_word} {row}, column {column!r}"

    def require_rows(self) -> None:
        if self.frame.empty:
            raise InputError(f"{self.source} has no rows")

    def column(self, label: str) -> pd.Series:
        """The one column called `label`."""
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
                cells = pd.Series(parse_cells(cells.astype("string").fillna("").tolist(), False), cells.index)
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
    """Split `book.xlsx:SHEET` into the file and the sheet's name, which is None if there is none."""
    parts = _WITH_SHEET.fullmatch(str(path))
    return (Path(parts[1]), parts[2]) if parts else (path, None)


def read_table(
    path: Path, text: TextColumns = lambda header: [], most_cells: int = MOST_CELLS, names: Sequence[str] = ()
) -> Table:
    """Read a text table, a worksheet or an .npy array.

    Args:
        path: The file.
        text: Given the header, returns the positions of the columns that stay text.
        most_cells: A larger table is refused.
        names: Column names in lower case. A row that has them all is the header, whatever stands above it.

    Returns:
        A table whose columns are float64 where possible. In the others each cell is a float, a truth value or text.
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
        is_workbook = path.suffix.lower() in WORKBOOKS
        with sheet_records(path, sheet) if is_workbook else text_records(path, most_cells) as records:
            return _table(source, records, text, most_cells, names)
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
    header, word = _find_header(head, records), "line" if records.delimiter else "row"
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
            columns[position].append(_labels(cells) if position in kept else parse_cells(cells, decimal_commas))
    whole = {position: np.concatenate(parts or [np.empty(0)]) for position, parts in enumerate(columns)}
    frame = pd.DataFrame(whole, index=pd.Index(np.array(lines, dtype=np.int64)), copy=False)
    return Table(frame.set_axis(header.labels, axis=1), source, word, header.line, decimal_commas)


def _labels(cells: tuple[str, ...]) -> np.ndarray:
    labels = {cell: unescape(cell.strip()) for cell in set(cells)}
    return np.array([labels[cell] for cell in cells], dtype=object)


def _body(rows: Iterator[Record], header: _Header, source: str, word: str, *, in_sheet: bool) -> Iterator[Record]:
    """Yield the `rows` under the header, each cut or padded to its columns. A ragged row is refused."""
    start, end = header.margin, header.margin + len(header.labels)
    # The first column may hold row names.
    unnamed = [start + position for position, label in enumerate(header.labels) if position and not label]
    for line, cells in rows:
        if start or unnamed or len(cells) != end or not cells[-1]:
            if _is_comment(cells) and (len(cells) != end or not any(map(str.strip, cells[1:]))):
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
    """Refuse `numbers` [N, D] whose last row is the sum of the others, if one of that row's `labels` says so."""
    named = any(isinstance(label, str) and _TOTAL.fullmatch(label) for label in labels)
    if named and len(numbers) > 2 and np.allclose(np.nansum(numbers[:-1], 0), numbers[-1], rtol=1e-3):
        raise InputError(f"{place} holds the totals of the others: remove it")
