"""The flags of `vcc solve` and `vcc rsa`. Nothing heavy is imported, so that --help is quick."""

from argparse import Namespace, RawDescriptionHelpFormatter
from pathlib import Path

from vcc_lightning.cli.parser import OneLineParser

_DESCRIPTIONS = {
    "solve": "Alternate the two agents' exact best responses, starting from a lexicon.",
    "rsa": "Rational Speech Acts: the speaker (teacher) and the listener (learner).",
}
_EPILOG = """A wide lexicon has data (words) in rows and hypotheses (meanings) in columns:

  word,plain,spectacled,hatted
  face,1,1,1
  glasses,0,1,1
  hat,0,0,1

NUMBERS is a list in the lexicon's order (2,1,1), one with labels
(face=2,glasses=1,hat=1), or a file."""


def parse(command: str, arguments: list[str]) -> Namespace:
    parser = OneLineParser(
        prog=f"vcc {command}",
        usage="%(prog)s [LEXICON] [flags]",
        description=_DESCRIPTIONS[command],
        epilog=_EPILOG,
        formatter_class=RawDescriptionHelpFormatter,
        allow_abbrev=False,
    )
    parser.add_argument(
        "lexicon", nargs="?", type=Path, metavar="LEXICON", help="a text table, .xlsx or .npy (default: the game below)"
    )
    add = parser.add_argument_group("the model").add_argument
    if command == "solve":
        add("--epsilon", type=float, default=1.0, metavar="E", help="the rate's weight, 0 or more (default: 1)")
        add("--rounds", type=int, metavar="N", help="stop after N rounds (default: go to the limit)")
        add("--start", choices=("teacher", "learner"), default="teacher", help="who begins as the lexicon")
        add("--data_prior", metavar="NUMBERS", help="weights over the data (default: uniform)")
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
    add("--hypothesis_prior", metavar="NUMBERS", help="weights over the hypotheses (default: uniform)")
    add("--delta", type=float, default=0.0, metavar="D", help="the marginal KL's weight, 0 to inf (default: 0)")
    add = parser.add_argument_group("the table").add_argument
    add("--transpose", action="store_true", help="the table has hypotheses in rows")
    add("--labels", choices=("both", "rows", "columns", "none"), help="what a wide table labels (default: detect)")
    add("--long", nargs="+", metavar="COLUMN", help="a long table's datum, hypothesis and (optional) weight columns")
    add = parser.add_argument_group("the output").add_argument
    add("--json", action="store_true", help="print every entry and metric as JSON")
    add("--out", type=Path, metavar="DIR", help="write the agents and their plans as CSV, and a heat map")
    flags = parser.parse_args(arguments)
    if flags.long and (len(flags.long) not in (2, 3) or flags.labels):
        parser.error("--long takes 2 or 3 column names, after the file's, and does not go with --labels")
    if flags.lexicon is None and (flags.long or flags.labels):
        parser.error("--long and --labels describe a file, and none was given")
    return flags
