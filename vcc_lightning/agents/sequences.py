"""Distributions over messages: symbols that are said in turn, and symbols that are ordered levels."""

from collections.abc import Callable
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
    """N distributions over messages [L], whose symbols are said in turn. `mode` takes each likeliest symbol in turn.

    Args:
        state: The speaker's first states, [N, ...].
        log_probs: Gives the next symbol's log-probabilities [..., N, K] in a state.
        step: Gives the state after a symbol [..., N]. It must broadcast.
        length: L.
    """

    arg_constraints: ClassVar[dict[str, Any]] = {}
    has_end = False  # whether symbol 0 ends a message, after which only 0 follows

    def __init__(
        self,
        state: Tensor,
        log_probs: Callable[[Tensor], Tensor],
        step: Callable[[Tensor, Tensor], Tensor],
        length: int,
    ) -> None:
        super().__init__(state.shape[:1], torch.Size([length]), validate_args=False)
        self._state, self._log_probs, self._step = state, log_probs, step

    @classmethod
    def of_independent(cls, log_probs: Tensor) -> Self:
        """Symbols with the `log_probs` [N, L, K], whatever was said before. A state is the positions still to come."""
        return cls(log_probs, lambda rest: rest[..., 0, :], lambda rest, _: rest[..., 1:, :], log_probs.shape[1])

    def with_end(self) -> Self:
        """A copy of this distribution in which the first 0 ends a message."""
        ending = copy(self)
        ending.has_end = True
        return ending

    @torch.no_grad()
    def sample(self, sample_shape: Any = ()) -> Tensor:
        return self.draw(torch.rand(self._extended_shape(sample_shape)).to(self._state))[0]

    def draw(self, uniform: Tensor) -> tuple[Tensor, Tensor]:
        """The messages for `uniform` numbers [..., N, L], and each position's log-probabilities [..., N, L, K]."""
        return self.unroll(lambda position, log_probs: draw_symbols(log_probs, uniform[..., position]))

    def log_prob(self, value: Tensor) -> Tensor:
        value, total, state = value.long(), self._state.new_zeros(()), self._state
        counts = is_spoken(value) if self.has_end else torch.ones_like(value, dtype=torch.bool)
        for position, symbols in enumerate(value.unbind(-1)):
            state = self._step(state, value[..., position - 1]) if position else state
            log_probs, chosen = torch.broadcast_tensors(self._log_probs(state), symbols.unsqueeze(-1))
            padding = torch.where(symbols == 0, 0.0, -torch.inf).to(total)
            total = total + torch.where(counts[..., position], log_probs.gather(-1, chosen[..., :1])[..., 0], padding)
        return total

    @property
    def mode(self) -> Tensor:
        return self.unroll(lambda _, log_probs: log_probs.argmax(-1))[0]

    def all_log_probs(self) -> Tensor:
        """log q [M, N] of every message, in dictionary order. Messages share the work on their common prefixes."""
        state, total = self._state.unsqueeze(0), self._state.new_zeros(1, len(self._state))
        ended: list[Tensor] = []
        for position in range(self.event_shape[0]):
            log_probs = self._log_probs(state).transpose(1, 2)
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

    def unroll(self, choose: Callable[[int, Tensor], Tensor]) -> tuple[Tensor, Tensor]:
        """The messages that `choose(position, log_probs)` picks, and each position's `log_probs` [..., N, L, K]."""
        said: list[Tensor] = []
        state, log_probs = self._state, []
        for position in range(self.event_shape[0]):
            state = self._step(state, said[-1]) if said else state
            log_probs.append(self._log_probs(state))
            said.append(choose(position, log_probs[-1]))
        messages = torch.stack(said, -1)
        messages = messages * is_spoken(messages) if self.has_end else messages
        return messages, torch.stack(torch.broadcast_tensors(*log_probs), -2)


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
