"""runs.csv, with a row for each run, and the means over its seeds."""

import json
from collections.abc import Mapping, Sequence
from typing import Any

import pandas as pd

from vcc_lightning.reports.plots import METRICS
from vcc_lightning.runs.configs import by_flag
from vcc_lightning.studies.sweep.trial import Trial, effective
from vcc_lightning.usage import data_in_use

RUNS_FILE = "runs.csv"
# An axis of the user's would collide with these.
RESERVED_COLUMNS = (
    *("status", "error", "folder", "seconds", "runs", "steps", "notes", "format_version", "data_use", "data_prior"),
    *("members", "minimisation", "recipe", "rounds", "converged", "perturbation"),
)


def row_of(trial: Trial, error: str | None = None) -> dict[str, Any]:
    """An axis's own column holds its label, as the sweep's file writes it."""
    status = "finished" if trial.is_finished else "failed" if error else "waiting"
    settings = {flag: value for flag, value in effective(trial.settings).items() if flag != "seed_everything"}
    row: dict[str, Any] = {**trial.cell.labels, "seed": trial.seed, "status": status}
    if trial.is_finished:
        row |= by_flag(trial.result())
        if "data_use" in row:
            row["data_in_use"] = data_in_use(row["data_use"])
    row |= {**settings, **trial.cell.labels, "folder": trial.folder.relative_to(trial.out).as_posix(), "error": error}
    return {
        name: json.dumps(value, ensure_ascii=False) if isinstance(value, list) else value for name, value in row.items()
    }


def runs_table(rows: Sequence[Mapping[str, Any]]) -> pd.DataFrame:
    """Whole numbers stay whole beside the gaps that a failed run leaves."""
    # The fullest row goes first, so that the order does not depend on which runs failed.
    columns = dict.fromkeys(name for row in (max(rows, key=len), *rows) for name in row)
    return pd.DataFrame([[row.get(name) for name in columns] for row in rows], columns=list(columns), dtype=object)


def _numbers(runs: pd.DataFrame) -> pd.DataFrame:
    """The metrics that some run has, and their references."""
    names = [name for metric, about in METRICS.items() for name in (metric, *about.references) if name in runs]
    return runs[names].astype(float).dropna(axis=1, how="all")


def cell_means(finished: pd.DataFrame, axes: Sequence[str]) -> pd.DataFrame:
    """A row for each cell: its labels, its number of `runs`, and each metric's mean and its `_sd`."""
    values = _numbers(finished)
    cells = values.groupby([finished[axis] for axis in axes] or [0] * len(finished), sort=False)
    means, deviations = cells.mean(), cells.std().add_suffix("_sd")
    order = [column for name in values for column in (name, f"{name}_sd")]
    table = pd.concat([cells.size().rename("runs"), means, deviations], axis=1)[["runs", *order]]
    return table.reset_index(drop=not axes)


def with_values(runs: pd.DataFrame, trials: Sequence[Trial], axes: Sequence[str]) -> pd.DataFrame:
    """`runs`, with each setting that is an axis as `fit` read it."""
    settings = pd.DataFrame([effective(trial.settings) for trial in trials], dtype=object)
    return runs.assign(**{axis: settings[axis] for axis in axes if axis in settings})
