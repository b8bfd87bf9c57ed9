"""Worker processes, each with its own share of the cores and at most one GPU."""

import multiprocessing
import os
import signal
import threading
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, ProcessPoolExecutor, wait
from concurrent.futures.process import BrokenProcessPool
from contextlib import contextmanager
from typing import Any, NamedTuple, Self, TypeVar

import torch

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
    """One executor for each worker, since a process that dies fails all the jobs of its executor."""

    def __init__(self, resources: Sequence[Resources]) -> None:
        self._workers, self.is_stopping = [_Worker(own) for own in resources], False

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: Any) -> None:
        for worker in self._workers:
            worker.close()

    def __len__(self) -> int:
        return len(self._workers)

    def map(self, function: Callable[[Item], Any], items: Sequence[Item]) -> Iterator[tuple[Item, Any]]:
        """Yield each item with its result or its Failure, as the calls end. Failures after `stop` are left out."""
        waiting, idle = deque(items), deque(self._workers)
        running: dict[Future, tuple[_Worker, Item]] = {}
        while running or (waiting and not self.is_stopping):
            while waiting and idle and not self.is_stopping:
                worker, item = idle.popleft(), waiting.popleft()
                running[worker.submit(function, item)] = worker, item
            for future in wait(running, return_when=FIRST_COMPLETED).done:
                worker, item = running.pop(future)
                result = worker.death() if isinstance(future.exception(), BrokenProcessPool) else future.result()
                idle.append(worker)
                if not (self.is_stopping and isinstance(result, Failure)):
                    yield item, result

    def stop(self, *_: Any) -> None:
        """Start no more jobs, and send SIGTERM, on which a run saves and ends. A signal handler may call it."""
        self.is_stopping = True
        for worker in self._workers:
            if worker.process:
                worker.process.terminate()


class _Worker:
    """A process that starts with its first job, and again after it has died."""

    def __init__(self, resources: Resources) -> None:
        self._resources = resources
        self.process: Any = None

    def submit(self, function: Callable[[Any], Any], item: Any) -> Future:
        if self.process and self.process.is_alive():
            return self._executor.submit(_attempt, function, item)
        # A forked copy of a process that has used threads or a GPU may hang.
        context, others = multiprocessing.get_context("spawn"), set(multiprocessing.active_children())
        self._executor: ProcessPoolExecutor = ProcessPoolExecutor(1, context, _initialize, (self._resources.threads,))
        # The process inherits both: Ctrl-C during its imports prints no traceback, and CUDA sees one GPU.
        with signal_handlers([signal.SIGINT], signal.SIG_IGN), _only_gpu(self._resources.gpu):
            future = self._executor.submit(_attempt, function, item)
        self.process = next(iter(set(multiprocessing.active_children()) - others), None)
        return future

    def death(self) -> Failure:
        """Why the process ended in the middle of a job."""
        self._executor.shutdown()
        status = self.process.exitcode if self.process else None
        if status is None or status >= 0:
            return Failure(f"its process ended with status {status}")
        name = signal.Signals(-status).name
        hint = ", as when memory runs out: try fewer --workers" if name == "SIGKILL" else ""
        return Failure(f"its process was ended by {name}{hint}")

    def close(self) -> None:
        if self.process:
            self.process.kill()
            self._executor.shutdown()


@contextmanager
def _only_gpu(gpu: str | None) -> Iterator[None]:
    before = os.environ.get(_VISIBLE_GPUS)
    if gpu is not None:
        os.environ[_VISIBLE_GPUS] = gpu
    try:
        yield
    finally:
        os.environ.pop(_VISIBLE_GPUS, None)
        if before is not None:
            os.environ[_VISIBLE_GPUS] = before


def _initialize(threads: int) -> None:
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
