"""The exact teacher that the fast recipe leans on."""

import torch
from torch import Tensor, nn

from vcc_lightning.exact.em import GaussianProblem
from vcc_lightning.exact.gaussians import Gaussians, has_correlations
from vcc_lightning.exact.sampled import best_response, log_teacher

# Imitating a harder teacher drives the logits so far apart that the objective's gradient vanishes.
_SMALLEST_EPSILON = 0.05
_RESPONSE_ENTRIES = 1_000_000
_CHUNK = 10_000


class Guide(nn.Module):
    """The best response to the learner as the warm start left it. It works in the agents' units."""

    mean: Tensor
    spread: Tensor
    log_data_prior: Tensor
    potentials: Tensor
    data_marginal: Tensor

    def __init__(self, problem: GaussianProblem, dimension: int) -> None:
        super().__init__()
        self.epsilon, self.delta = max(problem.epsilon, _SMALLEST_EPSILON), problem.delta
        size = len(problem.log_data_prior)
        spread = (size, dimension, dimension) if has_correlations(problem.covariance) else (size, dimension)
        vectors = dict.fromkeys(("log_data_prior", "potentials", "data_marginal"), (size,))
        for name, shape in {"mean": (size, dimension), "spread": spread, **vectors}.items():
            self.register_buffer(name, torch.zeros(shape, dtype=torch.float64))

    def answer(self, learner: Gaussians, log_data_prior: Tensor, points: Tensor) -> None:
        """Become the best response to `learner`, and measure f_T on `points`, a large sample of ν."""
        self.mean.copy_(learner.mean)
        wide = self.spread.ndim == 3
        self.spread.copy_(learner.covariance_matrix if wide else learner.covariance_matrix.diagonal(dim1=1, dim2=2))
        self.log_data_prior.copy_(log_data_prior)
        cost = self._cost(points[: _RESPONSE_ENTRIES // len(log_data_prior)])
        self.potentials.copy_(
            best_response(cost, self.log_data_prior, epsilon=self.epsilon, delta=self.delta).potentials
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
        return Gaussians(self.mean, self.spread).cost(points.to(self.mean))
