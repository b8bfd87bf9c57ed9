"""The ways in: `vcc.fit`, `vcc.load`, and the commands on a run."""

import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import pandas as pd
from lightning.pytorch import Callback

from vcc_lightning.errors import InputError, require_distinct
from vcc_lightning.runs.checkpoints import StoredRun
from vcc_lightning.runs.command import listed
from vcc_lightning.runs.configs import PRIORS, anchored
from vcc_lightning.runs.continuous import ContinuousEvaluation, ContinuousFit
from vcc_lightning.runs.discrete import DiscreteEvaluation, DiscreteFit
from vcc_lightning.runs.evaluating import EvaluateCommand
from vcc_lightning.runs.fitting import Extras, FitCommand
from vcc_lightning.runs.invocation import Argument, resolve
from vcc_lightning.runs.launch import follow_parent
from vcc_lightning.runs.parser import BriefParser
from vcc_lightning.runs.run import ContinuousRun, DiscreteRun, Run
from vcc_lightning.runs.tasks import TASKS

Config = str | os.PathLike[str]
_FITS: dict[str, type[FitCommand]] = {"mixture": ContinuousFit, "points": ContinuousFit, "lexicon": DiscreteFit}
_EVALUATIONS: dict[str, type[EvaluateCommand]] = {
    "mixture": ContinuousEvaluation,
    "points": ContinuousEvaluation,
    "lexicon": DiscreteEvaluation,
}


def fit(
    config: Config | Sequence[Config] | None = None,
    *,
    table: Any = None,
    model: Mapping[str, Any] | None = None,
    data: Mapping[str, Any] | None = None,
    trainer: Mapping[str, Any] | None = None,
    seed: int | None = None,
    name: str | None = None,
    checkpoint_every: int | None = None,
    ckpt_path: Config | None = None,
) -> Run:
    """`vcc fit` as a function: the same settings, and the same folder.

    Args:
        config: A preset's name or a YAML file, or several to stack. By default `gaussian5`, or `points`
            if there is a `table`.
        table: A DataFrame or an array in place of `data.path`. It is saved in the run's folder.
        model: The `--model.*` settings, as in `{"vocabulary_size": 3, "teacher": {"depth": 1}}`.
        data: The `--data.*` settings.
        trainer: The `--trainer.*` settings. Its `callbacks` may be objects, which config.yaml leaves out.
        seed: The run's seed.
        name: The run goes to `logs/<name>/version_N`.
        checkpoint_every: The steps between writes of last.ckpt.
        ckpt_path: A checkpoint or a run's folder to resume.

    Raises:
        ValueError: For bad input, before anything is written.
        RuntimeError: If the loss turns NaN, a file cannot be written, or SIGTERM stops the run.
        KeyboardInterrupt: On Ctrl-C, once the step is saved.
    """
    if config is None:
        config = [] if table is None else "points"
    configs = [config] if isinstance(config, str | os.PathLike) else config
    arguments: list[Argument] = [f"--config={os.fspath(item)}" for item in configs]

    trainer, data = dict(trainer or {}), _plain(data or {}, "data")
    callbacks = listed(trainer.pop("callbacks", None))
    if described := [callback for callback in callbacks if not isinstance(callback, Callback)]:
        trainer["callbacks"] = described
    for key in ("columns", "long"):
        if isinstance(data.get(key), list):
            data[key] = [str(column) for column in data[key]]
    if table is not None and data.get("path") is not None:
        raise InputError("give either table or data.path, not both")
    given = {
        "model": model,
        "data": data,
        "trainer": trainer,
        "seed_everything": seed,
        "name": name,
        "checkpoint_every": checkpoint_every,
        "ckpt_path": ckpt_path,
    }
    settings = {key: _plain(value, key) for key, value in given.items() if value is not None and value != {}}

    invocation = resolve("fit", [*arguments, anchored(settings, Path.cwd())])
    if invocation.task == "lexicon" and (priors := _labelled_priors(model or {})):
        invocation = resolve("fit", [*arguments, anchored(settings, Path.cwd()), {"model": priors}])
    if table is not None and invocation.task == "mixture":
        raise InputError(
            "a table needs the points task or the lexicon task: call fit('points' or 'discrete', table=...)"
        )
    objects = [callback for callback in callbacks if isinstance(callback, Callback)]
    command = _FITS[invocation.task](invocation, Extras(table, objects))
    return load(command.folder) if command.is_delegated and command.folder else command.result()


def load(path: Config) -> Run:
    """Open a run's folder or a checkpoint, on the CPU and in its own precision. The run's data are not needed."""
    stored = StoredRun.open(Path(path))
    module = restored_module(stored)
    if stored.settings["task"] == "lexicon":
        tables = module.ensemble.first_tables()
        return DiscreteRun(tables, stored.checkpoint["labels"], stored.folder, stored.summary)
    return ContinuousRun(module.pair, module.coordinates, stored.folder, stored.summary)


def restored_module(stored: StoredRun) -> Any:
    module = _instantiated(TASKS[stored.settings["task"]].module, stored.settings["model"], "model")
    module.restore(stored.checkpoint)
    return module


def loaded_data(stored: StoredRun) -> Any:
    """The run's data module, with its input read again."""
    data = _instantiated(TASKS[stored.settings["task"]].datamodule, stored.settings["data"], "data")
    data.load(stored.settings["seed_everything"])
    return data


def fit_with(arguments: Sequence[Argument], extras: Extras) -> FitCommand:
    invocation = resolve("fit", arguments)
    return _FITS[invocation.task](invocation, extras)


def run_command(command: str, flags: Sequence[str]) -> None:
    """`vcc fit`, `validate`, `test` or `predict`."""
    follow_parent()
    if command == "fit":
        fit_with(flags, Extras())
    else:
        invocation = resolve(command, flags)
        _EVALUATIONS[invocation.task](invocation)


def _instantiated(cls: Any, settings: dict[str, Any], key: str) -> Any:
    parser = BriefParser()
    parser.add_lightning_class_args(cls, key)
    return parser.instantiate(parser.parse_object({key: settings}))[key]


def _labelled_priors(model: Mapping[str, Any]) -> dict[str, Any]:
    """On a lexicon a Series is matched by label, unless it has only the default numbering."""
    series = {name: model[name] for name in PRIORS if isinstance(model.get(name), pd.Series)}
    labelled = {name: prior for name, prior in series.items() if not isinstance(prior.index, pd.RangeIndex)}
    for name, prior in labelled.items():
        require_distinct(f"model.{name}", list(prior.index))
    return _plain({name: prior.to_dict() for name, prior in labelled.items()}, "model")


def _plain(value: Any, key: str) -> Any:
    """`value` as YAML can hold it."""
    if isinstance(value, Mapping):
        return {str(name): _plain(item, f"{key}.{name}") for name, item in value.items()}
    if isinstance(value, list | tuple | range):
        return [_plain(item, key) for item in value]
    if isinstance(value, type):
        return f"{value.__module__}.{value.__qualname__}"
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if hasattr(value, "tolist"):
        return _plain(value.tolist(), key)
    if value is None or isinstance(value, str | int | float):
        return value
    raise InputError(
        f"{key} cannot be a {type(value).__name__} object, which config.yaml could not repeat: "
        "give {'class_path': TheClass, 'init_args': {...}}"
    )
