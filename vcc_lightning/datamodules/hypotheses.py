"""Hypotheses that are points: what a module asks of their source, and the DataModule behind mixtures and tables."""

from abc import ABC
from collections.abc import Iterator
from itertools import count, islice

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import DataLoader

from vcc_lightning.datamodules.base import SeededDataModule, own_share
from vcc_lightning.devices import exact_device
from vcc_lightning.errors import InputError, require_positive
from vcc_lightning.internals import batches_taken
from vcc_lightning.marginals import Marginal, PointCloud
from vcc_lightning.scoring import SCORING_BATCH
from vcc_lightning.seeding import derived_seed, seed_torch, seeded_generator

_ENTRIES_AHEAD = 50_000


class HypothesisSource:
    """Where the warm start, the summary and the figure get float64 hypotheses [N, D], in the data's own units."""

    seed: int
    marginal: Marginal  # ν, as training sees it
    dimension: int
    coordinates: list[str] | None  # their names, if they have any
    scoring_points: Tensor  # those of the summary
    scored_on: str  # what they are, in words
    batches_per_pass: int | None
    dropped_rows = 0

    def require_trainable(self, vocabulary_size: int) -> None:
        """Refuse input on which training cannot give an answer."""

    def sample(self, size: int, purpose: str) -> Tensor:
        """Up to `size` hypotheses in random order, drawn apart from those for any other purpose."""
        generator = seeded_generator(self.seed, purpose)
        if isinstance(self.marginal, PointCloud):
            return self.marginal.rows[torch.randperm(len(self.marginal.rows), generator=generator)[:size]]
        return self.marginal.sample(size, generator).double()


class HypothesisDataModule(SeededDataModule, HypothesisSource, ABC):
    """Every rank draws a whole batch, and keeps its share."""

    coordinates: list[str]

    def __init__(self, batch_size: int) -> None:
        super().__init__()
        require_positive("data.batch_size", batch_size)
        self.batch_size = batch_size

    def batch(self, number: int) -> Tensor:
        """The whole training batch with that number, [N, D]."""
        return self.marginal.sample(self.batch_size, seeded_generator(self.seed, "step", number))

    def batches(self, first: int) -> Iterator[Tensor]:
        ranks, ahead = self.ranks, max(1, _ENTRIES_AHEAD // (self.batch_size * self.dimension))
        shares = (whole[ranks.share(len(whole))] for whole in map(self.batch, count(first)))
        while True:
            # Drawn one after another, they take a third of the time that they take between steps.
            yield from list(islice(shares, min(ahead, self.batches_per_pass or ahead) if self.counts_epochs else ahead))

    def scoring_in_words(self) -> str:
        return f"{len(self.scoring_points):,} {self.scored_on}"

    def transfer_batch_to_device(self, batch: Tensor, device: torch.device, dataloader_idx: int) -> Tensor:
        return super().transfer_batch_to_device(batch, exact_device(device), dataloader_idx)

    def on_after_batch_transfer(self, batch: Tensor, dataloader_idx: int) -> Tensor:
        if self.trainer and self.trainer.training:
            # An agent with dropout then draws in a resumed run what it would in an unbroken one.
            seed = derived_seed(self.seed, "agents", batches_taken(self.trainer), self.trainer.global_rank)
            seed_torch(seed, self.trainer.strategy.root_device)
        return batch

    def val_dataloader(self) -> DataLoader:
        self.require_loaded()
        return self.in_batches(self.scoring_points)

    def in_batches(self, points: Tensor) -> DataLoader:
        return own_share(points[self.ranks.share(len(points))].split(SCORING_BATCH))


def require_spread(rows: Tensor, names: list[str], vocabulary_size: int, source: str, where: str = "") -> None:
    """Refuse `rows` [N, D] that are too few or too alike to train on. `source` and `where` name them in errors."""
    # A sample settles it for nearly every large table, without a sort of all its rows.
    if all(len(np.unique(part.numpy(), axis=0)) < vocabulary_size for part in (rows[:10_000], rows)):
        distinct = len(np.unique(rows.numpy(), axis=0))
        raise InputError(
            f"{source} has {distinct} distinct rows{where}, fewer than model.vocabulary_size, {vocabulary_size}"
        )
    for name, column in zip(names, rows.T, strict=True):
        if column.min() == column.max():
            raise InputError(f"{source}, column {name!r} is constant{where} ({column[0]:g}): leave that column out")
        if not 0 < column.var() < torch.inf:
            raise InputError(f"{source}, column {name!r} is too large or small to take its variance: rescale it")


def numbered_coordinates(dimension: int) -> list[str]:
    return [f"h{index + 1}" for index in range(dimension)]
