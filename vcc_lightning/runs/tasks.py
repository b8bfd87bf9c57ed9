"""What a config's `task` picks."""

from collections.abc import Callable
from typing import Any, NamedTuple

import pandas as pd
from lightning.pytorch import Callback
from torch import Tensor

from vcc_lightning.callbacks.plans import PerturbationMetrics, PlanDistance
from vcc_lightning.datamodules.base import SeededDataModule
from vcc_lightning.datamodules.lexicon import LexiconDataModule
from vcc_lightning.datamodules.mixture import MixtureDataModule
from vcc_lightning.datamodules.points import PointsDataModule
from vcc_lightning.modules.base import AgentsModule
from vcc_lightning.modules.communication import CommunicationModule
from vcc_lightning.modules.lexicon import LexiconModule
from vcc_lightning.runs import predictions


class Task(NamedTuple):
    module: type[AgentsModule]
    datamodule: type[SeededDataModule]
    trainer: dict[str, Any]  # defaults in place of Lightning's
    predictions: Callable[[Tensor, Any, Any], pd.DataFrame]
    callbacks: Callable[[Any], list[Callback]] = lambda data: []  # besides those that every run has


TASKS = {
    "mixture": Task(CommunicationModule, MixtureDataModule, {"max_steps": 2_000}, predictions.of_mixture),
    "points": Task(CommunicationModule, PointsDataModule, {"max_steps": 2_000}, predictions.of_points),
    "lexicon": Task(
        LexiconModule,
        LexiconDataModule,
        {"max_steps": 20_000, "precision": "64-true"},
        predictions.of_lexicon,
        lambda data: [PlanDistance(), PerturbationMetrics()] if data.scales else [PlanDistance()],
    ),
}
