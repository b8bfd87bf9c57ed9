"""Cross-play where data are vectors or messages: aligning one pair's data with another's, in a way that keeps μ."""

from collections.abc import Callable, Sequence
from itertools import product
from typing import Any, NamedTuple

import numpy as np
import torch
from scipy.optimize import linear_sum_assignment
from torch import Tensor
from torch.nn.functional import one_hot

from vcc_lightning.agents.channel import Channel
from vcc_lightning.agents.messages import MessageChannel
from vcc_lightning.evaluation.crossplay import CrossplayLosses
from vcc_lightning.metrics import SCORING_DRAWS, ObjectiveMetric, scoring_noise
from vcc_lightning.objective import Objective
from vcc_lightning.tables.images import Hypotheses, row_batches

_ALL_DRAWS = 20_000


class _Alignment(NamedTuple):
    apply: Callable[[Tensor], Tensor]  # to the teacher's data
    description: Any  # as JSON can hold it


@torch.no_grad()
def aligned_losses(channels: Sequence[Channel], objectives: Sequence[Objective], points: Hypotheses) -> CrossplayLosses:
    """The loss of each teacher with each learner on `points`. An alignment that does worse than none is not taken."""
    count, draws = len(channels), max(_ALL_DRAWS // len(points), 1)
    data = [_draw(channel, points, draws) for channel in channels]
    losses, descriptions = np.zeros((2, count, count)), np.empty((count, count), dtype=object)
    for teacher, (channel, objective) in enumerate(zip(channels, objectives, strict=True)):
        # Only the distortion changes with the learner, and the same draws give its change with little noise.
        rest = _self_play(channel, objective, points) - _distortion(channel, points, data[teacher])
        for learner, other in enumerate(channels):
            options = [_align(channel, data[teacher], data[wanted]) for wanted in (teacher, learner)]
            plain = rest + _distortion(other, points, data[teacher])
            aligned = rest + _distortion(other, points, options[1].apply(data[teacher]))
            losses[:, teacher, learner] = plain, min(aligned, plain)
            descriptions[teacher, learner] = options[aligned < plain].description
    return CrossplayLosses(losses[0], losses[1], descriptions, ("As they are", "After aligning the data"))


def _draw(channel: Channel, points: Hypotheses, draws: int) -> Tensor:
    """The teacher's data, [S, N, ...]."""
    generator = torch.Generator().manual_seed(0)
    return torch.cat(
        [channel(rows, channel.noise(len(rows), draws, generator)).data for rows in row_batches(points)], 1
    )


def _self_play(channel: Channel, objective: Objective, points: Hypotheses) -> float:
    metric = ObjectiveMetric(objective)
    for number, batch in enumerate(row_batches(points)):
        for part in batch.split(channel.rows_at_once) if channel.scores_exactly else [batch]:
            metric.update(channel(part, scoring_noise(channel, len(part), SCORING_DRAWS, number)), len(part))
    return float(metric.compute()["loss"])


def _distortion(channel: Channel, points: Hypotheses, data: Tensor) -> float:
    first, total = 0, 0.0
    for rows in row_batches(points):
        total -= float(channel.log_learner_of(rows, data[:, first : first + len(rows)]).double().mean(0).sum())
        first += len(rows)
    return total / first


def _align(channel: Any, own: Tensor, wanted: Tensor) -> _Alignment:
    """The map that brings the data `own` closest to `wanted`, both [S, N, ...], of the same hypotheses."""
    if not isinstance(channel, MessageChannel):
        # Orthogonal Procrustes.
        left, _, right = torch.linalg.svd(own.double().mean(0).T @ wanted.double().mean(0))
        rotation = torch.eye(len(left)).double() if own is wanted else left @ right
        return _Alignment(lambda data: data.double() @ rotation, rotation.tolist())
    length, size = channel.length, channel.vocabulary_size
    positions, symbols = np.arange(length), np.tile(np.arange(size), (length, 1))
    if own is not wanted:
        chances = [one_hot(data, size).double().mean(0) for data in (wanted, own)]
        together = torch.einsum("njb,nia->jiab", *(part - part.mean(0) for part in chances)).numpy()
        best = {pair: linear_sum_assignment(together[pair], maximize=True) for pair in product(range(length), repeat=2)}
        merits = np.reshape([together[pair][match].sum() for pair, match in best.items()], (length, length))
        positions = linear_sum_assignment(merits, maximize=True)[1]
        symbols = np.array([best[pair][1] for pair in enumerate(positions)])
    table = torch.from_numpy(symbols)
    description = {"positions": positions.tolist(), "symbols": symbols.tolist()}
    return _Alignment(lambda data: table[torch.arange(length), data[..., positions]], description)
