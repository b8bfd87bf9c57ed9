"""A teacher that says one symbol after another, and a learner that hears one symbol after another."""

import torch
from torch import Tensor, nn
from torch.distributions import Categorical, Distribution

from vcc_lightning.agents.base import DEFAULT_VARIANCE_FLOOR, Teacher, mlp
from vcc_lightning.agents.convolutional import image_embedding
from vcc_lightning.agents.formats import DataFormat, Dimension, format_of, shape_of, size_of
from vcc_lightning.agents.learner import NetworkLearner
from vcc_lightning.agents.sequences import Recurrent
from vcc_lightning.errors import InputError, require_at_most, require_positive

_MOST_UNITS = 4_096


class GRUTeacher(Teacher):
    """q(d|h) = Π_l q(d_l | h, d_1 … d_{l-1}), where a GRU starts from the hypothesis and reads what it has said.

    Args:
        dimension: D, the number of coordinates of a hypothesis, or its shape.
        vocabulary_size: K, the number of symbols, or a channel such as `vcc.Messages(4, 3)`.
        width: The size of the GRU's state.

    Examples:
        >>> model = vcc.CommunicationModule(4, message_length=3, teacher=vcc.GRUTeacher, hypothesis_shape=[2])
        >>> model.teach([[0.0, 1.0]]).sample([5]).shape
        torch.Size([5, 1, 3])
    """

    def __init__(self, dimension: Dimension, vocabulary_size: int, width: int = 64) -> None:
        super().__init__()
        data = format_of(vocabulary_size)
        _require_symbols(data, width, "teacher")
        self.length = data.length
        self.start = mlp(size_of(dimension), width, depth=2, width=width, owner="teacher")
        self.head = nn.Linear(width, data.size)
        if (self.length or 1) > 1:
            self.heard, self.recurrent = nn.Embedding(data.size, 3 * width), nn.Linear(width, 3 * width)

    def forward(self, context: Tensor) -> Distribution:
        state = self.start(context.flatten(1)).to(context.dtype).tanh()
        if self.length is None:
            return Categorical(logits=self.log_probs(state))
        return Recurrent(state, self.log_probs, self.step, self.length)

    def log_probs(self, state: Tensor) -> Tensor:
        """The log-probabilities [..., K] of the next symbol, in a `state` [..., width]."""
        return self.head(state).to(state.dtype).log_softmax(-1)

    def step(self, state: Tensor, symbols: Tensor) -> Tensor:
        """The state after `symbols`. Unlike torch's GRUCell it broadcasts, so that messages share their prefixes."""
        (reset, keep, new), own = self.heard(symbols).chunk(3, -1), self.recurrent(state).to(state.dtype).chunk(3, -1)
        return torch.lerp((new + (reset + own[0]).sigmoid() * own[2]).tanh(), state, (keep + own[1]).sigmoid())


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
        covariance: str,
        width: int = 64,
        variance_floor: float = DEFAULT_VARIANCE_FLOOR,
    ) -> None:
        super().__init__(vocabulary_size, dimension, covariance, variance_floor)
        _require_symbols(self.format, width, "learner")
        # A symbol's code is one-hot, or for ordered symbols one number.
        inputs = self.format.learner_inputs // (self.format.length or 1)
        self.embedding, self.gru = nn.Embedding(inputs, width), nn.GRU(width, width, batch_first=True)
        self.network = mlp(width, self.output_count, depth=1, width=width, owner="learner")
        is_image = len(shape_of(dimension)) == 3
        self._embed_candidates_with(
            lambda: image_embedding(dimension, self.output_count) if is_image else self._candidate_mlp(3, 4 * width)
        )

    def _outputs(self, data: Tensor) -> Tensor:
        if self.format.has_large_vocabulary and not data.is_floating_point():
            heard = self.embedding(data)
        else:
            # A product and not a look-up, so that a straight-through gradient reaches the teacher.
            with torch.autocast(data.device.type, enabled=False):
                codes = self._inputs(data).flatten(1).unflatten(1, (-1, self.embedding.num_embeddings))
                heard = codes @ self.embedding.weight
        return self.network(self.gru(heard)[1][0]).to(heard.dtype)


def _require_symbols(data: DataFormat, width: int, owner: str) -> None:
    if data.is_continuous:
        raise InputError(f"a GRU {owner} needs symbols, and model.data_dimension makes the data vectors")
    require_positive(f"model.{owner}.width", width)
    require_at_most(f"model.{owner}.width", width, _MOST_UNITS)
