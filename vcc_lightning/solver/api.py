"""The exact solver's three functions."""

from typing import Any

import torch
from torch import Tensor

from vcc_lightning.errors import InputError
from vcc_lightning.exact.alternation import Agents, Game, play
from vcc_lightning.exact.equation import TOLERANCE
from vcc_lightning.exact.layout import members
from vcc_lightning.exact.limit import distance_left, limit
from vcc_lightning.exact.speech_acts import PRIOR_PLACES, recurse
from vcc_lightning.exact.teacher import Teaching
from vcc_lightning.objective import Terms, entropy, objective, plan_gap, success
from vcc_lightning.solver import arguments
from vcc_lightning.solver.findings import first_named, has_ties, note_unconverged
from vcc_lightning.solver.plain import plain_solution, plain_teacher
from vcc_lightning.solver.problem import Problem, log_of
from vcc_lightning.solver.refusals import refusals
from vcc_lightning.solver.results import Solution, SpeechActs, TeacherResult


def solve(
    lexicon: Any,
    *,
    epsilon: Any = 1.0,
    delta: Any = 0.0,
    data_prior: Any = None,
    hypothesis_prior: Any = None,
    rounds: int | None = None,
    start: str = "teacher",
) -> Solution:
    """Alternate p(h|d) ∝ q(d|h) ν(h) and q(d|h) ∝ μ(d) (μ/f_T)^(δ/ε) p(h|d)^(1/ε), starting from a lexicon.

    Args:
        lexicon: Weights [..., K, N], with data in rows and hypotheses in columns. A zero stays zero.
        epsilon: The rate's weight, 0 or more, [...].
        delta: The marginal KL's weight, from 0 to inf, [...].
        data_prior: Weights for μ, [..., K]. Uniform by default.
        hypothesis_prior: Weights for ν, [..., N]. Uniform by default.
        rounds: How many rounds to play. None gives the limit.
        start: The agent that begins as the normalised lexicon, "teacher" or "learner". The other moves first.
    """
    arguments.choice("start", start, ("teacher", "learner"))
    rounds = None if rounds is None else arguments.whole_number("rounds", rounds)
    priors = {"data_prior": data_prior, "hypothesis_prior": hypothesis_prior}
    problem = Problem.of("lexicon", lexicon, priors, {"epsilon": epsilon, "delta": delta})
    if rounds is None and (solution := plain_solution(problem)):
        return solution
    game, bottleneck = game_of(problem, start)
    call, teaching, log_lexicon = problem.call, game.teaching, game.log_lexicon
    if rounds is None:
        agents = limit(game)
        residual = agents.residual
        note_unconverged(call, residual, "the limit")
        _note_ties(problem, game, agents)
    else:
        agents = play(game, rounds)
        note_unconverged(call, agents.residual, "a teacher step")
        residual = torch.maximum(agents.residual, distance_left(game, agents))
    zero = refusals(problem, teaching, agents.log_teacher, limit_of=log_lexicon if rounds is None else None)
    terms = _terms(problem, teaching, agents.log_teacher, agents.log_learner)
    tables = _tables(teaching, agents.log_teacher, agents.log_learner)
    numbers = terms._asdict() | {
        "cc": terms.cc(entropy(teaching.log_hypothesis_prior)),
        "plan_gap": plan_gap(tables["teacher_plan"], tables["learner_plan"]),
        "success": success(tables["teacher_plan"], tables["learner"]),
    }
    fields = _fields(problem, tables, numbers, residual, zero)
    call.warn()
    return Solution(**fields, rounds=call.number(agents.rounds.long()), bottleneck=bottleneck)


def best_teacher(
    cost: Any, *, epsilon: Any = 1.0, delta: Any = 0.0, data_prior: Any = None, hypothesis_prior: Any = None
) -> TeacherResult:
    """Minimise E[cost] + ε KL(P_T | μ⊗ν) + δ KL(f_T | μ) over the teacher. At δ = inf it is entropic transport.

    Args:
        cost: -log p(h|d), or any other cost, [..., K, N], with data in rows. inf rules a pair out.
        epsilon: The rate's weight, 0 or more, [...].
        delta: The marginal KL's weight, from 0 to inf, [...].
        data_prior: Weights for μ, [..., K]. Uniform by default.
        hypothesis_prior: Weights for ν, [..., N]. Uniform by default.
    """
    priors = {"data_prior": data_prior, "hypothesis_prior": hypothesis_prior}
    problem = Problem.of("cost", cost, priors, {"epsilon": epsilon, "delta": delta})
    if result := plain_teacher(problem):
        return result
    call, layout = problem.call, problem.layout
    log_data_prior, log_hypothesis_prior = map(log_of, problem.vectors.values())
    gain = _masked(problem.logs, layout.rows.spread(log_data_prior.isneginf()))
    untaught = layout.columns.max(gain).isneginf() & log_hypothesis_prior.isfinite()
    if bool(untaught.any()):
        raise InputError(
            f"{call.member(arguments.first(untaught.any(1)))}no teacher has a finite loss: the cost of "
            f"{first_named(call, untaught, 'hypothesis')} is inf for every datum whose prior is above 0"
        )
    teaching, _ = problem.teaching(gain, log_data_prior, log_hypothesis_prior)
    found = teaching.respond(gain, tie=0)
    note_unconverged(call, found.residual, "the teacher")
    numbers = _terms(problem, teaching, found.log_teacher, gain)._asdict()
    zero = refusals(problem, teaching, found.log_teacher)
    fields = _fields(problem, _tables(teaching, found.log_teacher), numbers, found.residual, zero)
    call.warn()
    return TeacherResult(**fields)


def rsa(
    lexicon: Any,
    *,
    alpha: Any = 1.0,
    depth: int = 1,
    hypothesis_prior: Any = None,
    data_costs: Any = None,
    prior_at: str = "every",
    delta: Any = 0.0,
) -> SpeechActs:
    """Rational Speech Acts: a speaker q(d|h) ∝ exp(α (log p(h|d) - cost(d))), then a listener p(h|d) ∝ q(d|h) ν(h).

    Args:
        lexicon: Truth values or weights [..., K, N], with words in rows and meanings in columns.
        alpha: The speaker's rationality, from 0 to inf, [...].
        depth: How many levels lie above the literal listener.
        hypothesis_prior: Weights for ν, [..., N]. Uniform by default.
        data_costs: Each word's penalty, 0 or more, [..., K].
        prior_at: The listeners that use ν: "every", "pragmatic" (all but the literal one) or "last".
        delta: Above 0, each speaker is `best_teacher` with ε = 1/α and μ ∝ exp(-α cost). [...]
    """
    arguments.choice("prior_at", prior_at, PRIOR_PLACES)
    depth = arguments.whole_number("depth", depth)
    vectors = {"data_costs": data_costs, "hypothesis_prior": hypothesis_prior}
    problem = Problem.of("lexicon", lexicon, vectors, {"alpha": alpha, "delta": delta})
    teaching, agents = speech_acts_of(problem, depth, prior_at)
    note_unconverged(problem.call, agents.residual, "a speaker step")
    tables = _tables(teaching, agents.log_teacher, agents.log_learner)
    numbers = {"success": success(tables["teacher_plan"], tables["learner"])}
    fields = _fields(problem, tables, numbers, agents.residual, refusals(problem, teaching, agents.log_teacher))
    problem.call.warn()
    return SpeechActs(**fields)


def speech_acts_of(problem: Problem, depth: int, prior_at: str) -> tuple[Teaching, Agents]:
    """The speaker's side of a lexicon's problem, and both agents at `depth`, in logs."""
    layout, costs, alphas = problem.layout, problem.vectors["data_costs"], problem.settings["alpha"]
    log_prior = log_of(problem.vectors["hypothesis_prior"])
    log_data_prior = -alphas.masked_fill(alphas.isinf(), 0) * (costs - costs.detach().amin(1, keepdim=True))
    log_priors = (
        _masked(log_data_prior, layout.rows.max(problem.logs).isneginf()),
        _masked(log_prior, layout.columns.max(problem.logs).isneginf()),
    )
    _require_something_left(problem, log_priors[1])
    teaching, _ = problem.teaching(problem.logs, *log_priors)
    return teaching, recurse(teaching, problem.logs, log_prior, costs, depth=depth, prior_at=prior_at)


def game_of(problem: Problem, start: str = "teacher") -> tuple[Game, Any]:
    """The alternation that a lexicon's problem poses, and its bottlenecks."""
    log_lexicon, *log_priors = _without_idle_lines(problem)
    teaching, bottleneck = problem.teaching(log_lexicon, *log_priors, with_blocks=True)
    epsilon, delta = problem.settings["epsilon"], problem.settings["delta"]
    return Game(teaching, log_lexicon, epsilon, delta, start == "learner"), bottleneck


def _without_idle_lines(problem: Problem) -> tuple[Tensor, Tensor, Tensor]:
    """The log-lexicon and both log-priors, with -∞ for each datum and hypothesis that can play no part."""
    call, rows, columns = problem.call, problem.layout.rows, problem.layout.columns
    log_data_prior, log_hypothesis_prior = map(log_of, problem.vectors.values())
    weightless = log_data_prior.isneginf(), log_hypothesis_prior.isneginf()
    logs = _masked(_masked(problem.logs, rows.spread(weightless[0])), columns.spread(weightless[1]))
    idle = rows.max(logs).isneginf(), columns.max(logs).isneginf()
    log_priors = _masked(log_data_prior, idle[0]), _masked(log_hypothesis_prior, idle[1])
    _require_something_left(problem, log_priors[1])
    for kind, chosen, reason in (
        ("datum", weightless[0], "with a prior of 0"),
        ("hypothesis", weightless[1], "with a prior of 0"),
        ("datum", idle[0] & ~weightless[0], "true of no hypothesis"),
        ("hypothesis", idle[1] & ~weightless[1], "described by no datum"),
    ):
        if bool(chosen.any()):
            names = first_named(call, chosen, kind)
            call.note(chosen.any(1), f"left out {names}, {reason}: the priors are renormalised over the rest")
    return logs, *log_priors


def _require_something_left(problem: Problem, log_hypothesis_prior: Tensor) -> None:
    empty = log_hypothesis_prior.isneginf().all(1)
    if bool(empty.any()):
        member = problem.call.member(arguments.first(empty))
        raise InputError(f"{member}lexicon is zero wherever {' and '.join(problem.priors)} give any weight")


def _note_ties(problem: Problem, game: Game, agents: Agents) -> None:
    unstable = (game.epsilon[:, 0] < 1) & ~game.teaching.hard
    if bool(unstable.any()):
        parts = (members(part, unstable) for part in (game.log_lexicon, agents.log_teacher))
        problem.call.note(
            unstable.masked_scatter(unstable, has_ties(members(game.teaching, unstable), *parts)),
            "the lexicon has ties, which below epsilon = 1 are unstable: rounding, or the order of the rows and "
            "columns, may decide the limit. Give a number of rounds, or unequal weights",
        )


def _masked(logs: Tensor, absent: Tensor) -> Tensor:
    return logs.masked_fill(absent, -torch.inf) if bool(absent.any()) else logs


def _terms(problem: Problem, teaching: Teaching, log_teacher: Tensor, log_learner: Tensor) -> Terms:
    return objective(
        problem.layout.unpack(log_teacher, -torch.inf),
        problem.layout.unpack(log_learner, -torch.inf),
        teaching.log_data_prior,
        hypothesis_prior=teaching.log_hypothesis_prior.exp(),
        **{name: values[:, 0] for name, values in problem.settings.items()},
    )


def _tables(teaching: Teaching, log_teacher: Tensor, log_learner: Tensor | None = None) -> dict[str, Tensor]:
    teacher = teaching.layout.unpack(log_teacher.exp())
    tables = {"teacher": teacher, "teacher_plan": teacher * teaching.log_hypothesis_prior.exp().unsqueeze(1)}
    if log_learner is not None:
        learner = teaching.layout.unpack(log_learner.exp())
        tables |= {"learner": learner, "learner_plan": learner * teaching.log_data_prior.exp().unsqueeze(2)}
    return tables


def _fields(
    problem: Problem, tables: dict[str, Tensor], numbers: dict[str, Tensor], residual: Tensor, zero: Tensor
) -> dict[str, Any]:
    """A result's fields in the caller's own form, each carrying the refusals that `zero` holds."""
    call = problem.call
    fields = {"residual": call.number(residual), "converged": call.number(residual <= TOLERANCE)}
    for group, convert in ((tables, call.table), (numbers, call.number)):
        fields |= {name: convert(values + zero if zero.requires_grad else values) for name, values in group.items()}
    return fields
