"""Starting and joining a run's processes, and leaving none behind."""

import atexit
import os
import signal
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache, partial
from typing import Any, cast

import torch.distributed as dist
from lightning.pytorch import Trainer

from vcc_lightning.callbacks.stopping import handling
from vcc_lightning.errors import InputError, RunError
from vcc_lightning.ranks import Ranks, disband
from vcc_lightning.runs.configs import differing

PARENT_VARIABLE = "VCC_PARENT_PROCESS"
_WATCH_SECONDS = 0.5


def starts_processes(trainer: Trainer) -> bool:
    """Whether the other ranks are this process's to start, and not torchrun's or SLURM's."""
    return trainer.world_size > 1 and not cast(Any, trainer.strategy).cluster_environment.creates_processes_externally


@cache
def follow_parent() -> bool:
    """If vcc started this process, end when the parent does, and say so. A rank would wait half an hour for it."""
    parent = os.environ.pop(PARENT_VARIABLE, None)
    if parent and os.name == "posix":
        threading.Thread(target=_exit_without, args=(int(parent),), daemon=True).start()
    return parent is not None


@contextmanager
def joined(trainer: Trainer, ranks: Ranks, settings: dict[str, Any]) -> Iterator[None]:
    """Meet the other ranks, which must have the same `settings`, keyed by flag."""
    if ranks.size == 1:
        yield
        return
    ranks.say(f"Waiting for {ranks.size} processes to start…")
    _meet(trainer, settings["seed_everything"])
    try:
        with _noticing_lost_ranks():
            ranks.by_first(partial(_require_same, ranks.gathered(settings)))
            yield
    except (InputError, RunError, KeyboardInterrupt):
        if trainer.local_rank > 0 and follow_parent():
            # The parent reports it. Lightning would kill the parent if a child failed.
            sys.exit(0)
        raise


def _meet(trainer: Trainer, seed: int) -> None:
    """Lightning does this when it starts to fit, but the ranks need to agree on their folder before."""
    if starts_processes(trainer):
        os.environ[PARENT_VARIABLE] = str(os.getpid())
        # The children repeat this command line, and must not draw seeds of their own.
        sys.argv.append(f"--seed_everything={seed}")
    if not dist.is_initialized():
        atexit.register(disband)
    # Python's own handler would not run until the wait was over.
    with handling([signal.SIGINT], signal.SIG_DFL):
        cast(Any, trainer.strategy.launcher).launch(trainer.strategy.setup_environment, trainer=trainer)
    os.environ.pop(PARENT_VARIABLE, None)


def _require_same(everyone: list[dict[str, Any]]) -> None:
    first, *others = everyone
    for rank, own in enumerate(others, 1):
        if keys := differing(first, own):
            key = keys[0]
            raise InputError(f"the processes differ in {key}: rank 0 has {first.get(key)}, rank {rank} {own.get(key)}")


@contextmanager
def _noticing_lost_ranks() -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        # Gloo's errors have no class of their own.
        if isinstance(error, dist.DistError) or (type(error) is RuntimeError and "gloo" in str(error)):
            cause = str(error).strip().splitlines()[0].rpartition("] ")[2].partition(". ")[0]
            raise RunError(f"lost contact with another process of the run: {cause}") from error
        raise


def _exit_without(parent: int) -> None:
    while os.getppid() == parent:
        time.sleep(_WATCH_SECONDS)
    os._exit(1)
