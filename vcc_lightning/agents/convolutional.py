"""A teacher and a learner for images."""

import math
from itertools import pairwise

from torch import Tensor, nn
from torch.distributions import Distribution

from vcc_lightning._utils.resources import require_memory
from vcc_lightning.agents.base import DEFAULT_VARIANCE_FLOOR, mlp
from vcc_lightning.agents.formats import Dimension, shape_of
from vcc_lightning.agents.learner import NetworkLearner
from vcc_lightning.agents.standardizer import reshaped
from vcc_lightning.agents.teacher import NetworkTeacher
from vcc_lightning.errors import InputError, require_at_most, require_positive

_SMALLEST_SIDE = 4
_MOST_CHANNELS = 1_024
# The channels double with each halving, up to this multiple.
_GROWTH = 4


class ConvTeacher(NetworkTeacher):
    """q(d|h) for images: strided convolutions halve the image to 4 × 4 or less, and two linear layers follow.

    Args:
        dimension: The shape of an image, [C, H, W] or [H, W].
        vocabulary_size: K, the number of symbols, or a channel such as `vcc.Vectors(2)`.
        channels: The number of channels of the first convolution.
        width: The number of units in the hidden linear layer.

    Examples:
        >>> teacher = vcc.ConvTeacher(dimension=[1, 28, 28], vocabulary_size=10)
        >>> teacher(torch.zeros(5, 1, 28, 28)).probs.shape
        torch.Size([5, 10])
    """

    def __init__(self, dimension: Dimension, vocabulary_size: int, channels: int = 32, width: int = 256) -> None:
        super().__init__(vocabulary_size, is_linear=False)
        shapes = _feature_maps(dimension, channels, width, "teacher")
        self._image, self.network = shapes[0], _encoder(shapes, width, self.output_count)

    def _shaped(self, rows: Tensor) -> Tensor:
        return rows.unflatten(1, self._image)


class ConvLearner(NetworkLearner):
    """p(h|d) for images: the mirror image of ConvTeacher, with transposed convolutions.

    Under the contrastive likelihood, it embeds each candidate with the layers of a ConvTeacher.

    Args:
        vocabulary_size: K, the number of symbols, or a channel such as `vcc.Vectors(2)`.
        dimension: The shape of an image, [C, H, W] or [H, W].
        covariance: "bernoulli", "contrastive", or for a Gaussian "diagonal" or "spherical" (one variance for all
            pixels and data).
        channels: The number of channels before the last convolution.
        width: The number of units in the hidden linear layer.
        variance_floor: Added to a Gaussian's variances, as a share of the hypotheses' own variance.

    Examples:
        >>> learner = vcc.ConvLearner(vocabulary_size=10, dimension=[1, 28, 28], covariance="bernoulli")
        >>> learner(torch.tensor([0, 2])).mean.shape
        torch.Size([2, 1, 28, 28])
    """

    def __init__(
        self,
        vocabulary_size: int,
        dimension: Dimension,
        covariance: str,
        channels: int = 32,
        width: int = 256,
        variance_floor: float = DEFAULT_VARIANCE_FLOOR,
    ) -> None:
        if covariance in ("full", "tied", "categorical"):
            raise InputError(f"ConvLearner's belief cannot be {covariance}: use bernoulli, diagonal or spherical")
        super().__init__(vocabulary_size, dimension, covariance, variance_floor, is_tied=covariance == "spherical")
        self._shape = shape_of(dimension)
        if not self.likelihood.has_density:
            inputs, outputs = self.format.learner_inputs, self.output_count
            self.network = mlp(inputs, outputs, depth=3, width=width, owner="learner", smooth=True)
            self.candidate_network = image_embedding(dimension, outputs, channels, width)
            return
        image, *shapes = _feature_maps(dimension, channels, width, "learner")
        shapes = [*reversed(shapes), (image[0] * self.output_count // math.prod(image), *image[1:])]
        features = shapes[0][0] * shapes[0][1] * shapes[0][2]
        layers = [
            nn.Linear(self.format.learner_inputs, width),
            nn.SiLU(),
            nn.Linear(width, features),
            nn.Unflatten(-1, shapes[0]),
        ]
        for (fan_in, *_), (fan_out, rows, columns) in pairwise(shapes):
            # An even kernel gives an even side, and an odd one an odd side.
            layers += [nn.SiLU(), nn.ConvTranspose2d(fan_in, fan_out, (4 - rows % 2, 4 - columns % 2), 2, 1)]
        self.network = nn.Sequential(*layers, nn.Flatten())

    def _belief(self, outputs: Tensor) -> Distribution:
        return reshaped(super()._belief(outputs), self._shape)


def image_embedding(dimension: Dimension, outputs: int, channels: int = 32, width: int = 256) -> nn.Module:
    """A learner's network from candidates that are images of the shape `dimension` to `outputs` numbers each."""
    shapes = _feature_maps(dimension, channels, width, "learner")
    return nn.Sequential(nn.Flatten(), nn.Unflatten(1, shapes[0]), *_encoder(shapes, width, outputs))


def _encoder(shapes: list[tuple[int, int, int]], width: int, outputs: int) -> nn.Sequential:
    """Strided convolutions through the feature maps of those `shapes`, and then two linear layers."""
    layers: list[nn.Module] = []
    for (fan_in, *_), (fan_out, *_) in pairwise(shapes):
        layers += [nn.Conv2d(fan_in, fan_out, 3, stride=2, padding=1), nn.SiLU()]
    return nn.Sequential(
        *layers, nn.Flatten(), nn.Linear(math.prod(shapes[-1]), width), nn.SiLU(), nn.Linear(width, outputs)
    )


def _feature_maps(dimension: Dimension, channels: int, width: int, owner: str) -> list[tuple[int, int, int]]:
    """The shapes [C, H, W] of the image and of each of its halvings."""
    shape = shape_of(dimension)
    if len(shape) not in (2, 3):
        raise InputError(f"a convolutional {owner} needs images [C, H, W] or [H, W]; the hypotheses are {list(shape)}")
    if len(shape) == 3 and shape[2] in (1, 3, 4) and shape[0] > 4:
        raise InputError(f"the images are {list(shape)}, with their channels last: transpose them to [N, C, H, W]")
    require_positive(f"model.{owner}.width", width)
    require_positive(f"model.{owner}.channels", channels)
    require_at_most(f"model.{owner}.channels", channels, _MOST_CHANNELS)
    require_memory(16 * width * _GROWTH * channels * _SMALLEST_SIDE**2, f"the {owner}", f"lower model.{owner}.width")
    shapes = [(1 if len(shape) == 2 else shape[0], shape[-2], shape[-1])]
    while len(shapes) == 1 or max(shapes[-1][1:]) > _SMALLEST_SIDE:
        _, rows, columns = shapes[-1]
        shapes.append((channels * min(2 ** (len(shapes) - 1), _GROWTH), (rows + 1) // 2, (columns + 1) // 2))
    return shapes
