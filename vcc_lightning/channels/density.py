"""A density r that stands for f_T where data are drawn, and not summed over.

The mean of q(d|h) over a batch cannot see more than log(batch size) nats of information, so a δ term made from it
would act as a larger ε. For any r, E[log r(d) - log μ(d)] ≤ KL(f_T | μ), with equality at r = f_T, and there its
gradient with r held fixed is that of the KL.
"""

from abc import ABC, abstractmethod

import torch
from torch import Tensor, nn

from vcc_lightning._utils.distributed import Ranks
from vcc_lightning.agents.formats import of_symbols
from vcc_lightning.agents.sequences import is_spoken

_COMPONENTS = 16
# A density remembers a share of the data that it has seen: at first few, since the teacher moves quickly.
_MEMORY_SHARE, _SHORTEST_MEMORY, _LONGEST_MEMORY = 0.01, 500, 10_000
# So many draws from μ count in each component, which keeps a starved one from collapsing.
_PSEUDO_COUNT = 1e-3
# At δ = 0 a density only serves the metrics, and one batch in so many is enough.
_IDLE_INTERVAL = 8


class Density(nn.Module, ABC):
    """A mixture that follows the teacher's data by stepwise EM."""

    weights: Tensor
    seen: Tensor
    _observed: Tensor | None = None

    def __init__(self) -> None:
        super().__init__()
        self.register_buffer("weights", torch.full((_COMPONENTS,), 1 / _COMPONENTS))
        self.register_buffer("seen", torch.zeros(()))

    def observe(self, data: Tensor, *, step: int, is_needed: bool) -> None:
        """Keep the `data` [S, N, ...] of that `step` for `update`. Unless the density `is_needed`, skip most steps."""
        self._observed = data.detach().flatten(0, 1) if is_needed or not step % _IDLE_INTERVAL else None

    @torch.no_grad()
    def update(self, ranks: Ranks) -> None:
        """Take one step of EM on all ranks' observed data. It works in place, so it must wait for the backward pass."""
        data, self._observed = self._observed, None
        if data is None:
            return
        with torch.autocast(data.device.type, enabled=False):
            share = self._log_joint(data).softmax(-1)
            means = ranks.all_reduce_mean(len(data), share.mean(0), *self._statistics(data, share))
        count = ranks.offset_and_total(len(data))[1]
        mass, *sums = (count * mean for mean in means)
        kept = (_MEMORY_SHARE * self.seen).clamp(_SHORTEST_MEMORY, _LONGEST_MEMORY) * self.weights
        total = kept + mass + _PSEUDO_COUNT
        self._merge(kept.unsqueeze(-1), total.unsqueeze(-1), sums)
        self.weights.copy_(total / total.sum())
        self.seen.add_(count)

    @abstractmethod
    def _log_joint(self, data: Tensor) -> Tensor:
        """The log of each component's weight times its density [..., C], up to a constant."""

    @abstractmethod
    def _statistics(self, data: Tensor, share: Tensor) -> list[Tensor]:
        """Means over N `data`, each [C, ...], where `share` [N, C] is each component's responsibility."""

    @abstractmethod
    def _merge(self, kept: Tensor, total: Tensor, sums: list[Tensor]) -> None:
        """Set each component from its old parameters, which count as `kept` [C, 1] of `total` data, and the `sums`."""


class VectorDensity(Density):
    """Diagonal Gaussians."""

    mean: Tensor
    variance: Tensor

    def __init__(self, dimension: int) -> None:
        super().__init__()
        mean = 0.5 * torch.randn(_COMPONENTS, dimension, generator=torch.Generator().manual_seed(0))
        self.register_buffer("mean", mean)
        self.register_buffer("variance", torch.full_like(mean, 0.75))

    def log_ratio(self, data: Tensor) -> Tensor:
        """log r(d) - log μ(d), [...], for `data` [..., J]."""
        return self._log_joint(data).logsumexp(-1) + data.square().sum(-1) / 2

    def _log_joint(self, data: Tensor) -> Tensor:
        distances = ((data.unsqueeze(-2) - self.mean).square() / self.variance).sum(-1)
        return self.weights.log() - (distances + self.variance.log().sum(-1)) / 2

    def _statistics(self, data: Tensor, share: Tensor) -> list[Tensor]:
        offset = data.unsqueeze(1) - self.mean
        return [(share.unsqueeze(-1) * power).mean(0) for power in (offset, offset.square())]

    def _merge(self, kept: Tensor, total: Tensor, sums: list[Tensor]) -> None:
        shift = (sums[0] - _PSEUDO_COUNT * self.mean) / total
        spread = kept * self.variance + sums[1] + _PSEUDO_COUNT * (1 + self.mean.square())
        self.mean.add_(shift)
        self.variance.copy_((spread / total - shift.square()).clamp_min(1e-8))


class MessageDensity(Density):
    """Components that each choose their symbols independently."""

    table: Tensor  # [C, L · K]

    def __init__(self, length: int, vocabulary_size: int) -> None:
        super().__init__()
        self.vocabulary_size = vocabulary_size
        logits = 0.5 * torch.randn(_COMPONENTS, length, vocabulary_size, generator=torch.Generator().manual_seed(0))
        self.register_buffer("table", logits.softmax(-1).flatten(1))

    def log_prob(self, messages: Tensor) -> Tensor:
        """log r(d), [...], for `messages` [..., L]."""
        with torch.autocast(messages.device.type, enabled=False):
            return self._log_joint(messages).logsumexp(-1)

    def spoken_use(self, *, has_end: bool) -> Tensor:
        """Each position's shares of the symbols [L, K], among the messages that have not ended before it."""
        use = (self.weights.unsqueeze(1) * self.table).sum(0).view(-1, self.vocabulary_size)
        if has_end:
            # A 0 that follows a 0 is padding, and not a use of that symbol.
            ends = use[:, :1].diff(dim=0, prepend=use.new_zeros(1, 1))
            use = torch.cat([ends.clamp_min(1e-3 / self.vocabulary_size), use[:, 1:]], 1)
        return use / use.sum(1, keepdim=True)

    def log_dependence(self, messages: Tensor, *, has_end: bool) -> Tensor:
        """log r(d) - Σ_l log r(d_l), [...], over the positions of `messages` [..., L] up to any end."""
        apart = of_symbols(self.spoken_use(has_end=has_end), messages).log()
        return self.log_prob(messages) - (apart * is_spoken(messages) if has_end else apart).sum(-1)

    def _log_joint(self, data: Tensor) -> Tensor:
        return self.weights.log() + self.table.T[self._places(data)].log().sum(-2)

    def _statistics(self, data: Tensor, share: Tensor) -> list[Tensor]:
        shares = (share / len(data)).repeat_interleave(data.shape[1], 0)
        return [share.new_zeros(self.table.T.shape).index_add_(0, self._places(data).flatten(), shares).T]

    def _merge(self, kept: Tensor, total: Tensor, sums: list[Tensor]) -> None:
        # A symbol that the teacher takes up again must not look impossible.
        smoothing = 1e-3
        table = (kept * self.table + sums[0] + _PSEUDO_COUNT / self.vocabulary_size) / total
        self.table.copy_((1 - smoothing) * table + smoothing / self.vocabulary_size)

    def _places(self, data: Tensor) -> Tensor:
        return data + self.vocabulary_size * torch.arange(data.shape[-1], device=data.device)
