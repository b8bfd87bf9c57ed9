"""Where a table starts, under any titles and comments, and what its columns are called."""

from collections import Counter
from dataclasses import dataclass

from vcc_lightning.tables.cells import MISSING, is_value, mostly_text
from vcc_lightning.tables.records import WHITESPACE, Record, Records
from vcc_lightning.tables.writing import unescape


@dataclass(frozen=True)
class Header:
    """The table's first row. In a lexicon without labels it holds weights."""

    line: int
    labels: list[str]  # the first is blank over R's row names
    margin: int  # empty columns to the table's left
    written_cells: int


def find_header(head: list[Record], records: Records) -> Header:
    """The header among the first rows, `head`."""
    plain = [cells for _, cells in head if not is_comment(cells)] or [cells for _, cells in head]
    tabular = [cells for cells in plain if len(_filled(cells)) > 1] or plain
    length = Counter(len(cells) for cells in reversed(tabular)).most_common(1)[0][0]
    usual = [cells for cells in tabular if len(cells) == length or records.delimiter is None]
    margin, end = min(_filled(cells)[0] for cells in tabular), max(_filled(cells)[-1] for cells in usual) + 1

    def is_full(cells: list[str]) -> bool:
        filled = _filled(cells)
        if is_comment(cells) and (cells[0].strip() == "#" or not any(map(is_value, cells))):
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
    return Header(line, labels, margin, len(cells))


def is_comment(cells: list[str]) -> bool:
    return cells[0].lstrip().startswith("#")


def _filled(cells: list[str]) -> list[int]:
    return [position for position, cell in enumerate(cells) if cell.strip()]


def _as_header(cells: list[str], end: int, names: list[str], records: Records) -> list[str] | None:
    """The row just above the values, unless it is a title or a note. It may be commented out, short, or ragged."""
    bare = _uncommented(cells, records) if is_comment(cells) else cells
    if _is_short(bare, end, names, records):
        return ["", *bare]
    if is_comment(cells):
        return bare if _filled(bare)[-1:] == [end - 1] else None
    return cells if len(_filled(cells)) > 1 else None


def _is_numbers(cells: list[str]) -> bool:
    return not is_comment(cells) and 2 * sum(map(is_value, cells)) > len(_filled(cells))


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
