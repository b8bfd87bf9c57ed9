"""Open the runs, let them play, then print, draw and save."""

import json
from collections.abc import Sequence
from itertools import product
from pathlib import Path

import numpy as np
import pandas as pd

from vcc_lightning.errors import InputError, RunError
from vcc_lightning.files import require_writable, shown_path
from vcc_lightning.pairings import Pairings, play
from vcc_lightning.reports.crossplay import crossplay_figure, crossplay_text
from vcc_lightning.reports.saving import save_png
from vcc_lightning.reports.terminal import wrapped
from vcc_lightning.runs.folder import new_folder
from vcc_lightning.runs.quiet import quiet_lightning
from vcc_lightning.runs.stored import StoredRun
from vcc_lightning.studies.crossplay.ground import common_ground
from vcc_lightning.tables.writing import write_csv

_FIGURE_FILE, _PAIRS_FILE = "crossplay.png", "crossplay.csv"


def crossplay(paths: Sequence[Path], out: Path | None) -> None:
    require_writable(out or Path("logs/crossplay"))
    runs: dict[str, StoredRun] = {}
    for path in paths:
        run = StoredRun.open(path)
        if any(run.path.samefile(other.path) for other in runs.values()):
            raise InputError(f"the run {path} is given twice")
        runs[str(path)] = run
    with quiet_lightning():
        ground = common_ground(runs)
    names, pairings = list(runs), play(ground.players, ground.batches)
    if broken := np.argwhere(np.isnan(pairings.as_they_are) | np.isnan(pairings.relabelled)).tolist():
        teacher, learner = (names[index] for index in broken[0])
        raise RunError(f"the teacher of {teacher} and the learner of {learner} give a loss of NaN")

    notes = [
        *ground.notes,
        *(f"{name} has not finished: it is at step {runs[name].step:,}." for name in _unfinished(runs)),
    ]
    if len({(player.epsilon, player.delta) for player in ground.players}) > 1:
        notes.append("Each row is scored with its teacher's own ε and δ, which differ: compare only along a row.")
    print(crossplay_text(pairings, names, ground.scored_on), *map(wrapped, notes), sep="\n")
    out = out or new_folder({"name": "crossplay", "trainer": {}})
    write_csv(_pairs(pairings, names, ground.data_labels), out / _PAIRS_FILE)
    save_png(crossplay_figure(pairings, names, ground.scored_on), out / _FIGURE_FILE)
    print(f"\nBoth matrices are drawn in {shown_path(out / _FIGURE_FILE)}, and {_PAIRS_FILE} has the relabellings.")


def _unfinished(runs: dict[str, StoredRun]) -> list[str]:
    return [name for name, run in runs.items() if run.folder and run.summary is None]


def _pairs(pairings: Pairings, names: list[str], data_labels: list[list[str]]) -> pd.DataFrame:
    rows = []
    for teacher, learner in product(range(len(names)), repeat=2):
        heard = [data_labels[learner][datum] for datum in pairings.relabellings[teacher, learner]]
        rows.append(
            {
                "teacher": names[teacher],
                "learner": names[learner],
                "loss": pairings.as_they_are[teacher, learner],
                "relabelled_loss": pairings.relabelled[teacher, learner],
                "self_play_loss": pairings.as_they_are[teacher, teacher],
                "relabelling": json.dumps(dict(zip(data_labels[teacher], heard, strict=True)), ensure_ascii=False),
            }
        )
    return pd.DataFrame(rows)
