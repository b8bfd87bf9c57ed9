"""The paper's Table 1: how far trained networks end from the plan of cooperative inference."""

from collections.abc import Iterable
from pathlib import Path

import pandas as pd

from vcc_lightning.callbacks.figures import PLANS_FIGURE
from vcc_lightning.callbacks.summary import MEMBERS_FILE
from vcc_lightning.reports.page import Claim, Picture, Section, Table, span
from vcc_lightning.studies.jobs import Job, preset_for

# Size: mean and standard deviation of the ℓ1 distance, from Table 1 of Hao, Jhaveri and Shafto (2023).
PAPER = {5: (3e-4, 9e-5), 10: (2e-4, 6e-5), 20: (2e-4, 5e-5), 40: (3e-4, 6e-5), 80: (6e-4, 1e-4)}
_SEEDS = {"fast": 5, "paper": 3}


def jobs(recipe: str) -> list[Job]:
    return [job for size in PAPER for job in (_trained(size, recipe), _single_precision(size))]


def _trained(size: int, recipe: str) -> Job:
    steps, seconds = (50, 1.2) if recipe == "fast" else (50_000, 120 + 1.2 * size)
    data = {"size": size, "repeats": _SEEDS[recipe]}
    return Job(
        f"table1-{size}", preset_for("discrete", recipe), (MEMBERS_FILE, PLANS_FIGURE), steps, seconds, data=data
    )


def _single_precision(size: int) -> Job:
    """With every phase solved, what is left is rounding. That tests the paper's account of its own distances."""
    data, trainer = {"size": size, "repeats": _SEEDS["fast"]}, {"precision": "32-true"}
    return Job(f"table1-{size}-float32", "discrete", (MEMBERS_FILE,), 50, 1.2, data=data, trainer=trainer)


def section(recipe: str, root: Path) -> Section:
    table = pd.DataFrame([_row(size, recipe, root) for size in PAPER])
    shown = pd.DataFrame(
        {
            "Size": table["size"],
            "The paper": _with_spread(table["paper_mean"], table["paper_std"], digits=0),
            "Measured": _with_spread(table["mean"], table["std"]),
            "Worst seed": table["largest"].map("{:.1e}".format),
            "Gap between the two plans": table["plan_gap"].map("{:.1e}".format),
            "Phases solved in float32": table["float32_mean"].map("{:.1e}".format),
        }
    )
    method = "least squares in float64" if recipe == "fast" else "50,000 gradient steps in float32"
    drawn = list(PAPER)[1]
    plans = _trained(drawn, recipe).file(root, PLANS_FIGURE).read_bytes()
    return Section(
        "Table 1: networks against cooperative inference",
        f"A teacher and a learner take turns at ε = 1 and δ = 0 on a random n × n lexicon, by {method}. The plans "
        "are the networks' own forward passes, and no network sees the exact plan.",
        [
            Table(
                "table1",
                f"ℓ1 from the teacher's plan to the exact one: mean ± standard deviation over {_SEEDS[recipe]} seeds, "
                "each with its own lexicon and weights.",
                table,
                shown,
            ),
            Picture("table1_plans", f"The plans of one seed at size {drawn}.", plans),
        ],
        _claims(table),
    )


def _row(size: int, recipe: str, root: Path) -> dict[str, float]:
    members, rounded = (
        pd.read_csv(job.file(root, MEMBERS_FILE)) for job in (_trained(size, recipe), _single_precision(size))
    )
    return {
        "size": size,
        "paper_mean": PAPER[size][0],
        "paper_std": PAPER[size][1],
        "mean": members["l1_to_exact"].mean(),
        "std": members["l1_to_exact"].std(),
        "largest": members["l1_to_exact"].max(),
        "plan_gap": members["plan_gap"].mean(),
        "float32_mean": rounded["l1_to_exact"].mean(),
    }


def _claims(table: pd.DataFrame) -> list[Claim]:
    ratio, below = table["plan_gap"] / table["mean"], table["paper_mean"] / table["float32_mean"]
    return [
        Claim(
            "Table 1",
            f"Alternating networks recover the plan of cooperative inference, to {span(table['paper_mean'], '.0e')} "
            "in ℓ1.",
            f"The mean distances are {span(table['mean'])}.",
            "each size's mean is no larger than the paper's",
            list(table["mean"] <= table["paper_mean"]),
        ),
        Claim(
            "6.3.1",
            "The teacher and the learner end with the same plan.",
            f"Their plans are {span(table['plan_gap'])} apart.",
            "each size's gap is no larger than its distance in the paper's Table 1",
            list(table["plan_gap"] <= table["paper_mean"]),
        ),
        Claim(
            "6.3.1",
            "The gap between the two plans is about as large as their distance to the exact one.",
            f"The gap is {span(ratio, '.2g')} times the distance.",
            "they are within a factor of 10 at each size",
            list(ratio.between(0.1, 10)),
        ),
        Claim(
            "6.3.1",
            "The authors believe that the distances of Table 1 come from the limits of floating point.",
            f"With each phase solved, float32 networks reach {span(table['float32_mean'])}, which is "
            f"{span(below, ',.0f')} times closer than Table 1.",
            "rounding alone leaves at least a tenth of the paper's distance",
            list(below <= 10),
        ),
    ]


def _with_spread(means: Iterable[float], deviations: Iterable[float], digits: int = 1) -> list[str]:
    return [f"{mean:.{digits}e} ± {deviation:.{digits}e}" for mean, deviation in zip(means, deviations, strict=True)]
