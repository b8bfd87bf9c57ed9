"""`vcc solve`, `vcc rsa` and `vcc teach`, which need no training and load no Lightning."""

import json
import warnings
from argparse import Namespace
from pathlib import Path
from typing import Any

import pandas as pd

from vcc_lightning._utils.files import recorded_files, save_png
from vcc_lightning._utils.terminal import log_progress
from vcc_lightning.cli.output import print_result, printed_warnings, require_inputs_kept, stale_files
from vcc_lightning.errors import InputError, RunError, format_labels, require_distinct
from vcc_lightning.evaluation.lessons import by_round, lesson_figure, lesson_json, lesson_text
from vcc_lightning.evaluation.solutions import CONTEXT_TABLES, MATRICES, short_label, solution_json, solution_text
from vcc_lightning.exact.api import rsa, solve
from vcc_lightning.exact.results import ContextSpeechActs
from vcc_lightning.exact.teaching import teach
from vcc_lightning.tables.doubts import refuse_doubts
from vcc_lightning.tables.games import ReferenceGame
from vcc_lightning.tables.lexicon import names_a_file, open_lexicon, read_numbers
from vcc_lightning.tables.reading import file_and_sheet
from vcc_lightning.tables.writing import write_csv, write_labelled

_HEAT_MAP, _ROUNDS, _BELIEF = "heat_map.png", "rounds.csv", "belief.png"
_SOLVER_SETTINGS = {
    "solve": ("epsilon", "delta", "rounds", "start"),
    "rsa": ("alpha", "delta", "depth", "prior_at"),
    "teach": ("target", "rounds", "agents", "episodes", "seed", "shown"),
}
_VECTORS = ("data_prior", "hypothesis_prior", "data_costs", "context_prior")
_EXAMPLE_LEXICON = pd.DataFrame(
    [[1, 1, 1], [0, 1, 1], [0, 0, 1]], ["face", "glasses", "hat"], ["plain", "spectacled", "hatted"]
)


def solve_command(command: str, flags: Namespace) -> None:
    out, settings = flags.out and flags.out.expanduser(), {n: getattr(flags, n) for n in _SOLVER_SETTINGS[command]}
    with printed_warnings() as notes:
        files = [*(f"{name}.csv" for name in MATRICES), _HEAT_MAP]
        of_contexts = [f"{name}.csv" for name in CONTEXT_TABLES]
        arguments, readings = _arguments(command, flags, files)
        with log_progress("solving"), warnings.catch_warnings():
            # The reader has spoken of them.
            warnings.filterwarnings("ignore", ".* holds the totals")
            result = (solve if command == "solve" else rsa)(**arguments, **settings, sparse=flags.sparse)
    if "observations" in arguments:
        settings["observations"] = result.teacher.columns.tolist()  # type: ignore[union-attr]
    if out:
        if isinstance(result, ContextSpeechActs):
            require_inputs_kept(out, files := files + of_contexts, _input_files(flags))
        with recorded_files(out, files, stale_files(out, of_contexts, _input_files(flags))):
            readings.append(f"Wrote {_write_solution(out, result, settings)} tables and {_HEAT_MAP} to {out}")
    shown = solution_json(result, settings, notes) if flags.json else [f"\n{solution_text(result, settings)}\n"]
    print_result(shown, readings, flags)
    if not result.converged and settings.get("rounds") is None:
        raise RunError("the answer above did not converge")


def teach_command(command: str, flags: Namespace) -> None:
    out, settings = flags.out and flags.out.expanduser(), {n: getattr(flags, n) for n in _SOLVER_SETTINGS[command]}
    with printed_warnings() as notes:
        arguments, readings = _arguments(command, flags, [_ROUNDS, _BELIEF])
        with log_progress("teaching"), warnings.catch_warnings():
            warnings.filterwarnings("ignore", ".* holds the totals")
            result = teach(**arguments, **settings)
    rounds = by_round(result, arguments["lexicon"].columns.get_loc(flags.target))
    if out:
        with recorded_files(out, [_ROUNDS, _BELIEF]):
            write_csv(rounds, out / _ROUNDS)
            save_png(lesson_figure(result, rounds, settings), out / _BELIEF)
        readings.append(f"Wrote {_ROUNDS} and {_BELIEF} to {out}")
    if flags.json:
        text = json.dumps(lesson_json(result, arguments["lexicon"], settings, notes), allow_nan=False)
    else:
        text = f"\n{lesson_text(result, rounds, settings)}"
    print_result([text, "\n"], readings, flags)
    if not result.converged:
        raise RunError("the answer above did not converge")


def _arguments(command: str, flags: Namespace, outputs: list[str]) -> tuple[dict[str, Any], list[str]]:
    """The lexicon, the priors and the costs as keyword arguments, and a line on how each file was read."""
    texts = {name: text for name in _VECTORS if (text := getattr(flags, name, None)) is not None}
    readings: list[str] = []
    vectors: dict[str, Any] = {name: read_numbers(f"--{name}", text, readings.append) for name, text in texts.items()}
    if flags.out:
        require_inputs_kept(flags.out.expanduser(), outputs, _input_files(flags))
    with log_progress("reading"):
        form = {"long": flags.long, "labels": flags.labels, "contexts": command == "rsa" and len(flags.lexicons) == 1}
        is_dense = len(flags.lexicons) != 1 or getattr(flags, "observations", None)
        sparse = False if is_dense else getattr(flags, "sparse", False)
        files = [open_lexicon(path.expanduser(), **form, sparse=sparse) for path in flags.lexicons]
    refuse_doubts([doubt for file in files for doubt in file.doubts])
    descriptions = [file.description for file in files]
    if not files and not flags.json:
        descriptions = [
            f"This is a built-in game. For your own, run `vcc {command} lexicon.csv`; --help shows the form."
        ]
    tables = [file.weights for file in files] or [_EXAMPLE_LEXICON]
    if flags.transpose:
        tables = [table.swaplevel() if isinstance(table, pd.Series) else table.T for table in tables]
    arguments: dict[str, Any] = {"lexicon": tables[0]}
    if len(files) > 1:
        arguments = {"lexicon": dict(zip(_context_names(flags.lexicons), tables, strict=True))}
    elif files and files[0].game:
        if flags.transpose:
            raise InputError("--transpose does not go with a context column: name the columns with --long")
        arguments = _context_arguments(files[0].game)
    if getattr(flags, "observations", None):
        arguments["observations"] = _observations(flags.observations, arguments["lexicon"], readings)
    if "context_prior" in vectors:
        contexts = next((arguments[n] for n in ("lexicon", "observations") if isinstance(arguments.get(n), dict)), None)
        given = _by_context(vectors["context_prior"], contexts)
        vectors["context_prior"] = used = (
            dict.fromkeys(contexts or (), 1.0) | arguments.get("context_prior", {}) | given
        )
        if len(given) < len(used):
            weights = format_labels([f"{short_label(name)} {weight:g}" for name, weight in used.items()], 12, show=str)
            readings.append(f"The contexts' weights are {weights}: --context_prior changes only those that it names.")
    return arguments | vectors, descriptions + readings


def _input_files(flags: Namespace) -> list[Any]:
    texts = (text for name in _VECTORS if (text := getattr(flags, name, None)) is not None)
    return [*flags.lexicons, *(getattr(flags, "observations", None) or ()), *filter(names_a_file, texts)]


def _observations(paths: list[Path], lexicon: Any, readings: list[str]) -> Any:
    """One table of P(o|h), or a mapping by context. The contexts are named as the lexicon's, or after the files."""
    files = [open_lexicon(path) for path in paths]
    refuse_doubts([doubt for file in files for doubt in file.doubts])
    readings += [file.description for file in files]
    if len(files) == 1:
        return files[0].weights
    names = _context_names(paths)
    if isinstance(lexicon, dict) and set(names) != set(lexicon):
        if len(names) != len(lexicon):
            raise InputError(
                f"--observations needs one file, or {len(lexicon)}, one for each context; got {len(names)}"
            )
        names = list(lexicon)
    return {name: file.weights for name, file in zip(names, files, strict=True)}


def _context_names(paths: list[Path]) -> list[str]:
    """Each sheet's name or file's stem, or the whole paths if two of those agree."""
    names = [sheet or file.stem for file, sheet in map(file_and_sheet, paths)]
    names = names if len(set(names)) == len(names) else list(map(str, paths))
    require_distinct("the list of lexicons", names)
    return names


def _context_arguments(game: ReferenceGame) -> dict[str, Any]:
    """The arguments of `rsa` that a long table with contexts holds. Its utilities add up."""
    arguments: dict[str, Any] = {
        "lexicon": [pd.DataFrame(lexicon, game.data, game.hypotheses) for lexicon in game.lexicons],
        "context_prior": game.context_prior.tolist(),
        "informativity": game.informativity.tolist(),
    }
    arguments |= {"question": game.questions} if game.has_questions else {}
    arguments |= {"utility": sum(game.utilities.values())} if game.utilities else {}
    by_context = {name: dict(zip(game.contexts, values, strict=True)) for name, values in arguments.items()}
    return by_context | {"hypothesis_prior": game.hypothesis_prior, "data_costs": game.costs}


def _by_context(weights: list[float] | dict[str, float], lexicons: Any) -> dict[str, float]:
    if not isinstance(lexicons, dict):
        raise InputError(
            "--context_prior needs contexts: several lexicons or observations, or a long table with a context column"
        )
    if isinstance(weights, list) and len(weights) != len(lexicons):
        raise InputError(f"--context_prior needs {len(lexicons)} numbers, one for each context; got {len(weights)}")
    return weights if isinstance(weights, dict) else dict(zip(lexicons, weights, strict=True))


def _write_solution(out: Path, result: Any, settings: dict[str, Any]) -> int:
    """Write the tables and the heat map. Returns the number of tables."""
    # Matplotlib is slow to import, and only --out needs it.
    from vcc_lightning.evaluation.heat_maps import heat_maps

    has_contexts = isinstance(result, ContextSpeechActs)
    with log_progress("writing"):
        for name in MATRICES:
            write_labelled(getattr(result, name), out / f"{name}.csv")
        if has_contexts:
            write_labelled(result.context_posterior, out / "context_posterior.csv")
            cells = pd.concat({name: table.stack() for name, table in result.teachers.items()})
            write_csv(
                cells.rename_axis(
                    ["context", "datum", "observation" if settings.get("observations") else "hypothesis"]
                ).reset_index(name="weight"),
                out / "teachers.csv",
            )
        save_png(heat_maps(result, settings), out / _HEAT_MAP)
    return len(MATRICES) + has_contexts * len(CONTEXT_TABLES)
