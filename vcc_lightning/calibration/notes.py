"""What the reader of a calibration must be told."""

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence

import numpy as np
import pandas as pd

from vcc_lightning.calibration.estimates import ESTIMATED, LEAST_SAMPLES, LOWER_BOUND, UNDETERMINED, UPPER_BOUND
from vcc_lightning.calibration.parameters import PARAMETERS
from vcc_lightning.calibration.tally import Tally
from vcc_lightning.errors import counted, listed
from vcc_lightning.tables.games import Game

_FEW_PARTICIPANTS = 10
_MOST_NAMED = 4
_FINDINGS = {
    UNDETERMINED: "the choices do not determine {}",
    LOWER_BOUND: "{} ends on its lower bound",
    UPPER_BOUND: "{} ends on its upper bound",
    ESTIMATED: "the choices set no upper limit on {}",
}


def model_name(depth: int, prior_at: str) -> str:
    return f"depth {depth}, {prior_at}"


def about_choices(games: Sequence[Game], tally: Tally, cells: pd.DataFrame, bootstrap: int) -> Iterator[str]:
    """`cells` are the tally's, with their labels."""
    named = set(cells["game"])
    if unplayed := [game.name for game in games if game.name not in named]:
        yield f"games without choices: {listed(unplayed)}. Check for a misspelt name, which takes rows from its game"
    counts, ruled_out = cells["count"], cells[cells["left_out"] & (cells["count"] > 0)]
    if len(ruled_out):
        most = ruled_out.loc[ruled_out["count"].idxmax()]
        yield (
            f"left out {ruled_out['count'].sum():,.10g} of {counts.sum():,.10g} choices, since a zero weight or prior "
            f"rules them out (most often {most['datum']!r} with {most['hypothesis']!r}, in the game {most['game']!r}). "
            "Free the lapse rate to keep them"
        )
    totals = counts.groupby(tally.cells["question"]).sum()
    if (counts % 1).any() and np.allclose(totals[totals > 0], 1, atol=0.02):
        yield "the counts look like shares, but each 1 is taken for one trial: intervals, AIC and BIC need true counts"
    if not bootstrap:
        return
    if bootstrap < LEAST_SAMPLES:
        yield f"{counted(bootstrap, 'bootstrap sample')} cannot make a 95% interval: that takes {LEAST_SAMPLES} or more"
    if tally.participants == 1:
        yield "there is one participant, so the bootstrap resamples trials, and its intervals are about that person"
    elif tally.participants and tally.participants < _FEW_PARTICIPANTS:
        yield f"with only {tally.participants} participants to resample, the intervals are likely to be too narrow"


def about_estimates(models: pd.DataFrame) -> Iterator[str]:
    found = defaultdict(list)
    for model in models.to_dict("records"):
        for name in PARAMETERS:
            status = model[f"{name}_status"]
            if status in _FINDINGS and (status != ESTIMATED or model[f"{name}_high"] == math.inf):
                found[_FINDINGS[status].format(name)].append(model_name(model["depth"], model["prior_at"]))
    for finding, names in found.items():
        more = f"; and {len(names) - _MOST_NAMED} more" if len(names) > _MOST_NAMED else ""
        yield finding if len(models) == 1 else f"{finding} ({'; '.join(names[:_MOST_NAMED])}{more})"
