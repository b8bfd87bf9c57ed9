"""Keeping last.ckpt whole and good: only weights with a finite loss go in, and the file is replaced in one step."""

import io
from pathlib import Path
from typing import Any

import torch
from lightning.pytorch import Trainer
from lightning.pytorch.callbacks import Checkpoint
from lightning.pytorch.plugins.io import TorchCheckpointIO
from lightning.pytorch.utilities import move_data_to_device

from vcc_lightning.callbacks.base import FolderCallback
from vcc_lightning.checkpoints import LAST_CHECKPOINT
from vcc_lightning.files import replacing
from vcc_lightning.modules.base import AgentsModule

CHECKPOINT_EVERY = 500


def save_if_finite(trainer: Trainer, module: AgentsModule, path: Path) -> None:
    """All ranks must call it."""
    module.require_finite_loss()
    trainer.save_checkpoint(path, weights_only=False)
    module.last_good_checkpoint = f"{path}, from step {trainer.global_step}"


class BetweenSteps(FolderCallback):
    """Calls `after_step` wherever a checkpoint would resume exactly."""

    def after_step(self, trainer: Trainer, module: Any) -> None:
        raise NotImplementedError

    def on_train_batch_start(self, trainer: Trainer, *_: Any) -> None:
        self._step_before = trainer.global_step

    def on_train_batch_end(self, trainer: Trainer, module: Any, *_: Any) -> None:
        # Accumulated gradients are not saved, so it waits for their step.
        if trainer.global_step > self._step_before and not self._waits_for_epoch(trainer):
            self.after_step(trainer, module)

    def on_train_epoch_end(self, trainer: Trainer, module: Any) -> None:
        if self._waits_for_epoch(trainer):
            self.after_step(trainer, module)

    def _waits_for_epoch(self, trainer: Trainer) -> bool:
        """Lightning miscounts epochs after a resume from a last batch, or under `max_steps` from an epoch's end."""
        return trainer.is_last_batch and trainer.max_steps == -1


class LastCheckpoint(BetweenSteps, Checkpoint):
    """Writes checkpoints/last.ckpt at the start, every so many steps and at the end."""

    def __init__(self, every: int) -> None:
        super().__init__()
        self._every = every
        self._saved_step: int | None = None

    def on_train_start(self, trainer: Trainer, module: Any) -> None:
        if trainer.ckpt_path and trainer.max_epochs != -1:
            # Lightning's counts of epochs are now only half restored, and would not resume again.
            module.last_good_checkpoint = f"{trainer.ckpt_path}, from step {trainer.global_step}"
        else:
            self._save(trainer, module)

    def after_step(self, trainer: Trainer, module: Any) -> None:
        if trainer.global_step % self._every == 0:
            self._save(trainer, module)

    def on_train_end(self, trainer: Trainer, module: Any) -> None:
        self._save(trainer, module)

    def on_fit_end(self, trainer: Trainer, module: Any) -> None:
        # Lightning skips the training hooks if a resumed run has no step left.
        self._save(trainer, module)

    def _save(self, trainer: Trainer, module: AgentsModule) -> None:
        if self._saved_step != trainer.global_step:
            save_if_finite(trainer, module, self.folder / LAST_CHECKPOINT)
            self._saved_step = trainer.global_step


class ReplacingCheckpointIO(TorchCheckpointIO):
    """Lightning's own writer goes through the system's temporary folder, and swallows a PermissionError."""

    def save_checkpoint(self, checkpoint: dict[str, Any], path: Any, storage_options: Any = None) -> None:
        # torch.save would turn a full disk into an error that does not name it.
        content = io.BytesIO()
        # From the CPU, so that it opens on a machine without this GPU.
        torch.save(move_data_to_device(checkpoint, torch.device("cpu")), content)
        with replacing(Path(path)) as file:
            file.write(content.getbuffer())
