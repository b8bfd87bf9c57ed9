"""The parameters that can be estimated, and the box in which they are searched for."""

import math
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from itertools import product

import numpy as np
import torch
from torch import Tensor

from vcc_lightning.tables.games import Game


@dataclass(frozen=True)
class Parameter:
    """The search moves log(1 + value / unit): steps are ratios, and yet 0 can be reached."""

    name: str
    fixed: float  # its value unless it is free
    unit: float
    most: float
    grid: int  # how many values are tried before any climbing
    limit: float = math.inf  # what `most` stands in for

    @property
    def top(self) -> float:
        return math.log1p(self.most / self.unit)

    def value(self, coordinate: float) -> float:
        return self.most if coordinate >= self.top else self.unit * math.expm1(coordinate)


PARAMETERS = {
    parameter.name: parameter
    for parameter in (
        Parameter("alpha", fixed=1.0, unit=0.1, most=100.0, grid=29),
        Parameter("delta", fixed=0.0, unit=0.1, most=100.0, grid=7),
        Parameter("cost", fixed=1.0, unit=0.1, most=100.0, grid=7),
        Parameter("lapse", fixed=0.0, unit=0.01, most=1.0, grid=9, limit=1.0),
    )
}


@dataclass(frozen=True)
class Space:
    """The parameters that one model searches. A point has a coordinate for each, from 0 to its top."""

    parameters: tuple[Parameter, ...]

    @staticmethod
    def of(free: Collection[str], depth: int, cost_range: float) -> "Space":
        """Those of `free` that can make a difference. The cost's weight is searched in units of the costs' range."""
        known = {"lapse": PARAMETERS["lapse"]} if depth == 0 else dict(PARAMETERS)
        if (cost := known.get("cost")) and cost_range:
            known["cost"] = replace(cost, unit=cost.unit / cost_range, most=cost.most / cost_range)
        elif cost:
            del known["cost"]
        return Space(tuple(parameter for name, parameter in known.items() if name in free))

    @property
    def top(self) -> Tensor:
        return torch.from_numpy(np.array([parameter.top for parameter in self.parameters], dtype=np.float64))

    def values(self, points: Tensor) -> dict[str, Tensor]:
        """Every parameter, free or not, at each of `points` [M, P]."""
        values = {name: points.new_full((len(points), 1), each.fixed) for name, each in PARAMETERS.items()}
        return values | {each.name: each.unit * points[:, [at]].expm1() for at, each in enumerate(self.parameters)}

    def grid(self) -> Tensor:
        """[points, P], which with no parameters is a single point."""
        sides = (np.linspace(0, parameter.top, parameter.grid) for parameter in self.parameters)
        return torch.from_numpy(np.array(list(product(*sides)), dtype=np.float64))


def cost_range(games: Sequence[Game]) -> float:
    """The largest difference between the costs of two data that a teacher could choose."""
    return max(float(np.ptp(game.costs[game.lexicon.any(1)])) for game in games)
