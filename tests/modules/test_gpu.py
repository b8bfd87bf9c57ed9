"""On a real GPU: the CPU's answers, exact resumes, and no waiting between logged steps."""

import os
import socket
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from helpers import SUPPORT, l1, largest_difference, members_of, normal, random_game, signal_at, summary_of
from lightning.pytorch import Callback
from processes import finished, on_two_nodes, started

import vcc_lightning as vcc

MIXTURE = "fit --config gaussian3 --model.delta 2 --data.batch_size 601 --trainer.max_steps 60"
LEXICON = "fit --config perturbation --data.size 6 --data.repeats 3 --data.noise_scales [0.05,0.1]"
GRADIENT_STEPS = {
    "fast": MIXTURE,
    "fast, full covariance": f"{MIXTURE} --model.covariance full",
    "paper": f"{MIXTURE} --model.recipe paper --model.covariance tied --model.learn_data_prior true",
    "vectors": "fit --config vae --model.delta 2 --trainer.max_steps 60",
    "messages": "fit --config attributes --model.delta 2 --trainer.max_steps 60",
    "convolutions": "fit --config digits --trainer.max_steps 60 --trainer.deterministic true",
    "GRUs": "fit --config triples --model.teacher GRUTeacher --model.learner GRULearner --trainer.max_steps 60",
    "game": "fit --config referential --trainer.max_steps 60 --trainer.deterministic true",
    "joint": f"{LEXICON} --model.minimisation joint --trainer.max_steps 60",
    "alternating": f"{LEXICON} --model.recipe paper --model.rounds 2 --trainer.max_steps 60",
}
COMPILED = ["fast", "vectors", "messages", "convolutions", "game"]
RUNS = GRADIENT_STEPS | {"least squares": f"{LEXICON} --model.delta 1 --model.epsilon 0.9 --model.rounds 30"}
needs_cuda = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")


def trained(vcc_command, line, name):
    outcome = vcc_command(f"{line} --name {name}")
    assert outcome.status == 0, outcome.err
    return Path("logs", name, "version_0")


@needs_cuda
@pytest.mark.parametrize("run", RUNS)
def test_a_gpu_gives_the_cpus_answer(vcc_command, run):
    line = f"{RUNS[run]} --trainer.precision 64-true --trainer.accelerator"
    difference = largest_difference(*(trained(vcc_command, f"{line} {name}", name) for name in ("cpu", "cuda")))
    print(f"{run}: {difference:.1e}")
    assert difference < 1e-9


@needs_cuda
@pytest.mark.parametrize("options", ["true", "{mode: reduce-overhead}"])
@pytest.mark.parametrize("run", COMPILED)
def test_a_compiled_step_gives_the_eager_answer(vcc_command, run, options):
    line = f"{RUNS[run]} --trainer.precision 64-true --trainer.accelerator cuda"
    compiled = trained(vcc_command, f"{line} --model.compile '{options}'", "compiled")
    assert largest_difference(trained(vcc_command, line, "eager"), compiled) < 1e-7


@needs_cuda
@pytest.mark.parametrize("sparse", [False, True])
@pytest.mark.parametrize("zeros", [0, 0.8])
@pytest.mark.parametrize(
    ("call", "settings"),
    [(vcc.solve, {}), (vcc.solve, {"epsilon": 2, "delta": 1}), (vcc.rsa, {"alpha": 2, "depth": 3})],
)
def test_the_solver_gives_the_cpus_answer(call, settings, zeros, sparse):
    lexicon = torch.tensor(random_game(0, 60, 40, zeros)[0])
    on_cpu, on_gpu = (call(lexicon.to(device), sparse=sparse, **settings).learner for device in ("cpu", "cuda"))
    assert on_gpu.is_cuda and l1(on_cpu.to_dense(), on_gpu.to_dense().cpu()) < 1e-9


@needs_cuda
def test_a_large_search_gives_the_cpus_answer(vcc_command):
    np.save("wide.npy", 3 * normal(40, 32).repeat(50, 1) + normal(2_000, 32, seed=1))
    line = "fit --config points --data.path wide.npy --model.vocabulary_size 40 --trainer.max_steps 60"
    line += " --trainer.precision 64-true --trainer.accelerator"
    on_cpu, on_gpu = (summary_of(trained(vcc_command, f"{line} {name}", name)) for name in ("cpu", "cuda"))
    assert on_gpu["best_gaussian_loss"] == pytest.approx(on_cpu["best_gaussian_loss"], abs=1e-6)
    assert on_gpu["loss"] == pytest.approx(on_cpu["loss"], abs=1e-3)


@needs_cuda
def test_members_that_finish_between_logged_steps_end_as_on_the_cpu(vcc_command):
    line = f"{LEXICON} --model.minimisation joint --trainer.accelerator"
    on_cpu, on_gpu = (members_of(trained(vcc_command, f"{line} {name}", name)) for name in ("cpu", "cuda"))
    assert on_cpu["converged"].all()
    pd.testing.assert_frame_equal(on_cpu, on_gpu, rtol=0, atol=1e-9)


@needs_cuda
@pytest.mark.parametrize("precision", ["32-true", "64-true", "16-mixed", "bf16-mixed"])
@pytest.mark.parametrize("run", ["fast, full covariance", "convolutions", "GRUs", "joint", "least squares"])
def test_a_resume_on_a_gpu_is_exact(vcc_command, run, precision):
    line = f"{RUNS[run]} --trainer.accelerator cuda --trainer.precision {precision}"
    assert vcc_command(f"{line} --name stopped {signal_at(9)}").status == 1
    assert vcc_command("fit --ckpt_path logs/stopped/version_0").status == 0
    assert largest_difference(trained(vcc_command, line, "unbroken"), "logs/stopped/version_0") == 0


@needs_cuda
def test_a_users_gru_learns_a_lexicon(vcc_command):
    line = "fit --config discrete --data.size 4 --model.learner own_classes.RecurrentLearner --model.minimisation joint"
    summary = summary_of(trained(vcc_command, f"{line} --trainer.max_steps 300 --trainer.accelerator cuda", "run"))
    assert summary["loss"] < summary["initial_loss"]


class ForbidWaiting(Callback):
    """From one logged step to the next, anything that waits for the GPU is an error."""

    def on_train_batch_start(self, trainer, *_):
        is_quiet = 52 <= trainer.global_step < 398 and (trainer.global_step + 1) % 50
        torch.cuda.set_sync_debug_mode("error" if is_quiet else "default")

    def on_exception(self, *_):
        torch.cuda.set_sync_debug_mode("default")


NO_WAITING = "--trainer.accelerator cuda --trainer.max_steps 400 --trainer.callbacks test_gpu.ForbidWaiting"


@needs_cuda
@pytest.mark.parametrize("run", GRADIENT_STEPS)
def test_only_logged_steps_wait_for_the_gpu(vcc_command, run):
    assert summary_of(trained(vcc_command, f"{RUNS[run]} {NO_WAITING}", "run"))["steps"] > 52


@pytest.mark.skipif(not torch.backends.mps.is_available(), reason="needs Apple's GPU")
@pytest.mark.parametrize("run", RUNS)
def test_apples_gpu_trains(vcc_command, run):
    line = f"{RUNS[run]} --trainer.precision 32-true --trainer.accelerator"
    on_cpu, on_gpu = (summary_of(trained(vcc_command, f"{line} {name}", name)) for name in ("cpu", "mps"))
    assert on_gpu["loss"] == pytest.approx(on_cpu["loss"], abs=1e-2)


def over_nccl(line):
    """Two ranks on one GPU, which NCCL allows if it takes them for two hosts."""
    paths = os.pathsep.join([str(SUPPORT), os.environ.get("PYTHONPATH", "")])
    shared = {"NCCL_SOCKET_IFNAME": "lo", "GLOO_SOCKET_IFNAME": "lo", "NCCL_IB_DISABLE": "1", "PYTHONPATH": paths}
    nodes = on_two_nodes(line, [shared | {"NCCL_HOSTID": f"{socket.gethostname()}-{node}"} for node in (0, 1)])
    first, _ = map(finished, nodes)
    return first


@needs_cuda
@pytest.mark.parametrize("run", ["fast", "joint"])
def test_two_ranks_over_nccl_stop_resume_and_agree_with_one(vcc_command, run):
    line = f"{RUNS[run]} --trainer.precision 64-true --trainer.accelerator cuda"
    status, output = over_nccl(f"{line} --name shared {signal_at(9, rank=1)}")
    assert status != 0 and "stopped by SIGTERM at step 9" in output, output
    status, output = over_nccl("fit --ckpt_path logs/shared/version_0")
    assert status == 0, output
    difference = largest_difference(trained(vcc_command, line, "alone"), "logs/shared/version_0")
    print(f"{run}: {difference:.1e}")
    assert difference < 1e-9


@needs_cuda
@pytest.mark.parametrize("run", ["fast", "joint"])
def test_only_logged_steps_wait_over_nccl(run):
    status, output = over_nccl(f"{RUNS[run]} {NO_WAITING}")
    assert status == 0, output


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two CUDA devices")
@pytest.mark.parametrize("run", ["fast", "joint"])
def test_two_gpus_agree_with_one(vcc_command, run):
    line = f"{RUNS[run]} --trainer.precision 64-true --trainer.accelerator cuda"
    status, output = finished(started(f"vcc_lightning {line} --trainer.devices 2 --name shared", {}))
    assert status == 0, output
    assert largest_difference(trained(vcc_command, line, "alone"), "logs/shared/version_0") < 1e-9
