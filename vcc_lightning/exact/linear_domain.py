"""The quick path of `solve` and `best_teacher`: Sinkhorn scaling without logs and without the zero pattern.

It returns None, and leaves the batch to the log domain, if a gradient is wanted, if the kernel's range is too wide or
if an entry vanishes. Only the teacher's plan is made at once. The other fields follow from it when they are read.
"""

from collections.abc import Callable
from functools import cache
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from vcc_lightning._utils.devices import empty_like_huge_pages, into_huge_pages
from vcc_lightning.exact.gradients import needs_grad
from vcc_lightning.exact.layout import Layout
from vcc_lightning.exact.problem import SolverInput
from vcc_lightning.exact.results import Solution, TeacherResult
from vcc_lightning.exact.scaling import FULL_PRECISION, TOLERANCE, ScalingProblem, sinkhorn_iterations
from vcc_lightning.exact.sinkhorn import sinkhorn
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


class _Plan(NamedTuple):
    """The teacher's plan, with the evidence that it is solved."""

    values: Tensor  # [B, K, N]
    data_marginal: Tensor  # [B, K]
    residual: Tensor  # [B]
    steps: Tensor  # [B]


def _limit_plan(lexicon: Tensor, extremes: tuple[float, float], priors: tuple[Tensor, Tensor]) -> _Plan | None:
    """The limit at ε = 1 of `lexicon` [B, K, N], whose smallest and largest weights are `extremes`."""
    lowest, highest = extremes
    if highest > _LARGEST or (lowest or highest) < _SMALLEST or _has_rare(priors):
        return None
    plan = _scale_kernel(lexicon, *priors, None, has_zeros=not lowest, out=empty_like_huge_pages(lexicon))
    if plan and not lowest and float(lexicon.sign().mul_(-_LASTING).add_(plan.values).min()) < 0:
        return None
    return plan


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
    return _scale_kernel(kernel, *priors, slack if bool(slack.any()) else None, has_zeros=False, out=kernel)


def _has_rare(priors: tuple[Tensor, Tensor]) -> bool:
    return not float(torch.cat(priors, 1).min()) >= _SMALLEST


def _scale_kernel(
    kernel: Tensor, data_prior: Tensor, hypothesis_prior: Tensor, slack: Tensor | None, *, has_zeros: bool, out: Tensor
) -> _Plan | None:
    """Scale the rows and columns of `kernel` into `out`. Members that converge slowly finish in the log domain."""
    layout = Layout((kernel.shape[1], kernel.shape[2]))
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
    plan = torch.mul(kernel, factors.unsqueeze(2), out=out).mul_(shares.unsqueeze(1))
    marginal, wanted = plan.sum(2), data_prior
    if slack is not None:
        wanted = (data_prior / factors).log_().mul_(slack / (1 - slack)).add_(data_prior.log()).softmax(1)
    residual = (marginal - wanted).abs_().sum(1)
    return _Plan(plan, marginal, residual, steps) if float(residual.max()) <= _RESIDUAL else None


def linear_domain_limit(problem: SolverInput) -> Solution | None:
    """The result of `solve` at ε = 1, or None if this path does not apply."""
    if _wants_gradient(problem) or bool((problem.settings["epsilon"] != 1).any()):
        return None
    converter, priors = problem.converter, _priors(problem)
    if not (plan := _limit_plan(problem.matrix, problem.extremes, priors)):
        return None
    fields, terms = _teachers_fields(problem, plan, priors, None)
    learner = cache(lambda: into_huge_pages(torch.mul, plan.values, plan.data_marginal.reciprocal().unsqueeze(2)))
    return Solution(
        **fields,
        learner=converter.lazy(lambda: converter.to_matrix(learner())),
        learner_plan=converter.lazy(
            lambda: converter.to_matrix(into_huge_pages(torch.mul, learner(), priors[0].unsqueeze(2)))
        ),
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

    @cache
    def terms() -> Terms:
        log_data_prior, log_hypothesis_prior = (prior.log() for prior in priors)
        parts = expectations_of_plan(plan.values, plan.data_marginal, log_data_prior, log_hypothesis_prior, distortion)
        return terms_from_expectations(parts, log_data_prior, **weights)

    def term(name: str) -> Any:
        return converter.lazy(lambda: converter.to_scalar(getattr(terms(), name)))

    fields = {
        **{name: term(name) for name in Terms._fields},
        "teacher": converter.lazy(
            lambda: converter.to_matrix(into_huge_pages(torch.mul, plan.values, priors[1].reciprocal().unsqueeze(1)))
        ),
        "teacher_plan": converter.to_matrix(plan.values),
        "residual": converter.to_scalar(plan.residual),
        "converged": converter.to_scalar(plan.residual <= TOLERANCE),
    }
    return fields, terms
