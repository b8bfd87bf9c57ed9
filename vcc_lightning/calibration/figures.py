"""A calibration's predictions against what people did, its likelihood over α, and its groups' estimates."""

import math

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import FormatStrFormatter
from scipy.interpolate import PchipInterpolator

from vcc_lightning.calibration.api import Calibration
from vcc_lightning.calibration.estimates import model_name
from vcc_lightning.calibration.optimize import REJECTED_DROP
from vcc_lightning.calibration.report import estimate_text, estimated_parameters, groups_of_best

_KEY = ["depth", "prior_at"]
_MOST_PANELS = 6
_MOST_LABELS = 40
_ROLES = {"learner": ("C0", "o"), "teacher": ("C1", "s")}
_DASHES = {"every": "-", "pragmatic": "--", "last": "-."}
# In nats below a model's maximum: how much of its curve is in view.
_SHOWN_DROP = 12.0


def shares_figure(result: Calibration) -> Figure:
    """Observed against predicted shares, with a panel for each of the best models and a marker for each cell."""
    models = result.models.head(_MOST_PANELS).to_dict("records")
    rows = math.ceil(len(models) / 3)
    columns = math.ceil(len(models) / rows)
    figure = Figure(figsize=(max(5.5, 4 * columns), 4.3 * rows + 1), dpi=120, layout="constrained")
    by_model = result.predictions.groupby(_KEY, sort=False)
    for position, model in enumerate(models, 1):
        axes, key = figure.add_subplot(rows, columns, position), (model["depth"], model["prior_at"])
        correlation = _draw_shares(axes, by_model.get_group(key))
        alpha = estimate_text(model, "alpha")
        axes.set_title(f"{model_name(model)}{correlation}" + (f"\nα: {alpha}" if alpha else ""), fontsize=10)
    cut = f": the best {len(models)} of {len(result.models)} models" if len(result.models) > len(models) else ""
    figure.suptitle(f"Predicted and observed shares{cut}")
    note = "A marker's area grows with the trials behind it"
    figure.legend(*axes.get_legend_handles_labels(), loc="outside lower center", ncols=2, frameon=False, title=note)
    return figure


def _draw_shares(axes: Axes, cells: pd.DataFrame) -> str:
    cells = cells[~cells["left_out"] & cells["observed"].notna()]
    given = cells["datum"].where(cells["role"] == "learner", cells["hypothesis"])
    trials = cells.groupby(["game", "role", given])["count"].transform("sum")
    areas = (6 + 40 * trials / trials.max()) * min(1, (300 / len(cells)) ** 0.5)
    axes.axline((0, 0), (1, 1), color="0.6", linewidth=1, zorder=0)
    for role, own in cells.groupby("role"):
        colour, marker = _ROLES[role]
        shown = own["predicted"], own["observed"], areas[own.index]
        axes.scatter(*shown, color=colour, marker=marker, alpha=0.55, linewidths=0, label=f"{role}'s choices")
    axes.set(xlim=(-0.04, 1.04), ylim=(-0.04, 1.04), xlabel="predicted share", ylabel="observed share", aspect="equal")
    shares = cells[["predicted", "observed"]]
    return f"; r = {shares.corr().iloc[0, 1]:.3f}" if (shares.std() > 1e-9).all() else ""


def likelihood_figure(result: Calibration) -> Figure:
    """Each model's best log-likelihood at each α."""
    figure = Figure(figsize=(9, 5), dpi=120, layout="constrained")
    axes = figure.subplots()
    axes.set(
        xlabel="α", ylabel="log-likelihood", title="The likelihood over α, with any other free parameter at its best"
    )
    profiles = result.profiles[result.profiles["parameter"] == "alpha"]
    depths, in_view = sorted(profiles["depth"].unique()), []
    for key, profile in profiles.groupby(_KEY, sort=False):
        alphas, log_likelihoods = _smoothed(profile["value"].to_numpy(), profile["log_likelihood"].to_numpy())
        colour, peak = f"C{depths.index(key[0])}", log_likelihoods.argmax()
        axes.plot(
            alphas, log_likelihoods, _DASHES[key[1]], color=colour, linewidth=1.3, label=model_name(profile.iloc[0])
        )
        in_view += list(alphas[log_likelihoods > log_likelihoods[peak] - _SHOWN_DROP][[0, -1]])
    if not in_view:
        axes.text(0.5, 0.5, "no model has an estimate of α", ha="center", transform=axes.transAxes)
        return figure
    tops = profiles.groupby(_KEY)["log_likelihood"].max()
    bottom, limit = tops.min() - _SHOWN_DROP, tops.max() - REJECTED_DROP
    axes.axhline(limit, color="0.4", linestyle=":", linewidth=1, label="the best curve's 95% limit")
    if max(in_view) > max(2, 5 * min(in_view)):
        axes.set_xscale("asinh", linear_width=0.5)
        axes.minorticks_off()
        axes.set_xticks([0, 0.5, 1, 2, 3, 5, 10, 20, 50, 100])
        axes.xaxis.set_major_formatter(FormatStrFormatter("%g"))
    axes.set(xlim=(0.9 * min(in_view), 1.05 * max(in_view)), ylim=(bottom, tops.max() + 0.05 * (tops.max() - bottom)))
    axes.ticklabel_format(axis="y", useOffset=False)
    figure.legend(loc="outside right upper", frameon=False, fontsize=9, ncols=math.ceil(len(tops) / 22))
    return figure


def _smoothed(alphas: np.ndarray, log_likelihoods: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """A dense curve through a profile. It interpolates the signed root of the drop, which for a parabola is a line."""
    alphas, log_likelihoods = alphas[np.isfinite(log_likelihoods)], log_likelihoods[np.isfinite(log_likelihoods)]
    roots = np.sqrt(log_likelihoods.max() - log_likelihoods) * np.sign(alphas - alphas[log_likelihoods.argmax()])
    dense = np.unique(np.linspace(alphas[:-1], alphas[1:], 9))
    return dense, log_likelihoods.max() - PchipInterpolator(alphas, roots)(dense) ** 2


def groups_figure(result: Calibration, by: str | None = None) -> Figure:
    """The best model's estimates and intervals for each group `by` a column, or else each participant's posteriors."""
    shared = result.models.iloc[0]
    if by:
        groups = pd.DataFrame(rows := groups_of_best(result.groups, result.comparison))
        names, line = estimated_parameters(rows), "shared fit"
    else:
        groups, by = result.people.head(result.participants).rename(columns={"participant": "group"}), "participant"  # type: ignore[union-attr]
        names, line = [name for name in groups if f"{name}_low" in groups], "population's median"
    # Without a free parameter there is still the likelihood to compare.
    panels = names or ["log_likelihood"]
    groups = groups.sort_values(panels[0], kind="stable")
    height, places = 2 + 0.18 * min(len(groups), _MOST_LABELS), np.arange(len(groups))
    figure = Figure(figsize=(2.5 + 3.5 * len(panels), height), dpi=120, layout="constrained")
    for axes, name in zip(figure.subplots(1, len(panels), sharey=True, squeeze=False)[0], panels, strict=True):
        axes.plot(groups[name], places, "o", markersize=4 if len(groups) <= _MOST_LABELS else 2, label="estimate")
        axes.set_xlabel(name, parse_math=False)
        if names:
            _draw_intervals(axes, groups[[name, f"{name}_low", f"{name}_high"]].to_numpy(), shared[name], line)
    first = figure.axes[0]
    if len(groups) <= _MOST_LABELS:
        first.set_yticks(places, [label[:28] for label in groups["group"]], parse_math=False, fontsize=9)
    first.set_ylabel(by if len(groups) <= _MOST_LABELS else f"{by}, ranked", parse_math=False)
    figure.suptitle(f"Each {by}: {model_name(shared)}", parse_math=False)
    figure.legend(*first.get_legend_handles_labels(), loc="outside lower center", ncols=3, frameon=False)
    return figure


def _draw_intervals(axes: Axes, rows: np.ndarray, shared: float, label: str) -> None:
    """Draw the intervals of `rows` [groups, (estimate, low, high)]. An unbounded interval runs off the panel."""
    finite = np.append(rows[np.isfinite(rows)], 0)
    typical = float(np.median(np.abs(finite))) or 1.0
    if np.abs(finite).max() > 8 * typical:
        axes.set_xscale("asinh", linear_width=typical)
        axes.minorticks_off()
        axes.xaxis.set_major_formatter(FormatStrFormatter("%g"))
    margin = 0.1 * np.maximum(np.abs([finite.min(), finite.max()]), typical)
    left, right = finite.min() - margin[0], finite.max() + margin[1]
    axes.hlines(np.arange(len(rows)), *rows[:, 1:].clip(left, right).T, alpha=0.5, linewidth=1, label="95% interval")
    axes.axvline(shared, color="C1", linewidth=1.3, label=label)
    axes.set_xlim(left, right)
