"""`teach`, against plain Sinkhorn scaling, Bayes' rule and the closed form of the rate."""

import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from helpers import cases
from numpy.testing import assert_allclose
from scipy.special import logsumexp

import vcc_lightning as vcc

LEXICON = np.array(cases("teaching")["cases"][1]["lexicon"])
TRIANGLE = pd.DataFrame(np.triu(np.ones((3, 3))), ["face", "glasses", "hat"], ["plain", "spectacled", "hatted"])


@pytest.mark.parametrize("case", cases("teaching")["cases"])
def test_beliefs_and_the_rate_match_plain_scaling(case):
    lesson = vcc.teach(case["lexicon"], **{name: case[name] for name in ("target", "shown", "hypothesis_prior")})
    assert_allclose(lesson.beliefs, [case["beliefs"]], atol=1e-11, rtol=0)
    assert lesson.rate == pytest.approx(case["rate"], abs=1e-11)


def test_literal_agents_follow_bayes_rule():
    joint = (LEXICON / LEXICON.sum(0))[[3, 1, 3]].prod(0) * [5, 2, 3]
    lesson = vcc.teach(LEXICON, target=1, shown=[3, 1, 3], agents="literal", hypothesis_prior=[5, 2, 3])
    assert_allclose(lesson.beliefs[0, -1], joint / joint.sum())


@pytest.mark.parametrize("agents", ["cooperative", "literal"])
def test_after_a_thousand_rounds_the_log_odds_have_grown_at_the_rate(agents):
    lesson = vcc.teach([[0.9, 0.1], [0.1, 0.9]], target=0, rounds=1000, episodes=100, agents=agents)
    slopes = (lesson.log_beliefs[:, -1, 0] - logsumexp(lesson.log_beliefs[:, -1, 1:], 1)) / 1000
    assert lesson.converged and lesson.rate == pytest.approx({"cooperative": 1.516, "literal": 1.758}[agents], abs=1e-3)
    assert abs(slopes.mean() - lesson.rate) < 4 * slopes.std() / 10 < 0.03


def test_the_teacher_draws_from_the_scaled_lexicon():
    lesson = vcc.teach(LEXICON, target=1, rounds=1, episodes=20_000)
    assert_allclose(np.bincount(lesson.shown[:, 0]) / 20_000, vcc.solve(LEXICON).teacher[:, 1], atol=0.012)


def test_an_episode_depends_on_the_seed_and_can_be_replayed():
    one, same, other = (vcc.teach(LEXICON, target=1, rounds=6, episodes=30, seed=seed) for seed in (1, 1, 2))
    assert (one.shown == same.shown).all() and (one.shown != other.shown).any()
    assert_allclose(vcc.teach(LEXICON, target=1, shown=one.shown[7]).beliefs[0], one.beliefs[7], atol=1e-12)


def test_with_zeros_one_datum_can_settle_it():
    cooperative, literal = (
        vcc.teach(TRIANGLE, target="spectacled", rounds=3, episodes=50, agents=kind)
        for kind in ("cooperative", "literal")
    )
    assert cooperative.mean_belief.tolist() == pytest.approx([1 / 3, 1, 1, 1]) and cooperative.rate == np.inf
    assert literal.mean_belief[-1] < 0.8 and literal.rate == pytest.approx(np.log(1.5))


def test_beliefs_have_a_gradient():
    def beliefs(lexicon):
        return vcc.teach(lexicon, target=1, shown=[3, 1]).beliefs

    assert torch.autograd.gradcheck(beliefs, torch.tensor(LEXICON, requires_grad=True), fast_mode=True)


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ({"target": "bald"}, "target is 'bald', but the hypotheses are 'plain'"),
        ({"shown": ["glasses", "hat"]}, r"shown\[1\] is impossible: the datum 'hat' is false of the target"),
        ({"shown": ["glasses"], "rounds": 3}, "leave rounds out"),
        ({"hypothesis_prior": [1, 0, 1]}, "its prior is 0"),
        ({"agents": "kind"}, "agents must be one of"),
        ({"episodes": 10**12}, "fewer episodes"),
    ],
)
def test_a_lesson_that_cannot_be_is_refused(arguments, cause):
    with pytest.raises(ValueError, match=cause):
        vcc.teach(TRIANGLE, **{"target": "spectacled"} | arguments)


def test_the_command_prints_and_writes_the_functions_beliefs(vcc_command):
    pd.DataFrame(LEXICON, list("abcd"), ["x", "$y$", "z"]).to_csv("lexicon.csv")
    wanted = vcc.teach(LEXICON, target=1, rounds=5, episodes=200).mean_belief
    line = "teach lexicon.csv --target $y$ --rounds 5 --episodes 200"
    assert f"{wanted[-1]:.4f}" in vcc_command(f"{line} --out lesson").out
    assert_allclose(pd.read_csv("lesson/rounds.csv")["mean_belief"], wanted)
    assert_allclose(json.loads(vcc_command(f"{line} --json").out)["mean_belief"], wanted)
    assert Path("lesson/belief.png").read_bytes().startswith(b"\x89PNG")
