"""Atomic writes, the version of the stored formats, and the presets that ship with the package."""

import hashlib
import json
import os
import re
import sys
import warnings
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any, BinaryIO

from vcc_lightning.errors import InputError, RunError

if TYPE_CHECKING:
    from matplotlib.figure import Figure

# Of config.yaml and the JSON files. A new key may be added, and any other change needs a migration.
FORMAT_VERSION = 1
_STORED_FILES = re.compile(
    r"config\.yaml|(summary|finished|study)\.json|(table|members|language|perturbation|runs|cells)\.csv"
    r"|table\.npy|(exact_)?(teacher|learner)_plan\.csv|(code|plans|perturbation)\.png|output\.txt|report\.html|events\.out\..*",
    re.IGNORECASE,
)
_SWEEPS, _RECORD_FILE = "sweeps/", ".vcc_outputs.json"
# A local file, or the URL of one on a file system that fsspec knows.
Target = Path | str


def require_known_format(version: Any, path: Path | str, newest: int = FORMAT_VERSION) -> None:
    """Refuse the file at `path` if its format `version` is newer than this release can read."""
    if version not in range(1, newest + 1):
        raise InputError(
            f"{path} has format_version {version}, and this release reads up to {newest}: "
            "if a newer one wrote it, upgrade vcc_lightning"
        )


def require_writable(out: Path) -> None:
    """Refuse an --out folder that cannot be made or written."""
    nearest = next(folder for folder in (out, *out.absolute().parents) if folder.exists())
    if not nearest.is_dir() or not os.access(nearest, os.W_OK):
        raise InputError(f"--out must be a folder that can be written, and {nearest} is not")


def require_replaceable(targets: Iterable[Path], inputs: Iterable[Path | str | None]) -> None:
    """Refuse to write any of `targets` that is a folder, one of the command's `inputs`, or a stored file of a run."""
    sources = [Path(source).expanduser() for source in inputs if source]
    for target in targets:
        if target.is_dir():
            raise InputError(f"{target} is a folder, where a file is to be written: choose another --out")
        for source in sources:
            if target.exists() and source.exists() and target.samefile(source):
                raise InputError(f"{target} would replace the input {source}: choose another --out")
        file = target.resolve()
        run = file.parent.parent if file.parent.name == "checkpoints" else file.parent
        is_run = any((run / name).is_file() for name in ("summary.json", "checkpoints/last.ckpt", "study.json"))
        if file.suffix.lower() == ".ckpt" or (is_run and _STORED_FILES.fullmatch(file.name)):
            raise InputError(f"{target} would replace a file that a run has stored: choose another --out")


def require_own_files(out: Path, names: Iterable[str], inputs: Iterable[Path | str | None]) -> None:
    """Refuse to write the files `names` in the folder `out`, if one of them is there and is not an earlier result."""
    require_writable(out)
    targets = [out / name for name in names]
    require_replaceable(targets, inputs)
    for target in targets:
        if target.exists() and not _is_recorded(target):
            raise InputError(
                f"{target} would be replaced, and vcc has no record of writing it as it is: move it, or choose "
                "another --out"
            )


@contextmanager
def recorded_files(out: Path, names: Iterable[str], stale: Iterable[str] = ()) -> Iterator[None]:
    """Record the files `names` that the block writes in `out`, so that a later command may replace them.

    Earlier results among `stale` are removed, since they would pass for part of the new one.
    """
    for path in filter(_is_recorded, (out / name for name in stale)):
        path.unlink()
    try:
        yield
    finally:
        if written := {name: _checksum(out / name) for name in names if (out / name).is_file()}:
            write_json(_record_of(out) | written, out / _RECORD_FILE)


def _record_of(folder: Path) -> dict[str, Any]:
    with suppress(OSError, ValueError, TypeError):
        return dict(json.loads((folder / _RECORD_FILE).read_bytes()))
    return {}


def _is_recorded(path: Path) -> bool:
    return path.is_file() and _record_of(path.parent).get(path.name) == _checksum(path)


def _checksum(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


@contextmanager
def locked(folder: Path, advice: str) -> Iterator[None]:
    """Keep other commands out of `folder`. The system frees the lock when its process ends, however that happens."""
    # It would slow the start of every command.
    from filelock import FileLock, Timeout

    lock = FileLock(folder / ".lock")
    try:
        lock.acquire(blocking=False)
    except Timeout as error:
        raise InputError(f"another command is at work in {display_path(folder)}: {advice}") from error
    except OSError as error:
        raise RunError(f"cannot write in {folder}: {error.strerror or error}") from error
    except NotImplementedError:
        print(f"vcc: warning: {folder} is on a file system without locks, so use it for one command", file=sys.stderr)
    try:
        yield
    finally:
        lock.release()


def display_path(path: Path) -> str:
    """`path` relative to the working directory if it lies inside it, and otherwise as it is."""
    return os.path.relpath(path) if path.resolve().is_relative_to(Path.cwd()) else str(path)


def is_url(path: object) -> bool:
    return "://" in str(path)


@contextmanager
def atomic_write(target: Target) -> Iterator[BinaryIO]:
    """Write beside `target` and rename, so that a failed write leaves the previous file whole."""
    if is_url(target):
        # It would slow the start of every command.
        import fsspec

        file_system, name = fsspec.url_to_fs(target)
        file_system.makedirs(name.rpartition("/")[0], exist_ok=True)
        with file_system.transaction, file_system.open(name, "wb") as file:
            yield file
        return
    path = Path(target)
    partial = path.with_name(f".{path.name}.partial")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with partial.open("wb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    except OSError as error:
        raise RunError(f"cannot write {path}: {error.strerror or error}") from error
    finally:
        with suppress(OSError):
            partial.unlink()


def write_json(values: dict[str, Any], path: Target) -> None:
    with atomic_write(path) as file:
        file.write(json.dumps(values, indent=2, allow_nan=False).encode() + b"\n")


def preset_files() -> dict[str, Path]:
    """The YAML file of each preset of `vcc fit`, by name."""
    return {name: path for name, path in _shipped_files().items() if not name.startswith(_SWEEPS)}


def sweep_files() -> dict[str, Path]:
    """The YAML file of each shipped sweep, by name."""
    return {name.removeprefix(_SWEEPS): path for name, path in _shipped_files().items() if name.startswith(_SWEEPS)}


def _shipped_files() -> dict[str, Path]:
    package = Path(__file__).parents[1]
    # A wheel has them inside the package, and a checkout beside it.
    root = package / "configs" if (package / "configs").is_dir() else package.parent / "configs"
    found = {path.relative_to(root).with_suffix("").as_posix(): path for path in root.rglob("*.yaml")}
    return {name: found[name] for name in sorted(found, key=lambda name: ("/" in name, name))}


def save_png(figure: "Figure", path: Target) -> None:
    """Write `figure` atomically. If the font lacks some letters, warn once and not for each of them."""
    with warnings.catch_warnings(record=True) as caught, atomic_write(path) as file:
        warnings.simplefilter("always")
        figure.savefig(file, format="png")
    if any("Glyph" in str(warning.message) for warning in caught):
        print(
            f"vcc: warning: Matplotlib's font lacks some of the labels' letters in {Path(path).name}", file=sys.stderr
        )
