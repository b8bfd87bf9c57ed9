"""summary.json: the final metrics beside their references."""

import json
import math
import platform
from dataclasses import replace
from importlib.metadata import version
from pathlib import Path
from typing import Any

import pandas as pd
import torch
from lightning.pytorch import Trainer
from torch import Tensor

from vcc_lightning import __version__
from vcc_lightning._utils.files import FORMAT_VERSION, require_known_format, write_json
from vcc_lightning._utils.seeding import seeded_generator
from vcc_lightning._utils.terminal import echo, wrap_text
from vcc_lightning.agents.base import ROLES, eval_mode
from vcc_lightning.agents.messages import MessageChannel
from vcc_lightning.callbacks.base import FolderCallback, cached_reference, exact_reference
from vcc_lightning.datamodules.hypotheses import numbered_coordinates
from vcc_lightning.errors import InputError, RunError
from vcc_lightning.evaluation.message_scores import (
    attribute_bound,
    attribute_notes,
    message_notes,
    message_scores,
    message_table,
    spoken_hypotheses,
)
from vcc_lightning.evaluation.perturbation import perturbation_trends
from vcc_lightning.evaluation.plans import ensemble_notes, ensemble_table, member_means
from vcc_lightning.evaluation.predictions import prediction_table
from vcc_lightning.evaluation.scores import Scorer, score_notes, score_table
from vcc_lightning.evaluation.vector_scores import vector_notes, vector_scores, vector_table
from vcc_lightning.exact.em import SEARCH_POINTS
from vcc_lightning.marginals import PointCloud
from vcc_lightning.modules.communication import CommunicationModule
from vcc_lightning.modules.lexicon import LexiconModule
from vcc_lightning.tables.writing import write_csv, write_labelled

SUMMARY_FILE, MEMBERS_FILE, LANGUAGE_FILE = "summary.json", "members.csv", "language.csv"


class Summary(FolderCallback):
    """Scores the agents beside the exact references when the fit ends, prints the result and writes summary.json.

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

    def on_fit_end(self, trainer: Trainer, module: Any) -> None:
        if isinstance(module, LexiconModule):
            *log_probs, stopped_at = map(
                module.all_gather_members, (*module.ensemble.log_probs(), module.recipe.stopped_at)
            )
            self.values = module.ranks.run_on_rank_zero(lambda: self._of_ensemble(module, log_probs, stopped_at))
        else:
            self.values = module.ranks.run_on_rank_zero(lambda: self._of_channel(module))

    def _of_channel(self, module: CommunicationModule) -> dict[str, Any]:
        values = _checked(module, module.source.seed, channel_scores(module))
        if isinstance(module.channel, MessageChannel):
            table, notes = message_table(values), list(message_notes(values))
            self._write_language(module)
        elif module.has_symbols:
            table, notes = score_table(values), score_notes(values, delta=module.delta)
        else:
            table, notes = vector_table(values), list(vector_notes(values, module))
        return self._write(values, table, [*notes, *(attribute_notes(values) if module.attribute_values else ())])

    def _write_language(self, module: CommunicationModule) -> None:
        hypotheses, source = spoken_hypotheses(module), module.source
        with torch.no_grad(), eval_mode(module.channel):
            choices = module.channel.predictions(hypotheses)
        is_row = len(source.shape) == 1
        names = source.coordinates or numbered_coordinates(source.dimension) if is_row else None
        identifiers = pd.DataFrame() if is_row else pd.DataFrame({"image": range(len(hypotheses))})
        write_csv(prediction_table(module, choices, hypotheses, names, identifiers), self.folder / LANGUAGE_FILE)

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
            "recipe": module.recipe_name,
            "solved_by_least_squares": list(schedule.solved),
            "rounds": None if module.is_joint or module.frozen else schedule.rounds_completed(steps),
            "converged": bool(stopped_at.all()) if module.has_stopping_rule else None,
            "references_converged": reference.converged,
            "perturbation": perturbation_trends(members),
        }
        values = _checked(module, module.data.seed, scores)

        members = members.assign(steps=[int(own) or steps for own in stopped_at])
        if module.has_stopping_rule:
            members = members.assign(converged=stopped_at.numpy() > 0)
        write_csv(members.reset_index(), self.folder / MEMBERS_FILE)
        for prefix, plans in (("", module.ensemble.plans(*log_probs)), ("exact_", reference.exact_plans)):
            for role, plan in zip(ROLES, plans, strict=True):
                write_labelled(module.data.labelled(plan[0]), self.folder / f"{prefix}{role}_plan.csv")
        remarks = ensemble_notes(
            values,
            reference.findings,
            pretrained=module.pretrain or not module.starts_from_lexicon,
            is_solvers_path=module.starts_from_lexicon and module.kept_objective,
            unfinished=int((stopped_at == 0).sum()),
            distance_after=reference.distance_after,
        )
        return self._write(values, ensemble_table(values), remarks)

    def _write(self, values: dict[str, Any], table: str, remarks: list[str]) -> dict[str, Any]:
        values = values | {"notes": remarks, "versions": _versions()}
        write_json(values, self.folder / SUMMARY_FILE)
        echo("\n".join(["", table, "", *map(wrap_text, remarks)]))
        return values


def channel_scores(module: CommunicationModule) -> dict[str, Any]:
    """The metrics of the trained pair and of its references, on the CPU."""

    def scored() -> dict[str, Any]:
        echo("Scoring, and searching for the reference…")
        source = module.source
        drawn = message_scores if isinstance(module.channel, MessageChannel) else vector_scores
        values = _symbol_scores(module) if module.has_symbols else drawn(module)
        values |= attribute_bound(module) if module.attribute_values else {}
        values |= {"scored_on": source.scored_on, "scored_points": len(source.scoring_points)}
        return values | ({"dropped_rows": source.dropped_rows} if isinstance(source.marginal, PointCloud) else {})

    with eval_mode(module.channel):
        return cached_reference(module, scored)


def _symbol_scores(module: Any) -> dict[str, Any]:
    source, channel, representation = module.source, module.channel, module.representation
    problem = representation.problem(module.objective, channel)
    scorer = Scorer(source.scoring_points, source.marginal, problem, representation.likelihood == "gaussian")
    generator = seeded_generator(source.seed, "reference starts")
    trained = scorer.trained(channel)
    hypotheses = source.sample(SEARCH_POINTS, "reference")
    values = trained | scorer.references(channel, hypotheses, generator, module.trainer.strategy.root_device)
    if isinstance(source.marginal, PointCloud):
        # A small holdout would make data look unused by chance.
        rows = source.marginal.rows
        fitted = trained if rows is scorer.points else replace(scorer, points=rows).trained(channel)
        values |= {f"training_{name}": fitted[name] for name in ("loss", "mutual_information")}
        values |= {name: fitted[name] for name in ("data_use", "distinct_data")}
    return values


def read_summary(path: Path) -> dict[str, Any]:
    try:
        summary = json.loads(path.read_bytes())
    except ValueError as error:
        raise InputError(f"{path} is not valid JSON: {error}") from error
    require_known_format(summary.get("format_version"), path)
    return summary


def _checked(module: CommunicationModule | LexiconModule, seed: int, scores: dict[str, Any]) -> dict[str, Any]:
    """`scores`, if they are finite, with what made the run."""
    for name, value in scores.items():
        if isinstance(value, float) and not math.isfinite(value):
            where = f" on the {scores['scored_on']}" if "scored_on" in scores else ""
            raise RunError(f"the final {name} is {value}{where}, so no summary was written")
    run = {"format_version": FORMAT_VERSION, "steps": module.global_step, "seed": seed}
    return run | scores | module.objective.as_dict() | {"frozen": module.frozen}


def _versions() -> dict[str, str]:
    packages = {name: version(name) for name in ("torch", "lightning", "torchmetrics", "numpy")}
    return {"vcc_lightning": __version__, "python": platform.python_version(), **packages}
