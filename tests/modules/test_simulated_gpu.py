"""What goes to a device and what waits for it, checked without one."""

from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import simulated_gpu
import torch
from helpers import SMALL_FLAGS, largest_difference, members_of, normal, signal_at, summary_of
from lightning.pytorch.strategies import SingleDeviceStrategy
from parts import ROWS, loss_of, small_lexicon_module, small_module, trainer
from processes import Forked
from torch.utils.data import DataLoader

import vcc_lightning as vcc
from vcc_lightning._utils import float64

pytestmark = pytest.mark.usefixtures("no_figures")
SHORT = "--trainer.max_steps 24 --trainer.log_every_n_steps 6 --trainer.val_check_interval 12"
POINTS = f"fit --config points --data.path c.csv {SMALL_FLAGS} --model.delta 2 {SHORT}"
LEXICON = f"fit --config discrete --data.path zeros.csv --data.repeats 2 --model.teacher.width 16 {SHORT}"
JOINT = f"{LEXICON} --model.minimisation joint"
RUNS = {
    "fast": f"{POINTS} --model.covariance full --model.learn_data_prior true",
    "mixture": f"{POINTS} --model.vocabulary_size 2 --model.learner vcc_lightning.MixtureLearner",
    "large": f"fit --config points --data.path wide.npy --model.vocabulary_size 32 --model.delta 2 {SHORT}",
    "vectors": f"fit --config points --data.path c.csv --model.data_dimension 1 --model.delta 2 {SHORT}",
    "messages": f"fit --config attributes --model.delta 2 {SHORT}",
    "drawn messages": f"fit --config attributes --model.estimator sample --model.teacher GRUTeacher "
    f"--model.delta 2 {SHORT}",
    "game": f"fit --config zipf --model.likelihood contrastive --model.channel.estimator gumbel {SHORT}",
    "ordered": f"fit --config ordered --model.delta 2 {SHORT}",
    "tokens": f"fit --config tokeniser --model.delta 2 {SHORT}",
    "joint": JOINT,
    "alternating": f"{LEXICON} --model.recipe paper --model.rounds 2",
    "least squares": f"{LEXICON} --model.delta 1",
}
NO_WAITING = "--trainer.callbacks simulated_gpu.ForbidWaiting"


@pytest.fixture(autouse=True)
def tables(clusters, empty_working_directory):
    clusters.to_csv("c.csv", index=False)
    np.save("wide.npy", 3 * normal(32, 32).repeat(20, 1) + normal(640, 32, seed=1))
    Path("zeros.csv").write_text("1,2,0\n2,1,1\n0,3,1\n")


def on_device(line, has_float64=True):
    return Forked(f"{line} {simulated_gpu.FLAGS}", 1, partial(simulated_gpu.install, has_float64=has_float64))


@pytest.mark.parametrize(
    "run",
    [
        "fast",
        pytest.param("mixture", marks=pytest.mark.slow),
        "large",
        "vectors",
        "messages",
        pytest.param("drawn messages", marks=pytest.mark.slow),
        pytest.param("game", marks=pytest.mark.slow),
        "ordered",
        "joint",
        "alternating",
    ],
)
def test_gradient_steps_give_the_cpus_answer_and_wait_only_to_log(vcc_command, run):
    line = f"{RUNS[run]} --trainer.precision 64-true"
    on_device(f"{line} --name device {NO_WAITING}").succeed()
    assert largest_difference(vcc_command(f"{line} --trainer.accelerator cpu").folder, "logs/device/version_0") < 1e-9


def test_a_step_that_waits_is_noticed():
    job = on_device(f"{RUNS['least squares']} {NO_WAITING}").wait()
    assert job.statuses == [1] and "waits for the device" in job.outputs[0]


@pytest.mark.slow
def test_members_that_finish_between_logged_steps_end_as_on_the_cpu(vcc_command):
    line = "fit --config discrete --data.size 3 --data.repeats 2 --model.minimisation joint"
    on_device(f"{line} --name device {NO_WAITING}").succeed()
    on_cpu = vcc_command(f"{line} --trainer.accelerator cpu").folder
    assert summary_of(on_cpu)["steps"] < summary_of("logs/device/version_0")["steps"] < 1000
    pd.testing.assert_frame_equal(members_of(on_cpu), members_of("logs/device/version_0"), rtol=0, atol=1e-9)


@pytest.mark.parametrize("run", ["fast", pytest.param("vectors", marks=pytest.mark.slow), "joint", "least squares"])
def test_a_device_without_float64_trains_resumes_and_predicts(vcc_command, run):
    line = f"{RUNS[run]} --trainer.precision 32-true"
    assert on_device(f"{line} --name device {signal_at(9)}", has_float64=False).wait().statuses == [1]
    for command in ("fit", "predict"):
        on_device(f"{command} --ckpt_path logs/device/version_0", has_float64=False).succeed()
    on_cpu = vcc_command(f"{line} --trainer.accelerator cpu").summary
    assert summary_of("logs/device/version_0")["loss"] == pytest.approx(on_cpu["loss"], abs=1e-5)


def test_such_a_device_refuses_float64_networks(vcc_command, monkeypatch):
    monkeypatch.setattr(float64, "WITHOUT_FLOAT64", {"cpu"})
    outcome = vcc_command("fit --config discrete --trainer.accelerator cpu")
    assert outcome.status == 2 and "set trainer.precision to 32-true" in outcome.err


def own_script(has_float64):
    """Tensors and agents that a user has put on the device, float64 rows, and a second fit."""
    simulated_gpu.install(has_float64=has_float64)

    def fit(module, data):
        device = {"accelerator": simulated_gpu.Accelerator(), "strategy": SingleDeviceStrategy("simulated:0")}
        trainer(max_steps=60, inference_mode=False, **device).fit(module, data)
        return module

    rows, eye = ROWS.to("simulated:0"), torch.eye(2).repeat(3, 1, 1).to("simulated:0")
    plain = loss_of(fit(small_module(), DataLoader(ROWS.double(), 150)).cpu())
    assert loss_of(fit(small_module(), vcc.PointsDataModule(rows, holdout=0)).cpu()) < plain + 0.5
    assert (
        loss_of(fit(small_module(teacher=vcc.MLPTeacher(2, 3).to("simulated:0")), DataLoader(ROWS, 150)).cpu())
        < plain + 0.5
    )
    fit(small_module(), vcc.MixtureDataModule(vcc.GaussianMixture(rows[:3], eye)))
    module, data = small_lexicon_module(minimisation="joint").float(), vcc.LexiconDataModule(size=3)
    fit(fit(module, data), data)


@pytest.mark.parametrize("has_float64", [True, pytest.param(False, marks=pytest.mark.slow)])
def test_a_users_script_runs_on_the_device(has_float64):
    Forked("--version", 1, partial(own_script, has_float64)).succeed()
