"""Hypotheses from the rows of a user's table."""

from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import DataLoader

from vcc_lightning.datamodules.base import HypothesisDataModule
from vcc_lightning.errors import InputError
from vcc_lightning.files import fingerprint
from vcc_lightning.marginals import PointCloud
from vcc_lightning.seeding import seeded_generator
from vcc_lightning.tables.points import select_points
from vcc_lightning.tables.reading import Table, read_table


class PointsDataModule(HypothesisDataModule):
    """Hypotheses from the rows of a table.

    Args:
        path: A text table, an .xlsx workbook or an .npy array.
        columns: The columns to use, as in '[length,mass]'. By default, every numeric column.
        holdout: The share of the rows that is kept from training and scored. With 0, all rows do both.
        batch_size: The number of rows in each step, drawn with replacement.
    """

    marginal: PointCloud

    def __init__(
        self,
        path: str | None = None,
        columns: list[str] | None = None,
        holdout: float = 0.1,
        batch_size: int = 600,
    ) -> None:
        super().__init__(batch_size)
        if not 0 <= holdout < 1:
            raise InputError(f"data.holdout is a share, at least 0 and below 1; got {holdout}")
        self.path, self.columns, self.holdout = path, columns, holdout
        self.table: Table | None = None  # stands in for `path`

    def load(self, seed: int) -> None:
        if self.table is None and self.path is None:
            raise InputError("the points task needs a table: add --data.path FILE")
        self.seed = seed
        self.points = select_points(self.table or read_table(Path(str(self.path))), self.columns)
        self.coordinates = self.points.columns
        self.fingerprint = fingerprint(self.points.values)
        self.hold_out(self.holdout)

    def hold_out(self, share: float) -> None:
        rows = torch.from_numpy(self.points.values)
        if share == 0:
            self.marginal, self.scoring_points, self.scored_on = PointCloud(rows), rows, "rows"
            return
        order = torch.randperm(len(rows), generator=seeded_generator(self.seed, "holdout"))
        held, kept = order.tensor_split([max(1, round(share * len(rows)))])
        self.marginal, self.scoring_points, self.scored_on = PointCloud(rows[kept]), rows[held], "held-out rows"

    def require_trainable(self, vocabulary_size: int) -> None:
        rows, source = self.marginal.rows, self.points.source
        where = " outside the holdout" if self.holdout else ""
        # A sample settles it for nearly every large table, without a sort of all its rows.
        if all(len(np.unique(part.numpy(), axis=0)) < vocabulary_size for part in (rows[:10_000], rows)):
            distinct = len(np.unique(rows.numpy(), axis=0))
            raise InputError(
                f"{source} has {distinct} distinct rows{where}, fewer than model.vocabulary_size, {vocabulary_size}"
            )
        for name, column in zip(self.coordinates, rows.T, strict=True):
            if column.min() == column.max():
                raise InputError(
                    f"{source}, column {name!r} is constant{where} ({column[0]:g}): leave it out of data.columns"
                )
            if not 0 < column.var() < torch.inf:
                raise InputError(f"{source}, column {name!r} is too large or small to take its variance: rescale it")

    def sample(self, size: int, purpose: str) -> Tensor:
        rows = self.marginal.rows
        return rows[torch.randperm(len(rows), generator=seeded_generator(self.seed, purpose))[:size]]

    def test_dataloader(self) -> DataLoader:
        return self.val_dataloader()

    def predict_dataloader(self) -> DataLoader:
        return self.in_batches(torch.from_numpy(self.points.values))

    def state_dict(self) -> dict[str, Any]:
        """Lets a later command tell whether it was given the rows that the run was."""
        return {"fingerprint": self.fingerprint}
