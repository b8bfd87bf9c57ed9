"""The paper's Figure 6.1: how far plans move when their lexicon is perturbed."""

from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from vcc_lightning.callbacks.summary import MEMBERS_FILE
from vcc_lightning.perturbation import by_scale
from vcc_lightning.reports.page import Claim, Picture, Section, Table, span
from vcc_lightning.reports.trends import four_panels
from vcc_lightning.studies.jobs import Job, preset_for

SIZES = (5, 10, 20, 40, 80)
REPEATS = 20
_MINIMISATIONS = ("alternating", "joint")
_ENDS = (("first", 0), ("last", -1))  # of the noise scales
Trends = dict[int, dict[str, dict[str, Any]]]  # by size, then by series


def jobs(recipe: str) -> list[Job]:
    return [_job(minimisation, size, recipe) for minimisation in _MINIMISATIONS for size in SIZES]


def _job(minimisation: str, size: int, recipe: str) -> Job:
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
    model, data = {"minimisation": minimisation}, {"size": size, "repeats": REPEATS}
    preset = preset_for("perturbation", recipe)
    return Job(f"{minimisation}-{size}", preset, (MEMBERS_FILE,), steps, seconds, model, data, trainer)


def section(recipe: str, root: Path) -> Section:
    runs = {(kind, size): _job(kind, size, recipe) for kind in _MINIMISATIONS for size in SIZES}
    summaries = {key: job.summary(root) for key, job in runs.items()}
    trends = {kind: {size: summaries[kind, size]["perturbation"] for size in SIZES} for kind in _MINIMISATIONS}
    information = {
        kind: span([summaries[kind, size]["mutual_information"] for size in SIZES], ".3f") for kind in _MINIMISATIONS
    }
    names = ["minimisation", "size"]
    points = pd.concat({key: by_scale(summary["perturbation"]) for key, summary in summaries.items()}, names=names)
    members = pd.concat({key: pd.read_csv(job.file(root, MEMBERS_FILE)) for key, job in runs.items()}, names=names)
    return Section(
        "Figure 6.1: perturbing the lexicon",
        "The teacher is first fitted to a random lexicon M, or to M plus noise of ℓ1 norm s. Then the agents move in "
        "turn, or together until cc is below 1e-6. Joint minimisation is shown twice: the perturbed pair starts from "
        "the same weights as the unperturbed one, or from fresh ones. Its plans carry "
        f"{information['joint']} nats of mutual information, against {information['alternating']} under alternation: "
        "agents that say nothing also agree perfectly.",
        [
            Picture(
                "figure6_1",
                f"Means and standard deviations over {REPEATS} repeats, each with its own M. The dotted lines are "
                "fitted to all the points. Markers are set a little apart, to keep the bars visible.",
                four_panels(trends),
            ),
            _lines("alternating", {size: _alternating_row(summaries["alternating", size]) for size in SIZES}),
            _lines("joint", {size: _joint_row(summaries["joint", size]) for size in SIZES}),
            Table("figure6_1", "Every point of the figure.", points.reset_index(names), None),
            Table("figure6_1_members", f"All {len(members):,} pairs of networks.", members.reset_index(names), None),
        ],
        [*_alternating_claims(trends["alternating"]), *_joint_claims(trends["joint"], members.loc["joint"])],
    )


class _Cell(NamedTuple):
    column: str  # in the CSV file
    heading: str  # on the page
    value: float
    form: str


def _alternating_row(summary: dict[str, Any]) -> list[_Cell]:
    own, exact = (summary["perturbation"][series] for series in ("fresh_weights", "exact"))
    return [
        _Cell("slope", "Slope", own["slope"], ".4f"),
        _Cell("exact_slope", "Exact slope", exact["slope"], ".4f"),
        _Cell("intercept", "Intercept", own["intercept"], "z.4f"),
        _Cell("r_squared", "R²", own["r_squared"], ".3f"),
        *(_Cell(f"{name}_std", f"S.d. at {own['noise_scale'][at]}", own["std"][at], ".4f") for name, at in _ENDS),
        _Cell("largest_l1_to_exact", "Largest ℓ1 to exact", summary["largest_l1_to_exact"], ".1e"),
    ]


def _joint_row(summary: dict[str, Any]) -> list[_Cell]:
    row = []
    for pairing in ("same", "fresh"):
        trend, title = summary["perturbation"][f"{pairing}_weights"], pairing.capitalize()
        row.append(_Cell(f"{pairing}_slope", f"{title}: slope", trend["slope"], "z.3f"))
        for name, at in _ENDS:
            heading = f"{title}: mean at {trend['noise_scale'][at]}"
            row.append(_Cell(f"{pairing}_{name}_mean", heading, trend["mean"][at], ".3f"))
    return [
        *row,
        _Cell("largest_cc", "Largest cc", summary["largest_cc"], ".4e"),
        _Cell("steps", "Most steps", summary["steps"], ","),
    ]


def _lines(minimisation: str, rows: dict[int, list[_Cell]]) -> Table:
    cells = [[_Cell("size", "Size", size, "d"), *row] for size, row in rows.items()]
    values = pd.DataFrame({cell.column: cell.value for cell in row} for row in cells)
    shown = pd.DataFrame({cell.heading: f"{cell.value:{cell.form}}" for cell in row} for row in cells)
    caption = f"{minimisation.capitalize()} minimisation: the distance between plans against the noise scale."
    return Table(f"figure6_1_{minimisation}", caption, values, shown)


def _alternating_claims(trends: Trends) -> list[Claim]:
    own = [trend["fresh_weights"] for trend in trends.values()]
    straightness = [np.corrcoef(trend["noise_scale"], trend["mean"])[0, 1] ** 2 for trend in own]
    slopes = [trend["slope"] for trend in own]
    misses = [abs(trend["fresh_weights"]["slope"] - trend["exact"]["slope"]) for trend in trends.values()]
    return [
        Claim(
            "Figure 6.1 (a, b)",
            "Under alternation, the mean distance between plans is roughly linear in the size of the perturbation.",
            f"A line through each size's means has R² {span(straightness, '.4f')}.",
            "R² is at least 0.99 at each size",
            [value >= 0.99 for value in straightness],
        ),
        Claim(
            "Figure 6.1 (a, b)",
            "The slopes are around 1.",
            f"They are {span(slopes, '.2f')}, and within {max(misses):.0e} of the exact solver's.",
            "each is between 0.8 and 1.2",
            [0.8 <= slope <= 1.2 for slope in slopes],
        ),
        Claim(
            "Figure 6.1 (a, b)",
            "The standard deviation grows with the noise scale.",
            f"From the smallest scale to the largest it grows {span([t['std'][-1] / t['std'][0] for t in own], '.1f')} "
            "times.",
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
            f"the plan {span(ratios, '.1f')} times as far as the same weights do.",
            "every pair reaches a minimiser, and fresh weights at least double the distance, at each size",
            [bool(solved[size].all()) and ratio >= 2 for size, ratio in zip(trends, ratios, strict=True)],
        ),
        Claim(
            "Figure 6.1 (c, d)",
            "Under joint minimisation, the distance roughly increases with the noise scale.",
            f"From the smallest scale to the largest, the mean is multiplied by {span(growth[0], '.2f')} with the same "
            f"weights, and by {span(growth[1], '.2f')} with fresh ones.",
            "it grows by at least a tenth, at each size and in both pairings",
            [factor >= 1.1 for pairing in growth for factor in pairing],
        ),
    ]
