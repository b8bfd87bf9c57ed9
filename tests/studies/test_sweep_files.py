"""Reading a sweep, and reporting on one. Nothing here trains."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from vcc_lightning._utils.files import save_png, sweep_files
from vcc_lightning.runs.configs import flatten_settings
from vcc_lightning.studies.sweep import check_cell
from vcc_lightning.studies.sweep_figures import Plot, grid_figure
from vcc_lightning.studies.sweep_file import read_sweep
from vcc_lightning.studies.sweep_report import better_learners, cell_means, sweep_claims


def flags_of(cell):
    return {flag: value for part in cell.arguments for flag, value in flatten_settings(part).items()}


@pytest.mark.parametrize("name", sweep_files())
def test_a_shipped_sweeps_last_cell_passes_the_checks_of_fit(name):
    plan = read_sweep(name)
    cell = plan.cells()[-1]
    settings = flatten_settings(check_cell(cell, seed=0).settings)
    assert len(plan.seeds) >= 3 and plan.plots
    assert all(settings[flag] == value for flag, value in flags_of(cell).items() if flag.endswith(("width", "size")))


def test_values_are_read_as_a_configs_are():
    Path("far").mkdir()
    Path("far/mine.yaml").write_text("task: points\nmodel: {vocabulary_size: 9, epsilon: 3}")
    Path("far/s.yaml").write_text(
        "model.epsilon: 2\ntrainer:\n"
        "grid:\n"
        "  model: {teacher_learning_rate: [5e-4, null]}\n"
        "  data.columns: [[NO, 007]]\n"
        "  007: {no: {data.path: c.csv, config: mine.yaml}, 1: }\n"
    )
    plan = read_sweep("far/s.yaml")
    assert plan.labels == {
        "model.teacher_learning_rate": ["5e-4", "null"],
        "data.columns": ["[NO, 007]"],
        "007": ["no", "1"],
    }
    assert flags_of(plan.cells()[0]) == {
        "task": "points",
        "model.vocabulary_size": 9,
        "model.epsilon": 2,
        "model.teacher_learning_rate": 5e-4,
        "data.columns": ["NO", "007"],
        "data.path": str(Path("far/c.csv").resolve()),
    }
    assert (plan.name, plan.seeds, len(plan.cells())) == ("s", [0], 4)


def test_every_cell_has_a_folder_of_its_own_inside_the_sweep():
    Path("s.yaml").write_text(f"grid:\n  a: {{../up: , {'é' * 300}1: , {'é' * 300}2: }}", encoding="utf-8")
    names = [cell.name for cell in read_sweep("s.yaml").cells()]
    for name in names:
        Path(name).mkdir()
    assert sorted(path.name for path in Path().iterdir()) == sorted([*names, "s.yaml"])


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("", "must hold a sweep"),
        ("grid: [", "is not valid YAML"),
        ("base: gaussian5", "needs a grid or seeds"),
        ("seeds: [0]\nbase: gaussian4", "line 2: 'gaussian4' is neither a file nor a preset"),
        ("gird: {}", "line 1: unknown key 'gird'"),
        ("grid: {epsilon: [1, 2]}", "'epsilon' is not a setting of vcc fit"),
        ("grid: {model.epsilon: 1}", "model.epsilon must be a list"),
        ("grid: {model.epsilon: []}", "model.epsilon must be a list"),
        ("grid: {model.epsilon: [1, 1.0]}", "has the value 1.0 twice"),
        ("grid:\n  model.delta: [1]\n  model.delta: [2]", "line 3: grid has model.delta twice"),
        ("grid: {model.delta: [1], model: {delta: [2]}}", "model.delta is in the grid twice"),
        ("grid: {model.delta: [1], a: {b: {model: {delta: 2}}}}", "the axes model.delta and a both set model.delta"),
        ("grid: {a: {x y: , X_y: }}", "would share a folder"),
        ("grid: {loss: {a: }}", "cannot be named 'loss'"),
        ("grid: {a: {b: 3}}", "a.b must be a mapping"),
        ("grid: {seed_everything: [1]}", "list the seeds under seeds"),
        ("seeds: [0]\ntrainer: {default_root_dir: x}", "give --out"),
        ("seeds: 3", "seeds must be a list"),
        ("seeds: [1, 1]", "seeds must differ"),
        ("seeds: [-1]", "a seed must be a whole number"),
        ("seeds: [0]\nname: ../up", "cannot be '../up'"),
        ("seeds: [0]\nfigures: [cost]", "a figure's y cannot be 'cost'"),
        ("seeds: [0]\nfigures: [{y: cc, x: model.delta}]", "a figure's x cannot be"),
        ("seeds: [0]\nformat_version: 9", "format_version 9"),
    ],
)
def test_a_mistake_in_the_file_is_named(vcc_command, text, cause):
    Path("s.yaml").write_text(text)
    outcome = vcc_command("sweep --config s.yaml")
    assert outcome.status == 2 and cause in outcome.err and "s.yaml" in outcome.err and outcome.err.count("\n") == 1
    assert not Path("logs").exists()


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("sweep", "give one --config: a YAML file, or one of common-ground, discrete-capacity, regularisation"),
        ("sweep --config gaussian5", "is a preset for vcc fit"),
        ("sweep --config regularisation --workers 0", "--workers must be"),
        ("fit --config regularisation", "run vcc sweep --config regularisation"),
    ],
)
def test_a_mistake_in_the_command_is_named(vcc_command, line, cause):
    outcome = vcc_command(line)
    assert outcome.status == 2 and cause in outcome.err


def made_up(**columns):
    usual = {"seed": 0, "loss": 1.0, "best_teacher_loss": 0.9, "best_gaussian_loss": 0.9, "marginal_kl": 0.0}
    usual |= {"scored_points": 100_000, "model.learn_data_prior": False, "model.vocabulary_size": 3, "model.delta": 0}
    return pd.DataFrame(usual | {name.replace("__", "."): values for name, values in columns.items()})


@pytest.mark.parametrize(
    ("columns", "source", "cases"),
    [
        (
            {"model__teacher__depth": [1, 2, 2], "model__teacher__width": [256, 4, 8], "loss": [1, 0.9, 0.93]},
            "Size",
            2 / 3,
        ),
        ({"model__teacher__width": [4, 8, 4, 8], "seed": [0, 0, 1, 1], "loss": [1, 1, 2, 2]}, "Size", 1),
        ({"loss": [0.899, 0.89]}, "References", 1 / 2),
        ({"model__delta": [10, 0, 2], "marginal_kl": [0.02, 0.1, 0.01]}, "δ", 1 / 2),
        ({"model__delta": [0, 2], "marginal_kl": [0, 1e-5]}, "δ", 1),
    ],
)
def test_a_claim_fails_where_it_should(columns, source, cases):
    (claim,) = (claim for claim in sweep_claims(made_up(**columns), []) if claim.source == source)
    assert np.mean(claim.cases) == pytest.approx(cases)


def test_a_better_learner_is_reported():
    runs = made_up(seed=[0, 1], loss=[0.85, 0.9], best_teacher_loss=[0.85, 0.899])
    assert better_learners(runs)["margin"].tolist() == pytest.approx([0.05])
    (claim,) = sweep_claims(runs, [])
    assert claim.verdict == "agrees" and "1 found a better learner than the search did, by up to 0.05" in claim.measured


@pytest.mark.parametrize("plot", [Plot("loss"), Plot("loss", "rate")])
def test_a_figure_shows_the_means_and_keeps_labels_as_text(plot):
    labels = {"a": ["$x_", "$\\y$"], "b": ["$\\z$", "2"], "c": ["$\\w$", "absent"]}
    runs = pd.DataFrame(
        {"a": np.repeat(labels["a"], 2), "b": "2", "c": "$\\w$", "loss": [1, 3, 5, 9], "rate": [0, 0, 1, 1]}
    )
    figure = grid_figure(cell_means(runs, list(labels)), labels, plot)
    save_png(figure, Path("figure.png"))
    line, _, bars = figure.axes[0].containers[1]
    assert list(line.get_ydata()) == [2, 7]
    assert [np.ptp(bar[:, 1]) / 2 for bar in bars[-1].get_segments()] == pytest.approx([2**0.5, 8**0.5])
