"""Points whose labels would cover each other, and so share one."""

import numpy as np


def crowds(spots: np.ndarray, reach: float | tuple[float, float]) -> list[list[int]]:
    """The indices of `spots` [N, 2], each with the first that is within `reach` both across and up."""
    groups: dict[int, list[int]] = {}
    for index, spot in enumerate(spots):
        first = next((other for other in groups if (np.abs(spots[other] - spot) < reach).all()), index)
        groups.setdefault(first, []).append(index)
    return list(groups.values())
