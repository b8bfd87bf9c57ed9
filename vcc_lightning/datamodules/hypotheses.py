"""Sources of hypotheses that are points: the base class of the built-in DataModules, and a user's own loader."""

import math
from abc import ABC, abstractmethod
from collections.abc import Iterator
from functools import cached_property
from itertools import count, islice
from typing import Any

import numpy as np
import torch
from lightning.pytorch import Trainer
from lightning.pytorch.utilities import CombinedLoader
from lightning.pytorch.utilities.seed import isolate_rng
from torch import Tensor
from torch.utils.data import DataLoader

from vcc_lightning._lightning import batches_taken, data_source
from vcc_lightning._utils.devices import float64_device
from vcc_lightning._utils.seeding import derived_seed, global_seed, seed_torch, seeded_generator
from vcc_lightning.datamodules.base import SeededDataModule, unsplit_loader
from vcc_lightning.datamodules.lexicon import LexiconDataModule
from vcc_lightning.errors import InputError, require_at_most, require_positive
from vcc_lightning.marginals import Marginal, PointCloud

_ENTRIES_AHEAD = 50_000
_LARGEST_BATCH = 10_000_000
# A loader may have no end, so its sample stops at the first of these.
_MOST_BATCHES, _MOST_ENTRIES = 2_000, 10_000_000
SCORING_BATCH = 5_000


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
    """The base of the DataModules for points. Every rank draws a whole batch, and keeps its shard."""

    coordinates: list[str]

    def __init__(self, batch_size: int) -> None:
        super().__init__()
        require_positive("data.batch_size", batch_size)
        require_at_most("data.batch_size", batch_size, _LARGEST_BATCH)
        self.batch_size = batch_size

    def batch(self, number: int) -> Tensor:
        """The whole training batch with that number, [N, D]."""
        return self.marginal.sample(self.batch_size, seeded_generator(self.seed, "step", number))

    def batches(self, first: int) -> Iterator[Tensor]:
        ranks, ahead = self.ranks, max(1, _ENTRIES_AHEAD // (self.batch_size * self.dimension))
        shards = (whole[ranks.shard(len(whole))] for whole in map(self.batch, count(first)))
        while True:
            # Drawn one after another, they take a third of the time that they take between steps.
            yield from list(islice(shards, min(ahead, self.batches_per_pass or ahead) if self.counts_epochs else ahead))

    def scoring_in_words(self) -> str:
        return f"{len(self.scoring_points):,} {self.scored_on}"

    def transfer_batch_to_device(self, batch: Tensor, device: torch.device, dataloader_idx: int) -> Tensor:
        return super().transfer_batch_to_device(batch, float64_device(device), dataloader_idx)

    def on_after_batch_transfer(self, batch: Tensor, dataloader_idx: int) -> Tensor:
        if self.trainer and self.trainer.training:
            # An agent with dropout then draws in a resumed run what it would in an unbroken one.
            seed = derived_seed(self.seed, "agents", batches_taken(self.trainer), self.trainer.global_rank)
            seed_torch(seed, self.trainer.strategy.root_device)
        return batch

    @abstractmethod
    def predicted_hypotheses(self) -> Tensor:
        """Those of `predict_dataloader`, [N, D]."""

    def predict_dataloader(self) -> DataLoader:
        return self.in_batches(self.predicted_hypotheses())

    def val_dataloader(self) -> DataLoader:
        self.require_loaded()
        return self.in_batches(self.scoring_points)

    def in_batches(self, points: Tensor) -> DataLoader:
        return unsplit_loader(points[self.ranks.shard(len(points))].split(SCORING_BATCH))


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


def hypotheses_in(batch: Any, dimension: int | None = None) -> Tensor:
    """The hypotheses [N, D] of a batch, which is a tensor, or a tuple or list whose first item is one."""
    hypotheses = batch[0] if isinstance(batch, tuple | list) and batch else batch
    if not isinstance(hypotheses, Tensor):
        raise InputError(
            f"a batch must be a tensor, or a tuple or list whose first item is one; got {type(hypotheses).__name__}"
        )
    if hypotheses.ndim != 2 or not hypotheses.numel() or dimension not in (None, hypotheses.shape[1]):
        raise InputError(f"a batch of hypotheses must have shape [N, {dimension or 'D'}]; got {list(hypotheses.shape)}")
    return hypotheses


def require_finite(hypotheses: Tensor, name: str) -> None:
    # A finite sum settles it in a fifth of the time.
    if not math.isfinite(hypotheses.detach().sum()) and not hypotheses.isfinite().all():
        row, column = (~hypotheses.isfinite()).nonzero()[0].tolist()
        raise InputError(f"{name}[{row}, {column}] is {hypotheses[row, column]}: hypotheses cannot be NaN or infinite")


def builtin_datamodule(trainer: Trainer, stage: str) -> HypothesisDataModule | None:
    """The DataModule that feeds the Trainer's `stage`, if it is one of ours."""
    given = data_source(trainer, stage)
    if given is None:
        raise InputError(f"the Trainer has no hypotheses to {stage} on: give it a DataLoader or a DataModule")
    if isinstance(given.instance, LexiconDataModule):
        raise InputError("a LexiconDataModule goes with a LexiconModule, and not with a CommunicationModule")
    return given.instance if isinstance(given.instance, HypothesisDataModule) else None


class LoaderSource(HypothesisSource):
    """A sample from one pass over the user's loader, taken before Lightning splits it over the ranks."""

    coordinates = None
    marginal: PointCloud

    def __init__(self, trainer: Trainer, stage: str) -> None:
        self.seed, loaders = global_seed(), _loaders(data_source(trainer, stage))
        if stage == "fit" and len(loaders) > 1:
            raise InputError(f"training takes one loader, and got {len(loaders)}: join their data with ConcatDataset")
        rows, self.batches_per_pass = _read(loaders[0], _MOST_BATCHES if stage == "fit" else 1)
        self.marginal, self.dimension = PointCloud(rows), rows.shape[1]
        self._validation = data_source(trainer, "val")
        self.scored_on = "validation rows" if self._validation else "rows"

    @cached_property
    def scoring_points(self) -> Tensor:  # type: ignore[override]
        return _read(_loaders(self._validation)[0], _MOST_BATCHES)[0] if self._validation else self.marginal.rows

    def require_trainable(self, vocabulary_size: int) -> None:
        names = numbered_coordinates(self.dimension)
        require_spread(self.marginal.rows, names, vocabulary_size, "the training loader")


def _loaders(source: Any) -> list[Any]:
    loaders = source.dataloader()
    return (loaders if isinstance(loaders, CombinedLoader) else CombinedLoader(loaders)).flattened


def _read(loader: Any, most_batches: int) -> tuple[Tensor, int | None]:
    """The rows [N, D] of `loader` in float64, and its number of batches if it came to an end."""
    if isinstance(loader, Iterator):
        raise InputError("a loader that can be read only once has no sample to spare: use a DataLoader")
    parts: list[Tensor] = []
    entries = 0
    # A shuffled loader draws numbers, and the run must not depend on whether it was read.
    with isolate_rng():
        for batch in loader:
            hypotheses = hypotheses_in(batch, parts[0].shape[1] if parts else None)
            require_finite(hypotheses, "batch")
            parts.append(hypotheses.detach().to("cpu", copy=True).double())
            entries += hypotheses.numel()
            if len(parts) == most_batches or entries >= _MOST_ENTRIES:
                return torch.cat(parts), None
    if not parts:
        raise InputError("the loader has no batches")
    return torch.cat(parts), len(parts)
