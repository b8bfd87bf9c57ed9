"""The examples in the README and the manual, run as they are written."""

import doctest
import json
import math
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
from forms import saved
from parts import IGNORED

import vcc_lightning as vcc
from vcc_lightning.studies.sweep import check_cell
from vcc_lightning.studies.sweep_file import read_sweep

ROOT = Path(__file__).parents[1]
STEP = r"^\$ (cat|vcc) (.*?)\n(.*?)(?=^\$ |^```)"


def example(page, language, containing=""):
    blocks = re.findall(rf"```{language}\n(.*?)```", (ROOT / page).read_text(encoding="utf-8"), re.DOTALL)
    (block,) = (block for block in blocks if containing in block)
    return block


@pytest.mark.filterwarnings(IGNORED)
def test_the_readmes_first_example_finds_both_means():
    names = {}
    exec(example("README.md", "python", "MixtureDataModule"), names)
    assert sorted(names["model"].infer([0, 1]).mean.flatten().tolist()) == pytest.approx([-3, 3], abs=0.1)


@pytest.mark.usefixtures("no_figures")
def test_a_learner_that_may_tilt_its_gaussians_pays_no_price(vcc_command):
    line = example("docs/tutorials/training.md", "sh", "gaussian3").removeprefix("vcc")
    assert abs(vcc_command(line).summary["cc"]) < 0.01


def test_the_tutorials_penguins_reach_scikit_learns_loss(monkeypatch):
    monkeypatch.setenv("PATH", str(Path(sys.executable).parent), prepend=os.pathsep)
    commands = example("docs/tutorials/training.md", "sh", "penguins")
    done = subprocess.run(["sh", "-ec", commands], capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (0, "")
    assert "Left out 2 rows" in done.stdout
    summary = json.loads(Path("logs/penguins/version_0/summary.json").read_text())
    assert summary["loss"] == pytest.approx(15.0605, abs=0.02)
    assert "choice for 342 hypotheses to" in done.stdout


@pytest.mark.slow
def test_the_own_mixture_learns_its_weights(vcc_command):
    Path("own.yaml").write_text(example("docs/reference/settings.md", "yaml"))
    summary = vcc_command("fit --config own.yaml --trainer.max_steps 400").summary
    assert abs(summary["cc"]) < 0.01
    assert sorted(summary["data_prior"]) == pytest.approx([0.25, 0.75], abs=0.01)


@pytest.mark.usefixtures("no_figures")
def test_the_own_classes_train_and_load(vcc_command, monkeypatch):
    monkeypatch.syspath_prepend(Path.cwd())
    Path("ring.py").write_text(example("docs/how-to/own-classes.md", "python"))
    Path("ring.yaml").write_text(example("docs/how-to/own-classes.md", "yaml"))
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


def test_the_notebook_example_finds_the_species():
    names = {}
    exec(example("docs/tutorials/training.md", "python"), names)
    run, penguins = names["run"], names["penguins"].dropna()
    data = run.teach(penguins).probs.argmax(1).numpy()
    majority = penguins.groupby(data)["species"].agg(lambda species: species.mode()[0])
    assert (majority[data].to_numpy() == penguins["species"]).mean() > 0.9


def test_the_readmes_lexicon_is_solved(vcc_command):
    saved([["word", "x", "y"], ["a", 1, 1], ["b", 0, 1]], "xlsx").rename("lexicon.xlsx")
    for line in example("README.md", "sh", "vcc solve").splitlines():
        outcome = vcc_command(line.removeprefix(".venv/bin/vcc").partition("#")[0])
        assert outcome.status == 0 and "the learner recovers the hypothesis" in outcome.out


@pytest.mark.usefixtures("no_figures")
def test_the_networks_on_a_lexicon_reach_the_exact_plan(vcc_command):
    Path("lexicon.csv").write_text("word,x,y\na,1,2\nb,0,1\nc,3,1\n")
    for line in example("docs/how-to/lexicon-networks.md", "sh", "vcc fit").splitlines():
        assert vcc_command(line.removeprefix("vcc").partition("#")[0]).summary["l1_to_exact"] < 1e-10


def test_the_tour_prints_what_it_shows(vcc_command):
    page = (ROOT / "docs/tutorials/lexicons.md").read_text(encoding="utf-8")
    steps = re.findall(STEP, page, re.DOTALL | re.MULTILINE)
    assert len(steps) == 5
    for program, arguments, shown in steps:
        if program == "cat":
            Path(arguments).write_text(shown)
        else:
            # The residual is rounding, which differs between processors.
            printed, shown = (re.sub(r"\(residual .*?\)", "", text) for text in (vcc_command(arguments).out, shown))
            assert printed == shown
    session = doctest.DocTestParser().get_doctest(page.replace("```", ""), {}, "lexicons.md", None, 0)
    failed, attempted = doctest.DocTestRunner().run(session)
    assert failed == 0 and attempted > 10


def test_a_terminal_gets_the_same_words_unbroken(vcc_command, monkeypatch):
    piped = vcc_command("solve").out.split("\n\n")[-1]
    monkeypatch.setenv("COLUMNS", "40")
    monkeypatch.setattr(sys.stdout, "isatty", lambda: True)
    shown = vcc_command("solve").out.split("\n\n")[-1]
    assert shown.split() == piped.split() and max(map(len, shown.splitlines())) <= 40 < len(piped.splitlines()[0])


def test_an_experiment_becomes_the_paragraph_shown(vcc_command, capsys):
    def words_and_numbers(text):
        number = r"-?\d+\.\d+"
        return re.sub(number, "#", text).split(), [float(found) for found in re.findall(number, text)]

    page = (ROOT / "docs/tutorials/experiments.md").read_text(encoding="utf-8")
    exec("\n".join(re.findall(r"```python\n(.*?)```", page, re.DOTALL)), {})
    paragraph, outcome = (
        capsys.readouterr().out,
        vcc_command(example("docs/tutorials/experiments.md", "sh").removeprefix("vcc")),
    )
    quoted = " ".join(re.findall(r"^> (.*)", page, re.MULTILINE))
    for printed, shown in ((paragraph, quoted), (outcome.out, example("docs/tutorials/experiments.md", "text"))):
        (words, numbers), (shown_words, shown_numbers) = map(words_and_numbers, (printed, shown))
        # Another processor may round the last digit the other way.
        assert words == shown_words and numbers == pytest.approx(shown_numbers, abs=0.0011)
    assert "warning" not in outcome.err and Path("results/shares.png").exists()


def test_the_api_reference_lists_every_public_name():
    page = (ROOT / "docs/reference/api.md").read_text(encoding="utf-8")
    assert sorted(re.findall(r"^::: vcc_lightning\.(\w+)$", page, re.MULTILINE)) == sorted(vcc.__all__)


@pytest.mark.filterwarnings(IGNORED)
def test_the_script_on_images_recovers_digits():
    page = (ROOT / "docs/tutorials/vectors.md").read_text(encoding="utf-8")
    exec(re.findall(r"```python\n(.*?)```", page, re.DOTALL)[0], names := {})
    assert names["codes"].shape == (4, 8) and (names["recovered"] - names["images"][:4]).abs().mean() < 0.25


def test_the_script_on_attributes_is_understood(no_figures):
    page = (ROOT / "docs/tutorials/messages.md").read_text(encoding="utf-8")
    exec(re.findall(r"```python\n(.*?)```", page, re.DOTALL)[0], names := {})
    assert names["heard"] == ["dog", "calm"]


def test_the_page_on_hyperbole_prints_what_it_shows(vcc_command, capsys):
    page = (ROOT / "docs/tutorials/contexts.md").read_text(encoding="utf-8")
    exec("\n".join(re.findall(r"```python\n(.*?)```", page, re.DOTALL)), {})
    assert capsys.readouterr().out == "".join(re.findall(r"```text\n(.*?)```", page, re.DOTALL))
    for program, arguments, shown in re.findall(STEP, page, re.DOTALL | re.MULTILINE):
        if program == "cat":
            Path(arguments).write_text(shown)
        else:
            assert set(shown.splitlines()) - {"..."} <= set(vcc_command(arguments).out.splitlines())


def test_the_page_on_the_frontier_prints_what_it_shows(vcc_command, capsys):
    page = "docs/tutorials/frontier.md"
    exec("\n".join(example(page, "python", word) for word in ("import", "to_csv")), names := {})
    assert capsys.readouterr().out.split() == example(page, "text").split()
    printed = json.loads(vcc_command(example(page, "sh").removeprefix("vcc") + " --json").out)["languages"]
    for name, row in names["curve"].compare(names["languages"]).iterrows():
        assert printed[name] == pytest.approx(row.to_dict(), abs=1e-6)


def test_the_page_on_channels_shows_the_example():
    assert example("docs/how-to/own-channel.md", "python") in (ROOT / "examples/erasure.py").read_text(encoding="utf-8")


@pytest.mark.parametrize(
    ("preset", "score", "least"),
    [
        ("triples", "success", 0.1),
        ("zipf", "success", 0.5),
        ("tokeniser", "r_squared", 0.5),
        ("referential", "accuracy", 0.5),
    ],
)
def test_a_short_run_of_each_tutorial_on_messages_learns_and_is_drawn(vcc_command, preset, score, least):
    outcome = vcc_command(f"fit --config {preset} --trainer.max_steps 400")
    assert outcome.summary[score] > least and (outcome.folder / "code.png").is_file()
