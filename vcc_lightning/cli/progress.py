"""A sign of life, on standard error, from work that takes more than a moment."""

import logging
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager

_QUIET_SECONDS = 2.0
_LOG_SECONDS = 5.0
_TERMINAL_SECONDS = 0.2


class _Latest(logging.Handler):
    """The newest message from each part of the solver."""

    def __init__(self) -> None:
        super().__init__()
        self.records: dict[str, logging.LogRecord] = {}

    def emit(self, record: logging.LogRecord) -> None:
        self.records[record.name] = record

    def text(self) -> str:
        # A round's inner steps say little once there are rounds to count.
        records = sorted(self.records.copy().values(), key=lambda record: record.module == "ascent")
        return f": {records[0].getMessage()}" if records else ""


@contextmanager
def progress(doing: str, source: str = "vcc_lightning.exact") -> Iterator[None]:
    """In a terminal, one line that is kept up to date and then erased. Elsewhere, a line now and then.

    It shows the latest message of the logger `source`.
    """
    latest, finished, started = _Latest(), threading.Event(), time.monotonic()
    in_terminal = sys.stderr.isatty()

    def show() -> None:
        wait = _QUIET_SECONDS
        while not finished.wait(wait):
            line = f"{doing}, {time.monotonic() - started:.0f} s{latest.text()}"
            print(f"\r{line}\x1b[K" if in_terminal else f"{line}\n", end="", file=sys.stderr, flush=True)
            wait = _TERMINAL_SECONDS if in_terminal else _LOG_SECONDS
        if wait == _TERMINAL_SECONDS:
            print("\r\x1b[K", end="", file=sys.stderr, flush=True)

    logger, thread = logging.getLogger(source), threading.Thread(target=show, daemon=True)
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
