"""The parser of the commands that are not a LightningCLI."""

from argparse import ArgumentParser
from pathlib import Path
from typing import NoReturn

from vcc_lightning.errors import InputError


class OneLineParser(ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise InputError(f"{message} (see {self.prog} --help)")


def expanded_path(text: str) -> Path:
    return Path(text).expanduser()
