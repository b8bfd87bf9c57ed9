"""Many pairs in one batch: each as it would be alone, with the perturbation's statistics, and across a resume."""

import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from helpers import l1, members_of, plans_of, random_game
from lightning.pytorch import Callback
from scipy.stats import linregress
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import vcc_lightning as vcc
from vcc_lightning.datamodules.lexicon import Member, MemberGrid

NARROW = {"teacher": {"width": 32}, "learner": {"width": 32}}
GRID = {"size": 4, "repeats": 2, "noise_scales": [0.05, 0.1]}
RECIPES = {
    "least squares": ("perturbation", {"delta": 0.5, "epsilon": 0.9}, {}),
    "joint": (
        "perturbation",
        {"minimisation": "joint", "teacher_learning_rate": 3e-3, "learner_learning_rate": 3e-3},
        {},
    ),
    "paper": ("paper/perturbation", {"rounds": 2}, {"max_steps": 100}),
    "one of each": ("perturbation", {"rounds": 3, "learner": {"width": 2}, "pretrain": False}, {"max_steps": 100}),
}


def fit(recipe, model=None, **trainer):
    preset, own_model, own_trainer = RECIPES[recipe]
    trainer = {"precision": "64-true", "logger": False, **own_trainer, **trainer}
    return vcc.fit(preset, model=NARROW | own_model | (model or {}), data=GRID, trainer=trainer)


@pytest.mark.usefixtures("no_figures")
@pytest.mark.parametrize("recipe", RECIPES)
def test_a_member_ends_as_it_does_alone(recipe):
    together = fit(recipe)
    members = members_of(together.folder)
    # The first to finish has to stay still while the others go on.
    number = members["steps"].iloc[1:].idxmin()
    assert members["steps"].nunique() > 1 or together.summary["converged"] is None
    alone = fit(recipe, {"member": int(number)})
    own = members_of(alone.folder)
    pd.testing.assert_frame_equal(own, members.loc[[number], own.columns], rtol=0, atol=1e-9)
    saved = [
        torch.load(run.folder / "checkpoints/last.ckpt", weights_only=True)["state_dict"] for run in (together, alone)
    ]
    for name in (name for name in saved[0] if "network" in name):
        torch.testing.assert_close(saved[0][name][number], saved[1][name][0], rtol=0, atol=1e-7)


class StopAt(Callback):
    def __init__(self, step):
        self.step = step

    def on_train_batch_end(self, trainer, *_):
        trainer.should_stop |= trainer.global_step == self.step


@pytest.mark.usefixtures("no_figures")
@pytest.mark.parametrize("recipe", RECIPES)
def test_a_resumed_run_ends_where_an_unbroken_one_does(recipe):
    unbroken = fit(recipe)
    # Where members finish at different steps, this is after the first has.
    step = min(members_of(unbroken.folder)["steps"].min() + 1, unbroken.summary["steps"] - 30)
    broken = fit(recipe, callbacks=[StopAt(step)])
    assert broken.summary["steps"] == step
    for _ in ("to the end", "with nothing left to do"):
        assert vcc.fit(ckpt_path=broken.folder).summary == unbroken.summary
    assert (broken.folder / "members.csv").read_bytes() == (unbroken.folder / "members.csv").read_bytes()


@pytest.mark.usefixtures("no_figures")
def test_a_finished_member_stays_so_when_a_longer_run_goes_back_to_pretraining():
    first = members_of(fit("joint", {"recipe": "paper"}, max_steps=400).folder)["steps"].min()
    broken = fit("joint", {"recipe": "paper"}, max_steps=400, callbacks=[StopAt(first + 1)])
    done = members_of(broken.folder).query("converged")
    vcc.fit(ckpt_path=broken.folder, trainer={"max_steps": 20_000, "callbacks": [StopAt(first + 10)]})
    assert 0 < len(done) < 10
    pd.testing.assert_frame_equal(members_of(broken.folder).loc[done.index], done)


def test_a_resume_refuses_another_lexicon(vcc_command):
    Path("words.csv").write_text("word,x,y\na,1,2\nb,3,1\n")
    folder = vcc_command("fit --config discrete --data.path words.csv --trainer.max_steps 3").folder
    for rows, cause in (("a,1,2\nb,3,2", "does not hold the rows"), ("b,1,2\na,3,1", "does not have the labels")):
        Path("words.csv").write_text(f"word,x,y\n{rows}\n")
        assert cause in vcc_command(f"fit --ckpt_path {folder} --trainer.max_steps 9").err


def test_the_noise_has_the_stated_size_and_spares_the_zeros():
    given = torch.tensor(random_game(0, 6, 4, 0.4)[0])
    for source in (given, 1e307 * given / given.max(), 5):
        plain, perturbed = (Member(3, scale).lexicon(0, source) for scale in (0.0, 0.06))
        plain = plain / plain.max()
        assert l1(perturbed, plain / plain.sum()) == pytest.approx(0.06) and ((perturbed == 0) == (plain == 0)).all()
    logs = Member(0).lexicon(0, 200).log()
    assert (logs.mean(), logs.std()) == pytest.approx((0, 1), abs=0.02)


def test_repeats_and_seeds_share_nothing_and_only_one_pairing_shares_weights():
    members = MemberGrid(2, [0.1, 0.2], both_pairings=True)
    seeds = [member.weight_seed(seed) for seed in (0, 1) for member in members]
    assert len(members) == 10 and len(set(seeds)) == 2 * 2 * 3 and len(set(seeds[:3])) == 1
    assert len({float(Member(repeat).lexicon(seed, 2).sum()) for seed in (0, 1) for repeat in (0, 1)}) == 4


@pytest.mark.slow
def test_the_perturbation_preset_matches_the_solver_and_scipy(vcc_command):
    outcome = vcc_command("fit --config perturbation --data.size 10")
    summary, members = outcome.summary, members_of(outcome.folder)
    scales = np.array([0.02, 0.04, 0.06, 0.08, 0.1])
    lexicons = torch.stack(
        [Member(repeat, float(scale)).lexicon(0, 10) for repeat in range(20) for scale in (0, *scales)]
    )
    plans = vcc.solve(lexicons.numpy()).teacher_plan.reshape(20, 6, 10, 10)
    distances = np.abs(plans[:, 1:] - plans[:, :1]).sum((2, 3))
    line = linregress(np.tile(scales, 20), distances.ravel())
    expected = {
        "slope": line.slope,
        "intercept": line.intercept,
        "r_squared": line.rvalue**2,
        "mean": distances.mean(0),
        "std": distances.std(0, ddof=1),
    }
    table = pd.read_csv(outcome.folder / "perturbation.csv")
    events = EventAccumulator(str(outcome.folder)).Reload()
    for series in ("fresh_weights", "exact"):
        for name, value in expected.items():
            assert summary["perturbation"][series][name] == pytest.approx(value, abs=1e-9)
            assert table.loc[table["series"] == series, name].to_numpy() == pytest.approx(value, abs=1e-9)
        assert events.Scalars(f"perturbation/slope/{series}")[-1].value == pytest.approx(line.slope)
        assert events.Scalars(f"perturbation/std_at_0.1/{series}")[-1].value == pytest.approx(expected["std"][-1])
    assert 0.8 < line.slope < 1.2 and expected["std"][-1] > expected["std"][0]
    assert len(members) == 120 and summary["loss"] == pytest.approx(members["loss"].mean())
    assert l1(plans_of(outcome.folder)[0], plans[0, 0]) < 1e-10
    for tag in ("train/l1_to_exact", "train/plan_gap"):
        curve = [event.value for event in events.Scalars(tag)]
        assert len(curve) > 5 and curve[0] > 1e-3 and curve[-1] < 1e-10
    assert set(events.Tags()["images"]) == {"plans", "perturbation"}


def test_joint_minimisation_reports_both_pairings():
    run = vcc.fit(
        "perturbation", model={"minimisation": "joint"}, data={**GRID, "size": 8}, trainer={"precision": "32-true"}
    )
    members, trends = members_of(run.folder), run.summary["perturbation"]
    assert len(members) == 10 and (members["cc"] < 1e-6).all() and members["converged"].all()
    assert trends["same_weights"]["slope"] > 0.1
    assert trends["fresh_weights"]["mean"][0] > 1.5 * trends["same_weights"]["mean"][0]


def test_what_one_repeat_and_one_scale_leave_open_is_null():
    run = vcc.fit("discrete", data={"size": 3, "noise_scales": [0.1]})
    trend = json.loads((run.folder / "summary.json").read_text())["perturbation"]["fresh_weights"]
    assert (trend["std"], trend["slope"], trend["r_squared"]) == ([None], None, None) and trend["mean"][0] > 0


@pytest.mark.usefixtures("no_figures")
def test_mixed_precision_trains_and_is_scored_in_full():
    trainer = {"precision": "bf16-mixed"}
    assert vcc.fit("discrete", data={"size": 4}, trainer=trainer).summary["l1_to_exact"] < 1e-5
    joint = vcc.fit("discrete", data={"size": 4}, model={"minimisation": "joint"}, trainer=trainer | {"max_steps": 150})
    assert joint.summary["cc"] < 1e-3 and joint.summary["converged"] == (joint.summary["cc"] < 1e-6)


def test_a_member_that_turns_nan_stops_the_run(vcc_command):
    outcome = vcc_command("fit --config paper/discrete --data.size 3 --model.learner_learning_rate 1e30")
    assert outcome.status == 1 and "NaN or infinite" in outcome.err
    assert not (outcome.folder / "summary.json").exists()
