"""Heat maps of agents and plans on a lexicon."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from vcc_lightning.evaluation.solutions import settings_text, short_label
from vcc_lightning.exact.results import Solution, SpeechActs
from vcc_lightning.tables.lexicon import labels_of, matrix_of, to_dense

_MOST_LINES = 40
_MOST_NUMBERED = 10
_MOST_UNLABELLED = 400
_TITLES = {
    "teacher": "Teacher q(d|h)",
    "learner": "Learner p(h|d)",
    "teacher_plan": "Teacher's plan q(d|h) ν(h)",
    "learner_plan": "Learner's plan p(h|d) μ(d)",
}


def heat_maps(result: Solution | SpeechActs, settings: Mapping[str, Any]) -> Figure:
    """Draw both agents and both plans of an exact `result`, whose matrices have labels."""
    panels = {title: getattr(result, name) for name, title in _TITLES.items()}
    if "observations" in settings:
        # The panels share their columns, and this teacher's own are observations.
        plan: Any = result.teacher_plan
        panels[_TITLES["teacher"]] = (plan / plan.sum()).fillna(0)
    return _two_by_two(panels, matrix_of(result.teacher_plan), settings_text(settings))


def plan_maps(trained: Sequence[pd.DataFrame], exact: Sequence[pd.DataFrame], title: str) -> Figure:
    """Draw the networks' two plans, each beside that of exact alternation."""
    panels = {
        f"{role}'s plan, {source}": plans[position]
        for position, role in enumerate(("Teacher", "Learner"))
        for source, plans in (("network", trained), ("exact alternation", exact))
    }
    return _two_by_two(panels, trained[0].to_numpy(), title)


def _two_by_two(panels: Mapping[str, pd.DataFrame | pd.Series], plan: Any, title: str) -> Figure:
    """Draw four panels, of which each row shares a colour scale. A large labelled lexicon is cut down by `plan`."""
    sides = labels_of(next(iter(panels.values())))
    is_plain = _MOST_NUMBERED < max(plan.shape) <= _MOST_UNLABELLED and all(map(_is_numbering, sides))
    rows, columns = (np.arange(count) for count in plan.shape) if is_plain else _likeliest(plan)
    data, hypotheses = (
        [short_label(label) for label in side[kept]] for side, kept in zip(sides, (rows, columns), strict=True)
    )
    width, height = (
        4.2 if is_plain else max(3.2, 0.16 * len(side), min(0.45 * len(side), 4.5)) for side in (hypotheses, data)
    )
    margins = [0.08 * max(map(len, side)) for side in (data, hypotheses)]
    figure = Figure(
        figsize=(2 * width + 1.6 + margins[0], 2 * height + 1.2 + margins[1]), dpi=120, layout="constrained"
    )
    grid = figure.subplots(2, 2, sharex=True, sharey=True)
    tables = {name: to_dense(matrix_of(table)[np.ix_(rows, columns)]) for name, table in panels.items()}
    for pair, names in zip(grid, (list(tables)[:2], list(tables)[2:]), strict=True):
        top = max(tables[name].max() for name in names)
        for axes, name in zip(pair, names, strict=True):
            _draw(axes, tables[name], top)
            axes.set_title(name)
        figure.colorbar(pair[0].images[0], ax=pair, label="probability (grey: exactly 0)")
        pair[0].set_ylabel("datum")
    for axes in grid[1]:
        axes.set_xlabel("hypothesis")
    if is_plain:
        grid[0, 0].locator_params(integer=True)
    else:
        _label(grid, data, hypotheses)
    cut = f"\n{len(rows)} of {plan.shape[0]:,} data, {len(columns)} of {plan.shape[1]:,} hypotheses"
    figure.suptitle(title + (cut if (len(rows), len(columns)) != plan.shape else ""))
    return figure


def _is_numbering(labels: pd.Index) -> bool:
    return all(str(label) == str(position) for position, label in enumerate(labels))


def _label(grid: np.ndarray, data: list[str], hypotheses: list[str]) -> None:
    for axes in grid[:, 0]:
        axes.set_yticks(range(len(data)), data, parse_math=False, fontsize=9)
    angle = 45 if len(hypotheses) <= _MOST_NUMBERED else 90
    style: dict[str, Any] = {"rotation": angle, "ha": "right", "va": "center", "rotation_mode": "anchor"}
    for axes in grid[1]:
        axes.set_xticks(range(len(hypotheses)), hypotheses, parse_math=False, fontsize=9, **style)


def _likeliest(plan: Any) -> tuple[np.ndarray, np.ndarray]:
    """The likeliest hypotheses, and the data most used for them, as rows and columns."""
    columns = _heaviest(plan.sum(0))
    plan = to_dense(plan[:, columns])
    # Each hypothesis's own best datum comes first, so that no column is empty.
    rows = _heaviest(plan.sum(1) + np.isin(np.arange(len(plan)), plan.argmax(0)))
    if len(rows) < len(plan):
        rows = rows[plan[rows].argmax(1).argsort(kind="stable")]
    return rows, columns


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
