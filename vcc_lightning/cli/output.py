"""What the commands without a Trainer share: printing their results and warnings, and keeping their inputs safe."""

import sys
import warnings
from argparse import Namespace
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

from vcc_lightning._utils.files import require_replaceable, require_writable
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
    """Refuse `out` if it cannot be written, or if its files `names` would replace `inputs` or a stored run."""
    require_writable(out)
    files = (file_and_sheet(Path(source))[0] for source in inputs if source)
    require_replaceable([out / name for name in names], files)


def remove_stale(out: Path, names: Iterable[str], inputs: Iterable[Path | str | None], *, written_with: str) -> None:
    """Remove the files `names` that an earlier command left in `out`, which shows in its file `written_with`.

    They would pass for part of the new result. The command's own `inputs` stay.
    """
    kept = [file_and_sheet(Path(source))[0] for source in inputs if source]
    for path in [out / name for name in names if (out / written_with).is_file()]:
        if path.is_file() and not any(path.samefile(file) for file in kept if file.exists()):
            path.unlink()


def print_result(pieces: Iterable[str], remarks: list[str], flags: Namespace) -> None:
    """Print `pieces` after the `remarks`, or with --out before the last one. Beside JSON, remarks go to stderr."""
    file, before = sys.stderr if flags.json else sys.stdout, len(remarks) - bool(flags.out)
    for remark in remarks[:before]:
        echo(wrap_text(remark), file)
    for piece in pieces:
        print(piece, end="")
    for remark in remarks[before:]:
        echo(remark, file)
