"""The parser, with short errors."""

from typing import Any, NoReturn

from lightning.pytorch.cli import LightningArgumentParser

from vcc_lightning.errors import InputError


class BriefParser(LightningArgumentParser):
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs | {"allow_abbrev": False, "prog": "vcc"})

    def error(self, message: str, ex: Exception | None = None) -> NoReturn:
        raise InputError(message) from ex
