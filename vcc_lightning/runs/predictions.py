"""The table that `vcc predict` writes: a row for each hypothesis, from the teacher's q(d|h), [N, K]."""

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from vcc_lightning.datamodules.lexicon import LexiconDataModule
from vcc_lightning.datamodules.mixture import MixtureDataModule
from vcc_lightning.datamodules.points import PointsDataModule
from vcc_lightning.errors import RunError
from vcc_lightning.modules.communication import CommunicationModule
from vcc_lightning.modules.lexicon import LexiconModule


def of_mixture(teacher: Tensor, module: CommunicationModule, data: MixtureDataModule) -> pd.DataFrame:
    return _beside(teacher, data.test_points().numpy(), data.coordinates)


def of_points(teacher: Tensor, module: CommunicationModule, data: PointsDataModule) -> pd.DataFrame:
    rows = pd.Series(data.points.rows, name="row")
    return pd.concat([rows, _beside(teacher, data.points.values, data.coordinates)], axis=1)


def of_lexicon(teacher: Tensor, module: LexiconModule, data: LexiconDataModule) -> pd.DataFrame:
    hypotheses = module.labels["hypotheses"]
    # Every rank has given them all.
    choices = pd.DataFrame(teacher[: len(hypotheses)].numpy(), hypotheses, module.labels["data"])
    # A hypothesis that was left out has no choice.
    likeliest = choices.idxmax(axis=1).where(choices.any(axis=1)).rename("datum")
    return pd.concat([likeliest, choices.add_prefix("q_")], axis=1).rename_axis("hypothesis").reset_index()


def _beside(teacher: Tensor, hypotheses: np.ndarray, coordinates: list[str]) -> pd.DataFrame:
    # Of fewer rows than ranks each has taken all.
    teacher = teacher[: len(hypotheses)]
    if not torch.isfinite(teacher).all():
        raise RunError("the teacher gives no finite answer for some hypotheses: they are far outside its range")
    parts = [
        pd.DataFrame(hypotheses, columns=coordinates),
        pd.Series(teacher.argmax(1).numpy(), name="datum"),
        pd.DataFrame(teacher.numpy()).add_prefix("q_"),
    ]
    return pd.concat(parts, axis=1)
