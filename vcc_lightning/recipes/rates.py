"""Learning rates: their schedules, their peaks, and a small loop of Adam for the starts."""

import math
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor, nn

BETAS = (0.9, 0.99)
_RISE = 0.1
_FIRST_RATE, _LAST_RATE = 5e-4, 1e-5


def descend(
    weights: Iterable[Tensor], loss: Callable[[], Tensor], rates: Iterable[float], optimizer: Any = None
) -> torch.optim.Adam:
    """Take a step of Adam on `loss()` at each of the `rates`. Returns the optimiser, for a later call to reuse."""
    optimizer = optimizer or torch.optim.Adam(list(weights), betas=BETAS, fused=True)
    for rate in rates:
        optimizer.param_groups[0]["lr"] = rate
        loss().backward()
        optimizer.step()
        optimizer.zero_grad()
    return optimizer


def one_cycle_rates(peak: float, steps: int) -> list[float]:
    return [peak * one_cycle(step / steps) for step in range(steps)]


def cosine(progress: float, *, end: float = 0.0) -> float:
    """The share of the peak rate, which falls from 1 to `end` as `progress` runs from 0 to 1."""
    return end + (1 - end) * (1 + math.cos(math.pi * progress)) / 2


def one_cycle(progress: float) -> float:
    """The share of the peak rate: a short linear rise, then a cosine down to 0."""
    if progress < _RISE:
        return 0.04 + 0.96 * progress / _RISE
    return cosine((progress - _RISE) / (1 - _RISE))


def paper_rate(progress: float, peak: float | None = None) -> float:
    """The paper's rate at `progress` from 0 to 1, or the same curve from another `peak`."""
    return (peak or _FIRST_RATE) * cosine(progress, end=_LAST_RATE / _FIRST_RATE)


def network_rate(network: nn.Module) -> float:
    """A peak rate for Adam, which is lower for wide or deep networks. The constants are empirical."""
    fan_ins = [weight[0].numel() for weight in network.parameters() if weight.ndim > 1 and weight.requires_grad] or [1]
    return min(1e-2, 0.08 / math.sqrt(max(fan_ins))) * min(1.0, 4 / len(fan_ins))
