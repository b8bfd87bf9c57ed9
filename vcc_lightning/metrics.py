"""The metrics of a run: how they are computed, reduced over batches and devices, and labelled.

To add one, return it from `ObjectiveMetric.compute` or `lexicon_metrics`, and give it a row in `METRICS`. It then
reaches the logs, summary.json, `vcc validate`, and a sweep's tables and figures.
"""

import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torchmetrics import Metric

from vcc_lightning._utils.distributed import Ranks
from vcc_lightning.agents.ensemble import Ensemble
from vcc_lightning.agents.likelihoods import ContrastiveLikelihood
from vcc_lightning.channels.base import Channel
from vcc_lightning.channels.estimates import Estimates
from vcc_lightning.errors import format_range
from vcc_lightning.marginals import Marginal
from vcc_lightning.objective import Objective, entropy, plan_gap, success

_ROW_VALUES = (
    "loss",
    "distortion",
    "rate",
    "success",
    "accuracy",
    "given_loss",
    "teacher_accuracy",
    "learner_accuracy",
)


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
    "least_mutual_information": MetricInfo("lower bound on the mutual information (nats)"),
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
    "given_loss": MetricInfo("negative log-likelihood of the given data (nats)"),
    "teacher_accuracy": MetricInfo("share of the given data that the teacher says"),
    "learner_accuracy": MetricInfo("share of the given data that the learner understands"),
    "teacher_agreement": MetricInfo("agreement between the teachers"),
    "exact_match": MetricInfo("share of exact matches"),
    "unmet_exact_match": MetricInfo("share of exact matches, in pairs that never met"),
    "unmet_accuracy": MetricInfo("accuracy, in pairs that never met"),
    "r_squared": MetricInfo("R² of what the learner recovers", {"residual_kmeans_r_squared": "residual k-means"}),
    "mean_squared_error": MetricInfo(
        "mean squared error", {"residual_kmeans_mean_squared_error": "residual k-means"}, ".3g", is_logarithmic=True
    ),
    "psnr": MetricInfo("PSNR (dB)", {"residual_kmeans_psnr": "residual k-means"}, ".2f"),
    "bits": MetricInfo("bits in the likeliest datum", form=".2f"),
    "residual_kmeans_bits": MetricInfo("bits of residual k-means", form=".2f"),
    "collisions": MetricInfo("share of rows with another row's message"),
    "initial_loss": MetricInfo("loss before the first gradient step (nats)"),
    "start_loss": MetricInfo("loss of the first learner with its best teacher (nats)"),
    "seconds": MetricInfo("seconds", form=".1f"),
}


def format_metric(summary: Mapping[str, Any], name: str, form: str = "z.4f") -> str:
    """One metric of a run's `summary` as text. If only its bounds are known, that is their interval."""
    low, high = summary.get(f"{name}_bounds") or [summary[name]] * 2
    return format_range([low, high], form)


def format_metrics(summary: Mapping[str, Any]) -> str:
    """The printed metrics of a run's `summary` on one line, as in `distortion 2.4671, rate 1.7428`."""
    names = (name for name, info in METRICS.items() if info.is_printed and summary.get(name) is not None)
    return ", ".join(f"{name} {format_metric(summary, name)}" for name in names)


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


class ObjectiveMetric(Metric):
    """Sums the objective's linear parts in float64, and takes the KL of f_T once, at the end.

    A mean of each batch's loss would be too high by δ (K - 1) / (2 · batch size).
    """

    full_state_update = False
    count: Tensor
    sums: Tensor  # of each row's values, in the order of `_ROW_VALUES`
    squares: Tensor
    data_mass: Tensor
    density_count: Tensor
    log_density: Tensor

    def __init__(self, objective: Objective, *, over_ranks: bool = False) -> None:
        super().__init__(sync_on_compute=over_ranks)
        self.objective, self.extras = objective, list[str]()  # the metrics that only some likelihoods or rows have
        self.most_information = math.inf  # the log of the number of possible hypotheses
        for name in ("count", "sums", "squares", "data_mass", "density_count", "log_density"):
            shape = [len(_ROW_VALUES)] if name in ("sums", "squares") else []
            self.add_state(name, torch.zeros(shape, dtype=torch.float64), dist_reduce_fx="sum")

    def score(
        self,
        channel: Channel,
        hypotheses: Tensor,
        draws: int,
        generator: torch.Generator,
        marginal: Marginal | None = None,
        is_target: Tensor | None = None,
    ) -> None:
        """Add `hypotheses` [N, D] from `marginal`, with so many `draws` for each, or by exact sums at 0.

        In a game, each run of `candidates` rows is played together. Exact sums take `is_target` [N], which is False
        for the rows that are only there to fill up a game.
        """
        likelihood = channel.likelihood
        self.extras = ["success"] * (
            channel.has_known_noise and (bool(likelihood.value_counts) or not likelihood.has_density)
        )
        if likelihood.value_counts and not channel.observation_shape:
            self.most_information = sum(map(math.log, likelihood.value_counts))
        parts = channel.in_parts(hypotheses, draws)
        masks = [None] * len(parts) if is_target is None else is_target.split(len(parts[0]))
        for part, mask in zip(parts, masks, strict=True):
            rows, shares = (part, None) if draws else channel.thinned(part)
            count = len(part) if mask is None else int(mask.sum())
            shares = shares if mask is None else mask.to(channel.anchor) / count
            estimates = channel(rows, channel.noise(len(part), draws, generator) if draws else None)
            estimates = estimates if shares is None else estimates._replace(shares=shares)
            log_density = marginal.log_density(part.cpu()) if marginal and likelihood.has_density else None
            extras = _given_metrics(channel, part)
            if "success" in self.extras and not likelihood.has_density:
                extras["accuracy"] = hits(channel, part, generator)
            self.extras = list(dict.fromkeys([*self.extras, *extras]))
            self.update(estimates, count, log_density, extras)

    def update(
        self, estimates: Estimates, count: int, log_density: Tensor | None = None, extras: Mapping[str, Tensor] = {}
    ) -> None:
        """Add the `estimates` for `count` hypotheses, with log ν(h) [N] if known, and `extras` [N] by name."""
        self.latest = estimates.in_float64()
        share, distortion, rate = self.latest.by_row()
        values = {"loss": self.objective.loss(distortion, rate, 0.0), "distortion": distortion, "rate": rate, **extras}
        values |= {"success": self.latest.success()} if "success" in self.extras else {}
        rows = torch.stack(
            [values[name].to(rate) if name in values else torch.zeros_like(rate) for name in _ROW_VALUES]
        )
        self.count += count
        self.sums += count * (rows @ share)
        self.squares += count * (rows.square() @ share)
        self.data_mass = self.data_mass + count * self.latest.expectations().data_marginal
        if log_density is not None:
            self.density_count += count
            self.log_density += log_density.sum().to(self.count)

    def compute(self) -> dict[str, Tensor]:
        """The loss and its terms over all batches so far, with cc if ν's density is known.

        `count` is the number of rows, and a key that ends in `_deviation` has a standard deviation between them.
        """
        means = dict(zip(_ROW_VALUES, self.sums / self.count, strict=True))
        deviations = (self.squares / self.count - (self.sums / self.count).square()).clamp_min(0).sqrt()
        # An estimate from draws is a lower bound, and may fall below what the KL must be.
        marginal_kl = self.latest.marginal_kl(self.data_marginal).maximum(means["rate"] - self.most_information)
        terms = self.objective.terms(means["distortion"], means["rate"], marginal_kl.clamp_min(0))
        values = terms._asdict() | {name: means[name] for name in self.extras} | {"count": self.count}
        values |= {
            f"{name}_deviation": own for name, own in zip(_ROW_VALUES, deviations, strict=True) if name in values
        }
        if self.density_count < self.count:
            return values
        # H(ν) is estimated on the same points, so most of the sampling error cancels.
        return {"loss": terms.loss, "cc": terms.cc(-self.log_density / self.count), **values}

    @property
    def data_marginal(self) -> Tensor:
        return self.data_mass / self.count


def hits(channel: Channel, hypotheses: Tensor, generator: torch.Generator) -> Tensor:
    """For each of `hypotheses` [N, D], whether its likeliest datum, once heard, makes it the learner's likeliest."""
    noise = channel.noise(len(hypotheses), 1, generator)
    return _understood(channel, hypotheses, channel.transmit(channel.likeliest_data(hypotheses)[None], noise)[0])


def _understood(channel: Channel, hypotheses: Tensor, data: Tensor) -> Tensor:
    if isinstance(channel.likelihood, ContrastiveLikelihood):
        return channel.likelihood.hits(channel.learner, data, channel.targets(hypotheses))
    return (channel.recovered(data) == hypotheses[:, : channel.dimension].to(data.device)).all(1)


def _given_metrics(channel: Channel, hypotheses: Tensor) -> dict[str, Tensor]:
    """Each row's metrics [N] for the datum that it brings, if `hypotheses` bring any."""
    if (data := channel.given_data(hypotheses)) is None:
        return {}
    values = {"given_loss": channel.given_loss(hypotheses, data)}
    if not channel.is_continuous:
        values["teacher_accuracy"] = (channel.likeliest_data(hypotheses) == data).view(len(data), -1).all(1)
    if channel.likelihood.value_counts or not channel.likelihood.has_density:
        values["learner_accuracy"] = _understood(channel, hypotheses, data)
    return values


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
