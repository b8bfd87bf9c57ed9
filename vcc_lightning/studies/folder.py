"""A study's folder, which is never shared with another study or with a user's files."""

import json
from pathlib import Path
from typing import Any

from vcc_lightning.errors import InputError
from vcc_lightning.files import FORMAT_VERSION, require_known_format, require_writable, write_json

_STUDY_FILE = "study.json"


def claim_folder(out: Path, study: dict[str, Any]) -> None:
    """Make `out` the folder of `study`, unless it holds anything else."""
    require_writable(out)
    marker = out / _STUDY_FILE
    if not marker.is_file():
        # Hidden files are a file manager's, or what a killed write left.
        if out.is_dir() and any(not path.name.startswith(".") for path in out.iterdir()):
            raise InputError(f"{out} is not empty, and is not a study's folder: choose another --out")
        write_json({"format_version": FORMAT_VERSION, **study}, marker)
        return
    try:
        found = dict(json.loads(marker.read_bytes()))
    except (OSError, ValueError, TypeError) as error:
        raise InputError(f"cannot read {marker}, so {out} is left alone: choose another --out") from error
    require_known_format(found.pop("format_version", None), marker)
    if found != study:
        held = ", ".join(f"{name} {value}" for name, value in found.items())
        raise InputError(f"{out} holds a different study ({held}): choose another --out")
