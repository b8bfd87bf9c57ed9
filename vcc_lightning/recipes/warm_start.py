"""The fast recipe's warm start: fitting the learner to Gaussians, initialising the teacher, and choosing rates.

A small teacher cannot imitate the best response, and the learner that suits a free teacher can lead it into a local
minimum, tenths of a nat too high. So many copies of it take gradient steps as one batch, each with an exact learner.
"""

from collections.abc import Callable
from copy import deepcopy

import torch
from torch import Tensor, nn

from vcc_lightning.agents.base import Teacher, data_dependent_init_, has_frozen_parameters, trainable_parameters
from vcc_lightning.agents.learner import GaussianLearner
from vcc_lightning.agents.standardizer import Standardizer, reshaped
from vcc_lightning.agents.teacher import MLPTeacher
from vcc_lightning.channels.symbols import Symbols
from vcc_lightning.classical.em import (
    GaussianFits,
    GaussianProblem,
    init_from_teacher,
    number_of_starts,
    rank_fits,
)
from vcc_lightning.classical.gaussians import Mixtures, by_component
from vcc_lightning.classical.kmeans import seeded_teacher
from vcc_lightning.exact.best_response import log_teacher_from_potentials
from vcc_lightning.objective import compute_terms
from vcc_lightning.recipes.exact_teacher import SMALLEST_EPSILON
from vcc_lightning.recipes.rates import cosine, descend, one_cycle_rates

_FITTING_STEPS = 1_500
_SAMPLES_PER_DATUM, _SAMPLED_ENTRIES = 64, 2**17
_INIT_POINTS = 2_000
_PROBE_RATE = 1e-5
_NATS_PER_STEP = 0.3
_LARGEST_LEARNER_RATE = 3e-2
_WIDEST = 8
_SCREENING_POINTS, _RANKING_POINTS = 1_000, 5_000
_IMITATION_STEPS, _SCREENING_STEPS, _RANKING_STEPS = 100, 160, 100
_FINALISTS = 3


def fit_learner(channel: Symbols, mixtures: Mixtures, generator: torch.Generator) -> None:
    """Fit the learner to `mixtures`, by least squares on the last layer or else by likelihood steps on samples."""
    learner = channel.learner
    if isinstance(learner, GaussianLearner) and not has_frozen_parameters(learner) and learner.assign(mixtures):
        return
    descend(
        trainable_parameters(learner),
        lambda: -channel.belief(channel.all_data()).log_prob(_samples(channel, mixtures, generator)).mean(),
        one_cycle_rates(learner_rate(channel, mixtures, generator), _FITTING_STEPS),
    )


def init_teacher_(teacher: nn.Module, points: Tensor) -> None:
    """Scale the built-in teacher's hidden units to the spread of `points` [N, D], so that a deep one trains too."""
    if isinstance(teacher, MLPTeacher):
        data_dependent_init_(list(teacher.network)[:-1], points[:_INIT_POINTS].to(next(teacher.parameters())))


def teacher_rate(teacher: nn.Module) -> float:
    """The teacher's peak learning rate. A wider or deeper network needs a smaller rate, or its units die.

    The constants are empirical: they give 0.4 for a linear teacher in the plane, and 0.01 for the paper's.
    """
    fan_ins = [weight[0].numel() for weight in teacher.parameters() if weight.ndim > 1] or [256]
    return 0.7 / max(fan_ins) ** 0.75 * min(1.0, 3 / len(fan_ins)) ** 2


def learner_rate(channel: Symbols, mixtures: Mixtures, generator: torch.Generator) -> float:
    """The rate at which one step of Adam changes log p(h|d) by a set number of nats.

    That change depends on depth, width and how tight the Gaussians are, over orders of magnitude, so it is
    measured with a trial step.
    """
    learner, data, samples = channel.learner, channel.all_data(), _samples(channel, mixtures, generator)
    weights = {name: weight for name, weight in learner.named_parameters() if weight.requires_grad}
    if not weights:
        return _PROBE_RATE  # a frozen learner takes no steps
    before = channel.belief(data).log_prob(samples)
    noise = torch.randn(before.shape, generator=generator).to(before)
    gradients = torch.autograd.grad((before * noise).sum(), list(weights.values()), materialize_grads=True)
    with torch.no_grad():
        moved = {
            name: weight + _PROBE_RATE * gradient.sign()
            for (name, weight), gradient in zip(weights.items(), gradients, strict=True)
        }
        after = reshaped(torch.func.functional_call(learner, moved, (data,)), (channel.dimension,)).log_prob(samples)
        nats_per_rate = (after - before).square().mean().sqrt() / _PROBE_RATE
    return float((_NATS_PER_STEP / nats_per_rate).clamp_max(_LARGEST_LEARNER_RATE))


def _samples(channel: Symbols, mixtures: Mixtures, generator: torch.Generator) -> Tensor:
    """Samples [S, K, D] of each datum's mixture, in the learner's precision and on its device."""
    gaussians = mixtures.components
    count = min(_SAMPLES_PER_DATUM, max(2, _SAMPLED_ENTRIES // gaussians.mean.numel()))
    noise = torch.randn(count, *gaussians.mean.shape, generator=generator, dtype=torch.float64)
    if gaussians.correlated:
        offsets = torch.einsum("kij,skj->ski", torch.linalg.cholesky(gaussians.spread), noise)
    else:
        offsets = gaussians.spread.sqrt() * noise
    samples = (gaussians.mean + offsets).unflatten(1, mixtures.log_weights.shape)
    if not mixtures.is_single:
        chosen = torch.multinomial(mixtures.log_weights.exp(), count, True, generator=generator)
        samples = samples.take_along_dim(chosen.T[..., None, None], 2)
    return samples.squeeze(2).to(channel.anchor)


def is_small(teacher: nn.Module) -> bool:
    """Whether `teacher` is the built-in network, and linear or narrow."""
    return type(teacher) is MLPTeacher and all(layer.out_features <= _WIDEST for layer in _layers(teacher)[:-1])


def input_scale(points: Tensor) -> float:
    """The typical size of `points` [N, D], and at least 1, by which a small teacher's rate is divided."""
    return max(1.0, float(points.square().mean(1).median().sqrt()))


def search_with_teacher(
    teacher: Teacher, unrestricted: GaussianFits, points: Tensor, problem: GaussianProblem, generator: torch.Generator
) -> GaussianFits:
    """Train many copies of a small `teacher`, give `teacher` the best copy's weights, and return that copy's learner.

    Half of the copies start from the best `unrestricted` fit, and the others from k-means++.
    """
    problem = problem.dequantised(points)
    few, epsilon = points[:_SCREENING_POINTS], max(problem.objective.epsilon, SMALLEST_EPSILON)
    count = number_of_starts(points.shape[1], problem) // 3 + 1
    cost, shares = unrestricted.learner.cost_and_responsibilities(few)
    best = by_component(
        log_teacher_from_potentials(cost, unrestricted.potentials, unrestricted.log_data_prior, epsilon).exp(), shares
    )
    starts = torch.stack([seeded_teacher(few, len(best), generator) if at % 2 else best for at in range(count)])

    # The run itself may not standardise, and the random weights and their rate assume it.
    standardizer = Standardizer(points.shape[1])
    standardizer.fit(points, isotropic=False)
    drawn = [_random_weights(teacher, standardizer(few), generator) for _ in range(count)]
    teachers = _TeacherBatch(
        [torch.stack(layers) for layers in zip(*drawn, strict=True)], teacher_rate(teacher), standardizer
    )
    wanted = starts.unflatten(1, (-1, problem.components)).sum(2)
    teachers.descend(lambda: -(wanted * teachers(few)).sum(1).mean(1), [1.0] * _IMITATION_STEPS)
    fits = _alternate(teachers, init_from_teacher(starts, few, problem), few, problem, [1.0] * _SCREENING_STEPS)

    finalists = rank_fits(fits, points, problem)[:_FINALISTS]
    teachers = _TeacherBatch([weights[finalists] for weights in teachers.weights], teachers.rate, standardizer)
    slowing = [cosine(step / _RANKING_STEPS) / 2 for step in range(_RANKING_STEPS)]
    fits = _alternate(teachers, fits[finalists], points[:_RANKING_POINTS], problem, slowing)

    winner = int(rank_fits(fits, points, problem)[0])
    teachers.write(winner, teacher)
    return fits[winner]


class _TeacherBatch:
    """S perceptrons. Each layer is [S, outputs, inputs + 1], with the bias last."""

    def __init__(self, weights: list[Tensor], rate: float, standardizer: Standardizer) -> None:
        self.weights = [layer.detach().requires_grad_() for layer in weights]
        self.rate = rate
        self._standardizer = standardizer
        self._optimizer: torch.optim.Adam | None = None

    def __call__(self, points: Tensor) -> Tensor:
        """log q(d|h), [S, K, N]."""
        signal = self._standardizer(points).T
        for depth, layer in enumerate(self.weights):
            signal = layer[..., :-1] @ (signal.relu() if depth else signal) + layer[..., -1:]
        return signal.log_softmax(1)

    def descend(self, losses: Callable[[], Tensor], shares_of_rate: list[float]) -> None:
        """Take a step on each perceptron's loss, of the `losses()` [S], for each of `shares_of_rate`."""
        rates = [share * self.rate for share in shares_of_rate]
        self._optimizer = descend(self.weights, lambda: losses().sum(), rates, self._optimizer)

    @torch.no_grad()
    def write(self, copy: int, teacher: Teacher) -> None:
        """Give `teacher` the weights of one `copy`. Its first layer absorbs the standardisation."""
        for depth, (layer, weights) in enumerate(zip(_layers(teacher), self.weights, strict=True)):
            weight, bias = weights[copy, :, :-1], weights[copy, :, -1]
            if depth == 0:
                weight = weight / self._standardizer.scale
                bias = bias - weight @ self._standardizer.centre
            layer.weight.copy_(weight)
            layer.bias.copy_(bias)


def _alternate(
    teachers: _TeacherBatch, fits: GaussianFits, points: Tensor, problem: GaussianProblem, shares_of_rate: list[float]
) -> GaussianFits:
    """For each of `shares_of_rate`, take a gradient step for the teachers and an M step for the learners."""
    epsilon, delta = max(problem.objective.epsilon, SMALLEST_EPSILON), problem.acting_delta

    def losses() -> Tensor:
        nonlocal fits
        (cost, shares), log_choices = problem.cost(fits.learner, points), teachers(points)
        own = compute_terms(log_choices, -cost, fits.log_data_prior, epsilon=epsilon, delta=delta).loss
        learner, log_prior = problem.learner_step(by_component(log_choices.detach().exp(), shares), points)
        fits = GaussianFits.of(learner, log_prior, fits.potentials, own.detach(), fits.settled)
        return own

    teachers.descend(losses, shares_of_rate)
    return fits


def _layers(network: nn.Module) -> list[nn.Linear]:
    return [layer for layer in network.modules() if isinstance(layer, nn.Linear)]


@torch.no_grad()
def _random_weights(teacher: Teacher, standard: Tensor, generator: torch.Generator) -> list[Tensor]:
    """The layers of one copy. Each hidden unit is centred on the points, since a narrow network has none to spare."""
    copy = deepcopy(teacher).double()
    for layer in _layers(copy):
        for weight in layer.parameters():
            weight.normal_(std=(2 / (layer.in_features + 1)) ** 0.5, generator=generator)
    init_teacher_(copy, standard)
    return [torch.cat([layer.weight, layer.bias.unsqueeze(1)], 1) for layer in _layers(copy)]
