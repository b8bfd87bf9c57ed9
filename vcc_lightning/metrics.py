"""The objective over many batches, as a torchmetrics metric."""

import torch
from torch import Tensor
from torchmetrics import Metric

from vcc_lightning.agents.pair import Tables
from vcc_lightning.objective import Expectations, combine, expectations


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

    def __init__(self, vocabulary_size: int, *, epsilon: float, delta: float, over_ranks: bool = False) -> None:
        super().__init__(sync_on_compute=over_ranks)
        self.epsilon, self.delta = epsilon, delta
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
        terms = combine(parts, self.log_data_prior, epsilon=self.epsilon, delta=self.delta)
        if self.density_count < self.count:
            return terms._asdict()
        # H(ν) is estimated on the same points, so most of the sampling error cancels.
        return {"loss": terms.loss, "cc": terms.cc(-self.log_density / self.count), **terms._asdict()}

    @property
    def data_marginal(self) -> Tensor:
        return self.data_mass / self.count
