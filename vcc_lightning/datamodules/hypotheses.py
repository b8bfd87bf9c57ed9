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
from vcc_lightning.tables.images import Hypotheses, as_rows, loaded, split

_ENTRIES_AHEAD = 50_000
_LARGEST_BATCH = 10_000_000
# A loader may have no end, so its sample stops at the first of these.
_MOST_BATCHES, _MOST_ENTRIES = 2_000, 10_000_000
# Images are read from the disk, so that a sample of them takes the same memory however many there are.
_SAMPLED_IMAGES, _SAMPLED_PIXELS = 2_000, 4_000_000


class HypothesisSource:
    """Where the warm start, the summary and the figure get float64 hypotheses [N, D], in the data's own units."""

    seed: int
    marginal: Marginal  # ν, as training sees it
    shape: tuple[int, ...]  # of one hypothesis
    extremes: tuple[float, float]  # the lowest and the highest value
    coordinates: list[str] | None  # their names, if they have any
    scoring_points: Hypotheses  # those of the summary
    scored_on: str  # what they are, in words
    batches_per_pass: int | None
    dropped_rows = 0
    attribute_values: list[list[str]] | None = None  # the labels that its numbers stand for, if any

    @property
    def dimension(self) -> int:
        """D, the number of coordinates of a hypothesis."""
        return math.prod(self.shape)

    def require_trainable(self, vocabulary_size: int, *, must_vary: bool) -> None:
        """Refuse too few hypotheses for that many data, and if each `must_vary`, a constant coordinate."""

    def sample(self, size: int, purpose: str) -> Tensor:
        """Up to `size` hypotheses in random order, drawn apart from those for any other purpose."""
        generator = seeded_generator(self.seed, purpose)
        if isinstance(self.marginal, PointCloud):
            rows = self.marginal.rows
            size = (
                min(size, _SAMPLED_IMAGES, max(_SAMPLED_PIXELS // self.dimension, 64)) if len(self.shape) > 1 else size
            )
            return as_rows(rows[torch.randperm(len(rows), generator=generator)[:size]])
        return self.marginal.sample(size, generator).double()


class HypothesisDataModule(SeededDataModule, HypothesisSource, ABC):
    """The base of the DataModules for points. Every rank draws a whole batch, and keeps its shard."""

    def __init__(self, batch_size: int) -> None:
        super().__init__()
        require_positive("data.batch_size", batch_size)
        require_at_most("data.batch_size", batch_size, _LARGEST_BATCH)
        self.batch_size = batch_size

    def batch(self, number: int) -> Hypotheses:
        """The whole training batch with that number, [N, D]."""
        return self.marginal.sample(self.batch_size, seeded_generator(self.seed, "step", number))

    def batches(self, first: int) -> Iterator[Tensor]:
        ranks, ahead = self.ranks, max(1, _ENTRIES_AHEAD // (self.batch_size * self.dimension))
        shards = (loaded(whole[ranks.shard(len(whole))]) for whole in map(self.batch, count(first)))
        ahead = 1 if len(self.shape) > 1 else ahead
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
    def predicted_hypotheses(self) -> Hypotheses:
        """Those of `predict_dataloader`, [N, D]."""

    def predict_dataloader(self) -> DataLoader:
        return self.in_batches(self.predicted_hypotheses())

    def val_dataloader(self) -> DataLoader:
        self.require_loaded()
        return self.in_batches(self.scoring_points)

    def in_batches(self, points: Hypotheses) -> DataLoader:
        return unsplit_loader(split(points[self.ranks.shard(len(points))]), loaded)


def require_spread(
    rows: Tensor, names: list[str] | None, vocabulary_size: int, source: str, where: str = "", *, must_vary: bool
) -> None:
    """Refuse `rows` [N, D] that are too few or too alike to train on. `source` and `where` name them in errors.

    `names` are those of the columns, and None for the pixels of images.
    """
    # A sample settles it for nearly every large table, without a sort of all its rows.
    if all(len(np.unique(part.numpy(), axis=0)) < vocabulary_size for part in (rows[:10_000], rows)):
        distinct = len(np.unique(rows.numpy(), axis=0))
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


def hypotheses_in(batch: Any, shape: tuple[int, ...] | None = None) -> Tensor:
    """The hypotheses [N, *shape] of a batch, which is a tensor, or a tuple or list whose first item is one."""
    hypotheses = batch[0] if isinstance(batch, tuple | list) and batch else batch
    if not isinstance(hypotheses, Tensor):
        raise InputError(
            f"a batch must be a tensor, or a tuple or list whose first item is one; got {type(hypotheses).__name__}"
        )
    if hypotheses.ndim < 2 or not hypotheses.numel() or shape not in (None, hypotheses.shape[1:]):
        wanted = ", ".join(map(str, shape or "D"))
        raise InputError(f"a batch of hypotheses must have shape [N, {wanted}]; got {list(hypotheses.shape)}")
    return hypotheses


def require_finite(hypotheses: Tensor, name: str) -> None:
    # A finite sum settles it in a fifth of the time.
    if not math.isfinite(hypotheses.detach().sum()) and not hypotheses.isfinite().all():
        index = (~hypotheses.isfinite()).nonzero()[0].tolist()
        raise InputError(f"{name}{index} is {hypotheses[tuple(index)]}: no value may be NaN or infinite")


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
        self.marginal, self.shape, self.extremes = PointCloud(rows.flatten(1)), tuple(rows.shape[1:]), extremes_of(rows)
        self._validation = data_source(trainer, "val")
        self.scored_on = "validation rows" if self._validation else "rows"

    @cached_property
    def scoring_points(self) -> Tensor:  # type: ignore[override]
        if not self._validation:
            return self.marginal.rows
        return _read(_loaders(self._validation)[0], _MOST_BATCHES)[0].flatten(1)

    def require_trainable(self, vocabulary_size: int, *, must_vary: bool) -> None:
        names = numbered_coordinates(self.dimension) if len(self.shape) == 1 else None
        require_spread(self.marginal.rows, names, vocabulary_size, "the training loader", must_vary=must_vary)


def _loaders(source: Any) -> list[Any]:
    loaders = source.dataloader()
    return (loaders if isinstance(loaders, CombinedLoader) else CombinedLoader(loaders)).flattened


def _read(loader: Any, most_batches: int) -> tuple[Tensor, int | None]:
    """The hypotheses [N, ...] of `loader` in float64, and its number of batches if it came to an end."""
    if isinstance(loader, Iterator):
        raise InputError("a loader that can be read only once has no sample to spare: use a DataLoader")
    parts: list[Tensor] = []
    entries = 0
    # A shuffled loader draws numbers, and the run must not depend on whether it was read.
    with isolate_rng():
        for batch in loader:
            hypotheses = hypotheses_in(batch, tuple(parts[0].shape[1:]) if parts else None)
            require_finite(hypotheses, "batch")
            parts.append(hypotheses.detach().to("cpu", copy=True).double())
            entries += hypotheses.numel()
            if len(parts) == most_batches or entries >= _MOST_ENTRIES:
                return torch.cat(parts), None
    if not parts:
        raise InputError("the loader has no batches")
    return torch.cat(parts), len(parts)
