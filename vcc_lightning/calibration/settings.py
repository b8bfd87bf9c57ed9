"""The settings of `calibrate`, checked."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from itertools import product
from typing import Any

from vcc_lightning.calibration.parameters import PARAMETERS
from vcc_lightning.errors import InputError
from vcc_lightning.exact.speech_acts import PRIOR_PLACES
from vcc_lightning.solver.arguments import choice, whole_number

# Each one is scored at every point of a grid, which can have 13,000.
_MOST_SAMPLES = 20_000


@dataclass(frozen=True)
class Settings:
    models: list[tuple[int, str]]  # each one's depth and prior_at
    free: frozenset[str]
    bootstrap: int
    seed: int

    @staticmethod
    def of(depth: Any, prior_at: Any, free: Any, bootstrap: Any, seed: Any) -> "Settings":
        depths = _several(depth, lambda each: whole_number("depth", each))
        places = _several(prior_at, lambda each: choice("prior_at", each, PRIOR_PLACES))
        if not depths or not places:
            raise InputError(f"{'prior_at' if depths else 'depth'} is empty: give one value or several")
        names = _several(() if free is None else free, lambda each: choice("free", each, list(PARAMETERS)))
        if whole_number("bootstrap", bootstrap) > _MOST_SAMPLES:
            raise InputError(f"bootstrap must be at most {_MOST_SAMPLES:,}; got {bootstrap:,}")
        numbers = int(bootstrap), whole_number("seed", seed)
        return Settings(list(product(depths, places)), frozenset(["alpha", *names]), *numbers)


def _several(given: Any, checked: Callable[[Any], Any]) -> list[Any]:
    """One value or many, each once."""
    is_many = isinstance(given, Iterable) and not isinstance(given, str)
    return list(dict.fromkeys(map(checked, given if is_many else [given])))
