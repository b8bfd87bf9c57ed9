"""The scaling equation without logs, where the kernel's range allows it and no entry vanishes.

The answer is the kernel with its rows and columns scaled, so the agents are never needed on the way.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from vcc_lightning.exact.equation import FULL_PRECISION, Scaling
from vcc_lightning.exact.layout import Layout
from vcc_lightning.exact.memory import room_like, roomy
from vcc_lightning.exact.scaling import scale
from vcc_lightning.exact.sweeps import sweep

_SMALLEST, _LARGEST = 1e-30, 1e30
# In nats. With the smallest priors, such a kernel stays clear of underflow.
_WIDEST = 500.0
# The equation magnifies the factors' rounding by ε/δ.
_MOST_SLACK = 0.9
_RESIDUAL = 10 * FULL_PRECISION
# An entry that vanishes in the limit holds no more than the residual.
_LASTING = 1e-11


class Plan(NamedTuple):
    """The teacher's."""

    values: Tensor  # [B, K, N]
    data_marginal: Tensor  # [B, K]
    residual: Tensor  # [B]
    steps: Tensor  # [B]


def limit_plan(lexicon: Tensor, extremes: tuple[float, float], priors: tuple[Tensor, Tensor]) -> Plan | None:
    """The limit at ε = 1. None leaves the batch to the logs. `extremes` are the smallest and the largest weight."""
    lowest, highest = extremes
    if highest > _LARGEST or (lowest or highest) < _SMALLEST or _has_rare(priors):
        return None
    plan = _scaled(lexicon, *priors, None, has_zeros=not lowest, out=room_like(lexicon))
    if plan and not lowest and float(lexicon.sign().mul_(-_LASTING).add_(plan.values).min()) < 0:
        return None
    return plan


def teacher_plan(
    cost: Tensor, extremes: tuple[float, float], priors: tuple[Tensor, Tensor], epsilon: Tensor, delta: Tensor
) -> Plan | None:
    """The same for the teacher's step, with ε and δ [B, 1]."""
    lowest, highest = extremes
    slack = epsilon / (epsilon + delta)
    if not (highest - lowest < _WIDEST * float(epsilon.min()) and float(slack.max()) <= _MOST_SLACK):
        return None
    if _has_rare(priors):
        return None
    kernel = roomy(torch.sub, cost, cost.amin(1, keepdim=True)).div_(-epsilon.unsqueeze(2)).exp_()
    return _scaled(kernel, *priors, slack if bool(slack.any()) else None, has_zeros=False, out=kernel)


def _has_rare(priors: tuple[Tensor, Tensor]) -> bool:
    return not float(torch.cat(priors, 1).min()) >= _SMALLEST


def _scaled(
    kernel: Tensor, data_prior: Tensor, hypothesis_prior: Tensor, slack: Tensor | None, *, has_zeros: bool, out: Tensor
) -> Plan | None:
    layout = Layout((kernel.shape[1], kernel.shape[2]))
    factors, error, steps = sweep(layout, kernel, data_prior, data_prior, hypothesis_prior, slack, FULL_PRECISION / 4)
    if float(error.max()) > FULL_PRECISION:
        if has_zeros:
            return None
        slow = error > FULL_PRECISION
        logs, log_data_prior, log_hypothesis_prior = (
            part[slow].log_() for part in (kernel, data_prior, hypothesis_prior)
        )
        slacks = torch.zeros_like(logs[:, 0, :1]) if slack is None else slack[slow]
        problem = Scaling(layout, logs, log_data_prior, log_hypothesis_prior, slacks)
        found = scale(problem, factors[slow].log() - log_data_prior)
        factors = factors.index_put((slow,), (found.scales + log_data_prior).softmax(1))
        steps[slow] += found.steps
    shares = hypothesis_prior / layout.columns.dot(kernel, factors)
    plan = torch.mul(kernel, factors.unsqueeze(2), out=out).mul_(shares.unsqueeze(1))
    marginal, wanted = plan.sum(2), data_prior
    if slack is not None:
        wanted = (data_prior / factors).log_().mul_(slack / (1 - slack)).add_(data_prior.log()).softmax(1)
    residual = (marginal - wanted).abs_().sum(1)
    return Plan(plan, marginal, residual, steps) if float(residual.max()) <= _RESIDUAL else None
