"""The paper's teacher."""

from torch import Tensor
from torch.distributions import Categorical

from vcc_lightning.agents.base import Teacher
from vcc_lightning.agents.networks import perceptron


class MLPTeacher(Teacher):
    """A network with a softmax over the data.

    Args:
        depth: The number of linear layers. 1 is a linear teacher.
        width: The number of units in each hidden layer.
    """

    def __init__(self, dimension: int, vocabulary_size: int, depth: int = 3, width: int = 256) -> None:
        super().__init__()
        self.network = perceptron(dimension, vocabulary_size, depth=depth, width=width, owner="teacher")

    def forward(self, context: Tensor) -> Categorical:
        # The cast takes the softmax out of mixed precision.
        return Categorical(logits=self.network(context).to(context.dtype), validate_args=False)
