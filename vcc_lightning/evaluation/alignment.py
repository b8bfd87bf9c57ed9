"""Cross-play where data are vectors or messages: aligning one pair's data with another's, in a way that keeps μ."""

from collections.abc import Callable, Iterator, Sequence
from itertools import product
from typing import Any

import numpy as np
import torch
from scipy.linalg import orthogonal_procrustes
from scipy.optimize import linear_sum_assignment
from torch import Tensor, nn
from torch.nn.functional import one_hot

from vcc_lightning.channels.base import Channel
from vcc_lightning.evaluation.crossplay import CrossplayLosses
from vcc_lightning.evaluation.pairs import pair_scores
from vcc_lightning.objective import Objective
from vcc_lightning.scoring import score_rows
from vcc_lightning.tables.images import Hypotheses, row_batches

_ALL_DRAWS = 20_000


@torch.no_grad()
def aligned_losses(
    channels: Sequence[Channel], objectives: Sequence[Objective], scored: Hypotheses, points: Hypotheses
) -> CrossplayLosses:
    """The loss of each teacher with each learner on the `scored` rows. `points` are those, dealt into any games.

    An alignment that does worse than none is not taken.
    """
    count, draws = len(channels), max(_ALL_DRAWS // len(points), 1)
    data = [_draw(channel, points, draws) for channel in channels]
    losses, descriptions = np.zeros((2, count, count)), np.empty((count, count), dtype=object)
    for teacher, (channel, objective) in enumerate(zip(channels, objectives, strict=True)):
        # Only the distortion changes with the learner, and the same draws give its change with little noise.
        rest = score_rows(channel, objective, scored).values["loss"] - _distortion(channel, points, data[teacher])
        for learner, other in enumerate(channels):
            options = [_align(channel, data[teacher], data[wanted]) for wanted in (teacher, learner)]
            plain = rest + _distortion(other, points, data[teacher])
            aligned = rest + _distortion(other, points, _relabel(other, options[1])(data[teacher]))
            losses[:, teacher, learner] = plain, min(aligned, plain)
            descriptions[teacher, learner] = options[aligned < plain]
    return CrossplayLosses(losses[0], losses[1], descriptions, ("As they are", "After aligning the data"))


def _parts(channel: Channel, points: Hypotheses, draws: int) -> Iterator[Tensor]:
    return (
        part for rows in row_batches(points, channel.likelihood.candidates) for part in channel.in_parts(rows, draws)
    )


def _draw(channel: Channel, points: Hypotheses, draws: int) -> Tensor:
    """The teacher's data as the learner hears them, [S, N, ...]."""
    generator, data = torch.Generator().manual_seed(0), []
    for rows in _parts(channel, points, draws):
        noise = channel.noise(len(rows), draws, generator)
        data.append(channel.transmit(channel.draw(rows, noise), noise))
    return torch.cat(data, 1)


def _distortion(channel: Channel, points: Hypotheses, data: Tensor) -> float:
    first, total = 0, 0.0
    for rows in _parts(channel, points, len(data)):
        total -= float(channel.log_learner_of(rows, data[:, first : first + len(rows)]).double().mean(0).sum())
        first += len(rows)
    return total / first


def _align(channel: Any, own: Tensor, wanted: Tensor) -> Any:
    """As plain lists, the map that brings the data `own` closest to `wanted`, both [S, N, ...], of the same rows."""
    if channel.is_continuous:
        found = orthogonal_procrustes(own.double().mean(0), wanted.double().mean(0))[0]
        return (np.eye(len(found)) if own is wanted else found).tolist()
    length, size = channel.length, channel.size
    positions, symbols = np.arange(length), np.tile(np.arange(size), (length, 1))
    if own is not wanted:
        chances: Any = [sum(one_hot(draw, size).double() for draw in data) / len(data) for data in (wanted, own)]
        together = torch.einsum("njb,nia->jiab", *(part - part.mean(0) for part in chances)).numpy()
        if channel.end_probability:
            # μ is kept only if each position, and the symbol that ends a message, stay where they are.
            together[np.arange(length), np.arange(length), 0, 0] += 1e3 * own.numel()
        best = {pair: linear_sum_assignment(together[pair], maximize=True) for pair in product(range(length), repeat=2)}
        merits = np.reshape([together[pair][match].sum() for pair, match in best.items()], (length, length))
        positions = linear_sum_assignment(merits, maximize=True)[1]
        symbols = np.array([best[pair][1] for pair in enumerate(positions)])
    return {"positions": positions.tolist(), "symbols": symbols.tolist()}


class _Relabelled(nn.Module):
    """A learner that hears each datum under another label."""

    def __init__(self, learner: nn.Module, relabel: Callable[[Tensor], Tensor]) -> None:
        super().__init__()
        self.learner, self.relabel = learner, relabel

    def forward(self, data: Tensor, *candidates: Tensor) -> Any:
        return self.learner(self.relabel(data).to(data.dtype), *candidates)


def task_scores(channels: Sequence[Channel], relabellings: Any, rows: Hypotheses) -> dict[str, np.ndarray]:
    """A game's accuracy or the success on attributes [2, R, R], as the pairs are and under their `relabellings`."""
    likelihood, count = channels[0].likelihood, len(channels)
    if (likelihood.has_density and not likelihood.value_counts) or not all(own.has_known_noise for own in channels):
        return {}
    name, scores = "success" if likelihood.has_density else "accuracy", np.zeros((2, count, count))
    for teacher, learner in product(range(count), repeat=2):
        other = channels[learner]
        for at, listener in enumerate(
            (other.learner, _Relabelled(other.learner, _relabel(other, relabellings[teacher, learner])))
        ):
            pair = channels[teacher].with_parts({"learner": listener, "standardizer": other.standardizer})
            scores[at, teacher, learner] = pair_scores(pair, rows).values[name]
    return {name: scores}


def _relabel(channel: Channel, description: Any) -> Callable[[Tensor], Tensor]:
    """The map of data that a relabelling's `description` stands for."""
    if channel.is_continuous:
        return lambda data: data.double() @ torch.tensor(description, dtype=torch.float64)
    if channel.length:
        return lambda data: torch.tensor(description["symbols"])[
            torch.arange(data.shape[-1]), data[..., description["positions"]]
        ]
    # A symbol that only noise can bring keeps its label.
    return lambda data: torch.tensor([*description, *range(channel.size, channel.learner_inputs)])[data]
