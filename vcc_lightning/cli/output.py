"""What the commands without a Trainer share: printing their results and warnings, and keeping their inputs safe."""

import sys
import warnings
from argparse import Namespace
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

from vcc_lightning._utils.files import require_own_files
from vcc_lightning._utils.terminal import echo, wrap_text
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
    """Refuse `out` if its files `names` would replace `inputs`, or anything else but an earlier command's results."""
    require_own_files(out, names, [file_and_sheet(Path(source))[0] for source in inputs if source])


def stale_files(out: Path, names: Iterable[str], inputs: Iterable[Path | str | None]) -> list[str]:
    """Those of the files `names` in `out` that are not among the command's `inputs`."""
    kept = {file_and_sheet(Path(source))[0].resolve() for source in inputs if source}
    return [name for name in names if (out / name).resolve() not in kept]


def print_result(pieces: Iterable[str], remarks: list[str], flags: Namespace) -> None:
    """Print `pieces` after the `remarks`, or with --out before the last one. Beside JSON, remarks go to stderr."""
    file, before = sys.stderr if flags.json else sys.stdout, len(remarks) - bool(flags.out)
    for remark in remarks[:before]:
        echo(wrap_text(remark), file)
    for piece in pieces:
        print(piece, end="")
    for remark in remarks[before:]:
        echo(remark, file)
