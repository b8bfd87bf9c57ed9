"""The loss of one training step. Tensors go in and out, and nothing branches on their values, so a step compiles."""

import json
from functools import cache
from typing import Any

import torch
from torch import Tensor

from vcc_lightning._utils.distributed import Ranks
from vcc_lightning.channels.base import Channel
from vcc_lightning.channels.estimates import Draws
from vcc_lightning.errors import InputError
from vcc_lightning.objective import Terms, weighted_terms
from vcc_lightning.recipes.exact_teacher import ExactTeacher, GaussianTeacher


def step(
    channel: Channel,
    hypotheses: Tensor,
    noise: Any,
    epsilon: Tensor | float,
    delta: Tensor | float,
    *,
    ranks: Ranks,
    shares: Tensor | None = None,
    exact_teacher: ExactTeacher | None = None,
    with_marginal: bool = True,
) -> tuple[Terms, Tensor | None]:
    """The objective's terms on this rank's `hypotheses` [N, D], and the data [S, N, ...] that `noise` drew, if any.

    `shares` [N] weigh the rows of a thinned batch. An `exact_teacher` for Gaussians steadies the
    gradient. Without `with_marginal`, which only δ = 0 allows, marginal_kl is given as 0.
    """
    estimates, count = channel(hypotheses, noise), len(hypotheses)
    estimates = estimates if shares is None else estimates._replace(shares=shares)
    # The means are over all devices, since the KL of one device's f_T would be another objective.
    distortion, rate, marginal = ranks.all_reduce_mean(count, *estimates.expectations(with_marginal=with_marginal))
    if isinstance(exact_teacher, GaussianTeacher):
        distortion = distortion + ranks.all_reduce_mean(count, exact_teacher.saturation_penalty(estimates))[0]
        if with_marginal:
            (exact_marginal,) = ranks.all_reduce_mean(count, exact_teacher(channel, hypotheses).mean(1))
            marginal = exact_teacher.control_variate(marginal, exact_marginal)
    marginal_kl = estimates.marginal_kl(marginal) if with_marginal else rate.new_zeros(())
    terms = weighted_terms(distortion, rate, marginal_kl, epsilon, delta, are_finite=True)
    return terms, estimates.data if isinstance(estimates, Draws) else None


def imitation_loss(channel: Channel, exact_teacher: ExactTeacher, hypotheses: Tensor, ranks: Ranks) -> Tensor:
    """The cross-entropy from the `exact_teacher` to the channel's teacher, on `hypotheses` [N, D]."""
    log_teacher = channel.log_teacher(hypotheses)
    cross_entropy = -(exact_teacher(channel, hypotheses).to(log_teacher) * log_teacher).sum(0).mean()
    return ranks.all_reduce_mean(len(hypotheses), cross_entropy)[0]


def given_loss(channel: Channel, hypotheses: Tensor, data: Tensor, ranks: Ranks) -> Tensor:
    """E[-log q(d|h) - log p(h|d)] for `hypotheses` [N, D] with their given `data` [N, ...]."""
    return ranks.all_reduce_mean(len(hypotheses), channel.given_loss(hypotheses, data).mean())[0]


def compile_options(given: bool | dict[str, Any]) -> str | None:
    """The module's argument `compile` as the JSON that `compiled_step` takes. None stands for the eager step."""
    try:
        options = None if given is False else json.dumps({} if given is True else given)
        return options and compiled_step(options) and options
    except (TypeError, RuntimeError) as error:
        raise InputError(f"model.compile must be true, or the keywords of torch.compile: {error}") from error


@cache
def compiled_step(options: str) -> Any:
    """`step` under `torch.compile`, with the JSON `options` as keywords. A module that kept it would not pickle."""
    return torch.compile(step, **json.loads(options))
