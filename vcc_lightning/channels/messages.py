"""The channel whose data are messages of L symbols."""

import math
from collections.abc import Iterator
from copy import deepcopy
from functools import partial
from typing import Any, Literal, NamedTuple, get_args

import torch
from torch import Tensor, nn
from torch.distributions import Categorical, Distribution, Independent
from torch.nn.functional import one_hot, pad

from vcc_lightning._utils.checks import require_indices
from vcc_lightning._utils.distributed import Ranks
from vcc_lightning.agents.additive import AdditiveLearner, BeamTeacher
from vcc_lightning.agents.base import trainable_parameters
from vcc_lightning.agents.sequences import Autoregressive, Beam, OrderedLevels, Recurrent
from vcc_lightning.channels.base import SILENT_NATS, Channel
from vcc_lightning.channels.density import MessageDensity
from vcc_lightning.channels.estimates import Draws, Estimates
from vcc_lightning.channels.estimators import SCORE_DRAWS, gumbel_softmax, is_independent, speak, straight_through
from vcc_lightning.channels.priors import MessagePrior, ModulePrior, TablePrior
from vcc_lightning.errors import (
    InputError,
    format_labels,
    require_at_most,
    require_one_of,
    require_positive,
)
from vcc_lightning.objective import kl_of_marginal

Estimator = Literal["auto", "enumerate", "sample", "gumbel"]
# Messages are few if they are at most so many, and the learner's beliefs for all of them have at most so many numbers.
_FEW_MESSAGES, _FEW_BELIEF_ENTRIES = 4_096, 4_000_000
_LONGEST, _MOST_SYMBOLS, _MOST_ENUMERATED, _MOST_INPUTS = 256, 300_000, 1_000_000, 20_000_000
_LARGE_VOCABULARY, _BALANCING_STEP = 1_000, 0.005
_MODE_DRAWS = 64
# In float32, smaller chances count for nothing, and their gradients would be denormal numbers, which are slow.
_LOWEST_LOG_PROB = -30.0


class TrainingNoise(NamedTuple):
    """Uniform numbers [N, S, ...], and the estimator of the gradient that is to use them."""

    uniform: Tensor
    estimator: str


class Messages(Channel):
    """A datum is a message of L symbols, each one of K.

    Args:
        vocabulary_size: K, the number of symbols.
        length: L, the number of positions.
        estimator: How training finds the gradient. "enumerate" sums over all messages, "sample" is the score
            function, and "gumbel" is straight-through Gumbel-softmax, which is biased. "auto" picks one.
        ordered: Whether the symbols are levels, which the teacher rounds to and the learner reads as numbers.
        end_probability: Lets symbol 0 end a message. It is μ's chance of that symbol at each position.
        noise: The chance that a symbol is replaced by one of the other K - 1 on its way to the learner.
        prior: μ, which is uniform by default. It may be weights [K] or [L, K], or a module that maps prefixes [B, l]
            to the next symbol's logits [B, K]. That module may also have the quicker `logits_of(messages [B, L])`,
            which gives [B, L, K].
        learn_prior: Whether μ is trained too. If it is not, a module's parameters are frozen.

    Examples:
        >>> model = vcc.CommunicationModule(channel=vcc.Messages(16, 4, ordered=True), hypothesis_shape=[8])
        >>> model.teach(torch.zeros(5, 8)).sample().shape
        torch.Size([5, 4])
    """

    is_smooth = True
    length: int
    training_estimator: str  # `estimator`, with "auto" resolved. That may also give "straight_through" or "beam"
    density: MessageDensity | None  # None under a module's μ, which no such mixture could be compared with
    prior: MessagePrior
    every_message: Tensor | None  # if the channel sums over them

    def __init__(
        self,
        vocabulary_size: int,
        length: int,
        estimator: Estimator = "auto",
        ordered: bool = False,
        end_probability: float | None = None,
        noise: float = 0.0,
        prior: list[float] | list[list[float]] | nn.Module | None = None,
        learn_prior: bool = False,
    ) -> None:
        _require_valid(vocabulary_size, length, estimator, ordered, end_probability, noise)
        super().__init__(size := int(vocabulary_size))
        self.length, self.estimator, self.ordered = int(length), estimator, ordered
        self.end_probability, self.error_rate = end_probability, noise
        self.teacher_outputs, self.learner_inputs = (2 * length, length) if ordered else (length * size,) * 2
        self.count = sum((size - 1) ** said for said in range(length + 1)) if end_probability else size**length
        self.prior, self.learn_prior = _prior_of(prior, length, size, end_probability, learn_prior), learn_prior
        self.has_large_vocabulary = size > _LARGE_VOCABULARY and not ordered and type(self).encode is Messages.encode
        if estimator == "enumerate" and self.count > _MOST_ENUMERATED:
            raise InputError(
                f"model.estimator enumerate would sum over {size}^{length} messages, and the limit is "
                f"{_MOST_ENUMERATED:,}"
            )

    def __deepcopy__(self, memo: dict[int, Any]) -> "Messages":
        # Until it has agents, a channel only describes one, and its copies share the user's module.
        if isinstance(self.prior, ModulePrior) and not hasattr(self, "teacher"):
            memo[id(self.prior.module)] = self.prior.module
        memo[id(self)] = twin = type(self).__new__(type(self))
        twin.__setstate__(deepcopy(vars(self), memo))
        return twin

    def connect(self, *parts: Any) -> None:
        super().connect(*parts)
        if isinstance(self.prior, TablePrior):
            self.prior.restore_digits()
            self.density = MessageDensity(self.length, self.size).to(self.anchor)
        elif not self.learn_prior:
            agents = {*trainable_parameters(self.teacher), *trainable_parameters(self.learner)}
            if agents & set(self.prior.parameters()):
                raise InputError(
                    "model.channel.prior shares parameters that an agent trains: freeze them, or copy them"
                )
            self.prior.requires_grad_(False).eval()
        self.density = getattr(self, "density", None)
        self.are_few = self.count <= min(_FEW_MESSAGES, _FEW_BELIEF_ENTRIES / self.belief_entries)
        # A module's μ depends on the symbols so far, and a straight-through gradient cannot pass through it.
        automatic = "straight_through" if self.ordered and self.density else "enumerate" if self.are_few else "sample"
        automatic = "beam" if isinstance(self.teacher, BeamTeacher) else automatic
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
        if isinstance(self.teacher, BeamTeacher):
            return self.teacher(self.standardized(hypotheses))
        choice: Any = super().teach(hypotheses)
        if self.end_probability and is_independent(choice):
            choice = Recurrent.of_independent(choice.base_dist.logits)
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
        if isinstance(choice, Recurrent):
            return choice.all_log_probs()
        return self.log_teacher_of(choice, self.all_data())

    @property
    def entries_per_pair(self) -> int:
        if isinstance(self.teacher, BeamTeacher):
            return 4 + self.length * self.teacher.beam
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
        return self.log_prior_of(self.all_data())

    def log_prior_of(self, data: Tensor) -> Tensor:
        return self.prior.log_prob(data).to(self.anchor)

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
        if (
            not (sizes and self.is_reconstructing and hypotheses.is_cpu)
            or hypotheses.shape[1] > len(sizes)
            or math.prod(sizes) > 2**62
        ):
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
        best = self.likeliest_data(hypotheses)
        return torch.cat([best.to(self.anchor), self.teach(hypotheses).log_prob(best).to(self.anchor)[:, None]], 1)

    def likeliest(self, hypotheses: Tensor) -> Tensor:
        """The likeliest messages [N, L]. A search finds them if messages are many and their symbols depend."""
        choice = self.teach(hypotheses)
        if is_independent(choice) or isinstance(choice, Beam if self.scores_exactly else Beam | Autoregressive):
            return choice.mode
        if self.scores_exactly:
            return self.all_data()[self.log_teacher(hypotheses).argmax(0)]
        drawn = choice.sample((_MODE_DRAWS,))
        return drawn.take_along_dim(choice.log_prob(drawn).argmax(0)[None, :, None], 0)[0]

    def checked_data(self, data: Tensor) -> Tensor:
        messages = torch.atleast_2d(data)
        if messages.shape[1:] != (self.length,):
            raise InputError(
                f"a message has {self.length} symbols, so data must be [B, {self.length}]; got {list(messages.shape)}"
            )
        messages = require_indices(messages.flatten(), "symbols", self.size).view_as(messages)
        for row, position in (messages * ~self.prior.is_spoken(messages)).nonzero()[:1].tolist():
            raise InputError(f"symbol 0 ends a message, so data[{row}, {position}] must be 0 too")
        return messages

    def some_data(self) -> Tensor:
        return torch.zeros(3, self.length, dtype=torch.long, device=self.anchor.device)

    def require_choice_fits(self, choice: Any) -> None:
        shapes = (choice.batch_shape, choice.event_shape) if isinstance(choice, Distribution) else None
        size = choice.base_dist.logits.shape[-1] if is_independent(choice) else self.size
        independent = f"Independent(Categorical(logits=[N, {self.length}, {self.size}]), 1)"
        if (shapes, size) != (((2,), (self.length,)), self.size):
            self._refuse_choice(f"a distribution with event shape [{self.length}], such as {independent}", choice)
        self._is_sequential = isinstance(choice, Autoregressive)
        if self._is_sequential and (size := choice.unroll(lambda _, own: own.argmax(-1))[1].shape[-1]) != self.size:
            raise InputError(f"{type(self.teacher).__name__} must give {self.size} logits for a symbol; got {size}")
        if self.training_estimator == "straight_through" and not isinstance(choice, OrderedLevels):
            # A teacher that gives each level a logit has no rounding for a gradient to pass through.
            self.use_estimator("gumbel")
        is_known = isinstance(choice, Autoregressive | Beam) or is_independent(choice)
        if (self.end_probability or self.training_estimator == "gumbel") and not is_known:
            self._refuse_choice(f"{independent} under end_probability or a straight-through gradient", choice)

    def require_agents_fit(self) -> None:
        if isinstance(self.teacher, BeamTeacher):
            self._require_additive(self.teacher)
        if isinstance(self.prior, ModulePrior):
            self._require_prior_fits()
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

    def _require_additive(self, teacher: BeamTeacher) -> None:
        needs = {
            "to be given as a class, since it belongs to one learner": teacher.channel is self,
            f"an AdditiveLearner, and not a {type(self.learner).__name__}": isinstance(self.learner, AdditiveLearner),
            f"model.likelihood squared_error, and not {self.likelihood.name}": self.likelihood.name == "squared_error",
            "to see the hypothesis itself, and not an observation": not self.observation_shape,
            "a channel without noise": not self.error_rate,
            "the estimator auto, since it has no gradient": self.estimator == "auto",
        }
        for need in (need for need, is_met in needs.items() if not is_met):
            raise InputError(f"a BeamTeacher needs {need}")

    def _require_prior_fits(self) -> None:
        if self.training_estimator in ("gumbel", "straight_through"):
            raise InputError("a module as model.channel.prior needs the estimator sample or enumerate")
        for logits in (self.prior.after(self.some_data()[:, :0]), self.prior(self.some_data())[:, -1]):
            if logits.shape != (3, self.size) or not logits.isfinite().all():
                raise InputError(f"model.channel.prior must give finite logits [B, {self.size}]; got {logits!r:.80}")

    def require_trainable(self, sample: Any, epsilon: float) -> None:
        self.require_delta_fits()

    def require_delta_fits(self) -> None:
        if self.objective.delta and self.density is None and self.training_draws:
            raise InputError(
                "with a module as model.channel.prior, model.delta must be 0 unless messages are summed over"
            )

    @property
    def is_balanced(self) -> bool:
        """Whether δ acts through the potentials of a BeamTeacher. A learned μ follows the teacher instead."""
        return self.training_estimator == "beam" and bool(self.objective.delta) and not self.learn_prior

    def follow_teacher(self, ranks: Ranks) -> None:
        self.require_delta_fits()
        super().follow_teacher(ranks)
        if self.is_balanced and self.density:
            self.teacher.balance(self.density.spoken_use(has_end=self.prior.has_end), _BALANCING_STEP)  # type: ignore[operator]

    def cast(self, dtype: torch.dtype) -> None:
        super().cast(dtype)
        if isinstance(self.prior, TablePrior):
            self.prior.restore_digits()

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
        beam = getattr(self.teacher, "beam", 0) * (4 * self.size + self.learner_entries)
        if draws:
            return super().entries_per_hypothesis(draws) + draws * self.length * (4 * self.size + states) + beam
        return super().entries_per_hypothesis(0) + self.count // self.size * states + beam

    def cautions(self, hypotheses: Tensor) -> Iterator[str]:
        if self.affordable(len(hypotheses)) < len(hypotheses):
            # So few rows could not tell.
            return
        if self.is_silent(hypotheses):
            yield "The teacher is silent: its messages say nothing about the hypothesis."
            return
        messages = self.likeliest_data(hypotheses).cpu()
        spoken = self.prior.is_spoken(messages)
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
        hypotheses = hypotheses[: self.affordable(len(hypotheses), 0.004)]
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
            if self.ordered:
                speech = speech._replace(
                    signal=speech.signal @ torch.arange(self.size, dtype=uniform.dtype, device=uniform.device)
                )
        elif estimator == "straight_through":
            speech = straight_through(choice, uniform)
        else:
            speech = speak(choice, uniform[..., : self.length])
        messages, density = speech.messages, self.density

        def log_ratio() -> Tensor:
            return density.log_prob(messages) - self.log_prior_of(messages) if density else 0 * uniform[..., 0]

        if isinstance(choice, Beam):
            # A score sums over the beam. A step needs only the drawn message, since q has no gradient.
            log_learner = self.log_learner_of(hypotheses, messages if estimator else choice.messages)
            shares = choice.logits.exp()
            rates = shares * (choice.logits.clamp_min(-1e30) - self.log_prior_of(choice.messages))
            log_learner = log_learner if estimator else (shares * log_learner).sum(0, keepdim=True)
            return Draws(messages, log_learner, rates.sum(0, keepdim=True), log_ratio)
        log_learner = self.log_learner_of(hypotheses, self.transmit(speech.signal, noise))
        if speech.log_probs is None:
            # The gradient of log q(d|h) itself has mean 0, so it would only add noise to the rate's.
            assert speech.log_teacher is not None
            rates = speech.log_teacher.detach() - self.log_prior_of(messages)
            return Draws(messages, log_learner, rates, log_ratio, speech.log_teacher if estimator else None)
        chances = speech.log_probs.exp() * speech.spoken.unsqueeze(-1)
        rates = (chances * (speech.log_probs.clamp_min(-1e30) - self.prior(messages))).sum((-2, -1))
        scored = speech.log_teacher if estimator == "sample" else None
        if not (estimator and density):
            return Draws(messages, log_learner, rates, log_ratio, scored)
        terms = partial(self._marginal_terms, density, chances, messages)
        return Draws(messages, log_learner, rates, terms, scored, self._marginal_kl_from_terms)

    def _marginal_terms(self, density: MessageDensity, chances: Tensor, messages: Tensor) -> Tensor:
        """For each draw, the `chances` [S, N, L, K] of the symbols, followed by the fitted dependence between symbols.

        marginal_kl is the sum of each position's own KL, which has an exact gradient, and of that dependence. With the
        density alone, the teacher would flee from the density's lag, and fall silent.
        """
        dependence = density.log_dependence(messages, has_end=self.prior.has_end).to(chances)
        return torch.cat([chances.expand(len(messages), -1, -1, -1).flatten(2), dependence.unsqueeze(-1)], -1)

    def _marginal_kl_from_terms(self, means: Tensor) -> Tensor:
        use = means[:-1].view(self.length, self.size)
        mass = use.sum(1).clamp_min(1e-12)
        return mass @ kl_of_marginal((use / mass.unsqueeze(1)).clamp_min(1e-12), self.prior()) + means[-1]

    def _uniform(self, noise: Tensor) -> Tensor:
        return noise.to(self.anchor, non_blocking=True).transpose(0, 1)


def _prior_of(given: Any, length: int, size: int, end: float | None, learns: bool) -> MessagePrior:
    if given is not None and end:
        raise InputError("model.channel.end_probability is short for a prior: give it or model.channel.prior, not both")
    if isinstance(given, nn.Module):
        return ModulePrior(given)
    usual = [end * (size - 1) / (1 - end) if end else 1, *[1] * (size - 1)]
    return TablePrior(usual if given is None else given, length, size, learns=learns, has_end=bool(end))


def _require_valid(size: int, length: int, estimator: str, ordered: bool, end: float | None, noise: float) -> None:
    for name, value, limit in (("message_length", length, _LONGEST), ("vocabulary_size", size, _MOST_SYMBOLS)):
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
