"""Data that are messages, and hypotheses that are attributes."""

import itertools
import json
import math
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from helpers import SMALL_FLAGS, largest_difference, signal_at
from parts import IGNORED, NARROW, ROWS, fitted, small_module, trainer
from processes import Forked
from scipy.special import logsumexp, rel_entr
from torch import nn
from torch.distributions import Categorical, Independent
from torch.utils.data import DataLoader

import vcc_lightning as vcc

pytestmark = [pytest.mark.filterwarnings(IGNORED), pytest.mark.usefixtures("no_figures")]
slow = partial(pytest.param, marks=pytest.mark.slow)
GRID = torch.tensor(list(itertools.product(range(3), range(2))))
MESSAGES = torch.tensor(list(itertools.product(range(3), repeat=2)))
RECURRENT = {"teacher": partial(vcc.GRUTeacher, width=8), "learner": partial(vcc.GRULearner, width=8)}
FIT = "fit --config attributes --model.teacher.width 32 --model.learner.width 32"
PETS = pd.DataFrame({"kind": ["cat", "NA", "=dog"] * 4, "legs": [4, 4, 4, 10, 10, 10] * 2})


class OwnTeacher(vcc.Teacher):
    def __init__(self, dimension, vocabulary_size):
        super().__init__()
        self.length = vocabulary_size.length
        self.layer = nn.Linear(math.prod(dimension), self.length * vocabulary_size)

    def forward(self, context):
        return Independent(Categorical(logits=self.layer(context.flatten(1)).unflatten(1, (self.length, -1))), 1)


def talker(**settings):
    torch.manual_seed(0)
    return small_module(**{"message_length": 2, "likelihood": "categorical", "epsilon": 0.5, **settings})


def by_hand(module, rows=GRID):
    """The terms from `teach` and `infer` alone, summed over all messages."""
    with torch.no_grad():
        q = module.teach(rows).log_prob(MESSAGES[:, None]).double().exp().numpy()
        log_p = module.infer(MESSAGES).log_prob(rows[:, None]).T.double().numpy()
    assert np.allclose(q.sum(0), 1)
    terms = {"distortion": -(q * log_p).sum(0).mean(), "rate": rel_entr(q, 1 / 9).sum(0).mean()}
    terms |= {"marginal_kl": rel_entr(q.mean(1), 1 / 9).sum(), "success": (q * np.exp(log_p)).sum(0).mean()}
    return terms | {"loss": terms["distortion"] + module.epsilon * terms["rate"] + module.delta * terms["marginal_kl"]}


@pytest.mark.parametrize("settings", [{}, RECURRENT, RECURRENT | {"estimator": "sample"}, {"teacher": OwnTeacher}])
def test_the_scores_are_the_sums_over_all_messages(settings):
    summary, rows = vcc.Summary(), torch.cat([GRID, GRID[:2]])
    _, path = fitted(talker(delta=2, **settings), DataLoader(rows, 8), max_steps=60, callbacks=[summary])
    module = vcc.CommunicationModule.load_from_checkpoint(path, weights_only=True)
    wanted = by_hand(module, rows)
    assert {name: summary.values[name] for name in wanted} == pytest.approx(wanted, abs=1e-5)
    assert summary.values["loss_bound"] <= summary.values["best_teacher_loss"] <= wanted["loss"]
    best, log_q = module.teach(GRID).log_prob(MESSAGES[:, None]).detach().max(0)[::-1]
    language = pd.read_csv("language.csv")
    assert language["message"].tolist() == [f"{a} {b}" for a, b in MESSAGES[best].tolist()]
    np.testing.assert_allclose(language["probability"], log_q.exp(), atol=1e-5)


@pytest.mark.parametrize("delta", [0, 3])
@pytest.mark.parametrize("agents", [{}, RECURRENT])
def test_the_sampled_gradient_is_unbiased(agents, delta):
    start, _ = fitted(talker(**agents, recipe="paper"), DataLoader(GRID, 6), max_steps=1)
    # So that the agents have opinions, and each term pulls on them.
    for weight in start.parameters():
        weight.data *= 3

    def gradient(estimator, repeats):
        """The teacher's and the learner's, at a learning rate of 0, once the density for f_T has settled."""
        module = talker(
            **agents, recipe="paper", delta=delta, estimator=estimator, optimizer=partial(torch.optim.SGD, lr=0)
        )
        seen, batch = [], GRID.repeat(repeats, 1)
        module.on_before_optimizer_step = lambda _: seen.append(
            torch.cat([w.grad.flatten() for w in module.parameters()])
        )
        module.on_train_start = lambda: [
            getattr(module, role).load_state_dict(getattr(start, role).state_dict()) for role in ("teacher", "learner")
        ]
        trainer(max_steps=60 if repeats > 1 else 1).fit(module, DataLoader(batch, len(batch)))
        return torch.stack(seen[len(seen) // 3 :])

    (exact,), sampled = gradient("enumerate", 1), gradient("sample", 200)
    error, noise = (sampled.mean(0) - exact).norm(), (sampled.var(0).sum() / len(sampled)).sqrt()
    assert error < 3 * noise < 0.05 * exact.norm()


def test_scores_that_are_drawn_carry_an_honest_standard_error():
    summary = vcc.Summary()
    module, _ = fitted(talker(message_length=12), DataLoader(GRID, 6), max_steps=40, callbacks=[summary])
    with torch.no_grad():
        choice = module.teach(GRID)
        log_p = module.infer(choice.sample((30_000,)).flatten(0, 1)).log_prob(GRID.repeat(30_000, 1))
    loss, error = (
        -log_p.mean() + 0.5 * (12 * math.log(3) - choice.entropy().mean()),
        summary.values["loss_standard_error"],
    )
    assert 0 < error < 0.01 and summary.values["loss"] == pytest.approx(float(loss), abs=4 * error)
    assert summary.values["best_teacher_loss"] < float(loss) and summary.values["best_teacher_loss_standard_error"] > 0


def test_a_length_of_one_is_a_single_symbol(vcc_command):
    line = f"fit --config gaussian3 {SMALL_FLAGS} --model.recipe paper --trainer.max_steps 5 --trainer.logger false"
    assert largest_difference(vcc_command(line).folder, vcc_command(f"{line} --model.message_length 1").folder) == 0


@pytest.mark.parametrize(
    ("length", "size", "gap", "success", "seed"),
    [
        slow(*case, seed)
        for case in ((3, 4, 0.05, 0.95), (4, 6, 0.08, 0.98), (8, 10, math.inf, 0.98))
        for seed in range(5)
    ],
)
def test_the_preset_reaches_the_bound(length, size, gap, success, seed):
    summary = vcc.fit("attributes", model={"message_length": length, "vocabulary_size": size}, seed=seed).summary
    print(summary)
    assert summary["loss_bound"] == pytest.approx(math.log(64) / 2)
    assert -1e-6 < summary["loss"] - summary["loss_bound"] <= gap and summary["success"] >= success


def test_messages_describe_points_too():
    summary = vcc.Summary()
    module, _ = fitted(small_module(message_length=2), max_steps=300, callbacks=[summary])
    log_p = module.infer(MESSAGES).log_prob(ROWS.double()[:, None]).detach().numpy()
    assert summary.values["best_teacher_loss"] == pytest.approx(-(logsumexp(log_p, 1) - math.log(9)).mean(), abs=1e-4)


@pytest.mark.parametrize("estimator", ["sample", slow("enumerate")])
def test_two_devices_and_a_resume_give_the_answer_of_one_unbroken_run(vcc_command, estimator):
    line = f"{FIT} --model.estimator {estimator} --model.delta 2 --data.batch_size 51 --data.holdout 0.2"
    line += " --trainer.max_steps 30 --trainer.precision 64-true --trainer.accelerator cpu"
    alone = vcc_command(line).folder
    assert Forked(f"{line} --name two {signal_at(11)}", 2).wait().statuses == [1, 1]
    assert vcc_command("fit --ckpt_path logs/two/version_0").status == 0
    assert largest_difference(alone, "logs/two/version_0") < 1e-9


@pytest.mark.slow
def test_cross_play_finds_a_change_of_positions_and_symbols(vcc_command):
    first, other = (vcc_command(f"{FIT} --trainer.max_steps {steps}").folder for steps in (900, 1))
    checkpoint, order = torch.load(first / "checkpoints/last.ckpt"), [5, 4, 6, 7, 8, 9, 10, 11, 0, 1, 2, 3]
    state = checkpoint["state_dict"]
    state |= {name: state[name][order] for name in state if name.startswith("channel.teacher.network.4")}
    state["channel.learner.network.0.weight"] = state["channel.learner.network.0.weight"][:, order]
    torch.save(checkpoint, other / "checkpoints/last.ckpt")
    assert vcc_command(f"crossplay {first} {other} --out x").status == 0
    pair = pd.read_csv("x/crossplay.csv").iloc[1]
    assert pair["loss"] > 1 + pair["self_play_loss"] and json.loads(pair["relabelling"])["positions"] == [1, 2, 0]
    assert pair["relabelled_loss"] == pytest.approx(pair["self_play_loss"], abs=1e-4)


def test_a_table_of_labels_is_taught_predicted_and_resumed_by_its_labels(vcc_command):
    settings = {"model": {"teacher": NARROW, "learner": NARROW}, "data": {"holdout": 0.34}}
    run = vcc.fit("attributes", table=PETS.assign(id=range(12)), trainer={"max_steps": 5}, **settings)
    # Two of the six combinations, each with both of its rows.
    assert run.attribute_values == [["=dog", "NA", "cat"], ["4", "10"]] and run.summary["scored_points"] == 4
    assert run.summary["entropy"] == pytest.approx(math.log(4))
    assert vcc.fit(ckpt_path=run, trainer={"max_steps": 6}).summary["steps"] == 6
    Path("new.csv").write_text("legs;kind\n10.0;NA\n")
    assert vcc_command(f"predict --ckpt_path {run.folder} --data.path new.csv --out p.csv").status == 0
    written = pd.read_csv("p.csv", keep_default_na=False).iloc[0]
    said = vcc.load(run).teach([["NA", 10]]).mode[0].tolist()
    assert written[["kind", "legs", "message"]].tolist() == ["NA", 10, " ".join(map(str, said))]
    Path("new.csv").write_text("legs,kind\n4,cat\n4,cow\n")
    assert (
        "line 3, column 'kind': the model has never seen 'cow'"
        in vcc_command(f"predict --ckpt_path {run.folder} --data.path new.csv").err
    )
    with pytest.raises(ValueError, match=r"a message has 3 symbols.*got \[1, 2\]"):
        run.infer([[0, 1]])
    with pytest.raises(ValueError, match="the symbols run from 0 to 3"):
        run.infer([[0, 1, 4]])
    assert (run.infer([[0, 1, 2]]).sample((200,))[..., 1] < 2).all()


@pytest.mark.parametrize(
    ("cell", "remark"), [("NA", "has 'NA' as a value"), ("#DIV/0!", "as a value"), ("CAT", "misspelt")]
)
def test_a_value_that_may_be_a_slip_is_named(vcc_command, cell, remark):
    Path("pets.csv").write_text(f"legs,kind\n4,cat\n2,hen\n4,cat\n2,hen\n4,{cell}\n")
    outcome = vcc_command("fit --config attributes --data.path pets.csv --model.estimator sample --trainer.max_steps 2")
    assert outcome.status == 0 and remark in outcome.out and repr(cell) in outcome.out


def test_single_symbols_are_latent_class_analysis():
    rng = np.random.default_rng(0)
    tables = np.array([[0.8, 0.1, 0.1], [0.1, 0.2, 0.7]])
    answers = np.array([rng.choice(3, 5, p=tables[kind]) for kind in np.arange(600) % 2])
    belongs = np.eye(2)[np.arange(600) % 2]
    for _ in range(200):
        fit = np.einsum("nk,nav->kav", belongs, np.eye(3)[answers]) / belongs.sum(0)[:, None, None]
        joint = np.einsum("kav,nav->nk", np.log(fit), np.eye(3)[answers]) + np.log(belongs.mean(0))
        belongs = np.exp(joint - logsumexp(joint, 1, keepdims=True))
    module, summary = small_module(vocabulary_size=2, likelihood="categorical", learn_data_prior=True), vcc.Summary()
    trainer(max_steps=300, callbacks=[summary]).fit(module, vcc.PointsDataModule(answers, holdout=0))
    for name in ("loss", "best_classes_loss"):
        assert summary.values[name] == pytest.approx(-logsumexp(joint, 1).mean(), abs=0.005)


def test_epsilon_one_is_told_why_the_agents_stay_silent(vcc_command):
    assert "silence is optimal" in vcc_command(f"{FIT} --model.epsilon 1 --trainer.max_steps 2").out


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("--data.path named.csv", "column 'name' has another value in every row"),
        ("--model.message_length 2 --model.data_dimension 2", "model.message_length is for symbols"),
        ("--model.message_length 0", "model.message_length must be"),
        ("--model.message_length 1000", "the limit is 256"),
        ("--model.message_length 20 --model.estimator enumerate", "4^20 messages"),
        ("--model.covariance full", "model.covariance is for a Gaussian"),
    ],
)
def test_bad_input_is_refused_before_anything_is_written(vcc_command, flags, cause):
    PETS.assign(name=list("abcdefghijkl")).to_csv("named.csv", index=False)
    outcome = vcc_command(f"{FIT} {flags}")
    assert outcome.status == 2 and cause in outcome.err and not Path("logs").exists()
