"""A run that is stopped, killed or ruined loses nothing."""

import os
import random
import resource
import shutil
import signal
import subprocess
import sys
import time
from functools import partial
from pathlib import Path

import pytest
import torch
from helpers import SMALL, SMALL_FLAGS, STORED, checkpoint_of, curve, largest_difference, signal_at
from lightning.pytorch import Callback
from processes import Forked, finished, started, wait_for

import vcc_lightning as vcc
from vcc_lightning._utils.files import atomic_write
from vcc_lightning.errors import RunError

pytestmark = pytest.mark.usefixtures("no_figures")
POINTS = f"fit --config points --data.path c.csv {SMALL_FLAGS} --model.delta 2 --data.batch_size 50"
LEXICON = "fit --config perturbation --data.size 3 --data.repeats 2 --model.teacher.width 8 --model.learner.width 8"
PHASES = {
    "imitation, then the objective": (f"{POINTS} --trainer.precision 64-true", [7, 20, 50]),
    "the paper's recipe": (f"{POINTS} --model.recipe paper --trainer.precision bf16-mixed", [33]),
    "dropout": ("fit --config points --data.path c.csv --model.teacher own_classes.NoisyTeacher", [33]),
    "pretraining and both phases": (f"{LEXICON} --model.recipe paper --model.rounds 2", [7, 16, 20, 40]),
}


class AtStep(Callback):
    def __init__(self, step, act):
        self.step, self.act = step, act

    def on_train_batch_end(self, trainer, module, *_):
        if trainer.global_step == self.step:
            self.act(module)


def ruin(module):
    next(module.channel.teacher.parameters()).detach().fill_(torch.nan)


def resume_line(output):
    """What follows the program's name in the command that was printed."""
    return "fit " + output.split("To resume")[1].splitlines()[1].partition(" fit ")[2]


@pytest.fixture(autouse=True)
def table(clusters, empty_working_directory):
    clusters.to_csv("c.csv", index=False)


@pytest.mark.parametrize("phases", PHASES)
def test_a_resumed_run_ends_where_an_unbroken_one_does(vcc_command, monkeypatch, phases):
    line, stops = PHASES[phases]
    line += " --trainer.max_steps 80 --trainer.log_every_n_steps 3 --trainer.val_check_interval 30"
    unbroken = vcc_command(line).folder
    Path("elsewhere").mkdir()
    for index, (step, name) in enumerate(zip(stops, ["SIGTERM", "SIGINT", "SIGUSR1", "SIGTERM"], strict=False)):
        outcome = vcc_command(f"{line} {signal_at(step, name)}")
        assert outcome.status == 1 and f"{name.replace('SIGINT', 'Ctrl-C')} at step {step}," in outcome.err
        line = resume_line(outcome.err)
        if index == 0:
            monkeypatch.chdir("elsewhere")

    assert f"Resuming from step {step} " in vcc_command(line).out
    resumed = unbroken.with_name("version_1")
    assert largest_difference(unbroken, resumed) == 0
    for tag in ("train/loss", "val/loss"):
        assert curve(resumed, tag) == curve(unbroken, tag)


def test_in_python_the_signals_are_errors_and_their_handlers_are_put_back(clusters):
    handlers = [signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM)]
    for number, error in ((signal.SIGINT, KeyboardInterrupt), (signal.SIGTERM, RuntimeError)):
        with pytest.raises(error, match="at step 3, which is saved"):
            vcc.fit("discrete", trainer={"callbacks": AtStep(3, lambda _, number=number: signal.raise_signal(number))})
    assert [signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM)] == handlers


def test_a_second_control_c_does_not_wait():
    def press_twice(module):
        signal.raise_signal(signal.SIGINT)
        time.sleep(1.1)
        signal.raise_signal(signal.SIGINT)

    with pytest.raises(KeyboardInterrupt, match="interrupted at step 3"):
        vcc.fit("discrete", trainer={"callbacks": AtStep(3, press_twice)})
    assert checkpoint_of("logs/discrete/version_0")["global_step"] == 0


def test_without_checkpoints_a_stop_says_that_nothing_is_saved(vcc_command):
    outcome = vcc_command(f"{LEXICON} --trainer.enable_checkpointing false {signal_at(2)}")
    assert outcome.status == 1 and "Nothing was saved" in outcome.err and not list(Path().glob("**/*.ckpt"))


@pytest.mark.parametrize(("size", "stops"), [(1, 1), pytest.param(3, 2, marks=pytest.mark.slow)])
def test_sigterm_at_random_moments_resumes_exactly(size, stops):
    line, chance = f"{POINTS} --trainer.max_steps 120", random.Random(size)
    Forked(f"{line} --name unbroken", size).succeed()
    for _ in range(stops):
        written = set(Path().glob("logs/points/*/events.*"))
        job = Forked(line, size)
        wait_for(lambda written=written: set(Path().glob("logs/points/*/events.*")) > written)
        time.sleep(chance.uniform(0, 0.1))
        job.send(signal.SIGTERM, chance.randrange(size))
        assert job.wait().statuses == [1] * size, job.outputs
        line = resume_line(job.outputs[0])
    Forked(line, size).succeed()
    assert largest_difference("logs/unbroken/version_0", "logs/points/version_0") == 0


@pytest.mark.slow
@pytest.mark.timeout(3600)
@pytest.mark.parametrize(
    ("line", "devices"),
    [
        ("fit --config gaussian3 --model.delta 2 --trainer.max_steps 1000", 1),
        ("fit --config gaussian3 --model.delta 2 --trainer.max_steps 600", 2),
        (f"{LEXICON} --model.recipe paper --trainer.max_steps 3000", 1),
        (f"{LEXICON} --model.recipe paper --trainer.max_steps 2000", 3),
    ],
)
def test_sigterm_to_a_real_launch_resumes_exactly(line, devices):
    def launched(name):
        process = started(f"vcc_lightning {line} --trainer.devices {devices} --name {name}")
        wait_for(Path(f"logs/{name}/version_0/config.yaml").exists)
        return process, time.monotonic()

    process, start = launched("unbroken")
    wait_for(Path("logs/unbroken/version_0/summary.json").exists)
    seconds, chance = time.monotonic() - start, random.Random(line)
    assert finished(process)[0] == 0
    for attempt in range(5):
        process, _ = launched(f"stopped{attempt}")
        time.sleep(chance.uniform(0, 0.7 * seconds))
        # A scheduler signals all the processes, and `kill` only the first.
        (os.killpg if attempt % 2 else os.kill)(process.pid, signal.SIGTERM)
        status, output = finished(process)
        assert status == 1 and output.count("vcc: error") == 1, output
        print(output.splitlines()[-2])
        assert finished(started(f"vcc_lightning {resume_line(output)}"))[0] == 0
        assert largest_difference("logs/unbroken/version_0", f"logs/stopped{attempt}/version_0") == 0


@pytest.mark.parametrize("kills", [4, pytest.param(20, marks=pytest.mark.slow)])
def test_after_sigkill_the_checkpoint_opens(kills):
    folder, chance, steps = Path("logs/discrete/version_0"), random.Random(kills), [0]
    line = "fit --config discrete --model.recipe paper --data.repeats 2 --checkpoint_every 1"
    for attempt in range(kills):
        job = Forked(line, 1 + attempt % 2)
        wait_for(
            lambda: (folder / "checkpoints/last.ckpt").exists() and checkpoint_of(folder)["global_step"] > steps[-1]
        )
        time.sleep(chance.uniform(0, 0.2))
        job.send(signal.SIGKILL)
        assert job.wait().statuses[0] == -signal.SIGKILL
        steps.append(checkpoint_of(folder)["global_step"])
        print(f"step {steps[-1]}, in the middle of a write: {bool(list(folder.glob('checkpoints/.*.partial')))}")
        assert vcc.load(folder).teach([0]).probs.sum() == pytest.approx(1)
        line = f"fit --ckpt_path {folder}"


@pytest.mark.slow
def test_a_killed_command_leaves_no_process_waiting():
    process = started(f"vcc_lightning {LEXICON} --trainer.devices 2")
    assert any("Waiting for 2 processes" in line for line in process.stdout)
    time.sleep(1)
    process.kill()
    # Its child shares the output, which therefore ends only when that has.
    assert finished(process)[0] == -signal.SIGKILL


def limit_files(size):
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, size))


@pytest.mark.parametrize("size", [1, 2])
def test_a_full_disk_is_an_error_and_keeps_the_previous_checkpoint(size):
    folder = Path(shutil.copytree(STORED / "format_1", "run"))
    before = (folder / "checkpoints/last.ckpt").read_bytes()
    job = Forked("fit --ckpt_path run --trainer.max_steps 300", size, partial(limit_files, 10_000)).wait()
    assert job.statuses == [1] * size
    assert all(output.endswith("last.ckpt: File too large\n") and "Traceback" not in output for output in job.outputs)
    assert [path.read_bytes() for path in (folder / "checkpoints").iterdir()] == [before]


def test_a_log_that_cannot_grow_is_an_error():
    line = f"{LEXICON} --model.recipe paper --trainer.log_every_n_steps 1"
    job = Forked(line, 1, partial(limit_files, 200_000)).wait()
    assert job.statuses == [1] and "Traceback" not in job.outputs[0]
    assert "vcc: error: cannot write the TensorBoard log" in job.outputs[0].splitlines()[-1]
    assert vcc.load("logs/perturbation/version_0").summary is None


def test_a_folder_that_cannot_be_written_is_an_error(vcc_command):
    folder = Path(shutil.copytree(STORED / "format_1", "run"))
    before = (folder / "checkpoints/last.ckpt").read_bytes()
    # Permissions would not stop root.
    (folder / "checkpoints/.last.ckpt.partial").mkdir()
    outcome = vcc_command("fit --ckpt_path run --trainer.max_steps 300")
    assert outcome.status == 1 and "cannot write" in outcome.err and outcome.err.count("\n") == 1
    assert (folder / "checkpoints/last.ckpt").read_bytes() == before


def test_checkpoints_open_in_a_fresh_process_in_their_own_precision(vcc_command):
    stored = [STORED / name for name in ("format_1", "format_1_lexicon")]
    new = vcc_command(f"{POINTS} --trainer.precision 64-true --trainer.max_steps 1").folder
    script = """if True:
        import sys, torch
        for folder in sys.argv[1:]:
            saved = torch.load(f"{folder}/checkpoints/last.ckpt", weights_only=True)
            print(saved["format_version"], *{v.dtype for name, v in saved["state_dict"].items() if "weight" in name})
    """
    done = subprocess.run([sys.executable, "-c", script, *stored, new], capture_output=True, text=True, check=True)
    assert done.stdout.splitlines() == ["1 torch.float32", "1 torch.float64", "4 torch.float64"]
    assert vcc.load(new).teach([[0, 5000]]).probs.dtype == torch.float64


@pytest.mark.parametrize(("ruined_at", "kept"), [(500, 0), (510, 500), (560, 500)])
def test_nan_stops_the_run_and_keeps_the_last_good_checkpoint(clusters, ruined_at, kept):
    with pytest.raises(RunError, match=f"NaN.*last.ckpt, from step {kept}"):
        vcc.fit(
            table=clusters,
            model=SMALL | {"stop_early": False},
            trainer={"max_steps": 560, "callbacks": AtStep(ruined_at, ruin)},
        )
    run = vcc.load("logs/points/version_0")
    assert run.summary is None and run.teach(clusters).probs.isfinite().all()


def test_a_run_that_diverges_exits_with_status_1(vcc_command):
    outcome = vcc_command(f"fit --config paper/gaussian3 {SMALL_FLAGS} --model.learner_learning_rate 1e20")
    assert outcome.status == 1 and "NaN or infinite by step 50" in outcome.err
    assert all(
        weight.isfinite().all()
        for weight in filter(torch.is_tensor, checkpoint_of(outcome.folder)["state_dict"].values())
    )


def test_a_failed_write_leaves_the_previous_file():
    Path("kept").write_text("whole")
    with pytest.raises(RunError, match="cannot write kept: No space"), atomic_write(Path("kept")) as file:
        file.write(b"half")
        raise OSError(28, "No space left on device")
    assert [path.read_text() for path in Path().glob("*kept*")] == ["whole"]
