"""The flags of the commands that are not a LightningCLI. Nothing heavy is imported, so that --help is quick."""

from argparse import ArgumentParser, Namespace, RawDescriptionHelpFormatter
from collections.abc import Callable
from pathlib import Path
from typing import NoReturn

from vcc_lightning._utils.files import sweep_files
from vcc_lightning.errors import InputError, require_positive

_DESCRIPTIONS = {
    "solve": "Alternate the two agents' exact best responses, starting from a lexicon.",
    "teach": "Teach one hypothesis over several rounds, and follow the learner's belief.",
    "rsa": "Rational Speech Acts: the speaker (teacher) and the listener (learner).",
}
_FILE = "a text table, .xlsx or .npy (default: the game below)"
_OUT = {"teach": "write the belief in each round as CSV, and a figure"}
_SOLVE_EPILOG = """A wide lexicon has data (words) in rows and hypotheses (meanings) in columns:

  word,plain,spectacled,hatted
  face,1,1,1
  glasses,0,1,1
  hat,0,0,1

NUMBERS is a list in the lexicon's order (2,1,1), one with labels
(face=2,glasses=1,hat=1), or a file."""
_CALIBRATE_EPILOG = """The games have a row for each pair, and may add hypothesis_prior, cost,
context, context_prior, question and any number of utility_NAME.
The choices have a row for each trial, and may add count and participant.

  game,datum,hypothesis,weight        game,role,datum,hypothesis
  faces,glasses,spectacled,1          faces,learner,glasses,spectacled
  faces,glasses,hatted,1              faces,teacher,hat,hatted
  faces,hat,hatted,1

A learner (listener) chose the hypothesis, given the datum. A teacher (speaker)
chose the datum."""
_FRONTIER_EPILOG = """The beliefs have observations in rows and hypotheses in columns. The languages
have a row for each datum that was used for an observation.

  seen,few,some,many        language,datum,observation,count
  left,8,2,0                english,low,left,12
  right,0,3,7               english,high,right,9"""
_STUDIES = ("table1", "perturbation", "gaussians")
_SWEEP_FILE = "{base: gaussian5, grid: {model.epsilon: [0.5, 1, 2]}, seeds: [0, 1, 2]}"
_PICKS_UP = "If it is stopped, the same command picks up where it was."


class OneLineParser(ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise InputError(f"{message} (see {self.prog} --help)")


def expanded_path(text: str) -> Path:
    return Path(text).expanduser()


def depth(text: str) -> int | str:
    return "limit" if text.lower() == "limit" else int(text)


def parse_lexicon_command(command: str, arguments: list[str]) -> Namespace:
    parser = OneLineParser(
        prog=f"vcc {command}",
        usage=f"%(prog)s [LEXICON{'...' if command == 'rsa' else ''}] [flags]",
        description=_DESCRIPTIONS[command],
        epilog=_SOLVE_EPILOG,
        formatter_class=RawDescriptionHelpFormatter,
        allow_abbrev=False,
    )
    if command == "rsa":
        parser.add_argument("lexicons", nargs="*", type=Path, metavar="LEXICON", help=f"{_FILE}. Several are contexts")
    else:
        parser.add_argument("lexicon", nargs="?", type=Path, metavar="LEXICON", help=_FILE)
    add = parser.add_argument_group("the model").add_argument
    if command == "solve":
        add("--epsilon", type=float, default=1.0, metavar="E", help="the rate's weight, 0 or more (default: 1)")
        add("--rounds", type=int, metavar="N", help="stop after N rounds (default: go to the limit)")
        add("--start", choices=("teacher", "learner"), default="teacher", help="who begins as the lexicon")
        add("--data_prior", metavar="NUMBERS", help="weights over the data (default: uniform)")
    elif command == "teach":
        add("--target", required=True, metavar="H", help="the hypothesis to teach")
        add("--rounds", type=int, metavar="N", help="how many data are shown (default: 20)")
        add("--agents", default="cooperative", metavar="KIND", help="cooperative (default) or literal")
        add("--episodes", type=int, default=1000, metavar="N", help="how often it is played (default: 1000)")
        add("--seed", type=int, default=0, metavar="N", help="the seed of the teacher's draws (default: 0)")
        add("--shown", nargs="+", metavar="DATUM", help="show these data, in place of the teacher's draws")
    else:
        add("--alpha", type=float, default=1.0, metavar="A", help="the speaker's rationality, 0 to inf (default: 1)")
        add("--depth", type=int, default=1, metavar="N", help="levels above the literal listener (default: 1)")
        add(
            "--prior_at",
            default="every",
            metavar="WHERE",
            help="the listeners that use the prior: every (default), pragmatic or last",
        )
        add("--data_costs", metavar="NUMBERS", help="a penalty for each datum (default: 0)")
        add("--context_prior", metavar="NUMBERS", help="weights over the contexts (default: the file's, or 1)")
        add(
            "--observations",
            nargs="+",
            type=expanded_path,
            metavar="FILE",
            help="P(o|h), with what the speaker sees in rows. Several are contexts",
        )
    add("--hypothesis_prior", metavar="NUMBERS", help="weights over the hypotheses (default: uniform)")
    if command != "teach":
        add("--delta", type=float, default=0.0, metavar="D", help="the marginal KL's weight, 0 to inf (default: 0)")
    add_to_table = _add_table_flags(parser, "datum")
    if command != "teach":
        add_to_table(
            "--sparse", action="store_const", const=True, help="keep to the stored pairs (default: if it is too large)"
        )
    add = parser.add_argument_group("the output").add_argument
    add("--json", action="store_true", help="print the whole result as JSON")
    add(
        "--out",
        type=Path,
        metavar="DIR",
        help=_OUT.get(command, "write the agents and their plans as CSV, and a heat map"),
    )
    flags = parser.parse_args(arguments)
    _require_long_names(parser, flags)
    if command != "rsa":
        flags.lexicons = [flags.lexicon] if flags.lexicon else []
    if not flags.lexicons and (flags.long or flags.labels):
        parser.error("--long and --labels describe a file, and none was given")
    return flags


def _add_table_flags(parser: ArgumentParser, row: str) -> Callable[..., object]:
    """Add the flags for a table whose rows are each a `row`. Returns the function that adds more to their group."""
    add = parser.add_argument_group("the table").add_argument
    add("--transpose", action="store_true", help="the table has hypotheses in rows")
    add("--labels", choices=("both", "rows", "columns", "none"), help="what a wide table labels (default: detect)")
    add("--long", nargs="+", metavar="COLUMN", help=f"a long table's {row}, hypothesis and (optional) weight columns")
    return add


def _require_long_names(parser: ArgumentParser, flags: Namespace) -> None:
    if flags.long and (len(flags.long) not in (2, 3) or flags.labels):
        parser.error("--long takes 2 or 3 column names, after the file's, and does not go with --labels")


def parse_frontier(arguments: list[str]) -> Namespace:
    parser = OneLineParser(
        prog="vcc frontier",
        usage="%(prog)s BELIEFS [flags]",
        description="Trace the information bottleneck, and place languages beside it.",
        epilog=_FRONTIER_EPILOG,
        formatter_class=RawDescriptionHelpFormatter,
        allow_abbrev=False,
    )
    add = parser.add_argument
    add("beliefs", type=expanded_path, metavar="BELIEFS", help="b(h|o): a text table, .xlsx or .npy")
    add("--languages", type=expanded_path, metavar="FILE", help="how often each language says what")
    add("--observation_prior", metavar="NUMBERS", help="weights over the observations (default: uniform)")
    add("--epsilons", nargs="+", type=float, metavar="E", help="the rate's weights (default: the whole curve)")
    add("--permutations", type=int, default=0, metavar="N", help="set each language against N permuted copies of it")
    add("--seed", type=int, default=0, metavar="N", help="the seed of those permutations (default: 0)")
    _add_table_flags(parser, "observation")
    add = parser.add_argument_group("the output").add_argument
    add("--json", action="store_true", help="print the curve and the languages' table as JSON")
    add("--out", type=expanded_path, metavar="DIR", help="write both as CSV, and a figure")
    _require_long_names(parser, flags := parser.parse_args(arguments))
    if flags.permutations and not flags.languages:
        parser.error("--permutations needs --languages")
    return flags


def parse_calibrate(arguments: list[str]) -> Namespace:
    parser = OneLineParser(
        prog="vcc calibrate",
        usage="%(prog)s --games FILE --choices FILE [flags]",
        description="Fit Rational Speech Acts to people's choices by maximum likelihood.",
        epilog=_CALIBRATE_EPILOG,
        formatter_class=RawDescriptionHelpFormatter,
        allow_abbrev=False,
    )
    add = parser.add_argument_group("the experiment").add_argument
    add("--games", type=expanded_path, required=True, metavar="FILE", help="the lexicons: a text table or .xlsx")
    add("--choices", type=expanded_path, required=True, metavar="FILE", help="what people chose")
    add = parser.add_argument_group("the models: one for each depth and prior_at").add_argument
    several: dict = {"nargs": "+", "action": "extend"}
    add("--depth", type=depth, metavar="N", help="levels above the literal listener, or limit (default: 1)", **several)
    add("--prior_at", metavar="WHERE", help="the listeners with the prior: every (default), pragmatic, last", **several)
    add(
        "--free",
        metavar="NAME",
        help="what to estimate besides alpha: delta, cost, lapse, utility_NAME, context_prior, informativity",
        **several,
    )
    add("--leave_out_false", action="store_true", help="drop choices that a zero rules out, and do not free lapse")
    add(
        "--random_effects",
        metavar="NAME",
        default=[],
        help="let one or two parameters differ between people",
        **several,
    )
    add("--by", metavar="COLUMN", help="also fit each participant, or each value of another column")
    add("--folds", type=int, metavar="N", help="also score each model by cross-validation")
    add = parser.add_argument_group("the 95% intervals").add_argument
    add("--bootstrap", type=int, default=200, metavar="N", help="how many samples; 0 skips them (default: 200)")
    add("--seed", type=int, default=0, metavar="N", help="the seed of the samples and the folds (default: 0)")
    add = parser.add_argument_group("the output").add_argument
    add("--json", action="store_true", help="print the models, best first, as JSON")
    add("--out", type=expanded_path, metavar="DIR", help="write that JSON, each cell's prediction, and figures")
    flags = parser.parse_args(arguments)
    flags.depth, flags.prior_at, flags.free = flags.depth or [1], flags.prior_at or ["every"], flags.free or []
    return flags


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
    add("--workers", type=int, metavar="N", help="how many runs at once (default: one for each GPU, or else 1)")
    flags = parser.parse_args(arguments)
    if flags.workers is not None:
        require_positive("--workers", flags.workers)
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
    add, shipped = parser.add_argument, ", ".join(sweep_files())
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


def parse_codec(command: str, arguments: list[str], purpose: str) -> Namespace:
    parser = OneLineParser(prog=f"vcc {command}", description=f"{purpose.capitalize()}.", allow_abbrev=False)
    add = parser.add_argument
    add("--ckpt_path", type=expanded_path, required=True, metavar="RUN", help="a run's folder, or a checkpoint")
    if command == "encode":
        add(
            "file", nargs="?", type=expanded_path, help="a table, an array or a folder of pictures (default: the run's)"
        )
        add("--unique", action="store_true", help="give every row a message of its own")
    elif command == "decode":
        add("file", type=expanded_path, help="the .npy or .csv file that vcc encode wrote")
    add(
        "--out", type=expanded_path, required=True, help="a folder" if command == "export" else "an .npy or a .csv file"
    )
    flags = parser.parse_args(arguments)
    if command != "export" and flags.out.suffix.lower() not in (".npy", ".csv"):
        raise InputError(f"--out must end in .npy or .csv; got {flags.out}")
    return flags
