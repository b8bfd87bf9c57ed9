"""Keeping what a user cannot act on out of a run's output."""

import logging
import threading
import warnings
from collections.abc import Iterator
from contextlib import contextmanager

# Batches are drawn in memory from (seed, step), and logged values are pooled already.
_IDLE_WARNINGS = (
    ".*does not have many workers",
    ".*resuming from a checkpoint that ended before the epoch ended",
    r"(?s).*(instantiate_classes|add_instantiator|skip_none).* was deprecated",
    r"(?s).*only one JsonargparseDeprecationWarning",
    # Under version 5, which pyproject.toml rules out, a new class_path would lose the depth and width set before it.
    r"(?s).*Changing class_path from .* kept init_args",
    ".*is smaller than the logging interval",
    ".*It is recommended to use `self.log.*sync_dist=True",
    # Older versions of torch lack its successor.
    "`broadcast_buffers` is deprecated",
    r".*isinstance\(treespec, LeafSpec\)",
)


@contextmanager
def quiet_lightning() -> Iterator[None]:
    """Keep Lightning's banners and tips out of the run's output. Its other warnings still show."""
    loggers = [logging.getLogger(name) for name in ("lightning.pytorch", "lightning.fabric")]
    levels = [logger.level for logger in loggers]
    report = threading.excepthook
    # TensorBoard's writer prints a traceback from its thread, and raises the same error in ours.
    threading.excepthook = lambda failure: None if _is_tensorboards(failure) else report(failure)
    try:
        with warnings.catch_warnings():
            for logger in loggers:
                logger.setLevel(logging.WARNING)
            for message in _IDLE_WARNINGS:
                warnings.filterwarnings("ignore", message)
            yield
    finally:
        threading.excepthook = report
        for logger, level in zip(loggers, levels, strict=True):
            logger.setLevel(level)


def _is_tensorboards(failure: threading.ExceptHookArgs) -> bool:
    return issubclass(failure.exc_type, OSError) and type(failure.thread).__module__.startswith("tensorboard.")
