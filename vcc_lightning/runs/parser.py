"""The parser, with one-line errors and a short --help."""

import re
from typing import Any, NoReturn

from lightning.pytorch.cli import LightningArgumentParser

from vcc_lightning.errors import InputError
from vcc_lightning.runs.help import PlainFormatter, reword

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
    command: str | None = None  # None for the parser of one class's arguments

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, allow_abbrev=False, prog="vcc", formatter_class=PlainFormatter, **kwargs)

    def error(self, message: str, ex: Exception | None = None) -> NoReturn:
        raise InputError(_one_line(message)) from ex

    def format_help(self, *args: Any, **kwargs: Any) -> str:
        if self.command:
            reword(self, self.command)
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
