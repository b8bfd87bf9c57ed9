"""`vcc solve`, `vcc rsa` and `vcc calibrate`, which need no training and load no Lightning."""

import json
import sys
import time
import warnings
from argparse import Namespace
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import pandas as pd

from vcc_lightning._utils.files import require_writable, save_png, write_json
from vcc_lightning._utils.terminal import log_progress
from vcc_lightning.calibration.api import Calibration, calibrate
from vcc_lightning.calibration.report import calibration_json, calibration_text
from vcc_lightning.errors import InputError, ResultWarning, RunError, pluralize
from vcc_lightning.evaluation.solutions import MATRICES, solution_json, solution_text
from vcc_lightning.exact.api import rsa, solve
from vcc_lightning.tables.lexicon import names_a_file, read_lexicon, read_numbers
from vcc_lightning.tables.writing import write_csv, write_labelled

_HEAT_MAP = "heat_map.png"
_SOLVER_SETTINGS = {"solve": ("epsilon", "delta", "rounds", "start"), "rsa": ("alpha", "delta", "depth", "prior_at")}
_VECTORS = ("data_prior", "hypothesis_prior", "data_costs")
_EXAMPLE_LEXICON = pd.DataFrame(
    [[1, 1, 1], [0, 1, 1], [0, 0, 1]], ["face", "glasses", "hat"], ["plain", "spectacled", "hatted"]
)
_CALIBRATION_SETTINGS = ("depth", "prior_at", "free", "bootstrap", "seed")
_FILES = _VALUES, _PREDICTIONS, _SHARES, _LIKELIHOOD = (
    "calibration.json",
    "predictions.csv",
    "shares.png",
    "likelihood.png",
)


def solve_command(command: str, flags: Namespace) -> None:
    texts = {name: text for name in _VECTORS if (text := getattr(flags, name, None)) is not None}
    vectors: dict[str, Any] = {name: read_numbers(f"--{name}", text) for name, text in texts.items()}
    out = flags.out and flags.out.expanduser()
    if out:
        inputs = [flags.lexicon, *(text for text in texts.values() if names_a_file(text))]
        _require_inputs_kept(out, [f"{name}.csv" for name in MATRICES], inputs)
    lexicon = _lexicon(flags)
    settings = {name: getattr(flags, name) for name in _SOLVER_SETTINGS[command]}
    with _printed_warnings() as notes, log_progress("solving"):
        result = (solve if command == "solve" else rsa)(lexicon, **settings, **vectors)
    if flags.json:
        sys.stdout.writelines(solution_json(result, settings, notes))
    else:
        if flags.lexicon is None:
            print(f"This is a built-in game. For your own, run `vcc {command} lexicon.csv`; --help shows the form.\n")
        print(solution_text(result, settings))
    if out:
        _write_solution(out, result, settings)
        print(f"Wrote {len(MATRICES)} tables and {_HEAT_MAP} to {out}", file=sys.stderr if flags.json else sys.stdout)
    if not result.converged and settings.get("rounds") is None:
        raise RunError("the answer above did not converge")


def _lexicon(flags: Namespace) -> pd.DataFrame:
    lexicon = _EXAMPLE_LEXICON
    if flags.lexicon is not None:
        with log_progress("reading"):
            lexicon = read_lexicon(flags.lexicon.expanduser(), long=flags.long, labels=flags.labels)
    return lexicon.T if flags.transpose else lexicon


def _write_solution(out: Path, result: Any, settings: dict[str, Any]) -> None:
    # Matplotlib is slow to import, and only --out needs it.
    from vcc_lightning.evaluation.heat_maps import heat_maps

    with log_progress("writing"):
        for name in MATRICES:
            write_labelled(getattr(result, name), out / f"{name}.csv")
        save_png(heat_maps(result, settings), out / _HEAT_MAP)


def calibrate_command(flags: Namespace) -> None:
    if flags.out:
        _require_inputs_kept(flags.out, _FILES, [flags.games, flags.choices])
    settings, started = {name: getattr(flags, name) for name in _CALIBRATION_SETTINGS}, time.perf_counter()
    with _printed_warnings() as notes, log_progress("calibrating", "vcc_lightning.calibration"):
        result = calibrate(flags.games, choices=flags.choices, **settings)
    done = f"Fitted {pluralize(len(result.models), 'model')} in {time.perf_counter() - started:.1f} s."
    values = calibration_json(result, settings, notes)
    print(
        json.dumps(values, indent=2, allow_nan=False) if flags.json else calibration_text(result, settings), flush=True
    )
    if flags.out:
        _write_calibration(flags.out, result, values)
        done += f" Wrote {', '.join(_FILES)} to {flags.out}"
    # The same seed prints the same result, so the time goes elsewhere.
    print(done, file=sys.stderr)
    if not result.models["converged"].all():
        raise RunError("a fit above did not converge")


def _write_calibration(out: Path, result: Calibration, values: dict[str, Any]) -> None:
    # Matplotlib is slow to import, and only --out needs it.
    from vcc_lightning.calibration.figures import likelihood_figure, shares_figure

    with log_progress("writing"):
        write_json(values, out / _VALUES)
        write_csv(result.predictions, out / _PREDICTIONS)
        save_png(shares_figure(result), out / _SHARES)
        save_png(likelihood_figure(result), out / _LIKELIHOOD)


@contextmanager
def _printed_warnings() -> Iterator[list[str]]:
    """Print the warnings of a block at its end. The list that it yields then holds their messages."""
    notes: list[str] = []
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", ResultWarning)
        yield notes
    notes += [str(warning.message) for warning in caught]
    for note in notes:
        print(f"vcc: warning: {note}", file=sys.stderr)


def _require_inputs_kept(out: Path, names: Iterable[str], inputs: Iterable[Path | str | None]) -> None:
    """Refuse `out` if it cannot be written, or if one of the files `names` in it is among the `inputs`."""
    require_writable(out)
    targets = {(out / name).resolve() for name in names}
    for source in filter(None, inputs):
        if Path(source).expanduser().resolve() in targets:
            raise InputError(f"--out {out} would replace the input {source}: choose another folder")
