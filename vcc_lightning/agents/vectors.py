"""The channel whose data are vectors."""

import math
from typing import NamedTuple

import torch
from torch import Tensor
from torch.distributions import Distribution, Independent, MultivariateNormal, Normal

from vcc_lightning._utils.devices import to_float64
from vcc_lightning._utils.distributed import Ranks
from vcc_lightning.agents.base import DEFAULT_VARIANCE_FLOOR, Learner, Teacher
from vcc_lightning.agents.channel import Channel
from vcc_lightning.agents.density import VectorDensity
from vcc_lightning.errors import InputError
from vcc_lightning.objective import Expectations


class Draws(NamedTuple):
    """S draws of the teacher's datum for each of N hypotheses, and what the objective needs of them."""

    data: Tensor  # [S, N, J]
    log_learner: Tensor  # log p(h|d) in the data's own units, [S, N]
    rates: Tensor  # KL(q(d_j|h) | μ) in closed form, [N, J]
    density: VectorDensity

    def expectations(self, *, with_marginal: bool = True) -> Expectations:
        """The distortion, the rate, and in place of f_T the mean of log r(d) - log μ(d)."""
        rate = self.rates.sum() / len(self.rates)
        log_ratio = self.density.log_ratio(self.data).mean().to(rate) if with_marginal else rate.new_zeros(())
        return Expectations(-self.log_learner.mean(), rate, log_ratio)

    def marginal_kl(self, log_ratio: Tensor) -> Tensor:
        return log_ratio

    def success(self) -> Tensor:
        return self.log_learner.exp().mean()

    def in_float64(self) -> "Draws":
        return self._replace(log_learner=to_float64(self.log_learner), rates=to_float64(self.rates))


class VectorChannel(Channel):
    """A datum is a vector of J numbers, μ = N(0, I), and q(d|h) is a diagonal Gaussian. At δ = 0 this is the β-VAE."""

    training_draws, scores_exactly = 1, False

    def __init__(self, teacher: Teacher, learner: Learner, shape: tuple[int, ...], data_dimension: int) -> None:
        super().__init__(teacher, learner, shape)
        self.data_dimension, self.density = data_dimension, VectorDensity(data_dimension).to(self.weight)

    def noise(self, count: int, draws: int, generator: torch.Generator) -> Tensor:
        return torch.randn(count, draws, self.data_dimension, generator=generator)

    def teach(self, hypotheses: Tensor) -> Distribution:
        choice = super().teach(hypotheses)
        return Independent(choice, 1, validate_args=False) if isinstance(choice, Normal) else choice

    def forward(self, hypotheses: Tensor, noise: Tensor | None = None) -> Draws:
        """The objective's arguments on `hypotheses` [N, D], with `noise` [N, S, J]. Without it, d is the mean."""
        standardized = self.standardized(hypotheses)
        mean, scale = self._moments(self.teacher(self.shaped(standardized)))
        data = (
            mean[None]
            if noise is None
            else torch.addcmul(mean, scale, noise.to(mean, non_blocking=True).transpose(0, 1))
        )
        rates = (mean.square() + scale.square() - 1) / 2 - scale.log()
        return Draws(data, self._log_learner_of(standardized, data), rates, self.density)

    def track_marginal(self, draws: Draws, ranks: Ranks, *, batch: int, is_needed: bool) -> None:
        self.density.track(draws.data[0], ranks, batch=batch, is_needed=is_needed)

    def has_collapsed(self, draws: Draws) -> bool:
        """Whether the learner's variance in some coordinate is at the default floor, for most hypotheses."""
        if getattr(self.learner, "variance_floor", None) != DEFAULT_VARIANCE_FLOOR:
            return False
        belief = self.belief(draws.data[0])
        if isinstance(belief, MultivariateNormal):
            variance = belief.scale_tril.diagonal(dim1=-2, dim2=-1).square()
        elif isinstance(getattr(belief, "base_dist", None), Normal):
            variance = belief.variance
        else:
            return False
        return bool((variance < 3 * DEFAULT_VARIANCE_FLOOR).float().mean(0).max() > 0.5)

    def predictions(self, hypotheses: Tensor) -> Tensor:
        """The teacher's means and scales, [N, 2, J]."""
        return torch.stack(self._moments(self.teach(hypotheses)), 1)

    def some_data(self) -> Tensor:
        return self.weight.new_zeros(3, self.data_dimension)

    def require_choice_fits(self, choice: Distribution) -> None:
        normal = choice.base_dist if isinstance(choice, Independent) else None
        if not isinstance(normal, Normal) or (choice.batch_shape, choice.event_shape) != ((2,), (self.data_dimension,)):
            raise InputError(
                f"{type(self.teacher).__name__} must return a Normal with means [N, {self.data_dimension}]; "
                f"got {choice!r:.80}"
            )

    def _moments(self, choice: Distribution) -> tuple[Tensor, Tensor]:
        normal = getattr(choice, "base_dist", choice)
        return normal.loc.to(self.weight.dtype), normal.scale.to(self.weight.dtype)  # type: ignore[union-attr]


def log_normal(data: Tensor, mean: Tensor | float = 0.0, scale: Tensor | None = None) -> Tensor:
    """The log-density [...] of `data` [..., J] under a diagonal Gaussian, which by default is μ."""
    whitened, log_volume = (data - mean, 0.0) if scale is None else ((data - mean) / scale, scale.log().sum(-1))
    return -(whitened.square().sum(-1) + whitened.shape[-1] * math.log(2 * math.pi)) / 2 - log_volume
