import math

import numpy as np
import pytest
import torch
from helpers import normal
from hypothesis import given
from hypothesis import strategies as st
from scipy.special import rel_entr
from scipy.stats import entropy

from vcc_lightning.channels.estimates import LogProbs
from vcc_lightning.metrics import ObjectiveMetric
from vcc_lightning.objective import Objective, compute_terms


@given(st.integers(0, 10**6), st.integers(1, 6), st.integers(1, 6), st.floats(0, 5), st.floats(0, 50), st.booleans())
def test_the_loss_is_cc_plus_the_entropy_of_the_hypotheses(seed, size, count, epsilon, delta, with_zeros):
    rng = np.random.default_rng(seed)
    allowed = (rng.random((size, count)) < (0.6 if with_zeros else 1)).astype(float)
    allowed[0, :] = allowed[:, 0] = 1
    q, p = rng.random((2, size, count)) * allowed
    q, p = q / q.sum(0), p / p.sum(1, keepdims=True)
    mu, nu = rng.dirichlet(np.ones(size)), rng.dirichlet(np.ones(count))
    teacher_plan, learner_plan = q * nu, p * mu[:, None]
    marginal = teacher_plan.sum(1)
    cc = (
        rel_entr(teacher_plan, learner_plan).sum()
        + (epsilon - 1) * rel_entr(teacher_plan, np.outer(mu, nu)).sum()
        + delta * rel_entr(marginal, mu).sum()
    )

    logs = (torch.tensor(table).log() for table in (q, p, mu))
    terms = compute_terms(*logs, epsilon=epsilon, delta=delta, hypothesis_prior=torch.tensor(nu))

    assert terms.loss.item() == pytest.approx(cc + entropy(nu), abs=1e-11)
    assert terms.cc(entropy(nu)).item() == pytest.approx(cc, abs=1e-11)
    information = rel_entr(teacher_plan, np.outer(marginal, nu)).sum()
    assert terms.mutual_information.item() == pytest.approx(information, abs=1e-12)


def test_a_perfect_code_with_an_unused_datum_has_its_closed_form():
    identity = torch.tensor([[1.0, 0], [0, 1], [0, 0]], dtype=torch.float64)
    prior = torch.full((3,), 1 / 3, dtype=torch.float64)
    terms = compute_terms(identity.log(), identity.log(), prior.log(), epsilon=2, delta=3)
    expected = (2 * math.log(3) + 3 * math.log(1.5), 0, math.log(3), math.log(2), math.log(1.5))
    assert [term.item() for term in terms] == pytest.approx(expected)


def test_a_term_of_weight_zero_is_absent_even_when_infinite():
    half = torch.full((2, 2), 0.5).log()
    terms = compute_terms(half, half, torch.tensor([1.0, 0]).log(), epsilon=0, delta=0)
    assert terms.rate.isinf() and terms.loss.item() == pytest.approx(math.log(2))


def test_gradients_match_finite_differences_with_zeros():
    ruled_out = torch.tensor([[False, True, False], [False, False, False], [True, True, True]])

    def loss(teacher, learner, prior):
        log_teacher = teacher.masked_fill(ruled_out, -torch.inf).log_softmax(0)
        log_learner = learner.masked_fill(ruled_out, -torch.inf)
        return compute_terms(log_teacher, log_learner, prior.log_softmax(0), epsilon=0.7, delta=2).loss

    inputs = [normal(3, 3, seed=1), normal(3, 3, seed=2), normal(3, seed=3)]
    assert torch.autograd.gradcheck(loss, [tensor.requires_grad_() for tensor in inputs])


def test_a_saturated_softmax_has_finite_gradients():
    logits = torch.tensor([[0.0, 0.0], [-1e4, -95.0]], requires_grad=True)
    compute_terms(
        logits.log_softmax(0), -torch.ones(2, 2), torch.zeros(2).log_softmax(0), epsilon=1, delta=1
    ).loss.backward()
    assert logits.grad.isfinite().all()


def test_a_batch_equals_its_members():
    tables = normal(4, 3, 5).log_softmax(1), normal(4, 3, 5, seed=1), normal(4, 3, seed=2).log_softmax(1)
    alone = [compute_terms(*member, epsilon=0.5, delta=2).loss for member in zip(*tables, strict=True)]
    torch.testing.assert_close(compute_terms(*tables, epsilon=0.5, delta=2).loss, torch.stack(alone))


def test_the_metric_takes_the_kl_of_the_accumulated_marginal():
    """Each batch uses one datum alone, and together they match μ."""
    prior = torch.tensor([0.25, 0.75]).log()
    metric = ObjectiveMetric(Objective(1, 10))
    for datum, count in ((0, 1), (1, 3)):
        teacher = torch.eye(2)[datum, :, None].expand(2, count)
        metric.update(LogProbs(teacher.log(), torch.full((2, count), -2.0), prior), count, torch.full((count,), -1.0))
    values = metric.compute()
    assert values["marginal_kl"].item() == pytest.approx(0, abs=1e-12)
    assert values["cc"].item() == pytest.approx(2 + entropy([0.25, 0.75]) - 1)


def test_the_metric_has_no_cc_without_a_density_and_keeps_nan():
    metric = ObjectiveMetric(Objective(1, 0))
    metric.update(LogProbs(torch.zeros(1, 2), torch.tensor([[0, torch.nan]]), torch.zeros(1)), 2)
    assert "cc" not in metric.compute() and metric.compute()["loss"].isnan()
