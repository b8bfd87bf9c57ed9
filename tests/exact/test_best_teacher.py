import math

import numpy as np
import ot
import pytest
import torch
from helpers import cases, l1, normal, random_game
from hypothesis import given
from hypothesis import strategies as st

import vcc_lightning as vcc
from vcc_lightning.exact.best_response import sampled_best_teacher

pytestmark = pytest.mark.filterwarnings("error::vcc_lightning.errors.ResultWarning", "ignore:If reg_type")
CASES = cases("teacher_step")
COST = np.array(CASES["control"]["cost"])
PRIORS = {key: np.array(CASES["control"][key]) for key in ("data_prior", "hypothesis_prior")}
MU, NU = PRIORS.values()
seeds = st.integers(0, 10**6)


def solve_case(case, dtype=np.float64):
    settings = {key: np.array(case[key], dtype) for key in ("epsilon", "delta", *PRIORS)}
    return vcc.best_teacher(np.array(case["cost"], dtype), **settings)


@pytest.mark.parametrize("name", [name for name, case in CASES.items() if "loss" in case])
def test_it_matches_answers_known_to_sixty_digits(name):
    case = CASES[name]
    result, single = solve_case(case), solve_case(case, np.float32)
    assert result.converged and l1(result.teacher_plan, case["teacher_plan"]) < 1e-12
    assert result.loss == pytest.approx(case["loss"], abs=1e-12)
    assert single.teacher_plan.dtype == np.float32 and l1(single.teacher_plan, case["teacher_plan"]) < 1e-6


def test_an_infeasible_constraint_is_refused_by_name():
    with pytest.raises(ValueError, match=r"infeasible.*hypotheses 1, 2 \(prior 0.667\).*only with the datum 2 \(prior"):
        solve_case(CASES["infeasible_support"])
    with pytest.raises(ValueError, match="leaves the datum 1 underused"):
        vcc.best_teacher([[0, 1], [math.inf, math.inf]], delta=math.inf)
    with pytest.raises(ValueError, match="the cost of the hypothesis 1 is inf for every datum"):
        vcc.best_teacher([[0, math.inf], [1, 0]], data_prior=[1, 0])


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_priors_that_match_but_for_rounding_are_feasible(dtype):
    priors = {"data_prior": np.array([0.1, 0.2, 0.7], dtype), "hypothesis_prior": np.array([0.3, 0.7], dtype)}
    result = vcc.best_teacher([[0, math.inf], [0, math.inf], [math.inf, 0]], delta=math.inf, **priors)
    assert l1(result.teacher_plan, [[0.1, 0], [0.2, 0], [0, 0.7]]) < np.finfo(dtype).eps * 2
    assert math.isfinite(result.loss)


@given(seeds, st.integers(1, 8), st.integers(1, 8), st.floats(0.5, 3), st.floats(0.1, 5))
def test_it_matches_pots_balanced_and_semi_relaxed_transport(seed, data, hypotheses, epsilon, delta):
    weights, priors = random_game(seed, data, hypotheses)
    cost, stop = -np.log(weights), {"stopThr": 1e-14, "numItermax": 10**4}
    peers = {
        math.inf: ot.sinkhorn(*priors.values(), cost, epsilon, **stop),
        delta: ot.unbalanced.sinkhorn_unbalanced(*priors.values(), cost, epsilon, (delta, math.inf), **stop),
    }
    for weight, peer in peers.items():
        assert l1(vcc.best_teacher(cost, epsilon=epsilon, delta=weight, **priors).teacher_plan, peer) < 1e-9


def test_the_plan_nears_the_transport_plan_as_delta_grows():
    deltas = 10.0 ** np.arange(1, 7)
    transport = ot.sinkhorn(MU, NU, COST, 0.5, stopThr=1e-15)
    distances = np.abs(vcc.best_teacher(COST, epsilon=0.5, delta=deltas, **PRIORS).teacher_plan - transport).sum((1, 2))
    assert np.diff(np.log10(distances)) == pytest.approx(-1, abs=0.03)
    assert distances[-1] * 10 == pytest.approx(distances[-2], rel=1e-4)


@pytest.mark.parametrize("delta", [1e10, 1e14, 1e20, 1e300])
def test_a_huge_delta_keeps_the_digits_of_the_loss_and_of_a_bottleneck(delta):
    loss = vcc.best_teacher(COST, epsilon=0.5, delta=[delta, math.inf], **PRIORS).loss
    assert loss[0] == pytest.approx(loss[1], abs=1e-9)
    result = solve_case(CASES["infeasible_support"] | {"delta": delta, "epsilon": 0.01})
    assert l1(result.teacher_plan, np.array([[1, 0, 0], [1, 0, 0], [0, 2, 2]]) / 6) < 1e-12


@given(seeds, st.floats(-4, 1), st.floats(-4, 9), st.floats(-1, 3), st.booleans(), st.sampled_from([5, 40]))
def test_a_known_optimum_is_recovered(seed, log_epsilon, log_delta, log_scale, with_zeros, data):
    """Any potentials are optimal for the μ and costs that are built from them here."""
    epsilon, delta = 10**log_epsilon, 10**log_delta
    logits = normal(data, 60, seed=seed) * 10**log_scale
    if with_zeros:
        logits[1:][normal(data - 1, 60, seed=seed + 2) > 0] = -torch.inf
    logits[:, :data] = 10 * torch.eye(data)
    log_teacher = logits.log_softmax(0)
    marginal = log_teacher.exp().mean(1)
    mu = (marginal.log() + normal(data, seed=seed + 1) / max(1, delta)).softmax(0)
    cost = (delta * (mu / marginal).log())[:, None] - epsilon * (log_teacher - mu.log()[:, None])
    result = vcc.best_teacher(cost, epsilon=epsilon, delta=delta, data_prior=mu)
    assert l1(result.teacher_plan, log_teacher.exp() / 60) < 1e-9


@pytest.mark.parametrize("kind", ["uniform priors", "skewed priors", "tied costs", "zeros", "huge costs"])
@pytest.mark.parametrize("shape", [(3, 3), (12, 5), (6, 20)])
def test_hard_problems_meet_their_marginals(kind, shape):
    rng, count = np.random.default_rng(0), 60
    cost = rng.random((count, *shape))
    skew = {"uniform priors": 0, "tied costs": 0, "skewed priors": 15}.get(kind, 1)
    mu, nu = (np.exp(skew * rng.normal(size=(count, side))) for side in shape)
    epsilon, delta = 10 ** rng.uniform(-6, 1, count), 10 ** rng.uniform(-4, 11, count)
    if kind == "tied costs":
        cost = np.floor(3 * cost)
    if kind in ("zeros", "huge costs"):
        cost[:, 1:][rng.random(cost[:, 1:].shape) < 0.5] = math.inf if kind == "zeros" else 1e6
    if kind != "zeros":
        delta[::2] = math.inf
    result = vcc.best_teacher(cost, epsilon=epsilon, delta=delta, data_prior=mu, hypothesis_prior=nu)
    assert result.converged.all() and np.isfinite(result.loss).all()
    assert np.abs(result.teacher_plan.sum(2) - mu / mu.sum(1, keepdims=True))[np.isinf(delta)].max(initial=0) < 1e-11
    assert np.abs(result.teacher_plan.sum(1) - nu / nu.sum(1, keepdims=True)).max() < 1e-14


@pytest.mark.parametrize("epsilon", [1e-6, 1e-10])
def test_a_tiny_epsilon_gives_unregularised_transport(epsilon):
    weights, priors = random_game(0, 15, 25)
    plan = vcc.best_teacher(weights, epsilon=epsilon, delta=math.inf, **priors).teacher_plan
    assert l1(plan, ot.emd(*priors.values(), weights)) < 1e-10


def test_the_hard_teacher_shares_ties_in_proportion_to_the_prior():
    result = vcc.best_teacher([[1, 2, 0], [1, 0, 0], [3, 1, 0]], epsilon=0, **PRIORS)
    assert l1(result.teacher, [[5 / 8, 0, 0.5], [3 / 8, 1, 0.3], [0, 0, 0.2]]) < 1e-15
    assert result.loss == pytest.approx(0.2)
    assert vcc.best_teacher([[0], [1], [2]], epsilon=0, data_prior=[0, 1, 1]).teacher.ravel().tolist() == [0, 1, 0]


def test_a_sample_is_answered_with_a_rule_for_new_hypotheses():
    cost, mu = normal(2, 3, 40), torch.tensor(MU)
    response = sampled_best_teacher(cost, mu.log(), epsilon=0.3, delta=5)
    for member, teacher in zip(cost, response.log_teacher(cost).exp(), strict=True):
        uniform = torch.full((40,), 1 / 40, dtype=torch.float64)
        peer = ot.unbalanced.sinkhorn_unbalanced(mu, uniform, member, 0.3, (5, math.inf), stopThr=1e-14)
        assert response.converged and l1(teacher / 40, peer) < 1e-8


def test_a_sample_at_epsilon_zero_with_a_large_delta_nears_unregularised_transport():
    cost = torch.tensor(COST)
    teacher = sampled_best_teacher(cost, torch.tensor(MU).log(), epsilon=0, delta=1e5).log_teacher(cost).exp()
    assert l1(teacher / 3, ot.emd(MU, np.full(3, 1 / 3), COST)) < 1e-4


@pytest.mark.slow
def test_an_epsilon_beyond_the_reach_of_float64_is_reported_as_unconverged():
    cost, prior = torch.tensor([[1, 2], [0.3, 1.1]], dtype=torch.float64), torch.tensor([0.7, 0.3], dtype=torch.float64)
    assert not sampled_best_teacher(cost, prior.log(), epsilon=1e-30, delta=100).converged
    with pytest.warns(UserWarning, match=r"in member \[1\], the teacher did not converge"):
        result = vcc.best_teacher(cost, epsilon=1e-30, delta=[0, 100], data_prior=prior)
    assert result.converged.tolist() == [True, False]
    with pytest.warns(UserWarning, match="a teacher step did not converge"):
        vcc.solve(cost, epsilon=1e-30, delta=100, rounds=1, data_prior=prior)
    with pytest.warns(UserWarning, match="a speaker step did not converge"):
        assert not vcc.rsa(cost, alpha=1e30, delta=100, hypothesis_prior=prior).converged
