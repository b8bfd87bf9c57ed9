"""A study's folder, which is never shared with another study or with a user's files."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from vcc_lightning.errors import InputError
from vcc_lightning.files import FORMAT_VERSION, require_known_format, require_writable, shown_path, write_json

_STUDY_FILE = "study.json"
_LOCK_FILE = ".lock"


@contextmanager
def claimed_folder(out: Path, study: dict[str, Any]) -> Iterator[None]:
    """Make `out` the folder of `study`, unless it holds anything else, and keep other commands out of it."""
    require_free(out, study)
    if not (out / _STUDY_FILE).is_file():
        write_json({"format_version": FORMAT_VERSION, **study}, out / _STUDY_FILE)
    lock = FileLock(out / _LOCK_FILE)
    try:
        lock.acquire(blocking=False)
    except Timeout as error:
        raise InputError(
            f"another command is at work in {shown_path(out)}: wait for it, or choose another --out"
        ) from error
    try:
        yield
    finally:
        lock.release()


def require_free(out: Path, study: dict[str, Any]) -> None:
    """Refuse a folder that holds anything but `study`. Nothing is written."""
    require_writable(out)
    marker = out / _STUDY_FILE
    if not marker.is_file():
        # Hidden files are a file manager's, or what a killed write left.
        if out.is_dir() and any(not path.name.startswith(".") for path in out.iterdir()):
            raise InputError(f"{out} is not empty, and is not a study's folder: choose another --out")
        return
    try:
        found = dict(json.loads(marker.read_bytes()))
    except (OSError, ValueError, TypeError) as error:
        raise InputError(f"cannot read {marker}, so {out} is left alone: choose another --out") from error
    require_known_format(found.pop("format_version", None), marker)
    if found != study:
        held = ", ".join(f"{name} {value}" for name, value in found.items())
        raise InputError(f"{out} holds a different study ({held}): choose another --out")
