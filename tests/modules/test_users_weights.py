"""Weights that a user brings change only through the optimiser, and a run says what its start did."""

from copy import deepcopy
from functools import partial

import numpy as np
import pytest
import torch
from helpers import checkpoint_of, normal
from parts import IGNORED, NARROW, ROWS, fitted, loss_of, small_module, weights_of
from torch import nn
from torch.distributions import Categorical, Independent
from torch.utils.data import DataLoader

import vcc_lightning as vcc

pytestmark = [pytest.mark.filterwarnings(IGNORED), pytest.mark.usefixtures("no_figures")]
NO_STEPS = partial(torch.optim.SGD, lr=0)
GRID = torch.cartesian_prod(torch.arange(3), torch.arange(3))
WIDE = 3 * normal(4, 16).repeat(50, 1) + normal(200, 16, seed=1)
KINDS = {
    "symbols": ({}, ROWS),
    "wide symbols": ({}, WIDE),
    "classes": ({"likelihood": "categorical"}, GRID),
    "bernoulli": ({"likelihood": "bernoulli"}, (GRID > 0).float()),
    "messages": ({"likelihood": "categorical", "message_length": 2}, GRID),
    "vectors": ({"vocabulary_size": None, "data_dimension": 1}, ROWS),
    "games": ({"likelihood": "contrastive", "candidates": 3}, ROWS),
}


def fit(rows, steps=4, **settings):
    return fitted(small_module(**settings), DataLoader(rows, 63), max_steps=steps)


def with_frozen_first_layer(kind):
    """A factory, and a list that gets the agent with a copy of the agent's first layer."""
    made = []

    def make(*shapes):
        agent = kind(*shapes, **NARROW)
        made.extend([agent, deepcopy(agent.network[0].requires_grad_(False))])
        return agent

    return make, made


@pytest.mark.parametrize("kind", KINDS)
def test_nothing_writes_to_a_frozen_layer(kind):
    (settings, rows), factories = KINDS[kind], map(with_frozen_first_layer, (vcc.MLPTeacher, vcc.GaussianLearner))
    (teacher, teachers), (learner, learners) = factories
    fit(rows, teacher=teacher, learner=learner, **settings)
    for agent, layer in (teachers, learners):
        assert torch.equal(weights_of(agent.network[0]), weights_of(layer))


@pytest.mark.parametrize("role", ["teacher", "learner"])
@pytest.mark.parametrize("kind", KINDS)
def test_only_the_optimiser_changes_a_ready_agent(kind, role):
    settings, rows = KINDS[kind]
    agent = getattr(fit(rows, **settings)[0], role)
    before = weights_of(agent)
    fit(rows, optimizer=NO_STEPS, **settings, **{role: agent})
    assert torch.equal(weights_of(agent), before)


def test_a_warm_start_of_a_ready_agent_can_be_asked_for():
    kept, started = (
        fit(ROWS, optimizer=NO_STEPS, learner=vcc.GaussianLearner(3, 2, "diagonal"), warm_start_ready=wanted)[0]
        for wanted in (False, True)
    )
    spreads = [module.infer([0, 1, 2]).mean.std(0).min() for module in (kept, started)]
    assert spreads[0] < 2 and spreads[1] > 15


class HandWritten(vcc.Teacher):
    """Each position names one attribute."""

    def forward(self, context):
        return Independent(Categorical(logits=30 * context), 1)


def test_a_learner_comes_to_understand_a_teacher_without_parameters():
    settings = KINDS["messages"][0] | {"teacher": HandWritten(), "epsilon": 0.5}
    assert torch.equal(fit(GRID, 150, **settings)[0].infer(GRID).mode, GRID)


def test_a_wholly_frozen_teacher_gets_its_best_learner():
    old, _ = fit(ROWS, 200)
    before = weights_of(teacher := old.teacher.requires_grad_(False))
    new, _ = fit(ROWS, 200, teacher=teacher)
    assert torch.equal(weights_of(teacher), before) and loss_of(new) < loss_of(old) + 0.02


@pytest.mark.parametrize(
    ("old", "new", "cause"),
    [
        ({"vocabulary_size": 4, "message_length": 3}, {"message_length": 4}, "vocabulary_size 4 and message_length 3"),
        ({"message_length": 2}, {"vocabulary_size": 6}, "message_length 2"),
        ({"vocabulary_size": 2}, {"vocabulary_size": None, "data_dimension": 1}, "vocabulary_size 2"),
        ({"message_length": 2}, {"vocabulary_size": None, "channel": vcc.Messages(3, 2, end_probability=0.2)}, "end"),
    ],
)
def test_init_from_refuses_what_would_change_the_meaning_of_the_weights(old, new, cause):
    rows = ROWS * torch.tensor([1, 100])
    with pytest.raises(ValueError, match=cause):
        fit(rows, init_from=fit(rows, **old)[1], frozen="teacher", **new)


def summary_on(rows, steps, **model):
    model = {"vocabulary_size": 4, "teacher": NARROW, "learner": NARROW} | model
    return vcc.fit("points", table=np.asarray(rows), model=model, data={"holdout": 0}, trainer={"max_steps": steps})


def test_the_initial_loss_is_the_loss_of_a_run_whose_steps_do_nothing():
    still = summary_on(ROWS, 60, teacher_learning_rate=1e-30, learner_learning_rate=1e-30).summary
    moved = summary_on(ROWS, 60).summary
    assert [still["loss"], moved["initial_loss"]] == pytest.approx([still["initial_loss"]] * 2, abs=1e-6)
    # The steps are set against the start's learner with its exact teacher, and not against the random teacher.
    assert [still["start_loss"], moved["start_loss"]] == pytest.approx([still["best_teacher_loss"]] * 2, abs=1e-6)
    assert f"The run ends {abs(moved['loss'] - moved['start_loss']):.4f} nats" in " ".join(moved["notes"])


def test_a_run_that_ends_above_its_start_says_so():
    notes = summary_on(WIDE, 20, teacher_learning_rate=0.3, learner_learning_rate=0.3).summary["notes"]
    assert "ABOVE its own start" in " ".join(notes)


@pytest.mark.parametrize(
    ("rows", "wanted", "resolved"), [(WIDE, None, True), (WIDE, False, False), (ROWS, None, False), (ROWS, True, True)]
)
def test_the_skip_connection_is_a_setting_that_is_saved_as_resolved(rows, wanted, resolved, capsys):
    run = summary_on(rows, 2, skip_connection=wanted)
    assert ("has a skip connection" in capsys.readouterr().out) == run.summary["skip_connection"] == resolved
    assert f"skip_connection: {str(resolved).lower()}" in (run.folder / "config.yaml").read_text()
    assert ("channel.teacher.skip" in checkpoint_of(run.folder)["state_dict"]) == resolved


def test_a_run_ends_early_once_its_steps_gain_nothing_and_stays_ended():
    early, whole = (summary_on(WIDE, 600, stop_early=stop) for stop in (True, False))
    assert early.summary["steps"] < 300 and whole.summary["steps"] == 600
    assert early.summary["loss"] < whole.summary["loss"] + 0.01 and "ended early" in early.summary["notes"][-1]
    assert vcc.fit(ckpt_path=early).summary["steps"] == early.summary["steps"]


class Backbone(vcc.Teacher):
    def __init__(self):
        super().__init__()
        self.backbone, self.head = (
            nn.Sequential(nn.Linear(2, 8), nn.BatchNorm1d(8)).requires_grad_(False),
            nn.Linear(8, 3),
        )

    def forward(self, context):
        return Categorical(logits=self.head(self.backbone(context)))


def test_a_frozen_backbone_in_evaluation_mode_keeps_its_statistics():
    teacher = Backbone()
    before = weights_of(teacher.backbone.eval())
    fit(ROWS, teacher=teacher)
    assert torch.equal(weights_of(teacher.backbone), before)
