import math

import numpy as np
import pandas as pd
import pytest
from helpers import cases, l1, random_game

import vcc_lightning as vcc

pytestmark = pytest.mark.filterwarnings("error")
CASES = cases("rsa")
SCALARS = [[1, 1, 0], [0, 1, 1], [0, 0, 1]]


@pytest.mark.parametrize("name", CASES)
def test_it_matches_the_published_tables(name):
    case = CASES[name]
    settings = {key: case[key] for key in ("hypothesis_prior", "data_costs", "alpha", "depth", "prior_at")}
    result = vcc.rsa(case["lexicon"], **settings)
    tables = {"teacher": result.teacher, "learner": result.learner, "learner_row": result.learner[case.get("row", 0)]}
    assert max(np.abs(table - case[key]).max() for key, table in tables.items() if key in case) <= case["tolerance"]


def test_it_matches_the_correlations_of_frank_and_colleagues(real_data):
    games, choices, published = (
        pd.read_csv(real_data / "pragmods" / f"{name}.csv") for name in ("games", "choices", "alpha_tuning_with_prior")
    )
    shares = choices["count"] / choices.groupby("game")["count"].transform("sum")
    errors = []
    for depth, rows in published.groupby("depth"):
        learners = {
            name: vcc.rsa(
                game.pivot(index="datum", columns="hypothesis", values="weight"),
                hypothesis_prior=game.groupby("hypothesis")["hypothesis_prior"].first(),
                alpha=rows["alpha"],
                depth=depth,
                prior_at="last",
            ).learner
            for name, game in games.groupby("game")
        }
        predicted = [learners[row.game][row.hypothesis].xs(row.datum, level=1) for row in choices.itertuples()]
        errors += list(np.corrcoef(shares, np.transpose(predicted))[0, 1:] - rows["cor"])
    print(f"largest error in {len(errors)} correlations: {np.abs(errors).max():.1e}")
    assert len(errors) == 306 and np.abs(errors).max() < 1e-12


@pytest.mark.parametrize(("prior_at", "levels"), [("every", (0, 1, 2)), ("pragmatic", (1, 2)), ("last", (2,))])
@pytest.mark.parametrize("delta", [0, 1.5, math.inf])
def test_levels_follow_the_formulas(prior_at, levels, delta):
    lexicon, priors = random_game(1, 4, 3, zeros=0.2)
    nu, costs, alpha, teacher = priors["hypothesis_prior"], np.array([0, 1, 0.3, 0.5]), 1.7, lexicon
    for level in range(3):
        learner = teacher * (nu if level in levels else 1)
        learner /= learner.sum(1, keepdims=True)
        speaker, teacher = teacher, learner**alpha * np.exp(-alpha * costs[:, None])
        teacher /= teacher.sum(0)
        if delta:
            cost = -np.log(learner, where=learner > 0, out=np.full(learner.shape, -np.inf))
            settings = {"data_prior": np.exp(-alpha * costs), "hypothesis_prior": nu}
            teacher = vcc.best_teacher(cost, epsilon=1 / alpha, delta=delta, **settings).teacher
    result = vcc.rsa(
        lexicon, alpha=alpha, depth=2, hypothesis_prior=nu, data_costs=costs, prior_at=prior_at, delta=delta
    )
    assert l1(result.teacher, speaker) < 1e-12 and l1(result.learner, learner) < 1e-12


def test_alpha_zero_is_uniform_and_alpha_infinite_is_an_argmax():
    teacher = vcc.rsa(SCALARS, alpha=[0, 1e4, math.inf], data_costs=[0, 0.1, 0.2]).teacher
    assert l1(teacher[0], [[1, 0.5, 0], [0, 0.5, 0.5], [0, 0, 0.5]]) < 1e-15
    assert l1(teacher[1], teacher[2]) < 1e-15 and teacher[2].tolist() == [[1, 1, 0], [0, 0, 0], [0, 0, 1]]


def test_a_word_whose_chance_underflows_keeps_its_meaning():
    learner = vcc.rsa([[1, 0], [0, 1], [1, 1]], alpha=50, depth=5, data_costs=[0, 0, 100]).learner
    assert l1(learner, [[1, 0], [0, 1], [0.5, 0.5]]) < 1e-11


@pytest.mark.parametrize("delta", [0, 2, math.inf])
def test_idle_words_and_meanings_get_zeros(delta):
    result = vcc.rsa([[1, 0, 1], [0, 0, 0], [1, 0, 2]], delta=delta)
    assert l1(result.teacher[::2, ::2], vcc.rsa([[1, 1], [1, 2]], delta=delta).teacher) < 1e-13
    assert not result.teacher[:, 1].any() and not result.learner[1].any()


def test_depth_zero_is_the_literal_listener():
    with_prior, without = (
        vcc.rsa([[1, 1]], depth=0, hypothesis_prior=[1, 3], prior_at=place).learner for place in ("every", "last")
    )
    assert l1(with_prior, [[0.25, 0.75]]) + l1(without, [[0.5, 0.5]]) < 1e-15
