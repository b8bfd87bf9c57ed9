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
from vcc_lightning.agents.ensemble import Ensemble
from vcc_lightning.agents.likelihoods import ContrastiveLikelihood
from vcc_lightning.channels.base import Channel
from vcc_lightning.channels.estimates import Draws, Estimates
from vcc_lightning.marginals import Marginal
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
    "bag_of_symbols_disentanglement": MetricInfo("bag-of-symbols disentanglement"),
    "normalised_mutual_information": MetricInfo("normalised mutual information with the labels"),
    "mean_length": MetricInfo("mean length of a message", form=".2f"),
    "distinct_messages": MetricInfo("distinct messages", form=".1f"),
    "accuracy": MetricInfo("accuracy", {"accuracy_bound": "bound for any agents"}),
    "r_squared": MetricInfo("R² of what the learner recovers", {"residual_kmeans_r_squared": "residual k-means"}),
    "initial_loss": MetricInfo("loss before the first gradient step (nats)"),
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


def scoring_draws(channel: Channel, draws: int = SCORING_DRAWS) -> int:
    """`draws`, or 0 if the channel's scores are exact sums."""
    return 0 if channel.scores_exactly else draws


def hits(channel: Channel, hypotheses: Tensor, generator: torch.Generator) -> Tensor:
    """For each of `hypotheses` [N, D], whether the likeliest datum makes that target the likeliest candidate."""
    assert isinstance(channel.likelihood, ContrastiveLikelihood)
    heard = channel.transmit(channel.likeliest(hypotheses)[None], channel.noise(len(hypotheses), 1, generator))[0]
    return channel.likelihood.hits(channel.learner, heard, channel.standardized(hypotheses))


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
    accuracy: Tensor

    def __init__(self, objective: Objective, *, over_ranks: bool = False) -> None:
        super().__init__(sync_on_compute=over_ranks)
        self.objective, self.extras = objective, list[str]()  # the metrics that only some likelihoods have
        self.draw_variances: Any = 0  # summed over the hypotheses, for the loss and the success. On one rank only
        for name in ("count", "distortion", "rate", "data_mass", "density_count", "log_density", "success", "accuracy"):
            self.add_state(name, torch.zeros((), dtype=torch.float64), dist_reduce_fx="sum")

    def score(
        self,
        channel: Channel,
        hypotheses: Tensor,
        marginal: Marginal | None = None,
        *,
        draws: int = SCORING_DRAWS,
        key: tuple[int, int] = (0, 0),
    ) -> None:
        """Add a batch of `hypotheses` [N, D] from `marginal`, with so many `draws` for each, or by exact sums at 0.

        The draws depend on `key` alone, which is the batch's number and the rank. So validations can be compared.
        """
        likelihood, generator = channel.likelihood, seeded_generator(0, "scoring", *key)
        self.extras = ["success"] if likelihood.value_counts or not likelihood.has_density else []
        for part in channel.in_parts(hypotheses, draws):
            estimates = channel(part, channel.noise(len(part), draws, generator) if draws else None)
            self.update(
                estimates, len(part), marginal.log_density(part.cpu()) if marginal and likelihood.has_density else None
            )
            if draws > 1 and isinstance(found := self.latest, Draws):
                losses = self.objective.loss(-found.log_learner, found.rates, found.marginal_terms().to(found.rates))
                self.draw_variances += torch.stack([losses, found.log_learner.exp()]).var(1).sum(1) / draws
            if not likelihood.has_density:
                self.extras, self.accuracy = (
                    ["success", "accuracy"],
                    self.accuracy + hits(channel, part, generator).sum().to(self.count),
                )

    def update(self, estimates: Estimates, count: int, log_density: Tensor | None = None) -> None:
        """Add the `estimates` for `count` hypotheses. `log_density` is log ν(h) on those, where it is known."""
        self.latest = estimates.in_float64()
        parts = self.latest.expectations()
        self.count += count
        self.distortion += count * parts.distortion
        self.rate += count * parts.rate
        self.data_mass = self.data_mass + count * parts.data_marginal
        if self.extras:
            self.success += count * self.latest.success()
        if log_density is not None:
            self.density_count += count
            self.log_density += log_density.sum().to(self.count)

    def compute(self) -> dict[str, Tensor]:
        """The loss and its terms over all batches so far, with cc if ν's density is known."""
        # An estimate from draws may fall below 0.
        marginal_kl = self.latest.marginal_kl(self.data_marginal).clamp_min(0)
        terms = self.objective.terms(self.distortion / self.count, self.rate / self.count, marginal_kl)
        values = terms._asdict() | {name: getattr(self, name) / self.count for name in self.extras}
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
