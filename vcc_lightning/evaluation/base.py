"""The base of the evaluators: scoring a trained pair, the table of its result, and the sentences under the table."""

import math
from collections.abc import Callable, Iterable, Iterator, Mapping
from copy import deepcopy
from functools import cached_property, partial
from typing import Any

import numpy as np
import pandas as pd
import torch
from matplotlib.figure import Figure
from torch import Tensor
from torch.special import entr

from vcc_lightning._utils.distributed import Ranks
from vcc_lightning._utils.float64 import float64_device
from vcc_lightning._utils.seeding import seeded_generator
from vcc_lightning._utils.terminal import format_table
from vcc_lightning.agents.base import eval_mode, trainable_parameters
from vcc_lightning.channels.base import UNLIMITED, Channel
from vcc_lightning.channels.estimates import LogProbs
from vcc_lightning.channels.unique import are_shared
from vcc_lightning.datamodules.hypotheses import HypothesisSource, numbered_coordinates
from vcc_lightning.errors import RunError, pluralize
from vcc_lightning.evaluation.recovery_figure import recovery_figure
from vcc_lightning.exact.best_response import sampled_best_teacher
from vcc_lightning.language import MOST_PAIRED_ROWS
from vcc_lightning.marginals import PointCloud
from vcc_lightning.metrics import ObjectiveMetric, format_metrics
from vcc_lightning.modules.communication import CommunicationModule
from vcc_lightning.modules.monitor import StopEarly, cautions, has_language, language_scores
from vcc_lightning.modules.pairs import score_meetings
from vcc_lightning.modules.tools import callback_of
from vcc_lightning.recipes.plan import Plan
from vcc_lightning.scoring import Scores, score_rows
from vcc_lightning.tables.attributes import decode
from vcc_lightning.tables.images import Hypotheses, as_rows, row_batches, some_of

# Gaps below this are within what two searches, or two samples, differ by.
NOTABLE_NATS = 0.02
# The best teacher's potentials are solved on at most this many entries. An error in them enters the loss squared.
RESPONSE_ENTRIES = 5_000_000
_FAR_NATS, _LANGUAGE_ROWS, _LANGUAGE_ENTRIES = 0.1, 10_000, 10_000_000
LANGUAGE_FILE = "language.csv"
_DRAWN_POINTS, _DENSITY_BATCHES, _DENSITY_ROWS = 3_000, 20, 500
_TERMS = ("distortion", "rate", "marginal_kl")
# The rows of the table, by the prefix of their keys in the summary. A row is shown if the summary has its loss.
_ROWS = {
    "": "trained teacher and learner",
    "initial_": "before the first gradient step",
    "start_": "first learner, with its best teacher",
    "best_teacher_": "best teacher for this learner",
    "best_gaussian_": "best Gaussian pair found",
    "best_classes_": "best latent class pair found",
    "best_linear_": "best linear pair, at δ = 0",
    "best_silent_": "best silent pair",
    "training_": "on the training rows",
}
_EXTRA_LINES = (
    ("topographic_similarity", "positional_disentanglement", "normalised_mutual_information"),
    ("r_squared", "residual_kmeans_r_squared"),
    ("psnr", "residual_kmeans_psnr"),
    ("bits", "collisions"),
    ("given_loss", "teacher_accuracy", "learner_accuracy"),
)
Summary = Mapping[str, Any]


class Evaluator:
    """Scores a module's agents. This base serves any channel, and a subclass adds a kind's references."""

    most_training_rows: float = 20_000

    def __init__(self, module: CommunicationModule) -> None:
        self.module, self.channel, self.source, self.objective = module, module.channel, module.source, module.objective

    @cached_property
    def points(self) -> Hypotheses:
        """The hypotheses that the result is scored on."""
        return self.source.scoring_points

    @property
    def coordinates(self) -> list[str]:
        return self.source.coordinates or numbered_coordinates(self.source.dimension)

    def score(self, points: Hypotheses) -> Scores:
        """The objective on `points`, as `validate` would give it."""
        # By the end of a fit, Lightning has moved the module to the CPU.
        agents = torch.nn.ModuleList([self.channel, self.module.others])
        agents.to(float64_device(self.module.trainer.strategy.root_device))
        try:
            is_quick = points is not self.points and self.channel.most_sequences < UNLIMITED
            return score_meetings(self.module, points, self.source.marginal, is_quick=is_quick)
        finally:
            agents.cpu()

    @cached_property
    def scored(self) -> Scores:
        return self.score(self.points)

    def measure(self, points: Hypotheses) -> dict[str, Any]:
        """The trained pair's metrics on `points`."""
        scores = self.scored if points is self.points else self.score(points)
        return {"cc": None} | scores.values | {f"{name}_bounds": both for name, both in scores.bounds.items()}

    def references(self, trained: Summary) -> dict[str, Any]:
        """The results that the `trained` metrics stand beside, and any other scores of this kind of datum."""
        return {}

    @torch.no_grad()
    def scores(self) -> dict[str, Any]:
        """All the numbers of the summary."""
        values, source = self.measure(self.points), self.source
        if isinstance(source.marginal, PointCloud):
            rows = source.marginal.rows
            fitted = values if rows is source.scoring_points else self.measure(self.training_points(rows))
            values |= {
                f"training_{name}": fitted[name] for name in ("loss", "mutual_information", "success") if name in fitted
            }
            # A small holdout would make data look unused by chance.
            values |= {name: fitted[name] for name in ("data_use", "distinct_data") if name in fitted}
            values["dropped_rows"] = source.dropped_rows
        values |= self._code_size() | (self._language() if has_language(self.module) else {})
        values |= self.references(values)
        if self.module.attribute_values and self.channel.likelihood.has_density:
            values |= self._attribute_bound()
        return values | {"scored_on": scored_on(source, self.scored), "scored_points": self.scored.rows}

    def _code_size(self) -> dict[str, float]:
        """The mean `bits` of the scored rows' likeliest data under μ, and for messages the share of `collisions`."""
        channel, points = self.channel, some_of(self.points, self.channel.affordable(len(self.points)))
        if channel.is_continuous:
            return {}
        data = torch.cat([channel.likeliest_data(batch) for batch in row_batches(points)])
        if data.is_floating_point() or data.ndim != 1 + bool(channel.length):
            return {}
        bits = {
            "bits": -float(torch.cat([channel.log_prior_of(part) for part in data.split(256)]).double().mean())
            / math.log(2)
        }
        return bits | ({"collisions": float(are_shared(data).double().mean())} if channel.length else {})

    def _language(self) -> dict[str, Any]:
        """The measures of `language_metrics`, and for messages the estimator that training used."""
        source, values = self.source, {"estimator": self.channel.training_estimator} if self.channel.length else {}
        is_bare = source.scoring_labels is None and source.scoring_attributes is None
        rows = self.spoken_hypotheses()[0] if is_bare and self.module.attribute_values else None
        return values | language_scores(self.module, self._paired_rows, rows)

    @property
    def _paired_rows(self) -> int:
        return min(MOST_PAIRED_ROWS, max(_LANGUAGE_ENTRIES // self.source.dimension, 100))

    def spoken_hypotheses(self) -> tuple[Tensor, pd.DataFrame]:
        """The hypotheses [N, D] that show the language, and the columns that identify them.

        For attributes they are the distinct combinations, held-out ones too. Otherwise they are scored rows.
        """
        source, affordable = self.source, partial(self.channel.affordable, share=0.01)
        if not self.module.attribute_values:
            positions = some_of(torch.arange(len(self.points)), affordable(self._paired_rows))
            return as_rows(self.points[positions]), source.identify(positions)
        parts = source.sample(10 * _LANGUAGE_ROWS, "language"), as_rows(self.points)
        observed = math.prod(self.channel.observation_shape or [0])
        rows = torch.cat(
            [torch.cat([own[:, : source.dimension], own[:, own.shape[1] - observed :]], 1) for own in parts]
        )
        return some_of(rows.unique(dim=0), affordable(_LANGUAGE_ROWS)), pd.DataFrame()

    def training_points(self, rows: Hypotheses) -> Hypotheses:
        return some_of(rows, int(min(self.most_training_rows, len(rows))))

    @torch.no_grad()
    def initial_terms(self) -> dict[str, float]:
        """The terms of the loss that the agents have now, by a quick score. Nothing in the module changes."""
        channel = self.channel
        density = self.objective.delta and not channel.scores_exactly and deepcopy(channel.density.state_dict())
        with eval_mode(channel):
            # The density for f_T has seen no data yet.
            for number in range(_DENSITY_BATCHES if density else 0):
                rows = self.source.sample(channel.affordable(_DENSITY_ROWS, 0.002), f"initial {number}").to(
                    self.module.device
                )
                noise = channel.noise(len(rows), 1, seeded_generator(self.source.seed, "initial density", number))
                channel.density.observe(channel.draw(rows, noise), step=0, is_needed=True)
                channel.density.update(Ranks())
        values = score_rows(channel, self.objective, self.points, is_quick=True).values
        if density:
            channel.density.load_state_dict(density)
        return {name: values[name] for name in _TERMS}

    def with_best_teacher(
        self, cost: Callable[[Tensor], Tensor], log_data_prior: Tensor
    ) -> tuple[dict[str, float], bool]:
        """The metrics of a learner with its best teacher, and whether that teacher converged.

        `cost` gives the learner's -log p(h|d) [K, N] on hypotheses [N, D].
        """
        objective, points, channel = self.objective, self.points, self.channel
        some = points[:: 1 + len(points) * len(log_data_prior) // RESPONSE_ENTRIES] if objective.delta else points[:1]
        costs = torch.cat([cost(batch) for batch in row_batches(some)], 1)
        response = sampled_best_teacher(costs, log_data_prior, epsilon=objective.epsilon, delta=objective.delta)
        metric = ObjectiveMetric(objective)
        for part in (part for batch in row_batches(points) for part in channel.in_parts(batch)):
            log_probs = LogProbs(response.log_teacher(costs := cost(part)), -costs, log_data_prior)
            metric.update(log_probs, len(part), self.source.marginal.log_density(part))
        return {name: float(value) for name, value in metric.compute().items()}, response.converged

    def table(self, summary: Summary) -> str:
        """The result above its references, as text."""
        names = ["loss", *(name for name in ("success", "cc") if summary.get(name) is not None)][:2]
        is_held_out = "training_loss" in summary and not summary["scored_on"].startswith("rows")
        values = dict(summary)
        if summary["cc"] is not None:
            entropy = summary["loss"] - summary["cc"]
            values |= {f"{own}_cc": (summary[f"{own}_loss"] or 0) - entropy for own in ("initial", "start")}
        if summary["start_loss"] is not None:
            # That loss is of a random teacher, so it says nothing about the start.
            values["initial_loss"] = None
        cells = [[f"In nats, on {summary['scored_points']:,} {summary['scored_on']}:", *names]]
        for prefix, label in _ROWS.items():
            if values.get(f"{prefix}loss") is not None and (is_held_out or prefix != "training_"):
                cells.append([f"  {label}", *(shown(values, prefix + name) for name in names)])
        if "loss_bound" in summary:
            cells.append(["  bound for any agents" + " on those" * is_held_out, shown(summary, "loss_bound")])
        lines = [format_table(cells), f"  {format_metrics({**summary, 'success': None})}"]
        return "\n".join([*lines, *extra_lines(summary)])

    def notes(self, summary: Summary) -> list[str]:
        """Sentences on the result, on what the start and the steps each did, and on a bound for attributes."""
        return [*self.findings(summary), *self._credit(summary), *self._attribute_notes(summary)]

    def findings(self, summary: Summary) -> Iterator[str]:
        """Sentences on what the gaps to the references mean, and on anything else that a reader should know."""
        yield from cautions(self.channel, self.source)

    def figure(self, summary: Summary) -> Figure:
        return recovery_figure(self.channel, self.figure_points(), self.coordinates, summary)

    def figure_points(self) -> Tensor:
        return self.source.sample(self.channel.affordable(_DRAWN_POINTS, 0.01), "figure")

    def tables(self, summary: Summary) -> dict[str, pd.DataFrame]:
        """The CSV files that go beside the summary, by name. For messages, language.csv has the likeliest ones."""
        if not self.channel.length:
            return {}
        (rows, identifiers), names = self.spoken_hypotheses(), self.coordinates if len(self.source.shape) == 1 else None
        with torch.no_grad():
            predictions = torch.cat([self.channel.predictions(part) for part in self.channel.in_parts(rows, 1)])
        return {LANGUAGE_FILE: prediction_table(self.module, predictions, rows, names, identifiers)}

    def _credit(self, summary: Summary) -> Iterator[str]:
        initial, loss, plan = summary["initial_loss"], summary["loss"], self.module.plan or Plan()
        plateau = getattr(callback_of(self.module.trainer, StopEarly), "plateau", None)
        taken = summary["steps"] if summary.get("best_step") is None else summary["best_step"]
        if self.source.datum_shape:
            initial = None
            yield "Both agents learned the given data. The loss shows how well they then communicate."
        elif (start_loss := summary["start_loss"]) is not None:
            imitated = min(plan.opening_steps or 0, taken)
            yield (
                f"At the start, {plan.description or 'the learner was given'}. With its exact best teacher, that "
                f"learner had a loss of {start_loss:z.4f}. The teacher's network imitated that teacher for "
                f"{pluralize(imitated, 'step')}, and {pluralize(taken - imitated, 'step')} on the objective followed. "
                f"The run ends {abs(loss - start_loss):.4f} nats {'below' if loss < start_loss else 'above'} that loss."
            )
        elif plan.description and not taken:
            yield f"At the start, {plan.description}. These results owe nothing to gradient steps."
        elif initial is not None:
            start, steps = plan.description, pluralize(taken, "gradient step")
            opening = f"At the start, {start}. That gave a loss of" if start else "The agents began at a loss of"
            change = (
                "changed it by less than 0.0001"
                if abs(loss - initial) < 1e-4
                else f"{'lowered' if loss < initial else 'raised'} it by {abs(loss - initial):.4f}"
            )
            yield f"{opening} {initial:z.4f}, and {steps} {change}."
        # The first score takes a tenth of the draws.
        if initial is not None and loss - initial > max(_FAR_NATS, 10 * (summary.get("loss_standard_error") or 0)):
            yield (
                f"The run ends {loss - initial:.3f} nats ABOVE its own start: the steps did harm, or overfitted. "
                "Try smaller learning rates or fewer steps."
            )
        if plateau and summary["steps"] >= plateau.last_step and summary["steps"] < plateau.steps:
            yield (
                f"The run ended early, after {summary['steps']:,} of {plateau.steps:,} steps, since steps on the "
                "objective gained nothing. Set model.stop_early to false to take them all."
            )

    def _attribute_notes(self, summary: Summary) -> Iterator[str]:
        if "loss_bound" not in summary:
            return
        can_fall_silent = summary["epsilon"] >= 1 and trainable_parameters(self.channel.learner)
        if can_fall_silent and summary["total_correlation"] < NOTABLE_NATS:
            yield (
                "The attributes are independent, so the learner can describe them without hearing anything. "
                "From ε = 1 up, a nat of message costs all that it gains, and silence is optimal. Set model.epsilon "
                "below 1, as in 0.5."
            )
        elif "estimator" in summary:
            gap = summary.get("training_loss", summary["loss"]) - summary["loss_bound"]
            yield f"On the training rows the loss is {gap:z.3f} nats above the least that any agents can have."

    def _attribute_bound(self) -> dict[str, float]:
        """The least loss that any agents can have on the training rows, with their entropy and total correlation.

        loss ≥ H - (1 - ε) I, and the mutual information I is at most H, and at most what the channel can carry.
        """
        marginal = self.source.marginal
        rows = as_rows(marginal.rows if isinstance(marginal, PointCloud) else self.points)[:, : self.channel.dimension]

        def entropy(values: Tensor) -> float:
            return float(entr(values.unique(dim=0, return_counts=True)[1].double() / len(values)).sum())

        whole = entropy(rows)
        return {
            "loss_bound": whole - max(1 - self.objective.epsilon, 0) * min(whole, self.channel.capacity),
            "entropy": whole,
            "total_correlation": max(sum(map(entropy, rows.T)) - whole, 0),
        }


def extra_lines(summary: Summary, groups: Iterable[Iterable[str]] = _EXTRA_LINES) -> list[str]:
    """A line of text for each of the `groups` of metrics of which `summary` has any."""
    lines = (", ".join(f"{name} {shown(summary, name)}" for name in own if shown(summary, name)) for own in groups)
    return [f"  {line}" for line in lines if line]


def scored_on(source: HypothesisSource, scores: Scores) -> str:
    """What the rows of `scores` are, in words."""
    count = len(source.scoring_points)
    return source.scored_on + f", a random sample of all {count:,}" * (scores.rows < count)


def bounds_in_words(summary: Summary) -> str:
    """A space and a sentence on the summary's intervals, or "" if it has none."""
    low, high = summary.get("marginal_kl_bounds") or (0, 0)
    text = " mutual_information and marginal_kl can only be bounded. The loss uses marginal_kl's lower bound."
    return text * (low < high)


def prediction_table(
    module: CommunicationModule,
    predictions: Tensor,
    hypotheses: Any,
    names: list[str] | None,
    identifiers: pd.DataFrame,
) -> pd.DataFrame:
    """A row for each of `hypotheses`, with `identifiers`, any coordinates in `names`, and the teacher's choice.

    `predictions` are from the module's `predict_step`.
    """
    if not predictions.isfinite().all():
        raise RunError("the teacher gives no finite answer for some hypotheses: they are far outside its range")
    choices = _prediction_columns(module.channel, predictions)
    parts = [identifiers.rename(columns={name: f"{name}_input" for name in choices}), choices]
    if names:
        # A coordinate gives way to the columns that this table always has.
        taken, values = {name for part in parts for name in part}, module.attribute_values
        names, rows = (
            [f"{name}_input" if name in taken else name for name in names],
            hypotheses[:, : len(names)].numpy(),
        )
        parts.insert(1, decode(rows, values, names) if values else pd.DataFrame(rows, columns=names))
    return pd.concat(parts, axis=1)


def _prediction_columns(channel: Channel, predictions: Tensor) -> pd.DataFrame:
    """The result of `predict_step` as the columns of a CSV file."""
    values = predictions.numpy()
    if channel.is_continuous:
        return pd.concat(
            [pd.DataFrame(values[:, at]).add_prefix(name) for at, name in enumerate(("mean_", "scale_"))], axis=1
        )
    if channel.length:
        messages = [" ".join(map(str, message)) for message in values[:, :-1].astype(int)]
        return pd.DataFrame({"message": messages, "probability": np.exp(values[:, -1].astype(float))})
    return pd.concat([pd.DataFrame({"datum": values.argmax(1)}), pd.DataFrame(values).add_prefix("q_")], axis=1)


def shown(summary: Summary, name: str) -> str:
    """A metric with any standard error, as text. It is "" if the summary lacks the metric."""
    value, error = summary.get(name), summary.get(f"{name}_standard_error")
    return "" if value is None or math.isnan(value) else f"{value:z.4f}" + ("" if error is None else f" ± {error:.4f}")
