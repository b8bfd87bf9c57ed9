"""Reading a lexicon from a wide or a long table, and its priors or costs from a file or from typed numbers."""

import os
import re
import unicodedata
import warnings
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from fractions import Fraction
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from scipy.sparse import csr_array, issparse

from vcc_lightning.errors import InputError, ResultWarning, format_labels, require_distinct
from vcc_lightning.tables.cells import MOST_LEXICON_CELLS, is_value, mostly_text, parse_cells, require_lexicon_fits
from vcc_lightning.tables.doubts import find_totals, may_be_labels, misspellings, refuse_doubts
from vcc_lightning.tables.games import ReferenceGame, read_contexts
from vcc_lightning.tables.reading import Table, file_and_sheet, read_table, spelling_in

_LONG_COLUMNS = ("datum", "hypothesis", "weight")
_CONTEXT_LABELS = ("context", "question")
_LABELLED = {"both": (True, True), "rows": (True, False), "columns": (False, True), "none": (False, False)}
_FORMS = {
    (True, True): "with their labels",
    (True, False): "with labels for the rows only",
    (False, True): "with labels for the columns only",
    (False, False): "without labels",
}
_LABEL_ADVICE = "If it is a label, see --labels for a wide table and --long for a long one"
# In the corner, these announce labels even if the labels are numbers.
_CORNERS = re.compile(
    r"|unnamed: 0|datum|data|hypothes[ei]s|(word|utterance|message|signal|feature|item|label|name|id)s?", re.IGNORECASE
)
_WEIGHT_NAMES = re.compile(r"(.*[ _])?(p|prior|prob|probability|weight|count|freq|frequency|cost)s?", re.IGNORECASE)


@dataclass(frozen=True)
class _WideTable:
    weights: pd.DataFrame  # a side without labels is numbered from "0"
    has_row_labels: bool
    has_column_labels: bool


@dataclass(frozen=True)
class LexiconFile:
    """A lexicon as it was read."""

    weights: Any  # a DataFrame [K, N] with text labels on both sides, or if sparse a Series by datum and hypothesis
    description: str  # one line on how
    doubts: list[str]
    game: ReferenceGame | None = None  # if it has contexts. Each weight is then the largest in any of them


def read_lexicon(path: Path, *, long: Sequence[str] | None = None, labels: str | None = None) -> pd.DataFrame:
    """The weights of `open_lexicon`. A file that leaves any doubt is refused."""
    lexicon = open_lexicon(path, long=long, labels=labels)
    refuse_doubts(lexicon.doubts)
    return lexicon.weights


def open_lexicon(
    path: Path,
    *,
    long: Sequence[str] | None = None,
    labels: str | None = None,
    contexts: bool = False,
    sparse: bool | None = False,
) -> LexiconFile:
    """Read a lexicon, with data in rows.

    `long` names the datum, hypothesis and optional weight columns of a long table. `labels` says which sides of a wide
    table are labelled: "both", "rows", "columns" or "none". By default that is detected. With `contexts`, a long
    table may have a column of that name. With `sparse` a long table is not pivoted, and with None only if it fits.
    """

    def text_columns(header: list[str]) -> list[int]:
        names = _long_names(header, long, labels)
        return (
            [at for at, label in enumerate(header) if label in names[:2] or label.lower() in _CONTEXT_LABELS]
            if names
            else [0]
        )

    table = read_table(path, text_columns, MOST_LEXICON_CELLS)
    names = _long_names(list(table.frame.columns), long, labels)
    if names and contexts and any(label.lower() == "context" and label not in names for label in table.frame):
        game, reading = read_contexts(table, names)
        for warning in reading.warnings:
            _warn(warning)
        return LexiconFile(pd.DataFrame(game.lexicon, game.data, game.hypotheses), reading.description, [], game)
    if names:
        weights, form = _long(table, names, sparse), "in long form"
        doubts = table.doubts_about(names, named=True)
        others = [label for label in table.frame if label and label not in names]
        for name in names[:2]:
            for rare, usual in misspellings(table.column(name).tolist(), None):
                _warn(f"{table.source} has both {rare!r} and {usual!r} in the column {name!r}: is one misspelt?")
    else:
        table, others = _without_remarks(table)
        wide = _wide(table, labels, _LABEL_ADVICE)
        weights, form = wide.weights, _FORMS[wide.has_row_labels, wide.has_column_labels]
        doubts = table.doubts_about(table.frame.columns)
        if labels is None and table.header_line is not None:
            doubts += _possible_labels(table, wide)
    if not weights.to_numpy().any():
        raise InputError(f"{table.source} is all zeros")
    if table.header_line is not None:
        # Those who say what is labelled have looked at the table, so only a total that says so stops them.
        stated = bool(labels or names)
        refused = [f"{table.source}: {total}: remove it" for total in describe_totals(weights, named_only=stated)]
        doubts += [doubt + ("" if stated else ". If it is no total, give --labels") for doubt in refused]
        for total in describe_totals(weights) if stated and not refused else ():
            _warn(f"{table.source}: {total}, but is read like them")
    kinds = ("data", "hypotheses") if names else ("rows", "columns")
    sides = zip(kinds, labels_of(weights), strict=True)
    rows, columns = (f"{len(side):,} {kind} ({format_labels(list(side), 3)})" for kind, side in sides)
    left_out = [f"the {'columns' if others[1:] else 'column'} {format_labels(others)}"] if others else []
    return LexiconFile(weights, table.describe(f"{rows} and {columns}, {form},", *left_out), doubts)


def labels_of(weights: pd.DataFrame | pd.Series) -> list[pd.Index]:
    """The data and the hypotheses of a wide DataFrame or a long Series."""
    return weights.axes if isinstance(weights, pd.DataFrame) else weights.index.levels


def matrix_of(weights: pd.DataFrame | pd.Series) -> Any:
    """The weights [K, N]. A long Series gives a sparse array."""
    if isinstance(weights, pd.DataFrame):
        return weights.to_numpy()
    return csr_array((weights.to_numpy(), weights.index.codes), weights.index.levshape)


def to_dense(part: Any) -> np.ndarray:
    return part.toarray() if issparse(part) else part


def describe_totals(weights: pd.DataFrame | pd.Series, *, named_only: bool = False) -> Iterator[str]:
    """Yield a clause for each outer row or column of `weights` that is the total of the others."""
    numbers, sides = matrix_of(weights), labels_of(weights)
    for name, side, lines in zip(("row", "column"), map(list, sides), (numbers, numbers.T), strict=True):
        if issparse(lines):
            # Sums are all that is compared, so the inner lines can stand as one.
            inner = [lines[1:-1].sum(0)] * (len(side) > 2)
            lines = np.vstack([lines[:1].toarray(), *inner, lines[-1:].toarray()])
        if (index := find_totals(lines, side[:1], side[-1:], named_only=named_only)) is not None:
            yield f"the {name} {side[index]!r} holds the totals of the others"


def _warn(message: str) -> None:
    warnings.warn(message, ResultWarning, stacklevel=4)


def _without_remarks(table: Table) -> tuple[Table, list[str]]:
    """`table` without its last columns if they hold only text, and their names."""
    frame, end = table.frame, table.frame.shape[1]
    while end > 2 and table.header_line and not is_value(frame.columns[end - 1]):
        cells = frame.iloc[:, end - 1].dropna()
        # Text such as 5% or 1,234 is a weight that could not be read, and must be reported.
        if len(frame) < 2 or cells.empty or not all(isinstance(c, str) and c[:1].isalpha() for c in cells):
            break
        end -= 1
    return replace(table, frame=frame.iloc[:, :end]), list(frame.columns[end:])


def _long_names(header: list[str], long: Sequence[str] | None, labels: str | None) -> Sequence[str] | None:
    """A long table's columns as `header` spells them: those of `long`, or else datum, hypothesis and any weight."""
    if long:
        return [spelling_in(header, name) for name in long]
    spelt = {label.lower(): label for label in header if label}
    if labels is None and {"datum", "hypothesis"} <= spelt.keys():
        return [spelt.get(name, name) for name in _LONG_COLUMNS[: len(spelt)]]
    return None


def read_weights(path: Path) -> pd.Series | np.ndarray:
    """Read one row or one column of weights: as a Series if it has labels, and otherwise as an array."""
    table, labels = _label_and_weight(read_table(path, lambda header: list(range(len(header)))))
    wide = _wide(table, labels)
    totals = [f"{table.source}: {total}: remove it" for total in describe_totals(wide.weights, named_only=True)]
    refuse_doubts([*table.doubts_about(table.frame.columns), *totals])
    rows, columns = wide.weights.shape
    if min(rows, columns) > 1:
        raise InputError(f"{table.source} must hold one column of numbers, with or without labels; it has {columns}")
    if columns == 1:
        return wide.weights.iloc[:, 0] if wide.has_row_labels else wide.weights.to_numpy()[:, 0]
    return wide.weights.iloc[0] if wide.has_column_labels else wide.weights.to_numpy()[0]


def _label_and_weight(table: Table) -> tuple[Table, str | None]:
    """A table of text as `_wide` takes it, and which of its sides are labelled, if that is known.

    If one column has the numbers and another names the rows, those two are picked in that order, wherever they stand.
    """
    frame, names = table.frame, list(table.frame.columns)
    if table.header_line is None and all(dtype.kind in "biuf" for dtype in frame.dtypes):
        return table, None
    cells = [frame.iloc[:, at].astype(str).tolist() for at in range(len(names))]
    numeric = [at for at, own in enumerate(cells) if not mostly_text(own)]
    numeric = [at for at in numeric if _WEIGHT_NAMES.fullmatch(names[at])] or numeric
    others = sorted(
        (at for at, own in enumerate(cells) if at not in numeric and len(set(own)) == len(own)),
        key=lambda at: not mostly_text(cells[at]),
    )
    is_picked = (
        len(frame) > 1 and len(numeric) == 1 and others and (len(names) > 2 or not numeric[0] or not table.header_line)
    )
    order = [others[0], numeric[0]] if is_picked else range(len(names))
    columns = [
        np.array(cells[at], dtype=object) if at == order[0] else parse_cells(cells[at], table.decimal_commas)
        for at in order
    ]
    picked = pd.DataFrame(dict(enumerate(columns)), frame.index).set_axis([names[at] for at in order], axis=1)
    labels = ("rows" if is_value(names[order[1]]) else "both") if is_picked else None
    return replace(table, frame=picked, header_line=table.header_line or 0), labels


def _wide(table: Table, labels: str | None, advice: str = "") -> _WideTable:
    """Split a wide table into its labels and its weights."""
    frame, top = table.frame, list(table.frame.columns)
    if table.header_line is None:
        if frame.shape[1] and not all(dtype.kind in "biuf" for dtype in set(frame.dtypes)):
            raise InputError(f"{table.source} must hold real numbers")
        table.require_rows()
        weights = _checked(table, frame.to_numpy(), frame.index, top)
        return _WideTable(pd.DataFrame(weights, _numbered(len(frame)), top, copy=False), False, False)
    side = frame.iloc[:, 0].tolist()
    row_labels, column_labels = _find_labels(top, side) if labels is None else _LABELLED[labels]
    lines, parts = list(frame.index), [frame.iloc[:, 1:].to_numpy()]
    if not row_labels:
        parts.insert(0, parse_cells(side, table.decimal_commas)[:, None])
    cells = np.hstack(parts) if len(parts) > 1 else parts[0]
    names: list[str] = top[row_labels:]
    if not column_labels:
        cells = np.vstack([parse_cells(names, table.decimal_commas)[None], cells])
        lines, side = [table.header_line, *lines], [top[0], *side]
    if not cells.size:
        raise InputError(f"{table.source} has labels but no weights")
    columns = range(1 + row_labels, len(top) + 1)
    weights = _checked(table, cells, lines, names if column_labels else columns, advice)
    if row_labels:
        _require_distinct(table, side, [f"{table.row_word} {line}, column 1" for line in lines])
    if column_labels:
        _require_distinct(table, names, [f"{table.row_word} {table.header_line}, column {at}" for at in columns])
    index, header = side if row_labels else _numbered(len(lines)), names if column_labels else _numbered(len(names))
    return _WideTable(pd.DataFrame(weights, index, header, copy=False), row_labels, column_labels)


def _numbered(count: int) -> list[str]:
    return [str(position) for position in range(count)]


def _find_labels(top: list[str], side: list[str]) -> tuple[bool, bool]:
    """Whether the first column labels the rows, and whether the first row labels the columns."""
    if len(top) > 1 and _CORNERS.fullmatch(top[0]):
        return True, True
    # So does any other word there, over numbers that name the rows as they name the columns: a confusion matrix.
    if len(top) > 2 and not is_value(top[0]) and all(map(is_value, side)) and set(side) == set(top[1:]):
        return True, True
    row_labels = len(top) > 1 and mostly_text(side or top[:1])
    return row_labels, mostly_text(top[row_labels:])


def _possible_labels(table: Table, wide: _WideTable) -> Iterator[str]:
    """Yield a doubt if a first row or column of numbers, which was read as weights, may be labels."""
    weights, row_labels, column_labels = wide.weights.to_numpy(), wide.has_row_labels, wide.has_column_labels
    for what, labelled, other, matrix in (
        ("column", row_labels, column_labels, weights.T),
        ("row", column_labels, row_labels, weights),
    ):
        if not labelled and may_be_labels(matrix[0], matrix[1:], has_word_in_corner=other and what == "row"):
            yield (
                f"the first {what} of {table.source} ({', '.join(f'{cell:g}' for cell in matrix[0, :3])}, …) may be "
                "labels or weights: say what is labelled with --labels both, rows, columns or none"
            )


def _long(table: Table, names: Sequence[str], sparse: bool | None) -> pd.DataFrame | pd.Series:
    """The weights of a long table, whose datum, hypothesis and optional weight columns are called `names`."""
    table.require_rows()
    if len(set(names)) < len(names):
        raise InputError(f"--long names a column twice: {' '.join(names)}")
    sides = [table.column(name) for name in names[:2]]
    for side in sides:
        firsts = side.drop_duplicates()
        places = [f"{table.row_word} {line}, column {side.name!r}" for line in firsts.index]
        _require_distinct(table, firsts.tolist(), places)
    weights = np.ones(len(table.frame))
    if len(names) > 2:
        weights = _checked(table, table.column(names[2]).to_numpy()[:, None], table.frame.index, names[2:])[:, 0]
    (rows, data), (columns, hypotheses) = (pd.factorize(side) for side in sides)
    if sparse is False:
        require_lexicon_fits(table.source, len(data), len(hypotheses))
    cell = pd.Series(rows * len(hypotheses) + columns, table.frame.index)
    if (repeated := cell.duplicated()).any():
        line = repeated.idxmax()
        advice = ". Only `vcc rsa` takes contexts" if "context" in map(str.lower, table.frame) else ""
        raise InputError(
            f"{table.place(line, names[0])}: the pair {sides[0][line]!r}, {sides[1][line]!r} is already in "
            f"{table.row_word} {(cell == cell[line]).idxmax()}{advice}"
        )
    if sparse or len(data) * len(hypotheses) > MOST_LEXICON_CELLS:
        return pd.Series(weights, pd.MultiIndex([data, hypotheses], [rows, columns], names=_LONG_COLUMNS[:2]))
    matrix = np.zeros((len(data), len(hypotheses)))
    matrix[rows, columns] = weights
    return pd.DataFrame(matrix, list(data), list(hypotheses), copy=False)


def _checked(table: Table, cells: np.ndarray, lines: Sequence[int], columns: Sequence, advice: str = "") -> np.ndarray:
    """`cells` as float64 weights. The first one that is text, missing, negative or infinite is refused."""

    def place(wrong: np.ndarray) -> tuple[str, Any]:
        row, column = divmod(int(wrong.argmax()), wrong.shape[1])
        return table.place(lines[row], columns[column]), cells[row, column]

    if cells.dtype == object and (is_text := np.vectorize(lambda cell: isinstance(cell, str))(cells)).any():
        where, cell = place(is_text)
        raise InputError(f"{where}: {cell!r} is not a number. {advice}".removesuffix(". "))
    weights = np.asarray(cells, dtype=np.float64, order="C")
    if (missing := np.isnan(weights)).any():
        raise InputError(f"{place(missing)[0]}: the weight is missing or NaN. If there is no link, write 0")
    if (wrong := (weights < 0) | np.isinf(weights)).any():
        where, cell = place(wrong)
        raise InputError(f"{where}: the weight {cell:g} is {'negative' if np.isfinite(cell) else 'infinite'}")
    return weights


def _require_distinct(table: Table, labels: Sequence[str], places: Sequence[str]) -> None:
    seen: dict[str, str] = {}
    for label, place in zip(labels, places, strict=True):
        if not label:
            raise InputError(f"{table.source}, {place}: the label is empty")
        # An accent can be stored in two ways that look the same.
        first = seen.setdefault(unicodedata.normalize("NFC", label), place)
        if first != place:
            raise InputError(f"{table.source}, {place}: the label {label!r} is a duplicate of that in {first}")


def names_a_file(text: str, folder: Path = Path()) -> bool:
    # Path.is_file raises on a long list of numbers, which is too long for a name.
    return os.path.isfile(folder / file_and_sheet(Path(text))[0].expanduser())  # noqa: PTH113


def read_numbers(
    flag: str, text: str, report: Callable[[str], object], folder: Path = Path()
) -> list[float] | dict[str, float]:
    """Parse the `text` of a `flag`: the name of a file in `folder`, numbers (2,1,1), or labelled ones (a=2,b=1/3).

    `report` gets one line on how a file was read.
    """
    if names_a_file(text, folder):
        weights: Any = read_weights(folder / Path(text).expanduser())
        order = "by label" if hasattr(weights, "to_dict") else "in the lexicon's order"
        report(f"Read {len(weights):,} numbers for {flag}, {order}, from {text}.")
        return weights.to_dict() if hasattr(weights, "to_dict") else weights.tolist()
    items = [item.rpartition("=") for item in text.strip().removeprefix("[").removesuffix("]").split(",")]
    numbers = []
    for _, _, number in items:
        try:
            numbers.append(float(Fraction(number) if "/" in number else number))
        except (ValueError, ZeroDivisionError):
            cause = f"there is no file {text}" if len(items) == 1 else f"{number.strip()!r} is not a number"
            raise InputError(f"{flag}: {cause}. It takes a file, numbers (2,1) or labelled numbers (a=2,b=1)") from None
    labels = [label.strip() for label, sign, _ in items if sign]
    if not labels:
        return numbers
    if len(labels) < len(numbers):
        raise InputError(f"{flag} must label all of its numbers or none")
    require_distinct(flag, labels)
    return dict(zip(labels, numbers, strict=True))
