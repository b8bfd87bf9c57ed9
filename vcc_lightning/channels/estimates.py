"""What a channel computes on a batch of hypotheses: exact sums over the data, or draws of them."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import NamedTuple, Protocol, Self

import torch
from torch import Tensor

from vcc_lightning._utils.devices import to_float64
from vcc_lightning.objective import Expectations, expectations, kl_of_marginal

# In float32, smaller chances count for nothing, and their gradients would be denormal numbers, which are slow.
_LOWEST_LOG_PROB = -30.0


class Estimates(Protocol):
    """A batch's numbers, from which the objective's terms follow."""

    def expectations(self, *, with_marginal: bool = True) -> Expectations:
        """The parts of the objective that may be averaged over batches. `with_marginal=False` may skip f_T."""

    def marginal_kl(self, data_marginal: Tensor) -> Tensor:
        """KL(f_T | μ), from the `data_marginal` of `expectations` once it has been averaged."""

    def success(self) -> Tensor:
        """E[p(h|d)], the chance that the learner recovers a discrete hypothesis."""

    def in_float64(self) -> Self: ...


class LogProbs(NamedTuple):
    """Every datum with each of N hypotheses in the data's own units, so that the terms are exact sums."""

    log_teacher: Tensor  # log q(d|h), [K, N]
    log_learner: Tensor  # log p(h|d), [K, N]
    log_data_prior: Tensor  # [K]

    def expectations(self, *, with_marginal: bool = True) -> Expectations:
        return expectations(*self)

    def marginal_kl(self, data_marginal: Tensor) -> Tensor:
        return kl_of_marginal(data_marginal, self.log_data_prior)

    def success(self) -> Tensor:
        return (self.log_teacher + self.log_learner).exp().sum(0).mean()

    def in_float64(self) -> "LogProbs":
        """A copy in float64, normalised again: in float32 the sums miss 1 by enough to show in a KL near 0."""
        log_teacher, log_learner, log_prior = map(to_float64, self)
        return LogProbs(log_teacher.log_softmax(0), log_learner, log_prior.log_softmax(0))


class WeightedLogProbs(NamedTuple):
    """Every message with each distinct hypothesis of a batch."""

    log_probs: LogProbs
    weights: Tensor  # each hypothesis's share of the batch, [N]
    recovery: Callable[[], Tensor]  # the chance [K, N] that the learner recovers a hypothesis if a message is sent

    def expectations(self, *, with_marginal: bool = True) -> Expectations:
        log_teacher, log_learner, log_prior = self.log_probs
        if log_teacher.dtype == torch.float32:
            log_teacher = log_teacher.clamp_min(_LOWEST_LOG_PROB)
        return expectations(log_teacher, log_learner, log_prior, self.weights)

    def marginal_kl(self, data_marginal: Tensor) -> Tensor:
        return self.log_probs.marginal_kl(data_marginal)

    def success(self) -> Tensor:
        return (self.log_probs.log_teacher.exp() * self.recovery().to(self.weights)).sum(0) @ self.weights

    def in_float64(self) -> "WeightedLogProbs":
        weights = to_float64(self.weights)
        return self._replace(log_probs=self.log_probs.in_float64(), weights=weights / weights.sum())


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

    def success(self) -> Tensor:
        return self.log_learner.exp().mean()

    def in_float64(self) -> "Draws":
        return replace(self, log_learner=to_float64(self.log_learner), rates=to_float64(self.rates))

    def _mean(self, values: Tensor) -> Tensor:
        draws = len(values)
        if self.log_teacher is not None and self.log_teacher.requires_grad and draws > 1:
            advantage = (values - values.mean(0)).detach() * (draws / (draws - 1))
            score = self.log_teacher - self.log_teacher.detach()
            values = values + advantage * score.view(*score.shape, *[1] * (values.ndim - 2))
        return values.mean((0, 1))
