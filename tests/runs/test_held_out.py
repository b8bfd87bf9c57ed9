"""Which rows are held out, what they are called, and the checkpoint that does best on them."""

import shutil
from pathlib import Path

import lightning
import numpy as np
import pandas as pd
import pytest
import torch
from helpers import SMALL, STORED, checkpoint_of, curve, signal_at
from parts import IGNORED, ROWS, Watch, fitted, loss_of, small_module, trainer
from sklearn.datasets import load_wine
from torch.utils.data import DataLoader

import vcc_lightning as vcc

pytestmark = [pytest.mark.filterwarnings(IGNORED), pytest.mark.usefixtures("no_figures")]


def fit(seed=0, model=None, **data):
    model = SMALL | {"message_length": 2} | (model or {})
    return vcc.fit("points", table=ROWS.numpy(), model=model, data=data, trainer={"max_steps": 2}, seed=seed)


def held_out(run):
    return set(pd.read_csv(run.folder / "language.csv")["row"])


def test_the_split_stays_put_across_seeds_and_init_from():
    usual, own = fit(), fit(split_seed=5)
    assert held_out(fit(seed=1)) == held_out(usual) != held_out(own)
    assert held_out(fit(2, {"init_from": own})) == held_out(own) > held_out(fit(2, {"init_from": own}, holdout=0.05))
    for data in ({"split_seed": 0}, {"holdout": 0.2}):
        with pytest.raises(ValueError, match="has seen some of the rows"):
            fit(model={"init_from": own}, **data)


def test_a_run_of_an_earlier_release_keeps_the_split_of_its_seed(vcc_command):
    folder = Path(shutil.copytree(STORED / "runs_3/points_seeded", "run"))
    loss = vcc.load(folder).summary["loss"]
    assert f"loss                {loss:.6f}" in vcc_command("test --ckpt_path run").out
    module, data = (
        vcc.CommunicationModule.load_from_checkpoint(folder),
        vcc.PointsDataModule(next(folder.glob("table.*"))),
    )
    assert trainer().test(module, data, verbose=False)[0]["test/loss"] == pytest.approx(loss)
    assert (
        "split_seed: 3"
        in (vcc.fit(folder / "config.yaml", trainer={"max_steps": 1}).folder / "config.yaml").read_text()
    )


def test_training_rows_are_called_so(vcc_command):
    run = vcc.fit(
        "points",
        table=ROWS.numpy(),
        model=SMALL,
        data={"holdout": 0},
        trainer={"max_steps": 2, "val_check_interval": 2},
    )
    assert curve(run.folder, "training_rows/loss")[1] == pytest.approx(run.summary["loss"])
    assert "on 150 training rows" in vcc_command(f"test --ckpt_path {run.folder}").out
    module = vcc.CommunicationModule.load_from_checkpoint(run.folder)
    for rows, name in ((ROWS, "training_rows/loss"), (ROWS + 1, "test/loss")):
        assert name in trainer().test(module, vcc.PointsDataModule(rows, holdout=0), verbose=False)[0]


def test_a_run_that_overfits_reports_and_loads_its_best_and_resumes_from_its_last(vcc_command):
    load_wine(as_frame=True).data.to_csv("wine.csv", index=False)
    line = "fit --config points --data.path wine.csv --model.data_dimension 4 --data.batch_size 64"
    line += " --model.stop_early false"
    line += " --model.teacher.width 64 --model.learner.width 64"
    line += " --trainer.max_steps 700 --trainer.val_check_interval 50"
    assert vcc_command(f"{line} {signal_at(500)}").status == 1
    outcome = vcc_command("fit --ckpt_path logs/points/version_0")
    summary, folder, losses = outcome.summary, outcome.folder, curve(outcome.folder, "val/loss")
    assert "Resuming from step 500" in outcome.out and "OVERFITTED" in outcome.out
    assert summary["best_step"] == 1 + min(losses, key=losses.get) < 500 and checkpoint_of(folder)["global_step"] == 700
    assert (
        summary["loss"] == pytest.approx(min(losses.values()), abs=0.3) and summary["last_loss"] > summary["loss"] + 5
    )
    best, last = (vcc.load(folder / "checkpoints" / name) for name in ("best.ckpt", "last.ckpt"))
    assert (vcc.load(folder).summary, best.summary, last.summary) == (summary, summary, None)
    assert f"{summary['loss']:.4f}"[:-1] in vcc_command(f"test --ckpt_path {folder}").out

    rows, again = pd.read_csv("wine.csv"), vcc.fit(ckpt_path=folder)
    assert (
        torch.equal(again.teach(rows).mean, best.teach(rows).mean)
        and again.summary["best_step"] == summary["best_step"]
    )
    assert torch.equal(vcc.load(folder / "checkpoints/last.ckpt").teach(rows).mean, last.teach(rows).mean)


def test_a_run_that_overfits_before_its_first_validation_returns_its_start(vcc_command):
    # In pure noise, all that the steps can learn is the training rows.
    np.save("few.npy", rows := np.random.default_rng(0).normal(size=(200, 200)))
    outcome = vcc_command("fit --config tokeniser --data.path few.npy --trainer.max_steps 100")
    summary, run = outcome.summary, vcc.load(outcome.folder)
    assert summary["best_step"] == 0 and summary["last_loss"] > summary["loss"] + 0.1 and run.summary == summary
    assert "owe nothing to gradient steps" in " ".join(summary["notes"])
    start = vcc.fit("tokeniser", table=rows, model={"learner_learning_rate": 1e-30}, trainer={"max_steps": 1})
    assert torch.allclose(run.decode(run.encode(rows)), start.decode(start.encode(rows)), atol=1e-5)


def test_a_run_that_does_not_overfit_keeps_its_last_weights():
    run = vcc.fit("points", table=ROWS.numpy(), model=SMALL, trainer={"max_steps": 100, "val_check_interval": 10})
    assert run.summary["best_step"] is None and (run.folder / "checkpoints/best.ckpt").is_file()
    assert torch.equal(vcc.load(run.folder).infer([0]).mean, run.infer([0]).mean)


@pytest.mark.parametrize("data", [DataLoader(ROWS, 149), vcc.PointsDataModule(ROWS, holdout=0, batch_size=149)])
def test_every_row_of_an_epoch_weighs_the_same(data):
    lightning.seed_everything(0, verbose=False)
    watch = Watch(
        lambda _, module, __: torch.cat([weight.grad.flatten() for weight in module.teacher.parameters()]).clone()
    )
    module = small_module(recipe="paper", optimizer=lambda weights: torch.optim.SGD(weights, lr=0))
    fitted(module, data, max_epochs=1, callbacks=[watch])
    whole = Watch(watch.read)
    fitted(module, DataLoader(ROWS, 150), max_epochs=1, callbacks=[whole])
    np.testing.assert_allclose(sum(watch.seen) * 149 / 150, whole.seen[0], atol=1e-5)
    assert np.isfinite(loss_of(module))
