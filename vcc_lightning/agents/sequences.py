"""Distributions over messages: symbols that are said in turn, a beam of messages, and ordered levels."""

from collections.abc import Callable, Sequence
from copy import copy
from typing import Any, ClassVar, Self

import torch
from torch import Tensor
from torch.distributions import Categorical, Distribution, Independent
from torch.nn.functional import logsigmoid, pad

from vcc_lightning.agents.formats import draw_symbols

_SMALLEST_LOG_SCALE, _LARGEST_LOG_SCALE = -12.0, 8.0


def is_spoken(messages: Tensor) -> Tensor:
    """Whether each position of `messages` [..., L] comes before or at the first 0, which ends a message."""
    return pad(messages[..., :-1] == 0, (1, 0)).cumsum(-1) == 0


class Autoregressive(Distribution):
    """N distributions over messages, whose symbols are said in turn. A sequential teacher of your own returns one.

    Its draws in training come from the step's noise, so a resume is exact. `mode` takes each likeliest symbol in turn.

    Args:
        context: What the teacher knows about each hypothesis, [N, ...].
        speak: `speak(context [B, ...], prefix [B, l], cache)` gives the next symbol's logits [B, K], and the cache for
            the next call. The cache is None at l = 0, and may be any object, such as a transformer's keys and values.
        length: L.

    Examples:
        >>> def repeat(context, prefix, cache):
        ...     said = prefix[:, -1] if prefix.shape[1] else context.argmax(1)
        ...     return 9.0 * torch.nn.functional.one_hot(said, 3), None
        >>> vcc.Autoregressive(torch.eye(3)[1:], repeat, length=2).mode.tolist()
        [[1, 1], [2, 2]]
    """

    arg_constraints: ClassVar[dict[str, Any]] = {}
    has_end = False  # whether symbol 0 ends a message, after which only 0 follows

    def __init__(self, context: Tensor, speak: Callable[..., Any], length: int) -> None:
        super().__init__(context.shape[:1], torch.Size([length]), validate_args=False)
        self._context, self._speak = context, speak

    def with_end(self) -> Self:
        """A copy of this distribution in which the first 0 ends a message."""
        ending = copy(self)
        ending.has_end = True
        return ending

    @torch.no_grad()
    def sample(self, sample_shape: Any = ()) -> Tensor:
        return self.draw(torch.rand(self._extended_shape(sample_shape)).to(self._context.device))[0]

    def draw(self, uniform: Tensor) -> tuple[Tensor, Tensor]:
        """The messages for `uniform` numbers [..., N, L], and each position's log-probabilities [..., N, L, K]."""
        return self.unroll(lambda at, log_probs: draw_symbols(log_probs, uniform[..., at]), uniform.shape[:-2])

    def log_prob(self, value: Tensor) -> Tensor:
        value, state, terms = value.long(), None, []
        counts = is_spoken(value) if self.has_end else torch.ones_like(value, dtype=torch.bool)
        for position, symbols in enumerate(said := value.unbind(-1)):
            log_probs, state = self._next(state, said[:position], value.shape[:-2])
            log_probs, chosen = torch.broadcast_tensors(log_probs, symbols.unsqueeze(-1))
            padding = torch.where(symbols == 0, 0.0, -torch.inf).to(log_probs)
            terms.append(torch.where(counts[..., position], log_probs.gather(-1, chosen[..., :1])[..., 0], padding))
        return torch.stack(terms).sum(0)

    @property
    def mode(self) -> Tensor:
        return self.unroll(lambda _, log_probs: log_probs.argmax(-1))[0]

    def unroll(self, choose: Callable[[int, Tensor], Tensor], draws: Sequence[int] = ()) -> tuple[Tensor, Tensor]:
        """The messages [*draws, N, L] that `choose(position, log_probs)` picks, and `log_probs` [..., N, L, K]."""
        said: list[Tensor] = []
        state, log_probs = None, []
        for position in range(self.event_shape[0]):
            own, state = self._next(state, said, draws)
            log_probs.append(own)
            said.append(choose(position, own))
        messages = torch.stack(said, -1)
        messages = messages * is_spoken(messages) if self.has_end else messages
        return messages, torch.stack(torch.broadcast_tensors(*log_probs), -2)

    def _next(self, state: Any, said: Sequence[Tensor], draws: Sequence[int]) -> tuple[Tensor, Any]:
        """The log-probabilities [*draws, N, K] of the symbol after those that were `said`, and the next state."""
        context, shape = self._context, (*draws, self._context.shape[0])
        none = context.new_zeros(*shape, 0, dtype=torch.long)
        prefix = torch.cat([none, *(symbols.expand(shape).unsqueeze(-1) for symbols in said)], -1)
        rows = context.expand(*draws, *context.shape).flatten(0, len(draws))
        logits, state = self._speak(rows, prefix.flatten(0, -2), state)
        return logits.to(torch.promote_types(logits.dtype, torch.float32)).log_softmax(-1).unflatten(0, shape), state


class Recurrent(Autoregressive):
    """An Autoregressive whose state is one tensor, and whose functions broadcast, so that prefixes share their work.

    `state` is [N, ...]. `log_probs(state)` is [..., N, K], and `step(state, symbols [..., N])` is the next state.
    """

    def __init__(
        self, state: Tensor, log_probs: Callable[..., Tensor], step: Callable[..., Tensor], length: int
    ) -> None:
        super().__init__(state, log_probs, length)
        self._step = step

    @classmethod
    def of_independent(cls, log_probs: Tensor) -> Self:
        """Symbols with the `log_probs` [N, L, K], whatever was said before. A state is the positions still to come."""
        return cls(log_probs, lambda rest: rest[..., 0, :], lambda rest, _: rest[..., 1:, :], log_probs.shape[1])

    def _next(self, state: Any, said: Sequence[Tensor], draws: Sequence[int]) -> tuple[Tensor, Any]:
        state = self._step(state, said[-1]) if said else self._context
        return self._speak(state), state

    def all_log_probs(self) -> Tensor:
        """log q [M, N] of every message, in dictionary order. Messages share the work on their common prefixes."""
        state, total = self._context.unsqueeze(0), self._context.new_zeros(1, self._context.shape[0])
        ended: list[Tensor] = []
        for position in range(self.event_shape[0]):
            log_probs = self._speak(state).transpose(1, 2)
            longer = total.unsqueeze(1) + log_probs
            ended += [longer[:, :1]] if self.has_end else []
            total = longer[:, self.has_end :].flatten(0, 1)
            if position + 1 < self.event_shape[0]:
                symbols = torch.arange(int(self.has_end), log_probs.shape[1], device=state.device).unsqueeze(1)
                state = self._step(state.unsqueeze(1), symbols)
                state = state.expand(-1, len(symbols), *state.shape[2:]).flatten(0, 1)
        for own in reversed(ended):
            # After each prefix comes the end, and then all the longer messages.
            total = torch.cat([own, total.view(len(own), -1, total.shape[1])], 1).flatten(0, 1)
        return total


class Beam(Distribution):
    """N distributions, each over B `messages` [B, N, L] of its own, with the `logits` [B, N]."""

    arg_constraints: ClassVar[dict[str, Any]] = {}

    def __init__(self, messages: Tensor, logits: Tensor) -> None:
        super().__init__(messages.shape[1:2], messages.shape[2:], validate_args=False)
        self.messages, self.logits = messages, logits.log_softmax(0)

    @property
    def mode(self) -> Tensor:
        return self._picked(self.logits.argmax(0))

    def sample(self, sample_shape: Any = ()) -> Tensor:
        return self.draw(torch.rand(*sample_shape, *self.batch_shape).to(self.logits))

    def draw(self, uniform: Tensor) -> Tensor:
        """The messages [..., N, L] that `uniform` numbers [..., N] pick."""
        return self._picked(draw_symbols(self.logits.T, uniform))

    def log_prob(self, value: Tensor) -> Tensor:
        is_same = (value.unsqueeze(-2) == self.messages.transpose(0, 1)).all(-1)
        return torch.where(is_same, self.logits.T, -torch.inf).logsumexp(-1)

    def _picked(self, places: Tensor) -> Tensor:
        return self.messages[places, torch.arange(self.batch_shape[0], device=places.device)]


class OrderedLevels(Independent):
    """Messages whose symbols are the levels 0 … K - 1: centre + scale · logistic noise, rounded into that range.

    `outputs` [N, 2L] are a network's, and give each position's centre and scale. The end levels take the tails.
    """

    def __init__(self, outputs: Tensor, levels: int) -> None:
        shift, log_scale = outputs.chunk(2, -1)
        self.levels, self.centre = levels, (levels - 1) / 2 + levels / 4 * shift
        self.scale = levels / 4 * (log_scale - 1.5).clamp(_SMALLEST_LOG_SCALE, _LARGEST_LOG_SCALE).exp()
        edges = torch.arange(levels - 1, dtype=outputs.dtype, device=outputs.device) + 0.5
        whitened = (edges - self.centre.unsqueeze(-1)) / self.scale.unsqueeze(-1)
        # σ(b) - σ(a) = σ(b) σ(-a) (1 - exp(a - b)), which keeps its digits far out in the tails.
        log_width = (-(-1 / self.scale).expm1()).log().unsqueeze(-1).expand(*shift.shape, max(levels - 2, 0))
        log_probs = pad(logsigmoid(whitened), (0, 1)) + pad(logsigmoid(-whitened), (1, 0))
        log_probs = log_probs + pad(log_width, (1, 1)) if levels > 2 else log_probs
        super().__init__(Categorical(logits=log_probs, validate_args=False), 1, validate_args=False)

    def straight_through(self, uniform: Tensor) -> Tensor:
        """The levels [..., N, L] for `uniform` numbers of that shape. The gradient is that of a tanh of the draw."""
        drawn, half = self.centre + self.scale * uniform.logit(1e-7), self.levels / 2
        smooth = half * ((drawn - (half - 0.5)) / half).tanh()
        return drawn.detach().round().clamp(0, self.levels - 1) + (smooth - smooth.detach())
