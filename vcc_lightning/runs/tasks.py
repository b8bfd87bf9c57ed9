"""The tasks that a config can name. Each is one entry of TASKS."""

import re
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import torch
from lightning.pytorch import Callback
from torch import Tensor

from vcc_lightning.callbacks.plans import PerturbationMetrics, PlanDistance
from vcc_lightning.datamodules.base import SeededDataModule
from vcc_lightning.datamodules.lexicon import LexiconDataModule
from vcc_lightning.datamodules.points import MixtureDataModule, PointsDataModule
from vcc_lightning.errors import RunError
from vcc_lightning.modules.base import AgentsModule
from vcc_lightning.modules.communication import CommunicationModule
from vcc_lightning.modules.lexicon import LexiconModule


def _mixture_predictions(teacher: Tensor, module: CommunicationModule, data: MixtureDataModule) -> pd.DataFrame:
    return _prediction_table(teacher, data.test_points().numpy(), data.coordinates)


def _points_predictions(teacher: Tensor, module: CommunicationModule, data: PointsDataModule) -> pd.DataFrame:
    rows = pd.Series(data.points.rows, name="row")
    return pd.concat([rows, _prediction_table(teacher, data.points.values, data.coordinates)], axis=1)


def _lexicon_predictions(teacher: Tensor, module: LexiconModule, data: LexiconDataModule) -> pd.DataFrame:
    hypotheses = module.labels["hypotheses"]
    # Every rank has given them all.
    choices = pd.DataFrame(teacher[: len(hypotheses)].numpy(), hypotheses, module.labels["data"])
    # A hypothesis that was left out has no choice.
    likeliest = choices.idxmax(axis=1).where(choices.any(axis=1)).rename("datum")
    return pd.concat([likeliest, choices.add_prefix("q_")], axis=1).rename_axis("hypothesis").reset_index()


def _prediction_table(teacher: Tensor, hypotheses: np.ndarray, coordinates: list[str]) -> pd.DataFrame:
    """A row for each of `hypotheses` [N, D]: its coordinates, its likeliest datum, and `teacher` [N, K]."""
    # Of fewer rows than ranks each has taken all.
    teacher = teacher[: len(hypotheses)]
    if not torch.isfinite(teacher).all():
        raise RunError("the teacher gives no finite answer for some hypotheses: they are far outside its range")
    # A coordinate gives way to the columns that this table always has.
    names = [name + "_input" if re.fullmatch(r"row|datum|q_\d+", name) else name for name in coordinates]
    parts = [
        pd.DataFrame(hypotheses, columns=names),
        pd.Series(teacher.argmax(1).numpy(), name="datum"),
        pd.DataFrame(teacher.numpy()).add_prefix("q_"),
    ]
    return pd.concat(parts, axis=1)


class Task(NamedTuple):
    """What `vcc fit` assembles for one kind of hypotheses.

    `predictions` makes the table of `vcc predict` from q(d|h) [N, K], the module and the DataModule.
    """

    module: type[AgentsModule]
    datamodule: type[SeededDataModule]
    hypotheses: str  # what they are, for messages
    trainer: dict[str, Any]  # defaults in place of Lightning's
    predictions: Callable[[Tensor, Any, Any], pd.DataFrame]
    callbacks: Callable[[Any], list[Callback]] = lambda data: []  # besides those that every run has


TASKS = {
    "mixture": Task(
        CommunicationModule, MixtureDataModule, "a marginal's points", {"max_steps": 2_000}, _mixture_predictions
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
