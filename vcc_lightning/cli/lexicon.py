"""`vcc solve` and `vcc rsa`."""

import sys
from argparse import Namespace
from pathlib import Path
from typing import Any

import pandas as pd

from vcc_lightning.cli.output import printed_warnings, require_safe
from vcc_lightning.cli.progress import progress
from vcc_lightning.errors import RunError
from vcc_lightning.reports.solutions import TABLES, as_json, as_text
from vcc_lightning.solver.api import rsa, solve
from vcc_lightning.tables.lexicon import read_lexicon
from vcc_lightning.tables.numbers import names_a_file, read_numbers
from vcc_lightning.tables.writing import write_labelled

_HEAT_MAP = "heat_map.png"
_SETTINGS = {"solve": ("epsilon", "delta", "rounds", "start"), "rsa": ("alpha", "delta", "depth", "prior_at")}
_VECTORS = ("data_prior", "hypothesis_prior", "data_costs")
_GAME = pd.DataFrame([[1, 1, 1], [0, 1, 1], [0, 0, 1]], ["face", "glasses", "hat"], ["plain", "spectacled", "hatted"])


def run(command: str, flags: Namespace) -> None:
    texts = {name: text for name in _VECTORS if (text := getattr(flags, name, None)) is not None}
    vectors: dict[str, Any] = {name: read_numbers(f"--{name}", text) for name, text in texts.items()}
    out = flags.out and flags.out.expanduser()
    if out:
        inputs = [flags.lexicon, *(text for text in texts.values() if names_a_file(text))]
        require_safe(out, [f"{name}.csv" for name in TABLES], inputs)
    lexicon = _lexicon(flags)
    settings = {name: getattr(flags, name) for name in _SETTINGS[command]}
    with printed_warnings() as notes, progress("solving"):
        result = (solve if command == "solve" else rsa)(lexicon, **settings, **vectors)
    if flags.json:
        sys.stdout.writelines(as_json(result, settings, notes))
    else:
        if flags.lexicon is None:
            print(f"This is a built-in game. For your own, run `vcc {command} lexicon.csv`; --help shows the form.\n")
        print(as_text(result, settings))
    if out:
        _write(out, result, settings)
        print(f"Wrote {len(TABLES)} tables and {_HEAT_MAP} to {out}", file=sys.stderr if flags.json else sys.stdout)
    if not result.converged and settings.get("rounds") is None:
        raise RunError("the answer above did not converge")


def _lexicon(flags: Namespace) -> pd.DataFrame:
    lexicon = _GAME
    if flags.lexicon is not None:
        with progress("reading"):
            lexicon = read_lexicon(flags.lexicon.expanduser(), long=flags.long, labels=flags.labels)
    return lexicon.T if flags.transpose else lexicon


def _write(out: Path, result: Any, settings: dict[str, Any]) -> None:
    # Matplotlib is slow to import, and only --out needs it.
    from vcc_lightning.reports.heat_maps import heat_maps
    from vcc_lightning.reports.saving import save_png

    with progress("writing"):
        for name in TABLES:
            write_labelled(getattr(result, name), out / f"{name}.csv")
        save_png(heat_maps(result, settings), out / _HEAT_MAP)
