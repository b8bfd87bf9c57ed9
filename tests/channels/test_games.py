"""Referential games, and a teacher who sees something other than the hypothesis."""

import math
from pathlib import Path

import lightning
import numpy as np
import pandas as pd
import pytest
import torch
from helpers import largest_difference, normal, signal_at
from parts import IGNORED, KINDS, ROWS, fitted, small_module, trainer
from PIL import Image
from processes import Forked
from scipy.special import xlogy
from scipy.stats import binom
from torch import nn
from torch.utils.data import DataLoader

import vcc_lightning as vcc

pytestmark = [pytest.mark.filterwarnings(IGNORED), pytest.mark.usefixtures("no_figures")]
CHANNELS = {
    "symbols": vcc.Symbols(8),
    "vectors": vcc.Vectors(2),
    "summed": vcc.Messages(3, 2),
    "sampled": vcc.Messages(3, 2, "sample"),
    "gumbel": vcc.Messages(3, 2, "gumbel"),
    "ordered": vcc.Messages(3, 2, ordered=True),
    "ends": vcc.Messages(3, 3, "sample", end_probability=0.2),
    "noisy": vcc.Messages(3, 2, noise=0.02),
}
POINTS, HELD_OUT = normal(640, 2).float(), normal(800, 2, seed=1).float()
FIT = "fit --config points --data.path c.csv --model.likelihood contrastive --model.candidates 5 --model.epsilon 0.05"
FIT += " --model.teacher.width 16 --model.learner.width 16 --model.stop_early false"


def player(channel="symbols", **settings):
    lightning.seed_everything(0, verbose=False)
    game = {"likelihood": "contrastive", "candidates": 8, "epsilon": 0.05}
    return small_module(vocabulary_size=None, channel=CHANNELS[channel], **game | settings)


def played(module, held_out=HELD_OUT, steps=200):
    summary = vcc.Summary()
    used = trainer(max_steps=steps, limit_val_batches=0, callbacks=[summary])
    used.fit(module, DataLoader(POINTS, 64, shuffle=True), DataLoader(held_out, 64))
    return summary.values


def accuracy_by_hand(module, rows, size=8):
    games = rows.view(-1, size, *rows.shape[1:])
    choices = [module.infer(module.teach(game).mode, game).probs.argmax(1) for game in games]
    return float((torch.stack(choices) == torch.arange(size)).float().mean())


@pytest.mark.parametrize("channel", CHANNELS)
def test_random_weights_learn_the_game_and_stay_within_the_bounds(channel):
    summary = played(module := player(channel))
    error = summary["accuracy_standard_error"]
    assert summary["accuracy"] > 2.5 / 8 and summary["initial_loss"] > math.log(8) - 0.1 and summary["cc"] is None
    assert summary["accuracy"] == pytest.approx(accuracy_by_hand(module, HELD_OUT), abs=4 * error)
    assert summary["distortion"] > summary["distortion_bound"] and summary["accuracy"] < (
        summary["accuracy_bound"] or 1
    )


@pytest.mark.parametrize(("channel", "is_drawn"), [("symbols", False), ("vectors", True)])
def test_a_drawn_marginal_kl_is_called_a_bound(channel, is_drawn):
    assert ("can only be bounded" in " ".join(played(player(channel), steps=1)["notes"])) == is_drawn


def test_the_bounds_are_those_of_an_even_split():
    summary, counts = played(player(candidates=16), steps=1), np.arange(17)
    chances = binom.pmf(counts, 16, 1 / 8)
    assert summary["accuracy_bound"] == pytest.approx(8 / 16 * (1 - chances[0]))
    assert summary["distortion_bound"] == pytest.approx(8 / 16 * chances @ xlogy(counts, counts))


def test_the_summary_of_sorted_rows_is_that_of_shuffled_rows():
    shuffled, in_order = (played(player(), rows) for rows in (HELD_OUT, HELD_OUT[HELD_OUT[:, 0].argsort()]))
    assert in_order["accuracy"] == pytest.approx(shuffled["accuracy"], abs=shuffled["accuracy_standard_error"])


class Nearest(vcc.Learner):
    def __init__(self, vocabulary_size, dimension, covariance):
        super().__init__()
        self.centres = nn.Parameter(torch.randn(vocabulary_size, dimension))

    def forward(self, data, candidates):
        return -torch.cdist(self.centres[data], candidates).square()


def test_an_own_learner_gives_the_scores():
    assert played(player(learner=Nearest))["accuracy"] > 0.4


def test_each_candidate_is_embedded_once_in_a_step():
    module, rows = player("sampled", hypothesis_shape=[2]), []
    hook = lambda _, inputs, __: rows.append(len(inputs[0])) if torch.is_grad_enabled() else None  # noqa: E731
    module.learner.candidate_network.register_forward_hook(hook)
    trainer(max_steps=3).fit(module, DataLoader(POINTS, 64))
    assert rows == [64] * 3


def test_copies_of_the_target_share_its_chance_and_are_named():
    summary = played(player(), torch.ones(16, 2), steps=2)
    assert summary["accuracy"] == pytest.approx(1 / 8) and "Candidates repeat" in " ".join(summary["notes"])


def pairs(observations, hypotheses):
    return DataLoader([{"observation": x, "hypothesis": y} for x, y in zip(observations, hypotheses, strict=True)], 48)


def test_a_teacher_who_sees_a_point_tells_its_class():
    lightning.seed_everything(0, verbose=False)
    _, path = fitted(small_module(likelihood="categorical", epsilon=0.1), pairs(ROWS, KINDS), max_steps=300)
    module = vcc.CommunicationModule.load_from_checkpoint(path, weights_only=True)
    assert (module.infer(module.teach(ROWS).mode).mode[:, 0] == KINDS).float().mean() > 0.9


@pytest.mark.parametrize(
    ("channel", "likelihood"),
    [
        pytest.param(channel, likelihood, marks=[] if row == column else pytest.mark.slow)
        for row, channel in enumerate(["symbols", "vectors", "ordered"])
        for column, likelihood in enumerate(["gaussian", "bernoulli", "contrastive"])
    ],
)
def test_the_teacher_sees_only_the_observation(channel, likelihood):
    hypotheses, candidates = (
        torch.eye(3).repeat(1, 3)[KINDS] * 0.8 + 0.2 * normal(150, 9).sigmoid().float(),
        {"contrastive": 6},
    )
    losses = []
    for observations in (ROWS, torch.zeros(150, 2) + normal(150, 1, seed=3).float()):
        summary = vcc.Summary()
        module = player(channel, likelihood=likelihood, candidates=candidates.get(likelihood), epsilon=0.1)
        fitted(module, pairs(observations, hypotheses), max_steps=250, callbacks=[summary])
        losses.append(summary.values["loss"])
    assert losses[0] < losses[1] - 0.2


def test_two_devices_and_a_resume_split_no_game(vcc_command, clusters):
    clusters.to_csv("c.csv", index=False)
    line = f"{FIT} --model.message_length 6 --model.delta 2 --data.batch_size 38 --trainer.max_steps 20"
    line += " --trainer.precision 64-true --trainer.accelerator cpu"
    alone = vcc_command(line).folder
    assert Forked(f"{line} --name two {signal_at(11)}", 2).wait().statuses == [1, 1]
    assert vcc_command("fit --ckpt_path logs/two/version_0").status == 0
    assert largest_difference(alone, "logs/two/version_0") < 1e-9


@pytest.mark.slow
def test_the_commands_predict_cross_play_and_sweep(vcc_command, clusters):
    clusters.to_csv("c.csv", index=False)
    outcome = vcc_command(f"{FIT} --trainer.max_steps 150 --data.holdout 0")
    first, summary = outcome.folder, outcome.summary
    other = vcc_command(f"{FIT} --trainer.max_steps 150 --data.holdout 0 --seed_everything 1").folder
    assert vcc_command(f"predict --ckpt_path {first} --out p.csv").status == 0
    assert pd.read_csv("p.csv")["datum"].tolist() == vcc.load(first).teach(clusters).mode.tolist()
    assert vcc_command(f"crossplay {first} {other} --out x").status == 0
    own, strangers = (row for _, row in pd.read_csv("x/crossplay.csv")[:2].iterrows())
    assert own["loss"] == pytest.approx(summary["loss"], abs=0.1) and strangers["relabelled_loss"] <= strangers["loss"]
    Path("s.yaml").write_text(
        f"base: {first}/config.yaml\ntrainer: {{max_steps: 3}}\ngrid: {{model.candidates: [2, 10]}}"
    )
    assert vcc_command("sweep --config s.yaml --out out --workers 1").status == 0
    assert pd.read_csv("out/runs.csv")["success"].tolist() == pytest.approx([1 / 2, 1 / 10], abs=0.05)


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("--model.candidates 1", "must be 2 or more"),
        ("--model.candidates 40", "there are 30 held-out rows, which is too few for one game"),
        ("--data.batch_size 4", "a batch has 4 rows"),
        ("--model.likelihood gaussian", "model.candidates is for the likelihood contrastive"),
    ],
)
def test_bad_games_are_refused_by_name(vcc_command, clusters, flags, cause):
    clusters.to_csv("c.csv", index=False)
    outcome = vcc_command(f"{FIT} {flags}")
    assert outcome.status == 2 and cause in outcome.err and not Path("logs").exists()


def test_a_folder_of_mixed_sizes_is_played_with_its_subfolders_as_labels():
    for number in range(40):
        (folder := Path("photos", "dark" if number % 2 else "light")).mkdir(parents=True, exist_ok=True)
        Image.new("RGB", (10 + number, 30), (200 - 180 * (number % 2), 100, number)).save(folder / f"{number}.png")
    model = {"candidates": 4, "vocabulary_size": 2, "message_length": 2}
    data = {"path": "photos", "image_size": 8, "holdout": 0.25, "batch_size": 16}
    summary = vcc.fit("referential", model=model, data=data, trainer={"max_steps": 60}).summary
    assert summary["normalised_mutual_information"] > 0.5 and summary["accuracy"] > 0.4
