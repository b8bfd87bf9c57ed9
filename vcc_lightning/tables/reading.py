"""The one reader of users' tables: it finds the header under any titles, and parses the columns below it."""

import csv
import re
from collections import Counter
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import chain, islice
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from vcc_lightning.errors import InputError, format_labels, pluralize
from vcc_lightning.tables.arrays import ARRAY_SUFFIXES, read_array, read_parquet, read_word_vectors
from vcc_lightning.tables.cells import (
    MISSING,
    MOST_CELLS,
    SNIFFED_ROWS,
    SPREADSHEET_ERROR,
    WHITESPACE,
    Record,
    Records,
    has_decimal_commas,
    is_value,
    mostly_text,
    parse_cells,
    require_bytes_fit,
    require_cells_fit,
    text_records,
)
from vcc_lightning.tables.workbooks import WORKBOOKS, sheet_records
from vcc_lightning.tables.writing import unescape

_CHUNK_CELLS = 500_000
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
    ends_in_numbers: bool  # whether the last column holds them


def _find_header(head: list[Record], records: Records) -> _Header:
    """Pick the header among `head`, the file's first rows: the first row that is as wide as the table."""
    plain = [cells for _, cells in head if not _is_comment(cells)] or [cells for _, cells in head]
    tabular = [cells for cells in plain if len(_filled(cells)) > 1] or plain
    length = Counter(len(cells) for cells in reversed(tabular)).most_common(1)[0][0]
    usual = [cells for cells in tabular if len(cells) == length or records.delimiter is None]
    margin, end = min(_filled(cells)[0] for cells in tabular), max(_filled(cells)[-1] for cells in usual) + 1

    # Remarks beside a few rows do not widen the table, though a header may name their column.
    widest = end
    while end > margin + 2 and _is_remarks([cells[end - 1] for cells in usual if len(cells) >= end], len(usual)):
        end -= 1

    def is_full(cells: list[str]) -> bool:
        filled = _filled(cells)
        if _is_comment(cells) and (cells[0].strip() == "#" or not any(map(is_value, cells))):
            return False
        return end <= filled[-1] + 1 <= widest and (len(filled) > 1 or end - margin <= 2)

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
    last = [row[end - 1] for at, row in head if at > line and len(row) == end and row[end - 1].strip()]
    return _Header(line, labels, margin, len(cells), bool(last) and all(map(is_value, last)))


def _is_remarks(column: list[str], rows: int) -> bool:
    filled = [cell for cell in column if cell.strip()]
    return 2 * len(filled) < rows and not any(map(is_value, filled))


def _is_comment(cells: list[str]) -> bool:
    return cells[0].lstrip().startswith("#")


def _filled(cells: list[str]) -> list[int]:
    return [position for position, cell in enumerate(cells) if cell.strip()]


def _as_header(cells: list[str], end: int, names: list[str], records: Records) -> list[str] | None:
    """`cells`, the row just above the values, as a header. None if it is a title or a note."""
    bare = _uncommented(cells, records) if _is_comment(cells) else cells
    # A comment of one cell is a sentence, and not a name with row names to its left.
    if _is_short(bare, end, names, records) and (len(bare) > 1 or not _is_comment(cells)):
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
    left_out: list[str] = field(default_factory=list)  # what the reader passed over, in words
    doubts: list[str] = field(default_factory=list)  # reasons to think that the rows are not what the user means
    uncalculated: dict[str, str] = field(default_factory=dict)  # a formula's cell without a value, by column
    hidden_columns: list[str] = field(default_factory=list)
    texts: dict[str, list[str]] = field(default_factory=dict)  # the cells as written, of columns that may name the rows

    def doubts_about(self, columns: Collection[str], *, named: bool = False) -> list[str]:
        """The doubts that bear on `columns`. A column that the user has `named` may be hidden."""
        formulas = [
            f"{self.source}, cell {cell} is a formula that was never calculated: open the workbook in a spreadsheet, "
            "and save it"
            for label, cell in self.uncalculated.items()
            if label in columns
        ]
        hidden = [
            f"{self.source}, column {label!r} is hidden: show it, or delete it"
            for label in self.hidden_columns
            if label in columns and not named
        ]
        return [*formulas, *hidden, *self.doubts]

    def describe(self, content: str, *left_out: str) -> str:
        """One line on how the file was read. `content` says what it held."""
        parts = [*left_out, *self.left_out]
        return f"Read {content} from {self.source}." + (f" Left out {'; '.join(parts)}." if parts else "")

    def place(self, row: int, column: str | int) -> str:
        """A cell's position for a message, as in `t.csv, line 4, column 'y'`."""
        return f"{self.source}, {self.row_word} {row}, column {column!r}"

    def require_rows(self) -> None:
        if self.frame.empty:
            raise InputError(f"{self.source} has no rows")

    def column(self, label: str) -> pd.Series:
        """The one column called `label`."""
        labels = self.frame.columns
        label = spelling_in(labels, label)
        if label not in labels and label.lstrip("# ") in labels[:1]:
            # The reader took its # for the mark of a commented header.
            label = labels[0]
        if label not in labels:
            raise InputError(f"{self.source} has no column {label!r}; it has {format_labels(list(labels), 30)}")
        if isinstance(cells := self.frame[label], pd.DataFrame):
            raise InputError(f"{self.source} has more than one column named {label!r}")
        return cells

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


def spelling_in(labels: Collection[str], label: str) -> str:
    """`label` as `labels` spell it, if just one of them differs from it only in letter case."""
    alike = [] if label in labels else [own for own in labels if own.casefold() == label.casefold()]
    return alike[0] if len(alike) == 1 else label


def as_table(values: Any, source: str = "the table") -> Table:
    """A table from a DataFrame or anything like an array. An array's columns are named 0, 1, …"""
    if not isinstance(values, pd.DataFrame):
        try:
            # pandas reads a masked entry as missing.
            is_ready = isinstance(values, dict | pd.Series | np.ma.MaskedArray)
            values = pd.DataFrame(values if is_ready else np.asarray(values), copy=np.size(values) < MOST_CELLS // 10)
        except (ValueError, TypeError) as error:
            raise InputError(f"{source} must have rows and columns: {error}") from error
    frame = values.set_axis([str(label) for label in values.columns], axis=1)
    return Table(frame.reset_index(drop=True), source)


def with_index_column(table: Any) -> Any:
    """`table`, where a DataFrame's labels of rows become a first column without a name, as in a file that R wrote."""
    index = getattr(table, "index", None)
    if not isinstance(table, pd.DataFrame) or pd.api.types.is_integer_dtype(index) or "" in table:
        return table
    return pd.concat([pd.DataFrame({"": list(map(str, table.index))}), table.reset_index(drop=True)], axis=1)


def file_and_sheet(path: Path) -> tuple[Path, str | None]:
    """Split `book.xlsx:SHEET` into the file and the sheet's name, which is None if there is none."""
    parts = _WITH_SHEET.fullmatch(str(path))
    return (Path(parts[1]), parts[2]) if parts else (path, None)


def read_table(
    path: Path,
    text: TextColumns = lambda header: [],
    most_cells: int = MOST_CELLS,
    names: Sequence[str] = (),
    *,
    word_vectors: bool = False,
) -> Table:
    """Read a text table, a worksheet, a Parquet file or an array.

    Args:
        path: The file.
        text: Given the header, returns the positions of the columns that stay text.
        most_cells: A larger table is refused.
        names: Column names in lower case. A row that has them all is the header, whatever stands above it.
        word_vectors: Whether a text file may be in the format of word2vec or GloVe.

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
        if (whole := _read_whole(path, word_vectors)) is not None:
            # An array takes far less memory than text does.
            require_cells_fit(path, whole.size, most_cells * (5 if most_cells == MOST_CELLS else 1))
            return as_table(with_index_column(whole), source)
        is_workbook = path.suffix.lower() in WORKBOOKS
        with sheet_records(path, sheet) if is_workbook else text_records(path, most_cells) as records:
            return _table(source, records, text, most_cells, names)
    except InputError:
        raise
    except (OSError, EOFError, ValueError, csv.Error) as error:
        raise InputError(f"cannot read {path}: {error}") from error


def _read_whole(path: Path, word_vectors: bool) -> np.ndarray | pd.DataFrame | None:
    """The content of a file that a library reads in one call. None for a text table or a workbook."""
    if (suffix := path.suffix.lower()) in ARRAY_SUFFIXES:
        return read_array(path)
    if suffix in (".parquet", ".pq"):
        return read_parquet(path)
    return read_word_vectors(path) if word_vectors and suffix not in WORKBOOKS else None


def _table(source: str, records: Records, text: TextColumns, most_cells: int, names: Sequence[str]) -> Table:
    head = list(islice(records.rows, SNIFFED_ROWS))
    if not head:
        raise InputError(f"{source} has no rows")
    first_line = head[0][0]
    named = (at for at, (_, cells) in enumerate(head) if {cell.strip().lower() for cell in cells}.issuperset(names))
    head = head[next(named, 0) :]
    header, word = _find_header(head, records), "line" if records.delimiter else "row"
    below = (row for row in chain(head, records.rows) if row[0] > header.line)
    body = _body(below, header, source, word, records)
    kept = text(header.labels)
    lines: list[int] = []
    columns: list[list[np.ndarray]] = [[] for _ in header.labels]
    decimal_commas, texts = has_decimal_commas(header.labels), dict[int, list[str]]()
    while chunk := list(islice(body, 1 + _CHUNK_CELLS // len(columns))):
        numbers, rows = zip(*chunk, strict=True)
        if not lines:
            decimal_commas = has_decimal_commas(chain(header.labels, *rows))
            firsts = enumerate(zip(*rows[:SNIFFED_ROWS], strict=True))
            texts = {at: [] for at, cells in firsts if not at or mostly_text(list(cells))}
        lines += numbers
        require_cells_fit(source, len(lines) * len(columns), most_cells)
        for position, cells in enumerate(zip(*rows, strict=True)):
            columns[position].append(_labels(cells) if position in kept else parse_cells(cells, decimal_commas))
            if position in texts:
                texts[position].extend(_labels(cells))
    whole = {position: np.concatenate(parts or [np.empty(0)]) for position, parts in enumerate(columns)}
    frame = pd.DataFrame(whole, index=pd.Index(np.array(lines, dtype=np.int64)), copy=False)
    if hidden := sorted(records.hidden_lines.intersection(lines)):
        records.doubts.append(
            f"{source} has {pluralize(len(hidden), 'hidden row')}, from row {hidden[0]} on: show them, or delete them"
        )
    labels = dict(enumerate(header.labels, header.margin))
    return Table(
        frame.set_axis(header.labels, axis=1),
        source,
        word,
        header.line,
        decimal_commas,
        [*records.left_out, *([f"what stands above {word} {header.line}"] if first_line < header.line else [])],
        records.doubts,
        {labels[at]: cell for at, cell in records.uncalculated.items() if at in labels},
        [label for at, label in labels.items() if at in records.hidden_columns],
        {header.labels[at]: cells for at, cells in texts.items()},
    )


def _labels(cells: tuple[str, ...]) -> np.ndarray:
    labels = {cell: unescape(cell.strip()) for cell in set(cells)}
    return np.array([labels[cell] for cell in cells], dtype=object)


def _body(rows: Iterator[Record], header: _Header, source: str, word: str, records: Records) -> Iterator[Record]:
    """Yield the `rows` under the header, each cut or padded to its columns. A ragged row is refused.

    Comments, repeats of the header and remarks to the right of the table are passed over and noted in `records`.
    """
    start, end = header.margin, header.margin + len(header.labels)
    # The first column may hold row names.
    unnamed = [start + position for position, label in enumerate(header.labels) if position and not label]
    passed = {"comment": list[int](), "remark": list[int](), "second header": list[int]()}
    # A first row of numbers may be data, and so may a single name.
    may_recur = len(header.labels) > 1 and not any(map(is_value, header.labels))
    for line, cells in rows:
        if may_recur and len(cells) >= end and cells[end - 1].strip().lower() == header.labels[-1].lower():
            # Files that were joined have it, and each may start with a byte order mark.
            own = [cell.strip().lstrip("\ufeff").lower() for cell in cells[start:end]]
            if own == [label.lower() for label in header.labels]:
                passed["second header"].append(line)
                continue
        if start or unnamed or len(cells) != end or not cells[-1] or cells[0][:1] == "#":
            error = SPREADSHEET_ERROR.fullmatch(cells[0].strip())
            if error and error[0] != "#N/A" and not records.doubts:
                records.doubts.append(f"{source}, {word} {line} starts with a spreadsheet's error, {error[0]}")
            is_comment = _is_comment(cells) and (len(cells) != end or not any(map(str.strip, cells[1:])))
            if is_comment and not (error and error[0] == "#N/A" and (len(cells) == end or not records.delimiter)):
                passed["comment"].append(line)
                continue
            if _has_remark(cells, end, header, records):
                passed["remark"].append(line)
                cells = cells[:end]
            if records.delimiter is None:
                cells = cells + [""] * (end - len(cells))
            elif len(cells) < end or any(map(str.strip, cells[header.written_cells :])):
                raise InputError(
                    f"{source}, line {line} has {pluralize(len(cells), 'cell')}, but the "
                    f"table's first row, line {header.line}, has {header.written_cells}"
                )
            for position in (*range(start), *unnamed, *range(end, len(cells))):
                if cells[position].strip():
                    raise InputError(
                        f"{source}, {word} {header.line} is empty in column {position + 1}, above "
                        f"{cells[position].strip()!r}: every column needs a name, and every weight a value"
                    )
        yield line, cells[start:end]
    for kind, lines in passed.items():
        if lines:
            more = f" and {len(lines) - 1:,} more" if len(lines) > 1 else ""
            records.left_out.append(f"a {kind} in {word} {lines[0]}{more}")


def _has_remark(cells: list[str], end: int, header: _Header, records: Records) -> bool:
    """Whether there is text beyond the table's `end` that no stray delimiter can have pushed there."""
    beyond = [cell for cell in cells[end:] if cell.strip()]
    if not beyond or is_value(beyond[0]):
        return False
    has_own_column = records.delimiter is None or len(cells) <= header.written_cells
    # A last column of text would end in text after a shift too.
    return has_own_column or (header.ends_in_numbers and is_value(cells[end - 1]))
