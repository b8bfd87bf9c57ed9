"""Which units each agent sees."""

from copy import deepcopy
from functools import partial

import lightning
import pytest
import torch
from parts import IGNORED, NARROW, ROWS, fitted, small_module
from sklearn.datasets import load_breast_cancer, load_iris
from sklearn.linear_model import LogisticRegression
from torch import nn
from torch.distributions import Categorical, Independent, Normal
from torch.utils.data import DataLoader

import vcc_lightning as vcc

pytestmark = [pytest.mark.filterwarnings(IGNORED), pytest.mark.usefixtures("no_figures")]
NO_STEPS = partial(torch.optim.SGD, lr=0)


class Classifier(vcc.Teacher):
    def __init__(self, fitted_classifier):
        super().__init__()
        self.layer = nn.Linear(4, 3).requires_grad_(False)
        self.layer.weight[:], self.layer.bias[:] = map(
            torch.tensor, (fitted_classifier.coef_, fitted_classifier.intercept_)
        )

    def forward(self, context):
        return Categorical(logits=self.layer(context))


def test_a_ready_teacher_gets_the_data_as_they_are_unless_standardising_is_asked_for():
    rows, species = load_iris(return_X_y=True)
    classifier, loader = LogisticRegression(max_iter=500).fit(rows, species), DataLoader(torch.tensor(rows), 150)
    for standardise, seen in ((None, rows), (True, (rows - rows.mean(0)) / rows.std(0))):
        module, path = fitted(
            small_module(teacher=Classifier(classifier), standardise=standardise), loader, max_steps=2
        )
        for agents in (module, vcc.CommunicationModule.load_from_checkpoint(path, teacher=Classifier(classifier))):
            assert (agents(torch.tensor(rows)).mode.numpy() == classifier.predict(seen)).mean() > 0.98


class GivenMeans(vcc.Learner):
    def forward(self, context):
        return Independent(Normal(torch.tensor([[50.0, 50], [90, 50], [50, 90]])[context], 10.0), 1)


@pytest.mark.parametrize("skip_connection", [False, True])
def test_a_ready_learner_speaks_in_the_datas_units_and_a_new_teacher_learns_to_address_it(skip_connection):
    torch.manual_seed(0)
    module, _ = fitted(small_module(learner=GivenMeans(), skip_connection=skip_connection), max_steps=200)
    assert module.infer([1]).mean.tolist() == [[90, 50]]
    assert (module(ROWS).probs - module.teach(ROWS, exact=True).probs).abs().mean() < 0.02


@pytest.mark.parametrize("standardise", [None, True, False])
def test_the_agents_of_one_fit_keep_their_words_in_another_on_other_rows(standardise):
    old, _ = fitted(small_module(), max_steps=30)
    agents = {role: deepcopy(getattr(old, role)) for role in ("teacher", "learner")}
    new, _ = fitted(
        small_module(**agents, optimizer=NO_STEPS, standardise=standardise), DataLoader(3 * ROWS, 64), max_steps=1
    )
    assert torch.equal(new(ROWS).probs, old(ROWS).probs) and torch.equal(new.infer([0]).mean, old.infer([0]).mean)


def test_a_spherical_learner_may_meet_a_teacher_that_scales_each_column():
    loader = DataLoader(rows := ROWS * torch.tensor([1, 100]), 64)
    old, path = fitted(small_module(), loader, max_steps=30)
    new, _ = fitted(small_module(init_from=path, frozen="teacher", covariance="spherical"), loader, max_steps=2)
    spread = new.infer([0, 1, 2]).stddev
    assert torch.equal(new(rows).probs, old(rows).probs) and torch.allclose(spread[:, 0], spread[:, 1])


def test_a_game_on_attributes_tells_all_their_values_apart():
    model = {
        "likelihood": "contrastive",
        "epsilon": 0.05,
        "teacher": NARROW | {"width": 64},
        "learner": NARROW | {"width": 64},
    }
    summary = vcc.fit("attributes", model=model, data={"batch_size": 128}, trainer={"max_steps": 300}).summary
    assert summary["accuracy"] > 0.8


def test_a_game_on_a_wide_table_in_its_own_units_is_as_good_as_on_z_scores():
    rows, accuracies = load_breast_cancer().data, []
    for table in (rows, (rows - rows.mean(0)) / rows.std(0)):
        lightning.seed_everything(0, verbose=False)
        module = small_module(vocabulary_size=None, data_dimension=4, likelihood="contrastive", epsilon=0.02)
        fitted(module, vcc.PointsDataModule(table, batch_size=64), max_steps=100, callbacks=[summary := vcc.Summary()])
        accuracies.append(summary.values["accuracy"])
    assert accuracies[0] == pytest.approx(accuracies[1], abs=0.01) and accuracies[0] > 0.6
