"""summary.json: the final metrics beside their references."""

import json
import math
import platform
from importlib.metadata import version
from pathlib import Path
from typing import Any

from lightning.pytorch import Trainer
from torch import Tensor

from vcc_lightning import __version__
from vcc_lightning._utils.devices import device_name
from vcc_lightning._utils.files import FORMAT_VERSION, require_known_format, write_json
from vcc_lightning._utils.terminal import echo, wrap_text
from vcc_lightning.agents.base import ROLES, eval_mode
from vcc_lightning.callbacks.base import FolderCallback, cached_reference, exact_reference
from vcc_lightning.errors import InputError, RunError
from vcc_lightning.evaluation.choice import evaluator_for
from vcc_lightning.evaluation.perturbation import perturbation_trends
from vcc_lightning.evaluation.plans import ensemble_notes, ensemble_table, member_means
from vcc_lightning.modules.base import AgentsModule
from vcc_lightning.modules.communication import CommunicationModule
from vcc_lightning.modules.lexicon import LexiconModule
from vcc_lightning.tables.writing import write_csv, write_labelled

SUMMARY_FILE, MEMBERS_FILE = "summary.json", "members.csv"
_REPLACED = (
    "The run OVERFITTED: by step {steps:,} its held-out loss had risen to {last_loss:,.4f}. These results, and the run "
    "when it is loaded, are from step {best_step:,}, in checkpoints/best.ckpt. That step was picked on these very "
    "rows, so the score is a little optimistic."
)


class Summary(FolderCallback):
    """Scores the agents beside their references when the fit ends, prints the result and writes summary.json.

    `values` then holds the same, on every rank. On a lexicon it also writes the plans and members.csv, and for
    messages language.csv.

    Args:
        dirpath: Where to write. By default, the Trainer's `log_dir`.

    Examples:
        >>> summary = vcc.Summary()
        >>> Trainer(max_steps=200, callbacks=[summary]).fit(vcc.LexiconModule(), vcc.LexiconDataModule(size=3))
        >>> summary.values["l1_to_exact"] < 1e-10
        True
    """

    values: dict[str, Any] | None = None
    replaced: dict[str, Any] | None = None  # `best_step` and `last_loss`, if the best weights replaced the last

    reports_cautions = True
    # The terms of the loss before the first gradient step: empty until that step, and None if no Summary saw it.
    _initial_terms: dict[str, float] | None = None

    def on_train_start(self, trainer: Trainer, module: AgentsModule) -> None:
        self._initial_terms = self._initial_terms if trainer.global_step else {}

    def on_train_batch_start(self, trainer: Trainer, module: CommunicationModule | LexiconModule, *_: Any) -> None:
        if self._initial_terms != {}:
            return
        if isinstance(module, CommunicationModule):
            self._initial_terms = module.ranks.run_on_rank_zero(lambda: evaluator_for(module).initial_terms())
        elif not module.schedule.at(trainer.global_step).solved:
            terms = module.ensemble.terms(*module.ensemble.log_probs())._asdict()
            self._initial_terms = {name: float(module.all_gather_members(own).mean()) for name, own in terms.items()}

    def on_save_checkpoint(self, trainer: Trainer, module: AgentsModule, checkpoint: dict[str, Any]) -> None:
        checkpoint["initial_terms"] = self._initial_terms

    def on_load_checkpoint(self, trainer: Trainer, module: AgentsModule, checkpoint: dict[str, Any]) -> None:
        self._initial_terms = checkpoint.get("initial_terms")

    def _initial_loss(self, module: AgentsModule, prefix: str = "") -> float | None:
        """The loss before the first gradient step, at the final ε and δ, from the terms with that `prefix`."""
        terms: Any = [(self._initial_terms or {}).get(prefix + name) for name in ("distortion", "rate", "marginal_kl")]
        return None if None in terms else float(module.objective.loss(*terms))

    def on_fit_end(self, trainer: Trainer, module: CommunicationModule | LexiconModule) -> None:
        if isinstance(module, LexiconModule):
            *log_probs, stopped_at = map(
                module.all_gather_members, (*module.ensemble.log_probs(), module.phases.stopped_at)
            )
            self.values = module.ranks.run_on_rank_zero(lambda: self._of_ensemble(module, log_probs, stopped_at))
        else:
            self.values = module.ranks.run_on_rank_zero(lambda: self._of_channel(module))

    def _of_channel(self, module: CommunicationModule) -> dict[str, Any]:
        evaluator, values = evaluator_for(module), _checked(module, module.source.seed, channel_scores(module))
        starts = {"initial_loss": self._initial_loss(module), "start_loss": self._initial_loss(module, "start_")}
        values = values | {"best_step": None} | starts | (self.replaced or {})
        remarks = []
        if self.replaced:
            values["last_loss"] = values["last_loss"] if math.isfinite(values["last_loss"]) else None
            remarks.append(_REPLACED.format_map(values | self.replaced))
        with eval_mode(module):
            for name, table in evaluator.tables(values).items():
                write_csv(table, self.file(name))
        return self._write(values, evaluator.table(values), remarks + evaluator.notes(values))

    def _of_ensemble(self, module: LexiconModule, log_probs: list[Tensor], stopped_at: Tensor) -> dict[str, Any]:
        reference, schedule, steps = exact_reference(module), module.schedule, module.global_step
        members = reference.member_table(module.ensemble, log_probs)
        if members.isna().any(axis=None):
            raise RunError("the networks' final plans hold NaN, so no summary was written")
        scores = {
            "l1_to_exact": None,
            "learner_l1_to_exact": None,
            **member_means(members),
            "largest_l1_to_exact": None if module.is_joint else float(members["l1_to_exact"].max()),
            "largest_cc": float(members["cc"].max()),
            "members": len(members),
            "minimisation": module.minimisation,
            "recipe": module.recipe,
            "solved_by_least_squares": list(schedule.solved),
            "rounds": None if module.is_joint or module.frozen else schedule.rounds_completed(steps),
            "converged": bool(stopped_at.all()) if module.has_stopping_rule else None,
            "initial_loss": float(members["loss"].mean()) if self._initial_terms == {} else self._initial_loss(module),
            "references_converged": reference.converged,
            "perturbation": perturbation_trends(members),
        }
        values = _checked(module, module.source.seed, scores)

        members = members.assign(steps=[int(own) or steps for own in stopped_at])
        if module.has_stopping_rule:
            members = members.assign(converged=stopped_at.numpy() > 0)
        write_csv(members.reset_index(), self.file(MEMBERS_FILE))
        for prefix, plans in (("", module.ensemble.plans(*log_probs)), ("exact_", reference.exact_plans)):
            for role, plan in zip(ROLES, plans, strict=True):
                write_labelled(module.source.labelled(plan[0]), self.file(f"{prefix}{role}_plan.csv"))
        remarks = ensemble_notes(
            values,
            reference.findings,
            pretrained=module.pretrain or not module.phases.starts_from_lexicon,
            is_solvers_path=module.phases.starts_from_lexicon and module.phases.kept_objective,
            unfinished=int((stopped_at == 0).sum()),
            distance_after=reference.distance_after,
        )
        if self._initial_terms:
            start = f"{values['initial_loss']:z.6f}"
            remarks.append(f"The loss was {start} before the first gradient step, and is {values['loss']:z.6f} now.")
        elif self._initial_terms == {}:
            remarks.append("No gradient step was taken: least squares on the networks' last layers did all the work.")
        return self._write(values, ensemble_table(values), remarks)

    def _write(self, values: dict[str, Any], table: str, remarks: list[str]) -> dict[str, Any]:
        values = values | {"notes": remarks, "versions": _versions()}
        write_json(values, self.file(SUMMARY_FILE))
        echo("\n".join(["", table, "", *map(wrap_text, remarks)]))
        return values


def channel_scores(module: CommunicationModule) -> dict[str, Any]:
    """The metrics of the trained pair and of its references, on the CPU."""

    def scored() -> dict[str, Any]:
        echo("Scoring, and searching for the reference…")
        return evaluator_for(module).scores()

    with eval_mode(module):
        return cached_reference(module, scored)


def read_summary(path: Path) -> dict[str, Any]:
    try:
        summary = json.loads(path.read_bytes())
    except ValueError as error:
        raise InputError(f"{path} is not valid JSON: {error}") from error
    require_known_format(summary.get("format_version"), path)
    return summary


def _checked(module: CommunicationModule | LexiconModule, seed: int, scores: dict[str, Any]) -> dict[str, Any]:
    """`scores` with the run's steps, seed, device, ε and δ. Raises a RunError if a score is not finite."""
    for name, value in scores.items():
        if isinstance(value, float) and not math.isfinite(value):
            where = f" on the {scores['scored_on']}" if "scored_on" in scores else ""
            raise RunError(f"the final {name} is {value}{where}, so no summary was written")
    run: dict[str, Any] = {"format_version": FORMAT_VERSION, "steps": module.global_step, "seed": seed}
    run["device"] = device_name(module.trainer.strategy.root_device)
    return run | scores | module.objective.as_dict() | {"frozen": module.frozen}


def _versions() -> dict[str, str]:
    packages = {name: version(name) for name in ("torch", "lightning", "torchmetrics", "numpy")}
    return {"vcc_lightning": __version__, "python": platform.python_version(), **packages}
