"""The built-in teacher, and what it shares with the convolutional one."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.distributions import Categorical, Distribution, Independent, Normal

from vcc_lightning.agents.base import Teacher, mlp
from vcc_lightning.agents.spaces import Dimension, Messages, Vectors, size_of
from vcc_lightning.marginals import squared_distances

# Below the likeliest datum's. Smaller chances give denormal gradients, which slow a CPU's step by a third.
_LEAST_LOGIT = -50.0


class NetworkTeacher(Teacher):
    """A teacher whose `network` gives the logits of each symbol, or the mean and the log-scale of a vector."""

    network: nn.Sequential

    def __init__(self, data: int, *, is_linear: bool) -> None:
        super().__init__()
        self.gives_vectors, self.length = isinstance(data, Vectors), data.length if isinstance(data, Messages) else None
        self.log_scale = nn.Parameter(torch.zeros(data)) if self.gives_vectors and is_linear else None
        self.output_count = 2 * data if self.gives_vectors and not is_linear else data * (self.length or 1)

    def outputs(self, inputs: Tensor) -> Tensor:
        """The parameters of the choice for each of `inputs`, [N, output_count]."""
        # The cast takes them out of mixed precision.
        return self.network(inputs).to(inputs.dtype)

    def _choice(self, inputs: Tensor) -> Distribution:
        outputs = self.outputs(inputs)
        if self.length:
            symbols = Categorical(logits=outputs.unflatten(-1, (self.length, -1)), validate_args=False)
            return Independent(symbols, 1, validate_args=False)
        if not self.gives_vectors:
            return Categorical(logits=outputs, validate_args=False)
        mean, log_scale = outputs.chunk(2, -1) if self.log_scale is None else (outputs, self.log_scale)
        return Independent(Normal(mean, log_scale.exp(), validate_args=False), 1, validate_args=False)


class MLPTeacher(NetworkTeacher):
    """q(d|h) from a multilayer perceptron: a softmax over symbols, or a diagonal Gaussian over vectors.

    It chooses the symbols of a message independently, given the hypothesis. For hypotheses of 16 or more coordinates,
    the fast recipe gives it a fixed skip connection, which is quadratic in them.

    Args:
        dimension: D, the number of coordinates of a hypothesis, or its shape.
        vocabulary_size: K, the number of data. A run whose data are vectors passes their dimension.
        depth: The number of linear layers. 1 is a linear teacher, whose variances do not depend on the hypothesis.
        width: The number of units in each hidden layer.

    Examples:
        >>> teacher = vcc.MLPTeacher(dimension=2, vocabulary_size=10, depth=2, width=32)
        >>> teacher(torch.zeros(5, 2)).probs.shape
        torch.Size([5, 10])
    """

    skip: Tensor | None

    def __init__(self, dimension: Dimension, vocabulary_size: int, depth: int = 3, width: int = 256) -> None:
        super().__init__(vocabulary_size, is_linear=depth == 1)
        smooth = isinstance(vocabulary_size, Vectors | Messages)
        self.network = mlp(
            size_of(dimension), self.output_count, depth=depth, width=width, owner="teacher", smooth=smooth
        )
        self.register_buffer("skip", None)

    def forward(self, context: Tensor) -> Distribution:
        return self._choice(context.flatten(1))

    def outputs(self, inputs: Tensor) -> Tensor:
        outputs = super().outputs(inputs)
        if self.skip is None:
            return outputs
        logits = outputs + (self.skip[:, :1] - squared_distances(inputs, *self.skip[:, 1:].chunk(2, 1)) / 2).T
        return (logits - logits.detach().amax(1, keepdim=True)).clamp_min(_LEAST_LOGIT)

    @torch.no_grad()
    def start_from(self, offset: Tensor, mean: Tensor, deviation: Tensor) -> None:
        """Make the logits offset - ½ Σ ((h - mean) / deviation)², to which the network learns a correction.

        `offset` is [K], and the other two are [K, D].
        """
        for weight in self.network[-1].parameters():
            weight.zero_()
        self.skip = torch.cat([offset.unsqueeze(1), mean, deviation], 1).to(weight)

    def _load_from_state_dict(self, state: dict[str, Any], prefix: str, *others: Any) -> None:
        if f"{prefix}network.0.weight" in state:
            skip = state.get(f"{prefix}skip")
            self.skip = None if skip is None else next(self.parameters()).new_empty(skip.shape)
        super()._load_from_state_dict(state, prefix, *others)
