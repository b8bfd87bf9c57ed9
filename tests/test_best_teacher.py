import math

import ot
import pytest
import torch
from helpers import normal
from hypothesis import given
from hypothesis import strategies as st

from vcc_lightning.exact import teacher
from vcc_lightning.exact.teacher import best_response
from vcc_lightning.objective import objective

LEARNER = torch.tensor([[0.6, 0.3, 0.1], [0.2, 0.5, 0.3], [0.3, 0.3, 0.4]], dtype=torch.float64)
MU = torch.tensor([0.5, 0.3, 0.2], dtype=torch.float64)
NU = MU.flip(0)


def solve(cost, mu, nu, **weights):
    response = best_response(cost, mu.log(), hypothesis_prior=nu, **weights)
    assert response.converged
    log_teacher = response.log_teacher(cost)
    return log_teacher.exp() * nu, objective(log_teacher, -cost, mu.log(), hypothesis_prior=nu, **weights).loss.item()


@pytest.mark.parametrize(
    ("epsilon", "delta", "loss"),
    [(0.5, 0, 1.140358062805823), (0.5, 2, 1.1879424904774458), (0.1, 1000, 1.0739285579243103)],
)
def test_losses_known_to_sixty_digits(epsilon, delta, loss):
    assert solve(-LEARNER.log(), MU, NU, epsilon=epsilon, delta=delta)[1] == pytest.approx(loss, abs=1e-10)


@pytest.mark.filterwarnings("ignore:If reg_type")
@given(st.integers(0, 10**6), st.floats(0.5, 3), st.floats(0.1, 5))
def test_semi_relaxed_transport_in_pot(seed, epsilon, delta):
    cost, mu, nu = normal(4, 7, seed=seed), normal(4, seed=seed + 1).softmax(0), normal(7, seed=seed + 2).softmax(0)
    peer = ot.unbalanced.sinkhorn_unbalanced(mu, nu, cost, epsilon, (delta, math.inf), stopThr=1e-14, numItermax=10**4)
    assert (solve(cost, mu, nu, epsilon=epsilon, delta=delta)[0] - peer).abs().sum() < 1e-8


@given(st.integers(0, 10**6), st.floats(-3, 1), st.floats(-4, 6), st.floats(-1, 3))
def test_a_known_optimum_is_recovered(seed, log_epsilon, log_delta, log_scale):
    """Any potentials are optimal for the μ and costs that are built from them here."""
    epsilon, delta = 10**log_epsilon, 10**log_delta
    nu = torch.full((30,), 1 / 30, dtype=torch.float64)
    logits = normal(5, 30, seed=seed) * 10**log_scale
    logits[:, :5] = 10 * torch.eye(5)
    log_teacher = logits.log_softmax(0)
    marginal = log_teacher.exp() @ nu
    mu = (marginal.log() + normal(5, seed=seed + 1) / max(1, delta)).softmax(0)
    cost = (delta * (mu / marginal).log())[:, None] - epsilon * (log_teacher - mu.log()[:, None])
    assert (solve(cost, mu, nu, epsilon=epsilon, delta=delta)[0] - log_teacher.exp() * nu).abs().sum() < 1e-6


def test_the_hard_teacher_shares_ties_in_proportion_to_the_prior():
    cost = torch.tensor([[1.0, 2, 0], [1, 0, 0], [3, 1, 0]], dtype=torch.float64)
    expected = torch.tensor([[5 / 8, 0, 0.5], [3 / 8, 1, 0.3], [0, 0, 0.2]], dtype=torch.float64)
    torch.testing.assert_close(solve(cost, MU, NU, epsilon=0, delta=0)[0], expected * NU)


def test_epsilon_zero_with_a_large_delta_nears_unregularised_transport():
    cost = -LEARNER.log()
    assert solve(cost, MU, NU, epsilon=0, delta=1e5)[1] == pytest.approx(float(ot.emd2(MU, NU, cost)), abs=1e-4)


def test_an_unfinished_solve_says_so(monkeypatch):
    monkeypatch.setattr(teacher, "_MAX_STEPS", 1)
    assert not best_response(-LEARNER.log(), MU.log(), epsilon=0.01, delta=100).converged
