"""What a channel computes on a batch of hypotheses: exact sums over the data, or draws of them."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import NamedTuple, Protocol, Self

import torch
from torch import Tensor
from torch.nn.functional import normalize

from vcc_lightning._utils.float64 import to_float64
from vcc_lightning.objective import Expectations, kl_of_marginal

_LOG_ZERO = -1e30


class RowTerms(NamedTuple):
    """The terms of each of N hypotheses, [N]."""

    share: Tensor  # of the batch
    distortion: Tensor
    rate: Tensor


class Estimates(Protocol):
    """A batch's numbers, from which the objective's terms follow."""

    def expectations(self, *, with_marginal: bool = True) -> Expectations:
        """The parts of the objective that may be averaged over batches. `with_marginal=False` may skip f_T."""

    def marginal_kl(self, data_marginal: Tensor) -> Tensor:
        """KL(f_T | μ), from the `data_marginal` of `expectations` once it has been averaged."""

    def by_row(self) -> RowTerms:
        """The terms of each hypothesis, whose spread gives a standard error."""

    def success(self) -> Tensor:
        """E[p(h|d)] [N], the chance that the learner recovers each hypothesis, if those are discrete."""

    def in_float64(self) -> Self: ...


class LogProbs(NamedTuple):
    """Every datum with each of N hypotheses in the data's own units, so that the terms are exact sums."""

    log_teacher: Tensor  # log q(d|h), [K, N]
    log_learner: Tensor  # log p(h|d) for each datum sent, as a mean over the channel's noise, [K, N]
    log_data_prior: Tensor  # [K]
    shares: Tensor | None = None  # each hypothesis's share of the batch [N], unless they are equal
    recovery: Callable[[], Tensor] | None = None  # the mean of p(h|d) over the channel's noise, [K, N]

    def expectations(self, *, with_marginal: bool = True) -> Expectations:
        plan = self.log_teacher.exp() * (1 / self.log_teacher.shape[1] if self.shares is None else self.shares)
        # The clamps keep 0 · ∞ out of the sums and of their gradients.
        log_ratio = (self.log_teacher - self.log_data_prior.unsqueeze(1)).clamp_min(_LOG_ZERO)
        return Expectations(
            -(plan * self.log_learner.clamp_min(_LOG_ZERO)).sum(), (plan * log_ratio).sum(), plan.sum(1)
        )

    def marginal_kl(self, data_marginal: Tensor) -> Tensor:
        return kl_of_marginal(data_marginal, self.log_data_prior)

    def by_row(self) -> RowTerms:
        choices = self.log_teacher.exp()
        logs = torch.stack([-self.log_learner, self.log_teacher - self.log_data_prior.unsqueeze(1)])
        distortion, rate = (choices * logs.masked_fill(choices == 0, 0)).sum(1)
        return RowTerms(torch.full_like(rate, 1 / len(rate)) if self.shares is None else self.shares, distortion, rate)

    def success(self) -> Tensor:
        recovered = self.recovery() if self.recovery else self.log_learner.exp()
        return (self.log_teacher.exp() * recovered.to(self.log_teacher)).sum(0)

    def in_float64(self) -> "LogProbs":
        """A copy in float64, normalised again: in float32 the sums miss 1 by enough to show in a KL near 0."""
        log_teacher, log_learner, log_prior = map(to_float64, self[:3])
        shares = None if self.shares is None else normalize(to_float64(self.shares), 1, 0)
        return LogProbs(log_teacher.log_softmax(0), log_learner, log_prior.log_softmax(0), shares, self.recovery)


@dataclass(frozen=True)
class Draws:
    """S draws of a datum for each of N hypotheses.

    With `log_teacher`, means get the score function's gradient, and the other draws are each draw's baseline (Kool, van
    Hoof and Welling, 2019). Without it, the gradient passes through the draws themselves.
    """

    data: Tensor  # what the teacher sent, [S, N, ...]
    log_learner: Tensor  # log p(h|d) in the data's own units, [S, N]
    rates: Tensor  # estimates of KL(q(d|h) | μ), [S, N] or [1, N]
    marginal_terms: Callable[[], Tensor]  # [S, N, ...], whose mean gives marginal_kl
    log_teacher: Tensor | None = None  # [S, N]
    kl_from_terms: Callable[[Tensor], Tensor] | None = None  # None if that mean is marginal_kl itself

    def expectations(self, *, with_marginal: bool = True) -> Expectations:
        rate = self._mean(self.rates)
        marginal = self._mean(self.marginal_terms().to(rate)) if with_marginal else rate.new_zeros(())
        return Expectations(self._mean(-self.log_learner), rate, marginal)

    def marginal_kl(self, data_marginal: Tensor) -> Tensor:
        return self.kl_from_terms(data_marginal) if self.kl_from_terms else data_marginal

    def by_row(self) -> RowTerms:
        distortion = -self.log_learner.mean(0)
        return RowTerms(torch.full_like(distortion, 1 / len(distortion)), distortion, self.rates.mean(0))

    def success(self) -> Tensor:
        return self.log_learner.exp().mean(0)

    def in_float64(self) -> "Draws":
        return replace(self, log_learner=to_float64(self.log_learner), rates=to_float64(self.rates))

    def _mean(self, values: Tensor) -> Tensor:
        draws = len(values)
        if self.log_teacher is not None and draws > 1:
            advantage = (values - values.mean(0)).detach() * (draws / (draws - 1))
            score = self.log_teacher - self.log_teacher.detach()
            values = values + advantage * score.view(*score.shape, *[1] * (values.ndim - 2))
        return values.mean((0, 1))
