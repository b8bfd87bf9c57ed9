"""What must hold between a sweep's runs if they were trained well. Each is judged where the grid can test it."""

from collections.abc import Iterable, Sequence
from itertools import pairwise, permutations
from typing import Any

import pandas as pd
from scipy.stats import chi2

from vcc_lightning.reports.page import Claim
from vcc_lightning.reports.verdict import NOTABLE_NATS

Row = dict[str, Any]

# A smaller difference between two losses on the same points is put down to sampling.
NOISE_NATS = 0.005
_AGENTS = ("model.teacher", "model.learner")
_SIZES = [f"{agent}.{size}" for agent in _AGENTS for size in ("depth", "width")]


def claims(finished: pd.DataFrame, axes: Sequence[str]) -> list[Claim]:
    """The settings in `finished` are their values, and not an axis's labels."""
    rows = finished.to_dict("records")
    found = [_larger_is_no_worse(rows, axes), _references_hold(rows), _delta_holds_the_marginal(rows)]
    return [claim for claim in found if claim.cases]


def better_learners(finished: pd.DataFrame) -> pd.DataFrame:
    """The runs whose learner, with its best teacher, beats the best pair that the search found."""
    losses = finished.reindex(columns=["best_gaussian_loss", "best_teacher_loss"]).astype(float)
    margin = losses["best_gaussian_loss"] - losses["best_teacher_loss"]
    return finished.assign(margin=margin)[margin > NOISE_NATS]


def _larger_is_no_worse(rows: list[Row], axes: Sequence[str]) -> Claim:
    pairs = [
        (large["loss"] - small["loss"], small, large)
        for group in _alike(rows, _SIZES)
        for small, large in permutations(group, 2)
        if _size(small) != _size(large) and all(a <= b for a, b in zip(_size(small), _size(large), strict=True))
    ]
    measured = ""
    if pairs:
        rise, small, large = max(pairs, key=lambda pair: pair[0])
        measured = f"In {len(pairs):,} pairs of runs, the larger is at most {max(rise, 0):.4f} nats worse"
        where = f": {_named(large, axes)}, against {_apart(small, large, axes)}"
        measured += f"{where if rise > NOISE_NATS else ''}."
    return Claim(
        "Size",
        "A deeper or wider network is no worse.",
        measured,
        f"its loss is at most {NOTABLE_NATS} nats higher, with the same seed and other settings",
        [rise <= NOTABLE_NATS for rise, *_ in pairs],
    )


def _references_hold(rows: list[Row]) -> Claim:
    rows = [row for row in rows if row.get("best_teacher_loss") is not None]
    leads = [row["best_teacher_loss"] - row["loss"] for row in rows]
    better = better_learners(pd.DataFrame(rows))["margin"]
    found = (
        f"{len(better):,} found a better learner than the search did, by up to {better.max():.4f}: they are listed."
        if len(better)
        else f"None found a learner that beats the search's by more than {NOISE_NATS}."
    )
    return Claim(
        "References",
        "No network beats its reference, unless it found a better learner.",
        f"Of {len(rows):,} runs, none leads its learner's best teacher by more than {max([0, *leads]):.4f} nats. "
        + found,
        f"no run leads the best teacher for its own learner by more than {NOISE_NATS} nats",
        [lead <= NOISE_NATS for lead in leads],
    )


def _delta_holds_the_marginal(rows: list[Row]) -> Claim:
    # A learned μ follows the teacher, whatever δ is.
    rows = [row for row in rows if row.get("scored_points") and not row["model.learn_data_prior"]]
    steps = [
        step
        for group in _alike(rows, ["model.delta"])
        for step in pairwise(sorted(group, key=lambda row: row["model.delta"]))
    ]
    rises = [high["marginal_kl"] - low["marginal_kl"] for low, high in steps]
    cases = [rise <= _marginal_noise(high) for rise, (_, high) in zip(rises, steps, strict=True)]
    return Claim(
        "δ",
        "As δ rises, marginal_kl falls.",
        f"It fell in {sum(rise < 0 for rise in rises):,} of {len(steps):,} steps from one δ to the next, and rose by "
        f"more than the noise in {cases.count(False):,}. The largest rise is {max([0, *rises]):.1e} nats.",
        "no step raises it by more than the sampling error of f_T on the scored points",
        cases,
    )


def _marginal_noise(row: Row) -> float:
    """Sampling alone gives a KL of χ²/2N, and about a true KL it has a variance of 2 KL/N."""
    points, freedom = row["scored_points"], max(row["model.vocabulary_size"] - 1, 1)
    return chi2.ppf(0.999, freedom) / (2 * points) + 3 * (2 * max(row["marginal_kl"], 0) / points) ** 0.5


def _alike(rows: list[Row], but_for: Sequence[str]) -> Iterable[list[Row]]:
    """The groups of runs that share their seed and all other settings."""
    groups: dict[tuple[Any, ...], list[Row]] = {}
    for row in rows:
        shared = (name for name in row if name.startswith(("model.", "data.", "trainer.")) and name not in but_for)
        groups.setdefault((row["seed"], *(repr(row[name]) for name in shared)), []).append(row)
    return groups.values()


def _size(row: Row) -> tuple[float, ...]:
    """A linear agent has no hidden layer, whatever its width says. A user's agent may have neither number."""
    sizes: list[float] = []
    for agent in _AGENTS:
        found = (row.get(f"{agent}.{size}") for size in ("depth", "width"))
        depth, width = (value if isinstance(value, int | float) else 0 for value in found)
        sizes += [depth, 0 if depth == 1 else width]
    return tuple(sizes)


def _named(row: Row, axes: Sequence[str]) -> str:
    return ", ".join(f"{name} {row[name]}" for name in (*axes, "seed"))


def _apart(row: Row, other: Row, axes: Sequence[str]) -> str:
    return ", ".join(f"{axis} {row[axis]}" for axis in axes if row[axis] != other[axis])
