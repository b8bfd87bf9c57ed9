"""The parser, with one-line errors and a short --help."""

import argparse
import re
from typing import Any, NoReturn

from lightning.pytorch.cli import LightningArgumentParser

from vcc_lightning.errors import InputError

_TRAINER_FLAGS_IN_HELP = {
    "max_steps": "The run's length. The learning rates follow it.",
    "default_root_dir": "Where runs go, in place of logs/.",
    "precision": "32-true, 64-true or bf16-mixed.",
    "accelerator": "cpu or gpu.",
    "devices": "How many to share the run: GPUs, or processes on a CPU. 1 if unset.",
    "val_check_interval": "Steps between validations. If unset, a tenth of the run, and at least 250.",
}
_TYPE_WORDS = {
    "float": "a number",
    "int": "a whole number",
    "bool": "true or false",
    "list": "a list",
    "str": "text",
}
# The lines of jsonargparse's errors that list what it tried, and not what is wrong.
_NOISE = re.compile(r"Parser key|Does not validate|Subtypes:|Errors:|Given value|Expected a path but|.*NoneType|$")


class BriefParser(LightningArgumentParser):
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        usage = "vcc COMMAND [--config PRESET_OR_FILE] [flags]"
        super().__init__(*args, allow_abbrev=False, prog="vcc", usage=usage, **kwargs)

    def error(self, message: str, ex: Exception | None = None) -> NoReturn:
        raise InputError(_one_line(message)) from ex

    def format_help(self, *args: Any, **kwargs: Any) -> str:
        """The Trainer's forty flags would bury the model's.

        They are hidden no earlier than this, since jsonargparse also leaves a hidden flag out of the saved config.
        """
        for action in self._actions:
            if action.dest == "ckpt_path":
                action.help = "A checkpoint or a run's folder. Its settings come with it."
            elif action.dest.startswith("trainer."):
                action.help = _TRAINER_FLAGS_IN_HELP.get(action.dest.removeprefix("trainer."), argparse.SUPPRESS)
        return super().format_help(*args, **kwargs)


def _one_line(message: str) -> str:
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
