"""Sources of hypotheses that are points, and the base class of the built-in DataModules for them."""

import math
from abc import ABC, abstractmethod
from collections.abc import Iterator
from itertools import count, islice
from typing import TypedDict

import numpy as np
import pandas as pd
import torch
from lightning.pytorch import LightningModule
from torch import Tensor
from torch.utils.data import DataLoader

from vcc_lightning._lightning import batches_taken
from vcc_lightning._utils.seeding import derived_seed, seed_torch, seeded_generator
from vcc_lightning.datamodules.base import SeededDataModule, unsplit_loader
from vcc_lightning.errors import InputError, require_at_most, require_positive
from vcc_lightning.marginals import Marginal, PointCloud
from vcc_lightning.tables.images import Hypotheses, as_rows, loaded, split

_ENTRIES_AHEAD = 50_000
_LARGEST_BATCH = 10_000_000
# Images are read from the disk, so that a sample of them takes the same memory however many there are.
_SAMPLED_IMAGES, _SAMPLED_PIXELS = 2_000, 4_000_000


class Split(TypedDict):
    """Which rows of which table a model was not trained on."""

    fingerprint: str | None
    seed: int
    holdout: float | None  # None if an earlier release did not record it


class HypothesisSource:
    """Where the warm start, the summary and the figure get float64 hypotheses [N, D], in the data's own units."""

    seed: int
    marginal: Marginal  # ν, as training sees it
    shape: tuple[int, ...]  # of one hypothesis
    extremes: tuple[float, float]  # the lowest and the highest value
    coordinates: list[str] | None  # their names, if they have any
    scoring_points: Hypotheses  # those of the summary
    scoring_labels: Tensor | None = None  # their classes, if they have any
    scoring_attributes: Tensor | None = None  # [N, A], if any were given for the language's metrics
    scored_on: str  # what they are, in words
    observation_shape: tuple[int, ...] | None = None  # if the teacher sees something else, which then ends each row
    datum_shape: tuple[int, ...] | None = None  # if each row brings a datum for both agents to learn
    distractors = 0  # that each row brings
    batch_size: int
    rows_per_step: int  # in a full batch, over all ranks
    split: Split | None = None  # if the hypotheses are a table's rows
    batches_per_pass: int | None
    dropped_rows = 0
    attribute_values: list[list[str]] | None = None  # the labels that its numbers stand for, if any

    @property
    def dimension(self) -> int:
        """D, the number of coordinates of a hypothesis."""
        return math.prod(self.shape)

    def keep_split(self, trained: Split) -> None:
        """Hold out no row that a model with the split `trained` has trained on."""

    def identify(self, positions: Tensor) -> pd.DataFrame:
        """The columns that tell a user which of the scoring points are at those `positions` [N]."""
        return pd.DataFrame({"row": positions.numpy()} if len(self.shape) > 1 else {})

    def highest_values(self) -> Tensor:
        """Each coordinate's highest value, [D]."""
        return self.sample(10**6, "values").amax(0)

    def require_trainable(self, vocabulary_size: int, *, must_vary: bool) -> None:
        """Refuse too few hypotheses for that many data, and if each `must_vary`, a constant coordinate."""

    def sample(self, size: int, purpose: str, *, is_capped: bool = True) -> Tensor:
        """Up to `size` hypotheses in random order, by the seed of that `purpose`. Fewer images if it `is_capped`."""
        generator = seeded_generator(self.seed, purpose)
        if isinstance(self.marginal, PointCloud):
            rows = self.marginal.rows
            if is_capped and len(self.shape) > 1:
                size = min(size, _SAMPLED_IMAGES, max(_SAMPLED_PIXELS // self.dimension, 64))
            return as_rows(rows[torch.randperm(len(rows), generator=generator)[:size]])
        return self.marginal.sample(size, generator).double()


class HypothesisDataModule(SeededDataModule, HypothesisSource, ABC):
    """The base of the DataModules for points. Every rank draws a whole batch, and keeps its shard."""

    _game = 1  # under the contrastive likelihood, the rows of one game, which must stay together

    def __init__(self, batch_size: int) -> None:
        super().__init__()
        require_positive("data.batch_size", batch_size)
        require_at_most("data.batch_size", batch_size, _LARGEST_BATCH)
        self.batch_size = batch_size

    def serve(self, module: LightningModule) -> None:
        self._game = getattr(getattr(module, "likelihood", None), "candidates", 1)

    @property
    def rows_per_step(self) -> int:  # type: ignore[override]
        return self.batch_size

    @property
    def drawn_rows(self) -> int:
        """The batch's size, or a game for each rank if that is more. Only Lightning's Tuner tries a smaller batch."""
        return max(self.batch_size, self._game * self.ranks.world_size if self._game > 1 else 1)

    def batch(self, number: int) -> Hypotheses:
        """The whole training batch with that number, [N, D]."""
        return self.marginal.sample(self.drawn_rows, seeded_generator(self.seed, "step", number))

    def batches(self, first: int) -> Iterator[Tensor]:
        is_in_memory = isinstance(self.batch(first), Tensor)
        ahead = max(1, is_in_memory * _ENTRIES_AHEAD // (self.batch_size * self.dimension))
        shards = (loaded(self._shard(whole, self._game)) for whole in map(self.batch, count(first)))
        while True:
            # Drawn one after another, batches take a third of the time that they take between steps.
            yield from list(islice(shards, min(ahead, self.batches_per_pass or ahead) if self.counts_epochs else ahead))

    def on_after_batch_transfer(self, batch: Tensor, dataloader_idx: int) -> Tensor:
        if self.trainer and self.trainer.training:
            # An agent with dropout then draws in a resumed run what it would in an unbroken one.
            seed = derived_seed(self.seed, "agents", batches_taken(self.trainer), self.trainer.global_rank)
            seed_torch(seed, self.trainer.strategy.root_device)
        return batch

    @abstractmethod
    def predicted_hypotheses(self) -> Hypotheses:
        """The hypotheses of `predict_dataloader`, [N, D]."""

    def predict_dataloader(self) -> DataLoader:
        return self.in_batches(self.predicted_hypotheses())

    def val_dataloader(self) -> DataLoader:
        self.require_loaded()
        return self.in_batches(self.scoring_points)

    def in_batches(self, points: Hypotheses) -> DataLoader:
        return unsplit_loader(split(self._shard(points, 1)), loaded)

    def _shard(self, points: Hypotheses, game: int) -> Hypotheses:
        """This rank's whole games of `points`."""
        games = self.ranks.shard(len(points) // game)
        return points[games.start * game : games.stop * game]


def require_spread(
    rows: Tensor, names: list[str] | None, vocabulary_size: int, source: str, where: str = "", *, must_vary: bool
) -> None:
    """Refuse `rows` [N, D] that are too few or too alike to train on. `source` and `where` name them in errors.

    `names` are the columns' names, and None for the pixels of images.
    """
    # A sample settles it for nearly every large table, without a sort of all its rows.
    parts = rows[: 2 * vocabulary_size], rows[:10_000], rows
    if all(len(np.unique(part.numpy(), axis=0)) < vocabulary_size for part in parts):
        distinct = len(np.unique(rows.numpy(), axis=0))
        if distinct == 1:
            raise InputError(f"{source} has only 1 distinct row{where}, so there is nothing to tell apart")
        raise InputError(
            f"{source} has {distinct} distinct rows{where}, fewer than model.vocabulary_size, {vocabulary_size}"
        )
    if must_vary and names is None and (constant := int((rows.amin(0) == rows.amax(0)).sum())):
        raise InputError(
            f"{source} has {constant:,} pixels that never vary, where a Gaussian's loss would fall to -∞: set "
            "model.likelihood to bernoulli, model.covariance to spherical, or model.learner.variance_floor to 0.01"
        )
    for name, column in zip(names, rows.T, strict=True) if must_vary and names else ():
        if column.min() == column.max():
            raise InputError(f"{source}, column {name!r} is constant{where} ({column[0]:g}): leave that column out")
        if not 0 < column.var() < torch.inf:
            raise InputError(f"{source}, column {name!r} is too large or small to take its variance: rescale it")


def extremes_of(hypotheses: Tensor) -> tuple[float, float]:
    low, high = hypotheses.aminmax()
    return float(low), float(high)


def numbered_coordinates(dimension: int) -> list[str]:
    return [f"h{index + 1}" for index in range(dimension)]
