"""The loss of the best teacher for a learner, where messages are too many to sum over.

At δ = 0 that loss is -ε E_h log E_{d~μ} p(h|d)^(1/ε). Importance sampling estimates it, with half of the messages drawn
from μ and half from the trained teacher. The estimate errs on the high side.
"""

import math
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor

from vcc_lightning._utils.seeding import seeded_generator
from vcc_lightning.channels.messages import Messages
from vcc_lightning.evaluation.base import NOTABLE_NATS
from vcc_lightning.scoring import shuffled
from vcc_lightning.tables.images import Hypotheses, as_rows, some_of

_PAIRS, _ENTRIES, _FEWEST_DRAWS = 4_000, 1_000_000_000, 16
_NOISE_DRAWS, _SMALLEST_EPSILON = 8, 1e-6


@torch.no_grad()
def estimated_best_teacher(channel: Messages, points: Hypotheses, trained: Mapping[str, Any]) -> dict[str, Any]:
    """`best_teacher_loss` on the scored `points`, with its standard error. `trained` has the trained pair's metrics."""
    game, epsilon = channel.likelihood.candidates, max(channel.objective.epsilon, _SMALLEST_EPSILON)
    pairs = channel.affordable(min(_PAIRS, max(_ENTRIES // channel.entries_per_hypothesis(2), 32)), 0.12)
    most, rows = max(pairs // _FEWEST_DRAWS // game, 1) * game, shuffled(as_rows(some_of(points, 10_000)))
    distinct, counts = rows.unique(dim=0, return_counts=True)
    is_whole = game == 1 and len(distinct) <= most and len(rows) == len(points)
    rows = distinct if is_whole else channel.whole_games(rows[: max(most, 2)])
    shares = counts / counts.sum() if is_whole else torch.full([len(rows)], 1 / len(rows))
    draws, generator = max(pairs // len(rows), 2), seeded_generator(0, "best teacher")
    parts = [_log_probs(channel, part, draws, generator) for part in channel.in_parts(rows, 2 * draws)]
    log_learner, log_prior, log_teacher = torch.cat(parts, -1)

    log_weights = log_learner / epsilon + log_prior - torch.logaddexp(log_prior, log_teacher) + math.log(2)
    best = -epsilon * (log_weights.logsumexp(0) - math.log(2 * draws))
    # Each draw's effect on the estimate, by the delta method.
    effects = -epsilon * 2 * draws * log_weights.softmax(0)
    if is_whole:
        loss, variance = shares.double() @ best, shares.double().square() @ effects.var(0) / (2 * draws)
        variance += shares.double() @ (best - loss).square() / len(points)
    else:
        # The gap between the two teachers varies far less between rows than either loss does.
        gaps = (epsilon * (log_teacher - log_prior) - log_learner)[:draws].mean(0) - best
        own = trained["distortion"] + channel.objective.epsilon * trained["rate"]
        loss, variance = own - gaps.mean(), gaps.var() / len(gaps) + (trained.get("loss_standard_error") or 0) ** 2
    return {"best_teacher_loss": float(loss), "best_teacher_loss_standard_error": float(variance.sqrt())}


def _log_probs(channel: Messages, rows: Tensor, draws: int, generator: torch.Generator) -> Tensor:
    """log p(h|d), log μ(d) and log q(d|h), [3, 2S, N], for S messages from the teacher and then S from μ."""
    uniform = torch.rand(draws, len(rows), channel.length, generator=generator).to(channel.anchor)
    messages = torch.cat([channel.draw(rows, channel.noise(len(rows), draws, generator)), channel.prior.draw(uniform)])
    noises = [channel.noise(len(rows), 2 * draws, generator) for _ in range(_NOISE_DRAWS if channel.error_rate else 1)]
    log_learner = torch.stack([channel.log_learner_of(rows, channel.transmit(messages, own)) for own in noises]).mean(0)
    found = log_learner, channel.log_prior_of(messages), channel.teach(rows).log_prob(messages)
    return torch.stack([own.double() for own in found])


def best_teacher_notes(channel: Messages, summary: Mapping[str, Any]) -> Iterator[str]:
    """Sentences on the gap to the best teacher, and on how that teacher's loss was found."""
    gap, error = summary["loss"] - summary["best_teacher_loss"], summary["best_teacher_loss_standard_error"]
    advantages = {
        "pays no δ": channel.objective.delta,
        "sees the hypothesis itself": channel.observation_shape,
        "knows the other candidates": not channel.likelihood.has_density,
    }
    extras = " and ".join(text for text, is_had in advantages.items() if is_had and error is not None)
    if gap > NOTABLE_NATS:
        yield f"The teacher is {gap:.3f} nats short of the best response to its learner, which may say anything."
    if error is not None:
        yield "The best teacher's loss is estimated by importance sampling, which errs on the high side." + (
            f" That teacher also {extras}, so some of the gap cannot be closed." if extras else ""
        )
