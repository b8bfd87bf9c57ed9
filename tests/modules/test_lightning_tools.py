"""Lightning's own tools, on both modules."""

from fractions import Fraction
from functools import partial

import lightning
import pytest
import torch
from lightning.pytorch.callbacks import Callback, StochasticWeightAveraging, WeightAveraging
from lightning.pytorch.plugins import MixedPrecision
from lightning.pytorch.tuner import Tuner
from parts import IGNORED, ROWS, Watch, fitted, loader, loss_of, small_lexicon_module, small_module, trainer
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
    assert len(watch.seen) == 300 and max(watch.seen) == pytest.approx(module.teacher_learning_rate, rel=0.01)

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
