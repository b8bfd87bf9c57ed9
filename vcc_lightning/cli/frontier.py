"""`vcc frontier`, which loads no Lightning."""

import json
from argparse import Namespace

import pandas as pd

from vcc_lightning._utils.files import recorded_files, save_png
from vcc_lightning._utils.terminal import format_table
from vcc_lightning.cli.output import print_result, printed_warnings, require_inputs_kept, stale_files
from vcc_lightning.errors import InputError, RunError, format_labels
from vcc_lightning.evaluation.solutions import short_label
from vcc_lightning.exact.frontier import frontier
from vcc_lightning.tables.doubts import refuse_doubts
from vcc_lightning.tables.languages import read_languages
from vcc_lightning.tables.lexicon import names_a_file, open_lexicon, read_numbers
from vcc_lightning.tables.writing import write_csv

_CURVE, _COMPARISON, _FIGURE = "frontier.csv", "comparison.csv", "frontier.png"
_PRINTED_POINTS = 12


def frontier_command(flags: Namespace) -> None:
    prior_text, files = flags.observation_prior, [_CURVE, *([_COMPARISON] if flags.languages else []), _FIGURE]
    inputs = [flags.beliefs, flags.languages, prior_text if prior_text and names_a_file(prior_text) else None]
    if flags.out:
        require_inputs_kept(flags.out, files, inputs)
    with printed_warnings() as notes:
        file, readings = open_lexicon(flags.beliefs, long=flags.long, labels=flags.labels), list[str]()
        refuse_doubts(file.doubts)
        beliefs = file.weights.T if flags.transpose else file.weights
        prior = prior_text and read_numbers("--observation_prior", prior_text, readings.append)
        languages, reading = read_languages(flags.languages) if flags.languages else ({}, None)
        for name, table in languages.items():
            if unknown := table.columns.difference(beliefs.index).tolist():
                raise InputError(
                    f"the language {name!r} of {flags.languages} has the observation {format_labels(unknown)}, which "
                    f"{flags.beliefs} lacks: its rows are {format_labels(beliefs.index.tolist())}"
                )
        notes += reading.warnings if reading else []
        result = frontier(beliefs, observation_prior=prior, epsilons=flags.epsilons)
        comparison = result.compare(languages, permutations=flags.permutations, seed=flags.seed) if languages else None
    names = ("complexity", "accuracy", "loss", "converged", "residual")
    curve = pd.DataFrame({"epsilon": result.epsilons} | {name: getattr(result, name) for name in names})
    curve["data"] = [len(teacher) for teacher in result.teachers]
    remarks = [file.description, *readings, *([reading.description] if reading else [])]
    if flags.out:
        # Matplotlib is slow to import, and only --out needs it.
        from vcc_lightning.evaluation.frontier_figure import frontier_figure

        with recorded_files(flags.out, files, stale_files(flags.out, [_COMPARISON], inputs)):
            write_csv(curve, flags.out / _CURVE)
            if comparison is not None:
                write_csv(comparison.reset_index(), flags.out / _COMPARISON)
            save_png(frontier_figure(curve, comparison), flags.out / _FIGURE)
        remarks.append(f"Wrote {', '.join(files)} to {flags.out}")
    if flags.json:
        values = curve.rename(columns={"epsilon": "epsilons"}).to_dict("list")
        values |= {"languages": {} if comparison is None else comparison.to_dict("index"), "warnings": notes}
        text = json.dumps(values, allow_nan=False)
    else:
        text = f"\n{_curve_text(curve)}\n" + ("" if comparison is None else f"\n{_comparison_text(comparison)}\n")
    print_result([text, "\n"], remarks, flags)
    if not curve["converged"].all():
        raise RunError("the curve above did not converge")


def _curve_text(curve: pd.DataFrame) -> str:
    shown = curve.iloc[sorted({*range(0, len(curve), -(-len(curve) // _PRINTED_POINTS)), len(curve) - 1})]
    columns = ["epsilon", "complexity", "accuracy", "loss"]
    rows = [[*(f"{row[name]:z.4f}" for name in columns), f"{row['data']:,}"] for _, row in shown.iterrows()]
    heading = "The frontier, in nats" + (
        f": {len(shown)} of its {len(curve)} points" if len(shown) < len(curve) else ""
    )
    verdict = (
        f"Converged at {curve['converged'].sum()} of {len(curve)} (residual at most {curve['residual'].max():.0e})."
    )
    return "\n".join([heading, format_table([[*columns, "data"], *rows], left_columns=0), verdict])


def _comparison_text(comparison: pd.DataFrame) -> str:
    rows = [[short_label(name), *(f"{value:z.4f}" for value in row)] for name, row in comparison.iterrows()]
    mean = [["mean", *(f"{value:z.4f}" for value in comparison.mean())]] if len(comparison) > 1 else []
    return format_table([["language", *comparison.columns], *rows, *mean])
