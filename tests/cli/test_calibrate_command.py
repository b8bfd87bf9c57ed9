"""`vcc calibrate`: the tables that it reads, what it refuses, and what it prints and writes."""

import json
import math
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from experiments import TIED_GAME, games_table
from forms import FORMS, saved
from matplotlib.image import imread

import vcc_lightning as vcc
from vcc_lightning._utils.terminal import log_progress
from vcc_lightning.calibration.figures import likelihood_figure, shares_figure
from vcc_lightning.tables.choices import read_choices
from vcc_lightning.tables.games import read_games

GAMES = """game,datum,hypothesis,weight,hypothesis_prior,cost
g,some,part,1,0.5,0
g,some,whole,1,0.5,0
g,all,part,0,0.5,0
g,all,whole,1,0.5,0
"""
CHOICES = """game,role,datum,hypothesis,count,participant
g,learner,some,part,85,ann
g,learner,some,whole,15,ann
g,learner,all,part,2,ann
"""
COMMAND = "calibrate --games games.csv --choices choices.csv --leave_out_false"


@pytest.fixture(autouse=True)
def files(empty_working_directory):
    Path("games.csv").write_text(GAMES)
    Path("choices.csv").write_text(CHOICES)


def edit(name, old, new):
    text = Path(name).read_text()
    assert old in text
    Path(name).write_text(text.replace(old, new))


def strict(text):
    return json.loads(text, parse_constant=pytest.fail)


def test_the_table_ranks_the_models_above_the_baselines(vcc_command):
    outcome = vcc_command(f"{COMMAND} --depth 1 0")
    lines = [" ".join(line.split()) for line in outcome.out.splitlines()]
    assert outcome.status == 0 and lines[0] == "100 choices by 1 participant in 1 game, without 2 that a zero rules out"
    assert lines[3].startswith("depth 1, every 2.222 [") and lines[3].endswith("] -42.27 86.5 89.1")
    assert {"literal listener -69.31 138.6 138.6", "chance -69.31 138.6 138.6"} < set(lines)
    assert lines[-1].startswith("Lowest AIC: depth 1, every, 52.1 below")
    assert "rules out 2 of 102 choices" in outcome.err and "Fitted 2 models in" in outcome.err


def test_the_json_is_strict_and_is_what_python_gets(vcc_command):
    edit("choices.csv", ",15,", ",0,")
    values = strict(vcc_command(f"{COMMAND} --depth 0 --depth 1 1 --free cost --json").out)
    best, literal = values["models"]
    assert (best["depth"], best["prior_at"], best["alpha_status"], best["alpha_high"]) == (
        1,
        "every",
        "upper bound",
        "inf",
    )
    assert (best["cost"], best["cost_status"], best["delta"], best["delta_status"]) == (
        None,
        "undetermined",
        0,
        "fixed",
    )
    assert (literal["alpha"], literal["parameters"], best["parameters"]) == (None, 0, 1)
    assert (values["format_version"], values["choices"], values["left_out"], values["free"]) == (1, 85, 2, ["cost"])
    with pytest.warns(UserWarning) as caught:
        result = vcc.calibrate(
            pd.read_csv("games.csv"), choices=Path("choices.csv"), depth=[0, 1], free="cost", leave_out_false=True
        )
    assert [str(warning.message) for warning in caught] == values["warnings"]
    assert result.models["log_likelihood"].tolist() == [model["log_likelihood"] for model in values["models"]]
    assert list(result.models) == list(best) and "upper bound" in repr(result)


def test_the_table_shows_no_number_that_the_choices_do_not_give(vcc_command):
    edit("choices.csv", ",15,", ",0,")
    assert "bound 100 [5." in vcc_command(COMMAND).out
    edit("choices.csv", "some,part", "all,whole")
    shown = vcc_command(COMMAND).out
    assert "undetermined [0, inf]" in shown and "no model does better than the baseline: literal listener" in shown


def test_out_holds_the_json_the_predictions_and_the_figures(vcc_command):
    for name in ("games.csv", "choices.csv"):
        edit(name, "some", "=1+1")
        edit(name, "\ng,", "\n$g_,")
    outcome = vcc_command(f"{COMMAND} --depth 1 2 --json --out results")
    assert strict(outcome.out) == strict(Path("results/calibration.json").read_text())
    cells = pd.read_csv("results/predictions.csv").query("depth == 2")
    assert cells["datum"].tolist() == ["'=1+1", "'=1+1", "all", "all"]
    assert (cells["count"].tolist(), cells["left_out"].tolist()) == ([85, 15, 2, 0], [False, False, True, False])
    assert cells["observed"].tolist() == pytest.approx([0.85, 0.15, math.nan, math.nan], nan_ok=True)
    assert cells["predicted"].tolist() == pytest.approx([0.85, 0.15, 0, 1], abs=1e-6)
    assert all(imread(f"results/{name}.png").std() > 0.05 for name in ("shares", "likelihood"))


@pytest.mark.filterwarnings("ignore::vcc_lightning.errors.ResultWarning")
def test_the_figures_draw_the_shares_and_the_likelihood():
    result = vcc.calibrate("games.csv", choices="choices.csv", bootstrap=0, leave_out_false=True)
    markers = shares_figure(result).axes[0].collections[0].get_offsets()
    assert np.asarray(markers) == pytest.approx(np.array([[0.85, 0.85], [0.15, 0.15]]), abs=1e-6)
    axes = likelihood_figure(result).axes[0]
    alphas, heights = axes.lines[0].get_data()
    in_view = (axes.get_xlim()[0] < alphas) & (alphas < axes.get_xlim()[1])
    exact = 85 * np.log(2**alphas + 1) - 100 * np.log(2**alphas + 2)
    assert in_view.sum() > 50 and heights[in_view] == pytest.approx(exact[in_view], abs=0.05)
    literal = vcc.calibrate("games.csv", choices="choices.csv", depth=0)
    assert not likelihood_figure(literal).axes[0].lines and shares_figure(literal).axes[0].collections


@pytest.mark.filterwarnings("ignore::vcc_lightning.errors.ResultWarning")
def test_progress_names_the_model_on_standard_error(capsys):
    with log_progress("calibrating", "vcc_lightning.calibration", delay=0.001, interval=0.001):
        vcc.calibrate("games.csv", choices="choices.csv", depth=[1, 2])
    printed = capsys.readouterr()
    assert "model 2 of 4 (depth 2, every)" in printed.err and not printed.out


def test_an_unconverged_fit_fails_the_command(vcc_command):
    games_table([TIED_GAME]).to_csv("games.csv", index=False)
    Path("choices.csv").write_text("game,role,datum,hypothesis,count\ng,learner,0,0,30\ng,learner,0,2,70\n")
    outcome = vcc_command(f"{COMMAND} --depth 20 30 40 --bootstrap 0")
    assert outcome.status == 1 and "(NOT converged)" in outcome.out and "did not converge" in outcome.err


@pytest.mark.parametrize("form", FORMS)
def test_every_form_of_table_reads_the_same(form):
    def read(rows, reader, *more):
        # These forms make the first column R's row names.
        numbered = [[str(at) if at else "id", *row] for at, row in enumerate(rows)]
        return reader(saved(numbered if form.startswith("write.") else rows, form), *more)[0]

    games = [
        ["Game", "datum", "hypothesis", "weight", "Hypothesis prior", "cost"],
        ["007", "none", "café", True, 0.25, 0.5],
        ["007", "none", "NA", 0.5, 0.75, 0.5],
        ["007", "two words", "NA", 1, None, 0],
        ["7", "1", "1", 1, None, None],
    ]
    first, second = read(games, read_games)
    assert (first.name, first.data, first.hypotheses) == ("007", ["none", "two words"], ["café", "NA"])
    assert (first.lexicon.tolist(), first.costs.tolist()) == ([[1, 0.5], [0, 1]], [0.5, 0])
    assert (first.hypothesis_prior.tolist(), second.hypothesis_prior.tolist(), second.costs.tolist()) == (
        [0.25, 0.75],
        [1],
        [0],
    )
    trials = [
        ["game", "role", "datum", "hypothesis", "participant"],
        ["007", "learner", "none", "NA", "01"],
        ["7", "teacher", "1", "1", "1"],
        ["007", "teacher", "two words", "café", "01"],
    ]
    choices = vars(read(trials, read_choices, [first, second]))
    columns = [np.asarray(column).tolist() for column in choices.values()]
    assert columns[:6] == [[0, 1, 0], [1, 0, 0], [0, 0, 1], [1, 0, 0], [1, 1, 1], [0, 1, 0]]


def test_labels_match_however_pandas_holds_them():
    games, _ = read_games({"game": [1.0, 1.0], "datum": ["e\u0301", "x"], "hypothesis": [2, 3], "weight": [True, True]})
    rows = {
        "game": ["1"],
        "role": pd.Categorical(["learner"]),
        "datum": ["\u00e9"],
        "hypothesis": pd.array([3], "Int64"),
    }
    choices, _ = read_choices(pd.DataFrame(rows, index=["first"]), games)
    assert (choices.datum.tolist(), choices.hypothesis.tolist()) == ([0], [1])


@pytest.mark.parametrize(
    ("name", "old", "new", "message"),
    [
        ("choices", "g,learner,all", "h,learner,all", ", line 4, column 'game': unknown game 'h'; the games are 'g'"),
        (
            "choices",
            "all,part",
            "most,part",
            ", line 4, column 'datum': unknown datum 'most'; the game 'g' has 'some', 'all'",
        ),
        ("choices", "some,whole", "some,NA", ", line 3, column 'hypothesis': unknown hypothesis 'NA'"),
        ("choices", "some,whole", "some,", ", line 3, column 'hypothesis': the hypothesis is missing"),
        ("choices", "learner,all", "listener,all", ", line 4, column 'role': unknown role 'listener'"),
        ("choices", ",15,", ",-15,", ", line 3, column 'count': the count -15 is negative"),
        ("choices", ",15,", ",,", ", line 3, column 'count': the count is missing"),
        ("choices", ",15,", ",many,", ", line 3, column 'count': 'many' is not a number"),
        ("choices", ",15,", ",inf,", ", line 3, column 'count': the value is infinite"),
        ("choices", ",15,", ",1e308,", ", line 3, column 'count': the counts pass 10,000,000,000"),
        ("choices", "15,ann", "15,", ", line 3, column 'participant': the participant is missing"),
        ("choices", "role", "side", ", line 1 has no column 'role'"),
        ("choices", "participant", "Count", " has more than one column named 'count'"),
        ("choices", CHOICES.partition("\n")[2], "", " has no rows"),
        ("choices", CHOICES.partition("\n")[2], "g,learner,some,part,0,ann", " has no choices: every count is 0"),
        (
            "games",
            "all,part,0,0.5",
            "all,part,0,0.4",
            ", line 4, column 'hypothesis_prior': 0.4 disagrees with 0.5 in line 2",
        ),
        ("games", "all,whole,1,0.5,0", "all,whole,1,0.5,2", ", line 5, column 'cost': 2 disagrees with 0 in line 4"),
        ("games", "whole,1,0.5", "whole,1,", ", line 3, column 'hypothesis_prior': the hypothesis 'whole' has no"),
        ("games", "all,whole,1", "all,whole,", ", line 5, column 'weight': the weight is missing"),
        (
            "games",
            "all,whole",
            "some,whole",
            ", line 5, column 'datum': the pair 'some', 'whole' of the game 'g' is already in line 3",
        ),
        ("games", ",1,", ",0,", ", line 2, column 'weight': every weight of the game 'g' is 0"),
        ("games", ",0.5,", ",0,", ", line 2, column 'hypothesis_prior': in the game 'g', no hypothesis has both"),
    ],
)
def test_a_mistake_in_a_table_is_named_with_its_line(vcc_command, name, old, new, message):
    edit(f"{name}.csv", old, new)
    outcome = vcc_command(f"{COMMAND} --out results")
    assert (outcome.status, outcome.out, outcome.err.count("\n")) == (2, "", 1) and not Path("results").exists()
    assert outcome.err.startswith(f"vcc: error: {name}.csv{message}")


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--depth -1", "depth must be a whole number, 0 or more; got -1"),
        ("--depth 1.5", "--depth: invalid depth value"),
        ("--prior_at first", "prior_at must be one of 'every', 'pragmatic', 'last'; got 'first'"),
        ("--free epsilon", "free must be one of 'alpha', 'delta', 'cost', 'lapse', 'informativity', 'context_prior';"),
        ("--bootstrap -1", "bootstrap must be a whole number"),
        ("--bootstrap 100000000000", "bootstrap must be at most 20,000"),
        ("--games absent.csv", "there is no file absent.csv"),
        ("--out games.csv", "--out must be a folder"),
        ("--choices predictions.csv --out .", "would replace the input predictions.csv"),
    ],
)
def test_a_mistake_in_the_flags_is_named(vcc_command, flags, message):
    Path("predictions.csv").touch()
    outcome = vcc_command(f"{COMMAND} {flags}")
    assert (outcome.status, outcome.err.count("\n")) == (2, 1) and message in outcome.err


def test_a_mistake_in_python_is_named():
    choices = pd.read_csv("choices.csv")
    for arguments, message in (
        ({"choices": [1, 2]}, "choices must be a DataFrame or a file's path"),
        ({"choices": choices.assign(count=[1, -1, 1])}, "choices, row 1, column 'count': the count -1 is negative"),
        ({"choices": choices.assign(datum=None)}, "choices, row 0, column 'datum': the datum is missing"),
        ({"choices": choices.tail(1)}, "a zero weight or prior rules out every choice"),
        ({"choices": choices, "depth": []}, "depth is empty"),
    ):
        with pytest.raises(ValueError, match=message):
            vcc.calibrate("games.csv", **arguments)


def test_what_may_be_a_mistake_is_said_aloud(vcc_command):
    edit("games.csv", "hypothesis_prior", "prior")
    edit("games.csv", "g,all,whole", "G,all,whole")
    Path("choices.csv").write_text(
        "game,role,datum,hypothesis,count,subject_id,rt\ng,learner,some,part,.85,1,3\ng,learner,some,whole,.15,1,2"
    )
    said = vcc_command(f"{COMMAND} --bootstrap 10").err
    assert "'prior' of games.csv is not used" in said and "name it 'participant'" in said and "'rt' of" not in said
    assert "the counts look like shares" in said and "10 bootstrap samples cannot make a 95% interval" in said
    assert "games without choices: 'G'" in said
