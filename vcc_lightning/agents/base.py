"""The interface that every teacher and learner follows."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Literal

from torch import Tensor, nn
from torch.distributions import Categorical, Distribution

Role = Literal["teacher", "learner"]
ROLES: tuple[Role, Role] = ("teacher", "learner")
DEFAULT_VARIANCE_FLOOR = 1e-6


class Agent(nn.Module, ABC):
    """A conditional distribution."""

    @abstractmethod
    def forward(self, context: Tensor) -> Distribution:
        """One distribution for each of the contexts in the first dimension."""


class Teacher(Agent):
    """q(d|h). A run builds it as `cls(dimension, vocabulary_size, **init_args)`.

    On a lexicon the hypotheses are one-hot, so the dimension is their number.
    """

    @abstractmethod
    def forward(self, context: Tensor) -> Categorical:
        """Hypotheses [N, D] in, N distributions over the K data out."""


class Learner(Agent):
    """p(h|d). A run builds it as `cls(vocabulary_size, dimension, covariance, **init_args)`.

    On a lexicon it is `cls(vocabulary_size, number of hypotheses, **init_args)`, and returns a Categorical.
    """

    # The Gaussians that start a learner, and those that it is compared with, keep this much variance.
    variance_floor: float = DEFAULT_VARIANCE_FLOOR

    @abstractmethod
    def forward(self, context: Tensor) -> Distribution:
        """Indices of data [B] in, B distributions with event shape [D] out."""


def partner_of(role: Role) -> Role:
    return "learner" if role == "teacher" else "teacher"


@contextmanager
def evaluating(network: nn.Module) -> Iterator[None]:
    """Evaluation mode for a while. In training mode a user's agent might draw numbers, or update its statistics."""
    modes = {module: module.training for module in network.modules()}
    network.eval()
    try:
        yield
    finally:
        for module, was_training in modes.items():
            module.training = was_training
