"""`solve` in its commonest case, which needs neither logs nor the zero pattern."""

import numpy as np
import torch

from vcc_lightning.exact.equation import TOLERANCE
from vcc_lightning.exact.gradients import tracked
from vcc_lightning.exact.layout import SMALLEST
from vcc_lightning.exact.memory import product, room_like
from vcc_lightning.exact.plain import plain_limit
from vcc_lightning.objective import combine, entropy, expectations_with_best_learner, success
from vcc_lightning.solver.problem import Problem
from vcc_lightning.solver.results import Solution


def plain_solution(problem: Problem) -> Solution | None:
    """The limit at ε = 1, if no gradient is wanted and there is nothing to warn of."""
    call, settings, priors = problem.call, problem.settings, problem.vectors.values()
    if tracked(problem.matrix, *priors, *settings.values()) or bool((settings["epsilon"] != 1).any()):
        return None
    data_prior, hypothesis_prior = (prior / prior.sum(1, keepdim=True) for prior in priors)
    if not (found := plain_limit(problem.matrix, problem.extremes, data_prior, hypothesis_prior)):
        return None
    teacher, plan, marginal, residual, steps = found
    log_data_prior, log_hypothesis_prior = data_prior.log(), hypothesis_prior.log()
    room = room_like(teacher)
    log_teacher = torch.clamp_min(teacher, SMALLEST, out=room).log_()
    parts = expectations_with_best_learner(log_teacher, plan, marginal, log_data_prior, log_hypothesis_prior)
    terms = combine(parts, log_data_prior, epsilon=1.0, delta=settings["delta"][:, 0])
    learner = torch.mul(plan, marginal.reciprocal().unsqueeze(2), out=room)
    # The two plans differ only by a factor in each row.
    numbers = {"cc": terms.cc(entropy(log_hypothesis_prior)), "plan_gap": residual, "success": success(plan, learner)}
    numbers |= terms._asdict() | {"residual": residual, "converged": residual <= TOLERANCE, "rounds": steps.long()}
    tables = {"teacher": teacher, "teacher_plan": plan, "learner": learner}
    tables["learner_plan"] = product(learner, data_prior.unsqueeze(2))
    return Solution(
        **{name: call.table(values) for name, values in tables.items()},
        **{name: call.number(values) for name, values in numbers.items()},
        bottleneck=np.broadcast_to(np.array(None), call.batch) if call.batch else None,
    )
