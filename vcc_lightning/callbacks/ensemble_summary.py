"""What a run on a lexicon leaves in its folder: plans, members, figures, and last of all the summary."""

from pathlib import Path
from typing import Any

import pandas as pd
from lightning.pytorch import Trainer

from vcc_lightning.agents.ensemble import ROLES
from vcc_lightning.callbacks.figures import record_figure
from vcc_lightning.callbacks.summary import Summary
from vcc_lightning.comparison import Comparison, means
from vcc_lightning.errors import RunError
from vcc_lightning.perturbation import by_scale, trends
from vcc_lightning.reports.ensembles import ensemble_notes, ensemble_table
from vcc_lightning.reports.heat_maps import plan_maps
from vcc_lightning.reports.trends import trend_figure
from vcc_lightning.tables.writing import write_csv, write_labelled

PLANS_FIGURE = "plans.png"
MEMBERS_FILE = "members.csv"


class EnsembleSummary(Summary):
    def __init__(self, folder: Path, comparison: Comparison) -> None:
        super().__init__(folder)
        self._comparison = comparison

    def on_train_start(self, trainer: Trainer, module: Any) -> None:
        # The run is then a hundred times longer, which should not come as a surprise.
        if unsolved := [role for role in module.may_solve if role not in module.schedule.solved]:
            agents = " or the ".join(unsolved)
            module.ranks.say(f"Least squares does not apply to the {agents}: gradient steps take over.")

    def on_fit_end(self, trainer: Trainer, module: Any) -> None:
        self._standing = module.standing()
        super().on_fit_end(trainer, module)

    def measure(self, trainer: Trainer, module: Any) -> dict[str, Any]:
        comparison, schedule = self._comparison, module.schedule
        members = comparison.members_of(module.ensemble, self._standing.tables)
        if members.isna().any(axis=None):
            raise RunError("the networks' final plans hold NaN, so no summary was written")
        stopped_at = self._standing.stopped_at.numpy()
        can_stop = module.has_stopping_rule
        values = {
            "l1_to_exact": None,
            "learner_l1_to_exact": None,
            **means(members),
            "largest_l1_to_exact": None if comparison.is_joint else float(members["l1_to_exact"].max()),
            "largest_cc": float(members["cc"].max()),
            "members": len(members),
            "minimisation": module.minimisation,
            "recipe": module.recipe_name,
            "solved_by_least_squares": list(schedule.solved),
            "rounds": None if comparison.is_joint else schedule.rounds_played(trainer.global_step),
            "converged": bool(stopped_at.all()) if can_stop else None,
            "references_converged": bool(comparison.exact.converged.all()),
            "perturbation": trends(members),
        }
        members = members.assign(steps=[int(steps) or trainer.global_step for steps in stopped_at])
        self._write_files(trainer, module, members.assign(converged=stopped_at > 0) if can_stop else members, values)
        return values

    def verdict(self, values: dict[str, Any], module: Any) -> tuple[str, list[str]]:
        comparison = self._comparison
        notes = ensemble_notes(
            values,
            comparison.findings,
            pretrained=module.pretrain,
            unfinished=self._standing.unfinished,
            distance_after=comparison.distance_after,
        )
        return ensemble_table(values), notes

    def _write_files(self, trainer: Trainer, module: Any, members: pd.DataFrame, values: dict[str, Any]) -> None:
        ensemble, labelled = module.ensemble, trainer.datamodule.labelled  # type: ignore[attr-defined]
        trained = [labelled(plan[0]) for plan in ensemble.plans(*self._standing.tables)]
        exact = [labelled(plan[0]) for plan in self._comparison.exact_plans]
        for role, own, wanted in zip(ROLES, trained, exact, strict=True):
            write_labelled(own, self.folder / f"{role}_plan.csv")
            write_labelled(wanted, self.folder / f"exact_{role}_plan.csv")
        write_csv(members.reset_index(), self.folder / MEMBERS_FILE)
        first = members.iloc[0]
        title = f"member {first.name}: " if len(members) > 1 else ""
        title += ", ".join(f"{name} {first[name]:z.2g}" for name in ("l1_to_exact", "plan_gap", "cc") if name in first)
        record_figure(plan_maps(trained, exact, title), self.folder / PLANS_FIGURE, trainer)
        if found := values["perturbation"]:
            write_csv(by_scale(found), self.folder / "perturbation.csv")
            record_figure(trend_figure(found, module.minimisation), self.folder / "perturbation.png", trainer)
