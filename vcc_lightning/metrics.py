"""torchmetrics: the objective over many batches, and an ensemble's members over many devices."""

import torch
from torch import Tensor
from torchmetrics import Metric

from vcc_lightning.agents.pair import Tables
from vcc_lightning.objective import Expectations, Objective, expectations
from vcc_lightning.ranks import Ranks


class ObjectiveMetric(Metric):
    """Sums the objective's linear parts in float64, and takes the KL of f_T once, at the end.

    A mean of each batch's loss would be too high by δ (K - 1) / (2 · batch size).
    """

    full_state_update = False
    count: Tensor
    distortion: Tensor
    rate: Tensor
    data_mass: Tensor
    density_count: Tensor
    log_density: Tensor

    def __init__(self, vocabulary_size: int, objective: Objective, *, over_ranks: bool = False) -> None:
        super().__init__(sync_on_compute=over_ranks)
        self.objective = objective
        for name in ("count", "distortion", "rate", "density_count", "log_density"):
            self.add_state(name, torch.zeros((), dtype=torch.float64), dist_reduce_fx="sum")
        self.add_state("data_mass", torch.zeros(vocabulary_size, dtype=torch.float64), dist_reduce_fx="sum")

    def update(self, tables: Tables, log_density: Tensor | None = None) -> None:
        """Add a batch. `log_density` is log ν(h) on the same hypotheses, where it is known."""
        log_teacher, log_learner, self.log_data_prior = tables.for_scoring()
        parts = expectations(log_teacher, log_learner, self.log_data_prior)
        count = log_teacher.shape[1]
        self.count += count
        self.distortion += count * parts.distortion
        self.rate += count * parts.rate
        self.data_mass += count * parts.data_marginal
        if log_density is not None:
            self.density_count += count
            self.log_density += log_density.sum().to(self.count)

    def compute(self) -> dict[str, Tensor]:
        """The loss and its terms, with cc if ν's density is known."""
        parts = Expectations(self.distortion / self.count, self.rate / self.count, self.data_marginal)
        terms = self.objective.terms(parts, self.log_data_prior)
        if self.density_count < self.count:
            return terms._asdict()
        # H(ν) is estimated on the same points, so most of the sampling error cancels.
        return {"loss": terms.loss, "cc": terms.cc(-self.log_density / self.count), **terms._asdict()}

    @property
    def data_marginal(self) -> Tensor:
        return self.data_mass / self.count


class MemberMetric(Metric):
    """Values [B, ...] for the B members of an ensemble, of which each rank has some. It works on the CPU."""

    full_state_update = False
    total: Tensor
    count: Tensor

    def __init__(self, members: int, shape: torch.Size, ranks: Ranks) -> None:
        super().__init__(sync_on_compute=ranks.size > 1, process_group=ranks.host_group)
        self.add_state("total", torch.zeros(members, *shape, dtype=torch.float64), dist_reduce_fx="sum")
        self.add_state("count", torch.zeros(members, *[1] * len(shape), dtype=torch.float64), dist_reduce_fx="sum")

    def update(self, share: slice, values: Tensor) -> None:
        """Add the `values` of the members in `share`."""
        self.total[share] += values.cpu()
        self.count[share] += 1

    def compute(self) -> Tensor:
        """Every member's values. One that several ranks hold counts once."""
        return self.total / self.count
