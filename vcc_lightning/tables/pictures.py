"""Reading a folder of pictures: finding its files, and turning each picture into upright values in [0, 1]."""

import os
import re
import warnings
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from itertools import groupby
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image, ImageOps

from vcc_lightning.errors import InputError, pluralize, require_at_most

SUFFIXES = (".png", ".jpg", ".jpeg", ".bmp", ".gif", ".tif", ".tiff", ".webp", ".pgm", ".ppm", ".pbm")
MOST_VALUES = 1_000_000
_MOST_CACHED_VALUES, _PAGES_AT_ONCE = 100_000_000, 256
_BITS, _PHOTOMETRIC, _ORIENTATION = 258, 262, 274  # tags of TIFF and EXIF


@dataclass
class PictureFolder:
    """The pictures in a folder and its subfolders. Each page of a file is one picture."""

    folder: Path
    side: int | None  # of the square that each picture is resized and cropped to
    is_shallow: bool = False  # whether to skip links to folders, broken links and later pages, as earlier releases did
    ignores_tags: bool = False  # whether a deep TIFF's bits and polarity are ignored, as earlier releases did
    pages: list[tuple[Path, int]] = field(default_factory=list)  # each picture's file, and its page there from 0
    left_out: Counter[str] = field(default_factory=Counter)  # how many things of each kind were passed over
    _cache: dict[int, np.ndarray] = field(default_factory=dict)

    def scan(self) -> tuple[int, int, int]:
        """Find and check all pictures. Returns their shape [C, H, W], which has 3 channels if any is in colour."""
        require_at_most("the number of pixels that data.image_size asks for", (self.side or 0) ** 2, MOST_VALUES // 3)
        for file in sorted(self._files(self.folder, ())):
            with _opened(file) as picture:
                # The further frames of a camera's JPEG are previews.
                count = 1 if picture.format == "MPO" or self.is_shallow else getattr(picture, "n_frames", 1)
            self.pages += [(file, page) for page in range(count)]
        if not self.pages:
            raise InputError(f"{self.folder} is a folder without images ({', '.join(SUFFIXES)})")
        channels, height, width = next(self._pixels([0])).shape
        for (file, _), pixels in zip(self.pages, self._pixels(range(len(self.pages))), strict=True):
            own = pixels.shape
            if own[1:] != (height, width):
                raise InputError(
                    f"{file} is {own[2]} × {own[1]} pixels, but {self.pages[0][0]} is {width} × {height}: "
                    "set data.image_size, which resizes them all"
                )
            channels = max(channels, own[0])
        return channels, height, width

    def read(self, shape: tuple[int, ...], positions: np.ndarray) -> np.ndarray:
        """The pictures at `positions`, [N, *shape]. A grey picture is repeated in each channel."""
        # In order, since a stack is slow to search backwards.
        distinct, places = np.unique(positions, return_inverse=True)
        return np.stack([np.broadcast_to(pixels, shape) for pixels in self._pixels(distinct.tolist())])[places]

    @property
    def names(self) -> list[str]:
        """Each picture's path within the folder. Later pages are numbered, as in `stack.tif:2`."""
        paths = (os.fsencode(file.relative_to(self.folder).as_posix()) for file, _ in self.pages)
        return [
            path.decode(errors="backslashreplace") + (f":{page + 1}" if page else "")
            for path, (_, page) in zip(paths, self.pages, strict=True)
        ]

    @property
    def classes(self) -> np.ndarray | None:
        """Each picture's subfolder as a number [N], if there are several subfolders."""
        folders, numbers = np.unique([str(file.parent) for file, _ in self.pages], return_inverse=True)
        return numbers if len(folders) > 1 else None

    @property
    def remarks(self) -> str:
        """Sentences on how the folder was read, each of which starts with a space."""
        stacks = [file for file, page in self.pages if page == 1]
        others = f" and {len(stacks) - 1:,} more" if stacks[1:] else ""
        left_out = " and ".join(pluralize(count, kind) for kind, count in self.left_out.items())
        remarks = [
            self.side and f"Resized them, and cropped their middle {self.side} × {self.side} pixels.",
            stacks and f"Took each page of {stacks[0]}{others} as an image.",
            left_out and f"Left out {left_out}.",
        ]
        return "".join(f" {remark}" for remark in remarks if remark)

    def _files(self, folder: Path, above: tuple[Path, ...]) -> Iterator[Path]:
        """The picture files under `folder`, through links too. `above` are the real folders that lead to it."""
        for path in folder.glob("[!.]*"):
            if self.is_shallow and path.is_symlink() and not path.is_file():
                self.left_out["link"] += 1
            elif not path.exists():
                raise InputError(f"{path} is a link to {path.readlink()}, which does not exist: mend or remove it")
            elif not path.is_dir():
                yield from [path] if path.suffix.lower() in SUFFIXES else []
                self.left_out += Counter({"other file": int(path.suffix.lower() not in SUFFIXES)})
            elif path.resolve() in (*above, folder.resolve()):
                self.left_out["circular link"] += 1
            elif _is_run(path):
                self.left_out["run folder"] += 1
            elif not os.access(path, os.R_OK | os.X_OK):
                raise InputError(f"cannot read the folder {path}: permission denied")
            else:
                yield from self._files(path, (*above, folder.resolve()))

    def _pixels(self, positions: Iterable[int]) -> Iterator[np.ndarray]:
        """The pictures [C, H, W] at rising `positions`. A file is opened once for up to `_PAGES_AT_ONCE` pages.

        Resized pictures and the pages of stacks are cached while they fit, since they are slow to get again.
        """
        for (file, _), own in groupby(positions, lambda at: (self.pages[at][0], at // _PAGES_AT_ONCE)):
            found = {at: self._cache.get(at) for at in own}
            if missing := [at for at, pixels in found.items() if pixels is None]:
                with _opened(file) as opened:
                    found |= {at: _read_page(opened, *self.pages[at], self.side, self.ignores_tags) for at in missing}
            for at, pixels in found.items():
                assert pixels is not None
                if (self.side or self.pages[at][1]) and len(self._cache) * pixels.size < _MOST_CACHED_VALUES:
                    self._cache[at] = pixels
                yield pixels


def _is_run(folder: Path) -> bool:
    """Whether a run or a sweep wrote `folder`. Its figures are not data."""
    markers = ("config.yaml", "hparams.yaml", "summary.json") if re.fullmatch(r"version_\d+", folder.name) else ()
    return any((folder / name).is_file() for name in (*markers, "study.json"))


@contextmanager
def _opened(file: Path) -> Iterator[Any]:
    try:
        # Given a path, Pillow maps an uncompressed TIFF to memory, and scrambles one that lies on its side.
        with file.open("rb") as stream, Image.open(stream) as picture, warnings.catch_warnings():
            # Pillow only warns where a TIFF's list of pages is cut off. Elsewhere a bad tag does the pixels no harm.
            warnings.filterwarnings(
                "error" if picture.format == "TIFF" else "ignore", ".*(Corrupt EXIF|Truncated File)"
            )
            yield picture
    except InputError:
        raise
    except Exception as error:  # Pillow fails on a damaged file in many ways.
        cause = "its format is not known" if isinstance(error, Image.UnidentifiedImageError) else error
        raise InputError(f"cannot read the image {file}: {cause}") from error


def _read_page(opened: Any, file: Path, page: int, side: int | None, ignores_tags: bool) -> np.ndarray:
    """A page of `file` as float32 [C, H, W]: upright, on white where it is transparent, and `side` pixels square."""
    if page:
        opened.seek(page)
    values = opened.width * opened.height * len(opened.getbands())
    if values > MOST_VALUES and not side:
        raise InputError(f"{file} has {values:,} values, and the limit is {MOST_VALUES:,}: set data.image_size")
    picture, tags = _upright(opened), {} if ignores_tags else getattr(opened, "tag_v2", {})
    # Pillow stretches the values of a deep PGM to 16 bits, and before version 10.3 calls those of a PNG 32-bit.
    is_deep = picture.mode.startswith("I;16") or (picture.mode == "I" and opened.format in ("PPM", "PNG"))
    if not is_deep and picture.mode in ("I", "F"):
        raise InputError(f"{file} has 32-bit pixels, whose range is unknown: save the images as one .npy array")
    white = 2 ** tags.get(_BITS, [16])[0] - 1 if is_deep else 255
    picture = (
        _from_deep(picture, white, tags.get(_PHOTOMETRIC) == 0)
        if is_deep
        else _from_8_bits(picture, opened.format == "GIF")
    )
    picture = ImageOps.fit(picture, (side, side), Image.Resampling.BILINEAR) if side else picture
    return np.atleast_3d(np.asarray(picture, np.float32) / white).transpose(2, 0, 1)


def _upright(opened: Image.Image) -> Image.Image:
    """A copy of the picture, turned as its EXIF data say. Other tags are dropped: Pillow fails on a bad one."""
    picture, exif = opened.copy(), Image.Exif()
    exif[_ORIENTATION] = turn if isinstance(turn := opened.getexif().get(_ORIENTATION), int) and turn <= 8 else 1
    picture.info = {name: own for name, own in picture.info.items() if name == "transparency"}
    picture.info["exif"] = exif.tobytes()
    ImageOps.exif_transpose(picture, in_place=True)
    return picture


def _from_deep(picture: Image.Image, white: int, is_white_zero: bool) -> Image.Image:
    """A grey picture of more than 8 bits as floats, from 0 for black to `white`. Pillow inverts only shallow ones."""
    values = np.asarray(picture, np.float32)
    is_clear = values == picture.info.get("transparency", -1)
    return Image.fromarray(np.where(is_clear, np.float32(white), white - values if is_white_zero else values))


def _from_8_bits(picture: Image.Image, is_gif: bool) -> Image.Image:
    """`picture` as grey or RGB. A picture with a palette is grey if it uses only greys."""
    is_grey = picture.mode in ("1", "L", "LA")
    has_palette = is_gif or picture.mode in ("P", "PA")
    if picture.has_transparency_data:
        picture = Image.alpha_composite(Image.new("RGBA", picture.size, "white"), picture.convert("RGBA"))
    if is_grey or (has_palette and not np.ptp(np.asarray(picture.convert("RGB")), axis=2).any()):
        return picture.convert("L")
    return picture.convert("RGB")
