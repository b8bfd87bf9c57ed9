"""A sweep's results: runs.csv, the means over seeds, the checks between runs, and the page."""

import json
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import combinations, pairwise, permutations
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from scipy.stats import chi2, t

from vcc_lightning import __version__
from vcc_lightning.evaluation.base import NOTABLE_NATS
from vcc_lightning.evaluation.symbols import data_in_use
from vcc_lightning.metrics import METRICS
from vcc_lightning.runs.configs import flatten_settings
from vcc_lightning.studies.report import Claim, ReportFigure, ReportTable, Section, write_report
from vcc_lightning.studies.sweep_figures import Plot, format_metric, grid_figure
from vcc_lightning.studies.sweep_file import Sweep
from vcc_lightning.studies.trials import OUTPUT_FILE, Trial

_MOST_PRINTED_CELLS = 60
# An earlier report may have left them, and they would speak of runs that have since been mended.
_OCCASIONAL_TABLES = ("failed", "unconverged", "better_learners", "claims", "differences")
_TASK_SCORES = ("accuracy", "success", "r_squared", "unmet_exact_match", "unmet_accuracy", "teacher_agreement")
_POINTS_AND_BARS = "Points are means over the seeds, and bars reach one standard deviation each way."
RUNS_FILE = "runs.csv"
Row = dict[str, Any]
# A smaller difference between two losses on the same points is put down to sampling.
NOISE_NATS = 0.005
_AGENTS = ("model.teacher", "model.learner")
_SIZES = [f"{agent}.{size}" for agent in _AGENTS for size in ("depth", "width")]


def write_sweep_report(plan: Sweep, trials: Sequence[Trial], runs: pd.DataFrame, out: Path) -> str:
    """Write the page, with its figures and tables. Returns what to print."""
    axes, finished = list(plan.axes), runs[runs["status"] == "finished"]
    for name in _OCCASIONAL_TABLES:
        (out / f"{name}.csv").unlink(missing_ok=True)
    # These come first, since they bear on all that follows.
    sections = [*_failed(runs, axes), *_unconverged(runs, axes)]
    printed = [section.text for section in sections]
    if len(finished):
        cells, judged = cell_means(finished, axes), sweep_claims(with_values(finished, trials, axes), axes)
        main = [name for name in ("cc" if "cc" in cells else "loss", "l1_to_exact") if name in cells]
        plots = plan.plots or [Plot(name) for name in (*main, "mutual_information")]
        if not plan.plots and "mean_squared_error" in cells and np.ptp(cells["bits"]) > 0:
            plots.append(Plot("mean_squared_error", "bits"))
        drawn = [plot for plot in plots if plot.y in cells and (plot.x is None or plot.x in cells)]
        missing = [f"No run has the metrics for the figure {plot.name}." for plot in plots if plot not in drawn]
        pictures = [
            ReportFigure(plot.name, plot.caption(cells), grid_figure(cells, plan.labels, plot)) for plot in drawn
        ]
        # Losses at different ε do not compare, so the task's own score stands beside them.
        main += [name for name in _TASK_SCORES if name in cells and (name != "success" or "accuracy" not in cells)]
        shown = _shown(cells, axes, [*main, *(plot.y for plot in drawn)])
        table = ReportTable("cells", "Means over the seeds, with their 95% intervals.", cells, shown)
        sections += [
            Section("Figures", " ".join([_POINTS_AND_BARS, *missing]), pictures, judged),
            Section("Cells", f"Every run's settings and summary are in {RUNS_FILE}.", [table]),
            *_differences(finished, axes, main),
            *_better_learners(finished, axes),
        ]
        brief = _shown(cells, axes, main).to_string(index=False, max_rows=_MOST_PRINTED_CELLS)
        brief += "\nMeans over the seeds, with their 95% intervals." * bool((cells["runs"] > 1).any())
        printed = [brief, "\n".join(map(str, judged)), *missing, *printed]
    text = (
        f"{plan.description.strip()} {len(finished):,} of {len(runs):,} runs finished, with the seeds "
        f"{', '.join(map(str, plan.seeds))}, in vcc_lightning {__version__}. Each has its own folder under runs/."
    )
    write_report(out, f"Sweep: {plan.name}", text.strip(), sections)
    return "".join(f"\n{part}\n" for part in printed if part).rstrip()


def _shown(cells: pd.DataFrame, axes: Sequence[str], metrics: Sequence[str]) -> pd.DataFrame:
    """The table of `cells` as text, with means and 95% intervals. The first metric has its reference beside it."""
    shown = cells[[*axes, "runs"]].copy()
    for metric in dict.fromkeys(metrics):
        shown[metric] = [
            _with_interval(metric, *row) for row in cells[[metric, f"{metric}_low", f"{metric}_high"]].to_numpy()
        ]
        for reference in Plot(metric).references(cells) if metric == metrics[0] else ():
            shown[reference] = [format_metric(metric, value) for value in cells[reference]]
    return shown


def _with_interval(metric: str, mean: float, low: float, high: float) -> str:
    ends = "" if pd.isna(low) else f" [{format_metric(metric, low)}, {format_metric(metric, high)}]"
    return format_metric(metric, mean) + ends


def _half_width(deviation: Any, count: Any) -> Any:
    """Of the 95% interval for the mean of `count` values with that standard `deviation`, by Student's t."""
    return t.ppf(0.975, count - 1) * deviation / np.sqrt(count)


def _differences(finished: pd.DataFrame, axes: Sequence[str], metrics: Sequence[str]) -> Iterator[Section]:
    """The differences between cells that differ on one axis. Runs with the same seed are compared with each other."""
    values, rows = _numbers(finished)[list(metrics)].set_axis(finished["seed"]), []
    cells = finished.groupby(list(axes), sort=False).indices if axes else {}
    cells = {key if isinstance(key, tuple) else (key,): values.iloc[at] for key, at in cells.items()}
    for one, other in combinations(cells, 2):
        if len(apart := [at for at in range(len(axes)) if one[at] != other[at]]) == 1:
            place = dict(zip(axes, other, strict=True)) | {"less": f"{axes[apart[0]]} {one[apart[0]]}"}
            for metric, changes in (cells[other] - cells[one]).items():
                mean, half = changes.mean(), _half_width(changes.std(), max(changes.count(), 1))
                found = {"seeds": changes.count(), "difference": mean, "low": mean - half, "high": mean + half}
                rows += [place | {"metric": metric} | found] * bool(changes.count())
    if rows:
        table = pd.DataFrame(rows)
        texts = [_with_interval(*row) for row in table[["metric", "difference", "low", "high"]].to_numpy()]
        shown = table.drop(columns=["low", "high"]).assign(difference=texts)
        caption = "Each cell less another that differs on one axis, paired by seed, with the 95% interval."
        yield Section("Differences", "", [ReportTable("differences", caption, table, shown)])


def _failed(runs: pd.DataFrame, axes: Sequence[str]) -> Iterator[Section]:
    failed = runs.loc[runs["status"] == "failed", [*axes, "seed", "error"]]
    if len(failed):
        text = (
            f"The means leave out the runs that failed. The {OUTPUT_FILE} in each one's folder has all that it printed."
        )
        yield Section("Failed runs", text, [ReportTable("failed", "Why each failed.", failed, failed)])


def _unconverged(runs: pd.DataFrame, axes: Sequence[str]) -> Iterator[Section]:
    flags = [name for name in ("converged", "references_converged") if name in runs]
    unconverged = runs.loc[runs[flags].eq(False).any(axis=1), [*axes, "seed", *flags]]
    if len(unconverged):
        text = (
            f"In {len(unconverged):,} of {len(runs):,} runs, the training or a reference had NOT converged. They "
            f"count in the means, and their notes in {RUNS_FILE} say more."
        )
        yield Section("Not converged", text, [ReportTable("unconverged", "Which had not.", unconverged, unconverged)])


def _better_learners(finished: pd.DataFrame, axes: Sequence[str]) -> Iterator[Section]:
    table = better_learners(finished)[[*axes, "seed", "margin"]]
    if len(table):
        yield Section(
            "Runs that found a better learner",
            "The best Gaussian pair is the result of a search, which has local minima. Given its best teacher, the "
            f"learner of each of these runs beats that pair by more than {NOISE_NATS} nats on the scored points.",
            [
                ReportTable(
                    "better_learners",
                    "By how much, in nats.",
                    table,
                    table.assign(margin=table["margin"].map("{:.4f}".format)),
                )
            ],
        )


def row_of(trial: Trial, out: Path, error: str | None = None) -> dict[str, Any]:
    """The row of runs.csv for a trial of the sweep in `out`. An axis's column holds its label, as it was written."""
    status = "finished" if trial.is_finished else "failed" if error else "waiting"
    settings = trial.flags
    row: dict[str, Any] = {**trial.labels, "seed": settings.pop("seed_everything"), "status": status}
    if trial.is_finished:
        row |= flatten_settings(trial.summary()) | {"seconds": trial.record()["seconds"]}
        if bounds := row.get("mutual_information_bounds"):
            row["least_mutual_information"] = bounds[0]
        if "data_use" in row:
            row["data_in_use"] = data_in_use(row["data_use"])
    row |= {**settings, **trial.labels, "folder": trial.folder.relative_to(out).as_posix(), "error": error}
    return {
        name: json.dumps(value, ensure_ascii=False) if isinstance(value, list) else value for name, value in row.items()
    }


def runs_table(rows: Sequence[Mapping[str, Any]]) -> pd.DataFrame:
    """The `rows` of runs.csv as a DataFrame of objects, so that whole numbers stay whole beside gaps."""
    # The fullest row goes first, so that the order does not depend on which runs failed.
    columns = dict.fromkeys(name for row in (max(rows, key=len), *rows) for name in row)
    return pd.DataFrame([[row.get(name) for name in columns] for row in rows], columns=list(columns), dtype=object)


def _numbers(runs: pd.DataFrame) -> pd.DataFrame:
    """The metrics that some run has, and their references."""
    names = [name for metric, about in METRICS.items() for name in (metric, *about.references) if name in runs]
    return runs[names].astype(float).dropna(axis=1, how="all")


def cell_means(finished: pd.DataFrame, axes: Sequence[str]) -> pd.DataFrame:
    """A row for each cell: its labels, its number of `runs`, and each metric's mean, `_sd`, `_low` and `_high`."""
    values = _numbers(finished)
    cells = values.groupby([finished[axis] for axis in axes] or [0] * len(finished), sort=False)
    means, deviations = cells.mean(), cells.std().add_suffix("_sd")
    half = _half_width(cells.std(), cells.count().clip(lower=1))
    ends = (means - half).add_suffix("_low"), (means + half).add_suffix("_high")
    order = [name + suffix for name in values for suffix in ("", "_sd", "_low", "_high")]
    table = pd.concat([cells.size().rename("runs"), means, deviations, *ends], axis=1)[["runs", *order]]
    return table.reset_index(drop=not axes)


def with_values(runs: pd.DataFrame, trials: Sequence[Trial], axes: Sequence[str]) -> pd.DataFrame:
    """`runs`, with each setting that is an axis as `fit` read it."""
    settings = pd.DataFrame([trial.flags for trial in trials], dtype=object)
    return runs.assign(**{axis: settings[axis] for axis in axes if axis in settings})


def sweep_claims(finished: pd.DataFrame, axes: Sequence[str]) -> list[Claim]:
    """The claims that must hold between well-trained runs, where the grid can test them. See `with_values`."""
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
        for group in _groups_differing_in(rows, _SIZES)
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
    # An estimate of the best teacher is no bound.
    rows = [row for row in rows if row.get("best_teacher_loss_standard_error") is None]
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
    # A learned μ follows the teacher, whatever δ is. The sampling error is known for single symbols only.
    rows = [row for row in rows if row.get("scored_points") and isinstance(row.get("model.vocabulary_size"), int)]
    rows = [row for row in rows if not row["model.learn_data_prior"] and row.get("model.message_length") in (None, 1)]
    steps = [
        step
        for group in _groups_differing_in(rows, ["model.delta"])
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
    """The sampling error of marginal_kl on N points: χ²/2N, and about a true KL a variance of 2 KL/N."""
    points, freedom = row["scored_points"], max(row["model.vocabulary_size"] - 1, 1)
    return chi2.ppf(0.999, freedom) / (2 * points) + 3 * (2 * max(row["marginal_kl"], 0) / points) ** 0.5


def _groups_differing_in(rows: list[Row], but_for: Sequence[str]) -> Iterable[list[Row]]:
    """The groups of runs that share their seed and all other settings."""
    groups: dict[tuple[Any, ...], list[Row]] = {}
    for row in rows:
        shared = (name for name in row if name.startswith(("model.", "data.", "trainer.")) and name not in but_for)
        groups.setdefault((row["seed"], *(repr(row[name]) for name in shared)), []).append(row)
    return groups.values()


def _size(row: Row) -> tuple[float, ...]:
    """Each agent's depth and width. A linear agent has no hidden layer, and a user's agent may have neither number."""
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
