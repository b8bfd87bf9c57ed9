"""Implicit differentiation of a solved scaling problem, and errors for gradients that do not exist."""

from collections.abc import Callable
from functools import cache
from typing import Any

import torch
from torch import Tensor

from vcc_lightning.errors import InputError, RunError
from vcc_lightning.exact.hessian import solve_hessian
from vcc_lightning.exact.layout import Layout, neginf_to_zero
from vcc_lightning.exact.scaling import TOLERANCE, ScalingProblem


def needs_grad(*tensors: Tensor) -> bool:
    return torch.is_grad_enabled() and any(tensor.requires_grad for tensor in tensors)


def with_implicit_gradient(problem: ScalingProblem, log_teacher: Tensor, scales: Tensor) -> Tensor:
    """`log_teacher`, the solution of `problem`, with its gradient by the implicit function theorem."""
    if not needs_grad(problem.log_kernel, problem.log_data_prior, problem.log_hypothesis_prior, problem.slack):
        return log_teacher
    rows, columns = problem.layout.rows, problem.layout.columns
    logits = (
        log_teacher
        + _zero_with_gradient(problem.log_kernel)
        + rows.broadcast(_zero_with_gradient(problem.log_data_prior))
    )
    if not needs_grad(problem.slack) and bool((problem.slack == 1).all()):
        return columns.normalise(logits)[0]
    log_learner, log_use = problem.posterior(columns.normalise(logits)[0])
    shortfall = (neginf_to_zero(problem.log_data_prior) - neginf_to_zero(log_use)).masked_fill(log_use.isneginf(), 0)
    equation = (1 - problem.slack) * shortfall - problem.slack * scales
    fixed = (part.detach() for part in (log_learner, log_teacher, problem.log_hypothesis_prior, problem.slack))
    step = _ImplicitStep.apply(equation, problem.layout, *fixed)
    return columns.normalise(logits + rows.broadcast(step))[0]


def forbid_gradient(entries: Tensor, source: Tensor, refuse: Callable[[], Any], reason: str) -> Tensor:
    """`entries`, whose backward pass to `source` raises an error with `reason` if `refuse()` is true by then."""
    return entries + _ForbiddenGradient.apply(source, cache(refuse), reason) if needs_grad(source) else entries


def _zero_with_gradient(logs: Tensor) -> Tensor:
    """Zero, with the gradient of `logs`."""
    logs = neginf_to_zero(logs)
    return logs - logs.detach()


class _ImplicitStep(torch.autograd.Function):
    """A zero whose gradient is the implicit gradient of the scales that solve `equation`."""

    @staticmethod
    def forward(context: Any, equation: Tensor, layout: Layout, *fixed: Tensor) -> Tensor:
        context.layout = layout
        context.save_for_backward(*fixed)
        return torch.zeros_like(equation)

    @staticmethod
    def backward(context: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        (gradient,) = gradients
        log_learner, log_teacher, log_hypothesis_prior, slack = context.saved_tensors
        if torch.is_grad_enabled():
            raise InputError("a limit, or a teacher with delta > 0, has first derivatives only: drop create_graph")
        system = (log_learner.exp(), log_teacher.exp()), log_hypothesis_prior.exp(), slack.expand_as(gradient), gradient
        gradient, solved = solve_hessian(context.layout, *system, tolerance=TOLERANCE, transposed=True)
        if not solved:
            raise RunError("the gradient of this sparse answer did not converge: its plan is nearly in separate pieces")
        return gradient, None, None, None, None, None


class _ForbiddenGradient(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, source: Tensor, refuse: Callable[[], Any], reason: str) -> Tensor:
        context.shape, context.refuse, context.reason = source.shape, refuse, reason
        return source.new_zeros(())

    @staticmethod
    def backward(context: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        if context.refuse():
            raise InputError(f"there is no gradient with respect to {context.reason}")
        return gradients[0].new_zeros(context.shape), None, None
