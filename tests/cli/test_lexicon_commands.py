import json
import logging
import math
import os
import subprocess
import sys
import time
from pathlib import Path

import matplotlib.image
import numpy as np
import pandas as pd
import pytest
from forms import saved
from helpers import SMALL_FLAGS, l1, random_game

import vcc_lightning as vcc
from vcc_lightning._utils.terminal import log_progress
from vcc_lightning.tables.lexicon import read_lexicon

WEIGHTS = [[2, 1, 0], [1, 3, 1]]


@pytest.fixture(autouse=True)
def lexicon_file(empty_working_directory):
    Path("l.csv").write_text("word,x,y,z\na,2,1,0\nb,1,3,1\n")


def answer(outcome):
    assert outcome.status == 0, outcome.err
    return json.loads(outcome.out, parse_constant=pytest.fail)


def test_without_a_file_the_built_in_game_is_solved(vcc_command):
    outcome = vcc_command("solve")
    assert (outcome.status, outcome.err) == (0, "")
    assert "vcc solve lexicon.csv" in outcome.out and outcome.out.splitlines()[-1].startswith("Converged")
    assert answer(vcc_command("solve --json"))["learner"] == np.eye(3).tolist()


def test_solve_is_the_function(vcc_command):
    Path("prior.csv").write_text("z;0,5\nx;1\ny;2\n")
    flags = "--epsilon 0.5 --delta inf --rounds 2 --start learner --data_prior b=2/3,a=1/3 --hypothesis_prior prior.csv"
    printed = answer(vcc_command(f"solve l.csv {flags} --json"))
    priors = {"data_prior": [1, 2], "hypothesis_prior": [1, 2, 0.5]}
    result = vcc.solve(WEIGHTS, epsilon=0.5, delta=math.inf, rounds=2, start="learner", **priors)
    assert (printed["data"], printed["hypotheses"], printed["delta"]) == (["a", "b"], ["x", "y", "z"], "inf")
    for name, value in vars(result).items():
        assert printed[name] is None if value is None else np.allclose(printed[name], value, rtol=0, atol=1e-13)


def test_rsa_is_the_function(vcc_command):
    flags = "--transpose --alpha 2 --depth 3 --prior_at last --data_costs [0,1,2] --hypothesis_prior 1,3 --delta 1"
    printed = answer(vcc_command(f"rsa l.csv {flags} --json"))
    settings = {"data_costs": [0, 1, 2], "hypothesis_prior": [1, 3], "delta": 1}
    result = vcc.rsa(np.transpose(WEIGHTS), alpha=2, depth=3, prior_at="last", **settings)
    assert printed["data"] == ["x", "y", "z"]
    assert l1(printed["teacher"], result.teacher) + l1(printed["learner"], result.learner) < 1e-13


@pytest.mark.parametrize("command", ["solve", "rsa"])
def test_written_files_keep_labels_as_text_and_every_digit(vcc_command, command):
    Path("l.csv").write_text("word,=1+1,$x_1,<b>\n007,2,1,1\n$\\frac{$,1,3,1\n")
    printed = answer(vcc_command(f"{command} l.csv --json --out deep/out"))
    assert Path("deep/out/teacher_plan.csv").read_text().startswith("datum,'=1+1,$x_1,<b>\n007,")
    for name in ("teacher", "learner", "teacher_plan", "learner_plan"):
        table = read_lexicon(Path(f"deep/out/{name}.csv"))
        assert table.to_numpy().tolist() == printed[name]
        assert list(table.columns) == printed["hypotheses"] == ["=1+1", "$x_1", "<b>"]
    assert matplotlib.image.imread("deep/out/heat_map.png").std() > 0.1


def test_a_bottleneck_and_an_idle_datum_are_named(vcc_command):
    Path("l.csv").write_text("word,x,y,z\na,1,0,0\nb,1,0,0\nthing,1,1,1\nmute,0,0,0\n")
    outcome = vcc_command("solve l.csv")
    assert outcome.status == 0 and outcome.err.startswith("vcc: warning: left out the datum 'mute'")
    assert "'y', 'z' (prior 0.667) can be taught only with the datum 'thing'" in outcome.out.splitlines()[-1]
    assert answer(vcc_command("solve l.csv --json"))["bottleneck"]["data"] == ["thing"]
    assert vcc_command("solve l.csv --delta inf").status == 2


def test_a_large_lexicon_shows_its_top_entries(vcc_command):
    lexicon = random_game(0, 300, 60, zeros=0.97)[0]
    pd.DataFrame(lexicon).add_prefix("h").add_prefix("d", axis=0).to_csv("l.csv")
    lines = vcc_command("solve l.csv --hypothesis_prior " + ",".join(["1.00000"] * 59 + ["5"]) + " --out o").out
    teacher = vcc.solve(lexicon, hypothesis_prior=[1] * 59 + [5]).teacher[:, 59]
    assert len(lines.splitlines()) < 40 and f"\nh59  d{teacher.argmax()} {teacher.max():.4f}" in lines


@pytest.mark.parametrize("line", ["solve --hypothesis_prior 1,2,2", "rsa --alpha 2 --transpose"])
@pytest.mark.parametrize("file", ["l.csv", "long.csv"])
def test_sparse_output_is_the_dense_one_on_the_stored_pairs(vcc_command, line, file):
    Path("long.csv").write_text("datum,hypothesis,weight\na,x,2\nb,y,3\na,y,1\nb,x,1\nb,z,1\n")
    dense, sparse = (
        answer(vcc_command(f"{line} {given}")) for given in ("--json l.csv", f"--json --sparse --out o {file}")
    )
    assert (sparse["data"], sparse["hypotheses"], len(sparse["rows"])) == (dense["data"], dense["hypotheses"], 5)
    for name in ("teacher", "learner", "teacher_plan", "learner_plan"):
        assert l1(np.array(dense[name])[sparse["rows"], sparse["columns"]], sparse[name]) < 1e-13
        written = read_lexicon(Path(f"o/{name}.csv")).loc[dense["data"], dense["hypotheses"]]
        assert l1(written.to_numpy(), dense[name]) < 1e-13


def test_a_long_table_that_is_too_large_to_be_dense_stays_sparse(vcc_command):
    rows = "".join(f"w{at},m{at},3\nw{at},m{(at + 1) % 8_000},1\n" for at in range(8_000))
    Path("long.csv").write_text("datum,hypothesis,weight\n" + rows)
    outcome = vcc_command("rsa long.csv --alpha 2 --out o")
    assert outcome.status == 0 and "8,000 data" in outcome.out and len(outcome.out.splitlines()) < 40
    assert sorted(pd.read_csv("o/learner.csv")["weight"]) == pytest.approx([0.1] * 8_000 + [0.9] * 8_000)


def test_an_unconverged_limit_fails_aloud(vcc_command):
    assert "Not yet converged after 1 round" in vcc_command("solve l.csv --rounds 1").out
    outcome = vcc_command("solve l.csv --epsilon 1e-30 --delta 100")
    assert outcome.status == 1 and "NOT converged" in outcome.out and "did not converge" in outcome.err


def test_long_work_shows_progress(capsys):
    shown = ""
    with log_progress("solving", delay=0.01, interval=0.01):
        vcc.solve(WEIGHTS, rounds=7)
        for _ in range(1_000):
            time.sleep(0.01)
            if "round 7 of 7" in (shown := shown + capsys.readouterr().err):
                break
    assert "round 7 of 7" in shown and not logging.getLogger("vcc_lightning.exact").handlers


def test_labels_that_the_terminal_cannot_show_do_no_harm():
    Path("l.csv").write_text("word,größe,y\n\x1b[2Ja,2,1\nb,1,3\n", encoding="utf-8")
    command = [sys.executable, "-X", "importtime", "-m", "vcc_lightning", "solve", "l.csv"]
    done = subprocess.run(command, capture_output=True, text=True, env=os.environ | {"PYTHONIOENCODING": "ascii"})
    assert done.returncode == 0 and r"gr\xf6\xdfe" in done.stdout and "\x1b" not in done.stdout
    assert " torch\n" in done.stderr and " lightning\n" not in done.stderr


def test_fit_reads_a_sheet_as_it_reads_the_clean_file(vcc_command, clusters):
    rows, flags = [list(clusters), *clusters.round(6).to_numpy().tolist()], f"{SMALL_FLAGS} --trainer.max_steps 5"
    paths = saved(rows, "clean"), f"{saved(rows, 'xlsx with a title and a margin')}:Sheet"
    losses = [vcc_command(f"fit --config points --data.path {path} {flags}").summary["loss"] for path in paths]
    assert losses[0] == losses[1]


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("solve missing.csv", "there is no file missing.csv"),
        ("solve .", "is a folder"),
        ("solve l.csv --epsilon -1", "epsilon must be a finite number, 0 or more; got -1"),
        ("solve l.csv --epsilon much", "argument --epsilon"),
        ("solve l.csv --delta nan", "delta must be"),
        ("solve l.csv --epsilon 0 --delta 1", "epsilon = 0 needs delta = 0"),
        ("solve l.csv --rounds -1", "rounds must be"),
        ("solve l.csv --alpha 2", "unrecognized arguments: --alpha"),
        ("solve l.csv --data_prior 1,2,3", "data_prior needs 2 numbers"),
        ("solve l.csv --data_prior a=1,c=2", "data_prior has the unknown datum 'c'"),
        ("solve l.csv --data_prior a=1,a=2", "--data_prior has the label 'a' more than once"),
        ("solve l.csv --data_prior a=1,2", "must label all of its numbers or none"),
        ("solve l.csv --data_prior 1,1/0", "--data_prior: '1/0' is not a number"),
        ("solve l.csv --data_prior prior.csv", "--data_prior: there is no file prior.csv"),
        ("solve l.csv --data_prior l.csv", "l.csv must hold one column of numbers"),
        ("solve l.csv --long word", "--long takes 2 or 3 column names"),
        ("solve l.csv --long word meaning", "l.csv has no column 'meaning'"),
        ("solve --labels both", "none was given"),
        ("solve l.csv --out l.csv/out", "--out must be a folder"),
        ("solve teacher.csv --out .", "would replace the input teacher.csv"),
        ("rsa l.csv --prior_at first", "prior_at must be one of"),
        ("rsa l.csv --data_costs 0,inf", "data_costs['b'] must be"),
    ],
)
def test_a_mistake_gets_one_line(vcc_command, line, message):
    if "teacher.csv" in line:
        Path("teacher.csv").symlink_to("l.csv")
    before = list(Path().iterdir())
    outcome = vcc_command(line)
    assert (outcome.status, outcome.out, outcome.err.count("\n")) == (2, "", 1)
    assert message in outcome.err and list(Path().iterdir()) == before
