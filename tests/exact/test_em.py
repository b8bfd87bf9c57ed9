from itertools import pairwise

import numpy as np
import pytest
import torch
from helpers import COVARIANCES, gaussian_problem, generator, normal, paper_mixture
from scipy.stats import multivariate_normal
from sklearn.metrics import adjusted_rand_score
from sklearn.mixture import GaussianMixture

import vcc_lightning as vcc
from vcc_lightning.classical.em import init_from_teacher, run_em, search_gaussians
from vcc_lightning.classical.gaussians import best_gaussians


def random_teacher(size, count):
    return (3 * normal(1, size, count, seed=1)).softmax(1)


@pytest.mark.parametrize("covariance", COVARIANCES)
def test_costs_match_scipy_far_from_the_origin(covariance):
    points = 1e6 + normal(50, 3) @ normal(3, 3, seed=2)
    gaussians = best_gaussians(points, random_teacher(2, 50)[0], covariance, 1e-6)
    pairs = zip(gaussians.mean.numpy(), gaussians.covariance_matrix.numpy(), strict=True)
    expected = [-multivariate_normal(mean, matrix).logpdf(points.numpy()) for mean, matrix in pairs]
    np.testing.assert_allclose(gaussians.cost(points), expected, atol=1e-7)


def test_full_moments_match_numpy_across_chunks():
    points, teacher = normal(9_000, 40), random_teacher(4, 9_000)[0]
    gaussians = best_gaussians(points, teacher, "full", 0.5)
    expected = np.cov(points.T, aweights=teacher[3], bias=True) + 0.5 * np.eye(40)
    np.testing.assert_allclose(gaussians.spread[3], expected, atol=1e-9)
    log_density = multivariate_normal(gaussians.mean[3].numpy(), expected).logpdf(points.numpy())
    np.testing.assert_allclose(gaussians.cost(points)[3], -log_density, atol=1e-7)


@pytest.mark.parametrize("covariance", COVARIANCES)
def test_with_a_learned_prior_the_search_matches_scikit_learn(covariance):
    points = paper_mixture(5).sample(1_000, generator())
    kind = {"diagonal": "diag"}.get(covariance, covariance)
    peer = GaussianMixture(3, covariance_type=kind, n_init=20, tol=1e-7, max_iter=2_000, random_state=0)
    inits = ("kmeans", "random_from_data")
    best = max(peer.set_params(init_params=init).fit(points.numpy()).score(points.numpy()) for init in inits)
    fit = search_gaussians(points, gaussian_problem(3, covariance, learn=True), generator())
    assert fit.settled
    assert fit.loss.item() == pytest.approx(-best, abs=1e-4)


@pytest.mark.parametrize(("epsilon", "delta"), [(0, 0), (0.5, 2), (1, 0), (1, 10), (1.5, 0)])
def test_the_loss_never_rises_from_round_to_round(epsilon, delta):
    points = paper_mixture(5).sample(500, generator())
    problem = gaussian_problem(4, "full", epsilon=epsilon, delta=delta)
    start = init_from_teacher(random_teacher(4, 500), points, problem)
    losses = [run_em(start, points, problem, rounds=rounds).loss.item() for rounds in range(8)]
    assert all(later <= earlier for earlier, later in pairwise(losses))
    assert losses[-1] < losses[0]


def test_a_fit_off_the_floor_beats_a_collapsed_one():
    points = torch.cat([normal(300, 2), torch.full((4, 2), 2.5, dtype=torch.float64)])
    problem = gaussian_problem(2, "diagonal", learn=True)
    on_repeats = (torch.arange(304) >= 300).double()
    collapsed = run_em(
        init_from_teacher(torch.stack([on_repeats, 1 - on_repeats])[None], points, problem), points, problem, rounds=50
    )
    found = search_gaussians(points, problem, generator())
    assert collapsed.learner.on_floor(1e-6).any() and collapsed.loss < found.loss
    assert not found.learner.on_floor(1e-6).any()


def test_an_unused_datum_keeps_a_finite_meaning():
    points = normal(20, 2)
    teacher = torch.stack([torch.ones(20), torch.zeros(20)]).double()
    gaussians = best_gaussians(points, teacher, "full", 1e-6)
    torch.testing.assert_close(gaussians.spread[1], gaussians.spread[0])


def test_a_large_cluster_that_is_constant_in_one_column_is_found(vcc_command, no_figures):
    kinds = np.repeat([0, 1, 2], 80)
    points = np.array([[2, 0], [6, 40], [12, 90]])[kinds] + [1, 8] * normal(240, 2, seed=3).numpy()
    points[kinds == 0, 1] = 0
    np.save("spent.npy", points)
    model = "--model.vocabulary_size 3 --model.learn_data_prior true --model.teacher.width 32 --model.learner.width 16"
    outcome = vcc_command(f"fit --config points --data.path spent.npy --data.holdout 0 {model} --trainer.max_steps 200")
    assert len(outcome.summary["data_on_floor"]) == 1 and "variance floor" in outcome.out
    assert adjusted_rand_score(kinds, vcc.load(outcome.folder).teach(points).probs.argmax(1)) == 1
