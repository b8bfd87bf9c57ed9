"""Learning rates over a run, as shares of their peak. `progress` runs from 0 to 1."""

import math

_RISE = 0.1


def cosine(progress: float, *, end: float = 0.0) -> float:
    return end + (1 - end) * (1 + math.cos(math.pi * progress)) / 2


def one_cycle(progress: float) -> float:
    """A short linear rise, then a cosine down to 0."""
    if progress < _RISE:
        return 0.04 + 0.96 * progress / _RISE
    return cosine((progress - _RISE) / (1 - _RISE))
