"""From a file to rows of cells, and from a cell's text to its value, within the limits on a table's size."""

import csv
import math
import re
import unicodedata
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from itertools import chain, islice
from pathlib import Path
from typing import Any

import charset_normalizer
import numpy as np
import pandas as pd

from vcc_lightning.errors import InputError

MOST_BYTES = 2 * 10**9
MOST_CELLS = 10**8
# The solver holds about ten float64 copies of a lexicon.
MOST_LEXICON_CELLS = 5 * 10**7
MISSING = frozenset(("", "na", "n/a", "#n/a", "nan", "null", "none"))
SPREADSHEET_ERROR = re.compile(r"#([A-Z/0_]+[!?]|N/A)")
_TRUTH = {"true": True, "false": False}
_NUMBER = re.compile(r"[-+]?((\d+[.,]?\d*|[.,]\d+)(e[-+]?\d+)?|inf|infinity)")
_LEADING_ZERO = re.compile(r"0\d+")
# Its mark may part thousands.
_UNCLEAR = re.compile(r"[-+]?[1-9]\d{0,2}[.,]\d{3}")
SNIFFED_ROWS = 100
WHITESPACE = " "
# By preference, where several can decode a file.
_ENCODINGS = {"utf_8": 0, "utf_16": 0, "cp1252": 1, "utf_16_le": 2, "utf_16_be": 2}
# In order of preference: a file with tabs or semicolons may also hold decimal commas.
_DELIMITERS = ("\t", ";", ",")
_FORMAT_ADVICE = "Save a table as UTF-8 CSV or .xlsx, and an array as .npy"
Record = tuple[int, list[str]]


def require_bytes_fit(source: object, size: int) -> None:
    if size > MOST_BYTES:
        raise InputError(f"{source} holds {size / 1e9:.1f} GB, and the limit for a table is {MOST_BYTES / 1e9:g} GB")


def require_cells_fit(source: object, cells: int, most: int) -> None:
    if cells > most:
        raise InputError(f"{source} has {cells:,} cells or more, and the limit is {most:,}")


def require_lexicon_fits(source: object, data: int, hypotheses: int) -> None:
    if data * hypotheses > MOST_LEXICON_CELLS:
        raise InputError(
            f"{source} has {data:,} data and {hypotheses:,} hypotheses: as a matrix that is {data * hypotheses:,} "
            f"cells, and the limit for a lexicon is {MOST_LEXICON_CELLS:,}"
        )


def has_decimal_commas(cells: Iterable[str]) -> bool:
    """Whether some number has a comma that cannot part thousands, and no number has a decimal point."""
    cells = set(cells)
    return _has_decimal_mark(cells, ",") and not _has_decimal_mark(cells, ".")


def _has_decimal_mark(cells: set[str], mark: str) -> bool:
    texts = (cell.strip().lower() for cell in cells if mark in cell)
    return any(_NUMBER.fullmatch(text) and not _UNCLEAR.fullmatch(text) for text in texts)


def parse_cell(cell: str, decimal_commas: bool) -> float | bool | str:
    """A cell as a number, a truth value, NaN if it is missing, or else its text.

    1,234 is a number only if the table has `decimal_commas`, and then 1.234 is not.
    """
    text = cell.strip().lower().replace("−", "-")
    if text in MISSING:
        return math.nan
    if _NUMBER.fullmatch(text) and not (_UNCLEAR.fullmatch(text) and ("," in text) != decimal_commas):
        return float(text.replace(",", "."))
    return _TRUTH.get(text, cell.strip())


def is_value(cell: str) -> bool:
    """Whether `cell` is written as a number or a truth value, with either decimal mark."""
    text = cell.strip().lower().replace("−", "-")
    return text in _TRUTH or text == "nan" or bool(_NUMBER.fullmatch(text))


def mostly_text(cells: list[str]) -> bool:
    """Whether over half of `cells` are words. A stray word among numbers is a mistake, and not a label."""
    words = sum(bool(cell) and (not is_value(cell) or bool(_LEADING_ZERO.fullmatch(cell))) for cell in cells)
    return 2 * words > len(cells)


def parse_cells(cells: Sequence[str], decimal_commas: bool) -> np.ndarray:
    """A column's cells as float64 if each is a number or missing, and otherwise as the objects of `parse_cell`."""
    joined = "\n".join(cells)
    # Python would read 1_0 as ten.
    if "_" not in joined and not (decimal_commas and "." in joined):
        try:
            return np.array([cell.replace(",", ".") for cell in cells] if decimal_commas else cells, dtype=np.float64)
        except ValueError:
            pass
    values = {cell: parse_cell(cell, decimal_commas) for cell in set(cells)}
    numeric = all(isinstance(value, float) for value in values.values())
    return np.array([values[cell] for cell in cells], dtype=np.float64 if numeric else object)


@dataclass(frozen=True)
class Records:
    """The rows of a file as text, each with its line number."""

    rows: Iterator[Record]  # none of them blank
    delimiter: str | None  # None in a worksheet, whose rows end wherever their last cell is
    quotes_first_cell: bool = False
    left_out: list[str] = field(default_factory=list)  # in words
    doubts: list[str] = field(default_factory=list)
    # Of a worksheet. Columns are counted from 0.
    hidden_lines: set[int] = field(default_factory=set)
    hidden_columns: set[int] = field(default_factory=set)
    uncalculated: dict[int, str] = field(default_factory=dict)  # the first such cell, by column


@contextmanager
def text_records(path: Path, most_cells: int) -> Iterator[Records]:
    """Open a text table of at most `most_cells` cells, whose encoding and delimiter are not known."""
    # The rows are read as a stream, so that a large file is not held twice.
    with path.open(encoding=_encoding(path)) as file:
        head = list(islice((line for line in file if line.strip()), SNIFFED_ROWS))
        lines = [line for line in head if not line.lstrip().startswith("#")] or head
        delimiter = _delimiter(lines)
        # A cell takes a byte at least, so a smaller file cannot be over the limit.
        if path.stat().st_size > most_cells:
            file.seek(0)
            rows = sum(block.count("\n") for block in iter(partial(file.read, 1 << 24), ""))
            require_cells_fit(path, rows * len(next(_split(lines[-1:], delimiter))), most_cells)
        file.seek(0)
        doubts, is_quoted = list[str](), bool(lines) and lines[-1].startswith('"')
        yield Records(_numbered_rows(path, file, delimiter, doubts), delimiter, is_quoted, doubts=doubts)


def _encoding(path: Path) -> str:
    content = path.read_bytes()
    found = charset_normalizer.from_bytes(content, threshold=1.0, cp_isolation=list(_ENCODINGS))
    # The library ranks by how natural the text looks, which for a short table of symbols can put mojibake first.
    names = sorted((match.encoding for match in found if "\0" not in str(match)), key=_ENCODINGS.__getitem__)
    is_plain = content.count(0) < len(content) / 4 and not content.startswith((b"\xff\xfe", b"\xfe\xff", b"PK"))
    if is_plain and 0 in content:
        # In UTF-16 about every second byte would be 0.
        line = content.count(b"\n", 0, content.index(0)) + 1
        raise InputError(f"{path} is not a text table: line {line} has a NUL character. {_FORMAT_ADVICE}")
    if not names:
        raise InputError(f"{path} is not a text table in UTF-8, UTF-16 or Windows-1252. {_FORMAT_ADVICE}")
    return "utf-8-sig" if names[0] == "utf_8" else names[0]


def _split(lines: Iterable[str], delimiter: str) -> Any:
    if delimiter == WHITESPACE:
        lines = (line.replace("\t", " ").strip() for line in lines)
    return csv.reader(lines, delimiter=delimiter, skipinitialspace=True)


def _numbered_rows(path: Path, lines: Iterable[str], delimiter: str, doubts: list[str]) -> Iterator[Record]:
    """Yield each row that is not blank. A quote that swallows other rows is added to `doubts`."""
    # The reader ends an open quote at the end of the file in silence, but then it swallows this blank line.
    reader, start, cells = _split(chain(lines, ["\n"]), delimiter), 1, []
    first_line = start
    try:
        for cells in reader:
            first_line, start = start, reader.line_num + 1
            if start > first_line + 1 and not doubts and _swallows_rows(cells, delimiter):
                doubts.append(
                    f'{path}, line {first_line} has a quote (") that swallows the lines up to {start - 1}: put that '
                    "cell in quotes, and write its own quote twice"
                )
            if any(map(str.strip, cells)):
                yield first_line, cells
    except csv.Error as error:
        raise InputError(f"{path}, line {start} cannot be read ({error}): is a quote left open?") from error
    if cells:
        raise InputError(f"{path}, line {first_line} opens a quote that is never closed")


def _swallows_rows(cells: list[str], delimiter: str) -> bool:
    """Whether a row that spans several lines has rows of numbers in one cell, and not a text with line breaks."""
    inner = (line.split(delimiter) for cell in cells for line in cell.splitlines()[:-1])
    return delimiter == WHITESPACE or any(
        len(own) > 1 and 2 * sum(map(is_value, own[1:])) >= len(cells) - 1 > 0 for own in inner
    )


def _delimiter(lines: list[str]) -> str:
    """The delimiter that splits most of `lines` into the same number of cells."""
    rows = {delimiter: list(_split(lines, delimiter)) for delimiter in (*_DELIMITERS, WHITESPACE)}
    widths = {delimiter: Counter(len(row) for row in split if len(row) > 1) for delimiter, split in rows.items()}
    # One line that splits may be a title, or a header of two words over a single column.
    usable = [delimiter for delimiter, counts in widths.items() if counts.total() >= min(2, len(lines))]
    if not usable:
        return _DELIMITERS[0]

    def merit(delimiter: str) -> tuple[int, float]:
        cells = [cell for row in rows[delimiter][-10:] for cell in row[:100]]
        return max(widths[delimiter].values(), default=0), sum(map(is_value, cells)) / max(1, len(cells))

    best = max(usable, key=lambda delimiter: (delimiter != WHITESPACE, merit(delimiter)[0]))
    # The commas of a whitespace table are decimal marks, or are in its title.
    if best == "," and WHITESPACE in usable and merit(WHITESPACE)[1] > merit(best)[1]:
        return WHITESPACE if merit(WHITESPACE)[0] >= merit(best)[0] else best
    return best


def as_label(cell: Any) -> str:
    """A cell as text, and "" if it is missing. 3.0 is 3, since pandas may hold either."""
    text = "" if pd.isna(cell) else unicodedata.normalize("NFC", str(cell).strip())
    return re.sub(r"^(-?\d+)\.0$", r"\1", text)
