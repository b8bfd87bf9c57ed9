"""The one reader of users' tables: delimited text with a header, and `.npy`."""

import codecs
import csv
import io
import re
from collections import Counter
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from vcc_lightning.errors import InputError
from vcc_lightning.tables.writing import unescape

_SNIFFED_LINES = 50
# In order of preference: a file with semicolons or tabs may also hold decimal commas.
_DELIMITERS = ("\t", ";", ",")
# Before 3.1 pandas may miss the last digit unless asked not to, and from 3.1 it warns if asked.
_PANDAS_RELEASE = tuple(int(part) for part in pd.__version__.split(".")[:2])
_EXACT_FLOATS = {"float_precision": "round_trip"} if _PANDAS_RELEASE < (3, 1) else {}


@dataclass(frozen=True)
class Table:
    """Cells under text labels. The frame's index numbers the rows as the user would count them."""

    frame: pd.DataFrame
    source: str
    row_word: str = "row"

    def __post_init__(self) -> None:
        if self.frame.empty:
            raise InputError(f"{self.source} has no rows")

    def place(self, row: int, column: str) -> str:
        return f"{self.source}, {self.row_word} {row}, column {column!r}"


def as_table(values: Any, source: str = "the table") -> Table:
    """A table from a DataFrame or anything like an array. An array's columns are named 0, 1, …"""
    if not isinstance(values, pd.DataFrame):
        try:
            values = pd.DataFrame(values if isinstance(values, dict | pd.Series) else np.asarray(values))
        except (ValueError, TypeError) as error:
            raise InputError(f"{source} must have rows and columns: {error}") from error
    frame = values.set_axis([str(label) for label in values.columns], axis=1)
    return Table(frame.reset_index(drop=True), source)


def read_table(path: Path) -> Table:
    if not path.is_file():
        raise InputError(f"{path} is a folder, not a file" if path.is_dir() else f"there is no file {path}")
    try:
        if path.suffix.lower() == ".npy":
            return as_table(np.load(path, allow_pickle=False), str(path))
        try:
            return _read_text(path, _marked_encoding(path))
        except UnicodeDecodeError:
            return _read_text(path, "cp1252")
    except InputError:
        raise
    except (OSError, EOFError, ValueError, csv.Error) as error:
        cause = str(error).removeprefix("Error tokenizing data. C error: ").strip()
        raise InputError(f"cannot read {path}: {cause}") from error


def _marked_encoding(path: Path) -> str:
    with path.open("rb") as file:
        head = file.read(4096)
    if head.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        return "utf-16"
    if b"\0" in head:
        raise InputError(f"{path} is not a text table: save it as CSV")
    return "utf-8-sig"


def _read_text(path: Path, encoding: str) -> Table:
    with path.open(encoding=encoding) as file:
        lines = list(islice(file, _SNIFFED_LINES))
        delimiter = max(_DELIMITERS, key=lambda candidate: _lines_split_alike(lines, candidate))
        header_line, labels = _header(path, lines, delimiter)
        file.seek(0)
        frame = pd.read_csv(
            file,
            sep=delimiter,
            decimal=_decimal_mark("".join(lines[header_line:]), delimiter),
            skiprows=header_line,
            names=range(len(labels)),
            skip_blank_lines=False,
            skipinitialspace=True,
            low_memory=False,
            **_EXACT_FLOATS,
        )
        if frame.isna().all(axis=1).any():
            # pandas reads a blank row and a row of NA alike, and only the second counts as missing.
            file.seek(0)
            records = islice(csv.reader(file, delimiter=delimiter), header_line, None)
            frame = frame.drop([row for row, cells in enumerate(records) if _is_blank(cells)], errors="ignore")
    frame.columns = labels
    frame.index += header_line + 1
    return Table(frame, str(path), "line")


def _rows(lines: list[str], delimiter: str) -> list[tuple[int, list[str]]]:
    """The rows that are not blank, each with its line number."""
    reader = csv.reader(io.StringIO("".join(lines)), delimiter=delimiter, skipinitialspace=True)
    return [(reader.line_num, row) for row in reader if not _is_blank(row)]


def _is_blank(cells: list[str]) -> bool:
    return not any(cell.strip() for cell in cells)


def _lines_split_alike(lines: list[str], delimiter: str) -> int:
    widths = Counter(len(row) for _, row in _rows(lines, delimiter) if len(row) > 1)
    return max(widths.values(), default=0)


def _header(path: Path, lines: list[str], delimiter: str) -> tuple[int, list[str]]:
    rows = _rows(lines, delimiter)
    if len(rows) < 2:
        raise InputError(f"{path} has no rows")
    line, labels = rows[0]
    advice = "the first line must name every column, with no title or notes above it"
    for later_line, cells in rows:
        if len(cells) > len(labels):
            raise InputError(
                f"{path}, line {later_line} has {len(cells)} cells, but line {line} has {len(labels)}: {advice}"
            )
        # The first column may hold row names, and a spreadsheet may leave empty columns at the end.
        for position, (label, cell) in enumerate(zip(labels, cells, strict=False)):
            if position and cell.strip() and not label.strip():
                raise InputError(f"{path}, line {line} has no name for column {position + 1}: {advice}")
    return line, [unescape(label.strip()) for label in labels]


def _decimal_mark(body: str, delimiter: str) -> str:
    """A comma, if some number has one that cannot be a thousands separator. 1,234 alone stays text."""
    decisive = re.search(r"\d,(\d{1,2}|\d{4,})(?!\d)|(?<!\d)0,\d", body)
    return "," if delimiter != "," and decisive else "."
