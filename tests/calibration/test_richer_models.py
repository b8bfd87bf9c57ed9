"""Contexts, utilities, the limit, groups and folds, against plain scripts with SciPy."""

import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from contexts import PoliteGame
from experiments import cells, games_table, log_likelihood, random_games, simulated
from scipy.optimize import minimize, minimize_scalar

import vcc_lightning as vcc

UTILITIES = ["utility_social", "utility_face"]
TRUTH = (2.0, 0.6, -0.4)
GAMES = random_games(0, [(3, 3), (4, 3)])


def people(alphas, trials=60):
    rng = np.random.default_rng(0)
    rows = [simulated(GAMES, trials, rng, alpha=alpha).assign(participant=f"p{at}") for at, alpha in enumerate(alphas)]
    return rows, pd.concat(rows).query("count > 0")


def best_alpha(choices):
    found = minimize_scalar(
        lambda alpha: -log_likelihood(GAMES, choices, alpha=alpha), bounds=(0, 20), options={"xatol": 1e-9}
    )
    return found.x, -found.fun


def test_utility_weights_over_contexts_are_the_maximum_of_a_plain_likelihood():
    game = PoliteGame()
    choices = game.simulated(2000, np.random.default_rng(0), *TRUTH)
    found = minimize(
        lambda point: -choices["count"] @ np.log(game.chances(*point).ravel()), TRUTH, method="Powell", tol=1e-12
    )
    model = vcc.calibrate(game.table, choices=choices, free=UTILITIES, bootstrap=0).models.iloc[0]
    assert model[["alpha", *UTILITIES]].tolist() == pytest.approx(found.x, abs=1e-4)
    assert (model["log_likelihood"], model["parameters"]) == (pytest.approx(-found.fun, abs=1e-6), 3)


def test_a_question_in_the_table_is_the_question_of_rsa():
    game, labels = PoliteGame(), {"h0": "low", "h1": "low", "h2": "high"}
    table = game.table.drop(columns=UTILITIES)
    table["question"] = table["hypothesis"].map(labels).where(table["context"] == "kind")
    choices = game.simulated(500, np.random.default_rng(0), 2, 0, 0)
    result = vcc.calibrate(table, choices=choices, depth=2, bootstrap=0)
    wanted = vcc.rsa(
        dict(enumerate(game.lexicons)),
        alpha=result.models["alpha"][0],
        depth=2,
        context_prior={0: 2},
        question={1: list(labels.values())},
    )
    for role in ("teacher", "learner"):
        rows = result.predictions[result.predictions["role"] == role]
        assert rows.pivot(index="datum", columns="hypothesis", values="predicted").to_numpy() == pytest.approx(
            getattr(wanted, role)
        )


@pytest.mark.slow
def test_intervals_over_contexts_cover_the_truth():
    game, rng, covered = PoliteGame(), np.random.default_rng(0), []
    for seed in range(150):
        result = vcc.calibrate(game.table, choices=game.simulated(600, rng, *TRUTH), free=UTILITIES, seed=seed)
        low, high = (result.models.loc[0, [f"{n}_{end}" for n in ("alpha", *UTILITIES)]] for end in ("low", "high"))
        covered.append((low.to_numpy() <= TRUTH) & (high.to_numpy() >= TRUTH))
    print(np.mean(covered, 0))
    assert np.mean(covered, 0).min() >= 0.9


def test_the_limit_is_where_the_levels_lead_and_wins_on_its_own_choices():
    games = random_games(0, [(4, 4)])
    games[0].lexicon += 0.02
    choices = simulated(games, 20_000, np.random.default_rng(0), depth=500)
    models = vcc.calibrate(games_table(games), choices=choices, depth=[1, "limit"], bootstrap=0).models
    assert models.loc[0, ["depth", "alpha", "alpha_status", "parameters"]].tolist() == ["limit", 1, "fixed", 0]
    assert models["log_likelihood"][0] == pytest.approx(log_likelihood(games, choices, depth=500), abs=1e-6)


def test_each_person_gets_their_own_maximum_and_likelihood_ratio_interval():
    each, choices = people([0.7, 2, 4])
    result = vcc.calibrate(games_table(GAMES), choices=choices, by="participant", bootstrap=0)
    for own, row in zip(each, result.groups.itertuples(), strict=True):
        assert (row.alpha, row.log_likelihood) == pytest.approx(best_alpha(own), abs=1e-4)
        drops = [row.log_likelihood - log_likelihood(GAMES, own, alpha=end) for end in (row.alpha_low, row.alpha_high)]
        assert drops == pytest.approx([1.92, 1.92], abs=0.03)
    # No resample of 199 comes near people who differ so much.
    assert result.comparison["p_value"][0] == 1 / 200
    assert result.comparison["bic"][0] < result.comparison["shared_bic"][0]


def test_folds_hold_out_whole_people():
    each, choices = people([0.7, 2, 4])
    result, wanted = vcc.calibrate(games_table(GAMES), choices=choices, folds=3, bootstrap=0), 0
    for own in each:
        others = cells(GAMES).assign(count=sum(rows["count"] for rows in each) - own["count"])
        wanted += log_likelihood(GAMES, own, alpha=best_alpha(others)[0])
    assert result.models["held_out_log_likelihood"][0] == pytest.approx(wanted, abs=1e-3)
    # The baselines have nothing to fit.
    assert result.baselines["held_out_log_likelihood"].tolist() == pytest.approx(result.baselines["log_likelihood"])


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"folds": 4}, r"more folds \(4\) than participants \(3\)"),
        ({"folds": 1}, "folds must be 2 or more"),
        ({"by": "condition"}, "by is 'condition', but choices has no such column"),
        ({"free": "utility_social"}, "free must be one of"),
        ({"depth": "deep"}, "or 'limit'"),
    ],
)
def test_bad_settings_are_refused_by_name(settings, cause):
    with pytest.raises(ValueError, match=cause):
        vcc.calibrate(games_table(GAMES), choices=people([1, 1, 1])[1], **settings)


def test_the_limit_takes_no_contexts():
    game = PoliteGame()
    with pytest.raises(ValueError, match="takes no contexts"):
        vcc.calibrate(game.table, choices=game.simulated(9, np.random.default_rng(0), *TRUTH), depth="limit")


def test_the_command_reports_groups_and_folds(vcc_command):
    games_table(GAMES).to_csv("games.csv", index=False)
    people([0.7, 2, 4])[1].assign(Condition=lambda rows: rows["participant"] == "p0").to_csv("choices.csv", index=False)
    line = "calibrate --games games.csv --choices choices.csv --depth 1 limit --by condition --folds 3 --bootstrap 0"
    outcome = vcc_command(f"{line} --out fit")
    groups, stored = pd.read_csv("fit/groups.csv"), json.loads(Path("fit/calibration.json").read_text())
    assert outcome.status == 0 and "held out" in outcome.out and f"{groups['alpha'][0]:.3g}"[:3] in outcome.out
    assert [row["group"] for row in stored["groups"]] == ["True", "False"] * 2
    assert Path("fit/groups.png").exists()
