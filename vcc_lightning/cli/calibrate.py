"""`vcc calibrate`."""

import json
import sys
import time
from argparse import Namespace
from pathlib import Path
from typing import Any

from vcc_lightning.calibration.api import calibrate
from vcc_lightning.calibration.result import Calibration
from vcc_lightning.cli.output import printed_warnings, require_safe
from vcc_lightning.cli.progress import progress
from vcc_lightning.errors import RunError, counted
from vcc_lightning.files import write_json
from vcc_lightning.reports.calibration import as_text, as_values
from vcc_lightning.tables.writing import write_csv

_SETTINGS = ("depth", "prior_at", "free", "bootstrap", "seed")
_FILES = _VALUES, _PREDICTIONS, _SHARES, _LIKELIHOOD = (
    "calibration.json",
    "predictions.csv",
    "shares.png",
    "likelihood.png",
)


def run(flags: Namespace) -> None:
    if flags.out:
        require_safe(flags.out, _FILES, [flags.games, flags.choices])
    settings, started = {name: getattr(flags, name) for name in _SETTINGS}, time.perf_counter()
    with printed_warnings() as notes, progress("calibrating", "vcc_lightning.calibration"):
        result = calibrate(flags.games, choices=flags.choices, **settings)
    done = f"Fitted {counted(len(result.models), 'model')} in {time.perf_counter() - started:.1f} s."
    values = as_values(result, settings, notes)
    print(json.dumps(values, indent=2, allow_nan=False) if flags.json else as_text(result, settings), flush=True)
    if flags.out:
        _write(flags.out, result, values)
        done += f" Wrote {', '.join(_FILES)} to {flags.out}"
    # The same seed prints the same result, so the time goes elsewhere.
    print(done, file=sys.stderr)
    if not result.models["converged"].all():
        raise RunError("a fit above did not converge")


def _write(out: Path, result: Calibration, values: dict[str, Any]) -> None:
    # Matplotlib is slow to import, and only --out needs it.
    from vcc_lightning.reports.calibration_figures import likelihood_figure, shares_figure
    from vcc_lightning.reports.saving import save_png

    with progress("writing"):
        write_json(values, out / _VALUES)
        write_csv(result.predictions, out / _PREDICTIONS)
        save_png(shares_figure(result), out / _SHARES)
        save_png(likelihood_figure(result), out / _LIKELIHOOD)
