"""An ensemble's metrics and its distances to the exact plans, in TensorBoard while it trains."""

from typing import Any

import torch
from lightning.pytorch import Callback, Trainer

from vcc_lightning.agents.ensemble import Ensemble
from vcc_lightning.comparison import Comparison, means
from vcc_lightning.modules.members import Standing
from vcc_lightning.perturbation import trends

# Least squares can finish before Lightning's first interval is over.
_EARLY_INTERVAL = 4


class Curves(Callback):
    """Logs means over the members. The exact solver's values are flat lines beside the networks'."""

    def __init__(self, comparison: Comparison) -> None:
        self._comparison = comparison

    def on_train_batch_end(self, trainer: Trainer, module: Any, *_: Any) -> None:
        step, interval = trainer.global_step, trainer.log_every_n_steps  # type: ignore[attr-defined]
        is_last = trainer.should_stop or step == trainer.max_steps
        if not (is_last or module.is_logged(step) or (step < interval and step % _EARLY_INTERVAL == 0)):
            return
        standing = module.standing()
        values = module.ranks.by_first(lambda: self._values(module.ensemble, standing))
        # As tensors, or Lightning would move them to the GPU and read them back at every step.
        shown = {name: torch.tensor(values[name]) for name in ("train/loss", "train/cc")}
        module.log_dict(shown, prog_bar=True, logger=False)
        for logger in trainer.loggers:
            logger.log_metrics(values, step)

    def _values(self, ensemble: Ensemble, standing: Standing) -> dict[str, float]:
        members = self._comparison.members_of(ensemble, standing.tables)
        values = {
            f"train/{name.removeprefix('exact_')}/exact" if name.startswith("exact_") else f"train/{name}": value
            for name, value in means(members).items()
        }
        values["train/unfinished_members"] = standing.unfinished
        if members.notna().all(axis=None):
            for series, trend in (trends(members) or {}).items():
                values |= {f"perturbation/{name}/{series}": value for name, value in _scalars(trend).items()}
        return values


def _scalars(trend: dict[str, Any]) -> dict[str, float]:
    scalars = {name: trend[name] for name in ("slope", "intercept", "r_squared")}
    for name in ("mean", "std"):
        scalars |= {
            f"{name}_at_{scale:g}": value for scale, value in zip(trend["noise_scale"], trend[name], strict=True)
        }
    return {name: value for name, value in scalars.items() if value is not None}
