"""The start for data that are vectors, at which the teacher already speaks.

A linear pair starts at the best linear pair. Deeper agents start with small variances and a steep first layer. From
torch's own weights they blur neighbouring clusters into one, and stay there.
"""

import math
from typing import Any

import torch
from torch import Tensor

from vcc_lightning.agents.learner import GaussianLearner, MLPLearner
from vcc_lightning.agents.likelihoods import BernoulliLikelihood, GaussianLikelihood
from vcc_lightning.agents.teacher import MLPTeacher, NetworkTeacher
from vcc_lightning.channels.vectors import Vectors
from vcc_lightning.classical.linear import LINEAR_POINTS, LinearPair, best_linear_pair
from vcc_lightning.recipes.plan import Plan, Start
from vcc_lightning.recipes.rates import network_rate

_FIRST_GAIN, _LOG_VARIANCE = 3.0, -4.0
_SMALLEST_EPSILON = 1e-4


@torch.no_grad()
def start_vectors(channel: Vectors, start: Start) -> Plan:
    teacher: Any = channel.teacher
    learner: Any = channel.learner
    rate = min(network_rate(teacher), network_rate(learner))
    points = channel.standardizer(start.sample(LINEAR_POINTS)[:, : channel.dimension]).cpu()
    is_new_teacher = start.may_write("teacher", channel) and isinstance(teacher, NetworkTeacher)
    is_new_learner = start.may_write("learner", channel) and is_plain(learner)
    is_gaussian = isinstance(channel.likelihood, GaussianLikelihood)
    if is_new_teacher:
        _init_teacher_(teacher)
    if is_new_learner:
        start_at_mean_(learner, points)
    if is_new_learner and is_gaussian and len(learner.network) > 1:
        _narrow_learner_(learner)
    is_linear = is_new_teacher and teacher.log_scale is not None and is_new_learner and len(learner.network) == 1
    has_closed_form = is_linear and is_gaussian and channel.is_reconstructing and channel.shares_units
    if has_closed_form and (
        pair := best_linear_pair(points, channel.size, max(start.objective.epsilon, _SMALLEST_EPSILON))
    ):
        _assign_(teacher, learner, pair)
        return Plan((rate, rate), description="both agents were set to the best linear pair")
    return Plan((rate, rate))


def is_plain(learner: Any) -> bool:
    """Whether `learner` is the built-in perceptron, with one belief for each datum."""
    return type(learner) in (MLPLearner, GaussianLearner)


@torch.no_grad()
def start_at_mean_(learner: Any, points: Tensor) -> None:
    """Give a plain Bernoulli learner the mean of `points` [N, D] as its first belief. Other learners do not change."""
    if isinstance(learner.likelihood, BernoulliLikelihood):
        learner.network[-1].bias.copy_(points.mean(0).logit(eps=1e-3))


def _init_teacher_(teacher: Any) -> None:
    if isinstance(teacher, MLPTeacher) and teacher.log_scale is None:
        _steepen_(teacher.network[0])
    log_scale = teacher.network[-1].bias.chunk(2)[1] if teacher.log_scale is None else teacher.log_scale
    log_scale.fill_(_LOG_VARIANCE / 2)


def _narrow_learner_(learner: Any) -> None:
    _steepen_(learner.network[0])
    count = learner.likelihood.spread_count(learner.dimension)
    spread = learner.network[-1].bias[-count:] if learner.tied_spread is None else learner.tied_spread
    spread[: learner.likelihood.variance_count(learner.dimension)] = _LOG_VARIANCE / learner.likelihood.spread_gain


def _steepen_(layer: Any) -> None:
    for weight in layer.parameters():
        weight *= _FIRST_GAIN


def _assign_(teacher: Any, learner: Any, pair: LinearPair) -> None:
    """Give a linear teacher and a linear learner the weights of `pair`. Spare dimensions are silent."""
    (encoder,), (decoder,), used = teacher.network, learner.network, len(pair.variances)
    for weight in (*encoder.parameters(), *decoder.parameters(), teacher.log_scale):
        weight.zero_()
    reading = pair.directions * (pair.gains / pair.variances).unsqueeze(-1)
    encoder.weight[:used], encoder.bias[:used] = reading, -reading @ pair.centre
    decoder.weight[:, :used], decoder.bias[:] = pair.directions.T * pair.gains, pair.centre
    teacher.log_scale[:used] = pair.scales.log()
    likelihood = learner.likelihood
    learner.tied_spread[: likelihood.variance_count(learner.dimension)] = math.log(pair.noise) / likelihood.spread_gain
