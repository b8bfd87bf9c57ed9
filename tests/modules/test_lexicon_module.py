"""LexiconModule under a stock Trainer."""

from functools import partial

import lightning
import numpy as np
import ot
import pandas as pd
import pytest
import torch
from helpers import l1, members_of, plain_alternation, random_game
from lightning.pytorch.callbacks import EarlyStopping, ModelCheckpoint
from parts import IGNORED, Watch, after_step, difference, fitted, loader, small_lexicon_module, stop_after, trainer

import vcc_lightning as vcc

pytestmark = pytest.mark.filterwarnings(IGNORED)
LEXICON, PRIORS = random_game(0, 5, 4, 0.2)
MOMENTUM = partial(torch.optim.AdamW, lr=1e-2, weight_decay=0.1)


@pytest.fixture(autouse=True)
def seeded():
    lightning.seed_everything(0, verbose=False)


def teacher_plan(module, prior=1 / 4):
    return module.teach(range(len(module.infer([0]).probs[0]))).probs.numpy().T * prior


def test_the_80_by_80_lexicon_reaches_sinkhorns_plan():
    lexicon, uniform = np.random.default_rng(0).lognormal(size=(80, 80)), np.full(80, 1 / 80)
    module = vcc.LexiconModule()
    lightning.Trainer(max_steps=1000, accelerator="cpu").fit(module, vcc.LexiconDataModule(lexicon))
    exact = ot.sinkhorn(uniform, uniform, -np.log(lexicon), 1.0, stopThr=1e-16, numItermax=10_000, warn=False)
    print(l1(teacher_plan(module, uniform), exact))
    assert l1(teacher_plan(module, uniform), exact) < 1e-10


@pytest.mark.parametrize(
    "settings",
    [
        {"max_steps": 5},
        {"max_epochs": 5},
        {"max_steps": 5, "accumulate_grad_batches": 3, "gradient_clip_val": 0.1},
        {"max_epochs": 5, "accumulate_grad_batches": 3},
    ],
)
def test_a_step_is_a_phase_however_the_run_is_counted(settings):
    module, _ = fitted(small_lexicon_module(delta=0.5, **PRIORS), vcc.LexiconDataModule(LEXICON), **settings)
    wanted = plain_alternation(LEXICON, 2, delta=0.5, **PRIORS)[0]
    assert l1(teacher_plan(module, PRIORS["hypothesis_prior"]), wanted) < 1e-10


def test_labels_metrics_and_predictions_survive_a_checkpoint():
    frame = pd.DataFrame(LEXICON, list("abcde"), [10, 20, 30, 40])
    prior = pd.Series([1, 2, 3, 4], [40, 30, 20, 10])
    best = ModelCheckpoint(monitor="val/loss")
    used = lightning.Trainer(max_epochs=500, callbacks=[EarlyStopping("train/loss", patience=500), best])
    used.fit(module := small_lexicon_module(hypothesis_prior=prior), data := vcc.LexiconDataModule(frame))
    used.save_checkpoint("end.ckpt")
    exact = vcc.solve(frame, hypothesis_prior=prior)
    assert float(best.best_model_score) == pytest.approx(exact.loss, abs=1e-6)

    loaded = vcc.LexiconModule.load_from_checkpoint("end.ckpt", weights_only=True)
    assert difference(module, loaded) == 0 and l1(loaded.infer(["e"]).probs, exact.learner.loc[["e"]]) < 1e-10
    assert l1(trainer().predict(loaded, data)[0].T, exact.teacher) < 1e-10
    assert trainer().test(loaded, data, verbose=False)[0]["test/success"] == pytest.approx(exact.success, abs=1e-6)
    assert loaded.teacher(torch.eye(4).double()).probs.shape == (4, 5)


def test_after_a_change_of_epsilon_the_rounds_go_on_under_it():
    def change(_, module):
        module.epsilon, module.delta = 0.5, 2

    module = small_lexicon_module(**PRIORS)
    fitted(module, vcc.LexiconDataModule(LEXICON), max_steps=7, callbacks=[after_step(3, change)])
    first = plain_alternation(LEXICON, 1, **PRIORS)[0]
    wanted = plain_alternation(first, 2, epsilon=0.5, delta=2, **PRIORS)[0]
    assert l1(teacher_plan(module, PRIORS["hypothesis_prior"]), wanted) < 1e-10


def test_a_finished_run_resumes_under_another_epsilon():
    data = vcc.LexiconDataModule(LEXICON)
    _, path = fitted(small_lexicon_module(), data, max_steps=1000)
    module, _ = fitted(small_lexicon_module(epsilon=2), data, path, max_steps=2000)
    assert l1(teacher_plan(module), vcc.solve(LEXICON, epsilon=2).teacher_plan) < 1e-8


@pytest.mark.parametrize("settings", [{"gradient_clip_val": 1e-3}, {"accumulate_grad_batches": 2}])
def test_a_member_takes_the_steps_that_it_takes_alone(settings):
    def run(**own):
        module = small_lexicon_module(minimisation="joint", **own)
        return fitted(module, vcc.LexiconDataModule(size=3, repeats=4), max_steps=40, **settings)[0]

    assert difference(run(), run(member=0)) < 1e-9


def test_a_finished_member_stays_still_under_a_users_optimiser():
    def run(**own):
        module = small_lexicon_module(minimisation="joint", optimizer=MOMENTUM, **own)
        fitted(module, vcc.LexiconDataModule(size=3, repeats=4), max_steps=2000, callbacks=[vcc.Summary()])
        return members_of(".")

    together = run()
    first = together["steps"].idxmin()
    assert together["converged"].all() and together["steps"].nunique() > 1
    pd.testing.assert_frame_equal(run(member=int(first)), together.loc[[first]], rtol=0, atol=1e-9)


def test_clipping_bounds_each_members_step():
    steps = Watch(
        lambda _, module, __: torch.cat([w.flatten() for a in (module.teacher, module.learner) for w in a.parameters()])
    )
    module = small_lexicon_module(minimisation="joint", pretrain=False, optimizer=partial(torch.optim.SGD, lr=1.0))
    fitted(module, vcc.LexiconDataModule(size=3, repeats=4), max_steps=2, gradient_clip_val=1e-3, callbacks=[steps])
    assert (steps.seen[1] - steps.seen[0]).norm().item() == pytest.approx(1e-3, rel=1e-3)


def test_a_resume_under_another_seed_keeps_the_runs_own_lexicons():
    def run(**settings):
        module = small_lexicon_module(recipe="paper", rounds=2)
        return fitted(module, vcc.LexiconDataModule(size=3, repeats=2), max_steps=30, **settings)

    (unbroken, _), (_, path) = run(), run(callbacks=[stop_after(2)])
    lightning.seed_everything(1, verbose=False)
    assert difference(unbroken, run(ckpt_path=path)[0]) == 0


def test_mixed_precision_and_fast_dev_run_work():
    module, _ = fitted(small_lexicon_module(), vcc.LexiconDataModule(LEXICON), max_steps=500, precision="bf16-mixed")
    assert l1(teacher_plan(module), vcc.solve(LEXICON).teacher_plan) < 1e-4
    module, _ = fitted(small_lexicon_module(), vcc.LexiconDataModule(LEXICON), fast_dev_run=True)
    assert l1(teacher_plan(module, 1), LEXICON / LEXICON.sum(0)) < 1e-10


@pytest.mark.parametrize(
    ("module", "data", "cause"),
    [
        ({}, loader, "takes no loader: give a LexiconDataModule"),
        ({}, lambda: vcc.LexiconDataModule(2 * LEXICON + 1), "does not hold the rows"),
        ({}, lambda: vcc.LexiconDataModule(size=3), "another shape"),
        ({}, lambda: vcc.LexiconDataModule(LEXICON, repeats=2), "has 1 members, and this run has 2"),
        ({"data_prior": [1, 1, 1, 1, 2]}, lambda: vcc.LexiconDataModule(LEXICON), "model.data_prior is"),
    ],
)
def test_what_does_not_fit_a_checkpoint_is_refused(module, data, cause):
    _, path = fitted(small_lexicon_module(), vcc.LexiconDataModule(LEXICON), max_steps=1)
    with pytest.raises(ValueError, match=cause):
        fitted(small_lexicon_module(**module), data(), path, max_steps=5)
