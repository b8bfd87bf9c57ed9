"""Starting and joining a run's processes, and leaving none behind.

Lightning starts other ranks by running the program again, which would repeat a script and cannot repeat a notebook.
So on several devices `vcc.fit` delegates its run to the command.
"""

import atexit
import json
import os
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import cache, partial
from pathlib import Path
from typing import Any, cast

import torch.distributed as dist
from lightning.pytorch import Trainer

from vcc_lightning._utils.distributed import Ranks, destroy_process_groups
from vcc_lightning._utils.terminal import echo
from vcc_lightning.callbacks.checkpointing import StopSignals, signal_handlers
from vcc_lightning.errors import InputError, RunError
from vcc_lightning.runs.configs import CONFIG_FILE, as_yaml, differing_flags

PARENT_VARIABLE = "VCC_PARENT_PROCESS"
_WATCH_SECONDS = 0.5
_FOLDER_VARIABLE = "VCC_RUN_FOLDER"
_TAGS_VARIABLE = "VCC_RUN_TAGS"
_ERROR = "vcc: error: "


def starts_processes(trainer: Trainer) -> bool:
    """Whether the other ranks are this process's to start, and not torchrun's or SLURM's."""
    return trainer.world_size > 1 and not cast(Any, trainer.strategy).cluster_environment.creates_processes_externally


@cache
def exit_with_parent() -> bool:
    """If vcc started this process, make it end with its parent and return True. An orphan would wait half an hour."""
    parent = os.environ.pop(PARENT_VARIABLE, None)
    if parent and os.name == "posix":
        threading.Thread(target=_exit_without, args=(int(parent),), daemon=True).start()
    return parent is not None


@contextmanager
def process_group(trainer: Trainer, ranks: Ranks, settings: dict[str, Any]) -> Iterator[None]:
    """Join the other ranks inside the block. All ranks must have the same `settings`, which are keyed by flag."""
    if ranks.world_size == 1:
        yield
        return
    ranks.print(f"Waiting for {ranks.world_size} processes to start…")
    _init_process_group(trainer, settings["seed_everything"])
    try:
        with _noticing_lost_ranks():
            ranks.run_on_rank_zero(partial(_require_same, ranks.gather_object(settings)))
            yield
    except (InputError, RunError, KeyboardInterrupt):
        if trainer.local_rank > 0 and exit_with_parent():
            # The parent reports it. Lightning would kill the parent if a child failed.
            sys.exit(0)
        raise


def _init_process_group(trainer: Trainer, seed: int) -> None:
    """Launch and join the ranks before Lightning would, since they must first agree on their folder."""
    if starts_processes(trainer):
        os.environ[PARENT_VARIABLE] = str(os.getpid())
        # The children repeat this command line, and must not draw seeds of their own.
        sys.argv.append(f"--seed_everything={seed}")
    if not dist.is_initialized():
        atexit.register(destroy_process_groups)
    # Python's own handler would not run until the wait was over.
    with signal_handlers([signal.SIGINT], signal.SIG_DFL):
        cast(Any, trainer.strategy.launcher).launch(trainer.strategy.setup_environment, trainer=trainer)
    os.environ.pop(PARENT_VARIABLE, None)


def _require_same(everyone: list[dict[str, Any]]) -> None:
    first, *others = everyone
    for rank, own in enumerate(others, 1):
        if keys := differing_flags(first, own):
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


def delegated_folder() -> Path | None:
    """The folder that `vcc.fit` has made for this process's run, if it has."""
    folder = os.environ.pop(_FOLDER_VARIABLE, None)
    return Path(folder) if folder else None


def delegated_tags() -> dict[str, Any]:
    """The columns for TensorBoard's HParams page that came with this process's run."""
    return json.loads(os.environ.pop(_TAGS_VARIABLE, "{}"))


def require_delegable(settings: dict[str, Any], callback_objects: Sequence[object]) -> None:
    """Refuse a run that its config.yaml cannot describe, since the other processes read nothing else."""
    obstacles = {
        "a callback given as an object: give {'class_path': TheClass}": callback_objects,
        "a class defined in a script or a notebook: move it to a module": "class_path: __main__." in as_yaml(settings),
        "trainer.enable_checkpointing=False, since it reads the result from the checkpoint: leave that out": (
            settings["trainer"].get("enable_checkpointing") is False
        ),
        "trainer.fast_dev_run, which writes no config: use the command": settings["trainer"].get("fast_dev_run"),
    }
    for obstacle, is_met in obstacles.items():
        if is_met:
            raise InputError(f"on several devices vcc.fit cannot take {obstacle}, or start the script with torchrun")


def fit_by_command(folder: Path, checkpoint: Path | None, tags: Mapping[str, Any]) -> None:
    """Train the run in `folder` in a child process. Output and errors come back, and signals go to the child."""
    command = [sys.executable, "-m", "vcc_lightning", "fit", f"--config={folder / CONFIG_FILE}"]
    command += [f"--ckpt_path={checkpoint}"] if checkpoint else []
    variables = {
        _FOLDER_VARIABLE: str(folder),
        _TAGS_VARIABLE: json.dumps(dict(tags)),
        PARENT_VARIABLE: str(os.getpid()),
        "PYTHONPATH": os.pathsep.join(sys.path),
        "PYTHONIOENCODING": "utf-8",
    }
    with (
        subprocess.Popen(
            command,
            env=os.environ | variables,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            encoding="utf-8",
            errors="replace",
            # A terminal's Ctrl-C would otherwise reach it twice.
            start_new_session=True,
        ) as process,
        StopSignals(process.send_signal) as signals,
    ):
        try:
            message = _relay(process)
            process.wait()
        finally:
            process.kill()
    if signals.received:
        raise signals.error(message or "stopped before training began")
    if process.returncode:
        kind = InputError if process.returncode == 2 else RunError
        raise kind(message or f"the run's processes ended with status {process.returncode}")


def _relay(process: subprocess.Popen[str]) -> str:
    """Print the output up to the error message, and return that."""
    assert process.stdout
    for line in process.stdout:
        if line.startswith(_ERROR):
            return (line.removeprefix(_ERROR) + process.stdout.read()).strip()
        echo(line.removesuffix("\n"))
    return ""
