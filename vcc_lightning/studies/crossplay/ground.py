"""What several runs must share in order to play each other, and the hypotheses that they play on."""

from collections.abc import Mapping
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from vcc_lightning.agents.pair import Pair, Tables
from vcc_lightning.errors import InputError, listed
from vcc_lightning.pairings import Player
from vcc_lightning.runs.api import loaded_data
from vcc_lightning.runs.configs import by_flag, differing
from vcc_lightning.runs.stored import StoredRun
from vcc_lightning.scoring import SCORING_BATCH

_SPACES = {"mixture": "a marginal's points", "points": "a table's rows", "lexicon": "a lexicon's hypotheses"}


class Ground(NamedTuple):
    players: list[Player]
    batches: list[tuple[Tensor, Tensor]]  # hypotheses, and their weights under ν
    scored_on: str
    data_labels: list[list[str]]  # each run's, in the order in which it plays them
    notes: list[str]


def common_ground(runs: Mapping[str, StoredRun]) -> Ground:
    """`runs` are keyed by the names that errors use."""
    _require_same("hypothesis spaces", {name: _SPACES[run.settings["task"]] for name, run in runs.items()})
    modules = {name: run.load_module() for name, run in runs.items()}
    is_lexicon = next(iter(runs.values())).settings["task"] == "lexicon"
    return _on_a_lexicon(runs, modules) if is_lexicon else _on_points(runs, modules)


def _on_points(runs: Mapping[str, StoredRun], modules: Mapping[str, Any]) -> Ground:
    _require_same("K", {name: f"vocabulary_size {module.vocabulary_size}" for name, module in modules.items()})
    spaces = {name: f"the coordinates {', '.join(module.coordinates)}" for name, module in modules.items()}
    _require_same("hypothesis spaces", spaces)
    (first_name, first), *others = runs.items()
    for name, run in others:
        flags = differing(*(by_flag(one.settings["data"].get("marginal", {})) for one in (first, run)))
        if flags or run.fingerprint != first.fingerprint:
            cause = f"data.marginal.{flags[0]}" if flags else "the rows of their tables"
            raise InputError(f"{first_name} and {name} have no hypotheses in common: they differ in {cause}")

    data, notes = loaded_data(first), []
    if data.fingerprint != first.fingerprint:
        raise InputError(f"{data.path} no longer holds the rows that {first_name} was trained on")
    splits = {(run.settings["seed_everything"], run.settings["data"].get("holdout")) for run in runs.values()}
    if len(splits) > 1 and any(holdout for _, holdout in splits):
        data.hold_out(0)
        notes.append("The runs hold out different rows, so all rows are scored, those that they trained on too.")
    points = data.scoring_points
    weights = points.new_full((len(points),), 1 / len(points))
    return Ground(
        [Player(partial(_on_batch, m.pair.eval()), m.epsilon, m.delta) for m in modules.values()],
        list(zip(points.split(SCORING_BATCH), weights.split(SCORING_BATCH), strict=True)),
        f"{len(points):,} {data.scored_on}",
        [[str(datum) for datum in range(module.vocabulary_size)] for module in modules.values()],
        notes,
    )


def _on_batch(pair: Pair, hypotheses: Tensor) -> Tables:
    return pair(hypotheses).for_scoring()


def _on_a_lexicon(runs: Mapping[str, StoredRun], modules: Mapping[str, Any]) -> Ground:
    labels = {name: run.checkpoint["labels"] for name, run in runs.items()}
    _require_same("K", {name: f"{len(own['data']):,} data" for name, own in labels.items()})
    (first_name, first), *_ = labels.items()
    players, priors, data_labels, notes = [], [], [], []
    for name, own in labels.items():
        if unshared := sorted(set(own["hypotheses"]) ^ set(first["hypotheses"])):
            raise InputError(
                f"{first_name} and {name} have different hypothesis spaces: only one has {listed(unshared)}"
            )
        # Two languages share no words, and are matched by position.
        data_labels.append(first["data"] if set(own["data"]) == set(first["data"]) else own["data"])
        rows, columns = _positions(own["data"], data_labels[-1]), _positions(own["hypotheses"], first["hypotheses"])
        ensemble = modules[name].ensemble
        priors.append(ensemble.log_hypothesis_prior[columns].exp())
        if not torch.allclose(priors[0], priors[-1]):
            raise InputError(
                f"{first_name} and {name} weigh the hypotheses differently: their hypothesis_prior differs"
            )
        log_teacher, log_learner = (table[rows][:, columns] for table in ensemble.first_tables())
        tables = Tables(log_teacher, log_learner, ensemble.log_data_prior[rows])
        players.append(Player(partial(_columns_of, tables), modules[name].epsilon, modules[name].delta))
        if len(ensemble) > 1:
            notes.append(f"{name} is an ensemble, and its first member plays.")
    batch = torch.arange(len(priors[0])), priors[0]
    return Ground(players, [batch], f"all {len(priors[0]):,} hypotheses", data_labels, notes)


def _columns_of(tables: Tables, hypotheses: Tensor) -> Tables:
    return Tables(tables.log_teacher[:, hypotheses], tables.log_learner[:, hypotheses], tables.log_data_prior)


def _positions(labels: list[str], wanted: list[str]) -> list[int]:
    places = {label: place for place, label in enumerate(labels)}
    return [places[label] for label in wanted]


def _require_same(what: str, described: Mapping[str, str]) -> None:
    (first, expected), *others = described.items()
    for name, found in others:
        if found != expected:
            raise InputError(f"runs with different {what} cannot play: {first} has {expected}, and {name} has {found}")
