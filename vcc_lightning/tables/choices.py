"""What people chose in an experiment's games, from a table of trials or of counts."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from vcc_lightning.errors import InputError, listed
from vcc_lightning.tables.columns import Columns, Form
from vcc_lightning.tables.games import Game

# In the order of the side that each one chooses from: data, then hypotheses.
ROLES = ("teacher", "learner")
_KEYS = ("game", "role", "datum", "hypothesis")
_MISNAMED = {"count": r"n|counts|freq.*", "participant": r"pid|(participant|subj|worker).*"}
_FORM = Form("choices", _KEYS, _MISNAMED, (*_KEYS, "participant"))
# Beyond it, rounding in the log-likelihood would pass for evidence.
_MOST_CHOICES = 1e10


@dataclass(frozen=True)
class Choices:
    """One entry for each of the table's rows. All but `count` are positions: in the games, in ROLES, and so on."""

    game: np.ndarray
    role: np.ndarray
    datum: np.ndarray
    hypothesis: np.ndarray
    count: np.ndarray
    participant: np.ndarray | None


def read_choices(given: Any, games: Sequence[Game]) -> tuple[Choices, list[str]]:
    """The choices, and what a user should be told."""
    columns = Columns.of(given, _FORM)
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
    return Choices(game, role, datum, hypothesis, count, participant), columns.notes()


def _positions(
    columns: Columns, name: str, group: np.ndarray, known: Sequence[Sequence[str]], owners: Sequence[str]
) -> np.ndarray:
    """Where each row's label stands among the `known` labels of its `group`."""
    labels = columns.labels(name)
    places = {(number, label): place for number, side in enumerate(known) for place, label in enumerate(side)}
    positions = np.array([places.get(key, -1) for key in zip(group.tolist(), labels, strict=True)])
    if (unknown := positions < 0).any():
        at = unknown.argmax()
        raise columns.error(at, name, f"unknown {name} {labels[at]!r}; {owners[group[at]]} {listed(known[group[at]])}")
    return positions
