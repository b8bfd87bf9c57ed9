"""Each quicker way to an answer, against the general one or an independent one."""

import copy
import pickle

import numpy as np
import ot
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.distributions import Independent, MultivariateNormal, Normal

import vcc_lightning as vcc
from vcc_lightning import marginals
from vcc_lightning.densities import log_densities
from vcc_lightning.exact import memory, scaling
from vcc_lightning.objective import Objective, expectations
from vcc_lightning.solver import api


def assert_as_in_logs(function, matrix, **settings):
    quick = function(matrix, **settings)
    with pytest.MonkeyPatch.context() as patch:
        for shortcut in ("plain_solution", "plain_teacher"):
            patch.setattr(api, shortcut, lambda problem: None)
        general = function(matrix, **settings)
    for name in vars(quick).keys() - {"rounds", "bottleneck"}:
        np.testing.assert_allclose(getattr(quick, name), getattr(general, name), rtol=1e-9, atol=1e-11, err_msg=name)
    return quick, general


@pytest.mark.filterwarnings("ignore::UserWarning")
@given(st.integers(0, 10**6), st.sampled_from([0.3, 3, 30]), st.sampled_from([0, 0.3]), st.sampled_from([0, 5]))
def test_the_plain_limit_is_the_one_in_logs(seed, spread, zeros, prior_spread):
    random = np.random.default_rng(seed)
    shape = (4, *random.integers(1, 9, 2))
    lexicons = random.lognormal(0, spread * random.random((4, 1, 1)), shape) * (random.random(shape) >= zeros)
    lexicons[:, 0, 0] = 1
    priors = (random.lognormal(0, prior_spread, count) for count in shape[1:])
    settings = dict(zip(("data_prior", "hypothesis_prior"), priors, strict=True), delta=2.0)
    quick, general = assert_as_in_logs(vcc.solve, lexicons, **settings)
    assert np.array_equal(quick.teacher == 0, general.teacher == 0)


@given(st.integers(0, 10**6), st.sampled_from([0.003, 0.05, 2]), st.sampled_from([0, 5]))
def test_the_plain_teacher_is_the_one_in_logs(seed, epsilon, prior_spread):
    random = np.random.default_rng(seed)
    shape = (4, *random.integers(1, 9, 2))
    priors = (random.lognormal(0, prior_spread, count) for count in shape[1:])
    settings = dict(zip(("data_prior", "hypothesis_prior"), priors, strict=True))
    deltas = epsilon * random.choice([0.12, 1, 1e3, 1e14, np.inf], 4)
    assert_as_in_logs(vcc.best_teacher, random.random(shape) - 7, epsilon=epsilon, delta=deltas, **settings)


def test_ordinary_problems_take_the_plain_way(monkeypatch):
    monkeypatch.delattr(api, "log_of")
    matrices = np.random.default_rng(0).random((100, 6, 4))
    assert vcc.solve(matrices).converged.all()
    assert vcc.best_teacher(matrices, epsilon=0.05, delta=np.geomspace(0.01, 100, 100)).converged.all()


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
def test_room_for_large_matrices_changes_no_answer(monkeypatch, settings):
    lexicon = torch.rand(4, 5, dtype=torch.float64, generator=torch.Generator().manual_seed(0)).T
    expected = vcc.rsa(lexicon, depth=2, **settings)
    monkeypatch.setattr(memory, "_LARGE_BYTES", 0)
    torch.testing.assert_close(vars(vcc.rsa(lexicon, depth=2, **settings)), vars(expected), rtol=1e-13, atol=1e-13)


def test_a_hasty_solve_that_fails_is_done_again_with_care(monkeypatch):
    monkeypatch.setattr(scaling, "_HASTY", scaling._HASTY._replace(max_steps=0))
    cost = np.random.default_rng(0).random((6, 9))
    found = vcc.best_teacher(cost, epsilon=0.02, delta=np.inf)
    expected = ot.sinkhorn(ot.unif(6), ot.unif(9), cost, 0.02, "sinkhorn_log", 10**5, 1e-14)
    assert found.converged and np.abs(found.teacher_plan - expected).sum() < 1e-12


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


def test_a_small_sample_is_drawn_as_a_large_one(monkeypatch):
    mixture = vcc.GaussianMixture([[0, 1], [5, -2]], [[[2, 1], [1, 1]], [[1, -0.5], [-0.5, 3]]], [1, 3])
    small = mixture.sample(50, torch.Generator().manual_seed(0))
    monkeypatch.setattr(marginals, "_GATHERED_ENTRIES", 0)
    torch.testing.assert_close(small, mixture.sample(50, torch.Generator().manual_seed(0)))


@pytest.mark.parametrize("epsilon, delta", [(1, 0), (0, 0), (0.5, 3)])
def test_the_loss_alone_is_the_objectives(epsilon, delta):
    torch.manual_seed(0)
    log_prior = torch.randn(3).log_softmax(0)
    parts = expectations(torch.randn(3, 7).log_softmax(0), torch.randn(3, 7), log_prior)
    objective = Objective(epsilon, delta)
    assert objective.loss(*parts, log_prior) == objective.terms(parts, log_prior).loss
