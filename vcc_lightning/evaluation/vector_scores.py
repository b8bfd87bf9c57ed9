"""Scoring agents whose data are vectors beside their references, and putting that result in words."""

import math
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor

from vcc_lightning._utils.seeding import seeded_generator
from vcc_lightning._utils.terminal import format_table
from vcc_lightning.agents.base import DEFAULT_VARIANCE_FLOOR
from vcc_lightning.agents.vectors import VectorChannel, log_normal
from vcc_lightning.datamodules.hypotheses import HypothesisSource
from vcc_lightning.evaluation.scores import NOTABLE_NATS, SILENT_NATS, scored_metric, some_of
from vcc_lightning.exact.linear import LINEAR_POINTS, best_linear_pair
from vcc_lightning.marginals import PointCloud
from vcc_lightning.metrics import format_metrics
from vcc_lightning.modules.communication import CommunicationModule
from vcc_lightning.tables.images import Hypotheses, as_rows, row_batches

_IMPORTANCE_DRAWS = 256
_IMPORTANCE_ENTRIES, _FEWEST_POINTS, _MOST_POINTS = 10**8, 32, 2_000
_STEP_ENTRIES = 2_000_000
_BOUND_POINTS = 10_000
_TRAINING_ROWS = 5_000


@torch.no_grad()
def vector_scores(module: CommunicationModule) -> dict[str, Any]:
    """The metrics of a fitted module's agents and their references, on the CPU."""
    channel: Any = module.channel
    source, points = module.source, module.source.scoring_points
    metrics = scored_metric(channel, module.objective, points, source.marginal).compute()
    values: dict[str, Any] = {"cc": None, **{name: float(value) for name, value in metrics.items()}}
    rates: Any = sum(channel(batch).rates.double().sum(0) for batch in row_batches(points)) / len(points)
    generator = seeded_generator(source.seed, "importance sampling")
    high = _batch_marginal_kl(channel, some_of(points, _BOUND_POINTS), generator)
    values |= {
        "log_likelihood": _importance_gap(channel, points, generator) - values["distortion"] - values["rate"],
        "marginal_kl_bounds": [values["marginal_kl"], max(min(high, values["rate"]), values["marginal_kl"])],
        "dimension_rates": rates.tolist(),
        "active_dimensions": int((rates > SILENT_NATS).sum()),
        **_simple_pairs(module, source, values),
    }
    if isinstance(source.marginal, PointCloud):
        rows = some_of(source.marginal.rows, _TRAINING_ROWS)
        fitted = scored_metric(channel, module.objective, rows, source.marginal).compute()
        values |= {f"training_{name}": float(fitted[name]) for name in ("loss", "mutual_information")}
    return values


def _importance_gap(channel: VectorChannel, points: Hypotheses, generator: torch.Generator) -> float:
    """How far log ∫ p(h|d) μ(d) lies above -(distortion + rate), on some of `points`.

    The gap varies far less between hypotheses than either side does, so a few of them give it for all.
    """
    entries = _IMPORTANCE_DRAWS * math.prod(channel.shape)
    chosen = some_of(points, min(max(_IMPORTANCE_ENTRIES // entries, _FEWEST_POINTS), _MOST_POINTS))
    gaps, size, half = [], min(max(_STEP_ENTRIES // entries, 1), 32), _IMPORTANCE_DRAWS // 2
    for first in range(0, len(chosen), size):
        hypotheses = as_rows(chosen[first : first + size])
        mean, scale = channel.predictions(hypotheses).double().unbind(1)
        noise = torch.randn(_IMPORTANCE_DRAWS, *mean.shape, generator=generator, dtype=torch.float64)
        # Half of the draws are twice as wide, since a teacher is usually narrower than the learner's posterior.
        noise[half:] *= 2
        data = mean + scale * noise
        log_joint = channel.log_learner_of(hypotheses, data).double() + log_normal(data)
        log_teacher = log_normal(data, mean, scale)
        log_proposal = torch.logaddexp(log_teacher, log_normal(data, mean, 2 * scale)) - math.log(2)
        log_evidence = (log_joint - log_proposal).logsumexp(0) - math.log(_IMPORTANCE_DRAWS)
        gaps.append(log_evidence - (log_joint - log_teacher)[:half].mean(0))
    return float(torch.cat(gaps).mean())


def _batch_marginal_kl(channel: VectorChannel, points: Hypotheses, generator: torch.Generator) -> float:
    """An upper bound on marginal_kl, with f_T taken as the mean of q(d|h) over `points`, each one's own included."""
    mean, scale = torch.cat([channel.predictions(batch) for batch in row_batches(points)]).double().unbind(1)
    # A few points are drawn from repeatedly, or the noise would be larger than the bound.
    noise = torch.randn(_BOUND_POINTS // len(mean), *mean.shape, generator=generator, dtype=torch.float64)
    data, precision = (mean + scale * noise).flatten(0, 1), scale**-2
    weights, bias = torch.cat([-precision / 2, mean * precision], 1).T, log_normal(torch.zeros(()), mean, scale)
    parts = torch.cat([data.square(), data], 1).split(_STEP_ENTRIES // len(mean))
    log_marginal = torch.cat([torch.addmm(bias, part, weights).logsumexp(1) for part in parts]) - math.log(len(mean))
    return float((log_marginal - log_normal(data)).mean())


def _simple_pairs(module: CommunicationModule, source: HypothesisSource, trained: Mapping[str, Any]) -> dict[str, Any]:
    """The losses of the best linear pair, or under another likelihood than the Gaussian of the best silent one."""
    sample, points = source.sample(LINEAR_POINTS, "reference"), source.scoring_points
    values: dict[str, Any] = dict.fromkeys(("best_linear_loss", "best_linear_cc", "best_silent_loss"))
    if module.representation.likelihood == "bernoulli":
        share = (sample.sum(0) + 0.5) / (len(sample) + 1)
        mean: Tensor = sum(batch.sum(0) for batch in row_batches(points)) / len(points)  # type: ignore[assignment]
        values["best_silent_loss"] = -float((mean * share.log() + (1 - mean) * (-share).log1p()).sum())
    elif sizes := module.channel.value_counts:
        log_shares = (
            (module.channel.shaped(sample).sum(0) + 0.5) / (len(sample) + torch.tensor(sizes)[:, None] / 2)
        ).log()
        values["best_silent_loss"] = -float(log_shares.gather(1, as_rows(points).long().T).mean(1).sum())
    elif pair := best_linear_pair(sample, module.representation.data, module.epsilon):
        values["best_linear_loss"] = loss = float(pair.terms(row_batches(points)).loss)
        values["best_linear_cc"] = None if trained["cc"] is None else loss + trained["cc"] - trained["loss"]
    return values


def vector_table(summary: Mapping[str, Any]) -> str:
    """A run's `summary` as a table, with the trained result above its references."""
    entropy = None if summary["cc"] is None else summary["loss"] - summary["cc"]
    rows = {
        "trained teacher and learner": summary["loss"],
        "this learner's -log_likelihood": -summary["log_likelihood"],
        "best linear pair, at δ = 0": summary["best_linear_loss"],
        "best silent pair": summary["best_silent_loss"],
    }
    cells = [
        [f"In nats, on {summary['scored_points']:,} {summary['scored_on']}:", "loss", *(["cc"] if entropy else [])]
    ]
    for label, loss in rows.items():
        if loss is not None:
            cells.append([f"  {label}", f"{loss:z.4f}", *([f"{loss - entropy:z.4f}"] if entropy else [])])
    lines = [format_table(cells), f"  {format_metrics(summary)} (at most {summary['marginal_kl_bounds'][1]:z.4f})"]
    if "training_loss" in summary and summary["scored_on"] != "rows":
        lines.append(f"  loss on the training rows {summary['training_loss']:z.4f}")
    return "\n".join(lines)


def vector_notes(summary: Mapping[str, Any], module: CommunicationModule) -> Iterator[str]:
    """Sentences on the dimensions in use, on the gaps to the references, and on what the loss cannot tell."""
    used, (low, high) = summary["active_dimensions"], summary["marginal_kl_bounds"]
    count, epsilon, delta = len(summary["dimension_rates"]), module.epsilon, module.delta
    if not used or summary["mutual_information"] < SILENT_NATS:
        yield f"The teacher is silent: it uses 0 of its {count} dimensions. Try a lower model.epsilon."
    else:
        yield f"The teacher uses {used} of its {count} dimensions, each with a rate above {SILENT_NATS} nats."
    if epsilon == 1 and not delta:
        gap = max(summary["loss"] + summary["log_likelihood"], 0)
        yield f"The teacher is {gap:.3f} nats short of the best response to its learner, which need not be Gaussian."
    else:
        yield "The log-likelihood is the best loss for this learner only at ε = 1 and δ = 0."
    for name in ("linear", "silent"):
        lead = (
            0 if summary[f"best_{name}_loss"] is None else summary["loss"] - delta * low - summary[f"best_{name}_loss"]
        )
        if lead > NOTABLE_NATS and (name == "silent" or not delta):
            yield f"The best {name} pair is {lead:.3f} nats better: the networks need more steps, or have overfitted."
    if delta * (high - low) > NOTABLE_NATS:
        yield (
            f"The loss takes marginal_kl at its lower bound. At the upper one it would be {delta * (high - low):.3f} "
            "nats higher, but that bound is loose where the mutual information nears the log of the number of points."
        )
    floor = getattr(module.learner, "variance_floor", None)
    if epsilon < 1 and module.representation.family in ("diagonal", "full", "tied") and floor == DEFAULT_VARIANCE_FLOOR:
        yield (
            "Below ε = 1 this learner can lower the loss without end, by hearing one coordinate ever more exactly. "
            "For a loss with a minimum, set model.covariance to spherical, or set model.learner.variance_floor."
        )
