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
from PIL import Image, ImageOps
from torch import Tensor

from vcc_lightning.errors import InputError, pluralize, require_at_most

_SUFFIXES = (".png", ".jpg", ".jpeg", ".bmp", ".gif", ".tif", ".tiff", ".webp", ".pgm", ".ppm", ".pbm")
_MOST_VALUES = 1_000_000
_CHUNK_ROWS, _CHUNK_ENTRIES = 5_000, 2_000_000
_UNREADABLE = (OSError, SyntaxError, ValueError, Image.DecompressionBombError)


@dataclass(frozen=True)
class Images:
    """Some of a source's hypotheses. Indexing picks fewer, and only `read` loads them."""

    load: Callable[[np.ndarray], np.ndarray]  # from positions in the source
    positions: Tensor
    shape: tuple[int, ...]  # of one
    source: str
    names: list[str] | None = None  # of the source's files
    left_out: int = 0  # files of other kinds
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
        others = f" Left out {pluralize(self.left_out, 'other file')}." if self.left_out else ""
        return f"Read {pluralize(len(self), 'image')} of {' × '.join(map(str, self.shape))} from {self.source}.{others}"

    def scan(self) -> tuple[str, tuple[float, float]]:
        """Read them all once. Returns their checksum, and their lowest and highest value."""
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


def open_images(path: Path, side: int | None = None) -> Images | None:
    """The images in a folder or in an .npy array [N, ...]. None if `path` is anything else, such as a table."""
    if path.is_dir():
        return _folder(path)
    try:
        array = np.lib.format.open_memmap(path, "r") if path.suffix.lower() == ".npy" else None
    except (OSError, EOFError, ValueError):
        # The reader of tables names the cause.
        return None
    return array_images(array, str(path))


def array_images(array: Any, source: str) -> Images | None:
    """The items of an array or a tensor [N, ...]. None unless it has three dimensions or more."""
    if getattr(array, "ndim", 0) < 3:
        return None
    # A masked value is then refused as a NaN is.
    array = array.astype(float).filled(np.nan) if np.ma.is_masked(array) else np.asarray(array)
    if array.dtype.kind not in "biuf" or not array.size:
        raise InputError(f"{source} must hold real numbers; it has {array.dtype} {list(array.shape)}")
    require_at_most(f"the number of values in one hypothesis of {source}", array[0].size, _MOST_VALUES)
    return Images(array.__getitem__, torch.arange(len(array)), array.shape[1:], source)


def bundled_digits() -> Images:
    """scikit-learn's 1,797 digits of 1 × 8 × 8, scaled to [0, 1]."""
    try:
        from sklearn.datasets import load_digits
    except ImportError as error:
        raise InputError("the digits come with scikit-learn: pip install 'vcc_lightning[digits]'") from error
    bundle = load_digits()
    digits, classes = (bundle.images[:, None] / 16).astype(np.float32), torch.from_numpy(bundle.target)
    return Images(
        digits.__getitem__, torch.arange(len(digits)), digits.shape[1:], "scikit-learn's digits", classes=classes
    )


def _folder(folder: Path) -> Images:
    found = (path for path in sorted(folder.rglob("*")) if path.is_file())
    visible = [path for path in found if not any(part.startswith(".") for part in path.relative_to(folder).parts)]
    files = [path for path in visible if path.suffix.lower() in _SUFFIXES]
    if not files:
        raise InputError(f"{folder} is a folder without images ({', '.join(_SUFFIXES)})")
    channels, size = 1, None
    for file in files:
        picture = _picture(file)
        size = size or picture.size
        if picture.size != size:
            raise InputError(
                f"{file} is {picture.width} × {picture.height} pixels, but {files[0]} is {size[0]} × {size[1]}: "
                "resize them all to one size"
            )
        channels = max(channels, 1 if Image.getmodebase(picture.mode) == "L" else 3)
    shape = (channels, picture.height, picture.width)
    names, others = [file.relative_to(folder).as_posix() for file in files], len(visible) - len(files)
    return Images(partial(_read, files, channels), torch.arange(len(files)), shape, str(folder), names, others)


def _picture(file: Path) -> Image.Image:
    """The image in `file`, upright, and on white where it is transparent."""
    try:
        with Image.open(file) as opened:
            values = opened.width * opened.height * len(opened.getbands())
            picture = ImageOps.exif_transpose(opened) if values <= _MOST_VALUES else None
    except _UNREADABLE as error:
        raise InputError(f"cannot read the image {file}: {error}") from error
    if picture is None:
        raise InputError(f"{file} has {values:,} values, and the limit is {_MOST_VALUES:,}: make the images smaller")
    if picture.mode in ("I", "F"):
        raise InputError(f"{file} has 32-bit pixels, whose range is unknown: save the images as one .npy array")
    if picture.has_transparency_data:
        white = Image.new("RGBA", picture.size, "white")
        return Image.alpha_composite(white, picture.convert("RGBA")).convert(
            "L" if picture.mode in ("L", "LA") else "RGB"
        )
    return picture


def _read(files: list[Path], channels: int, positions: np.ndarray) -> np.ndarray:
    """The images at `positions`, [N, C, H, W], with values in [0, 1]."""
    images = []
    for position in positions:
        picture = _picture(files[position])
        if picture.mode.startswith("I;16"):
            images.append(np.repeat(np.asarray(picture, np.float32)[None] / 65535, channels, 0))
        else:
            pixels = np.asarray(picture.convert("L" if channels == 1 else "RGB"), np.float32) / 255
            images.append(np.atleast_3d(pixels).transpose(2, 0, 1))
    return np.stack(images)


def some_of(points: Rows, most: int) -> Rows:
    """At most `most` of `points`, from all over, since a table may be sorted."""
    return cast(Rows, points[:: math.ceil(len(points) / most)])
