"""Priors over messages, judged by enumeration, and what large agents cost."""

import itertools
from functools import partial
from pathlib import Path

import lightning
import numpy as np
import pytest
import torch
from own_classes import CachingTeacher, Markov
from parts import IGNORED, NARROW, difference, fitted, stop_after, trainer
from scipy.special import logsumexp, rel_entr
from torch import nn
from torch.distributions import Categorical, Independent
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.data import DataLoader

import vcc_lightning as vcc

pytestmark = pytest.mark.filterwarnings(IGNORED, "ignore::vcc_lightning.errors.ResultWarning")
GRID = torch.cartesian_prod(torch.arange(3), torch.arange(2))
WEIGHTS = [[1, 2, 5], [3, 1, 1], [1, 1, 9]]
SMALL = {"teacher": partial(vcc.MLPTeacher, **NARROW), "learner": partial(vcc.MLPLearner, **NARROW)}


def talker(channel, **settings):
    lightning.seed_everything(0, verbose=False)
    shapes = {"hypothesis_shape": [2], "attribute_values": [3, 2]}
    return vcc.CommunicationModule(
        channel=channel, likelihood="categorical", **{"epsilon": 0.5} | SMALL | shapes | settings
    )


def enumerated(module, prior, size, length):
    """The rate, the loss, and the best teacher's loss on each row."""
    messages = np.array(list(itertools.product(range(size), repeat=length)))
    if isinstance(prior, Markov):
        table = prior.table.detach().double().softmax(1).numpy()
        chances = table[np.column_stack([np.full(len(messages), size), messages[:, :-1]]), messages].prod(1)
    else:
        chances = (prior / np.sum(prior, 1, keepdims=True))[np.arange(length), messages].prod(1)
    q = module.teach(GRID).log_prob(torch.tensor(messages)[:, None]).detach().exp().double().numpy().T
    log_p, epsilon = module.infer(messages).log_prob(GRID[:, None]).double().numpy(), module.epsilon
    rate = rel_entr(q, chances).sum(1).mean()
    return rate, epsilon * rate - (q * log_p).sum(1).mean(), -epsilon * logsumexp(log_p / epsilon, 1, chances)


@pytest.mark.parametrize("teacher", [SMALL["teacher"], partial(vcc.GRUTeacher, width=8), CachingTeacher])
@pytest.mark.parametrize("prior", [WEIGHTS, Markov(3)])
def test_the_rate_and_its_sampled_gradient_are_those_of_enumeration(prior, teacher):
    def gradients(estimator, repeats, steps):
        channel, seen = vcc.Messages(3, 3, estimator, prior=prior, learn_prior=True), []
        module = talker(channel, teacher=teacher, recipe="paper", optimizer=partial(torch.optim.SGD, lr=0))
        for weight in module.teacher.parameters():
            weight.data *= 3
        module.on_before_optimizer_step = lambda _: seen.append(
            torch.cat([own.grad.flatten() for own in module.parameters()])
        )
        (used := trainer(max_steps=steps)).fit(module, DataLoader(GRID.repeat(repeats, 1), 6 * repeats))
        rate = used.test(module, DataLoader(GRID, 6), verbose=False)[0]["test/rate"]
        assert rate == pytest.approx(enumerated(module, prior, 3, 3)[0], abs=1e-5)
        return torch.stack(seen)

    (exact,), sampled = gradients("enumerate", 1, 1), gradients("sample", 300, 20)
    error, noise = (sampled.mean(0) - exact).norm(), (sampled.var(0).sum() / len(sampled)).sqrt()
    assert error < 3 * noise < 0.05 * exact.norm()


@pytest.mark.parametrize(
    ("epsilon", "length"),
    [(0.5, 4), pytest.param(20, 4, marks=pytest.mark.slow), pytest.param(0.5, 6, marks=pytest.mark.slow)],
)
def test_a_gru_nears_the_best_teacher_under_a_markov_prior(epsilon, length):
    prior, before = Markov(5), Markov(5).table.clone()
    module = talker(vcc.Messages(5, length, "sample", prior=prior), teacher=vcc.GRUTeacher, epsilon=epsilon)
    trainer(max_steps=400, callbacks=[summary := vcc.Summary()]).fit(module, DataLoader(GRID.repeat(10, 1), 60))
    (rate, loss, best), found = enumerated(module, prior, 5, length), summary.values
    print(rate, loss, best, found["rate"], found["best_teacher_loss"])
    assert torch.equal(prior.table, before) and found["rate"] == pytest.approx(rate, abs=0.03)
    assert found["best_teacher_loss"] == pytest.approx(best.mean(), abs=1e-4)
    assert rate < 0.05 if epsilon > 1 else loss - best.mean() < 0.1


@pytest.mark.parametrize("rows", [GRID, GRID.repeat(2000, 1)])
def test_the_estimate_of_the_best_teacher_has_an_honest_standard_error(rows, monkeypatch):
    monkeypatch.setattr("vcc_lightning.evaluation.messages.RESPONSE_ENTRIES", 0)
    module = talker(vcc.Messages(5, 6, "sample", prior=(prior := Markov(5))))
    trainer(max_steps=100, callbacks=[summary := vcc.Summary()]).fit(module, DataLoader(rows, 60))
    error, best = summary.values["best_teacher_loss_standard_error"], enumerated(module, prior, 5, 6)[2]
    assert abs(summary.values["best_teacher_loss"] - best.mean()) < min(4 * error, 0.1)
    # The draws add little to the spread between the rows.
    assert error == pytest.approx(best.std() / len(rows) ** 0.5, abs=0.025)


def test_a_teacher_with_its_own_cache_resumes_exactly_and_its_prior_is_passed_again():
    def new():
        return talker(vcc.Messages(5, 6, prior=Markov(5)), teacher=CachingTeacher)

    data = partial(vcc.PointsDataModule, GRID.repeat(5, 1).numpy(), holdout=0, batch_size=12)
    (unbroken, _), (_, path) = (
        fitted(new(), data(), max_steps=12),
        fitted(new(), data(), max_steps=12, callbacks=[stop_after(5)]),
    )
    assert difference(fitted(new(), data(), path, max_steps=12)[0], unbroken) == 0
    with pytest.raises(ValueError, match="pass it again"):
        vcc.CommunicationModule.load_from_checkpoint(path)
    assert vcc.CommunicationModule.load_from_checkpoint(path, channel=vcc.Messages(5, 6, prior=Markov(5))).is_built


class Unigram(nn.Module):
    def __init__(self, size, width):
        super().__init__()
        self.symbols = nn.Parameter(torch.randn(size, width, generator=torch.Generator().manual_seed(width)) / width)

    def forward(self, prefix):
        return (self.symbols[prefix].sum(1) + 1) @ self.symbols.T


class Steered(vcc.Teacher):
    def __init__(self, model):
        super().__init__()
        self.model, self.shift, self.sequences = model, nn.Linear(6, model.symbols.shape[1]), 0

    def forward(self, context):
        return vcc.Autoregressive(self.shift(context.flatten(1)), self.speak, 2)

    def speak(self, shift, prefix, cache):
        self.sequences += len(prefix) * (not prefix.shape[1])
        return self.model(prefix) + shift @ self.model.symbols.T, None


class Classifier(vcc.Learner):
    def forward(self, messages):
        return Independent(Categorical(logits=(messages[..., None] * torch.arange(3) % 5).float()), 1)


class LargestTensor(TorchDispatchMode):
    size = 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **kwargs or {})
        self.size = max(self.size, result.numel() if isinstance(result, torch.Tensor) else 0)
        return result


def test_a_large_frozen_model_is_run_sparingly_and_neither_copied_nor_saved():
    model = Unigram(40_000, 128).requires_grad_(False)
    agents = {"teacher": Steered(model), "learner": Classifier()}
    module = talker(vcc.Messages(40_000, 2, prior=model), **agents)
    used = trainer(max_steps=2, callbacks=[summary := vcc.Summary(), vcc.CodeFigure()])
    used.fit(module, DataLoader(GRID.repeat(500, 1), 6))
    assert agents["teacher"].sequences - 2 * 6 * 4 <= 500 and summary.values["loss_standard_error"] > 0
    assert sum(weight.numel() for weight in module.parameters()) < 1.01 * model.symbols.numel()
    used.save_checkpoint("run.ckpt")
    assert Path("run.ckpt").stat().st_size < 100_000

    def load(model):
        parts = {"channel": vcc.Messages(40_000, 2, prior=model), "teacher": Steered(model), "learner": Classifier()}
        return vcc.CommunicationModule.load_from_checkpoint("run.ckpt", **parts)

    assert torch.equal(
        load(Unigram(40_000, 128).requires_grad_(False)).teacher.shift.weight, module.teacher.shift.weight
    )
    model.symbols.mul_(2)
    with pytest.raises(ValueError, match="leaves out the frozen"):
        load(model)


@pytest.mark.parametrize("learner", [partial(vcc.MLPLearner, depth=2, width=2), partial(vcc.GRULearner, width=2)])
def test_300_000_symbols_need_no_square_tensor_and_no_one_hot_message(learner, monkeypatch):
    monkeypatch.setattr(vcc.agents.formats.DataFormat, "encode", None)
    monkeypatch.setattr("vcc_lightning.channels.messages.one_hot", None)
    module = talker(
        vcc.Messages(300_000, 2), teacher=partial(vcc.MLPTeacher, depth=2, width=8), learner=learner, delta=1
    )
    with LargestTensor() as largest:
        trainer(max_steps=2, callbacks=[summary := vcc.Summary()]).fit(module, DataLoader(GRID, 6))
    assert largest.size < 10**8 and summary.values["bits"] == pytest.approx(2 * np.log2(300_000))


@pytest.mark.parametrize(
    ("channel", "settings", "cause"),
    [
        ({"prior": [1, 2]}, {}, r"must be \[3\] or \[3, 3\]"),
        ({"prior": [1, 0, 1]}, {}, "positive"),
        ({"prior": [1, 1, 1], "end_probability": 0.1}, {}, "short for a prior"),
        ({"prior": Markov(4)}, {}, r"finite logits \[B, 3\]"),
        ({"prior": Markov(3), "estimator": "gumbel"}, {}, "needs the estimator sample or enumerate"),
        ({"prior": Markov(3), "estimator": "sample"}, {"delta": 1}, "model.delta must be 0"),
    ],
)
def test_priors_that_do_not_fit_are_refused_by_name(channel, settings, cause):
    with pytest.raises(ValueError, match=cause):
        fitted(talker(vcc.Messages(3, 3, **channel), **settings), DataLoader(GRID, 6), max_steps=1)
