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
from vcc_lightning.calibration.likelihood import PARAMETERS
from vcc_lightning.errors import pluralize

# An AIC this near the lowest is commonly read as no evidence for either model.
_CLOSE_AIC = 2.0


def calibration_json(result: Calibration, settings: Mapping[str, Any], notes: list[str]) -> dict[str, Any]:
    values = {"format_version": FORMAT_VERSION, "version": __version__}
    for name in ("models", "baselines"):
        rows = getattr(result, name).to_dict("records")
        values[name] = [{column: _strict(value) for column, value in row.items()} for row in rows]
    counts = {name: getattr(result, name) for name in ("choices", "left_out", "games", "participants", "resampled")}
    return values | counts | {name: settings[name] for name in ("free", "bootstrap", "seed")} | {"warnings": notes}


def _strict(value: Any) -> Any:
    return None if pd.isna(value) else "inf" if value == math.inf else value


def calibration_text(result: Calibration, settings: Mapping[str, Any]) -> str:
    people = f" by {pluralize(result.participants, 'participant')}" if result.participants else ""
    left_out = f", without {result.left_out:,.10g} that a zero rules out" if result.left_out else ""
    title = f"{result.choices:,.10g} choices{people} in {pluralize(result.games, 'game')}{left_out}"
    lines = []
    if settings["bootstrap"]:
        samples = pluralize(settings["bootstrap"], "bootstrap sample")
        lines.append(f"In brackets: 95% intervals, from {samples} of the {result.resampled} (seed {settings['seed']}).")
    if not result.models.filter(like="_status").isin([ESTIMATED, FIXED, UNUSED]).all(axis=None):
        lines.append("On a bound, or undetermined: the brackets also hold all that a likelihood ratio test allows.")
    return "\n".join([title, "", *_table(result), "", *map(wrap_text, [*lines, _verdict(result)])])


def _table(result: Calibration) -> list[str]:
    models, baselines = result.models.to_dict("records"), result.baselines.to_dict("records")
    shown = [name for name in PARAMETERS if any(row[f"{name}_status"] not in (FIXED, UNUSED) for row in models)]
    cells = [["model", *shown, "log-likelihood", "AIC", "BIC"]]
    for row in models + baselines:
        scores = [f"{row['log_likelihood']:z.2f}", f"{row['aic']:z.1f}", f"{row['bic']:z.1f}"]
        cells.append([_name(row), *(estimate_text(row, name) for name in shown), *scores])
    lines = format_table(cells, left_columns=1 + len(shown)).splitlines()
    return [*lines[: 1 + len(models)], "", *lines[1 + len(models) :]]


def _name(row: Mapping[str, Any]) -> str:
    name = row.get("name") or model_name(row["depth"], row["prior_at"])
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
    return f"{value:.3f}" if 0.01 <= value < 10 else f"{value:.4g}" if value >= 10 else f"{value:.2g}"


def _verdict(result: Calibration) -> str:
    best, *others = result.models.to_dict("records")
    baseline = result.baselines.loc[result.baselines["aic"].idxmin()]
    lead = baseline["aic"] - best["aic"]
    if lead <= 0:
        return f"By AIC, no model does better than the baseline: {baseline['name']}."
    verdict = f"Lowest AIC: {_name(best)}, {lead:.1f} below the best baseline"
    if close := [row for row in others if row["aic"] - best["aic"] < _CLOSE_AIC]:
        return f"{verdict}, but with {pluralize(len(close), 'other model')} within {_CLOSE_AIC:g} of it."
    return f"{verdict} and {others[0]['aic'] - best['aic']:.1f} below the next model." if others else f"{verdict}."
