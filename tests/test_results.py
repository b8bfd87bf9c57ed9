"""The figures of docs/background/results.md, from full runs with default settings. `pytest -rP` prints them."""

import re
import subprocess
import sys

import numpy as np
import pandas as pd
import pytest
from helpers import generator, paper_mixture

import vcc_lightning as vcc

slow = pytest.mark.slow
MIXTURE = "--model.learner vcc_lightning.MixtureLearner"
LEARNED_FULL = "--model.covariance full --model.learn_data_prior true --data.holdout 0"


@pytest.fixture
def fit(vcc_command):
    figures = []

    def run(flags):
        outcome = vcc_command(f"fit --config {flags}")
        shown = "loss" if outcome.summary["cc"] is None else "cc"
        values = (outcome.summary[prefix + shown] for prefix in ("", "best_teacher_", "best_gaussian_"))
        figures.append(f"{flags}: {shown} " + " ".join(f"{value:.4f}" for value in values))
        return outcome

    yield run
    print(*figures, sep="\n")


@pytest.mark.parametrize(
    ("flags", "most"),
    [
        pytest.param("gaussian1", 0.01, marks=slow),
        pytest.param("gaussian3 --model.covariance full", 0.01, marks=slow),
        pytest.param("gaussian5 --model.vocabulary_size 5 --model.covariance full", 0.01, marks=slow),
        pytest.param("gaussian3 --model.covariance full --model.teacher.depth 1", 0.45, marks=slow),
        pytest.param(f"gaussian3 --model.vocabulary_size 1 --model.covariance full {MIXTURE}", 0.02, marks=slow),
        pytest.param(
            "gaussian5 --model.vocabulary_size 5 --model.covariance full --model.teacher.depth 1", 0.15, marks=slow
        ),
        *(pytest.param(f"gaussian5 --seed_everything {seed}", 0.085, marks=slow) for seed in range(5)),
    ],
)
def test_the_fast_recipe_reaches_its_targets(fit, flags, most):
    # cc is a divergence here, so only sampling error can take it below 0.
    assert -0.002 < fit(flags).summary["cc"] <= most


@slow
@pytest.mark.parametrize(("flags", "known"), [("gaussian3", 0.694), ("gaussian5 --model.vocabulary_size 5", 0.162)])
def test_the_papers_recipe_reaches_its_targets(fit, flags, known):
    assert fit(f"paper/{flags}").summary["cc"] == pytest.approx(known, abs=0.01)


@slow
@pytest.mark.parametrize(
    "flags",
    [
        *(
            f"--model.epsilon {e} --model.delta {d}"
            for e, d in [(1, 0), (0.5, 0), (0.5, 2), (1, 10), (1.5, 0), (1, 1000)]
        ),
        "--model.teacher.width 8 --model.learner.width 4",
        "--model.teacher.depth 8 --model.learner.depth 8 --model.teacher.width 64 --model.learner.width 64",
    ],
)
def test_the_fast_recipe_is_no_worse_than_the_papers(fit, flags):
    fast = fit(f"gaussian5 {flags}").summary["loss"]
    assert fast <= fit(f"paper/gaussian5 {flags}").summary["loss"] + 0.005


@slow
def test_the_penguins_reach_the_best_known_loss(fit, real_data):
    columns = "[bill_length_mm,bill_depth_mm,flipper_length_mm,body_mass_g]"
    table = f"--data.path {real_data}/penguins/penguins.csv --data.columns {columns}"
    outcome = fit(f"points {table} --model.vocabulary_size 3 {LEARNED_FULL}")
    assert outcome.summary["loss"] == pytest.approx(15.0605, abs=0.02)
    assert "Read 342 rows" in outcome.out and "Left out 2 rows with missing values" in outcome.out


@slow
def test_the_vowels_reach_the_best_known_loss(fit, real_data):
    table = f"--data.path {real_data}/hillenbrand/h95.csv --data.columns [f1,f2]"
    summary = fit(f"points {table} --model.vocabulary_size 12 {LEARNED_FULL}").summary
    assert (summary["scored_points"], summary["data_on_floor"]) == (1658, [])
    assert summary["loss"] <= 13.88


def peak_gigabytes(line):
    if sys.platform != "linux":
        pytest.skip("reads Linux's count of peak memory")
    # A child's ru_maxrss starts from its parent's, so the child reports its own VmHWM.
    code = "import atexit, runpy; atexit.register(lambda: print(open('/proc/self/status').read()))\n"
    code += "runpy.run_module('vcc_lightning', run_name='__main__')"
    report = subprocess.check_output([sys.executable, "-c", code, *line.split()], text=True)
    peak = int(re.search(r"VmHWM:\s*(\d+) kB", report)[1]) * 1024 / 1e9
    print(f"{line}: peak {peak:.2f} GB")
    return peak


@slow
@pytest.mark.parametrize("flags", ["", "--data.holdout 0 --model.covariance full --model.delta 2"])
def test_a_million_rows_train_in_under_2_gb(flags):
    rng = np.random.default_rng(0)
    rows = 4 * rng.normal(size=(5, 8))[rng.integers(5, size=10**6)] + rng.normal(size=(10**6, 8))
    pd.DataFrame(rows).add_prefix("x").to_csv("large.csv", index=False)
    assert peak_gigabytes(f"fit --config points --data.path large.csv {flags}") < 2


@slow
@pytest.mark.parametrize(("name", "spread"), [("large.npy", 1), ("large.npy", 6), ("large.csv", 1), ("large.csv", 6)])
def test_a_dense_lexicon_of_5000_by_5000_solves_in_under_3_gb(name, spread):
    lexicon = np.random.default_rng(0).lognormal(sigma=spread, size=(5_000, 5_000))
    np.save(name, lexicon) if name.endswith("npy") else np.savetxt(name, lexicon, "%.6g", ",")
    assert peak_gigabytes(f"solve {name}") < 3


@slow
@pytest.mark.timeout(7200)
def test_the_whole_reproduction_meets_its_targets(vcc_command):
    assert vcc_command("reproduce --out all").status == 0
    assert (pd.read_csv("all/table1.csv")["largest"] <= 1e-10).all()
    lines = pd.read_csv("all/figure6_1_alternating.csv", index_col="size")
    assert ((lines["slope"] - lines["exact_slope"]).abs() < 0.01).all() and lines["slope"].loc[10:].between(
        0.8, 1.2
    ).all()
    assert (lines["last_std"] > lines["first_std"]).all()
    joint = pd.read_csv("all/figure6_1_members.csv").query("minimisation == 'joint'")
    assert len(joint) == 5 * 20 * 11 and (joint["cc"] < 1e-6).all()


@slow
@pytest.mark.timeout(7200)
def test_the_papers_recipe_meets_its_table_1(vcc_command):
    assert vcc_command("reproduce table1 --recipe paper --out paper").status == 0
    assert (pd.read_csv("paper/table1.csv")["mean"] <= [3e-4, 2e-4, 2e-4, 3e-4, 6e-4]).all()


@pytest.fixture
def shipped(vcc_command):
    def run(name):
        outcome = vcc_command(f"sweep --config {name} --out out")
        print(outcome.out)
        assert outcome.status == 0 and (pd.read_csv("out/claims.csv")["verdict"] == "agrees").all()
        return pd.read_csv("out/runs.csv")

    return run


@slow
@pytest.mark.timeout(3600)
def test_the_common_ground_sweep_meets_its_targets(shipped):
    runs = shipped("common-ground")
    assert runs["cc"].min() < 0.01 and runs["cc"].max() > 0.6
    cc = runs.pivot(index=["game", "learner", "seed"], columns="teacher", values="cc")[
        ["linear", "2x4", "2x64", "3x64"]
    ]
    assert (cc - cc.cummin(axis=1)).max(axis=None) <= 0.02
    # Each family of learners contains the one before it.
    cc = runs.pivot(index=["game", "teacher", "seed"], columns="learner", values="cc")
    assert cc[["diagonal", "full", "mixture of 3"]].diff(axis=1).max(axis=None) <= 0.02
    assert (runs["cc"] > runs["best_teacher_cc"] - 0.005).all()


@slow
@pytest.mark.timeout(3600)
def test_the_regularisation_sweep_meets_its_targets(shipped):
    runs = shipped("regularisation")
    means = runs.groupby(["delta", "epsilon"])[["rate", "distortion"]].mean().groupby("delta").diff()
    assert means["rate"].max() < 0.01 and means["distortion"].min() > -0.01
    assert (runs.query("epsilon == 4")["distinct_data"] == 1).all()
    points, gaps = paper_mixture(5).sample(100_000, generator()), []
    for row in runs.query("0 < epsilon < 3").itertuples():
        cost = -vcc.load(f"out/{row.folder}").infer(range(7)).log_prob(points[:, None]).T
        use = vcc.best_teacher(cost, epsilon=row.epsilon, delta=row.delta).teacher_plan.sum(1)
        gaps.append(abs(row.marginal_kl - float((use * (7 * use).log()).sum())))
    print(f"marginal_kl is within {max(gaps):.1e} of the best teacher's for the same learner")
    # Three standard errors of the difference between two samples' KL, where it is largest.
    assert max(gaps) < 3 * (4 * runs["marginal_kl"].max() / 100_000) ** 0.5


@slow
@pytest.mark.timeout(3600)
def test_the_discrete_capacity_sweep_meets_its_targets(shipped):
    distances = shipped("discrete-capacity").groupby("width")["l1_to_exact"].mean()
    assert distances.loc[:20].is_monotonic_decreasing and distances[1] > 0.5 and distances.loc[20:].max() < 1e-10


@slow
@pytest.mark.parametrize(
    ("flags", "most"),
    [
        ("digits --data.path images.npy --model.vocabulary_size 10 --model.message_length 4", 1.5),
        ("attributes --data.path values.csv", 1.5),
        ("referential --model.candidates 1024 --data.batch_size 1024 --data.holdout 0", 2),
    ],
)
def test_scoring_and_drawing_take_bounded_memory(flags, most):
    np.save("images.npy", np.random.default_rng(0).random((100, 3, 64, 64), np.float32))
    pd.DataFrame({"word": [f"w{at % 900}" for at in range(1800)]}).to_csv("values.csv", index=False)
    assert peak_gigabytes(f"fit --config {flags} --trainer.max_steps 5") < most


@slow
def test_a_frontier_of_2000_observations_takes_under_2_gb():
    places = np.arange(2_000)
    np.save("beliefs.npy", np.exp(-(((places[:, None] - places[::10]) / 100) ** 2)))
    assert peak_gigabytes("frontier beliefs.npy") < 2
