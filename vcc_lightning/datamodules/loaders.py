"""A user's own loader: reading its batches, and drawing a fair sample of its hypotheses."""

import warnings
from collections.abc import Iterator, Mapping, Sized
from contextlib import suppress
from functools import cached_property, reduce
from itertools import accumulate, islice
from typing import Any, NamedTuple
from zlib import crc32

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
from vcc_lightning.errors import InputError, ResultWarning, format_labels
from vcc_lightning.marginals import PointCloud

# A training loader that may have no end is read for at most so many batches.
_MOST_BATCHES = 2_000
_KEYS = ("hypothesis", "distractors", "datum", "observation")  # in their order in a row
_METRIC_KEYS = ("label", "attributes")
Shapes = dict[str, tuple[int, ...]]  # of one row's part, by its key


def parts_of(batch: Any) -> dict[str, Tensor]:
    """A batch's tensors [N, ...] under their keys. A tuple has a `hypothesis`, and may have a `label`."""
    if isinstance(batch, Mapping) and "hypothesis" in batch:
        parts = {key: batch[key] for key in (*_KEYS, *_METRIC_KEYS) if batch.get(key) is not None}
        # A class or a symbol is one number for each row.
        parts = {
            key: own.unsqueeze(1) if isinstance(own, Tensor) and own.ndim == 1 else own for key, own in parts.items()
        }
        for key in parts.keys() & _METRIC_KEYS:
            parts[key] = _numbered(parts[key], key)
    else:
        parts = {"hypothesis": batch[0] if isinstance(batch, tuple | list) and batch else batch}
    for key, part in parts.items():
        if not isinstance(part, Tensor):
            raise InputError(
                'a batch must be a tensor, a mapping {"observation": x, "hypothesis": y} of tensors, or a tuple or '
                f"list whose first item is one; got {type(part).__name__}"
            )
        if part.shape[:1] != parts["hypothesis"].shape[:1]:
            raise InputError(f"a batch has {len(part)} {key.rstrip('s')}s for {len(parts['hypothesis'])} hypotheses")
    second = batch[1] if isinstance(batch, tuple | list) and len(batch) > 1 else None
    is_class = (
        isinstance(second, Tensor) and second.shape == parts["hypothesis"].shape[:1] and not second.is_floating_point()
    )
    return parts | ({"label": second.unsqueeze(1)} if is_class and second is not None and second.ndim else {})


def _numbered(values: Any, key: str) -> Tensor:
    """Labels [N] or attributes [N, A] as numbers. A loader gives text as a list for each column."""
    if isinstance(values, Tensor):
        return values.flatten(1)
    columns = values if key == "attributes" and not isinstance(values[0], str) else [values]
    return torch.tensor(
        [[crc32(str(cell).encode()) for cell in getattr(own, "tolist", lambda own=own: own)()] for own in columns]
    ).T


def rows_of(batch: Any, shapes: Shapes | None = None) -> tuple[Tensor, Shapes]:
    """A batch as rows [N, W], with its parts side by side, and the parts' shapes. Those must equal any `shapes`.

    Only a datum may be present in one loader and absent in another.
    """
    parts = {key: part for key, part in parts_of(batch).items() if key in _KEYS}
    found, hypotheses = {key: tuple(part.shape[1:]) for key, part in parts.items()}, parts["hypothesis"]
    wanted = shapes or found
    if hypotheses.ndim < 2 or not hypotheses.numel() or wanted["hypothesis"] != found["hypothesis"]:
        shape = ", ".join(map(str, shapes["hypothesis"] if shapes else "D"))
        raise InputError(f"a batch of hypotheses must have shape [N, {shape}]; got {list(hypotheses.shape)}")
    if (
        found.get("distractors", (0, *found["hypothesis"]))[1:] != found["hypothesis"]
        or found.get("distractors", [1])[0] < 1
    ):
        raise InputError(
            f"each row's distractors must be [C - 1, {str(list(found['hypothesis']))[1:]}; got {found['distractors']}"
        )
    for key, taker in (("observation", "the teacher"), ("distractors", "the game"), ("datum", "the channel")):
        if wanted.get(key) != found.get(key) and (key != "datum" or (key in found and key in wanted)):
            expected, got = (
                f"{key.rstrip('s')}s {list(own[key])}" if key in own else f"no {key}" for own in (wanted, found)
            )
            raise InputError(f"{taker} takes {expected}, and a batch has {got}".replace("datums", "data"))
    if len(parts) == 1:
        return hypotheses.flatten(1), found
    dtype = reduce(torch.promote_types, (part.dtype for part in parts.values()), torch.float32)
    return torch.cat([part.flatten(1).to(dtype) for part in parts.values()], 1), found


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
    extras: dict[str, Tensor]  # any `label` [N, 1] and `attributes` [N, A]
    unknown_keys: list[str]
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
        self.marginal, self.shape = PointCloud(sample.rows), sample.shapes["hypothesis"]
        self.observation_shape, self.datum_shape = sample.shapes.get("observation"), sample.shapes.get("datum")
        self.distractors = sample.shapes.get("distractors", [0])[0]
        if sample.unknown_keys and trainer.is_global_zero:
            known = ", ".join((*_KEYS, *_METRIC_KEYS))
            warnings.warn(
                f"a batch has {format_labels(sample.unknown_keys)}, which nothing reads. The keys are {known}",
                ResultWarning,
                stacklevel=2,
            )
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
        return self._scored.extras["label"][:, 0].long() if "label" in self._scored.extras else None

    @property
    def scoring_attributes(self) -> Tensor | None:  # type: ignore[override]
        return self._scored.extras.get("attributes")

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
    has_ended, widths, unknown = True, dict[str, int](), list[str]()
    # A shuffled loader draws numbers, and the run must not depend on whether it was read.
    with isolate_rng():
        for batch in islice(loader, most_batches):
            rows, found = rows_of(batch, shapes)
            extras = {key: part.cpu().double() for key, part in parts_of(batch).items() if key in _METRIC_KEYS}
            if not batches:
                shapes, widths = found, {key: part.shape[1] for key, part in extras.items()}
                unknown = (
                    [str(key) for key in batch if key not in (*_KEYS, *_METRIC_KEYS)]
                    if isinstance(batch, Mapping)
                    else []
                )
            if (found, widths) != (shapes, {key: part.shape[1] for key, part in extras.items()}):
                raise InputError("all the batches of a loader must have the same keys, with the same shapes")
            require_finite(rows, "batch")
            rows, sample.least = rows.detach().cpu().double(), max(sample.least, len(rows))
            extremes = torch.stack(torch.aminmax(rows if extremes is None else torch.cat([extremes, rows]), dim=0))
            sample.add(torch.cat([*extras.values(), rows], 1))
            batches += 1
            if most_batches and (sample.seen >= sample.room or batches == most_batches):
                has_ended = False
                break
    if not batches or shapes is None:
        raise InputError("the loader has no batches")
    *columns, rows = sample.rows().tensor_split(list(accumulate(widths.values())), 1)
    extras, count = dict(zip(widths, columns, strict=True)), batches if has_ended else None
    return _Sample(rows.contiguous(), extras, unknown, shapes, extremes, sample.seen, count, sample.least)
