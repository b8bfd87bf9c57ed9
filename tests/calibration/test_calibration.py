"""Estimates and intervals, against closed forms, a plain script with SciPy, and the figures for real choices."""

import math
import warnings

import numpy as np
import pandas as pd
import pytest
import torch
from experiments import (
    KEYS,
    TIED_GAME,
    cells,
    chances,
    games_from,
    games_table,
    log_likelihood,
    random_games,
    simulated,
)
from scipy.optimize import brentq, minimize, minimize_scalar
from scipy.special import expit
from scipy.stats import binom, chi2

import vcc_lightning as vcc
from vcc_lightning.calibration.counts import ChoiceCounts
from vcc_lightning.calibration.games import Design
from vcc_lightning.calibration.optimize import fit_model
from vcc_lightning.calibration.parameters import PARAMETERS, ParameterSpace
from vcc_lightning.tables.choices import read_choices
from vcc_lightning.tables.games import read_games

pytestmark = pytest.mark.filterwarnings("error")
# "some" is true of both. With a flat prior, a listener at depth 1 hears it as "part" with odds 2^α + 1.
SCALAR = pd.DataFrame(
    {"game": "g", "datum": ["some", "some", "all"], "hypothesis": ["part", "whole", "whole"], "weight": 1}
)
GAMES = random_games(0, [(2, 3), (3, 3), (4, 3), (3, 6), (3, 3)])
DROP = chi2.ppf(0.95, 1) / 2


def counts(*rows, game="g"):
    return pd.DataFrame([(game, *row) for row in rows], columns=[*KEYS, "count"])


def heard_some(part, whole):
    return counts(("learner", "some", "part", part), ("learner", "some", "whole", whole))


def alpha_for(share):
    return math.log2(share / (1 - share) - 1)


def calibrated(games, choices, **settings):
    """The best model's row, the whole result, and the warnings as one text."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        result = vcc.calibrate(games, choices=choices, **settings)
    assert all(warning.filename == __file__ for warning in caught)
    messages = (str(warning.message) for warning in caught)
    return result.models.iloc[0], result, "\n".join(own for own in messages if "no participant column" not in own)


@pytest.mark.parametrize(
    ("free", "left_out", "expected"),
    [
        (
            [],
            68,
            {("last", 1): (2.435, 0, -658.26), ("last", 5): (0.893, 0, -651.09), ("every", 2): (1.484, 0, -698.08)},
        ),
        (
            ["lapse"],
            0,
            {
                ("last", 1): (2.676, 0.148, -928.08),
                ("last", 5): (0.933, 0.149, -920.38),
                ("every", 2): (1.877, 0.174, -952.46),
            },
        ),
    ],
)
def test_the_choices_of_frank_and_colleagues_give_the_known_fits(real_data, free, left_out, expected):
    files = (real_data / "pragmods" / name for name in ("games.csv", "choices.csv"))
    _, result, said = calibrated(
        *files, depth=[1, 2, 5], prior_at=["last", "every"], leave_out_false=not free, bootstrap=0
    )
    assert (result.choices, result.left_out, result.games) == (1274 - left_out, left_out, 19)
    assert "rules out 68 of 1,274 choices" in said and ("left out" in said) == bool(left_out)
    models = result.models.set_index(["prior_at", "depth"])
    assert models.index[0] == ("last", 5)
    for key, (alpha, lapse, height) in expected.items():
        assert models.loc[key, ["alpha", "lapse"]].tolist() == pytest.approx([alpha, lapse], abs=0.001)
        assert models.loc[key, "log_likelihood"] == pytest.approx(height, abs=0.01)


def test_one_share_has_a_closed_form():
    model, result, said = calibrated(SCALAR, heard_some(850, 150), bootstrap=4000)
    height = 850 * math.log(0.85) + 150 * math.log(0.15)
    assert (model.alpha_status, model.converged, said) == ("estimated", True, "")
    assert model.alpha == pytest.approx(alpha_for(0.85), abs=1e-5)
    assert [model.log_likelihood, model.aic, model.bic] == pytest.approx(
        [height, 2 - 2 * height, math.log(1000) - 2 * height]
    )
    exact = [alpha_for(count / 1000) for count in binom.interval(0.95, 1000, 0.85)]
    # One trial moves α by about 0.014.
    assert [model.alpha_low, model.alpha_high] == pytest.approx(exact, abs=0.03)
    assert result.baselines["name"].tolist() == ["literal listener", "chance"]
    assert result.baselines["log_likelihood"].tolist() == pytest.approx([1000 * math.log(0.5)] * 2)


@pytest.mark.parametrize(
    ("depth", "prior_at", "free"),
    [
        (1, "pragmatic", ["delta", "cost", "lapse"]),
        (2, "every", ["cost"]),
        (2, "pragmatic", ["lapse"]),
        (3, "last", []),
    ],
)
def test_a_plain_script_finds_the_same_maximum(depth, prior_at, free):
    truth = {"alpha": 1.5} | {name: {"delta": 0.7, "cost": 2, "lapse": 0.1}[name] for name in free}
    form = {"depth": depth, "prior_at": prior_at}
    choices = simulated(GAMES, 2000, np.random.default_rng(0), **form, **truth)
    model, result, said = calibrated(games_table(GAMES), choices, **form, free=free, bootstrap=0)
    peer = minimize(
        lambda values: -log_likelihood(GAMES, choices, **form, **dict(zip(truth, values, strict=True))),
        list(truth.values()),
        bounds=[(value / 2, 2 * value) for value in truth.values()],
        tol=1e-13,
    )
    assert (said, model.parameters) == ("", len(truth))
    assert model[list(truth)].tolist() == pytest.approx(peer.x, rel=1e-3)
    assert model.log_likelihood == pytest.approx(-peer.fun, abs=1e-5)
    predicted = cells(GAMES).merge(result.predictions, on=KEYS)["predicted"]
    assert predicted.to_numpy() == pytest.approx(chances(GAMES, **form, **model[list(truth)]), abs=1e-10)


def test_the_models_are_ranked_beside_the_baselines():
    choices = simulated(GAMES, 500, np.random.default_rng(1), depth=2, prior_at="last", alpha=2, lapse=0.1)
    settings = {"depth": range(3), "prior_at": ["every", "last"], "free": "lapse", "bootstrap": 0}
    model, result, _ = calibrated(games_table(GAMES), choices, **settings)
    assert (model.depth, model.prior_at) == (2, "last") and result.models["aic"].is_monotonic_increasing
    baselines, literal = result.baselines.set_index("name"), result.models.query("depth == 0").set_index("prior_at")
    for name, prior_at in (("literal listener", "last"), ("literal, with prior", "every")):
        peer = minimize_scalar(
            lambda lapse, prior_at=prior_at: -log_likelihood(GAMES, choices, depth=0, prior_at=prior_at, lapse=lapse),
            bounds=(0, 1),
        )
        for row in (baselines.loc[name], literal.loc[prior_at]):
            assert (row.parameters, row.alpha_status) == (1, "unused") and math.isnan(row.alpha)
            assert [row.lapse, row.log_likelihood] == pytest.approx([peer.x, -peer.fun], abs=1e-4)
    assert baselines.loc["chance", "log_likelihood"] == pytest.approx(log_likelihood(GAMES, choices, lapse=1))


def test_a_choice_whose_probability_underflows_still_counts():
    game = SCALAR.assign(cost=[2000.0, 2000, 0])
    spoken = [("teacher", "some", "whole", 1e-3), ("teacher", "all", "whole", 1)]
    other = SCALAR.assign(game="free", cost=0.0)
    choices = pd.concat([counts(*spoken), heard_some(8500, 1500).assign(game="free")])
    model, result, _ = calibrated(pd.concat([game, other]), choices, bootstrap=0)

    def height(alpha):
        share = (2**alpha + 1) / (2**alpha + 2)
        return 8500 * math.log(share) + 1500 * math.log1p(-share) - 1e-3 * alpha * (2000 + math.log(2))

    assert result.predictions["predicted"].min() == 0 and result.left_out == 0
    assert model.alpha == pytest.approx(minimize_scalar(lambda alpha: -height(alpha), (1, 3)).x, abs=1e-5)
    assert model.log_likelihood == pytest.approx(height(model.alpha), abs=1e-8)


def test_the_higher_of_two_peaks_is_found_in_each_sample():
    # One game's costs ask for an α near 1, and another's for one near 50. Lapses excuse whichever is missed.
    played = {"wide": (1, 1, 140, 60), "narrow": (1, 0.03, 180, 60), "false": (0, 0, 900, 100)}
    rows, chosen = [], []
    for name, (weight, cost, cheap, dear) in played.items():
        rows += [(name, "cheap", "x", 1, 0), (name, "dear", "x", weight, cost)]
        chosen.append(counts(("teacher", "cheap", "x", cheap), ("teacher", "dear", "x", dear), game=name))
    table = pd.DataFrame(rows, columns=["game", "datum", "hypothesis", "weight", "cost"])
    games, _ = read_games(table)
    tally = ChoiceCounts.of(games, read_choices(pd.concat(chosen), games)[0], keep_ruled_out=True)
    model = Design.of(games, tally.chosen).model(1, "every", ParameterSpace.of(PARAMETERS, {"alpha", "lapse"}, 1, {}))
    fit = fit_model(model, torch.tensor(tally.chosen["count"].to_numpy()), torch.tensor(tally.samples(200, 0)))
    alphas, lapses = (side.ravel() for side in np.meshgrid(np.geomspace(0.2, 100, 400), np.linspace(0.1, 0.4, 100)))
    cheap = (1 - lapses) * expit(np.outer([1, 0.03, np.inf], alphas)) + lapses / 2
    logs = np.log(np.stack([cheap, 1 - cheap], 1).reshape(6, -1))
    brute = np.array([(sample @ logs).max() for sample in (tally.chosen["count"].to_numpy(), *tally.samples(200, 0))])
    found = np.append(fit.log_likelihood, fit.refits.log_likelihoods)
    assert np.all(found > brute - 1e-4) and np.all(found < brute + 0.02)
    best = calibrated(table, pd.concat(chosen), free="lapse")[0]
    assert best.alpha_low < 1.5 and best.alpha_high > 40


def test_what_zeros_rule_out_is_left_out_or_explained_by_lapses():
    games = pd.concat(
        [SCALAR, pd.DataFrame([("g", "all", "none", 0), ("g", "all", "unheard of", 1)], columns=SCALAR.columns)]
    )
    games["hypothesis_prior"] = [1, 1, 1, 1, 0]
    odd = counts(("learner", "all", "part", 3), ("learner", "all", "unheard of", 2), ("teacher", "all", "none", 1.5))
    choices = pd.concat([heard_some(85, 15), odd])
    settings = {"depth": [0, 1], "prior_at": ["every", "last"], "bootstrap": 0}
    model, result, said = calibrated(games, choices, leave_out_false=True, **settings)
    assert (result.choices, result.left_out) == (100, 6.5) and "rules out 6.5 of 106.5 choices" in said
    assert model.log_likelihood == pytest.approx(85 * math.log(0.85) + 15 * math.log(0.15))
    assert np.isfinite(result.models["log_likelihood"]).all()
    model, result, said = calibrated(games, choices, free="lapse", **settings)
    assert (result.choices, result.left_out) == (106.5, 0) and "left out" not in said
    best = result.predictions.merge(result.models.head(1)[["depth", "prior_at"]]).set_index(KEYS[1:])["predicted"]
    assert best["learner", "all", "part"] == pytest.approx(model.lapse / 4)
    # With no true word to say, the teacher can only guess.
    assert best["teacher"].tolist() == pytest.approx([0.5, 0.5]) and best.sum() == pytest.approx(3)


def test_a_parameter_on_a_bound_has_a_one_sided_interval():
    model, _, said = calibrated(SCALAR, heard_some(40, 0))
    assert (model.alpha, model.alpha_high, model.alpha_status) == (100, math.inf, "upper bound")
    assert model.alpha_low == pytest.approx(alpha_for(math.exp(-DROP / 40)), rel=0.02)
    assert said == "alpha ends on its upper bound"
    model, _, said = calibrated(SCALAR, heard_some(20, 80))
    high = brentq(lambda share: binom.logpmf(20, 100, 2 / 3) - binom.logpmf(20, 100, share) - DROP, 2 / 3, 0.9)
    assert (model.alpha, model.alpha_low, model.alpha_status) == (0, 0, "lower bound")
    assert model.alpha_high == pytest.approx(alpha_for(high), rel=0.05) and said == "alpha ends on its lower bound"
    # Every sample has a lapse rate of 0, which does not make it certain.
    model, _, _ = calibrated(
        SCALAR, pd.concat([heard_some(85, 15), counts(("learner", "all", "whole", 200))]), free="lapse"
    )
    assert (model.lapse, model.lapse_status, model.alpha_status) == (0, "lower bound", "estimated")
    assert model.lapse_high == pytest.approx(2 * (1 - math.exp(-DROP / 200)), rel=0.05)


def test_a_parameter_that_may_be_infinite_says_so():
    model, _, said = calibrated(SCALAR, heard_some(39, 1))
    assert (model.alpha_status, model.alpha_high) == ("estimated", math.inf) and "no upper limit on alpha" in said
    assert model.alpha == pytest.approx(alpha_for(39 / 40), abs=1e-4) and 2 < model.alpha_low < model.alpha - 1
    # Lapses alone could explain the misses, though no sample of two like people shows that.
    each = pd.concat([heard_some(18.5, 1.5), counts(("learner", "all", "whole", 95), ("learner", "all", "part", 5))])
    twins, _, _ = calibrated(SCALAR, pd.concat(each.assign(participant=name) for name in "ab"), free="lapse")
    assert (twins.alpha_status, twins.alpha_high) == ("estimated", math.inf) and twins.alpha_low < twins.alpha - 1


@pytest.mark.parametrize("trials", [1e3, 1e9])
def test_the_interval_narrows_with_the_root_of_the_trials(trials):
    model, _, said = calibrated(SCALAR, heard_some(0.85 * trials, 0.15 * trials), bootstrap=2000)
    error = 1.96 * math.sqrt(0.85 * 0.15 / trials)
    assert model.alpha_high - model.alpha_low == pytest.approx(
        alpha_for(0.85 + error) - alpha_for(0.85 - error), rel=0.1
    )
    assert not said


@pytest.mark.parametrize(
    ("choices", "free", "undetermined"),
    [
        pytest.param(counts(("learner", "all", "whole", 50)), [], ["alpha"], id="no effect"),
        pytest.param(heard_some(3, 0), [], ["alpha"], id="too few"),
        pytest.param(heard_some(850, 150), ["lapse"], ["alpha", "lapse"], id="one share for two"),
        pytest.param(heard_some(850, 150), ["delta"], ["alpha", "delta"], id="a curved ridge"),
        pytest.param(heard_some(850, 150), ["cost"], ["cost"], id="no costs"),
    ],
)
def test_what_the_choices_do_not_determine_gets_no_number(choices, free, undetermined):
    model, _, said = calibrated(SCALAR, choices, free=free, bootstrap=40)
    assert [name for name in ("alpha", *free) if model[f"{name}_status"] == "undetermined"] == undetermined
    assert all(math.isnan(model[name]) and f"do not determine {name}" in said for name in undetermined)
    shares = choices["count"] / choices["count"].sum()
    assert model.converged and model.log_likelihood == pytest.approx(
        (choices["count"] * np.log(shares + (shares == 0))).sum(), abs=1e-6
    )


def test_the_profile_is_the_best_that_the_others_can_do():
    choices = simulated(GAMES, 100, np.random.default_rng(2), alpha=2, lapse=0.2)
    model, result, _ = calibrated(games_table(GAMES), choices, free="lapse", bootstrap=0)
    profile = result.profiles.query("parameter == 'alpha'")
    assert profile["value"].iloc[[0, -1]].tolist() == [0, 100]
    for alpha, height in profile[["value", "log_likelihood"]].to_numpy()[::6]:
        peer = minimize_scalar(
            lambda lapse, a=alpha: -log_likelihood(GAMES, choices, alpha=a, lapse=lapse), bounds=(0, 1)
        )
        assert model.log_likelihood - height == pytest.approx(model.log_likelihood + peer.fun, rel=0.01, abs=1e-5)


def test_the_costs_units_do_not_matter():
    choices, games = simulated(GAMES, 300, np.random.default_rng(3), alpha=2, cost=1.5), games_table(GAMES)
    seconds, milliseconds = (
        calibrated(games.assign(cost=games["cost"] * unit), choices, free="cost", bootstrap=40)[0] for unit in (1, 1000)
    )
    columns = ["cost", "cost_low", "cost_high"]
    assert (1000 * milliseconds[columns]).tolist() == pytest.approx(seconds[columns].tolist(), rel=1e-4)


def test_participants_are_resampled_whole():
    # Half of them nearly always draw the implicature, so their trials are far from independent.
    choices = pd.concat(heard_some(part, 50 - part).assign(participant=at) for at, part in enumerate([49, 36] * 20))
    named, result, said = calibrated(SCALAR, choices, bootstrap=2000)
    all_reduce_mean, _, _ = calibrated(SCALAR, choices.drop(columns="participant"))
    assert (result.participants, result.resampled, said) == (40, "participants", "")
    exact = [alpha_for((36 + 13 * keen / 40) / 50) for keen in binom.interval(0.95, 40, 0.5)]
    assert [named.alpha_low, named.alpha_high] == pytest.approx(exact, abs=0.03)
    assert named.alpha == all_reduce_mean.alpha and named.alpha_high - named.alpha_low > 2 * (
        all_reduce_mean.alpha_high - all_reduce_mean.alpha_low
    )


def test_samples_that_cannot_vary_give_no_false_confidence():
    all_reduce_mean, _, _ = calibrated(SCALAR, heard_some(850, 150))
    alone, result, said = calibrated(SCALAR, heard_some(850, 150).assign(participant="me"))
    assert alone.equals(all_reduce_mean) and result.resampled == "trials" and "there is one participant" in said
    twins, _, said = calibrated(SCALAR, pd.concat(heard_some(425, 75).assign(participant=name) for name in "ab"))
    assert "vary too little" in said and "only 2 participants" in said
    assert [twins.alpha_low, twins.alpha_high] == pytest.approx(
        [all_reduce_mean.alpha_low, all_reduce_mean.alpha_high], abs=0.06
    )
    # Each trial has a game to itself.
    games = pd.concat(SCALAR.assign(game=at) for at in range(200))
    trials = [(at, "learner", "some", "part" if at < 170 else "whole") for at in range(200)]
    spread, _, said = calibrated(games, pd.DataFrame(trials, columns=KEYS), bootstrap=1000)
    exact = [alpha_for(count / 200) for count in binom.interval(0.95, 200, 0.85)]
    assert [spread.alpha_low, spread.alpha_high] == pytest.approx(exact, abs=0.12) and not said


def test_the_intervals_depend_on_the_seed_and_the_choices_alone():
    games, choices = games_table(GAMES), simulated(GAMES, 30, np.random.default_rng(4), alpha=2)
    trials = choices.loc[choices.index.repeat(choices["count"]), KEYS].sample(frac=1, random_state=0)
    state = torch.get_rng_state()
    first, _, _ = calibrated(games, choices)
    with torch.inference_mode():
        _, among_others, _ = calibrated(games, trials, depth=[3, 1])
    reseeded, _, _ = calibrated(games, choices, seed=1)
    assert first.equals(among_others.models.query("depth == 1").iloc[0]) and state.equal(torch.get_rng_state())
    assert reseeded.alpha == first.alpha and reseeded.alpha_low != first.alpha_low


def test_a_fit_to_rounding_errors_says_so():
    choices = counts(("learner", 0, 0, 30), ("learner", 0, 2, 70))
    _, result, said = calibrated(games_table([TIED_GAME]), choices, depth=[2, 20], bootstrap=0)
    assert said.count("rounding may have broken") == 1 and "broken (depth 20, every)" in said
    assert result.models.query("depth == 2")["log_likelihood"].item() == pytest.approx(100 * math.log(0.5))


def test_a_likelihood_that_is_all_rounding_noise_is_reported_as_unconverged():
    choices = counts(("learner", 0, 0, 30), ("learner", 0, 2, 70))
    _, result, said = calibrated(games_table([TIED_GAME]), choices, depth=[20, 30, 40], bootstrap=40)
    failed = result.models.query("not converged")["depth"]
    assert len(failed) and all(f"the fit did not converge (depth {depth}, every)" in said for depth in failed)
    assert "bootstrap fits did not converge" in said


@pytest.mark.slow
@pytest.mark.timeout(3600)
def test_the_intervals_cover_the_truth(real_data):
    table = pd.read_csv(real_data / "pragmods" / "games.csv")
    games, truth, rows = games_from(table), {"alpha": 2, "delta": 1, "lapse": 0.1}, []
    for seed in range(200):
        choices = simulated(games, 60, np.random.default_rng(seed), prior_at="last", **truth)
        rows.append(calibrated(table, choices, prior_at="last", free=["delta", "lapse"], seed=seed)[0])
    fits = pd.DataFrame(rows)
    covered = {
        name: ((fits[f"{name}_low"] <= value) & (value <= fits[f"{name}_high"])).mean() for name, value in truth.items()
    }
    print(f"covered: {covered}\n{fits[list(truth)].median()}\n{fits.filter(like='_status').value_counts()}")
    assert fits["converged"].all() and all(0.88 <= share <= 0.99 for share in covered.values())


@pytest.mark.slow
def test_the_intervals_allow_for_people_who_differ():
    games, alphas = random_games(0, [(3, 3)] * 20), [0.8, 2.5]
    table, model, settings = games_table(games), {"depth": 2, "lapse": 0.1}, {"depth": 2, "free": "lapse"}
    population = cells(games).assign(count=sum(chances(games, alpha=alpha, **model) for alpha in alphas))
    truth, covered = calibrated(table, population, **settings, bootstrap=0)[0].alpha, []
    for seed in range(200):
        rng = np.random.default_rng(seed)
        people = (
            simulated(games, 3, rng, alpha=rng.choice(alphas), **model).assign(participant=at) for at in range(30)
        )
        named = pd.concat(people)
        fits = (
            calibrated(table, rows, **settings, seed=seed)[0] for rows in (named, named.drop(columns="participant"))
        )
        covered.append([fit.alpha_low <= truth <= fit.alpha_high for fit in fits])
    by_participant, by_trial = np.mean(covered, 0)
    print(f"covered: {by_participant} by participant, {by_trial} by trial")
    assert by_trial < 0.88 <= by_participant <= 0.99
