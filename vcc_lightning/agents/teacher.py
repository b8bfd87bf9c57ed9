"""The built-in teacher, and its base class, which the convolutional teacher shares."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributions import Distribution

from vcc_lightning.agents.base import Teacher, mlp
from vcc_lightning.agents.formats import DataFormat, Dimension, format_of, size_of
from vcc_lightning.marginals import squared_distances

# A logit's least value, less the highest one. Smaller chances give denormal gradients, which slow a CPU's step.
_LEAST_LOGIT = -50.0


class NetworkTeacher(Teacher):
    """A teacher whose `network` gives the parameters that the channel turns into q(d|h).

    A linear teacher of vectors gives only the means, and has the log-scales as the parameter `log_scale`.
    """

    network: nn.Sequential
    format: DataFormat
    # A recipe's start may set these buffers.
    input_units: Tensor | None  # a centre and a gain for each input, [2, D]
    skip: Tensor | None  # see MLPTeacher.start_from

    def __init__(self, vocabulary_size: int, *, is_linear: bool) -> None:
        super().__init__()
        # Not as a submodule, since the channel holds the teacher.
        vars(self)["format"] = data = format_of(vocabulary_size)
        self.log_scale = nn.Parameter(torch.zeros(data.size)) if data.is_continuous and is_linear else None
        self.output_count = data.teacher_outputs - (0 if self.log_scale is None else data.size)
        self.register_buffer("input_units", None)
        self.register_buffer("skip", None)

    def forward(self, context: Tensor) -> Distribution:
        return self.format.distribution(self.outputs(context.flatten(1)))

    def outputs(self, inputs: Tensor) -> Tensor:
        """The parameters of q(d|h) [N, teacher_outputs], for `inputs` [N, D]."""
        scaled = inputs if self.input_units is None else (inputs - self.input_units[0]) * self.input_units[1]
        # The cast takes the outputs out of mixed precision.
        outputs = self.network(self._shaped(scaled)).to(inputs.dtype)
        if self.log_scale is not None:
            return torch.cat([outputs, self.log_scale.expand_as(outputs)], 1)
        if self.skip is None:
            return outputs
        logits = outputs + (self.skip[:, :1] - squared_distances(inputs, *self.skip[:, 1:].chunk(2, 1)) / 2).T
        return (logits - logits.detach().amax(1, keepdim=True)).clamp_min(_LEAST_LOGIT)

    def centre_inputs(self, inputs: Tensor) -> None:
        """From now on, shift and scale the network's inputs so that `inputs` [N, D] have mean 0 and variance 1."""
        gain = inputs.var(0, correction=0).mean().clamp_min(1e-12).rsqrt().expand(inputs.shape[1])
        self.input_units = torch.stack([inputs.mean(0), gain]).to(next(self.parameters()))

    def match_buffers(self, state: Mapping[str, Any], prefix: str) -> None:
        """Make the optional buffers that the state dictionary `state` has, and drop the others."""
        if f"{prefix}network.0.weight" in state:
            for name in ("input_units", "skip"):
                saved = state.get(prefix + name)
                if getattr(saved, "shape", None) != getattr(getattr(self, name), "shape", None):
                    setattr(self, name, None if saved is None else next(self.parameters()).new_empty(saved.shape))

    def _shaped(self, rows: Tensor) -> Tensor:
        return rows

    def _load_from_state_dict(self, state: dict[str, Any], prefix: str, *others: Any) -> None:
        self.match_buffers(state, prefix)
        super()._load_from_state_dict(state, prefix, *others)


class MLPTeacher(NetworkTeacher):
    """q(d|h) from a multilayer perceptron: a softmax over symbols, or a diagonal Gaussian over vectors.

    It chooses the symbols of a message independently, given the hypothesis. Under the module's `skip_connection`,
    the network learns a correction to fixed logits that are quadratic in the hypothesis.

    Args:
        dimension: D, the number of coordinates of a hypothesis, or its shape.
        vocabulary_size: K, the number of symbols, or a channel such as `vcc.Vectors(2)`.
        depth: The number of linear layers. 1 is a linear teacher, whose variances do not depend on the hypothesis.
        width: The number of units in each hidden layer.

    Examples:
        >>> teacher = vcc.MLPTeacher(dimension=2, vocabulary_size=10, depth=2, width=32)
        >>> teacher(torch.zeros(5, 2)).probs.shape
        torch.Size([5, 10])
    """

    def __init__(self, dimension: Dimension, vocabulary_size: int, depth: int = 3, width: int = 256) -> None:
        super().__init__(vocabulary_size, is_linear=depth == 1)
        inputs, smooth = size_of(dimension), self.format.is_smooth
        self.network = mlp(inputs, self.output_count, depth=depth, width=width, owner="teacher", smooth=smooth)

    @torch.no_grad()
    def start_from(self, offset: Tensor, mean: Tensor, deviation: Tensor) -> None:
        """Make the logits offset - ½ Σ ((h - mean) / deviation)², to which the network learns a correction.

        `offset` is [K], and `mean` and `deviation` are [K, D].
        """
        for weight in self.network[-1].parameters():
            weight.zero_()
        self.skip = torch.cat([offset.unsqueeze(1), mean, deviation], 1).to(weight)
