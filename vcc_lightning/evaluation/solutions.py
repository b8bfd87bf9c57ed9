"""An exact answer on a labelled lexicon, as text for a reader and as JSON."""

import json
import math
from collections.abc import Iterator, Mapping
from dataclasses import asdict, fields
from typing import Any

import numpy as np
import pandas as pd

from vcc_lightning._utils.terminal import format_table, wrap_text
from vcc_lightning.errors import pluralize
from vcc_lightning.exact.results import ContextSpeechActs, Solution, SpeechActs
from vcc_lightning.tables.lexicon import labels_of, matrix_of, to_dense

MATRICES = ("teacher", "learner", "teacher_plan", "learner_plan")
CONTEXT_TABLES = ("context_posterior", "teachers")
_METRICS = ("loss", "cc", "mutual_information", "marginal_kl", "plan_gap")
_WIDTH, _MOST_ROWS, _LONGEST_LABEL = 110, 40, 28
_LISTED_LINES, _LISTED_ENTRIES = 12, 4


def solution_text(result: Solution | SpeechActs, settings: Mapping[str, Any]) -> str:
    data, hypotheses = map(len, labels_of(result.learner))
    parts = [
        f"{data:,} data, {hypotheses:,} hypotheses; {settings_text(settings)}",
        _table("Teacher q(d|o)", result.teacher, result.teacher, "observation")
        if settings.get("observations")
        else _table("Teacher q(d|h)", result.teacher, result.teacher_plan, "hypothesis"),
        _table("Learner p(h|d)", result.learner, result.teacher_plan, "datum"),
    ]
    if isinstance(result, ContextSpeechActs):
        parts.append(_table("Context p(z|d)", result.context_posterior, result.teacher_plan, "datum"))
    if isinstance(result, Solution):
        parts.append(wrap_text("   ".join(f"{name} {getattr(result, name):z.4f}" for name in _METRICS)))
    return "\n\n".join([*parts, wrap_text(_verdict(result, settings))])


def settings_text(settings: Mapping[str, Any]) -> str:
    shown = {name: f"{value:g}" if isinstance(value, float) else value for name, value in settings.items()}
    shown.pop("observations", None)
    return ", ".join(f"{name} {value}" for name, value in shown.items() if value is not None)


def short_label(label: object) -> str:
    """One printable line, with its middle cut out if it is long."""
    text = "".join(letter if letter.isprintable() else " " for letter in str(label))
    return text if len(text) <= _LONGEST_LABEL else f"{text[: _LONGEST_LABEL - 11]}...{text[-8:]}"


def solution_json(result: Solution | SpeechActs, settings: Mapping[str, Any], notes: list[str]) -> Iterator[str]:
    """Yield the pieces of one JSON object, so that a large matrix is never held whole as text."""
    left_out = {*MATRICES, "log_teacher", "log_learner", "observation_posterior"}
    values = {field.name: getattr(result, field.name) for field in fields(result) if field.name not in left_out}
    if (posterior := getattr(result, "observation_posterior", None)) is not None:
        values["observation_posterior"] = np.asarray(posterior).tolist()
    if values.get("bottleneck"):
        values["bottleneck"] = asdict(values["bottleneck"])
    if isinstance(result, ContextSpeechActs):
        values["contexts"] = list(result.teachers)
        values["context_posterior"] = np.asarray(result.context_posterior).tolist()
        for name in ("teachers", "joint_posterior"):
            values[name] = {context: np.asarray(table).tolist() for context, table in values[name].items()}
    labels = dict(zip(("data", "hypotheses"), map(list, labels_of(result.learner)), strict=True))
    if is_sparse := isinstance(result.teacher, pd.Series):
        cells = pd.Series(result.teacher).index.codes
        labels |= {name: codes.tolist() for name, codes in zip(("rows", "columns"), cells, strict=True)}
    plain = {**labels, **settings, **values, "warnings": notes}
    strict = {name: "inf" if value == math.inf else value for name, value in plain.items()}
    yield json.dumps(strict, allow_nan=False).removesuffix("}")
    for name in MATRICES:
        if is_sparse:
            yield f',\n"{name}": {json.dumps(getattr(result, name).tolist(), allow_nan=False)}'
            continue
        for position, row in enumerate(getattr(result, name).to_numpy()):
            yield (", " if position else f',\n"{name}": [') + json.dumps(row.tolist(), allow_nan=False)
        yield "]"
    yield "}\n"


def _verdict(result: Solution | SpeechActs, settings: Mapping[str, Any]) -> str:
    recovery = f"the learner recovers the hypothesis {100 * result.success:.3g}% of the time"
    if not result.converged and settings.get("rounds") is None:
        return f"NOT converged (residual {result.residual:.1e}): do not rely on these tables."
    if isinstance(result, SpeechActs):
        return f"At depth {settings['depth']} {recovery}."
    state = "Converged" if result.converged else "Not yet converged"
    if settings["rounds"] is not None:
        state += f" after {pluralize(int(result.rounds), 'round')}"
    verdict = f"{state} (residual {result.residual:.1e}): {recovery}."
    return verdict + (f" Bottleneck, so no plan has both marginals: {result.bottleneck}." if result.bottleneck else "")


def _table(title: str, table: pd.DataFrame | pd.Series, plan: pd.DataFrame | pd.Series, given: str) -> str:
    """The whole table if it fits, or else the top entries for each of the likeliest values of `given`."""
    matrix, sides = matrix_of(table), labels_of(table)
    if len(sides[0]) <= _MOST_ROWS and len(sides[1]) <= _WIDTH // 8:
        cells = (
            pd.DataFrame(to_dense(matrix), *map(list, sides))
            .map(_chance)
            .rename(index=short_label, columns=short_label)
        )
        with pd.option_context("display.unicode.east_asian_width", True):
            text = cells.to_string(col_space=7)
        if len(text.partition("\n")[0]) <= _WIDTH:
            return f"{title}: each {'row' if given == 'datum' else 'column'} sums to 1\n{text}"
    lines, (own, crossing) = (matrix, sides) if given == "datum" else (matrix.T, sides[::-1])
    mass = matrix_of(plan).sum(int(given == "datum"))
    chosen = np.argsort(-mass.round(12), kind="stable")[:_LISTED_LINES]
    names = [short_label(label) for label in own[chosen]]
    kind = {"datum": "data", "hypothesis": "hypotheses"}.get(given, "observations")
    text = f"{title}: the top entries for {len(chosen)} of {len(own):,} {kind}; --out or --json gives them all"
    rows = []
    for name, line in zip(names, to_dense(lines[chosen]), strict=True):
        top = pd.Series(line, crossing).nlargest(_LISTED_ENTRIES)
        entries = ", ".join(f"{short_label(label)} {_chance(chance)}" for label, chance in top.items() if chance)
        rows.append([name, entries or "(left out)"])
    return f"{text}\n{format_table(rows, left_columns=2)}"


def _chance(value: float) -> str:
    """A probability as text. A zero is told apart from what only rounds to it."""
    if 0 < value < 5e-5:
        return f"{value:.0e}"
    return f"{value:.4f}" if value else "0"
