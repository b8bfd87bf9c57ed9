"""`solve`, `best_teacher` and `rsa`."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any, Literal

import torch
from numpy.typing import ArrayLike
from scipy.sparse import issparse
from torch import Tensor

from vcc_lightning.errors import InputError, format_labels
from vcc_lightning.exact.alternation import (
    AlternationProblem,
    AlternationState,
    alternate,
    distance_left,
    solve_limit,
)
from vcc_lightning.exact.contexts import as_contexts, as_one_context
from vcc_lightning.exact.conversion import (
    LOG_WEIGHT,
    Converter,
    as_choice,
    as_matrix,
    as_whole_number,
    first_true,
    is_mapping,
    require_whole_cost,
)
from vcc_lightning.exact.diagnostics import has_ties, name_first_selected, warn_if_unconverged
from vcc_lightning.exact.gradients import needs_grad
from vcc_lightning.exact.layout import select_members
from vcc_lightning.exact.linear_domain import linear_domain_limit, linear_domain_speech_acts, linear_domain_teacher
from vcc_lightning.exact.plain_speech_acts import plain_speech_acts
from vcc_lightning.exact.problem import (
    SolverInput,
    alternation_of,
    forbid_undefined_gradients,
    mask_logs,
    safe_log,
)
from vcc_lightning.exact.results import ContextSpeechActs, Lazy, Solution, SpeechActs, TeacherResult, Weights
from vcc_lightning.exact.scaling import TOLERANCE
from vcc_lightning.exact.sparse import is_long_series
from vcc_lightning.exact.speech_acts import PRIOR_PLACES, Contexts, SpeechActsState, log_priors, speech_acts
from vcc_lightning.objective import Terms, entropy, expectations_of_entries, plan_gap, success, terms_from_expectations


def solve(
    lexicon: Weights,
    *,
    epsilon: ArrayLike | Tensor = 1.0,
    delta: ArrayLike | Tensor = 0.0,
    data_prior: Weights | None = None,
    hypothesis_prior: Weights | None = None,
    rounds: int | None = None,
    start: Literal["teacher", "learner"] = "teacher",
    sparse: bool | None = None,
) -> Solution:
    """Alternate p(h|d) ∝ q(d|h) ν(h) and q(d|h) ∝ μ(d) (μ/f_T)^(δ/ε) p(h|d)^(1/ε), starting from a lexicon.

    With the default ε and δ this is cooperative inference. Leading dimensions are a batch, over which all the numeric
    arguments broadcast.

    Args:
        lexicon: Weights [..., K, N], with data in rows and hypotheses in columns. A zero stays zero. It may be
            a SciPy sparse matrix, a sparse tensor, or a Series whose index holds the datum and the hypothesis.
        epsilon: ε, the weight of the rate, [...]. It is finite, and 0 or more. At 0 the teacher takes the best datum,
            tied data share in proportion to μ, and δ must be 0.
        delta: δ, the weight of the marginal KL, [...]. At inf, f_T = μ is a constraint.
        data_prior: Weights for μ, [..., K]. Uniform by default. A Series or a dict is matched by label.
        hypothesis_prior: Weights for ν, [..., N], in the same forms.
        rounds: The number of rounds, each a learner step and then a teacher step. None gives the limit, and 0 the
            normalised lexicon.
        start: The agent that begins as the normalised lexicon, "teacher" or "learner". The other moves first.
        sparse: Whether the matrices of the result hold only the lexicon's stored entries. By default they do for a
            sparse lexicon that is too large to be dense, and for a Series.

    Returns:
        Both agents, their plans and their metrics, as tensors if any argument is one, as DataFrames if the lexicon
            is one, and otherwise as NumPy arrays.

    Raises:
        ValueError: For a bad argument, which it names.

    Examples:
        >>> solution = vcc.solve([[1, 1], [0, 1]])
        >>> solution.learner.tolist()
        [[1.0, 0.0], [0.0, 1.0]]
        >>> solution.converged, round(solution.success, 6)
        (True, 1.0)
    """
    as_choice("start", start, ("teacher", "learner"))
    rounds = None if rounds is None else as_whole_number("rounds", rounds)
    priors = {"data_prior": data_prior, "hypothesis_prior": hypothesis_prior}
    problem = SolverInput.of("lexicon", lexicon, priors, {"epsilon": epsilon, "delta": delta}, sparse=sparse)
    if rounds is None and (solution := linear_domain_limit(problem)):
        problem.converter.warn()
        return solution
    alternation, bottleneck = alternation_of(problem, start)
    converter, teacher_problem, log_lexicon = problem.converter, alternation.teacher_problem, alternation.log_lexicon
    if rounds is None:
        state = solve_limit(alternation)
        residual = state.residual
        warn_if_unconverged(converter, residual, "the limit")
        _warn_of_ties(problem, alternation, state)
    else:
        state = alternate(alternation, rounds)
        warn_if_unconverged(converter, state.residual, "a teacher step")
        residual = torch.maximum(state.residual, distance_left(alternation, state))
    zero = forbid_undefined_gradients(
        problem, teacher_problem, state.log_teacher, limit_of=log_lexicon if rounds is None else None
    )
    agents = state.log_teacher, state.log_learner
    matrices = _matrices(problem, teacher_problem.log_priors, *agents)
    terms = _terms(problem, teacher_problem.log_data_prior, matrices["teacher_plan"], *agents)
    numbers = terms._asdict() | {
        "cc": terms.cc(entropy(teacher_problem.log_hypothesis_prior)),
        "plan_gap": plan_gap(matrices["teacher_plan"], matrices["learner_plan"]),
        "success": success(matrices["teacher_plan"], matrices["learner"]),
    }
    fields = _fields(problem, matrices, numbers, residual, zero)
    converter.warn()
    return Solution(**fields, rounds=converter.to_scalar(state.rounds.long()), bottleneck=bottleneck)


def best_teacher(
    cost: Weights,
    *,
    epsilon: ArrayLike | Tensor = 1.0,
    delta: ArrayLike | Tensor = 0.0,
    data_prior: Weights | None = None,
    hypothesis_prior: Weights | None = None,
) -> TeacherResult:
    """Minimise E[cost] + ε KL(P_T | μ⊗ν) + δ KL(f_T | μ) over the teacher.

    At δ = inf this is entropic optimal transport between μ and ν.

    Args:
        cost: -log p(h|d), or any other cost, [..., K, N], with data in rows. inf rules a pair out. A sparse cost
            must store every entry.
        epsilon: ε, the weight of the rate, 0 or more, [...].
        delta: δ, the weight of the marginal KL, from 0 to inf, [...].
        data_prior: Weights for μ, [..., K]. Uniform by default.
        hypothesis_prior: Weights for ν, [..., N]. Uniform by default.

    Returns:
        The teacher, its plan and its metrics, in the same forms as for `solve`.

    Examples:
        >>> result = vcc.best_teacher([[0, 1, 2], [2, 1, 0]], epsilon=0.01, delta=float("inf"))
        >>> result.teacher_plan.round(3).tolist()
        [[0.333, 0.167, 0.0], [0.0, 0.167, 0.333]]
    """
    priors = {"data_prior": data_prior, "hypothesis_prior": hypothesis_prior}
    require_whole_cost(cost)
    problem = SolverInput.of("cost", cost, priors, {"epsilon": epsilon, "delta": delta})
    if result := linear_domain_teacher(problem):
        return result
    converter, layout = problem.converter, problem.layout
    log_data_prior, log_hypothesis_prior = map(safe_log, problem.vectors.values())
    gain = mask_logs(problem.logs, layout.rows.broadcast(log_data_prior.isneginf()))
    untaught = layout.columns.max(gain).isneginf() & log_hypothesis_prior.isfinite()
    if bool(untaught.any()):
        raise InputError(
            f"{converter.member_prefix(first_true(untaught.any(1)))}no teacher has a finite loss: the cost of "
            f"{name_first_selected(converter, untaught, 'hypothesis')} is inf for every datum whose prior is above 0"
        )
    teacher_problem, _ = problem.teacher_problem(gain, log_data_prior, log_hypothesis_prior)
    found = teacher_problem.best_teacher(gain, tie=0)
    warn_if_unconverged(converter, found.residual, "the teacher")
    matrices = _matrices(problem, teacher_problem.log_priors, found.log_teacher)
    terms = _terms(problem, teacher_problem.log_data_prior, matrices["teacher_plan"], found.log_teacher, gain)
    zero = forbid_undefined_gradients(problem, teacher_problem, found.log_teacher)
    fields = _fields(problem, matrices, terms._asdict(), found.residual, zero)
    converter.warn()
    return TeacherResult(**fields)


def rsa(
    lexicon: Weights,
    *,
    alpha: ArrayLike | Tensor = 1.0,
    depth: int = 1,
    hypothesis_prior: Weights | None = None,
    data_costs: Weights | None = None,
    prior_at: Literal["every", "pragmatic", "last"] = "every",
    delta: ArrayLike | Tensor = 0.0,
    context_prior: Mapping[Any, Any] | None = None,
    question: Mapping[Any, Any] | None = None,
    informativity: Mapping[Any, Any] | None = None,
    utility: Mapping[Any, Any] | None = None,
    sparse: bool | None = None,
    observations: Weights | None = None,
    log: bool = False,
) -> SpeechActs:
    """Rational Speech Acts: a speaker q(d|h) ∝ exp(α (log p(h|d) - cost(d))), then a listener p(h|d) ∝ q(d|h) ν(h).

    Args:
        lexicon: Truth values or weights [..., K, N], with words in rows and meanings in columns. Or a mapping with
            one such lexicon for each context, which the speaker knows and the listener sums out.
        alpha: α = 1/ε, the speaker's rationality, [...]. It runs from 0 (uniform over the true words) to inf.
        depth: The number of levels above the literal listener. Each is a speaker step and then a listener step.
            At 0 the speaker is the normalised lexicon.
        hypothesis_prior: Weights for ν, [..., N]. Uniform by default.
        data_costs: Each word's penalty, which may be negative, [..., K].
        prior_at: The listeners that use ν: "every", "pragmatic" (all but the literal one) or "last" (the final one,
            from depth 1).
        delta: δ, [...]. Above 0, each speaker is `best_teacher` with ε = 1/α and μ ∝ exp(-α cost).
        context_prior: A weight for each context, [...]. This and the next three are mappings by context, and a
            context that is left out has the default. Here that is 1.
        question: A label for each hypothesis, [N]. The speaker wants the listener to get only the label right. By
            default all labels differ.
        informativity: The weight that the speaker puts on log p, 0 or more, [...]. It is 1 by default.
        utility: What the speaker gains from each pair besides, [..., K, N]. It is 0 by default.
        sparse: As for `solve`. Contexts and observations are always dense.
        observations: P(o|h) [..., O, N], for a speaker who sees only an observation o. That speaker uses the words that
            are true of all that o allows, and `teacher` is then q(d|o). A mapping gives one table for each context.
        log: Whether the lexicon is given as logs, such as a network's scores. -inf then rules a pair out.

    Returns:
        The speaker as `teacher` and the listener as `learner`, in the same forms as for `solve`. Over contexts there
            are also `context_posterior`, `joint_posterior` and `teachers`.

    Examples:
        "Some" (the first row) is true of both meanings, but the listener takes it to mean "not all".

        >>> vcc.rsa([[1, 1], [0, 1]], alpha=1, depth=1).learner.round(2).tolist()
        [[0.75, 0.25], [0.0, 1.0]]

        The listener may not know whether the speaker takes "some" to exclude "all".

        >>> contexts = {"plain": [[1, 1], [0, 1]], "strict": [[1, 0], [0, 1]]}
        >>> vcc.rsa(contexts).context_posterior.round(2).tolist()
        [[0.57, 0.43], [0.4, 0.6]]
    """
    as_choice("prior_at", prior_at, PRIOR_PLACES)
    depth = as_whole_number("depth", depth)
    vectors = {"data_costs": data_costs, "hypothesis_prior": hypothesis_prior}
    settings = {"alpha": alpha, "delta": delta}
    options = {"context_prior": context_prior, "question": question, "informativity": informativity, "utility": utility}
    if is_mapping(observations) and not is_mapping(lexicon):
        lexicon = dict.fromkeys(observations, lexicon)  # type: ignore[arg-type]
    if sparse and (is_mapping(lexicon) or observations is not None):
        kind = "contexts, since a question widens a lexicon's pattern" if is_mapping(lexicon) else "observations"
        raise InputError(f"sparse=True does not go with {kind}")
    if log and (
        sparse
        or issparse(lexicon)
        or is_long_series(lexicon)
        or getattr(lexicon, "layout", torch.strided) != torch.strided
    ):
        raise InputError("log=True needs a dense lexicon, with -inf for the pairs that are ruled out")
    if log and not is_mapping(lexicon):
        lexicon = as_matrix("lexicon", lexicon, LOG_WEIGHT).from_logs()
    if is_mapping(lexicon):
        problem, contexts = as_contexts(lexicon, options, vectors, settings, observations, log)  # type: ignore[arg-type]
    elif given := [name for name, option in options.items() if option is not None]:
        raise InputError(f"{given[0]} is given by context, so lexicon must be too, as in {{'only': lexicon}}")
    elif observations is not None:
        problem, contexts = as_one_context(lexicon, vectors, settings, observations)
    else:
        # A float32 lexicon that is being learned keeps its precision, as in any other layer of a network.
        source = getattr(lexicon, "logs", None) if log else lexicon
        is_single = isinstance(source, Tensor) and source.dtype == torch.float32 and needs_grad(source)
        problem = SolverInput.of(
            "lexicon", lexicon, vectors, settings, sparse=sparse, dtype=torch.float32 if is_single else torch.float64
        )
        has_gradient = needs_grad(problem.matrix, *problem.vectors.values(), *problem.settings.values())
        if result := (plain_speech_acts if log or has_gradient else linear_domain_speech_acts)(
            problem, depth, prior_at
        ):
            problem.converter.warn()
            return result
        problem, contexts = problem.in_float64(), None
    state = speech_acts(problem, depth, prior_at, contexts)
    warn_if_unconverged(problem.converter, state.residual, "a speaker step")
    priors = state.teacher_problem.log_priors
    if contexts:
        lines = log_priors(problem, problem.logs)[0], log_priors(problem, state.log_teacher)[1]
        priors = lines[0].log_softmax(1), lines[1].log_softmax(1)
    matrices = _matrices(problem, priors, state.log_teacher, state.log_learner)
    numbers = {"success": success(matrices["teacher_plan"], matrices["learner"])}
    zero = forbid_undefined_gradients(state.speakers, state.teacher_problem, state.log_teachers)
    fields, speaking = _fields(problem, matrices, numbers, state.residual, zero), problem.converter
    fields["log_teacher"] = speaking.lazy_matrix(problem.layout, lambda: state.log_teacher + zero, are_logs=True)
    fields["log_learner"] = speaking.lazy_matrix(problem.layout, lambda: state.log_learner + zero, are_logs=True)
    if contexts and contexts.observations:
        speaking, logs = (
            speaking.with_columns(contexts.observations.labels),
            contexts.observed_teacher(state.log_teachers),
        )
        posterior = contexts.observation_posterior(state.log_teachers, state.log_belief)
        observed = {"teacher": logs.exp(), "log_teacher": logs, "observation_posterior": posterior}
        fields |= {name: speaking.to_matrix(values + zero) for name, values in observed.items()}
        _warn_of_unfit(replace(speaking, by_context=bool(speaking.contexts)), contexts, state.log_teachers)
    problem.converter.warn()
    if not (contexts and speaking.contexts):
        return SpeechActs(**fields)
    joint: Any = Lazy.in_this_mode(
        lambda: _by_context(problem.converter, contexts.joint_posterior(state.log_evidence, state.log_belief) + zero)
    )
    return ContextSpeechActs(**fields, joint_posterior=joint, **_context_fields(speaking, contexts, state, zero))


def _by_context(converter: Converter, tables: Tensor) -> dict[Any, Any]:
    """`tables` [B, Z or 1, K, N] in the caller's own form, by the names of the contexts."""
    tables = tables.expand(-1, len(converter.contexts), -1, -1)
    return dict(zip(converter.contexts, map(converter.to_matrix, tables.unbind(1)), strict=True))


def _context_fields(converter: Converter, contexts: Contexts, state: SpeechActsState, zero: Tensor) -> dict[str, Any]:
    def teachers() -> dict[Any, Any]:
        return _by_context(converter, contexts.split(state.log_teachers.exp() + zero))

    def posterior() -> Any:
        values = contexts.posterior(state.log_evidence, state.log_belief) + zero
        return converter.with_columns(converter.contexts).to_matrix(values)

    return {"teachers": converter.lazy(teachers), "context_posterior": converter.lazy(posterior)}


def _warn_of_unfit(converter: Converter, contexts: Contexts, log_teachers: Tensor) -> None:
    assert contexts.observations
    unfit = log_teachers.isneginf().all(1) & (contexts.observations.prior > 0)
    if bool(unfit.any()):
        labels = [converter.hypotheses[at] for at in unfit[first_true(unfit.any(1))].nonzero()[:, 0].tolist()]
        message = (
            f"no datum is true of all that the observation {format_labels(labels)} allows, so its speaker has zeros"
        )
        converter.add_warning(unfit.any(1), message)


def _warn_of_ties(problem: SolverInput, alternation: AlternationProblem, state: AlternationState) -> None:
    unstable = (alternation.epsilon[:, 0] < 1) & ~alternation.teacher_problem.hard
    if bool(unstable.any()):
        parts = (select_members(part, unstable) for part in (alternation.log_lexicon, state.log_teacher))
        problem.converter.add_warning(
            unstable.masked_scatter(unstable, has_ties(select_members(alternation.teacher_problem, unstable), *parts)),
            "the lexicon has ties, which below epsilon = 1 are unstable: rounding, or the order of the rows and "
            "columns, may decide the limit. Give a number of rounds, or unequal weights",
        )


def _terms(
    problem: SolverInput, log_data_prior: Tensor, plan: Tensor, log_teacher: Tensor, log_learner: Tensor
) -> Terms:
    rows = problem.layout.rows
    parts = expectations_of_entries(plan, log_teacher - rows.broadcast(log_data_prior), log_learner, rows.sum(plan))
    weights = {name: values[:, 0] for name, values in problem.settings.items()}
    return terms_from_expectations(parts, log_data_prior, **weights)


def _matrices(
    problem: SolverInput, log_priors: tuple[Tensor, Tensor], log_teacher: Tensor, log_learner: Tensor | None = None
) -> dict[str, Tensor]:
    """The entries of the agents and of their plans, under the names of a result's fields."""
    layout, teacher = problem.layout, log_teacher.exp()
    matrices = {"teacher": teacher, "teacher_plan": teacher * layout.columns.broadcast(log_priors[1].exp())}
    if log_learner is not None:
        learner = log_learner.exp()
        matrices |= {"learner": learner, "learner_plan": learner * layout.rows.broadcast(log_priors[0].exp())}
    return matrices


def _fields(
    problem: SolverInput, matrices: dict[str, Tensor], numbers: dict[str, Tensor], residual: Tensor, zero: Tensor
) -> dict[str, Any]:
    """Convert `matrices` and `numbers` to the caller's own form. Adding `zero` forbids the undefined gradients."""
    converter = problem.converter
    fields = {"residual": converter.to_scalar(residual), "converged": converter.to_scalar(residual <= TOLERANCE)}
    layout = problem.layout

    def matrix(entries: Tensor) -> Any:
        return converter.lazy_matrix(layout, lambda: entries)

    for group, convert in ((matrices, matrix), (numbers, converter.to_scalar)):
        fields |= {name: convert(values + zero if zero.requires_grad else values) for name, values in group.items()}
    return fields
