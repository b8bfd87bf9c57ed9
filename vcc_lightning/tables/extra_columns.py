"""The columns of a table that are not hypotheses: given data, attributes, a label, and the mark of held-out rows."""

from typing import NamedTuple

import numpy as np
import pandas as pd

from vcc_lightning.errors import InputError, format_labels
from vcc_lightning.tables.cells import as_label
from vcc_lightning.tables.reading import Table, spelling_in

_HELD = ("true", "1", "yes", "test", "val", "valid", "validation", "dev", "held out", "held-out", "holdout")
_KEPT = ("false", "0", "no", "train", "training")


class ExtraColumns(NamedTuple):
    """The columns' names."""

    datum: list[str] | None
    attributes: list[str] | None
    label: str | None
    holdout: str | None

    def not_hypotheses(self, table: Table) -> list[str]:
        """Those of `table` that are no part of a hypothesis, unless data.columns says so."""
        names = [*(self.datum or ()), *(self.attributes or ()), self.label, self.holdout]
        return [spelling_in(table.frame.columns, name) for name in names if name is not None]

    def data(self, table: Table, rows: np.ndarray) -> np.ndarray | None:
        """The given data [N, G] of those `rows`. A cell may hold a whole message, as in "3 0 2"."""
        if not self.datum:
            return None
        words = [_filled(table, name, rows).str.strip("[]()").str.replace(",", " ").str.split() for name in self.datum]
        try:
            return np.column_stack([np.array(own.tolist(), dtype=float) for own in words])
        except ValueError as error:
            raise InputError(
                f"{table.source}, {format_labels(self.datum)}: every row must have as many numbers, and nothing else"
            ) from error

    def codes(self, table: Table, names: list[str] | None, rows: np.ndarray) -> np.ndarray | None:
        """The values of those columns as numbers from 0, [N, A]."""
        return np.column_stack([pd.factorize(_filled(table, name, rows))[0] for name in names]) if names else None

    def is_held_out(self, table: Table, rows: np.ndarray) -> np.ndarray | None:
        """Whether each of the `rows` is held out, [N]."""
        if self.holdout is None:
            return None
        cells = _filled(table, self.holdout, rows).str.casefold()
        for row, cell in cells[~cells.isin([*_HELD, *_KEPT])].head(1).items():
            raise InputError(f"{table.place(row, self.holdout)}: {cell!r} is neither train nor test, nor true or false")
        if (is_held := cells.isin(_HELD).to_numpy()).all() or not is_held.any():
            raise InputError(f"{table.source}, column {self.holdout!r} must mark some rows as train, and some as test")
        return is_held


def _filled(table: Table, name: str, rows: np.ndarray) -> pd.Series:
    cells = table.column(name).iloc[rows].map(as_label).astype(str)
    for row in cells.index[cells == ""][:1]:
        raise InputError(f"{table.place(row, name)}: the value is missing")
    return cells
