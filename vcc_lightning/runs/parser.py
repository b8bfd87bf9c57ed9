"""The command line of `fit`, `validate`, `test` and `predict`: resolving its configs, its errors and its --help.

The task decides which flags exist, so configs and checkpoints are opened before the parser is built.
"""

import math
import re
import sys
from argparse import SUPPRESS, Action, ArgumentParser
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NoReturn

from jsonargparse import DefaultHelpFormatter
from lightning.pytorch.cli import LightningArgumentParser

from vcc_lightning._utils.files import preset_files
from vcc_lightning.channels.flags import CHANNEL_FLAGS
from vcc_lightning.errors import InputError
from vcc_lightning.runs.configs import DEFAULT_PRESET, PRIORS, Preset, as_yaml, column_names, read_config, resolve_paths
from vcc_lightning.runs.stored import StoredRun
from vcc_lightning.runs.tasks import TASKS

_OPENED_HERE = (
    *("--config", "-c", "--ckpt_path", "--task", "--optimizer", "--lr_scheduler"),
    *(
        "--data.columns",
        "--data.datum_columns",
        "--data.attribute_columns",
        "--data.label_column",
        "--data.holdout_column",
    ),
    *("--data.long", "--data.path", "--model.delta", "--model.init_from"),
    "--trainer.max_epochs",
)
_PRIOR_FLAGS = tuple(f"--model.{name}" for name in PRIORS)
# In a preset, either setting of a pair gives way to the other.
_RIVALS = [("vocabulary_size", "data_dimension"), ("message_length", "data_dimension")]
_RIVALS += [("channel", flag) for flag in CHANNEL_FLAGS]
# Either a word of the command line, or the settings of a config.
Argument = str | dict[str, Any]
_TYPE_WORDS = {
    "float": "a number",
    "int": "a whole number",
    "bool": "true or false",
    "list": "a list",
    "str": "text",
}
# The lines of jsonargparse's errors that list what it tried, and not what is wrong.
_NOISE = re.compile(r"Parser key|Does not validate|Subtypes:|Errors:|Given value|Expected a path but|.*NoneType|$")
_OTHER_TABLE = " For a run on a table, --data.path FILE takes another table."
_PURPOSES = {
    "fit": "Train a teacher and a learner, and score them beside the exact references.",
    "validate": f"Score a checkpoint on the points of its summary.{_OTHER_TABLE}",
    "test": f"Score a checkpoint on new points of its mixture, or otherwise as validate does.{_OTHER_TABLE}",
    "predict": f"Write the teacher's choice for each hypothesis to a CSV file.{_OTHER_TABLE}",
}
_WORDING = {
    "config": "A preset or a YAML file. Several stack, and later ones win.",
    "print_config": "Print every setting, with the rest of the Trainer's, and exit.",
    "seed_everything": "Fixes the weights and the batches. true draws a seed.",
    "ckpt_path": "A checkpoint or a run's folder. Its settings come with it.",
    "model.teacher.help": "List the settings of the class that you name: MLPTeacher, ConvTeacher or GRUTeacher.",
    "model.learner.help": "The same for GaussianLearner, MixtureLearner, ConvLearner, CategoricalLearner or your own.",
    "model.channel.help": "The same for a channel: Symbols, Vectors, Messages or your own.",
    "model.likelihood.help": "The same for a likelihood of your own.",
    "model.optimizer.help": "The same for an optimiser, such as AdamW.",
    "model.lr_scheduler.help": "The same for a scheduler, such as CosineAnnealingLR.",
    "data.marginal.help": "List the settings of the class that you name, such as GaussianMixture.",
    "trainer.max_steps": "The run's length. The learning rates follow it.",
    "trainer.max_epochs": "The run's length in passes over a table or a lexicon, in place of max_steps.",
    "trainer.accumulate_grad_batches": "Batches in each step. The δ term takes each batch's own f_T.",
    "trainer.default_root_dir": "Where runs go, in place of logs/.",
    "trainer.precision": "32-true, 64-true, 16-mixed or bf16-mixed.",
    "trainer.accelerator": "cpu or gpu.",
    "trainer.devices": "How many share the run: GPUs, or processes on a CPU. 1 if unset.",
    "trainer.val_check_interval": "Steps or DD:HH:MM:SS between validations. By default a tenth of the run, or 250.",
}
_ON_A_CHECKPOINT = ("help", "ckpt_path", "out", "exact", "trainer.accelerator", "trainer.devices")
_TITLES = {"model": "the agents", "data": "the hypotheses", "trainer": "the trainer", "ckpt_path": "an earlier run"}


@dataclass(frozen=True)
class Invocation:
    """A command whose task is known, with the arguments for that task's parser."""

    command: str
    task: str
    arguments: list[str]
    stored: StoredRun | None
    is_command_line: bool  # this process's own, which Lightning repeats to start other ranks
    words: list[str]  # as they were typed, so that a file among them is not written over


def resolve(command: str, arguments: Sequence[Argument]) -> Invocation:
    """Open the configs and the checkpoint among `arguments`, and find the task.

    Later arguments win. The checkpoint's settings go first, or else the default preset if no config names a task.
    """
    opened = list(_opened(arguments, _OPENED_HERE))
    configs = [argument for argument in opened if isinstance(argument, dict)]
    checkpoints = [path for config in configs if (path := config.pop("ckpt_path", None))]
    stored = StoredRun.open(str(checkpoints[-1]), to_resume=command == "fit") if checkpoints else None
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
    opened = _without_overruled_data(opened)
    if _counts_epochs(opened):
        # The task's usual number of steps would cut the epochs short.
        opened.insert(0, {"trainer": {"max_steps": -1}})
    for config in configs:
        _read_infinite_delta(config)
    words = [item if isinstance(item, str) else f"--config={as_yaml(item)}" for item in opened if item != {}]
    typed = [word.split("=", 1)[-1] if word.startswith("-") else word for word in arguments if isinstance(word, str)]
    return Invocation(command, tasks[0], [command, *words], stored, sys.argv[1:] == [command, *arguments], typed)


def _opened(arguments: Sequence[Argument], flags: Sequence[str]) -> Iterator[Argument]:
    """`arguments`, with each of `flags` and its value replaced by the settings that it stands for."""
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
            case "--data.label_column" | "--data.holdout_column":
                yield {"data": {flag.removeprefix("--data."): None if value == "null" else value}}
            case "--data.columns" | "--data.long" | "--data.datum_columns" | "--data.attribute_columns":
                yield {"data": {flag.removeprefix("--data."): column_names(flag, value)}}
            case _ if flag in _PRIOR_FLAGS:
                yield resolve_paths(
                    {"model": {flag.removeprefix("--model."): None if value == "null" else value}}, Path()
                )
            case "--data.path":
                yield {"data": {"path": str(Path(value).expanduser().resolve())}}
            case "--model.init_from":
                yield resolve_paths({"model": {"init_from": None if value == "null" else value}}, Path())
            case "--trainer.max_epochs":
                yield {"trainer": {"max_epochs": None if value == "null" else value}}
            case "--optimizer" | "--lr_scheduler":
                raise InputError(f"{flag} is a setting of the model here: write --model.{flag.removeprefix('--')}")
            case "--model.delta":
                yield {"model": {"delta": value}}
            case _:
                yield {flag.removeprefix("--"): value}


def _without_overruled_data(arguments: list[Argument]) -> list[Argument]:
    """`arguments`, where a preset's kind of data gives way to the other kind, if a later argument asks for that."""
    kept: list[Argument] = []
    later: set[str] = set()
    for argument in reversed(arguments):
        model = argument.get("model") if isinstance(argument, dict) else None
        if isinstance(argument, Preset) and model:
            overruled = {name for pair in _RIVALS for name, rival in (pair, pair[::-1]) if f"--model.{rival}" in later}
            model = {name: value for name, value in model.items() if name not in overruled}
            argument = argument | {"model": model}
        if isinstance(model, dict):
            later |= {f"--model.{name}" for name, value in model.items() if value is not None}
        elif isinstance(argument, str):
            later.add(".".join(argument.partition("=")[0].split(".")[:2]))
        kept.insert(0, argument)
    return kept


def _for_scoring(settings: dict[str, Any]) -> dict[str, Any]:
    """`settings` with only the trainer's precision, since the run's devices may not exist here."""
    return settings | {"trainer": {key: value for key, value in settings["trainer"].items() if key == "precision"}}


def _counts_epochs(arguments: Sequence[Argument]) -> bool:
    trainers = [
        item["trainer"] for item in arguments if isinstance(item, dict) and isinstance(item.get("trainer"), dict)
    ]
    return [None, *(trainer["max_epochs"] for trainer in trainers if "max_epochs" in trainer)][-1] is not None


def _names_a_table(config: dict[str, Any]) -> bool:
    return isinstance(config.get("data"), dict) and bool({"path", "columns"} & config["data"].keys())


def _read_infinite_delta(config: dict[str, Any]) -> None:
    """Read δ = inf as a number, so that the model can give its advice. The parser would take it for text."""
    model = config.get("model")
    if isinstance(model, dict) and str(model.get("delta")).lower() in ("inf", "infinity"):
        model["delta"] = math.inf


class BriefParser(LightningArgumentParser):
    """Lightning's parser, with one-line errors and a short --help."""

    command: str | None = None  # None for the parser of one class's arguments

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, allow_abbrev=False, prog="vcc", formatter_class=_HelpFormatter, **kwargs)

    def error(self, message: str, ex: Exception | None = None) -> NoReturn:
        raise InputError(_one_line(message)) from ex

    def format_help(self, *args: Any, **kwargs: Any) -> str:
        if self.command:
            _rewrite_help(self, self.command)
        return super().format_help(*args, **kwargs)


def _one_line(message: str) -> str:
    """Shorten an error of jsonargparse's, which gives the setting and the cause only as text."""
    # Each level of the parser wraps the error of the level below.
    message = message.removeprefix('Parser key "config": ')
    keys = re.findall(r'Parser key "([^"]+)"', message)
    if not keys:
        return " ".join(message.split())
    lines = (line.strip().removeprefix("- ") for line in message.splitlines())
    text = ", or ".join(dict.fromkeys(line[0].lower() + line[1:] for line in lines if not _NOISE.match(line)))
    text = re.sub(r"a <class '(\w+)'>", lambda match: _TYPE_WORDS.get(match[1], match[1]), text)
    text = re.sub(r"a typing.Literal\[(.*?)\]", r"one of \1", text)
    text = re.sub(r"<class '(.*?)'>", r"\1", re.sub(r"type collections.* callable class: ", "", text))
    text = re.sub(r"\.+ Got value:", "; got", text).replace(", or expected", ", or")
    return f"{'.'.join(keys)}: {text}" if text else " ".join(message.split())


class _HelpFormatter(DefaultHelpFormatter):
    def _get_help_string(self, action: Action) -> str:
        is_plain = isinstance(action.default, int | float | str) and action.default not in (SUPPRESS, "auto")
        return (action.help or "") + (" (default: %(default)s)" if is_plain else "")


def _rewrite_help(parser: ArgumentParser, command: str) -> None:
    """Reword and hide flags just before --help is printed. A flag that is hidden earlier is left out of config.yaml."""
    parser.description = _PURPOSES[command]
    if command == "fit":
        parser.usage = "vcc fit [--config PRESET_OR_FILE] [flags]"
        parser.epilog = f"The presets are {', '.join(preset_files())}. A preset replaces some of these defaults."
    else:
        parser.usage = f"vcc {command} --ckpt_path RUN [flags]"
    for group in parser._action_groups:
        for action in group._group_actions:
            group.title = _TITLES.get(action.dest, group.title)
            action.help = _WORDING.get(action.dest, action.help) if _is_shown(action.dest, command) else SUPPRESS
            action.option_strings = [flag for flag in action.option_strings if not flag.endswith("+")]


def _is_shown(setting: str, command: str) -> bool:
    if command != "fit":
        return setting in _ON_A_CHECKPOINT
    # The Trainer's forty flags would bury the model's.
    return setting in _WORDING or (setting not in _TITLES and not setting.startswith("trainer."))
