"""A tokeniser: squared error, the additive learner and its best teacher, and a trained pair as a codec."""

import itertools
import json
import math
import subprocess
import sys
from functools import partial
from pathlib import Path

import lightning
import numpy as np
import pandas as pd
import pytest
import torch
from own_classes import Erasure
from parts import IGNORED, NARROW, ROWS, fitted, trainer
from scipy.optimize import linear_sum_assignment
from scipy.special import softmax
from scipy.stats import entropy
from sklearn.cluster import KMeans
from torch.utils.data import DataLoader

import vcc_lightning as vcc

pytestmark = [
    pytest.mark.filterwarnings(IGNORED, "ignore::vcc_lightning.errors.ResultWarning"),
    pytest.mark.usefixtures("no_figures"),
]
_rng = np.random.default_rng(0)
VECTORS = torch.tensor(_rng.normal(size=(1200, 6)) @ _rng.normal(size=(6, 12)) * 30 + 500).float()
BEAM = {"likelihood": "squared_error", "teacher": vcc.BeamTeacher, "learner": vcc.AdditiveLearner}
PERCEPTRONS = {"teacher": partial(vcc.MLPTeacher, **NARROW), "learner": partial(vcc.GaussianLearner, **NARROW)}


def tokeniser(channel, rows=VECTORS[:1000], steps=5, **settings):
    lightning.seed_everything(0, verbose=False)
    module = vcc.CommunicationModule(channel=channel, **{"epsilon": 0.1} | BEAM | settings)
    return fitted(module, DataLoader(rows, 100, shuffle=True), max_steps=steps)[0]


def error_of(module, rows=VECTORS[1000:], **options):
    return float((module.decode(module.encode(rows, **options)) - rows).square().mean())


def every_message(size, length):
    return torch.tensor(list(itertools.product(range(size), repeat=length)))


def test_symbols_under_squared_error_are_k_means():
    module = vcc.CommunicationModule(3, epsilon=0.01, likelihood="squared_error", **PERCEPTRONS)
    trainer(max_steps=100, callbacks=[summary := vcc.Summary()]).fit(module, DataLoader(ROWS, 150))
    error = KMeans(3, n_init=10, random_state=0).fit(ROWS).inertia_ / ROWS.numel()
    assert summary.values["best_gaussian_loss"] == pytest.approx(
        math.log(2 * math.pi * math.e * error) + 0.01 * math.log(3), abs=2e-3
    )
    assert module.infer([0, 1, 2]).variance.flatten().tolist() == pytest.approx([error] * 6, rel=0.05)


@pytest.mark.parametrize("channel", [vcc.Vectors(3), vcc.Messages(8, 3, ordered=True)])
def test_the_one_variance_becomes_the_squared_error(channel):
    module = tokeniser(channel, steps=400, **PERCEPTRONS)
    belief = module.infer(module.teach(VECTORS[:1000]).sample())
    assert len(belief.variance.unique()) == 1
    assert float(belief.variance[0, 0]) == pytest.approx(
        float((belief.mean - VECTORS[:1000]).square().mean()), rel=0.15
    )


@pytest.mark.parametrize("epsilon", [0.3, 2.0])
@pytest.mark.parametrize("prior", [None, [[1, 2, 5], [3, 1, 1], [1, 1, 9]]])
def test_a_beam_of_all_messages_is_the_best_response(epsilon, prior):
    agents = {"teacher": partial(vcc.BeamTeacher, beam=27), "learner": partial(vcc.AdditiveLearner, depth=2, width=8)}
    module = tokeniser(vcc.Messages(3, 3, prior=prior), epsilon=epsilon, steps=40, learner_learning_rate=0.02, **agents)
    messages, rows = every_message(3, 3), VECTORS[1000:1050]
    weights = np.ones((3, 3)) if prior is None else np.array(prior)
    log_prior = np.log(weights)[np.arange(3), messages.numpy()].sum(1)
    wanted = softmax(log_prior + module.infer(messages).log_prob(rows[:, None].double()).numpy() / epsilon, 1)
    np.testing.assert_allclose(module.teach(rows).log_prob(messages[:, None]).exp().T, wanted, atol=1e-3)


def test_more_tokens_buy_a_lower_error_than_residual_k_means_has():
    errors, left = [error_of(tokeniser(vcc.Messages(8, length))) for length in (2, 3, 5)], VECTORS.numpy()
    for _ in range(5):
        stage = KMeans(8, n_init=3, random_state=0).fit(left[:1000])
        left = left - stage.cluster_centers_[stage.predict(left)]
    assert errors[0] > 1.3 * errors[1] > 1.3**2 * errors[2] and errors[2] < 0.9 * np.square(left[1000:]).mean()


def test_delta_evens_the_use_of_each_positions_symbols():
    skewed = torch.tensor(np.random.default_rng(0).lognormal(size=(1000, 6))).float()
    codes = [tokeniser(vcc.Messages(8, 2), skewed, 100, delta=delta).encode(skewed) for delta in (0, 10)]
    plain, even = (np.array([math.log(8) - entropy(column.bincount()) for column in own.T]) for own in codes)
    assert (even < plain / 3).all()


def test_a_learned_prior_trades_error_for_bits():
    channel = vcc.Messages(8, 3, learn_prior=True)
    runs = [
        vcc.fit(
            "tokeniser", table=VECTORS, model={"channel": channel, "epsilon": epsilon}, trainer={"max_steps": 20}
        ).summary
        for epsilon in (0.1, 1.6, 2.5)
    ]
    assert 9.05 > runs[0]["bits"] > runs[1]["bits"] > runs[2]["bits"] and runs[2]["bits"] < 8
    assert runs[0]["mean_squared_error"] < runs[2]["mean_squared_error"]


def test_unique_messages_are_a_least_cost_matching():
    module, rows, messages = tokeniser(vcc.Messages(4, 2)), VECTORS[1000:1014], every_message(4, 2)
    costs = (module.decode(messages) - rows[:, None]).square().mean(2)
    assert len(module.encode(rows).unique(dim=0)) < len(module.encode(rows, unique=True).unique(dim=0)) == 14
    assert error_of(module, rows, unique=True) == pytest.approx(
        float(costs[linear_sum_assignment(costs)].mean()), rel=1e-4
    )
    with pytest.raises(ValueError, match="17 rows cannot each have their own of only 16"):
        module.encode(VECTORS[:17], unique=True)


@pytest.mark.parametrize(
    ("channel", "agents"),
    [
        (vcc.Messages(6, 3), {}),
        (vcc.Messages(6, 3, ordered=True), PERCEPTRONS),
        (vcc.Messages(6, 4, end_probability=0.2), {}),
        (vcc.Messages(6, 4, end_probability=0.2), {"teacher": vcc.GRUTeacher}),
    ],
)
def test_even_copies_of_one_row_get_messages_of_their_own(channel, agents):
    module, rows = tokeniser(channel, **agents), torch.cat([VECTORS[:1].expand(100, -1), VECTORS[:60]])
    codes = module.encode(rows, unique=True)
    assert len(codes.unique(dim=0)) == 160 and module.decode(codes).isfinite().all()


def test_many_rows_are_encoded_in_parts_and_a_bad_one_is_found():
    module, rows = tokeniser(vcc.Messages(4, 2)), VECTORS.repeat(300, 1)
    assert torch.equal(module.encode(rows.numpy())[-1200:], module.encode(VECTORS))
    rows[350_000, 3] = math.nan
    with pytest.raises(ValueError, match=r"from row 333,333, hypotheses\[16667, 3\]"):
        module.encode(rows)


class Linear(vcc.Teacher):
    def __init__(self, dimension, vocabulary_size):
        super().__init__()
        self.layer = torch.nn.Linear(dimension, vocabulary_size)

    def forward(self, context):
        return torch.distributions.Categorical(logits=self.layer(context))


def test_exported_pairs_need_only_torch():
    images, labels = VECTORS[:200].view(-1, 1, 3, 4), torch.tensor(list(itertools.product(range(3), range(2))) * 20)
    cases = {
        "beam": (vcc.Messages(8, 3), VECTORS, {"learner": partial(vcc.AdditiveLearner, depth=2)}),
        "symbols": (vcc.Symbols(4), VECTORS, PERCEPTRONS | {"likelihood": "gaussian", "teacher": Linear}),
        "vectors": (vcc.Vectors(2), VECTORS, PERCEPTRONS),
        "images": (vcc.Messages(5, 2, ordered=True), images, {"teacher": vcc.ConvTeacher, "learner": vcc.ConvLearner}),
        "attributes": (
            vcc.Messages(3, 2, end_probability=0.3),
            labels,
            {"teacher": vcc.GRUTeacher, "learner": vcc.GRULearner, "likelihood": "categorical"},
        ),
        "own": (Erasure(), VECTORS, PERCEPTRONS),
        "game": (vcc.Messages(9, 4), VECTORS, PERCEPTRONS | {"likelihood": "contrastive", "candidates": 4}),
    }
    expected = {}
    for name, (channel, rows, settings) in cases.items():
        module, rows = tokeniser(channel, rows, 20, **settings), rows[:37]
        module.export(name)
        codes = module.teach(rows).mode if name != "attributes" else module.encode(rows)
        torch.testing.assert_close(module.encode(rows), codes)
        decoded = module.infer(codes, rows).probs if name == "game" else module.decode(codes)
        expected[name] = rows, codes, torch.tensor(decoded.to_numpy(int)) if name == "attributes" else decoded
    torch.save(expected, "expected.pt")
    code = """if True:
        import sys, torch
        for name, (rows, codes, decoded) in torch.load("expected.pt").items():
            encoder, decoder = (torch.export.load(f"{name}/{part}.pt2").module() for part in ("encoder", "decoder"))
            for some in (rows, rows[:1], rows.double()):
                torch.testing.assert_close(encoder(some), codes[: len(some)], atol=1e-4, rtol=1e-4)
            torch.testing.assert_close(decoder(codes, rows) if name == "game" else decoder(codes), decoded)
        assert "vcc_lightning" not in sys.modules and "lightning" not in sys.modules
    """
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert json.loads(Path("attributes/attribute_values.json").read_text()) == {"h1": ["0", "1", "2"], "h2": ["0", "1"]}


def test_the_summary_and_the_commands_agree_with_the_codec(vcc_command):
    np.save("pictures.npy", pictures := (VECTORS[:300].view(-1, 3, 2, 2) / 100 - 5).sigmoid().numpy())
    outcome = vcc_command(
        "fit --config tokeniser --data.path pictures.npy --data.holdout 0 --model.channel.length 2 "
        "--trainer.max_steps 20"
    )
    summary, run = outcome.summary, f"--ckpt_path {outcome.folder}"
    for line in (f"encode {run} --out ids.csv", f"decode {run} ids.csv --out back.npy", f"export {run} --out codec"):
        assert vcc_command(line).status == 0
    assert summary["psnr"] == pytest.approx(-10 * np.log10(np.square(np.load("back.npy") - pictures).mean()), abs=1e-4)
    assert summary["bits"] == pytest.approx(8) and Path("codec/decoder.pt2").is_file()
    assert summary["collisions"] == pd.read_csv("ids.csv").duplicated(["datum_0", "datum_1"], keep=False).mean()
    pd.read_csv("ids.csv").iloc[:, ::-1].rename(columns=str.upper).to_csv("moved.csv", sep=";", index=False)
    vcc_command(f"decode {run} moved.csv --out again.npy")
    assert np.array_equal(np.load("again.npy"), np.load("back.npy"))
    refused = vcc_command(f"encode {run} pictures.npy --out pictures.npy")
    assert refused.status == 2 and np.array_equal(np.load("pictures.npy"), pictures)


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"channel": vcc.Symbols(4)}, "BeamTeacher needs messages"),
        ({"channel": vcc.Vectors(2), "teacher": vcc.MLPTeacher}, "AdditiveLearner .* takes no vectors"),
        ({"channel": vcc.Messages(4, 2, ordered=True)}, "AdditiveLearner .* ordered"),
        ({"channel": vcc.Messages(4, 2, noise=0.1)}, "BeamTeacher needs a channel without noise"),
        ({"channel": vcc.Messages(4, 2, "gumbel")}, "BeamTeacher needs the estimator auto"),
        ({"channel": vcc.Messages(4096, 4)}, "BeamTeacher.*8,192"),
        ({"learner": vcc.MLPLearner}, "needs an AdditiveLearner, and not a MLPLearner"),
        ({"likelihood": "gaussian"}, "needs model.likelihood squared_error"),
        ({"observation_shape": [3]}, "not an observation"),
        ({"population": vcc.Population(2, 2)}, "model.population"),
        ({"teacher": vcc.MLPTeacher, "learner": vcc.MixtureLearner}, "MixtureLearner must return"),
    ],
)
def test_partners_that_make_no_sense_are_refused_by_name(settings, cause):
    with pytest.raises(ValueError, match=cause):
        vcc.CommunicationModule(**BEAM | {"channel": vcc.Messages(4, 2), "hypothesis_shape": [3]} | settings)


@pytest.mark.parametrize("channel", [vcc.Symbols(8), vcc.Messages(4, 2), vcc.Messages(4, 2, "gumbel")])
def test_an_additive_learner_learns_from_a_network_too(channel):
    module = tokeniser(channel, steps=300, teacher=vcc.MLPTeacher)
    assert error_of(module) < 0.7 * float(VECTORS.var(0).mean())
