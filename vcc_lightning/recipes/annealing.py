"""The start wherever no exact fit can give the agents: deterministic annealing, from random weights.

A teacher that turns deterministic early keeps the few data that chance gave it. So ε starts high and moves to its own
value in a straight line, over most of the run. Meanwhile an extra δ keeps all data in use.
"""

from typing import NamedTuple

from vcc_lightning.agents.base import trainable_parameters
from vcc_lightning.agents.learner import NetworkLearner
from vcc_lightning.agents.teacher import MLPTeacher, NetworkTeacher
from vcc_lightning.channels.base import Channel
from vcc_lightning.channels.messages import Messages
from vcc_lightning.channels.priors import ModulePrior
from vcc_lightning.recipes.plan import Plan, Start
from vcc_lightning.recipes.rates import network_rate
from vcc_lightning.recipes.vectors import is_plain, start_at_mean_

_LARGEST_GUMBEL_EPSILON = 0.2
_UNITS_ROWS = 5_000
_RATE_MULTIPLE = 1.2  # the peak learning rates, as multiples of `network_rate`


class Annealing(NamedTuple):
    """Where annealing begins, and how long it takes. The values below are empirical."""

    first_epsilon: float
    extra_delta: float  # added to δ at step 0
    share: float = 0.7  # of the run's steps


_USUAL = Annealing(0.35, 1.0)
# Exact sums, with perceptrons that reconstruct. From so high an ε other agents may fall silent for good.
_SUMMED = Annealing(0.9, 1.0)
# Noise makes a teacher fall silent at a lower ε.
_NOISY = Annealing(0.3, 0.0)
# Ordered symbols keep their gradient when the teacher is sure, so they need little annealing.
_ORDERED = Annealing(0.1, 1.0, share=0.1)
# Many agents take long to agree by draws, and under a higher ε their teachers drop positions meanwhile.
_POPULATION = Annealing(0.1, 1.0)


def start_annealing(channel: Channel, start: Start) -> Plan:
    """Centre the built-in agents on the data, and for messages settle the estimator `auto`."""
    rows = start.sample(_UNITS_ROWS).to(channel.standardizer.centre.device)
    teacher = channel.teacher
    likelihood = channel.likelihood
    is_standardised = likelihood.is_standardised and not likelihood.value_counts
    if start.may_write("teacher", channel) and isinstance(teacher, NetworkTeacher) and not is_standardised:
        teacher.centre_inputs(channel.teacher_input(rows).flatten(1))
    if start.may_write("learner", channel) and is_plain(channel.learner):
        start_at_mean_(channel.learner, rows[:, : channel.dimension])
    estimator = _estimator(channel, start.objective.epsilon) if isinstance(channel, Messages) else None
    first_epsilon, extra_delta, share = _annealing(channel, estimator, start.has_population)
    # A language that exists already would only be disturbed.
    share = share if not start.trained and trainable_parameters(channel.learner) else 0
    peaks = _RATE_MULTIPLE * network_rate(teacher), _RATE_MULTIPLE * network_rate(channel.learner)
    plan = Plan(peaks, share, annealed_from=(first_epsilon, extra_delta), estimator=estimator)
    if isinstance(prior := getattr(channel, "prior", None), ModulePrior):
        # Drawn messages have no δ term under a module's μ.
        return plan._replace(annealed_from=(first_epsilon, 0.0), prior_rate=_RATE_MULTIPLE * network_rate(prior))
    return plan


def _estimator(channel: Messages, epsilon: float) -> str:
    """Gumbel-softmax learns quickest where the learner picks a value or a candidate, but its bias grows with ε."""
    if channel.estimator != "auto" or channel.ordered or channel.training_estimator not in ("sample", "gumbel"):
        return channel.training_estimator
    is_choice = bool(channel.likelihood.value_counts) or not channel.likelihood.has_density
    are_built_in = isinstance(channel.teacher, NetworkTeacher) and isinstance(channel.learner, NetworkLearner)
    is_smooth = channel.density and not channel.has_large_vocabulary
    return "gumbel" if is_choice and are_built_in and is_smooth and epsilon <= _LARGEST_GUMBEL_EPSILON else "sample"


def _annealing(channel: Channel, estimator: str | None, has_population: bool) -> Annealing:
    if getattr(channel, "error_rate", 0):
        return _NOISY
    if getattr(channel, "ordered", False) and estimator in ("straight_through", "gumbel"):
        return _ORDERED
    if has_population and estimator in ("sample", "gumbel"):
        return _POPULATION
    are_perceptrons = isinstance(channel.teacher, MLPTeacher) and is_plain(channel.learner)
    return _SUMMED if estimator == "enumerate" and are_perceptrons and channel.is_reconstructing else _USUAL
