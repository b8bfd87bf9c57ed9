"""What a start is given, and the plan that it returns: the ε, δ and learning rates of every step."""

from collections.abc import Callable, Collection
from dataclasses import dataclass
from typing import Literal, NamedTuple

import torch
from torch import Tensor

from vcc_lightning.agents.base import Role, has_frozen_parameters
from vcc_lightning.channels.base import Channel
from vcc_lightning.objective import Objective
from vcc_lightning.recipes.rates import one_cycle, paper_rate

RecipeName = Literal["fast", "paper"]
# After imitation Adam's moments do not fit the loss, so the rates rise again from 0 over this share of the run.
_RELEASE_SHARE = 0.05
# At the imitation's rate, a spike of Adam can saturate the teacher on a wrong datum, where the objective is flat.
_RATE_AFTER_IMITATION = 0.3


@dataclass(frozen=True)
class Start:
    """The data, the random generator and the permissions that a start gets."""

    objective: Objective
    sample: Callable[..., Tensor]  # gives up to that many hypotheses from ν on the CPU, in random order
    generator: torch.Generator
    trained: Collection[Role]  # the agents that know something already. A newcomer is fitted to them
    kept: Collection[Role]  # the agents that the start must not change: the trained ones, and the user's ready ones
    device: torch.device  # for a large search
    skip_connection: bool
    has_given_data: bool  # whether the agents learn those, by maximum likelihood
    has_population: bool

    def may_write(self, role: Role, channel: Channel) -> bool:
        """Whether the start may set that agent's parameters directly."""
        return role not in self.kept and not has_frozen_parameters(getattr(channel, role))


class StepSettings(NamedTuple):
    epsilon: float
    delta: float
    is_imitating: bool  # whether the teacher imitates the best response, while the learner rests


class Plan(NamedTuple):
    """Plain data, which a checkpoint holds. The default is the paper's plan: a cosine from 5e-4 to 1e-5."""

    peaks: tuple[float, float] | None = None  # of one cycle of the teacher's and of the learner's learning rate
    opening_share: float = 0.0  # of the run's steps, in which the loss is not yet the objective
    opening_steps: int | None = None  # fixed at the first step, so that a resumed run may be made longer
    annealed_from: tuple[float, float] | None = None  # the first step's ε, and what that step adds to δ
    imitated_at: tuple[float, float] | None = None  # the ε and δ of a best response that the opening imitates
    estimator: str | None = None  # of the gradient, for messages
    prior_rate: float = 1e-2  # the peak learning rate of μ
    description: str | None = None  # what the start did to the agents, if it fitted any

    def at(self, step: int, objective: Objective) -> StepSettings:
        """The settings of the `step` of that number, counted from 0, on the way to the `objective`."""
        epsilon, delta, left = objective.epsilon, objective.delta, 1 - step / (self.opening_steps or 1)
        if left <= 0 or not self.opening_steps:
            return StepSettings(epsilon, delta, False)
        if self.annealed_from:
            first_epsilon, extra_delta = self.annealed_from
            return StepSettings(epsilon + (first_epsilon - epsilon) * left, delta + extra_delta * left, False)
        # Under another ε or δ, the teacher would imitate something that is no best response.
        return StepSettings(epsilon, delta, self.imitated_at == (epsilon, delta))

    def peak_rates(self, teacher: float | None, learner: float | None) -> list[float]:
        """The highest learning rates of the teacher, the learner and μ. The arguments replace the plan's own."""
        if self.peaks is None:
            return [paper_rate(0, peak) for peak in (teacher, learner, None)]
        return [teacher or self.peaks[0], learner or self.peaks[1], self.prior_rate]

    def rate_shares(self, step: int, steps: int) -> list[float]:
        """The share of each of the `peak_rates` that `step` of `steps` takes."""
        if self.peaks is None:
            return [paper_rate(step / steps) / paper_rate(0)] * 3
        share, opening = one_cycle(step / steps), self.opening_steps or 0
        if not self.imitated_at:
            return [share] * 3
        if step < opening:
            return [share, 0, 0]
        share *= min(1, (step + 1 - opening) / (_RELEASE_SHARE * steps))
        return [share * (_RATE_AFTER_IMITATION if opening else 1), share, share]
