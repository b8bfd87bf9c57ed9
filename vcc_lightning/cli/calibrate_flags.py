"""The flags of `vcc calibrate`."""

from argparse import Namespace, RawDescriptionHelpFormatter

from vcc_lightning.cli.parser import OneLineParser, expanded_path

_EPILOG = """The games have a row for each pair, and may add hypothesis_prior and cost.
The choices have a row for each trial, and may add count and participant.

  game,datum,hypothesis,weight        game,role,datum,hypothesis
  faces,glasses,spectacled,1          faces,learner,glasses,spectacled
  faces,glasses,hatted,1              faces,teacher,hat,hatted
  faces,hat,hatted,1

A learner (listener) chose the hypothesis, given the datum. A teacher (speaker)
chose the datum."""


def parse(arguments: list[str]) -> Namespace:
    parser = OneLineParser(
        prog="vcc calibrate",
        usage="%(prog)s --games FILE --choices FILE [flags]",
        description="Fit Rational Speech Acts to people's choices by maximum likelihood.",
        epilog=_EPILOG,
        formatter_class=RawDescriptionHelpFormatter,
        allow_abbrev=False,
    )
    add = parser.add_argument_group("the experiment").add_argument
    add("--games", type=expanded_path, required=True, metavar="FILE", help="the lexicons: a text table or .xlsx")
    add("--choices", type=expanded_path, required=True, metavar="FILE", help="what people chose")
    add = parser.add_argument_group("the models: one for each depth and prior_at").add_argument
    several: dict = {"nargs": "+", "action": "extend"}
    add("--depth", type=int, metavar="N", help="levels above the literal listener (default: 1)", **several)
    add("--prior_at", metavar="WHERE", help="the listeners with the prior: every (default), pragmatic, last", **several)
    add("--free", metavar="NAME", help="what to estimate besides alpha: delta, cost, lapse", **several)
    add = parser.add_argument_group("the 95% intervals").add_argument
    add("--bootstrap", type=int, default=200, metavar="N", help="how many samples; 0 skips them (default: 200)")
    add("--seed", type=int, default=0, metavar="N", help="the samples' seed (default: 0)")
    add = parser.add_argument_group("the output").add_argument
    add("--json", action="store_true", help="print the models, best first, as JSON")
    add("--out", type=expanded_path, metavar="DIR", help="write that JSON, each cell's prediction, and figures")
    flags = parser.parse_args(arguments)
    flags.depth, flags.prior_at, flags.free = flags.depth or [1], flags.prior_at or ["every"], flags.free or []
    return flags
