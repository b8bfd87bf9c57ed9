"""The default recipe for data that are vectors: a start at which the teacher already speaks, and one cycle of Adam.

A linear pair starts at the best linear pair. Deeper agents start with small variances and a steep first layer. From
torch's own weights they blur neighbouring clusters into one, and stay there.
"""

import math
from collections.abc import Collection
from typing import Any

import torch
from torch import Tensor

from vcc_lightning.agents.base import Role
from vcc_lightning.agents.learner import GaussianLearner, MLPLearner
from vcc_lightning.agents.teacher import MLPTeacher, NetworkTeacher
from vcc_lightning.agents.vectors import VectorChannel
from vcc_lightning.exact.linear import LINEAR_POINTS, LinearPair, best_linear_pair
from vcc_lightning.recipes.base import OneCycleRecipe, PeakRates, Sampler, network_rate

_FIRST_GAIN, _LOG_VARIANCE = 3.0, -4.0
_SMALLEST_EPSILON = 1e-4


class VectorRecipe(OneCycleRecipe):
    @torch.no_grad()
    def start(
        self,
        channel: VectorChannel,
        sample: Sampler,
        generator: torch.Generator,
        *,
        steps: int,
        trained: Collection[Role],
    ) -> None:
        teacher, learner = channel.teacher, channel.learner
        rate = min(network_rate(teacher), network_rate(learner))
        self.peaks = PeakRates(self.peaks.teacher or rate, self.peaks.learner or rate)
        points = channel.standardizer(sample(LINEAR_POINTS))
        if "teacher" not in trained and isinstance(teacher, NetworkTeacher):
            _init_teacher_(teacher)
        if "learner" not in trained and _is_plain(learner):
            _init_learner_(learner, points)
        is_linear = isinstance(teacher, MLPTeacher) and teacher.log_scale is not None and _is_linear_gaussian(learner)
        epsilon = max(self.objective.epsilon, _SMALLEST_EPSILON)
        if is_linear and not trained and (pair := best_linear_pair(points, channel.data_dimension, epsilon)):
            _assign_(teacher, learner, pair)


def _is_plain(learner: Any) -> bool:
    return type(learner) in (MLPLearner, GaussianLearner)


def _is_linear_gaussian(learner: Any) -> bool:
    return _is_plain(learner) and len(learner.network) == 1 and learner.variance_count > 0


def _init_teacher_(teacher: Any) -> None:
    if isinstance(teacher, MLPTeacher) and teacher.log_scale is None:
        _steepen_(teacher.network[0])
    log_scale = teacher.network[-1].bias.chunk(2)[1] if teacher.log_scale is None else teacher.log_scale
    log_scale.fill_(_LOG_VARIANCE / 2)


def _init_learner_(learner: Any, points: Tensor) -> None:
    bias = learner.network[-1].bias
    if learner.covariance == "bernoulli":
        bias.copy_(points.mean(0).logit(eps=1e-3))
    elif len(learner.network) > 1 and learner.variance_count:
        _steepen_(learner.network[0])
        spread = bias[learner.dimension :] if learner.tied_spread is None else learner.tied_spread
        spread[: learner.variance_count] = _LOG_VARIANCE


def _steepen_(layer: Any) -> None:
    for weight in layer.parameters():
        weight *= _FIRST_GAIN


def _assign_(teacher: Any, learner: Any, pair: LinearPair) -> None:
    """Give a linear teacher and a linear learner the weights of `pair`. Its spare dimensions are silent."""
    (encoder,), (decoder,), used = teacher.network, learner.network, len(pair.variances)
    for weight in (*encoder.parameters(), *decoder.parameters(), teacher.log_scale):
        weight.zero_()
    reading = pair.directions * (pair.gains / pair.variances).unsqueeze(-1)
    encoder.weight[:used], encoder.bias[:used] = reading, -reading @ pair.centre
    decoder.weight[:, :used], decoder.bias[:] = pair.directions.T * pair.gains, pair.centre
    teacher.log_scale[:used], learner.tied_spread[: learner.variance_count] = pair.scales.log(), math.log(pair.noise)
