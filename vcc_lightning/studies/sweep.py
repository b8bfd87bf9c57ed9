"""`vcc sweep`: check every cell of a grid, run a trial for each cell and seed, and write the report."""

import os
import sys
import time
from collections.abc import Sequence
from contextlib import redirect_stdout
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from vcc_lightning._utils.files import display_path
from vcc_lightning._utils.terminal import ProgressDisplay, format_duration
from vcc_lightning.callbacks.checkpointing import StopSignals
from vcc_lightning.errors import InputError, RunError, pluralize
from vcc_lightning.runs.api import fit_with
from vcc_lightning.runs.commands import FitOptions
from vcc_lightning.runs.configs import CONFIG_FILE, differing_flags, flatten_settings, read_config
from vcc_lightning.storage.descriptions import source_checksums
from vcc_lightning.studies.report import REPORT_FILE
from vcc_lightning.studies.sweep_file import GridCell, Sweep, read_sweep
from vcc_lightning.studies.sweep_report import RUNS_FILE, row_of, runs_table, write_sweep_report
from vcc_lightning.studies.trials import (
    INTERRUPTED,
    Trial,
    claimed_folder,
    effective_settings,
    require_free,
    run_trials,
)
from vcc_lightning.studies.workers import Failure, Resources, Workers, divide_resources
from vcc_lightning.tables.writing import write_csv


class CheckedCell(NamedTuple):
    """A cell that `vcc fit` accepts."""

    settings: dict[str, Any]  # all of them, as config.yaml will hold them
    fingerprint: str | None  # of its table
    sources: dict[str, str]  # the checksums of the user's own modules


def sweep(config: str, out: Path | None, worker_count: int | None) -> None:
    """Run the sweep that `config` names in the folder `out`, on `worker_count` processes. None picks the default."""
    started, grid = time.monotonic(), read_sweep(config)
    out, study = (out or Path("logs/sweeps", grid.name)).resolve(), {"study": "sweep", "name": grid.name}
    require_free(out, study)
    cells = grid.cells()
    with Workers(_resources_for(cells, worker_count)) as workers, StopSignals(workers.stop):
        checked = _check_cells(cells, grid.seeds[0], workers)
        trials = []
        with claimed_folder(out, study):
            for cell, (settings, fingerprint, sources) in zip(cells, checked, strict=True):
                for seed in grid.seeds:
                    trials.append(replace(_trial(grid, cell, seed, settings, out), sources=sources))
                    _require_own_folder(trials[-1], fingerprint)
            runs = runs_table(_run(trials, out, workers))
            print(write_sweep_report(grid, trials, runs, out))
    print(f"\nDone in {format_duration(time.monotonic() - started)}. The report is {display_path(out / REPORT_FILE)}")
    print(f"The grid is on TensorBoard's HParams page: tensorboard --logdir {display_path(out)}")
    if failed := (runs["status"] == "failed").sum():
        raise RunError(
            f"{failed:,} of {len(runs):,} runs failed, and {display_path(out / RUNS_FILE)} has the causes. "
            "The same command tries them again"
        )


def check_cell(cell: GridCell, *, seed: int) -> CheckedCell:
    """Make all the checks that `vcc fit` makes before it writes anything."""
    with redirect_stdout(None):
        command = fit_with([*cell.arguments, {"seed_everything": seed}], FitOptions(only_check=True))
    if command.settings["trainer"].get("fast_dev_run"):
        raise InputError("trainer.fast_dev_run writes no summary: set a small trainer.max_steps")
    settings = {key: value for key, value in command.settings.items() if key != "format_version"}
    return CheckedCell(
        settings, command.datamodule.fingerprint, source_checksums([settings["model"], settings["data"]])
    )


def _resources_for(cells: Sequence[GridCell], count: int | None) -> list[Resources]:
    trainers = [
        {flag: value for part in cell.arguments for flag, value in flatten_settings(part).items()} for cell in cells
    ]
    if any(str(flags.get("trainer.devices", "auto")) not in ("auto", "1") for flags in trainers):
        # Such runs choose their own devices, and two of them would choose the same.
        return divide_resources(count or 1, with_gpus=False)
    return divide_resources(count, with_gpus=any(flags.get("trainer.accelerator") != "cpu" for flags in trainers))


def _check_cells(cells: Sequence[GridCell], seed: int, workers: Workers) -> list[CheckedCell]:
    checked: dict[str, CheckedCell] = {}
    with ProgressDisplay(sys.stderr) as display:
        display.update(f"Checking {pluralize(len(cells), 'cell')}…", 0, log=True)
        for cell, result in workers.map(partial(check_cell, seed=seed), cells):
            if isinstance(result, Failure):
                raise InputError(f"{cell}: {result.cause}")
            checked[cell.name] = result
            display.update(f"Checked {len(checked):,} of {len(cells):,} cells", len(checked) / len(cells))
    if workers.is_stopping:
        raise RunError(INTERRUPTED)
    return [checked[cell.name] for cell in cells]


def _trial(grid: Sweep, cell: GridCell, seed: int, settings: dict[str, Any], out: Path) -> Trial:
    settings = settings | {"seed_everything": seed, "name": f"{grid.name}/{cell.name}"}
    folder = out / "runs" / cell.name / f"seed_{seed}"
    is_split_given = any("data.split_seed" in flatten_settings(part) for part in cell.arguments)
    if "split_seed" in settings["data"] and not is_split_given and (folder / CONFIG_FILE).is_file():
        # A run that has begun keeps its held-out rows.
        settings["data"] = settings["data"] | {
            "split_seed": read_config(str(folder / CONFIG_FILE))["data"].get("split_seed")
        }
    return Trial(f"{cell}, seed {seed}", [settings], folder, cell.labels, tags=grid.tags(cell, seed))


def _require_own_folder(trial: Trial, fingerprint: str | None) -> None:
    """Refuse a folder whose run had other settings or other code, or a table with another `fingerprint`."""
    if not (trial.is_finished or trial.has_checkpoint):
        return
    held, asked = effective_settings(read_config(str(trial.folder / CONFIG_FILE))), trial.flags
    # A table may move, since its numbers are compared.
    if flags := [flag for flag in differing_flags(held, asked) if flag != "data.path"]:
        was, now = (settings.get(flags[0], "unset") for settings in (held, asked))
        cause = f"with {flags[0]} {was}, and the sweep now asks for {now}"
    elif trial.is_finished and trial.record()["fingerprint"] != fingerprint:
        cause = f"on other numbers than {asked['data.path'] or 'the sweep'} now holds"
    elif changed := trial.changed_sources():
        cause = f"before the source of the module {changed[0]} changed"
    else:
        return
    raise InputError(f"{display_path(trial.folder)} was trained {cause}: choose another --out, or remove that folder")


def _run(trials: Sequence[Trial], out: Path, workers: Workers) -> list[dict[str, Any]]:
    """Run the trials and return the rows of runs.csv, which is kept up to date meanwhile."""
    rows = {trial.folder: row_of(trial, out) for trial in trials}
    write_csv(runs_table(list(rows.values())), out / RUNS_FILE)
    # Seed by seed, so that a sweep that is cut short has seen the whole grid.
    for trial, failure in run_trials(sorted(trials, key=lambda trial: trial.flags["seed_everything"]), out, workers):
        if failure:
            print(f"{trial.name} failed: {failure.cause}", file=sys.stderr, flush=True)
        rows[trial.folder] = row_of(trial, out, failure.cause.replace(f"{out}{os.sep}", "") if failure else None)
        write_csv(runs_table(list(rows.values())), out / RUNS_FILE)
    return list(rows.values())
