"""The starts for single symbols: EM finds the learner, and the teacher then imitates the best response to it.

An agent that is trained already stays as it is, and a newcomer starts as the best response to that agent.
"""

from vcc_lightning.agents.base import has_frozen_parameters, trainable_parameters
from vcc_lightning.agents.likelihoods import DiscreteLikelihood
from vcc_lightning.agents.teacher import MLPTeacher
from vcc_lightning.channels.base import Channel
from vcc_lightning.channels.symbols import Symbols
from vcc_lightning.classical.classes import SEARCH_ROWS, ClassProblem, search_classes
from vcc_lightning.classical.em import SEARCH_POINTS, best_mixtures, search_gaussians
from vcc_lightning.recipes.exact_teacher import ExactTeacher, GaussianTeacher
from vcc_lightning.recipes.plan import Plan, Start
from vcc_lightning.recipes.rates import descend, network_rate, one_cycle_rates
from vcc_lightning.recipes.warm_start import (
    fit_learner,
    init_teacher_,
    input_scale,
    is_small,
    learner_rate,
    search_with_teacher,
    teacher_rate,
)

_IMITATION_SHARE, _FITTING_STEPS = 0.25, 400
# So many numbers measure the exact teacher's f_T.
_MARGINAL_ENTRIES = 2_000_000
# A table of classes starts at its optimum, and a batch's noise can only move it away.
_LEARNER_SHARE = 0.2
_FOUND = "EM's search found the learner"


def can_skip(channel: Channel, exact_teacher: ExactTeacher | None) -> bool:
    """Whether a skip connection can make the channel's teacher the best response."""
    is_plain = type(channel.teacher) is MLPTeacher and not has_frozen_parameters(channel.teacher)
    return is_plain and isinstance(exact_teacher, GaussianTeacher) and exact_teacher.is_diagonal


def start_gaussians(channel: Symbols, exact_teacher: GaussianTeacher, start: Start) -> Plan:
    """Start a Gaussian learner by EM. A teacher that is too small to imitate the best response joins the search."""
    teacher, generator, rows = channel.teacher, start.generator, start.sample(SEARCH_POINTS)
    points = channel.standardizer(rows)
    seen = channel.teacher_standardizer(rows)
    problem = channel.gaussian_problem(start.objective)
    is_writable, is_new = start.may_write("teacher", channel), not start.trained and "learner" not in start.kept
    skips = start.skip_connection and is_writable
    joins_search = is_new and is_writable and is_small(teacher) and not skips and channel.shares_units
    if is_new:
        fit = search_gaussians(points, problem, generator, start.device)
        fit = search_with_teacher(teacher, fit, points, problem, generator) if joins_search else fit  # type: ignore[arg-type]
        mixtures, done = fit.learner, [_FOUND, *["the teacher took part"] * joins_search]
        if channel.learn_prior:
            channel.data_logits.detach().copy_(fit.log_data_prior)
    elif "learner" in start.kept:
        mixtures, done = channel.mixtures(), []
    else:
        mixtures = best_mixtures(channel.log_teacher(rows).detach().double().exp(), points, problem)
        done = ["the learner was fitted to the given teacher"]
    if is_writable and not joins_search:
        init_teacher_(teacher, seen)
    if "learner" not in start.kept:
        fit_learner(channel, mixtures, generator)
    many = max(SEARCH_POINTS, _MARGINAL_ENTRIES // channel.dimension)
    exact_teacher.fit(channel, start.sample(many) if start.objective.delta else rows, start.objective)
    if skips:
        teacher.start_from(*exact_teacher.quadratic(channel))  # type: ignore[operator]
        done.append("a skip connection made the teacher its best response")
    peaks = (
        teacher_rate(teacher) / (input_scale(seen) if is_small(teacher) else 1),
        learner_rate(channel, mixtures, generator),
    )
    return _plan(start, peaks, ", and ".join(done), imitates=not (skips or joins_search))


def start_classes(channel: Symbols, exact_teacher: ExactTeacher, start: Start) -> Plan:
    """Start a Bernoulli or a categorical learner, which gradient steps fit to EM's table of probabilities."""
    likelihood, learner, rows = channel.likelihood, channel.learner, start.sample(SEARCH_ROWS)
    assert isinstance(likelihood, DiscreteLikelihood)
    if is_new := not start.trained and "learner" not in start.kept:
        problem = ClassProblem(start.objective, channel.log_data_prior.detach().double(), channel.learn_prior)
        fit = search_classes(likelihood.statistics(rows), problem, start.generator)
        means = fit.log_table.exp().to(channel.anchor)
        if channel.learn_prior:
            channel.data_logits.detach().copy_(fit.log_data_prior)
        descend(
            trainable_parameters(learner),
            lambda: -likelihood.expected_log_prob(channel.belief(channel.all_data()), means).mean(),
            one_cycle_rates(network_rate(learner), _FITTING_STEPS),
        )
    exact_teacher.fit(channel, rows, start.objective)
    peaks = teacher_rate(channel.teacher), network_rate(learner) * (_LEARNER_SHARE if is_new else 1)
    return _plan(start, peaks, _FOUND * is_new, imitates=True)


def _plan(start: Start, peaks: tuple[float, float], description: str, *, imitates: bool) -> Plan:
    share = _IMITATION_SHARE if imitates and "teacher" not in start.trained else 0
    return Plan(
        peaks, share, imitated_at=(start.objective.epsilon, start.objective.delta), description=description or None
    )
