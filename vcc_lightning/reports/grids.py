"""A metric over a sweep's grid: one axis along the bottom, the next in colour, and the others as panels."""

import math
import textwrap
from collections.abc import Mapping, Sequence
from itertools import product
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from matplotlib import colormaps, rc_context
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D

_MOST_PANELS, _MOST_COLUMNS = 36, 4
_MARKERS = "osD^vP<X>*"
_DODGE_POINTS = 0.012


class Metric(NamedTuple):
    label: str
    references: Mapping[str, str] = {}  # the columns that are drawn beside it, and what they are
    is_logarithmic: bool = False


def _references(name: str) -> dict[str, str]:
    return {f"best_gaussian_{name}": "best with an unrestricted teacher", f"exact_{name}": "exact alternation"}


METRICS = {
    "cc": Metric("cc, nats", _references("cc")),
    "loss": Metric("loss, nats", _references("loss")),
    "distortion": Metric("distortion, nats"),
    "rate": Metric("rate, nats"),
    "mutual_information": Metric("mutual information, nats", _references("mutual_information")),
    "marginal_kl": Metric("marginal_kl, nats", is_logarithmic=True),
    "data_in_use": Metric("data in use, exp H(f_T)"),
    "l1_to_exact": Metric("ℓ1 to the exact plan", is_logarithmic=True),
    "plan_gap": Metric("ℓ1 between the two plans", is_logarithmic=True),
    "success": Metric("chance of success"),
    "seconds": Metric("seconds"),
}


class Plot(NamedTuple):
    y: str  # a metric
    x: str | None = None  # an axis, by default the first; or a metric, and then the first axis runs along the curve

    @property
    def name(self) -> str:
        return f"{self.y}_against_{self.x}" if self.x else self.y

    def caption(self, cells: pd.DataFrame) -> str:
        against = f", against {METRICS[self.x].label if self.x in METRICS else self.x}" if self.x else ""
        dashed = "".join(f" Dashed: the {meaning}." for meaning in _drawn_references(self, cells).values())
        return f"{METRICS[self.y].label}{against}.{dashed}"


def as_numbers(labels: Sequence[str]) -> list[float] | None:
    """An axis's labels, if they are all numbers."""
    try:
        numbers = [float(label) for label in labels]
    except ValueError:
        return None
    return numbers if all(map(math.isfinite, numbers)) else None


def shown_number(metric: str, value: float) -> str:
    return "" if pd.isna(value) else format(value, "z.1e" if METRICS[metric].is_logarithmic else "z.4f")


# Labels are the user's, and may hold dollar signs.
@rc_context({"text.parse_math": False})
def grid_figure(cells: pd.DataFrame, labels: Mapping[str, Sequence[str]], plot: Plot) -> Figure:
    """`cells` has the axes' labels, and each metric's mean and `_sd`. `labels` gives each axis's order."""
    if not labels:
        cells, labels = cells.assign(cell="the base"), {"cell": ["the base"]}
    # An axis with one value says nothing, unless there is no other.
    varied = [axis for axis in labels if len(labels[axis]) > 1] or list(labels)[:1]
    along = plot.x if plot.x and plot.x in labels else varied[0]
    coloured, *panelled = [axis for axis in varied if axis != along] or [""]
    panels = list(product(*(labels[axis] for axis in panelled)))
    figure, grid = _panels(min(len(panels), _MOST_PANELS), len(labels[panelled[-1]]) if len(panelled) > 1 else 0)
    series = list(labels[coloured]) if coloured else [""]
    styles = _styles(series)
    for axes, panel in zip(grid, panels, strict=False):
        chosen = cells[(cells[panelled] == list(panel)).all(axis=1)]
        places = None if plot.x in METRICS else _lay_out(axes, labels[along])
        for position, (label, style) in enumerate(zip(series, styles, strict=True)):
            line = chosen[chosen[coloured] == label] if coloured else chosen
            line = line.set_index(along).reindex(labels[along])
            if places is None:
                _draw_curve(axes, line, plot, style, names_points=position == 0)
            else:
                _draw_line(axes, line, plot, style, places, position - (len(series) - 1) / 2)
        title = ", ".join(_titled(axis, label) for axis, label in zip(panelled, panel, strict=True))
        axes.set_title(textwrap.fill(title, 48), fontsize=11)
        axes.set(xlabel=METRICS[plot.x].label if plot.x in METRICS else _short(along), ylabel=METRICS[plot.y].label)
        axes.grid(alpha=0.25)
    for name, set_scale in ((plot.y, grid[0].set_yscale), (plot.x, grid[0].set_xscale)):
        if name in METRICS and METRICS[name].is_logarithmic and (cells[name].dropna() > 0).all():
            set_scale("log")
    keys = [
        Line2D([], [], label=_titled(coloured, label), **style) for label, style in zip(series, styles, strict=True)
    ]
    dashed = [
        Line2D([], [], color="0.3", linestyle="--", label=text) for text in _drawn_references(plot, cells).values()
    ]
    _add_legend(figure, [*(keys if coloured else []), *dashed])
    if len(panels) > _MOST_PANELS:
        figure.suptitle(f"The first {_MOST_PANELS} of {len(panels):,} panels")
    return figure


def _panels(count: int, row_length: int) -> tuple[Figure, list[Axes]]:
    """A row holds the last axis's values if they fit."""
    columns = row_length if 0 < row_length <= _MOST_COLUMNS else math.ceil(count / math.ceil(count / _MOST_COLUMNS))
    rows = math.ceil(count / columns)
    size = (7.2, 4.8) if count == 1 else (4.6 * columns, 3.4 * rows + 0.6)
    figure = Figure(figsize=size, dpi=120, layout="constrained")
    grid = list(figure.subplots(rows, columns, sharex=True, sharey=True, squeeze=False).ravel())
    for axes in grid:
        axes.tick_params(labelbottom=True, labelleft=True)
    for unused in grid[count:]:
        unused.remove()
    return figure, grid[:count]


def _styles(series: Sequence[str]) -> list[dict[str, Any]]:
    """Numbers have an order, which their colours show."""
    if len(series) > 10 or (as_numbers(series) and len(series) > 3):
        colours = list(colormaps["viridis"](np.linspace(0, 0.9, len(series))))
    else:
        colours = [f"C{position}" for position in range(len(series))]
    return [
        {"color": colour, "marker": _MARKERS[at % len(_MARKERS)], "markersize": 4.5}
        for at, colour in enumerate(colours)
    ]


def _lay_out(axes: Axes, labels: Sequence[str]) -> np.ndarray:
    """Where each label goes: numbers by value or by logarithm, whichever leaves them apart, or else evenly."""
    places = np.arange(len(labels), dtype=float)
    if len(labels) > 1 and (numbers := as_numbers(labels)):
        scales = [np.array(numbers), *([np.log(numbers)] if min(numbers) > 0 else [])]
        gaps = [np.diff(np.sort(scale)).min() / (np.ptp(scale) or 1) for scale in scales]
        places = scales[np.argmax(gaps)] if max(gaps) > 0.04 else np.argsort(np.argsort(numbers)).astype(float)
    is_crowded = sum(map(len, labels)) > 40
    slant: dict[str, Any] = {"rotation": 30, "ha": "right", "rotation_mode": "anchor"} if is_crowded else {}
    axes.set_xticks(places, [textwrap.shorten(label, 40) if " " in label else label[-40:] for label in labels], **slant)
    return places


def _draw_line(
    axes: Axes, line: pd.DataFrame, plot: Plot, style: dict[str, Any], places: np.ndarray, offset: float
) -> None:
    """Series are set a little apart, so that their bars do not cover each other."""
    order = places.argsort()
    line, across = line.iloc[order], places[order] + _DODGE_POINTS * offset * (np.ptp(places) or 1)
    axes.errorbar(across, line[plot.y], line[f"{plot.y}_sd"].fillna(0), capsize=2.5, linewidth=1.3, **style)
    for reference in _drawn_references(plot, line):
        axes.plot(across, line[reference], "--_", color=style["color"], linewidth=1, markersize=12, alpha=0.8)


def _draw_curve(axes: Axes, line: pd.DataFrame, plot: Plot, style: dict[str, Any], *, names_points: bool) -> None:
    if numbers := as_numbers(list(line.index)):
        line = line.iloc[np.argsort(numbers)]
    bars = (line[f"{name}_sd"].fillna(0) for name in (plot.y, plot.x))
    axes.errorbar(line[plot.x], line[plot.y], *bars, capsize=2.5, linewidth=1.3, **style)
    points = line[[plot.x, plot.y]].dropna()
    if not names_points or points.empty:
        return
    # Points whose labels would cover each other share one.
    spots, groups = points.to_numpy() / (np.ptp(points.to_numpy(), axis=0) + 1e-12), dict[int, list[str]]()
    for index, spot in enumerate(spots):
        first = next((other for other in groups if np.abs(spots[other] - spot).max() < 0.035), index)
        groups.setdefault(first, []).append(points.index[index])
    for first, names in groups.items():
        text = _titled(str(line.index.name), ", ".join(names))
        axes.annotate(text, tuple(points.iloc[first]), (6, 4), textcoords="offset points", fontsize=8)
    axes.margins(x=0.15)


def _drawn_references(plot: Plot, cells: pd.DataFrame) -> dict[str, str]:
    references = {} if plot.x in METRICS else METRICS[plot.y].references
    return {name: meaning for name, meaning in references.items() if name in cells}


def _add_legend(figure: Figure, keys: list[Line2D]) -> None:
    if keys:
        widest = max(len(str(key.get_label())) for key in keys)
        columns = max(1, int(figure.get_figwidth() / (0.7 + 0.07 * widest)))
        figure.legend(handles=keys, loc="outside lower center", ncols=min(columns, len(keys)), frameon=False)


def _short(axis: str) -> str:
    return {"model.epsilon": "ε", "model.delta": "δ", "model.vocabulary_size": "K"}.get(
        axis, axis.removeprefix("model.")
    )


def _titled(axis: str, label: str) -> str:
    return (
        label
        if axis == "config"
        else f"{_short(axis)} = {label}"
        if as_numbers([label])
        else f"{_short(axis)}: {label}"
    )
