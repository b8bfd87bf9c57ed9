"""Preparing agents of any kind for the fast recipe, and choosing rates that suit each network."""

import torch
from torch import Tensor, nn

from vcc_lightning.agents import GaussianLearner, Learner, MLPTeacher, Teacher
from vcc_lightning.agents.networks import tell_apart
from vcc_lightning.exact.mixtures import Mixtures
from vcc_lightning.recipes.schedules import one_cycle

_FITTING_STEPS = 1_500
_SAMPLES_PER_DATUM = 64
_READYING_POINTS = 2_000
_PROBE_RATE = 1e-5
_NATS_PER_STEP = 0.3
_LARGEST_LEARNER_RATE = 3e-2


def fit_learner(learner: Learner, data: Tensor, meanings: Mixtures, generator: torch.Generator) -> None:
    """Solve for the output layer. Where that falls short, take likelihood steps on the Gaussians' samples."""
    if isinstance(learner, GaussianLearner) and learner.assign(meanings):
        return
    peak = learner_rate(learner, data, meanings, generator)
    optimizer = torch.optim.Adam(learner.parameters(), betas=(0.9, 0.99))
    for step in range(_FITTING_STEPS):
        optimizer.param_groups[0]["lr"] = peak * one_cycle(step / _FITTING_STEPS)
        optimizer.zero_grad()
        (-learner(data).log_prob(_samples(learner, meanings, generator)).mean()).backward()
        optimizer.step()
    optimizer.zero_grad()


def ready_teacher(teacher: Teacher, points: Tensor) -> None:
    """Fit the built-in teacher's hidden units to the spread of `points`, so that a deep one trains too."""
    if isinstance(teacher, MLPTeacher):
        tell_apart(list(teacher.network)[:-1], points[:_READYING_POINTS].to(next(teacher.parameters())))


def teacher_rate(teacher: Teacher) -> float:
    """Adam moves all weights at once, so a wider or deeper network needs a smaller rate, or its units die.

    The constants are empirical: 0.4 for a linear teacher in the plane, and 0.01 for the paper's.
    """
    fan_ins = [weight[0].numel() for weight in teacher.parameters() if weight.ndim > 1] or [256]
    return 0.7 / max(fan_ins) ** 0.75 * min(1.0, 3 / len(fan_ins)) ** 2


def learner_rate(learner: Learner, data: Tensor, meanings: Mixtures, generator: torch.Generator) -> float:
    """The rate at which one step of Adam changes log p(h|d) by a set number of nats.

    That change depends on depth, width and how tight the Gaussians are, over orders of magnitude, so it is
    measured with a trial step.
    """
    samples = _samples(learner, meanings, generator)
    weights = {name: weight for name, weight in learner.named_parameters() if weight.requires_grad}
    if not weights:
        return _PROBE_RATE  # a frozen learner takes no steps
    before = learner(data).log_prob(samples)
    noise = torch.randn(before.shape, generator=generator).to(before)
    gradients = torch.autograd.grad((before * noise).sum(), list(weights.values()), materialize_grads=True)
    with torch.no_grad():
        moved = {
            name: weight + _PROBE_RATE * gradient.sign()
            for (name, weight), gradient in zip(weights.items(), gradients, strict=True)
        }
        after = torch.func.functional_call(learner, moved, (data,)).log_prob(samples)
        nats_per_rate = (after - before).square().mean().sqrt() / _PROBE_RATE
    return float((_NATS_PER_STEP / nats_per_rate).clamp_max(_LARGEST_LEARNER_RATE))


def _samples(learner: nn.Module, meanings: Mixtures, generator: torch.Generator) -> Tensor:
    """[samples, K, D], in the learner's precision and on its device."""
    gaussians = meanings.components
    noise = torch.randn(_SAMPLES_PER_DATUM, *gaussians.mean.shape, generator=generator, dtype=torch.float64)
    if gaussians.correlated:
        offsets = torch.einsum("kij,skj->ski", torch.linalg.cholesky(gaussians.spread), noise)
    else:
        offsets = gaussians.spread.sqrt() * noise
    samples = (gaussians.mean + offsets).unflatten(1, meanings.log_weights.shape)
    if not meanings.is_single:
        chosen = torch.multinomial(meanings.log_weights.exp(), _SAMPLES_PER_DATUM, True, generator=generator)
        samples = samples.take_along_dim(chosen.T[..., None, None], 2)
    return samples.squeeze(2).to(next(learner.parameters()))
