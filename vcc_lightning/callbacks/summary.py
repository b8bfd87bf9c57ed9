"""summary.json: the final metrics beside their references."""

import json
import math
import platform
from abc import ABC, abstractmethod
from dataclasses import replace
from importlib.metadata import version
from pathlib import Path
from typing import Any

from lightning.pytorch import Callback, Trainer

from vcc_lightning import __version__
from vcc_lightning.errors import InputError, RunError
from vcc_lightning.exact.search import SEARCH_POINTS
from vcc_lightning.files import FORMAT_VERSION, require_known_format, write_json
from vcc_lightning.marginals import PointCloud
from vcc_lightning.reports.terminal import wrapped
from vcc_lightning.reports.verdict import notes, score_table
from vcc_lightning.scoring import Scorer
from vcc_lightning.seeding import seeded_generator

SUMMARY_FILE = "summary.json"


class Summary(Callback, ABC):
    """Scores the run when it ends, prints the result and writes it, all on the first rank."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.values: dict[str, Any] = {}

    @abstractmethod
    def measure(self, trainer: Trainer, module: Any) -> dict[str, Any]:
        """The metrics and their references."""

    @abstractmethod
    def verdict(self, values: dict[str, Any], module: Any) -> tuple[str, list[str]]:
        """A table to print, and the notes."""

    def on_fit_end(self, trainer: Trainer, module: Any) -> None:
        self.values = module.ranks.by_first(lambda: self._write(trainer, module))

    def _write(self, trainer: Trainer, module: Any) -> dict[str, Any]:
        seed = trainer.datamodule.seed  # type: ignore[attr-defined]
        values = {"format_version": FORMAT_VERSION, "steps": trainer.global_step, "seed": seed}
        values |= self.measure(trainer, module)
        for name, value in values.items():
            if isinstance(value, float) and not math.isfinite(value):
                where = f" on the {values['scored_on']}" if "scored_on" in values else ""
                raise RunError(f"the final {name} is {value}{where}, so no summary was written")
        table, remarks = self.verdict(values, module)
        values |= {"notes": remarks, "versions": _versions()}
        write_json(values, self.folder / SUMMARY_FILE)
        print("", table, "", *map(wrapped, remarks), sep="\n")
        return values


class PairSummary(Summary):
    """For continuous hypotheses."""

    def measure(self, trainer: Trainer, module: Any) -> dict[str, Any]:
        print("Scoring, and searching for the reference…", flush=True)
        data, pair = module.datamodule, module.pair.eval()
        scorer = Scorer(data.scoring_points, data.marginal, module.problem)
        generator = seeded_generator(data.seed, "reference starts")
        trained = scorer.trained(pair)
        values = {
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
            values |= {name: fitted[name] for name in ("data_use", "distinct_data")}
            values["dropped_rows"] = data.points.dropped
        return values

    def verdict(self, values: dict[str, Any], module: Any) -> tuple[str, list[str]]:
        return score_table(values), notes(values, delta=module.delta)


def read_summary(path: Path) -> dict[str, Any]:
    try:
        summary = json.loads(path.read_bytes())
    except ValueError as error:
        raise InputError(f"{path} is not valid JSON: {error}") from error
    require_known_format(summary.get("format_version"), path)
    return summary


def _versions() -> dict[str, str]:
    packages = {name: version(name) for name in ("torch", "lightning", "torchmetrics", "numpy")}
    return {"vcc_lightning": __version__, "python": platform.python_version(), **packages}
