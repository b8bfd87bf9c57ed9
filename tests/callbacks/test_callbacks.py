"""Each public callback, alone under a stock Trainer."""

import json
import signal
from pathlib import Path

import lightning
import matplotlib.image
import numpy as np
import pandas as pd
import pytest
import torch
from helpers import SMALL_FLAGS, curve, l1, largest_difference, plain_alternation, random_game, signal_at
from lightning.pytorch.demos.boring_classes import BoringModel
from lightning.pytorch.loggers import CSVLogger, TensorBoardLogger
from parts import (
    IGNORED,
    ROWS,
    Watch,
    after_step,
    difference,
    fitted,
    loader,
    loss_of,
    small_lexicon_module,
    small_module,
    stop_after,
    trainer,
)
from scipy.stats import linregress
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from torch.utils.data import DataLoader

import vcc_lightning as vcc

pytestmark = pytest.mark.filterwarnings(IGNORED)
LEXICON, PRIORS = random_game(0, 5, 4, 0.2)


@pytest.fixture(autouse=True)
def seeded():
    lightning.seed_everything(0, verbose=False)


def test_the_summary_scores_a_users_validation_loader_beside_the_references():
    module, summary = small_module(), vcc.Summary()
    used = trainer(max_steps=100, callbacks=[summary], logger=CSVLogger("."))
    used.fit(module, DataLoader(ROWS[:120], 64), DataLoader(ROWS[120:], 7))
    assert json.loads(Path(used.log_dir, "summary.json").read_text()) == summary.values
    assert (summary.values["scored_on"], summary.values["scored_points"]) == ("validation rows", 30)
    assert summary.values["loss"] == pytest.approx(loss_of(module, ROWS[120:]), abs=1e-5)
    assert summary.values["training_loss"] == pytest.approx(loss_of(module, ROWS[:120]), abs=1e-5)
    log_p = module.infer([0, 1, 2]).log_prob(ROWS[120:, None].double())
    assert summary.values["best_teacher_loss"] == pytest.approx(np.log(3) - log_p.logsumexp(1).mean().item(), abs=1e-5)


@pytest.mark.parametrize("name", ["code", "plans"])
def test_the_figure_needs_no_summary(name):
    parts = (small_module(), loader()) if name == "code" else (small_lexicon_module(), vcc.LexiconDataModule(LEXICON))
    logger = TensorBoardLogger(".")
    fitted(*parts, max_steps=20, callbacks=[vcc.CodeFigure("out")], logger=logger)
    assert [path.name for path in Path("out").iterdir()] == [f"{name}.png"]
    assert matplotlib.image.imread(f"out/{name}.png").std() > 0.05
    assert EventAccumulator(logger.log_dir).Reload().Tags()["images"] == [name]


def test_plan_distance_is_the_l1_to_the_limit_and_can_be_monitored():
    module, data = small_lexicon_module(**PRIORS), vcc.LexiconDataModule(LEXICON)
    used = trainer(max_steps=5, callbacks=[vcc.PlanDistance()])
    used.fit(module, data)
    logged = dict(used.callback_metrics) | used.test(module, data, verbose=False)[0]
    gaps = map(l1, plain_alternation(LEXICON, 2, **PRIORS), plain_alternation(LEXICON, 2000, **PRIORS))
    for name, gap in zip(("l1_to_exact", "learner_l1_to_exact"), gaps, strict=True):
        assert [float(logged[f"{stage}/{name}"]) for stage in ("train", "val", "test")] == pytest.approx(3 * [gap])


@pytest.mark.usefixtures("no_figures")
def test_perturbation_metrics_are_the_regression_of_distance_on_noise():
    metrics, data = vcc.PerturbationMetrics(), vcc.LexiconDataModule(size=4, repeats=3, noise_scales=[0.05, 0.1])
    used = trainer(max_steps=1000, callbacks=[metrics])
    used.fit(small_lexicon_module(), data)
    trend = metrics.values["fresh_weights"]
    assert trend["mean"] == pytest.approx(metrics.values["exact"]["mean"], abs=1e-10)
    assert trend["slope"] == pytest.approx(linregress([0.05, 0.1], trend["mean"]).slope) and 0.5 < trend["slope"] < 1.5
    assert float(used.callback_metrics["perturbation/slope/fresh_weights"]) == pytest.approx(trend["slope"])
    assert len(pd.read_csv("perturbation.csv")) == 4


@pytest.mark.parametrize(
    ("name", "step", "settings"), [("SIGTERM", 7, {}), ("SIGINT", 7, {"accumulate_grad_batches": 2})]
)
def test_safe_stop_saves_the_step_and_a_resume_ends_as_an_unbroken_run(name, step, settings):
    def run(*callbacks, ckpt_path=None):
        lightning.seed_everything(0, verbose=False)
        data = vcc.PointsDataModule(ROWS, batch_size=32)
        return fitted(small_module(delta=1), data, ckpt_path, max_steps=20, callbacks=list(callbacks), **settings)[0]

    number, handler = signal.Signals[name], signal.getsignal(signal.Signals[name])
    with pytest.raises(RuntimeError, match=f"at step {step}, which is saved in out"):
        run(after_step(step, lambda *_: signal.raise_signal(number)), vcc.SafeStop("out"))
    assert signal.getsignal(number) is handler
    assert difference(run(), run(ckpt_path="out/checkpoints/last.ckpt")) == 0


def test_anneal_moves_in_a_line_and_a_resume_continues_it():
    def run(*callbacks, steps=11, ckpt_path=None):
        watch = Watch(lambda _, module, __: (module.epsilon, module.delta))
        anneals = [vcc.Anneal("epsilon", start=2.0, end=1.0), vcc.Anneal("delta", 0, 4, steps=5)]
        _, path = fitted(
            small_module(recipe="paper"), None, ckpt_path, max_steps=steps, callbacks=[*anneals, watch, *callbacks]
        )
        return watch.seen, path

    wanted = list(zip(np.interp(range(11), [0, 7], [2, 1]), np.arange(11).clip(max=4), strict=True))
    first, path = run(stop_after(3))
    np.testing.assert_allclose(first + run(ckpt_path=path)[0], wanted)
    np.testing.assert_allclose(first + run(ckpt_path=path, steps=13)[0], [*wanted, (1, 4), (1, 4)])


def test_results_are_at_the_final_values():
    module, summary = small_module(epsilon=7), vcc.Summary()
    fitted(module, max_steps=300, callbacks=[summary, vcc.Anneal("epsilon", start=2.0, end=0.5)])
    assert summary.values["epsilon"] == module.epsilon == 0.5
    assert summary.values["loss"] == pytest.approx(loss_of(module, epsilon=0.5), abs=1e-5)
    assert summary.values["loss"] < summary.values["best_gaussian_loss"] + 0.05


def test_a_lexicon_is_not_taken_for_finished_while_epsilon_moves():
    # Above 1 the limit of a lexicon without zeros is silence, whatever ε is.
    callbacks = [vcc.Anneal("epsilon", 9, 3, steps=60), vcc.PlanDistance(), summary := vcc.Summary()]
    fitted(small_lexicon_module(), vcc.LexiconDataModule(size=3), max_steps=1000, callbacks=callbacks)
    assert summary.values["epsilon"] == 3 and summary.values["converged"] and 60 < summary.values["steps"] < 100
    assert summary.values["l1_to_exact"] < 1e-10


@pytest.mark.usefixtures("no_figures")
def test_the_command_anneals_logs_and_resumes(vcc_command, clusters):
    clusters.to_csv("c.csv", index=False)
    anneal = json.dumps(
        {"class_path": "vcc_lightning.Anneal", "init_args": {"name": "epsilon", "start": 2, "end": 0.5}}
    )
    line = f"fit --config points --data.path c.csv {SMALL_FLAGS} --trainer.max_steps 16 --trainer.log_every_n_steps 1"
    unbroken = vcc_command(f"{line} --trainer.callbacks+ '{anneal}'").folder
    stopped = vcc_command(f"{line} {signal_at(5)} --trainer.callbacks+ '{anneal}'").folder
    assert torch.load(stopped / "checkpoints/last.ckpt")["global_step"] == 5
    assert "class_path: vcc_lightning.Anneal" in (stopped / "config.yaml").read_text()
    loss = vcc_command(f"fit --ckpt_path {stopped}").summary["loss"]
    assert largest_difference(unbroken, stopped) == 0
    assert list(curve(stopped, "train/epsilon").values()) == pytest.approx(np.interp(range(16), [0, 11], [2, 0.5]))
    printed = vcc_command(f"validate --ckpt_path {stopped}").out.split("loss")[-1].split()[0]
    assert float(printed) == pytest.approx(loss, abs=2e-6)


@pytest.mark.parametrize(
    ("call", "cause"),
    [
        (lambda: vcc.Anneal("alpha", 1, 2), "must be one of 'epsilon', 'delta'"),
        (lambda: vcc.Anneal("delta", 1, -2), "Anneal's end must be"),
        (
            lambda: fitted(small_module(), max_steps=1, callbacks=[vcc.Anneal("delta", 0, end) for end in (1, 2)]),
            "more than one",
        ),
        (lambda: fitted(small_module(), max_steps=1, callbacks=[vcc.PlanDistance()]), "needs a LexiconModule"),
        (lambda: fitted(BoringModel(), max_steps=1, callbacks=[vcc.Summary()]), "Summary needs a CommunicationModule"),
        (
            lambda: fitted(
                vcc.LexiconModule(), vcc.LexiconDataModule(), max_steps=1, callbacks=[vcc.PerturbationMetrics()]
            ),
            "give the LexiconDataModule noise_scales",
        ),
    ],
)
def test_a_callback_that_cannot_work_says_why(call, cause):
    with pytest.raises(ValueError, match=cause):
        call()
