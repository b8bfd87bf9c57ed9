"""What the commands that print a result share."""

import sys
import warnings
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

from vcc_lightning.errors import InputError, ResultWarning
from vcc_lightning.files import require_writable


@contextmanager
def printed_warnings() -> Iterator[list[str]]:
    """Afterwards, the list holds their messages."""
    notes: list[str] = []
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", ResultWarning)
        yield notes
    notes += [str(warning.message) for warning in caught]
    for note in notes:
        print(f"vcc: warning: {note}", file=sys.stderr)


def require_safe(out: Path, names: Iterable[str], inputs: Iterable[Path | str | None]) -> None:
    """The files `names` can be written in `out`, and none of them is an input."""
    require_writable(out)
    targets = {(out / name).resolve() for name in names}
    for source in filter(None, inputs):
        if Path(source).expanduser().resolve() in targets:
            raise InputError(f"--out {out} would replace the input {source}: choose another folder")
