"""Data that are vectors: closed forms, scikit-learn, and the parts that symbols have too."""

import json
import math
from functools import partial
from pathlib import Path

import lightning
import numpy as np
import pandas as pd
import pytest
import torch
from helpers import SMALL_FLAGS, largest_difference, signal_at
from parts import IGNORED, ROWS, difference, fitted, loader, small_module, trainer, weights_of
from processes import Forked
from scipy.optimize import minimize
from scipy.special import rel_entr
from scipy.stats import multivariate_normal, norm
from sklearn.decomposition import PCA, FactorAnalysis
from torch import nn
from torch.distributions import Normal

import vcc_lightning as vcc

pytestmark = [pytest.mark.filterwarnings(IGNORED), pytest.mark.usefixtures("no_figures")]
slow = partial(pytest.param, marks=pytest.mark.slow)
LINEAR = {"teacher": partial(vcc.MLPTeacher, depth=1), "learner": partial(vcc.GaussianLearner, depth=1)}
TWO_CLUSTERS = vcc.GaussianMixture([[-3, 0], [3, 0]], [[[0.25, 0], [0, 0.3]]] * 2)
SMALL_SPECTRUM, WIDE_SPECTRUM = (9, 4, 0.5, 0.4, 0.3, 0.2), (100, 80, 60, 40, 0.3, 0.2, 0.2, 0.1)
FIT = "fit --config points --data.path c.csv --model.data_dimension 1 --model.teacher.width 16 --model.learner.width 16"
vector_module = partial(small_module, vocabulary_size=None, data_dimension=1)


def gaussian(variances):
    turn = np.linalg.qr(np.random.default_rng(0).normal(size=(len(variances),) * 2))[0]
    return vcc.GaussianMixture([[1.0] * len(variances)], [((turn * variances) @ turn.T).tolist()])


def trained(data, steps=2000, **settings):
    lightning.seed_everything(0, verbose=False)
    module, summary = vcc.CommunicationModule(**{**LINEAR, "covariance": "spherical", **settings}), vcc.Summary()
    trainer(max_steps=steps, limit_val_batches=0, callbacks=[summary]).fit(module, data)
    return module, summary.values


@pytest.fixture
def table(clusters):
    clusters.to_csv("c.csv", index=False)


@pytest.mark.parametrize(
    ("variances", "dimension", "epsilon", "delta", "loss", "steps"),
    [
        (SMALL_SPECTRUM, 2, 0.5, 0, 6.5737, 100),
        (WIDE_SPECTRUM, 4, 1, 5, 16.5178, 600),
        *(
            slow(SMALL_SPECTRUM, 2, e, d, x, 2000)
            for e, x in ((0.5, 6.5737), (1, 8.2057), (2, 10.3542))
            for d in (0, 5)
        ),
        slow(WIDE_SPECTRUM, 4, 1, 5, 16.5178, 2000),
    ],
)
def test_a_gaussian_reaches_its_closed_form_at_any_delta(variances, dimension, epsilon, delta, loss, steps):
    data = vcc.MixtureDataModule(gaussian(variances))
    _, summary = trained(data, steps, data_dimension=dimension, epsilon=epsilon, delta=delta)
    print(summary)
    noise = sum(variances[dimension:]) / (len(variances) - dimension * epsilon)
    rate = sum(math.log(variance / (epsilon * noise)) for variance in variances[:dimension]) / 2
    assert [summary["loss"], summary["best_linear_loss"]] == pytest.approx([loss, loss], abs=0.02)
    assert summary["rate"] == pytest.approx(rate, abs=0.1) and summary["marginal_kl"] < 0.01


def by_quadrature(delta):
    """The least loss of linear agents on TWO_CLUSTERS, with its rate and marginal_kl. The datum is gain · x + noise."""
    grid, variance = np.linspace(-8, 8, 4001), 3**2 + 0.25

    def terms(point):
        gain, noise = point[0], math.exp(point[1])
        spread = gain**2 * variance + noise
        learner_variance = (variance * noise / spread + 0.3) / 2
        marginal = norm([[-3 * gain], [3 * gain]], (0.25 * gain**2 + noise) ** 0.5).pdf(grid).mean(0)
        rate, marginal_kl = (spread - 1 - math.log(noise)) / 2, rel_entr(marginal, norm.pdf(grid)).sum() * 0.004
        return math.log(2 * math.pi * math.e * learner_variance) + rate + delta * marginal_kl, rate, marginal_kl

    return terms(minimize(lambda point: terms(point)[0], [0.3, -2], method="Nelder-Mead", tol=1e-9).x)


@pytest.mark.slow
@pytest.mark.parametrize("delta", [0, 1, 2])
def test_two_clusters_reach_the_answer_by_quadrature(delta):
    loss, rate, marginal_kl = by_quadrature(delta)
    assert loss == pytest.approx([3.3482, 3.8395, 3.9753][delta], abs=1e-4)
    _, summary = trained(vcc.MixtureDataModule(TWO_CLUSTERS), data_dimension=1, delta=delta)
    print(summary)
    assert summary["loss"] == pytest.approx(loss, abs=0.02) and summary["rate"] == pytest.approx(rate, abs=0.1)
    assert summary["marginal_kl_bounds"] == pytest.approx([marginal_kl] * 2, abs=0.02)


@pytest.mark.slow
def test_a_random_start_reaches_the_closed_form_too():
    rates = {"teacher_learning_rate": 0.02, "learner_learning_rate": 0.02}
    _, summary = trained(
        vcc.MixtureDataModule(gaussian(SMALL_SPECTRUM)), 2000, data_dimension=2, recipe="paper", **rates
    )
    assert summary["loss"] == pytest.approx(8.2057, abs=0.02) and summary["initial_loss"] > 10


@pytest.mark.parametrize(("covariance", "peer"), [("spherical", PCA), slow("diagonal", FactorAnalysis)])
def test_the_log_likelihood_is_scikit_learns(covariance, peer):
    rows = gaussian(SMALL_SPECTRUM).sample(2000, torch.Generator().manual_seed(0)).numpy()
    steps = 2000 if peer is FactorAnalysis else 100
    _, summary = trained(vcc.PointsDataModule(rows, holdout=0), steps, data_dimension=2, covariance=covariance)
    assert summary["best_linear_loss"] == pytest.approx(-PCA(2).fit(rows).score(rows), abs=1e-4)
    assert summary["log_likelihood"] == pytest.approx(peer(2).fit(rows).score(rows), abs=0.03)


def test_the_scores_of_a_poor_pair_match_closed_forms_and_quadrature():
    data = vcc.MixtureDataModule(TWO_CLUSTERS)
    module, summary = trained(data, 1, data_dimension=1, recipe="paper")
    rows, (zero, one) = next(iter(data.val_dataloader())), module.infer([[0.0], [1.0]]).mean.numpy()
    covariance = np.outer(one - zero, one - zero) + np.diag(module.infer([0.0]).variance[0])
    assert summary["log_likelihood"] == pytest.approx(
        multivariate_normal(zero, covariance).logpdf(rows).mean(), abs=0.02
    )
    assert summary["loss"] > 0.1 - summary["log_likelihood"]
    choice, grid = module.teach(rows), np.linspace(-8, 8, 801)
    marginal = norm(choice.mean, choice.stddev).pdf(grid).mean(0)
    low, high = summary["marginal_kl_bounds"]
    assert low - 0.02 < (marginal * (np.log(marginal) - norm.logpdf(grid))).sum() * 0.02 < high + 0.02


def test_a_silent_teacher_is_named():
    _, summary = trained(vcc.PointsDataModule(ROWS, holdout=0), 20, data_dimension=1, epsilon=3)
    assert summary["active_dimensions"] == 0 and "silent" in summary["notes"][0]


class OwnTeacher(vcc.Teacher):
    def __init__(self, dimension, data_dimension):
        super().__init__()
        self.layer = nn.Linear(dimension, data_dimension)

    def forward(self, context):
        return Normal(self.layer(context), 0.5)


@pytest.mark.parametrize(
    "settings",
    [
        {"covariance": "full"},
        {"covariance": "tied", "delta": 1},
        {"teacher": OwnTeacher},
        {"learner": partial(vcc.MixtureLearner, width=16)},
    ],
)
def test_a_stock_trainer_fits_saves_and_predicts(settings):
    module, path = fitted(vector_module(**settings), max_epochs=3, precision="bf16-mixed")
    again = vcc.CommunicationModule.load_from_checkpoint(path, weights_only=True)
    choice, predicted = again.teach(ROWS), torch.cat(trainer().predict(module, loader()))
    torch.testing.assert_close(predicted, torch.stack([choice.mean, choice.stddev], 1))
    assert again.infer(choice.sample()).log_prob(ROWS.double()).isfinite().all() and choice.event_shape == (1,)


def test_a_frozen_teacher_stays_while_epsilon_is_annealed():
    old, path = fitted(vector_module(), max_steps=20)
    new, _ = fitted(
        vector_module(init_from=path, frozen="teacher"), max_steps=20, callbacks=[vcc.Anneal("epsilon", 2, 1.5)]
    )
    assert torch.equal(weights_of(new.teacher), weights_of(old.teacher)) and difference(new, old) > 0
    assert new.epsilon == 1.5


def test_two_devices_and_a_resume_give_the_answer_of_one_unbroken_run(vcc_command, table):
    line = f"{FIT} --model.delta 2 --data.batch_size 51 --trainer.max_steps 30 --trainer.precision 64-true"
    alone = vcc_command(f"{line} --trainer.accelerator cpu").folder
    assert Forked(f"{line} --trainer.accelerator cpu --name two {signal_at(11)}", 2).wait().statuses == [1, 1]
    assert vcc_command("fit --ckpt_path logs/two/version_0").status == 0
    assert largest_difference(alone, "logs/two/version_0") < 1e-9


def test_the_commands_score_predict_and_cross_play(vcc_command, table):
    outcomes = [vcc_command(f"{FIT} --trainer.max_steps 150 --data.holdout 0")]
    first, summary = outcomes[0].folder, outcomes[0].summary
    assert f"{summary['loss']:.6f}" in vcc_command(f"validate --ckpt_path {first}").out
    assert vcc_command(f"predict --ckpt_path {first} --out p.csv").status == 0
    written = pd.read_csv("p.csv")
    assert list(written) == ["row", "x", "y", "mean_0", "scale_0"]
    np.testing.assert_allclose(written[["mean_0"]], vcc.load(first).teach(written).mean, atol=1e-5)
    assert "only for data that are single symbols" in vcc_command(f"predict --ckpt_path {first} --exact").err

    # The same pair, but with the sign of its datum turned.
    mirror = vcc_command(f"{FIT} --trainer.max_steps 1 --data.holdout 0").folder
    checkpoint = torch.load(first / "checkpoints/last.ckpt")
    state = checkpoint["state_dict"]
    for name in ("teacher.network.4.weight", "teacher.network.4.bias"):
        state[f"channel.{name}"][0] *= -1
    state["channel.learner.network.0.weight"] *= -1
    torch.save(checkpoint, mirror / "checkpoints/last.ckpt")
    assert vcc_command(f"crossplay {first} {mirror} --out x").status == 0
    pair = pd.read_csv("x/crossplay.csv").iloc[1]
    assert pair["loss"] > 1 + pair["self_play_loss"] and json.loads(pair["relabelling"]) == [[-1]]
    assert pair["relabelled_loss"] == pytest.approx(pair["self_play_loss"], abs=1e-5)


@pytest.mark.slow
def test_a_sweep_draws_a_rate_distortion_curve(vcc_command):
    Path("s.yaml").write_text(
        "base: digits\ntrainer: {max_steps: 200}\ngrid: {model.epsilon: [0.25, 1, 4]}\n"
        "figures: [{y: distortion, x: rate}]"
    )
    assert vcc_command("sweep --config s.yaml --out out").status == 0
    cells = pd.read_csv("out/cells.csv")
    assert cells["rate"].is_monotonic_decreasing and cells["distortion"].is_monotonic_increasing


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(3))
def test_the_five_gaussians_reach_their_target(vcc_command, seed):
    assert vcc_command(f"fit --config vae --seed_everything {seed}").summary["cc"] <= 0.12


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        (f"{FIT} --model.vocabulary_size 10", "model.vocabulary_size is for symbols"),
        (f"{FIT} --model.learn_data_prior true", "model.learn_data_prior is for symbols"),
        (f"{FIT} --model.data_dimension 0", "model.data_dimension must be"),
        (f"{FIT} --model.data_dimension 100000", "the limit is 2,048"),
        (f"{FIT} --model.likelihood bernoulli", "take (h - min) / (max - min)"),
        (f"{FIT} --model.teacher vcc_lightning.ConvTeacher".replace("--model.teacher.width 16", ""), "needs images"),
        ("fit --config vae --model.epsilon 0.5", "the loss would fall to -∞"),
    ],
)
def test_bad_input_is_refused_before_anything_is_written(vcc_command, table, line, cause):
    outcome = vcc_command(line)
    assert outcome.status == 2 and cause in outcome.err and not Path("logs").exists()


def test_a_presets_symbols_give_way_and_so_do_its_vectors(vcc_command):
    assert vcc_command("fit --model.data_dimension 1 --trainer.fast_dev_run true").status == 0
    assert vcc_command(f"fit --config vae {SMALL_FLAGS} --trainer.fast_dev_run true").status == 0


def test_a_variance_that_reaches_its_floor_ends_the_run():
    settings = {"data_dimension": 1, "epsilon": 0.2, "covariance": "diagonal"}
    module = vcc.CommunicationModule(**LINEAR, **settings, hypothesis_shape=[2], recipe="paper")
    module.learner.tied_spread.data[0] = -20
    with pytest.raises(RuntimeError, match=r"on its way to -∞.*variance_floor"):
        fitted(module, max_steps=1)
