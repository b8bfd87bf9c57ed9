"""Settings other than the defaults, each against an answer known in closed form or from the exact reference."""

import math
from pathlib import Path

import numpy as np
import pytest
import torch
import yaml
from helpers import SMALL, SMALL_FLAGS, generator, paper_mixture
from own_classes import NearestCentre
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import vcc_lightning as vcc
from vcc_lightning._utils.files import preset_files
from vcc_lightning.runs.configs import read_config

SHORT = {"max_steps": 400}


def said(run):
    return " ".join(run.summary["notes"])


def sends_one_symbol(config):
    return (
        config["task"] != "lexicon"
        and not {"data_dimension", "message_length", "channel"} & config.get("model", {}).keys()
    )


@pytest.mark.parametrize(
    "preset",
    [
        pytest.param(name, marks=pytest.mark.slow if name.endswith(("1", "5")) else [])
        for name in preset_files()
        if sends_one_symbol(read_config(name))
    ],
)
@pytest.mark.usefixtures("no_figures")
def test_every_preset_of_single_symbols_learns(vcc_command, clusters, preset):
    clusters.to_csv("c.csv", index=False)
    table = "--data.path c.csv" if preset == "points" else ""
    summary = vcc_command(f"fit --config {preset} {table} --trainer.max_steps 250").summary
    assert summary["steps"] == 250 and summary["best_teacher_loss"] <= summary["loss"]
    if preset.startswith("paper/"):
        # From a random start, so few steps suffice only to match the best single Gaussian.
        variances = paper_mixture(preset[-1]).sample(10**6, generator()).var(0)
        assert summary["loss"] < (2 * math.pi * math.e * variances).log().sum() / 2 + 0.02
    else:
        assert summary["loss"] < summary["best_gaussian_loss"] + 0.1


@pytest.mark.parametrize("components", [1, 3, 5])
def test_the_papers_presets_hold_its_settings(components):
    paper, fast = read_config(f"paper/gaussian{components}"), read_config(f"gaussian{components}")
    assert paper["data"] == {"batch_size": 600, **fast["data"]}
    assert (paper["trainer"], paper["model"]["standardise"]) == ({"max_steps": 20_000}, False)


@pytest.mark.usefixtures("no_figures")
def test_the_papers_rates_follow_torchs_cosine():
    run = vcc.fit("paper/gaussian1", model=SMALL, trainer={"max_steps": 20, "log_every_n_steps": 1})
    optimizer = torch.optim.Adam([torch.zeros(1, requires_grad=True)], lr=5e-4)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 20, eta_min=1e-5)
    logged = EventAccumulator(str(run.folder)).Reload().Scalars("train/learner_learning_rate")
    assert len(logged) == 20
    for event in logged:
        assert event.value == pytest.approx(schedule.get_last_lr()[0], rel=1e-6)
        optimizer.step()
        schedule.step()


def test_a_learned_prior_finds_the_weights_of_a_users_own_mixture(vcc_command):
    identity = np.eye(3).tolist()
    marginal = {"means": [[0, 0, 0], [6, 0, 0], [0, 6, 6]], "covariances": [identity] * 3, "weights": [1, 2, 7]}
    model = {"covariance": "spherical", "learn_data_prior": True, "delta": 1}
    Path("own.yaml").write_text(yaml.safe_dump({"task": "mixture", "model": model, "data": {"marginal": marginal}}))
    outcome = vcc_command(f"fit --config own.yaml {SMALL_FLAGS} --trainer.max_steps 400")
    assert abs(outcome.summary["cc"]) < 0.01
    assert sorted(outcome.summary["data_prior"]) == pytest.approx([0.1, 0.2, 0.7], abs=0.01)
    assert "model.delta does not change the optimum" in outcome.out
    np.testing.assert_allclose(vcc.load(outcome.folder).infer([0, 1, 2]).variance, 1, atol=0.05)


def test_tied_covariance_in_one_dimension_trains_under_mixed_precision(clusters):
    model = SMALL | {"vocabulary_size": 2, "covariance": "tied", "data_prior": [2, 1]}
    run = vcc.fit(table=clusters[["y"]], model=model, data={"holdout": 0}, trainer=SHORT | {"precision": "bf16-mixed"})
    groups = clusters["y"].groupby(clusters["kind"] == "c")
    belief = run.infer([0, 1])
    np.testing.assert_allclose(belief.mean[:, 0], groups.mean(), atol=5)
    np.testing.assert_allclose(belief.stddev, (clusters["y"] - groups.transform("mean")).std(ddof=0), rtol=0.02)


@pytest.mark.parametrize(("epsilon", "delta"), [(0, 0), (0, 2), (1, 300)])
@pytest.mark.usefixtures("no_figures")
@pytest.mark.slow
def test_the_fast_recipe_serves_extreme_weights(epsilon, delta):
    model = {"epsilon": epsilon, "delta": delta, "teacher": {"width": 64}, "learner": {"width": 16}}
    summary = vcc.fit("gaussian3", model=model, trainer={"max_steps": 1000}).summary
    assert summary["references_converged"]
    assert summary["loss"] < summary["best_gaussian_loss"] + 0.02


@pytest.mark.parametrize(("depth", "width"), [(2, 16), (8, 64), (12, 32)])
@pytest.mark.usefixtures("no_figures")
@pytest.mark.slow
def test_the_fast_recipe_serves_shallow_and_deep_networks(depth, width):
    size = {"depth": depth, "width": width}
    summary = vcc.fit("gaussian5", model={"teacher": size, "learner": size}, trainer={"max_steps": 1000}).summary
    assert summary["loss"] < summary["best_gaussian_loss"] + 0.02


def test_a_silent_run_says_so():
    run = vcc.fit("gaussian1", model=SMALL | {"epsilon": 4}, trainer=SHORT)
    assert abs(run.summary["cc"]) < 0.001
    assert "The teacher is silent" in said(run) and "nothing to gain" in said(run)


def test_a_run_on_the_variance_floor_says_so():
    celsius = np.random.default_rng(0).normal(size=200)
    table = np.column_stack([celsius, 32 + 1.8 * celsius])
    run = vcc.fit(table=table, model=SMALL | {"vocabulary_size": 2, "covariance": "full"}, trainer=SHORT)
    assert "rests on the variance floor for data 0, 1" in said(run)


def test_a_wild_value_costs_one_datum_which_is_reported_unused():
    rng = np.random.default_rng(0)
    table = np.concatenate([rng.normal(size=(1000, 2)), rng.normal(size=(1000, 2)) + 6, [[-9999, -9999]]])
    run = vcc.fit(
        table=table, model={"vocabulary_size": 3, "teacher": {"width": 64}}, data={"holdout": 0}, trainer=SHORT
    )
    assert run.summary["loss"] == pytest.approx(math.log(2 * math.pi * math.e * 3), abs=0.05)
    assert f"leaves datum {run.teach(table[-1]).probs.argmax()} unused" in said(run)


@pytest.mark.usefixtures("no_figures")
@pytest.mark.slow
def test_a_large_offset_costs_no_digits(clusters):
    settings = {"model": SMALL, "data": {"holdout": 0}, "trainer": SHORT}
    near, far = (vcc.fit(table=clusters.assign(x=clusters["x"] + offset), **settings) for offset in (0, 1e7))
    assert far.summary["loss"] == pytest.approx(near.summary["loss"], abs=1e-4)


def test_column_names_stay_text(vcc_command, clusters):
    clusters.assign(z=clusters["x"][::-1].to_numpy()).set_axis(["kind", "NO", "007", "1e3"], axis=1).to_csv("c.csv")
    first = vcc_command(
        f"fit --config points --data.path c.csv --data.columns [NO,007,1e3] {SMALL_FLAGS} --trainer.max_steps 5"
    )
    assert "rows of 'NO', '007', '1e3' from" in vcc_command(f"validate --ckpt_path {first.folder}").out
    Path("own.yaml").write_text("task: points\ndata: {path: c.csv, columns: [007, NO]}\n")
    assert "rows of '007', 'NO' from" in vcc_command("fit --config own.yaml --trainer.fast_dev_run true").out


@pytest.mark.slow
def test_a_users_own_teacher_learner_and_marginal_train():
    run = vcc.fit(
        model={"vocabulary_size": 4, "teacher": NearestCentre, "learner": "own_classes.LaplaceLearner"},
        data={"marginal": {"class_path": "own_classes.Square", "init_args": {"side": 2}}},
        trainer=SHORT,
    )
    one_laplace = 2 * math.log(2 * math.e * 0.5)
    assert run.summary["cc"] is None and math.log(4) < run.summary["loss"] < one_laplace - 0.1
    belief = vcc.load(run.folder).infer([0, 1, 2, 3])
    assert belief.sample((10_000,)).mean((0, 1)).tolist() == pytest.approx([1, 1], abs=0.1)


def test_the_trainers_switches_are_obeyed(vcc_command, clusters):
    clusters.to_csv("c.csv", index=False)
    off = "--trainer.logger false --trainer.enable_checkpointing false --trainer.enable_progress_bar false"
    outcome = vcc_command(f"fit --config points --data.path c.csv {SMALL_FLAGS} --trainer.max_steps 50 {off}")
    assert {path.name for path in outcome.folder.glob("[!.]*")} == {"config.yaml", "summary.json", "code.png"}
    assert "step 50" not in outcome.out


def test_print_config_stacks_presets_files_and_flags(vcc_command, capsys):
    Path("more.yaml").write_text("model: {epsilon: 5e-1, delta: 3}\n")
    with pytest.raises(SystemExit):
        vcc_command("fit --config gaussian3 --config more.yaml --model.delta 2 --print_config")
    model = yaml.safe_load(capsys.readouterr().out)["model"]
    assert (model["vocabulary_size"], model["epsilon"], model["delta"]) == (3, 0.5, 2)


@pytest.mark.parametrize(
    ("preset", "shown", "hidden"), [("points", "path", "marginal"), ("gaussian3", "marginal", "path")]
)
def test_help_lists_the_tasks_flags(vcc_command, capsys, preset, shown, hidden):
    with pytest.raises(SystemExit):
        vcc_command(f"fit --config {preset} --help")
    text = capsys.readouterr().out
    assert "--model.epsilon" in text and f"--data.{shown}" in text and f"--data.{hidden}" not in text


@pytest.mark.parametrize(
    "line",
    [
        *("", "fit", "fit --config points", "fit --config discrete", "validate", "test", "predict"),
        *("solve", "rsa", "calibrate", "sweep", "crossplay", "reproduce"),
    ],
)
def test_help_names_its_command_and_fits_a_terminal_without_pythons_types(vcc_command, capsys, monkeypatch, line):
    monkeypatch.setenv("COLUMNS", "80")
    try:
        text = vcc_command(f"{line} --help").out
    except SystemExit:
        text = capsys.readouterr().out
    assert text.startswith(f"usage: vcc {line.partition(' ')[0]}")
    assert max(map(len, text.splitlines())) <= 80
    assert not any(noise in text for noise in ("type:", "Union[", "optimization routine"))


def test_the_config_keeps_the_trainer_settings_that_help_leaves_out(vcc_command):
    flags = "--trainer.log_every_n_steps 3 --trainer.callbacks LearningRateMonitor --trainer.enable_progress_bar false"
    folder = vcc_command(f"fit --config discrete --data.size 3 --checkpoint_every 7 {flags}").folder
    config = yaml.safe_load((folder / "config.yaml").read_text())
    assert config["checkpoint_every"] == 7 and config["trainer"]["log_every_n_steps"] == 3
    assert set(config["trainer"]) == {"precision", "max_steps", "log_every_n_steps", "callbacks", "enable_progress_bar"}
