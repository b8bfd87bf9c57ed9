"""A trained pair's score, and the exact references that stand beside it, all on the same points."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from vcc_lightning.agents.pair import Pair, Tables
from vcc_lightning.exact.em import GaussianProblem
from vcc_lightning.exact.sampled import best_response
from vcc_lightning.exact.search import search_gaussians
from vcc_lightning.marginals import Marginal
from vcc_lightning.metrics import ObjectiveMetric
from vcc_lightning.usage import distinct_data

SCORING_BATCH = 5_000
# The teacher's potentials are solved on at most this many entries. An error in them enters the loss squared.
_RESPONSE_ENTRIES = 5_000_000


@dataclass(frozen=True)
class Scorer:
    """Scores agents on `points` [N, D], on the CPU."""

    points: Tensor
    marginal: Marginal
    problem: GaussianProblem

    @torch.no_grad()
    def trained(self, pair: Pair) -> dict[str, Any]:
        """The metrics of the pair itself, with its use of each datum."""
        metric, stride = self._accumulate(pair), 1 + len(self.points) // (2 * SCORING_BATCH)
        return {
            "cc": None,
            **{name: float(value) for name, value in metric.compute().items()},
            "data_use": metric.data_marginal.tolist(),
            "distinct_data": distinct_data(pair.teach(self.points[::stride]).probs.T),
            "data_prior": metric.log_data_prior.exp().tolist(),
            "data_on_floor": pair.meanings().on_floor(self.problem.variance_floor).nonzero()[:, 0].tolist(),
        }

    @torch.no_grad()
    def references(self, pair: Pair, hypotheses: Tensor, generator: torch.Generator) -> dict[str, Any]:
        """The best teacher for the trained learner, and the best pair that a search on `hypotheses` finds.

        The search takes nothing from `pair` but its units.
        """
        fit = search_gaussians(pair.units(hypotheses), self.problem, generator)
        taught, taught_converged = self._with_best_teacher(pair.log_learner, pair.log_data_prior)
        searched, searched_converged = self._with_best_teacher(
            lambda points: -fit.learner.cost(pair.units(points)) - pair.units.log_volume, fit.log_data_prior
        )
        return {
            "best_teacher_loss": taught["loss"],
            "best_teacher_cc": taught.get("cc"),
            "best_gaussian_loss": searched["loss"],
            "best_gaussian_cc": searched.get("cc"),
            "best_gaussian_mutual_information": searched["mutual_information"],
            "references_converged": taught_converged and searched_converged and bool(fit.settled),
        }

    def _with_best_teacher(
        self, log_learner: Callable[[Tensor], Tensor], log_data_prior: Tensor
    ) -> tuple[dict[str, float], bool]:
        objective, log_prior = self.problem.objective, log_data_prior.double().log_softmax(0)
        stride = 1 + len(self.points) * len(log_prior) // _RESPONSE_ENTRIES
        cost = -torch.cat([log_learner(batch) for batch in self.points[::stride].split(SCORING_BATCH)], 1).double()
        response = best_response(cost, log_prior, epsilon=objective.epsilon, delta=objective.delta)

        def tables(points: Tensor) -> Tables:
            log_beliefs = log_learner(points).double()
            return Tables(response.log_teacher(-log_beliefs), log_beliefs, log_prior)

        metrics = self._accumulate(tables).compute()
        return {name: float(value) for name, value in metrics.items()}, response.converged

    def _accumulate(self, tables: Callable[[Tensor], Tables]) -> ObjectiveMetric:
        metric = ObjectiveMetric(len(self.problem.log_data_prior), self.problem.objective)
        for batch in self.points.split(SCORING_BATCH):
            metric.update(tables(batch), self.marginal.log_density(batch))
        return metric
