"""The start for a tokeniser: residual k-means, and then the two agents' best responses in turn.

This is additive quantisation (Babenko and Lempitsky, 2014), with a rate.
"""

import math
import sys
from typing import Any

import torch
from torch import Tensor

from vcc_lightning._utils.float64 import to_float64
from vcc_lightning._utils.terminal import ProgressDisplay
from vcc_lightning.agents.formats import sum_of_rows
from vcc_lightning.channels.messages import Messages
from vcc_lightning.channels.priors import TablePrior
from vcc_lightning.classical.kmeans import codebook_rows, residual_kmeans, residuals
from vcc_lightning.recipes.plan import Plan, Start

_ROUNDS, _NOISY_ROUNDS = 12, 10
# Noise in the rows leads the search out of local minima. This is its first size, as a multiple of the residual's.
_NOISE = 2.1
_RIDGE, _LLOYD_ROUNDS = 1.0, 10
_BALANCING_STEPS, _BALANCING_STEP = 20, 0.3
_SEARCH_ENTRIES = 4_000_000
_RATE = 1e-3


@torch.no_grad()
def start_tokens(channel: Messages, start: Start) -> Plan:
    """Fit the AdditiveLearner of a channel with a BeamTeacher, unless that learner must stay as it is."""
    learner: Any = channel.learner
    if not start.may_write("learner", channel):
        return Plan((_RATE, _RATE))
    sample = start.sample(codebook_rows(channel.dimension), is_capped=False)
    rows = torch.cat([channel.standardized(part) for part in sample.split(10_000)])
    with ProgressDisplay(sys.stdout) as progress:
        progress.update(f"Starting from residual k-means on {len(rows):,} rows", 0, log=True)
        codebooks = residual_kmeans(rows, channel.size, channel.length, start.generator, _LLOYD_ROUNDS)
        learner.codebooks.copy_(torch.stack(codebooks))
        first = error = _set_variance(learner, residuals(rows, codebooks).square().mean())
        for number in range(_ROUNDS):
            noise = _NOISE * math.sqrt(error) * max(1 - number / _NOISY_ROUNDS, 0)
            messages = _teacher_step(channel, rows, noise, start.generator)
            error = _set_variance(learner, _learner_step(learner.codebooks, messages, rows))
            text = f"round {number + 1}/{_ROUNDS}  R² {1 - error / float(rows.var(0).mean()):.4f}"
            progress.update(text, (number + 1) / _ROUNDS, log=number % 4 == 3)
    change = f"{abs(1 - error / first):.1%} {'below' if error <= first else 'above'}"
    return Plan(
        (_RATE, _RATE),
        description=f"{_ROUNDS} rounds of best responses brought the training rows' squared error {change} that of "
        "residual k-means",
    )


def _teacher_step(channel: Messages, rows: Tensor, noise: float, generator: torch.Generator) -> Tensor:
    """A message [N, L] from the best response for each of `rows` [N, D], after fitting u or a learned μ."""
    teacher: Any = channel.teacher
    beams = []
    for part in rows.split(max(_SEARCH_ENTRIES // (teacher.beam * channel.size + channel.dimension), 1)):
        noisy = (
            part + noise * torch.randn(part.shape, generator=generator, dtype=torch.float32).to(part) if noise else part
        )
        beams.append(teacher.search(noisy, teacher.beam, is_corrected=False))
    messages, costs = (torch.cat(parts, 1) for parts in zip(*beams, strict=True))
    uniform = torch.rand(len(rows), generator=generator, dtype=torch.float32).to(rows)
    teacher.gap.copy_((costs[:2].amax(0) - costs[0]).median().clamp(0.1, 100))
    if channel.is_balanced:
        plain = costs + teacher.potential_of(messages)
        for _ in range(_BALANCING_STEPS):
            teacher.balance(_use(channel, teacher.choice(messages, costs).draw(uniform)), _BALANCING_STEP)
            costs = plain - teacher.potential_of(messages)
    drawn = teacher.choice(messages, costs).draw(uniform)
    if channel.learn_prior and isinstance(channel.prior, TablePrior):
        channel.prior.logits.copy_(_use(channel, drawn).log())
    return drawn


def _use(channel: Messages, messages: Tensor) -> Tensor:
    """Each position's shares of the symbols [L, K] in `messages` [N, L]. Each count gets a half added."""
    counts = channel.anchor.new_full((channel.length, channel.size), 0.5)
    counts.scatter_add_(1, messages.T, channel.prior.is_spoken(messages).T.to(counts))
    return counts / counts.sum(1, keepdim=True)


def _learner_step(codebooks: Tensor, messages: Tensor, rows: Tensor) -> Tensor:
    """Set `codebooks` [L, K, D] by ridge least squares from the one-hot `messages` to `rows`. Returns the error."""
    length, size, _ = codebooks.shape
    table, places = codebooks.view(length * size, -1), messages + size * torch.arange(length, device=rows.device)
    pairs = [
        (own.unsqueeze(1) * len(table) + places).flatten().bincount(minlength=size * len(table)) for own in messages.T
    ]
    gram, sums = to_float64(torch.cat(pairs).view(len(table), -1)), torch.zeros_like(table)
    for own in places.T:
        sums.index_add_(0, own, rows)
    gram.diagonal().add_(_RIDGE)
    table.copy_(torch.cholesky_solve(to_float64(sums), torch.linalg.cholesky(gram)).to(table.dtype))
    return (rows - sum_of_rows(table, messages)).square().mean()


def _set_variance(learner: Any, error: Tensor) -> float:
    learner.tied_spread.copy_(error.clamp_min(learner.variance_floor).log() / learner.likelihood.spread_gain)
    return max(float(error), learner.variance_floor)
