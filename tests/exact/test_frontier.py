"""The information bottleneck, against a closed form, the World Color Survey and trained networks."""

import json
import math
from itertools import combinations
from pathlib import Path

import lightning
import numpy as np
import pandas as pd
import pytest
import torch
from helpers import SUPPORT, cases
from parts import IGNORED, fitted
from scipy.optimize import minimize_scalar
from scipy.spatial.distance import cdist
from scipy.stats import entropy
from torch.utils.data import DataLoader

import vcc_lightning as vcc

NUMBERS = np.arange(1, 9)
BELIEFS = pd.DataFrame(np.exp(-8 * np.log(NUMBERS[:, None] / NUMBERS) ** 2), *[[f"n{n}" for n in NUMBERS]] * 2)
HALVES = pd.DataFrame([NUMBERS < 4, NUMBERS >= 4], ["few", "many"], BELIEFS.index, float)


@pytest.mark.parametrize("error", [0.05, 0.1, 0.3])
def test_the_noisy_bit_has_its_closed_form_and_turns_silent_on_time(error):
    def loss(flip, epsilon):
        heard = error + flip - 2 * error * flip
        return entropy([heard, 1 - heard]) + epsilon * (math.log(2) - entropy([flip, 1 - flip]))

    epsilons = (1 - 2 * error) ** 2 * np.array([0.1, 0.5, 0.9, 0.99, 1.01, 1.2])
    curve = vcc.frontier([[1 - error, error], [error, 1 - error]], epsilons=epsilons)
    best = [minimize_scalar(loss, bounds=(0, 0.5), args=(e,), options={"xatol": 1e-12}).fun for e in epsilons]
    assert curve.loss == pytest.approx(best, abs=1e-6) and curve.converged.all()
    assert [len(teacher) for teacher in curve.teachers] == [2, 2, 2, 2, 1, 1]


def test_the_answer_at_one_epsilon_does_not_depend_on_the_others():
    whole = vcc.frontier(BELIEFS)
    assert (np.diff(whole.loss[whole.epsilons.argsort()]) > -1e-9).all() and whole.complexity.min() < 1e-6
    for at in range(0, len(whole.epsilons), 37):
        assert vcc.frontier(BELIEFS, epsilons=[whole.epsilons[at]]).loss[0] == pytest.approx(whole.loss[at], abs=1e-4)


def test_languages_are_placed_by_label():
    curve = vcc.frontier(BELIEFS)
    at = np.abs(curve.epsilons - 0.5).argmin()
    with pytest.warns(UserWarning, match="left out the language 'gappy', which never names the observation 'n1'"):
        table = curve.compare({"best": curve.teachers[at], "halves": HALVES.iloc[:, ::-1], "gappy": HALVES.iloc[:, 1:]})
    assert table.loc["best", ["epsilon", "inefficiency", "gnid"]].tolist() == pytest.approx(
        [curve.epsilons[at], 0, 0], abs=1e-9
    )
    assert table.loc["halves", "complexity"] == pytest.approx(entropy([3, 5])) and list(table.index) == [
        "best",
        "halves",
    ]
    assert table.loc["halves", "inefficiency"] > 0


def test_a_language_gets_the_epsilon_of_least_free_energy_whatever_the_grid():
    fine, languages = (
        vcc.frontier(BELIEFS, epsilons=np.linspace(0.3, 0.99, 277)),
        {"halves": HALVES, "thirds": np.eye(3)[(NUMBERS - 1) // 3].T},
    )
    table = vcc.frontier(BELIEFS, epsilons=[0.1]).compare(languages)
    pd.testing.assert_frame_equal(table, fine.compare(languages))
    for row in table.itertuples():
        excess = fine.epsilons * (row.complexity - fine.complexity) - (row.accuracy - fine.accuracy)
        best = (excess / fine.epsilons).argmin()
        assert (row.epsilon, row.inefficiency) == pytest.approx((fine.epsilons[best], excess[best]), abs=0.003)


def test_an_optimal_language_is_at_no_distance_though_other_teachers_are_optimal_too():
    row = vcc.frontier(np.eye(3)).compare({"x": [[4, 0, 3], [0, 5, 0]]}).loc["x"]
    assert row[["epsilon", "inefficiency", "gnid"]].tolist() == pytest.approx([1, 0, 0], abs=1e-9)


def test_numbered_columns_are_matched_to_an_array_and_huge_weights_change_nothing():
    wanted, numbered = vcc.frontier(BELIEFS).compare({"x": HALVES}), HALVES.set_axis(range(8), axis=1)
    curve = vcc.frontier(1e308 * BELIEFS.to_numpy(), observation_prior=np.full(8, 1e308))
    for table in (
        numbered.iloc[:, [3, 1, 7, 0, 2, 6, 5, 4]],
        1e308 * pd.concat([numbered] * 2, ignore_index=True),
        HALVES.set_axis(NUMBERS, axis=1),
    ):
        np.testing.assert_allclose(curve.compare({"x": table}), wanted, atol=1e-6)
    with pytest.raises(ValueError, match="give the beliefs as a DataFrame"):
        curve.compare({"x": HALVES})


def test_permuted_copies_are_the_control():
    curve = vcc.frontier(BELIEFS)
    row = curve.compare({"x": HALVES}, permutations=300).loc["x"]
    every = curve.compare({few: [np.isin(range(8), few), ~np.isin(range(8), few)] for few in combinations(range(8), 3)})
    assert row["permuted_inefficiency"] == pytest.approx(every["inefficiency"].mean(), abs=0.02)
    assert row["p_value"] == pytest.approx((every["inefficiency"] <= row["inefficiency"] + 1e-9).mean(), abs=0.03)


def test_joint_counts_and_twin_words_are_remarked_on(vcc_command):
    files = SUPPORT.parent / "cases/files"
    line = f"frontier {files}/beliefs-joint.csv --labels both --epsilons 0"
    assert "--observation_prior" in vcc_command(line).err
    weighed = vcc_command(f"{line} --observation_prior 90,10")
    assert "0.1127" in weighed.out and not weighed.err
    assert "'Dim' and 'dim'" in vcc_command(f"frontier {files}/beliefs.csv --languages {files}/languages-twins.csv").err


def test_a_language_beyond_the_curve_is_named_and_changes_nothing():
    curve = vcc.frontier(BELIEFS, epsilons=[0.5])
    best = curve.teachers[0]
    # A local minimum is hard to come by, so a silent teacher stands in for one.
    silent = curve._curve.path[-1]
    curve._curve.path = [silent._replace(epsilon=epsilon) for epsilon in (0.0, 0.5, 0.5001)]
    before = curve.loss.copy()
    with pytest.warns(UserWarning, match="'better' lies beyond the curve"):
        assert curve.compare({"better": best})["inefficiency"].item() < 0
    assert curve.loss == before


@pytest.mark.parametrize(
    ("call", "cause"),
    [
        (lambda: vcc.frontier(BELIEFS.mul(NUMBERS != 2, axis=0)), "the observation 'n2' is all zeros"),
        (lambda: vcc.frontier(BELIEFS, observation_prior={"n9": 1}), "n9"),
        (lambda: vcc.frontier(np.ones((5001, 2))), "the limit is 5,000"),
        (lambda: vcc.frontier(BELIEFS, epsilons=[-1]), "epsilons"),
        (
            lambda: vcc.frontier(BELIEFS, epsilons=[1]).compare({"x": HALVES.add_suffix("s")}),
            "unknown observation 'n1s'",
        ),
    ],
)
def test_bad_input_is_refused_by_name(call, cause):
    with pytest.raises(ValueError, match=cause):
        call()


def test_the_command_writes_the_curve_the_table_and_the_figure(vcc_command):
    BELIEFS.to_csv("beliefs.csv")
    rows = HALVES.stack().rename_axis(["Datum", "Observation"]).reset_index(name="Count").assign(Language="=halves")
    rows.to_csv("languages.csv", sep=";", index=False)
    line, wanted = "frontier beliefs.csv --languages languages.csv", vcc.frontier(BELIEFS).compare({"x": HALVES})
    printed = json.loads(vcc_command(f"{line} --json").out)["languages"]["=halves"]
    assert printed == pytest.approx(wanted.loc["x"].to_dict())
    assert f"{printed['inefficiency']:.4f}" in vcc_command(f"{line} --out out").out
    assert pd.read_csv("out/comparison.csv")["language"].item() == "'=halves" and Path("out/frontier.png").is_file()
    assert vcc_command("frontier beliefs.csv --out out").status == 0 and not Path("out/comparison.csv").exists()


@pytest.mark.filterwarnings(IGNORED)
@pytest.mark.slow
@pytest.mark.parametrize("seed", range(5))
def test_networks_that_see_pairs_end_on_the_frontier(seed):
    counts = (BELIEFS.div(BELIEFS.sum(axis=1), axis=0) * 20).round().astype(int).to_numpy()
    seen, wanted = (torch.tensor(np.repeat(axis.ravel(), counts.ravel())) for axis in np.indices(counts.shape))
    lightning.seed_everything(seed, verbose=False)
    module = vcc.CommunicationModule(8, epsilon=0.3, likelihood="categorical", learn_data_prior=True)
    summary, batch = vcc.Summary(), {"observation": torch.eye(8)[seen], "hypothesis": wanted}
    fitted(module, DataLoader([batch], None), max_steps=600, callbacks=[summary])
    gap = summary.values["loss"] - vcc.frontier(counts, observation_prior=counts.sum(1), epsilons=[0.3]).loss[0]
    print(gap)
    assert -1e-4 < gap < 0.02


@pytest.mark.slow
def test_the_colour_survey_has_the_published_figures(real_data):
    chips = pd.read_csv(real_data / "wcs/chips.csv", index_col="chip")
    beliefs = pd.DataFrame(np.exp(-cdist(chips, chips, "sqeuclidean") / 128), chips.index, chips.index)
    known = pd.DataFrame(cases("frontier")["cases"])
    assert (vcc.frontier(beliefs, epsilons=known["epsilon"].to_numpy()).loss <= known["loss"] + 1e-4).all()
    naming = pd.read_csv(real_data / "wcs/naming.csv", keep_default_na=False)
    languages = {
        name: rows.pivot_table("count", "datum", "observation", "sum", fill_value=0)
        for name, rows in naming.groupby("language")
    }
    with pytest.warns(UserWarning, match="left out the language (26|31)"):
        table = vcc.frontier(beliefs).compare(languages)
    print(table.mean(), (1 / table["epsilon"]).mean())
    assert len(table) == 108 and table["inefficiency"].mean() == pytest.approx(0.175, abs=0.02 * math.log(2))
    assert table["gnid"].mean() == pytest.approx(0.39, abs=0.02)
    assert (1 / table["epsilon"]).mean() == pytest.approx(1.06, abs=0.005)
