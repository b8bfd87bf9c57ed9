"""The metrics that a sweep can draw, and what a figure asks for."""

import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import pandas as pd


class Metric(NamedTuple):
    label: str
    references: Mapping[str, str] = {}  # the columns that are drawn beside it, and what they are
    form: str = "z.4f"
    is_logarithmic: bool = False


def _references(name: str) -> dict[str, str]:
    return {f"best_gaussian_{name}": "best found with an unrestricted teacher", f"exact_{name}": "exact alternation"}


METRICS = {
    "cc": Metric("cc (nats)", _references("cc")),
    "loss": Metric("loss (nats)", _references("loss")),
    "distortion": Metric("distortion (nats)"),
    "rate": Metric("rate (nats)"),
    "mutual_information": Metric("mutual information (nats)", _references("mutual_information")),
    "marginal_kl": Metric("marginal_kl (nats)", form="z.1e"),
    "data_in_use": Metric("data in use, exp H(f_T)", form=".2f"),
    "distinct_data": Metric("data in use, synonyms counted once", form=".1f"),
    "l1_to_exact": Metric("ℓ1 to the exact plan", form=".1e", is_logarithmic=True),
    "plan_gap": Metric("ℓ1 between the two plans", form=".1e", is_logarithmic=True),
    "success": Metric("chance of success"),
    "seconds": Metric("seconds", form=".1f"),
}


class Plot(NamedTuple):
    y: str  # a metric
    x: str | None = None  # an axis, by default the first; or a metric, and then the first axis runs along the curve

    @property
    def name(self) -> str:
        return f"{self.y}_against_{self.x}" if self.x else self.y

    def references(self, cells: pd.DataFrame) -> dict[str, str]:
        """The columns to draw beside y, and what they are."""
        known = {} if self.x in METRICS else METRICS[self.y].references
        return {name: meaning for name, meaning in known.items() if name in cells}

    def caption(self, cells: pd.DataFrame) -> str:
        against = f" against {METRICS[self.x].label if self.x in METRICS else self.x}" if self.x else ""
        dashed = "".join(f" Dashed: {meaning}." for meaning in self.references(cells).values())
        return f"{METRICS[self.y].label}{against}.{dashed}"


def as_numbers(labels: Sequence[str]) -> list[float] | None:
    """An axis's labels, if they are all numbers."""
    try:
        numbers = [float(label) for label in labels]
    except ValueError:
        return None
    return numbers if all(map(math.isfinite, numbers)) else None


def shown_number(metric: str, value: float) -> str:
    return "" if pd.isna(value) else format(value, METRICS[metric].form)
