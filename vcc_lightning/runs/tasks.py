"""The tasks that a config can name. Each is one entry of TASKS."""

from collections.abc import Callable
from typing import Any, NamedTuple

import pandas as pd
from lightning.pytorch import Callback
from torch import Tensor

from vcc_lightning.callbacks.plans import PerturbationMetrics, PlanDistance
from vcc_lightning.datamodules.base import SeededDataModule
from vcc_lightning.datamodules.lexicon import LexiconDataModule
from vcc_lightning.datamodules.points import MixtureDataModule, PointsDataModule
from vcc_lightning.evaluation.base import prediction_table
from vcc_lightning.modules.base import AgentsModule
from vcc_lightning.modules.communication import CommunicationModule
from vcc_lightning.modules.lexicon import LexiconModule


def _points_predictions(teacher: Tensor, module: CommunicationModule, data: Any) -> pd.DataFrame:
    hypotheses = data.predicted_hypotheses()
    identifiers = data.identifiers if isinstance(data, PointsDataModule) else pd.DataFrame()
    # Of fewer rows than ranks each has taken all.
    return prediction_table(module, teacher[: len(hypotheses)], hypotheses, data.coordinates, identifiers)


def _lexicon_predictions(teacher: Tensor, module: LexiconModule, data: LexiconDataModule) -> pd.DataFrame:
    hypotheses = module.members.labels["hypotheses"]
    # Every rank has given them all.
    choices = pd.DataFrame(teacher[: len(hypotheses)].numpy(), hypotheses, module.members.labels["data"])
    # A hypothesis that was left out has no choice.
    likeliest = choices.idxmax(axis=1).where(choices.any(axis=1)).rename("datum")
    return pd.concat([likeliest, choices.add_prefix("q_")], axis=1).rename_axis("hypothesis").reset_index()


class Task(NamedTuple):
    """The module, the DataModule and the callbacks that `vcc fit` assembles for one kind of hypotheses.

    `predictions` makes the table of `vcc predict` from those of `predict_step`, the module and the DataModule.
    """

    module: type[AgentsModule]
    datamodule: type[SeededDataModule]
    hypotheses: str  # what they are, for messages
    trainer: dict[str, Any]  # defaults in place of Lightning's
    predictions: Callable[[Tensor, Any, Any], pd.DataFrame]
    callbacks: Callable[[Any], list[Callback]] = lambda data: []  # besides those that every run has


TASKS = {
    "mixture": Task(
        CommunicationModule, MixtureDataModule, "a marginal's points", {"max_steps": 2_000}, _points_predictions
    ),
    "points": Task(CommunicationModule, PointsDataModule, "a table's rows", {"max_steps": 2_000}, _points_predictions),
    "lexicon": Task(
        LexiconModule,
        LexiconDataModule,
        "a lexicon's hypotheses",
        {"max_steps": 20_000, "precision": "64-true"},
        _lexicon_predictions,
        lambda data: [PlanDistance(), PerturbationMetrics()] if data.scales else [PlanDistance()],
    ),
}
