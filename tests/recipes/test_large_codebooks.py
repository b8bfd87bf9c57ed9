"""Many data on many coordinates: the merged start, the teacher's skip connection, and what is stored of it."""

import numpy as np
import pytest
import torch
from helpers import gaussian_problem, generator, largest_difference, normal, signal_at
from processes import Forked
from scipy.stats import norm
from sklearn.metrics import adjusted_rand_score, homogeneity_score
from sklearn.mixture import GaussianMixture

import vcc_lightning as vcc
from vcc_lightning.classical.em import search_gaussians
from vcc_lightning.classical.gaussians import Gaussians, Mixtures

pytestmark = pytest.mark.usefixtures("no_figures")
WIDE = "fit --config points --data.path wide.npy --model.vocabulary_size 8 --trainer.max_steps 30"


def embeddings(rows, columns, clusters, seed=0):
    random = np.random.default_rng(seed)
    labels = random.integers(clusters, size=rows)
    return 1.5 * random.normal(size=(clusters, columns))[labels] + random.normal(size=(rows, columns)), labels


@pytest.fixture
def wide(empty_working_directory):
    np.save("wide.npy", points := embeddings(600, 20, 12)[0])
    return points


@pytest.mark.parametrize("seed", range(3))
def test_the_search_gives_each_of_many_clusters_its_own_gaussian(seed):
    points, labels = embeddings(3_000, 40, 40, seed)
    fit = search_gaussians(torch.tensor(points), gaussian_problem(40, "diagonal", learn=True), generator(seed))
    assert fit.settled and adjusted_rand_score(labels, fit.learner.cost(torch.tensor(points)).argmin(0)) > 0.999


@pytest.mark.parametrize("covariance", ["diagonal", "full"])
def test_the_search_takes_hardly_more_distinct_rows_than_data(covariance):
    points = normal(52, 20).repeat(3, 1)
    assert search_gaussians(points, gaussian_problem(50, covariance), generator()).loss.isfinite()


def test_the_trained_networks_do_as_well_as_scikit_learn_on_new_rows():
    points, held_out = np.split(embeddings(6_000, 32, 60)[0], [5_000])
    model = {"vocabulary_size": 40, "learn_data_prior": True}
    run = vcc.fit("points", table=points, model=model, data={"holdout": 0}, trainer={"max_steps": 100})
    belief, module = run.infer(list(range(40))), vcc.CommunicationModule.load_from_checkpoint(run.folder)
    teacher = module(torch.tensor(held_out)).logits.detach().double().numpy()
    log_joint = norm(belief.mean, belief.stddev).logpdf(held_out[:, None]).sum(-1) + np.log(run.summary["data_prior"])
    peer = GaussianMixture(40, covariance_type="diag", random_state=0).fit(points)
    assert (np.exp(teacher) * (teacher - log_joint)).sum(1).mean() < 0.05 - peer.score(held_out)
    assert min(run.summary["data_use"]) > 0.005


@pytest.mark.slow
def test_gradient_steps_alone_find_clusters_from_random_weights():
    points, labels = embeddings(2_000, 20, 4)
    model = {"vocabulary_size": 8, "recipe": "paper", "teacher_learning_rate": 3e-3, "learner_learning_rate": 3e-3}
    run = vcc.fit("points", table=points[:1_500], model=model | {"stop_early": False}, trainer={"max_steps": 400})
    assert run.summary["loss"] < run.summary["initial_loss"] - 5 and not run.summary["skip_connection"]
    assert homogeneity_score(labels[1_500:], run.teach(points[1_500:], exact=True).mode) > 0.95


@pytest.mark.parametrize("flags", ["", "--model.epsilon 8 --model.delta 20", "--model.covariance spherical"])
def test_the_teacher_starts_as_the_best_response(vcc_command, wide, flags):
    rates = "--model.teacher_learning_rate 1e-12 --model.learner_learning_rate 1e-12"
    summary = vcc_command(f"{WIDE} {rates} --data.holdout 0 {flags}").summary
    assert summary["loss"] == pytest.approx(summary["best_teacher_loss"], abs=1e-4)


def test_the_skip_connection_is_resumed_and_passed_on(vcc_command, wide):
    unbroken = vcc_command(WIDE).folder
    assert vcc_command(f"{WIDE} --name stopped {signal_at(9)}").status == 1
    assert vcc_command("fit --ckpt_path logs/stopped/version_0").status == 0
    assert largest_difference(unbroken, "logs/stopped/version_0") == 0
    newcomer = vcc_command(f"{WIDE} --model.init_from {unbroken} --model.frozen teacher").folder
    assert torch.equal(*(vcc.load(run).teach(wide).probs for run in (unbroken, newcomer)))


@pytest.mark.slow
def test_every_rank_gets_the_skip_connection(vcc_command, wide):
    line = f"{WIDE} --model.delta 2 --trainer.precision 64-true --trainer.accelerator cpu"
    Forked(f"{line} --name two", 2).succeed()
    assert largest_difference(vcc_command(line).folder, "logs/two/version_0") < 1e-9


def test_a_teacher_without_one_loads_over_a_teacher_with_one(vcc_command, wide):
    with_skip, plain = (vcc_command(f"{WIDE} --model.recipe {name}").folder for name in ("fast", "paper"))
    modules = [vcc.CommunicationModule.load_from_checkpoint(run) for run in (with_skip, plain)]
    assert modules[0].teacher.skip is not None
    modules[0].channel.load_state_dict(modules[1].channel.state_dict())
    assert torch.equal(*(module(torch.tensor(wide)).probs for module in modules))


def test_densities_keep_their_digits_in_many_coordinates():
    module = vcc.CommunicationModule(3, hypothesis_shape=[32], standardise=False)
    mean = 1_000 + normal(3, 32)
    module.learner.assign(Mixtures.of(Gaussians(mean, torch.full_like(mean, 1e-4))))
    belief = module.infer([0, 1, 2])
    points = (belief.mean + 0.01 * normal(3, 32, seed=1)).float().double()
    expected = norm(belief.mean, belief.stddev).logpdf(points).sum(1)
    np.testing.assert_allclose(module.channel.log_learner(points).diagonal().detach(), expected, atol=1e-4)


def test_a_learner_as_wide_as_the_vocabulary_takes_its_gaussians_exactly():
    learner, mean = vcc.GaussianLearner(256, 4, "diagonal"), normal(256, 4)
    assert learner.assign(Mixtures.of(Gaussians(mean, torch.ones_like(mean))))
    np.testing.assert_allclose(learner(torch.arange(256)).mean.detach(), mean, atol=1e-5)
