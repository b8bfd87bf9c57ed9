"""Whether groups differ: the p value of the likelihood ratio, by resampling.

The χ² approximation fails where groups have few choices: with ten trials each, identical people would seem to differ.
Shapes use G groups, C cells and M parameter points.
"""

from collections.abc import Iterator

import numpy as np
import torch
from scipy import sparse
from torch import Tensor

from vcc_lightning._utils.seeding import derived_seed
from vcc_lightning.calibration.counts import ChoiceCounts, Memberships
from vcc_lightning.calibration.likelihood import ChoiceModel

FEWEST_RESAMPLES = 199
_MOST_GRID_POINTS, _NEAR_POINTS_PER_PARAMETER = 1_000, 200
_CHUNK_GROUPS = 2_000


def resampled_p_value(model: ChoiceModel, shared: Tensor, counts: ChoiceCounts, resamples: int, seed: int) -> float:
    """The share of `resamples`, drawn with identical groups, whose likelihood ratio reaches the observed ratio.

    `model` predicts all cells, and `shared` [P] is its estimate for all choices. Where the groups are sets of
    participants, the groups' labels are permuted. Otherwise each group answers its own questions again, as the
    shared fit predicts. Every ratio takes its maxima over the same points, so the test holds although they are rough.
    """
    generator, chosen = np.random.default_rng(derived_seed(seed, "p value")), counts.chosen.index.to_numpy(copy=True)
    parts = [model.log_probs(part) for part in _points(model, shared, generator).split(model.chunk_size)]
    log_probs = torch.cat([logs[converged] for logs, converged in parts])

    def ratio(groups: np.ndarray, log_probs: Tensor) -> float:
        values = [log_probs @ part.T for part in torch.from_numpy(groups).split(_CHUNK_GROUPS)]
        return float(
            sum(part.amax(0).sum() for part in values) - torch.stack([part.sum(1) for part in values]).sum(0).max()
        )

    observed = ratio(counts.group_counts(), log_probs[:, chosen])
    if counts.memberships is None:
        samples = _simulated(counts, model.log_probs(shared[None])[0][0].exp().numpy(), generator)
    else:
        samples, log_probs = _dealt(counts.memberships, generator), log_probs[:, chosen]
    as_large = sum(ratio(next(samples), log_probs) >= observed - 1e-9 for _ in range(resamples))
    return (1 + as_large) / (1 + resamples)


def _points(model: ChoiceModel, shared: Tensor, generator: np.random.Generator) -> Tensor:
    """Points [M, P] all over the grid, and around `shared` at every scale from a thousandth of a coordinate up."""
    grid, count = model.space.grid(), _NEAR_POINTS_PER_PARAMETER * len(shared)
    offsets = generator.normal(size=(count, len(shared))) * 10 ** generator.uniform(-3, 0.3, (count, 1))
    near = (shared + torch.from_numpy(offsets)).clamp_min(0).minimum(model.space.upper)
    return torch.cat([shared[None], near, grid[generator.permutation(len(grid))[:_MOST_GRID_POINTS]]])


def _simulated(counts: ChoiceCounts, chances: np.ndarray, generator: np.random.Generator) -> Iterator[np.ndarray]:
    """Endless simulated counts [G, C]. Each group keeps its number of answers, and picks cells by `chances` [C]."""
    cells, groups = counts.cells, counts.group_counts()
    asked = counts.chosen.reset_index(drop=True).groupby("question").indices
    options = {question: own.index.to_numpy() for question, own in cells[~cells["left_out"]].groupby("question")}
    totals = {question: groups[:, columns].sum(1) for question, columns in asked.items()}
    while True:
        sample = np.zeros((len(groups), len(cells)))
        for question, total in totals.items():
            # Counts need not be whole.
            own, trials = options[question], np.ceil(total).astype(np.int64)
            answers = generator.multinomial(trials, chances[own] / chances[own].sum())
            sample[:, own] = answers * (total / trials.clip(1))[:, None]
        yield sample


def _dealt(memberships: Memberships, generator: np.random.Generator) -> Iterator[np.ndarray]:
    """Counts [G, chosen cells] without end, with the groups' labels permuted.

    An id that is in several groups has its own labels permuted. That holds whether it is one person, or several who
    were each numbered from 1. The ids that are in one group exchange labels with each other.
    """
    counts, participant, group = memberships
    block = np.where(np.bincount(participant)[participant] > 1, participant, -1)
    places, pairs = np.argsort(block, kind="stable"), np.arange(len(group))
    while True:
        labels = group[np.lexsort((generator.random(len(group)), block))]
        yield (sparse.csr_array((np.ones(len(pairs)), (labels, places))) @ counts).toarray()
