"""What a report says of its own certainty, and of the rows that it is about."""

import math
from itertools import product
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from helpers import SMALL
from parts import NARROW, ROWS
from PIL import Image
from scipy.special import rel_entr

import vcc_lightning as vcc

pytestmark = pytest.mark.usefixtures("no_figures")
AGENTS = {"teacher": NARROW, "learner": NARROW}


def test_the_information_about_few_hypotheses_is_summed_over_them():
    model = AGENTS | {"vocabulary_size": 9, "message_length": 4, "epsilon": 0.05, "delta": 0.5}
    run = vcc.fit("attributes", model=model, data={"batch_size": 64}, trainer={"max_steps": 150})
    messages = torch.tensor(list(product(range(9), repeat=4)))
    q = run.teach(list(product(*run.attribute_values))).log_prob(messages[:, None]).exp().double().numpy()
    information, summary = rel_entr(q, q.mean(1, keepdims=True)).sum(0).mean(), run.summary
    assert [*summary["mutual_information_bounds"], summary["mutual_information"]] == pytest.approx(
        [information] * 3, abs=0.03
    )
    assert 1 < information < math.log(64)
    assert summary["loss"] == pytest.approx(
        summary["distortion"] + 0.05 * summary["rate"] + 0.5 * (summary["rate"] - information), abs=0.02
    )


def test_bounds_are_printed_as_an_interval_and_the_error_has_the_spread_between_rows(vcc_command, capsys):
    model = AGENTS | {"vocabulary_size": 9, "message_length": 4, "epsilon": 0.05}
    run = vcc.fit("points", table=ROWS.numpy(), model=model, data={"holdout": 0.3}, trainer={"max_steps": 100})
    low, high = run.summary["mutual_information_bounds"]
    assert low < min(high, math.log(45)) and f"mutual_information {low:.4f} to {high:.4f}" in capsys.readouterr().out
    assert f"{low:.6f} to {high:.6f}" in vcc_command(f"test --ckpt_path {run.folder}").out

    rows = ROWS[pd.read_csv(run.folder / "language.csv")["row"].tolist()]
    messages = torch.tensor(list(product(range(9), repeat=4)))
    log_q, log_p = run.teach(rows).log_prob(messages[:, None]), run.infer(messages).log_prob(rows[:, None]).T
    losses = (log_q.exp() * (0.05 * (log_q + 4 * math.log(9)) - log_p)).sum(0)
    assert run.summary["loss_standard_error"] == pytest.approx(float(losses.std()) / math.sqrt(45), rel=0.1)


def write_pictures(folder, count):
    for at, pixels in enumerate(np.random.default_rng(count).integers(100, size=(count, 4, 4))):
        Path(folder, str(kind := 2 * at // count)).mkdir(parents=True, exist_ok=True)
        Image.fromarray((pixels + 150 * kind).astype(np.uint8)).save(f"{folder}/{kind}/{at}.png")


def test_games_on_class_folders_mix_the_classes_and_count_every_picture(vcc_command):
    for folder, count in (("training", 60), ("other", 43), ("few", 3)):
        write_pictures(folder, count)
    model = AGENTS | {"vocabulary_size": 2, "likelihood": "contrastive", "candidates": 4, "epsilon": 0.01}
    run = vcc.fit("points", model=model, data={"path": "training", "batch_size": 32}, trainer={"max_steps": 150})
    out = vcc_command(f"test --ckpt_path {run.folder} --data.path other").out
    # With one symbol for each class, games within a class would be won by chance alone, at 0.25.
    assert "on 43 rows" in out and float(out.split("accuracy")[1].split()[0]) == pytest.approx(0.47, abs=0.06)
    few = vcc_command(f"test --ckpt_path {run.folder} --data.path few")
    assert few.status == 2 and "3 rows to score are too few for one game of 4" in few.err


def test_language_csv_names_each_picture():
    write_pictures("pictures", 40)
    model = SMALL | {"message_length": 2, "likelihood": "bernoulli"}
    run = vcc.fit("points", model=model, data={"path": "pictures", "holdout": 0.3}, trainer={"max_steps": 20})
    table = pd.read_csv(run.folder / "language.csv")
    choice = run.teach(np.stack([np.array(Image.open(Path("pictures", name)))[None] / 255 for name in table["file"]]))
    np.testing.assert_allclose(table["probability"], choice.log_prob(choice.mode).exp(), rtol=1e-4)


@pytest.mark.parametrize("column", ["label", "word"])
def test_both_tables_carry_each_rows_label(column, vcc_command):
    frame = pd.DataFrame(ROWS.numpy(), [f"w{at}" for at in range(150)], ["x", "y"])
    table = frame.rename_axis("word").reset_index() if column == "word" else frame
    run = vcc.fit("points", table=table, model=SMALL | {"message_length": 2}, trainer={"max_steps": 2})
    assert vcc_command(f"predict --ckpt_path {run.folder}").status == 0
    for name in ("language.csv", "predictions.csv"):
        written = pd.read_csv(run.folder / name, index_col=column)
        np.testing.assert_allclose(written[["x", "y"]], frame.loc[written.index])
