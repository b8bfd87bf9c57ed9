"""The quick path of `solve`, `best_teacher` and `rsa`: scaling a kernel without logs and without the zero pattern.

It returns None, and leaves the batch to the log domain, if a gradient is wanted, if the kernel's range is too wide or
if an entry vanishes. The result's fields are made when they are read.
"""

import math
from collections.abc import Callable
from functools import cache
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from vcc_lightning._utils.devices import empty_like_huge_pages, into_huge_pages
from vcc_lightning.exact.gradients import needs_grad
from vcc_lightning.exact.layout import Axis, Layout
from vcc_lightning.exact.problem import SolverInput
from vcc_lightning.exact.results import Solution, SpeechActs, TeacherResult
from vcc_lightning.exact.scaling import FULL_PRECISION, TOLERANCE, ScalingProblem, sinkhorn_iterations
from vcc_lightning.exact.sinkhorn import sinkhorn
from vcc_lightning.exact.speech_acts import uses_prior
from vcc_lightning.exact.zeros import connected_blocks
from vcc_lightning.objective import (
    Terms,
    entropy,
    expectations_of_plan,
    frobenius_inner,
    success,
    terms_from_expectations,
)

_SMALLEST, _LARGEST = 1e-30, 1e30
# In nats. With the smallest priors, such a kernel stays clear of underflow.
_WIDEST = 500.0
# The equation magnifies the factors' rounding by ε/δ.
_MOST_SLACK = 0.9
_RESIDUAL = 10 * FULL_PRECISION
# An entry that vanishes in the limit holds no more than the residual.
_LASTING = 1e-11
# In nats. A kernel's smaller entries are raised to the first, which is lost in any sum that is above the second.
_LEAST_LOG, _LEAST_LOG_SUM = -600.0, -540.0
# With fewer entries, looking at the range at each level would cost more than the log domain does.
_ABSORBING_ENTRIES = 1_000


class _Plan(NamedTuple):
    """The teacher's plan, with the evidence that it is solved."""

    values: Tensor  # entries
    data_marginal: Tensor  # [B, K]
    residual: Tensor  # [B]
    steps: Tensor  # [B]


def _limit_plan(
    layout: Layout, lexicon: Tensor, extremes: tuple[float, float], priors: tuple[Tensor, Tensor]
) -> _Plan | None:
    """The limit at ε = 1 of the entries `lexicon`, whose smallest and largest weights are `extremes`."""
    lowest, highest = extremes
    if highest > _LARGEST or (lowest or highest) < _SMALLEST or _has_rare(priors):
        return None
    plan = _scale_kernel(layout, lexicon, *priors, None, has_zeros=not lowest, out=empty_like_huge_pages(lexicon))
    if not plan or lowest or float(lexicon.sign().mul_(-_LASTING).add_(plan.values).min()) >= 0:
        return plan
    # A faint entry lasts too if it closes a cycle of larger ones, as all do if those are connected.
    return plan if connected_blocks(layout, plan.values > _LASTING).whole else None


def _teacher_plan(
    cost: Tensor, extremes: tuple[float, float], priors: tuple[Tensor, Tensor], epsilon: Tensor, delta: Tensor
) -> _Plan | None:
    """The best teacher's plan for `cost` [B, K, N], with ε and δ [B, 1]."""
    lowest, highest = extremes
    slack = epsilon / (epsilon + delta)
    if not (highest - lowest < _WIDEST * float(epsilon.min()) and float(slack.max()) <= _MOST_SLACK):
        return None
    if _has_rare(priors):
        return None
    kernel = into_huge_pages(torch.sub, cost, cost.amin(1, keepdim=True)).div_(-epsilon.unsqueeze(2)).exp_()
    layout = Layout((cost.shape[1], cost.shape[2]))
    return _scale_kernel(layout, kernel, *priors, slack if bool(slack.any()) else None, has_zeros=False, out=kernel)


def _has_rare(priors: tuple[Tensor, Tensor]) -> bool:
    return not float(torch.cat(priors, 1).min()) >= _SMALLEST


def _scale_kernel(
    layout: Layout,
    kernel: Tensor,
    data_prior: Tensor,
    hypothesis_prior: Tensor,
    slack: Tensor | None,
    *,
    has_zeros: bool,
    out: Tensor,
) -> _Plan | None:
    """Scale the rows and columns of `kernel` into `out`. Members that converge slowly finish in the log domain."""
    factors, error, steps = sinkhorn_iterations(
        layout, kernel, data_prior, data_prior, hypothesis_prior, slack, FULL_PRECISION / 4
    )
    if float(error.max()) > FULL_PRECISION:
        if has_zeros:
            return None
        slow = error > FULL_PRECISION
        logs, log_data_prior, log_hypothesis_prior = (
            part[slow].log_() for part in (kernel, data_prior, hypothesis_prior)
        )
        slacks = torch.zeros_like(logs[:, 0, :1]) if slack is None else slack[slow]
        problem = ScalingProblem(layout, logs, log_data_prior, log_hypothesis_prior, slacks)
        found = sinkhorn(problem, factors[slow].log() - log_data_prior)
        factors = factors.index_put((slow,), (found.scales + log_data_prior).softmax(1))
        steps[slow] += found.steps
    shares = hypothesis_prior / layout.columns.dot(kernel, factors)
    plan = torch.mul(kernel, layout.rows.broadcast(factors), out=out).mul_(layout.columns.broadcast(shares))
    marginal, wanted = layout.rows.sum(plan), data_prior
    if slack is not None:
        wanted = (data_prior / factors).log_().mul_(slack / (1 - slack)).add_(data_prior.log()).softmax(1)
    residual = (marginal - wanted).abs_().sum(1)
    return _Plan(plan, marginal, residual, steps) if float(residual.max()) <= _RESIDUAL else None


def linear_domain_limit(problem: SolverInput) -> Solution | None:
    """The result of `solve` at ε = 1, or None if this path does not apply."""
    if _wants_gradient(problem) or bool((problem.settings["epsilon"] != 1).any()):
        return None
    converter, layout, priors = problem.converter, _layout(problem), _priors(problem)
    if not (plan := _limit_plan(layout, problem.matrix, problem.extremes, priors)):
        return None
    fields, terms = _teachers_fields(problem, plan, priors, None)
    learner = cache(lambda: _scaled(plan.values, layout.rows, 1 / plan.data_marginal))
    return Solution(
        **fields,
        learner=converter.lazy_matrix(layout, learner),
        learner_plan=converter.lazy_matrix(layout, lambda: _scaled(learner(), layout.rows, priors[0])),
        cc=converter.lazy(lambda: converter.to_scalar(terms().cc(entropy(priors[1].log())))),
        # The two plans differ only by a factor in each row.
        plan_gap=fields["residual"],
        success=converter.lazy(lambda: converter.to_scalar(success(plan.values, learner()))),
        rounds=converter.to_scalar(plan.steps.long()),
        bottleneck=np.broadcast_to(np.array(None), converter.batch) if converter.batch else None,
    )


def linear_domain_teacher(problem: SolverInput) -> TeacherResult | None:
    """The result of `best_teacher`, or None if this path does not apply."""
    if _wants_gradient(problem):
        return None
    priors = _priors(problem)
    if not (plan := _teacher_plan(problem.matrix, problem.extremes, priors, **problem.settings)):
        return None
    return TeacherResult(**_teachers_fields(problem, plan, priors, frobenius_inner(plan.values, problem.matrix))[0])


def linear_domain_speech_acts(problem: SolverInput, depth: int, prior_at: str) -> SpeechActs | None:
    """The result of `rsa` at δ = 0, or None if this path does not apply.

    At level n each agent is the lexicon to the power αⁿ, with its rows and columns scaled. So a level takes one
    exponential and two products with a vector, and none of the exponentials at α = 1.
    """
    converter, layout, alpha = problem.converter, _layout(problem), problem.settings["alpha"]
    lowest, highest = map(float, alpha.detach().aminmax())
    if _wants_gradient(problem) or not (depth and 0 < lowest <= highest < math.inf) or problem.settings["delta"].any():
        return None
    rows, columns, costs = layout.rows, layout.columns, problem.vectors["data_costs"]
    log_data_prior = (-alpha * costs).log_softmax(1)
    log_prior = problem.vectors["hypothesis_prior"].log().log_softmax(1)
    tops = rows.max(problem.matrix)
    kernel = _scaled(problem.matrix, rows, 1 / tops)
    logs = torch.log(problem.matrix, out=empty_like_huge_pages(kernel)).sub_(rows.broadcast(tops.log()))
    power, log_sums = torch.ones_like(alpha), [log_prior]

    def log_totals(lines: Axis, crossing: Tensor) -> Tensor:
        # The crossing factors are scaled to sum to 1, which changes no agent.
        log_sums.append(lines.dot(kernel, crossing.softmax(1)).log_())
        return log_sums[-1]

    def log_agent(of_rows: Tensor, of_columns: Tensor) -> Tensor:
        entries = torch.addcmul(rows.broadcast(of_rows), logs, power.unsqueeze(2), out=empty_like_huge_pages(logs))
        return entries.add_(columns.broadcast(of_columns))

    def weighed(of_columns: Tensor, level: int) -> Tensor:
        return log_prior - of_columns if uses_prior(prior_at, level, depth) else -of_columns

    heard = weighed(torch.zeros_like(log_prior), 0)
    of_words = log_totals(rows, heard)
    for level in range(1, depth + 1):
        if lowest != 1 or highest != 1:
            if (
                logs.numel() >= _ABSORBING_ENTRIES
                and highest * float(torch.cat(log_sums[-2:], 1).min()) < _LEAST_LOG_SUM / 2
            ):
                # The factors have grown too far apart, so the listener becomes the lexicon.
                logs = log_agent(-of_words, heard.log_softmax(1))
                power, of_words = torch.ones_like(alpha), torch.zeros_like(of_words)
            power = power * alpha
            torch.mul(logs, power.unsqueeze(2), out=kernel).clamp_min_(_LEAST_LOG).exp_()
        spoken = torch.addcmul(log_data_prior, alpha, of_words, value=-1)
        heard = weighed(of_meanings := log_totals(columns, spoken), level)
        of_words = log_totals(rows, heard)
    if not float(torch.cat(log_sums, 1).min()) > _LEAST_LOG_SUM:
        return None
    teacher = cache(lambda: log_agent(spoken.log_softmax(1), -of_meanings).exp_())
    learner = cache(lambda: log_agent(-of_words, heard.log_softmax(1)).exp_())
    plan = cache(lambda: _scaled(teacher(), columns, log_prior.exp()))
    residual = torch.zeros_like(alpha[:, 0])
    return SpeechActs(
        teacher=converter.lazy_matrix(layout, teacher),
        learner=converter.lazy_matrix(layout, learner),
        log_teacher=converter.lazy_matrix(
            layout, lambda: log_agent(spoken.log_softmax(1), -of_meanings), are_logs=True
        ),
        log_learner=converter.lazy_matrix(layout, lambda: log_agent(-of_words, heard.log_softmax(1)), are_logs=True),
        teacher_plan=converter.lazy_matrix(layout, plan),
        learner_plan=converter.lazy_matrix(layout, lambda: _scaled(learner(), rows, log_data_prior.exp())),
        success=converter.lazy(lambda: converter.to_scalar(success(plan(), learner()))),
        converged=converter.lazy(lambda: converter.to_scalar(residual == 0)),
        residual=converter.lazy(lambda: converter.to_scalar(residual)),
    )


def _layout(problem: SolverInput) -> Layout:
    return problem.stored or Layout(problem.converter.shape)


def _scaled(entries: Tensor, lines: Axis, factors: Tensor) -> Tensor:
    return into_huge_pages(torch.mul, entries, lines.broadcast(factors))


def _wants_gradient(problem: SolverInput) -> bool:
    return needs_grad(problem.matrix, *problem.vectors.values(), *problem.settings.values())


def _priors(problem: SolverInput) -> tuple[Tensor, Tensor]:
    data_prior, hypothesis_prior = (prior / prior.sum(1, keepdim=True) for prior in problem.vectors.values())
    return data_prior, hypothesis_prior


def _teachers_fields(
    problem: SolverInput, plan: _Plan, priors: tuple[Tensor, Tensor], distortion: Tensor | None
) -> tuple[dict[str, Any], Callable[[], Terms]]:
    """The fields of a TeacherResult, and a function for the terms. Without a `distortion` the learner is the best."""
    converter, weights = problem.converter, {name: values[:, 0].clone() for name, values in problem.settings.items()}
    layout = _layout(problem)

    @cache
    def terms() -> Terms:
        log_data_prior, log_hypothesis_prior = (prior.log() for prior in priors)
        parts = expectations_of_plan(plan.values, plan.data_marginal, log_data_prior, log_hypothesis_prior, distortion)
        return terms_from_expectations(parts, log_data_prior, **weights)

    def term(name: str) -> Any:
        return converter.lazy(lambda: converter.to_scalar(getattr(terms(), name)))

    fields = {
        **{name: term(name) for name in Terms._fields},
        "teacher": converter.lazy_matrix(layout, lambda: _scaled(plan.values, layout.columns, 1 / priors[1])),
        "teacher_plan": converter.lazy_matrix(layout, lambda: plan.values),
        "residual": converter.to_scalar(plan.residual),
        "converged": converter.to_scalar(plan.residual <= TOLERANCE),
    }
    return fields, terms
