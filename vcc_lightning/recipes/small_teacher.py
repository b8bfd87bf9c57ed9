"""A warm start for a teacher that is too small to imitate the best response.

The learner that suits an unrestricted teacher can lead such a one into a local minimum, tenths of a nat too high. So
many copies of the teacher take gradient steps as one batch, each with an exact learner of its own.
"""

from copy import deepcopy

import torch
from torch import Tensor, nn

from vcc_lightning.agents import MLPTeacher, Teacher
from vcc_lightning.agents.units import Units
from vcc_lightning.exact.em import GaussianFits, GaussianProblem, learner_step, start_from
from vcc_lightning.exact.mixtures import by_component
from vcc_lightning.exact.sampled import log_teacher
from vcc_lightning.exact.search import affordable_starts, random_cells, ranking
from vcc_lightning.objective import objective
from vcc_lightning.recipes.guide import SMALLEST_EPSILON
from vcc_lightning.recipes.schedules import cosine
from vcc_lightning.recipes.warm_start import ready_teacher, teacher_rate

_WIDEST = 8
_SCREENING_POINTS, _RANKING_POINTS = 1_000, 5_000
_IMITATION_STEPS, _SCREENING_STEPS, _RANKING_STEPS = 100, 160, 100
_FINALISTS = 3


def is_small(teacher: Teacher) -> bool:
    """Whether it is the built-in network, and linear or narrow."""
    return type(teacher) is MLPTeacher and all(layer.out_features <= _WIDEST for layer in _layers(teacher)[:-1])


def reach(points: Tensor) -> float:
    """1 for standard points, and more for those that lie further out, where a small teacher's high rate undoes it."""
    return max(1.0, float(points.square().mean(1).median().sqrt()))


def search_with_teacher(
    teacher: Teacher, unrestricted: GaussianFits, points: Tensor, problem: GaussianProblem, generator: torch.Generator
) -> GaussianFits:
    """Give `teacher` the weights of the best copy, and return that copy's learner.

    Half of the copies start from the best `unrestricted` pair, and the others from random cells.
    """
    few, epsilon = points[:_SCREENING_POINTS], max(problem.objective.epsilon, SMALLEST_EPSILON)
    count = affordable_starts(points.shape[1], problem) // 3 + 1
    cost, shares = unrestricted.learner.explain(few)
    best = by_component(log_teacher(cost, unrestricted.potentials, unrestricted.log_data_prior, epsilon).exp(), shares)
    starts = torch.stack([random_cells(few, len(best), generator) if at % 2 else best for at in range(count)])

    # The run itself may not standardise, and the random weights and their rate assume it.
    units = Units(points.shape[1])
    units.standardise(points, isotropic=False)
    drawn = [_random_weights(teacher, units(few), generator) for _ in range(count)]
    copies = _Copies([torch.stack(layers) for layers in zip(*drawn, strict=True)], teacher_rate(teacher), units)
    wanted = starts.unflatten(1, (-1, problem.components)).sum(2)
    for _ in range(_IMITATION_STEPS):
        copies.descend(-(wanted * copies(few)).sum(1).mean(1))
    fits = _alternate(copies, start_from(starts, few, problem), few, problem, [1.0] * _SCREENING_STEPS)

    finalists = ranking(fits, problem)[:_FINALISTS]
    copies = _Copies([weights[finalists] for weights in copies.weights], copies.rate, units)
    slowing = [cosine(step / _RANKING_STEPS) / 2 for step in range(_RANKING_STEPS)]
    fits = _alternate(copies, fits[finalists], points[:_RANKING_POINTS], problem, slowing)

    winner = int(ranking(fits, problem)[0])
    copies.write(winner, teacher)
    return fits[winner]


class _Copies:
    """S perceptrons. Each layer is [S, outputs, inputs + 1], with the bias last."""

    def __init__(self, weights: list[Tensor], rate: float, units: Units) -> None:
        self.weights, self.rate, self._units = [layer.detach().requires_grad_() for layer in weights], rate, units
        self._optimizer = torch.optim.Adam(self.weights, betas=(0.9, 0.99), fused=True)

    def __call__(self, points: Tensor) -> Tensor:
        """log q(d|h), [S, K, N]."""
        signal = self._units(points).T
        for depth, layer in enumerate(self.weights):
            signal = layer[..., :-1] @ (signal.relu() if depth else signal) + layer[..., -1:]
        return signal.log_softmax(1)

    def descend(self, losses: Tensor, share_of_rate: float = 1.0) -> None:
        self._optimizer.param_groups[0]["lr"] = share_of_rate * self.rate
        self._optimizer.zero_grad()
        losses.sum().backward()
        self._optimizer.step()

    @torch.no_grad()
    def write(self, copy: int, teacher: Teacher) -> None:
        """The teacher's first layer takes in the change of units."""
        for depth, (layer, weights) in enumerate(zip(_layers(teacher), self.weights, strict=True)):
            weight, bias = weights[copy, :, :-1], weights[copy, :, -1]
            if depth == 0:
                weight = weight / self._units.scale
                bias = bias - weight @ self._units.centre
            layer.weight.copy_(weight)
            layer.bias.copy_(bias)


def _alternate(
    copies: _Copies, fits: GaussianFits, points: Tensor, problem: GaussianProblem, shares_of_rate: list[float]
) -> GaussianFits:
    """For each share, a gradient step of the teachers and then a step of EM for the learners."""
    learner, log_prior = fits.learner, fits.log_data_prior
    epsilon, delta = max(problem.objective.epsilon, SMALLEST_EPSILON), problem.acting_delta
    for share in shares_of_rate:
        (cost, shares), log_choices = learner.explain(points), copies(points)
        losses = objective(log_choices, -cost, log_prior, epsilon=epsilon, delta=delta).loss
        copies.descend(losses, share)
        learner, log_prior = learner_step(by_component(log_choices.detach().exp(), shares), points, problem)
    return GaussianFits.of(learner, log_prior, fits.potentials, losses.detach(), fits.settled)


def _layers(network: nn.Module) -> list[nn.Linear]:
    return [layer for layer in network.modules() if isinstance(layer, nn.Linear)]


@torch.no_grad()
def _random_weights(teacher: Teacher, standard: Tensor, generator: torch.Generator) -> list[Tensor]:
    """One copy's. Each hidden unit is centred on the points, since a narrow network has none to spare."""
    copy = deepcopy(teacher).double()
    for layer in _layers(copy):
        for weight in layer.parameters():
            weight.normal_(std=(2 / (layer.in_features + 1)) ** 0.5, generator=generator)
    ready_teacher(copy, standard)
    return [torch.cat([layer.weight, layer.bias.unsqueeze(1)], 1) for layer in _layers(copy)]
