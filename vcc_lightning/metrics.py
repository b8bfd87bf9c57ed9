"""The metrics of a run: how they are computed, reduced over batches and devices, and labelled.

To add one, return it from `ObjectiveMetric.compute` or `lexicon_metrics`, and give it a row in `METRICS`. It then
reaches the logs, summary.json, `vcc validate`, and a sweep's tables and figures.
"""

from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torchmetrics import Metric

from vcc_lightning._utils.distributed import Ranks
from vcc_lightning._utils.seeding import seeded_generator
from vcc_lightning.agents.channel import Channel, Estimates
from vcc_lightning.agents.ensemble import Ensemble
from vcc_lightning.objective import Objective, entropy, plan_gap, success

# A datum that is not summed over is drawn so often for each hypothesis in a final score, and once during a fit.
SCORING_DRAWS = 4


class MetricInfo(NamedTuple):
    """How a metric is shown."""

    label: str
    references: Mapping[str, str] = {}  # the columns that are drawn beside it, and what they are
    form: str = "z.4f"
    is_logarithmic: bool = False
    is_printed: bool = False  # under the table at the end of a run


def _references(name: str) -> dict[str, str]:
    return {
        **{f"best_{family}_{name}": "best found with an unrestricted teacher" for family in ("gaussian", "classes")},
        f"best_linear_{name}": "best linear pair",
        f"exact_{name}": "exact alternation",
    }


METRICS = {
    "cc": MetricInfo("cc (nats)", _references("cc")),
    "loss": MetricInfo("loss (nats)", _references("loss") | {"loss_bound": "bound for any agents"}),
    "distortion": MetricInfo("distortion (nats)", is_printed=True),
    "rate": MetricInfo("rate (nats)", is_printed=True),
    "mutual_information": MetricInfo("mutual information (nats)", _references("mutual_information"), is_printed=True),
    "marginal_kl": MetricInfo("marginal_kl (nats)", form="z.1e", is_printed=True),
    "log_likelihood": MetricInfo("log-likelihood (nats)"),
    "active_dimensions": MetricInfo("dimensions in use", form=".1f"),
    "data_in_use": MetricInfo("data in use, exp H(f_T)", form=".2f"),
    "distinct_data": MetricInfo("data in use, synonyms counted once", form=".1f"),
    "l1_to_exact": MetricInfo("ℓ1 to the exact plan", form=".1e", is_logarithmic=True),
    "plan_gap": MetricInfo("ℓ1 between the two plans", form=".1e", is_logarithmic=True),
    "success": MetricInfo("chance of success", is_printed=True),
    "topographic_similarity": MetricInfo("topographic similarity"),
    "positional_disentanglement": MetricInfo("positional disentanglement"),
    "seconds": MetricInfo("seconds", form=".1f"),
}


def format_metrics(summary: Mapping[str, Any]) -> str:
    """The printed metrics of a run's `summary` on one line, as in `distortion 2.4671, rate 1.7428`."""
    names = (name for name, info in METRICS.items() if info.is_printed and summary.get(name) is not None)
    return ", ".join(f"{name} {summary[name]:z.4f}" for name in names)


def lexicon_metrics(ensemble: Ensemble, log_teacher: Tensor, log_learner: Tensor) -> dict[str, Tensor]:
    """Every metric [B] of B members' log q(d|h) and log p(h|d), [B, K, N], under the priors of `ensemble`."""
    terms = ensemble.terms(log_teacher, log_learner)
    teacher_plan, learner_plan = ensemble.plans(log_teacher, log_learner)
    return {
        "loss": terms.loss,
        "cc": terms.cc(entropy(ensemble.log_hypothesis_prior)),
        **terms._asdict(),
        "plan_gap": plan_gap(teacher_plan, learner_plan),
        "success": success(teacher_plan, log_learner.exp()),
    }


def scoring_noise(channel: Channel, count: int, draws: int, batch: int, rank: int = 0) -> Tensor | None:
    """The noise for a batch that is scored. It is the same at every validation, so that they can be compared."""
    if channel.scores_exactly:
        return None
    return channel.noise(count, draws, seeded_generator(0, "scoring", batch, rank))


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
    success: Tensor

    def __init__(self, objective: Objective, *, over_ranks: bool = False, with_success: bool = False) -> None:
        super().__init__(sync_on_compute=over_ranks)
        self.objective, self.with_success = objective, with_success
        for name in ("count", "distortion", "rate", "density_count", "log_density", "success"):
            self.add_state(name, torch.zeros((), dtype=torch.float64), dist_reduce_fx="sum")
        self.add_state("data_mass", torch.zeros((), dtype=torch.float64), dist_reduce_fx="sum")

    def update(self, estimates: Estimates, count: int, log_density: Tensor | None = None) -> None:
        """Add a batch of `count` hypotheses. `log_density` is log ν(h) on them, where it is known."""
        self.latest = estimates.in_float64()
        parts = self.latest.expectations()
        self.count += count
        self.distortion += count * parts.distortion
        self.rate += count * parts.rate
        self.data_mass = self.data_mass + count * parts.data_marginal
        if self.with_success:
            self.success += count * self.latest.success()
        if log_density is not None:
            self.density_count += count
            self.log_density += log_density.sum().to(self.count)

    def compute(self) -> dict[str, Tensor]:
        """The loss and its terms over all batches so far, with cc if ν's density is known."""
        # An estimate from draws may fall below 0.
        marginal_kl = self.latest.marginal_kl(self.data_marginal).clamp_min(0)
        terms = self.objective.terms(self.distortion / self.count, self.rate / self.count, marginal_kl)
        values = terms._asdict() | ({"success": self.success / self.count} if self.with_success else {})
        if self.density_count < self.count:
            return values
        # H(ν) is estimated on the same points, so most of the sampling error cancels.
        return {"loss": terms.loss, "cc": terms.cc(-self.log_density / self.count), **values}

    @property
    def data_marginal(self) -> Tensor:
        return self.data_mass / self.count


class MemberMetric(Metric):
    """Values [B, ...] for the B members of an ensemble, of which each rank has some. It works on the CPU."""

    full_state_update = False
    total: Tensor
    count: Tensor

    def __init__(self, members: int, shape: torch.Size, ranks: Ranks) -> None:
        super().__init__(sync_on_compute=ranks.world_size > 1, process_group=ranks.cpu_group)
        self.add_state("total", torch.zeros(members, *shape, dtype=torch.float64), dist_reduce_fx="sum")
        self.add_state("count", torch.zeros(members, *[1] * len(shape), dtype=torch.float64), dist_reduce_fx="sum")

    def update(self, shard: slice, values: Tensor) -> None:
        """Add the `values` of the members in `shard`."""
        self.total[shard] += values.cpu()
        self.count[shard] += 1

    def compute(self) -> Tensor:
        """Every member's values. One that several ranks hold counts once."""
        return self.total / self.count
