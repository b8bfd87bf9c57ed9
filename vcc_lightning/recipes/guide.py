"""The exact teacher that the fast recipe leans on."""

from dataclasses import replace

import torch
from torch import Tensor, nn

from vcc_lightning.exact.em import GaussianProblem
from vcc_lightning.exact.gaussians import Gaussians, has_correlations
from vcc_lightning.exact.mixtures import Mixtures
from vcc_lightning.exact.sampled import best_response, log_teacher
from vcc_lightning.objective import Objective

# Imitating a harder teacher drives the logits so far apart that the objective's gradient vanishes.
SMALLEST_EPSILON = 0.05
_RESPONSE_ENTRIES = 1_000_000
_CHUNK = 10_000


class Guide(nn.Module):
    """The best response to the learner and the objective as the warm start left them, in the agents' units."""

    mean: Tensor
    spread: Tensor
    log_weights: Tensor
    log_data_prior: Tensor
    potentials: Tensor
    data_marginal: Tensor

    def __init__(self, problem: GaussianProblem, dimension: int) -> None:
        super().__init__()
        self.solved_for = replace(problem.objective)
        size, count = len(problem.log_data_prior), problem.gaussian_count
        spread = (count, dimension, dimension) if has_correlations(problem.covariance) else (count, dimension)
        vectors = dict.fromkeys(("log_data_prior", "potentials", "data_marginal"), (size,))
        for name, shape in {"mean": (count, dimension), "spread": spread, **vectors}.items():
            self.register_buffer(name, torch.zeros(shape, dtype=torch.float64))
        # The checkpoints of Gaussian learners have no such entry.
        weights = torch.zeros(size, problem.components, dtype=torch.float64)
        self.register_buffer("log_weights", weights, persistent=problem.components > 1)

    @property
    def epsilon(self) -> float:
        return max(self.solved_for.epsilon, SMALLEST_EPSILON)

    def answer(self, learner: Mixtures, log_data_prior: Tensor, points: Tensor, objective: Objective) -> None:
        """Become the best response to `learner`, and measure f_T on `points`, a large sample of ν."""
        self.solved_for = replace(objective)
        matrices = learner.components.covariance_matrix
        self.mean.copy_(learner.components.mean)
        self.spread.copy_(matrices if self.spread.ndim == 3 else matrices.diagonal(dim1=1, dim2=2))
        self.log_weights.copy_(learner.log_weights)
        self.log_data_prior.copy_(log_data_prior)
        cost = self._cost(points[: _RESPONSE_ENTRIES // len(log_data_prior)])
        self.potentials.copy_(
            best_response(cost, self.log_data_prior, epsilon=self.epsilon, delta=objective.delta).potentials
        )
        self.data_marginal.copy_(
            torch.stack([self(chunk).sum(1) for chunk in points.split(_CHUNK)]).sum(0) / len(points)
        )

    def forward(self, points: Tensor) -> Tensor:
        """q(d|h), [K, N]."""
        return log_teacher(self._cost(points), self.potentials, self.log_data_prior, self.epsilon).exp()

    def steadied(self, data_marginal: Tensor, guides_marginal: Tensor) -> Tensor:
        """The trained teacher's f_T on a batch, less the sampling error that the guide's shows on the same batch.

        That error adds δ (K - 1) / (2 · batch size) to the loss, which a teacher can shed only by saying
        less. The guide's own f_T is known, so it serves as a control variate.
        """
        error = (guides_marginal - self.data_marginal).to(data_marginal)
        # A rare datum's share must stay positive.
        return torch.maximum(data_marginal - error, data_marginal / 10)

    def _cost(self, points: Tensor) -> Tensor:
        return Mixtures(Gaussians(self.mean, self.spread), self.log_weights).cost(points.to(self.mean))
