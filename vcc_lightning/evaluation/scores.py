"""Scoring agents on points beside their exact references, and putting that result in words."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar, cast

import torch
from scipy.sparse.csgraph import connected_components
from torch import Tensor
from torch.nn.functional import normalize

from vcc_lightning._utils.terminal import format_table
from vcc_lightning.agents.channel import Channel, LogProbs, SymbolChannel
from vcc_lightning.exact.best_response import sampled_best_teacher
from vcc_lightning.exact.classes import SEARCH_ROWS, search_classes
from vcc_lightning.exact.em import GaussianProblem, search_gaussians
from vcc_lightning.marginals import Marginal
from vcc_lightning.metrics import SCORING_DRAWS, ObjectiveMetric, format_metrics, scoring_noise
from vcc_lightning.objective import Objective, entropy
from vcc_lightning.tables.images import Hypotheses, row_batches

# The teacher's potentials are solved on at most this many entries. An error in them enters the loss squared.
_RESPONSE_ENTRIES = 5_000_000
_UNUSED_SHARE_OF_EVEN_USE = 0.01
_SYNONYMS_COSINE, _SYNONYM_POINTS = 0.99, 10_000
# Gaps below this are within what two searches, or two samples, differ by.
NOTABLE_NATS = 0.02
SILENT_NATS = 0.01
_OTHER_ROWS = ("held-out rows", "validation rows")


Rows = TypeVar("Rows", bound=Hypotheses)


@torch.no_grad()
def scored_metric(channel: Channel, objective: Objective, points: Hypotheses, marginal: Marginal) -> ObjectiveMetric:
    """The metrics of `channel` on `points` from `marginal`, as `validate` would give them."""
    metric = ObjectiveMetric(objective, with_success=bool(channel.value_counts))
    for number, batch in enumerate(row_batches(points)):
        estimates = channel(batch, scoring_noise(channel, len(batch), SCORING_DRAWS, number))
        metric.update(estimates, len(batch), marginal.log_density(batch))
    return metric


@dataclass(frozen=True)
class Scorer:
    """Scores agents whose data are symbols on `points`, on the CPU."""

    points: Hypotheses
    marginal: Marginal
    problem: GaussianProblem
    is_gaussian: bool

    @torch.no_grad()
    def trained(self, channel: SymbolChannel) -> dict[str, Any]:
        """The metrics of the trained agents, with their use of each datum."""
        metric = scored_metric(channel, self.problem.objective, self.points, self.marginal)
        some = row_batches(self.points[:: 1 + len(self.points) // _SYNONYM_POINTS])
        on_floor = channel.mixtures().on_floor(self.problem.variance_floor) if self.is_gaussian else torch.zeros(0)
        return {
            "cc": None,
            **{name: float(value) for name, value in metric.compute().items()},
            "data_use": metric.data_marginal.tolist(),
            "distinct_data": distinct_data(torch.cat([channel.predictions(batch) for batch in some]).T),
            "data_prior": channel.log_data_prior.double().log_softmax(0).exp().tolist(),
            "data_on_floor": on_floor.nonzero()[:, 0].tolist(),
        }

    @torch.no_grad()
    def references(
        self, channel: SymbolChannel, hypotheses: Tensor, generator: torch.Generator, device: torch.device
    ) -> dict[str, Any]:
        """The metrics of the best teacher for the trained learner, and of the best pair that EM finds on `hypotheses`.

        The search takes nothing from `channel` but its standardizer. A large one runs on `device`.
        """
        problem, standardizer = self.problem, channel.standardizer
        fit: Any
        if self.is_gaussian:
            fit = search_gaussians(standardizer(hypotheses), problem, generator, device)
            family, cost = "gaussian", lambda points: fit.learner.cost(standardizer(points)) + standardizer.log_volume
        else:
            features, learns = channel.features(hypotheses[:SEARCH_ROWS]), problem.learn_data_prior
            fit = search_classes(features, problem.objective, problem.log_data_prior, generator, learn_prior=learns)
            family, cost = "classes", lambda points: fit.cost(channel.features(points))
        taught, taught_converged = self._with_best_teacher(channel.log_learner, channel.log_data_prior)
        searched, searched_converged = self._with_best_teacher(lambda points: -cost(points), fit.log_data_prior)
        return {
            "best_teacher_loss": taught["loss"],
            "best_teacher_cc": taught.get("cc"),
            **{f"best_{family}_{name}": searched.get(name) for name in ("loss", "cc", "mutual_information")},
            "references_converged": taught_converged and searched_converged and bool(fit.settled),
        }

    def _with_best_teacher(
        self, log_learner: Callable[[Tensor], Tensor], log_data_prior: Tensor
    ) -> tuple[dict[str, float], bool]:
        """The metrics of `log_learner` with its best teacher, and whether that teacher converged."""
        objective, log_prior = self.problem.objective, log_data_prior.double().log_softmax(0)
        stride = 1 + len(self.points) * len(log_prior) // _RESPONSE_ENTRIES
        cost = -torch.cat([log_learner(batch) for batch in row_batches(self.points[::stride])], 1).double()
        response = sampled_best_teacher(cost, log_prior, epsilon=objective.epsilon, delta=objective.delta)

        metric = ObjectiveMetric(objective)
        for batch in row_batches(self.points):
            log_beliefs = log_learner(batch).double()
            log_probs = LogProbs(response.log_teacher(-log_beliefs), log_beliefs, log_prior)
            metric.update(log_probs, len(batch), self.marginal.log_density(batch))
        return {name: float(value) for name, value in metric.compute().items()}, response.converged


def some_of(points: Rows, most: int) -> Rows:
    """At most `most` of `points`, from all over, since a table may be sorted."""
    return cast(Rows, points[:: math.ceil(len(points) / most)])


def unused_data(data_use: Sequence[float]) -> list[int]:
    """The data whose share in `data_use` is under a hundredth of an even one."""
    return [datum for datum, share in enumerate(data_use) if share < _UNUSED_SHARE_OF_EVEN_USE / len(data_use)]


def data_in_use(data_use: Sequence[float]) -> float:
    """exp H(f_T): as many data, used evenly, would have the same entropy."""
    return float(entropy(torch.tensor(data_use, dtype=torch.float64).log()).exp())


def distinct_data(teacher: Tensor) -> int:
    """The data that q(d|h) [K, N] uses, with synonyms counted once: those picked for the same hypotheses.

    A silent teacher uses all of its data, but they are all synonyms.
    """
    unused = unused_data(teacher.mean(1).tolist())
    directions = normalize(teacher[[datum for datum in range(len(teacher)) if datum not in unused]].double())
    return int(connected_components((directions @ directions.T > _SYNONYMS_COSINE).numpy())[0])


def score_table(summary: Mapping[str, Any]) -> str:
    """A run's `summary` as a table, with the trained result above its two references."""
    searched, family = _searched(summary)
    names = ("loss",) if summary["cc"] is None else ("loss", "cc")
    rows = {
        "trained teacher and learner": "",
        "best teacher for this learner": "best_teacher_",
        f"best {family} pair found": searched,
    }
    cells = [[f"In nats, on {summary['scored_points']:,} {summary['scored_on']}:", *names]]
    cells += [[f"  {label}", *(_shown(summary[prefix + name]) for name in names)] for label, prefix in rows.items()]
    lines = [format_table(cells), f"  {format_metrics(summary)}"]
    if summary["scored_on"] in _OTHER_ROWS:
        lines.append(f"  loss on the training rows {_shown(summary['training_loss'])}")
    return "\n".join(lines)


def score_notes(summary: Mapping[str, Any], *, delta: float) -> list[str]:
    """Sentences on what the gaps to the references mean, and on anything else that a reader should know."""
    return [*_gaps(summary, delta), *_cautions(summary)]


def _gaps(summary: Mapping[str, Any], delta: float) -> Iterator[str]:
    searched, family = _searched(summary)
    teacher_gap = summary["loss"] - summary["best_teacher_loss"]
    learner_gap = summary["best_teacher_loss"] - summary[f"{searched}loss"]
    few_rows = summary["scored_on"] in _OTHER_ROWS and summary["scored_points"] < 1_000
    chance = f" On {summary['scored_points']} {summary['scored_on']}, chance alone can do that." if few_rows else ""
    sampled = summary["scored_on"] != "rows"
    bias = delta * (len(summary["data_use"]) - 1) / (2 * summary["scored_points"]) if sampled else 0
    if teacher_gap > NOTABLE_NATS and teacher_gap < 3 * bias:
        yield (
            f"The teacher is {teacher_gap:.3f} nats short of the best response to its learner, which is fitted to "
            f"the scored points. Their sampling error alone adds about {bias:.3f} at this δ."
        )
    elif teacher_gap > NOTABLE_NATS:
        yield (
            f"The teacher is {teacher_gap:.3f} nats short of the best response to its learner: its network is "
            f"too small, or it needs more steps.{chance}"
        )
    if learner_gap > NOTABLE_NATS:
        yield (
            f"The learner is {learner_gap:.3f} nats short of the best {family} pair found: it sits in a local minimum, "
            f"or its network or its teacher holds it back.{chance}"
        )
    elif learner_gap < -NOTABLE_NATS:
        yield f"The learner is {-learner_gap:.3f} nats better than any that the reference's search found.{chance}"
    if teacher_gap <= NOTABLE_NATS and abs(learner_gap) <= NOTABLE_NATS:
        price = summary["cc"] is not None and summary["cc"] > NOTABLE_NATS
        yield f"Each agent is within {NOTABLE_NATS} nats of its reference." + (
            " The cc that remains is the price of these settings, not a failure of training." if price else ""
        )


def _cautions(summary: Mapping[str, Any]) -> Iterator[str]:
    use, (searched, family) = summary["data_use"], _searched(summary)
    information = summary.get("training_mutual_information", summary["mutual_information"])
    if len(use) > 1 and information < SILENT_NATS:
        speaks = summary[f"{searched}mutual_information"] >= SILENT_NATS
        failed = speaks and summary["loss"] - summary[f"{searched}loss"] > NOTABLE_NATS
        yield "The teacher is silent: its choice of datum says nothing about the hypothesis. " + (
            f"The best {family} pair does better by speaking, so training or the networks' size is the cause."
            if failed
            else f"The best {family} pair does no better, so these settings give nothing to gain by speaking."
        )
    unused = unused_data(use)
    if unused:
        yield (
            f"The teacher leaves {_data(unused)} unused. Lower model.vocabulary_size, or raise model.delta "
            "under a fixed data prior."
        )
    on_floor = [datum for datum in summary["data_on_floor"] if datum not in unused]
    if on_floor:
        yield (
            f"The learner rests on the variance floor for {_data(on_floor)}, so the loss depends on that floor. "
            "Repeated values or dependent columns do this: leave such columns out, lower model.vocabulary_size "
            "or set model.learner.variance_floor."
        )
    if not summary["references_converged"]:
        yield "The references had not converged, so the best losses may be lower than those shown."


def _searched(summary: Mapping[str, Any]) -> tuple[str, str]:
    """The prefix of the keys of the pair that EM found, and its family in words."""
    return ("best_gaussian_", "Gaussian") if "best_gaussian_loss" in summary else ("best_classes_", "latent class")


def _data(indices: list[int]) -> str:
    return f"{'datum' if len(indices) == 1 else 'data'} {', '.join(map(str, indices))}"


def _shown(value: float) -> str:
    return f"{value:z.4f}"
