"""summary.json: the final metrics beside their references."""

import json
import math
import platform
import shutil
import sys
import textwrap
from dataclasses import replace
from importlib.metadata import version
from pathlib import Path
from typing import Any

from lightning.pytorch import Callback, Trainer

from vcc_lightning import __version__
from vcc_lightning.errors import RunError
from vcc_lightning.exact.search import SEARCH_POINTS
from vcc_lightning.files import FORMAT_VERSION, replacing
from vcc_lightning.marginals import PointCloud
from vcc_lightning.reports.verdict import notes, score_table
from vcc_lightning.scoring import Scorer
from vcc_lightning.seeding import seeded_generator

SUMMARY_FILE = "summary.json"


class Summary(Callback):
    """Scores the run when it ends, prints the result and writes it."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self.values: dict[str, Any] = {}

    def on_fit_end(self, trainer: Trainer, module: Any) -> None:
        print("Scoring, and searching for the reference…", flush=True)
        data, pair = module.datamodule, module.pair.eval()
        scorer = Scorer(data.scoring_points, data.marginal, module.problem)
        generator = seeded_generator(data.seed, "reference starts")
        trained = scorer.trained(pair)
        values = {
            "format_version": FORMAT_VERSION,
            "steps": trainer.global_step,
            "seed": data.seed,
            **trained,
            **scorer.references(pair, data.sample(SEARCH_POINTS, "reference"), generator),
            "scored_on": data.scored_on,
            "scored_points": len(data.scoring_points),
        }
        if isinstance(data.marginal, PointCloud):
            # A small holdout would make data look unused by chance.
            rows = data.marginal.rows
            fitted = trained if rows is scorer.points else replace(scorer, points=rows).trained(pair)
            values |= {f"training_{name}": fitted[name] for name in ("loss", "mutual_information")}
            values |= {"data_use": fitted["data_use"], "dropped_rows": data.points.dropped}
        for name, value in values.items():
            if isinstance(value, float) and not math.isfinite(value):
                raise RunError(f"the final {name} is {value} on the {data.scored_on}, so no summary was written")
        self.values = values | {"notes": notes(values, delta=module.delta), "versions": _versions()}
        with replacing(self._folder / SUMMARY_FILE) as file:
            file.write(json.dumps(self.values, indent=2, allow_nan=False).encode() + b"\n")
        print("", score_table(values), "", *map(_wrapped, self.values["notes"]), sep="\n")


def _wrapped(note: str) -> str:
    return textwrap.fill(note, shutil.get_terminal_size().columns) if sys.stdout.isatty() else note


def _versions() -> dict[str, str]:
    packages = {name: version(name) for name in ("torch", "lightning", "torchmetrics", "numpy")}
    return {"vcc_lightning": __version__, "python": platform.python_version(), **packages}
