"""The evaluator for messages: exact or drawn scores, the language's structure, and residual k-means beside it."""

import math
from collections.abc import Iterator
from functools import partial
from typing import Any

import pandas as pd
import torch
from matplotlib.figure import Figure
from torch import Tensor

from vcc_lightning._utils.seeding import seeded_generator
from vcc_lightning.channels.messages import Messages
from vcc_lightning.classical.kmeans import residual_kmeans, residuals
from vcc_lightning.evaluation.base import (
    NOTABLE_NATS,
    RESPONSE_ENTRIES,
    Evaluator,
    Summary,
    bounds_in_words,
    prediction_table,
)
from vcc_lightning.evaluation.message_figure import message_figure
from vcc_lightning.evaluation.recovery_figure import recovered_means
from vcc_lightning.language import MOST_PAIRED_ROWS
from vcc_lightning.marginals import PointCloud
from vcc_lightning.modules.monitor import labelled_sample
from vcc_lightning.modules.queries import learner_cost, log_prior_of
from vcc_lightning.tables.images import Hypotheses, as_rows, row_batches, some_of

LANGUAGE_FILE = "language.csv"
# The best teacher is found within these numbers of messages and of the learner's outputs.
_MOST_MESSAGES, _MOST_BELIEF_ENTRIES = 200_000, 20_000_000
_LANGUAGE_ROWS = 10_000
_KMEANS_ENTRIES, _KMEANS_PRODUCTS = 10_000_000, 1_000_000_000
_TRAINED = {
    "enumerate": "summed over all messages",
    "sample": "drew messages for the score function, which is unbiased",
    "gumbel": "drew messages by straight-through Gumbel-softmax, whose gradient is biased",
    "straight_through": "drew ordered symbols, whose straight-through gradient is biased",
}


class MessageEvaluator(Evaluator):
    channel: Messages

    @property
    def can_sum(self) -> bool:
        """Whether the learner's beliefs for all messages are affordable."""
        channel = self.channel
        return channel.scores_exactly or channel.count <= min(
            _MOST_MESSAGES, _MOST_BELIEF_ENTRIES / channel.belief_entries
        )

    def measure(self, points: Hypotheses) -> dict[str, Any]:
        values = super().measure(points)
        values = {f"{name}_bounds": [values[name]] * 2 for name in ("marginal_kl", "mutual_information")} | values
        errors = self.scored.standard_errors if self.scored.draws else {}
        return values | {f"{name}_standard_error": errors.get(name) for name in ("loss", "success") if name in values}

    def references(self, trained: Summary) -> dict[str, Any]:
        values = language_summary(self) | {"best_teacher_loss": self._best_teacher_loss()}
        return values | ({} if self.module.attribute_values else self._reconstruction())

    def findings(self, summary: Summary) -> Iterator[str]:
        trained, best = _TRAINED[summary["estimator"]], summary["best_teacher_loss"]
        if summary["loss_standard_error"] is None:
            yield f"Training {trained}. These scores are exact sums."
        else:
            yield f"Training {trained}. These scores draw real messages.{bounds_in_words(summary)}"
        if best is not None and (gap := summary["loss"] - best) > NOTABLE_NATS:
            yield f"The teacher is {gap:.3f} nats short of the best response to its learner, which may say anything."
        yield from super().findings(summary)

    def figure(self, summary: Summary) -> Figure:
        if not self.module.attribute_values:
            return super().figure(summary)
        return message_figure(
            self.channel, self.figure_points(), self.coordinates, self.module.attribute_values, summary
        )

    def tables(self) -> dict[str, pd.DataFrame]:
        return language_table(self)

    def _best_teacher_loss(self) -> float | None:
        """The loss with a teacher that may say anything. None if that is unaffordable, or not comparable."""
        channel = self.channel
        is_comparable = channel.is_reconstructing and not (self.objective.delta and self.scored.draws)
        if not (is_comparable and self.can_sum and channel.count * len(self.points) <= RESPONSE_ENTRIES):
            return None
        values, converged = self.with_best_teacher(partial(learner_cost, channel), log_prior_of(channel))
        return values["loss"] if converged else None

    def _reconstruction(self) -> dict[str, float | None]:
        """R² of the learner's mean for the likeliest message, and that of residual k-means with as many bits."""
        channel, source = self.channel, self.source
        points, centres = (
            some_of(self.points, _LANGUAGE_ROWS),
            round(math.exp(math.log(channel.count) / channel.length)),
        )
        most = min(_KMEANS_ENTRIES, _KMEANS_PRODUCTS // (centres * channel.length)) // channel.dimension
        rows = (
            as_rows(some_of(source.marginal.rows, max(most, 1)))
            if isinstance(source.marginal, PointCloud)
            else source.sample(min(most, _LANGUAGE_ROWS), "k-means")
        )
        has_peer = channel.is_reconstructing and len(rows) >= centres
        codebooks = (
            residual_kmeans(rows, centres, channel.length, seeded_generator(source.seed, "k-means")) if has_peer else []
        )
        sums: Any = 0
        errors = torch.zeros(2, dtype=torch.float64)
        for batch in row_batches(points):
            # From a near origin, so that the variance keeps its digits.
            own, origin = batch[:, : channel.dimension], rows[0, : channel.dimension] if len(rows) else 0
            sums = sums + torch.stack([own - origin, (own - origin).square()]).sum(1)
            errors += torch.stack(
                [(own - recovered_means(channel, batch)).square().sum(), residuals(own, codebooks).square().sum()]
            )
        total = float((sums[1] - sums[0].square() / len(points)).sum())
        ours, peers = (1 - error / total if total > 0 else None for error in errors.tolist())
        return {"r_squared": ours, "residual_kmeans_r_squared": peers if has_peer else None}


def spoken_hypotheses(evaluator: Evaluator) -> tuple[Tensor, pd.DataFrame]:
    """The hypotheses [N, D] that show the language, and the columns that identify them.

    For attributes they are the distinct combinations, held-out ones too. Otherwise they are some of the scored rows.
    """
    source = evaluator.source
    if not evaluator.module.attribute_values:
        most = min(MOST_PAIRED_ROWS, max(_KMEANS_ENTRIES // source.dimension, 100))
        positions = some_of(torch.arange(len(source.scoring_points)), most)
        return as_rows(source.scoring_points[positions]), source.identify(positions)
    rows = torch.cat([source.sample(10 * _LANGUAGE_ROWS, "language"), as_rows(source.scoring_points)])
    return some_of(rows.unique(dim=0), _LANGUAGE_ROWS), pd.DataFrame()


def language_summary(evaluator: Evaluator) -> dict[str, Any]:
    """The estimator that training used, and the measures of `language_metrics`."""
    channel, source = evaluator.channel, evaluator.source
    if source.scoring_labels is None:
        hypotheses, labels = some_of(spoken_hypotheses(evaluator)[0], MOST_PAIRED_ROWS), None
    else:
        most = min(MOST_PAIRED_ROWS, max(_KMEANS_ENTRIES // source.dimension, 100))
        hypotheses, labels = labelled_sample(source, most, distinct=False)
    return {"estimator": channel.training_estimator} | channel.language_scores(hypotheses, labels)


@torch.no_grad()
def language_table(evaluator: Evaluator) -> dict[str, pd.DataFrame]:
    """language.csv: hypotheses with their likeliest messages."""
    (hypotheses, identifiers), is_row = spoken_hypotheses(evaluator), len(evaluator.source.shape) == 1
    predictions = torch.cat([evaluator.channel.predictions(part) for part in evaluator.channel.in_parts(hypotheses, 1)])
    names = evaluator.coordinates if is_row else None
    return {LANGUAGE_FILE: prediction_table(evaluator.module, predictions, hypotheses, names, identifiers)}
