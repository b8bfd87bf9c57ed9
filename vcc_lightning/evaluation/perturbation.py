"""How far plans move when their lexicon is perturbed (the paper's section 6.3.2): regressions and figures."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure

# Distances that spread less than this differ by rounding, and R² would describe that.
_FLAT = 1e-12
Trend = Mapping[str, Any]
_STYLES: dict[str, dict[str, Any]] = {
    "fresh_weights": {"marker": "o"},
    "same_weights": {"marker": "s", "markerfacecolor": "white"},
    "exact": {"marker": "x"},
}
_COLOURS = {"fresh_weights": "C0", "same_weights": "C1", "exact": "0.25"}
_DODGE = 0.012


def perturbation_trends(members: pd.DataFrame) -> dict[str, dict[str, Any]] | None:
    """Distance against noise scale for each series, from a `member_table`. None if nothing was perturbed."""
    if "distance" not in members:
        return None
    perturbed = members[members["noise_scale"] > 0]
    fresh, same = (perturbed[perturbed["fresh_weights"] == is_fresh] for is_fresh in (True, False))
    series = {
        "fresh_weights": (fresh, "distance"),
        "same_weights": (same, "distance"),
        "exact": (fresh, "exact_distance"),
    }
    return {name: _trend(rows["noise_scale"], rows[column]) for name, (rows, column) in series.items() if len(rows)}


def trend_table(found: dict[str, dict[str, Any]]) -> pd.DataFrame:
    """The result of `perturbation_trends` as a long table, with a row for each series and noise scale."""
    frames = [pd.DataFrame({"series": name, **trend}) for name, trend in found.items()]
    return pd.concat(frames, ignore_index=True)


def _trend(scales: pd.Series, distances: pd.Series) -> dict[str, Any]:
    """Means and deviations by scale, and a line through all points, as in the paper. Undetermined values are None."""
    groups = distances.groupby(scales)
    slope = intercept = r_squared = None
    if len(groups) > 1:
        slope, intercept = np.polyfit(scales, distances, 1).tolist()
        r_squared = float(np.corrcoef(scales, distances)[0, 1] ** 2) if np.ptp(distances) > _FLAT else None
    return {
        "noise_scale": groups.mean().index.tolist(),
        "mean": groups.mean().tolist(),
        "std": [None if np.isnan(deviation) else deviation for deviation in groups.std().tolist()],
        "slope": slope,
        "intercept": intercept,
        "r_squared": r_squared,
    }


def series_name(series: str, trends: Mapping[str, Trend]) -> str:
    if series == "exact":
        return "exact alternation"
    return series.replace("_", " ") if "same_weights" in trends else "networks"


def trend_figure(trends: Mapping[str, Trend], minimisation: str) -> Figure:
    """One run's trends, with error bars and regression lines."""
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
    """Draw one series. Its points are shifted by `offset`, so that error bars do not cover each other."""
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
