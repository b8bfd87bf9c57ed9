"""`vcc reproduce table1`, and the other parts on a small grid. tests/test_results.py runs the whole of them."""

import base64
import html
import json
import re
import signal
from dataclasses import replace
from pathlib import Path

import pandas as pd
import pytest
from helpers import files_in
from processes import Forked, wait_for

from vcc_lightning.studies.figure6 import figure6_section, figure6_trials
from vcc_lightning.studies.report import Claim, ReportTable, Section, write_report
from vcc_lightning.studies.reproduce import (
    table1_section,
    table1_trials,
    table2_section,
    table2_trials,
    theorems_section,
)
from vcc_lightning.studies.trials import run_trials


@pytest.mark.slow
def test_the_report_stands_alone_and_its_numbers_are_the_runs(capsys):
    def shrunk(trials, **settings):
        return [replace(trial, configs=[*trial.configs, settings]) for trial in trials]

    out = Path("out")
    parts = {
        table1_section: table1_trials("fast", out / "runs")[:4],
        figure6_section: shrunk(figure6_trials("fast", out / "runs")[::5], data={"repeats": 2}),
        table2_section: shrunk(table2_trials("fast", out / "runs")[:1], trainer={"max_steps": 100}),
    }
    assert not any(failure for _, failure in run_trials([trial for own in parts.values() for trial in own], out))
    assert re.search(r"run 7 of 7, gaussian1: about \d+ s left", capsys.readouterr().err)
    write_report(out, "", "", [*(section(trials) for section, trials in parts.items()), theorems_section()])
    page = (out / "report.html").read_text(encoding="utf-8")
    links = re.findall(r'(?:src|href)="(.*?)"', page)
    assert all(link.startswith("data:") for link in links)
    embedded = {base64.b64decode(link.partition(",")[2]) for link in links if "image/png" in link}
    assert len(embedded) == 3 and embedded == {path.read_bytes() for path in out.glob("*.png")}

    table = pd.read_csv(out / "table1.csv", index_col="size")
    distances = pd.read_csv(out / "runs/table1-10/version_0/members.csv")["l1_to_exact"]
    assert len(distances) == 5 and distances.max() < 1e-10
    assert table.loc[10, ["paper_mean", "mean", "std"]].tolist() == pytest.approx(
        [2e-4, distances.mean(), distances.std()], rel=1e-9, abs=0
    )
    assert f"{distances.mean():.1e} ± {distances.std():.1e}" in page
    points = pd.read_csv(out / "figure6_1.csv")
    assert points.groupby(["minimisation", "series"]).size().tolist() == [5] * 5

    claims = pd.read_csv(out / "claims.csv")
    assert len(claims) == 12 and all(says in html.unescape(page) for says in claims["says"])
    assert claims.loc[claims["source"].str.startswith(("Table", "Theorem")), "verdict"].tolist() == ["agrees"] * 3
    assert claims.loc[claims["says"].str.contains("floating point"), "verdict"].item() == "differs"


@pytest.mark.slow
def test_a_stopped_study_picks_up_and_another_is_refused(vcc_command):
    process = Forked("reproduce table1 --out first", draws=True)
    wait_for(Path("first/runs/table1-10/version_0/checkpoints/last.ckpt").exists)
    process.send(signal.SIGINT)
    assert process.wait().statuses == [1] and "picks up where it stopped" in process.outputs[0]

    out = Path("first").rename("moved")
    before = files_in(out)
    for line in ("reproduce gaussians", "reproduce", "reproduce table1 --recipe paper"):
        refused = vcc_command(f"{line} --out moved")
        assert refused.status == 2 and "holds a different study (study table1, recipe fast)" in refused.err
    assert files_in(out) == before

    finished = files_in(out / "runs/table1-5")
    assert re.search(r"10 runs in moved, of which \d finished earlier", vcc_command("reproduce table1 --out moved").out)
    assert files_in(out / "runs/table1-5") == finished and not Path("first").exists()
    assert [path.name for path in (out / "runs/table1-10").iterdir()] == ["version_0"]
    assert (pd.read_csv(out / "table1.csv")["largest"] < 1e-10).all()

    # The verdicts follow from the runs' files.
    members = out / "runs/table1-5/version_0/members.csv"
    pd.read_csv(members).assign(l1_to_exact=0.01).to_csv(members, index=False)
    assert "partly   Table 1" in vcc_command("reproduce table1 --out moved").out


@pytest.mark.slow
def test_workers_share_out_the_runs(vcc_command):
    outcome = vcc_command("reproduce table1 --workers 2 --out out")
    assert outcome.status == 0 and "2 at a time" in outcome.err
    table = pd.read_csv("out/table1.csv")
    assert table["size"].tolist() == [5, 10, 20, 40, 80] and (table["largest"] < 1e-10).all()


@pytest.mark.parametrize(
    ("marker", "cause"),
    [("{", "cannot read"), ("[1]", "cannot read"), (json.dumps({"format_version": 9}), "version 9")],
)
def test_a_folder_that_cannot_be_recognised_is_left_alone(vcc_command, marker, cause):
    Path("study.json").write_text(marker)
    before, outcome = files_in("."), vcc_command("reproduce --out .")
    assert outcome.status == 2 and cause in outcome.err and files_in(".") == before


def test_text_on_the_page_stays_text():
    frame = pd.DataFrame({"<b>": ["<b>", "=1+1"]})
    claims = [Claim("<b>", "<b>", "<b>", "<b>", cases) for cases in ([True, True], [True, False], [False])]
    write_report(Path(), "<b>", "<b>", [Section("<b>", "<b>", [ReportTable("t", "<b>", frame, frame)], claims)])
    assert "<b>" not in Path("report.html").read_text() and "'=1+1" in Path("t.csv").read_text()
    assert pd.read_csv("claims.csv")["verdict"].tolist() == ["agrees", "partly", "differs"]
