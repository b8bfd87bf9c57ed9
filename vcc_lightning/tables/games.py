"""An experiment's games, each a lexicon with its prior and costs, from one long table."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from vcc_lightning.tables.columns import Columns, Form
from vcc_lightning.tables.limits import require_lexicon_fits

_KEYS = ["game", "datum", "hypothesis"]
_FORM = Form("games", (*_KEYS, "weight"), {"hypothesis_prior": r".*prior.*", "cost": r".*cost.*"}, _KEYS)
# Copies of one number may have been rounded apart on their way into the file.
_SAME = 1e-9


@dataclass(frozen=True)
class Game:
    name: str
    data: list[str]
    hypotheses: list[str]
    lexicon: np.ndarray  # [K, N]
    hypothesis_prior: np.ndarray  # weights, [N]
    costs: np.ndarray  # [K]


def read_games(given: Any) -> tuple[list[Game], list[str]]:
    """The games in the table's order, and what a user should be told. A pair without a row has weight 0."""
    columns = Columns.of(given, _FORM)
    keys = pd.DataFrame({name: columns.labels(name) for name in _KEYS}, dtype=object)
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
        games.append(Game(name, list(data), list(hypotheses), lexicon, prior, cost))
    return games, columns.notes()


def _per_label(columns: Columns, keys: pd.DataFrame, name: str, of: str, default: float) -> np.ndarray:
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
