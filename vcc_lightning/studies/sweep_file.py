"""Reading a sweep's file into axes, and the cells that they span.

The file is walked as YAML nodes, which know their line and their text as written. Each setting is then read as a
config's is.
"""

import hashlib
import math
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import combinations, product
from pathlib import Path
from typing import Any, NamedTuple, NoReturn

import yaml
from yaml import MappingNode, Node, ScalarNode, SequenceNode

from vcc_lightning._utils.files import preset_files, require_known_format, sweep_files
from vcc_lightning.errors import InputError
from vcc_lightning.metrics import METRICS
from vcc_lightning.runs.commands import SEEDS
from vcc_lightning.runs.configs import flatten_settings, parse_settings, read_config, reading_yaml
from vcc_lightning.studies.sweep_figures import Plot, as_numbers

# Well inside the 255 bytes that a folder's name may have.
_LONGEST_NAME = 160
# An axis of the user's would collide with these columns of runs.csv.
_RESERVED_COLUMNS = (
    *("status", "error", "folder", "seconds", "runs", "steps", "notes", "format_version", "data_use", "data_prior"),
    *("members", "minimisation", "recipe", "rounds", "converged", "perturbation"),
)
_MOST_RUNS, _MOST_VALUES = 100_000, 2_000
_TEACHER_SIZES = {"model.teacher.depth", "model.teacher.width"}
_GROUPS = ("model", "data", "trainer")
_SETTINGS = (*_GROUPS, "task", "checkpoint_every", "config")
_KEYS = ("base", "grid", "seeds", "figures", "name", "description", "format_version")
_NOT_SWEPT = {
    "seed": "list the seeds under seeds, beside grid",
    "seeds": "it goes beside grid, not under it",
    "seed_everything": "list the seeds under seeds, beside grid",
    "name": "runs are named after their cells",
    "ckpt_path": "a sweep resumes its own runs",
    "trainer.default_root_dir": "give --out",
}
_MAPPING, _TEXT, _NULL = (f"tag:yaml.org,2002:{kind}" for kind in ("map", "str", "null"))


def slug(label: str) -> str:
    """A label as part of a folder's name, which a shell takes without quotes."""
    return re.sub(r"[^\w.+-]+", "_", label).strip("_")


class AxisValue(NamedTuple):
    """One value of an axis."""

    label: str
    settings: Sequence[dict[str, Any]] = ()
    configs: Sequence[dict[str, Any]] = ()  # whole presets or files, which go before all single settings


@dataclass(frozen=True)
class GridCell:
    """One combination of the axes' values."""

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
    """The content of a sweep's file."""

    name: str
    description: str
    base: AxisValue
    axes: dict[str, list[AxisValue]]
    seeds: list[int]
    plots: list[Plot]

    @property
    def labels(self) -> dict[str, list[str]]:
        return {axis: [choice.label for choice in choices] for axis, choices in self.axes.items()}

    def cells(self) -> list[GridCell]:
        cells, flags = [], {flag for choices in self.axes.values() for choice in choices for flag in _flags(choice)}
        # A skip connection would make a teacher of any size the best response, and hide what the size costs.
        defaults = [{"model": {"skip_connection": False}}] if flags & _TEACHER_SIZES and not self._is_on_lexicon else []
        for chosen in product(*self.axes.values()):
            configs = [config for choice in (self.base, *chosen) for config in choice.configs]
            settings = [setting for choice in (self.base, *chosen) for setting in choice.settings]
            labels = {axis: choice.label for axis, choice in zip(self.axes, chosen, strict=True)}
            cells.append(GridCell(labels, [*configs, *defaults, *settings]))
        return cells

    @property
    def _is_on_lexicon(self) -> bool:
        choices = (self.base, *(choice for own in self.axes.values() for choice in own))
        return any(part.get("task") == "lexicon" for choice in choices for part in (*choice.configs, *choice.settings))

    def tags(self, cell: GridCell, seed: int) -> dict[str, Any]:
        """A run's columns for TensorBoard, which sorts them by name and needs each to be all numbers or all text."""
        values = {axis: float(own) if as_numbers(self.labels[axis]) else own for axis, own in cell.labels.items()}
        return {f"axis/{axis.removeprefix('model.')}": value for axis, value in (values | {"seed": seed}).items()}


def read_sweep(name: str) -> Sweep:
    """Read the sweep called `name`. A file of that name comes before a shipped sweep."""
    path, shipped = Path(name).expanduser(), sweep_files()
    if not path.is_file():
        if name not in shipped:
            kind = "is a preset for vcc fit" if name in preset_files() else "is neither a file nor a shipped sweep"
            raise InputError(f"{name!r} {kind}. The shipped sweeps are {', '.join(shipped)}")
        path = shipped[name]
    with reading_yaml(path):
        return _Reader(path).sweep(yaml.compose(path.read_text(encoding="utf-8-sig"), yaml.SafeLoader))


class _Reader:
    def __init__(self, path: Path) -> None:
        self._path = path

    def sweep(self, root: Node | None) -> Sweep:
        if not isinstance(root, MappingNode):
            raise InputError(f"{self._path} must hold a sweep, with the keys base, grid and seeds")
        parts = self._entries(root, "the sweep")
        own = {key: parts.pop(key) for key in _KEYS if key in parts}
        for key, node in parts.items():
            if not _is_setting(key) and key not in _NOT_SWEPT:
                self._refuse(node, f"unknown key {key!r}. A sweep has {', '.join(_KEYS[:-1] + _GROUPS)}")
        if "format_version" in own:
            require_known_format(self._whole_number(own["format_version"], "format_version"), self._path)
        if "grid" not in own and "seeds" not in own:
            self._refuse(root, "a sweep needs a grid or seeds, as in 'grid: {model.epsilon: [0.5, 1]}'")
        fixed = self._choice("", parts)
        axes = self._grid(own["grid"]) if "grid" in own else {}
        seeds = self._seeds(own["seeds"]) if "seeds" in own else [0]
        if (runs := math.prod(map(len, axes.values())) * len(seeds)) > _MOST_RUNS:
            self._refuse(root, f"the grid and the seeds make {runs:,} runs, and the limit is {_MOST_RUNS:,}")
        name = self._text(own["name"], "name") if "name" in own else self._path.stem
        if not re.fullmatch(r"[^./\\][^/\\]*", name):
            self._refuse(own.get("name", root), f"name is the sweep's folder, and cannot be {name!r}")
        return Sweep(
            name,
            self._text(own["description"], "description") if "description" in own else "",
            fixed._replace(configs=[*(self._configs(own["base"]) if "base" in own else ()), *fixed.configs]),
            axes,
            seeds,
            [self._plot(node, list(axes)) for node in self._items(own["figures"], "figures")]
            if "figures" in own
            else [],
        )

    def _grid(self, node: Node) -> dict[str, list[AxisValue]]:
        axes: dict[str, list[AxisValue]] = {}
        for axis, values in self._axes(node, ""):
            if axis in axes:
                self._refuse(values, f"{axis} is in the grid twice")
            axes[axis] = self._values(axis, values) if _is_setting(axis) else self._named_choices(axis, values)
            for one, other in combinations((choice.label for choice in axes[axis]), 2):
                # Some file systems do not tell A from a.
                if slug(one).casefold() == slug(other).casefold():
                    self._refuse(values, f"{axis} has {one!r} and {other!r}, which would share a folder")
        flags = {axis: {flag for choice in choices for flag in _flags(choice)} for axis, choices in axes.items()}
        for one, other in combinations(axes, 2):
            if shared := flags[one] & flags[other]:
                self._refuse(node, f"the axes {one} and {other} both set {min(shared)}")
        return axes

    def _axes(self, node: Node, prefix: str) -> Iterator[tuple[str, Node]]:
        """Yield each axis with its values. Settings may be nested, as in a config, or dotted, as flags are."""
        for key, values in self._entries(node, "grid").items():
            self._require_swept(prefix + key, values)
            if _is_setting(prefix + key) and isinstance(values, MappingNode):
                yield from self._axes(values, f"{prefix}{key}.")
            else:
                yield prefix + key, values

    def _values(self, flag: str, node: Node) -> list[AxisValue]:
        choices: list[AxisValue] = []
        for value in self._items(node, flag):
            choice = self._choice(_label(value), {flag: value})
            if any(choice.label == other.label or choice[1:] == other[1:] for other in choices):
                self._refuse(value, f"{flag} has the value {choice.label} twice")
            choices.append(choice)
        return choices

    def _named_choices(self, axis: str, node: Node) -> list[AxisValue]:
        if not isinstance(node, MappingNode):
            self._refuse(
                node,
                f"{axis!r} is not a setting of vcc fit, such as model.epsilon. An axis of your own maps "
                "each of its labels to settings",
            )
        if axis in METRICS or axis in _RESERVED_COLUMNS or not re.fullmatch(r"\w[\w -]*", axis):
            self._refuse(
                node, f"an axis cannot be named {axis!r}: choose a plain word that is not a column of runs.csv"
            )
        entries = self._entries(node, axis)
        if not entries:
            self._refuse(node, f"{axis} has no values")
        return [
            self._choice(label, {} if value.tag == _NULL else self._entries(value, f"{axis}.{label}"))
            for label, value in entries.items()
        ]

    def _choice(self, label: str, values: dict[str, Node]) -> AxisValue:
        settings = []
        for flag, value in values.items():
            # A group whose lines are all commented out sets nothing.
            if flag != "config" and not (flag in _GROUPS and value.tag == _NULL):
                nested = value
                for key in reversed(flag.split(".")):
                    nested = MappingNode(_MAPPING, [(ScalarNode(_TEXT, key), nested)])
                settings.append(parse_settings(yaml.serialize(nested), self._path))
                for leaf in flatten_settings(settings[-1]):
                    self._require_swept(leaf, value)
        return AxisValue(label, settings, self._configs(values["config"]) if "config" in values else ())

    def _configs(self, node: Node) -> list[dict[str, Any]]:
        configs = []
        for item in node.value if isinstance(node, SequenceNode) else [node]:
            name = self._text(item, "a base or a config")
            try:
                configs.append(read_config(name, self._path.parent))
            except InputError as error:
                self._refuse(item, str(error))
            if configs[-1].get("ckpt_path"):
                self._require_swept("ckpt_path", item)
        return configs

    def _seeds(self, node: Node) -> list[int]:
        seeds: list[int] = []
        for item in self._items(node, "seeds"):
            seed = self._whole_number(item, "a seed")
            if seed in seeds or seed >= SEEDS:
                self._refuse(item, f"seeds must differ, and be below {SEEDS}; got {seed}")
            seeds.append(seed)
        return seeds

    def _plot(self, node: Node, axes: list[str]) -> Plot:
        entries = {"y": node} if isinstance(node, ScalarNode) else self._entries(node, "a figure")
        names = {key: self._text(value, key) for key, value in entries.items()}
        if not {"y"} <= names.keys() <= {"x", "y"}:
            self._refuse(node, "a figure is a metric's name, or has the keys x and y")
        for key, known in (("y", list(METRICS)), ("x", [*axes, *METRICS])):
            if key in names and names[key] not in known:
                self._refuse(node, f"a figure's {key} cannot be {names[key]!r}. It is one of {', '.join(known)}")
        return Plot(**names)

    def _entries(self, node: Node, what: str) -> dict[str, Node]:
        if not isinstance(node, MappingNode):
            self._refuse(node, f"{what} must be a mapping, as in {{key: value}}")
        entries: dict[str, Node] = {}
        for key, value in node.value:
            if (name := self._text(key, "a key")) in entries:
                self._refuse(key, f"{what} has {name} twice")
            entries[name] = value
        return entries

    def _items(self, node: Node, what: str) -> list[Node]:
        if not isinstance(node, SequenceNode) or not node.value:
            self._refuse(node, f"{what} must be a list of one value or more, in brackets")
        if len(node.value) > _MOST_VALUES:
            self._refuse(node, f"{what} has {len(node.value):,} values, and the limit is {_MOST_VALUES:,}")
        return node.value

    def _text(self, node: Node, what: str) -> str:
        if not isinstance(node, ScalarNode) or not node.value:
            self._refuse(node, f"{what} must be text")
        return node.value

    def _whole_number(self, node: Node, what: str) -> int:
        if not isinstance(node, ScalarNode) or not node.value.isdecimal():
            self._refuse(node, f"{what} must be a whole number, 0 or more; got {_label(node)}")
        return int(node.value)

    def _require_swept(self, flag: str, node: Node) -> None:
        if flag in _NOT_SWEPT:
            self._refuse(node, f"a sweep cannot set {flag} here: {_NOT_SWEPT[flag]}")

    def _refuse(self, node: Node, cause: str) -> NoReturn:
        raise InputError(f"{self._path}, line {node.start_mark.line + 1}: {cause}")


def _is_setting(key: str) -> bool:
    return key in _SETTINGS or key.partition(".")[0] in _GROUPS


def _flags(choice: AxisValue) -> list[str]:
    return [flag for setting in choice.settings for flag in flatten_settings(setting)]


def _label(node: Node) -> str:
    """A value as it was written, on one line."""
    if isinstance(node, SequenceNode):
        return f"[{', '.join(map(_label, node.value))}]"
    if isinstance(node, MappingNode):
        pairs = ((_label(key), _label(value)) for key, value in node.value)
        return " ".join(value if key in ("class_path", "init_args") else f"{key}={value}" for key, value in pairs)
    return node.value or "null"
