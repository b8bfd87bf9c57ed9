"""`vcc calibrate`, which loads no Lightning."""

import json
import sys
import time
from argparse import Namespace
from pathlib import Path
from typing import Any

from vcc_lightning._utils.files import recorded_files, save_png, write_json
from vcc_lightning._utils.terminal import echo, log_progress
from vcc_lightning.calibration.api import Calibration, calibrate
from vcc_lightning.calibration.report import calibration_json, calibration_text
from vcc_lightning.cli.output import printed_warnings, require_inputs_kept, stale_files
from vcc_lightning.errors import RunError, pluralize
from vcc_lightning.tables.writing import write_csv

_CALIBRATION_SETTINGS = (
    "depth",
    "prior_at",
    "free",
    "bootstrap",
    "seed",
    "by",
    "folds",
    "leave_out_false",
    "random_effects",
)
_FILES = _VALUES, _PREDICTIONS, _SHARES, _LIKELIHOOD = (
    "calibration.json",
    "predictions.csv",
    "shares.png",
    "likelihood.png",
)
_GROUPS, _PEOPLE = ("groups.csv", "groups.png"), ("people.csv", "people.png")


def calibrate_command(flags: Namespace) -> None:
    files = (*_FILES, *(_GROUPS if flags.by else ()), *(_PEOPLE if flags.random_effects else ()))
    if flags.out:
        require_inputs_kept(flags.out, files, [flags.games, flags.choices])
    settings, started = {name: getattr(flags, name) for name in _CALIBRATION_SETTINGS}, time.perf_counter()
    with printed_warnings() as notes, log_progress("calibrating", "vcc_lightning.calibration"):
        result = calibrate(flags.games, choices=flags.choices, **settings)
    done = f"Fitted {pluralize(len(result.models), 'model')} in {time.perf_counter() - started:.1f} s."
    values = calibration_json(result, settings, notes)
    if flags.out:
        with recorded_files(
            flags.out, files, stale_files(flags.out, (*_GROUPS, *_PEOPLE), [flags.games, flags.choices])
        ):
            _write_calibration(flags.out, result, values)
        done += f" Wrote {', '.join(files)} to {flags.out}"
    echo("\n".join(result.inputs), sys.stderr)
    echo(json.dumps(values, indent=2, allow_nan=False) if flags.json else calibration_text(result, settings))
    # The same seed prints the same result, so the time goes elsewhere.
    print(done, file=sys.stderr)
    if not result.models["converged"].all():
        raise RunError("a fit above did not converge")


def _write_calibration(out: Path, result: Calibration, values: dict[str, Any]) -> None:
    # Matplotlib is slow to import, and only --out needs it.
    from vcc_lightning.calibration.figures import groups_figure, likelihood_figure, shares_figure

    with log_progress("writing"):
        write_json(values, out / _VALUES)
        write_csv(result.predictions, out / _PREDICTIONS)
        save_png(shares_figure(result), out / _SHARES)
        save_png(likelihood_figure(result), out / _LIKELIHOOD)
        if "random_effects" in values:
            write_csv(result.people, out / _PEOPLE[0])
            save_png(result.people_figure(), out / _PEOPLE[1])
        if result.groups is not None:
            write_csv(result.groups, out / _GROUPS[0])
            save_png(groups_figure(result, values["by"]), out / _GROUPS[1])
