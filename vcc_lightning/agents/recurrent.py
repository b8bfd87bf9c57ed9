"""A teacher that says one symbol after another, and a learner that hears them so."""

from collections.abc import Callable
from typing import Any, ClassVar

import torch
from torch import Tensor, nn
from torch.distributions import Categorical, Distribution

from vcc_lightning.agents.base import DEFAULT_VARIANCE_FLOOR, Teacher, mlp
from vcc_lightning.agents.learner import NetworkLearner
from vcc_lightning.agents.spaces import Dimension, Family, Vectors, draw_symbols, size_of
from vcc_lightning.errors import InputError, require_at_most, require_positive

_MOST_UNITS = 4_096


class GRUTeacher(Teacher):
    """q(d|h) = Π_l q(d_l | h, d_1 … d_{l-1}), where a GRU starts from the hypothesis and reads what it has said.

    Args:
        dimension: D, the number of coordinates of a hypothesis, or its shape.
        vocabulary_size: K. In a run with messages it also carries their `length`.
        width: The size of the GRU's state.

    Examples:
        >>> model = vcc.CommunicationModule(4, message_length=3, teacher=vcc.GRUTeacher, hypothesis_shape=[2])
        >>> model.teach([[0.0, 1.0]]).sample([5]).shape
        torch.Size([5, 1, 3])
    """

    def __init__(self, dimension: Dimension, vocabulary_size: int, width: int = 64) -> None:
        super().__init__()
        _require_symbols(vocabulary_size, width, "teacher")
        self.length = getattr(vocabulary_size, "length", 1)
        self.start = mlp(size_of(dimension), width, depth=2, width=width, owner="teacher")
        self.head = nn.Linear(width, vocabulary_size)
        if self.length > 1:
            self.heard, self.recurrent = nn.Embedding(vocabulary_size, 3 * width), nn.Linear(width, 3 * width)

    def forward(self, context: Tensor) -> Distribution:
        state = self.start(context.flatten(1)).to(context.dtype).tanh()
        return Autoregressive(self, state) if self.length > 1 else Categorical(logits=self.log_probs(state))

    def log_probs(self, state: Tensor) -> Tensor:
        """Those of the next symbol [..., K], in a `state` [..., width]."""
        return self.head(state).to(state.dtype).log_softmax(-1)

    def step(self, state: Tensor, symbols: Tensor) -> Tensor:
        """The state after `symbols`. Unlike torch's GRUCell it broadcasts, so that messages share their prefixes."""
        (reset, keep, new), own = self.heard(symbols).chunk(3, -1), self.recurrent(state).to(state.dtype).chunk(3, -1)
        return torch.lerp((new + (reset + own[0]).sigmoid() * own[2]).tanh(), state, (keep + own[1]).sigmoid())


class Autoregressive(Distribution):
    """The messages [L] of a GRUTeacher from its first states [N, width]. Its `mode` takes each likeliest symbol."""

    arg_constraints: ClassVar[dict[str, Any]] = {}

    def __init__(self, teacher: GRUTeacher, state: Tensor) -> None:
        super().__init__(state.shape[:1], torch.Size([teacher.length]), validate_args=False)
        self._teacher, self._state = teacher, state

    @torch.no_grad()
    def sample(self, sample_shape: Any = ()) -> Tensor:
        return self.draw(torch.rand(self._extended_shape(sample_shape)).to(self._state))[0]

    def draw(self, uniform: Tensor) -> tuple[Tensor, Tensor]:
        """The messages for `uniform` numbers [..., N, L], with their log-probabilities."""
        return self._unroll(lambda position, log_probs: draw_symbols(log_probs, uniform[..., position]))

    def log_prob(self, value: Tensor) -> Tensor:
        return self._unroll(lambda position, _: value[..., position].long())[1]

    @property
    def mode(self) -> Tensor:
        return self._unroll(lambda _, log_probs: log_probs.argmax(-1))[0]

    def all_log_probs(self) -> Tensor:
        """[K^L, N], in the order of numbers in base K."""
        teacher, state = self._teacher, self._state.unsqueeze(0)
        total = teacher.log_probs(state).transpose(1, 2).flatten(0, 1)
        symbols = torch.arange(len(total), device=state.device).unsqueeze(1)
        for _ in range(teacher.length - 1):
            state = teacher.step(state.unsqueeze(1), symbols).flatten(0, 1)
            total = (total.unsqueeze(1) + teacher.log_probs(state).transpose(1, 2)).flatten(0, 1)
        return total

    def _unroll(self, choose: Callable[[int, Tensor], Tensor]) -> tuple[Tensor, Tensor]:
        state, said, total = self._state, list[Tensor](), self._state.new_zeros(())
        for position in range(self._teacher.length):
            state = self._teacher.step(state, said[-1]) if said else state
            log_probs = self._teacher.log_probs(state)
            said.append(choose(position, log_probs))
            log_probs, chosen = torch.broadcast_tensors(log_probs, said[-1].unsqueeze(-1))
            total = total + log_probs.gather(-1, chosen[..., :1]).squeeze(-1)
        return torch.stack(said, -1), total


class GRULearner(NetworkLearner):
    """p(h|d) from the last state of a GRU that reads the message.

    Args:
        vocabulary_size: K, the number of symbols.
        dimension: D, the number of coordinates of a hypothesis, or its shape.
        covariance: As for MLPLearner.
        width: The size of the GRU's state.
        variance_floor: Added to a Gaussian's variances, as a share of the hypotheses' own variance.

    Examples:
        >>> learner = vcc.GRULearner(vocabulary_size=4, dimension=2, covariance="diagonal")
        >>> learner(torch.tensor([[0, 3, 1]])).mean.shape
        torch.Size([1, 2])
    """

    def __init__(
        self,
        vocabulary_size: int,
        dimension: Dimension,
        covariance: Family,
        width: int = 64,
        variance_floor: float = DEFAULT_VARIANCE_FLOOR,
    ) -> None:
        _require_symbols(vocabulary_size, width, "learner")
        super().__init__(vocabulary_size, dimension, covariance, variance_floor, is_tied=covariance == "tied")
        self.embedding, self.gru = nn.Embedding(vocabulary_size, width), nn.GRU(width, width, batch_first=True)
        self.network = mlp(width, self.output_count, depth=1, width=width, owner="learner")

    def forward(self, context: Tensor) -> Distribution:
        heard = self.embedding(context.reshape(len(context), -1))
        return self._belief(self.network(self.gru(heard)[1][0]).to(heard.dtype))


def _require_symbols(data: int, width: int, owner: str) -> None:
    if isinstance(data, Vectors):
        raise InputError(f"a GRU {owner} needs symbols, and model.data_dimension makes the data vectors")
    require_positive(f"model.{owner}.width", width)
    require_at_most(f"model.{owner}.width", width, _MOST_UNITS)
