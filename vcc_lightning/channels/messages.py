"""The channel whose data are messages of L symbols."""

import math
from collections.abc import Iterator
from functools import partial
from typing import Any, Literal, NamedTuple, get_args

import torch
from torch import Tensor
from torch.distributions import Categorical, Distribution, Independent
from torch.nn.functional import one_hot, pad

from vcc_lightning._utils.checks import require_indices
from vcc_lightning.agents.base import MOST_GAUSSIANS
from vcc_lightning.agents.sequences import Autoregressive, OrderedLevels, is_spoken
from vcc_lightning.channels.base import SILENT_NATS, Channel
from vcc_lightning.channels.density import MessageDensity
from vcc_lightning.channels.estimates import Draws, Estimates
from vcc_lightning.channels.estimators import SCORE_DRAWS, gumbel_softmax, is_independent, speak, straight_through
from vcc_lightning.errors import (
    InputError,
    format_labels,
    require_at_most,
    require_one_of,
    require_positive,
)
from vcc_lightning.language import language_metrics
from vcc_lightning.objective import kl_of_marginal

Estimator = Literal["auto", "enumerate", "sample", "gumbel"]
# Messages are few if they are at most so many, and the learner's beliefs for all of them have at most so many numbers.
_FEW_MESSAGES, _FEW_BELIEF_ENTRIES = 4_096, 4_000_000
_LONGEST, _MOST_ENUMERATED, _MOST_INPUTS = 256, 1_000_000, 1_000_000
_MODE_DRAWS = 64
# In float32, smaller chances count for nothing, and their gradients would be denormal numbers, which are slow.
_LOWEST_LOG_PROB = -30.0


class TrainingNoise(NamedTuple):
    """Uniform numbers [N, S, ...], and the estimator of the gradient that is to use them."""

    uniform: Tensor
    estimator: str


class Messages(Channel):
    """A datum is a message of L symbols, each one of K. μ is uniform, unless messages may end early.

    Args:
        vocabulary_size: K, the number of symbols.
        length: L, the number of positions.
        estimator: How training finds the gradient. "enumerate" sums over all messages, "sample" is the score
            function, and "gumbel" is straight-through Gumbel-softmax, which is biased. "auto" picks one.
        ordered: Whether the symbols are levels, which the teacher rounds to and the learner reads as numbers.
        end_probability: Lets symbol 0 end a message. It is μ's chance of that symbol at each position.
        noise: The chance that a symbol is replaced by one of the other K - 1 on its way to the learner.

    Examples:
        >>> model = vcc.CommunicationModule(channel=vcc.Messages(16, 4, ordered=True), hypothesis_shape=[8])
        >>> model.teach(torch.zeros(5, 8)).sample().shape
        torch.Size([5, 4])
    """

    is_smooth = True
    length: int
    training_estimator: str  # `estimator`, with "auto" resolved. For ordered symbols that gives "straight_through"
    density: MessageDensity
    every_message: Tensor | None  # if the channel sums over them

    def __init__(
        self,
        vocabulary_size: int,
        length: int,
        estimator: Estimator = "auto",
        ordered: bool = False,
        end_probability: float | None = None,
        noise: float = 0.0,
    ) -> None:
        _require_valid(vocabulary_size, length, estimator, ordered, end_probability, noise)
        super().__init__(size := int(vocabulary_size))
        self.length, self.estimator, self.ordered = int(length), estimator, ordered
        self.end_probability, self.error_rate = end_probability, noise
        self.teacher_outputs, self.learner_inputs = (2 * length, length) if ordered else (length * size,) * 2
        self.count = sum((size - 1) ** said for said in range(length + 1)) if end_probability else size**length
        if estimator == "enumerate" and self.count > _MOST_ENUMERATED:
            raise InputError(
                f"model.estimator enumerate would sum over {size}^{length} messages, and the limit is "
                f"{_MOST_ENUMERATED:,}"
            )

    def connect(self, *parts: Any) -> None:
        super().connect(*parts)
        self.density = MessageDensity(self.length, self.size).to(self.anchor)
        self.are_few = self.count <= min(_FEW_MESSAGES, _FEW_BELIEF_ENTRIES / self.belief_entries)
        automatic = "straight_through" if self.ordered else "enumerate" if self.are_few else "sample"
        self.use_estimator(automatic if self.estimator == "auto" else self.estimator)
        self.register_buffer("every_message", None, persistent=False)
        self.every_message = self.all_data() if self.scores_exactly else None

    @property
    def belief_entries(self) -> int:
        """The number of the learner's outputs for one message."""
        return self.likelihood.output_count(self.likelihood.dimension)

    def use_estimator(self, estimator: str) -> None:
        self.training_estimator = estimator
        self.training_draws = {"enumerate": 0, "sample": SCORE_DRAWS}.get(estimator, 1)
        self.scores_exactly = self.are_few or estimator == "enumerate"

    def distribution(self, outputs: Tensor) -> Distribution:
        if self.ordered:
            return OrderedLevels(outputs, self.size)
        symbols = Categorical(logits=outputs.unflatten(-1, (self.length, -1)), validate_args=False)
        return Independent(symbols, 1, validate_args=False)

    def encode(self, data: Tensor) -> Tensor:
        if self.ordered:
            return (2 * data - (self.size - 1)).to(self.anchor.dtype) / (self.size / 2)
        # Under Gumbel-softmax the symbols are one-hot already, [B, L, K].
        return (data if data.is_floating_point() else one_hot(data, self.size)).flatten(1)

    def teach(self, hypotheses: Tensor) -> Distribution:
        choice: Any = super().teach(hypotheses)
        if self.end_probability and is_independent(choice):
            choice = Autoregressive.of_independent(choice.base_dist.logits)
        return choice.with_end() if self.end_probability and isinstance(choice, Autoregressive) else choice

    def forward(self, hypotheses: Tensor, noise: Tensor | TrainingNoise | None = None) -> Estimates:
        """Exact sums on `hypotheses` [N, D], or with uniform `noise` [N, S, ...], draws."""
        if noise is not None:
            return self._draws(hypotheses, *(noise if isinstance(noise, tuple) else (noise, None)))
        sums: Any = super().forward(hypotheses)
        is_single = sums.log_teacher.dtype == torch.float32
        return sums._replace(log_teacher=sums.log_teacher.clamp_min(_LOWEST_LOG_PROB)) if is_single else sums

    def log_teacher(self, hypotheses: Tensor) -> Tensor:
        choice = self.teach(hypotheses)
        if isinstance(choice, Autoregressive):
            return choice.all_log_probs()
        return self.log_teacher_of(choice, self.all_data())

    @property
    def entries_per_pair(self) -> int:
        return 4 + self.length * (self._teacher_entries if self._is_sequential else 1 + self.size // 20)

    def all_data(self) -> Tensor:
        """Every message [M, L], in dictionary order."""
        if self.every_message is not None:
            return self.every_message
        messages = torch.zeros(1, 0, dtype=torch.long)
        for _ in range(self.length):
            first = torch.arange(1 if self.end_probability else 0, self.size).repeat_interleave(len(messages))
            messages = torch.cat([first.unsqueeze(1), messages.repeat(len(first) // len(messages), 1)], 1)
            messages = pad(messages, (0, 0, 1, 0)) if self.end_probability else messages
        return messages.to(self.anchor.device, non_blocking=True)

    @property
    def log_data_prior(self) -> Tensor:
        if self.end_probability:
            return self.log_prior_of(self.all_data())
        return self.anchor.new_full((self.count,), -math.log(self.count))

    def log_prior_of(self, messages: Tensor) -> Tensor:
        """log μ [...] of `messages` [..., L]."""
        return (self._log_symbol_prior()[messages] * self._is_spoken(messages)).sum(-1)

    def noise(self, count: int, draws: int, generator: torch.Generator) -> Tensor:
        """L numbers that pick the symbols, and on a noisy channel L more that change them."""
        return torch.rand(
            count, draws, self.length * (2 if self.error_rate else 1), generator=generator, dtype=torch.float32
        )

    def training_noise(self, count: int, rows: slice, generator: torch.Generator) -> TrainingNoise:
        noise = self.noise(count, self.training_draws, generator)
        if self.training_estimator == "gumbel":
            noise = torch.cat(
                [noise, torch.rand(count, 1, self.length * self.size, generator=generator, dtype=noise.dtype)], -1
            )
        return TrainingNoise(noise[rows].to(self.anchor, non_blocking=True), self.training_estimator)

    def thinned(self, hypotheses: Tensor) -> tuple[Tensor, Tensor | None]:
        """The distinct rows of attributes, with their shares. On a GPU all rows stay, since counting would wait."""
        sizes = self.likelihood.value_counts
        if not (sizes and self.is_reconstructing and hypotheses.is_cpu) or math.prod(sizes) > 2**62:
            return hypotheses, None
        places = torch.tensor([1, *sizes[:-1]]).cumprod(0)
        numbers, counts = (hypotheses.long() @ places).unique(return_counts=True)
        return numbers.unsqueeze(1) // places % torch.tensor(sizes), (counts.double() / len(hypotheses)).to(self.anchor)

    def draw(self, hypotheses: Tensor, noise: Tensor) -> Tensor:
        return speak(self.teach(hypotheses), self._uniform(noise)[..., : self.length]).messages

    def mean_over_noise(self, values: Tensor) -> Tensor:
        if not self.error_rate:
            return values
        other, by_position = self.error_rate / (self.size - 1), values.unflatten(0, [self.size] * self.length)
        for position in range(self.length):
            by_position = (1 - self.error_rate - other) * by_position + other * by_position.sum(position, keepdim=True)
        return by_position.flatten(0, -2)

    def transmit(self, data: Tensor, noise: Tensor) -> Tensor:
        if not self.error_rate:
            return data
        uniform = self._uniform(noise)[..., self.length : 2 * self.length] / self.error_rate
        shift = torch.where(uniform < 1, 1 + (uniform * (self.size - 1)).floor(), 0).long()
        if not data.is_floating_point():
            return (data + shift) % self.size
        return data.gather(-1, (torch.arange(self.size, device=data.device) - shift.unsqueeze(-1)) % self.size)

    def predictions(self, hypotheses: Tensor) -> Tensor:
        """The likeliest message and its log-probability, [N, L + 1]."""
        best = self.likeliest(hypotheses)
        return torch.cat([best.to(self.anchor), self.teach(hypotheses).log_prob(best).to(self.anchor)[:, None]], 1)

    def likeliest(self, hypotheses: Tensor) -> Tensor:
        """The likeliest messages [N, L]. A search finds them if messages are many and their symbols depend."""
        choice = self.teach(hypotheses)
        if is_independent(choice) or (isinstance(choice, Autoregressive) and not self.scores_exactly):
            return choice.mode
        if self.scores_exactly:
            return self.all_data()[torch.cat([self.log_teacher(part).argmax(0) for part in self.in_parts(hypotheses)])]
        drawn = choice.sample((_MODE_DRAWS,))
        return drawn.take_along_dim(choice.log_prob(drawn).argmax(0)[None, :, None], 0)[0]

    def checked_data(self, data: Tensor) -> Tensor:
        messages = torch.atleast_2d(data)
        if messages.shape[1:] != (self.length,):
            raise InputError(
                f"a message has {self.length} symbols, so data must be [B, {self.length}]; got {list(messages.shape)}"
            )
        messages = require_indices(messages.flatten(), "symbols", self.size).view_as(messages)
        for row, position in (messages * ~self._is_spoken(messages)).nonzero()[:1].tolist():
            raise InputError(f"symbol 0 ends a message, so data[{row}, {position}] must be 0 too")
        return messages

    def some_data(self) -> Tensor:
        return torch.zeros(3, self.length, dtype=torch.long, device=self.anchor.device)

    def require_choice_fits(self, choice: Any) -> None:
        shapes = (choice.batch_shape, choice.event_shape) if isinstance(choice, Distribution) else None
        size = choice.base_dist.logits.shape[-1] if is_independent(choice) else self.size
        independent = f"Independent(Categorical(logits=[N, {self.length}, {self.size}]), 1)"
        if self.ordered and not isinstance(choice, OrderedLevels):
            wanted = f"vocabulary_size.channel.distribution(outputs [N, {self.teacher_outputs}])"
            self._refuse_choice(f"{wanted} for ordered symbols, as MLPTeacher and ConvTeacher do", choice)
        if (shapes, size) != (((2,), (self.length,)), self.size):
            self._refuse_choice(f"a distribution with event shape [{self.length}], such as {independent}", choice)
        self._is_sequential = isinstance(choice, Autoregressive)
        if (self.end_probability or self.estimator == "gumbel") and not (self._is_sequential or is_independent(choice)):
            self._refuse_choice(f"{independent} under end_probability or the estimator gumbel", choice)

    def require_agents_fit(self) -> None:
        super().require_agents_fit()
        if self.training_estimator not in ("gumbel", "straight_through"):
            return
        data = self.some_data() if self.ordered else one_hot(self.some_data(), self.size)
        try:
            rows = self.standardized(torch.zeros(2, self.dimension))
            self.likelihood.require_learner_fits(self.learner, data.to(self.anchor), rows)
        except (RuntimeError, IndexError, ValueError) as error:
            form = "levels [B, L]" if self.ordered else "one-hot symbols [B, L, K]"
            raise InputError(
                f"a straight-through gradient gives {type(self.learner).__name__} {form} as floats, and it fails on "
                "them: read its data with vocabulary_size.channel.encode, or set the estimator to sample"
            ) from error

    @property
    def meaning(self) -> str:
        kind = ", ordered" if self.ordered else ", which may end early" if self.end_probability else ""
        return f"vocabulary_size {self.size} and message_length {self.length}{kind}"

    @property
    def capacity(self) -> float:
        wrong = self.error_rate
        lost = -(1 - wrong) * math.log1p(-wrong) - wrong * math.log(wrong / (self.size - 1)) if wrong else 0
        return math.log(self.count) - self.length * lost

    def entries_per_hypothesis(self, draws: int) -> int:
        states = self._teacher_entries if self._is_sequential else 0
        if draws:
            return super().entries_per_hypothesis(draws) + draws * self.length * (4 * self.size + states)
        return super().entries_per_hypothesis(0) + self.count // self.size * states

    def language_scores(self, hypotheses: Tensor, labels: Tensor | None) -> dict[str, Any]:
        attributes = hypotheses[:, : self.dimension].cpu().long() if self.likelihood.value_counts else None
        messages = torch.cat([self.likeliest(part) for part in self.in_parts(hypotheses, 1)]).cpu()
        return language_metrics(
            messages, attributes=attributes, labels=labels, variable_length=bool(self.end_probability)
        )

    def cautions(self, hypotheses: Tensor) -> Iterator[str]:
        if self.is_silent(hypotheses):
            yield "The teacher is silent: its messages say nothing about the hypothesis."
            return
        messages = torch.cat([self.likeliest(part) for part in self.in_parts(hypotheses, 1)]).cpu()
        spoken = self._is_spoken(messages)
        used = [len(column[counts].unique()) for column, counts in zip(messages.T, spoken.T, strict=True)]
        if constant := [position for position, count in enumerate(used) if count == 1 and spoken[:, position].all()]:
            which = "Position {} always has" if len(constant) == 1 else "Positions {} each always have"
            yield f"{which.format(format_labels(constant))} the same likeliest symbol: the messages could be shorter."
        possible = min(self.size, len(hypotheses.cpu().unique(dim=0)))
        if 1 < max(used) < possible / 2:
            yield f"Most symbols are unused: no position has more than {max(used)} of the {self.size} as its likeliest."

    @torch.no_grad()
    def is_silent(self, hypotheses: Tensor, nats: float = SILENT_NATS) -> bool:
        """Whether a message is about as likely for the next of `hypotheses` as for the one that it was drawn for."""
        generator, gaps = torch.Generator().manual_seed(0), []
        for part in self.in_parts(hypotheses, SCORE_DRAWS):
            choice, said = self.teach(part), self.draw(part, self.noise(len(part), SCORE_DRAWS, generator))
            gaps.append((choice.log_prob(said) - choice.log_prob(said.roll(1, 1))).cpu().clamp_max(100))
        # That mean is the mutual information plus its reverse KL, so about twice the mutual information.
        return bool(torch.cat(gaps, 1).mean() < 2 * nats)

    def _draws(self, hypotheses: Tensor, noise: Tensor, estimator: str | None) -> Draws:
        """Draws whose gradient is that of the `estimator`. Without one they are for scoring."""
        choice: Any = self.teach(hypotheses)
        uniform = self._uniform(noise)
        if estimator == "gumbel":
            speech = gumbel_softmax(choice, uniform[..., -self.length * self.size :].unflatten(-1, (self.length, -1)))
        elif estimator == "straight_through":
            speech = straight_through(choice, uniform)
        else:
            speech = speak(choice, uniform[..., : self.length])
        messages, log_learner = speech.messages, self.log_learner_of(hypotheses, self.transmit(speech.signal, noise))

        def log_ratio() -> Tensor:
            return self.density.log_prob(messages) - self.log_prior_of(messages)

        if speech.log_probs is None:
            # The gradient of log q(d|h) itself has mean 0, so it would only add noise to the rate's.
            assert speech.log_teacher is not None
            rates = speech.log_teacher.detach() - self.log_prior_of(messages)
            return Draws(messages, log_learner, rates, log_ratio, speech.log_teacher if estimator else None)
        chances = speech.log_probs.exp() * speech.spoken.unsqueeze(-1)
        rates = (chances * (speech.log_probs.clamp_min(-1e30) - self._log_symbol_prior())).sum((-2, -1))
        if not estimator:
            return Draws(messages, log_learner, rates, log_ratio)
        scored = speech.log_teacher if estimator == "sample" else None
        terms = partial(self._marginal_terms, chances, messages)
        return Draws(messages, log_learner, rates, terms, scored, self._marginal_kl_from_terms)

    def _marginal_terms(self, chances: Tensor, messages: Tensor) -> Tensor:
        """For each draw, the `chances` [S, N, L, K] of the symbols, followed by the fitted dependence between symbols.

        marginal_kl is the sum of each position's own KL, which has an exact gradient, and of that dependence. With the
        density alone, the teacher would flee from the density's lag, and fall silent.
        """
        dependence = self.density.log_dependence(messages, has_end=bool(self.end_probability)).to(chances)
        return torch.cat([chances.expand(len(messages), -1, -1, -1).flatten(2), dependence.unsqueeze(-1)], -1)

    def _marginal_kl_from_terms(self, means: Tensor) -> Tensor:
        use = means[:-1].view(self.length, self.size)
        mass = use.sum(1).clamp_min(1e-12)
        return mass @ kl_of_marginal((use / mass.unsqueeze(1)).clamp_min(1e-12), self._log_symbol_prior()) + means[-1]

    def _log_symbol_prior(self) -> Tensor:
        """log μ [K] of the symbol at a position that is spoken."""
        if not self.end_probability:
            return self.anchor.new_full((self.size,), -math.log(self.size))
        others = self.anchor.new_full((self.size - 1,), math.log((1 - self.end_probability) / (self.size - 1)))
        return pad(others, (1, 0), value=math.log(self.end_probability))

    def _is_spoken(self, messages: Tensor) -> Tensor:
        return is_spoken(messages) if self.end_probability else torch.ones_like(messages, dtype=torch.bool)

    def _uniform(self, noise: Tensor) -> Tensor:
        return noise.to(self.anchor, non_blocking=True).transpose(0, 1)


def _require_valid(size: int, length: int, estimator: str, ordered: bool, end: float | None, noise: float) -> None:
    for name, value, limit in (("message_length", length, _LONGEST), ("vocabulary_size", size, MOST_GAUSSIANS)):
        require_positive(f"model.{name}", value)
        require_at_most(f"model.{name}", value, limit)
    require_at_most("model.message_length × model.vocabulary_size", length * size, _MOST_INPUTS)
    require_one_of("model.estimator", estimator, get_args(Estimator))
    if end is not None and not 0 < end < 1:
        raise InputError(f"model.channel.end_probability must be above 0 and below 1; got {end}")
    if not 0 <= noise < 1:
        raise InputError(f"model.channel.noise must be at least 0 and below 1; got {noise}")
    options = [name for name, value in (("ordered", ordered), ("end_probability", end), ("noise", noise)) if value]
    if len(options) > 1:
        raise InputError(f"model.channel.{options[0]} does not go with model.channel.{options[1]}")
    if options and size < 2:
        raise InputError(f"model.channel.{options[0]} needs a vocabulary_size of 2 or more")
    if ordered and estimator == "gumbel":
        raise InputError("model.channel.ordered has a straight-through gradient of its own, and no estimator gumbel")
