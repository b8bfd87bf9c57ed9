"""The objective that both agents minimise, for exact and neural code alike.

    loss = E[-log p(h|d)] + ε KL(P_T | μ⊗ν) + δ KL(f_T | μ)
            distortion          rate             marginal_kl

Matrices hold data in rows and hypotheses in columns, [..., K, N]; leading dimensions are a batch.
"""

import math
import operator
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from vcc_lightning.errors import InputError, require_at_most, require_non_negative

# At δ = ∞, a marginal KL under this is the rounding of f_T = μ.
_MET_CONSTRAINT = 1e-10
# f_T(d) and μ(d) count as equal if their logs are this close.
_SAME_SHARE = 1e-11
# Beyond this, ε times the rounding of the rate shows in the loss.
LARGEST_EPSILON = 1e9
# For training, where a larger one would overflow a gradient in float32.
_LARGEST_DELTA = 1e15
_SMALLEST = 1e-300


class Expectations(NamedTuple):
    """The parts of the objective that are linear in ν, and so may be averaged over batches of hypotheses."""

    distortion: Tensor  # [...]
    rate: Tensor  # [...]
    data_marginal: Tensor  # f_T [..., K], or where data are drawn, the mean from which its KL follows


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


@dataclass
class Objective:
    """The ε and δ of a model in training. The model's parts share this object, so a change reaches all at once."""

    epsilon: float = 1.0
    delta: float = 0.0

    def __setattr__(self, name: str, value: float) -> None:
        if name == "delta" and value == math.inf:
            raise InputError("model.delta must be finite for training: try a large one, such as 100")
        require_non_negative(f"model.{name}", value)
        require_at_most(f"model.{name}", value, LARGEST_EPSILON if name == "epsilon" else _LARGEST_DELTA)
        super().__setattr__(name, float(value))

    def __call__(
        self, log_teacher: Tensor, log_learner: Tensor, log_data_prior: Tensor, hypothesis_prior: Tensor | None = None
    ) -> Terms:
        """The terms for log q(d|h) and log p(h|d), both [..., K, N], under log μ [..., K] and ν [..., N]."""
        parts = expectations(log_teacher, log_learner, log_data_prior, hypothesis_prior)
        return self.terms(parts.distortion, parts.rate, kl_of_marginal(parts.data_marginal, log_data_prior))

    def terms(self, distortion: Tensor, rate: Tensor, marginal_kl: Tensor) -> Terms:
        """The loss with its terms."""
        return weighted_terms(distortion, rate, marginal_kl, self.epsilon, self.delta)

    def loss(self, distortion: Any, rate: Any, marginal_kl: Any) -> Tensor:
        return self.terms(distortion, rate, marginal_kl).loss

    def as_dict(self) -> dict[str, float]:
        """ε and δ as they are now, under the names that the exact solver takes."""
        return {"epsilon": self.epsilon, "delta": self.delta}


def compute_terms(
    log_teacher: Tensor,
    log_learner: Tensor,
    log_data_prior: Tensor,
    *,
    epsilon: float | Tensor,
    delta: float | Tensor,
    hypothesis_prior: Tensor | None = None,
) -> Terms:
    """The terms for log q(d|h) and log p(h|d), both [..., K, N], under log μ [..., K] and ν [..., N].

    Without `hypothesis_prior` the columns are a sample of ν and weigh the same. ε and δ may be tensors [...].
    """
    parts = expectations(log_teacher, log_learner, log_data_prior, hypothesis_prior)
    return terms_from_expectations(parts, log_data_prior, epsilon=epsilon, delta=delta)


def expectations(
    log_teacher: Tensor, log_learner: Tensor, log_data_prior: Tensor, hypothesis_prior: Tensor | None = None
) -> Expectations:
    """The distortion, the rate and f_T. The arguments are those of `compute_terms`."""
    weights = 1 / log_teacher.shape[-1] if hypothesis_prior is None else hypothesis_prior.unsqueeze(-2)
    plan = log_teacher.exp() * weights
    return expectations_of_entries(plan, log_teacher - log_data_prior.unsqueeze(-1), log_learner, plan.sum(-1))


def expectations_of_entries(plan: Tensor, log_ratio: Tensor, log_learner: Tensor, marginal: Tensor) -> Expectations:
    """The distortion, the rate and f_T, from f_T and the entries of P_T, log(q/μ) and log p where P_T > 0."""
    return Expectations(-_expected(plan, log_learner), _expected(plan, log_ratio), marginal)


def expectations_of_plan(
    plan: Tensor, data_marginal: Tensor, log_data_prior: Tensor, log_hypothesis_prior: Tensor, distortion: Tensor | None
) -> Expectations:
    """The distortion, the rate and f_T, from the teacher's plan P_T [..., K, N] and f_T [..., K], in one pass.

    Without a `distortion`, the learner is taken to be the best one, and f_T must then have no zero.
    """
    own = frobenius_inner(plan, plan.clamp_min(_SMALLEST).log_())
    if distortion is None:
        distortion = (data_marginal * data_marginal.log()).sum(-1) - own
    rate = own + entropy(log_hypothesis_prior) - (data_marginal * log_data_prior).sum(-1)
    return Expectations(distortion, rate, data_marginal)


def terms_from_expectations(
    parts: Expectations, log_data_prior: Tensor, *, epsilon: float | Tensor, delta: float | Tensor
) -> Terms:
    """Add the marginal KL, and weigh the terms. The KL is not linear in f_T, so average `parts` before this."""
    marginal_kl = kl_of_marginal(parts.data_marginal, log_data_prior)
    return weighted_terms(parts.distortion, parts.rate, marginal_kl, epsilon, delta)


def weighted_terms(
    distortion: Tensor, rate: Tensor, marginal_kl: Tensor, epsilon: Any, delta: Any, *, are_finite: bool = False
) -> Terms:
    """distortion + ε · rate + δ · marginal_kl, with its terms. If all `are_finite`, plain products are quicker."""
    times = operator.mul if are_finite else _weighted
    return Terms(
        distortion + times(epsilon, rate) + times(delta, marginal_kl), distortion, rate, rate - marginal_kl, marginal_kl
    )


def entropy(log_prior: Tensor) -> Tensor:
    """H(ν) from log ν [..., N], for finitely many hypotheses."""
    return -(log_prior.exp() * log_prior.masked_fill(log_prior.isneginf(), 0)).sum(-1)


def plan_gap(teacher_plan: Tensor, learner_plan: Tensor) -> Tensor:
    """‖P_T - P_L‖₁, for finitely many hypotheses."""
    return torch.linalg.vector_norm(teacher_plan - learner_plan, 1, (-2, -1))


def success(teacher_plan: Tensor, learner: Tensor) -> Tensor:
    """The chance that the learner recovers the hypothesis, for finitely many."""
    return frobenius_inner(teacher_plan, learner)


def frobenius_inner(left: Tensor, right: Tensor) -> Tensor:
    """Σ left · right over the last two dimensions. Contiguous float64 tensors need no temporary matrix."""
    if left.shape == right.shape and left.dtype == torch.float64 and left.is_contiguous() and right.is_contiguous():
        return (left.flatten(-2).unsqueeze(-2) @ right.flatten(-2).unsqueeze(-2).mT)[..., 0, 0]
    return (left * right).sum((-2, -1))


def _expected(plan: Tensor, logs: Tensor) -> Tensor:
    """Σ plan · logs, where 0 · ∞ is 0. A mask is slow, so the CPU first tries without. A GPU would wait to see."""
    if plan.is_cpu and math.isfinite((total := frobenius_inner(plan, logs)).detach().sum()):
        return total
    # Masking before the product keeps 0 · ∞ out of the gradient as well as the value.
    return (plan * logs.masked_fill(plan == 0, 0)).sum((-2, -1))


def kl_of_marginal(marginal: Tensor, log_prior: Tensor) -> Tensor:
    """KL(f | μ) as Σ f log(f/μ) - (f - μ), in which rounding enters squared: a large δ would magnify it."""
    unused, prior = marginal == 0, log_prior.exp()
    log_ratio = (marginal.masked_fill(unused, 1).log() - log_prior).masked_fill(unused, 0)
    near = (log_ratio.abs() < 1) & ~unused
    surplus = torch.where(near, prior * log_ratio.masked_fill(~near, 0).expm1(), marginal - prior)
    return (marginal * log_ratio - surplus).masked_fill(near & (log_ratio.abs() < _SAME_SHARE), 0).sum(-1)


def _weighted(weight: float | Tensor, term: Tensor) -> Tensor | float:
    """`weight` times a term. A term of weight 0 is absent even if infinite, and a term of weight ∞ is a constraint."""
    if not isinstance(weight, Tensor):
        return weight * term if weight else 0.0
    constraint = weight.isinf()
    product = weight.masked_fill(constraint, 0) * term.masked_fill(term.isinf() & (constraint | (weight == 0)), 0)
    return product.masked_fill(constraint & (term > _MET_CONSTRAINT), torch.inf)
