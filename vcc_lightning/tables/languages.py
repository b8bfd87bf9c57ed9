"""Reading how often each language uses each datum for each observation, from a long table."""

from typing import Any

import pandas as pd

from vcc_lightning.errors import pluralize
from vcc_lightning.tables.doubts import misspellings
from vcc_lightning.tables.long_tables import LongTable, Reading, Schema

_KEYS = ("language", "datum", "observation")
_LANGUAGES = Schema("languages", _KEYS, {"count": r"n|counts|freq.*|weight"}, _KEYS)


def read_languages(given: Any) -> tuple[dict[str, pd.DataFrame], Reading]:
    """Each language's counts, with data in rows and observations in columns. Rows that are alike add up."""
    columns = LongTable.of(given, _LANGUAGES)
    rows = pd.DataFrame({name: columns.labels(name) for name in _KEYS}, dtype=object)
    rows["count"] = columns.amounts("count") if "count" in columns.spelt else 1.0
    tables = {
        str(name): own.groupby(["datum", "observation"], sort=False)["count"].sum().unstack(fill_value=0)
        for name, own in rows.groupby("language", sort=False)
    }
    notes = [*columns.misnamed({"count": lambda cells: cells.max() != 1})]
    for rare, usual in misspellings(rows["language"].tolist(), None):
        notes.append(f"{rare!r} and {usual!r} count as two languages: if one is misspelt, correct it")
    for name, own in rows.groupby("language", sort=False):
        for rare, usual in misspellings(own["datum"].tolist(), None):
            notes.append(f"{rare!r} and {usual!r} count as two data of {name!r}: if one is misspelt, correct it")
    return tables, Reading(columns.describe(f"{pluralize(len(tables), 'language')} in {len(rows):,} rows"), notes)
