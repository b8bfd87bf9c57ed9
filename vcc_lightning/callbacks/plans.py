"""How far a lexicon's trained plans are from the exact ones, and from each other under noise."""

from typing import Any

import torch
from lightning.pytorch import Trainer

from vcc_lightning.callbacks.base import AgentsCallback, FolderCallback, comparison_of
from vcc_lightning.callbacks.figures import record_figure
from vcc_lightning.errors import InputError
from vcc_lightning.modules.lexicon import LexiconModule
from vcc_lightning.perturbation import by_scale, trends
from vcc_lightning.reports.trends import trend_figure
from vcc_lightning.tables.writing import write_csv


class PlanDistance(AgentsCallback):
    """Logs `l1_to_exact` and `learner_l1_to_exact`: the ℓ1 from each agent's plan to that of `vcc.solve`'s limit.

    They are means over the members on all devices, under `train/`, `val/` and `test/`. The limit's own metrics are
    flat lines beside the networks', as in `train/loss/exact`. Joint minimisation has no single answer, and no ℓ1.
    """

    module_class = LexiconModule

    def on_train_batch_end(self, trainer: Trainer, module: Any, *_: Any) -> None:
        if _is_due(trainer, module):
            exact = comparison_of(module).exact_metrics()
            lines = {f"train/{name}/exact": float(values.mean()) for name, values in exact.items()}
            module.report(_mean_distances(module, "train") | lines)

    def on_validation_epoch_end(self, trainer: Trainer, module: Any) -> None:
        module.log_dict(_mean_distances(module, "val"))

    def on_test_epoch_end(self, trainer: Trainer, module: Any) -> None:
        module.log_dict(_mean_distances(module, "test"))


class PerturbationMetrics(FolderCallback):
    """Logs how far the plans move against the size of the lexicon's noise, as in `perturbation/slope/exact`.

    The DataModule needs `noise_scales`. When the fit ends, `values` has each series' means, standard deviations and
    regression line, and perturbation.csv and perturbation.png are written.

    Args:
        dirpath: Where to write. By default, the Trainer's `log_dir`.
    """

    module_class = LexiconModule
    values: dict[str, dict[str, Any]] | None = None

    def on_fit_start(self, trainer: Trainer, module: Any) -> None:
        if not module.data.scales:
            raise InputError("PerturbationMetrics needs perturbed lexicons: give the LexiconDataModule noise_scales")

    def on_train_batch_end(self, trainer: Trainer, module: Any, *_: Any) -> None:
        if _is_due(trainer, module):
            for series, trend in (_trends(module) or {}).items():
                module.report({f"perturbation/{name}/{series}": value for name, value in _scalars(trend).items()})

    def on_fit_end(self, trainer: Trainer, module: Any) -> None:
        self.values = _trends(module)
        module.ranks.by_first(lambda: self._write(trainer, module))

    def _write(self, trainer: Trainer, module: LexiconModule) -> None:
        if self.values:
            write_csv(by_scale(self.values), self.folder / "perturbation.csv")
            record_figure(trend_figure(self.values, module.minimisation), self.folder / "perturbation.png", trainer)


def _is_due(trainer: Trainer, module: LexiconModule) -> bool:
    """While ε or δ moves, every step has another limit, which may take seconds to find."""
    return module.is_reported_step and (module.recipe.is_steady or trainer.global_step == module.total_steps)


def _mean_distances(module: LexiconModule, stage: str) -> dict[str, float]:
    distances = comparison_of(module).distances(module.ensemble.plans(*module.ensemble.tables()), module.share)
    return {f"{stage}/{name}": float(module.of_all_members(own).mean()) for name, own in distances.items()}


def _trends(module: LexiconModule) -> dict[str, dict[str, Any]] | None:
    """None for a single member, and for plans with NaN, which the module is about to report."""
    plans = module.of_all_members(module.ensemble.plans(*module.ensemble.tables())[0])
    comparison = comparison_of(module)
    return None if torch.isnan(plans).any() else trends(comparison.table(comparison.movements(plans)))


def _scalars(trend: dict[str, Any]) -> dict[str, float]:
    scalars = {name: trend[name] for name in ("slope", "intercept", "r_squared")}
    for name in ("mean", "std"):
        scalars |= {
            f"{name}_at_{scale:g}": value for scale, value in zip(trend["noise_scale"], trend[name], strict=True)
        }
    return {name: value for name, value in scalars.items() if value is not None}
