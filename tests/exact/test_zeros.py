import json
import math
from itertools import combinations

import numpy as np
import pandas as pd
import pytest
from helpers import l1, plain_alternation, random_game
from hypothesis import given
from hypothesis import strategies as st
from scipy.linalg import block_diag

import vcc_lightning as vcc

pytestmark = pytest.mark.filterwarnings("error")
seeds = st.integers(0, 10**6)


def limit_by_subsets(lexicon, mu, nu):
    """Peels off the smallest of the most overloaded sets of hypotheses, by trying them all, and scales each."""
    plan, data, hypotheses = np.zeros(lexicon.shape), np.ones(len(mu), bool), list(range(len(nu)))
    while hypotheses:
        subsets = [list(part) for size in range(len(hypotheses)) for part in combinations(hypotheses, size + 1)]
        loads = np.array([nu[part].sum() / mu[data & lexicon[:, part].any(1)].sum() for part in subsets])
        columns = subsets[np.argmax(loads > loads.max() * (1 - 1e-13))]
        rows = data & lexicon[:, columns].any(1)
        block = np.ix_(rows, columns)
        for rounds in (200, 5_000, 100_000):
            plan[block] = plain_alternation(lexicon[block], rounds, mu[rows], nu[columns])[0]
            if l1(plan[block].sum(1), loads.max() * mu[rows]) < 1e-13:
                break
        data, hypotheses = data & ~rows, [h for h in hypotheses if h not in columns]
    return plan


def test_a_triangular_lexicon_ends_on_its_diagonal():
    result = vcc.solve([[1, 1], [0, 1]])
    assert result.teacher_plan.tolist() == result.learner_plan.tolist() == [[0.5, 0], [0, 0.5]]
    assert result.converged and result.bottleneck is None
    slow = vcc.solve([[1, 1], [0, 1]], rounds=500)
    assert l1(slow.teacher_plan, result.teacher_plan) == pytest.approx(1 / 1000, rel=0.01) and not slow.converged


@given(seeds, st.lists(st.integers(1, 4), min_size=2, max_size=8), st.sampled_from([0, 2, math.inf]))
def test_shuffled_block_triangles_end_on_their_diagonal_blocks(seed, sizes, delta):
    rng, count = np.random.default_rng(seed), sum(sizes)
    blocks = [rng.uniform(0.5, 2, (size, size)) for size in sizes]
    lexicon = block_diag(*blocks)
    lexicon += np.triu(rng.random((count, count))) * (lexicon == 0)
    even = [np.full(size, 1 / count) for size in sizes]
    expected = block_diag(*(plain_alternation(block, 60, p, p)[0] for block, p in zip(blocks, even, strict=True)))
    shuffle = np.ix_(rng.permutation(count), rng.permutation(count))
    plan = vcc.solve(lexicon[shuffle], delta=delta).teacher_plan
    assert l1(plan, expected[shuffle]) < 1e-13 and not plan[expected[shuffle] == 0].any()


@given(seeds, st.integers(2, 9), st.integers(2, 5), st.booleans())
def test_any_pattern_matches_a_search_over_all_subsets(seed, data, hypotheses, even):
    lexicon, priors = random_game(seed, data, hypotheses, zeros=0.85)
    if even:
        priors = {key: np.full(len(values), 1 / len(values)) for key, values in priors.items()}
    expected = limit_by_subsets(lexicon, *priors.values())
    result = vcc.solve(lexicon, **priors)
    assert l1(result.teacher_plan, expected) < 1e-9 and np.array_equal(result.teacher_plan == 0, expected == 0)
    excess = l1(expected.sum(1), priors["data_prior"]) / 2
    if excess < 1e-9:
        assert result.bottleneck is None
    else:
        found = result.bottleneck
        assert set(found.data) == set(np.flatnonzero(lexicon[:, found.hypotheses].any(1)))
        assert found.hypothesis_mass - found.data_mass == pytest.approx(excess)


def test_the_teaching_grids_match_their_known_limits(real_data):
    problems = json.loads((real_data / "teaching_grids" / "problems.json").read_text())
    lexicons = np.array([[np.ravel(problem[name]) for name in "ABCD"] for problem in problems], float).swapaxes(1, 2)
    assert len(lexicons) == 40
    with pytest.warns(UserWarning, match=r"in member \[2\], left out the data 5, .* likewise in 33 more"):
        plans = vcc.solve(lexicons).teacher_plan
    for lexicon, plan in zip(lexicons, plans, strict=True):
        used = lexicon.any(1)
        game = lexicon[used], np.full(used.sum(), 1 / used.sum()), np.full(4, 1 / 4)
        assert l1(plan[used], limit_by_subsets(*game)) < 1e-9
        early, late = (l1(plan[used], plain_alternation(game[0], rounds, *game[1:])[0]) for rounds in (100, 1_000))
        assert late < early / 5 + 1e-12


def test_a_bottleneck_is_a_result_with_names():
    lexicon = pd.DataFrame([[1, 0, 0], [1, 0, 0], [1, 1, 1]], index=["a", "b", "thing"], columns=["x", "y", "z"])
    result = vcc.solve(lexicon)
    assert l1(result.teacher_plan, np.array([[1, 0, 0], [1, 0, 0], [0, 2, 2]]) / 6) < 1e-15
    assert l1(result.learner_plan, np.array([[2, 0, 0], [2, 0, 0], [0, 1, 1]]) / 6) < 1e-15
    assert result.converged and result.cc == pytest.approx(math.log(2) / 3)
    found = result.bottleneck
    assert (found.hypotheses, found.data, found.underused_data) == (("y", "z"), ("thing",), ("a", "b"))
    with pytest.raises(ValueError, match=r"infeasible.*'y', 'z'.*'thing'"):
        vcc.solve(lexicon, delta=math.inf)


def test_a_tie_in_decimal_priors_is_a_tie():
    priors = {"data_prior": [0.1, 0.2, 0.7], "hypothesis_prior": [0.3, 0.7]}
    for lexicon in ([[1, 1], [1, 1], [0, 1]], [[1, 0], [1, 0], [1, 1]]):
        result = vcc.solve(lexicon, **priors)
        assert np.count_nonzero(result.teacher_plan) == 3 and result.bottleneck is None


@pytest.mark.parametrize("rare", [1e-20, 1e-200])
def test_rare_data_and_hypotheses_keep_their_digits(rare):
    """The rare corner is a game of its own, which the common hypothesis is too well served to enter."""
    lexicon = [[1, 0, 0], [1, 2, 1], [0, 1, 3]]
    result = vcc.solve(lexicon, data_prior=[1, rare, rare], hypothesis_prior=[1, 2 * rare, 2 * rare])
    share = 6**0.5 / (1 + 6**0.5)
    assert l1(result.learner, [[1, 0, 0], [0, share, 1 - share], [0, 1 - share, share]]) < 1e-11


def test_idle_data_and_hypotheses_are_left_out_by_name():
    lexicon = pd.DataFrame([[2, 0, 1], [0, 0, 0], [1, 0, 3]], index=["a", "mute", "b"], columns=["x", "unsaid", "y"])
    with pytest.warns(UserWarning) as caught:
        result = vcc.solve(lexicon, delta=math.inf, data_prior=[1, 5, 3], hypothesis_prior=[1, 9, 1])
    assert [str(warning.message).split(",")[0] for warning in caught] == [
        "left out the datum 'mute'",
        "left out the hypothesis 'unsaid'",
    ]
    alone = vcc.solve([[2, 1], [1, 3]], data_prior=[1, 3])
    assert l1(result.teacher_plan.iloc[::2, ::2], alone.teacher_plan) < 1e-14
    assert not result.teacher["unsaid"].any() and not result.learner.loc["mute"].any()
    assert result.loss == pytest.approx(alone.loss)
    with pytest.warns(UserWarning, match="left out the datum 1, with a prior of 0"):
        result = vcc.solve([[2, 1], [5, 5], [1, 3]], data_prior=[1, 0, 3])
    assert l1(result.teacher_plan[::2], alone.teacher_plan) < 1e-14


def test_sparse_feature_norms_are_solved():
    lexicon, _ = random_game(0, 2_000, 300, zeros=0.998)
    result = vcc.solve(lexicon > 0)
    plan, use = result.teacher_plan, result.teacher_plan.sum(1)
    # No hypothesis uses a datum while it has a less used one: the condition for the least KL(f_T | μ).
    least = np.where(lexicon > 0, use[:, None], np.inf).min(0)
    assert np.abs(use[:, None] / least - 1)[plan > 0].max() < 1e-11
    assert result.converged and result.cc > 0 and not plan[lexicon == 0].any()
