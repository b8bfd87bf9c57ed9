"""A run's settings, in its checkpoints and on TensorBoard's HParams page."""

from collections.abc import Mapping
from typing import Any, cast

from lightning.pytorch import Callback, Trainer

from vcc_lightning.callbacks.summary import Summary
from vcc_lightning.callbacks.tensorboard import RunLogger
from vcc_lightning.runs.configs import by_flag


class RunRecord(Callback):
    """Comes after `summary` among the callbacks. `tags` are more columns for the HParams page."""

    settings: dict[str, Any]  # as config.yaml has them

    def __init__(self, summary: Summary, tags: Mapping[str, Any]) -> None:
        self._summary, self._tags = summary, tags

    def on_save_checkpoint(self, trainer: Trainer, module: Any, checkpoint: dict[str, Any]) -> None:
        checkpoint["settings"] = self.settings

    def on_fit_end(self, trainer: Trainer, module: Any) -> None:
        summary = cast(dict[str, Any], self._summary.values)
        shown = {**self._tags, "name": self.settings["name"], "seed": summary["seed"], "steps": summary["steps"]}
        for flag, value in by_flag(self.settings).items():
            if flag.startswith(("model.", "data.")) and "_prior." not in flag and _fits_a_cell(value):
                shown[flag.removeprefix("model.")] = value
        shown |= module.objective.as_dict()
        # TensorBoard sorts its groups by name, and these single points belong after the curves.
        scores = {name: value for name, value in summary.items() if isinstance(value, float) and name not in shown}
        metrics = {f"verdict/{name}": value for name, value in scores.items()}
        for logger in trainer.loggers:
            if isinstance(logger, RunLogger):
                logger.log_verdict(shown, metrics, summary["notes"], trainer.global_step)
            else:
                logger.log_hyperparams(shown)
                logger.log_metrics(metrics, trainer.global_step)


def _fits_a_cell(value: Any) -> bool:
    is_matrix = isinstance(value, list) and any(isinstance(item, list) for item in value)
    return value is not None and not is_matrix
