"""The evaluator for messages: exact or drawn scores, the language's structure, and residual k-means beside it."""

import math
from collections.abc import Iterator
from functools import partial
from typing import Any

import torch
from matplotlib.figure import Figure

from vcc_lightning._utils.seeding import seeded_generator
from vcc_lightning.channels.base import UNLIMITED
from vcc_lightning.channels.messages import Messages
from vcc_lightning.classical.kmeans import codebook_rows, residual_kmeans, residuals
from vcc_lightning.evaluation.base import (
    RESPONSE_ENTRIES,
    Evaluator,
    Summary,
    bounds_in_words,
)
from vcc_lightning.evaluation.best_teacher import best_teacher_notes, estimated_best_teacher
from vcc_lightning.evaluation.message_figure import message_figure
from vcc_lightning.evaluation.recovery_figure import are_images, recovered_means
from vcc_lightning.marginals import PointCloud
from vcc_lightning.modules.queries import learner_cost, log_prior_of
from vcc_lightning.tables.images import Hypotheses, row_batches, some_of

# The best teacher is found within these numbers of messages and of the learner's outputs.
_MOST_MESSAGES, _MOST_BELIEF_ENTRIES = 200_000, 20_000_000
_LANGUAGE_ROWS = 10_000
_KMEANS_PRODUCTS = 30_000_000_000
_TRAINED = {
    "enumerate": "summed over all messages",
    "sample": "drew messages for the score function, which is unbiased",
    "gumbel": "drew messages by straight-through Gumbel-softmax, whose gradient is biased",
    "beam": "took the teacher's best response by a beam search",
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
        values = self._best_teacher(trained)
        return values | ({} if self.module.attribute_values else self._reconstruction())

    def findings(self, summary: Summary) -> Iterator[str]:
        trained = "followed the given messages" if self.source.datum_shape else _TRAINED[summary["estimator"]]
        if summary["loss_standard_error"] is None:
            yield f"Training {trained}. These scores are exact sums."
        else:
            yield f"Training {trained}. These scores draw real messages.{bounds_in_words(summary)}"
        yield from best_teacher_notes(self.channel, summary)
        yield from super().findings(summary)

    def figure(self, summary: Summary) -> Figure:
        if not self.module.attribute_values:
            return super().figure(summary)
        return message_figure(
            self.channel, self.figure_points(), self.coordinates, self.module.attribute_values, summary
        )

    def _best_teacher(self, trained: Summary) -> dict[str, float | None]:
        """The loss with a teacher that may say anything: summed over all messages if that is affordable."""
        channel = self.channel
        is_comparable = channel.is_reconstructing and not (self.objective.delta and self.scored.draws)
        is_affordable = channel.count * len(self.points) <= RESPONSE_ENTRIES and channel.most_sequences == UNLIMITED
        if is_comparable and is_affordable and self.can_sum:
            values, converged = self.with_best_teacher(partial(learner_cost, channel), log_prior_of(channel))
            if converged:
                return {"best_teacher_loss": values["loss"], "best_teacher_loss_standard_error": None}
        return estimated_best_teacher(channel, self.points, trained)

    def _reconstruction(self) -> dict[str, float | None]:
        """The error of the learner's mean for the likeliest message, and that of residual k-means with as many bits."""
        channel, source, points = (
            self.channel,
            self.source,
            some_of(self.points, self.channel.affordable(_LANGUAGE_ROWS)),
        )
        centres = round(math.exp(math.log(channel.count) / channel.length))
        most = min(codebook_rows(channel.dimension), _KMEANS_PRODUCTS // (centres * channel.length * channel.dimension))
        most = most if isinstance(source.marginal, PointCloud) else min(most, _LANGUAGE_ROWS)
        rows = source.sample(max(most, 1), "k-means", is_capped=False)[:, : channel.dimension]
        # From a near origin, so that the errors and the variance keep their digits.
        origin, scale = rows.mean(0), rows.std().nan_to_num().clamp_min(1e-300)
        has_peer, generator = (
            channel.is_reconstructing and len(rows) >= centres,
            seeded_generator(source.seed, "k-means"),
        )
        rows = rows.sub_(origin).div_(scale).float()
        codebooks = [
            scale * own.double() for own in residual_kmeans(rows, centres, channel.length * has_peer, generator)
        ]
        sums, errors = torch.zeros(2, channel.dimension, dtype=torch.float64), torch.zeros(2, dtype=torch.float64)
        for batch in row_batches(points):
            own = batch[:, : channel.dimension] - origin
            sums += torch.stack([own, own.square()]).sum(1)
            errors += (
                torch.stack([own + origin - recovered_means(channel, batch), residuals(own, codebooks)])
                .square()
                .sum((1, 2))
            )
        total, values = float((sums[1] - sums[0].square() / len(points)).sum()), dict[str, float | None]()
        for prefix, error in zip(("", "residual_kmeans_"), errors.tolist(), strict=True):
            mean = error / (len(points) * channel.dimension)
            found = {"r_squared": 1 - error / total if total > 0 else None, "mean_squared_error": mean}
            if are_images(channel.shape):
                found["psnr"] = 10 * math.log10(_peak(*source.extremes) ** 2 / mean) if mean else None
            values |= {prefix + name: value if has_peer or not prefix else None for name, value in found.items()}
        return values | {"residual_kmeans_bits": channel.length * math.log2(centres) if has_peer else None}


def _peak(low: float, high: float) -> float:
    """The range that PSNR refers to: 1 or 255 for pictures on those scales, and otherwise that of the values."""
    return 1 if 0 <= low <= high <= 1 else 255 if low >= 0 and 127 < high <= 255 else high - low
