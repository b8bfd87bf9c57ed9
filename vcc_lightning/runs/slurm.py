"""Running inside a SLURM job: its tasks as ranks, and carrying on when it is requeued."""

import hashlib
import os
from pathlib import Path
from typing import Any

import torch
from lightning.pytorch.plugins.environments import ClusterEnvironment, LightningEnvironment, SLURMEnvironment

from vcc_lightning._utils.files import atomic_write
from vcc_lightning.callbacks.summary import SUMMARY_FILE
from vcc_lightning.errors import InputError
from vcc_lightning.runs.configs import as_yaml, runs_folder, versions
from vcc_lightning.storage.checkpoints import LAST_CHECKPOINT

_JOB_FILE = ".slurm_job"
_INTERACTIVE_STEP = str(0xFFFFFFFA)


def is_in_slurm() -> bool:
    """Whether SLURM's tasks are the ranks. Lightning says no under the job names of a shell, even after srun."""
    return SLURMEnvironment.detect() or ({"SLURM_NTASKS", "SLURM_STEP_ID"} <= set(os.environ) and not _is_shell())


def _is_shell() -> bool:
    """Whether this is the one shell of an allocation, or of `srun --pty`, and not one of the tasks of a step."""
    if os.environ.get("SLURM_STEP_ID") == _INTERACTIVE_STEP:
        return True
    # The tasks of an srun inside salloc inherit the shell's port. Only task 0 of `srun --pty` has the terminal.
    return "SLURM_PTY_PORT" in os.environ and os.environ.get("SLURM_PROCID") == "0" and os.isatty(0)


def slurm_settings(settings: dict[str, Any]) -> dict[str, Any]:
    """The Trainer's settings that follow from the job: one rank for each task, or with one task as outside SLURM."""
    tasks, nodes = int(os.environ["SLURM_NTASKS"]), int(os.environ.get("SLURM_NNODES", 1))
    # A batch script or an allocation's shell sees the number of tasks, but only srun starts them.
    is_batch_script = os.environ.get("ENVIRONMENT") == "BATCH" and "SLURM_STEP_ID" not in os.environ
    if tasks == 1 or is_batch_script or _is_shell() or "SLURM_PROCID" not in os.environ:
        return _with_environment(settings, LightningEnvironment)
    if tasks % nodes:
        raise InputError(
            f"SLURM has {tasks} tasks on {nodes} nodes, but each node needs as many: set --ntasks-per-node"
        )
    devices = tasks // nodes
    if str(settings["devices"]).isdecimal() and int(settings["devices"]) != devices:
        raise InputError(
            f"trainer.devices is {settings['devices']}, but SLURM has started {devices} tasks on each node, which "
            "share one run: leave trainer.devices out, or change --ntasks-per-node"
        )
    if settings["accelerator"] != "cpu" and torch.cuda.is_available() and torch.cuda.device_count() < devices:
        raise InputError(
            f"each of a node's {devices} tasks must see all its GPUs, and this one sees {torch.cuda.device_count()}: "
            f"give srun --gpus-per-node={devices} in place of --gpus-per-task"
        )
    # Lightning insists on this variable, which SLURM sets only for its own flag.
    os.environ.setdefault("SLURM_NTASKS_PER_NODE", str(devices))
    unset = {"devices": settings["devices"] == "auto", "num_nodes": settings["num_nodes"] == 1}
    counts = {name: number for name, number in {"devices": devices, "num_nodes": nodes}.items() if unset[name]}
    return counts | ({} if SLURMEnvironment.detect() else _with_environment(settings, SLURMEnvironment))


def _with_environment(settings: dict[str, Any], environment: type[ClusterEnvironment]) -> dict[str, Any]:
    """The setting `plugins`, with `environment` added unless the user gave a cluster environment."""
    given = settings["plugins"] if isinstance(settings["plugins"], list) else [settings["plugins"]]
    plugins = [plugin for plugin in given if plugin is not None]
    has_own = any(isinstance(plugin, ClusterEnvironment) for plugin in plugins)
    return {"plugins": plugins if has_own else [*plugins, environment()]}


def job_key(settings: dict[str, Any], fingerprint: str | None) -> str | None:
    """The text that identifies one run of one job, and that a requeued job repeats. None outside SLURM."""
    if job := os.environ.get("SLURM_JOB_ID"):
        return f"{job} {hashlib.blake2b(f'{as_yaml(settings)}{fingerprint}'.encode(), digest_size=16).hexdigest()}"
    return None


def mark_job(folder: Path, key: str) -> None:
    """Record the present job's key in a run's `folder`."""
    with atomic_write(folder / _JOB_FILE) as file:
        file.write(key.encode())


def requeued_run(settings: dict[str, Any], key: str) -> Path | None:
    """The folder in which this job began the same run. A finished run counts only after a requeue."""
    is_requeued = os.environ.get("SLURM_RESTART_COUNT", "0") != "0"
    for _, folder in sorted(versions(runs_folder(settings)).items(), reverse=True):
        is_own = (folder / _JOB_FILE).is_file() and (folder / _JOB_FILE).read_text() == key
        if is_own and (folder / LAST_CHECKPOINT).is_file() and (is_requeued or not (folder / SUMMARY_FILE).exists()):
            return folder
    return None
