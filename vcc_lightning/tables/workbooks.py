"""The rows of an Excel worksheet, and what a reader of its values would miss: hidden cells and stale formulas."""

import re
import warnings
import zipfile
from collections.abc import Iterator
from contextlib import closing, contextmanager
from itertools import islice
from pathlib import Path
from typing import Any
from xml.etree.ElementTree import iterparse

from vcc_lightning.errors import InputError, format_labels
from vcc_lightning.tables.cells import SNIFFED_ROWS, Record, Records, require_bytes_fit

WORKBOOKS = (".xlsx", ".xlsm")


@contextmanager
def sheet_records(path: Path, name: str | None) -> Iterator[Records]:
    """Open the worksheet called `name`, or else the only visible one that holds a table."""
    # It takes a noticeable time to import.
    from openpyxl import load_workbook

    with warnings.catch_warnings():
        # They are about styles and other features that are not read.
        warnings.filterwarnings("ignore", module="openpyxl")
        try:
            with zipfile.ZipFile(path) as archive:
                require_bytes_fit(f"{path}, unpacked,", sum(member.file_size for member in archive.infolist()))
                # Programs that cannot calculate save 0 for every formula, and ask Excel to calculate on opening.
                is_stale = bool(re.search(rb'fullCalcOnLoad="(1|true)"', archive.read("xl/workbook.xml")))
            with closing(load_workbook(path, read_only=True, data_only=True)) as workbook:
                sheet = _sheet(path, workbook.worksheets, name)
                records = Records(_sheet_rows(sheet), None)
                if len(workbook.worksheets) > 1:
                    records.left_out.append(f"every sheet but {sheet.title!r}")
                if name is None and sheet.sheet_state != "visible":
                    records.doubts.append(
                        f"the only table in {path} is on a hidden sheet: to read it, write {path.name}:{sheet.title}"
                    )
                _inspect(sheet, records, zero_is_stale=is_stale)
                yield records
        except (zipfile.BadZipFile, KeyError, SyntaxError) as error:
            raise InputError(f"{path} is damaged, or not an Excel workbook") from error


def _sheet(path: Path, sheets: list[Any], name: str | None) -> Any:
    """The sheet called `name`, or the only one of `sheets` with a table. Visible ones come first."""
    titles = [sheet.title for sheet in sheets]
    if name is not None:
        if name not in titles:
            raise InputError(f"{path} has no sheet {name!r}; it has {format_labels(titles)}")
        return sheets[titles.index(name)]
    heads = [[sum(map(bool, cells)) for _, cells in islice(_sheet_rows(sheet), SNIFFED_ROWS)] for sheet in sheets]
    tables = [sheet for sheet, head in zip(sheets, heads, strict=True) if sum(width > 1 for width in head) > 1]
    tables = tables or [sheet for sheet, head in zip(sheets, heads, strict=True) if head] or sheets[:1]
    tables = [sheet for sheet in tables if sheet.sheet_state == "visible"] or tables
    if len(tables) != 1:
        found = format_labels([sheet.title for sheet in tables])
        raise InputError(f"{path} has tables on the sheets {found}: name one, as in {path.name}:SHEET")
    return tables[0]


def _sheet_rows(sheet: Any) -> Iterator[Record]:
    # Some programs state a size that is too small, which would cut the table short.
    sheet.reset_dimensions()
    for line, values in enumerate(sheet.iter_rows(values_only=True), 1):
        cells = ["" if value is None else str(value) for value in values]
        if any(map(str.strip, cells)):
            yield line, cells


def _inspect(sheet: Any, records: Records, *, zero_is_stale: bool) -> None:
    """Note the sheet's hidden rows and columns in `records`, and its formulas that were never calculated."""
    from openpyxl.utils.cell import coordinate_to_tuple

    line, zeros, has_results = 0, dict[int, str](), False
    # In its streaming mode openpyxl gives neither, and has no public way to the sheet's XML.
    with sheet._get_source() as source:
        for _, element in iterparse(source):
            tag, is_hidden = element.tag.rpartition("}")[2], element.get("hidden") in ("1", "true")
            if tag == "col" and is_hidden:
                records.hidden_columns.update(range(int(element.get("min", 1)) - 1, int(element.get("max", 1))))
            elif tag == "row":
                line = int(element.get("r", line + 1))
                if is_hidden:
                    records.hidden_lines.add(line)
                element.clear()
            elif tag == "c" and len(element) and element[0].tag.endswith("}f") and (cell := element.get("r")):
                column, value = coordinate_to_tuple(cell)[1], element.findtext("{*}v")
                # A formula that gave empty text has a type, and no value.
                if not value and element.get("t", "n") == "n":
                    records.uncalculated.setdefault(column - 1, cell)
                elif value == "0":
                    zeros.setdefault(column - 1, cell)
                else:
                    has_results = True
    if zero_is_stale and not has_results:
        records.uncalculated.update(zeros | records.uncalculated)
