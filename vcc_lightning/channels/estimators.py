"""Ways to draw messages from a teacher, each with its own estimator of the gradient."""

from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.distributions import Categorical, Independent
from torch.nn.functional import one_hot, pad

from vcc_lightning.agents.formats import draw_symbols, of_symbols
from vcc_lightning.agents.sequences import Autoregressive, Beam, OrderedLevels, is_spoken

# The score function takes so many messages for each hypothesis, so that each has the others as its baseline.
SCORE_DRAWS = 4


class Speech(NamedTuple):
    """S messages for each of N hypotheses. A first dimension of 1 stands for all S."""

    messages: Tensor  # whole numbers, [S, N, L]
    signal: Tensor  # the same messages for the learner, as floats if a straight-through gradient passes through them
    log_probs: Tensor | None  # of each position's symbols, [S, N, L, K]. None if the teacher does not tell them
    spoken: Tensor  # 1 at each position up to a message's end, and 0 after it, [S, N, L]
    log_teacher: Tensor | None = None  # log q(d|h), [S, N], for the score function


def is_independent(choice: Any) -> bool:
    """Whether the teacher's `choice` picks the symbols of a message independently."""
    return isinstance(choice, Independent) and isinstance(choice.base_dist, Categorical)


def speak(choice: Any, uniform: Tensor) -> Speech:
    """Plain draws from the teacher's `choice`, by `uniform` numbers [S, N, L]. The score function is unbiased."""
    spoken = torch.ones_like(uniform[:1])
    if isinstance(choice, Autoregressive):
        messages, log_probs = choice.draw(uniform)
        spoken = is_spoken(messages).to(uniform) if choice.has_end else spoken
        log_probs = log_probs.expand(*messages.shape, -1)
        return Speech(
            messages, messages, log_probs, spoken, of_symbols(log_probs, messages).where(spoken > 0, 0).sum(-1)
        )
    if not is_independent(choice):
        messages = choice.draw(uniform[..., 0]) if isinstance(choice, Beam) else choice.sample(uniform.shape[:1])
        return Speech(messages, messages, None, spoken, choice.log_prob(messages))
    log_probs = choice.base_dist.logits.to(uniform)
    messages = draw_symbols(log_probs, uniform)
    return Speech(messages, messages, log_probs[None], spoken, of_symbols(log_probs, messages).sum(-1))


def gumbel_softmax(choice: Any, uniform: Tensor) -> Speech:
    """One-hot draws by `uniform` numbers [1, N, L, K], with the biased gradient of a softmax at temperature 1."""
    gumbel = -(-uniform.clamp_min(1e-20).log()).log()
    if isinstance(choice, Autoregressive):
        log_probs = choice.unroll(lambda position, own: (own + gumbel[..., position, :]).argmax(-1), (1,))[1]
    else:
        log_probs = choice.base_dist.logits
    log_probs = log_probs.to(gumbel).expand_as(gumbel)
    soft = (log_probs + gumbel).softmax(-1)
    symbols = one_hot(soft.argmax(-1), soft.shape[-1]).to(soft) + (soft - soft.detach())
    spoken = torch.ones_like(soft[..., 0])
    if getattr(choice, "has_end", False):
        spoken = pad(1 - symbols[..., :-1, 0], (1, 0), value=1).cumprod(-1)
        symbols = symbols * spoken.unsqueeze(-1) + pad(1 - spoken.unsqueeze(-1), (0, soft.shape[-1] - 1))
    return Speech(symbols.argmax(-1), symbols, log_probs, spoken)


def straight_through(choice: OrderedLevels, uniform: Tensor) -> Speech:
    """Ordered symbols by `uniform` numbers [1, N, L], whose gradient passes through the rounding. It is biased."""
    levels = choice.straight_through(uniform)
    return Speech(levels.long(), levels, choice.base_dist.logits[None], torch.ones_like(uniform))
