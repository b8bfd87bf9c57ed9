"""best.ckpt: the agents that did best on the held-out rows, in case the run goes on to overfit."""

import math
from pathlib import Path
from typing import Any

from lightning.pytorch import Trainer

from vcc_lightning.callbacks.base import FolderCallback
from vcc_lightning.callbacks.checkpointing import LastCheckpoint
from vcc_lightning.callbacks.summary import Summary
from vcc_lightning.modules.communication import CommunicationModule
from vcc_lightning.modules.monitor import Monitor
from vcc_lightning.modules.pairs import score_meetings
from vcc_lightning.modules.tools import callback_of
from vcc_lightning.scoring import Scores
from vcc_lightning.storage.checkpoints import BEST_CHECKPOINT, read_checkpoint

# The last weights are clearly worse if they lose by so many nats, and by so many of the best loss's standard errors.
_CLEAR_NATS, _CLEAR_ERRORS = 0.1, 2


class BestCheckpoint(FolderCallback):
    """Keeps best.ckpt, and ends the run on those weights if the last ones are clearly worse.

    It must come before `summary` and every other callback that reports. Each checkpoint records its own held-out
    score, so a resume takes the best from that file, however the run was stopped.
    """

    def __init__(self, last: LastCheckpoint, summary: Summary) -> None:
        super().__init__()
        self._last, self._summary = last, summary
        self._best: dict[str, Any] | None = None
        self._latest: dict[str, Any] | None = None

    def on_fit_start(self, trainer: Trainer, module: CommunicationModule) -> None:
        path = Path(self.file(BEST_CHECKPOINT))
        if trainer.ckpt_path:
            self._best = (
                module.ranks.run_on_rank_zero(lambda: path.is_file() and read_checkpoint(path)["held_out"]) or None
            )

    def on_load_checkpoint(self, trainer: Trainer, module: CommunicationModule, checkpoint: dict[str, Any]) -> None:
        self._latest = checkpoint.get("held_out")

    def on_save_checkpoint(self, trainer: Trainer, module: CommunicationModule, checkpoint: dict[str, Any]) -> None:
        checkpoint |= {"held_out": self._latest, "is_worse_than_best": self._is_clearly_worse()}

    def on_train_start(self, trainer: Trainer, module: CommunicationModule) -> None:
        # If the start has fitted both agents, a small table may be overfitted before the first validation.
        if not trainer.global_step and module.plan and module.plan.description and not module.plan.opening_share:
            self._take(trainer, module, _quick_scores(module))

    def on_validation_end(self, trainer: Trainer, module: CommunicationModule) -> None:
        # After a newcomer has come the loss rises, and that is no overfitting.
        if (
            not (trainer.sanity_checking or module.population.replace_every)
            and (monitor := callback_of(trainer, Monitor))
            and monitor.scores
        ):
            self._take(trainer, module, monitor.scores[0])

    def on_fit_end(self, trainer: Trainer, module: CommunicationModule) -> None:
        self._take(trainer, module, _quick_scores(module))
        self._last.save(trainer, module)
        if self._best and self._latest and self._is_clearly_worse():
            path = Path(self.file(BEST_CHECKPOINT))
            module.load_state_dict(module.ranks.run_on_rank_zero(lambda: read_checkpoint(path)["state_dict"]))
            self._summary.replaced = {"best_step": self._best["step"], "last_loss": self._latest["loss"]}

    def _take(self, trainer: Trainer, module: CommunicationModule, scores: Scores) -> None:
        """Record the present weights' `scores`, and save the weights if they are the best so far."""
        self._latest = {
            "step": trainer.global_step,
            "loss": scores.trained_loss[0],
            "standard_error": scores.trained_loss[1],
            # Losses compare only at the same ε and δ, on the same rows.
            "conditions": [*module.objective.as_dict().values(), scores.rows],
        }
        is_new = not self._best or self._best["conditions"] != self._latest["conditions"]
        if self._latest["loss"] < (math.inf if is_new or not self._best else self._best["loss"]):
            self._best = self._latest
            trainer.save_checkpoint(self.file(BEST_CHECKPOINT), weights_only=False)

    def _is_clearly_worse(self) -> bool:
        best, latest = self._best, self._latest
        if not (best and latest and best["conditions"] == latest["conditions"]):
            return False
        return not latest["loss"] <= best["loss"] + max(_CLEAR_NATS, _CLEAR_ERRORS * best["standard_error"])


def _quick_scores(module: CommunicationModule) -> Scores:
    rows = module.source.scoring_points
    return module.ranks.run_on_rank_zero(lambda: score_meetings(module, rows, is_quick=True))
