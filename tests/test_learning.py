"""Messages and games from random weights: the medians of five seeds in docs/background/results.md."""

import itertools
import statistics

import numpy as np
import pandas as pd
import pytest
from scipy.stats import spearmanr

import vcc_lightning as vcc

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("no_figures"), pytest.mark.timeout(3600)]
# No setting was chosen with these seeds in view.
SEEDS = range(20, 25)
GRUS = {"teacher": "vcc_lightning.GRUTeacher", "learner": "vcc_lightning.GRULearner"}
UNORDERED = {"vocabulary_size": 16, "message_length": 4}


def runs(preset, **settings):
    return [vcc.fit(preset, seed=seed, **settings) for seed in SEEDS]


def medians(found, *names):
    table = pd.DataFrame([run.summary for run in found])
    table["gap"] = table["loss"] - table.get("loss_bound", np.nan)
    print("FIGURES", table[list(names)].round(4).to_dict("list"))
    return table[list(names)].median()


def test_every_epsilon_and_delta_trains_to_its_own_objective():
    grid, regrets = list(itertools.product((0, 0.1, 1), (0, 0.5, 2))), []
    weights = np.array([[1, *pair] for pair in grid])
    cells = [runs("ordered", model=UNORDERED | {"epsilon": epsilon, "delta": delta}) for epsilon, delta in grid]
    for same_seed in zip(*cells, strict=True):
        terms = pd.DataFrame([run.summary for run in same_seed])
        losses = weights @ terms[["distortion", "rate", "marginal_kl"]].to_numpy().T
        regrets.append(losses.diagonal() - losses.min(1))
        assert terms["mutual_information"].min() > 1
    print("FIGURES", np.round(regrets, 3).tolist())
    assert np.median(regrets, 0).max() < 0.5 and medians(cells[3], "r_squared")["r_squared"] >= 0.65


def test_ordered_tokens_beat_residual_kmeans():
    ours, peer = medians(runs("ordered"), "r_squared", "residual_kmeans_r_squared")
    assert ours >= 0.71 and ours > peer


def test_the_tokeniser_recovers_the_digits():
    assert medians(runs("tokeniser"), "r_squared", "residual_kmeans_r_squared")["r_squared"] >= 0.76


def test_exact_sums_reach_the_bound():
    assert medians(runs("attributes"), "gap", "success")["gap"] < 0.05


def test_a_language_generalises_to_new_combinations():
    assert medians(runs("triples"), "success", "topographic_similarity")["success"] >= 0.85


def test_frequent_meanings_get_short_messages():
    found = runs("zipf")
    gap, success = medians(found, "gap", "success")
    lengths = [(run.teach([[value] for value in run.attribute_values[0]]).mode > 0).sum(1) for run in found]
    correlations = [spearmanr(1 / np.arange(1, 31), own).statistic for own in lengths]
    print("FIGURES", correlations)
    assert gap <= 0.03 and success >= 0.99 and statistics.median(correlations) < -0.5


def test_seven_noisy_bits_become_an_error_correcting_code():
    model = {"channel": vcc.Messages(2, 7, noise=0.05), "epsilon": 0}
    table = pd.DataFrame({"meaning": list("abcdefghijklmnop") * 2})
    assert medians(runs("attributes", table=table, model=model), "distortion")["distortion"] <= 0.28


def test_recurrent_agents_near_the_bound_too():
    assert medians(runs("attributes", model=GRUS), "gap", "success")["gap"] < 0.1


def test_a_game_in_the_plane_nears_its_bound_and_never_beats_it():
    model = {"vocabulary_size": 16, "likelihood": "contrastive", "candidates": 16, "epsilon": 0.05}
    found = runs("gaussian1", model=model, data={"batch_size": 256}, trainer={"max_steps": 1500})
    assert medians(found, "accuracy", "accuracy_bound", "distortion", "distortion_bound")["accuracy"] >= 0.63
    for summary in (run.summary for run in found):
        assert summary["accuracy"] < summary["accuracy_bound"] + 3 * summary["accuracy_standard_error"]


def test_the_referential_preset_is_won():
    assert medians(runs("referential"), "accuracy", "normalised_mutual_information")["accuracy"] > 0.9
