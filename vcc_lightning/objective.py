"""The objective that both agents minimise, for exact and neural code alike.

    loss = E[-log p(h|d)] + ε KL(P_T | μ⊗ν) + δ KL(f_T | μ)
            distortion          rate             marginal_kl

Matrices hold data in rows and hypotheses in columns, [..., K, N]; leading dimensions are a batch.
"""

from typing import NamedTuple

from torch import Tensor


class Expectations(NamedTuple):
    """The parts that are linear in ν, and so may be averaged over batches of hypotheses."""

    distortion: Tensor  # [...]
    rate: Tensor  # [...]
    data_marginal: Tensor  # f_T, [..., K]


class Terms(NamedTuple):
    """The loss and its terms in nats, each [...]."""

    loss: Tensor
    distortion: Tensor
    rate: Tensor
    mutual_information: Tensor
    marginal_kl: Tensor

    def cc(self, hypothesis_entropy: Tensor) -> Tensor:
        """cc = loss - H(ν), by the paper's Theorem 2.6."""
        return self.loss - hypothesis_entropy


def objective(
    log_teacher: Tensor,
    log_learner: Tensor,
    log_data_prior: Tensor,
    *,
    epsilon: float,
    delta: float,
    hypothesis_prior: Tensor | None = None,
) -> Terms:
    """Score log q(d|h) and log p(h|d), both [..., K, N], under log μ [..., K] and ν [..., N].

    Without `hypothesis_prior` the columns are a sample of ν and weigh the same.
    """
    parts = expectations(log_teacher, log_learner, log_data_prior, hypothesis_prior)
    return combine(parts, log_data_prior, epsilon=epsilon, delta=delta)


def expectations(
    log_teacher: Tensor, log_learner: Tensor, log_data_prior: Tensor, hypothesis_prior: Tensor | None = None
) -> Expectations:
    weights = 1 / log_teacher.shape[-1] if hypothesis_prior is None else hypothesis_prior.unsqueeze(-2)
    plan = log_teacher.exp() * weights
    # Masking before the product keeps 0 · ∞ out of the gradient as well as the value.
    empty = plan == 0
    log_ratio = log_teacher - log_data_prior.unsqueeze(-1)
    return Expectations(
        distortion=-(plan * log_learner.masked_fill(empty, 0)).sum((-2, -1)),
        rate=(plan * log_ratio.masked_fill(empty, 0)).sum((-2, -1)),
        data_marginal=plan.sum(-1),
    )


def combine(parts: Expectations, log_data_prior: Tensor, *, epsilon: float, delta: float) -> Terms:
    """Finish the objective. The KL is not linear in f_T, so average `parts` before this, never after."""
    distortion, rate, marginal = parts
    unused = marginal == 0
    log_ratio = marginal.masked_fill(unused, 1).log() - log_data_prior
    marginal_kl = (marginal * log_ratio.masked_fill(unused, 0)).sum(-1)
    loss = distortion
    # A term of weight 0 is absent, even where it is infinite.
    if epsilon:
        loss = loss + epsilon * rate
    if delta:
        loss = loss + delta * marginal_kl
    return Terms(loss, distortion, rate, rate - marginal_kl, marginal_kl)
