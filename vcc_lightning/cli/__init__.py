"""The `vcc` command."""

import gc
import io
import math
import os
import sys
from collections.abc import Sequence
from contextlib import redirect_stderr, redirect_stdout
from typing import Any, cast

from vcc_lightning import __version__
from vcc_lightning._utils.resources import cpu_count, cpu_quota
from vcc_lightning.cli import flags
from vcc_lightning.errors import InputError, RunError, printable

_COMMANDS = {
    "fit": "train a teacher and a learner",
    "validate": "score a checkpoint on the points of its summary",
    "test": "score a checkpoint on new points",
    "predict": "write the teacher's choice for each hypothesis to a CSV file",
    "encode": "write the likeliest datum for each hypothesis to a file of ids",
    "decode": "write what the learner recovers from a file of ids",
    "export": "write the encoder and the decoder as programs that need only torch",
    "solve": "find the exact teacher and learner for a lexicon",
    "rsa": "find the speaker and the listener of Rational Speech Acts",
    "teach": "teach a hypothesis over rounds, and follow the learner's belief",
    "frontier": "trace the most efficient languages, and place real ones beside them",
    "calibrate": "estimate alpha and the other parameters from people's choices",
    "sweep": "train over a grid of settings and seeds, and write a report",
    "crossplay": "score each run's teacher against each run's learner",
    "reproduce": "repeat the paper's experiments, and write a report on its claims",
}
_HELP = "\n".join(
    [
        "usage: vcc COMMAND [flags]",
        "",
        "Cooperative communication between a teacher and a learner.",
        "",
        *(f"  {name:<11}{purpose}" for name, purpose in _COMMANDS.items()),
        "",
        "`vcc COMMAND --help` lists its flags. Those of `fit` depend on the task:",
        "add `--config points` for a table of points, or `--config discrete` for a",
        "lexicon, before `--help`.",
    ]
)


def main(arguments: Sequence[str] | None = None) -> int:
    """Run a command, and return its exit status."""
    command, *rest = (sys.argv[1:] if arguments is None else arguments) or ["--help"]
    if command in ("-h", "--help", "--version"):
        print(f"vcc {__version__}" if command == "--version" else _HELP)
        return 0
    if isinstance(sys.stdout, io.TextIOWrapper):
        # Labels and Greek letters must not end a command whose output is in a narrow encoding.
        sys.stdout.reconfigure(errors="backslashreplace")
    from vcc_lightning._utils.terminal import PatientOutput

    output, errors = (cast(Any, PatientOutput(stream)) for stream in (sys.stdout, sys.stderr))
    with redirect_stdout(output), redirect_stderr(errors):
        try:
            _run(command, rest)
            output.flush()
            if output.error:
                raise RunError(f"cannot write the output: {output.error.strerror}")
        except (InputError, RunError, OSError, KeyboardInterrupt) as error:
            output.flush()
            print(f"vcc: error: {printable(str(error)) or 'interrupted'}", file=sys.stderr)
            return 2 if isinstance(error, InputError) else 1
    return 0


def _run(command: str, arguments: list[str]) -> None:
    """Parse, then import and call one function. Torch takes seconds to import, which a mistyped flag should not pay."""
    if command not in _COMMANDS:
        raise InputError(f"unknown command {command!r}. The commands are {', '.join(_COMMANDS)}")
    # So that a class_path can name a module in the working directory, as it can under `python -m`.
    if "" not in sys.path:
        sys.path.append("")
    if cpu_quota() < math.inf:
        # Torch would start a thread for each of the host's cores.
        os.environ.setdefault("OMP_NUM_THREADS", str(cpu_count()))
    if command in ("sweep", "reproduce"):
        # Their runs are not the tasks of a SLURM job, and must not wait for those.
        os.environ.pop("SLURM_NTASKS", None)
    if command in ("solve", "rsa", "teach"):
        parsed = flags.parse_lexicon_command(command, arguments)
        from vcc_lightning.cli.exact import solve_command, teach_command

        (teach_command if command == "teach" else solve_command)(command, parsed)
    elif command in ("encode", "decode", "export"):
        parsed = flags.parse_codec(command, arguments, _COMMANDS[command])
        from vcc_lightning.cli.codec import codec_command

        codec_command(command, parsed)
    elif command == "frontier":
        parsed = flags.parse_frontier(arguments)
        from vcc_lightning.cli.frontier import frontier_command

        frontier_command(parsed)
    elif command == "calibrate":
        parsed = flags.parse_calibrate(arguments)
        from vcc_lightning.cli.calibrate import calibrate_command

        calibrate_command(parsed)
    elif command == "reproduce":
        parsed = flags.parse_reproduce(arguments)
        from vcc_lightning.studies.reproduce import reproduce

        reproduce(parsed.study, parsed.recipe, parsed.out, parsed.workers)
    elif command == "sweep":
        parsed = flags.parse_sweep(arguments)
        from vcc_lightning.studies.sweep import sweep

        sweep(parsed.config, parsed.out, parsed.workers)
    elif command == "crossplay":
        parsed = flags.parse_crossplay(arguments)
        from vcc_lightning.studies.crossplay import crossplay

        crossplay(parsed.runs, parsed.out)
    else:
        from vcc_lightning.runs.api import run_command

        if not gc.get_freeze_count():
            # Otherwise each full collection, and the exit, walks all that torch and Lightning imported.
            gc.freeze()
        run_command(command, arguments)
