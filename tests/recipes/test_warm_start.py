"""The mixture learner, the search for small teachers, and the use of the data."""

from dataclasses import replace
from itertools import pairwise

import numpy as np
import pytest
import torch
from helpers import COVARIANCES, gaussian_problem, generator, normal, paper_mixture
from own_classes import LaplaceLearner
from scipy.optimize import brute
from scipy.special import expit, logsumexp, xlogy
from scipy.stats import multivariate_normal
from sklearn.mixture import GaussianMixture

import vcc_lightning as vcc
from vcc_lightning.classical.em import init_from_teacher, run_em, search_gaussians
from vcc_lightning.classical.gaussians import m_step
from vcc_lightning.evaluation.symbols import data_in_use, distinct_data
from vcc_lightning.exact.best_response import sampled_best_teacher
from vcc_lightning.objective import compute_terms
from vcc_lightning.recipes.warm_start import fit_learner, search_with_teacher


def random_weights(rows, count):
    return (3 * normal(rows, count, seed=1)).softmax(0)


@pytest.mark.parametrize("covariance", COVARIANCES)
def test_a_mixtures_cost_matches_scipy(covariance):
    points = 100 + normal(40, 2) @ normal(2, 2, seed=2)
    mixtures = m_step(points, random_weights(6, 40), 2, covariance, 1e-6)
    parts = zip(mixtures.components.mean.numpy(), mixtures.components.covariance_matrix.numpy(), strict=True)
    densities = np.reshape([multivariate_normal(*part).logpdf(points.numpy()) for part in parts], (2, 3, 40))
    mass = random_weights(6, 40).sum(1).reshape(2, 3, 1).numpy()
    expected = -logsumexp(densities, 1, b=mass / mass.sum(1, keepdims=True))
    np.testing.assert_allclose(mixtures.cost(points), expected, atol=1e-9)


@pytest.mark.parametrize(("size", "components", "learn"), [(1, 3, False), (2, 2, True)])
@pytest.mark.slow
def test_the_search_over_mixtures_matches_scikit_learn(size, components, learn):
    # With μ learned, or one datum, the pair's marginal is any mixture of K · C Gaussians.
    points = paper_mixture(5).sample(1_000, generator())
    peer = GaussianMixture(size * components, n_init=20, tol=1e-7, max_iter=2_000, random_state=0)
    inits = ("kmeans", "random_from_data")
    best = max(peer.set_params(init_params=init).fit(points.numpy()).score(points.numpy()) for init in inits)
    problem = replace(gaussian_problem(size, "full", learn=learn), components=components)
    assert search_gaussians(points, problem, generator()).loss.item() == pytest.approx(-best, abs=1e-4)


@pytest.mark.parametrize(("epsilon", "delta"), [(0, 0), (0.5, 2), (1, 0), (1.5, 0)])
def test_a_mixtures_loss_never_rises_from_round_to_round(epsilon, delta):
    points = paper_mixture(5).sample(500, generator())
    problem = replace(gaussian_problem(2, "diagonal", epsilon=epsilon, delta=delta), components=3)
    start = init_from_teacher(random_weights(6, 500)[None], points, problem)
    losses = [run_em(start, points, problem, rounds=rounds).loss.item() for rounds in range(8)]
    assert all(later < earlier for earlier, later in pairwise(losses))


def test_a_learner_that_takes_steps_sees_each_datums_components_by_their_weights():
    sizes = torch.tensor([90, 10, 10, 90])
    points = torch.arange(4.0).repeat_interleave(sizes)[:, None] / 2 + normal(200, 1) / 100
    meanings = m_step(points, torch.eye(4).repeat_interleave(sizes, 1).double(), 2, "diagonal", 1e-6)
    learner = LaplaceLearner(2, 1, "diagonal").double()
    fit_learner(vcc.CommunicationModule(2, learner=learner, hypothesis_shape=[1]).channel, meanings, generator())
    # The likeliest Laplace has the median, which lies in the heavier component.
    assert learner(torch.arange(2)).mean[:, 0].tolist() == pytest.approx([0, 1.5], abs=0.01)


@pytest.mark.slow
def test_one_datum_is_enough_for_three_gaussians_if_it_may_mean_three_things(vcc_command):
    learner = "--model.learner vcc_lightning.MixtureLearner --model.learner.components 3"
    flags = "--model.vocabulary_size 1 --model.covariance full --model.teacher.width 16 --trainer.max_steps 300"
    outcome = vcc_command(f"fit --config gaussian3 {learner} {flags}")
    assert abs(outcome.summary["cc"]) <= 0.02 and abs(outcome.summary["best_gaussian_cc"]) < 0.002
    belief, points = vcc.load(outcome.folder).infer([0]), paper_mixture(3).sample(100_000, generator())
    assert (belief.log_prob(points[:, None])[:, 0] - paper_mixture(3).log_density(points)).mean().abs() < 0.02
    assert belief.mean[0].tolist() == pytest.approx(points.mean(0).tolist(), abs=0.05)


def test_a_linear_teacher_reaches_the_least_loss_of_its_family():
    """From the unrestricted optimum alone it ended worse than silence. The points are far from standard units."""
    points = 50 + 10 * paper_mixture(3).sample(5_000, generator())
    standard = ((points - points.mean(0)) / points.std(0)).numpy()

    def least_loss(first):
        """With each datum's best Gaussian, whose distortion is its entropy."""
        teacher = np.clip([first, 1 - first], 1e-300, 1)
        spreads = [np.linalg.slogdet(np.cov(points.T, aweights=row, bias=True))[1] for row in teacher]
        return teacher.mean(1) @ spreads / 2 + np.log(2 * np.pi * np.e) + xlogy(teacher, 2 * teacher).sum(0).mean()

    def of_line(line):
        angle, offset, log_sharpness = line
        return least_loss(expit(np.exp(log_sharpness) * (standard @ [np.cos(angle), np.sin(angle)] - offset)))

    best = of_line(brute(of_line, (slice(0, np.pi, 0.15), slice(-1, 1.1, 0.25), slice(1, 3.1, 1))))
    teacher, problem = vcc.MLPTeacher(2, 2, depth=1).double(), gaussian_problem(2, "full")
    search_with_teacher(teacher, search_gaussians(points, problem, generator()), points, problem, generator())
    assert least_loss(teacher(points).probs[:, 0].detach().numpy()) == pytest.approx(best, abs=0.005)


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(4))
def test_a_narrow_teacher_keeps_its_start_on_points_that_are_not_standardised(clusters, seed):
    model = {"vocabulary_size": 3, "standardise": False, "teacher": {"depth": 2, "width": 4}}
    table = 20 + 3 * np.column_stack([100 * clusters["x"], (clusters["y"] - 5000) / 100])
    summary = vcc.fit(table=table, model=model, data={"holdout": 0}, trainer={"max_steps": 400}, seed=seed).summary
    assert summary["loss"] < summary["best_gaussian_loss"] + 0.02


@pytest.mark.parametrize("epsilon", [0.25, 1, 2])
def test_the_best_teachers_marginal_kl_falls_as_delta_rises(epsilon):
    points, problem = paper_mixture(5).sample(2_000, generator()), gaussian_problem(3, "diagonal")
    cost, log_prior = search_gaussians(points[:300], problem, generator()).learner.cost(points), problem.log_data_prior
    divergences = []
    for delta in (0, 0.1, 1, 10, 100, 1_000):
        log_teacher = sampled_best_teacher(cost, log_prior, epsilon=epsilon, delta=delta).log_teacher(cost)
        divergences.append(
            compute_terms(log_teacher, -cost, log_prior, epsilon=epsilon, delta=delta).marginal_kl.item()
        )
    assert all(later < earlier for earlier, later in pairwise(divergences))
    assert divergences[0] > 0.01 and divergences[-1] < divergences[0] / 100


def test_synonyms_count_once_and_unused_data_not_at_all():
    sharp = torch.eye(3).repeat(1, 10)
    assert distinct_data(sharp) == 3 and distinct_data(torch.full((4, 30), 0.25)) == 1
    assert distinct_data(torch.cat([0.2 * sharp[:1], 0.8 * sharp[:1], sharp[1:], 1e-9 * normal(1, 30).exp()])) == 3
    assert data_in_use([0.5, 0.5, 0]) == pytest.approx(2)
