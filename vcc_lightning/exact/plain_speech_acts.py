"""Rational Speech Acts on a dense lexicon at δ = 0, as two log-softmaxes a level: the quick path for gradients."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from vcc_lightning.exact.problem import SolverInput, safe_log
from vcc_lightning.exact.results import Lazy, SpeechActs
from vcc_lightning.exact.speech_acts import uses_prior

# It stands in for log 0 between the levels, where -∞ would make a gradient NaN.
_LOG_ZERO, _LARGEST_LOG = -1e30, 1e10
# The levels may multiply a log by at most so much, so that it stays far above that.
_LARGEST_POWER = {torch.float32: 1e3, torch.float64: 1e16}


def is_plain(support: Tensor | None, prior: Tensor, alpha: Tensor, depth: int, dtype: torch.dtype) -> bool:
    """Whether `plain_levels` applies: α is moderate, and the `prior` [..., N] rules out nothing in the `support`."""
    is_ruled_out = prior == 0 if support is None or bool(prior.all()) else (prior == 0) & support.any(-2)
    return depth > 0 and float(alpha.detach().max()) <= _LARGEST_POWER[dtype] ** (1 / depth) and not is_ruled_out.any()


def plain_levels(
    logs: Tensor, absent: Tensor | None, prior: Tensor, costs: Tensor, alpha: Tensor, depth: int, prior_at: str
) -> tuple[Tensor, Tensor]:
    """log q(d|h) and log p(h|d) [..., K, N], which mean nothing at the entries that are `absent` from the lexicon.

    `logs` is the log-lexicon [..., K, N], `prior` is [..., N], `costs` is [..., K] and `alpha` is [..., 1].
    """
    log_prior, costs, alpha = (
        safe_log(prior).clamp_min(_LOG_ZERO).unsqueeze(-2),
        costs.unsqueeze(-1),
        alpha.unsqueeze(-1),
    )
    has_prior = log_prior.requires_grad or bool((log_prior != log_prior[..., :1]).any())
    has_costs = costs.requires_grad or bool(costs.any())
    # A softmax along a short last dimension is several times slower than along any other.
    turn: Any = torch.Tensor.contiguous if logs.shape[-1] >= logs.shape[-2] else lambda own: own.mT.contiguous()
    is_turned = turn is not torch.Tensor.contiguous
    evidence, log_prior, costs = (turn(own.to(logs.dtype)) for own in (logs, log_prior, costs))
    absent, alpha = None if absent is None else turn(absent), alpha.to(logs.dtype)

    def normalised(values: Tensor, dimension: int) -> Tensor:
        return (values if absent is None else torch.where(absent, _LOG_ZERO, values)).log_softmax(dimension)

    def listener(level: int) -> Tensor:
        is_weighed = has_prior and uses_prior(prior_at, level, depth)
        return normalised(evidence + log_prior if is_weighed else evidence, -1 - is_turned)

    for level in range(depth):
        evidence = normalised(alpha * (listener(level) - costs if has_costs else listener(level)), -2 + is_turned)
    return (evidence.mT, listener(depth).mT) if is_turned else (evidence, listener(depth))


def plain_speech_acts(problem: SolverInput, depth: int, prior_at: str) -> SpeechActs | None:
    """The result of `rsa` in the precision of the lexicon, or None if this path does not apply."""
    converter, matrix, delta = problem.converter, problem.matrix, problem.settings["delta"]
    alpha, prior, costs = problem.settings["alpha"], problem.vectors["hypothesis_prior"], problem.vectors["data_costs"]
    support = matrix > 0 if problem.has_zeros else None
    if problem.stored or delta.requires_grad or delta.any() or not is_plain(support, prior, alpha, depth, matrix.dtype):
        return None
    absent, logs = None if support is None else ~support, problem.given_logs
    logs = (matrix if absent is None else matrix.masked_fill(absent, 1)).log() if logs is None else logs
    finite = logs.detach() if absent is None or problem.given_logs is None else logs.detach().nan_to_num(neginf=0)
    if problem.given_logs is not None and max(map(abs, finite.aminmax())) > _LARGEST_LOG:
        return None
    agents, costs, prior = (
        plain_levels(logs, absent, prior, costs, alpha, depth, prior_at),
        -alpha * costs,
        prior.clone(),
    )

    def log_agent(position: int) -> Tensor:
        return agents[position] if absent is None else agents[position].masked_fill(absent, -torch.inf)

    def plan(position: int) -> Tensor:
        """The teacher's or the learner's. A datum or a hypothesis without any link has no share of the prior."""
        log_prior = costs if position else safe_log(prior)
        log_prior = log_prior if absent is None else log_prior.masked_fill(absent.all(1 + position), -torch.inf)
        return log_agent(position).exp() * log_prior.softmax(1).unsqueeze(1 + position).to(matrix.dtype)

    def field(make: Callable[[], Tensor], convert: Callable[[Tensor], Any] = converter.to_matrix) -> Any:
        return Lazy.in_this_mode(lambda: convert(make()))

    residual = torch.zeros_like(alpha[:, 0].detach())
    return SpeechActs(
        teacher=field(lambda: log_agent(0).exp()),
        learner=field(lambda: log_agent(1).exp()),
        log_teacher=field(lambda: log_agent(0)),
        log_learner=field(lambda: log_agent(1)),
        teacher_plan=field(lambda: plan(0)),
        learner_plan=field(lambda: plan(1)),
        success=field(lambda: (plan(0) * log_agent(1).exp()).sum((1, 2)), converter.to_scalar),
        converged=field(lambda: residual == 0, converter.to_scalar),
        residual=field(lambda: residual, converter.to_scalar),
    )
