"""A metric over a sweep's grid: one axis along the bottom, the next in colour, and the others as panels."""

import math
import textwrap
from collections.abc import Mapping, Sequence
from itertools import product
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from matplotlib import colormaps
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D

from vcc_lightning.evaluation.code_figure import group_nearby
from vcc_lightning.metrics import METRICS

_MOST_PANELS, _MOST_COLUMNS = 36, 4
_SYMBOLS = {"model.epsilon": "ε", "model.delta": "δ", "model.vocabulary_size": "K", "model.channel.length": "L"}
_MARKERS = "osD^vP<X>*"
_LONGEST_TICK = 40
_POINT_LABEL: dict[str, Any] = {"fontsize": 8, "parse_math": False, "bbox": {"fc": "white", "ec": "none", "pad": 0.5}}
_INTERVAL: dict[str, Any] = {"linewidth": 7, "alpha": 0.25}
_DODGE = 0.012  # of the axis's length


class Plot(NamedTuple):
    """One entry of a sweep's `figures`."""

    y: str  # a metric
    x: str | None = None  # an axis, by default the first; or a metric, and then the first axis runs along the curve

    @property
    def name(self) -> str:
        return f"{self.y}_against_{self.x}" if self.x else self.y

    def references(self, cells: pd.DataFrame) -> dict[str, str]:
        """The reference columns to draw beside y, with their labels."""
        known = METRICS[self.y].references
        if self.x in METRICS:
            # Against another metric, a reference needs its own value of that one too.
            known = {name: text for name, text in known.items() if name.removesuffix(self.y) + self.x in cells}
        return {name: meaning for name, meaning in known.items() if name in cells}

    def caption(self, cells: pd.DataFrame) -> str:
        against = f" against {METRICS[self.x].label if self.x in METRICS else self.x}" if self.x else ""
        dashed = "".join(f" Dashed: {meaning}." for meaning in self.references(cells).values())
        has_bounds = any(f"least_{name}" in cells for name in (self.x, self.y))
        bands = " Pale bands run between the bounds, where only those are known." * has_bounds
        return f"{METRICS[self.y].label}{against}.{dashed}{bands}"


def as_numbers(labels: Sequence[str]) -> list[float] | None:
    """An axis's labels, if they are all numbers."""
    try:
        numbers = [float(label) for label in labels]
    except ValueError:
        return None
    return numbers if all(map(math.isfinite, numbers)) else None


def format_metric(metric: str, value: float) -> str:
    return "" if pd.isna(value) else format(value, METRICS[metric].form)


def grid_figure(cells: pd.DataFrame, labels: Mapping[str, Sequence[str]], plot: Plot) -> Figure:
    """Draw `plot`. `cells` has the axes' labels, and each metric's mean and `_sd`. `labels` orders each axis."""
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
                _draw_line(axes, line, plot, style, places + _dodge(places, position, len(series)))
        title = ", ".join(_titled(axis, label) for axis, label in zip(panelled, panel, strict=True))
        axes.set_title(textwrap.fill(title, 48), fontsize=11, parse_math=False)
        axes.set(xlabel=METRICS[plot.x].label if plot.x in METRICS else _short(along), ylabel=METRICS[plot.y].label)
        axes.grid(alpha=0.25)
    for name, set_scale in ((plot.y, grid[0].set_yscale), (plot.x, grid[0].set_xscale)):
        if name in METRICS and METRICS[name].is_logarithmic and (cells[name].dropna() > 0).all():
            set_scale("log")
    keys = [
        Line2D([], [], label=_titled(coloured, label), **style) for label, style in zip(series, styles, strict=True)
    ]
    dashed = [Line2D([], [], color="0.3", linestyle="--", label=text) for text in plot.references(cells).values()]
    _add_legend(figure, [*(keys if coloured else []), *dashed])
    if len(panels) > _MOST_PANELS:
        figure.suptitle(f"The first {_MOST_PANELS} of {len(panels):,} panels")
    return figure


def _panels(count: int, row_length: int) -> tuple[Figure, list[Axes]]:
    """A figure with `count` panels, in rows of `row_length` if that many fit."""
    columns = row_length if 0 < row_length <= _MOST_COLUMNS else count if count < 4 else math.ceil(count**0.5)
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
    """A colour and a marker for each of `series`. Colours follow the order of numbers."""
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
    texts = [label if len(label) <= _LONGEST_TICK else f"…{label[-_LONGEST_TICK:]}" for label in labels]
    axes.set_xticks(places, texts, parse_math=False, **slant)
    return places


def _dodge(places: np.ndarray, position: int, count: int) -> float:
    """The sideways shift of one series, which keeps its error bars from covering those of other series."""
    step = min(_DODGE * np.ptp(places), np.diff(np.sort(places)).min() / (3 * count)) if len(places) > 1 else 1
    return step * (position - (count - 1) / 2)


def _draw_line(axes: Axes, line: pd.DataFrame, plot: Plot, style: dict[str, Any], places: np.ndarray) -> None:
    line, across = line.iloc[places.argsort()], np.sort(places)
    axes.errorbar(across, line[plot.y], line[f"{plot.y}_sd"].fillna(0), capsize=2.5, linewidth=1.3, **style)
    if f"least_{plot.y}" in line:
        axes.vlines(across, line[f"least_{plot.y}"], line[plot.y], style["color"], **_INTERVAL)
    for reference in plot.references(line):
        axes.plot(across, line[reference], "--_", color=style["color"], linewidth=1, markersize=12, alpha=0.8)


def _draw_curve(axes: Axes, line: pd.DataFrame, plot: Plot, style: dict[str, Any], *, names_points: bool) -> None:
    if numbers := as_numbers(list(line.index)):
        line = line.iloc[np.argsort(numbers)]
    bars = (line[f"{name}_sd"].fillna(0) for name in (plot.y, plot.x))
    axes.errorbar(line[plot.x], line[plot.y], *bars, capsize=2.5, linewidth=1.3, **style)
    for name, other, draw in ((plot.y, plot.x, axes.vlines), (plot.x, plot.y, axes.hlines)):
        if f"least_{name}" in line:
            draw(line[other], line[f"least_{name}"], line[name], style["color"], **_INTERVAL)
    for reference in plot.references(line):
        across = line[reference.removesuffix(plot.y) + str(plot.x)]
        axes.plot(across, line[reference], "--x", color=style["color"], linewidth=1, alpha=0.8)
    points = line[[plot.x, plot.y]].dropna()
    if not names_points or points.empty:
        return
    spots = points.to_numpy() / (np.ptp(points.to_numpy(), axis=0) + 1e-12)
    for crowd in group_nearby(spots, (0.15, 0.04)):
        text = f"{_short(str(line.index.name))} = {', '.join(points.index[crowd])}"
        axes.annotate(text, tuple(points.iloc[crowd[0]]), (7, 6), textcoords="offset points", **_POINT_LABEL)
    axes.margins(x=0.15)


def _add_legend(figure: Figure, keys: list[Line2D]) -> None:
    if keys:
        widths = sorted((0.65 + 0.075 * len(str(key.get_label())) for key in keys), reverse=True)
        columns = max(1, int((np.cumsum(widths) < figure.get_figwidth()).sum()))
        legend = figure.legend(handles=keys, loc="outside lower center", ncols=columns, frameon=False)
        for text in legend.get_texts():
            text.set_parse_math(False)


def _short(axis: str) -> str:
    return _SYMBOLS.get(axis, axis.removeprefix("model."))


def _titled(axis: str, label: str) -> str:
    if axis == "config" or "=" in label:
        return label
    return f"{_short(axis)} = {label}" if as_numbers([label]) else f"{_short(axis)}: {label}"
