"""The network inside the built-in agents."""

from itertools import pairwise

import torch
from torch import Tensor, nn

from vcc_lightning.errors import require_positive


def perceptron(inputs: int, outputs: int, *, depth: int, width: int, owner: str) -> nn.Sequential:
    """`depth` linear layers with ReLU between. `owner` names the agent in errors."""
    require_positive(f"the {owner}'s depth", depth)
    require_positive(f"the {owner}'s width", width)
    layers: list[nn.Module] = []
    for fan_in, fan_out in pairwise([inputs, *[width] * (depth - 1), outputs]):
        layers += [nn.Linear(fan_in, fan_out), nn.ReLU(inplace=True)]
    return nn.Sequential(*layers[:-1])


@torch.no_grad()
def tell_apart(layers: list[nn.Module], inputs: Tensor) -> Tensor:
    """Shift and scale each unit to mean 0 and variance 1 over `inputs`, and return the layers' output.

    At torch's own initial weights, each layer makes the inputs look more alike, until deep layers cannot
    separate them.
    """
    for layer in layers:
        if isinstance(layer, nn.Linear) and len(inputs) > 1:
            deviation, mean = torch.std_mean(layer(inputs), 0)
            deviation = deviation.clamp_min(1e-2)
            layer.weight /= deviation.unsqueeze(-1)
            layer.bias.sub_(mean).div_(deviation)
        inputs = layer(inputs)
    return inputs
