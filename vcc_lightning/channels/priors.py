"""The prior μ over messages: a table with a row for each position, or a user's module, such as a language model."""

from typing import Any, Self

import numpy as np
import torch
from torch import Tensor, nn

from vcc_lightning.agents.formats import draw_symbols, of_symbols
from vcc_lightning.agents.sequences import is_spoken
from vcc_lightning.errors import InputError

_LOG_ZERO = -1e30


class MessagePrior(nn.Module):
    """μ(d_l | d_1 … d_{l-1}). `forward(messages [..., L])` gives each position's log-probabilities, [..., L, K]."""

    has_end = False  # whether symbol 0 ends a message. The positions after that count for nothing

    def after(self, prefix: Tensor) -> Tensor:
        """The log-probabilities [..., K] of the symbol that follows `prefix` [..., l]."""
        raise NotImplementedError

    def is_spoken(self, messages: Tensor) -> Tensor:
        return is_spoken(messages) if self.has_end else torch.ones_like(messages, dtype=torch.bool)

    def log_prob(self, messages: Tensor) -> Tensor:
        """log μ [...] of `messages` [..., L]."""
        return (of_symbols(self(messages), messages) * self.is_spoken(messages)).sum(-1)

    def draw(self, uniform: Tensor) -> Tensor:
        """The messages [..., L] that `uniform` numbers [..., L] pick."""
        messages = uniform[..., :0].long()
        for own in uniform.unbind(-1):
            messages = torch.cat([messages, draw_symbols(self.after(messages), own).unsqueeze(-1)], -1)
        return messages


class TablePrior(MessagePrior):
    """Independent symbols, with the `weights` [K] or [L, K]. Those are the parameter `logits` if the prior `learns`."""

    logits: Tensor

    def __init__(self, weights: Any, length: int, size: int, *, learns: bool, has_end: bool) -> None:
        super().__init__()
        try:
            table = torch.tensor(np.array(weights, dtype=float))
        except (ValueError, TypeError) as error:
            raise InputError(f"model.channel.prior must be weights, or a torch module: {error}") from error
        if table.shape not in ((size,), (length, size)):
            raise InputError(f"model.channel.prior must be [{size}] or [{length}, {size}]; got {list(table.shape)}")
        if not (table.isfinite() & (table > 0)).all():
            raise InputError("every weight in model.channel.prior must be positive and finite")
        self.given, self.has_end = table.log().expand(length, -1).clone(), has_end
        logits = self.given.to(torch.get_default_dtype(), copy=True)
        if learns:
            self.logits = nn.Parameter(logits)
        else:
            self.register_buffer("logits", logits, persistent=False)

    def forward(self, messages: Tensor | None = None) -> Tensor:
        return self.logits.log_softmax(-1)

    def after(self, prefix: Tensor) -> Tensor:
        log_probs = self.logits[prefix.shape[-1]].log_softmax(-1)
        if not self.has_end:
            return log_probs
        padding = torch.where(torch.arange(len(log_probs), device=prefix.device) == 0, 0.0, _LOG_ZERO)
        return torch.where((prefix == 0).any(-1, keepdim=True), padding, log_probs)

    def restore_digits(self) -> None:
        """Take a fixed table afresh, after a change of precision."""
        if not self.logits.requires_grad:
            self.logits.copy_(self.given)


class ModulePrior(MessagePrior):
    """A user's `module`, which maps prefixes [B, l] to the next symbol's logits [B, K].

    If it has the method `logits_of(messages [B, L])`, which gives [B, L, K], that scores whole messages in one call.
    """

    def __init__(self, module: nn.Module) -> None:
        super().__init__()
        self.module = module

    def forward(self, messages: Tensor) -> Tensor:
        if logits_of := getattr(self.module, "logits_of", None):
            return _normalised(logits_of(messages.flatten(0, -2)), messages)
        return torch.stack([self.after(messages[..., :position]) for position in range(messages.shape[-1])], -2)

    def after(self, prefix: Tensor) -> Tensor:
        return _normalised(self.module(prefix.flatten(0, -2)), prefix)

    def train(self, mode: bool = True) -> Self:
        # A fixed μ must have no dropout.
        return super().train(mode and any(weight.requires_grad for weight in self.parameters()))


def _normalised(logits: Tensor, messages: Tensor) -> Tensor:
    logits = logits.to(torch.promote_types(logits.dtype, torch.float32))
    return logits.log_softmax(-1).unflatten(0, messages.shape[:-1])
