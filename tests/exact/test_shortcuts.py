"""Each quicker way to an answer, against the general one or an independent one."""

import copy
import pickle

import numpy as np
import ot
import pytest
import torch
from helpers import random_game
from hypothesis import given
from hypothesis import strategies as st
from torch.distributions import Independent, MultivariateNormal, Normal

import vcc_lightning as vcc
from vcc_lightning.exact.linear_domain import linear_domain_limit, linear_domain_teacher
from vcc_lightning.exact.problem import SolverInput
from vcc_lightning.marginals import log_densities


def assert_as_in_logs(function, matrix, **settings):
    quick = function(matrix, **settings)
    # Only the log domain has gradients.
    general = function(torch.tensor(matrix, requires_grad=True), **settings)
    for name in vars(quick).keys() - {"rounds", "bottleneck", "observation_posterior"}:
        expected = getattr(general, name).detach()
        np.testing.assert_allclose(getattr(quick, name), expected, rtol=1e-9, atol=1e-11, err_msg=name)
    return quick, general


@pytest.mark.filterwarnings("ignore::UserWarning")
@given(st.integers(0, 10**6), st.sampled_from([0.3, 3, 30]), st.sampled_from([0, 0.3]), st.sampled_from([0, 5]))
def test_the_linear_domain_limit_is_the_one_in_logs(seed, spread, zeros, prior_spread):
    random = np.random.default_rng(seed)
    shape = (4, *random.integers(1, 9, 2))
    lexicons = random.lognormal(0, spread * random.random((4, 1, 1)), shape) * (random.random(shape) >= zeros)
    lexicons[:, 0, 0] = 1
    priors = (random.lognormal(0, prior_spread, count) for count in shape[1:])
    settings = dict(zip(("data_prior", "hypothesis_prior"), priors, strict=True), delta=2.0)
    quick, general = assert_as_in_logs(vcc.solve, lexicons, **settings)
    assert np.array_equal(quick.teacher == 0, general.teacher == 0)


@given(st.integers(0, 10**6), st.sampled_from([0.003, 0.05, 2]), st.sampled_from([0, 5]))
def test_the_linear_domain_teacher_is_the_one_in_logs(seed, epsilon, prior_spread):
    random = np.random.default_rng(seed)
    shape = (4, *random.integers(1, 9, 2))
    priors = (random.lognormal(0, prior_spread, count) for count in shape[1:])
    settings = dict(zip(("data_prior", "hypothesis_prior"), priors, strict=True))
    deltas = epsilon * random.choice([0.12, 1, 1e3, 1e14, np.inf], 4)
    assert_as_in_logs(vcc.best_teacher, random.random(shape) - 7, epsilon=epsilon, delta=deltas, **settings)


def test_ordinary_problems_stay_in_the_linear_domain():
    matrices, priors = np.random.default_rng(0).random((100, 6, 4)), {"data_prior": None, "hypothesis_prior": None}
    lexicons = SolverInput.of("lexicon", matrices, priors, {"epsilon": 1, "delta": 0})
    costs = SolverInput.of("cost", matrices, priors, {"epsilon": 0.05, "delta": np.geomspace(0.01, 100, 100)})
    assert linear_domain_limit(lexicons).converged.all() and linear_domain_teacher(costs).converged.all()


@pytest.mark.parametrize("convert", [np.asarray, torch.from_numpy])
@pytest.mark.parametrize("function", [vcc.solve, vcc.best_teacher])
def test_a_result_does_not_follow_later_changes(function, convert):
    def arguments():
        random = np.random.default_rng(0)
        shapes = {"matrix": (2, 3, 4), "delta": 2, "data_prior": 3, "hypothesis_prior": 4}
        return {name: convert(1 + random.random(shape)) for name, shape in shapes.items()}

    def call(matrix, **settings):
        return function(matrix, **settings)

    changed = arguments()
    expected, result = vars(call(**arguments())), call(**changed)
    for values in changed.values():
        values[..., 0] = 9
    if convert is torch.from_numpy:
        result.teacher_plan.zero_()
    for name in expected.keys() - {"teacher_plan"}:
        np.testing.assert_array_equal(getattr(result, name), expected[name], err_msg=name)


@pytest.mark.parametrize("duplicate", [copy.copy, copy.deepcopy, lambda result: pickle.loads(pickle.dumps(result))])
def test_a_result_is_copied_whole_before_it_is_read(duplicate):
    lexicon = [[1, 2], [3, 4]]
    np.testing.assert_equal(vars(duplicate(vcc.solve(lexicon))), vars(vcc.solve(lexicon)))


@pytest.mark.parametrize("factor", [1e-320, 1e-200, 1e200, 8e307])
def test_the_size_of_the_weights_does_not_matter(factor):
    lexicon, prior = np.array([[1.0, 2], [2, 1], [1, 1]]), np.array([2.0, 2, 1])
    expected = vcc.solve(lexicon, data_prior=prior).teacher_plan
    for scaled in (vcc.solve(factor * lexicon, data_prior=prior), vcc.solve(lexicon, data_prior=factor * prior)):
        np.testing.assert_allclose(scaled.teacher_plan, expected, atol=1e-13)


@pytest.mark.parametrize("settings", [{"alpha": [0.5, 3]}, {"alpha": np.inf}, {"delta": [0, 2]}])
def test_huge_pages_change_no_answer(settings):
    lexicon = torch.rand(20_000, 30, dtype=torch.float64, generator=torch.Generator().manual_seed(0)).T
    # A matrix of over 4 MB goes into huge pages, unless it needs a gradient.
    expected = vcc.rsa(lexicon.clone().requires_grad_(), depth=2, **settings)
    torch.testing.assert_close(vars(vcc.rsa(lexicon, depth=2, **settings)), vars(expected), rtol=1e-13, atol=1e-13)


def test_problems_that_defeat_the_quick_attempt_still_reach_the_transport_plan():
    # At this ε and with such uneven priors, about a quarter need the careful attempt.
    random = np.random.default_rng(0)
    costs = random.random((30, 6, 9))
    mu, nu = (random.dirichlet(np.full(count, 0.2), 30) + 1e-12 for count in (6, 9))
    found = vcc.best_teacher(costs, epsilon=1e-6, delta=np.inf, data_prior=mu, hypothesis_prior=nu)
    expected = [ot.emd(a / a.sum(), b / b.sum(), cost) for a, b, cost in zip(mu, nu, costs, strict=True)]
    assert found.converged.all() and np.abs(found.teacher_plan - expected).sum((1, 2)).max() < 1e-12


@pytest.mark.parametrize("correlated", [False, True])
def test_gaussian_densities_and_their_gradients_are_torchs(correlated):
    torch.manual_seed(0)
    mean, spread, points = (torch.randn(shape, dtype=torch.float64) for shape in ((4, 3), (4, 3, 3), (20, 3)))
    inputs = mean.requires_grad_(), spread.requires_grad_()

    def with_gradients(densities):
        full = MultivariateNormal(mean, spread @ spread.mT + torch.eye(3))
        values = densities(full if correlated else Independent(Normal(mean, spread[:, 0].exp()), 1))
        return values, *torch.autograd.grad(values.sin().sum(), inputs)

    ours = with_gradients(lambda gaussians: log_densities(gaussians, points))
    torch.testing.assert_close(ours, with_gradients(lambda gaussians: gaussians.log_prob(points[:, None]).T))


@pytest.mark.parametrize("count", [50, 300_000])
def test_small_and_large_samples_are_the_means_plus_the_cholesky_factors_times_noise(count):
    means = torch.tensor([[0, 1], [5, -2]]).double()
    covariances = torch.tensor([[[2, 1], [1, 1]], [[1, -0.5], [-0.5, 3]]]).double()
    generator = torch.Generator().manual_seed(0)
    component = torch.multinomial(torch.tensor([0.25, 0.75]).double(), count, True, generator=generator)
    noise = torch.randn(count, 2, 1, dtype=torch.float64, generator=generator)
    expected = means[component] + (torch.linalg.cholesky(covariances)[component] @ noise)[..., 0]
    sample = vcc.GaussianMixture(means.tolist(), covariances.tolist(), [1, 3]).sample(count, generator.manual_seed(0))
    torch.testing.assert_close(sample, expected)


@pytest.mark.parametrize("prior_at", ["every", "last"])
@pytest.mark.parametrize("zeros", [0, 0.8])
@pytest.mark.parametrize(("alpha", "depth"), [(1.0, 4), (2.5, 7), ([0.5, 3], 6), (40.0, 3)])
def test_scaling_vectors_give_the_speech_acts_in_logs(alpha, depth, zeros, prior_at):
    lexicon, priors = random_game(0, 60, 40, zeros)
    settings = {"hypothesis_prior": priors["hypothesis_prior"], "data_costs": priors["data_prior"] * 30}
    assert_as_in_logs(vcc.rsa, lexicon, alpha=alpha, depth=depth, prior_at=prior_at, **settings)


def test_a_faint_entry_that_lasts_is_kept():
    lexicon = np.array([[1, 1, 1e-14], [0, 1, 1], [1, 0, 1]])
    quick, general = assert_as_in_logs(vcc.solve, lexicon)
    assert (
        quick.teacher[0, 2] == pytest.approx(general.teacher[0, 2].item(), rel=1e-9, abs=0) and quick.teacher[0, 2] > 0
    )
