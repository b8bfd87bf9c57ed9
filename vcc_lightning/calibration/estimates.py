"""What the data say about each parameter: a value and its interval, or why there is none."""

import math
from dataclasses import dataclass

import numpy as np

from vcc_lightning.calibration.newton import NEGLIGIBLE
from vcc_lightning.calibration.parameters import Parameter
from vcc_lightning.calibration.search import Fit, Profile

FIXED, UNUSED, ESTIMATED, UNDETERMINED = "fixed", "unused", "estimated", "undetermined"
LOWER_BOUND, UPPER_BOUND = "lower bound", "upper bound"
# Half of the 95% point of χ² with one degree of freedom: a likelihood ratio test rejects a larger drop.
REJECTED_DROP = 1.920729410347062
_TAILS = (0.025, 0.975)
# With fewer, even the most extreme samples make less than a 95% interval.
LEAST_SAMPLES = 39
# In coordinates: a profile that is level this far from the estimate has no single maximum.
_APART = 0.04


@dataclass(frozen=True)
class Estimate:
    value: float = math.nan
    low: float = math.nan
    high: float = math.nan
    status: str = UNDETERMINED
    samples_too_alike: bool = False

    def columns(self, name: str) -> dict[str, float | str]:
        return {name: self.value, f"{name}_low": self.low, f"{name}_high": self.high, f"{name}_status": self.status}


def estimates(parameters: tuple[Parameter, ...], fit: Fit) -> dict[str, Estimate]:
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
        status = LOWER_BOUND if point <= 0 else UPPER_BOUND if point >= parameter.top else ESTIMATED
        if is_tied[axis] and (is_ridge or status != UPPER_BOUND):
            status = UNDETERMINED
        found[parameter.name] = _estimate(parameter, point, status, fit.profiles[axis], refits[:, axis])
    return found


def _estimate(parameter: Parameter, point: float, status: str, profile: Profile, refits: np.ndarray) -> Estimate:
    low, high = _not_rejected(profile)
    # These are the (B + 1)p-th smallest of B, which unlike NumPy's default is not too narrow for a small B.
    tails = np.quantile(refits, _TAILS, method="weibull") if len(refits) else (math.nan, math.nan)
    is_regular = status == ESTIMATED and high < parameter.top
    too_alike = is_regular and tails[1] - tails[0] < (high - low) / 2
    # Otherwise the samples may all end on one value, and that is no certainty.
    low, high = tails if is_regular and not too_alike else (np.fmin(low, tails[0]), np.fmax(high, tails[1]))
    if low <= 0 and high >= parameter.top:
        status = UNDETERMINED
    value = math.nan if status == UNDETERMINED else parameter.value(point)
    high = parameter.limit if high >= parameter.top else parameter.value(high)
    return Estimate(value, parameter.value(low), high, status, too_alike)


def _not_rejected(profile: Profile) -> tuple[float, float]:
    """The first and the last coordinate whose drop is under REJECTED_DROP. Near a peak its root is a straight line."""
    roots, coordinates = np.sqrt(np.nan_to_num(profile.drops)), profile.coordinates
    inside = np.flatnonzero(profile.drops < REJECTED_DROP)
    ends = [inside[0], max(inside[0] - 1, 0)], [inside[-1], min(inside[-1] + 1, len(roots) - 1)]
    low, high = (float(np.interp(math.sqrt(REJECTED_DROP), roots[end], coordinates[end])) for end in ends)
    return low, high
