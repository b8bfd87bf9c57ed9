"""The best response to the learner that a start has found, for the teacher to imitate and to be corrected by."""

import torch
from torch import Tensor, nn

from vcc_lightning._utils.float64 import KeepsFloat64
from vcc_lightning.channels.base import Channel
from vcc_lightning.channels.estimates import LogProbs
from vcc_lightning.channels.symbols import Symbols
from vcc_lightning.classical.gaussians import Gaussians, Mixtures, has_correlations
from vcc_lightning.exact.best_response import sampled_best_teacher
from vcc_lightning.objective import Objective

# Imitating a harder teacher drives the logits so far apart that the objective's gradient vanishes.
SMALLEST_EPSILON = 0.05
_DISASTROUS_NATS = 1_000.0
_RESPONSE_ENTRIES, _CHUNK = 1_000_000, 10_000


class ExactTeacher(nn.Module, KeepsFloat64):
    """q(d|h) ∝ μ(d) exp((potential(d) + log p(h|d)) / ε), for the channel's own learner while that rests."""

    log_data_prior: Tensor
    potentials: Tensor
    epsilon: Tensor

    def __init__(self, channel: Symbols) -> None:
        super().__init__()
        self._add_buffers(log_data_prior=(channel.size,), potentials=(channel.size,), epsilon=())

    def fit(self, channel: Symbols, hypotheses: Tensor, objective: Objective) -> None:
        """Solve for the potentials on `hypotheses` [N, D], which are a sample of ν."""
        epsilon = max(objective.epsilon, SMALLEST_EPSILON)
        cost = self._cost(channel, hypotheses[: _RESPONSE_ENTRIES // channel.size])
        self.epsilon.fill_(epsilon)
        self.log_data_prior.copy_(channel.log_data_prior.detach())
        self.potentials.copy_(
            sampled_best_teacher(cost, self.log_data_prior, epsilon=epsilon, delta=objective.delta).potentials
        )

    def forward(self, channel: Channel, hypotheses: Tensor) -> Tensor:
        """q(d|h) [K, N] for `hypotheses` [N, D]."""
        gains = (self.potentials.unsqueeze(1) - self._cost(channel, hypotheses)) / self.epsilon
        return (gains + self.log_data_prior.unsqueeze(1)).softmax(0)

    @torch.no_grad()
    def _cost(self, channel: Channel, hypotheses: Tensor) -> Tensor:
        return -channel.log_learner(hypotheses).to(self.potentials.device).double()

    def _add_buffers(self, **shapes: tuple[int, ...]) -> None:
        for name, shape in shapes.items():
            self.register_buffer(name, torch.zeros(shape, dtype=torch.float64))


class GaussianTeacher(ExactTeacher):
    """The best response to the Gaussians that the start found. Its f_T is known, whatever the learner does later."""

    mean: Tensor
    spread: Tensor
    log_weights: Tensor
    data_marginal: Tensor

    def __init__(self, channel: Symbols) -> None:
        super().__init__(channel)
        problem = channel.gaussian_problem(Objective())
        mean = problem.gaussian_count, channel.dimension
        spread = (*mean, channel.dimension) if has_correlations(problem.covariance) else mean
        self._add_buffers(
            mean=mean, spread=spread, log_weights=(channel.size, problem.components), data_marginal=(channel.size,)
        )

    @property
    def is_diagonal(self) -> bool:
        """Whether each datum has one Gaussian, without correlations."""
        return self.spread.ndim == 2 and self.log_weights.shape[1] == 1

    def fit(self, channel: Symbols, hypotheses: Tensor, objective: Objective) -> None:
        # A narrow learner misses the Gaussians that it was given, so these are the learner's own.
        learner = channel.mixtures()
        matrices = learner.components.covariance_matrix
        self.mean.copy_(learner.components.mean)
        self.spread.copy_(matrices if self.spread.ndim == 3 else matrices.diagonal(dim1=1, dim2=2))
        self.log_weights.copy_(learner.log_weights)
        super().fit(channel, hypotheses, objective)
        self.data_marginal.copy_(
            torch.stack([self(channel, part).sum(1) for part in hypotheses.split(_CHUNK)]).sum(0) / len(hypotheses)
        )

    def quadratic(self, channel: Channel) -> tuple[Tensor, Tensor, Tensor]:
        """The arguments of `MLPTeacher.start_from` that give this teacher, in the units of the channel's teacher."""
        offset = self.log_data_prior + (self.potentials - self.spread.log().sum(1) / 2) / self.epsilon
        learners, teachers = channel.standardizer, channel.teacher_standardizer
        deviation = (self.epsilon * self.spread).sqrt() * learners.scale / teachers.scale
        return offset - offset.max(), teachers(learners.centre + learners.scale * self.mean), deviation

    def control_variate(self, data_marginal: Tensor, exact_marginal: Tensor) -> Tensor:
        """The network's f_T on a batch, less the sampling error that this teacher's f_T shows on the same batch.

        That error adds δ (K - 1) / (2 · batch size) to the loss, which a teacher could shed only by saying less.
        """
        error = (exact_marginal - self.data_marginal).to(data_marginal)
        # A rare datum's share must stay positive.
        return torch.maximum(data_marginal - error, data_marginal / 10)

    def saturation_penalty(self, estimates: LogProbs) -> Tensor:
        """A penalty, usually 0, that frees a teacher whose softmax has saturated on a wrong datum for an outlier."""
        log_learner = estimates.log_learner.detach()
        highest, best = log_learner.max(0, keepdim=True)
        is_lost = highest - (estimates.log_teacher.detach().exp() * log_learner).sum(0) > _DISASTROUS_NATS
        return -estimates.log_teacher.gather(0, best).masked_fill(~is_lost, 0).mean()

    def _cost(self, channel: Channel, hypotheses: Tensor) -> Tensor:
        return Mixtures(Gaussians(self.mean, self.spread), self.log_weights).cost(
            channel.standardizer(hypotheses).to(self.mean)
        )
