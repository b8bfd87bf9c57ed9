"""Reading the two long tables of an experiment: its reference games, and people's choices in them."""

import os
import re
import unicodedata
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple, SupportsIndex

import numpy as np
import pandas as pd

from vcc_lightning.errors import InputError, format_labels, pluralize
from vcc_lightning.tables.cells import require_lexicon_fits
from vcc_lightning.tables.doubts import misspellings, refuse_doubts
from vcc_lightning.tables.reading import Table, as_table, read_table

_GAME_KEYS = ["game", "datum", "hypothesis"]
# Copies of one number may have been rounded apart on their way into the file.
_SAME = 1e-9
# In the order of the side that each one chooses from: data, then hypotheses.
ROLES = ("teacher", "learner")
_CHOICE_KEYS = ("game", "role", "datum", "hypothesis")
_MISNAMED = {"count": r"n|counts|freq.*", "participant": r"pid|(participant|subj|worker).*"}
_BOOKKEEPING = re.compile(r"(.*_)?(id|rt|time|ms|age|trial|block|order|index|number|row|rownames)(_.*)?|unnamed:_0")
# Beyond it, rounding in the log-likelihood would pass for evidence.
_MOST_CHOICES = 1e10


class Reading(NamedTuple):
    """How a table was read."""

    description: str  # in one line
    warnings: list[str]


@dataclass(frozen=True)
class _Schema:
    """The columns that one kind of table has."""

    name: str
    required: Sequence[str]
    optional: Mapping[str, str]  # each with a pattern for the names that it may have been given by mistake
    labels: Sequence[str]  # the columns that stay text


@dataclass(frozen=True)
class _LongTable:
    """A table whose columns have been matched to a schema."""

    table: Table
    schema: _Schema
    spelt: Mapping[str, str]  # how the table writes each name, perhaps with capitals or spaces

    @staticmethod
    def of(given: Any, schema: _Schema) -> "_LongTable":
        if isinstance(given, str | os.PathLike):
            table = read_table(
                Path(given).expanduser(),
                lambda header: [at for at, label in enumerate(header) if label.lower() in schema.labels],
                names=schema.required,
            )
        elif isinstance(given, pd.DataFrame | dict):
            table = as_table(given, schema.name)
        else:
            raise InputError(f"{schema.name} must be a DataFrame or a file's path; got {type(given).__name__}")
        header, spelt = list(table.frame.columns), dict[str, str]()
        for label in header:
            name = label.lower().replace(" ", "_")
            if name in spelt and name in (*schema.required, *schema.optional):
                raise InputError(f"{table.source} has more than one column named {name!r}")
            spelt[name] = label
        if missing := [name for name in schema.required if name not in spelt]:
            place = f"{table.source}, {table.row_word} {table.header_line}" if table.header_line else table.source
            raise InputError(
                f"{place} has no column {format_labels(missing)}. "
                f"A table of {schema.name} needs {', '.join(schema.required)}; this has {format_labels(header, 10)}"
            )
        table.require_rows()
        used = [spelt[name] for name in (*schema.required, *schema.optional) if name in spelt]
        refuse_doubts(table.doubts_about(used, named=True))
        return _LongTable(table, schema, spelt)

    @property
    def unused(self) -> list[str]:
        known = (*self.schema.required, *self.schema.optional)
        return [label for name, label in self.spelt.items() if label and name not in known]

    def describe(self, content: str) -> str:
        unused = self.unused
        left_out = [f"the {'columns' if unused[1:] else 'column'} {format_labels(unused)}"] if unused else []
        return self.table.describe(content, *left_out)

    def misnamed(self, could_hold: Mapping[str, Callable[[pd.Series], bool]]) -> Iterator[str]:
        """Warn of each unused column that may be a missing optional one, by its name or by its numbers."""
        for name, pattern in self.schema.optional.items():
            for label in self.unused if name not in self.spelt else ():
                cells, lower = self.table.frame[label], label.lower().replace(" ", "_")
                is_amounts = cells.ndim == 1 and cells.dtype.kind in "iuf" and cells.min() >= 0
                is_likely = name in could_hold and is_amounts and not _BOOKKEEPING.fullmatch(lower)
                if re.fullmatch(pattern, lower) or (is_likely and could_hold[name](cells.reset_index(drop=True))):
                    source = self.table.source
                    yield f"the column {label!r} of {source} is not used: if it holds the {name}, name it {name!r}"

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
        """The column `name` as finite numbers, 0 or more."""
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


_GAMES = _Schema("games", (*_GAME_KEYS, "weight"), {"hypothesis_prior": r".*prior.*", "cost": r".*cost.*"}, _GAME_KEYS)


@dataclass(frozen=True)
class ReferenceGame:
    """One display of an experiment: its lexicon, with labels, a prior and costs."""

    name: str
    data: list[str]
    hypotheses: list[str]
    lexicon: np.ndarray  # [K, N]
    hypothesis_prior: np.ndarray  # weights, [N]
    costs: np.ndarray  # [K]


def read_games(given: Any) -> tuple[list[ReferenceGame], Reading]:
    """Read a file or a DataFrame of games. Returns them in order. A pair without a row has weight 0."""
    columns = _LongTable.of(given, _GAMES)
    keys = pd.DataFrame({name: columns.labels(name) for name in _GAME_KEYS}, dtype=object)
    if (repeated := keys.duplicated()).any():
        game, datum, hypothesis = again = keys.loc[repeated.idxmax()]
        first = columns.line((keys == again).all(axis=1).idxmax())
        cause = f"the pair {datum!r}, {hypothesis!r} of the game {game!r} is already in {first}"
        raise columns.error(repeated.idxmax(), "datum", cause)
    weights = columns.amounts("weight")
    priors, costs = (
        _per_label(columns, keys, "hypothesis_prior", "hypothesis", 1),
        _per_label(columns, keys, "cost", "datum", 0),
    )
    games, labels = [], keys.to_numpy()
    for name, lines in keys.groupby("game", sort=False).indices.items():
        (rows, data), (across, hypotheses) = pd.factorize(labels[lines, 1]), pd.factorize(labels[lines, 2])
        require_lexicon_fits(f"{columns.table.source}, game {name!r}", len(data), len(hypotheses))
        if not weights[lines].any():
            raise columns.error(lines[0], "weight", f"every weight of the game {name!r} is 0")
        if not priors[lines][weights[lines] > 0].any():
            cause = f"in the game {name!r}, no hypothesis has both a prior and a weight above 0"
            raise columns.error(lines[0], "hypothesis_prior", cause)
        lexicon, prior, cost = np.zeros((len(data), len(hypotheses))), np.zeros(len(hypotheses)), np.zeros(len(data))
        lexicon[rows, across], prior[across], cost[rows] = weights[lines], priors[lines], costs[lines]
        games.append(ReferenceGame(name, list(data), list(hypotheses), lexicon, prior, cost))

    def belongs_to(side: str) -> Callable[[pd.Series], bool]:
        return lambda cells: cells.groupby([keys["game"], keys[side]]).nunique().max() == 1 and _varies(cells, keys)

    notes = columns.misnamed({"hypothesis_prior": belongs_to("hypothesis"), "cost": belongs_to("datum")})
    return games, Reading(columns.describe(f"{pluralize(len(games), 'game')} in {len(keys):,} rows"), list(notes))


def _varies(cells: pd.Series, keys: pd.DataFrame) -> bool:
    """Whether the numbers differ within some game. If not, they could change no prediction."""
    return cells.groupby(keys["game"]).nunique().max() > 1


def _misspelt_options(games: Sequence[ReferenceGame], choices: "Choices") -> Iterator[str]:
    """Warn of labels in `games` that look misspelt. Each is one more option, and would change the fit."""
    for number, game in enumerate(games):
        true = game.lexicon > 0
        for kind, labels, links, chosen in (
            ("datum", game.data, true.sum(1), choices.datum),
            ("hypothesis", game.hypotheses, true.sum(0), choices.hypothesis),
        ):
            mentions = [label for label, count in zip(labels, links, strict=True) for _ in range(max(1, min(count, 2)))]
            trusted = {labels[position] for position in np.unique(chosen[choices.game == number])}
            for rare, usual in misspellings(mentions, trusted):
                yield f"the game {game.name!r} has the {kind} {rare!r} beside {usual!r}: if it is misspelt, correct it"


def _per_label(columns: _LongTable, keys: pd.DataFrame, name: str, of: str, default: float) -> np.ndarray:
    """For each row, the one value that its datum or hypothesis has in its game. It may be written just once."""
    if name not in columns.spelt:
        return np.full(len(keys), float(default))
    written = pd.Series(columns.amounts(name, may_be_missing=True))
    alike = written.groupby([keys["game"], keys[of]])
    values = alike.transform("first")
    if (differs := (written - values).abs() > _SAME * values).any():
        at = differs.idxmax()
        first = alike.get_group((keys["game"][at], keys[of][at])).first_valid_index()
        raise columns.error(
            at,
            name,
            f"{written[at]:.12g} disagrees with {values[at]:.12g} in {columns.line(first)}, for the {of} "
            f"{keys[of][at]!r} of the game {keys['game'][at]!r}",
        )
    if (lacking := values.isna() & values.notna().groupby(keys["game"]).transform("any")).any():
        at = lacking.idxmax()
        cause = f"the {of} {keys[of][at]!r} has no {name}, though others in the game {keys['game'][at]!r} have one"
        raise columns.error(at, name, cause)
    return values.fillna(default).to_numpy()


_CHOICES = _Schema("choices", _CHOICE_KEYS, _MISNAMED, (*_CHOICE_KEYS, "participant"))


@dataclass(frozen=True)
class Choices:
    """One entry for each of the table's rows. All but `count` are positions: in the games, in ROLES, and so on."""

    game: np.ndarray
    role: np.ndarray
    datum: np.ndarray
    hypothesis: np.ndarray
    count: np.ndarray
    participant: np.ndarray | None


def read_choices(given: Any, games: Sequence[ReferenceGame]) -> tuple[Choices, Reading]:
    """Read a file or a DataFrame of choices in `games`. Rows that are alike add up."""
    columns = _LongTable.of(given, _CHOICES)
    everywhere = np.zeros(len(columns.table.frame), dtype=np.int64)
    game = _positions(columns, "game", everywhere, [[game.name for game in games]], ["the games are"])
    role = _positions(columns, "role", everywhere, [ROLES], ["a speaker and a listener are written"])
    owners = [f"the game {game.name!r} has" for game in games]
    datum = _positions(columns, "datum", game, [game.data for game in games], owners)
    hypothesis = _positions(columns, "hypothesis", game, [game.hypotheses for game in games], owners)
    count = columns.amounts("count") if "count" in columns.spelt else np.ones(len(game))
    if (too_many := count.clip(max=2 * _MOST_CHOICES).cumsum() > _MOST_CHOICES).any():
        raise columns.error(too_many.argmax(), "count", f"the counts pass {_MOST_CHOICES:,.0f}, which is the limit")
    if not count.any():
        raise InputError(f"{columns.table.source} has no choices: every count is 0")
    # Sorted, so that the rows' order does not change the bootstrap.
    participant = pd.factorize(columns.labels("participant"), sort=True)[0] if "participant" in columns.spelt else None
    choices = Choices(game, role, datum, hypothesis, count, participant)
    # A table of trials repeats its rows, and one of counts need not.
    is_tallied = not pd.DataFrame(vars(choices)).drop(columns="count").duplicated().any()
    notes = [*columns.misnamed({"count": lambda cells: cells.max() != 1 and (is_tallied or not (cells % 1).any())})]
    notes += _misspelt_options(games, choices)
    for rare, usual in misspellings(columns.labels("participant").tolist(), None) if participant is not None else ():
        notes.append(f"the participants {rare!r} and {usual!r} count as two people: if one is misspelt, correct it")
    return choices, Reading(columns.describe(f"{count.sum():,.10g} choices in {len(count):,} rows"), notes)


def _positions(
    columns: _LongTable, name: str, group: np.ndarray, known: Sequence[Sequence[str]], owners: Sequence[str]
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
