"""Writing tables whose labels stay text in a spreadsheet."""

import re
from pathlib import Path
from typing import Any

import pandas as pd

from vcc_lightning._utils.files import atomic_write

# Anything that starts as a formula does, other than a plain number.
_FORMULA = re.compile(r"(?![-+][\d.]+([eE][-+]?\d+)?$)'*[=+@-]")


def escape(cell: Any) -> Any:
    """Put an apostrophe before text such as =1+1, which a spreadsheet would run as a formula."""
    return f"'{cell}" if isinstance(cell, str) and _FORMULA.match(cell) else cell


def unescape(label: str) -> str:
    """Undo `escape`."""
    return label[1:] if label.startswith("'") and _FORMULA.match(label[1:]) else label


def write_csv(frame: pd.DataFrame, path: Path) -> None:
    """Write `frame` without its index, with every digit of its numbers."""
    frame = frame.rename(columns=escape)
    for position, dtype in enumerate(frame.dtypes):
        if not pd.api.types.is_numeric_dtype(dtype):
            frame.isetitem(position, frame.iloc[:, position].map(escape))
    with atomic_write(path) as file:
        frame.to_csv(file, index=False)


def write_labelled(matrix: pd.DataFrame, path: Path) -> None:
    """Write `matrix` with hypotheses in the header and data in the first column, as `read_lexicon` reads it."""
    write_csv(matrix.rename_axis(index="datum").reset_index(allow_duplicates=True), path)
