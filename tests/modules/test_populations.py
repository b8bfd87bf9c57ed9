"""Populations, and what a batch may hold besides its hypotheses."""

import itertools
from functools import partial

import lightning
import numpy as np
import pandas as pd
import pytest
import torch
from parts import IGNORED, KINDS, ROWS, Watch, fitted, stop_after, trainer, weights_of
from scipy.spatial.distance import pdist
from scipy.stats import spearmanr
from torch import nn
from torch.distributions import Categorical, Independent
from torch.utils.data import DataLoader

import vcc_lightning as vcc

pytestmark = pytest.mark.filterwarnings(IGNORED)
GRID = torch.cartesian_prod(*[torch.arange(4)] * 3)
SMALL = {"teacher": partial(vcc.MLPTeacher, depth=2, width=64), "learner": partial(vcc.MLPLearner, depth=2, width=64)}
STRANGERS = vcc.Population(3, 3, [pair for pair in itertools.product(range(3), repeat=2) if pair[0] != pair[1]])


def talker(channel=None, **settings):
    lightning.seed_everything(0, verbose=False)
    channel = channel or vcc.Messages(4, 3, ordered=True)
    return vcc.CommunicationModule(channel=channel, **{"likelihood": "categorical", "epsilon": 0.1} | SMALL | settings)


def items(**parts):
    return [dict(zip(parts, row, strict=True)) for row in zip(*parts.values(), strict=True)]


def all_weights(module):
    pairs = [module.pair(number, number) for number in range(module.population.teachers)]
    return [
        torch.cat([own.detach().flatten() for own in agent.parameters()])
        for pair in pairs
        for agent in (pair.teacher, pair.learner)
    ]


@pytest.mark.slow
def test_pairs_that_never_met_understand_each_other_and_the_matrix_says_so(vcc_command):
    model = {"channel": vcc.Messages(6, 4, ordered=True), "epsilon": 0.1, "population": STRANGERS} | SMALL
    run = vcc.fit("attributes", model=model, trainer={"max_steps": 1200})
    pairs, loaded = pd.read_csv(run.folder / "pairs.csv").set_index(["teacher", "learner"]), vcc.load(run.folder)
    rows = pd.DataFrame(itertools.product(*run.attribute_values), columns=["colour", "shape", "size"])
    for (teacher, learner), scores in pairs.iterrows():
        pair = loaded.pair(teacher, learner)
        assert scores["met"] == (teacher != learner)
        assert scores["exact_match"] == (pair.decode(pair.encode(rows)).to_numpy() == rows.to_numpy()).all(1).mean()
    assert run.summary["loss"] == pytest.approx(pairs.query("met")["loss"].mean())
    assert run.summary["unmet_exact_match"] == pytest.approx(pairs.query("not met")["exact_match"].mean())
    assert run.summary["unmet_exact_match"] > 0.8 and (run.folder / "code.png").is_file()
    codes = [loaded.pair(teacher, 0).encode(rows) for teacher in range(3)]
    assert torch.equal(codes[0], run.encode(rows))
    agreement = np.mean([float((one == other).double().mean()) for one, other in itertools.combinations(codes, 2)])
    assert run.summary["teacher_agreement"] == pytest.approx(agreement)
    assert f"{run.summary['loss']:.4f}"[:-1] in vcc_command(f"test --ckpt_path {run.folder}").out


def test_one_allowed_pair_moves_in_each_step_and_the_others_stay_still():
    watch = Watch(lambda _, module, __: all_weights(module))
    fitted(talker(population=STRANGERS), DataLoader(GRID, 32), max_steps=40, callbacks=[watch])
    moved = {
        tuple(at for at, (old, new) in enumerate(zip(*both, strict=True)) if not torch.equal(old, new))
        for both in itertools.pairwise(watch.seen)
    }
    assert moved == {tuple(sorted((2 * teacher, 2 * learner + 1))) for teacher, learner in STRANGERS.pairs}


def test_the_oldest_agent_starts_afresh_and_a_resume_is_exact():
    def new():
        return talker(
            population=vcc.Population(2, 2, replace_every=5),
            delta=1,
            teacher_learning_rate=1e-4,
            learner_learning_rate=1e-4,
        )

    data, watch = (
        partial(vcc.PointsDataModule, GRID.numpy(), holdout=0, batch_size=16),
        Watch(lambda _, module, __: all_weights(module)),
    )
    unbroken, _ = fitted(new(), data(), max_steps=27, callbacks=[watch])
    jumps = [
        (step, at)
        for step, both in enumerate(itertools.pairwise(watch.seen), 1)
        for at, (old, own) in enumerate(zip(*both, strict=True))
        if (old - own).abs().max() > 0.01
    ]
    assert jumps == [(5, 0), (10, 1), (15, 2), (20, 3), (25, 0)]
    _, path = fitted(new(), data(), max_steps=27, callbacks=[stop_after(10)])
    assert torch.equal(weights_of_all(fitted(new(), data(), path, max_steps=27)[0]), weights_of_all(unbroken))


def weights_of_all(module):
    return torch.cat([*all_weights(module), weights_of(module.others)])


def test_a_population_starts_from_a_single_pair():
    single, path = fitted(talker(), DataLoader(GRID, 32), max_steps=20)
    module, _ = fitted(
        talker(population=vcc.Population(2, 2), init_from=path, frozen="teacher"), DataLoader(GRID, 32), max_steps=10
    )
    assert torch.equal(module.pair(1, 1).encode(GRID), single.encode(GRID))


@pytest.mark.parametrize(
    ("call", "cause"),
    [
        (lambda: vcc.Population(2, 2, [(0, 0), (1, 2)]), r"\[1, 2\], but teachers run from 0 to 1"),
        (lambda: vcc.Population(2, 2, [(0, 0), (1, 0)]), "learner 1 is in none"),
        (lambda: vcc.Population(0, 2), "teachers must be"),
        (lambda: vcc.CommunicationModule(3, hypothesis_shape=[2]).pair(0, 1), "the pair is"),
        (
            lambda: vcc.CommunicationModule(
                3, teacher=vcc.MLPTeacher(2, 3), hypothesis_shape=[2], population=vcc.Population(2)
            ),
            "as a class",
        ),
    ],
)
def test_impossible_populations_are_refused(call, cause):
    with pytest.raises(ValueError, match=cause):
        call()


@pytest.mark.usefixtures("no_figures")
def test_both_agents_learn_a_language_from_a_tables_columns(vcc_command):
    table = pd.DataFrame(GRID.numpy(), columns=list("abc")).map("v{}".format)
    table["Message"] = [" ".join(map(str, row)) for row in ((GRID + 1) % 4)[:, [2, 0, 1]].tolist()]
    table["split"] = np.where(np.arange(64) % 9 == 4, "Test", "train")
    table.to_csv("language.csv", sep=";", index=False)
    line = "fit --config attributes --data.path language.csv --data.datum_columns message --data.holdout_column split"
    outcome = vcc_command(f"{line} --trainer.max_steps 200")
    summary, run, held = outcome.summary, vcc.load(outcome.folder), table.query("split == 'Test'")
    assert (summary["scored_points"], summary["teacher_accuracy"], summary["learner_accuracy"]) == (7, 1, 1)
    codes = run.encode(held)
    assert [" ".join(map(str, row)) for row in codes.tolist()] == held["Message"].tolist()
    rows = GRID[held.index]
    given_loss = -(run.teach(held).log_prob(codes) + run.infer(codes).log_prob(rows)).mean()
    assert summary["given_loss"] == pytest.approx(float(given_loss), abs=1e-5)
    assert summary["topographic_similarity"] == pytest.approx(1)
    assert vcc_command(f"predict --ckpt_path {outcome.folder}").status == 0
    refused = vcc_command(f"{line} --model.vocabulary_size 3")
    assert refused.status == 2 and "symbols" in refused.err


@pytest.mark.parametrize(
    ("channel", "data"), [(vcc.Symbols(3), KINDS), (vcc.Vectors(1), (ROWS[:, :1] - 60) / 20 + 0.1 * ROWS[:, 1:].sin())]
)
def test_given_symbols_and_vectors_are_learned_and_scored_without_them(channel, data):
    module = talker(channel, likelihood="gaussian", epsilon=1)
    used = trainer(max_steps=400, callbacks=[summary := vcc.Summary()])
    used.fit(module, DataLoader(items(hypothesis=ROWS, datum=data), 50), DataLoader(ROWS, 50))
    assert ((module.encode(ROWS) - data).abs() < 0.5).double().mean() > 0.85 and "given_loss" not in summary.values


class PicksTheFirst(vcc.Learner):
    def __init__(self, *_):
        super().__init__()

    def forward(self, data, candidates):
        return -torch.arange(len(candidates)).float().expand(len(data), -1)


@pytest.mark.parametrize("channel", [vcc.Symbols(3), vcc.Messages(9, 4)])
def test_each_row_plays_against_its_own_distractors(channel):
    rivals = torch.stack([ROWS.roll(1, 0), ROWS.roll(2, 0)], 1)
    loader = DataLoader(items(hypothesis=ROWS, distractors=rivals), 30)
    module = talker(channel, likelihood="contrastive")
    trainer(max_steps=200, callbacks=[summary := vcc.Summary(), vcc.CodeFigure()]).fit(module, loader)
    games = zip(module.encode(ROWS), torch.cat([ROWS[:, None], rivals], 1), strict=True)
    hits = np.mean([int(module.infer(datum[None], candidates).mode) == 0 for datum, candidates in games])
    assert summary.values["accuracy"] == pytest.approx(hits) and hits > 0.9
    assert (summary.values["candidates"], summary.values["accuracy_bound"]) == (3, None)
    cheat = talker(channel, likelihood="contrastive", learner=PicksTheFirst)
    assert trainer().test(cheat, loader, verbose=False)[0]["test/accuracy"] == pytest.approx(1 / 3, abs=0.01)


@pytest.mark.parametrize(
    ("channel", "distance"),
    [(vcc.Messages(4, 3, ordered=True), "cityblock"), (vcc.Messages(4, 3), "hamming"), (vcc.Vectors(2), "euclidean")],
)
def test_attributes_give_a_topographic_similarity_and_another_key_a_warning(channel, distance):
    points = GRID + 0.1 * torch.randn(64, 3, generator=torch.Generator().manual_seed(0))
    rows = items(hypothesis=points, attributes=GRID, label=[f"kind {own}" for own in GRID[:, 0].tolist()], colour=GRID)
    module = talker(channel, likelihood="squared_error", epsilon=1)
    with pytest.warns(UserWarning, match="'colour', which nothing reads") as caught:
        trainer(max_steps=60, callbacks=[summary := vcc.Summary()]).fit(
            module, DataLoader(rows, 32), DataLoader(rows, 32)
        )
    wanted = spearmanr(pdist(GRID, "hamming"), pdist(module.encode(points), distance)).statistic
    assert summary.values["topographic_similarity"] == pytest.approx(wanted, abs=1e-6)
    assert sum("nothing reads" in str(own.message) for own in caught) == 1
    assert distance == "euclidean" or summary.values["normalised_mutual_information"] > 0


class OwnTeacher(vcc.Teacher):
    def __init__(self, dimension, vocabulary_size):
        super().__init__()
        self.size = vocabulary_size
        self.network = nn.Sequential(
            nn.Flatten(), nn.Linear(12, 64), nn.SiLU(), nn.Linear(64, vocabulary_size.length * vocabulary_size)
        )

    def forward(self, context):
        return Independent(Categorical(logits=self.network(context).unflatten(1, (-1, self.size))), 1)


def test_a_teacher_with_logits_learns_ordered_symbols():
    module, _ = fitted(
        talker(vcc.Messages(6, 5, ordered=True), teacher=OwnTeacher), DataLoader(GRID, 64), max_steps=400
    )
    assert (module.decode(module.encode(GRID)).to_numpy(int) == GRID.numpy()).all(1).mean() > 0.8


@pytest.mark.parametrize(
    ("batch", "settings", "cause"),
    [
        ({"datum": GRID[:, :2]}, {}, "has 2 numbers, and the channel takes 3"),
        ({"datum": GRID + 1}, {}, "symbols"),
        ({"datum": GRID / 2}, {}, "whole numbers"),
        ({"distractors": GRID[:, None]}, {}, "for the likelihood contrastive"),
        ({"distractors": GRID[:, None, :2]}, {"likelihood": "contrastive"}, r"must be \[C - 1, 3\]"),
        ({"distractors": GRID[:, None]}, {"likelihood": "contrastive", "candidates": 4}, "model.candidates is 4"),
    ],
)
def test_keys_that_do_not_fit_are_refused(batch, settings, cause):
    with pytest.raises(ValueError, match=cause):
        fitted(talker(**settings), DataLoader(items(hypothesis=GRID, **batch), 32), max_steps=1)
