"""The rows of a text file or a worksheet, as cells of text with their line numbers."""

import codecs
import csv
import warnings
import zipfile
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass
from functools import partial
from itertools import chain, islice
from pathlib import Path
from typing import Any

from vcc_lightning.errors import InputError, listed
from vcc_lightning.tables.cells import is_value
from vcc_lightning.tables.limits import require_bytes_fit, require_cells_fit

SNIFFED_ROWS = 100
WHITESPACE = " "
WORKBOOKS = (".xlsx", ".xlsm")
# In order of preference: a file with tabs or semicolons may also hold decimal commas.
_DELIMITERS = ("\t", ";", ",")

Record = tuple[int, list[str]]


@dataclass(frozen=True)
class Records:
    rows: Iterator[Record]  # none of them blank
    delimiter: str | None  # None in a worksheet, whose rows end wherever their last cell is
    quotes_first_cell: bool = False


def encodings(path: Path) -> list[str]:
    """Those to try, in order."""
    with path.open("rb") as file:
        head = file.read(4096)
    if head.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        return ["utf-16"]
    if b"\0" not in head:
        return ["utf-8-sig", "cp1252"]
    for encoding, own, high in (("utf-16-le", head[::2], head[1::2]), ("utf-16-be", head[1::2], head[::2])):
        if b"\0" not in own and 2 * high.count(0) > len(high):
            return [encoding]
    raise InputError(f"{path} is not a text table: save it as CSV or .xlsx")


@contextmanager
def text_records(path: Path, encoding: str, most_cells: int) -> Iterator[Records]:
    with path.open(encoding=encoding) as file:
        head = list(islice((line for line in file if line.strip()), SNIFFED_ROWS))
        lines = [line for line in head if not line.lstrip().startswith("#")] or head
        delimiter = _delimiter(lines)
        # A cell takes a byte at least, so a smaller file cannot be over the limit.
        if path.stat().st_size > most_cells:
            file.seek(0)
            rows = sum(block.count("\n") for block in iter(partial(file.read, 1 << 24), ""))
            require_cells_fit(path, rows * len(next(_split(lines[-1:], delimiter))), most_cells)
        file.seek(0)
        yield Records(_numbered(path, file, delimiter), delimiter, bool(lines) and lines[-1].startswith('"'))


def _split(lines: Iterable[str], delimiter: str) -> Any:
    if delimiter == WHITESPACE:
        lines = (line.replace("\t", " ").strip() for line in lines)
    return csv.reader(lines, delimiter=delimiter, skipinitialspace=True)


def _numbered(path: Path, lines: Iterable[str], delimiter: str) -> Iterator[Record]:
    # The reader ends an open quote at the end of the file in silence, but then it swallows this blank line.
    reader, start, cells = _split(chain(lines, ["\n"]), delimiter), 1, []
    first_line = start
    try:
        for cells in reader:
            first_line, start = start, reader.line_num + 1
            if any(map(str.strip, cells)):
                yield first_line, cells
    except csv.Error as error:
        raise InputError(f"{path}, line {start} cannot be read ({error}): is a quote left open?") from error
    if cells:
        raise InputError(f"{path}, line {first_line} opens a quote that is never closed")


def _delimiter(lines: list[str]) -> str:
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


@contextmanager
def sheet_records(path: Path, name: str | None) -> Iterator[Records]:
    # It takes a noticeable time to import.
    from openpyxl import load_workbook

    with warnings.catch_warnings():
        # They are about styles and other features that are not read.
        warnings.filterwarnings("ignore", module="openpyxl")
        try:
            with zipfile.ZipFile(path) as archive:
                require_bytes_fit(f"{path}, unpacked,", sum(member.file_size for member in archive.infolist()))
            with closing(load_workbook(path, read_only=True, data_only=True)) as workbook:
                yield Records(_sheet_rows(_sheet(path, workbook.worksheets, name)), None)
        except (zipfile.BadZipFile, KeyError, SyntaxError) as error:
            raise InputError(f"{path} is damaged, or not an Excel workbook") from error


def _sheet(path: Path, sheets: list[Any], name: str | None) -> Any:
    titles = [sheet.title for sheet in sheets]
    if name is not None:
        if name not in titles:
            raise InputError(f"{path} has no sheet {name!r}; it has {listed(titles)}")
        return sheets[titles.index(name)]
    heads = [[sum(map(bool, cells)) for _, cells in islice(_sheet_rows(sheet), SNIFFED_ROWS)] for sheet in sheets]
    tables = [sheet for sheet, head in zip(sheets, heads, strict=True) if sum(width > 1 for width in head) > 1]
    tables = tables or [sheet for sheet, head in zip(sheets, heads, strict=True) if head] or sheets[:1]
    if len(tables) != 1:
        found = listed([sheet.title for sheet in tables])
        raise InputError(f"{path} has tables on the sheets {found}: name one, as in {path.name}:SHEET")
    return tables[0]


def _sheet_rows(sheet: Any) -> Iterator[Record]:
    # Some programs state a size that is too small, which would cut the table short.
    sheet.reset_dimensions()
    for line, values in enumerate(sheet.iter_rows(values_only=True), 1):
        cells = ["" if value is None else str(value) for value in values]
        if any(map(str.strip, cells)):
            yield line, cells
