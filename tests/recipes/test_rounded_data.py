"""Real measurements are rounded. The search must not take a spike on one rounded value for a cluster."""

from functools import partial

import lightning
import numpy as np
import pytest
import torch
from helpers import SUPPORT
from parts import IGNORED, trainer
from sklearn.datasets import load_iris, load_wine
from sklearn.metrics import adjusted_rand_score
from sklearn.mixture import GaussianMixture
from torch.utils.data import DataLoader

import vcc_lightning as vcc

pytestmark = [pytest.mark.filterwarnings(IGNORED), pytest.mark.usefixtures("no_figures")]
slow = partial(pytest.param, marks=pytest.mark.slow)
IRIS, IRIS_LOSS = load_iris().data, 1.2012  # scikit-learn's, with three full Gaussians
MODEL = {"vocabulary_size": 3, "covariance": "full", "learn_data_prior": True}


def scikit_learns_loss(rows, size, covariance):
    mixture = GaussianMixture(size, covariance_type=covariance, n_init=5, tol=1e-6, max_iter=500, random_state=0)
    return -mixture.fit(rows).score(rows)


@pytest.mark.parametrize(("seed", "steps"), [(0, 300), *(slow(seed, 2000) for seed in range(10))])
def test_iris_by_the_command(seed, steps):
    run = vcc.fit("points", table=IRIS, model=MODEL, data={"holdout": 0}, trainer={"max_steps": steps}, seed=seed)
    print(run.summary["loss"], run.summary["steps"])
    assert scikit_learns_loss(IRIS, 3, "full") == pytest.approx(IRIS_LOSS, abs=1e-4)
    assert [run.summary["loss"], run.summary["best_gaussian_loss"]] == pytest.approx([IRIS_LOSS] * 2, abs=0.01)
    assert run.summary["distinct_data"] == 3 and run.summary["data_on_floor"] == []


# On seeds 4 and 9, too high a rate saturates the teacher on a wrong datum, and the loss ends at 1.3.
@pytest.mark.parametrize("seed", [seed if seed in (4, 9) else slow(seed) for seed in range(30)])
def test_iris_in_shuffled_batches_under_a_stock_trainer(seed):
    lightning.seed_everything(seed, verbose=False)
    summary = vcc.Summary()
    batches = DataLoader(torch.tensor(IRIS, dtype=torch.float32), batch_size=64, shuffle=True)
    trainer(max_epochs=200, callbacks=[summary]).fit(vcc.CommunicationModule(**MODEL), batches)
    print(summary.values["loss"])
    assert summary.values["loss"] == pytest.approx(IRIS_LOSS, abs=0.01)


def test_a_cluster_that_is_really_constant_is_kept():
    path = SUPPORT.parent / "cases/files/points-zero-cluster.csv"
    model, data = {"vocabulary_size": 3, "learn_data_prior": True}, {"path": str(path), "holdout": 0}
    run = vcc.fit("points", model=model, data=data, trainer={"max_steps": 200})
    rows = np.loadtxt(path, delimiter=",", skiprows=1)
    assert adjusted_rand_score(np.arange(240) // 80, run.teach(rows).probs.argmax(1)) == 1
    assert len(run.summary["data_on_floor"]) == 1


def rounded_ages():
    rng, kinds = np.random.default_rng(0), np.arange(600) % 3
    ages = (np.array([25, 45, 70])[kinds] + 6 * rng.normal(size=600)) // 5 * 5
    return np.column_stack([ages, np.array([20, 60, 35])[kinds] + 8 * rng.normal(size=600)]), kinds


def ratings():
    rng, kinds = np.random.default_rng(0), np.arange(600) % 3
    means = np.array([[2, 2, 6, 4, 4], [6, 2, 2, 4, 6], [4, 6, 4, 2, 2]])
    return (means[kinds] + 0.9 * rng.normal(size=(600, 5))).round().clip(1, 7), kinds


@pytest.mark.parametrize("table", [rounded_ages, ratings, partial(load_wine, return_X_y=True)])
def test_rounded_columns_give_the_real_clusters(table):
    (rows, kinds), model = table(), MODEL | {"covariance": "diagonal"}
    run = vcc.fit("points", table=rows, model=model, data={"holdout": 0}, trainer={"max_steps": 200})
    assert run.summary["data_on_floor"] == [] and run.summary["loss"] < scikit_learns_loss(rows, 3, "diag") + 0.02
    assert adjusted_rand_score(kinds, run.teach(rows).probs.argmax(1)) > 0.85
