"""`compile`: the step is one graph, which trains as the eager step does, whatever ε, δ and the rates become."""

from functools import partial

import lightning
import pytest
import torch
from parts import IGNORED, KINDS, NARROW, ROWS, after_step, difference, trainer
from torch._dynamo.utils import counters
from torch.utils.data import DataLoader

import vcc_lightning as vcc

pytestmark = pytest.mark.filterwarnings(IGNORED, "ignore::vcc_lightning.errors.ResultWarning", "ignore:.*torch.jit")
TABLES = {
    "bernoulli": ((ROWS - 70) / 20).sigmoid(),
    "categorical": torch.stack([KINDS, torch.arange(150) % 4], 1),
}
CHANNELS = {
    "symbols": partial(vcc.Symbols, 3, learn_prior=True),
    "vectors": partial(vcc.Vectors, 1),
    "enumerate": partial(vcc.Messages, 3, 2, "enumerate", noise=0.1),
    "sample": partial(vcc.Messages, 3, 2, "sample", noise=0.1),
    "gumbel": partial(vcc.Messages, 3, 2, "gumbel"),
    "ordered": partial(vcc.Messages, 3, 2, ordered=True),
    "weights": partial(vcc.Messages, 3, 2, "sample", prior=[1, 2, 3], learn_prior=True),
    "ending": partial(vcc.Messages, 3, 2, "sample", end_probability=0.3),
}
LIKELIHOODS = ["gaussian", "bernoulli", "categorical", "contrastive", "squared_error"]
QUICK = list(zip(CHANNELS, 2 * LIKELIHOODS, strict=False))


def change_everything(fitting, module):
    module.epsilon, module.delta = 0.2, 0.0
    module.hparams["teacher_learning_rate"] = 1e-3


def trained(channel, likelihood, compile):
    lightning.seed_everything(0, verbose=False)
    module = vcc.CommunicationModule(
        channel=CHANNELS[channel](),
        likelihood=likelihood,
        candidates=5 if likelihood == "contrastive" else None,
        teacher=partial(vcc.MLPTeacher, **NARROW),
        learner=partial(vcc.GaussianLearner, **NARROW, variance_floor=0.01),
        epsilon=0.3,
        delta=2.0,
        compile=compile,
    )
    fitting = trainer(max_steps=20, precision="64-true", callbacks=[after_step(15, change_everything)])
    fitting.fit(module, DataLoader(TABLES.get(likelihood, ROWS), 50))
    return module


@pytest.mark.parametrize(
    ("channel", "likelihood"),
    [
        pytest.param(channel, likelihood, marks=[] if (channel, likelihood) in QUICK else pytest.mark.slow)
        for channel in CHANNELS
        for likelihood in LIKELIHOODS
    ],
)
def test_one_graph_trains_as_the_eager_step_does(channel, likelihood):
    torch.compiler.reset()
    graphs = counters["stats"]["unique_graphs"]
    with torch._dynamo.config.patch(error_on_recompile=True):
        compiled = trained(channel, likelihood, {"fullgraph": True, "backend": "aot_eager"})
    assert counters["stats"]["unique_graphs"] == graphs + 1
    assert difference(compiled, trained(channel, likelihood, False)) < 1e-9


@pytest.mark.parametrize("options", [{"mode": "fastest"}, {"graph": True}, {"backend": "none"}, "yes"])
def test_keywords_that_torch_refuses_are_named(options):
    with pytest.raises(ValueError, match="compile must be"):
        vcc.CommunicationModule(compile=options)
