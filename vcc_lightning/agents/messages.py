"""The channel whose data are messages of L symbols, with μ uniform over all K^L of them.

While they are few, each term is an exact sum. Otherwise several messages are drawn for each hypothesis, and the
gradient is the score function's, with the other draws as the baseline (Kool, van Hoof and Welling, 2019).
"""

import math
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor
from torch.distributions import Categorical, Distribution, Independent

from vcc_lightning._utils.devices import to_float64
from vcc_lightning._utils.distributed import Ranks
from vcc_lightning.agents.base import Learner, Teacher
from vcc_lightning.agents.channel import Channel, LogProbs
from vcc_lightning.agents.density import MessageDensity
from vcc_lightning.agents.recurrent import Autoregressive
from vcc_lightning.agents.spaces import Messages, draw_symbols
from vcc_lightning.errors import InputError
from vcc_lightning.marginals import log_densities
from vcc_lightning.objective import Expectations, expectations

Estimator = Literal["auto", "enumerate", "sample"]
MOST_ENUMERATED = 4_096
_DRAWS = 4
_LOWEST_LOG_PROB = -30.0
_MODE_DRAWS = 64
_SCORED_ENTRIES = 4_000_000


class WeightedLogProbs(NamedTuple):
    """Every message with each distinct hypothesis of a batch."""

    log_probs: LogProbs
    weights: Tensor  # each hypothesis's share of the batch, [N]

    def expectations(self, *, with_marginal: bool = True) -> Expectations:
        log_teacher, log_learner, log_prior = self.log_probs
        if log_teacher.dtype == torch.float32:
            # Smaller chances count for nothing, and their gradients would be denormal numbers, which are slow.
            log_teacher = log_teacher.clamp_min(_LOWEST_LOG_PROB)
        return expectations(log_teacher, log_learner, log_prior, self.weights)

    def marginal_kl(self, data_marginal: Tensor) -> Tensor:
        return self.log_probs.marginal_kl(data_marginal)

    def success(self) -> Tensor:
        return (self.log_probs.log_teacher + self.log_probs.log_learner).exp().sum(0) @ self.weights

    def in_float64(self) -> "WeightedLogProbs":
        weights = to_float64(self.weights)
        return WeightedLogProbs(self.log_probs.in_float64(), weights / weights.sum())


class MessageDraws(NamedTuple):
    """S messages for each of N hypotheses."""

    data: Tensor  # [S, N, L]
    log_teacher: Tensor  # [S, N]
    log_learner: Tensor  # [S, N]
    density: MessageDensity

    def expectations(self, *, with_marginal: bool = True) -> Expectations:
        """The distortion, the rate, and in place of f_T the mean of log r(d) - log μ(d)."""
        # The gradient of log q(d|h) itself has mean 0, so it would only add noise.
        rate = self._mean(self.log_teacher.detach() + self.density.log_count)
        log_ratio = self._mean(self.density.log_ratio(self.data).to(rate)) if with_marginal else rate.new_zeros(())
        return Expectations(self._mean(-self.log_learner), rate, log_ratio)

    def marginal_kl(self, log_ratio: Tensor) -> Tensor:
        return log_ratio

    def success(self) -> Tensor:
        return self.log_learner.exp().mean()

    def in_float64(self) -> "MessageDraws":
        return self._replace(log_teacher=to_float64(self.log_teacher), log_learner=to_float64(self.log_learner))

    def _mean(self, values: Tensor) -> Tensor:
        """The mean of `values` [S, N], with the gradient of their expectation under the teacher."""
        if not self.log_teacher.requires_grad:
            return values.mean()
        draws = len(values)
        advantage = (values - values.mean(0)).detach() * (draws / (draws - 1))
        return (values + advantage * (self.log_teacher - self.log_teacher.detach())).mean()


class MessageChannel(Channel):
    """A datum is a message [L], whose symbols are each one of K."""

    def __init__(
        self, teacher: Teacher, learner: Learner, shape: tuple[int, ...], messages: Messages, estimator: Estimator
    ) -> None:
        super().__init__(teacher, learner, shape)
        self.vocabulary_size, self.length, self.count = int(messages), messages.length, messages**messages.length
        self.scores_exactly = estimator == "enumerate" or self.count <= MOST_ENUMERATED
        self.training_draws = 0 if self.scores_exactly and estimator != "sample" else _DRAWS
        self.density = MessageDensity(self.length, self.vocabulary_size).to(self.weight)

    def noise(self, count: int, draws: int, generator: torch.Generator) -> Tensor:
        return torch.rand(count, draws, self.length, generator=generator)

    def forward(self, hypotheses: Tensor, noise: Tensor | None = None) -> WeightedLogProbs | MessageDraws:
        """Exact sums on `hypotheses` [N, D], or with uniform `noise` [N, S, L], draws."""
        if noise is None:
            distinct, weights = self._distinct(hypotheses)
            return WeightedLogProbs(self.log_probs(distinct), weights.to(self.weight))
        data, log_teacher = self._draw(self.teach(hypotheses), noise)
        return MessageDraws(data, log_teacher, self.log_learner_of(hypotheses, data), self.density)

    def log_probs(self, hypotheses: Tensor) -> LogProbs:
        """Every message with each of `hypotheses` [N, D]."""
        standardized, messages = self.standardized(hypotheses), self.all_messages()
        log_teacher = self.log_teacher_of(self.teacher(self.shaped(standardized)), messages, are_all=True)
        belief = self.belief(messages)
        with torch.autocast(standardized.device.type, enabled=False):
            log_learner = log_densities(belief, standardized) - self.standardizer.log_volume.to(standardized)
        return LogProbs(log_teacher, log_learner, log_teacher.new_full((self.count,), -math.log(self.count)))

    def log_teacher_of(self, choice: Distribution, messages: Tensor, *, are_all: bool = False) -> Tensor:
        """log q(d|h) [M, N] for each of `messages` [M, L], which may be all of them, under N choices."""
        if are_all and isinstance(choice, Autoregressive):
            return choice.all_log_probs()
        with torch.autocast(messages.device.type, enabled=False):
            return log_densities(choice, messages).T

    def all_messages(self) -> Tensor:
        """[K^L, L], in the order of numbers in base K."""
        numbers = torch.arange(self.count, device=self.weight.device).unsqueeze(1)
        places = torch.arange(self.length - 1, -1, -1, device=self.weight.device)
        return numbers // self.vocabulary_size**places % self.vocabulary_size

    def predictions(self, hypotheses: Tensor) -> Tensor:
        """The likeliest message and its log-probability, [N, L + 1]. Among many, it is the likeliest one found."""
        choice = self.teach(hypotheses)
        if _is_independent(choice) or (isinstance(choice, Autoregressive) and not self.scores_exactly):
            best = choice.mode
        elif self.scores_exactly:
            messages, parts = self.all_messages(), hypotheses.split(self.rows_at_once)
            best = messages[
                torch.cat([self.log_teacher_of(self.teach(p), messages, are_all=True).argmax(0) for p in parts])
            ]
        else:
            drawn = choice.sample((_MODE_DRAWS,))
            best = drawn.take_along_dim(choice.log_prob(drawn).argmax(0)[None, :, None], 0)[0]
        return torch.cat([best.to(self.weight.dtype), choice.log_prob(best).unsqueeze(1)], 1)

    @property
    def rows_at_once(self) -> int:
        return max(1, _SCORED_ENTRIES // (self.count * (1 if self.standardizer.is_identity else math.prod(self.shape))))

    def entries_per_hypothesis(self) -> int:
        if self.training_draws:
            return self.training_draws * super().entries_per_hypothesis()
        return self.count * (4 if self.standardizer.is_identity else 2 * math.prod(self.shape) + 4)

    def track_marginal(self, estimates: Any, ranks: Ranks, *, batch: int, is_needed: bool) -> None:
        if self.training_draws:
            self.density.track(estimates.data.flatten(0, 1), ranks, batch=batch, is_needed=is_needed)

    def some_data(self) -> Tensor:
        return torch.zeros(3, self.length, dtype=torch.long, device=self.weight.device)

    def require_choice_fits(self, choice: Distribution) -> None:
        shapes = (choice.batch_shape, choice.event_shape) if isinstance(choice, Distribution) else None
        size = choice.base_dist.logits.shape[-1] if _is_independent(choice) else self.vocabulary_size  # type: ignore[attr-defined]
        if (shapes, size) != (((2,), (self.length,)), self.vocabulary_size):
            raise InputError(
                f"{type(self.teacher).__name__} must return a distribution with event shape [{self.length}], such as "
                f"Independent(Categorical(logits=[N, {self.length}, {self.vocabulary_size}]), 1); got {choice!r:.80}"
            )

    def _draw(self, choice: Any, noise: Tensor) -> tuple[Tensor, Tensor]:
        """Messages [S, N, L] from N choices, with their log-probabilities."""
        uniform = noise.to(self.weight, non_blocking=True).transpose(0, 1)
        if isinstance(choice, Autoregressive):
            return choice.draw(uniform)
        is_independent = _is_independent(choice)
        data = draw_symbols(choice.base_dist.logits, uniform) if is_independent else choice.sample(uniform.shape[:1])
        return data, choice.log_prob(data)

    def _distinct(self, hypotheses: Tensor) -> tuple[Tensor, Tensor]:
        """The distinct rows of attributes, with their shares. A GPU would wait for their number, so there all stay."""
        sizes = self.value_counts
        if not sizes or not hypotheses.is_cpu or math.prod(sizes) > 2**62:
            return hypotheses, torch.full(
                (len(hypotheses),), 1 / len(hypotheses), dtype=self.weight.dtype, device=self.weight.device
            )
        places = torch.tensor([1, *sizes[:-1]]).cumprod(0)
        numbers, counts = (hypotheses.long() @ places).unique(return_counts=True)
        return numbers.unsqueeze(1) // places % torch.tensor(sizes), counts.double() / len(hypotheses)


def _is_independent(choice: Any) -> bool:
    return isinstance(choice, Independent) and isinstance(choice.base_dist, Categorical)
