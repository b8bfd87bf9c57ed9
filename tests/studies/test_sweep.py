"""`vcc sweep` on small grids. tests/test_results.py runs the shipped ones."""

import json
import os
import shutil
import signal
import threading
from pathlib import Path

import pandas as pd
import pytest
from filelock import FileLock
from helpers import STORED, SUPPORT, checkpoint_of, files_in, largest_difference, summary_of
from processes import finished, started, wait_for
from scipy import stats
from tensorboard.backend.event_processing.data_provider import MultiplexerDataProvider
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from tensorboard.backend.event_processing.plugin_event_multiplexer import EventMultiplexer
from tensorboard.context import RequestContext
from tensorboard.data.provider import ListHyperparametersResult
from tensorboard.plugins.base_plugin import TBContext
from tensorboard.plugins.hparams import metadata
from tensorboard.plugins.hparams.backend_context import Context

import vcc_lightning as vcc
from vcc_lightning.studies.workers import Resources, Workers, divide_resources

POINTS = """
base: points
checkpoint_every: 10
model: {vocabulary_size: 2, recipe: paper, teacher: {width: 16}, learner: {depth: 1}}
data: {path: c.csv}
trainer:
  max_steps: 30
  callbacks: [{class_path: own_classes.Linger, init_args: {step: 15, seed: 4}}]
grid:
  model.delta: [0, 5e+1]
  start: {plain: {trainer.log_every_n_steps: 5}}
  model.learn_data_prior: [false]
seeds: [3, 4]
figures: [loss]
"""
LEXICON = """
base: discrete
data: {size: 3}
model: {teacher: {depth: 1}, learner: {depth: 1}}
figures: [l1_to_exact]
"""


def runs_in(folder):
    return pd.read_csv(Path(folder) / "runs.csv")


def hparams_of(folder):
    content = EventAccumulator(str(folder)).Reload().PluginTagToContent("hparams")[metadata.SESSION_START_INFO_TAG]
    hparams = metadata.parse_session_start_info_plugin_data(content).hparams
    return {name: getattr(value, value.WhichOneof("kind")) for name, value in hparams.items()}


@pytest.fixture
def unbroken(vcc_command, clusters, no_figures):
    """What a small sweep printed, and its folder."""
    clusters.to_csv("c.csv", index=False)
    Path("own.yaml").write_text(POINTS)
    return vcc_command("sweep --config own.yaml"), Path("logs/sweeps/own")


def test_a_sweeps_tables_and_report_are_its_runs(vcc_command, unbroken):
    outcome, out = unbroken
    runs = runs_in(out)
    assert outcome.status == 0 and "4 of 4 runs done" in outcome.err
    assert runs[["model.delta", "seed", "model.teacher.width"]].values.tolist() == [
        [delta, seed, 16] for delta in (0, 50) for seed in (3, 4)
    ]
    for _, row in runs.iterrows():
        summary = summary_of(out / row["folder"])
        numbers = {name: value for name, value in summary.items() if isinstance(value, int | float)}
        assert row[list(numbers)].to_dict() == pytest.approx(numbers, rel=1e-12)
        assert json.loads(row["data_use"]) == summary["data_use"]
        shown = {"axis/delta": row["model.delta"], "axis/start": "plain", "axis/seed": row["seed"]}
        assert shown.items() <= hparams_of(out / row["folder"]).items()
    cells, losses = pd.read_csv(out / "cells.csv"), runs.groupby("model.delta")["loss"]
    assert cells[["loss", "loss_sd"]].values.T.tolist() == [
        pytest.approx(list(x)) for x in (losses.mean(), losses.std())
    ]
    without, with_delta = (group.to_numpy() for _, group in losses)
    low, high = stats.ttest_1samp(without, 0).confidence_interval()
    assert f"{without.mean():.4f} [{low:.4f}, {high:.4f}]" in (out / "report.html").read_text()
    difference = pd.read_csv(out / "differences.csv").set_index("metric").loc["loss", ["low", "high"]]
    assert difference.tolist() == pytest.approx(list(stats.ttest_rel(with_delta, without).confidence_interval()))
    assert "of 2 steps from one δ to the next" in outcome.out
    # A cell is an ordinary run, which its config repeats. Threads may round differently.
    last = out / runs["folder"][3]
    assert largest_difference(last, vcc_command(f"fit --config {last}/config.yaml").folder) < 1e-4


@pytest.mark.slow
def test_a_sweep_that_is_killed_ends_as_an_unbroken_one(vcc_command, clusters, monkeypatch, unbroken):
    _, out = unbroken
    runs = runs_in(out)
    Path("linger").touch()
    monkeypatch.setenv("PYTHONPATH", str(SUPPORT), prepend=":")
    process = started("vcc_lightning sweep --config own.yaml --out broken")
    wait_for(lambda: Path("lingering").exists() and (runs_in("broken")["status"] == "finished").sum() == 2)
    process.kill()
    # The output ends only when the workers, which would linger for ever, have followed their parent.
    finished(process)
    Path("linger").unlink()

    moved = Path("broken").rename("moved")
    before = [files_in(moved / folder) for folder in runs["folder"][[0, 2]]]
    assert "4 runs in moved, of which 2 finished earlier" in vcc_command("sweep --config own.yaml --out moved").out
    assert [files_in(moved / folder) for folder in runs["folder"][[0, 2]]] == before
    assert "Resuming from step" in (moved / runs["folder"][1] / "output.txt").read_text()
    texts = [pd.read_csv(folder / "runs.csv", dtype=str).drop(columns="seconds") for folder in (moved, out)]
    pd.testing.assert_frame_equal(*texts)

    Path("own.yaml").write_text(POINTS.replace("c.csv", "d.csv"))
    clusters[1:].to_csv("d.csv", index=False)
    refused = vcc_command("sweep --config own.yaml --out moved")
    assert refused.status == 2 and "was trained on other numbers than" in refused.err


@pytest.mark.slow
def test_a_finished_run_is_not_reused_once_its_class_has_changed(vcc_command, clusters, monkeypatch, no_figures):
    clusters.to_csv("c.csv", index=False)
    source = "import vcc_lightning as vcc\n\nclass Teacher(vcc.MLPTeacher):\n    note = 1\n"
    Path("changing.py").write_text(source)
    monkeypatch.syspath_prepend(".")
    Path("own.yaml").write_text(
        "base: points\nmodel: {teacher: changing.Teacher}\ndata: {path: c.csv}\ntrainer: {max_steps: 2}\nseeds: [0]"
    )
    assert vcc_command("sweep --config own.yaml --workers 1").status == 0
    Path("changing.py").write_text(f"# A comment changes nothing.\n{source}")
    assert "of which 1 finished earlier" in vcc_command("sweep --config own.yaml --workers 1").out
    Path("changing.py").write_text(source.replace("note = 1", "note = 22"))
    refused = vcc_command("sweep --config own.yaml --workers 1")
    assert refused.status == 2 and "before the source of the module changing changed" in refused.err


def test_a_signal_saves_the_runs_and_starts_no_more(vcc_command):
    def stop_soon():
        wait_for(lambda: any(Path("out").rglob("last.ckpt")))
        os.kill(os.getpid(), signal.SIGTERM)

    Path("own.yaml").write_text(f"{LEXICON}model.recipe: paper\ncheckpoint_every: 100000\nseeds: [0, 1]")
    threading.Thread(target=stop_soon, daemon=True).start()
    outcome = vcc_command("sweep --config own.yaml --out out --workers 1")
    assert outcome.status == 1 and "picks up where it stopped" in outcome.err and "failed" not in outcome.err
    assert runs_in("out")["status"].tolist() == ["waiting"] * 2
    (folder,) = Path("out/runs/base").iterdir()
    assert 0 < checkpoint_of(folder)["global_step"] < 20_000


@pytest.mark.slow
def test_failed_cells_are_recorded_and_tried_again(vcc_command):
    mishap = "{{trainer.callbacks: [{{class_path: own_classes.Mishap, init_args: {{kind: {}}}}}]}}"
    kinds = ", ".join(f"{kind}: {mishap.format(kind)}" for kind in ("killed", "raises", "none"))
    Path("own.yaml").write_text(f"{LEXICON}grid:\n  mishap: {{{kinds}}}")
    outcome = vcc_command("sweep --config own.yaml --out out --workers 1")
    runs = runs_in("out")
    assert outcome.status == 1 and "2 of 3 runs failed" in outcome.err and "mishap raises, seed 0 failed" in outcome.err
    assert runs["status"].tolist() == ["failed", "failed", "finished"] and runs["l1_to_exact"][2] < 1e-10
    assert "ended by SIGKILL" in runs["error"][0] and runs["error"][1] == "KeyError: '<b>'"
    assert "own_classes.py" in Path("out", runs["folder"][1], "output.txt").read_text()
    page = Path("out/report.html").read_text()
    assert "KeyError" in page and "<b>" not in page

    Path("mended").touch()
    assert vcc_command("sweep --config own.yaml --out out").status == 0
    assert runs_in("out")["error"].isna().all() and runs_in("out")["loss"].nunique() == 1
    assert not Path("out/failed.csv").exists()


@pytest.mark.slow
def test_a_sweep_may_grow_but_never_takes_other_work_for_its_own(vcc_command):
    def sweep(text, file="own.yaml"):
        Path(file).write_text(text)
        return vcc_command(f"sweep --config {file} --out out")

    assert "had NOT converged" in sweep(f"{LEXICON}grid: {{model.rounds: [1]}}").out
    assert "2 runs in out, of which 1 finished earlier" in sweep(f"{LEXICON}grid: {{model: {{rounds: [null, 1]}}}}").out
    before = files_in("out")
    refusals = {
        "with data.size 3, and the sweep now asks for 4": sweep(
            f"{LEXICON.replace('3', '4')}grid: {{model.rounds: [1]}}"
        ),
        "holds a different study (study sweep, name own)": sweep(f"{LEXICON}seeds: [0]", "other.yaml"),
    }
    with FileLock("out/.lock"):
        refusals["another command is at work in out"] = sweep(f"{LEXICON}seeds: [0]")
    for cause, outcome in refusals.items():
        assert outcome.status == 2 and cause in outcome.err
    assert files_in("out") == before


@pytest.mark.parametrize(
    ("grid", "cause"),
    [
        ("model.epsilon: [1, -1]", "model.epsilon -1: model.epsilon must be a finite number"),
        ("model.epsilno: [1]", "epsilno"),
        ("data: {size: [null], path: [absent.csv]}", "absent.csv"),
        ("trainer.fast_dev_run: [true]", "writes no summary"),
    ],
)
@pytest.mark.slow
def test_the_whole_grid_is_checked_before_anything_is_written(vcc_command, grid, cause):
    Path("own.yaml").write_text(f"{LEXICON}grid: {{{grid}}}")
    outcome = vcc_command("sweep --config own.yaml")
    assert outcome.status == 2 and cause in outcome.err.splitlines()[-1] and not Path("logs").exists()


def test_a_sweep_stored_in_format_1_is_finished_and_its_mixture_learner_resumes(vcc_command, no_figures):
    shutil.copytree(STORED / "format_1_sweep", "out")
    assert "of which 1 finished earlier" in vcc_command("sweep --config out/format_1_sweep.yaml --out out").out
    (row,) = runs_in("out").itertuples()
    assert f"{row.loss:.4f}" in vcc_command(f"validate --ckpt_path out/{row.folder}").out
    resumed = vcc.fit(ckpt_path=f"out/{row.folder}", trainer={"max_steps": 22}).summary
    assert resumed["steps"] == 22 and resumed["loss"] == pytest.approx(row.loss, abs=0.05)


def test_each_gpu_or_core_has_one_worker(monkeypatch):
    monkeypatch.setattr("os.sched_getaffinity", lambda _: range(8), raising=False)
    monkeypatch.setattr("torch.cuda.device_count", lambda: 2)
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    monkeypatch.setenv("OMP_NUM_THREADS", "3")
    assert divide_resources(1, with_gpus=False) == [Resources(3, None)]
    monkeypatch.delenv("OMP_NUM_THREADS")
    assert divide_resources(None, with_gpus=False) == [Resources(1, None)] * 8
    assert divide_resources(None, with_gpus=True) == [Resources(4, "0"), Resources(4, "1")]
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "5,3")
    assert divide_resources(3, with_gpus=True) == [Resources(2, "5"), Resources(2, "3"), Resources(2, "5")]


@pytest.mark.slow
def test_a_worker_is_born_with_its_own_gpu(monkeypatch):
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    with Workers([Resources(1, "5"), Resources(1, "3")]) as pool:
        assert sorted(seen for _, seen in pool.map(os.getenv, ["CUDA_VISIBLE_DEVICES"] * 2)) == ["3", "5"]
    assert "CUDA_VISIBLE_DEVICES" not in os.environ


def test_tensorboard_lists_the_columns_of_all_runs(vcc_command, clusters, no_figures):
    clusters.to_csv("c.csv", index=False)
    vcc_command("fit --config points --data.path c.csv --trainer.max_steps 1")
    vcc_command("fit --config discrete --data.size 3")
    events = EventMultiplexer().AddRunsFromDirectory("logs").Reload()
    context = Context(TBContext(data_provider=MultiplexerDataProvider(events, "logs")))
    found = context.hparams_metadata(RequestContext(), ""), ListHyperparametersResult([], [])
    columns = {info.name for info in context.experiment_from_metadata(RequestContext(), "", True, *found).hparam_infos}
    assert columns >= {"vocabulary_size", "minimisation"}


@pytest.mark.slow
def test_a_run_on_two_devices_keeps_its_tags(vcc_command):
    trainer = "{devices: 2, accelerator: cpu, max_steps: 2}"
    Path("two.yaml").write_text(f"base: gaussian1\ntrainer: {trainer}\ngrid: {{model.delta: [3]}}\n")
    assert vcc_command("sweep --config two.yaml --out two").status == 0
    assert hparams_of(Path("two", runs_in("two")["folder"][0]))["axis/delta"] == 3
