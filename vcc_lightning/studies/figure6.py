"""The paper's Figure 6.1: how far plans move when their lexicon is perturbed."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from vcc_lightning.callbacks.summary import MEMBERS_FILE
from vcc_lightning.errors import format_range
from vcc_lightning.evaluation.perturbation import four_panels, trend_table
from vcc_lightning.studies.report import Claim, ReportFigure, ReportTable, Section
from vcc_lightning.studies.trials import Trial, preset_trial

_SIZES = (5, 10, 20, 40, 80)
_REPEATS = 20
_MINIMISATIONS = ("alternating", "joint")
_ENDS = (("first", 0), ("last", -1))  # of the noise scales
Trends = dict[int, dict[str, dict[str, Any]]]  # by size, then by series


def figure6_trials(recipe: str, root: Path) -> list[Trial]:
    """A trial under `root` for each way of minimising and each size. Each trains one ensemble."""
    return [_trial(minimisation, size, recipe, root) for minimisation in _MINIMISATIONS for size in _SIZES]


def _trial(minimisation: str, size: int, recipe: str, root: Path) -> Trial:
    # One gradient step of one agent in each of 100 members.
    step_seconds = 0.025 + 0.0005 * size
    trainer: dict[str, Any] = {}
    if minimisation == "joint":
        steps = 100 + 2.5 * size + (2_500 if recipe == "paper" else 0)
        seconds = 2.2 * step_seconds * (steps + 100 + 2.5 * size)
        # A cc of 1e-6 is far above float32's rounding, and the steps take half as long.
        trainer["precision"] = "32-true"
    else:
        steps, seconds = (50, 3 + 0.04 * size) if recipe == "fast" else (50_000, 1.2 * step_seconds * 50_000)
    if recipe == "fast":
        # These runs are short, and their checkpoints would fill gigabytes.
        trainer["enable_checkpointing"] = False
    model, data = {"minimisation": minimisation}, {"size": size, "repeats": _REPEATS}
    return preset_trial(
        f"{minimisation}-{size}",
        "perturbation",
        recipe,
        root,
        {"model": model, "data": data, "trainer": trainer},
        labels={"minimisation": minimisation, "size": size},
        outputs=(MEMBERS_FILE,),
        expected_steps=steps,
        expected_seconds=seconds,
    )


def figure6_section(trials: Sequence[Trial]) -> Section:
    """The figure, its tables and its claims, from the finished `figure6_trials`."""
    runs = {(trial.labels["minimisation"], trial.labels["size"]): trial for trial in trials}
    sizes, summaries = sorted({size for _, size in runs}), {key: trial.summary() for key, trial in runs.items()}
    trends = {kind: {size: summaries[kind, size]["perturbation"] for size in sizes} for kind in _MINIMISATIONS}
    information = {
        kind: format_range([summaries[kind, size]["mutual_information"] for size in sizes], ".3f")
        for kind in _MINIMISATIONS
    }
    names = ["minimisation", "size"]
    points = pd.concat({key: trend_table(summary["perturbation"]) for key, summary in summaries.items()}, names=names)
    members = pd.concat({key: pd.read_csv(trial.folder / MEMBERS_FILE) for key, trial in runs.items()}, names=names)
    return Section(
        "Figure 6.1: perturbing the lexicon",
        "The teacher is first fitted to a random lexicon M, or to M plus noise of ℓ1 norm s. Then the agents move in "
        "turn, or together until cc is below 1e-6. Joint minimisation is shown twice: the perturbed pair starts from "
        "the same weights as the unperturbed one, or from fresh ones. Its plans carry "
        f"{information['joint']} nats of mutual information, against {information['alternating']} under alternation: "
        "agents that say nothing also agree perfectly.",
        [
            ReportFigure(
                "figure6_1",
                f"Means and standard deviations over {members['repeat'].nunique()} repeats, each with its own M. "
                "The dotted lines are fitted to all the points. "
                "Markers are set a little apart, to keep the bars visible.",
                four_panels(trends),
            ),
            _lines("alternating", {size: _alternating_row(summaries["alternating", size]) for size in sizes}),
            _lines("joint", {size: _joint_row(summaries["joint", size]) for size in sizes}),
            ReportTable("figure6_1", "Every point of the figure.", points.reset_index(names), None),
            ReportTable(
                "figure6_1_members", f"All {len(members):,} pairs of networks.", members.reset_index(names), None
            ),
        ],
        [*_alternating_claims(trends["alternating"]), *_joint_claims(trends["joint"], members.loc["joint"])],
    )


class _Entry(NamedTuple):
    column: str  # in the CSV file
    heading: str  # on the page
    value: float
    form: str


def _alternating_row(summary: dict[str, Any]) -> list[_Entry]:
    own, exact = (summary["perturbation"][series] for series in ("fresh_weights", "exact"))
    return [
        _Entry("slope", "Slope", own["slope"], ".4f"),
        _Entry("exact_slope", "Exact slope", exact["slope"], ".4f"),
        _Entry("intercept", "Intercept", own["intercept"], "z.4f"),
        _Entry("r_squared", "R²", own["r_squared"], ".3f"),
        *(_Entry(f"{name}_std", f"S.d. at {own['noise_scale'][at]}", own["std"][at], ".4f") for name, at in _ENDS),
        _Entry("largest_l1_to_exact", "Largest ℓ1 to exact", summary["largest_l1_to_exact"], ".1e"),
    ]


def _joint_row(summary: dict[str, Any]) -> list[_Entry]:
    row = []
    for pairing in ("same", "fresh"):
        trend, title = summary["perturbation"][f"{pairing}_weights"], pairing.capitalize()
        row.append(_Entry(f"{pairing}_slope", f"{title}: slope", trend["slope"], "z.3f"))
        for name, at in _ENDS:
            heading = f"{title}: mean at {trend['noise_scale'][at]}"
            row.append(_Entry(f"{pairing}_{name}_mean", heading, trend["mean"][at], ".3f"))
    return [
        *row,
        _Entry("largest_cc", "Largest cc", summary["largest_cc"], ".4e"),
        _Entry("steps", "Most steps", summary["steps"], ","),
    ]


def _lines(minimisation: str, rows: dict[int, list[_Entry]]) -> ReportTable:
    cells = [[_Entry("size", "Size", size, "d"), *row] for size, row in rows.items()]
    values = pd.DataFrame({cell.column: cell.value for cell in row} for row in cells)
    shown = pd.DataFrame({cell.heading: f"{cell.value:{cell.form}}" for cell in row} for row in cells)
    caption = f"{minimisation.capitalize()} minimisation: the distance between plans against the noise scale."
    return ReportTable(f"figure6_1_{minimisation}", caption, values, shown)


def _alternating_claims(trends: Trends) -> list[Claim]:
    own = [trend["fresh_weights"] for trend in trends.values()]
    straightness = [np.corrcoef(trend["noise_scale"], trend["mean"])[0, 1] ** 2 for trend in own]
    slopes = [trend["slope"] for trend in own]
    growth = [trend["std"][-1] / trend["std"][0] for trend in own]
    misses = [abs(trend["fresh_weights"]["slope"] - trend["exact"]["slope"]) for trend in trends.values()]
    return [
        Claim(
            "Figure 6.1 (a, b)",
            "Under alternation, the mean distance between plans is roughly linear in the size of the perturbation.",
            f"A line through each size's means has R² {format_range(straightness, '.4f')}.",
            "R² is at least 0.99 at each size",
            [value >= 0.99 for value in straightness],
        ),
        Claim(
            "Figure 6.1 (a, b)",
            "The slopes are around 1.",
            f"They are {format_range(slopes, '.2f')}, and within {max(misses):.0e} of the exact solver's.",
            "each is between 0.8 and 1.2",
            [0.8 <= slope <= 1.2 for slope in slopes],
        ),
        Claim(
            "Figure 6.1 (a, b)",
            "The standard deviation grows with the noise scale.",
            f"From the smallest scale to the largest it grows {format_range(growth, '.1f')} times.",
            "it rises from each scale to the next, at each size",
            [bool((np.diff(trend["std"]) > 0).all()) for trend in own],
        ),
    ]


def _joint_claims(trends: Trends, members: pd.DataFrame) -> list[Claim]:
    same, fresh = ([trend[series] for trend in trends.values()] for series in ("same_weights", "fresh_weights"))
    ratios = [new["mean"][0] / old["mean"][0] for new, old in zip(fresh, same, strict=True)]
    growth = [[trend["mean"][-1] / trend["mean"][0] for trend in pairing] for pairing in (same, fresh)]
    solved = members["converged"].astype(bool)
    return [
        Claim(
            "Figure 6.1 (c, d)",
            "Joint minimisation has a whole set of minimisers, and is very sensitive to where it starts.",
            f"{solved.sum():,} of {len(solved):,} pairs reached cc < 1e-6. At the smallest noise, fresh weights move "
            f"the plan {format_range(ratios, '.1f')} times as far as the same weights do.",
            "every pair reaches a minimiser, and fresh weights at least double the distance, at each size",
            [bool(solved[size].all()) and ratio >= 2 for size, ratio in zip(trends, ratios, strict=True)],
        ),
        Claim(
            "Figure 6.1 (c, d)",
            "Under joint minimisation, the distance roughly increases with the noise scale.",
            f"From the smallest scale to the largest, the mean is multiplied by {format_range(growth[0], '.2f')} "
            f"with the same weights, and by {format_range(growth[1], '.2f')} with fresh ones.",
            "it grows by at least a tenth, at each size and in both pairings",
            [factor >= 1.1 for pairing in growth for factor in pairing],
        ),
    ]
