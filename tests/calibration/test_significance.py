"""Whether people differ, and the contexts' own parameters, in simulated experiments."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from contexts import PoliteGame, plain_contexts
from experiments import cells, chances, games_table, random_games, simulated
from scipy.optimize import minimize

import vcc_lightning as vcc

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")
GAMES = random_games(0, [(3, 3), (4, 3)])
FREE, TRUTH = ["alpha", "context_prior_kind", "informativity_kind"], (2.0, 3.0, 0.4)


def people(alphas, trials, rng):
    tables = {alpha: chances(GAMES, alpha=alpha) for alpha in set(alphas)}
    counts = np.stack([rng.multinomial(trials, tables[alpha] / tables[alpha].sum()) for alpha in alphas])
    person, cell = counts.nonzero()
    return cells(GAMES).iloc[cell].assign(participant=person, count=counts[person, cell])


def p_value(choices, seed=0, by="participant"):
    return vcc.calibrate(games_table(GAMES), choices=choices, by=by, bootstrap=0, seed=seed).comparison["p_value"][0]


def test_many_identical_people_do_not_seem_to_differ_and_unlike_ones_do():
    rng = np.random.default_rng(0)
    assert p_value(people([2] * 300, 10, rng)) > 0.01 >= p_value(people([0.5, 4] * 50, 10, rng))


@pytest.mark.slow
@pytest.mark.timeout(3600)
@pytest.mark.parametrize("trials", [5, 10])
def test_the_p_value_errs_as_often_as_it_says(trials):
    rng = np.random.default_rng(0)
    share = np.mean([p_value(people([2] * 300, trials, rng), seed) <= 0.05 for seed in range(200)])
    print(share)
    assert 0.02 <= share <= 0.08


def conditions(design, rng, effect=1):
    """Two conditions of 20 people, who differ a great deal."""
    alphas = rng.choice([0.5, 6], 40)
    alphas[20:] = effect * (alphas[:20] if design == "within" else alphas[20:])
    choices = people(alphas.tolist(), 150, rng)
    ids = {"one id in both": choices["participant"].replace(39, 0)}.get(design, choices["participant"] % 20)
    return choices.assign(condition=choices["participant"] // 20, participant=ids)


@pytest.mark.parametrize("design", ["within", "numbered anew", "one id in both"])
@pytest.mark.parametrize(("experiments", "most"), [(12, 2), pytest.param(200, 16, marks=pytest.mark.slow)])
def test_an_id_in_two_groups_does_not_make_them_differ(design, experiments, most):
    rng = np.random.default_rng(0)
    found = sum(p_value(conditions(design, rng), seed, "condition") <= 0.05 for seed in range(experiments))
    assert found <= most


def test_an_effect_within_participants_is_found():
    assert p_value(conditions("within", np.random.default_rng(0), effect=2), by="condition") <= 0.05


def test_false_choices_free_the_lapse_rate_unless_they_are_to_be_left_out():
    choices = simulated(GAMES, 20_000, np.random.default_rng(0), alpha=4, lapse=0.1)
    with pytest.warns(UserWarning) as caught:
        kept = vcc.calibrate(games_table(GAMES), choices=choices)
    notes = " ".join(str(warning.message) for warning in caught)
    assert "the lapse rate is free" in notes and "take trials as independent" in notes and "depth 0" not in notes
    assert kept.models.loc[0, ["alpha", "lapse"]].tolist() == pytest.approx([4, 0.1], rel=0.05) and kept.free == [
        "lapse"
    ]
    dropped = vcc.calibrate(games_table(GAMES), choices=choices, leave_out_false=True, bootstrap=0)
    assert dropped.left_out > 0 and dropped.models["alpha"][0] < kept.models["alpha_low"][0]


def test_a_column_of_subjects_is_told_its_name_and_old_groups_are_removed(vcc_command):
    games_table(GAMES).to_csv("games.csv", index=False)
    choices = people([1, 2, 3], 50, np.random.default_rng(0)).rename(columns={"participant": "subject"})
    choices.to_csv("choices.csv", index=False)
    line = "calibrate --games games.csv --choices choices.csv --bootstrap 0 --out fit"
    assert "name it 'participant'" in vcc_command(f"{line} --by subject").err and Path("fit/groups.csv").exists()
    assert vcc_command(line).status == 0 and not list(Path("fit").glob("groups.*"))


def test_a_flag_changes_only_the_contexts_that_it_names(vcc_command):
    PoliteGame().table.drop(columns="game").to_csv("contexts.csv", index=False)
    assert "plain 2, kind 0.9" in vcc_command("rsa contexts.csv --context_prior kind=0.9").out


class MixedGame(PoliteGame):
    def chances(self, alpha, prior, informativity):
        speakers, joint = plain_contexts(
            dict(enumerate(self.lexicons)),
            alpha,
            1,
            np.ones(3),
            np.zeros(4),
            [2, prior],
            [np.arange(3)] * 2,
            [1, informativity],
            self.utilities.sum(0),
        )
        return np.stack([(2 * speakers[0] + prior * speakers[1]) / (2 + prior), joint.sum(0)])

    def fitted(self, choices, **settings):
        return vcc.calibrate(self.table, choices=choices, free=["context_prior", "informativity"], **settings).models


def test_a_contexts_prior_and_informativity_are_the_maximum_of_a_plain_likelihood():
    choices = (game := MixedGame()).simulated(20_000, np.random.default_rng(0), *TRUTH)
    found = minimize(
        lambda at: -choices["count"] @ np.log(game.chances(*at).ravel()), TRUTH, method="Powell", tol=1e-12
    )
    assert game.fitted(choices, bootstrap=0).loc[0, FREE].tolist() == pytest.approx(found.x, abs=1e-3)
    assert found.x == pytest.approx(TRUTH, rel=0.2)


@pytest.mark.slow
def test_their_intervals_cover_the_truth():
    game, rng = MixedGame(), np.random.default_rng(0)
    models = pd.concat([game.fitted(game.simulated(2_000, rng, *TRUTH), seed=seed) for seed in range(150)])
    low, high = (models[[f"{name}_{end}" for name in FREE]].to_numpy() for end in ("low", "high"))
    covered = ((low <= TRUTH) & (high >= TRUTH)).mean(0)
    print(covered)
    assert covered.min() >= 0.9
