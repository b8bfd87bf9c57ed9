"""Lightning's own tools, on both modules."""

import math
import pickle
from datetime import timedelta
from fractions import Fraction
from functools import partial

import lightning
import pandas as pd
import pytest
import torch
from helpers import SMALL, SMALL_FLAGS, curve
from lightning.pytorch.callbacks import (
    Callback,
    GradientAccumulationScheduler,
    ModelCheckpoint,
    ModelPruning,
    StochasticWeightAveraging,
    WeightAveraging,
)
from lightning.pytorch.plugins import MixedPrecision
from lightning.pytorch.tuner import Tuner
from parts import IGNORED, ROWS, Watch, fitted, loader, loss_of, small_lexicon_module, small_module, trainer, weights_of
from torch.utils.data import DataLoader, IterableDataset

import vcc_lightning as vcc

pytestmark = [pytest.mark.filterwarnings(IGNORED), pytest.mark.usefixtures("no_figures")]


@pytest.fixture(autouse=True)
def seed():
    lightning.seed_everything(0, verbose=False)


def test_the_fit_after_a_search_for_a_rate_is_as_good_and_uses_that_rate():
    plain, _ = fitted(small_module(), max_steps=300)
    watch = Watch(lambda trainer, *_: trainer.optimizers[0].param_groups[0]["lr"])
    module, used = small_module(), trainer(max_steps=300, callbacks=[watch])
    Tuner(used).lr_find(module, loader(), num_training=40)
    watch.seen.clear()
    used.fit(module, loader())
    assert len(watch.seen) == 300 and max(watch.seen) == pytest.approx(module.learning_rate, rel=0.01)

    module, used = small_module(), trainer(max_steps=300)
    Tuner(used).lr_find(module, loader(), num_training=40, update_attr=False)
    used.fit(module, loader())
    assert loss_of(module) < loss_of(plain) + 0.02


def test_the_epochs_after_a_search_for_a_batch_size_are_whole():
    module, data, used = small_module(), vcc.PointsDataModule(ROWS.repeat(4, 1), holdout=0), trainer(max_epochs=2)
    Tuner(used).scale_batch_size(module, datamodule=data, max_trials=2)
    data.batch_size = 12
    used.fit(module, data)
    assert used.global_step == 100


@pytest.mark.parametrize("average", [partial(StochasticWeightAveraging, 1e-4), partial(WeightAveraging)])
def test_weights_are_averaged(average):
    plain, _ = fitted(small_module(), max_epochs=80)
    module, path = fitted(small_module(), max_epochs=80, callbacks=[average()])
    assert loss_of(module) < loss_of(plain) + 0.2
    assert loss_of(vcc.CommunicationModule.load_from_checkpoint(path)) == pytest.approx(loss_of(module), abs=0.01)


def test_an_ensemble_refuses_averaging_by_name():
    with pytest.raises(ValueError, match="WeightAveraging"):
        fitted(small_lexicon_module(), vcc.LexiconDataModule(size=3), max_steps=3, callbacks=[WeightAveraging()])


def test_the_state_of_an_image_model_loads_into_a_fresh_module():
    agents = {"teacher": partial(vcc.ConvTeacher, channels=2), "learner": partial(vcc.ConvLearner, channels=2)}
    make, images = partial(small_module, likelihood="bernoulli", **agents), torch.rand(20, 1, 5, 6)
    trained, fresh = fitted(make(), DataLoader(images, 10), max_steps=2)[0], make()
    fresh.load_state_dict(trained.state_dict())
    assert torch.equal(fresh.teach(images).probs, trained.teach(images).probs)


def test_the_checkpoint_of_a_compiled_teacher_loads_into_either_kind():
    compiled = partial(torch.compile, backend="eager")
    module, path = fitted(small_module(teacher=compiled(vcc.MLPTeacher(2, 3))), max_steps=3)
    for teacher in (vcc.MLPTeacher(2, 3), compiled(vcc.MLPTeacher(2, 3))):
        again = vcc.CommunicationModule.load_from_checkpoint(path, teacher=teacher)
        torch.testing.assert_close(again.teach(ROWS).probs, module.teach(ROWS).probs)


@pytest.mark.parametrize("minimisation", ["alternating", "joint"])
def test_a_lexicon_trains_under_a_gradient_scaler(minimisation):
    precision, summary = MixedPrecision("16-mixed", "cpu", torch.amp.GradScaler("cpu")), vcc.Summary()
    module = small_lexicon_module(minimisation=minimisation, teacher_learning_rate=0.01, learner_learning_rate=0.01)
    trainer(max_steps=150, plugins=[precision], callbacks=[summary]).fit(module, vcc.LexiconDataModule(size=3))
    assert summary.values["cc"] < 0.01


def test_a_long_sorted_validation_loader_is_scored_fairly():
    rows = ROWS.repeat(14, 1) + torch.linspace(0, 1, 2100)[:, None] ** 40 * 100
    module, summary = small_module(), vcc.Summary()
    trainer(max_steps=20, limit_val_batches=0, callbacks=[summary]).fit(module, loader(), DataLoader(rows, 1))
    assert summary.values["scored_points"] == 2100 and summary.values["loss"] == pytest.approx(loss_of(module, rows))


class LateValue(IterableDataset):
    def __iter__(self):
        return (torch.tensor([[step % 2, 0], [0, 1 + 2 * (step == 2010)]]) for step in range(2020))


def test_values_that_come_late_can_be_declared():
    module = small_module(likelihood="categorical", attribute_values=[2, 4], recipe="paper")
    used = trainer(max_steps=2)
    used.fit(module, DataLoader(LateValue(), None))
    assert used.validate(module, DataLoader(torch.tensor([[1, 3]])), verbose=False)[0]["val/loss"] > 0
    undeclared, _ = fitted(small_module(likelihood="categorical"), DataLoader(torch.eye(3, 2).long(), 3), max_steps=1)
    with pytest.raises(ValueError, match=r"declare them in model\.attribute_values"):
        trainer().validate(undeclared, DataLoader(torch.tensor([[1, 3]])))


def test_an_epsilon_set_by_hand_survives_a_resume_even_at_its_first_value():
    _, path = fitted(small_module(epsilon=2), max_steps=5, callbacks=[vcc.Anneal("epsilon", 2, 1)])
    untouched, by_hand = small_module(epsilon=2), small_module(epsilon=2)
    by_hand.epsilon = 2
    assert [fitted(module, ckpt_path=path, max_steps=7)[0].epsilon for module in (untouched, by_hand)] == [1, 2]


def test_a_checkpoint_with_a_callbacks_own_objects_says_how_to_load_it():
    class Keeping(Callback):
        def state_dict(self):
            return {"share": Fraction(1, 3)}

    module, path = fitted(small_module(), max_steps=2, callbacks=[Keeping()])
    with pytest.raises(ValueError, match="holds Python objects"):
        vcc.CommunicationModule.load_from_checkpoint(path)
    assert loss_of(vcc.CommunicationModule.load_from_checkpoint(path, weights_only=False)) == loss_of(module)


def test_a_search_for_a_rate_is_refused_where_the_objective_is_annealed():
    with pytest.raises(ValueError, match=r"lr_find .* annealed"):
        Tuner(trainer(max_steps=300)).lr_find(small_module(message_length=2), loader())


def test_a_batch_size_is_found_for_a_game():
    module, used = small_module(likelihood="contrastive", candidates=8), trainer(max_epochs=2)
    data = vcc.PointsDataModule(ROWS, holdout=0.2)
    assert Tuner(used).scale_batch_size(module, datamodule=data, max_trials=4) >= 16
    used.fit(module, data)
    assert used.global_step == 2 * math.ceil(120 / data.batch_size)


def test_the_schedules_follow_a_changing_accumulation():
    watch = Watch(lambda trainer, *_: trainer.optimizers[0].param_groups[0]["lr"])
    used = trainer(max_epochs=10, callbacks=[watch, GradientAccumulationScheduler({0: 1, 2: 5})])
    used.fit(small_module(message_length=2), loader(15))
    assert used.global_step == 36 and watch.seen[-1] < 0.01 * max(watch.seen)


@pytest.mark.parametrize(
    "schedule",
    [
        {"max_epochs": 6, "check_val_every_n_epoch": 2},
        {"max_epochs": 4, "check_val_every_n_epoch": None, "val_check_interval": 4},
        {"max_steps": 3, "val_check_interval": timedelta(microseconds=1)},
    ],
)
def test_a_plateau_scheduler_steps_once_for_each_validation(schedule):
    plateau = partial(torch.optim.lr_scheduler.ReduceLROnPlateau, factor=0.5, patience=0, threshold=0.9)
    module, used = small_module(optimizer=partial(torch.optim.SGD, lr=1e-3), lr_scheduler=plateau), trainer(**schedule)
    used.fit(module, vcc.PointsDataModule(ROWS, batch_size=45))
    assert used.optimizers[0].param_groups[0]["lr"] == 1e-3 / 4


def test_pruning_reaches_the_agents_and_the_run_reloads():
    module, path = fitted(
        small_module(), max_epochs=3, callbacks=[ModelPruning("l1_unstructured", amount=0.2), vcc.Summary()]
    )
    loaded = vcc.CommunicationModule.load_from_checkpoint(path)
    assert (weights_of(loaded.teacher) == 0).double().mean() > 0.1 and loss_of(loaded) == loss_of(module)


@pytest.mark.parametrize(
    ("name", "arguments"),
    [
        ("WeightAveraging", {}),
        ("StochasticWeightAveraging", {"swa_lrs": 0.01}),
        ("ModelPruning", {"pruning_fn": "l1_unstructured", "amount": 0.1}),
    ],
)
def test_the_command_reports_and_saves_the_weights_that_a_callback_leaves(name, arguments):
    length = {
        "max_epochs": 10,
        "callbacks": [{"class_path": f"lightning.pytorch.callbacks.{name}", "init_args": arguments}],
    }
    run = vcc.fit("points", table=ROWS.numpy(), model=SMALL, data={"holdout": 0}, trainer=length, checkpoint_every=1)
    assert loss_of(vcc.load(run.folder)) == pytest.approx(run.summary["loss"], abs=1e-5)
    assert loss_of(pickle.loads(pickle.dumps(run))) == loss_of(run)
    if name == "WeightAveraging":
        assert curve(run.folder, "training_rows/loss")[9] == pytest.approx(run.summary["loss"], abs=1e-5)


def test_the_command_validates_by_the_clock(vcc_command):
    outcome = vcc_command(
        f"fit {SMALL_FLAGS} --model.recipe paper --trainer.max_steps 3 --trainer.val_check_interval 00:00:00:00"
    )
    assert len(curve(outcome.folder, "val/loss")) == outcome.summary["steps"]


def test_a_strategy_that_starts_its_own_processes_brings_back_the_whole_fit(monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    frame = pd.DataFrame({"size": ["small", "large"] * 10, "colour": ["red"] * 10 + ["blue"] * 10})
    module = small_module(likelihood="categorical", message_length=2, epsilon=0.9)
    callbacks = [vcc.Anneal("epsilon", 0.9, 0.5), ModelCheckpoint("saved", "last")]
    used = trainer(max_steps=10, strategy="ddp_fork", devices=2, callbacks=callbacks, enable_checkpointing=True)
    used.fit(module, vcc.PointsDataModule(frame, holdout=0))
    saved = vcc.CommunicationModule.load_from_checkpoint("saved/last.ckpt")
    assert (module.epsilon, module.attribute_values) == (0.5, [["large", "small"], ["blue", "red"]])
    assert torch.equal(module.teach(frame[["colour", "size"]]).base_dist.probs, saved.teach(frame).base_dist.probs)


class RecurrentTeacher(vcc.Teacher):
    def __init__(self):
        super().__init__()
        self.gru, self.modes = torch.nn.GRU(2, 3, num_layers=2, dropout=0.5), set()

    def forward(self, context):
        if torch.is_grad_enabled():
            self.modes.add((self.gru.training, self.gru.dropout))
        return torch.distributions.Categorical(logits=self.gru(context[None])[1][-1])


def test_a_recurrent_layer_at_rest_is_differentiated_in_training_mode_without_dropout():
    # cuDNN has no backward pass in evaluation mode.
    frozen, resting = RecurrentTeacher().requires_grad_(False), RecurrentTeacher().eval()
    for teacher in (frozen, resting):
        module, _ = fitted(small_module(teacher=teacher, recipe="paper"), max_steps=2)
        module.teach(ROWS.clone().requires_grad_())
        assert teacher.modes == {(True, 0)} and teacher.gru.dropout == 0.5
