"""Reading reference games from a long table: their lexicons, priors, costs and contexts."""

import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd

from vcc_lightning.errors import InputError, format_labels, pluralize
from vcc_lightning.tables.cells import require_lexicon_fits
from vcc_lightning.tables.doubts import misspellings
from vcc_lightning.tables.long_tables import LongTable, Reading, Schema
from vcc_lightning.tables.reading import Table

# Copies of one number may have been rounded apart on their way into the file.
_SAME = 1e-9
_KEYS = ["game", "context", "datum", "hypothesis"]
_OPTIONAL = {
    "hypothesis_prior": r".*prior.*",
    "cost": r".*cost.*",
    "context": r"contexts",
    "context_prior": r"context.*(weight|prob).*",
    "question": r"qud",
}
_UTILITY = r"utility_.+"
# Without a context, a column of these names is more likely the user's own statistic.
_WITH_CONTEXTS = rf"{_UTILITY}|utility|informativity"
_GAMES = Schema("games", ("game", "datum", "hypothesis", "weight"), _OPTIONAL, (*_KEYS, "question"), _UTILITY)
_CONTEXTS = Schema("contexts", _KEYS[1:], _OPTIONAL | {"weight": r"weights"}, _GAMES.labels, _WITH_CONTEXTS)


@dataclass(frozen=True)
class ReferenceGame:
    """One display of an experiment, with Z contexts. Most games have one context."""

    name: str
    contexts: list[str]
    data: list[str]
    hypotheses: list[str]
    lexicons: np.ndarray  # [Z, K, N]
    hypothesis_prior: np.ndarray  # weights, [N]
    costs: np.ndarray  # [K]
    context_prior: np.ndarray  # weights, [Z]
    informativity: np.ndarray  # [Z]
    questions: np.ndarray  # each hypothesis's label, as a number under N. [Z, N]
    utilities: dict[str, np.ndarray]  # by column, each [Z, K, N]

    @cached_property
    def lexicon(self) -> np.ndarray:
        """Each pair's largest weight in any context, [K, N]."""
        return self.lexicons.max(0)

    @property
    def has_questions(self) -> bool:
        return bool((self.questions != np.arange(len(self.hypotheses))).any())

    @property
    def is_plain(self) -> bool:
        """Whether the game is only a lexicon with a prior and costs."""
        has_utility = any(table.any() for table in self.utilities.values())
        return self.informativity.tolist() == [1] and not self.has_questions and not has_utility

    @property
    def possible(self) -> np.ndarray:
        """The mask [K, N] of the pairs with a prior that a speaker at depth 1 may use in some context."""
        true = (self.lexicons > 0) & (self.hypothesis_prior > 0)
        if self.has_questions:
            true = true @ (self.questions[:, :, None] == self.questions[:, None])
        return true[self.context_prior > 0].any(0) & (self.hypothesis_prior > 0)


def read_games(given: Any) -> tuple[list[ReferenceGame], Reading]:
    """Read a file or a DataFrame of games. Returns them in order. A pair without a row has weight 0."""
    columns = LongTable.of(given, _GAMES)
    if "context" in columns.spelt:
        columns = LongTable.of(columns.table, replace(_GAMES, others=_WITH_CONTEXTS))
    games, columns, notes = _games(columns)
    most = max(len(game.contexts) for game in games)
    contexts = f" of up to {most:,} contexts" if most > 1 else ""
    content = f"{pluralize(len(games), 'game')}{contexts} in {len(columns.table.frame):,} rows"
    return games, Reading(columns.describe(content), notes)


def read_contexts(table: Table, names: Sequence[str]) -> tuple[ReferenceGame, Reading]:
    """Read a long lexicon with a context column. Its datum, hypothesis and weight columns are called `names`."""
    renamed = dict(zip(names, ("datum", "hypothesis", "weight"), strict=False))
    columns = LongTable.of(table, _CONTEXTS, renamed)
    if "weight" not in columns.spelt and len(names) > 2 and columns.unused:
        raise InputError(f"{table.source} has no column {names[2]!r}; it has {format_labels(list(table.frame), 10)}")
    (game,), columns, notes = _games(columns)
    for labels in (game.data, game.hypotheses):
        notes += [f"{table.source} has both {a!r} and {b!r}: is one misspelt?" for a, b in misspellings(labels, None)]
    used = [name for name in columns.spelt if columns.schema.uses(name) and name not in (*_KEYS, "weight")]
    sizes = (
        f"{pluralize(len(game.contexts), 'context')} of {len(game.data):,} data and {len(game.hypotheses):,} hypotheses"
    )
    return game, Reading(columns.describe(sizes + (f", with {', '.join(used)}," if used else "")), notes)


def _games(columns: LongTable) -> tuple[list[ReferenceGame], LongTable, list[str]]:
    """The games, the table with only the columns that were of use, and warnings."""
    rows = pd.DataFrame({name: _labels(columns, name) for name in (*_KEYS, "question")}, dtype=object)
    _require_all_or_none(columns, rows, "context", rows["context"] == "", ["game"], "this row")
    if (repeated := rows.duplicated(_KEYS)).any():
        again = rows.loc[repeated.idxmax(), _KEYS]
        first = columns.line((rows[_KEYS] == again).all(axis=1).idxmax())
        cause = f"the pair {again['datum']!r}, {again['hypothesis']!r}{_of(again)} is already in {first}"
        raise columns.error(repeated.idxmax(), "datum", cause)
    if not rows["context"].any() and rows.groupby("game")["question"].nunique().max() == 1:
        # One label for all hypotheses would leave nothing to say. It is the wording of a prompt.
        optional = {name: pattern for name, pattern in _OPTIONAL.items() if name != "question"}
        columns, rows["question"] = replace(columns, schema=replace(columns.schema, optional=optional)), ""
    rows["weight"] = columns.amounts("weight") if "weight" in columns.spelt else 1.0
    for name, of, default in (
        ("hypothesis_prior", "hypothesis", 1),
        ("cost", "datum", 0),
        ("context_prior", "context", 1),
        ("informativity", "context", 1),
    ):
        rows[name] = _per_label(columns, rows, name, of, default)
    utilities = [name for name in columns.spelt if re.match("utility", name) and columns.schema.uses(name)]
    for name in utilities:
        values = pd.Series(columns.table.numbers(columns.spelt[name]))
        _require_all_or_none(columns, rows, name, values.isna(), ["game", "context"], "this row")
        rows[name] = values.fillna(0)
    cells = {name: values.to_numpy() for name, values in rows.items()}
    games = [_game(columns, cells, lines, utilities) for lines in rows.groupby("game", sort=False).indices.values()]
    return games, columns, list(_doubts(columns, rows, games))


def _labels(columns: LongTable, name: str) -> np.ndarray:
    if name not in columns.spelt or not columns.schema.uses(name):
        return np.full(len(columns.table.frame), "", dtype=object)
    return columns.labels(name, may_be_missing=name not in columns.schema.required)


def _of(row: Any, word: str = "of") -> str:
    """The context and the game of `row`, as the end of a phrase."""
    parts = [f"the {kind} {row[kind]!r}" for kind in ("context", "game") if row.get(kind)]
    return f" {word} {' of '.join(parts)}" if parts else ""


def _game(columns: LongTable, cells: dict[str, np.ndarray], lines: np.ndarray, utilities: list[str]) -> ReferenceGame:
    own = {name: values[lines] for name, values in cells.items()}
    index, labels = zip(*(pd.factorize(own[name]) for name in _KEYS[1:]), strict=True)
    shape, game = tuple(map(len, labels)), {"game": own["game"][0]}
    require_lexicon_fits(f"{columns.table.source}{_of(game, 'in')}", shape[0] * shape[1], shape[2])

    def filled(name: str, *axes: int) -> np.ndarray:
        values = np.zeros([shape[axis] for axis in axes])
        values[tuple(index[axis] for axis in axes)] = own[name]
        return values

    lexicons, prior, questions = filled("weight", 0, 1, 2), filled("hypothesis_prior", 2), []
    for position, context in enumerate(labels[0]):
        inside, place = np.flatnonzero(index[0] == position), game | {"context": context}
        if not lexicons[position].any():
            raise columns.error(lines[inside[0]], "weight", f"every weight{_of(place)} is 0")
        if not prior[lexicons[position].any(0)].any():
            cause = f"{_of(place, 'in').strip()}, no hypothesis has both a prior and a weight above 0"
            raise columns.error(lines[inside[0]], "hypothesis_prior", cause)
        written = zip(lines[inside], own["hypothesis"][inside], own["question"][inside], strict=True)
        questions.append(_question(columns, [row for row in written if row[2]], list(labels[2]), _of(place)))
    if not own["context_prior"].any():
        raise columns.error(lines[0], "context_prior", f"every context_prior{_of(game)} is 0")
    vectors = filled("cost", 1), filled("context_prior", 0), filled("informativity", 0)
    tables = {name: filled(name, 0, 1, 2) for name in utilities}
    contexts, data, hypotheses = map(list, labels)
    return ReferenceGame(
        game["game"], contexts, data, hypotheses, lexicons, prior, *vectors, np.stack(questions), tables
    )


def _question(columns: LongTable, written: list[tuple[Any, str, str]], hypotheses: list[str], of: str) -> np.ndarray:
    """One context's labels as numbers [N], from the line, hypothesis and label of each row that has one."""
    labels: dict[str, str] = {}
    for line, hypothesis, label in written:
        if labels.setdefault(hypothesis, label) != label:
            cause = f"the hypothesis {hypothesis!r}{of} has both the labels {labels[hypothesis]!r} and {label!r}"
            raise columns.error(line, "question", cause)
    if labels and (lacking := [hypothesis for hypothesis in hypotheses if hypothesis not in labels]):
        cause = f"the hypothesis {lacking[0]!r}{of} has no label, though others have one"
        raise columns.error(written[0][0], "question", cause)
    return pd.factorize(np.array([labels.get(hypothesis, hypothesis) for hypothesis in hypotheses], dtype=object))[0]


def _per_label(columns: LongTable, rows: pd.DataFrame, name: str, of: str, default: float) -> np.ndarray:
    """For each row, the one value that its datum, hypothesis or context has in its game. It may be written once."""
    if name not in columns.spelt or not columns.schema.uses(name):
        return np.full(len(rows), float(default))
    written = pd.Series(
        columns.table.numbers(columns.spelt[name]) if name == "cost" else columns.amounts(name, may_be_missing=True)
    )
    alike = written.groupby([rows["game"], rows[of]])
    values = alike.transform("first")
    if (differs := (written - values).abs() > _SAME * values.abs()).any():
        at = differs.idxmax()
        first = alike.get_group((rows["game"][at], rows[of][at])).first_valid_index()
        raise columns.error(
            at,
            name,
            f"{written[at]:.12g} disagrees with {values[at]:.12g} in {columns.line(first)}, for the {of} "
            f"{rows[of][at]!r}{_of({'game': rows['game'][at]})}",
        )
    _require_all_or_none(columns, rows, name, values.isna(), ["game"], of)
    return values.fillna(default).to_numpy()


def _require_all_or_none(
    columns: LongTable, rows: pd.DataFrame, name: str, is_blank: pd.Series, within: list[str], of: str
) -> None:
    """Refuse a column that is blank in only some of the rows that agree in the keys `within`."""
    if (lacking := is_blank & (~is_blank).groupby([rows[key] for key in within]).transform("any")).any():
        row = rows.loc[lacking.idxmax()]
        subject = f"the {of} {row[of]!r}" if of in row else of
        raise columns.error(
            lacking.idxmax(), name, f"{subject} has no {name}, though others{_of(row[within], 'in')} have one"
        )


def _doubts(columns: LongTable, rows: pd.DataFrame, games: list[ReferenceGame]) -> Iterator[str]:
    def belongs_to(side: str) -> Callable[[pd.Series], bool]:
        # Numbers that are equal throughout each game could change no prediction.
        return lambda cells: (
            cells.groupby([rows["game"], rows[side]]).nunique().max() == 1 < cells.groupby(rows["game"]).nunique().max()
        )

    yield from columns.misnamed({"hypothesis_prior": belongs_to("hypothesis"), "cost": belongs_to("datum")})
    for game in games:
        for rare, usual in misspellings(game.contexts, None):
            yield f"{rare!r} and {usual!r} count as two contexts{_of({'game': game.name})}: is one misspelt?"
