"""Stopping at a loss that is not finite, and keeping the last checkpoint from before it."""

import io
from pathlib import Path
from typing import Any

import torch
from lightning.pytorch import Callback, Trainer
from lightning.pytorch.callbacks import Checkpoint
from lightning.pytorch.plugins.io import TorchCheckpointIO
from lightning.pytorch.utilities import move_data_to_device
from torch import Tensor

from vcc_lightning.errors import RunError
from vcc_lightning.files import replacing

CHECKPOINT_EVERY = 500


class FiniteLoss(Callback):
    """Notes every step's loss on its device, and reads the answer only on logged steps, to spare a GPU the wait."""

    def __init__(self) -> None:
        self.last_good: str | None = None
        self._finite = torch.tensor(True)

    def on_train_batch_end(self, trainer: Trainer, module: Any, outputs: Any, batch: Tensor, index: int) -> None:
        self._finite = self._finite & outputs["loss"].isfinite()
        if module.is_logged(trainer.global_step):
            self._require(bool(self._finite), trainer, module)

    def on_train_end(self, trainer: Trainer, module: Any) -> None:
        self.check_weights(trainer, module)

    @torch.no_grad()
    def check_weights(self, trainer: Trainer, module: Any) -> None:
        """The last step may have ruined the weights after its own loss was taken, so try them."""
        self._require(bool(self._finite) and bool(module.trial_loss().isfinite()), trainer, module)

    def _require(self, finite: bool, trainer: Trainer, module: Any) -> None:
        if module.ranks.any(not finite):
            kept = f"The last good checkpoint is {self.last_good}." if self.last_good else "No checkpoint was written."
            raise RunError(
                f"the loss turned NaN or infinite by step {trainer.global_step}. {kept} Try a smaller "
                "model.teacher_learning_rate and model.learner_learning_rate."
            )


class LastCheckpoint(Checkpoint):
    """Writes `path` at the start, at intervals and at the end, whenever the weights give a finite loss."""

    def __init__(self, path: Path, guard: FiniteLoss, every: int) -> None:
        self.path, self._guard, self._every = path, guard, every
        self._saved_step: int | None = None

    def on_train_start(self, trainer: Trainer, module: Any) -> None:
        self.save(trainer, module)

    def on_train_batch_end(self, trainer: Trainer, module: Any, outputs: Any, batch: Tensor, index: int) -> None:
        if trainer.global_step % self._every == 0:
            self.save(trainer, module)

    def on_train_end(self, trainer: Trainer, module: Any) -> None:
        self.save(trainer, module)

    def on_fit_end(self, trainer: Trainer, module: Any) -> None:
        # Lightning skips the training hooks if a resumed run has no step left.
        self.save(trainer, module)

    def save(self, trainer: Trainer, module: Any) -> None:
        if self._saved_step == trainer.global_step:
            return
        self._guard.check_weights(trainer, module)
        trainer.save_checkpoint(self.path, weights_only=False)
        self._saved_step = trainer.global_step
        self._guard.last_good = f"{self.path}, from step {trainer.global_step}"


class CheckpointLabel(Callback):
    """Adds `label` to every checkpoint, those of a user's own ModelCheckpoint included."""

    def __init__(self, label: dict[str, Any]) -> None:
        self._label = label

    def on_save_checkpoint(self, trainer: Trainer, module: Any, checkpoint: dict[str, Any]) -> None:
        checkpoint.update(self._label)


class ReplacingCheckpointIO(TorchCheckpointIO):
    """Lightning's own writer goes through the system's temporary folder, and swallows a PermissionError."""

    def save_checkpoint(self, checkpoint: dict[str, Any], path: Any, storage_options: Any = None) -> None:
        # torch.save would turn a full disk into an error that does not name it.
        content = io.BytesIO()
        # From the CPU, so that it opens on a machine without this GPU.
        torch.save(move_data_to_device(checkpoint, torch.device("cpu")), content)
        with replacing(Path(path)) as file:
            file.write(content.getbuffer())
