"""The limit at ε = 1 without logs, where the lexicon's range allows it and no entry vanishes.

It is the lexicon with its rows and columns scaled, so the agents are never needed on the way.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from vcc_lightning.exact.equation import FULL_PRECISION, Scaling
from vcc_lightning.exact.layout import Layout
from vcc_lightning.exact.memory import product
from vcc_lightning.exact.scaling import scale
from vcc_lightning.exact.sweeps import sweep

_SMALLEST, _LARGEST = 1e-30, 1e30
_RESIDUAL = 10 * FULL_PRECISION
# An entry that vanishes in the limit holds no more than the residual.
_LASTING = 1e-11


class PlainLimit(NamedTuple):
    teacher: Tensor  # [B, K, N]
    teacher_plan: Tensor
    data_marginal: Tensor  # [B, K]
    residual: Tensor  # [B]
    steps: Tensor  # [B]


def plain_limit(
    lexicon: Tensor, extremes: tuple[float, float], data_prior: Tensor, hypothesis_prior: Tensor
) -> PlainLimit | None:
    """None leaves the batch to the logs. `extremes` are the lexicon's smallest and largest weight."""
    lowest, highest = extremes
    rarest = float(torch.cat([data_prior, hypothesis_prior], 1).min())
    if highest > _LARGEST or min(lowest or highest, rarest) < _SMALLEST:
        return None
    layout = Layout((lexicon.shape[1], lexicon.shape[2]))
    factors, error, steps = sweep(layout, lexicon, data_prior, data_prior, hypothesis_prior, None, FULL_PRECISION / 4)
    if float(error.max()) > FULL_PRECISION:
        if not lowest:
            return None
        slow = error > FULL_PRECISION
        logs, log_data_prior, log_hypothesis_prior = (
            part[slow].log() for part in (lexicon, data_prior, hypothesis_prior)
        )
        problem = Scaling(layout, logs, log_data_prior, log_hypothesis_prior, torch.zeros_like(logs[:, 0, :1]))
        found = scale(problem, factors[slow].log() - log_data_prior)
        factors = factors.index_put((slow,), (found.scales + log_data_prior).softmax(1))
        steps[slow] += found.steps
    teacher = product(lexicon, factors.unsqueeze(2))
    teacher.mul_(torch.bmm(factors.unsqueeze(1), lexicon).reciprocal_())
    plan = product(teacher, hypothesis_prior.unsqueeze(1))
    marginal = plan.sum(2)
    residual = (marginal - data_prior).abs_().sum(1)
    if not float(residual.max()) <= _RESIDUAL:
        return None
    if not lowest and float(lexicon.sign().mul_(-_LASTING).add_(plan).min()) < 0:
        return None
    return PlainLimit(teacher, plan, marginal, residual, steps)
