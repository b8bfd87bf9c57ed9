"""The parameters of a model of choices, and the coordinates in which they are searched."""

import math
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import product
from typing import Literal, TypeAlias

import numpy as np
import torch
from torch import Tensor

from vcc_lightning.tables.games import ReferenceGame

LIMIT: Literal["limit"] = "limit"
Depth: TypeAlias = int | Literal["limit"]
_MOST_GRID_POINTS = 13_000


@dataclass(frozen=True)
class Parameter:
    """One parameter and its range. The search's coordinate starts at 0, and is logarithmic except near the value 0."""

    name: str
    fixed: float  # its value unless it is free
    unit: float
    most: float
    grid: int  # how many values are tried before Newton's method starts
    limit: float = math.inf  # what `most` stands in for
    signed: bool = False  # whether it runs from -most, or else from 0
    replaces: tuple[str, str] | None = None  # the games' column whose value it stands for, and in which context
    centre: float = 0.0  # is added to every value, so that a range may lie anywhere

    @staticmethod
    def between(name: str, low: float, high: float) -> "Parameter":
        """A parameter of the user's function, with that range."""
        centre, most = ((low + high) / 2, (high - low) / 2) if low < 0 else (low, high - low)
        return Parameter(name, math.nan, most / (10 if low < 0 else 50), most, 13, most, low < 0, centre=centre)

    @property
    def upper(self) -> float:
        return 2 * math.asinh(self.most / self.unit) if self.signed else math.log1p(self.most / self.unit)

    def values(self, coordinates: Tensor) -> Tensor:
        return self.centre + self.unit * ((coordinates - self.upper / 2).sinh() if self.signed else coordinates.expm1())

    def value(self, coordinate: float) -> float:
        if coordinate >= self.upper:
            return self.centre + self.most
        return self.centre + self.unit * (
            math.sinh(coordinate - self.upper / 2) if self.signed else math.expm1(coordinate)
        )

    def interval(self, low: float, high: float) -> tuple[float, float]:
        """The parameter's values at two coordinates. An end of the range stands for every value beyond that end."""
        return (
            self.centre - self.limit if self.signed and low <= 0 else self.value(low),
            self.centre + self.limit if high >= self.upper else self.value(high),
        )


class Spread(Parameter):
    """A standard deviation. Its variance is searched, since the likelihood has no slope in the deviation at 0."""

    def values(self, coordinates: Tensor) -> Tensor:
        return (super().values(coordinates) + 1e-9 * self.unit).sqrt()

    def value(self, coordinate: float) -> float:
        return math.sqrt(super().value(coordinate))


PARAMETERS = {
    parameter.name: parameter
    for parameter in (
        Parameter("alpha", fixed=1.0, unit=0.1, most=100.0, grid=29),
        Parameter("delta", fixed=0.0, unit=0.1, most=100.0, grid=7),
        Parameter("cost", fixed=1.0, unit=0.1, most=100.0, grid=7),
        Parameter("lapse", fixed=0.0, unit=0.01, most=1.0, grid=9, limit=1.0),
    )
}


CONTEXT_COLUMNS = ("context_prior", "informativity")


def parameters_of(games: Sequence[ReferenceGame], free: Collection[str] = ()) -> dict[str, Parameter]:
    """The four parameters of every model, a weight for each utility of `games`, and the contexts' `free` parameters."""
    utilities = {name: replace(PARAMETERS["cost"], name=name, signed=True) for name in games[0].utilities}
    return PARAMETERS | utilities | {name: own for name, own in context_parameters(games).items() if name in free}


def context_parameters(games: Sequence[ReferenceGame]) -> dict[str, Parameter]:
    """Each context's prior weight and informativity, as in `context_prior_strict`. All games share them."""
    contexts = dict.fromkeys(context for game in games for context in game.contexts)
    named = [
        (column, context) for column in CONTEXT_COLUMNS for context in contexts if context or column == "informativity"
    ]
    return {
        (name := "_".join(filter(None, pair))): replace(PARAMETERS["cost"], name=name, replaces=pair) for pair in named
    }


def parameter_names(columns: Collection[str]) -> list[str]:
    """The parameters in a table of estimates that has these `columns`."""
    return [name for name in columns if f"{name}_status" in columns and f"{name}_low" in columns]


def feature_ranges(games: Sequence[ReferenceGame]) -> dict[str, float]:
    """For the cost and each utility, the largest difference between two data that a teacher could choose."""
    ranges = {"cost": max(float(np.ptp(game.costs[game.lexicon.any(1)])) for game in games)}
    for name in games[0].utilities:
        ranges[name] = max(float(np.ptp(game.utilities[name][:, game.lexicon.any(1)], 1).max()) for game in games)
    return ranges


def has_effect(name: str, depth: Depth) -> bool:
    """Whether the parameter `name` can be estimated at `depth`."""
    if depth == LIMIT:
        return name in ("lapse", "cost")
    return depth > 0 or name == "lapse" or name.startswith("context_prior")


@dataclass(frozen=True)
class ParameterSpace:
    """The free parameters of one model. A point has a coordinate for each, from 0 to its `upper`."""

    parameters: tuple[Parameter, ...]
    fixed: Mapping[str, float]  # the value of every parameter unless it is free
    most_points: int = _MOST_GRID_POINTS

    @staticmethod
    def of(
        known: Mapping[str, Parameter], free: Collection[str], depth: Depth, ranges: Mapping[str, float]
    ) -> "ParameterSpace":
        """The space of those `free` parameters that have an effect. A feature's weight is in units of its range."""
        parameters = [
            replace(parameter, unit=parameter.unit / scale, most=parameter.most / scale)
            for name, parameter in known.items()
            if name in free and has_effect(name, depth) and (scale := ranges.get(name, 1))
        ]
        return ParameterSpace(tuple(parameters), {name: parameter.fixed for name, parameter in known.items()})

    @property
    def upper(self) -> Tensor:
        return torch.from_numpy(np.array([parameter.upper for parameter in self.parameters], dtype=np.float64))

    def values(self, points: Tensor) -> dict[str, Tensor]:
        """The values [M, 1] of every parameter, free or not, at `points` [M, P]."""
        values = {name: points.new_full((len(points), 1), value) for name, value in self.fixed.items()}
        return values | {each.name: each.values(points[:, [at]]) for at, each in enumerate(self.parameters)}

    def grid(self) -> Tensor:
        """A regular grid [M, P], or a fixed sample of a large grid. Without free parameters there is a single point."""
        sides = [np.linspace(0, parameter.upper, parameter.grid) for parameter in self.parameters]
        if math.prod(map(len, sides)) <= self.most_points:
            return torch.from_numpy(np.array(list(product(*sides)), dtype=np.float64))
        generator = np.random.default_rng(0)
        return torch.from_numpy(np.stack([generator.choice(side, self.most_points) for side in sides], 1))
