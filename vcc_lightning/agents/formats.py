"""How networks read and write a datum, and the shapes that an agent is built with."""

import math
from collections.abc import Sequence
from typing import Self

import torch
from torch import Tensor
from torch.distributions import Categorical, Distribution
from torch.nn.functional import embedding_bag, one_hot

# D if a hypothesis is a row of D numbers, and otherwise its shape. A attributes of up to V values have [A, V].
Dimension = int | Sequence[int]


class DataFormat:
    """The part of a channel that agents need. The defaults are for a datum that is one of `size` symbols."""

    length: int | None = None  # the number of symbols in a message
    is_continuous = False
    has_large_vocabulary = False  # whether the built-in learners look symbols up, and make no one-hot messages
    is_smooth = False  # whether the built-in perceptrons use SiLU in place of ReLU

    def __init__(self, size: int) -> None:
        super().__init__()
        self.size = self.teacher_outputs = self.learner_inputs = size

    def distribution(self, outputs: Tensor) -> Distribution:
        """q(d|h), from a network's `outputs` [N, teacher_outputs]."""
        return Categorical(logits=outputs, validate_args=False)

    def encode(self, data: Tensor) -> Tensor:
        """A network's inputs [B, learner_inputs], from a batch of B data."""
        return one_hot(data, self.learner_inputs)


class DataSize(int):
    """An agent's `vocabulary_size` argument: K, or J for vectors, with the attributes `channel` and `length`."""

    channel: DataFormat
    length: int

    @classmethod
    def of(cls, channel: DataFormat) -> Self:
        size = cls(channel.size)
        size.channel = channel
        if channel.length:
            size.length = channel.length
        return size


def format_of(vocabulary_size: int | DataFormat) -> DataFormat:
    """The format that an agent's `vocabulary_size` stands for. A plain number means single symbols."""
    if isinstance(vocabulary_size, DataFormat):
        return vocabulary_size
    return vocabulary_size.channel if isinstance(vocabulary_size, DataSize) else DataFormat(vocabulary_size)


def draw_symbols(log_probs: Tensor, uniform: Tensor) -> Tensor:
    """The symbols [...] that `uniform` numbers [...] pick under `log_probs` [..., K]."""
    return (log_probs.detach().exp().cumsum(-1)[..., :-1] <= uniform.unsqueeze(-1)).sum(-1)


def of_symbols(values: Tensor, symbols: Tensor) -> Tensor:
    """The entries [...] of `values` [..., K] at `symbols` [...]. The `values` may have fewer dimensions."""
    return values.expand(*symbols.shape, -1).gather(-1, symbols.unsqueeze(-1)).squeeze(-1)


def sum_of_rows(table: Tensor, messages: Tensor) -> Tensor:
    """one_hot(`messages` [B, L]) @ `table` [L · K, W], without the one-hot matrix. The result is [B, W]."""
    length = messages.shape[1]
    offsets = torch.arange(length, device=messages.device) * (len(table) // length)
    return embedding_bag(messages + offsets, table, mode="sum")


def shape_of(dimension: Dimension) -> tuple[int, ...]:
    return (dimension,) if isinstance(dimension, int) else tuple(dimension)


def dimension_of(shape: tuple[int, ...]) -> Dimension:
    return shape[0] if len(shape) == 1 else shape


def size_of(dimension: Dimension) -> int:
    """The number of coordinates of a hypothesis."""
    return math.prod(shape_of(dimension))
