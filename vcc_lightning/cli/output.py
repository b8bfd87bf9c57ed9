"""What the commands without a Trainer share: printing their warnings, and keeping their inputs safe."""

import sys
import warnings
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

from vcc_lightning._utils.files import require_replaceable, require_writable
from vcc_lightning._utils.terminal import echo
from vcc_lightning.errors import ResultWarning
from vcc_lightning.tables.reading import file_and_sheet


@contextmanager
def printed_warnings() -> Iterator[list[str]]:
    """Print the warnings of a block at its end. The list that it yields then holds their messages."""
    notes: list[str] = []
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", ResultWarning)
        yield notes
    notes += [str(warning.message) for warning in caught]
    for note in notes:
        echo(f"vcc: warning: {note}", sys.stderr)


def require_inputs_kept(out: Path, names: Iterable[str], inputs: Iterable[Path | str | None]) -> None:
    """Refuse `out` if it cannot be written, or if its files `names` would replace `inputs` or a stored run."""
    require_writable(out)
    files = (file_and_sheet(Path(source))[0] for source in inputs if source)
    require_replaceable([out / name for name in names], files)
