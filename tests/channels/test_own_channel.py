"""A channel and a likelihood that are written outside the package, and the built-in channels by name."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from helpers import SUPPORT, largest_difference, signal_at
from own_classes import Counts
from parts import IGNORED, ROWS, fitted, small_module
from scipy.special import rel_entr
from torch.utils.data import DataLoader

import vcc_lightning as vcc

pytestmark = [pytest.mark.filterwarnings(IGNORED), pytest.mark.usefixtures("no_figures")]
NARROW = "--model.teacher.width 16 --model.learner.width 16 --trainer.max_steps 20"


@pytest.fixture
def erasure(monkeypatch):
    monkeypatch.syspath_prepend(SUPPORT.parents[1] / "examples")
    from erasure import Erasure

    return Erasure


def test_its_summary_is_the_objective_written_out_and_it_reloads(erasure):
    summary, module = vcc.Summary(), small_module(vocabulary_size=None, channel=erasure(3, 0.2), epsilon=0.5, delta=2)
    _, path = fitted(module, max_steps=300, callbacks=[summary])
    again = vcc.CommunicationModule.load_from_checkpoint(path, weights_only=True)
    q = again.teach(ROWS).probs.double().numpy()
    log_p = again.infer(range(4)).log_prob(ROWS.double()[:, None]).numpy()
    distortion = -0.8 * (q * log_p[:, :3]).sum(1).mean() - 0.2 * log_p[:, 3].mean()
    loss = distortion + 0.5 * rel_entr(q, 1 / 3).sum(1).mean() + 2 * rel_entr(q.mean(0), 1 / 3).sum()
    assert summary.values["loss"] == pytest.approx(loss, abs=1e-5) and loss < summary.values["initial_loss"] - 0.3


def test_the_command_trains_resumes_and_predicts_with_it(vcc_command, erasure):
    line = f"fit --model.channel erasure.Erasure --model.channel.chance 0.2 {NARROW}"
    unbroken = vcc_command(line).folder
    assert vcc_command(f"{line} --name stopped {signal_at(9)}").status == 1
    assert vcc_command("fit --ckpt_path logs/stopped/version_0").status == 0
    assert largest_difference(unbroken, "logs/stopped/version_0") == 0
    assert vcc_command(f"predict --ckpt_path {unbroken}").status == 0
    assert vcc.load(unbroken).infer([3]).mean.shape == (1, 2)


def test_an_own_likelihood_finds_poisson_means():
    counts = torch.poisson(torch.tensor([[1.0, 9], [9, 1]]).repeat(300, 1), torch.Generator().manual_seed(0))
    torch.manual_seed(0)
    _, path = fitted(small_module(vocabulary_size=2, likelihood=Counts()), DataLoader(counts, 200), max_steps=400)
    means = vcc.CommunicationModule.load_from_checkpoint(path, weights_only=True).infer([0, 1]).mean
    np.testing.assert_allclose(means.sort(1).values, [[1, 9], [1, 9]], atol=0.4)


@pytest.mark.parametrize(
    ("preset", "flags", "channel"),
    [
        ("gaussian3", "--model.vocabulary_size 2", "Symbols --model.channel.vocabulary_size 2"),
        (
            "attributes",
            "--model.message_length 2",
            "Messages --model.channel.vocabulary_size 4 --model.channel.length 2",
        ),
        ("zipf", "--model.data_dimension 1", "Vectors --model.channel.dimension 1"),
    ],
)
def test_flags_are_short_for_a_channel_and_either_replaces_a_presets(vcc_command, preset, flags, channel):
    line = f"fit --config {preset} {NARROW} --model.recipe paper"
    short, long = vcc_command(f"{line} {flags}").folder, vcc_command(f"{line} --model.channel {channel}").folder
    assert short != long and largest_difference(short, long) == 0
    both = vcc_command(f"{line} {flags} --model.channel {channel}")
    assert both.status == 2 and "not both" in both.err


@pytest.mark.slow
def test_a_sweep_varies_a_channels_option(vcc_command):
    Path("s.yaml").write_text("base: zipf\ntrainer: {max_steps: 3}\ngrid: {model.channel.length: [2, 3]}\n")
    assert vcc_command("sweep --config s.yaml --out out --workers 1").status == 0
    runs = [vcc.load(Path("out", folder)) for folder in pd.read_csv("out/runs.csv")["folder"]]
    assert [len(run.summary["position_use"]) for run in runs] == [2, 3]
