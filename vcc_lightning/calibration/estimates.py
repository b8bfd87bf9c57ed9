"""From a fit to each parameter's value, interval and status, and the warnings that a reader needs."""

import math
from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from vcc_lightning.calibration.counts import ChoiceCounts
from vcc_lightning.calibration.optimize import NEGLIGIBLE, REJECTED_DROP, Fit, Profile
from vcc_lightning.calibration.parameters import Parameter, parameter_names
from vcc_lightning.errors import pluralize

FIXED, UNUSED, ESTIMATED, UNDETERMINED = "fixed", "unused", "estimated", "undetermined"
LOWER_BOUND, UPPER_BOUND = "lower bound", "upper bound"
_TAILS = (0.025, 0.975)
# With fewer, even the most extreme samples make less than a 95% interval.
LEAST_SAMPLES = 39
# In coordinates: a profile that is level this far from the estimate has no single maximum.
_APART = 0.04
_FEW_PARTICIPANTS = 10
_MOST_NAMED = 4
_FINDINGS = {
    UNDETERMINED: "the choices do not determine {}",
    LOWER_BOUND: "{} ends on its lower bound",
    UPPER_BOUND: "{} ends on its upper bound",
    ESTIMATED: "the choices set no upper limit on {}",
}


@dataclass(frozen=True)
class Estimate:
    value: float = math.nan
    low: float = math.nan
    high: float = math.nan
    status: str = UNDETERMINED
    samples_too_alike: bool = False

    def columns(self, name: str) -> dict[str, float | str]:
        return {name: self.value, f"{name}_low": self.low, f"{name}_high": self.high, f"{name}_status": self.status}


def estimate_parameters(parameters: tuple[Parameter, ...], fit: Fit, *, bootstrap: bool = True) -> dict[str, Estimate]:
    """The estimate of each of `parameters`, by name. Without the `bootstrap`, intervals come from the profiles."""
    points, refits = fit.point.tolist(), fit.refits.points.numpy()
    level = [profile.drops < NEGLIGIBLE for profile in fit.profiles]
    is_tied = [
        bool((same & (abs(profile.coordinates - point) > _APART)).any())
        for profile, same, point in zip(fit.profiles, level, points, strict=True)
    ]
    # One parameter's likelihood can level off towards its bound. If two do, each makes up for the other.
    is_ridge = sum(tied and not same.all() for tied, same in zip(is_tied, level, strict=True)) > 1
    found = {}
    for axis, (parameter, point) in enumerate(zip(parameters, points, strict=True)):
        status = LOWER_BOUND if point <= 0 else UPPER_BOUND if point >= parameter.upper else ESTIMATED
        levels_off = status == UPPER_BOUND or (status == LOWER_BOUND and parameter.signed)
        if is_tied[axis] and (is_ridge or not levels_off):
            status = UNDETERMINED
        found[parameter.name] = _estimate(
            parameter, point, status, fit.profiles[axis], refits[:, axis] if bootstrap else None
        )
    return found


def _estimate(parameter: Parameter, point: float, status: str, profile: Profile, refits: np.ndarray | None) -> Estimate:
    low, high = likelihood_ratio_interval(profile)
    # These are the (B + 1)p-th smallest of B, which unlike NumPy's default is not too narrow for a small B.
    tails = (math.nan, math.nan) if refits is None or not len(refits) else np.quantile(refits, _TAILS, method="weibull")
    is_regular = (
        refits is not None and status == ESTIMATED and high < parameter.upper and (low > 0 or not parameter.signed)
    )
    too_alike = is_regular and tails[1] - tails[0] < (high - low) / 2
    # Otherwise the samples may all end on one value, and that is no certainty.
    low, high = tails if is_regular and not too_alike else (np.fmin(low, tails[0]), np.fmax(high, tails[1]))
    if low <= 0 and high >= parameter.upper:
        status = UNDETERMINED
    value = math.nan if status == UNDETERMINED else parameter.value(point)
    return Estimate(value, *parameter.interval(low, high), status, too_alike)


def likelihood_ratio_interval(profile: Profile) -> tuple[float, float]:
    """The first and last coordinate that a likelihood ratio test allows. The root of the drop is interpolated."""
    roots, coordinates = np.sqrt(np.nan_to_num(profile.drops)), profile.coordinates
    inside = np.flatnonzero(profile.drops < REJECTED_DROP)
    ends = [inside[0], max(inside[0] - 1, 0)], [inside[-1], min(inside[-1] + 1, len(roots) - 1)]
    low, high = (float(np.interp(math.sqrt(REJECTED_DROP), roots[end], coordinates[end])) for end in ends)
    return low, high


def model_name(row: Mapping[Any, Any]) -> str:
    """What messages call the model or the baseline of `row`."""
    if "name" in row:
        return f"the baseline: {row['name']}"
    return row["model"] if "model" in row else f"depth {row['depth']}, {row['prior_at']}"


def choice_warnings(
    choice_counts: ChoiceCounts, cells: pd.DataFrame, bootstrap: int, *, frees_lapse: bool
) -> Iterator[str]:
    """Warnings about the choices themselves. `cells` is from `choice_counts.labelled`."""
    counts, ruled_out = cells["count"], cells[choice_counts.cells["ruled_out"] & (cells["count"] > 0)]
    if len(ruled_out) and (frees_lapse or ruled_out["left_out"].any()):
        most = ruled_out.loc[ruled_out["count"].idxmax()]
        outcome = "So the lapse rate is free" if frees_lapse else "They are left out, which biases alpha towards 0"
        yield (
            f"a zero weight or prior rules out {ruled_out['count'].sum():,.10g} of {counts.sum():,.10g} choices (most "
            f"often {most['datum']!r} with {most['hypothesis']!r}, in the game {most['game']!r}). {outcome}"
        )
    if not choice_counts.participants and (bootstrap or choice_counts.groups):
        yield (
            f"there is no participant column, so the intervals{' and p' if choice_counts.groups else ''} take trials "
            "as independent: if people gave several answers each and differ, they overstate the certainty"
        )
    totals = counts.groupby(choice_counts.cells["question"]).sum()
    if (counts % 1).any() and np.allclose(totals[totals > 0], 1, atol=0.02):
        yield "the counts look like shares, but each 1 is taken for one trial: intervals, AIC and BIC need true counts"
    if not bootstrap:
        return
    if bootstrap < LEAST_SAMPLES:
        samples = pluralize(bootstrap, "bootstrap sample")
        yield f"{samples} cannot make a 95% interval: that takes {LEAST_SAMPLES} or more"
    people = choice_counts.participants
    if people == 1:
        yield "there is one participant, so the bootstrap resamples trials, and its intervals are about that person"
    elif people and people < _FEW_PARTICIPANTS:
        yield f"with only {people} participants to resample, the intervals are likely to be too narrow"


def estimate_warnings(models: pd.DataFrame) -> Iterator[str]:
    """Warnings about parameters that are undetermined, or that end on a bound, in the table of `models`."""
    found = defaultdict(list)
    for model in models.to_dict("records"):
        for name in parameter_names(model):
            status = model[f"{name}_status"]
            if status in _FINDINGS and (status != ESTIMATED or model[f"{name}_high"] == math.inf):
                found[_FINDINGS[status].format(name)].append(model_name(model))
    for finding, names in found.items():
        more = f"; and {len(names) - _MOST_NAMED} more" if len(names) > _MOST_NAMED else ""
        yield finding if len(models) == 1 else f"{finding} ({'; '.join(names[:_MOST_NAMED])}{more})"
