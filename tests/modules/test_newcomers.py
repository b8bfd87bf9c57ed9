"""`init_from` and `frozen`: training goes on from old agents, or a new one meets a partner who does not change."""

import shutil
from contextlib import chdir
from functools import partial
from pathlib import Path

import lightning
import numpy as np
import pytest
import torch
from helpers import STORED, l1, random_game
from own_classes import NearestCentre, NoisyTeacher
from parts import (
    IGNORED,
    NARROW,
    ROWS,
    difference,
    fitted,
    loader,
    loss_of,
    small_lexicon_module,
    small_module,
    stop_after,
    trainer,
    weights_of,
)
from torch.utils.data import DataLoader

import vcc_lightning as vcc

pytestmark = [pytest.mark.filterwarnings(IGNORED), pytest.mark.usefixtures("no_figures")]
LEXICON = random_game(0, 5, 4, 0.2)[0]


@pytest.fixture(autouse=True)
def seeded():
    lightning.seed_everything(1, verbose=False)


@pytest.fixture(scope="module")
def old(tmp_path_factory):
    lightning.seed_everything(0, verbose=False)
    with chdir(tmp_path_factory.mktemp("old")):
        module, path = fitted(small_module(), max_steps=150)
        return module, Path(path).resolve()


def test_init_from_starts_with_the_old_agents_and_their_units(old):
    module, path = old
    scores = trainer().validate(small_module(init_from=path), loader(), verbose=False)
    assert scores[0]["val/loss"] == pytest.approx(loss_of(module), abs=1e-5)
    new, _ = fitted(small_module(init_from=path), DataLoader(ROWS + 5, 64), max_steps=100, callbacks=[stop_after(1)])
    assert 0 < difference(module, new) < 0.01 and loss_of(new) == pytest.approx(loss_of(module), abs=0.01)


@pytest.mark.parametrize("settings", [{}, {"recipe": "paper", "optimizer": partial(torch.optim.AdamW, lr=0.01)}])
def test_a_new_learner_finds_the_frozen_teachers_weighted_means(old, settings):
    module, path = old
    new = small_module(init_from=path, frozen="teacher", learner=partial(vcc.GaussianLearner, width=24), **settings)
    fitted(new, loader(150), max_steps=300)
    q = module.teach(ROWS).probs
    assert torch.equal(new.teach(ROWS).probs, q)
    np.testing.assert_allclose(new.infer([0, 1, 2]).mean, q.T @ ROWS / q.sum(0)[:, None], atol=0.2)


def test_a_new_mixture_learner_does_better_than_the_gaussian_that_it_replaces():
    module, path = fitted(small_module(vocabulary_size=1), max_steps=20)
    new = small_module(vocabulary_size=1, init_from=path, frozen="teacher", learner=vcc.MixtureLearner)
    assert loss_of(fitted(new, max_steps=20)[0]) < loss_of(module) - 0.3


def test_a_new_teacher_finds_the_best_response_to_the_frozen_learner(old):
    module, path = old
    new, _ = fitted(small_module(init_from=path, frozen="learner", teacher=NearestCentre), loader(150), max_steps=300)
    assert torch.equal(weights_of(new.learner), weights_of(module.learner))
    log_p = module.infer([0, 1, 2]).log_prob(ROWS.double()[:, None])
    assert loss_of(new) == pytest.approx(np.log(3) - log_p.logsumexp(1).mean().item(), abs=0.02)


def test_a_frozen_agent_keeps_its_statistics_and_its_source_may_go():
    module, path = fitted(small_module(teacher=NoisyTeacher, recipe="paper"), max_steps=5)
    settings = {"teacher": NoisyTeacher, "init_from": path, "frozen": "teacher"}
    _, stopped = fitted(small_module(**settings), max_steps=20, callbacks=[stop_after(9)])
    Path(path).unlink()
    new, end = fitted(small_module(**settings), ckpt_path=stopped, max_steps=20)
    assert torch.equal(weights_of(new.teacher), weights_of(module.teacher))
    assert difference(vcc.CommunicationModule.load_from_checkpoint(end), new) == 0


@pytest.mark.parametrize(
    ("settings", "data", "cause"),
    [
        ({"vocabulary_size": 4}, loader, "it has vocabulary_size 3, and this model has vocabulary_size 4"),
        ({"teacher": vcc.MLPTeacher, "frozen": "teacher"}, loader, r"teacher.network.0.weight is \[16, 2\] there"),
        ({"learner": partial(vcc.GaussianLearner, **NARROW, variance_floor=0.1)}, loader, "model.learner is"),
        ({}, lambda: DataLoader(ROWS[:, :1], 64), r"trained on shape \[N, 2\]"),
        ({"init_from": STORED / "runs_1/lexicon"}, loader, "is that of a LexiconModule"),
        ({"init_from": "nowhere"}, loader, "there is no checkpoint nowhere"),
        ({"frozen": "both"}, loader, "model.frozen must be one of 'teacher', 'learner'"),
    ],
)
def test_agents_that_do_not_fit_are_refused(old, settings, data, cause):
    with pytest.raises(ValueError, match=cause):
        fitted(small_module(**{"init_from": old[1], **settings}), data(), max_steps=1)


@pytest.mark.parametrize("frozen", ["teacher", "learner"])
@pytest.mark.parametrize(("settings", "tolerance"), [({}, 1e-10), ({"recipe": "paper", "minimisation": "joint"}, 0.05)])
def test_on_a_lexicon_the_newcomer_is_the_best_response(frozen, settings, tolerance):
    module, path = fitted(small_lexicon_module(rounds=1, epsilon=0.5), vcc.LexiconDataModule(LEXICON), max_steps=9)
    rates = {"teacher_learning_rate": 0.02, "learner_learning_rate": 0.02}
    new, summary = small_lexicon_module(init_from=path, frozen=frozen, **settings, **rates), vcc.Summary()
    fitted(new, vcc.LexiconDataModule(LEXICON, repeats=2), max_steps=200, callbacks=[summary])
    assert torch.equal(weights_of(getattr(new, frozen)), weights_of(getattr(module, frozen)))
    (old_q, old_p), (q, p) = ((one.teach(range(4)).probs.T, one.infer(range(5)).probs) for one in (module, new))
    found, wanted = (p, old_q / old_q.sum(1, keepdim=True)) if frozen == "teacher" else (q, old_p / old_p.sum(0))
    assert l1(found, wanted) < tolerance and f"the frozen {frozen}" in summary.values["notes"][0]


def test_on_a_lexicon_init_from_goes_on_with_the_rounds():
    data = vcc.LexiconDataModule(LEXICON)
    _, path = fitted(small_lexicon_module(rounds=1), data, max_steps=9)
    new, _ = fitted(small_lexicon_module(rounds=1, init_from=path), data, max_steps=9)
    assert l1(new.teach(range(4)).probs.T, vcc.solve(LEXICON, rounds=2).teacher) < 1e-10
    with pytest.raises(ValueError, match="other labels, another shape or other zeros"):
        fitted(small_lexicon_module(init_from=path), vcc.LexiconDataModule(LEXICON + 1), max_steps=9)


def test_the_command_trains_a_newcomer_against_a_released_run(vcc_command, monkeypatch):
    shutil.copytree(STORED / "runs_1/mixture", "old")
    line = "fit --config gaussian3 --model.init_from old --model.frozen teacher --trainer.max_steps 20"
    refused = vcc_command(line)
    assert refused.status == 2 and "another shape" in refused.err and not Path("logs").exists()
    optimiser = (
        "--model.optimizer SGD --model.optimizer.lr 1e-5 --model.lr_scheduler StepLR --model.lr_scheduler.step_size 5"
    )
    outcome = vcc_command(f"{line} --model.teacher.depth 2 --model.teacher.width 12 {optimiser}")
    summary, folder = outcome.summary, outcome.folder
    assert summary["frozen"] == "teacher" and torch.equal(*(vcc.load(run).teach(ROWS).probs for run in ("old", folder)))
    (group,) = torch.load(folder / "checkpoints/last.ckpt")["optimizer_states"][0]["param_groups"]
    assert group["lr"] == pytest.approx(1e-9) and "momentum" in group
    monkeypatch.chdir("logs")
    assert vcc.fit(folder / "config.yaml").summary == summary


def test_vcc_fit_takes_a_run_and_a_partial():
    first = vcc.fit("discrete", table=LEXICON, model={"rounds": 1})
    model = {
        "init_from": first,
        "frozen": "learner",
        "recipe": "paper",
        "optimizer": partial(torch.optim.Adagrad, lr=0.01),
    }
    second = vcc.fit("discrete", table=LEXICON, model=model, trainer={"max_steps": 100})
    assert torch.equal(first.infer([0, 1]).probs, second.infer([0, 1]).probs)
    assert second.summary["loss"] == pytest.approx(first.summary["loss"], abs=1e-3)
