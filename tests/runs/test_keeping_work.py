"""No command destroys an input or a stored result, whatever happens to its output or beside it."""

import json
import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pandas as pd
import pytest
from helpers import SMALL_FLAGS, STORED, checkpoint_of, files_in
from processes import Forked, wait_for

pytestmark = pytest.mark.usefixtures("no_figures")
LINGER = json.dumps([{"class_path": "own_classes.Linger", "init_args": {"step": 35, "seed": 0}}])


@pytest.fixture
def run():
    """Stopped at step 30 of 60."""
    return Path(shutil.copytree(STORED / "runs_1/points", "run"))


@pytest.mark.parametrize(
    "out",
    ["run/checkpoints/last.ckpt", "run/summary.json", "run/config.yaml", "run/table.csv", "other.csv", "link", "."],
)
def test_predict_writes_over_no_input_and_no_stored_file(vcc_command, run, out):
    shutil.copy(run / "table.csv", "other.csv")
    Path("link").symlink_to(run / "table.csv")
    before = files_in(".")
    outcome = vcc_command(f"predict --ckpt_path run --data.path other.csv --out {out}")
    assert outcome.status == 2 and "choose another --out" in outcome.err and files_in(".") == before


def test_predict_spares_a_training_table_outside_the_run_and_replaces_its_own_output(vcc_command, clusters):
    for name in ("c.csv", "new.csv"):
        clusters.rename(columns={"x": "datum"}).to_csv(name, index=False)
    folder = vcc_command(f"fit --config points --data.path c.csv {SMALL_FLAGS} --trainer.max_steps 2").folder
    predict = f"predict --ckpt_path {folder} --data.path new.csv --out"
    assert "would replace the input" in vcc_command(f"{predict} c.csv").err
    assert [vcc_command(f"{predict} labels.csv").status for _ in range(2)] == [0, 0]
    assert list(pd.read_csv("labels.csv"))[:4] == ["row", "datum_input", "y", "datum"]


def test_solve_does_not_write_over_a_runs_plans(vcc_command):
    shutil.copytree(STORED / "runs_1/lexicon", "run")
    before = files_in("run")
    assert "a run has stored" in vcc_command("solve --out run").err and files_in("run") == before


def test_a_second_resume_is_refused_and_a_killed_run_blocks_none(vcc_command, run):
    Path("linger").touch()
    first = Forked(f"fit --ckpt_path run --trainer.callbacks '{LINGER}'")
    try:
        wait_for(Path("lingering").exists)
        config = (run / "config.yaml").read_text()
        second = vcc_command("fit --ckpt_path run --trainer.max_steps 32")
    finally:
        first.send(signal.SIGKILL)
        Path("linger").unlink()
    assert second.status == 2 and "another command is at work in run" in second.err
    assert (run / "config.yaml").read_text() == config and first.wait().statuses == [-signal.SIGKILL]
    assert vcc_command("fit --ckpt_path run").status == 0 and checkpoint_of(run)["global_step"] == 60


def test_resuming_an_earlier_checkpoint_leaves_the_later_result(vcc_command, run):
    shutil.copy(run / "checkpoints/last.ckpt", run / "checkpoints/early.ckpt")
    assert vcc_command("fit --ckpt_path run").status == 0
    before = files_in(run)
    assert vcc_command("fit --ckpt_path run/checkpoints/early.ckpt --trainer.max_steps 40").summary["steps"] == 40
    assert files_in(run) == before


def solve_into(output):
    line = [sys.executable, "-m", "vcc_lightning", "solve", "--out", "out"]
    return subprocess.run(line, stdout=output, stderr=subprocess.PIPE, text=True, check=False)


def test_files_are_written_though_the_reader_of_the_output_has_left():
    reading, writing = os.pipe()
    os.close(reading)
    done = solve_into(writing)
    os.close(writing)
    assert (done.returncode, done.stderr) == (0, "") and Path("out/teacher_plan.csv").is_file()


@pytest.mark.skipif(not Path("/dev/full").exists(), reason="it needs a device that is always full")
def test_a_full_disk_under_the_output_is_one_line():
    with Path("/dev/full").open("w") as full:
        done = solve_into(full)
    assert (done.returncode, done.stderr) == (1, "vcc: error: cannot write the output: No space left on device\n")
    assert Path("out/teacher_plan.csv").is_file()
