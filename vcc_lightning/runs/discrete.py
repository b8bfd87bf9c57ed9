"""The commands on a lexicon."""

from pathlib import Path
from typing import Any

import pandas as pd
from lightning.pytorch import Callback, Trainer

from vcc_lightning.callbacks.curves import Curves
from vcc_lightning.callbacks.ensemble_summary import PLANS_FIGURE, EnsembleSummary
from vcc_lightning.callbacks.summary import Summary
from vcc_lightning.comparison import Comparison
from vcc_lightning.errors import InputError, require_distinct
from vcc_lightning.modules.discrete import DiscreteModule
from vcc_lightning.runs.evaluating import EvaluateCommand
from vcc_lightning.runs.fitting import FitCommand
from vcc_lightning.runs.run import DiscreteRun
from vcc_lightning.runs.trainer import weight_dtype
from vcc_lightning.solver import arguments
from vcc_lightning.tables.writing import write_labelled


class DiscreteFit(FitCommand):
    model: DiscreteModule
    figure = ("The plans are", PLANS_FIGURE)

    def load_data(self, table: Any) -> None:
        data = self.datamodule
        if table is not None:
            if data.long:
                raise InputError("table must be a wide lexicon, with data in rows: pivot it, and leave data.long out")
            data.table = _labelled(table)
            # That is how it is saved.
            self.settings["data"]["labels"] = "both"
        data.load(self.settings["seed_everything"])
        self._labels = {"data": data.data_labels, "hypotheses": data.hypothesis_labels}
        stored = self.invocation.stored
        if stored and data.fingerprint and self._labels != stored.checkpoint["labels"]:
            raise InputError(f"the lexicon does not have the labels that {stored.path} was trained on")

    def build(self, trainer: Trainer) -> dict[str, Any]:
        if trainer.gradient_clip_val:
            raise InputError("trainer.gradient_clip_val does not apply to a lexicon: it would tie the members together")
        model, data = self.model, self.datamodule
        model.build(data, weight_dtype(trainer))
        members = f" for each of {len(model.members):,} members" if len(model.members) > 1 else ""
        self.ranks.say(f"{len(data.data_labels):,} data and {len(data.hypothesis_labels):,} hypotheses{members}.")
        if len(model.members) < self.ranks.size:
            self.ranks.say("There are more devices than members, so each trains them all, and no time is saved.")
        self._comparison = Comparison.of(
            model.members,
            model.lexicons,
            data.labelled(model.lexicons[0]),
            model.settings | model.priors_in_order,
            is_joint=model.minimisation == "joint",
        )
        return {"labels": self._labels}

    def save_table(self, path: Path) -> None:
        write_labelled(self.datamodule.table, path)

    def reports(self, folder: Path) -> tuple[Summary, list[Callback]]:
        return EnsembleSummary(folder, self._comparison), [Curves(self._comparison)]

    def result(self) -> DiscreteRun:
        return DiscreteRun(
            self.ranks.by_first(self.model.ensemble.first_tables), self._labels, self.folder, self.summary_values
        )


class DiscreteEvaluation(EvaluateCommand):
    """The networks' tables depend on no data, so the lexicon's file is not read."""

    model: DiscreteModule

    def restore(self, trainer: Trainer) -> None:
        self.stored.require_same(self.settings, ("seed_everything", "data"))
        self.model.restore(self.stored.checkpoint)

    @property
    def scored_on(self) -> str:
        members = len(next(self.model.ensemble.parameters()))
        return "the whole lexicon" + (f", as means over {members:,} members" if members > 1 else "")

    def predictions(self, batches: Any) -> pd.DataFrame:
        labels = self.stored.checkpoint["labels"]
        teacher = pd.DataFrame(batches[0].numpy(), labels["hypotheses"], labels["data"])
        # A hypothesis that was left out has no choice.
        likeliest = teacher.idxmax(axis=1).where(teacher.any(axis=1)).rename("datum")
        return pd.concat([likeliest, teacher.add_prefix("q_")], axis=1).rename_axis("hypothesis").reset_index()


def _labelled(table: Any) -> pd.DataFrame:
    """A lexicon given in Python, with the text labels that its saved copy will have."""
    matrix = arguments.matrix("table", table, arguments.WEIGHT)
    if matrix.values.ndim != 2:
        raise InputError(f"table must be one lexicon; its shape is {tuple(matrix.values.shape)}")
    sides = [[str(label).strip() for label in side] for side in (matrix.data, matrix.hypotheses)]
    for side in sides:
        require_distinct("table", side)
        if "" in side:
            raise InputError("table has an empty label")
    return pd.DataFrame(matrix.values.detach().cpu().double().numpy(), *sides)
