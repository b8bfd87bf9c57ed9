"""A long table whose columns have fixed names, from a file or a DataFrame."""

import os
import re
import unicodedata
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, SupportsIndex

import numpy as np
import pandas as pd

from vcc_lightning.errors import InputError, listed
from vcc_lightning.tables.reading import Table, as_table, read_table


@dataclass(frozen=True)
class Form:
    name: str
    required: Sequence[str]
    optional: Mapping[str, str]  # each with a pattern for the names that it may have been given by mistake
    labels: Sequence[str]  # the columns that stay text


@dataclass(frozen=True)
class Columns:
    table: Table
    form: Form
    spelt: Mapping[str, str]  # how the table writes each name, perhaps with capitals or spaces

    @staticmethod
    def of(given: Any, form: Form) -> "Columns":
        if isinstance(given, str | os.PathLike):
            table = read_table(
                Path(given).expanduser(),
                lambda header: [at for at, label in enumerate(header) if label.lower() in form.labels],
                names=form.required,
            )
        elif isinstance(given, pd.DataFrame | dict):
            table = as_table(given, form.name)
        else:
            raise InputError(f"{form.name} must be a DataFrame or a file's path; got {type(given).__name__}")
        header, spelt = list(table.frame.columns), dict[str, str]()
        for label in header:
            name = label.lower().replace(" ", "_")
            if name in spelt and name in (*form.required, *form.optional):
                raise InputError(f"{table.source} has more than one column named {name!r}")
            spelt[name] = label
        if missing := [name for name in form.required if name not in spelt]:
            place = f"{table.source}, {table.row_word} {table.header_line}" if table.header_line else table.source
            raise InputError(
                f"{place} has no column {listed(missing)}. A table of {form.name} needs {', '.join(form.required)}; "
                f"this has {listed(header, 10)}"
            )
        table.require_rows()
        return Columns(table, form, spelt)

    def notes(self) -> list[str]:
        """Other columns are ignored, but one that is misnamed would change the result unseen."""
        return [
            f"the column {label!r} of {self.table.source} is not used: if it holds the {name}, name it {name!r}"
            for name, pattern in self.form.optional.items()
            for lower, label in self.spelt.items()
            if name not in self.spelt and re.fullmatch(pattern, lower)
        ]

    def line(self, position: SupportsIndex) -> str:
        return f"{self.table.row_word} {self.table.frame.index[position]}"

    def error(self, position: SupportsIndex, name: str, cause: str) -> InputError:
        return InputError(f"{self.table.place(self.table.frame.index[position], self.spelt[name])}: {cause}")

    def labels(self, name: str) -> np.ndarray:
        codes, distinct = pd.factorize(self.table.column(self.spelt[name]))
        # A missing value has the code -1.
        labels = np.array([*map(_text, distinct), ""], dtype=object)[codes]
        if (empty := labels == "").any():
            raise self.error(empty.argmax(), name, f"the {name} is missing")
        return labels

    def amounts(self, name: str, *, may_be_missing: bool = False) -> np.ndarray:
        """Finite numbers, 0 or more."""
        numbers = self.table.numbers(self.spelt[name])
        if (negative := numbers < 0).any():
            raise self.error(negative.argmax(), name, f"the {name} {numbers[negative][0]:g} is negative")
        if not may_be_missing and (missing := np.isnan(numbers)).any():
            raise self.error(missing.argmax(), name, f"the {name} is missing or NaN. If there is none, write 0")
        return numbers


def _text(label: Any) -> str:
    """Two tables must agree, though pandas may hold 1 as 1.0, and an accent can be stored in two ways."""
    whole = isinstance(label, float) and label.is_integer()
    return unicodedata.normalize("NFC", str(int(label) if whole else label).strip())
