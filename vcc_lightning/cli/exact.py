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

from vcc_lightning._utils.files import require_replaceable, require_writable, save_png, write_json
from vcc_lightning._utils.terminal import echo, log_progress, wrap_text
from vcc_lightning.calibration.api import Calibration, calibrate
from vcc_lightning.calibration.report import calibration_json, calibration_text
from vcc_lightning.errors import ResultWarning, RunError, pluralize
from vcc_lightning.evaluation.solutions import MATRICES, solution_json, solution_text
from vcc_lightning.exact.api import rsa, solve
from vcc_lightning.tables.doubts import refuse_doubts
from vcc_lightning.tables.lexicon import names_a_file, open_lexicon, read_numbers
from vcc_lightning.tables.reading import file_and_sheet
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
    readings: list[str] = []
    vectors: dict[str, Any] = {name: read_numbers(f"--{name}", text, readings.append) for name, text in texts.items()}
    files = {name: text for name, text in texts.items() if names_a_file(text)}
    out, settings = flags.out and flags.out.expanduser(), {n: getattr(flags, n) for n in _SOLVER_SETTINGS[command]}
    if out:
        _require_inputs_kept(out, [*(f"{name}.csv" for name in MATRICES), _HEAT_MAP], [flags.lexicon, *files.values()])
    with _printed_warnings() as notes:
        lexicon, description = _lexicon(command, flags)
        with log_progress("solving"), warnings.catch_warnings():
            # The reader has spoken of them.
            warnings.filterwarnings("ignore", ".* holds the totals")
            result = (solve if command == "solve" else rsa)(lexicon, **settings, **vectors)
    if out:
        _write_solution(out, result, settings)

    remarks = sys.stderr if flags.json else sys.stdout
    if flags.lexicon or not flags.json:
        echo(wrap_text(description), remarks)
    for reading in readings:
        echo(reading, remarks)
    for piece in solution_json(result, settings, notes) if flags.json else [f"\n{solution_text(result, settings)}\n"]:
        print(piece, end="")
    if out:
        echo(f"Wrote {len(MATRICES)} tables and {_HEAT_MAP} to {out}", remarks)
    if not result.converged and settings.get("rounds") is None:
        raise RunError("the answer above did not converge")


def _lexicon(command: str, flags: Namespace) -> tuple[pd.DataFrame, str]:
    """The lexicon, and one line on where it came from."""
    weights = _EXAMPLE_LEXICON
    description = f"This is a built-in game. For your own, run `vcc {command} lexicon.csv`; --help shows the form."
    if flags.lexicon is not None:
        with log_progress("reading"):
            file = open_lexicon(flags.lexicon.expanduser(), long=flags.long, labels=flags.labels)
        refuse_doubts(file.doubts)
        weights, description = file.weights, file.description
    return weights.T if flags.transpose else weights, description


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
    if flags.out:
        _write_calibration(flags.out, result, values)
        done += f" Wrote {', '.join(_FILES)} to {flags.out}"
    echo("\n".join(result.inputs), sys.stderr)
    echo(json.dumps(values, indent=2, allow_nan=False) if flags.json else calibration_text(result, settings))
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
        echo(f"vcc: warning: {note}", sys.stderr)


def _require_inputs_kept(out: Path, names: Iterable[str], inputs: Iterable[Path | str | None]) -> None:
    """Refuse `out` if it cannot be written, or if its files `names` would replace `inputs` or a stored run."""
    require_writable(out)
    files = (file_and_sheet(Path(source))[0] for source in inputs if source)
    require_replaceable([out / name for name in names], files)
