"""Check every cell, run what is left, and report."""

import os
import sys
import time
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any

from vcc_lightning.callbacks.stopping import StopSignals
from vcc_lightning.errors import InputError, RunError, counted
from vcc_lightning.files import shown_path
from vcc_lightning.reports.page import REPORT_FILE
from vcc_lightning.runs.configs import by_flag
from vcc_lightning.studies.folder import claimed_folder, require_free
from vcc_lightning.studies.progress import ProgressLine, duration
from vcc_lightning.studies.sweep.grid import Cell
from vcc_lightning.studies.sweep.reading import read_sweep
from vcc_lightning.studies.sweep.report import report
from vcc_lightning.studies.sweep.table import RUNS_FILE, row_of, runs_table
from vcc_lightning.studies.sweep.trial import Checked, Trial, check
from vcc_lightning.studies.workers import Failure, Place, Workers, places
from vcc_lightning.tables.writing import write_csv

_INTERRUPTED = "interrupted. The same command picks up where it stopped"


def sweep(config: str, out: Path | None, worker_count: int | None) -> None:
    started, plan = time.monotonic(), read_sweep(config)
    out, study = (out or Path("logs/sweeps", plan.name)).resolve(), {"study": "sweep", "name": plan.name}
    require_free(out, study)
    cells = plan.cells()
    with Workers(_places(cells, worker_count)) as workers, StopSignals(workers.stop):
        trials = [
            Trial(cell, seed, checked, plan.name, out, plan.tags(cell, seed))
            for cell, checked in zip(cells, _check(cells, plan.seeds[0], workers), strict=True)
            for seed in plan.seeds
        ]
        with claimed_folder(out, study):
            for trial in trials:
                trial.require_own_folder()
            runs = runs_table(_run(trials, out, workers))
            print(report(plan, trials, runs, out))
    print(f"\nDone in {duration(time.monotonic() - started)}. The report is {shown_path(out / REPORT_FILE)}")
    print(f"The grid is on TensorBoard's HParams page: tensorboard --logdir {shown_path(out)}")
    if failed := (runs["status"] == "failed").sum():
        raise RunError(
            f"{failed:,} of {len(runs):,} runs failed, and {shown_path(out / RUNS_FILE)} has the causes. "
            "The same command tries them again"
        )


def _places(cells: Sequence[Cell], count: int | None) -> list[Place]:
    trainers = [{flag: value for part in cell.arguments for flag, value in by_flag(part).items()} for cell in cells]
    if any(str(flags.get("trainer.devices", "auto")) not in ("auto", "1") for flags in trainers):
        # Such runs choose their own devices, and two of them would choose the same.
        return places(count or 1, with_gpus=False)
    return places(count, with_gpus=any(flags.get("trainer.accelerator") != "cpu" for flags in trainers))


def _check(cells: Sequence[Cell], seed: int, workers: Workers) -> list[Checked]:
    checked: dict[str, Checked] = {}
    with ProgressLine() as progress:
        progress.show(f"Checking {counted(len(cells), 'cell')}…", 0, is_news=True)
        for cell, result in workers.map(partial(check, seed=seed), cells):
            if isinstance(result, Failure):
                raise InputError(f"{cell}: {result.cause}")
            checked[cell.name] = result
            progress.show(f"Checked {len(checked):,} of {len(cells):,} cells", len(checked) / len(cells))
    if workers.is_stopping:
        raise RunError(_INTERRUPTED)
    return [checked[cell.name] for cell in cells]


def _run(trials: Sequence[Trial], out: Path, workers: Workers) -> list[dict[str, Any]]:
    """The rows of runs.csv, which is kept up to date meanwhile."""
    rows = {trial.folder: row_of(trial) for trial in trials}
    # Seed by seed, so that a sweep that is cut short has seen the whole grid.
    waiting = sorted((trial for trial in trials if not trial.is_finished), key=lambda trial: trial.seed)
    earlier = f", of which {len(trials) - len(waiting):,} finished earlier" if len(waiting) < len(trials) else ""
    print(f"{counted(len(trials), 'run')} in {shown_path(out)}{earlier}.", flush=True)
    write_csv(runs_table(list(rows.values())), out / RUNS_FILE)
    started = time.monotonic()
    with ProgressLine() as progress:
        progress.show(f"Training {min(len(workers), len(waiting))} at a time", 0, is_news=bool(waiting))
        for done, (trial, result) in enumerate(workers.map(Trial.run, waiting), 1):
            error = None
            if isinstance(result, Failure):
                print(f"{trial} failed: {result.cause}", file=sys.stderr, flush=True)
                error = result.cause.replace(f"{out}{os.sep}", "")
            rows[trial.folder] = row_of(trial, error)
            write_csv(runs_table(list(rows.values())), out / RUNS_FILE)
            # The runs that are under way are about half done.
            progressed = min(done + (len(workers) - 1) / 2, len(waiting))
            left = duration((time.monotonic() - started) * (len(waiting) / progressed - 1))
            estimate = f": about {left} left" if len(workers) <= done < len(waiting) else ""
            progress.show(f"{done:,} of {len(waiting):,} runs done{estimate}", done / len(waiting), is_news=True)
    if workers.is_stopping:
        raise RunError(_INTERRUPTED)
    return list(rows.values())
