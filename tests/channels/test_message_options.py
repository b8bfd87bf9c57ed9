"""Ordered symbols, messages that end early, noise and the estimators, against sums that are written out."""

import itertools
import math
from functools import partial

import numpy as np
import pytest
import torch
from helpers import curve, largest_difference, signal_at
from parts import IGNORED, fitted, small_module
from processes import Forked
from scipy.special import rel_entr
from torch.utils.data import DataLoader

import vcc_lightning as vcc

pytestmark = [pytest.mark.filterwarnings(IGNORED), pytest.mark.usefixtures("no_figures")]
slow = partial(pytest.param, marks=pytest.mark.slow)
GRID = torch.cartesian_prod(torch.arange(3), torch.arange(2))
AGENTS = {
    "MLP": {},
    "GRU": {"teacher": partial(vcc.GRUTeacher, width=32), "learner": partial(vcc.GRULearner, width=32)},
}
OPTIONS = {"plain": {}, "ordered": {"ordered": True}, "ends": {"end_probability": 0.3}, "noisy": {"noise": 0.1}}
CASES = [
    case
    for case in itertools.product(OPTIONS, ["enumerate", "sample", "gumbel", "auto"], AGENTS)
    if (case[0] == "ordered") == (case[1] == "auto") and (case[0], case[2]) != ("ordered", "GRU")
]
FIT = "fit --config attributes --model.teacher.width 16 --model.learner.width 16 --model.channel Messages"


def talker(length=2, estimator="auto", options="plain", **settings):
    torch.manual_seed(0)
    channel = vcc.Messages(3, length, estimator, **OPTIONS[options])
    return small_module(
        **{"vocabulary_size": None, "likelihood": "categorical", "epsilon": 0.3} | settings, channel=channel
    )


def by_hand(module, options):
    """The terms from `teach` and `infer` alone, for messages of two symbols out of three."""
    messages, prior = np.array(list(itertools.product(range(3), repeat=2))), np.full(9, 1 / 9)
    if options == "ends":
        messages = messages[[0, *range(3, 9)]]
        prior = np.array([0.3, *[0.35 * 0.3, 0.35**2, 0.35**2] * 2])
    wrong = OPTIONS[options].get("noise", 0)
    heard = np.where(messages[:, None] == messages, 1 - wrong, wrong / 2).prod(-1)
    with torch.no_grad():
        q = module.teach(GRID).log_prob(torch.tensor(messages)[:, None]).double().exp().numpy()
        log_p = module.infer(messages).log_prob(GRID[:, None]).T.double().numpy()
    assert np.allclose(q.sum(0), 1)
    terms = {"distortion": -(q * (heard @ log_p)).sum(0).mean(), "rate": rel_entr(q, prior[:, None]).sum(0).mean()}
    return terms | {
        "marginal_kl": rel_entr(q.mean(1), prior).sum(),
        "success": (q * (heard @ np.exp(log_p))).sum(0).mean(),
    }


# The quick half covers each option with each estimator, and each estimator with both kinds of agent.
@pytest.mark.parametrize(
    ("options", "estimator", "agents"),
    [pytest.param(*case, marks=[] if at % 2 == 0 else pytest.mark.slow) for at, case in enumerate(CASES)],
)
def test_random_weights_learn_and_the_scores_are_those_of_real_messages(options, estimator, agents):
    summary, module = vcc.Summary(), talker(2, estimator, options, epsilon=0.1, delta=0.5, **AGENTS[agents])
    _, path = fitted(module, DataLoader(GRID.repeat(8, 1), 48), max_steps=150, callbacks=[summary])
    wanted = by_hand(vcc.CommunicationModule.load_from_checkpoint(path, weights_only=True), options)
    assert {name: summary.values[name] for name in wanted} == pytest.approx(wanted, abs=1e-5)
    assert summary.values["loss_bound"] <= summary.values["loss"] < math.log(6) - 0.1 < summary.values["initial_loss"]


@pytest.mark.parametrize("agents", AGENTS)
@pytest.mark.parametrize("options", ["ends", "noisy"])
def test_the_sampled_gradient_is_that_of_the_exact_sum(options, agents):
    def gradients(estimator, repeats, steps):
        module = talker(
            2, estimator, options, recipe="paper", optimizer=partial(torch.optim.SGD, lr=0), **AGENTS[agents]
        )
        seen, batch = [], GRID.repeat(repeats, 1)
        module.on_train_start = lambda: [weight.data.mul_(3) for weight in module.parameters()]
        module.on_before_optimizer_step = lambda _: seen.append(
            torch.cat([w.grad.flatten() for w in module.parameters()])
        )
        fitted(module, DataLoader(batch, len(batch)), max_steps=steps)
        return torch.stack(seen)

    (exact,), sampled = gradients("enumerate", 1, 1), gradients("sample", 200, 30)
    error, noise = (sampled.mean(0) - exact).norm(), (sampled.var(0).sum() / len(sampled)).sqrt()
    assert error < 3 * noise < 0.05 * exact.norm()


@pytest.mark.parametrize("options", ["ordered", "ends", "noisy"])
def test_drawn_scores_agree_with_the_teachers_own_samples(options):
    summary = vcc.Summary()
    module, _ = fitted(talker(20, options=options), DataLoader(GRID, 6), max_steps=40, callbacks=[summary])
    with torch.no_grad():
        sent = (choice := module.teach(GRID)).sample((10_000,))
        heard = (
            sent + (torch.rand(sent.shape) < OPTIONS[options].get("noise", 0)) * torch.randint(1, 3, sent.shape)
        ) % 3
        distortion = -module.infer(heard.flatten(0, 1)).log_prob(GRID.repeat(10_000, 1))
        lengths = (sent > 0).sum(-1)
        log_prior = (
            lengths * math.log(0.35) + (lengths < 20) * math.log(0.3) if options == "ends" else -20 * math.log(3)
        )
        losses = distortion + 0.3 * (choice.log_prob(sent) - log_prior).flatten()
    # The summary takes 20,000 draws, on the same rows.
    error = float(losses.view(10_000, -1).var(0).mean() * (1 / len(losses) + 1 / 20_000)) ** 0.5
    assert error < summary.values["loss_standard_error"] + 0.01 and summary.values["loss"] == pytest.approx(
        float(losses.mean()), abs=4 * error
    )


def test_a_single_noisy_symbol_reaches_the_capacity_of_its_channel():
    summary, module = vcc.Summary(), talker(1, options="noisy", epsilon=0)
    fitted(module, DataLoader(torch.arange(3)[:, None], 3), max_steps=400, callbacks=[summary])
    assert summary.values["distortion"] == pytest.approx(-0.9 * math.log(0.9) - 0.1 * math.log(0.05), abs=0.01)
    assert module.teach([[0], [1], [2]]).sample((100,)).float().std(0).max() < 0.2


@pytest.mark.parametrize(
    "option",
    ["ordered true", "estimator gumbel", slow("end_probability 0.3"), slow("noise 0.1")],
)
def test_two_devices_and_a_resume_give_the_answer_of_one_unbroken_run(vcc_command, option):
    line = f"{FIT} --model.channel.vocabulary_size 5 --model.channel.length 7 --model.channel.{option} --model.delta 2"
    line += " --data.batch_size 51 --trainer.max_steps 20 --trainer.precision 64-true --trainer.accelerator cpu"
    alone = vcc_command(line).folder
    assert Forked(f"{line} --name two {signal_at(11)}", 2).wait().statuses == [1, 1]
    assert vcc_command("fit --ckpt_path logs/two/version_0").status == 0
    assert largest_difference(alone, "logs/two/version_0") < 1e-9


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"ordered": True, "noise": 0.1}, "ordered does not go with model.channel.noise"),
        ({"end_probability": 0.2, "noise": 0.1}, "end_probability does not go with"),
        ({"ordered": True, "estimator": "gumbel"}, "no estimator gumbel"),
        ({"end_probability": 1}, "above 0 and below 1"),
        ({"noise": math.nan}, "at least 0 and below 1"),
        ({"estimator": "reinforce"}, "model.estimator must be one of"),
        ({"vocabulary_size": 200_000, "length": 256}, "the limit is 20,000,000"),
    ],
)
def test_bad_options_are_refused_by_name(settings, cause):
    with pytest.raises(ValueError, match=cause):
        vcc.Messages(**{"vocabulary_size": 3, "length": 2} | settings)


def test_a_symbol_after_the_end_is_refused():
    module = talker(options="ends", hypothesis_shape=[2], attribute_values=[3, 2])
    with pytest.raises(ValueError, match=r"data\[0, 1\] must be 0 too"):
        module.infer([[0, 1]])


class Wasteful(vcc.Teacher):
    def __init__(self, gains):
        super().__init__()
        self.gains = torch.tensor(gains)

    def forward(self, context):
        logits = self.gains[:, None] * torch.nn.functional.pad(context, (0, 7)) + torch.eye(10)[0]
        return torch.distributions.Independent(torch.distributions.Categorical(logits=logits), 1)


@pytest.mark.parametrize(
    ("gains", "warning"),
    [([0.0, 0], "teacher is silent"), ([9.0, 0], "Position 1 always has"), ([9.0, 9], "Most symbols are unused")],
)
def test_a_wasted_channel_is_named_under_a_stock_trainer(gains, warning):
    module = small_module(vocabulary_size=10, message_length=2, likelihood="categorical", teacher=Wasteful(gains))
    with pytest.warns(UserWarning, match=warning):
        fitted(module, DataLoader(torch.cartesian_prod(torch.arange(3), torch.arange(3)), 9), max_steps=2)


def test_tensorboard_shows_the_language_as_it_arises(vcc_command):
    line = f"{FIT} --model.channel.vocabulary_size 4 --model.channel.length 3"
    outcome = vcc_command(f"{line} --trainer.max_steps 40 --trainer.val_check_interval 20")
    for name in ("distinct_messages", "topographic_similarity"):
        values = curve(outcome.folder, f"training_rows/{name}")
        assert len(values) == 2 and values[max(values)] == pytest.approx(outcome.summary[name])
