"""A user's own DataLoader: the hypotheses in its batches, and a sample of them."""

import math
from collections.abc import Iterator
from functools import cached_property
from typing import Any

import torch
from lightning.pytorch import Trainer
from lightning.pytorch.utilities import CombinedLoader
from lightning.pytorch.utilities.seed import isolate_rng
from torch import Tensor

from vcc_lightning.datamodules.hypotheses import (
    HypothesisDataModule,
    HypothesisSource,
    numbered_coordinates,
    require_spread,
)
from vcc_lightning.datamodules.lexicon import LexiconDataModule
from vcc_lightning.errors import InputError
from vcc_lightning.internals import data_source
from vcc_lightning.marginals import PointCloud
from vcc_lightning.seeding import global_seed

# A loader may have no end, so its sample stops at the first of these.
_MOST_BATCHES, _MOST_ENTRIES = 2_000, 10_000_000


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


def own_datamodule(trainer: Trainer, stage: str) -> HypothesisDataModule | None:
    """The DataModule that feeds the Trainer's `stage`, if it is one of ours."""
    given = data_source(trainer, stage)
    if given is None:
        raise InputError(f"the Trainer has no hypotheses to {stage} on: give it a DataLoader or a DataModule")
    if isinstance(given.instance, LexiconDataModule):
        raise InputError("a LexiconDataModule goes with a LexiconModule, and not with a CommunicationModule")
    return given.instance if isinstance(given.instance, HypothesisDataModule) else None


class LoaderSource(HypothesisSource):
    """One pass over the loader as the user gave it, before Lightning splits it over the ranks."""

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
    """Its rows [N, D] in float64, and its number of batches if it came to an end."""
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
