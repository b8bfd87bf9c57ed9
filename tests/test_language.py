"""The measures of a language, on languages whose values are known."""

import itertools
import math
from functools import cache

import numpy as np
import pytest
from scipy.stats import spearmanr
from sklearn.metrics import normalized_mutual_info_score

import vcc_lightning as vcc

GRID = np.array(list(itertools.product(range(4), repeat=2)))


def test_a_position_for_each_attribute_is_perfectly_compositional():
    scores = vcc.language_metrics(GRID[:, ::-1] + 1, attributes=GRID)
    assert [scores["topographic_similarity"], scores["positional_disentanglement"]] == pytest.approx([1, 1])
    assert (scores["mean_length"], scores["distinct_messages"], scores["position_use"]) == (2, 16, [4, 4])
    assert scores["position_entropy"] == pytest.approx([math.log(4)] * 2)


def test_free_word_order_keeps_only_the_bag_of_symbols():
    words = GRID + np.array([1, 5])
    scores = vcc.language_metrics(np.concatenate([words, words[:, ::-1]]), attributes=np.tile(GRID, (2, 1)))
    assert [scores["bag_of_symbols_disentanglement"], scores["positional_disentanglement"]] == pytest.approx([1, 0])


def test_a_sum_and_a_difference_tell_nothing_alone():
    grid = np.array(list(itertools.product(range(3), repeat=2)))
    scores = vcc.language_metrics(grid @ [[1, 1], [1, 2]] % 3 + 1, attributes=grid)
    assert scores["positional_disentanglement"] == pytest.approx(0, abs=1e-12) and scores["distinct_messages"] == 9


@cache
def levenshtein(one, other):
    if not (one and other):
        return len(one + other)
    ways = levenshtein(one[1:], other) + 1, levenshtein(one, other[1:]) + 1
    return min(*ways, levenshtein(one[1:], other[1:]) + (one[0] != other[0]))


@pytest.mark.parametrize("seed", range(3))
def test_varying_lengths_take_the_edit_distance(seed):
    rng = np.random.default_rng(seed)
    words, labels = [tuple(rng.integers(1, 4, rng.integers(6))) for _ in GRID], rng.integers(3, size=16)
    scores = vcc.language_metrics([[*word, *[0] * (5 - len(word))] for word in words], GRID, labels)
    pairs = [
        (levenshtein(words[a], words[b]), (GRID[a] != GRID[b]).sum()) for a, b in itertools.combinations(range(16), 2)
    ]
    assert scores["topographic_similarity"] == pytest.approx(spearmanr(pairs).statistic)
    assert scores["mean_length"] == pytest.approx(np.mean([len(word) for word in words]))
    assert scores["normalised_mutual_information"] == pytest.approx(
        normalized_mutual_info_score(labels, list(map(str, words)))
    )


def test_what_a_constant_language_leaves_undefined_is_none():
    scores = vcc.language_metrics(np.ones((16, 2)), attributes=GRID)
    assert scores["topographic_similarity"] is scores["positional_disentanglement"] is None


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (([[1, 2], [1]],), "pad short messages"),
        (([[0.5]],), "whole numbers"),
        (([[1], [2]], [[0]]), "with N = 2"),
        (([[1], [2]], None, [0, np.nan]), r"labels\[1\] has a missing value"),
    ],
)
def test_bad_input_is_refused_by_name(arguments, cause):
    with pytest.raises(ValueError, match=cause):
        vcc.language_metrics(*arguments)


def test_one_attribute_alone_has_no_disentanglement():
    scores = vcc.language_metrics([[1, 2], [2, 2], [3, 1]], attributes=["a", "b", "c"])
    assert scores["positional_disentanglement"] is scores["bag_of_symbols_disentanglement"] is None
