"""The examples in the README and the manual's guides, run as they are written."""

import math
import re
import sys
from pathlib import Path

import pytest
from pages import ROOT, example
from parts import IGNORED

import vcc_lightning as vcc
from vcc_lightning.studies.sweep import check_cell
from vcc_lightning.studies.sweep_file import read_sweep


def readme_example(containing):
    exec(example("README.md", "python", containing), names := {})
    return names


def test_the_readmes_experiment_ends_beside_its_reference():
    summary = readme_example("gaussian5")["run"].summary
    assert summary["scored_on"] == "fresh points" and abs(summary["loss"] - summary["best_gaussian_loss"]) < 0.02


def test_the_readmes_tokeniser_beats_residual_kmeans():
    names = readme_example("tokeniser")
    summary, error = names["run"].summary, (names["recovered"] - names["patches"]).square().mean()
    assert summary["scored_on"] == "held-out rows" and summary["psnr"] > summary["residual_kmeans_psnr"]
    assert names["ids"].shape == (4800, 4) and -10 * math.log10(error) == pytest.approx(summary["psnr"], abs=1)


def test_the_readmes_lexicon_prints_what_it_says(capsys):
    readme_example("lexicon")
    assert list(map(float, capsys.readouterr().out.split())) == pytest.approx([0.75, 1])


@pytest.mark.slow
def test_the_own_mixture_learns_its_weights(vcc_command):
    Path("own.yaml").write_text(example("docs/reference/settings.md", "yaml"))
    summary = vcc_command("fit --config own.yaml --trainer.max_steps 400").summary
    assert abs(summary["cc"]) < 0.01
    assert sorted(summary["data_prior"]) == pytest.approx([0.25, 0.75], abs=0.01)


@pytest.mark.usefixtures("no_figures")
def test_the_own_classes_train_and_load(vcc_command, monkeypatch):
    monkeypatch.syspath_prepend(Path.cwd())
    Path("ring.py").write_text(example("docs/how-to/own-parts.md", "python", "Ring"))
    Path("ring.yaml").write_text(example("docs/how-to/own-parts.md", "yaml"))
    outcome = vcc_command("fit --config ring.yaml --trainer.max_steps 600")
    summary, entropy = outcome.summary, math.log(2 * math.pi) + math.log(2 * math.pi * math.e * 0.15**2) / 2
    assert summary["loss"] - summary["cc"] == pytest.approx(entropy, abs=0.01)
    assert 0 < summary["best_gaussian_cc"] < summary["cc"] < summary["best_gaussian_cc"] + 0.1
    assert vcc.load(outcome.folder).infer([0]).base_dist.base_dist.df.unique().tolist() == [20]


@pytest.mark.usefixtures("no_figures")
@pytest.mark.filterwarnings(IGNORED)
def test_the_examples_on_lightning_find_their_clusters(vcc_command):
    names = {}
    exec(example("docs/how-to/lightning.md", "python"), names)
    means = names["model"].infer([0, 1]).mean.sort(0).values
    assert means.flatten().tolist() == pytest.approx([0, 0, 6, 6], abs=0.2)
    summary = vcc_command(example("docs/how-to/lightning.md", "sh").removeprefix("vcc")).summary
    assert summary["cc"] < summary["best_gaussian_cc"] + 0.05


def test_the_own_sweep_is_valid():
    Path("own.yaml").write_text(example("docs/how-to/sweeps.md", "yaml"))
    cells = read_sweep("own.yaml").cells()
    learner = check_cell(cells[-1], seed=0).settings["model"]["learner"]
    assert len(cells) == 6 and (learner["class_path"], learner["init_args"]["depth"]) == (
        "vcc_lightning.MixtureLearner",
        1,
    )


@pytest.mark.usefixtures("no_figures")
def test_the_networks_on_a_lexicon_reach_the_exact_plan(vcc_command):
    Path("lexicon.csv").write_text("word,x,y\na,1,2\nb,0,1\nc,3,1\n")
    for line in example("docs/how-to/lexicon-networks.md", "sh", "vcc fit").splitlines():
        assert vcc_command(line.removeprefix("vcc").partition("#")[0]).summary["l1_to_exact"] < 1e-10


def test_a_terminal_gets_the_same_words_unbroken(vcc_command, monkeypatch):
    piped = vcc_command("solve").out.split("\n\n")[-1]
    monkeypatch.setenv("COLUMNS", "40")
    monkeypatch.setattr(sys.stdout, "isatty", lambda: True)
    shown = vcc_command("solve").out.split("\n\n")[-1]
    assert shown.split() == piped.split() and max(map(len, shown.splitlines())) <= 40 < len(piped.splitlines()[0])


def test_the_api_reference_lists_every_public_name():
    page = (ROOT / "docs/reference/api.md").read_text(encoding="utf-8")
    assert sorted(re.findall(r"^::: vcc_lightning\.(\w+)$", page, re.MULTILINE)) == sorted(vcc.__all__)


def test_the_page_on_channels_shows_the_example():
    assert example("docs/how-to/own-parts.md", "python", "Erasure") in (ROOT / "examples/erasure.py").read_text(
        encoding="utf-8"
    )
