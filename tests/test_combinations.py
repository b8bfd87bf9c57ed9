"""Where features meet: every number that a run reports is checked by a judge that has only `teach` and `infer`."""

import random
import re
from functools import partial
from itertools import combinations, product
from pathlib import Path

import judge
import lightning
import numpy as np
import pandas as pd
import pytest
import torch
from helpers import curve
from own_classes import Counts, Erasure, ErasureInForward, Markov
from parts import IGNORED, trainer
from PIL import Image
from torch.utils.data import DataLoader

import vcc_lightning as vcc

pytestmark = [
    pytest.mark.filterwarnings(IGNORED, "ignore::vcc_lightning.errors.ResultWarning"),
    pytest.mark.usefixtures("no_figures"),
]
CHANNELS = {
    "symbols": (partial(vcc.Symbols, 3), judge.symbols(3)),
    "vectors": (partial(vcc.Vectors, 1), None),
    "messages": (partial(vcc.Messages, 3, 2), judge.messages(3, 2)),
    "drawn": (partial(vcc.Messages, 9, 4), judge.messages(9, 4)),
    "ordered": (partial(vcc.Messages, 4, 2, ordered=True), judge.messages(4, 2)),
    "noisy": (partial(vcc.Messages, 3, 2, "sample", noise=0.2), judge.messages(3, 2, noise=0.2)),
    "ending": (partial(vcc.Messages, 3, 3, end_probability=0.3), judge.messages(3, 3, end=0.3)),
    "weights": (partial(vcc.Messages, 3, 2, "sample", prior=[1, 2, 5]), judge.messages(3, 2, table=[[1, 2, 5]] * 4)),
    "markov": (
        lambda: vcc.Messages(3, 2, "sample", prior=Markov(3)),
        judge.messages(3, 2, table=Markov(3).table.detach().double().exp().numpy()),
    ),
    "beam": (partial(vcc.Messages, 9, 4), judge.messages(9, 4)),
    "own": (Erasure, judge.symbols(3, erased=0.3)),
    "own_forward": (ErasureInForward, judge.symbols(3, erased=0.3)),
}
CHOICES = {
    "channel": list(CHANNELS),
    "table": ["narrow", "wide", "odd_units", "text", "sorted", "pictures"],
    "likelihood": ["gaussian", "squared_error", "bernoulli", "categorical", "contrastive", "poisson"],
    "agents": ["new", "ready", "frozen"],
    "precision": ["32-true", "64-true", "bf16-mixed"],
    "also": [None, "observation", "datum"],
    "teachers": [1, 2],
    "init_from": [False, True],
    "batch_size": [9, 64],
}
REFUSED = {
    **{("text", name): "no numeric column" for name in ("gaussian", "squared_error", "bernoulli", "poisson")},
    ("odd_units", "bernoulli"): "needs values in",
    ("odd_units", "categorical"): "as an identifier does",
    ("odd_units", "poisson"): "support",
    ("pictures", "categorical"): "needs a table",
    ("pictures", "poisson"): "support",
}
NARROW, ROWS, EPSILON, CANDIDATES, STEPS = {"depth": 2, "width": 12}, 96, 0.3, 4, 24


def is_valid(case):
    # The tests of tokens and of populations have the other refusals.
    is_plain = (case["likelihood"], case["agents"], case["also"], case["teachers"]) == ("squared_error", "new", None, 1)
    fits = (case["channel"] != "beam" or is_plain) and (case["teachers"] == 1 or case["agents"] == "new")
    return fits and (case["table"], case["likelihood"]) not in REFUSED


def pairs_in(case):
    return set(combinations(case.items(), 2))


def covering(seed):
    """A few valid cases, among which every two choices that can meet do so."""
    rng, cases = random.Random(seed), []
    everything = [
        case for values in product(*CHOICES.values()) if is_valid(case := dict(zip(CHOICES, values, strict=True)))
    ]
    wanted = set().union(
        *map(pairs_in, [*rng.sample(everything, 2_000), *(own for own in everything if own["channel"] == "beam")])
    )
    while wanted:
        (one, value), (other, second) = min(
            wanted, key=lambda pair: ([list(CHOICES).index(name) for name, _ in pair], str(pair))
        )
        fitting = [case for case in everything if (case[one], case[other]) == (value, second)]
        cases.append(max(rng.sample(fitting, min(60, len(fitting))), key=lambda case: len(pairs_in(case) & wanted)))
        wanted -= pairs_in(cases[-1])
    return cases


def named(cases, *marks):
    return [pytest.param(case, id="-".join(map(str, case.values())), marks=marks) for case in cases]


def write_table(table, likelihood):
    """Three kinds of hypotheses, in a file or a folder. Returns its path."""
    rng = np.random.default_rng(0)
    kinds = np.arange(ROWS) * 3 // ROWS if table in ("sorted", "pictures") else np.arange(ROWS) % 3
    width = {"wide": 18, "pictures": 16}.get(table, 3)
    values = 3 * np.eye(3)[:, np.arange(width) % 3][kinds] + rng.normal(size=(ROWS, width))
    shares = 1 / (1 + np.exp(1.5 - values))
    if table == "pictures":
        for at, (kind, pixels) in enumerate(zip(kinds, shares, strict=True)):
            Path(f"pictures/{kind}").mkdir(parents=True, exist_ok=True)
            Image.fromarray((255 * pixels).astype(np.uint8).reshape(4, 4)).save(f"pictures/{kind}/{at:02}.png")
        return "pictures"
    if table == "text":
        values = np.array(["low", "some", "more", "high"])[(4 * shares).astype(int)]
    elif table == "odd_units":
        values = values * [1e-4, 1, 1e5] + [0, -300, 1e6]
    else:
        values = {
            "bernoulli": shares,
            "categorical": (4 * shares).astype(int),
            "poisson": (6 * shares).astype(int),
        }.get(likelihood, values)
    pd.DataFrame(values).add_prefix("c").to_csv("table.csv", index=False)
    return "table.csv"


def model_settings(case):
    likelihood = Counts() if case["likelihood"] == "poisson" else case["likelihood"]
    settings = {"channel": CHANNELS[case["channel"]][0](), "likelihood": likelihood, "epsilon": EPSILON}
    learner = NARROW | {"variance_floor": 0.01}
    settings |= {"teacher": partial(vcc.MLPTeacher, **NARROW), "learner": partial(vcc.GaussianLearner, **learner)}
    if case["channel"] == "beam":
        settings |= {"teacher": vcc.BeamTeacher, "learner": partial(vcc.AdditiveLearner, **learner)}
    settings |= {"population": vcc.Population(teachers=2)} if case.get("teachers") == 2 else {}
    return settings | ({"candidates": CANDIDATES} if likelihood == "contrastive" else {})


def as_given(rows, agents):
    """`rows` as `teach` takes them: attributes by their labels."""
    values = agents.attribute_values
    return [[own[int(at)] for own, at in zip(values, row, strict=True)] for row in rows] if values else rows


def verdict_on(case, agents, rows, observed=None):
    candidates = CANDIDATES if case["likelihood"] == "contrastive" else None
    given = as_given(rows, agents)
    wanted = given if candidates else rows.long() if agents.attribute_values else rows.double()
    seen, wire = given if observed is None else observed, CHANNELS[case["channel"]][1]
    pairs = (agents.pair(teacher, 0) for teacher in range(case["teachers"]))
    verdicts = [judge.judged(pair, wire, seen, wanted, epsilon=EPSILON, candidates=candidates) for pair in pairs]
    return {name: np.mean([own[name] for own in verdicts], 0).tolist() for name in verdicts[0]}


def assert_agrees(case, reported, verdict, rows, *, is_quick=False):
    """Exact sums must agree to rounding, and drawn scores to five of their standard errors."""
    is_game, is_drawn = case["likelihood"] == "contrastive", case["channel"] in ("vectors", "drawn", "beam")
    draws = 20 * rows if is_game else 1_500 if is_quick else 150 * rows
    names = ["loss", "distortion", "rate", *["success"] * (is_game or case["likelihood"] == "categorical")]
    names += ["accuracy"] * is_game + ["marginal_kl", "mutual_information"] * (not is_drawn)
    for name in names:
        value, deviation = verdict[name]
        if case["channel"] == "own_forward" and name in ("success", "accuracy"):
            assert reported.get(name) is None
        else:
            error = deviation / np.sqrt(draws) if is_game or is_drawn else 0
            assert reported[name] == pytest.approx(value, abs=5 * error + 2e-5, rel=2e-5), name
    if "mutual_information_bounds" in reported and "mutual_information" in verdict:
        assert reported["mutual_information_bounds"][0] == pytest.approx(verdict["mutual_information"][0], abs=0.05)


def assert_predicts(case, choice, predicted):
    """`predicted` has a row for each of `choice`'s: probabilities, means, or the likeliest message."""
    if case["channel"] == "vectors":
        np.testing.assert_allclose(predicted, choice.mean, rtol=1e-4, atol=1e-5)
    elif not choice.event_shape:
        np.testing.assert_allclose(predicted, choice.probs, rtol=1e-4, atol=1e-5)
    else:
        everything = torch.tensor(CHANNELS[case["channel"]][1].sent)[:, None]
        np.testing.assert_allclose(
            choice.log_prob(torch.tensor(predicted)), choice.log_prob(everything).amax(0), atol=1e-5
        )


def unprefixed(metrics):
    return {name.partition("/")[2]: float(value) for name, value in metrics.items()}


def check_the_commands(case, path, vcc_command):
    settings = {
        "model": model_settings(case),
        "data": {"path": path, "holdout": 0.25, "batch_size": case["batch_size"]},
    }
    length = {"max_steps": STEPS, "val_check_interval": STEPS, "precision": case["precision"]}
    if case["init_from"]:
        first = vcc.fit("points", **settings, trainer=length | {"max_steps": 4}, seed=1)
        settings["model"] |= {"init_from": first} | ({"frozen": "teacher"} if case["agents"] == "frozen" else {})
    run = vcc.fit("points", **settings, trainer=length)
    data, module = vcc.PointsDataModule(path, holdout=0.25), vcc.CommunicationModule.load_from_checkpoint(run.folder)
    trainer(precision=case["precision"]).validate(module, data, verbose=False)
    rows, everything = (torch.cat(list(loader)) for loader in (data.val_dataloader(), data.predict_dataloader()))
    verdict, loaded = verdict_on(case, run, rows), vcc.load(run.folder)
    assert verdict_on(case, loaded, rows) == verdict and loaded.summary == run.summary
    assert run.summary["scored_points"] == len(rows)
    assert_agrees(case, run.summary, verdict, len(rows))
    logged = {name: curve(run.folder, f"val/{name}")[STEPS - 1] for name in ("loss", "distortion", "rate")}
    assert_agrees(case, run.summary | logged, verdict, len(rows), is_quick=True)

    printed = vcc_command(f"test --ckpt_path {run.folder}").out
    assert f"on {len(rows)} held-out rows" in printed
    for name, value in re.findall(r"^  (\w+) +(\S+)$", printed, re.MULTILINE):
        assert name not in verdict or float(value) == pytest.approx(run.summary[name], abs=2e-5, rel=2e-5), name
    assert vcc_command(f"predict --ckpt_path {run.folder}").status == 0
    table = pd.read_csv(run.folder / "predictions.csv")
    said = table["message"].str.split().map(lambda own: list(map(int, own))).tolist() if "message" in table else None
    assert_predicts(case, loaded.teach(as_given(everything, loaded)), said or table.filter(regex="^(q|mean)_"))


def check_an_own_trainer(case, path):
    data, settings = vcc.PointsDataModule(path, holdout=0), model_settings(case)
    # A first fit reads the file, and gives the ready agents or the run to start from.
    reader, used = vcc.CommunicationModule(**settings), partial(trainer, precision=case["precision"])
    used().validate(reader, data, verbose=False)
    rows = torch.cat(list(data.predict_dataloader()))
    settings |= {"attribute_values": reader.attribute_values}
    observed = (
        5 + 100 * (rows.flatten(1)[:, :2] / rows.std(0).flatten()[:2] + torch.randn(ROWS, 2) / 4)
        if case["also"] == "observation"
        else None
    )
    items = [
        {"hypothesis": row} | ({} if observed is None else {"observation": observed[at]}) for at, row in enumerate(rows)
    ]
    if case["also"] == "datum":
        wire = CHANNELS[case["channel"]][1]
        data = torch.randn(ROWS, 1) if wire is None else torch.tensor(wire.sent)[torch.randint(len(wire.sent), [ROWS])]
        items = [item | {"datum": datum} for item, datum in zip(items, data, strict=True)]
    training, held = [item for at, item in enumerate(items) if at % 4], items[::4]
    training = DataLoader(training, case["batch_size"], shuffle=True)
    first, agents = vcc.CommunicationModule(**settings), {}
    if case["init_from"] or case["agents"] != "new":
        (first_trainer := used(max_steps=4)).fit(first, training)
        first_trainer.save_checkpoint("first.ckpt")
        agents = {} if case["agents"] == "new" else {"teacher": first.teacher.requires_grad_(case["agents"] == "ready")}
    module = vcc.CommunicationModule(**settings | agents, init_from="first.ckpt" if case["init_from"] else None)
    fitting = used(
        max_steps=STEPS, val_check_interval=STEPS, check_val_every_n_epoch=None, callbacks=[summary := vcc.Summary()]
    )
    fitting.fit(module, training, DataLoader(held, case["batch_size"]))
    fitting.save_checkpoint("run.ckpt")
    rows, observed = rows[::4], None if observed is None else observed[::4]
    verdict, seen = verdict_on(case, module, rows, observed), as_given(rows, module) if observed is None else observed
    assert_agrees(case, summary.values, verdict, len(rows))
    logged = {name: value for name, value in fitting.callback_metrics.items() if name.startswith("val/")}
    assert_agrees(case, unprefixed(logged), verdict, len(rows), is_quick=True)
    if case["agents"] == "frozen":
        said = first.teach(seen).sample([5])
        torch.testing.assert_close(module.teach(seen).log_prob(said), first.teach(seen).log_prob(said))

    loaded = vcc.CommunicationModule.load_from_checkpoint(
        "run.ckpt", **agents, **({"channel": settings["channel"]} if case["channel"] == "markov" else {})
    )
    assert verdict_on(case, loaded, rows, observed) == verdict
    # Neither the order of the rows nor a batch that is smaller than a game changes a score.
    tested = unprefixed(used().test(loaded, DataLoader(held[::-1], 3), verbose=False)[0])
    for name in tested.keys() & verdict.keys():
        assert tested[name] == pytest.approx(summary.values[name], abs=2e-5, rel=2e-5), name
    predicted = torch.cat(used().predict(loaded, DataLoader(held, case["batch_size"])))
    is_message = bool(loaded.teach(seen).event_shape) and case["channel"] != "vectors"
    predicted = (
        predicted[:, :-1].long().tolist() if is_message else predicted[:, 0] if predicted.ndim == 3 else predicted
    )
    assert_predicts(case, loaded.teach(seen), predicted)
    assert is_message is False or loaded.encode(seen).tolist() == predicted


@pytest.mark.parametrize("case", named(covering(0)) + named(covering(1) + covering(2) + covering(3), pytest.mark.slow))
def test_the_judge_agrees_with_every_report(case, vcc_command):
    lightning.seed_everything(0, verbose=False)
    path = write_table(case["table"], case["likelihood"])
    # The command takes no observations and no ready modules.
    if (
        case["also"]
        or case["channel"] == "markov"
        or case["agents"] == "ready"
        or (case["agents"] == "frozen" and not case["init_from"])
    ):
        check_an_own_trainer(case, path)
    else:
        check_the_commands(case, path, vcc_command)


def test_the_rows_that_fill_up_a_game_count_once(vcc_command):
    """The text table holds out 27 rows, which do not divide into games of four."""
    case = {"channel": "ordered", "table": "text", "likelihood": "contrastive", "agents": "new", "precision": "32-true"}
    case |= {"also": None, "teachers": 1, "init_from": False, "batch_size": 9}
    check_the_commands(case, write_table("text", "contrastive"), vcc_command)


@pytest.mark.parametrize(("table", "likelihood"), REFUSED)
def test_the_other_combinations_are_refused_in_one_line(table, likelihood):
    model = model_settings({"channel": "messages", "likelihood": likelihood})
    with pytest.raises(ValueError, match=REFUSED[table, likelihood]) as refusal:
        vcc.fit("points", model=model, data={"path": write_table(table, likelihood)}, trainer={"max_steps": 2})
    assert "\n" not in str(refusal.value) and not Path("logs").exists()


@pytest.mark.parametrize("width", [3, 18])
@pytest.mark.parametrize(
    ("channel", "likelihood", "is_observed"),
    [
        ("symbols", "gaussian", False),
        ("vectors", "gaussian", False),
        ("drawn", "gaussian", True),
        ("ordered", "contrastive", False),
        ("own", "contrastive", True),
    ],
)
def test_no_score_depends_on_a_columns_unit(channel, likelihood, is_observed, width):
    rows = torch.tensor(pd.read_csv(write_table("wide", likelihood)).to_numpy()[:, :width])
    factors, summaries = torch.logspace(-3, 5, width, dtype=torch.float64), []
    for own in (rows, factors * (rows + 7)):
        lightning.seed_everything(0, verbose=False)
        items = [{"hypothesis": row} | ({"observation": row.flip(0)} if is_observed else {}) for row in own]
        module = vcc.CommunicationModule(**model_settings({"channel": channel, "likelihood": likelihood}))
        fitting = trainer(max_steps=10, precision="64-true", callbacks=[summary := vcc.Summary()])
        fitting.fit(module, DataLoader(items[24:], 36), DataLoader(items[:24], 24))
        summaries.append(summary.values)
    shift = float(factors.log().sum()) if likelihood == "gaussian" else 0
    assert summaries[1]["loss"] == pytest.approx(summaries[0]["loss"] + shift, abs=1e-4)
    for name in ("rate", "mutual_information", "accuracy"):
        assert summaries[1].get(name) == pytest.approx(summaries[0].get(name), abs=1e-4)
