"""Rational Speech Acts with a speaker who has seen only part of the world."""

import json

import numpy as np
import pandas as pd
import pytest
import torch
from helpers import cases, random_game

import vcc_lightning as vcc

CASES = cases("observations")["cases"]
ARGUMENTS = ("observations", "hypothesis_prior", "data_costs", "alpha", "depth")
WORDS = pd.DataFrame(CASES[2]["lexicon"], CASES[2]["data"], ["h0", "h1", "h2", "h3"])
SEEN = pd.DataFrame(CASES[2]["observations"], ["saw 0", "saw 1", "saw 2"], WORDS.columns)


@pytest.mark.filterwarnings("ignore:.*no datum")
@pytest.mark.parametrize("case", CASES, ids=lambda case: case["name"])
def test_the_enumerated_cases(case):
    result = vcc.rsa(case["lexicon"], **{name: case[name] for name in ARGUMENTS})
    for role in ("teacher", "learner"):
        np.testing.assert_allclose(getattr(result, role), case[role], rtol=0, atol=1e-12)


def test_an_observation_that_no_datum_fits_is_named():
    with pytest.warns(UserWarning, match="'saw 0'"):
        vcc.rsa(WORDS[1:], observations=SEEN)


@pytest.mark.parametrize("settings", [{"depth": 0}, {"depth": 3, "alpha": 2}, {"delta": 1}, {"prior_at": "last"}])
def test_seeing_the_hypothesis_is_plain_rsa(settings):
    lexicon, priors = random_game(0, 4, 5, 0.3)
    settings = settings | {"hypothesis_prior": priors["hypothesis_prior"]}
    plain, seen = vcc.rsa(lexicon, **settings), vcc.rsa(lexicon, observations=np.eye(5), **settings)
    for field in ("teacher", "learner", "success"):
        np.testing.assert_allclose(getattr(seen, field), getattr(plain, field), rtol=0, atol=1e-12)


def test_labels_are_matched_by_name():
    wanted, result = vcc.rsa(WORDS, observations=SEEN), vcc.rsa(WORDS, observations=SEEN.iloc[::-1, ::-1])
    pd.testing.assert_frame_equal(result.teacher[SEEN.index], wanted.teacher)
    with pytest.raises(ValueError, match="h9"):
        vcc.rsa(WORDS, observations=SEEN.rename(columns={"h0": "h9"}))


def test_a_batch_is_its_members_and_has_their_gradients():
    generator = torch.Generator().manual_seed(0)
    lexicon, tables = (torch.rand(shape, generator=generator).double() + 0.1 for shape in ((3, 4), (2, 5, 4)))

    def learner(lexicon, tables):
        return vcc.rsa(lexicon, observations=tables / tables.sum(-2, keepdim=True), alpha=2, depth=2).learner

    torch.testing.assert_close(learner(lexicon, tables)[1], learner(lexicon, tables[1]))
    assert torch.autograd.gradcheck(learner, (lexicon.requires_grad_(), tables.requires_grad_()), fast_mode=True)


def test_a_listener_who_does_not_know_what_the_speaker_saw_sums_that_out():
    tables = {"some": SEEN, "all": pd.DataFrame(np.eye(4), WORDS.columns, WORDS.columns)}
    result = vcc.rsa(WORDS, observations=tables, context_prior={"some": 3}, alpha=2)
    said = {name: vcc.rsa(WORDS, observations=table, alpha=2).teacher @ table for name, table in tables.items()}
    joint = 3 * said["some"] + said["all"]
    pd.testing.assert_frame_equal(result.learner, joint.div(joint.sum(axis=1), axis=0))
    np.testing.assert_allclose(result.context_posterior["all"], said["all"].sum(axis=1) / joint.sum(axis=1))


def test_the_command_reads_and_writes_observations(vcc_command):
    WORDS.to_csv("words.csv")
    SEEN.to_csv("seen.csv", sep=";", decimal=",")
    line, wanted = "rsa words.csv --observations seen.csv --alpha 2", vcc.rsa(WORDS, observations=SEEN, alpha=2)
    np.testing.assert_allclose(json.loads(vcc_command(f"{line} --json").out)["teacher"], wanted.teacher)
    assert "saw 2" in vcc_command(f"{line} --out out").out
    pd.testing.assert_frame_equal(pd.read_csv("out/teacher.csv", index_col=0), wanted.teacher, check_names=False)
