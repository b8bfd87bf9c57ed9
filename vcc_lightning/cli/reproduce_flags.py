"""The flags of `vcc reproduce`."""

from argparse import Namespace
from pathlib import Path

from vcc_lightning.cli.parser import OneLineParser
from vcc_lightning.errors import InputError

_STUDIES = ("table1", "perturbation", "gaussians")


def parse(arguments: list[str]) -> Namespace:
    parser = OneLineParser(
        prog="vcc reproduce",
        usage="%(prog)s [STUDY] [flags]",
        description="Repeat the paper's experiments, and write a report that sets each claim beside what was measured.",
        epilog="If it is stopped, the same command picks up where it was.",
        allow_abbrev=False,
    )
    add = parser.add_argument
    add("study", nargs="?", default="all", metavar="STUDY", help=f"{', '.join(_STUDIES)} (default: all of them)")
    add("--recipe", choices=("fast", "paper"), default="fast", help="fast takes minutes (default), and paper hours")
    add("--out", type=Path, metavar="DIR", help="where the report goes (default: logs/reproduce/STUDY-RECIPE)")
    flags = parser.parse_args(arguments)
    if flags.study not in (*_STUDIES, "all"):
        raise InputError(f"unknown study {flags.study!r}. The studies are {', '.join(_STUDIES)}")
    flags.out = (flags.out or Path("logs/reproduce", f"{flags.study}-{flags.recipe}")).expanduser()
    return flags
