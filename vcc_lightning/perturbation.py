"""How far plans move when their lexicon is perturbed (the paper's section 6.3.2)."""

from typing import Any

import numpy as np
import pandas as pd

# Distances that spread less than this differ by rounding, and R² would describe that.
_FLAT = 1e-12


def trends(members: pd.DataFrame) -> dict[str, dict[str, Any]] | None:
    """Distance against noise scale for each pairing of the networks, and for the exact solver."""
    if "distance" not in members:
        return None
    perturbed = members[members["noise_scale"] > 0]
    fresh, same = (perturbed[perturbed["fresh_weights"] == is_fresh] for is_fresh in (True, False))
    series = {
        "fresh_weights": (fresh, "distance"),
        "same_weights": (same, "distance"),
        "exact": (fresh, "exact_distance"),
    }
    return {name: _trend(rows["noise_scale"], rows[column]) for name, (rows, column) in series.items() if len(rows)}


def by_scale(found: dict[str, dict[str, Any]]) -> pd.DataFrame:
    """`trends` as a long table: a row for each series and noise scale."""
    frames = [pd.DataFrame({"series": name, **trend}) for name, trend in found.items()]
    return pd.concat(frames, ignore_index=True)


def _trend(scales: pd.Series, distances: pd.Series) -> dict[str, Any]:
    """The line is fitted to all the points, as in the paper. What too few of them leave open is None."""
    groups = distances.groupby(scales)
    slope = intercept = r_squared = None
    if len(groups) > 1:
        slope, intercept = np.polyfit(scales, distances, 1).tolist()
        r_squared = float(np.corrcoef(scales, distances)[0, 1] ** 2) if np.ptp(distances) > _FLAT else None
    return {
        "noise_scale": groups.mean().index.tolist(),
        "mean": groups.mean().tolist(),
        "std": [None if np.isnan(deviation) else deviation for deviation in groups.std().tolist()],
        "slope": slope,
        "intercept": intercept,
        "r_squared": r_squared,
    }
