"""Processes that each take one job after another, so that only their first pays for the imports.

The standard library's pools hang, or fail every job, when one process dies. Here that costs its own job alone.
"""

import multiprocessing
import os
import signal
import threading
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from multiprocessing.connection import Connection, wait
from typing import Any, NamedTuple, Self, TypeVar

import torch

from vcc_lightning.callbacks.stopping import handling
from vcc_lightning.errors import InputError, RunError

Item = TypeVar("Item")
_VISIBLE_GPUS = "CUDA_VISIBLE_DEVICES"
# A forked copy of a process that has used threads or a GPU may hang.
_PROCESSES: Any = multiprocessing.get_context("spawn")


class Failure(NamedTuple):
    cause: str


class Place(NamedTuple):
    """A worker's share of the machine."""

    threads: int
    gpu: str | None  # the only one that it sees


def places(count: int | None, *, with_gpus: bool) -> list[Place]:
    """`count` shares. By default there is one for each GPU, or else for each core."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    gpus: list[Any] = [str(index) for index in range(torch.cuda.device_count() if with_gpus else 0)]
    if visible := os.environ.get(_VISIBLE_GPUS):
        gpus = visible.split(",")[: len(gpus)]
    count, gpus = count or len(gpus) or cores, gpus or [None]
    return [Place(max(1, cores // count), gpus[index % len(gpus)]) for index in range(count)]


class Workers:
    """A process starts when its place first has work."""

    def __init__(self, places: Sequence[Place]) -> None:
        self._workers, self.is_stopping = [_Worker(place) for place in places], False

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: Any) -> None:
        for worker in self._workers:
            worker.end()

    def __len__(self) -> int:
        return len(self._workers)

    def map(self, function: Callable[[Item], Any], items: Sequence[Item]) -> Iterator[tuple[Item, Any]]:
        """Each item with its result or its Failure, as they end. What fails after `stop` is left out."""
        waiting, idle = deque(items), deque(self._workers)
        busy: dict[Any, tuple[_Worker, Item]] = {}
        while True:
            while waiting and idle and not self.is_stopping:
                worker, item = idle.popleft(), waiting.popleft()
                busy[worker.give(function, item)] = worker, item
            if not busy:
                return
            for connection in wait(list(busy)):
                worker, item = busy.pop(connection)
                result = worker.take()
                idle.append(worker)
                if not (self.is_stopping and isinstance(result, Failure)):
                    yield item, result

    def stop(self, *_: Any) -> None:
        """Hand out no more, and ask the runs to save and end. A signal handler may call it."""
        self.is_stopping = True
        for worker in self._workers:
            if worker.process:
                worker.process.terminate()


class _Worker:
    def __init__(self, place: Place) -> None:
        self._place = place
        self.process: Any = None

    def give(self, function: Callable[[Any], Any], item: Any) -> Connection:
        if not (self.process and self.process.is_alive()):
            self._connection, theirs = _PROCESSES.Pipe()
            process = _PROCESSES.Process(target=_serve, args=(theirs, self._place.threads))
            # It inherits this, so that Ctrl-C during its imports prints no traceback.
            with handling([signal.SIGINT], signal.SIG_IGN), _showing_only(self._place.gpu), theirs:
                process.start()
            self.process = process
        # If it has just died, `take` says so.
        with suppress(OSError):
            self._connection.send((function, item))
        return self._connection

    def take(self) -> Any:
        try:
            return self._connection.recv()
        except (EOFError, OSError):
            self.process.join()
        if (status := self.process.exitcode) >= 0:
            return Failure(f"its process ended with status {status}")
        hint = ", as when memory runs out: try fewer --workers" if -status == signal.SIGKILL else ""
        return Failure(f"its process was ended by {signal.Signals(-status).name}{hint}")

    def end(self) -> None:
        if self.process:
            self.process.kill()
            self.process.join()


@contextmanager
def _showing_only(gpu: str | None) -> Iterator[None]:
    """To a process that starts meanwhile. Once its imports have asked CUDA anything, it would be too late."""
    before = os.environ.get(_VISIBLE_GPUS)
    if gpu is not None:
        os.environ[_VISIBLE_GPUS] = gpu
    try:
        yield
    finally:
        os.environ.pop(_VISIBLE_GPUS, None)
        if before is not None:
            os.environ[_VISIBLE_GPUS] = before


def _serve(connection: Connection, threads: int) -> None:
    torch.set_num_threads(threads)
    threading.Thread(target=_end_with_parent, daemon=True).start()
    with suppress(EOFError, ConnectionError):
        while True:
            function, item = connection.recv()
            connection.send(_attempt(function, item))


def _attempt(function: Callable[[Any], Any], item: Any) -> Any:
    try:
        return function(item)
    except (InputError, RunError) as error:
        return Failure(str(error))
    except (Exception, KeyboardInterrupt) as error:
        return Failure(f"{type(error).__name__}: {error}")


def _end_with_parent() -> None:
    """An orphan would go on writing to folders that the next command takes for its own."""
    parent = multiprocessing.parent_process()
    assert parent
    parent.join()
    os._exit(1)
