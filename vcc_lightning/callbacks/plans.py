"""How far a lexicon's trained plans are from the exact ones, and from each other under noise."""

from typing import Any

import torch
from lightning.pytorch import Trainer

from vcc_lightning.callbacks.base import AgentsCallback, FolderCallback, exact_reference
from vcc_lightning.callbacks.figures import record_figure
from vcc_lightning.errors import InputError
from vcc_lightning.evaluation.perturbation import perturbation_trends, trend_figure, trend_table
from vcc_lightning.modules.lexicon import LexiconModule
from vcc_lightning.tables.writing import write_csv


class PlanDistance(AgentsCallback):
    """Logs `l1_to_exact` and `learner_l1_to_exact`: the ℓ1 from each agent's plan to that of `vcc.solve`'s limit.

    They are means over the members on all devices, under `train/`, `val/` and `test/`. The limit's own metrics are
    flat lines beside the networks', as in `train/loss/exact`. Joint minimisation has no single answer, and no ℓ1.

    Examples:
        >>> trainer = Trainer(max_steps=200, callbacks=[vcc.PlanDistance()])
        >>> trainer.fit(vcc.LexiconModule(), vcc.LexiconDataModule(size=3))
        >>> trainer.callback_metrics["train/l1_to_exact"].item() < 1e-10
        True
    """

    module_class = LexiconModule

    def on_train_batch_end(self, trainer: Trainer, module: LexiconModule, *_: Any) -> None:
        if _is_due(trainer, module):
            exact = exact_reference(module).exact_metrics()
            lines = {f"train/{name}/exact": float(values.mean()) for name, values in exact.items()}
            module.report(_mean_distances(module, "train") | lines, trainer.global_step)

    def on_validation_epoch_end(self, trainer: Trainer, module: LexiconModule) -> None:
        module.log_dict(_mean_distances(module, "val"))

    def on_test_epoch_end(self, trainer: Trainer, module: LexiconModule) -> None:
        module.log_dict(_mean_distances(module, "test"))


class PerturbationMetrics(FolderCallback):
    """Logs how far the plans move against the size of the lexicon's noise, as in `perturbation/slope/exact`.

    The DataModule needs `noise_scales`. When the fit ends, `values` has each series' means, standard deviations and
    regression line, and perturbation.csv and perturbation.png are written.

    Args:
        dirpath: Where to write. By default, the Trainer's `log_dir`.

    Examples:
        >>> metrics, data = vcc.PerturbationMetrics(), vcc.LexiconDataModule(size=5, noise_scales=[0.02, 0.1])
        >>> Trainer(max_steps=200, callbacks=[metrics]).fit(vcc.LexiconModule(), data)
        >>> abs(metrics.values["fresh_weights"]["slope"] - metrics.values["exact"]["slope"]) < 1e-8
        True
    """

    module_class = LexiconModule
    values: dict[str, dict[str, Any]] | None = None

    def on_fit_start(self, trainer: Trainer, module: LexiconModule) -> None:
        if not module.source.scales:
            raise InputError("PerturbationMetrics needs perturbed lexicons: give the LexiconDataModule noise_scales")

    def on_train_batch_end(self, trainer: Trainer, module: LexiconModule, *_: Any) -> None:
        if _is_due(trainer, module):
            for series, trend in (_trends(module) or {}).items():
                module.report(
                    {f"perturbation/{name}/{series}": value for name, value in _scalars(trend).items()},
                    trainer.global_step,
                )

    def on_fit_end(self, trainer: Trainer, module: LexiconModule) -> None:
        self.values = _trends(module)
        module.ranks.run_on_rank_zero(lambda: self._write(trainer, module))

    def _write(self, trainer: Trainer, module: LexiconModule) -> None:
        if self.values:
            write_csv(trend_table(self.values), self.file("perturbation.csv"))
            record_figure(trend_figure(self.values, module.minimisation), self.file("perturbation.png"), trainer)


def _is_due(trainer: Trainer, module: LexiconModule) -> bool:
    """Whether to compare with the limit now. While ε or δ moves, each step has another, which may take seconds."""
    return module.phases.is_reported and (module.phases.is_steady or trainer.global_step == module.schedule.steps)


def _mean_distances(module: LexiconModule, stage: str) -> dict[str, float]:
    distances = exact_reference(module).distances(
        module.ensemble.plans(*module.ensemble.log_probs()), module.members.shard
    )
    return {f"{stage}/{name}": float(module.all_gather_members(own).mean()) for name, own in distances.items()}


def _trends(module: LexiconModule) -> dict[str, dict[str, Any]] | None:
    """The perturbation's trends. None for a single member, and for plans with NaN, which the module will report."""
    plans = module.all_gather_members(module.ensemble.plans(*module.ensemble.log_probs())[0])
    reference = exact_reference(module)
    return None if torch.isnan(plans).any() else perturbation_trends(reference.table(reference.movements(plans)))


def _scalars(trend: dict[str, Any]) -> dict[str, float]:
    scalars = {name: trend[name] for name in ("slope", "intercept", "r_squared")}
    for name in ("mean", "std"):
        scalars |= {
            f"{name}_at_{scale:g}": value for scale, value in zip(trend["noise_scale"], trend[name], strict=True)
        }
    return {name: value for name, value in scalars.items() if value is not None}
