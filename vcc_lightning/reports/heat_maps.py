"""The picture of an exact answer: both agents, and both plans."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from vcc_lightning.reports.solutions import described, short
from vcc_lightning.solver.results import Solution, SpeechActs

_MOST_LINES = 40
_MOST_NUMBERED = 10
_TITLES = {
    "teacher": "Teacher q(d|h)",
    "learner": "Learner p(h|d)",
    "teacher_plan": "Teacher's plan q(d|h) ν(h)",
    "learner_plan": "Learner's plan p(h|d) μ(d)",
}


def heat_maps(result: Solution | SpeechActs, settings: Mapping[str, Any]) -> Figure:
    """A large lexicon is cut down to its likeliest hypotheses, and the data most used for them."""
    plan = result.teacher_plan.to_numpy()
    columns = _heaviest(plan.sum(0))
    # Each hypothesis's own best datum comes first, so that no column is empty.
    rows = _heaviest(plan[:, columns].sum(1) + np.isin(np.arange(len(plan)), plan[:, columns].argmax(0)))
    if len(rows) < len(plan):
        rows = rows[plan[np.ix_(rows, columns)].argmax(1).argsort(kind="stable")]
    tables = {name: getattr(result, name).iloc[rows, columns] for name in _TITLES}
    data, hypotheses = ([short(label) for label in side] for side in tables["teacher"].axes)
    width, height = (max(3.2, 0.16 * len(side), min(0.45 * len(side), 4.5)) for side in (hypotheses, data))
    margins = [0.08 * max(map(len, side)) for side in (data, hypotheses)]
    figure = Figure(
        figsize=(2 * width + 1.6 + margins[0], 2 * height + 1.2 + margins[1]), dpi=120, layout="constrained"
    )
    grid = figure.subplots(2, 2, sharex=True, sharey=True)
    for pair, names in zip(grid, (list(_TITLES)[:2], list(_TITLES)[2:]), strict=True):
        top = max(tables[name].to_numpy().max() for name in names)
        for axes, name in zip(pair, names, strict=True):
            _draw(axes, tables[name].to_numpy(), top)
            axes.set_title(_TITLES[name])
        figure.colorbar(pair[0].images[0], ax=pair, label="probability (grey: exactly 0)")
        pair[0].set_yticks(range(len(data)), data, parse_math=False, fontsize=9)
        pair[0].set_ylabel("datum")
    for axes in grid[1]:
        angle = 45 if len(hypotheses) <= _MOST_NUMBERED else 90
        style: dict[str, Any] = {"rotation": angle, "ha": "right", "va": "center", "rotation_mode": "anchor"}
        axes.set_xticks(range(len(hypotheses)), hypotheses, parse_math=False, fontsize=9, **style)
        axes.set_xlabel("hypothesis")
    cut = f"\n{len(rows)} of {len(plan):,} data, {len(columns)} of {plan.shape[1]:,} hypotheses"
    figure.suptitle(described(settings) + (cut if (len(rows), len(columns)) != plan.shape else ""))
    return figure


def _heaviest(mass: np.ndarray) -> np.ndarray:
    return np.sort(np.argsort(-mass.round(12), kind="stable")[:_MOST_LINES])


def _draw(axes: Axes, values: np.ndarray, top: float) -> None:
    axes.set_facecolor("0.88")
    axes.imshow(np.ma.masked_equal(values, 0), cmap="YlGnBu", vmin=0, vmax=top, aspect="auto", interpolation="nearest")
    if max(values.shape) <= _MOST_NUMBERED:
        for (row, column), value in np.ndenumerate(values):
            if value:
                colour = "white" if value > 0.5 * top else "black"
                axes.text(column, row, f"{value:.2f}", ha="center", va="center", color=colour, fontsize=9)
