"""The evaluator for vectors: the log-likelihood, and the best linear or silent pair."""

import math
from collections.abc import Iterator
from typing import Any

import torch
from matplotlib.figure import Figure
from torch import Tensor

from vcc_lightning._utils.seeding import seeded_generator
from vcc_lightning.agents.likelihoods import DiscreteLikelihood, GaussianLikelihood
from vcc_lightning.channels.base import SILENT_NATS
from vcc_lightning.channels.vectors import Vectors, dimension_rates, log_normal
from vcc_lightning.classical.gaussians import is_round
from vcc_lightning.classical.linear import LINEAR_POINTS, best_linear_pair
from vcc_lightning.evaluation.base import NOTABLE_NATS, Evaluator, Summary
from vcc_lightning.evaluation.vector_figure import vector_figure
from vcc_lightning.tables.images import Hypotheses, as_rows, row_batches, some_of

_IMPORTANCE_DRAWS = 256
_IMPORTANCE_ENTRIES, _FEWEST_POINTS, _MOST_POINTS = 10**8, 32, 2_000
_STEP_ENTRIES = 2_000_000


class VectorEvaluator(Evaluator):
    channel: Vectors
    most_training_rows = 5_000

    def references(self, trained: Summary) -> dict[str, Any]:
        channel, points = self.channel, self.points
        rates: Any = sum(dimension_rates(*channel.moments(batch)).double().sum(0) for batch in row_batches(points))
        generator = seeded_generator(self.source.seed, "importance sampling")
        return {
            "log_likelihood": _importance_gap(channel, points, generator) - trained["distortion"] - trained["rate"],
            "dimension_rates": (rates / len(points)).tolist(),
            "active_dimensions": int((rates / len(points) > SILENT_NATS).sum()),
            **self._simple_pairs(trained),
        }

    def table(self, summary: Summary) -> str:
        return f"{super().table(summary)}, log_likelihood {summary['log_likelihood']:z.4f}"

    def findings(self, summary: Summary) -> Iterator[str]:
        used, (low, high) = summary["active_dimensions"], summary["marginal_kl_bounds"]
        count, epsilon, delta = len(summary["dimension_rates"]), self.objective.epsilon, self.objective.delta
        if not used or summary["mutual_information"] < SILENT_NATS:
            yield f"The teacher is silent: it uses 0 of its {count} dimensions. Try a lower model.epsilon."
        else:
            yield f"The teacher uses {used} of its {count} dimensions, each with a rate above {SILENT_NATS} nats."
        if epsilon == 1 and not delta:
            gap = max(summary["loss"] + summary["log_likelihood"], 0)
            yield (
                f"The teacher is {gap:.3f} nats short of the best response to its learner, which need not be Gaussian."
            )
        else:
            yield "The log-likelihood is the best loss for this learner only at ε = 1 and δ = 0."
        for name in ("linear", "silent"):
            best = summary[f"best_{name}_loss"]
            lead = 0 if best is None else summary["loss"] - delta * low - best
            if lead > NOTABLE_NATS and (name == "silent" or not delta):
                yield (
                    f"The best {name} pair is {lead:.3f} nats better: the networks need more steps, or have overfitted."
                )
        if delta * (high - low) > NOTABLE_NATS:
            yield (
                f"The loss takes marginal_kl at its lower bound. At the upper one it would be "
                f"{delta * (high - low):.3f} nats higher, but that bound is loose where the mutual information nears "
                "the log of the number of points."
            )
        if epsilon < 1 and self.channel.may_diverge and not is_round(self.channel.likelihood.family):
            yield (
                "Below ε = 1 this learner can lower the loss without end, by hearing one coordinate ever more exactly. "
                "For a loss with a minimum, set model.covariance to spherical, or set model.learner.variance_floor."
            )

    def figure(self, summary: Summary) -> Figure:
        return vector_figure(self.channel, self.figure_points(), self.coordinates, summary)

    def _simple_pairs(self, trained: Summary) -> dict[str, Any]:
        """The losses of the best linear pair, or under a discrete likelihood of the best silent pair."""
        sample = self.source.sample(LINEAR_POINTS, "reference")
        points = self.points
        likelihood = self.channel.likelihood
        values: dict[str, Any] = dict.fromkeys(("best_linear_loss", "best_linear_cc", "best_silent_loss"))
        if isinstance(likelihood, DiscreteLikelihood):
            # Each value counts as half a row more than the sample has.
            sizes = torch.tensor(likelihood.value_counts or [2])
            spread = sizes.repeat_interleave(int(sizes.max())) if likelihood.value_counts else sizes
            log_shares = ((likelihood.statistics(sample).sum(0) + 0.5) / (len(sample) + spread / 2)).log()
            total: Tensor = sum(likelihood.statistics(batch).sum(0) for batch in row_batches(points))  # type: ignore[assignment]
            values["best_silent_loss"] = -float(total @ log_shares) / len(points)
        elif isinstance(likelihood, GaussianLikelihood) and (
            pair := best_linear_pair(sample, self.channel.size, self.objective.epsilon)
        ):
            values["best_linear_loss"] = loss = float(pair.terms(row_batches(points)).loss)
            values["best_linear_cc"] = None if trained["cc"] is None else loss + trained["cc"] - trained["loss"]
        return values


def _importance_gap(channel: Vectors, points: Hypotheses, generator: torch.Generator) -> float:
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
