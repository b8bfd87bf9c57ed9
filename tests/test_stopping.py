import signal
from pathlib import Path

import pytest
import torch
from helpers import SMALL, SMALL_FLAGS
from lightning.pytorch import Callback

import vcc_lightning as vcc
from vcc_lightning.errors import RunError
from vcc_lightning.files import replacing


class AtStep(Callback):
    def __init__(self, step, act):
        self.step, self.act = step, act

    def on_train_batch_end(self, trainer, module, *_):
        if trainer.global_step == self.step:
            self.act(module)


def terminate(module):
    signal.raise_signal(signal.SIGTERM)


def ruin(module):
    next(module.pair.teacher.parameters()).detach().fill_(torch.nan)


def weights(path):
    return torch.load(path / "checkpoints/last.ckpt", weights_only=True)["state_dict"]


@pytest.mark.parametrize(("stop", "precision"), [(20, "32-true"), (520, "64-true")])
def test_a_resumed_run_ends_where_an_unbroken_one_does(clusters, vcc_command, stop, precision):
    trainer = {"max_steps": 600, "precision": precision}
    settings = {"table": clusters, "model": SMALL | {"delta": 2}}
    unbroken = vcc.fit(**settings, trainer=trainer)
    with pytest.raises(RunError, match="SIGTERM"):
        vcc.fit(**settings, trainer=trainer | {"callbacks": [AtStep(stop, terminate)]})
    folder = unbroken.folder.with_name("version_1")

    outcome = vcc_command(f"fit --config {folder}/config.yaml --ckpt_path {folder}/checkpoints/last.ckpt")

    assert f"Resuming from step {stop // 500 * 500}" in outcome.out
    assert outcome.folder == folder and outcome.summary == unbroken.summary
    assert (
        vcc.load(folder).teach(clusters).probs.dtype == {"32-true": torch.float32, "64-true": torch.float64}[precision]
    )


@pytest.mark.parametrize(("ruined_at", "kept"), [(500, 0), (510, 500), (560, 500)])
def test_nan_stops_the_run_and_keeps_the_last_good_checkpoint(clusters, ruined_at, kept):
    with pytest.raises(RunError, match=f"NaN.*last.ckpt, from step {kept}"):
        vcc.fit(table=clusters, model=SMALL, trainer={"max_steps": 560, "callbacks": AtStep(ruined_at, ruin)})
    run = vcc.load("logs/points/version_0")
    assert run.summary is None and run.teach(clusters).probs.isfinite().all()


def test_a_run_that_diverges_exits_with_status_1(vcc_command):
    outcome = vcc_command(f"fit --config paper/gaussian3 {SMALL_FLAGS} --model.learner_learning_rate 1e20")
    assert outcome.status == 1 and "NaN or infinite by step 50" in outcome.err
    assert all(weight.isfinite().all() for weight in weights(outcome.folder).values())


def test_a_failed_write_leaves_the_previous_file():
    Path("kept").write_text("whole")
    with pytest.raises(RunError, match="cannot write kept: No space"), replacing(Path("kept")) as file:
        file.write(b"half")
        raise OSError(28, "No space left on device")
    assert [path.read_text() for path in Path().iterdir()] == ["whole"]
