"""Runs under SLURM's variables, which the tests set for local processes."""

import os
import shutil
from functools import partial
from pathlib import Path

import pytest
import torch
from helpers import SMALL_FLAGS, STORED, checkpoint_of, largest_difference, signal_at
from processes import ON_LOOPBACK_CPU, Forked, finished, free_port, started

pytestmark = pytest.mark.usefixtures("no_figures")
FIT = f"fit --config gaussian3 {SMALL_FLAGS} --model.recipe paper --model.delta 2 --trainer.max_steps 20"
FIT += " --trainer.precision 64-true --trainer.accelerator cpu"


def job(tasks, rank=0, **more):
    variables = {"JOB_ID": 77, "JOB_NAME": "vcc", "NTASKS": tasks, "NNODES": 1, "NODEID": 0, "NODELIST": "127.0.0.1"}
    variables |= {"PROCID": rank, "LOCALID": rank, "STEP_ID": 0, **more}
    return {f"SLURM_{name}": str(value) for name, value in variables.items()} | {"MASTER_ADDR": "127.0.0.1"}


def set_variables(variables):
    os.environ.update(variables)


@pytest.fixture
def enter_job(monkeypatch):
    def enter(tasks, **more):
        for name, value in job(tasks, **more).items():
            monkeypatch.setenv(name, value)

    return enter


def test_the_tasks_of_a_job_share_one_run(vcc_command):
    port = {"MASTER_PORT": str(free_port())}
    tasks = [Forked(f"{FIT} --name job", 1, partial(set_variables, job(2, rank) | port)) for rank in (0, 1)]
    assert [bool(task.succeed()) for task in tasks] == [True, False]
    (folder,) = Path("logs/job").iterdir()
    assert largest_difference(folder, vcc_command(FIT).folder) < 1e-9


@pytest.mark.slow
def test_one_task_starts_as_many_processes_as_it_has_devices():
    line = f"vcc_lightning {FIT} --trainer.devices 2 {signal_at(3, rank=1)}"
    support = {"PYTHONPATH": str(STORED.parent / "support")}
    status, output = finished(started(line, ON_LOOPBACK_CPU | job(1) | support))
    # Only a second rank can have sent the signal.
    assert status == 1 and "SIGTERM" in output and checkpoint_of("logs/gaussian3/version_0")["global_step"] < 20


def test_devices_that_do_not_match_the_tasks_are_refused(vcc_command, enter_job):
    enter_job(4)
    outcome = vcc_command(f"{FIT} --trainer.devices 1")
    assert outcome.status == 2 and "SLURM has started 4 tasks" in outcome.err and not Path("logs").exists()


def test_a_requeued_job_carries_on_and_ignores_a_stray_checkpoint(vcc_command, enter_job):
    unbroken = vcc_command(f"{FIT} --name unbroken").folder
    shutil.copy(STORED / "runs_1/points/checkpoints/last.ckpt", "logs/hpc_ckpt_1.ckpt")
    line, folder = f"{FIT} {signal_at(7, 'SIGUSR1')}", Path("logs/gaussian3/version_0")
    enter_job(1)
    assert vcc_command(line).status == 1 and checkpoint_of(folder)["global_step"] == 7
    enter_job(1, RESTART_COUNT=1)
    assert f"Resuming from step 7 in {folder}" in vcc_command(line).out
    assert largest_difference(folder, unbroken) == 0
    assert vcc_command(f"validate --ckpt_path {folder}").status == 0
    enter_job(1, JOB_ID=78)
    assert "Training in logs/gaussian3/version_1" in vcc_command(line).out


@pytest.mark.parametrize("name", ["interactive", "bash"])
def test_srun_inside_an_allocation_shares_one_run_too(name):
    more = {"MASTER_PORT": str(free_port()), "SLURM_JOB_NAME": name, "SLURM_PTY_PORT": "1"}
    tasks = [Forked(FIT, 1, partial(set_variables, job(2, rank) | more)) for rank in (0, 1)]
    assert [bool(task.succeed()) for task in tasks] == [True, False] and len(
        list(Path("logs/gaussian3").iterdir())
    ) == 1


def test_the_shell_of_an_allocation_runs_by_itself(vcc_command, enter_job):
    enter_job(4, JOB_NAME="interactive", STEP_ID=0xFFFFFFFA, PTY_PORT=1)
    assert vcc_command(FIT).summary["steps"] == 20


def test_a_task_that_sees_only_its_own_gpu_is_told_what_to_do(vcc_command, enter_job, monkeypatch):
    enter_job(2)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    assert "--gpus-per-node=2 in place of --gpus-per-task" in vcc_command("fit").err


def test_a_run_names_its_device_and_a_gpu_that_it_cannot_use(vcc_command, monkeypatch):
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    outcome = vcc_command(FIT.removesuffix(" --trainer.accelerator cpu"))
    assert outcome.summary["device"] == "cpu" and "The device is cpu" in outcome.out
    assert "GPU" in outcome.err and torch.__version__ in outcome.err
