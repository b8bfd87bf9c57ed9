"""One run of a study: started, resumed, or found finished."""

import gc
import io
from collections.abc import Mapping
from contextlib import redirect_stdout
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from lightning.pytorch import Callback

from vcc_lightning.callbacks.summary import SUMMARY_FILE, read_summary
from vcc_lightning.checkpoints import LAST_CHECKPOINT
from vcc_lightning.runs.api import fit
from vcc_lightning.runs.folder import versions


@dataclass(frozen=True)
class Job:
    name: str
    preset: str
    outputs: tuple[str, ...]  # the files that the report reads, besides the summary
    # Guesses for two cores, which only the estimate of the time uses.
    steps: float
    seconds: float
    model: Mapping[str, Any] = field(default_factory=dict)
    data: Mapping[str, Any] = field(default_factory=dict)
    trainer: Mapping[str, Any] = field(default_factory=dict)

    def folder(self, root: Path) -> Path | None:
        """The newest attempt's."""
        attempts = versions(root / self.name)
        return attempts[max(attempts)] if attempts else None

    def is_finished(self, root: Path) -> bool:
        folder = self.folder(root)
        return folder is not None and all((folder / name).is_file() for name in (SUMMARY_FILE, *self.outputs))

    def run(self, root: Path, watcher: Callback) -> None:
        folder = self.folder(root)
        trainer = {"callbacks": [watcher], "enable_progress_bar": False}
        # All that a run prints is in its summary too.
        with redirect_stdout(io.StringIO()):
            if folder and (folder / LAST_CHECKPOINT).is_file():
                fit(ckpt_path=folder, trainer=trainer)
            else:
                trainer |= {**self.trainer, "default_root_dir": root}
                fit(self.preset, model=self.model, data=self.data, trainer=trainer, name=self.name)
        # A Trainer and its module hold each other, and with them a whole ensemble.
        gc.collect()

    def file(self, root: Path, name: str) -> Path:
        folder = self.folder(root)
        assert folder, "the job has run"
        return folder / name

    def summary(self, root: Path) -> dict[str, Any]:
        return read_summary(self.file(root, SUMMARY_FILE))


def preset_for(name: str, recipe: str) -> str:
    return f"paper/{name}" if recipe == "paper" else name
