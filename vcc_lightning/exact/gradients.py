"""Gradients from the equations that an answer satisfies, and refusals of those that do not exist."""

from collections.abc import Callable
from functools import cache
from typing import Any

import torch
from torch import Tensor

from vcc_lightning.errors import InputError
from vcc_lightning.exact.chain import solve_chain
from vcc_lightning.exact.equation import Scaling
from vcc_lightning.exact.layout import Layout, finite_part


def tracked(*tensors: Tensor) -> bool:
    return torch.is_grad_enabled() and any(tensor.requires_grad for tensor in tensors)


def differentiable(problem: Scaling, log_teacher: Tensor, scales: Tensor) -> Tensor:
    """The solution `log_teacher`, joined to `problem` by the implicit function theorem, in constant memory."""
    if not tracked(problem.log_kernel, problem.log_data_prior, problem.log_hypothesis_prior, problem.slack):
        return log_teacher
    rows, columns = problem.layout.rows, problem.layout.columns
    logits = log_teacher + _change(problem.log_kernel) + rows.spread(_change(problem.log_data_prior))
    if not tracked(problem.slack) and bool((problem.slack == 1).all()):
        return columns.normalise(logits)[0]
    log_learner, log_use = problem.bayes(columns.normalise(logits)[0])
    shortfall = (finite_part(problem.log_data_prior) - finite_part(log_use)).masked_fill(log_use.isneginf(), 0)
    equation = (1 - problem.slack) * shortfall - problem.slack * scales
    step = _Correction.apply(equation, problem.layout, log_learner.detach(), log_teacher, problem.slack.detach())
    return columns.normalise(logits + rows.spread(step))[0]


def guarded(entries: Tensor, source: Tensor, refuse: Callable[[], Any], reason: str) -> Tensor:
    """`entries`, whose gradient with respect to `source` raises if `refuse()` is true when it is asked for."""
    return entries + _Guard.apply(source, cache(refuse), reason) if tracked(source) else entries


def _change(logs: Tensor) -> Tensor:
    """Zero, with the gradient of `logs`."""
    logs = finite_part(logs)
    return logs - logs.detach()


class _Correction(torch.autograd.Function):
    """How the scales must move to keep their equation at zero."""

    @staticmethod
    def forward(
        context: Any, equation: Tensor, layout: Layout, log_learner: Tensor, log_teacher: Tensor, slack: Tensor
    ) -> Tensor:
        context.layout = layout
        context.save_for_backward(log_learner, log_teacher, slack)
        return torch.zeros_like(equation)

    @staticmethod
    def backward(context: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        (gradient,) = gradients
        log_learner, log_teacher, slack = context.saved_tensors
        if torch.is_grad_enabled():
            raise InputError("a limit, or a teacher with delta > 0, has first derivatives only: drop create_graph")
        leak = slack.expand_as(gradient)
        gradient = solve_chain(context.layout, log_learner.exp(), log_teacher.exp(), leak, gradient, transposed=True)
        return gradient, None, None, None, None


class _Guard(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, source: Tensor, refuse: Callable[[], Any], reason: str) -> Tensor:
        context.shape, context.refuse, context.reason = source.shape, refuse, reason
        return source.new_zeros(())

    @staticmethod
    def backward(context: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        if context.refuse():
            raise InputError(f"there is no gradient with respect to {context.reason}")
        return gradients[0].new_zeros(context.shape), None, None
