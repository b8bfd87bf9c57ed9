"""From what the user typed to the arguments that the parser sees.

The task decides which flags exist, so configs and checkpoints are opened before the parser is built.
"""

import math
import sys
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from vcc_lightning.errors import InputError
from vcc_lightning.runs.configs import DEFAULT_PRESET, PRIORS, anchored, column_names, read_config
from vcc_lightning.runs.folder import as_yaml
from vcc_lightning.runs.stored import StoredRun
from vcc_lightning.runs.tasks import TASKS

_OPENED_HERE = (
    *("--config", "-c", "--ckpt_path", "--task", "--optimizer", "--lr_scheduler"),
    *("--data.columns", "--data.long", "--data.path", "--model.delta", "--model.init_from"),
    "--trainer.max_epochs",
)
_PRIOR_FLAGS = tuple(f"--model.{name}" for name in PRIORS)

# Either a word of the command line, or the settings of a config.
Argument = str | dict[str, Any]


@dataclass(frozen=True)
class Invocation:
    command: str
    task: str
    arguments: list[str]
    stored: StoredRun | None
    is_command_line: bool  # this process's own, which Lightning repeats to start other ranks


def resolve(command: str, arguments: Sequence[Argument]) -> Invocation:
    """Later arguments win. The checkpoint's settings, or else the default preset if no task is named, go first."""
    opened = list(_opened(arguments, _OPENED_HERE))
    configs = [argument for argument in opened if isinstance(argument, dict)]
    checkpoints = [path for config in configs if (path := config.pop("ckpt_path", None))]
    stored = StoredRun.open(str(checkpoints[-1])) if checkpoints else None
    if stored:
        opened.insert(0, stored.settings if command == "fit" else _for_scoring(stored.settings))
    elif not any("task" in config for config in configs):
        opened.insert(0, read_config(DEFAULT_PRESET))

    tasks = list(dict.fromkeys(str(item["task"]) for item in opened if isinstance(item, dict) and "task" in item))
    for task in tasks:
        if task not in TASKS:
            raise InputError(f"unknown task {task!r}. The tasks are {', '.join(TASKS)}")
    if len(tasks) > 1:
        sources = "the checkpoint and the configs" if stored else "the configs"
        raise InputError(f"{sources} name different tasks: {' and '.join(tasks)}")
    if tasks == ["mixture"] and any(_names_a_table(config) for config in configs):
        raise InputError("a table needs its task: start with --config points, or for a lexicon --config discrete")
    if tasks == ["lexicon"]:
        opened = list(_opened(opened, _PRIOR_FLAGS))
    if tasks == ["mixture"]:
        opened.insert(0, {"data": {"marginal": {"class_path": "vcc_lightning.GaussianMixture"}}})
    if _counts_epochs(opened):
        # The task's usual number of steps would cut the epochs short.
        opened.insert(0, {"trainer": {"max_steps": -1}})
    for config in configs:
        _read_infinite_delta(config)
    words = [item if isinstance(item, str) else f"--config={as_yaml(item)}" for item in opened if item != {}]
    return Invocation(command, tasks[0], [command, *words], stored, sys.argv[1:] == [command, *arguments])


def _opened(arguments: Sequence[Argument], flags: Sequence[str]) -> Iterator[Argument]:
    remaining = iter(arguments)
    for argument in remaining:
        if isinstance(argument, dict) or argument.partition("=")[0] not in flags:
            yield argument
            continue
        flag, joined, value = argument.partition("=")
        value = value if joined else str(next(remaining, ""))
        if not value or value.startswith("--"):
            raise InputError(f"{flag} needs a value")
        match flag:
            case "--config" | "-c":
                yield read_config(value)
            case "--data.columns" | "--data.long":
                yield {"data": {flag.removeprefix("--data."): column_names(flag, value)}}
            case _ if flag in _PRIOR_FLAGS:
                yield anchored({"model": {flag.removeprefix("--model."): None if value == "null" else value}}, Path())
            case "--data.path":
                yield {"data": {"path": str(Path(value).expanduser().resolve())}}
            case "--model.init_from":
                yield anchored({"model": {"init_from": None if value == "null" else value}}, Path())
            case "--trainer.max_epochs":
                yield {"trainer": {"max_epochs": None if value == "null" else value}}
            case "--optimizer" | "--lr_scheduler":
                raise InputError(f"{flag} is a setting of the model here: write --model.{flag.removeprefix('--')}")
            case "--model.delta":
                yield {"model": {"delta": value}}
            case _:
                yield {flag.removeprefix("--"): value}


def _for_scoring(settings: dict[str, Any]) -> dict[str, Any]:
    """Of the trainer, only the precision bears on a score. The run's devices may not exist here."""
    return settings | {"trainer": {key: value for key, value in settings["trainer"].items() if key == "precision"}}


def _counts_epochs(arguments: Sequence[Argument]) -> bool:
    trainers = [
        item["trainer"] for item in arguments if isinstance(item, dict) and isinstance(item.get("trainer"), dict)
    ]
    return [None, *(trainer["max_epochs"] for trainer in trainers if "max_epochs" in trainer)][-1] is not None


def _names_a_table(config: dict[str, Any]) -> bool:
    return isinstance(config.get("data"), dict) and bool({"path", "columns"} & config["data"].keys())


def _read_infinite_delta(config: dict[str, Any]) -> None:
    """The parser takes `inf` for text, which would hide the model's own advice about it."""
    model = config.get("model")
    if isinstance(model, dict) and str(model.get("delta")).lower() in ("inf", "infinity"):
        model["delta"] = math.inf
