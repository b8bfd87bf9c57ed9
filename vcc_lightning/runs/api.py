"""The ways in: `vcc.fit`, `vcc.load`, and the commands on a run."""

import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import pandas as pd
from lightning.pytorch import Callback

from vcc_lightning.errors import InputError
from vcc_lightning.factories import plain, plain_prior
from vcc_lightning.runs.command import listed
from vcc_lightning.runs.configs import PRIORS, anchored
from vcc_lightning.runs.evaluating import EvaluateCommand
from vcc_lightning.runs.fitting import Extras, FitCommand
from vcc_lightning.runs.invocation import Argument, resolve
from vcc_lightning.runs.launch import follow_parent
from vcc_lightning.runs.parser import BriefParser
from vcc_lightning.runs.run import Run
from vcc_lightning.runs.stored import StoredRun
from vcc_lightning.runs.tasks import TASKS

Config = str | os.PathLike[str]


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

    trainer, data = dict(trainer or {}), plain(data or {}, "data")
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
    settings = {key: plain(value, key) for key, value in given.items() if value is not None and value != {}}

    invocation = resolve("fit", [*arguments, anchored(settings, Path.cwd())])
    series = {name: model[name] for name in PRIORS if model and isinstance(model.get(name), pd.Series)}
    if invocation.task == "lexicon" and series:
        priors = {name: plain_prior(prior, f"model.{name}") for name, prior in series.items()}
        invocation = resolve("fit", [*arguments, anchored(settings, Path.cwd()), {"model": priors}])
    if table is not None and invocation.task == "mixture":
        raise InputError(
            "a table needs the points task or the lexicon task: call fit('points' or 'discrete', table=...)"
        )
    objects = [callback for callback in callbacks if isinstance(callback, Callback)]
    command = FitCommand(invocation, Extras(table, objects))
    if command.is_delegated and command.folder:
        return load(command.folder)
    return Run(command.model, command.folder, command.summary.values)


def load(path: Config) -> Run:
    """Open a run's folder or a checkpoint, on the CPU and in its own precision. The run's data are not needed."""
    stored = StoredRun.open(path)
    return Run(stored.load_module(), stored.folder, stored.summary)


def loaded_data(stored: StoredRun) -> Any:
    """The run's DataModule, with its input read again."""
    parser = BriefParser()
    parser.add_lightning_class_args(TASKS[stored.settings["task"]].datamodule, "data")
    data = parser.instantiate(parser.parse_object({"data": stored.settings["data"]})).data
    data.load(stored.settings["seed_everything"])
    return data


def fit_with(arguments: Sequence[Argument], extras: Extras) -> FitCommand:
    return FitCommand(resolve("fit", arguments), extras)


def run_command(command: str, flags: Sequence[str]) -> None:
    """`vcc fit`, `validate`, `test` or `predict`."""
    follow_parent()
    if command == "fit":
        fit_with(flags, Extras())
    else:
        EvaluateCommand(resolve(command, flags))
