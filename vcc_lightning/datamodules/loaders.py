"""A user's own loader: reading its batches, and drawing a fair sample of its hypotheses."""

from collections.abc import Iterator, Mapping, Sized
from contextlib import suppress
from functools import cached_property
from itertools import islice
from typing import Any, NamedTuple

import torch
from lightning.pytorch import Trainer
from lightning.pytorch.utilities import CombinedLoader
from lightning.pytorch.utilities.seed import isolate_rng
from torch import Tensor
from torch.utils.data import RandomSampler

from vcc_lightning._lightning import data_source
from vcc_lightning._utils.checks import require_finite
from vcc_lightning._utils.sampling import Reservoir
from vcc_lightning._utils.seeding import global_seed, seeded_generator
from vcc_lightning.datamodules.hypotheses import (
    HypothesisDataModule,
    HypothesisSource,
    extremes_of,
    numbered_coordinates,
    require_spread,
)
from vcc_lightning.datamodules.lexicon import LexiconDataModule
from vcc_lightning.errors import InputError
from vcc_lightning.marginals import PointCloud

# A training loader that may have no end is read for at most so many batches.
_MOST_BATCHES = 2_000
Shapes = tuple[tuple[int, ...], tuple[int, ...] | None]  # of one hypothesis, and of its observation if it has one


def parts_of(batch: Any) -> tuple[Tensor, Tensor | None]:
    """A batch's hypotheses [N, ...], and its observations [N, ...] if it is a mapping that has them."""
    hypotheses: Any
    if isinstance(batch, Mapping) and "hypothesis" in batch:
        parts = batch["hypothesis"], batch.get("observation")
        # A class is one number for each row.
        hypotheses, observations = (p.unsqueeze(1) if isinstance(p, Tensor) and p.ndim == 1 else p for p in parts)
    else:
        hypotheses, observations = batch[0] if isinstance(batch, tuple | list) and batch else batch, None
    for part in (hypotheses, *([] if observations is None else [observations])):
        if not isinstance(part, Tensor):
            raise InputError(
                'a batch must be a tensor, a mapping {"observation": x, "hypothesis": y} of tensors, or a tuple or '
                f"list whose first item is one; got {type(part).__name__}"
            )
    if observations is not None and len(observations) != len(hypotheses):
        raise InputError(f"a batch has {len(observations)} observations for {len(hypotheses)} hypotheses")
    return hypotheses, observations


def rows_of(batch: Any, shapes: Shapes | None = None) -> tuple[Tensor, Shapes]:
    """A batch as rows [N, D], or with observations [N, D + O], and its shapes, which must equal `shapes` if given."""
    hypotheses, observations = parts_of(batch)
    found = tuple(hypotheses.shape[1:]), None if observations is None else tuple(observations.shape[1:])
    shape, observation_shape = shapes or found
    if hypotheses.ndim < 2 or not hypotheses.numel() or shape != found[0]:
        wanted = ", ".join(map(str, shape if shapes else "D"))
        raise InputError(f"a batch of hypotheses must have shape [N, {wanted}]; got {list(hypotheses.shape)}")
    if observation_shape != found[1]:
        wanted, got = (
            f"observations {list(own)}" if own else "no observation" for own in (observation_shape, found[1])
        )
        raise InputError(f"the teacher takes {wanted}, and a batch has {got}")
    if observations is None:
        return hypotheses.flatten(1), found
    dtype = torch.promote_types(torch.result_type(hypotheses, observations), torch.float32)
    return torch.cat([part.flatten(1).to(dtype) for part in (hypotheses, observations)], 1), found


def source_of(trainer: Trainer, stage: str) -> HypothesisSource:
    """The hypotheses of the Trainer's `stage`: a built-in DataModule, or a sample of the user's loader."""
    given = data_source(trainer, stage)
    if given is None:
        raise InputError(f"the Trainer has no hypotheses to {stage} on: give it a DataLoader or a DataModule")
    if isinstance(given.instance, LexiconDataModule):
        raise InputError("a LexiconDataModule goes with a LexiconModule, and not with a CommunicationModule")
    return given.instance if isinstance(given.instance, HypothesisDataModule) else LoaderSource(trainer, stage)


class _Sample(NamedTuple):
    rows: Tensor  # in float64, in the loader's order
    labels: Tensor | None
    shapes: Shapes
    extremes: Tensor  # each column's lowest and highest value among all the rows that were read, [2, D]
    rows_read: int
    batches: int | None  # None if the loader was not read to its end
    batch_size: int  # the largest


class LoaderSource(HypothesisSource):
    """A sample of the user's loader, taken before Lightning splits that loader over the ranks."""

    coordinates = None
    marginal: PointCloud

    def __init__(self, trainer: Trainer, stage: str) -> None:
        self.seed, (loader, *others) = global_seed(), _loaders(data_source(trainer, stage))
        if stage == "fit" and others:
            raise InputError(
                f"training takes one loader, and got {1 + len(others)}: join their data with ConcatDataset"
            )
        # The first batches of a shuffled loader are a fair sample already.
        is_whole = _has_end(loader) and not isinstance(getattr(loader, "sampler", None), RandomSampler)
        self._training = sample = _read(loader, (None if is_whole else _MOST_BATCHES) if stage == "fit" else 1)
        self.marginal, (self.shape, self.observation_shape) = PointCloud(sample.rows), sample.shapes
        self.batches_per_pass, self.batch_size = sample.batches, sample.batch_size
        self.rows_per_step = sample.batch_size * trainer.world_size
        self.extremes = extremes_of(sample.extremes[:, : self.dimension])
        self._validation = data_source(trainer, "val" if stage == "fit" else stage)
        self._limit: Any = trainer.limit_test_batches if stage == "test" else trainer.limit_val_batches

    @cached_property
    def _scored(self) -> _Sample:
        if not self._validation:
            return self._training
        loader = _loaders(self._validation)[0]
        is_endless = not _has_end(loader) and isinstance(self._limit, int)
        return _read(loader, self._limit or _MOST_BATCHES if is_endless else None, self._training.shapes)

    @property
    def scoring_points(self) -> Tensor:  # type: ignore[override]
        return self._scored.rows

    @property
    def scoring_labels(self) -> Tensor | None:  # type: ignore[override]
        return self._scored.labels

    @property
    def scored_on(self) -> str:  # type: ignore[override]
        sample, rows = self._scored, "validation rows" if self._validation else "rows"
        if sample.batches is None:
            return f"{rows}, a sample from the loader's first batches"
        return rows if sample.rows_read == len(sample.rows) else f"{rows}, a random sample of all {sample.rows_read:,}"

    def highest_values(self) -> Tensor:
        return self._training.extremes[1, : self.dimension]

    def require_trainable(self, vocabulary_size: int, *, must_vary: bool) -> None:
        names = numbered_coordinates(self.dimension) if len(self.shape) == 1 else None
        rows = self.marginal.rows[:, : self.dimension]
        require_spread(rows, names, vocabulary_size, "the training loader", must_vary=must_vary)


def _loaders(source: Any) -> list[Any]:
    loaders = source.dataloader()
    return (loaders if isinstance(loaders, CombinedLoader) else CombinedLoader(loaders)).flattened


def _has_end(loader: Any) -> bool:
    with suppress(TypeError, NotImplementedError):
        return isinstance(loader, Sized) and len(loader) >= 0
    return False


def _read(loader: Any, most_batches: int | None, shapes: Shapes | None = None) -> _Sample:
    """A random sample of all of `loader`, or else its first batches: `most_batches`, or as many as the sample holds."""
    if isinstance(loader, Iterator):
        raise InputError("a loader that can be read only once has no sample to spare: use a DataLoader")
    sample, batches = Reservoir(seeded_generator(global_seed(), "loader")), 0
    extremes: Any = None
    has_labels, has_ended = True, True
    # A shuffled loader draws numbers, and the run must not depend on whether it was read.
    with isolate_rng():
        for batch in islice(loader, most_batches):
            rows, shapes = rows_of(batch, shapes)
            require_finite(rows, "batch")
            rows, labels = rows.detach().cpu().double(), _labels_of(batch, len(rows))
            has_labels, sample.least = has_labels and labels is not None, max(sample.least, len(rows))
            extremes = torch.stack(torch.aminmax(rows if extremes is None else torch.cat([extremes, rows]), dim=0))
            sample.add(torch.cat([rows[:, :1] if labels is None else labels, rows], 1))
            batches += 1
            if most_batches and (sample.seen >= sample.room or batches == most_batches):
                has_ended = False
                break
    if not batches or shapes is None:
        raise InputError("the loader has no batches")
    labels, rows = sample.rows().tensor_split([1], 1)
    classes = labels[:, 0].long() if has_labels else None
    return _Sample(
        rows.contiguous(), classes, shapes, extremes, sample.seen, batches if has_ended else None, sample.least
    )


def _labels_of(batch: Any, count: int) -> Tensor | None:
    """A batch's second item as a column [N, 1], if that is one whole number for each row."""
    labels = batch[1] if isinstance(batch, tuple | list) and len(batch) > 1 else None
    is_class = isinstance(labels, Tensor) and labels.shape == (count,) and not labels.is_floating_point()
    return labels.cpu().double().unsqueeze(1) if is_class and labels is not None else None
