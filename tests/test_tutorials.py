"""Each tutorial, followed in order in one folder. tests/test_examples.py runs the scripts that two of them name."""

import doctest
import json
import re
import shlex
import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from pages import ROOT, blocks, example
from parts import IGNORED
from PIL import Image
from sklearn.datasets import load_digits

import vcc_lightning as vcc

pytestmark = pytest.mark.filterwarnings(IGNORED)
STEP = r"^\$ (cat|vcc) (.*?)\n(.*?)(?=^\$ |^```)"


def commands_in(language, text):
    """Each command of a block, with the lines of output that the block shows for it."""
    text = text.replace("\\\n", "")
    if language == "sh":
        return [(line, []) for line in text.splitlines()]
    return [(own.splitlines()[0], own.splitlines()[1:]) for own in re.split(r"^\$ ", text, flags=re.MULTILINE)[1:]]


def without_numbers(line):
    return re.sub(r"-?\d[\d.,]*", "", line).split()


@pytest.fixture(params=[pytest.param(True, id="short"), pytest.param(False, id="whole", marks=pytest.mark.slow)])
def follow(request, vcc_command):
    """Follows a tutorial, perhaps with fewer steps. Gives its runs' summaries, and the names that its Python binds."""

    def run(name, steps):
        summaries, names, latest = [], {}, None
        for language, text in blocks(f"docs/tutorials/{name}.md"):
            if language == "python":
                exec(text, names)
            for line, shown in commands_in(language, text) if language in ("sh", "console") else ():
                program, *arguments = shlex.split(line, comments=True)
                if program == "python":
                    if arguments[0] == "-c":
                        subprocess.run([sys.executable, *arguments], check=True)
                    continue
                if arguments[0] == "fit" and request.param:
                    arguments += ["--trainer.max_steps", str(steps)]
                if "--ckpt_path" in arguments:
                    assert Path(arguments[arguments.index("--ckpt_path") + 1]).resolve() == latest
                outcome = vcc_command(shlex.join(arguments))
                assert outcome.status == 0, outcome.err
                assert outcome.out.count("\nRead ") <= (arguments[0] != "fit")
                printed = [without_numbers(own) for own in outcome.out.splitlines()]
                assert [own for own in shown if own != "..." and without_numbers(own) not in printed] == []
                if arguments[0] == "fit":
                    summaries.append(outcome.summary)
                    latest = outcome.folder
                    assert (latest / "code.png").is_file()
        return summaries, names

    return run


@pytest.fixture
def photos():
    digits = load_digits()
    for number, (pixels, label) in enumerate(zip(digits.images[:200], digits.target, strict=False)):
        Path(f"photos/{label}").mkdir(parents=True, exist_ok=True)
        Image.fromarray((15 * pixels).astype(np.uint8)).save(f"photos/{label}/{number}.png")


def test_training(follow):
    (_, tilted, penguins), names = follow("training", 200)
    assert abs(tilted["cc"]) < 0.01 and penguins["loss"] == pytest.approx(15.0605, abs=0.02)
    assert len(pd.read_csv("logs/penguins/version_0/predictions.csv")) == 342
    table = names["penguins"].dropna()
    data = names["run"].encode(table).numpy()
    majority = table.groupby(data)["species"].agg(lambda species: species.mode()[0])
    assert (majority[data].to_numpy() == table["species"]).mean() > 0.9


def test_tokens(follow):
    (summary,), names = follow("tokens", 50)
    rows, recovered = np.load("embeddings.npy"), np.load("recovered.npy")
    assert summary["r_squared"] > summary["residual_kmeans_r_squared"]
    assert 1 - np.square(rows - recovered).mean() / rows.var(0).mean() > summary["r_squared"]
    assert np.array_equal(names["ids"], np.load("ids.npy"))
    np.testing.assert_allclose(names["recovered"].detach(), recovered, atol=1e-4)


@pytest.mark.usefixtures("photos")
def test_vectors(follow):
    summaries, names = follow("vectors", 30)
    assert all(summary["loss"] < summary["initial_loss"] for summary in summaries)
    assert len(pd.read_csv("logs/photos/version_0/predictions.csv")) == 200
    assert names["codes"].shape == (4, 8) and (names["recovered"] - names["images"][:4]).abs().mean() < 0.25


def test_messages(follow):
    (triples, zipf), names = follow("messages", 400)
    assert triples["success"] > 0.1 and zipf["success"] > 0.5 and names["heard"] == ["dog", "calm"]


@pytest.mark.usefixtures("photos")
def test_games(follow):
    assert all(summary["accuracy"] > 4 / summary["candidates"] for summary in follow("games", 100)[0])
    assert len(pd.read_csv("logs/photo-game/version_0/predictions.csv")) == 200


def test_populations(follow):
    (strangers, pupils), _ = follow("populations", 200)
    assert strangers["unmet_loss"] < strangers["initial_loss"] - 1 and pupils["teacher_accuracy"] >= 0.99


def words_and_numbers(text):
    number = r"-?\d+\.\d+"
    return re.sub(number, "#", text).split(), [float(found) for found in re.findall(number, text)]


def test_own_models(capsys):
    page, names = blocks("docs/tutorials/own-models.md"), {}
    exec("\n".join(text for language, text in page if language == "python"), names)
    words, numbers = words_and_numbers(capsys.readouterr().out)
    shown_words, shown_numbers = words_and_numbers("".join(text for language, text in page if language == "text"))
    assert words == shown_words and numbers == pytest.approx(shown_numbers, abs=0.011)
    # Without sampling noise, the fit is the truth.
    chances = pd.DataFrame(names["hyperbole"](torch.tensor(2.0), 0.7).exp())
    choices = (1000 * chances).stack().rename_axis(["condition", "response"]).reset_index(name="count")
    fit = vcc.calibrate(names["hyperbole"], choices=choices, parameters=names["ranges"], bootstrap=0)
    assert fit.models.loc[0, ["alpha", "exponent"]].tolist() == pytest.approx([2, 0.7], abs=1e-3)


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
            assert all(part in printed for part in shown.split("...\n"))
    session = doctest.DocTestParser().get_doctest(page.replace("```", ""), {}, "lexicons.md", None, 0)
    failed, attempted = doctest.DocTestRunner().run(session)
    assert failed == 0 and attempted > 8


def test_an_experiment_becomes_the_paragraph_shown(vcc_command, capsys):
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
