"""A calibration as text for a reader, and as values for JSON."""

import math
from collections.abc import Mapping
from typing import Any

import pandas as pd

from vcc_lightning import __version__
from vcc_lightning._utils.files import FORMAT_VERSION
from vcc_lightning._utils.terminal import format_table, wrap_text
from vcc_lightning.calibration.api import Calibration
from vcc_lightning.calibration.estimates import ESTIMATED, FIXED, UNDETERMINED, UNUSED, model_name
from vcc_lightning.calibration.parameters import parameter_names
from vcc_lightning.errors import pluralize

# An AIC this near the lowest is commonly read as no evidence for either model.
_CLOSE_AIC = 2.0
_MOST_GROUPS = 20
_HELD_OUT = "held_out_log_likelihood"


def calibration_json(result: Calibration, settings: Mapping[str, Any], notes: list[str]) -> dict[str, Any]:
    values = {"format_version": FORMAT_VERSION, "version": __version__}
    for name in ("models", "baselines", "groups", "comparison", "people", "differences"):
        if (table := getattr(result, name)) is not None:
            values[name] = [{key: _strict(value) for key, value in row.items()} for row in table.to_dict("records")]
    counts = {
        name: getattr(result, name) for name in ("choices", "left_out", "games", "participants", "resampled", "free")
    }
    asked = ["bootstrap", "seed", *(name for name in ("by", "folds", "random_effects") if settings[name])]
    return values | counts | {name: settings[name] for name in asked} | {"warnings": notes}


def _strict(value: Any) -> Any:
    return None if pd.isna(value) else str(value) if value in (math.inf, -math.inf) else value


def calibration_text(result: Calibration, settings: Mapping[str, Any]) -> str:
    people = f" by {pluralize(result.participants, 'participant')}" if result.participants else ""
    left_out = f", without {result.left_out:,.10g} that a zero rules out" if result.left_out else ""
    title = f"{result.choices:,.10g} choices{people} in {pluralize(result.games, 'game')}{left_out}"
    lines = []
    if settings["random_effects"]:
        lines.append(
            "A parameter with an _sd differs between people. It is their median, and _sd is "
            "the standard deviation of its log, or of itself if it may be negative."
        )
        lines.append("In brackets: 95% intervals, from a likelihood ratio test.")
    elif settings["bootstrap"]:
        samples = pluralize(settings["bootstrap"], "bootstrap sample")
        lines.append(f"In brackets: 95% intervals, from {samples} of the {result.resampled} (seed {settings['seed']}).")
    if (
        not result.models[[f"{name}_status" for name in parameter_names(result.models)]]
        .isin([ESTIMATED, FIXED, UNUSED])
        .all(axis=None)
    ):
        lines.append("On a bound, or undetermined: the brackets also hold all that a likelihood ratio test allows.")
    lines.append(_verdict(result))
    if settings["folds"]:
        rows = result.models.to_dict("records") + result.baselines.to_dict("records")
        best, second = sorted(rows, key=lambda row: -row[_HELD_OUT])[:2]
        units, pairs = "participants" if result.participants else "trials", pd.DataFrame(result.differences)
        lead = pairs[pairs[["model", "other"]].isin([model_name(best), model_name(second)]).all(axis=1)].iloc[0]
        lines.append(
            f"Highest held-out log-likelihood, over {settings['folds']:,} folds of the {units}: {_name(best)}. "
            f"It leads {_name(second)} by {abs(lead['difference']):.1f}, "
            f"with a standard error of {lead['standard_error']:.1f}."
        )
    by_group = _groups_text(result.groups, result.comparison, settings["by"]) if settings["by"] else []
    return "\n".join([title, "", *_table(result), "", *map(wrap_text, lines), *by_group])


def estimated_parameters(rows: list[dict[str, Any]]) -> list[str]:
    """The parameters that some of `rows` estimate."""
    return [
        name for name in parameter_names(rows[0]) if any(row[f"{name}_status"] not in (FIXED, UNUSED) for row in rows)
    ]


def groups_of_best(groups: pd.DataFrame, comparison: pd.DataFrame) -> list[dict[str, Any]]:
    """The rows of `groups` for the model whose shared fit is the best."""
    return groups.head(len(groups) // len(comparison)).to_dict("records")


def _groups_text(groups: pd.DataFrame, comparison: pd.DataFrame, by: str) -> list[str]:
    rows = groups_of_best(groups, comparison)
    shown = estimated_parameters(rows)
    cells = [[by, *shown, "choices", "log-likelihood", "shared"]]
    for row in rows[:_MOST_GROUPS]:
        scores = [
            f"{row['choices']:,.10g}",
            *(f"{row[name]:z.2f}" for name in ("log_likelihood", "shared_log_likelihood")),
        ]
        label = row["group"] if row["converged"] else f"{row['group']} (NOT converged)"
        cells.append([label, *(estimate_text(row, name) for name in shown), *scores])
    more = [f"and {len(rows) - _MOST_GROUPS:,} more: --out or --json gives them all"] if rows[_MOST_GROUPS:] else []
    totals = [["model", "log-likelihood", "shared", "AIC", "shared", "BIC", "shared", "p"]]
    for row in comparison.to_dict("records"):
        scores = [
            f"{row[prefix + name]:z.1f}" for name in ("log_likelihood", "aic", "bic") for prefix in ("", "shared_")
        ]
        totals.append([model_name(row), *scores, "" if pd.isna(p := row["p_value"]) else f"{p:.2g}"])
    return [
        "",
        wrap_text(
            f"By {by}, for {model_name(rows[0])}, with 95% likelihood ratio intervals, "
            "which take trials as independent:"
        ),
        "",
        format_table(cells, left_columns=1 + len(shown)),
        *more,
        "",
        wrap_text(f"A fit for each {by} against the shared fit. A small p, by resampling, says that they differ:"),
        "",
        format_table(totals),
    ]


def _table(result: Calibration) -> list[str]:
    models, baselines = result.models.to_dict("records"), result.baselines.to_dict("records")
    shown = estimated_parameters(models)
    has_folds = _HELD_OUT in result.models
    cells = [["model", *shown, "log-likelihood", "AIC", "BIC", *["held out"] * has_folds]]
    for row in models + baselines:
        scores = [f"{row['log_likelihood']:z.2f}", f"{row['aic']:z.1f}", f"{row['bic']:z.1f}"]
        scores += [f"{row[_HELD_OUT]:z.2f}"] if has_folds else []
        cells.append([_name(row), *(estimate_text(row, name) for name in shown), *scores])
    lines = format_table(cells, left_columns=1 + len(shown)).splitlines()
    return [*lines[: 1 + len(models)], "", *lines[1 + len(models) :]]


def _name(row: Mapping[str, Any]) -> str:
    name = row.get("name") or model_name(row)
    return name if row["converged"] else f"{name} (NOT converged)"


def estimate_text(row: Mapping[str, Any], name: str) -> str:
    value, low, high, status = (row[name + part] for part in ("", "_low", "_high", "_status"))
    if status == UNUSED:
        return ""
    interval = "" if math.isnan(low) else f" [{_number(low)}, {_number(high)}]"
    if status == UNDETERMINED:
        return status + interval
    return (_number(value) if status in (ESTIMATED, FIXED) else f"bound {_number(value)}") + interval


def _number(value: float) -> str:
    return f"{value:.3f}" if 0.01 <= abs(value) < 10 else f"{value:.4g}" if abs(value) >= 10 else f"{value:.2g}"


def _verdict(result: Calibration) -> str:
    best, *others = result.models.to_dict("records")
    baseline = result.baselines.loc[result.baselines["aic"].idxmin()]
    lead = baseline["aic"] - best["aic"]
    if not lead > 0:
        return f"By AIC, no model does better than the baseline: {baseline['name']}."
    verdict = f"Lowest AIC: {_name(best)}, {lead:.1f} below the best baseline"
    if close := [row for row in others if row["aic"] - best["aic"] < _CLOSE_AIC]:
        return f"{verdict}, but with {pluralize(len(close), 'other model')} within {_CLOSE_AIC:g} of it."
    return f"{verdict} and {others[0]['aic'] - best['aic']:.1f} below the next model." if others else f"{verdict}."
