"""Several processes give the answer of one."""

import atexit
import json
import sys
from multiprocessing.util import Finalize
from pathlib import Path

import pandas as pd
import pytest
import stock_ddp
import torch
from helpers import (
    SMALL,
    SMALL_FLAGS,
    STORED,
    SUPPORT,
    checkpoint_of,
    curve,
    largest_difference,
    members_of,
    normal,
    signal_at,
    summary_of,
)
from lightning.pytorch import Callback
from parts import IGNORED
from processes import ON_LOOPBACK_CPU, Forked, finished, free_port, on_two_nodes, started

import vcc_lightning as vcc
from vcc_lightning._utils.distributed import Ranks

EXACT = "--trainer.precision 64-true --trainer.accelerator cpu"
SIXTY_STEPS = f"{EXACT} --trainer.max_steps 60 --trainer.val_check_interval 30 --model.delta 2"
POINTS = f"fit --config points --data.path c.csv --data.holdout 0.103 --data.batch_size 50 {SMALL_FLAGS} {SIXTY_STEPS}"
FAST = f"{POINTS} --model.covariance full --model.vocabulary_size 2"
PAPER = f"{POINTS} --model.recipe paper --model.learn_data_prior true --trainer.gradient_clip_val 0.1"
IN_FULL = {
    "gaussian5": f"fit --config gaussian5 --data.batch_size 601 {SIXTY_STEPS}",
    "paper's gaussian5": f"fit --config paper/gaussian5 --data.batch_size 601 {SIXTY_STEPS}",
}
NARROW = "--model.teacher.width 32 --model.learner.width 32"
STUDY = f"fit --config perturbation --data.size 4 --data.repeats 3 --data.noise_scales [0.05,0.1] {NARROW} {EXACT}"
FAST_RATES = "--model.teacher_learning_rate 3e-3 --model.learner_learning_rate 3e-3"
ENSEMBLES = {"joint": f"{STUDY} --model.minimisation joint {FAST_RATES}"}
BY_GRADIENTS = f"{STUDY} --model.recipe paper --model.rounds 2 --trainer.max_steps 60"
STUDIES_IN_FULL = {
    "least squares": f"{STUDY} --model.epsilon 0.9 --model.delta 0.5 --model.rounds 30",
    "the paper's recipe": BY_GRADIENTS,
    "the preset": f"fit --config perturbation {EXACT}",
    "the preset, joint": f"fit --config perturbation --model.minimisation joint {EXACT}",
}


def cases(quick, slow):
    marked = (pytest.param(line, id=name, marks=pytest.mark.slow) for name, line in slow.items())
    return [*(pytest.param(line, id=name) for name, line in quick.items()), *marked]


def run(line, size, name=None, prepare=None):
    name = name or f"on{size}"
    Forked(f"{line} --name {name}", size, prepare).succeed()
    (folder,) = Path("logs", name).iterdir()
    return folder


def scores(output):
    return output.split("In nats, ")[1]


@pytest.fixture(autouse=True)
def cloud(empty_working_directory):
    """One cluster, so that the teacher is unsure and δ has a hold on it."""
    frame = pd.DataFrame(normal(300, 2).numpy(), columns=["x", "y"])
    frame.to_csv("c.csv", index=False)
    return frame


def keep_own_marginal():
    all_reduce_mean = Ranks.all_reduce_mean
    # Of all that is pooled, only the marginals are vectors.
    Ranks.all_reduce_mean = lambda ranks, count, *means: tuple(
        own if own.ndim else whole for own, whole in zip(means, all_reduce_mean(ranks, count, *means), strict=True)
    )


@pytest.mark.parametrize("line", cases({"points": FAST}, IN_FULL))
def test_one_two_and_three_processes_agree_unless_each_keeps_its_own_marginal(line):
    alone, *shared = (run(line, size) for size in (1, 2, 3))
    wrong = run(line, 2, "wrong", keep_own_marginal)
    differences = [largest_difference(alone, folder) for folder in (*shared, wrong)]
    print("two, three, and two with their own marginals:", *(f"{difference:.1e}" for difference in differences))
    assert max(differences[:2]) < 1e-9 and differences[2] > 1e-6
    for folder in shared:
        assert len(list(folder.iterdir())) == len(list(alone.iterdir()))
        for tag in ("train/loss", "val/loss", "val/marginal_kl"):
            assert curve(folder, tag) == pytest.approx(curve(alone, tag), rel=1e-6)


def test_a_population_on_two_processes_is_that_of_one():
    population = "--model.population.teachers 2 --model.population.learners 3 --model.population.replace_every 25"
    line = f"{POINTS} --model.message_length 2 --model.estimator sample {population}"
    alone, shared = run(line, 1), run(line, 2)
    assert largest_difference(alone, shared) < 1e-9
    pd.testing.assert_frame_equal(*(pd.read_csv(folder / "pairs.csv") for folder in (alone, shared)))


@pytest.mark.parametrize("line", cases(ENSEMBLES, STUDIES_IN_FULL))
@pytest.mark.slow
def test_an_ensemble_is_split_and_resumes_on_another_number_of_devices(line):
    alone, shared = run(line, 1), run(line, 2)
    stop = int(min(members_of(alone)["steps"].min() + 1, summary_of(alone)["steps"] - 20))
    assert Forked(f"{line} --name moved {signal_at(stop, rank=1)}", 2).wait().statuses == [1, 1]
    moved = Path("logs/moved/version_0")
    assert len(checkpoint_of(moved)["state_dict"]["phases.stopped_at"]) == len(members_of(alone))
    assert f"Resuming from step {stop}" in Forked(f"fit --ckpt_path {moved}", 3).succeed()

    for folder in (shared, moved):
        print(f"{(members_of(folder)['distance'] - members_of(alone)['distance']).abs().max():.1e}")
        pd.testing.assert_frame_equal(members_of(folder), members_of(alone), rtol=0, atol=1e-9)
    for tag in ("train/loss", "train/unfinished_members", "val/loss", "perturbation/slope/fresh_weights"):
        assert curve(shared, tag) == pytest.approx(curve(alone, tag), abs=1e-6)


def test_least_squares_is_used_by_all_ranks_or_by_none():
    # At this width some members' hidden units tell the hypotheses apart, and others' do not.
    line = f"fit --config discrete --data.size 4 --data.repeats 2 --model.teacher.width 5 {EXACT}"
    line += " --model.minimisation joint --trainer.max_steps 30"
    apart = [summary_of(run(f"{line} --model.member {member}", 1, f"m{member}")) for member in (0, 1)]
    assert apart[0]["solved_by_least_squares"] != apart[1]["solved_by_least_squares"]
    assert largest_difference(run(line, 1), run(line, 2)) < 1e-9


def test_fewer_members_than_ranks_give_the_same_answer():
    line = f"fit --config discrete --data.size 4 {NARROW} {EXACT}"
    assert largest_difference(run(line, 1), run(line, 2)) == 0


def list_threads_at_exit():
    def report():
        atexit._run_exitfuncs()
        print("threads:", *(name.read_text() for name in Path("/proc/self/task").glob("*/comm")))

    Finalize(None, report, exitpriority=0)


@pytest.mark.skipif(sys.platform != "linux", reason="reads Linux's list of threads")
def test_no_thread_of_gloos_is_left_to_abort_the_exit():
    job = Forked(f"{PAPER} {signal_at(2)}", 2, list_threads_at_exit).wait()
    assert all("gloo" not in output.split("threads:")[1] for output in job.outputs)


@pytest.mark.parametrize("rows", [2, 7])
def test_scores_and_predictions_neither_repeat_nor_drop_a_row(cloud, vcc_command, rows):
    cloud[:rows].to_csv("few.csv", index=False)
    flags = f"--ckpt_path {STORED}/format_1 --data.path few.csv --data.columns [x,y] --trainer.accelerator cpu"
    command = "validate" if rows == 2 else "test"
    assert scores(Forked(f"{command} {flags}", 3).succeed()) == scores(vcc_command(f"{command} {flags}").out)
    Forked(f"predict {flags} --out shared.csv", 3).succeed()
    vcc_command(f"predict {flags} --out alone.csv")
    assert pd.read_csv("shared.csv")["row"].tolist() == list(range(rows))
    pd.testing.assert_frame_equal(pd.read_csv("shared.csv"), pd.read_csv("alone.csv"), atol=1e-6)


def test_an_ensembles_checkpoint_is_scored_whole_on_each_rank(vcc_command):
    line = f"validate --ckpt_path {STORED}/format_1_lexicon --trainer.accelerator cpu"
    assert scores(Forked(line, 2).succeed()) == scores(vcc_command(line).out)


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("--seed_everything {rank}", "the processes differ in seed_everything: rank 0 has 0, rank 1 1"),
        ("--data.path c{rank}.csv", "the processes differ in the table's checksum"),
        ("--trainer.devices 3", "does not match the world size (2)"),
    ],
)
def test_ranks_that_disagree_are_refused(cloud, flags, cause):
    for rank in (0, 1):
        cloud[rank:].to_csv(f"c{rank}.csv", index=False)
    job = Forked(f"{POINTS} {flags}", 2).wait()
    assert job.statuses == [2, 2] and all(cause in output for output in job.outputs)
    assert not Path("logs").exists()


def test_a_lost_rank_ends_the_others():
    job = Forked(f"{POINTS} {signal_at(20, 'SIGKILL', rank=1)}", 2).wait()
    assert job.statuses == [1, -9] and "lost contact with another process" in job.outputs[0]
    assert "Traceback" not in job.outputs[0]


def test_nan_on_one_rank_ends_all():
    job = Forked(f"{BY_GRADIENTS} --trainer.callbacks own_classes.RuinLastRank", 2).wait()
    assert job.statuses == [1, 1] and all("NaN or infinite" in output for output in job.outputs)
    assert checkpoint_of("logs/perturbation/version_0")["global_step"] == 0


def test_lightnings_own_checkpoints_hold_all_members():
    callback = '{"class_path": "ModelCheckpoint", "init_args": {"monitor": "val/loss", "filename": "best"}}'
    folder = run(f"{BY_GRADIENTS} --trainer.val_check_interval 60 --trainer.callbacks '[{callback}]'", 2)
    best = torch.load(folder / "checkpoints/best.ckpt", weights_only=True)["state_dict"]
    for name, value in checkpoint_of(folder)["state_dict"].items():
        assert not torch.is_tensor(value) or torch.equal(value, best[name])


@pytest.mark.slow
def test_mixed_precision_trains_on_two_processes():
    summary = summary_of(run(f"{FAST} --trainer.precision bf16-mixed --trainer.max_steps 100", 2))
    assert summary["loss"] - summary["best_gaussian_loss"] < 0.1


@pytest.mark.slow
def test_torchrun_on_two_nodes_agrees_with_one_process():
    (first, said), (second, _) = map(finished, on_two_nodes(f"{PAPER} --name nodes"))
    assert (first, second) == (0, 0), said
    (folder,) = Path("logs/nodes").iterdir()
    assert largest_difference(folder, run(PAPER, 1)) < 1e-9


def test_vcc_fit_starts_its_own_processes(cloud, monkeypatch, capsys):
    for name, value in ON_LOOPBACK_CPU.items():
        monkeypatch.setenv(name, value)
    # As in a notebook.
    for module in ("lightning.pytorch.trainer.connectors.accelerator_connector", "vcc_lightning._lightning"):
        monkeypatch.setattr(f"{module}._IS_INTERACTIVE", True)
    model = SMALL | {"delta": 2, "teacher": {"class_path": "own_classes.NearestCentre"}}
    trainer = {"max_steps": 60, "precision": "64-true", "accelerator": "cpu"}
    shared = vcc.fit(table=cloud, model=model, trainer=trainer | {"devices": 2, "strategy": "ddp"})
    assert capsys.readouterr().out.count("Read 300 rows") == 1
    alone = vcc.fit(table=cloud, model=model, trainer=trainer)
    assert [folder.name for folder in (shared.folder, alone.folder)] == ["version_0", "version_1"]
    assert shared.summary["loss"] == pytest.approx(alone.summary["loss"], abs=1e-9)
    torch.testing.assert_close(shared.teach(cloud).probs, alone.teach(cloud).probs, rtol=0, atol=1e-9)


def test_what_other_processes_cannot_be_given_is_refused(cloud):
    with pytest.raises(ValueError, match="cannot take a callback given as an object"):
        vcc.fit(table=cloud, trainer={"devices": 2, "accelerator": "cpu", "callbacks": [Callback()]})
    assert not Path("logs").exists()


@pytest.mark.slow
def test_a_drawn_seed_reaches_the_processes_that_lightning_starts():
    status, output = finished(started(f"vcc_lightning {POINTS} --trainer.devices 3 --seed_everything true"))
    assert status == 0, output
    shared = Path("logs/points/version_0")
    assert largest_difference(shared, run(f"{POINTS} --seed_everything {summary_of(shared)['seed']}", 1)) < 1e-9


@pytest.mark.slow
def test_a_script_under_torchrun_gets_each_of_its_runs_on_every_rank():
    script = """if True:
        import os, torch, vcc_lightning as vcc
        for seed in (0, 1):
            run = vcc.fit("perturbation", data={"size": 3, "repeats": 2}, seed=seed)
            torch.save((run.summary, run.teach([0, 1]).probs), f"{seed}-{os.environ['RANK']}.pt")
    """
    Path("script.py").write_text(script)
    torchrun = f"torch.distributed.run --nproc-per-node 2 --master-addr 127.0.0.1 --master-port {free_port()}"
    status, output = finished(started(f"{torchrun} script.py"))
    assert status == 0, output
    for seed in (0, 1):
        stored = vcc.load(f"logs/perturbation/version_{seed}")
        for summary, probs in (torch.load(f"{seed}-{rank}.pt") for rank in (0, 1)):
            assert summary == stored.summary
            torch.testing.assert_close(probs, stored.teach([0, 1]).probs, rtol=0, atol=1e-12)


@pytest.mark.filterwarnings(IGNORED)
@pytest.mark.slow
@pytest.mark.parametrize("strategy", ["ddp", "ddp_spawn"])
def test_a_stock_trainer_on_two_devices_uses_the_global_marginal(strategy):
    variables = ON_LOOPBACK_CPU | {"PYTHONPATH": str(SUPPORT)}
    process = started(f"stock_ddp 2 {strategy}", variables)
    alone = stock_ddp.found(1, "auto")
    status, output = finished(process)
    assert status == 0, output
    for name, value in torch.load("found.pt").items():
        print(f"{name}: {torch.as_tensor(value - alone[name]).abs().max():.1e}")
        # Lightning keeps what is logged in float32.
        torch.testing.assert_close(value, alone[name], rtol=0, atol=1e-6 if "val" in name or "held" in name else 1e-9)
    assert strategy == "ddp_spawn" or "ddp would overwrite each device's members" in output


def print_side_groups():
    new_group = torch.distributed.new_group
    torch.distributed.new_group = lambda **settings: print(settings["timeout"]) or new_group(**settings)


def test_the_side_group_has_the_users_timeout():
    # Under any other name than gloo's own, the backend needs a side group, as NCCL does.
    strategy = {"class_path": "DDPStrategy", "init_args": {"process_group_backend": "cpu:gloo", "timeout": "2:03:04"}}
    job = Forked(f"{PAPER} --trainer.max_steps 2 --trainer.strategy '{json.dumps(strategy)}'", 2, print_side_groups)
    assert job.wait().statuses == [0, 0] and all("2:03:04" in output for output in job.outputs)
