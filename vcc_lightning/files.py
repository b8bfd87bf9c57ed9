"""Writing a file whole or not at all, and the version of the stored formats."""

import hashlib
import json
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np

from vcc_lightning.errors import InputError, RunError

# Of config.yaml and the JSON files. A new key may be added, and any other change needs a migration.
FORMAT_VERSION = 1


def require_known_format(version: Any, path: Path | str, newest: int = FORMAT_VERSION) -> None:
    if version not in range(1, newest + 1):
        raise InputError(
            f"{path} has format_version {version}, and this release reads up to {newest}: "
            "if a newer one wrote it, upgrade vcc_lightning"
        )


def require_writable(out: Path) -> None:
    nearest = next(folder for folder in (out, *out.absolute().parents) if folder.exists())
    if not nearest.is_dir() or not os.access(nearest, os.W_OK):
        raise InputError(f"--out must be a folder that can be written, and {nearest} is not")


def shown_path(path: Path) -> str:
    return os.path.relpath(path) if path.resolve().is_relative_to(Path.cwd()) else str(path)


def fingerprint(values: np.ndarray) -> str:
    """Stored with a run, to tell later whether a table's numbers have changed."""
    return hashlib.blake2b(np.ascontiguousarray(values).data, digest_size=16).hexdigest()


@contextmanager
def replacing(path: Path) -> Iterator[BinaryIO]:
    """Write beside `path` and rename, so that a failed write leaves the previous file whole."""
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


def write_json(values: dict[str, Any], path: Path) -> None:
    with replacing(path) as file:
        file.write(json.dumps(values, indent=2, allow_nan=False).encode() + b"\n")
