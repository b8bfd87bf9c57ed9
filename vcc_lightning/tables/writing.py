"""Writing tables whose labels stay text in a spreadsheet."""

import re
from itertools import chain
from typing import Any

import pandas as pd

from vcc_lightning._utils.files import Target, atomic_write

# Anything that starts as a formula does, other than a plain number.
_FORMULA = re.compile(r"(?![-+][\d.]+([eE][-+]?\d+)?$)'*[=+@-]")


def escape(cell: Any) -> Any:
    """Put an apostrophe before text such as =1+1, which a spreadsheet would run as a formula."""
    return f"'{cell}" if isinstance(cell, str) and _FORMULA.match(cell) else cell


def unescape(label: str) -> str:
    """Undo `escape`."""
    return label[1:] if label.startswith("'") and _FORMULA.match(label[1:]) else label


def write_csv(frame: pd.DataFrame, path: Target) -> None:
    """Write `frame` without its index, with every digit of its numbers."""
    frame = frame.rename(columns=escape)
    for position, dtype in enumerate(frame.dtypes):
        if not pd.api.types.is_numeric_dtype(dtype):
            frame.isetitem(position, frame.iloc[:, position].map(escape))
    texts = chain(frame.columns, *(cells.unique() for _, cells in frame.select_dtypes(exclude="number").items()))
    # Without a byte order mark, Excel reads other letters in the system's own encoding.
    encoding = "utf-8" if all(str(text).isascii() for text in texts) else "utf-8-sig"
    with atomic_write(path) as file:
        frame.to_csv(file, index=False, encoding=encoding)


def write_labelled(matrix: pd.DataFrame | pd.Series, path: Target) -> None:
    """Write `matrix` as `read_lexicon` reads it: with hypotheses in the header, or for a Series as a long table."""
    if isinstance(matrix, pd.Series):
        sides = zip(("datum", "hypothesis"), matrix.index.codes, matrix.index.levels, strict=True)
        labels = {name: pd.Categorical.from_codes(codes, level) for name, codes, level in sides}
        write_csv(pd.DataFrame(labels | {"weight": matrix.to_numpy()}), path)
        return
    # Beside a column of either name, a corner called "datum" would be a duplicate, or pass for a long table's.
    corner = "" if {"datum", "hypothesis"} & {str(label).lower() for label in matrix.columns} else "datum"
    write_csv(matrix.rename_axis(index=corner).reset_index(allow_duplicates=True), path)
