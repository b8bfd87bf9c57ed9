"""One run on a table, and all that a user does with it afterwards."""

import json
import shutil
from contextlib import chdir
from pathlib import Path

import matplotlib.image
import numpy as np
import pandas as pd
import pytest
import torch
import yaml
from helpers import SMALL, SMALL_FLAGS, STORED
from scipy.special import logsumexp
from scipy.stats import norm
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from tensorboard.plugins.hparams.metadata import SESSION_START_INFO_TAG, parse_session_start_info_plugin_data

import vcc_lightning as vcc


@pytest.fixture(scope="module")
def run(tmp_path_factory, clusters):
    with chdir(tmp_path_factory.mktemp("notebook")):
        table = pd.concat([clusters, pd.DataFrame({"kind": ["a"], "x": [0.0]})])
        return vcc.fit("points", table=table, model=SMALL, data={"holdout": 0}, trainer={"max_steps": 300}, seed=4)


def printed(outcome, name):
    assert outcome.status == 0, outcome.err
    return next(float(line.split()[1]) for line in outcome.out.splitlines() if line.split()[0] == name)


def test_the_folder_holds_the_documented_files(run):
    assert run.folder.parts[-3:] == ("logs", "points", "version_0")
    names = {path.relative_to(run.folder).as_posix().partition(".out.")[0] for path in run.folder.rglob("*.*")}
    assert names - {".lock"} == {
        "config.yaml",
        "summary.json",
        "code.png",
        "table.csv",
        "events",
        "checkpoints/last.ckpt",
    }
    assert matplotlib.image.imread(run.folder / "code.png").std() > 0.05


def test_a_wide_array_is_kept_binary_and_described_briefly(vcc_command, capsys, no_figures):
    points = np.random.default_rng(0).normal(size=(200, 64)).astype(np.float32)
    run = vcc.fit("points", table=points, model=SMALL, trainer={"max_steps": 20})
    assert "'10', '11' and 52 more from the table" in capsys.readouterr().out
    kept = np.load(run.folder / "table.npy")
    assert kept.dtype == points.dtype and np.array_equal(kept, points) and not (run.folder / "table.csv").exists()
    again = vcc_command(f"fit --config {run.folder}/config.yaml")
    assert json.loads((again.folder / "summary.json").read_text())["loss"] == pytest.approx(run.summary["loss"])


def test_the_summary_is_in_the_datas_own_units(run, clusters):
    points = clusters[["x", "y"]].to_numpy()
    belief, q = run.infer([0, 1, 2]), run.teach(clusters).probs.double().numpy()
    log_p = norm(belief.mean.numpy(), belief.stddev.numpy()).logpdf(points[:, None]).sum(-1)
    summary = json.loads((run.folder / "summary.json").read_text())

    assert summary == run.summary
    assert [summary[key] for key in ("format_version", "steps", "seed", "cc", "dropped_rows")] == [1, 300, 4, None, 1]
    assert summary["distortion"] == pytest.approx(-(q * log_p).sum(1).mean(), abs=1e-4)
    assert summary["best_teacher_loss"] == pytest.approx(-logsumexp(log_p, 1, b=1 / 3).mean(), abs=1e-5)
    variances = clusters.groupby("kind")[["x", "y"]].var(ddof=0)
    optimum = np.log(3) + np.log(2 * np.pi * np.e * variances).sum(axis=1).mean() / 2
    assert summary["best_gaussian_loss"] == pytest.approx(optimum, abs=1e-5)
    assert summary["loss"] == pytest.approx(optimum, abs=0.01)


def test_tensorboard_has_curves_settings_and_the_figure(run):
    events = EventAccumulator(str(run.folder)).Reload()
    assert [event.step for event in events.Scalars("train/loss")] == list(range(49, 300, 50))
    assert {"training_rows/loss", "train/marginal_kl", "train/teacher_learning_rate"} <= set(events.Tags()["scalars"])
    assert events.Scalars("verdict/loss")[0].value == pytest.approx(run.summary["loss"])
    assert events.Tags()["images"] == ["code"]
    shown = parse_session_start_info_plugin_data(events.PluginTagToContent("hparams")[SESSION_START_INFO_TAG]).hparams
    assert (shown["epsilon"].number_value, shown["teacher.width"].number_value) == (1, 16)


def test_the_config_repeats_the_run_from_a_moved_folder(run, vcc_command):
    shutil.copytree(run.folder, "moved")
    config = yaml.safe_load(Path("moved/config.yaml").read_text())
    assert list(config) == ["format_version", "task", "name", "seed_everything", "model", "data", "trainer"]
    assert config["trainer"] == {"max_steps": 300}
    assert config["model"]["teacher"]["class_path"] == "vcc_lightning.MLPTeacher"
    assert vcc_command("fit --config moved/config.yaml").summary == run.summary


def test_the_command_and_the_function_agree(run, vcc_command, clusters):
    clusters.to_csv("c.csv", index=False)
    flags = "--data.holdout 0 --trainer.max_steps 300 --seed_everything 4 --trainer.default_root_dir out"
    Path("out/points/version_6").mkdir(parents=True)
    Path("out/points/version_6/config.yaml").touch()
    outcome = vcc_command(f"fit --config points --data.path c.csv {SMALL_FLAGS} {flags}")
    assert outcome.summary["loss"] == run.summary["loss"]
    assert outcome.folder == Path("out/points/version_7").resolve()
    assert "Read 300 rows of 'x', 'y'" in outcome.out and "step 300/300  loss" in outcome.out
    assert yaml.safe_load((outcome.folder / "config.yaml").read_text())["data"]["path"] == str(Path("c.csv").resolve())


def test_load_needs_only_the_checkpoint(run, clusters):
    assert vcc.load(run.folder).summary == run.summary
    alone = vcc.load(shutil.copy(run.folder / "checkpoints/last.ckpt", "copy.ckpt"))
    assert alone.summary is None
    assert torch.equal(alone.teach(clusters[["y", "x"]]).probs, run.teach(clusters[["x", "y"]].to_numpy()).probs)
    assert torch.equal(alone.infer(torch.tensor([2, 0])).mean, run.infer([2, 0]).mean)


@pytest.mark.parametrize(
    ("call", "cause"),
    [
        (lambda run: run.teach([[1, 2, 3]]), r"shape \[N, 2\]"),
        (lambda run: run.teach([[1, np.nan]]), r"hypotheses\[0, 1\] is nan"),
        (lambda run: run.teach(pd.DataFrame({"x": [1]})), "no column 'y'"),
        (lambda run: run.infer([0, -1]), r"data\[1\] is -1"),
        (lambda run: run.infer([0.5]), "integer indices"),
        (lambda run: vcc.fit("gaussian3", table=[[1.0]]), "needs the points task"),
        (lambda run: vcc.fit(model={"teacher": vcc.MLPTeacher(2, 3)}), "model.teacher cannot be a MLPTeacher object"),
    ],
)
def test_bad_arguments_raise_value_errors(run, call, cause):
    with pytest.raises(ValueError, match=cause):
        call(run)


@pytest.mark.parametrize("command", ["validate", "test"])
def test_scoring_a_checkpoint_repeats_the_summary(run, vcc_command, command):
    outcome = vcc_command(f"{command} --ckpt_path {run.folder}/checkpoints/last.ckpt")
    assert printed(outcome, "loss") == pytest.approx(run.summary["loss"], abs=2e-6)
    assert "Left out 1 row with missing values" in outcome.out and not list(Path().iterdir())


def test_predict_names_each_cluster_in_a_new_table(run, vcc_command, clusters):
    new = clusters[:9].copy()
    new.loc[4, "y"] = np.nan
    new[["y", "kind", "x"]].to_csv("new.csv", index=False)
    assert vcc_command(f"predict --ckpt_path {run.folder} --data.path new.csv --out p.csv").status == 0
    predictions = pd.read_csv("p.csv")
    assert list(predictions) == ["row", "x", "y", "datum", "q_0", "q_1", "q_2"]
    assert predictions["row"].tolist() == [0, 1, 2, 3, 5, 6, 7, 8]
    assert sorted(predictions.groupby(predictions["row"] % 3)["datum"].unique().map(list)) == [[0], [1], [2]]


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("validate --model.epsilon 2", "model.epsilon is 2.0, but"),
        ("fit --model.teacher.width 8", "model.teacher.width is 8, but"),
        ("fit --seed_everything 5", "seed_everything is 5, but"),
        ("fit --data.batch_size 5", "data.batch_size is 5, but"),
        ("fit --trainer.max_steps 10", "already at step 300"),
        ("fit --data.path other.csv", "does not hold the rows"),
        ("test --data.columns [y,x]", "was trained on x, y"),
        ("predict --data.path other.csv --out other.csv", "would replace the input"),
    ],
)
def test_a_conflict_with_the_checkpoint_is_refused(run, vcc_command, clusters, line, cause):
    clusters[1:].to_csv("other.csv", index=False)
    before = {path: path.read_bytes() for path in run.folder.rglob("*.*")}
    outcome = vcc_command(f"{line} --ckpt_path {run.folder}")
    assert outcome.status == 2 and cause in outcome.err
    assert {path: path.read_bytes() for path in run.folder.rglob("*.*")} == before


def test_a_run_stored_in_format_1_opens_and_resumes(vcc_command):
    folder = Path(shutil.copytree(STORED / "format_1", "old"))
    stored = vcc.load(folder).summary
    assert printed(vcc_command("validate --ckpt_path old"), "loss") == pytest.approx(stored["loss"], abs=1e-5)
    assert vcc_command("fit --config old/config.yaml --ckpt_path old --trainer.max_steps 250").status == 0
    assert vcc.load(folder).summary["steps"] == 250


def test_another_split_is_not_passed_off_as_the_holdout(vcc_command):
    outcome = vcc_command(f"validate --ckpt_path {STORED}/format_1 --data.split_seed 1")
    assert outcome.status == 2 and "data.split_seed is 1, but" in outcome.err


def test_predictions_never_replace_the_workbook_of_their_sheet(run, vcc_command, clusters):
    clusters.to_excel("book.xlsx", sheet_name="points", index=False)
    before = Path("book.xlsx").read_bytes()
    outcome = vcc_command(f"predict --ckpt_path {run.folder} --data.path book.xlsx:points --out book.xlsx")
    assert Path("book.xlsx").read_bytes() == before
    assert outcome.status == 2 and "would replace the input" in outcome.err
