"""The interface of a recipe, the learning-rate schedules, and the paper's own recipe."""

import math
from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple

import torch
from torch import Tensor, nn

from vcc_lightning._utils.distributed import Ranks
from vcc_lightning.agents.base import Role, has_frozen_parameters
from vcc_lightning.channels.base import Channel
from vcc_lightning.objective import Objective

_RISE = 0.1
_DATA_PRIOR_RATE = 1e-2
_FIRST_RATE, _LAST_RATE = 5e-4, 1e-5
_BETAS = (0.9, 0.99)


class LearningRates(NamedTuple):
    """Adam's learning rates."""

    teacher: float
    learner: float
    data_prior: float


class PeakRates(NamedTuple):
    """The highest learning rates of a run. None leaves a rate to the recipe."""

    teacher: float | None = None
    learner: float | None = None


@dataclass(frozen=True)
class Start:
    """The data, the random generator and the permissions that a recipe's start gets."""

    sample: Callable[[int], Tensor]  # gives up to that many hypotheses from ν, in random order
    generator: torch.Generator
    steps: int  # the run's length
    trained: Collection[Role]  # the agents that know something already. A newcomer is fitted to them
    kept: Collection[Role]  # the agents that the start must not change: the trained ones, and the user's ready ones
    device: torch.device  # for a large search. The rest of the start is on the CPU

    def may_write(self, role: Role, channel: Channel) -> bool:
        """Whether the start may set that agent's weights directly."""
        return role not in self.kept and not has_frozen_parameters(getattr(channel, role))


class Step(NamedTuple):
    """One training step on one rank."""

    number: int  # from 0
    hypotheses: Tensor  # this rank's shard of the batch, [N, D]
    noise: Tensor | None  # for the channel's draws
    ranks: Ranks


class Recipe(nn.Module):
    """A start, the loss that a step descends, and the learning rates. This base has no start, and the paper's loss.

    A recipe is a module, so that checkpoints hold what its start finds.
    """

    adam_betas = _BETAS
    saved: ClassVar[tuple[str, ...]] = ()  # the attributes that a checkpoint holds
    given_peaks = PeakRates()  # the user's, which replace the recipe's
    start_in_words: str | None = None  # what the start did to the agents, if it fitted any

    def __init__(self, objective: Objective) -> None:
        super().__init__()
        self.objective = objective

    def start(self, channel: Any, start: Start) -> None:
        """Prepare the agents of `channel` for the first step."""

    def loss(self, channel: Channel, step: Step) -> Tensor:
        """distortion + ε · rate + δ · marginal_kl, on the step's batch."""
        objective, estimates = self.objective_at(step.number), channel(step.hypotheses, step.noise)
        has_delta = bool(objective.delta)
        # The means are over all devices, since the KL of one device's f_T would be another objective.
        means = step.ranks.all_reduce_mean(len(step.hypotheses), *estimates.expectations(with_marginal=has_delta))
        distortion, rate, data_marginal = means
        marginal_kl = estimates.marginal_kl(self.control_variate(data_marginal, channel, step)) if has_delta else 0.0
        channel.track_marginal(estimates, step.ranks, step=step.number, is_needed=has_delta)
        return objective.loss(distortion, rate, marginal_kl) + self.penalty(estimates, step)

    def objective_at(self, step: int) -> Objective:
        """The ε and δ of the `step` of that number."""
        return self.objective

    def control_variate(self, data_marginal: Tensor, channel: Any, step: Step) -> Tensor:
        """A batch's f_T, with less sampling error if the recipe can take some away."""
        return data_marginal

    def penalty(self, estimates: Any, step: Step) -> Tensor | float:
        """A term that the recipe adds to the objective in order to avoid a poor minimum."""
        return 0.0

    @property
    def opening_steps(self) -> int:
        """How many steps, at the run's beginning, descend something other than the objective."""
        return 0

    def set_length(self, steps: int) -> None:
        """Fit the opening steps to a run of that many `steps`."""

    def is_resting_learner(self, step: int) -> bool:
        """Whether the learner and μ have no gradient in the `step` of that number."""
        return False

    @property
    def peak_rates(self) -> LearningRates:
        return self.rates(0, 1)

    def rates(self, step: int, steps: int) -> LearningRates:
        """The learning rates at `step` of `steps`: as in the paper's section 6.3.3, a cosine from 5e-4 to 1e-5."""
        return LearningRates(*(paper_rate(step / steps, peak) for peak in (*self.given_peaks, None)))


class PaperRecipe(Recipe):
    """The recipe of the paper's section 6.3.3: random weights, and Adam's default β."""

    adam_betas = (0.9, 0.999)


class OneCycleRecipe(Recipe):
    """One cycle of Adam, up to the peak rates that `start` sets."""

    saved: ClassVar[tuple[str, ...]] = ("start_in_words",)
    peaks = PeakRates()

    @property
    def peak_rates(self) -> LearningRates:
        teacher, learner = (given or own for given, own in zip(self.given_peaks, self.peaks, strict=True))
        assert teacher and learner, "start() sets the rates"
        return LearningRates(teacher, learner, _DATA_PRIOR_RATE)

    def rates(self, step: int, steps: int) -> LearningRates:
        return LearningRates(*(one_cycle(step / steps) * peak for peak in self.peak_rates))

    def get_extra_state(self) -> dict[str, Any]:
        return {"peaks": self.peaks._asdict()} | {name: getattr(self, name) for name in self.saved}

    def set_extra_state(self, state: dict[str, Any]) -> None:
        self.peaks = PeakRates(**state["peaks"])
        vars(self).update({name: state[name] for name in self.saved if name in state})


def descend(
    weights: Iterable[Tensor], loss: Callable[[], Tensor], rates: Iterable[float], optimizer: Any = None
) -> torch.optim.Adam:
    """Take a step of Adam on `loss()` at each of the `rates`. Returns the optimiser, for a later call to reuse."""
    optimizer = optimizer or torch.optim.Adam(list(weights), betas=_BETAS, fused=True)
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
    fan_ins = [weight[0].numel() for weight in network.parameters() if weight.ndim > 1] or [1]
    return min(1e-2, 0.08 / math.sqrt(max(fan_ins))) * min(1.0, 4 / len(fan_ins))
