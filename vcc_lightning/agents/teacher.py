"""The built-in teacher."""

from torch import Tensor
from torch.distributions import Categorical

from vcc_lightning.agents.base import Teacher, mlp


class MLPTeacher(Teacher):
    """q(d|h) = softmax(network(h)), where the network is a multilayer perceptron.

    Args:
        dimension: D, the number of coordinates of a hypothesis.
        vocabulary_size: K, the number of data.
        depth: The number of linear layers. 1 is a linear teacher.
        width: The number of units in each hidden layer.

    Examples:
        >>> teacher = vcc.MLPTeacher(dimension=2, vocabulary_size=10, depth=2, width=32)
        >>> teacher(torch.zeros(5, 2)).probs.shape
        torch.Size([5, 10])
    """

    def __init__(self, dimension: int, vocabulary_size: int, depth: int = 3, width: int = 256) -> None:
        super().__init__()
        self.network = mlp(dimension, vocabulary_size, depth=depth, width=width, owner="teacher")

    def forward(self, context: Tensor) -> Categorical:
        # The cast takes the softmax out of mixed precision.
        return Categorical(logits=self.network(context).to(context.dtype), validate_args=False)
