"""The result of `teach` on a labelled lexicon: as a table by round, as text, as JSON and as a figure."""

import math
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd
from scipy.special import logsumexp

from vcc_lightning._utils.terminal import format_table, wrap_text
from vcc_lightning.errors import pluralize
from vcc_lightning.evaluation.solutions import short_label
from vcc_lightning.exact.results import Teaching

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_MOST_ROWS = 12


def by_round(result: Teaching, target: int) -> pd.DataFrame:
    """The belief in the hypothesis at position `target`: its mean, 10% and 90% points, and its mean log odds."""
    logs = np.asarray(result.log_beliefs)
    low, high = np.quantile(np.asarray(result.beliefs)[..., target], [0.1, 0.9], axis=0)
    # A rival that is ruled out leaves infinite odds.
    with np.errstate(divide="ignore", invalid="ignore"):
        rivals = logsumexp(np.where(np.arange(logs.shape[2]) == target, -np.inf, logs), axis=2)
        odds = (logs[..., target] - rivals).mean(0)
    columns = {"mean_belief": result.mean_belief, "belief_10": low, "belief_90": high, "mean_log_odds": odds}
    return pd.DataFrame({"round": np.arange(len(low))} | columns)


def lesson_title(result: Teaching, settings: Mapping[str, Any]) -> str:
    episodes = "the data that were given" if settings["shown"] else pluralize(len(result.beliefs), "episode")
    return f"Teaching {short_label(settings['target'])!r}: {settings['agents']} agents, {episodes}"


def lesson_text(result: Teaching, rounds: pd.DataFrame, settings: Mapping[str, Any]) -> str:
    shown = rounds.iloc[np.unique(np.geomspace(1, len(rounds), _MOST_ROWS).round().astype(int)) - 1]
    cells = [["round", "belief in the target", "10%", "90%"]]
    for number, *beliefs, _ in (rounds if len(rounds) <= _MOST_ROWS else shown).itertuples(index=False):
        cells.append([f"{number:,}", *(f"{belief:.4f}" for belief in beliefs)])
    verdict = f"In the long run the target's log odds grow by {result.rate:.4g} nats a round."
    if result.rate == math.inf:
        verdict = "Sooner or later a datum rules out each rival, so the rate is infinite."
    return "\n\n".join([lesson_title(result, settings), format_table(cells, left_columns=0), wrap_text(verdict)])


def lesson_json(result: Teaching, lexicon: pd.DataFrame, settings: Mapping[str, Any], notes: list[str]) -> dict:
    """The settings and the result. Of the beliefs it holds the mean over the episodes, [rounds + 1, hypotheses]."""
    beliefs = np.asarray(result.beliefs)
    return {
        "data": list(lexicon.index),
        "hypotheses": list(lexicon.columns),
        **settings,
        "rounds": beliefs.shape[1] - 1,
        "episodes": len(beliefs),
        "rate": "inf" if result.rate == math.inf else result.rate,
        "converged": result.converged,
        "mean_belief": result.mean_belief.tolist(),
        "mean_beliefs": beliefs.mean(0).tolist(),
        "warnings": notes,
    }


def lesson_figure(result: Teaching, rounds: pd.DataFrame, settings: Mapping[str, Any]) -> "Figure":
    """Belief against round, and beside it the log odds with the line that the rate predicts, if that is finite."""
    # Matplotlib is slow to import, and only --out needs it.
    from matplotlib.figure import Figure

    has_odds = math.isfinite(result.rate) and np.isfinite(rounds["mean_log_odds"]).all()
    figure = Figure(figsize=(10 if has_odds else 6, 4), dpi=120, layout="constrained")
    belief, *odds = figure.subplots(1, 1 + int(has_odds), squeeze=False)[0]
    belief.plot("round", "mean_belief", "o-" if len(rounds) <= 30 else "-", data=rounds, markersize=4, label="mean")
    if len(result.beliefs) > 1:
        belief.fill_between("round", "belief_10", "belief_90", data=rounds, alpha=0.2, label="80% of the episodes")
    belief.set(ylabel="belief in the target", ylim=(-0.02, 1.02))
    for axes in odds:
        axes.plot("round", "mean_log_odds", data=rounds, label="mean")
        line = rounds["mean_log_odds"][0] + result.rate * rounds["round"]
        axes.plot(rounds["round"], line, "--", color="0.4", label=f"the rate, {result.rate:.3g} a round")
        axes.set_ylabel("log odds of the target (nats)")
    for axes in figure.axes:
        axes.set_xlabel("round")
        axes.locator_params("x", integer=True)
        axes.legend(loc="lower right", frameon=False)
    figure.suptitle(lesson_title(result, settings), parse_math=False)
    return figure
