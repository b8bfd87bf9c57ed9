import json
from itertools import permutations, product
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from helpers import SMALL, STORED, normal

import vcc_lightning as vcc
from vcc_lightning.channels.estimates import LogProbs
from vcc_lightning.evaluation.crossplay import CrossplayAgents, crossplay_losses
from vcc_lightning.objective import compute_terms

pytestmark = pytest.mark.usefixtures("no_figures")
LEXICON = pd.DataFrame([[1, 2, 0], [3, 1, 1], [0, 1, 4]], ["=a", "b", "c"], ["x", "y", "z"])


def untrained(config, name, **settings):
    model = SMALL | {"recipe": "paper", "vocabulary_size": 1} | settings.pop("model", {})
    return vcc.fit(config, model=model, trainer={"max_steps": 1}, name=name, **settings)


def on_lexicon(table, name, **model):
    model |= {"teacher": {"depth": 1}, "learner": {"depth": 1}}
    return vcc.fit("discrete", table=table, model=model, name=name)


def pairs_in(folder):
    return pd.read_csv(Path(folder) / "crossplay.csv")


@pytest.mark.parametrize("seed", range(5))
def test_every_loss_is_the_objectives_and_no_relabelling_is_better(seed):
    tables = [
        LogProbs(
            (2 * normal(4, 30, seed=seed + 10 * run)).log_softmax(0),
            normal(4, 30, seed=seed + 100 + run),
            normal(4, seed=seed + 200 + run).log_softmax(0),
        )
        for run in range(3)
    ]
    weights, settings = normal(30, seed=seed).softmax(0), [(1.0, 0.0), (0.5, 3.0), (0.0, 0.0)]
    players = [
        CrossplayAgents(lambda at, own=own: LogProbs(own[0][:, at], own[1][:, at], own[2]), *pair)
        for own, pair in zip(tables, settings, strict=True)
    ]
    found = crossplay_losses(players, [(at, weights[at]) for at in torch.arange(30).split(17)])
    for teacher, learner in product(range(3), repeat=2):
        log_teacher, _, log_prior = tables[teacher][:3]
        weighing = dict(zip(("epsilon", "delta"), settings[teacher], strict=True), hypothesis_prior=weights)
        losses = {
            order: compute_terms(
                log_teacher, tables[learner].log_learner[list(order)], log_prior, **weighing
            ).loss.item()
            for order in permutations(range(4))
        }
        assert found.as_they_are[teacher, learner] == pytest.approx(losses[0, 1, 2, 3], abs=1e-12)
        assert found.relabelled[teacher, learner] == pytest.approx(min(losses.values()), abs=1e-12)
        assert tuple(found.relabellings[teacher, learner]) == min(losses, key=losses.get)


@pytest.mark.slow
def test_two_seeds_speak_one_language_up_to_its_labels(vcc_command):
    model = {"covariance": "full", "teacher": {"width": 64}, "learner": {"depth": 1}}
    runs = [vcc.fit("gaussian3", model=model, trainer={"max_steps": 500}, seed=seed) for seed in (0, 1)]
    outcome = vcc_command("crossplay logs/gaussian3/version_0 logs/gaussian3/version_1/checkpoints/last.ckpt")
    pairs = pairs_in("logs/crossplay/version_0")
    before, after = (pairs[name].to_numpy().reshape(2, 2) for name in ("loss", "relabelled_loss"))
    assert before[0, 0] == pytest.approx(runs[0].summary["loss"], abs=1e-6)
    # The second run was scored on other points: three standard errors of the difference.
    assert before[1, 1] == pytest.approx(runs[1].summary["loss"], abs=3 * 0.004 * 2**0.5)
    assert np.abs(after - before.diagonal()[:, None]).max() <= 0.02

    heard = [int(datum) for datum in json.loads(pairs["relabelling"][1]).values()]
    np.testing.assert_allclose(runs[0].infer([0, 1, 2]).mean, runs[1].infer(heard).mean, atol=0.1)
    assert all(f"{loss:.4f}" in outcome.out for loss in (*before.flat, *after.flat))
    assert "every learner understands every teacher" in outcome.out
    assert Path("logs/crossplay/version_0/crossplay.png").read_bytes().startswith(b"\x89PNG")


def test_lexicons_are_matched_by_label_and_zeros_are_infinite(vcc_command):
    first = on_lexicon(LEXICON, "first")
    on_lexicon(LEXICON.iloc[[2, 0, 1], [1, 2, 0]], "shuffled")
    on_lexicon(LEXICON.set_axis(["b", "c", "=a"]), "renamed")
    outcome = vcc_command("crossplay logs/first/version_0 logs/shuffled/version_0 logs/renamed/version_0 --out out")
    pairs, own = pairs_in("out")[:3], first.summary["loss"]
    assert pairs["loss"].tolist() == pytest.approx([own, own, np.inf]) and "zeros rule out" in outcome.out
    assert pairs["relabelled_loss"].tolist() == pytest.approx([own] * 3)
    assert json.loads(pairs["relabelling"][2]) == {"=a": "b", "b": "c", "c": "=a"}

    on_lexicon(LEXICON[:2], "short")
    on_lexicon(LEXICON.rename(columns={"z": "w"}), "other")
    on_lexicon(LEXICON, "uneven", hypothesis_prior=[2, 1, 1])
    causes = {"short": "has 2 data", "other": "only one has 'w', 'z'", "uneven": "hypothesis_prior differs"}
    for name, cause in causes.items():
        refused = vcc_command(f"crossplay logs/first/version_0 logs/{name}/version_0")
        assert refused.status == 2 and cause in refused.err and f"logs/{name}/version_0" in refused.err


def test_tables_are_scored_on_the_rows_that_the_runs_share(vcc_command, clusters):
    clusters.to_csv("c.csv", index=False)
    data = {"path": "c.csv"}
    first = untrained("points", "a", data=data)
    second = untrained("points", "b", data=data, model={"epsilon": 2})
    untrained("points", "c", data=data | {"split_seed": 1})
    outcome = vcc_command("crossplay logs/a/version_0 logs/b/version_0 --out out")
    assert "on 30 held-out rows" in outcome.out and "own ε and δ" in outcome.out
    assert pairs_in("out")["loss"][[0, 3]].tolist() == pytest.approx([run.summary["loss"] for run in (first, second)])
    assert "on 300 rows" in vcc_command("crossplay logs/a/version_0 logs/c/version_0 --out out").out

    clusters[1:].to_csv("c.csv", index=False)
    untrained("points", "d", data=data)
    for other, cause in (("b", "no longer holds the rows that logs/a"), ("d", "differ in the rows of their tables")):
        refused = vcc_command(f"crossplay logs/a/version_0 logs/{other}/version_0")
        assert refused.status == 2 and cause in refused.err


def test_runs_that_cannot_play_are_refused_by_name(vcc_command):
    untrained("gaussian3", "a")
    untrained("gaussian3", "larger", model={"vocabulary_size": 2})
    untrained("gaussian1", "round")
    untrained("gaussian1", "line", data={"marginal": {"init_args": {"means": [[0]], "covariances": [[[1]]]}}})
    causes = {
        "logs/larger/version_0": "different K cannot play: logs/a/version_0 has vocabulary_size 1, and logs/larger",
        "logs/round/version_0": "logs/round/version_0 have no hypotheses in common: they differ in data.marginal.means",
        "logs/line/version_0": "has the coordinates h1, h2, and logs/line/version_0 has the coordinates h1",
        f"{STORED}/format_1_lexicon": "format_1_lexicon has a lexicon's hypotheses",
        "logs/a/version_0/checkpoints/last.ckpt": "is given twice",
        "logs/a": "there is no checkpoint",
        "": "needs two runs",
    }
    for other, cause in causes.items():
        refused = vcc_command(f"crossplay logs/a/version_0 {other}")
        assert refused.status == 2 and cause in refused.err and refused.err.count("\n") == 1
    assert not Path("logs/crossplay").exists()
