"""CommunicationModule under a stock Trainer, with a user's own loaders."""

import copy
import math
import sys
from functools import partial
from pathlib import Path

import lightning
import numpy as np
import pandas as pd
import pytest
import torch
from lightning.pytorch.callbacks import EarlyStopping, LearningRateMonitor, ModelCheckpoint
from lightning.pytorch.cli import LightningCLI
from lightning.pytorch.loggers import CSVLogger
from own_classes import NearestCentre, NoisyTeacher
from parts import (
    IGNORED,
    KINDS,
    ROWS,
    Watch,
    after_step,
    difference,
    fitted,
    loader,
    loss_of,
    small_module,
    stop_after,
    trainer,
    weights_of,
)
from sklearn.mixture import GaussianMixture
from torch.utils.data import DataLoader, IterableDataset, TensorDataset

import vcc_lightning as vcc

pytestmark = pytest.mark.filterwarnings(IGNORED)
# With μ free, which these even clusters hardly use.
BEST = -GaussianMixture(3, covariance_type="diag", tol=1e-9, n_init=5, random_state=0).fit(ROWS).score(ROWS)
SGD = partial(torch.optim.SGD, lr=0.01)


@pytest.fixture(autouse=True)
def seeded():
    lightning.seed_everything(0, verbose=False)


class Stream(IterableDataset):
    def __init__(self, passes):
        self.passes = passes

    def __iter__(self):
        for _ in range(self.passes):
            yield from ROWS


@pytest.mark.parametrize(
    ("data", "settings", "steps"),
    [
        (lambda: loader(shuffle=True), {"max_epochs": 50}, 150),
        (lambda: DataLoader(TensorDataset(ROWS, KINDS), 64, shuffle=True), {"max_steps": 150}, 150),
        (lambda: loader(shuffle=True, num_workers=1, persistent_workers=True), {"max_epochs": 50}, 150),
        (lambda: DataLoader(Stream(1), 64), {"max_epochs": 50}, 150),
        (lambda: DataLoader(Stream(10**9), 16), {"max_steps": 200}, 200),
        (lambda: loader(16, shuffle=True), {"max_epochs": 30, "accumulate_grad_batches": 4}, 90),
        (lambda: loader(), {"max_steps": 150, "precision": "bf16-mixed", "gradient_clip_val": 1}, 150),
        (lambda: vcc.PointsDataModule(ROWS, holdout=0, batch_size=64), {"max_epochs": 50}, 150),
    ],
    ids=["shuffled", "labels", "workers", "iterable", "endless", "accumulated", "mixed", "datamodule"],
)
def test_any_loader_and_length_reach_scikit_learns_loss(data, settings, steps):
    module, rates = small_module(), Watch(lambda trainer, *_: trainer.optimizers[0].param_groups[0]["lr"])
    used = trainer(callbacks=[rates], **settings)
    used.fit(module, data())
    assert used.global_step == steps and loss_of(module) == pytest.approx(BEST, abs=0.02)
    assert rates.seen[-1] < max(rates.seen) / 100, "the schedule follows the run's length"


def test_a_last_batch_of_one_row_is_taken():
    module = small_module(delta=2)
    used = trainer(max_epochs=5)
    used.fit(module, loader(149), loader(149))
    assert used.global_step == 10
    assert float(used.callback_metrics["val/loss"]) == pytest.approx(loss_of(module, delta=2), abs=1e-5)


def test_a_run_of_unknown_length_trains():
    module, _ = fitted(small_module(), max_epochs=-1, callbacks=[stop_after(600)])
    assert loss_of(module) == pytest.approx(BEST, abs=0.05)


def test_logged_metrics_are_the_objective_of_the_whole_loader():
    module, used = small_module(epsilon=0.7, delta=3), trainer(max_steps=7)
    used.fit(module, loader(), loader(7))
    assert {"train/loss", "train/epsilon", "train/delta", "val/marginal_kl"} <= used.callback_metrics.keys()
    wanted = loss_of(module, epsilon=0.7, delta=3)
    assert used.validate(module, loader(7), verbose=False)[0]["val/loss"] == pytest.approx(wanted, abs=1e-5)
    scores = used.test(module, [loader(), DataLoader(ROWS[:9], 4)], verbose=False)
    assert scores[0]["test/loss/dataloader_idx_0"] == pytest.approx(wanted, abs=1e-5)
    assert scores[1]["test/loss/dataloader_idx_1"] == pytest.approx(loss_of(module, ROWS[:9], 0.7, 3), abs=1e-5)
    predicted = torch.cat(used.predict(module, DataLoader(TensorDataset(ROWS, KINDS), 64)))
    torch.testing.assert_close(predicted, module.teach(ROWS).probs)


def test_lightnings_callbacks_and_loggers_work():
    best = ModelCheckpoint(monitor="val/loss")
    callbacks = [EarlyStopping("val/loss", min_delta=0.01), best, LearningRateMonitor()]
    used = lightning.Trainer(max_epochs=200, callbacks=callbacks, logger=CSVLogger("."), log_every_n_steps=1)
    used.fit(small_module(), loader(shuffle=True), loader())
    assert used.current_epoch < 200
    loaded = vcc.CommunicationModule.load_from_checkpoint(best.best_model_path)
    assert loss_of(loaded) == pytest.approx(float(best.best_model_score), abs=1e-5)
    assert {"train/loss", "val/rate", "lr-Adam/pg1"} <= set(pd.read_csv(Path(used.log_dir, "metrics.csv")))


@pytest.mark.filterwarnings("ignore:The .*barebones")
@pytest.mark.parametrize("settings", [{"fast_dev_run": True}, {"barebones": True, "max_steps": 1}])
def test_lightnings_quick_modes_run(settings):
    used = lightning.Trainer(accelerator="cpu", **settings)
    used.fit(small_module(), loader(), loader())
    assert used.global_step == 1 and not list(Path().iterdir())


def test_a_change_of_epsilon_or_delta_counts_from_the_next_step():
    def change(_, module):
        module.epsilon, module.delta = 50, 4

    module = small_module(recipe="paper")
    wanted = Watch(lambda _, module, __: loss_of(module, epsilon=module.epsilon, delta=module.delta))
    taken = Watch(
        lambda trainer, _, outputs: (float(outputs["loss"]), float(trainer.callback_metrics["train/epsilon"]))
    )
    _, path = fitted(module, loader(150), max_steps=6, callbacks=[after_step(3, change), wanted, taken])
    losses, logged = zip(*taken.seen, strict=True)
    assert losses[1:] == pytest.approx(wanted.seen[:-1], abs=1e-4) and logged == (1, 1, 1, 50, 50, 50)
    assert (module.hparams.epsilon, vcc.CommunicationModule.load_from_checkpoint(path).delta) == (50, 4)
    assert vcc.CommunicationModule.load_from_checkpoint(path, epsilon=1).epsilon == 1
    # The script that began the run resumes it where it was, and another value is meant.
    assert fitted(small_module(recipe="paper"), ckpt_path=path, max_steps=7)[0].epsilon == 50
    assert fitted(small_module(recipe="paper", epsilon=2), ckpt_path=path, max_steps=7)[0].epsilon == 2


def test_a_change_counts_while_the_teacher_imitates_too():
    change = after_step(2, lambda _, module: setattr(module, "epsilon", 50))
    wanted = Watch(lambda _, module, __: loss_of(module, epsilon=50))
    taken = Watch(lambda _, __, outputs: float(outputs["loss"]))
    fitted(small_module(), loader(150), max_steps=100, callbacks=[change, wanted, taken, stop_after(3)])
    assert taken.seen[1] < 2 and taken.seen[2] == pytest.approx(wanted.seen[1], abs=1e-3)


def test_accumulation_takes_each_batchs_own_marginal():
    def step(delta, parts):
        lightning.seed_everything(0, verbose=False)
        module = small_module(recipe="paper", delta=delta, optimizer=SGD)
        return fitted(module, loader(150 // parts), max_steps=1, accumulate_grad_batches=parts, precision="64-true")[0]

    assert difference(step(0, 1), step(0, 5)) < 1e-12 and difference(step(5, 1), step(5, 5)) > 1e-6


def test_logging_does_not_change_what_an_agent_with_dropout_learns():
    ends = []
    for interval in (1, 100):
        lightning.seed_everything(0, verbose=False)
        module = small_module(teacher=NoisyTeacher, recipe="paper")
        ends.append(fitted(module, max_steps=9, log_every_n_steps=interval)[0])
    assert difference(*ends) == 0
    assert torch.equal(module.teach(ROWS).probs, module.teach(ROWS).probs) and module.teacher.training


def test_a_users_optimiser_takes_the_steps_of_a_plain_loop():
    scheduler = partial(torch.optim.lr_scheduler.ExponentialLR, gamma=0.5)
    teacher, learner = vcc.MLPTeacher(2, 3, depth=1).double(), vcc.GaussianLearner(3, 2, "diagonal", depth=1).double()
    plain, rows = copy.deepcopy(torch.nn.ModuleList([teacher, learner])), (ROWS.double() - 60) / 20
    module = vcc.CommunicationModule(
        3,
        0.5,
        2,
        teacher=teacher,
        learner=learner,
        recipe="paper",
        standardise=False,
        optimizer=SGD,
        lr_scheduler=scheduler,
    )
    fitted(module, DataLoader(rows, 150), max_steps=4, precision="64-true")

    optimizer = SGD(plain.parameters())
    schedule = scheduler(optimizer)
    for _ in range(4):
        q, log_p = plain[0](rows).probs, plain[1](torch.arange(3)).log_prob(rows[:, None])
        loss = (q * (0.5 * (3 * q).log() - log_p)).sum(1).mean() + 2 * (q.mean(0) * (3 * q.mean(0)).log()).sum()
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        schedule.step()
    assert module.teacher is teacher
    torch.testing.assert_close(
        weights_of(torch.nn.ModuleList([teacher, learner])), weights_of(plain), rtol=0, atol=1e-12
    )


@pytest.mark.parametrize(("length", "halvings"), [({"max_steps": 6}, 6), ({"max_epochs": 2}, 2)])
def test_a_scheduler_counts_what_the_run_counts_and_scales_the_recipes_rates(length, halvings):
    scheduler = partial(torch.optim.lr_scheduler.ExponentialLR, gamma=0.5)
    used = trainer(**length)
    used.fit(small_module(teacher_learning_rate=0.02, lr_scheduler=scheduler), loader())
    assert used.optimizers[0].param_groups[0]["lr"] == pytest.approx(0.02 / 2**halvings)


def test_a_plateau_scheduler_watches_the_validation_loss():
    scheduler = partial(torch.optim.lr_scheduler.ReduceLROnPlateau, factor=0.5, patience=0, threshold=0.9)
    used = trainer(max_epochs=4)
    used.fit(small_module(recipe="paper", optimizer=SGD, lr_scheduler=scheduler), loader(), loader())
    assert used.optimizers[0].param_groups[0]["lr"] == pytest.approx(0.01 / 8)


@pytest.mark.parametrize("precision", ["32-true", "64-true"])
def test_a_checkpoint_holds_plain_values_and_gives_the_same_module(precision):
    settings = {"vocabulary_size": np.int64(3), "epsilon": np.float32(0.5), "data_prior": np.array([1, 2, 4])}
    module = small_module(
        **settings, teacher=partial(NearestCentre, sharpness=3.0), optimizer=lambda weights: SGD(weights)
    )
    _, path = fitted(module, max_steps=3, precision=precision)
    saved = torch.load(path, weights_only=True)["hyper_parameters"]
    assert saved["hypothesis_shape"] == [2] and saved["learner"]["class_path"] == "vcc_lightning.GaussianLearner"
    rebuilt = vcc.CommunicationModule(**module.hparams)
    rebuilt.load_state_dict(module.state_dict())
    loaded = vcc.CommunicationModule.load_from_checkpoint(path, weights_only=True)
    for other in (loaded, rebuilt, vcc.load(path), copy.deepcopy(module)):
        assert torch.equal(other.teach(ROWS).probs, module.teach(ROWS).probs)
        assert torch.equal(other.infer([0, 1]).mean, module.infer([0, 1]).mean)


def test_a_ready_network_is_given_again_to_be_loaded():
    module, path = fitted(small_module(teacher=NearestCentre(2, 3)), max_steps=3)
    with pytest.raises(
        ValueError, match=r"pass it again, as in CommunicationModule.load_from_checkpoint\(path, teacher="
    ):
        vcc.CommunicationModule.load_from_checkpoint(path)
    loaded = vcc.CommunicationModule.load_from_checkpoint(path, teacher=NearestCentre(2, 3))
    assert torch.equal(loaded.teach(ROWS).probs, module.teach(ROWS).probs)


def test_a_second_fit_goes_on_from_the_trained_agents():
    module, path = fitted(small_module(), max_steps=100)
    again, _ = fitted(vcc.CommunicationModule.load_from_checkpoint(path), max_steps=100, callbacks=[stop_after(1)])
    assert 0 < difference(module, again) < 0.01


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_a_stock_cli_fits_resumes_and_validates(monkeypatch):
    def run(line):
        monkeypatch.setattr(sys, "argv", ["main.py", *line.split()])
        return LightningCLI(vcc.CommunicationModule, vcc.PointsDataModule, seed_everything_default=0)

    np.save("rows.npy", ROWS.numpy())
    data = "--data.path rows.npy --data.holdout 0 --trainer.accelerator cpu"
    model = "--model.vocabulary_size 3 --model.teacher.width 16 --model.recipe paper"
    with pytest.raises(ValueError, match=r"--model\.optimizer"):
        run(f"fit {data} {model} --optimizer SGD")
    flags = "--model.optimizer SGD --model.optimizer.lr 0.01"
    first = run(f"fit {data} {model} {flags} --trainer.max_steps 5")
    path = first.trainer.checkpoint_callback.best_model_path
    assert type(first.trainer.optimizers[0]) is torch.optim.SGD
    assert difference(vcc.CommunicationModule.load_from_checkpoint(path), first.model) == 0
    scored = run(f"validate {data} --ckpt_path {path}").trainer.callback_metrics["training_rows/loss"]
    assert float(scored) == pytest.approx(loss_of(first.model), abs=1e-5)
    resumed = run(f"fit {data} {flags} --ckpt_path {path} --trainer.max_steps 50")
    assert resumed.trainer.global_step == 50 and loss_of(resumed.model) < loss_of(first.model) - 1e-3


def with_nan():
    rows = ROWS.clone()
    rows[70, 1] = math.nan
    return DataLoader(rows, 64)


@pytest.mark.parametrize(
    ("call", "cause"),
    [
        (lambda _: fitted(small_module(), with_nan(), max_steps=1), r"batch\[6, 1\] is nan"),
        (lambda _: trainer(max_steps=9).fit(small_module(), loader(), with_nan()), r"batch\[6, 1\] is nan"),
        (lambda _: fitted(small_module(), DataLoader(ROWS[:, 0], 8), max_steps=1), r"shape \[N, D\]; got \[8\]"),
        (lambda _: fitted(small_module(), DataLoader([{"x": 1.0}]), max_steps=1), "first item is one; got dict"),
        (lambda _: fitted(small_module(), iter(loader()), max_steps=1), "read only once"),
        (lambda _: fitted(small_module(), [loader(), loader()], max_steps=1), "takes one loader"),
        (lambda _: fitted(small_module(), DataLoader(ROWS[:2]), max_steps=1), "2 distinct rows"),
        (lambda _: fitted(small_module(), vcc.LexiconDataModule(), max_steps=1), "goes with a LexiconModule"),
        (lambda _: fitted(small_module(), max_steps=1, precision="bf16-true"), "too coarse"),
        (lambda _: small_module(frozen="teacher"), "model.frozen needs model.init_from"),
        (lambda _: small_module(covariance="round"), "model.covariance must be one of"),
        (lambda _: small_module(optimizer=SGD, teacher_learning_rate=1), "give model.optimizer its own lr"),
        (lambda _: small_module().teach(ROWS), "has no agents yet"),
        (lambda _: setattr(small_module(), "epsilon", -1), "model.epsilon must be a finite number"),
        (lambda _: setattr(small_module(), "delta", math.inf), "try a large one"),
        (
            lambda path: fitted(small_module(vocabulary_size=4), ckpt_path=path, max_steps=2),
            "vocabulary_size is 4, but",
        ),
        (lambda path: fitted(small_module(), DataLoader(ROWS[:, :1], 9), path, max_steps=2), r"on shape \[N, 2\]"),
        (lambda path: fitted(small_module(teacher=vcc.MLPTeacher), ckpt_path=path, max_steps=2), "another shape"),
        (lambda path: vcc.CommunicationModule.load_from_checkpoint(path, vocabulary_size=4), "another shape"),
        (lambda path: vcc.LexiconModule.load_from_checkpoint(path), "is that of a CommunicationModule"),
        (lambda path: vcc.fit(ckpt_path=path), "start from it with --model.init_from"),
        (
            lambda path: trainer().predict(small_module(), DataLoader(ROWS[:, :1]), ckpt_path=path),
            r"trained on shape \[N, 2\]",
        ),
        (
            lambda path: trainer().test(vcc.CommunicationModule.load_from_checkpoint(path), DataLoader(ROWS[:, :1])),
            r"must have shape \[N, 2\]; got \[1, 1\]",
        ),
    ],
)
def test_bad_input_gets_one_error_that_names_the_cause(call, cause):
    _, path = fitted(small_module(), max_steps=1) if "path" in call.__code__.co_varnames else (None, None)
    with pytest.raises(ValueError, match=cause):
        call(path)


def test_a_loss_that_turns_nan_stops_a_trainer_without_callbacks():
    with pytest.raises(RuntimeError, match="NaN or infinite by step 3"):
        fitted(small_module(recipe="paper", optimizer=partial(torch.optim.SGD, lr=1e30)), max_steps=9)
