"""The interface that every teacher and learner follows, and the network inside the built-in ones."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import pairwise
from typing import Literal

import torch
from torch import Tensor, nn
from torch.distributions import Distribution

from vcc_lightning._utils.resources import require_memory
from vcc_lightning.errors import require_at_most, require_positive

Role = Literal["teacher", "learner"]
ROLES: tuple[Role, Role] = ("teacher", "learner")
DEFAULT_VARIANCE_FLOOR = 1e-6
MOST_GAUSSIANS = 20_000  # data, or components of all data together
LARGE_NETWORK = 5_000_000  # parameters. From here on, scores and checkpoints are sparing with it
_MOST_LAYERS, _MOST_UNITS = 1_000, 50_000


class Agent(nn.Module, ABC):
    """A conditional distribution: `forward` gives one distribution for each context of a batch."""


class Teacher(Agent):
    """The base class of networks for q(d|h). A run builds one as `cls(dimension, vocabulary_size, **init_args)`.

    `dimension` is the number of a hypothesis's coordinates, or its shape if it is not a row. On a lexicon the
    hypotheses are one-hot, so `dimension` is their number. `vocabulary_size` is K, or J for vectors.
    `vocabulary_size.channel` is the channel, and `vocabulary_size.length` is the length of a message.

    Examples:
        >>> class LinearTeacher(vcc.Teacher):
        ...     def __init__(self, dimension: int, vocabulary_size: int):
        ...         super().__init__()
        ...         self.layer = torch.nn.Linear(dimension, vocabulary_size)
        ...
        ...     def forward(self, context):
        ...         return torch.distributions.Categorical(logits=self.layer(context))
        >>> model = vcc.CommunicationModule(vocabulary_size=3, teacher=LinearTeacher, hypothesis_shape=[2])
        >>> model.teach([[0.0, 1.0]]).probs.shape
        torch.Size([1, 3])
    """

    @abstractmethod
    def forward(self, context: Tensor) -> Distribution:
        """Map hypotheses [N, ...] to a Categorical [N, K], a Normal [N, J], or a distribution with event shape [L]."""


class Learner(Agent):
    """The base class of networks for p(h|d). A run builds one as `cls(vocabulary_size, dimension, covariance, ...)`.

    On a lexicon it is built as `cls(vocabulary_size, hypotheses, ...)`, where `hypotheses` is their number. The first
    two arguments are as for a Teacher. Under another likelihood than the Gaussian, `covariance` is the likelihood's
    name. Under the contrastive one, `forward(data, candidates)` returns scores [B, N].

    Examples:
        >>> from torch.distributions import Independent, Laplace
        >>> class LaplaceLearner(vcc.Learner):
        ...     def __init__(self, vocabulary_size: int, dimension: int, covariance: str):
        ...         super().__init__()
        ...         self.means = torch.nn.Embedding(vocabulary_size, dimension)
        ...
        ...     def forward(self, context):
        ...         return Independent(Laplace(self.means(context), 1.0), 1)
        >>> model = vcc.CommunicationModule(vocabulary_size=3, learner=LaplaceLearner, hypothesis_shape=[2])
        >>> model.infer([0, 1, 2]).sample().shape
        torch.Size([3, 2])
    """

    # The Gaussians of the warm start and of the reference keep this much variance.
    variance_floor: float = DEFAULT_VARIANCE_FLOOR

    @abstractmethod
    def forward(self, context: Tensor) -> Distribution:
        """Map data, which are indices [B], vectors [B, J] or messages [B, L], to B distributions over hypotheses."""


def trainable_parameters(network: nn.Module) -> list[nn.Parameter]:
    return [weight for weight in network.parameters() if weight.requires_grad]


def has_frozen_parameters(network: nn.Module) -> bool:
    return not all(weight.requires_grad for weight in network.parameters())


def partner_of(role: Role) -> Role:
    return "learner" if role == "teacher" else "teacher"


@contextmanager
def differentiable_rnns(network: nn.Module) -> Iterator[None]:
    """Let gradients pass the recurrent layers of `network` that are in evaluation mode, which cuDNN would refuse.

    Inside the block those layers are in training mode without dropout, which computes the same.
    """
    resting = {
        layer: layer.dropout for layer in network.modules() if isinstance(layer, nn.RNNBase) and not layer.training
    }
    for layer in resting:
        layer.training, layer.dropout = True, 0.0
    try:
        yield
    finally:
        for layer, dropout in resting.items():
            layer.training, layer.dropout = False, dropout


@contextmanager
def eval_mode(network: nn.Module) -> Iterator[None]:
    """Put `network` in evaluation mode for a while, so that dropout and batch statistics stay still."""
    modes = {module: module.training for module in network.modules()}
    network.eval()
    try:
        yield
    finally:
        for module, was_training in modes.items():
            module.training = was_training


def mlp(inputs: int, outputs: int, *, depth: int, width: int, owner: str, smooth: bool = False) -> nn.Sequential:
    """A multilayer perceptron of `depth` linear layers with ReLU between them, or SiLU if it is `smooth`.

    `owner` names the agent in errors.
    """
    require_positive(f"the {owner}'s depth", depth)
    require_positive(f"the {owner}'s width", width)
    require_at_most(f"model.{owner}.depth", depth, _MOST_LAYERS)
    require_at_most(f"model.{owner}.width", width if depth > 1 else 0, _MOST_UNITS)
    sizes = list(pairwise([inputs, *[width] * (depth - 1), outputs]))
    # Training holds the weights, their gradients and Adam's two moments.
    needed = 4 * 4 * sum(fan_in * fan_out for fan_in, fan_out in sizes)
    require_memory(needed, f"the {owner}'s weights", f"lower model.{owner}.width or model.{owner}.depth")
    layers: list[nn.Module] = []
    for fan_in, fan_out in sizes:
        layers += [nn.Linear(fan_in, fan_out), nn.SiLU() if smooth else nn.ReLU(inplace=True)]
    return nn.Sequential(*layers[:-1])


@torch.no_grad()
def data_dependent_init_(layers: list[nn.Module], inputs: Tensor) -> Tensor:
    """Shift and scale each unit to mean 0 and variance 1 over `inputs`, and return the layers' output.

    At torch's own initial weights, each layer makes the inputs look more alike, until deep layers cannot
    separate them. A frozen layer stays as it is.
    """
    for layer in layers:
        if isinstance(layer, nn.Linear) and len(inputs) > 1 and not has_frozen_parameters(layer):
            deviation, mean = torch.std_mean(layer(inputs), 0)
            deviation = deviation.clamp_min(1e-2)
            layer.weight /= deviation.unsqueeze(-1)
            layer.bias.sub_(mean).div_(deviation)
        inputs = layer(inputs)
    return inputs
