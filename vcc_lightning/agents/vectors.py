"""The channel whose data are vectors, and the density that stands for its f_T.

f_T has no closed form. The mean of q(d|h) over a batch cannot see more than log(batch size) nats of information, so
a δ term made from it would act as a larger ε. For any density r, E[log r(d) - log μ(d)] ≤ KL(f_T | μ), with equality
at r = f_T, and there its gradient through d alone is that of the KL.
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.distributions import Distribution, Independent, MultivariateNormal, Normal

from vcc_lightning._utils.devices import to_float64
from vcc_lightning._utils.distributed import Ranks
from vcc_lightning.agents.base import DEFAULT_VARIANCE_FLOOR, Learner, Teacher
from vcc_lightning.agents.channel import Channel
from vcc_lightning.errors import InputError
from vcc_lightning.objective import Expectations

_COMPONENTS = 16
# The density remembers a share of the data that it has seen: at first few, since the teacher moves quickly.
_MEMORY_SHARE, _SHORTEST_MEMORY, _LONGEST_MEMORY = 0.01, 500, 10_000
# So many draws from μ count in each component, which keeps a starved one from collapsing.
_PSEUDO_COUNT = 1e-3
# At δ = 0 the density only serves the metrics, and one batch in so many is enough for it.
_IDLE_INTERVAL = 8


class DataDensity(nn.Module):
    """r(d), a mixture of diagonal Gaussians that follows the teacher's data by stepwise EM."""

    weights: Tensor
    mean: Tensor
    variance: Tensor
    seen: Tensor

    def __init__(self, dimension: int) -> None:
        super().__init__()
        mean = 0.5 * torch.randn(_COMPONENTS, dimension, generator=torch.Generator().manual_seed(0))
        self.register_buffer("weights", torch.full((_COMPONENTS,), 1 / _COMPONENTS))
        self.register_buffer("mean", mean)
        self.register_buffer("variance", torch.full_like(mean, 0.75))
        self.register_buffer("seen", torch.zeros(()))

    def log_ratio(self, data: Tensor) -> Tensor:
        """log r(d) - log μ(d), [...], for `data` [..., J]."""
        return self._log_joint(data).logsumexp(-1) + data.square().sum(-1) / 2

    @torch.no_grad()
    def update(self, data: Tensor, ranks: Ranks) -> None:
        """Take one step of EM on this rank's `data` [N, J] and those of the other ranks."""
        share, offset = self._log_joint(data).softmax(-1).unsqueeze(-1), data.unsqueeze(1) - self.mean
        moments = share.mean(0), (share * offset).mean(0), (share * offset.square()).mean(0)
        mass, first, second = ranks.all_reduce_mean(len(data), *moments)
        count = ranks.offset_and_total(len(data))[1]
        memory = (_MEMORY_SHARE * self.seen).clamp(_SHORTEST_MEMORY, _LONGEST_MEMORY)
        kept = memory * self.weights.unsqueeze(-1)
        total = kept + count * mass + _PSEUDO_COUNT
        shift = (count * first - _PSEUDO_COUNT * self.mean) / total
        spread = kept * self.variance + count * second + _PSEUDO_COUNT * (1 + self.mean.square())
        # New tensors, since the step's graph still holds the old ones.
        self.weights, self.seen = (total / total.sum()).squeeze(-1), self.seen + count
        self.mean, self.variance = self.mean + shift, (spread / total - shift.square()).clamp_min(1e-8)

    def _log_joint(self, data: Tensor) -> Tensor:
        """The log of each component's weight times its density [..., C], without the constant that μ has too."""
        distances = ((data.unsqueeze(-2) - self.mean).square() / self.variance).sum(-1)
        return self.weights.log() - (distances + self.variance.log().sum(-1)) / 2


class Draws(NamedTuple):
    """S draws of the teacher's datum for each of N hypotheses, and what the objective needs of them."""

    data: Tensor  # [S, N, J]
    log_learner: Tensor  # log p(h|d) in the data's own units, [S, N]
    rates: Tensor  # KL(q(d_j|h) | μ) in closed form, [N, J]
    density: DataDensity

    def expectations(self, *, with_marginal: bool = True) -> Expectations:
        """The distortion, the rate, and in place of f_T the mean of log r(d) - log μ(d)."""
        rate = self.rates.sum() / len(self.rates)
        log_ratio = self.density.log_ratio(self.data).mean().to(rate) if with_marginal else rate.new_zeros(())
        return Expectations(-self.log_learner.mean(), rate, log_ratio)

    def marginal_kl(self, log_ratio: Tensor) -> Tensor:
        return log_ratio

    def in_float64(self) -> "Draws":
        return self._replace(log_learner=to_float64(self.log_learner), rates=to_float64(self.rates))


class VectorChannel(Channel):
    """A datum is a vector of J numbers, μ = N(0, I), and q(d|h) is a diagonal Gaussian. At δ = 0 this is the β-VAE."""

    training_draws = 1

    def __init__(self, teacher: Teacher, learner: Learner, shape: tuple[int, ...], data_dimension: int) -> None:
        super().__init__(teacher, learner, shape)
        self.data_dimension, self.density = data_dimension, DataDensity(data_dimension).to(self.weight)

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
        return Draws(data, self._log_learner(standardized, data), rates, self.density)

    def log_learner(self, hypotheses: Tensor, data: Tensor) -> Tensor:
        """log p(h|d) [S, N] for `hypotheses` [N, D] and their `data` [S, N, J]."""
        return self._log_learner(self.standardized(hypotheses), data.to(self.weight))

    def track_marginal(self, draws: Draws, ranks: Ranks, *, batch: int, is_needed: bool) -> None:
        if is_needed or batch % _IDLE_INTERVAL == 0:
            self.density.update(draws.data[0], ranks)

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

    def _log_learner(self, standardized: Tensor, data: Tensor) -> Tensor:
        belief = self.belief(data.flatten(0, 1))
        with torch.autocast(standardized.device.type, enabled=False):
            log_probs = belief.log_prob(standardized.expand(len(data), -1, -1).flatten(0, 1)).view(data.shape[:2])
        return log_probs - self.standardizer.log_volume.to(log_probs)


def log_normal(data: Tensor, mean: Tensor | float = 0.0, scale: Tensor | None = None) -> Tensor:
    """The log-density [...] of `data` [..., J] under a diagonal Gaussian, which by default is μ."""
    whitened, log_volume = (data - mean, 0.0) if scale is None else ((data - mean) / scale, scale.log().sum(-1))
    return -(whitened.square().sum(-1) + whitened.shape[-1] * math.log(2 * math.pi)) / 2 - log_volume
