"""Runs that earlier releases wrote open, give the answers that they gave then, and resume to as good an end."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from helpers import STORED
from stored.write_runs import answers

import vcc_lightning as vcc

RUNS = sorted(path.parent.relative_to(STORED).as_posix() for path in STORED.glob("runs_*/*/expected.json"))
pytestmark = [pytest.mark.usefixtures("no_figures"), pytest.mark.parametrize("name", RUNS)]


def expected(name):
    return json.loads((STORED / name / "expected.json").read_text())


def is_lexicon(name):
    return "members" in expected(name)["summary"]


def assert_answers(agents, name, when):
    # The one run in float32 may round differently on another processor.
    tolerance = 1e-5 if name.endswith("/mixture") else 1e-8
    for question, answer in answers(agents, Path(name).name).items():
        np.testing.assert_allclose(answer, expected(name)[when][question], rtol=0, atol=tolerance)


def test_it_opens_and_gives_the_same_answers(name):
    run = vcc.load(STORED / name)
    assert_answers(run, name, "as_stored")
    assert run.summary == (expected(name)["summary"] if (STORED / name / "summary.json").exists() else None)


def test_lightning_loads_it(name):
    module_class = vcc.LexiconModule if is_lexicon(name) else vcc.CommunicationModule
    module = module_class.load_from_checkpoint(STORED / name / "checkpoints/last.ckpt", weights_only=True)
    assert_answers(module, name, "as_stored")
    assert module.hparams.epsilon == module.epsilon


def test_it_resumes_to_as_low_a_loss_as_that_release_did(name):
    run, summary = vcc.fit(ckpt_path=Path(shutil.copytree(STORED / name, "run"))), expected(name)["summary"]
    assert run.summary.keys() >= summary.keys()
    if is_lexicon(name) and summary["converged"]:
        # Such a run stops once only rounding moves its plan, so its last step depends on the processor.
        assert run.summary["converged"] and run.summary["l1_to_exact"] < 1e-12
    else:
        assert run.summary["steps"] == summary["steps"]
    assert run.summary.get("scored_points") == summary.get("scored_points")
    # Schedules and draws may change between releases.
    assert run.summary["loss"] == pytest.approx(summary["loss"], abs=0.1)
