"""Users' own functions in `calibrate`, and parameters that differ between people."""

import itertools
import math
import re

import numpy as np
import pandas as pd
import pytest
import torch
from scipy.optimize import minimize
from scipy.special import expit
from scipy.stats import norm
from sklearn.linear_model import LogisticRegression

import vcc_lightning as vcc

pytestmark = pytest.mark.filterwarnings("ignore::vcc_lightning.errors.ResultWarning")
LEVELS = torch.linspace(-2, 2, 5, dtype=torch.float64)
SLOPE = {"slope": (0, 30)}


def psychometric(slope, bias=0.0):
    return torch.stack([0 * LEVELS, slope * LEVELS + bias], 1).log_softmax(1)


def people_with(slopes, trials, rng, biases=0.0):
    ones = rng.binomial(trials, expit(np.outer(slopes, LEVELS) + np.reshape(biases, (-1, 1))))
    rows = [
        (f"p{person:03}", condition, response, own if response else trials - own)
        for (person, condition), own in np.ndenumerate(ones)
        for response in (0, 1)
    ]
    return pd.DataFrame(rows, columns=["participant", "condition", "response", "count"])


def test_twenty_parameters_reach_scikit_learns_logistic_regression():
    rng = np.random.default_rng(0)
    features, names = torch.tensor(rng.normal(size=(80, 20))), [f"w{at}" for at in range(20)]
    ones = rng.binomial(40, expit(features.numpy() @ rng.normal(0, 0.3, 20)))

    def regression(**weights):
        return torch.nn.functional.pad(features @ torch.stack(list(weights.values()))[:, None], (1, 0)).log_softmax(1)

    choices = pd.DataFrame(
        {"condition": np.tile(range(80), 2), "response": np.repeat([1, 0], 80), "count": [*ones, *40 - ones]}
    )
    best = vcc.calibrate(
        regression, choices=choices, parameters=dict.fromkeys(names, (-5, 5)), bootstrap=100
    ).models.iloc[0]
    peer = LogisticRegression(C=1e12, fit_intercept=False, tol=1e-12, max_iter=1000)
    peer.fit(features.repeat(2, 1), choices["response"], choices["count"])
    assert best["converged"] and best[names].tolist() == pytest.approx(peer.coef_[0], abs=1e-4)
    chances = expit(features.numpy() @ peer.coef_[0])
    errors = np.linalg.inv(features.numpy().T * 40 * chances * (1 - chances) @ features.numpy()).diagonal() ** 0.5
    widths = np.array([best[f"{name}_high"] - best[f"{name}_low"] for name in names])
    assert np.median(widths / (2 * 1.96 * errors)) == pytest.approx(1, abs=0.15)


def test_a_function_and_the_table_of_games_give_one_fit():
    words, meanings, lexicon = ["some", "all"], ["part", "whole"], torch.tensor([[1.0, 1], [0, 1]]).double()
    rng, settings = np.random.default_rng(0), {"by": "half", "folds": 3, "bootstrap": 50}
    choices = pd.DataFrame({"participant": np.arange(12).repeat(2), "datum": "some", "hypothesis": meanings * 12})
    choices = choices.assign(count=rng.integers(1, 5, 24) * np.tile([5, 1], 12), half=choices["participant"] % 2)
    games = pd.DataFrame(
        {"game": "g", "datum": ["some", "some", "all"], "hypothesis": ["part", "whole", "whole"], "weight": 1}
    )
    table = vcc.calibrate(games, choices=choices.assign(game="g", role="learner"), **settings)
    own = vcc.calibrate(
        {"listener": lambda alpha: vcc.rsa(lexicon, alpha=alpha).log_learner},
        choices=choices.rename(columns={"datum": "condition", "hypothesis": "response"}),
        parameters={"alpha": (0, 100)},
        conditions=words,
        responses=meanings,
        **settings,
    )
    columns = ["alpha", "alpha_low", "alpha_high", "log_likelihood", "aic", "held_out_log_likelihood"]
    np.testing.assert_allclose(own.models[columns], table.models[columns], atol=2e-3)
    np.testing.assert_allclose(own.groups["alpha"], table.groups["alpha"], atol=1e-4)
    assert own.models["model"].tolist() == ["listener"] and own.comparison["p_value"][0] > 0.05


def test_held_out_scores_come_by_participant_with_the_error_of_their_difference():
    choices = people_with(np.ones(8), 20, np.random.default_rng(0), biases=0.5)
    models = {"plain": lambda slope: psychometric(slope), "biased": psychometric}
    fit = vcc.calibrate(models, choices=choices, parameters=SLOPE | {"bias": (-3, 3)}, folds=8, bootstrap=0)
    scores = fit.people.pivot(index="participant", columns="model", values="held_out_log_likelihood")
    rest, held = choices.query("participant != 'p003'"), choices.query("participant == 'p003'")
    slope = vcc.calibrate(models["plain"], choices=rest, parameters=SLOPE, bootstrap=0).models["slope"][0]
    logs = psychometric(torch.tensor(slope)).numpy()[held["condition"], held["response"]]
    assert scores.loc["p003", "plain"] == pytest.approx(logs @ held["count"], abs=1e-3)
    gaps, first = scores["biased"] - scores["plain"], fit.differences.iloc[0]
    assert first.tolist() == ["biased", "plain", pytest.approx(gaps.sum()), pytest.approx(gaps.std() * math.sqrt(8))]


@pytest.mark.parametrize("trials", [4, 400])
def test_random_effects_are_the_integral_that_scipy_finds(trials):
    rng = np.random.default_rng(0)
    choices = people_with(np.exp(rng.normal(0, 0.5, 12)), trials, rng)
    ones = choices.query("response == 1")["count"].to_numpy().reshape(12, 5)
    fit = vcc.calibrate(psychometric, choices=choices, parameters=SLOPE, random_effects="slope")
    best, logs = fit.models.iloc[0], np.linspace(-5, math.log(30), 4001)
    chances = expit(np.exp(logs)[:, None] * LEVELS.numpy()).clip(1e-300, 1 - 1e-16)
    likelihoods = np.log(chances) @ ones.T + np.log1p(-chances) @ (trials - ones).T

    def posteriors(mean, spread):
        return np.exp(likelihoods - likelihoods.max(0)) * norm.pdf(logs, mean, spread)[:, None] * (logs[1] - logs[0])

    peer = minimize(lambda at: -np.log(posteriors(*at).sum(0)).sum(), [0, 0.5], bounds=[(-2, 2), (0.01, 2)], tol=1e-12)
    assert best["converged"] and best["log_likelihood"] == pytest.approx(likelihoods.max(0).sum() - peer.fun, abs=0.03)
    assert [math.log(best["slope"]), best["slope_sd"]] == pytest.approx(peer.x, abs=0.01)
    weights = 0
    for median, spread in itertools.product(np.linspace(0.3, 2.5, 30), np.linspace(0.01, 1.5, 30)):
        joint = posteriors(math.log(median), spread) + 1e-300
        weights += joint / joint.sum(0) * joint.sum(0).prod()
    weights /= weights.sum(0)
    np.testing.assert_allclose(fit.people["slope"], np.exp(logs) @ weights, rtol=0.01)
    np.testing.assert_allclose(fit.people["slope_low"], np.exp(logs[(weights.cumsum(0) < 0.025).sum(0)]), rtol=0.02)
    assert len(fit.people_figure().axes) == 1


@pytest.mark.slow
def test_identical_people_have_no_spread_and_two_parameters_may_vary():
    rng = np.random.default_rng(0)
    choices = people_with(np.ones(40), 20, rng, biases=norm.ppf((np.arange(40) + 0.5) / 40, 0.3, 0.8))
    parameters = SLOPE | {"bias": (-5, 5)}
    best = vcc.calibrate(psychometric, choices=choices, parameters=parameters, random_effects=parameters).models.iloc[0]
    assert best["slope_sd"] < 0.15 and best["slope_sd_low"] == 0 and best["bias_sd_low"] < 0.8 < best["bias_sd_high"]


@pytest.mark.slow
@pytest.mark.parametrize("spread", [0, 0.5])
def test_the_intervals_of_random_effects_hold_the_truth(spread):
    rng, rows = np.random.default_rng(1), []
    for _ in range(200):
        choices = people_with(slopes := np.exp(rng.normal(0, spread, 40)), 4, rng)
        fit = vcc.calibrate(psychometric, choices=choices, parameters=SLOPE, random_effects="slope")
        best, people = fit.models.iloc[0], fit.people
        held = [
            best[f"{name}_low"] <= truth <= best[f"{name}_high"] for name, truth in (("slope", 1), ("slope_sd", spread))
        ]
        rows.append(
            [*held, ((people["slope_low"] <= slopes) & (slopes <= people["slope_high"])).mean(), best["slope_sd"]]
        )
    print("FIGURES", np.mean(rows, 0), np.median(rows, 0)[3])
    assert np.mean(rows, 0)[:3].min() > 0.9 and np.median(rows, 0)[3] == pytest.approx(spread, abs=0.1)


def test_the_command_fits_random_effects_to_games(vcc_command):
    rng, games = np.random.default_rng(0), {"game": "g", "datum": ["some", "some", "all"], "weight": 1}
    pd.DataFrame(games | {"hypothesis": ["part", "whole", "whole"]}).to_csv("games.csv", index=False)
    parts = rng.binomial(
        60, [vcc.rsa([[1, 1], [0, 1]], alpha=own).learner[0, 0] for own in np.exp(rng.normal(0.4, 0.6, 30))]
    )
    choices = {
        "participant": np.tile(range(30), 2),
        "hypothesis": np.repeat(["part", "whole"], 30),
        "count": [*parts, *60 - parts],
    }
    pd.DataFrame(choices).assign(game="g", role="learner", datum="some").to_csv("choices.csv", index=False)
    outcome = vcc_command(
        "calibrate --games games.csv --choices choices.csv --random_effects alpha --folds 2 --out fit"
    )
    median, spread = (tuple(map(float, own)) for own in re.findall(r"\[(\S+), (\S+)\]", outcome.out))
    assert median[0] < math.exp(0.4) < median[1] and spread[0] < 0.6 < spread[1] and "standard error" in outcome.out
    assert len(pd.read_csv("fit/people.csv")) == 30


@pytest.mark.parametrize(
    ("function", "settings", "cause"),
    [
        (
            lambda slope: psychometric(slope) + 0 * (20 - slope + LEVELS).log()[:, None],
            {},
            r"at slope = [\d.]+, .* NaN for the condition 0",
        ),
        (
            lambda slope: psychometric(slope).exp(),
            {"conditions": "abcde"},
            r"slope = 15, .* sum to 3.718.* condition 'a'",
        ),
        (lambda slope: psychometric(slope)[:, 0], {}, r"slope = 15, .* shape \[5\], and not \[conditions, responses\]"),
        (lambda slope: psychometric(slope.detach()), {}, "torch's operations"),
        (lambda slope, noise: psychometric(slope), {}, "takes 'noise'"),
        (psychometric, {"parameters": SLOPE | {"noise": (0, 1)}}, "'noise', which no function takes"),
        (psychometric, {"parameters": {"slope": (3, 1)}}, "finite range"),
        (psychometric, {"responses": ["no", "yes"]}, "unknown response '0'"),
        (psychometric, {"depth": 2}, "depth is for a table of games"),
        (psychometric, {"random_effects": "bias"}, "one or two of the free parameters"),
    ],
)
def test_a_function_that_goes_wrong_is_named_with_its_values(function, settings, cause):
    with pytest.raises(ValueError, match=cause):
        vcc.calibrate(
            function, choices=people_with([1, 1], 5, np.random.default_rng(0)), **{"parameters": SLOPE} | settings
        )
