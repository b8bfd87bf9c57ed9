"""`vcc crossplay`: open stored runs, put them on the same hypotheses, and report every pairing's loss."""

import json
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from itertools import product
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from vcc_lightning._utils.files import display_path, recorded_files, require_own_files, require_writable, save_png
from vcc_lightning._utils.sampling import MOST_ENTRIES
from vcc_lightning._utils.terminal import wrap_text
from vcc_lightning.channels.base import Channel
from vcc_lightning.channels.estimates import LogProbs
from vcc_lightning.errors import InputError, RunError, format_labels
from vcc_lightning.evaluation.alignment import aligned_losses, task_scores
from vcc_lightning.evaluation.crossplay import (
    CrossplayAgents,
    CrossplayLosses,
    crossplay_figure,
    crossplay_losses,
    crossplay_text,
)
from vcc_lightning.objective import success
from vcc_lightning.runs.configs import differing_flags, flatten_settings, new_folder
from vcc_lightning.runs.stored import StoredRun
from vcc_lightning.runs.tasks import TASKS
from vcc_lightning.runs.trainer import quiet_lightning
from vcc_lightning.scoring import dealt, shuffled
from vcc_lightning.tables.images import as_rows, row_batches, some_of
from vcc_lightning.tables.writing import write_csv

_FIGURE_FILE, _PAIRS_FILE = "crossplay.png", "crossplay.csv"


def crossplay(paths: Sequence[Path], out: Path | None) -> None:
    """Score the runs at `paths` against each other, print the losses, and write them to `out`."""
    require_writable(out or Path("logs/crossplay"))
    runs: dict[str, StoredRun] = {}
    for path in paths:
        run = StoredRun.open(path)
        if any(run.path.samefile(other.path) for other in runs.values()):
            raise InputError(f"the run {path} is given twice")
        runs[str(path)] = run
    if out:
        tables = [file for run in runs.values() for file in run.files]
        require_own_files(out, [_PAIRS_FILE, _FIGURE_FILE], tables)
    with quiet_lightning():
        inputs = _crossplay_input(runs)
    names, losses_by_pair = list(runs), inputs.losses()
    losses_by_pair = losses_by_pair._replace(scores=inputs.scores(losses_by_pair.relabellings))
    if broken := np.argwhere(np.isnan(losses_by_pair.as_they_are) | np.isnan(losses_by_pair.relabelled)).tolist():
        teacher, learner = (names[index] for index in broken[0])
        raise RunError(f"the teacher of {teacher} and the learner of {learner} give a loss of NaN")

    notes = [
        *inputs.notes,
        *(f"{name} has not finished: it is at step {runs[name].step:,}." for name in _unfinished(runs)),
    ]
    if len({tuple(run.checkpoint["hyper_parameters"][n] for n in ("epsilon", "delta")) for run in runs.values()}) > 1:
        notes.append("Each row is scored with its teacher's own ε and δ, which differ: compare only along a row.")
    out = out or new_folder({"name": "crossplay", "trainer": {}})
    with recorded_files(out, [_PAIRS_FILE, _FIGURE_FILE]):
        write_csv(_pairs(losses_by_pair, names, inputs.data_labels), out / _PAIRS_FILE)
        save_png(crossplay_figure(losses_by_pair, names, inputs.scored_on), out / _FIGURE_FILE)
    print(crossplay_text(losses_by_pair, names, inputs.scored_on), *map(wrap_text, notes), sep="\n")
    print(f"\nBoth matrices are drawn in {display_path(out / _FIGURE_FILE)}, and {_PAIRS_FILE} has the relabellings.")


def _unfinished(runs: dict[str, StoredRun]) -> list[str]:
    return [name for name, run in runs.items() if run.folder and run.summary is None]


def _pairs(losses_by_pair: CrossplayLosses, names: list[str], data_labels: list[list[str]]) -> pd.DataFrame:
    rows = []
    for teacher, learner in product(range(len(names)), repeat=2):
        relabelling = losses_by_pair.relabellings[teacher, learner]
        if data_labels:
            relabelling = {
                own: data_labels[learner][at] for own, at in zip(data_labels[teacher], relabelling, strict=True)
            }
        rows.append(
            {
                "teacher": names[teacher],
                "learner": names[learner],
                "loss": losses_by_pair.as_they_are[teacher, learner],
                "relabelled_loss": losses_by_pair.relabelled[teacher, learner],
                **{
                    prefix + name: own[at, teacher, learner]
                    for name, own in losses_by_pair.scores.items()
                    for at, prefix in enumerate(("", "relabelled_"))
                },
                "self_play_loss": losses_by_pair.as_they_are[teacher, teacher],
                "relabelling": json.dumps(relabelling, ensure_ascii=False),
            }
        )
    return pd.DataFrame(rows)


class _CrossplayInput(NamedTuple):
    """The runs' agents, and the hypotheses that they are all scored on."""

    losses: Callable[[], CrossplayLosses]
    scores: Callable[[Any], dict[str, np.ndarray]]  # the task's own, given the relabellings
    scored_on: str
    data_labels: list[list[str]]  # each run's, in the order in which it plays them
    notes: list[str]


def _crossplay_input(runs: Mapping[str, StoredRun]) -> _CrossplayInput:
    """Load `runs`, which are keyed by the names that errors use. Runs with nothing in common are refused."""
    _require_same("hypothesis spaces", {name: TASKS[run.settings["task"]].hypotheses for name, run in runs.items()})
    modules = {name: run.load_module() for name, run in runs.items()}
    is_lexicon = next(iter(runs.values())).settings["task"] == "lexicon"
    return _on_a_lexicon(runs, modules) if is_lexicon else _on_points(runs, modules)


def _on_points(runs: Mapping[str, StoredRun], modules: Mapping[str, Any]) -> _CrossplayInput:
    _require_same("K", {name: module.channel.meaning for name, module in modules.items()})
    _require_same("values", {name: f"the values {module.attribute_values}" for name, module in modules.items()})
    _require_same("likelihoods", {name: module.likelihood.name for name, module in modules.items()})
    _require_same("games", {name: f"{module.likelihood.candidates} candidates" for name, module in modules.items()})
    spaces = {
        name: f"the coordinates {format_labels(m.coordinates, 12, show=str)}"
        if m.coordinates
        else f"the shape {list(m.channel.shape)}"
        for name, m in modules.items()
    }
    _require_same("hypothesis spaces", spaces)
    (first_name, first), *others = runs.items()
    for name, run in others:
        flags = differing_flags(*(flatten_settings(one.settings["data"].get("marginal", {})) for one in (first, run)))
        if flags or run.fingerprint != first.fingerprint:
            cause = f"data.marginal.{flags[0]}" if flags else "the rows of their tables"
            raise InputError(f"{first_name} and {name} have no hypotheses in common: they differ in {cause}")

    data, notes = first.load_datamodule(), []
    if data.fingerprint != first.fingerprint:
        raise InputError(f"{data.path} no longer holds the rows that {first_name} was trained on")
    splits = {tuple(map(run.settings["data"].get, ("split_seed", "holdout"))) for run in runs.values()}
    if len(splits) > 1 and any(holdout for _, holdout in splits):
        data.hold_out(0)
        notes.append("The runs hold out different rows, so all rows are scored, those that they trained on too.")
    points, played = data.scoring_points, [module.eval() for module in modules.values()]
    scored_on = f"{len(points):,} {data.scored_on}"
    channel, game = played[0].channel, played[0].likelihood.candidates
    rows = points
    points = (
        dealt(shuffled(as_rows(some_of(points, max(MOST_ENTRIES // data.dimension, 2 * game)))), game)
        if game > 1
        else points
    )
    channels, objectives = [module.channel for module in played], [module.objective for module in played]
    scores = partial(task_scores, channels, rows=rows)
    if any(len(module.others) for module in played):
        notes.append("A population is represented by its teacher 0 and its learner 0.")
    if channel.length or channel.is_continuous:
        return _CrossplayInput(
            partial(aligned_losses, channels, objectives, rows, points), scores, scored_on, [], notes
        )
    agents = [CrossplayAgents(partial(_on_batch, m.channel), m.epsilon, m.delta) for m in played]
    batches = ((batch, batch.new_full((len(batch),), 1 / len(points))) for batch in row_batches(points, game))
    labels = [[str(datum) for datum in range(channel.size)] for module in played]
    return _CrossplayInput(partial(crossplay_losses, agents, batches), scores, scored_on, labels, notes)


def _on_batch(channel: Channel, hypotheses: Tensor) -> LogProbs:
    return channel(hypotheses).in_float64()


def _on_a_lexicon(runs: Mapping[str, StoredRun], modules: Mapping[str, Any]) -> _CrossplayInput:
    labels = {name: module.members.labels for name, module in modules.items()}
    _require_same("K", {name: f"{len(own['data']):,} data" for name, own in labels.items()})
    (first_name, first), *_ = labels.items()
    agents, priors, data_labels, notes = [], [], [], []
    for name, own in labels.items():
        if unshared := sorted(set(own["hypotheses"]) ^ set(first["hypotheses"])):
            raise InputError(
                f"{first_name} and {name} have different hypothesis spaces: only one has {format_labels(unshared)}"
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
        log_teacher, log_learner = (log_prob[rows][:, columns] for log_prob in ensemble.first_log_probs())
        log_probs = LogProbs(log_teacher, log_learner, ensemble.log_data_prior[rows])
        agents.append(CrossplayAgents(partial(_columns_of, log_probs), modules[name].epsilon, modules[name].delta))
        if len(ensemble) > 1:
            notes.append(f"{name} is an ensemble, and its first member plays.")
    batch = torch.arange(len(priors[0])), priors[0]
    return _CrossplayInput(
        partial(crossplay_losses, agents, [batch]),
        partial(_successes, [agent.log_probs(batch[0]) for agent in agents], batch[1]),
        f"all {len(priors[0]):,} hypotheses",
        data_labels,
        notes,
    )


def _successes(agents: list[LogProbs], prior: Tensor, relabellings: Any) -> dict[str, np.ndarray]:
    """The chance of success on a lexicon [2, R, R], as the pairs are and under their `relabellings`."""
    scores = np.zeros((2, len(agents), len(agents)))
    for (row, teacher), (column, learner) in product(enumerate(agents), repeat=2):
        plan, beliefs = teacher.log_teacher.exp() * prior, learner.log_learner.exp()
        scores[:, row, column] = [success(plan, own) for own in (beliefs, beliefs[relabellings[row, column]])]
    return {"success": scores}


def _columns_of(log_probs: LogProbs, hypotheses: Tensor) -> LogProbs:
    return LogProbs(
        log_probs.log_teacher[:, hypotheses], log_probs.log_learner[:, hypotheses], log_probs.log_data_prior
    )


def _positions(labels: list[str], wanted: list[str]) -> list[int]:
    places = {label: place for place, label in enumerate(labels)}
    return [places[label] for label in wanted]


def _require_same(what: str, described: Mapping[str, str]) -> None:
    (first, expected), *others = described.items()
    for name, found in others:
        if found != expected:
            raise InputError(f"runs with different {what} cannot play: {first} has {expected}, and {name} has {found}")
