"""`solve` and `best_teacher` in their commonest cases, which need neither logs nor the zero pattern.

Only the teacher's plan is made at once. The rest follows from it, and never from the caller's own arrays.
"""

from collections.abc import Callable
from functools import cache
from typing import Any

import numpy as np
import torch
from torch import Tensor

from vcc_lightning.exact.equation import TOLERANCE
from vcc_lightning.exact.gradients import tracked
from vcc_lightning.exact.memory import roomy
from vcc_lightning.exact.plain import Plan, limit_plan, teacher_plan
from vcc_lightning.objective import Terms, combine, entropy, expectations_of_plan, inner, success
from vcc_lightning.solver.problem import Problem
from vcc_lightning.solver.results import Solution, TeacherResult


def plain_solution(problem: Problem) -> Solution | None:
    """The limit at ε = 1, if no gradient is wanted and there is nothing to warn of."""
    if _wants_gradient(problem) or bool((problem.settings["epsilon"] != 1).any()):
        return None
    call, priors = problem.call, _priors(problem)
    if not (plan := limit_plan(problem.matrix, problem.extremes, priors)):
        return None
    fields, terms = _teachers_fields(problem, plan, priors, None)
    learner = cache(lambda: roomy(torch.mul, plan.values, plan.data_marginal.reciprocal().unsqueeze(2)))
    return Solution(
        **fields,
        learner=call.later(lambda: call.table(learner())),
        learner_plan=call.later(lambda: call.table(roomy(torch.mul, learner(), priors[0].unsqueeze(2)))),
        cc=call.later(lambda: call.number(terms().cc(entropy(priors[1].log())))),
        # The two plans differ only by a factor in each row.
        plan_gap=fields["residual"],
        success=call.later(lambda: call.number(success(plan.values, learner()))),
        rounds=call.number(plan.steps.long()),
        bottleneck=np.broadcast_to(np.array(None), call.batch) if call.batch else None,
    )


def plain_teacher(problem: Problem) -> TeacherResult | None:
    """The best teacher, if no gradient is wanted and the costs' range is moderate."""
    if _wants_gradient(problem):
        return None
    priors = _priors(problem)
    if not (plan := teacher_plan(problem.matrix, problem.extremes, priors, **problem.settings)):
        return None
    return TeacherResult(**_teachers_fields(problem, plan, priors, inner(plan.values, problem.matrix))[0])


def _wants_gradient(problem: Problem) -> bool:
    return tracked(problem.matrix, *problem.vectors.values(), *problem.settings.values())


def _priors(problem: Problem) -> tuple[Tensor, Tensor]:
    data_prior, hypothesis_prior = (prior / prior.sum(1, keepdim=True) for prior in problem.vectors.values())
    return data_prior, hypothesis_prior


def _teachers_fields(
    problem: Problem, plan: Plan, priors: tuple[Tensor, Tensor], distortion: Tensor | None
) -> tuple[dict[str, Any], Callable[[], Terms]]:
    """Without a `distortion`, the learner is the best one."""
    call, weights = problem.call, {name: values[:, 0].clone() for name, values in problem.settings.items()}

    @cache
    def terms() -> Terms:
        log_data_prior, log_hypothesis_prior = (prior.log() for prior in priors)
        parts = expectations_of_plan(plan.values, plan.data_marginal, log_data_prior, log_hypothesis_prior, distortion)
        return combine(parts, log_data_prior, **weights)

    def term(name: str) -> Any:
        return call.later(lambda: call.number(getattr(terms(), name)))

    fields = {
        **{name: term(name) for name in Terms._fields},
        "teacher": call.later(lambda: call.table(roomy(torch.mul, plan.values, priors[1].reciprocal().unsqueeze(1)))),
        "teacher_plan": call.table(plan.values),
        "residual": call.number(plan.residual),
        "converged": call.number(plan.residual <= TOLERANCE),
    }
    return fields, terms
