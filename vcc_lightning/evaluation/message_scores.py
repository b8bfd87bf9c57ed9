"""Scoring agents whose data are messages, the bound for hypotheses that are attributes, and those results in words."""

import math
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor
from torch.special import entr

from vcc_lightning._utils.seeding import seeded_generator
from vcc_lightning._utils.terminal import format_table
from vcc_lightning.agents.channel import LogProbs
from vcc_lightning.agents.messages import MessageChannel
from vcc_lightning.evaluation.language import PositionalDisentanglement, TopographicSimilarity
from vcc_lightning.evaluation.scores import NOTABLE_NATS, SILENT_NATS, some_of
from vcc_lightning.exact.best_response import sampled_best_teacher
from vcc_lightning.marginals import PointCloud
from vcc_lightning.metrics import ObjectiveMetric, format_metrics
from vcc_lightning.modules.communication import CommunicationModule
from vcc_lightning.objective import Objective
from vcc_lightning.tables.images import Hypotheses, as_rows, row_batches

# A final score is enumerated beyond a step's limit too, if the hypotheses are few enough.
_MOST_MESSAGES, _MOST_PAIRS = 200_000, 20_000_000
_RESPONSE_PAIRS = 5_000_000
_ALL_DRAWS, _DRAWS_AT_ONCE = 100_000, 20_000
_BOUND_POINTS, _BOUND_DRAWS = 256, 2_048
_TRAINING_ROWS, _LANGUAGE_ROWS, _STRUCTURE_ROWS = 20_000, 10_000, 1_000


@torch.no_grad()
def message_scores(module: CommunicationModule) -> dict[str, Any]:
    """The metrics of a fitted module's agents and their references, on the CPU."""
    channel: Any = module.channel
    source, points = module.source, module.source.scoring_points
    values = {
        "cc": None,
        **_scores(module, points),
        "best_teacher_loss": _best_teacher_loss(channel, module.objective, points),
    }
    values["estimator"] = "sample" if channel.training_draws else "enumerate"
    if isinstance(source.marginal, PointCloud):
        rows = source.marginal.rows
        fitted = values if rows is points else _scores(module, some_of(rows, _TRAINING_ROWS))
        values |= {
            f"training_{name}": fitted[name] for name in ("loss", "mutual_information", "success") if name in fitted
        }
    if module.attribute_values:
        hypotheses = some_of(spoken_hypotheses(module), _STRUCTURE_ROWS)
        messages = channel.predictions(hypotheses)[:, :-1]
        for name, metric in (
            ("topographic_similarity", TopographicSimilarity()),
            ("positional_disentanglement", PositionalDisentanglement()),
        ):
            metric.update(hypotheses, messages)
            values[name] = None if (value := metric.compute()).isnan() else float(value)
    return values


def spoken_hypotheses(module: CommunicationModule) -> Tensor:
    """The hypotheses [N, D] that show the language: distinct combinations, held-out ones too, or else a sample."""
    source = module.source
    if not module.attribute_values:
        return as_rows(some_of(source.scoring_points, _STRUCTURE_ROWS))
    rows = torch.cat([source.sample(10 * _LANGUAGE_ROWS, "language"), as_rows(source.scoring_points)])
    return some_of(rows.unique(dim=0), _LANGUAGE_ROWS)


def _scores(module: CommunicationModule, points: Hypotheses) -> dict[str, Any]:
    """The metrics on `points`: exact if that is affordable, and otherwise with the standard errors of the draws."""
    channel: Any = module.channel
    is_exact = channel.scores_exactly or channel.count <= min(_MOST_MESSAGES, _MOST_PAIRS // len(points))
    metric, generator = (
        ObjectiveMetric(module.objective, with_success=bool(module.attribute_values)),
        seeded_generator(0, "score"),
    )
    draws, variances = min(max(_ALL_DRAWS // len(points), 2), _DRAWS_AT_ONCE), torch.zeros(2, dtype=torch.float64)
    for batch in row_batches(points):
        for part in batch.split(channel.rows_at_once if is_exact else _DRAWS_AT_ONCE // draws):
            found = channel(part, None if is_exact else channel.noise(len(part), draws, generator))
            metric.update(found, len(part), module.source.marginal.log_density(part))
            if not is_exact:
                losses = module.objective.loss(
                    -found.log_learner, found.log_teacher, found.density.log_ratio(found.data)
                )
                variances += torch.stack([losses, found.log_learner.exp()]).double().var(1).sum(1)
    values: dict[str, Any] = {name: float(value) for name, value in metric.compute().items()}
    low, errors = values["marginal_kl"], ((variances / draws).sqrt() / len(points)).tolist()
    high = low if is_exact else min(_batch_marginal_kl(channel, points, generator), values["rate"])
    names = ("loss", "success") if module.attribute_values else ("loss",)
    values |= {
        f"{name}_standard_error": None if is_exact else error for name, error in zip(names, errors, strict=False)
    }
    return values | {"marginal_kl_bounds": [low, max(high, low)]}


def _batch_marginal_kl(channel: MessageChannel, points: Hypotheses, generator: torch.Generator) -> float:
    """An upper bound on marginal_kl, with f_T taken as the mean of q(d|h) over some of `points`."""
    rows = as_rows(some_of(points, _BOUND_POINTS))
    found: Any = channel(rows, channel.noise(len(rows), _BOUND_DRAWS // len(rows), generator))
    choice, parts = channel.teach(rows), found.data.flatten(0, 1).split(64)
    log_marginal = torch.cat([channel.log_teacher_of(choice, part).logsumexp(1) for part in parts])
    return float(log_marginal.mean()) - math.log(len(rows)) + channel.density.log_count


def _best_teacher_loss(channel: MessageChannel, objective: Objective, points: Hypotheses) -> float | None:
    """The loss with a teacher that may say anything, or None if there are too many pairs to solve for it."""
    if channel.count > _MOST_MESSAGES or channel.count * len(points) > _RESPONSE_PAIRS:
        return None
    parts = [channel.log_probs(part).in_float64() for part in as_rows(points).split(channel.rows_at_once)]
    cost, log_prior = -torch.cat([part.log_learner for part in parts], 1), parts[0].log_data_prior
    best = sampled_best_teacher(cost, log_prior, epsilon=objective.epsilon, delta=objective.delta)
    return float(objective(*LogProbs(best.log_teacher(cost), -cost, log_prior)).loss) if best.converged else None


def attribute_bound(module: CommunicationModule) -> dict[str, float]:
    """The least loss that any agents can have on the training rows, with their entropy and total correlation.

    loss ≥ H - (1 - ε) I, and the mutual information I is at most H, and at most what the data can carry.
    """
    source, representation = module.source, module.representation
    rows = source.marginal.rows if isinstance(source.marginal, PointCloud) else as_rows(source.scoring_points)

    def entropy(values: Tensor) -> float:
        return float(entr(values.unique(dim=0, return_counts=True)[1].double() / len(values)).sum())

    whole, data = entropy(rows), representation.data
    capacity = math.inf if representation.data_dimension else getattr(data, "length", 1) * math.log(data)
    return {
        "loss_bound": whole - max(1 - module.epsilon, 0) * min(whole, capacity),
        "entropy": whole,
        "total_correlation": max(sum(map(entropy, rows.T)) - whole, 0),
    }


def attribute_notes(summary: Mapping[str, Any]) -> Iterator[str]:
    """Sentences on the gap to the bound, and on why agents have nothing to say."""
    gap = summary.get("training_loss", summary["loss"]) - summary["loss_bound"]
    if summary["epsilon"] >= 1 and summary["total_correlation"] < NOTABLE_NATS:
        yield (
            "The attributes are independent, so the learner can describe them without hearing anything. From ε = 1 up, "
            "a nat of message costs all that it gains, and silence is optimal. Set model.epsilon below 1, as in 0.5."
        )
    elif "estimator" in summary:
        yield f"On the training rows the loss is {gap:z.3f} nats above the least that any agents can have."


def message_table(summary: Mapping[str, Any]) -> str:
    """A run's `summary` as a table, with the trained result above its references."""
    is_held_out = summary["scored_on"] != "rows" and "training_loss" in summary

    def shown(name: str) -> str:
        error = summary.get(f"{name}_standard_error")
        return (
            "" if summary.get(name) is None else f"{summary[name]:z.4f}" + ("" if error is None else f" ± {error:.4f}")
        )

    second = "success" if "success" in summary else "" if summary["cc"] is None else "cc"
    rows = {
        "trained teacher and learner": ("loss", second),
        "best teacher for this learner": ("best_teacher_loss", ""),
        **({"on the training rows": ("training_loss", "training_success")} if is_held_out else {}),
        "bound for any agents" + (" on those" if is_held_out else ""): ("loss_bound", ""),
    }
    cells = [[f"In nats, on {summary['scored_points']:,} {summary['scored_on']}:", "loss", second]]
    cells += [[f"  {label}", *map(shown, names)] for label, names in rows.items() if shown(names[0])]
    lines = [format_table(cells), f"  {format_metrics({**summary, 'success': None})}"]
    structure = [
        f"{name} {shown(name)}" for name in ("topographic_similarity", "positional_disentanglement") if shown(name)
    ]
    return "\n".join([*lines, *([f"  {', '.join(structure)}"] if structure else [])])


def message_notes(summary: Mapping[str, Any]) -> Iterator[str]:
    """Sentences on how the terms were found, on the teacher's gap, and on silence."""
    high = summary["marginal_kl_bounds"][1]
    trained = "drew messages" if summary["estimator"] == "sample" else "summed over all messages"
    if summary["loss_standard_error"] is None:
        yield f"Training {trained}, and these scores are exact sums."
    else:
        yield f"Training {trained}, and so do these scores. marginal_kl is a lower bound, and at most {high:.3f}."
    if (
        summary["best_teacher_loss"] is not None
        and (gap := summary["loss"] - summary["best_teacher_loss"]) > NOTABLE_NATS
    ):
        yield f"The teacher is {gap:.3f} nats short of the best response to its learner, which may say anything."
    if summary.get("training_mutual_information", summary["mutual_information"]) < SILENT_NATS:
        yield "The teacher is silent: its messages say nothing about the hypothesis."
