"""Output for a terminal or a log file: wrapped prose, aligned tables and progress."""

import io
import logging
import os
import shutil
import sys
import textwrap
import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import IO, Any, Self

from rich.console import Console
from rich.progress import BarColumn, Progress, ProgressColumn, TextColumn
from rich.table import Column, Table
from rich.text import Text

from vcc_lightning.errors import printable


def echo(text: str, file: IO[str] | None = None) -> None:
    """Print `text` without control characters. Letters that the console lacks are spelt out as escapes."""
    file = file or sys.stdout
    encoding = getattr(file, "encoding", None) or "utf-8"
    print(printable(text).encode(encoding, "backslashreplace").decode(encoding), file=file, flush=True)


class PatientOutput:
    """Stands in for standard output or error, and lets the work go on if writing to it fails.

    A reader such as `head` may leave early. Any other failure is kept in `error`.
    """

    def __init__(self, stream: IO[str]) -> None:
        self._stream = stream
        self.error: OSError | None = None

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)

    def write(self, text: str) -> int:
        with self._surviving():
            self._stream.write(text)
        return len(text)

    def flush(self) -> None:
        with self._surviving():
            self._stream.flush()

    @contextmanager
    def _surviving(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            self.error = None if isinstance(error, BrokenPipeError) else error
            # Later output, and the flush at exit, then go nowhere.
            os.dup2(os.open(os.devnull, os.O_WRONLY), self._stream.fileno())


def wrap_text(text: str, indent: int = 0) -> str:
    """Break lines between words to fit the terminal, indenting what follows a break. A pipe gets whole lines."""
    if not (sys.stdout and sys.stdout.isatty()):
        return text
    wrapper = textwrap.TextWrapper(
        shutil.get_terminal_size().columns,
        subsequent_indent=" " * indent,
        break_long_words=False,
        break_on_hyphens=False,
    )
    return "\n".join(map(wrapper.fill, text.split("\n")))


def format_table(rows: Sequence[Sequence[str]], *, left_columns: int = 1) -> str:
    """Align `rows` of text. The first `left_columns` are flush left, and the others flush right."""
    count = max(map(len, rows))
    columns = (Column(justify="left" if position < left_columns else "right") for position in range(count))
    table = Table.grid(*columns, padding=(0, 2))
    for row in rows:
        table.add_row(*map(Text, row))
    output = io.StringIO()
    # A table that is wider than the terminal is better whole than folded.
    Console(file=output, width=10_000, color_system=None, force_jupyter=False).print(table)
    return "\n".join(line.rstrip() for line in output.getvalue().splitlines())


def format_duration(seconds: float) -> str:
    """A time in seconds, minutes or hours, as in `7 min`."""
    if seconds < 90:
        return f"{max(seconds, 1):.0f} s"
    return f"{seconds / 60:.0f} min" if seconds < 5400 else f"{seconds / 3600:.1f} h"


class ProgressDisplay:
    """A bar with a line of text if `file` is a terminal, and otherwise plain lines.

    Args:
        file: Where to show it.
        columns: More of rich's columns, after the text.
        transient: Whether the bar is erased at the end.
    """

    def __init__(self, file: IO[str], *columns: ProgressColumn, transient: bool = True) -> None:
        console = Console(file=file, force_jupyter=False)
        self.is_terminal, self._file = console.is_terminal, file
        self._bar = Progress(
            BarColumn(20),
            TextColumn("{task.description}", markup=False),
            *columns,
            console=console,
            transient=transient,
            redirect_stdout=file is sys.stdout,
        )
        self._task = self._bar.add_task("", total=None)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: Any) -> None:
        self.close()

    def update(self, text: str, fraction: float | None = None, *, log: bool = False) -> None:
        """Show `text` and the `fraction` done, if it is known. Outside a terminal, print the text only if `log`."""
        if self.is_terminal:
            self._bar.update(
                self._task, description=printable(text), completed=fraction, total=None if fraction is None else 1
            )
            self._bar.start()
        elif log:
            echo(text, self._file)

    def close(self) -> None:
        if self._bar.live.is_started:
            self._bar.stop()


@contextmanager
def log_progress(
    activity: str, logger_name: str = "vcc_lightning.exact", *, delay: float = 2.0, interval: float = 5.0
) -> Iterator[None]:
    """Show on standard error that work goes on, with the newest debug message of a logger.

    Args:
        activity: What is being done, such as "solving".
        logger_name: The logger whose messages describe the progress.
        delay: The seconds before anything is shown, so that quick work stays silent.
        interval: The seconds between two lines outside a terminal.
    """
    latest, finished, started = _LatestMessage(), threading.Event(), time.monotonic()

    def show() -> None:
        with ProgressDisplay(sys.stderr) as display:
            wait = delay
            while not finished.wait(wait):
                display.update(f"{activity}, {time.monotonic() - started:.0f} s{latest.text()}", log=True)
                wait = 0.2 if display.is_terminal else interval

    logger, thread = logging.getLogger(logger_name), threading.Thread(target=show, daemon=True)
    level, propagate = logger.level, logger.propagate
    logger.setLevel(logging.DEBUG)
    logger.addHandler(latest)
    logger.propagate = False
    thread.start()
    try:
        yield
    finally:
        finished.set()
        thread.join()
        logger.removeHandler(latest)
        logger.setLevel(level)
        logger.propagate = propagate


class _LatestMessage(logging.Handler):
    """Keeps the newest record of each module."""

    def __init__(self) -> None:
        super().__init__()
        self.records: dict[str, logging.LogRecord] = {}

    def emit(self, record: logging.LogRecord) -> None:
        self.records[record.name] = record

    def text(self) -> str:
        # The Newton steps inside a round say little once there are rounds to count.
        records = sorted(self.records.copy().values(), key=lambda record: record.module == "sinkhorn")
        return f": {records[0].getMessage()}" if records else ""
