"""A sweep: its axes, and the cells that they span."""

import hashlib
import re
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import product
from typing import Any, NamedTuple

from vcc_lightning.reports.plots import Plot, as_numbers

# Well inside the 255 bytes that a folder's name may have.
_LONGEST_NAME = 160


def slug(label: str) -> str:
    """A label as part of a folder's name, which a shell takes without quotes."""
    return re.sub(r"[^\w.+-]+", "_", label).strip("_")


class Choice(NamedTuple):
    """One value of an axis."""

    label: str
    settings: Sequence[dict[str, Any]] = ()
    configs: Sequence[dict[str, Any]] = ()  # whole presets or files, which go before all single settings


@dataclass(frozen=True)
class Cell:
    labels: dict[str, str]  # by axis
    arguments: list[dict[str, Any]]  # for `fit`, where later ones win

    def __str__(self) -> str:
        return ", ".join(f"{axis} {label}" for axis, label in self.labels.items()) or "the base"

    @property
    def name(self) -> str:
        """A folder's name that does not depend on the order of the axes, or on the other cells."""
        pairs = (f"{slug(axis.removeprefix('model.'))}={slug(label)}" for axis, label in sorted(self.labels.items()))
        name = (",".join(pairs) or "base").encode()
        if len(name) > _LONGEST_NAME:
            name = name[:_LONGEST_NAME] + b"-" + hashlib.blake2b(name, digest_size=8).hexdigest().encode()
        return name.decode(errors="ignore")


@dataclass(frozen=True)
class Sweep:
    name: str
    description: str
    base: Choice
    axes: dict[str, list[Choice]]
    seeds: list[int]
    plots: list[Plot]

    @property
    def labels(self) -> dict[str, list[str]]:
        return {axis: [choice.label for choice in choices] for axis, choices in self.axes.items()}

    def cells(self) -> list[Cell]:
        cells = []
        for chosen in product(*self.axes.values()):
            configs = [config for choice in (self.base, *chosen) for config in choice.configs]
            settings = [setting for choice in (self.base, *chosen) for setting in choice.settings]
            labels = {axis: choice.label for axis, choice in zip(self.axes, chosen, strict=True)}
            cells.append(Cell(labels, [*configs, *settings]))
        return cells

    def tags(self, cell: Cell, seed: int) -> dict[str, Any]:
        """For TensorBoard, which shows the first columns by name, and needs each to be all numbers or all text."""
        values = {axis: float(own) if as_numbers(self.labels[axis]) else own for axis, own in cell.labels.items()}
        return {f"axis/{axis.removeprefix('model.')}": value for axis, value in (values | {"seed": seed}).items()}
