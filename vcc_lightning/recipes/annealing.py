"""The default recipe wherever no exact fit can start the agents: deterministic annealing, from random weights.

A teacher that turns deterministic early keeps the few data that chance gave it. So the rate's weight starts high and
moves to ε in a straight line, over most of the run. Meanwhile an extra weight on marginal_kl keeps all data in use.
"""

from typing import Any, NamedTuple

from vcc_lightning.agents.base import trainable_parameters
from vcc_lightning.agents.learner import NetworkLearner
from vcc_lightning.agents.teacher import MLPTeacher, NetworkTeacher
from vcc_lightning.channels.base import Channel
from vcc_lightning.channels.messages import Messages
from vcc_lightning.objective import Objective
from vcc_lightning.recipes.base import OneCycleRecipe, PeakRates, Start, network_rate
from vcc_lightning.recipes.vectors import is_plain, start_at_mean_

_LARGEST_GUMBEL_EPSILON = 0.2
_UNITS_ROWS = 5_000


class Annealing(NamedTuple):
    """Where annealing begins, and how large its steps are. The values below are empirical."""

    first_epsilon: float  # the rate's weight at step 0
    extra_delta: float  # added to δ at step 0
    rate_multiple: float  # the peak learning rate, as a multiple of `network_rate`
    share: float = 0.7  # of the run's steps


_SUMMED, _DRAWN = Annealing(0.6, 1.0, 0.6), Annealing(0.35, 1.0, 1.2)
# Exact sums, with perceptrons that reconstruct. From so high a weight a GRU falls silent for good.
_SUMMED_PERCEPTRONS = Annealing(0.9, 1.0, 0.6)
# The same on attributes. With smaller steps, some hypotheses share a message while other messages go unused.
_SUMMED_CHOICE = Annealing(0.9, 1.0, 1.2)
_SCORED_CHOICE = Annealing(0.7, 1.0, 1.2)  # the score function, with perceptrons and attributes
# Noise makes a teacher fall silent at a lower weight.
_NOISY = Annealing(0.3, 0.0, 1.2)
# Ordered symbols keep their gradient when the teacher is sure, so they need little annealing.
_ORDERED, _ORDERED_GAME = Annealing(0.1, 1.0, 1.2, share=0.1), Annealing(0.1, 1.0, 0.6, share=0.1)


class AnnealingRecipe(OneCycleRecipe):
    saved = (*OneCycleRecipe.saved, "annealing_steps", "first_epsilon", "extra_delta", "share")
    annealing_steps, first_epsilon, extra_delta, share = 0, 0.0, 0.0, _DRAWN.share

    def start(self, channel: Channel, start: Start) -> None:
        self.first_epsilon, self.extra_delta, multiple, self.share = self._settings(channel)
        self.peaks = PeakRates(*(multiple * network_rate(agent) for agent in (channel.teacher, channel.learner)))
        # A language that exists already would only be disturbed.
        self.annealing_steps = int(not start.trained and bool(trainable_parameters(channel.learner)))
        self.set_length(start.steps)
        rows, teacher = start.sample(_UNITS_ROWS), channel.teacher
        is_standardised = channel.likelihood.is_standardised and not channel.likelihood.value_counts
        if start.may_write("teacher", channel) and isinstance(teacher, NetworkTeacher) and not is_standardised:
            teacher.centre_inputs(channel.teacher_input(rows).flatten(1))
        if start.may_write("learner", channel) and is_plain(channel.learner):
            start_at_mean_(channel.learner, rows[:, : channel.dimension])

    def objective_at(self, step: int) -> Objective:
        if step >= self.annealing_steps:
            return self.objective
        left, epsilon = 1 - step / self.annealing_steps, self.objective.epsilon
        return Objective(
            epsilon + (self.first_epsilon - epsilon) * left, self.objective.delta + self.extra_delta * left
        )

    @property
    def opening_steps(self) -> int:
        return self.annealing_steps

    def set_length(self, steps: int) -> None:
        self.annealing_steps = int(self.share * steps) if self.annealing_steps else 0

    def _settings(self, channel: Any) -> Annealing:
        return _DRAWN if channel.training_draws else _SUMMED


class MessageRecipe(AnnealingRecipe):
    """Annealing for messages. The start also settles the estimator `auto`, and a checkpoint keeps that choice."""

    def __init__(self, objective: Objective, channel: Messages) -> None:
        super().__init__(objective)
        # In a tuple, so that the channel is saved only where it belongs.
        self._channel = (channel,)

    def start(self, channel: Any, start: Start) -> None:
        if channel.estimator == "auto" and channel.training_estimator in ("sample", "gumbel"):
            channel.use_estimator("gumbel" if self._suits_gumbel(channel) else "sample")
        channel.has_exact_rate = True
        super().start(channel, start)

    def get_extra_state(self) -> dict[str, Any]:
        (channel,) = self._channel
        return super().get_extra_state() | {
            "estimator": channel.training_estimator,
            "exact_rate": channel.has_exact_rate,
        }

    def set_extra_state(self, state: dict[str, Any]) -> None:
        (channel,) = self._channel
        if "is_rising" in state:
            # Under checkpoint format 2 the weight rose from 0 with draws, and fell from 0.9 with sums.
            is_drawn = state["is_rising"]
            state = state | {"estimator": "sample" if is_drawn else "enumerate", "exact_rate": not is_drawn}
            state["first_epsilon"] = 0.0 if is_drawn else max(0.9, self.objective.epsilon)
        super().set_extra_state(state)
        if channel.estimator == "auto":
            channel.use_estimator(state["estimator"])
        channel.has_exact_rate = state["exact_rate"]

    def _settings(self, channel: Messages) -> Annealing:
        if channel.error_rate:
            return _NOISY
        if channel.training_estimator == "straight_through":
            return _ORDERED if channel.likelihood.has_density else _ORDERED_GAME
        if isinstance(channel.teacher, MLPTeacher) and is_plain(channel.learner) and channel.is_reconstructing:
            if channel.training_estimator == "enumerate":
                return _SUMMED_CHOICE if channel.likelihood.value_counts else _SUMMED_PERCEPTRONS
            if channel.training_estimator == "sample" and channel.likelihood.value_counts:
                return _SCORED_CHOICE
        return super()._settings(channel)

    def _suits_gumbel(self, channel: Messages) -> bool:
        """Gumbel-softmax learns quickest where the learner picks a value or a candidate, but its bias grows with ε."""
        is_choice = bool(channel.likelihood.value_counts) or not channel.likelihood.has_density
        are_built_in = isinstance(channel.teacher, NetworkTeacher) and isinstance(channel.learner, NetworkLearner)
        return is_choice and are_built_in and self.objective.epsilon <= _LARGEST_GUMBEL_EPSILON
