"""What a config's `task` picks."""

from typing import Any, NamedTuple

from lightning.pytorch import LightningDataModule, LightningModule

from vcc_lightning.datamodules.lexicon import LexiconDataModule
from vcc_lightning.datamodules.mixture import MixtureDataModule
from vcc_lightning.datamodules.points import PointsDataModule
from vcc_lightning.modules.discrete import DiscreteModule
from vcc_lightning.modules.semi_continuous import SemiContinuousModule


class Task(NamedTuple):
    module: type[LightningModule]
    datamodule: type[LightningDataModule]
    trainer: dict[str, Any]  # defaults in place of Lightning's


TASKS = {
    "mixture": Task(SemiContinuousModule, MixtureDataModule, {"max_steps": 2_000}),
    "points": Task(SemiContinuousModule, PointsDataModule, {"max_steps": 2_000}),
    "lexicon": Task(DiscreteModule, LexiconDataModule, {"max_steps": 20_000, "precision": "64-true"}),
}
