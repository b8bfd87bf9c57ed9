"""Hypotheses with a shape, from a folder of pictures or from an array. They are read a batch at a time."""

import hashlib
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any, TypeVar, cast

import numpy as np
import torch
from torch import Tensor

from vcc_lightning.errors import InputError, pluralize, require_at_most
from vcc_lightning.tables.arrays import ARRAY_SUFFIXES, read_array
from vcc_lightning.tables.pictures import MOST_VALUES, PictureFolder

_CHUNK_ROWS, _CHUNK_ENTRIES = 5_000, 2_000_000


@dataclass(frozen=True)
class Images:
    """Some of a source's hypotheses. Indexing picks fewer, and only `read` loads them."""

    load: Callable[[np.ndarray], np.ndarray]  # reads the hypotheses at some positions in the source
    positions: Tensor
    shape: tuple[int, ...]  # of one hypothesis
    source: str
    names: list[str] | None = None  # of the source's files
    remarks: str = ""  # on how the source was read
    classes: Tensor | None = None  # of all the source's hypotheses

    def __len__(self) -> int:
        return len(self.positions)

    def __getitem__(self, index: Any) -> "Images":
        return replace(self, positions=self.positions[index])

    def read(self) -> Tensor:
        """[N, *shape], in float32 unless the source has float64."""
        values = self.load(self.positions.numpy())
        return torch.from_numpy(np.asarray(values, np.float64 if values.dtype == np.float64 else np.float32))

    @property
    def labels(self) -> Tensor | None:
        """Each hypothesis's class [N], if the source has classes."""
        return None if self.classes is None else self.classes[self.positions]

    @property
    def description(self) -> str:
        size = " × ".join(map(str, self.shape))
        return f"Read {pluralize(len(self), 'image')} of {size} from {self.source}.{self.remarks}"

    def scan(self) -> tuple[str, tuple[float, float]]:
        """Read every hypothesis once. Returns the checksum, and the lowest and highest value."""
        digest, low, high = hashlib.blake2b(digest_size=16), math.inf, -math.inf
        for part in split(self):
            values = part.read().flatten(1)
            if not (finite := values.isfinite().all(1)).all():
                raise InputError(f"{self.source}[{part.positions[~finite][0]}] has a value that is NaN or infinite")
            digest.update(values.contiguous().numpy().data)
            low, high = min(low, float(values.min())), max(high, float(values.max()))
        return digest.hexdigest(), (low, high)


# Rows [N, D] in memory, or images that are yet to be read.
Hypotheses = Tensor | Images
Rows = TypeVar("Rows", bound=Hypotheses)


def split(hypotheses: Hypotheses, multiple: int = 1) -> list[Any]:
    """`hypotheses` in parts that are small enough to score at once, of some `multiple` of rows. Images stay unread."""
    entries = math.prod(hypotheses.shape if isinstance(hypotheses, Images) else hypotheses.shape[1:])
    size = max(min(_CHUNK_ROWS, _CHUNK_ENTRIES // entries) // multiple, 1) * multiple
    return [hypotheses[first : first + size] for first in range(0, len(hypotheses), size)]


def loaded(hypotheses: Hypotheses) -> Tensor:
    return hypotheses.read() if isinstance(hypotheses, Images) else hypotheses


def as_rows(hypotheses: Hypotheses) -> Tensor:
    """[N, D], in float64."""
    return loaded(hypotheses).flatten(1).double()


def row_batches(hypotheses: Hypotheses, multiple: int = 1) -> Iterator[Tensor]:
    """The parts of `split`, each as rows."""
    return map(as_rows, split(hypotheses, multiple))


def open_images(
    path: Path,
    side: int | None = None,
    *,
    is_colour: bool = False,
    is_shallow: bool = False,
    ignores_tags: bool = False,
) -> Images | None:
    """The images in a folder or in a file of one array [N, ...]. None if `path` is anything else, such as a table.

    A folder's pictures are resized to `side` if it is given, and `is_colour` gives grey ones three channels.
    `is_shallow` and `ignores_tags` are as in `PictureFolder`.
    """
    if path.is_dir():
        return _folder_images(PictureFolder(path, side, is_shallow, ignores_tags), is_colour)
    return (
        array_images(read_array(path), str(path)) if path.suffix.lower() in ARRAY_SUFFIXES and path.is_file() else None
    )


def array_images(array: Any, source: str) -> Images | None:
    """The items of an array or a tensor [N, ...]. None unless it has three dimensions or more."""
    if getattr(array, "ndim", 0) < 3:
        return None
    # A masked value is then refused as a NaN is.
    array = array.astype(float).filled(np.nan) if np.ma.is_masked(array) else np.asarray(array)
    if array.dtype.kind not in "biuf" or not array.size:
        raise InputError(f"{source} must hold real numbers; it has {array.dtype} {list(array.shape)}")
    require_at_most(f"the number of values in one hypothesis of {source}", array[0].size, MOST_VALUES)
    return Images(array.__getitem__, torch.arange(len(array)), array.shape[1:], source)


def bundled_digits() -> Images:
    """scikit-learn's 1,797 digits of 1 × 8 × 8, scaled to [0, 1]."""
    try:
        from sklearn.datasets import load_digits
    except ImportError as error:
        raise InputError("the digits come with scikit-learn: pip install scikit-learn") from error
    bundle = load_digits()
    digits, classes = (bundle.images[:, None] / 16).astype(np.float32), torch.from_numpy(bundle.target)
    return Images(
        digits.__getitem__, torch.arange(len(digits)), digits.shape[1:], "scikit-learn's digits", classes=classes
    )


def _folder_images(folder: PictureFolder, is_colour: bool) -> Images:
    channels, *size = folder.scan()
    shape, classes = (3 if is_colour else channels, *size), folder.classes
    return Images(
        partial(folder.read, shape),
        torch.arange(len(folder.pages)),
        shape,
        str(folder.folder),
        folder.names,
        folder.remarks,
        None if classes is None else torch.from_numpy(classes),
    )


def some_of(points: Rows, most: int) -> Rows:
    """At most `most` of `points`, from all over, since a table may be sorted."""
    return cast(Rows, points[:: math.ceil(len(points) / most)])
