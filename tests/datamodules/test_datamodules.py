"""The DataModules by themselves, and runs that count epochs."""

from pathlib import Path

import lightning
import pytest
import torch
import yaml
from helpers import SMALL_FLAGS, largest_difference, paper_mixture
from parts import IGNORED, ROWS, fitted, small_module, trainer

import vcc_lightning as vcc

pytestmark = [pytest.mark.filterwarnings(IGNORED), pytest.mark.usefixtures("no_figures")]
POINTS = f"fit --config points --data.path c.csv {SMALL_FLAGS} --data.batch_size 100 --model.delta 1"


@pytest.fixture(autouse=True)
def seeded(clusters, empty_working_directory):
    lightning.seed_everything(0, verbose=False)
    clusters.to_csv("c.csv", index=False)


def test_an_epoch_has_each_training_row_once_in_a_new_order(clusters):
    for table in (clusters, clusters[["x", "y"]].to_numpy(), Path("c.csv")):
        data = vcc.PointsDataModule(table, batch_size=64)
        data.setup("fit")
        batches = data.train_dataloader()
        first, second, held = (torch.cat(list(loader))[:, 1] for loader in (batches, batches, data.val_dataloader()))
        assert len(batches) == 5 and not torch.equal(first, second)
        for epoch in (first, second):
            assert sorted([*epoch.tolist(), *held.tolist()]) == pytest.approx(sorted(clusters["y"]))


def test_a_mixture_validates_and_ends_under_any_length():
    for settings, steps in (({"max_steps": 20}, 20), ({"max_epochs": 1}, 250)):
        used = trainer(**settings)
        used.fit(small_module(recipe="paper"), vcc.MixtureDataModule(paper_mixture(1), batch_size=32))
        metrics = used.callback_metrics
        assert used.global_step == steps
        assert float(metrics["val/loss"] - metrics["val/cc"]) == pytest.approx(2.837877, abs=0.02)


def test_a_model_brings_its_own_holdout():
    module, path = fitted(small_module(recipe="paper"), data := vcc.PointsDataModule(ROWS, split_seed=4), max_steps=2)
    wanted = trainer().validate(module, data, verbose=False)
    assert trainer().validate(module, vcc.PointsDataModule(ROWS), verbose=False) == wanted
    assert trainer().validate(small_module(recipe="paper"), vcc.PointsDataModule(ROWS), path, verbose=False) == wanted


def test_a_run_in_epochs_is_repeated_and_extended_in_epochs(vcc_command):
    outcome = vcc_command(f"{POINTS} --trainer.max_epochs 2 --trainer.val_check_interval 5")
    summary, folder = outcome.summary, outcome.folder
    assert yaml.safe_load((folder / "config.yaml").read_text())["trainer"] == {"max_epochs": 2, "val_check_interval": 5}
    assert "already at epoch 2" in vcc_command(f"fit --ckpt_path {folder} --trainer.max_epochs 1").err
    assert vcc_command(f"fit --ckpt_path {folder} --trainer.max_epochs 4").summary["steps"] == 12
    assert vcc_command(f"{POINTS} --trainer.max_epochs 2").summary == summary
    by_steps = vcc_command(f"{POINTS} --trainer.max_steps 2").folder
    assert "trainer.max_epochs is 3, but" in vcc_command(f"fit --ckpt_path {by_steps} --trainer.max_epochs 3").err


class Crash(lightning.Callback):
    def __init__(self, step):
        self.step = step

    def on_train_batch_start(self, trainer, *_):
        if trainer.global_step == self.step:
            raise KeyError


@pytest.mark.parametrize("length", [{"max_epochs": 4}, {"max_epochs": 4, "max_steps": 99}])
def test_a_run_in_epochs_that_crashes_again_and_again_ends_as_an_unbroken_one(length):
    settings = {"table": ROWS, "data": {"batch_size": 50}, "model": {"recipe": "paper"}, "checkpoint_every": 1}
    unbroken = vcc.fit(**settings, trainer=length).folder
    for step in (3, 3, 4, 4, 6, 11):
        with pytest.raises(KeyError):
            vcc.fit(**settings, trainer=length | {"callbacks": Crash(step)})
        settings = {"ckpt_path": unbroken.with_name("version_1")}
    assert largest_difference(unbroken, vcc.fit(**settings).folder) == 0
