"""The evaluator for single symbols: the best teacher and EM's best pair as references, and the use of each datum."""

import math
from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

import torch
from matplotlib.figure import Figure
from scipy.sparse.csgraph import connected_components
from torch import Tensor
from torch.nn.functional import normalize

from vcc_lightning._utils.seeding import seeded_generator
from vcc_lightning.agents.likelihoods import DiscreteLikelihood
from vcc_lightning.channels.base import SILENT_NATS
from vcc_lightning.channels.symbols import Symbols
from vcc_lightning.classical.classes import SEARCH_ROWS, ClassProblem, search_classes
from vcc_lightning.classical.em import SEARCH_POINTS, search_gaussians
from vcc_lightning.evaluation.base import NOTABLE_NATS, Evaluator, Summary
from vcc_lightning.evaluation.code_figure import code_figure
from vcc_lightning.evaluation.message_figure import classes_figure
from vcc_lightning.evaluation.vector_figure import meanings_figure
from vcc_lightning.modules.queries import learner_cost, log_prior_of
from vcc_lightning.objective import entropy
from vcc_lightning.tables.images import Hypotheses, row_batches

_UNUSED_SHARE_OF_EVEN_USE = 0.01
_SYNONYMS_COSINE, _SYNONYM_POINTS = 0.99, 10_000
_OTHER_ROWS = ("held-out rows", "validation rows")


class SymbolEvaluator(Evaluator):
    channel: Symbols
    most_training_rows = math.inf

    def measure(self, points: Hypotheses) -> dict[str, Any]:
        channel, scores = self.channel, self.scored if points is self.points else self.score(points)
        some = row_batches(points[:: 1 + len(points) // _SYNONYM_POINTS])
        return {
            "cc": None,
            **scores.values,
            "data_use": scores.data_marginal.tolist(),
            "distinct_data": distinct_data(torch.cat([channel.predictions(batch) for batch in some]).T),
        }

    def initial_terms(self) -> dict[str, float]:
        """If the teacher will imitate the best response, also that response's terms, with `start_` before them."""
        terms, channel, plan = super().initial_terms(), self.channel, self.module.plan
        if not (plan and plan.at(0, self.objective).is_imitating):
            return terms
        with torch.no_grad():
            taught, _ = self.with_best_teacher(partial(learner_cost, channel), log_prior_of(channel))
        return terms | {f"start_{name}": taught[name] for name in terms}

    def references(self, trained: Summary) -> dict[str, Any]:
        """The best teacher for the trained learner, and the best pair that EM finds from its own starts."""
        channel, likelihood, units = self.channel, self.channel.likelihood, self.channel.standardizer
        problem, hypotheses = channel.gaussian_problem(self.objective), self.source.sample(SEARCH_POINTS, "reference")
        generator, on_floor = seeded_generator(self.source.seed, "reference starts"), []
        fit: Any
        if isinstance(likelihood, DiscreteLikelihood):
            classes = ClassProblem(self.objective, problem.log_data_prior, problem.learn_data_prior)
            fit = search_classes(likelihood.statistics(hypotheses[:SEARCH_ROWS]), classes, generator)
            family, cost = "classes", lambda points: classes.cost(fit.log_table, likelihood.statistics(points))[0]
        else:
            fit = search_gaussians(units(hypotheses), problem, generator, self.module.trainer.strategy.root_device)
            family, cost = "gaussian", lambda points: fit.learner.cost(units(points)) + units.log_volume
            on_floor = channel.mixtures().on_floor(problem.variance_floor).nonzero()[:, 0].tolist()
        taught, taught_converged = self.with_best_teacher(partial(learner_cost, channel), log_prior_of(channel))
        searched, searched_converged = self.with_best_teacher(cost, fit.log_data_prior.log_softmax(0))
        return {
            "data_prior": log_prior_of(channel).exp().tolist(),
            "data_on_floor": on_floor,
            "best_teacher_loss": taught["loss"],
            "best_teacher_cc": taught.get("cc"),
            **{f"best_{family}_{name}": searched.get(name) for name in ("loss", "cc", "mutual_information")},
            "references_converged": taught_converged and searched_converged and bool(fit.settled),
            "skip_connection": self.module.hparams["skip_connection"],
        }

    def findings(self, summary: Summary) -> Iterator[str]:
        return iter(score_notes(summary, delta=self.objective.delta))

    def figure(self, summary: Summary) -> Figure:
        channel, values = self.channel, self.module.attribute_values
        if values:
            return classes_figure(channel, self.coordinates, values, summary)
        if len(channel.shape) > 1 or isinstance(channel.likelihood, DiscreteLikelihood):
            return meanings_figure(channel, self.figure_points(), summary)
        return code_figure(channel, self.figure_points(), self.coordinates, summary)


def unused_data(data_use: Sequence[float]) -> list[int]:
    """The data whose share in `data_use` is under a hundredth of an even one."""
    return [datum for datum, share in enumerate(data_use) if share < _UNUSED_SHARE_OF_EVEN_USE / len(data_use)]


def data_in_use(data_use: Sequence[float]) -> float:
    """exp H(f_T): as many data, used evenly, would have the same entropy."""
    return float(entropy(torch.tensor(data_use, dtype=torch.float64).log()).exp())


def distinct_data(teacher: Tensor) -> int:
    """The data that q(d|h) [K, N] uses, with synonyms counted once. Synonyms are picked for the same hypotheses.

    A silent teacher uses all of its data, but they are all synonyms.
    """
    unused = unused_data(teacher.mean(1).tolist())
    directions = normalize(teacher[[datum for datum in range(len(teacher)) if datum not in unused]].double())
    return int(connected_components((directions @ directions.T > _SYNONYMS_COSINE).numpy())[0])


def score_notes(summary: Summary, *, delta: float) -> list[str]:
    """Sentences on what the gaps to the references mean, and on anything else that a reader should know."""
    return [*_gaps(summary, delta), *_cautions(summary)]


def _gaps(summary: Summary, delta: float) -> Iterator[str]:
    searched, family = _searched(summary)
    teacher_gap = summary["loss"] - summary["best_teacher_loss"]
    learner_gap = summary["best_teacher_loss"] - summary[f"{searched}loss"]
    few_rows = summary["scored_on"].startswith(_OTHER_ROWS) and summary["scored_points"] < 1_000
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


def _cautions(summary: Summary) -> Iterator[str]:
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


def _searched(summary: Summary) -> tuple[str, str]:
    """The prefix of the keys of the pair that EM found, and its family in words."""
    return ("best_gaussian_", "Gaussian") if "best_gaussian_loss" in summary else ("best_classes_", "latent class")


def _data(indices: list[int]) -> str:
    return f"{'datum' if len(indices) == 1 else 'data'} {', '.join(map(str, indices))}"
