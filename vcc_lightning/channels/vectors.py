"""The channel whose data are vectors."""

import math
from typing import Any

import torch
from torch import Tensor
from torch.distributions import Distribution, Independent, MultivariateNormal, Normal

from vcc_lightning._utils.checks import require_batch
from vcc_lightning._utils.distributed import Ranks
from vcc_lightning.agents.base import DEFAULT_VARIANCE_FLOOR
from vcc_lightning.agents.likelihoods import GaussianLikelihood
from vcc_lightning.channels.base import SILENT_NATS, Channel
from vcc_lightning.channels.density import VectorDensity
from vcc_lightning.channels.estimates import Draws
from vcc_lightning.classical.linear import principal_components
from vcc_lightning.errors import InputError, RunError, require_at_most, require_positive

_MOST_DIMENSIONS = 2_048
_RANK_POINTS = 5_000
_UNBOUNDED_ADVICE = "Raise model.epsilon, lower model.data_dimension, or set model.learner.variance_floor, as in 0.01"


class Vectors(Channel):
    """A datum is a vector of J numbers, μ = N(0, I), and q(d|h) is a diagonal Gaussian. At δ = 0 this is the β-VAE.

    Args:
        dimension: J.

    Examples:
        >>> model = vcc.CommunicationModule(channel=vcc.Vectors(4), hypothesis_shape=[8])
        >>> model.teach(torch.zeros(1, 8)).mean.shape
        torch.Size([1, 4])
    """

    density: VectorDensity
    is_continuous = is_smooth = True
    training_draws, scores_exactly = 1, False

    def __init__(self, dimension: int) -> None:
        require_positive("model.data_dimension", dimension)
        require_at_most("model.data_dimension", dimension, _MOST_DIMENSIONS)
        super().__init__(int(dimension))
        self.teacher_outputs, self.count = 2 * self.size, math.inf

    def connect(self, *parts: Any) -> None:
        super().connect(*parts)
        self.density = VectorDensity(self.size).to(self.anchor)

    def distribution(self, outputs: Tensor) -> Distribution:
        mean, log_scale = outputs.chunk(2, -1)
        return Independent(Normal(mean, log_scale.exp(), validate_args=False), 1, validate_args=False)

    def encode(self, data: Tensor) -> Tensor:
        return data

    def teach(self, hypotheses: Tensor) -> Distribution:
        choice = super().teach(hypotheses)
        return Independent(choice, 1, validate_args=False) if isinstance(choice, Normal) else choice

    def forward(self, hypotheses: Tensor, noise: Tensor | None = None) -> Draws:
        """Draws on `hypotheses` [N, D], with `noise` [N, S, J]. Without noise, the datum is the teacher's mean."""
        mean, scale = self.moments(hypotheses)
        data = mean[None] if noise is None else _reparameterised(mean, scale, noise)
        rates = dimension_rates(mean, scale).sum(1)[None]
        return Draws(data, self.log_learner_of(hypotheses, data), rates, lambda: self.density.log_ratio(data))

    def noise(self, count: int, draws: int, generator: torch.Generator) -> Tensor:
        return torch.randn(count, draws, self.size, generator=generator, dtype=torch.float32)

    def draw(self, hypotheses: Tensor, noise: Tensor) -> Tensor:
        return _reparameterised(*self.moments(hypotheses), noise)

    def moments(self, hypotheses: Tensor) -> tuple[Tensor, Tensor]:
        """The teacher's means and scales, each [N, J]."""
        choice: Any = self.teach(hypotheses)
        return choice.base_dist.loc.to(self.anchor), choice.base_dist.scale.to(self.anchor)

    def predictions(self, hypotheses: Tensor) -> Tensor:
        """The teacher's means and scales, [N, 2, J]."""
        return torch.stack(self.moments(hypotheses), 1)

    def checked_data(self, data: Tensor) -> Tensor:
        return require_batch(data if data.is_floating_point() else data.double(), "data", (self.size,))

    def some_data(self) -> Tensor:
        return self.anchor.new_zeros(3, self.size)

    def require_choice_fits(self, choice: Distribution) -> None:
        normal = choice.base_dist if isinstance(choice, Independent) else None
        if not isinstance(normal, Normal) or (choice.batch_shape, choice.event_shape) != ((2,), (self.size,)):
            self._refuse_choice(f"a Normal with means [N, {self.size}]", choice)

    @property
    def meaning(self) -> str:
        return f"data_dimension {self.size}"

    @property
    def may_diverge(self) -> bool:
        """Whether the learner is a Gaussian whose variances have only the default floor."""
        floor = getattr(self.learner, "variance_floor", DEFAULT_VARIANCE_FLOOR)
        return isinstance(self.likelihood, GaussianLikelihood) and floor == DEFAULT_VARIANCE_FLOOR

    def require_trainable(self, sample: Any, epsilon: float) -> None:
        if self.may_diverge and self.is_reconstructing:
            points = sample(_RANK_POINTS)
            rank = len(principal_components(points / points.std(0).clamp_min(1e-300).where(points.std(0) > 0, 1))[0])
            if rank <= self.size and rank * epsilon < self.dimension:
                raise InputError(
                    f"the loss would fall to -∞: the teacher can send all {rank} dimensions of the hypotheses, and at "
                    f"ε = {epsilon:g} each further digit gains more than it costs. {_UNBOUNDED_ADVICE}"
                )

    def require_bounded(self, estimates: Draws, ranks: Ranks, step: int) -> None:
        belief = self.belief(estimates.data[0]) if self.may_diverge else None
        if isinstance(belief, MultivariateNormal):
            variance = belief.scale_tril.diagonal(dim1=-2, dim2=-1).square()
        elif isinstance(belief, Independent) and isinstance(belief.base_dist, Normal):
            variance = belief.variance
        else:
            return
        if ranks.all_reduce_any(bool((variance < 3 * DEFAULT_VARIANCE_FLOOR).float().mean(0).max() > 0.5)):
            raise RunError(
                f"the loss is on its way to -∞: by step {step:,} the learner's variance has fallen to its floor. "
                f"{_UNBOUNDED_ADVICE}"
            )

    @torch.no_grad()
    def is_silent(self, hypotheses: Tensor, nats: float = SILENT_NATS) -> bool:
        rates = torch.cat([dimension_rates(*self.moments(part)) for part in self.in_parts(hypotheses, 1)])
        return bool(rates.mean(0).max() <= nats)


def dimension_rates(mean: Tensor, scale: Tensor) -> Tensor:
    """KL(q(d_j|h) | μ) in closed form, [N, J], from the teacher's means and scales."""
    return (mean.square() + scale.square() - 1) / 2 - scale.log()


def _reparameterised(mean: Tensor, scale: Tensor, noise: Tensor) -> Tensor:
    return torch.addcmul(mean, scale, noise.to(mean, non_blocking=True).transpose(0, 1))


def log_normal(data: Tensor, mean: Tensor | float = 0.0, scale: Tensor | None = None) -> Tensor:
    """The log-density [...] of `data` [..., J] under a diagonal Gaussian, which by default is μ."""
    whitened, log_volume = (data - mean, 0.0) if scale is None else ((data - mean) / scale, scale.log().sum(-1))
    return -(whitened.square().sum(-1) + whitened.shape[-1] * math.log(2 * math.pi)) / 2 - log_volume
