"""The flags of `vcc reproduce`, `vcc sweep` and `vcc crossplay`."""

from argparse import Namespace
from pathlib import Path

from vcc_lightning.cli.parser import OneLineParser, expanded_path
from vcc_lightning.errors import InputError, require_positive
from vcc_lightning.shipped import sweeps

_STUDIES = ("table1", "perturbation", "gaussians")
_SWEEP_FILE = "{base: gaussian5, grid: {model.epsilon: [0.5, 1, 2]}, seeds: [0, 1, 2]}"
_PICKS_UP = "If it is stopped, the same command picks up where it was."


def parse_reproduce(arguments: list[str]) -> Namespace:
    parser = OneLineParser(
        prog="vcc reproduce",
        usage="%(prog)s [STUDY] [flags]",
        description="Repeat the paper's experiments, and write a report that sets each claim beside what was measured.",
        epilog=_PICKS_UP,
        allow_abbrev=False,
    )
    add = parser.add_argument
    add("study", nargs="?", default="all", metavar="STUDY", help=f"{', '.join(_STUDIES)} (default: all of them)")
    add("--recipe", choices=("fast", "paper"), default="fast", help="fast takes minutes (default), and paper hours")
    add("--out", type=expanded_path, metavar="DIR", help="where the report goes (default: logs/reproduce/STUDY-RECIPE)")
    flags = parser.parse_args(arguments)
    if flags.study not in (*_STUDIES, "all"):
        raise InputError(f"unknown study {flags.study!r}. The studies are {', '.join(_STUDIES)}")
    flags.out = flags.out or Path("logs/reproduce", f"{flags.study}-{flags.recipe}")
    return flags


def parse_sweep(arguments: list[str]) -> Namespace:
    parser = OneLineParser(
        prog="vcc sweep",
        usage="%(prog)s --config SWEEP [flags]",
        description="Train every cell of a grid of settings, for each seed. Write runs.csv, figures and a report.",
        epilog=f"A sweep's file, in short: {_SWEEP_FILE}. {_PICKS_UP}",
        allow_abbrev=False,
    )
    add, shipped = parser.add_argument, ", ".join(sweeps())
    add("--config", "-c", action="append", default=[], metavar="SWEEP", help=f"a YAML file, or one of {shipped}")
    add("--out", type=expanded_path, metavar="DIR", help="where the runs and the report go (default: logs/sweeps/NAME)")
    add("--workers", type=int, metavar="N", help="how many runs at once (default: one for each GPU, or each core)")
    flags = parser.parse_args(arguments)
    if len(flags.config) != 1:
        raise InputError(f"give one --config: a YAML file, or one of {shipped}")
    (flags.config,) = flags.config
    if flags.workers is not None:
        require_positive("--workers", flags.workers)
    return flags


def parse_crossplay(arguments: list[str]) -> Namespace:
    parser = OneLineParser(
        prog="vcc crossplay",
        usage="%(prog)s RUN RUN... [flags]",
        description="Score each run's teacher against each run's learner: as they are, and with the data relabelled.",
        allow_abbrev=False,
    )
    add = parser.add_argument
    add("runs", nargs="*", type=expanded_path, metavar="RUN", help="a run's folder, or a checkpoint")
    add(
        "--out",
        type=expanded_path,
        metavar="DIR",
        help="where the figure and tables go (default: logs/crossplay/version_N)",
    )
    flags = parser.parse_intermixed_args(arguments)
    if len(flags.runs) < 2:
        raise InputError("crossplay needs two runs or more (see vcc crossplay --help)")
    return flags
