"""Reading people's choices in the reference games of an experiment."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd

from vcc_lightning.errors import InputError, format_labels
from vcc_lightning.tables.doubts import misspellings
from vcc_lightning.tables.games import ReferenceGame
from vcc_lightning.tables.long_tables import LongTable, Reading, Schema, column_name, label_text

# In the order of the side that each one chooses from: data, then hypotheses.
ROLES = ("teacher", "learner")
_CHOICE_KEYS = ("game", "role", "datum", "hypothesis")
_MISNAMED = {"count": r"n|counts|freq.*", "participant": r"pid|(participant|subj|worker).*"}
# Beyond it, rounding in the log-likelihood would pass for evidence.
_MOST_CHOICES = 1e10


def _misspelt_options(games: Sequence[ReferenceGame], choices: "Choices") -> Iterator[str]:
    """Warn of labels in `games` that look misspelt. Such a label adds an option, and would change the fit."""
    for number, game in enumerate(games):
        true = game.lexicon > 0
        for kind, labels, links, chosen in (
            ("datum", game.data, true.sum(1), choices.datum),
            ("hypothesis", game.hypotheses, true.sum(0), choices.hypothesis),
        ):
            mentions = [
                label for label, count in zip(labels, links.clip(1, 2).tolist(), strict=True) for _ in range(count)
            ]
            trusted = {labels[position] for position in np.unique(chosen[choices.game == number])}
            for rare, usual in misspellings(mentions, trusted):
                yield f"the game {game.name!r} has the {kind} {rare!r} beside {usual!r}: if it is misspelt, correct it"


_CHOICES = Schema("choices", _CHOICE_KEYS, _MISNAMED, (*_CHOICE_KEYS, "participant"))
_RESPONSES = Schema("choices", ("condition", "response"), _MISNAMED, ("condition", "response", "participant"))


@dataclass(frozen=True)
class Choices:
    """One entry for each of the table's rows. All but `count` are positions: in the games, in ROLES, and so on."""

    game: np.ndarray
    role: np.ndarray
    datum: np.ndarray
    hypothesis: np.ndarray
    count: np.ndarray
    participant: np.ndarray | None
    group: np.ndarray | None = None  # in the column that splits them
    groups: Sequence[str] = ()  # its labels
    people: Sequence[str] = ()  # the participants' labels


def read_choices(given: Any, games: Sequence[ReferenceGame], by: str | None = None) -> tuple[Choices, Reading]:
    """Read a file or a DataFrame of choices in `games`. Rows that are alike add up. The column `by` groups them."""
    columns = _choices_table(given, _CHOICES, by)
    everywhere = np.zeros(len(columns.table.frame), dtype=np.int64)
    game = _positions(columns, "game", everywhere, [[game.name for game in games]], ["the games are"])
    role = _positions(columns, "role", everywhere, [ROLES], ["a speaker and a listener are written"])
    owners = [f"the game {game.name!r} has" for game in games]
    datum = _positions(columns, "datum", game, [game.data for game in games], owners)
    hypothesis = _positions(columns, "hypothesis", game, [game.hypotheses for game in games], owners)
    choices, reading = _counted(columns, [game, role, datum, hypothesis], by)
    return choices, reading._replace(warnings=[*reading.warnings, *_misspelt_options(games, choices)])


def read_responses(
    given: Any, conditions: Sequence[Any], responses: Sequence[Any], by: str | None
) -> tuple[Choices, Reading]:
    """Read choices with the columns `condition` and `response`. The result has those as its `game` and its `datum`."""
    columns = _choices_table(given, _RESPONSES, by)
    zeros = np.zeros(len(columns.table.frame), dtype=np.int64)
    condition, response = (
        _positions(columns, name, zeros, [list(map(label_text, labels))], [f"the {name}s are"])
        for name, labels in (("condition", conditions), ("response", responses))
    )
    return _counted(columns, [condition, zeros, response, zeros], by)


def _choices_table(given: Any, schema: Schema, by: str | None) -> LongTable:
    key = by and column_name(by)
    columns = LongTable.of(
        given, replace(schema, labels=(*schema.labels, key), others=re.escape(key)) if key else schema
    )
    if by is not None and (not key or key not in columns.spelt):
        header = format_labels(list(columns.spelt.values()), 10)
        raise InputError(f"by is {by!r}, but {columns.table.source} has no such column; it has {header}")
    return columns


def _counted(columns: LongTable, positions: list[np.ndarray], by: str | None) -> tuple[Choices, Reading]:
    """The choices at the `positions` of their game, role, datum and hypothesis, with counts, people and groups."""
    (game, role, datum, hypothesis), key = positions, by and column_name(by)
    count = columns.amounts("count") if "count" in columns.spelt else np.ones(len(game))
    if (too_many := count.clip(max=2 * _MOST_CHOICES).cumsum() > _MOST_CHOICES).any():
        raise columns.error(too_many.argmax(), "count", f"the counts pass {_MOST_CHOICES:,.0f}, which is the limit")
    if not count.any():
        raise InputError(f"{columns.table.source} has no choices: every count is 0")
    # Sorted, so that the rows' order does not change the bootstrap.
    participant, people = (
        pd.factorize(columns.labels("participant"), sort=True) if "participant" in columns.spelt else (None, ())
    )
    group, groups = pd.factorize(columns.labels(key)) if key else (None, ())
    choices = Choices(game, role, datum, hypothesis, count, participant, group, list(groups), list(people))
    # A table of trials repeats its rows, and one of counts need not.
    keys = [each for each in (game, role, datum, hypothesis, participant, group) if each is not None]
    is_tallied = not pd.DataFrame(np.stack(keys, 1)).duplicated().any()
    notes = [*columns.misnamed({"count": lambda cells: cells.max() != 1 and (is_tallied or not (cells % 1).any())})]
    if key and participant is None and re.fullmatch(_MISNAMED["participant"], key):
        notes.append(
            f"the column {by!r} only makes the groups, so intervals and folds go by trial: if it holds the "
            "participant, name it 'participant'"
        )
    for rare, usual in misspellings(columns.labels("participant").tolist(), None) if participant is not None else ():
        notes.append(f"the participants {rare!r} and {usual!r} count as two people: if one is misspelt, correct it")
    for rare, usual in misspellings(columns.labels(key).tolist(), None) if key and key != "participant" else ():
        notes.append(f"{rare!r} and {usual!r} count as two groups: if one is misspelt, correct it")
    return choices, Reading(columns.describe(f"{count.sum():,.10g} choices in {len(count):,} rows"), notes)


def _positions(
    columns: LongTable, name: str, group: np.ndarray, known: Sequence[Sequence[str]], owners: Sequence[str]
) -> np.ndarray:
    """Where each row's label stands among the `known` labels of its `group`."""
    labels = columns.labels(name)
    places = {(number, label): place for number, side in enumerate(known) for place, label in enumerate(side)}
    positions = np.array([places.get(key, -1) for key in zip(group.tolist(), labels, strict=True)])
    if (unknown := positions < 0).any():
        at = unknown.argmax()
        raise columns.error(
            at, name, f"unknown {name} {labels[at]!r}; {owners[group[at]]} {format_labels(known[group[at]])}"
        )
    return positions
