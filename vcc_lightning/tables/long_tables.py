"""Long tables, whose columns are known by their names."""

import os
import re
import unicodedata
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple, SupportsIndex

import numpy as np
import pandas as pd

from vcc_lightning.errors import InputError, format_labels
from vcc_lightning.tables.doubts import refuse_doubts
from vcc_lightning.tables.reading import Table, as_table, read_table

_BOOKKEEPING = re.compile(r"(.*_)?(id|rt|time|ms|age|trial|block|order|index|number|row|rownames)(_.*)?|unnamed:_0")


class Reading(NamedTuple):
    """How a table was read."""

    description: str  # in one line
    warnings: list[str]


@dataclass(frozen=True)
class Schema:
    """The columns that one kind of table has."""

    name: str
    required: Sequence[str]
    optional: Mapping[str, str]  # each with a pattern for the names that it may have been given by mistake
    labels: Sequence[str]  # the columns that stay text
    others: str = "(?!)"  # a pattern for the names of any further columns that are used

    def uses(self, name: str) -> bool:
        return name in (*self.required, *self.optional) or bool(re.fullmatch(self.others, name))


def column_name(label: str) -> str:
    """The name that a header's `label` stands for."""
    return label.lower().replace(" ", "_")


@dataclass(frozen=True)
class LongTable:
    """A table whose columns have been matched to a schema."""

    table: Table
    schema: Schema
    spelt: Mapping[str, str]  # how the table writes each name, perhaps with capitals or spaces

    @staticmethod
    def of(given: Any, schema: Schema, renamed: Mapping[str, str] | None = None) -> "LongTable":
        """Match a file, a DataFrame or a Table. `renamed` maps labels in its header to the schema's names."""
        if isinstance(given, Table):
            table = given
        elif isinstance(given, str | os.PathLike):
            table = read_table(
                Path(given).expanduser(),
                lambda header: [at for at, label in enumerate(header) if column_name(label) in schema.labels],
                names=schema.required,
            )
        elif isinstance(given, pd.DataFrame | dict):
            table = as_table(given, schema.name)
        else:
            raise InputError(f"{schema.name} must be a DataFrame or a file's path; got {type(given).__name__}")
        header, spelt = list(table.frame.columns), dict[str, str]()
        for label in header:
            name = (renamed or {}).get(label, column_name(label))
            if name in spelt and schema.uses(name):
                raise InputError(f"{table.source} has more than one column named {name!r}")
            spelt[name] = label
        if missing := [name for name in schema.required if name not in spelt]:
            place = f"{table.source}, {table.row_word} {table.header_line}" if table.header_line else table.source
            raise InputError(
                f"{place} has no column {format_labels(missing)}. "
                f"A table of {schema.name} needs {', '.join(schema.required)}; this has {format_labels(header, 10)}"
            )
        table.require_rows()
        used = [label for name, label in spelt.items() if schema.uses(name)]
        refuse_doubts(table.doubts_about(used, named=True))
        return LongTable(table, schema, spelt)

    @property
    def unused(self) -> list[str]:
        return [label for name, label in self.spelt.items() if label and not self.schema.uses(name)]

    def describe(self, content: str) -> str:
        unused = self.unused
        left_out = [f"the {'columns' if unused[1:] else 'column'} {format_labels(unused)}"] if unused else []
        return self.table.describe(content, *left_out)

    def misnamed(self, could_hold: Mapping[str, Callable[[pd.Series], bool]]) -> Iterator[str]:
        """Warn of each unused column that may be a missing optional one, by its name or by its numbers."""
        for name, pattern in self.schema.optional.items():
            for label in self.unused if name not in self.spelt else ():
                cells, lower = self.table.frame[label], column_name(label)
                is_amounts = cells.ndim == 1 and cells.dtype.kind in "iuf" and cells.min() >= 0
                is_likely = name in could_hold and is_amounts and not _BOOKKEEPING.fullmatch(lower)
                if re.fullmatch(pattern, lower) or (is_likely and could_hold[name](cells.reset_index(drop=True))):
                    source = self.table.source
                    yield f"the column {label!r} of {source} is not used: if it holds the {name}, name it {name!r}"

    def line(self, position: SupportsIndex) -> str:
        return f"{self.table.row_word} {self.table.frame.index[position]}"

    def error(self, position: SupportsIndex, name: str, cause: str) -> InputError:
        return InputError(f"{self.table.place(self.table.frame.index[position], self.spelt[name])}: {cause}")

    def labels(self, name: str, *, may_be_missing: bool = False) -> np.ndarray:
        codes, distinct = pd.factorize(self.table.column(self.spelt[name]))
        # A missing value has the code -1.
        labels = np.array([*map(label_text, distinct), ""], dtype=object)[codes]
        if not may_be_missing and (empty := labels == "").any():
            raise self.error(empty.argmax(), name, f"the {name} is missing")
        return labels

    def amounts(self, name: str, *, may_be_missing: bool = False) -> np.ndarray:
        """The column `name` as finite numbers, 0 or more."""
        numbers = self.table.numbers(self.spelt[name])
        if (negative := numbers < 0).any():
            raise self.error(negative.argmax(), name, f"the {name} {numbers[negative][0]:g} is negative")
        if not may_be_missing and (missing := np.isnan(numbers)).any():
            raise self.error(missing.argmax(), name, f"the {name} is missing or NaN. If there is none, write 0")
        return numbers


def label_text(label: Any) -> str:
    """Two tables must agree, though pandas may hold 1 as 1.0, and an accent can be stored in two ways."""
    whole = isinstance(label, float) and label.is_integer()
    return unicodedata.normalize("NFC", str(int(label) if whole else label).strip())
