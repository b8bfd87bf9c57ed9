"""One pair of networks on a lexicon, against POT, the formulas as written, and the exact solver."""

import io
import json
import shutil
from pathlib import Path

import numpy as np
import ot
import pandas as pd
import pytest
import torch
from helpers import STORED, l1, plain_alternation, plans_of, random_game
from lightning.pytorch import Callback
from own_classes import NearestCentre, TableLearner
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import vcc_lightning as vcc
from vcc_lightning.datamodules.lexicon import Member
from vcc_lightning.recipes.phases import PhaseSchedule
from vcc_lightning.runs.configs import read_config

UNLOGGED = {"logger": False}


def widths(teacher, learner):
    return {"teacher": {"width": teacher}, "learner": {"width": learner}}


def said(run):
    return " ".join(run.summary["notes"])


def sinkhorn(lexicon):
    uniform = np.full(len(lexicon), 1 / len(lexicon))
    return ot.sinkhorn(uniform, uniform, -np.log(lexicon), 1.0, stopThr=1e-16, numItermax=10_000, warn=False)


@pytest.mark.parametrize("size", [5, 80])
def test_the_preset_reaches_sinkhorns_plan(vcc_command, size):
    outcome = vcc_command(f"fit --config discrete --data.size {size}")
    exact = sinkhorn(Member(0).lexicon(0, size).numpy())
    assert all(l1(plan, exact) < 1e-10 for plan in plans_of(outcome.folder))
    assert outcome.summary["l1_to_exact"] < 1e-10 and outcome.summary["converged"] is True


@pytest.mark.parametrize(("epsilon", "delta"), [(1, 0), (0.7, 0.5), (1.5, 2), (0, 0)])
@pytest.mark.parametrize("zeros", [0.5, 0.8])
@pytest.mark.usefixtures("no_figures")
def test_a_lexicon_with_zeros_and_uneven_priors_reaches_the_exact_plan(epsilon, delta, zeros):
    lexicon, priors = random_game(1, 30, 12, zeros)
    settings = {"epsilon": epsilon, "delta": delta, **priors}
    run = vcc.fit("discrete", table=lexicon, model=settings, trainer=UNLOGGED)
    exact = vcc.solve(lexicon, **settings)
    for plan, wanted in zip(plans_of(run.folder), (exact.teacher_plan, exact.learner_plan), strict=True):
        assert l1(plan, wanted) < 1e-6 and not plan[lexicon == 0].any()
    for name in ("loss", "cc", "distortion", "rate", "mutual_information", "marginal_kl", "plan_gap", "success"):
        assert run.summary[name] == pytest.approx(getattr(exact, name), abs=1e-6)


def test_a_sparse_lexicon_reaches_the_exact_plan():
    lexicon, priors = random_game(0, 70, 50, 0.97)
    run = vcc.fit("discrete", table=lexicon, model={"epsilon": 0.5, **priors}, trainer=UNLOGGED)
    assert l1(plans_of(run.folder)[0], vcc.solve(lexicon, epsilon=0.5, **priors).teacher_plan) < 1e-6


@pytest.mark.parametrize("pretrain", [True, False])
@pytest.mark.usefixtures("no_figures")
def test_the_networks_follow_the_rounds_and_do_not_jump_to_the_limit(pretrain):
    lexicon, priors = random_game(2, 6, 4, 0.3)
    settings = {"epsilon": 0.8, "delta": 0.5, **priors}
    run = vcc.fit("discrete", table=lexicon, model={"rounds": 2, "pretrain": pretrain, **settings}, trainer=UNLOGGED)
    for plan, wanted in zip(plans_of(run.folder), plain_alternation(lexicon, 2, **settings), strict=True):
        assert l1(plan, wanted) < 1e-10
    assert (run.summary["rounds"], run.summary["steps"], run.summary["converged"]) == (2, 4 + pretrain, False)
    assert run.summary["l1_to_exact"] > 0.1 and "NOT converged after 2 rounds" in said(run)


@pytest.mark.usefixtures("no_figures")
def test_the_plans_are_the_forward_passes_of_the_saved_networks():
    lexicon, priors = random_game(3, 7, 5)
    run = vcc.fit("discrete", table=lexicon, model={"rounds": 1, **priors}, trainer=UNLOGGED)
    saved = torch.load(run.folder / "checkpoints/last.ckpt", weights_only=True)["state_dict"]
    teacher, learner = vcc.MLPTeacher(5, 7).double(), vcc.CategoricalLearner(7, 5).double()
    for role, agent in (("teacher", teacher), ("learner", learner)):
        agent.load_state_dict({key: saved[f"ensemble.{role}.{key.replace('.', '/')}"][0] for key in agent.state_dict()})
    with torch.no_grad():
        choices, beliefs = teacher(torch.eye(5).double()).probs.numpy(), learner(torch.arange(7)).probs.numpy()
    teacher_plan, learner_plan = plans_of(run.folder)
    assert l1(teacher_plan, choices.T * priors["hypothesis_prior"]) < 1e-13
    assert l1(learner_plan, beliefs * priors["data_prior"][:, None]) < 1e-13


@pytest.mark.parametrize("model", [widths(20, 20), {"teacher": {"depth": 1}, "learner": {"depth": 6}}])
@pytest.mark.usefixtures("no_figures")
def test_least_squares_serves_any_depth_down_to_the_lexicons_own_width(model):
    summary = vcc.fit("discrete", model=model, trainer=UNLOGGED).summary
    assert summary["solved_by_least_squares"] == ["teacher", "learner"] and summary["l1_to_exact"] < 1e-10


@pytest.mark.usefixtures("no_figures")
def test_single_precision_stops_at_its_own_rounding():
    summary = vcc.fit("discrete", trainer={"precision": "32-true"}).summary
    assert summary["converged"] and 1e-10 < summary["l1_to_exact"] < 1e-5


@pytest.mark.usefixtures("no_figures")
def test_gradient_steps_take_over_for_a_narrow_network():
    # A lexicon of two columns has a learner with one free logit for each datum, which 8 units can hold.
    lexicon, _ = random_game(4, 12, 2)
    run = vcc.fit("discrete", table=lexicon, model={"rounds": 8, **widths(8, 8)}, trainer={"max_steps": 1200})
    assert run.summary["solved_by_least_squares"] == ["teacher"] and run.summary["steps"] <= 1200
    assert "Gradient steps took over for the learner, over 8 rounds" in said(run)
    assert l1(plans_of(run.folder)[0], vcc.solve(lexicon).teacher_plan) < 1e-2


@pytest.mark.parametrize(
    ("model", "advice"),
    [({"rounds": 3, **widths(2, 2)}, "too small"), ({"rounds": 1, "recipe": "paper"}, "raise model.rounds")],
)
@pytest.mark.usefixtures("no_figures")
def test_a_run_that_ends_far_away_says_why(model, advice):
    assert advice in said(vcc.fit("discrete", data={"size": 6}, model=model, trainer={"max_steps": 450}))


@pytest.mark.usefixtures("no_figures")
def test_a_users_own_agents_train_in_an_ensemble():
    model = {"teacher": {"class_path": NearestCentre}, "learner": {"class_path": TableLearner}, "rounds": 3}
    model |= {"teacher_learning_rate": 0.05, "learner_learning_rate": 0.1}
    run = vcc.fit("discrete", model=model, data={"size": 3, "repeats": 2}, trainer={"max_steps": 700})
    lexicon, uniform = Member(0).lexicon(0, 3).numpy(), np.full(3, 1 / 3)
    assert l1(plans_of(run.folder)[0], plain_alternation(lexicon, 3, uniform, uniform)[0]) < 0.02
    torch.testing.assert_close(vcc.load(run.folder).infer([0, 1, 2]).probs, run.infer([0, 1, 2]).probs)


@pytest.mark.usefixtures("no_figures")
def test_the_papers_recipe_takes_gradient_steps_with_a_cosine_for_each_phase():
    rates = []

    class Rates(Callback):
        def on_train_batch_start(self, trainer, *_):
            rates.append(trainer.optimizers[0].param_groups[0]["lr"])

    trainer = {"max_steps": 1000, "callbacks": [Rates()]}
    run = vcc.fit("paper/discrete", data={"size": 5}, model={"rounds": 2}, trainer=trainer)
    assert rates == pytest.approx(4 * [1e-5 + 4.9e-4 * (1 + np.cos(np.pi * step / 250)) / 2 for step in range(250)])
    lexicon, uniform = Member(0).lexicon(0, 5).numpy(), np.full(5, 0.2)
    assert run.summary["solved_by_least_squares"] == []
    assert l1(plans_of(run.folder)[0], plain_alternation(lexicon, 2, uniform, uniform)[0]) < 1e-3


@pytest.mark.parametrize("name", ["discrete", "perturbation"])
def test_the_papers_presets_hold_its_settings(name):
    paper, fast = read_config(f"paper/{name}"), read_config(name)
    assert paper.get("data") == fast.get("data") and paper["trainer"]["max_steps"] == 50_000
    assert (paper["model"]["recipe"], paper["model"]["pretrain"]) == ("paper", name == "perturbation")


@pytest.mark.parametrize("solved", [(), ("teacher",), ("learner",)])
@pytest.mark.parametrize("pretrain", [True, False])
@pytest.mark.parametrize("steps", [7, 100, 101])
def test_every_phase_is_played_once_and_in_order(solved, pretrain, steps):
    schedule = PhaseSchedule("alternating", pretrain, solved, 3, steps)
    end = next(step for step in range(1, steps + 1) if schedule.is_over(step))
    phases = list(dict.fromkeys(map(schedule.at, range(end))))
    assert [phase.kind for phase in phases] == ["pretraining"] * pretrain + ["learner", "teacher"] * 3
    assert [phase.start for phase in phases] == [0, *np.cumsum([phase.length for phase in phases])[:-1]]
    assert end > steps - 3


@pytest.mark.usefixtures("no_figures")
def test_joint_minimisation_finds_a_plan_with_both_marginals():
    lexicon, priors = random_game(5, 6, 4, 0.2)
    run = vcc.fit("discrete", table=lexicon, model={"minimisation": "joint", "delta": 1, **priors})
    teacher_plan, learner_plan = plans_of(run.folder)
    used = lexicon > 0
    assert (teacher_plan[used] * np.log(teacher_plan[used] / learner_plan[used])).sum() < 1e-6
    assert not teacher_plan[~used].any() and not learner_plan[~used].any()
    assert run.summary["l1_to_exact"] is None and run.summary["converged"] and run.summary["steps"] < 2000


@pytest.mark.parametrize(
    ("model", "converged", "words"),
    [
        ({}, False, "NOT converged"),
        ({"epsilon": 0.5}, None, "many local minima"),
        ({"pretrain": False}, False, "zeros"),
    ],
)
@pytest.mark.usefixtures("no_figures")
def test_an_unfinished_joint_run_says_so(model, converged, words):
    run = vcc.fit("discrete", model={"minimisation": "joint", **model}, trainer={"max_steps": 5})
    assert run.summary["converged"] is converged and words in said(run)


@pytest.mark.parametrize("recipe", ["fast", "paper"])
def test_a_word_or_a_meaning_without_links_is_left_out_by_name(recipe):
    lexicon = pd.DataFrame([[1, 2, 0], [0, 0, 0], [3, 1, 0]], ["a", "<b>", "c"], ["x", "y", "z"])
    run = vcc.fit("discrete", table=lexicon, model={"recipe": recipe, "rounds": 3}, trainer={"max_steps": 700})
    with pytest.warns(UserWarning, match="left out"):
        assert l1(plans_of(run.folder)[0], vcc.solve(lexicon, rounds=3).teacher_plan) < 1e-2
    assert "Left out the datum '<b>'" in said(run) and "Left out the hypothesis 'z'" in said(run)
    (notes,) = EventAccumulator(str(run.folder)).Reload().Tensors("verdict/notes/text_summary")
    assert b"&lt;b&gt;" in notes.tensor_proto.string_val[0]
    with pytest.raises(ValueError, match="'z' was left out"):
        run.teach(["x", "z"])


@pytest.mark.usefixtures("no_figures")
def test_a_bottleneck_is_a_result_and_a_slow_limit_is_not_passed_off_as_one():
    narrow = vcc.fit("discrete", table=[[1, 2, 1], [0, 0, 1]], trainer=UNLOGGED)
    assert narrow.summary["converged"] and "No plan has both marginals" in said(narrow)
    assert narrow.summary["plan_gap"] == pytest.approx(1 / 3)
    slow = vcc.fit("discrete", table=[[1, 1], [0, 1]], trainer={"max_steps": 201})
    # Plain scaling leaves 1 / (4 rounds + 4) in the corner, and as much missing below it.
    assert slow.summary["l1_to_exact"] == pytest.approx(2 / 404) and slow.summary["converged"] is False


def test_a_users_file_with_labelled_priors_from_fit_to_predict(vcc_command, monkeypatch):
    rows = [("NO", "007", 2), ("NO", "=1+1", 1), ("1.5", "007", 1), ("1.5", "=1+1", 3), ("a.b", "=1+1", 1)]
    pd.DataFrame(rows, columns=["2020", "meaning", "n"]).to_csv("long.csv", index=False)
    Path("prior.csv").write_text("meaning,weight\n=1+1,3\n007,1\n")
    flags = "--data.long [2020,meaning,n] --model.data_prior NO=1,1.5=2,a.b=1/2 --model.hypothesis_prior prior.csv"
    outcome = vcc_command(f"fit --config discrete --data.path long.csv {flags}")
    exact = vcc.solve([[2, 1], [1, 3], [0, 1]], data_prior=[1, 2, 0.5], hypothesis_prior=[1, 3])
    folder = outcome.folder
    assert l1(plans_of(folder)[0], exact.teacher_plan) < 1e-10
    assert (folder / "teacher_plan.csv").read_text().startswith("datum,007,'=1+1\nNO,")

    Path("prior.csv").unlink()
    Path("elsewhere").mkdir()
    monkeypatch.chdir("elsewhere")
    assert vcc_command(f"fit --config {folder / 'config.yaml'}").summary == json.loads(
        (folder / "summary.json").read_text()
    )

    Path("../long.csv").unlink()
    for command in ("validate", "test"):
        assert f"{exact.loss:.6f}" in vcc_command(f"{command} --ckpt_path {folder}").out
    assert "data.repeats is 2" in vcc_command(f"validate --ckpt_path {folder} --data.repeats 2").err
    assert vcc_command(f"predict --ckpt_path {folder}").status == 0
    predictions = pd.read_csv(folder / "predictions.csv", dtype={"datum": str})
    assert list(predictions) == ["hypothesis", "datum", "q_NO", "q_1.5", "q_a.b"]
    assert predictions["datum"].tolist() == [["NO", "1.5", "a.b"][best] for best in exact.teacher.argmax(0)]
    assert l1(predictions.iloc[:, 2:].T, exact.teacher) < 1e-10

    run = vcc.load(folder)
    assert l1(run.teach(["=1+1", "007"]).probs, exact.teacher.T[::-1]) < 1e-10
    assert (
        l1(run.teach([0, 1]).probs, exact.teacher.T) < 1e-10
        and l1(run.infer([2, 0]).probs, exact.learner[[2, 0]]) < 1e-10
    )
    for asked, cause in ((["hat"], "unknown label 'hat'"), ([2], "run from 0 to 1"), ([0.5], "integer indices")):
        with pytest.raises(ValueError, match=cause):
            run.teach(asked)


@pytest.mark.usefixtures("no_figures")
def test_a_table_from_python_is_saved_and_repeats():
    lexicon = pd.DataFrame([[1, 2], [3, 1], [1, 1]], [10, 20, 30], ["hypothesis", "weight"])
    model = {"data_prior": pd.Series({"weight": 1, "hypothesis": 3})}
    run = vcc.fit("discrete", table=lexicon, model=model, data={"transpose": True}, trainer=UNLOGGED)
    assert l1(plans_of(run.folder)[0], vcc.solve(lexicon.T, data_prior=[3, 1]).teacher_plan) < 1e-10
    assert vcc.fit(run.folder / "config.yaml").summary == run.summary


@pytest.mark.usefixtures("no_figures")
def test_a_configs_labels_stay_text_and_a_later_prior_replaces_an_earlier_one(vcc_command):
    Path("words.csv").write_text("word,1,yes\nNO,1,2\n007,3,1\n")
    Path("mine.yaml").write_text("model:\n  data_prior: {NO: 3, 007: 1}\n  hypothesis_prior: {1: 1e-1, yes: 0.4}\n")
    for flag, data_prior in (("", [3, 1]), ("--model.data_prior [1,2]", [1, 2]), ("--model.data_prior null", None)):
        folder = vcc_command(f"fit --config discrete --config mine.yaml --data.path words.csv {flag}").folder
        exact = vcc.solve([[1, 2], [3, 1]], data_prior=data_prior, hypothesis_prior=[1, 4])
        assert l1(plans_of(folder)[0], exact.teacher_plan) < 1e-10


@pytest.mark.usefixtures("no_figures")
def test_a_limit_that_rounding_decided_is_not_passed_off_as_the_exact_one():
    lexicon = random_game(0, 30, 12, 0.6)[0] > 0
    run = vcc.fit("discrete", table=lexicon, model={"epsilon": 0.5}, trainer=UNLOGGED)
    assert "The lexicon has ties" in said(run)
    assert ("NOT found" in said(run)) == (run.summary["l1_to_exact"] > 1e-3)


def test_a_narrow_encoding_does_not_end_the_command(vcc_command, monkeypatch):
    monkeypatch.setattr("sys.stdout", io.TextIOWrapper(io.BytesIO(), "ascii"))
    assert vcc_command("fit --config discrete --data.size 2").summary["converged"]


def test_a_run_stored_in_format_1_opens_and_resumes():
    folder = Path(shutil.copytree(STORED / "format_1_lexicon", "old"))
    run = vcc.load(folder)
    assert l1(run.teach([0, 1, 2]).probs.T / 3, plans_of(folder)[0]) < 1e-12 and run.summary["converged"] is False
    resumed = vcc.fit(folder / "config.yaml", ckpt_path=folder, trainer={"max_steps": 1000})
    assert resumed.summary["converged"] and resumed.summary["l1_to_exact"] < 1e-10
