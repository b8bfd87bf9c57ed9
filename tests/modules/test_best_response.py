"""`exact` gives the best teacher for the trained learner, and the network's departures from it are counted."""

import shutil

import numpy as np
import pandas as pd
import pytest
import torch
from helpers import STORED, paper_mixture
from parts import IGNORED, ROWS, fitted, small_module
from scipy.special import softmax

import vcc_lightning as vcc

pytestmark = pytest.mark.filterwarnings(IGNORED)
FAR = 50 + 100 * torch.randn(40, 2, generator=torch.Generator().manual_seed(0))


def log_learner(agents, rows, size=3):
    return agents.infer(range(size)).log_prob(rows.double()[:, None]).numpy()


def test_without_delta_it_is_bayes_rule_and_a_warning_counts_the_rows_that_differ():
    module, _ = fitted(small_module(epsilon=0.5, data_prior=[1, 2, 3]), max_steps=20)
    wanted = softmax(np.log([1, 2, 3]) + log_learner(module, FAR) / 0.5, 1)
    np.testing.assert_allclose(module.teach(FAR, exact=True).probs, wanted, atol=1e-4)
    apart = (np.abs(module(FAR).probs.detach().numpy() - wanted).sum(1) / 2 > 0.1).sum()
    with pytest.warns(UserWarning, match=f"on {apart} of 40 hypotheses.*exact=True"):
        module.teach(FAR)


def test_with_delta_a_checkpoint_alone_gives_the_solvers_answer():
    _, path = fitted(small_module(delta=3, data_prior=[1, 2, 3]), max_steps=20)
    module = vcc.CommunicationModule.load_from_checkpoint(path)
    wanted = vcc.best_teacher(-log_learner(module, ROWS).T, delta=3, data_prior=[1, 2, 3]).teacher.T
    # The potentials come from rows drawn with replacement.
    np.testing.assert_allclose(module.teach(ROWS, exact=True).probs, wanted, atol=0.02)
    module.delta = 1
    with pytest.raises(ValueError, match="needs the training data"):
        module.teach(ROWS, exact=True)


def test_a_first_release_checkpoint_gets_its_potentials_from_the_runs_data():
    run = vcc.load(STORED / "runs_1/mixture_imitating")
    rows = paper_mixture(3).sample(20_000, torch.Generator().manual_seed(0))
    wanted = vcc.best_teacher(-log_learner(run, rows).T, delta=2).teacher.T
    np.testing.assert_allclose(run.teach(rows, exact=True).probs, wanted, atol=0.02)


def test_on_a_lexicon_it_answers_the_trained_learner():
    run = vcc.load(STORED / "runs_1/lexicon_paper")
    learner = run.infer(list("abcd")).probs
    np.testing.assert_allclose(run.teach(list("xyz"), exact=True).probs, (learner / learner.sum(0)).T, atol=1e-12)


def test_predict_offers_it_and_says_how_many_rows_differ(vcc_command):
    shutil.copytree(STORED / "runs_1/points", "run")
    pd.DataFrame(rows := (FAR.double() - 50) / 5).to_csv("far.csv", index=False)
    outcome = vcc_command("predict --ckpt_path run --data.path far.csv --out network.csv")
    assert vcc_command("predict --ckpt_path run --data.path far.csv --out exact.csv --exact").status == 0
    network, exact = (pd.read_csv(f"{name}.csv")["q_0"] for name in ("network", "exact"))
    np.testing.assert_allclose(exact, softmax(log_learner(vcc.load("run"), rows, 2), 1)[:, 0], atol=1e-9)
    assert f"on {((network - exact).abs() > 0.1).sum()} of 40 hypotheses" in outcome.out and "--exact" in outcome.out


def test_a_learner_of_another_family_has_moments_in_the_datas_units():
    belief = vcc.load(STORED / "runs_1/own_agents").infer([0, 1])
    torch.manual_seed(0)
    sample = belief.sample((200_000,))
    torch.testing.assert_close(belief.mean, sample.mean(0), atol=0.01, rtol=0)
    torch.testing.assert_close(belief.stddev, sample.std(0), atol=0.01, rtol=0)
