"""Writes small runs, and what the installed release answers for them, into a folder.

    PYTHONPATH=RELEASE:tests/support python tests/stored/write_runs.py FOLDER [RUN...]

Commit 2ac7695 wrote `runs_1/` so, with checkpoints in format 1, and 68f6381 wrote `runs_2/` in format 2.
`runs_3/` is in format 3, as fe4eec8 wrote it.
Never rewrite a run: give a new format a new folder.
"""

import json
import shutil
import signal
import sys
import tempfile
from contextlib import chdir, suppress
from pathlib import Path

import numpy as np
import pandas as pd
from lightning.pytorch import Callback

import vcc_lightning as vcc

NARROW = {"teacher": {"depth": 2, "width": 12}, "learner": {"depth": 2, "width": 12}}
DOUBLE = {"max_steps": 60, "precision": "64-true"}
# In format 1's release a logged step drew dropout's numbers twice, which later ones do not repeat.
UNLOGGED = DOUBLE | {"log_every_n_steps": 100}
POINTS = pd.DataFrame(np.random.default_rng(0).normal(size=(60, 2)) + 4 * (np.arange(60) % 2)[:, None]).round(3)
WORDS = pd.DataFrame([[1, 2, 0], [2, 1, 1], [0, 3, 1], [1, 1, 4]], list("abcd"), list("xyz"))
# Later releases read these two differently, unless a stored run was trained on them.
NUMBERED, WITH_TOTALS = POINTS.assign(id=range(1, 61)), WORDS.assign(All=WORDS.sum(axis=1))
STUDY = {"size": 3, "repeats": 2, "noise_scales": [0.05, 0.1]}
OWN = {"vocabulary_size": 3, "teacher": "own_classes.NoisyTeacher", "learner": "own_classes.LaplaceLearner"}
OWN_ON_A_LEXICON = {"teacher": "own_classes.NearestCentre", "learner": "own_classes.TableLearner", "rounds": 2}
PAPER = NARROW | {"recipe": "paper", "rounds": 2}
WIDE = (np.random.default_rng(0).normal(size=(60, 16)) + 3 * (np.arange(60) % 2)[:, None]).round(3)
PICTURES = np.random.default_rng(0).random((40, 1, 5, 5)).round(2)
CONVOLUTIONS = {
    role: {"class_path": f"vcc_lightning.Conv{role.title()}", "init_args": {"channels": 2, "width": 6}}
    for role in ("teacher", "learner")
}
RECURRENT = {
    role: {"class_path": f"vcc_lightning.GRU{role.title()}", "init_args": {"width": 6}}
    for role in ("teacher", "learner")
}
SMALL_BATCH = {"data": {"batch_size": 32}, "trainer": DOUBLE}
# The step at which each is stopped, its preset and its settings.
RUNS = {
    "mixture": (None, "gaussian3", {"model": NARROW | {"epsilon": 0.8}, "trainer": {"max_steps": 60}}),
    "mixture_imitating": (7, "gaussian3", {"model": NARROW | {"delta": 2}, "trainer": DOUBLE}),
    "mixture_paper": (25, "paper/gaussian3", {"model": NARROW | {"learn_data_prior": True}, "trainer": DOUBLE}),
    "points": (
        30,
        "points",
        {"table": POINTS, "model": NARROW | {"vocabulary_size": 2, "covariance": "full"}, "trainer": DOUBLE},
    ),
    "points_numbered": (30, "points", {"table": NUMBERED, "model": NARROW | {"vocabulary_size": 2}, "trainer": DOUBLE}),
    "lexicon_with_totals": (28, "discrete", {"table": WITH_TOTALS, "model": PAPER, "trainer": DOUBLE}),
    "own_agents": (30, "gaussian3", {"model": OWN, "data": {"marginal": "own_classes.Square"}, "trainer": UNLOGGED}),
    "lexicon": (None, "discrete", {"table": WORDS, "model": NARROW | {"hypothesis_prior": {"x": 2, "y": 1, "z": 1}}}),
    "lexicon_least_squares": (6, "discrete", {"table": WORDS, "model": NARROW | {"epsilon": 0.8, "delta": 0.5}}),
    "lexicon_paper": (28, "discrete", {"table": WORDS, "model": PAPER, "trainer": DOUBLE}),
    "lexicon_own_agents": (28, "discrete", {"data": {"size": 3}, "model": OWN_ON_A_LEXICON, "trainer": DOUBLE}),
    "ensemble": (None, "perturbation", {"data": STUDY, "model": NARROW}),
    "ensemble_joint": (
        20,
        "perturbation",
        {"data": STUDY, "model": NARROW | {"minimisation": "joint"}, "trainer": DOUBLE},
    ),
}
# Each kind of datum that 68f6381 had is stored twice: finished, and stopped halfway.
KINDS = {
    "vectors": ("points", {"table": POINTS, "model": NARROW | {"data_dimension": 1, "delta": 2}}),
    "images": ("digits", {"table": PICTURES, "model": CONVOLUTIONS | {"data_dimension": 2}}),
    "classes": ("attributes", {"model": NARROW | {"message_length": 1, "delta": 2}}),
    "messages_summed": ("attributes", {"model": NARROW | {"delta": 2}}),
    "messages_drawn": ("attributes", {"model": NARROW | {"message_length": 7}}),
    "messages_drawn_delta": ("attributes", {"model": RECURRENT | {"estimator": "sample", "delta": 2}}),
    "skip_connection": ("points", {"table": WIDE, "model": NARROW | {"vocabulary_size": 2}}),
}
# These came with format 3.
for kind, options in {
    "messages_ordered": {"ordered": True},
    "messages_ending": {"end_probability": 0.2, "estimator": "sample"},
    "messages_noisy": {"noise": 0.1, "estimator": "gumbel"},
}.items():
    channel = {"class_path": "vcc_lightning.Messages", "init_args": {"vocabulary_size": 4, "length": 3} | options}
    KINDS[kind] = "attributes", {"model": NARROW | {"channel": channel}}
KINDS["game"] = "points", {"table": POINTS, "model": NARROW | {"likelihood": "contrastive", "candidates": 4}}
KINDS["points_seeded"] = "points", {"table": POINTS, "model": NARROW | {"vocabulary_size": 2}, "seed": 3}
KINDS["game_on_text"] = (
    "attributes",
    {"model": NARROW | {"likelihood": "contrastive", "candidates": 4, "standardise": False}},
)
for kind, (kind_preset, kind_settings) in KINDS.items():
    RUNS[kind] = None, kind_preset, kind_settings | SMALL_BATCH
    RUNS[f"{kind}_stopped"] = 30, kind_preset, kind_settings | SMALL_BATCH


class StopAt(Callback):
    def __init__(self, step):
        self.step = step

    def on_train_batch_start(self, trainer, *_):
        if trainer.global_step + 1 == self.step:
            signal.raise_signal(signal.SIGTERM)


def answers(run, name):
    kind = name.removesuffix("_stopped")
    if kind in KINDS:
        is_table = "table" in KINDS[kind][1]
        choice = run.teach(np.array(KINDS[kind][1]["table"])[:2] if is_table else [["red", "star", "tiny"]])
        candidates = {"game": POINTS[:4], "game_on_text": [["red", "star", "tiny"], ["blue", "star", "huge"]]}
        belief = run.infer(choice.mode, candidates.get(kind))
        return {"teach": choice.log_prob(choice.mode).tolist(), "infer": belief.entropy().tolist()}
    if RUNS[name][1] in ("discrete", "perturbation"):
        return {"teach": run.teach([0, 1, 2]).probs.tolist(), "infer": run.infer([0, 1]).probs.tolist()}
    belief = run.infer([0, 1])
    rows = np.array([[0.5, 0.25, 10], [2, -1, 20]])[:, : belief.event_shape[0]].tolist()
    choices = run.teach(rows).probs
    return {"teach": choices.tolist(), "infer": belief.log_prob(choices.new_tensor(rows[0])).tolist()}


def write(name, out):
    stop, preset, settings = RUNS[name]
    unbroken = vcc.fit(preset, **settings)
    with suppress(RuntimeError):
        vcc.fit(preset, **settings | {"trainer": settings.get("trainer", {}) | {"callbacks": StopAt(stop)}})
    folder = unbroken.folder.with_name("version_1")
    shutil.copytree(folder, out / name, ignore=shutil.ignore_patterns("events.*", "*.png", "exact_*"))
    expected = {
        "as_stored": answers(vcc.load(folder), name),
        "at_the_end": answers(unbroken, name),
        "summary": unbroken.summary,
    }
    (out / name / "expected.json").write_text(json.dumps(expected) + "\n")


if __name__ == "__main__":
    target = Path(sys.argv[1]).resolve()
    for run_name in sys.argv[2:] or RUNS:
        with tempfile.TemporaryDirectory() as scratch, chdir(scratch):
            write(run_name, target)
