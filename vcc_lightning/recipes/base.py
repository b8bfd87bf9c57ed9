"""The interface of a recipe, the learning-rate schedules, and the paper's own recipe."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from vcc_lightning._utils.distributed import Ranks
from vcc_lightning.agents.base import Role
from vcc_lightning.objective import Objective

# Up to that many hypotheses from ν, in random order.
Sampler = Callable[[int], Tensor]
_RISE = 0.1
_DATA_PRIOR_RATE = 1e-2
_FIRST_RATE, _LAST_RATE = 5e-4, 1e-5


class LearningRates(NamedTuple):
    """Adam's learning rates."""

    teacher: float
    learner: float
    data_prior: float


class PeakRates(NamedTuple):
    """The highest rates of a run. None leaves one to the recipe."""

    teacher: float | None
    learner: float | None


class Recipe(nn.Module, ABC):
    """The warm start and the default learning rates. It is a module, so that checkpoints hold what its start finds.

    Where a method takes `hypotheses`, they are this rank's shard of a batch. Steps are counted from 0.
    """

    adam_betas: tuple[float, float]
    search_device = torch.device("cpu")  # for a large search. The rest of `start` is on the CPU

    def __init__(self, objective: Objective, peaks: PeakRates) -> None:
        super().__init__()
        self.objective, self.peaks = objective, peaks

    def start(
        self,
        channel: Any,
        sample: Sampler,
        generator: torch.Generator,
        *,
        steps: int,
        trained: Collection[Role],
    ) -> None:
        """Prepare `channel` for a run of `steps` steps. The agents that are `trained` keep their weights."""

    def is_imitating(self, step: int) -> bool:
        """Whether the step minimises `imitation_loss`, and not the objective."""
        return False

    def imitation_loss(self, channel: Any, hypotheses: Tensor, ranks: Ranks) -> Tensor:
        raise NotImplementedError

    def control_variate(self, data_marginal: Tensor, channel: Any, hypotheses: Tensor, ranks: Ranks) -> Tensor:
        """A batch's f_T [K], with less of its sampling error if the recipe can take some away."""
        return data_marginal

    def outlier_penalty(self, estimates: Any, ranks: Ranks) -> Tensor | float:
        """What is added to the objective where that has no gradient left."""
        return 0.0

    def rate_penalty(self, rate: Tensor, step: int) -> Tensor | float:
        """What is added to the objective while the recipe anneals the rate's weight."""
        return 0.0

    @property
    @abstractmethod
    def peak_rates(self) -> LearningRates: ...

    @abstractmethod
    def rates(self, step: int, steps: int) -> LearningRates:
        """The learning rates at `step` of `steps`. They have no other state, so a resumed run finds them again."""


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


class OneCycleRecipe(Recipe):
    """One cycle of Adam, up to peak rates that `start` sets."""

    adam_betas = (0.9, 0.99)

    @property
    def peak_rates(self) -> LearningRates:
        teacher, learner = self.peaks
        assert teacher and learner, "start() sets the rates"
        return LearningRates(teacher, learner, _DATA_PRIOR_RATE)

    def rates(self, step: int, steps: int) -> LearningRates:
        return LearningRates(*(one_cycle(step / steps) * peak for peak in self.peak_rates))

    def get_extra_state(self) -> dict[str, Any]:
        return {"peaks": self.peaks._asdict()}

    def set_extra_state(self, state: dict[str, Any]) -> None:
        self.peaks = PeakRates(**state["peaks"])


class PaperRecipe(Recipe):
    """The recipe of the paper's section 6.3.3: a random start, and Adam on a cosine from 5e-4 to 1e-5."""

    adam_betas = (0.9, 0.999)

    @property
    def peak_rates(self) -> LearningRates:
        return self.rates(0, 1)

    def rates(self, step: int, steps: int) -> LearningRates:
        return LearningRates(*(paper_rate(step / steps, peak) for peak in (*self.peaks, None)))
