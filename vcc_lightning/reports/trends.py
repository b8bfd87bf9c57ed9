"""The picture of a perturbation study: means, standard deviations and regression lines."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

Trend = Mapping[str, Any]
_STYLES: dict[str, dict[str, Any]] = {
    "fresh_weights": {"marker": "o"},
    "same_weights": {"marker": "s", "markerfacecolor": "white"},
    "exact": {"marker": "x"},
}
_COLOURS = {"fresh_weights": "C0", "same_weights": "C1", "exact": "0.25"}
_DODGE = 0.012


def series_name(series: str, trends: Mapping[str, Trend]) -> str:
    if series == "exact":
        return "exact alternation"
    return series.replace("_", " ") if "same_weights" in trends else "networks"


def trend_figure(trends: Mapping[str, Trend], minimisation: str) -> Figure:
    figure = Figure(figsize=(6.4, 4.8), dpi=120, layout="constrained")
    axes = figure.subplots()
    _draw_series(axes, trends)
    _finish(axes, f"{minimisation.capitalize()} minimisation")
    return figure


def four_panels(studies: Mapping[str, Mapping[int, Mapping[str, Trend]]]) -> Figure:
    """The paper's Figure 6.1. `studies` holds the trends for each minimisation and size."""
    figure = Figure(figsize=(12.4, 9.2), dpi=120, layout="constrained")
    grid = figure.subplots(2, 2, gridspec_kw={"hspace": 0.06, "wspace": 0.04})
    letters = iter("abcd")
    for (single, every), (minimisation, sizes) in zip(grid, studies.items(), strict=True):
        _draw_series(single, sizes[max(sizes)])
        _finish(single, f"({next(letters)}) {minimisation.capitalize()}, size {max(sizes)}")
        for position, (size, trends) in enumerate(sizes.items()):
            for series in ("fresh_weights", "same_weights"):
                if series in trends:
                    label = f"{size}, {series_name(series, trends)}" if minimisation == "joint" else f"size {size}"
                    _draw(every, trends[series], label, series, f"C{position}", position - (len(sizes) - 1) / 2)
        _finish(every, f"({next(letters)}) {minimisation.capitalize()}, every size")
    return figure


def _draw_series(axes: Axes, trends: Mapping[str, Trend]) -> None:
    for position, (series, trend) in enumerate(trends.items()):
        _draw(axes, trend, series_name(series, trends), series, _COLOURS[series], position - (len(trends) - 1) / 2)


def _draw(axes: Axes, trend: Trend, label: str, series: str, colour: str, offset: float) -> None:
    """Points are set a little apart, so that error bars do not cover each other. Lines are not."""
    scales = np.array(trend["noise_scale"])
    if trend["slope"] is not None:
        axes.plot(scales, trend["intercept"] + trend["slope"] * scales, ":", color=colour)
        label += f": slope {trend['slope']:z.2f}"
    bars = None if None in trend["std"] else trend["std"]
    across = scales + _DODGE * offset * np.ptp(scales)
    style = {"color": colour, "linestyle": "none", "capsize": 3, "markersize": 5, **_STYLES[series]}
    axes.errorbar(across, trend["mean"], bars, label=label, **style)


def _finish(axes: Axes, title: str) -> None:
    axes.set(title=title, xlabel="noise scale: ℓ1 between the lexicons", ylabel="ℓ1 between the plans, mean ± s.d.")
    entries = len(axes.get_legend_handles_labels()[1])
    columns = 2 if entries > 5 else 1
    # The legend gets room of its own above the data.
    axes.set_ylim(0, axes.get_ylim()[1] * (1.05 + 0.06 * entries / columns))
    axes.legend(loc="upper left", frameon=False, fontsize=9, ncols=columns)
    axes.grid(alpha=0.25)
