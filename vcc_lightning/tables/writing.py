"""Writing tables whose labels stay text in a spreadsheet."""

import re
from pathlib import Path
from typing import Any

import pandas as pd

from vcc_lightning.files import replacing

# Anything that starts as a formula does, other than a plain number.
_FORMULA = re.compile(r"(?![-+][\d.]+([eE][-+]?\d+)?$)'*[=+@-]")


def escape(cell: Any) -> Any:
    """An apostrophe keeps a spreadsheet from running a label such as =1+1."""
    return f"'{cell}" if isinstance(cell, str) and _FORMULA.match(cell) else cell


def unescape(label: str) -> str:
    return label[1:] if label.startswith("'") and _FORMULA.match(label[1:]) else label


def write_csv(frame: pd.DataFrame, path: Path) -> None:
    """Write `frame` without its index, with every digit of its numbers."""
    frame = frame.rename(columns=escape)
    for position, dtype in enumerate(frame.dtypes):
        if not pd.api.types.is_numeric_dtype(dtype):
            frame.isetitem(position, frame.iloc[:, position].map(escape))
    with replacing(path) as file:
        frame.to_csv(file, index=False)


def write_labelled(matrix: pd.DataFrame, path: Path) -> None:
    """A header of hypotheses and a first column of data, which `read_lexicon` reads back."""
    write_csv(matrix.rename_axis(index="datum").reset_index(allow_duplicates=True), path)
