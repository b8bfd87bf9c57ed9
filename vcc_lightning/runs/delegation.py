"""`vcc.fit` on several devices, by way of the command.

Lightning starts its other ranks by running the program again, which would repeat a script and cannot repeat a notebook.
"""

import os
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from vcc_lightning.callbacks.stopping import StopSignals
from vcc_lightning.errors import InputError, RunError
from vcc_lightning.runs.folder import CONFIG_FILE, as_yaml
from vcc_lightning.runs.launch import PARENT_VARIABLE

_FOLDER_VARIABLE = "VCC_RUN_FOLDER"
_ERROR = "vcc: error: "


def delegated_folder() -> Path | None:
    """The folder that `vcc.fit` has made for this process's run, if it has."""
    folder = os.environ.pop(_FOLDER_VARIABLE, None)
    return Path(folder) if folder else None


def require_delegable(settings: dict[str, Any], callback_objects: Sequence[object]) -> None:
    """All that the other processes learn of the run is in its config.yaml."""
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


def fit_by_command(folder: Path, checkpoint: Path | None) -> None:
    """Train the run whose config is in `folder`, passing on its output and its errors, and our signals."""
    command = [sys.executable, "-m", "vcc_lightning", "fit", f"--config={folder / CONFIG_FILE}"]
    command += [f"--ckpt_path={checkpoint}"] if checkpoint else []
    variables = {
        _FOLDER_VARIABLE: str(folder),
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
        print(line, end="", flush=True)
    return ""
