"""Worker processes, each with its own share of the cores and at most one GPU."""

import multiprocessing
import os
import signal
import threading
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, wait
from typing import Any, NamedTuple, Self, TypeVar

import torch
from pebble import ProcessPool

from vcc_lightning._utils.resources import cpu_count
from vcc_lightning.callbacks.checkpointing import signal_handlers
from vcc_lightning.errors import InputError, RunError

Item = TypeVar("Item")
_VISIBLE_GPUS = "CUDA_VISIBLE_DEVICES"


class Failure(NamedTuple):
    """The result of a call that raised, or whose process died."""

    cause: str


class Resources(NamedTuple):
    """One worker's share of the machine."""

    threads: int
    gpu: str | None  # the only one that it sees


def divide_resources(count: int | None, *, with_gpus: bool) -> list[Resources]:
    """Divide the machine among `count` workers. By default there is one for each GPU, or else for each core."""
    cores = cpu_count()
    gpus: list[Any] = [str(index) for index in range(torch.cuda.device_count() if with_gpus else 0)]
    if visible := os.environ.get(_VISIBLE_GPUS):
        gpus = visible.split(",")[: len(gpus)]
    count, gpus = count or len(gpus) or cores, gpus or [None]
    threads, limit = max(1, cores // count), os.environ.get("OMP_NUM_THREADS", "").partition(",")[0]
    threads = min(threads, int(limit)) if limit.isdecimal() and int(limit) else threads
    return [Resources(threads, gpus[index % len(gpus)]) for index in range(count)]


class Workers:
    """One of Pebble's pools for each worker, so that each has its own GPU. A process that dies fails only its job."""

    def __init__(self, resources: Sequence[Resources]) -> None:
        # A forked copy of a process that has used threads or a GPU may hang.
        context: Any = multiprocessing.get_context("spawn")
        self._pools = [
            ProcessPool(1, initializer=_initialize, initargs=list(own), context=context) for own in resources
        ]
        self._others, self.is_stopping = set(multiprocessing.active_children()), False

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: Any) -> None:
        for pool in self._pools:
            pool.stop()
        for pool in self._pools:
            pool.join()

    def __len__(self) -> int:
        return len(self._pools)

    def map(self, function: Callable[[Item], Any], items: Sequence[Item]) -> Iterator[tuple[Item, Any]]:
        """Yield each item with its result or its Failure, as the calls end. Failures after `stop` are left out."""
        waiting, idle = deque(items), deque(self._pools)
        running: dict[Future, tuple[ProcessPool, Item]] = {}
        while running or (waiting and not self.is_stopping):
            while waiting and idle and not self.is_stopping:
                pool, item = idle.popleft(), waiting.popleft()
                # A new process inherits this, so that Ctrl-C during its imports prints no traceback.
                with signal_handlers([signal.SIGINT], signal.SIG_IGN):
                    running[pool.schedule(_attempt, [function, item])] = pool, item
            for future in wait(running, return_when=FIRST_COMPLETED).done:
                pool, item = running.pop(future)
                result = _death(error) if (error := future.exception()) else future.result()
                idle.append(pool)
                if not (self.is_stopping and isinstance(result, Failure)):
                    yield item, result

    def stop(self, *_: Any) -> None:
        """Start no more jobs, and send SIGTERM, on which a run saves and ends. A signal handler may call it."""
        self.is_stopping = True
        for process in set(multiprocessing.active_children()) - self._others:
            process.terminate()


def _death(error: BaseException) -> Failure:
    """Why a process ended in the middle of a job."""
    if (status := getattr(error, "exitcode", 0)) >= 0:
        return Failure(f"its process ended with status {status}")
    name = signal.Signals(-status).name
    hint = ", as when memory runs out: try fewer --workers" if name == "SIGKILL" else ""
    return Failure(f"its process was ended by {name}{hint}")


def _initialize(threads: int, gpu: str | None) -> None:
    os.environ.update({} if gpu is None else {_VISIBLE_GPUS: gpu})
    torch.set_num_threads(threads)
    threading.Thread(target=_exit_with_parent, daemon=True).start()


def _exit_with_parent() -> None:
    """End this process with its parent. An orphan would go on writing to the next command's folders."""
    parent = multiprocessing.parent_process()
    assert parent
    parent.join()
    os._exit(1)


def _attempt(function: Callable[[Any], Any], item: Any) -> Any:
    """Errors come back as text, since a user's own exception may not survive pickling."""
    try:
        return function(item)
    except (InputError, RunError) as error:
        return Failure(str(error))
    except (Exception, KeyboardInterrupt) as error:
        return Failure(f"{type(error).__name__}: {error}")
