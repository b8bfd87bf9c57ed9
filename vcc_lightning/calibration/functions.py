"""A user's function from parameters to log-probabilities [conditions, responses], as a model of choices."""

import inspect
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from vcc_lightning.calibration.likelihood import LOG_ZERO, ChoiceModel
from vcc_lightning.calibration.parameters import Parameter, ParameterSpace
from vcc_lightning.errors import InputError, format_labels, require_at_most

_MOST_PARAMETERS, _GRID_POINTS, _CHUNK = 30, 200, 50
# The function is called just inside a range's ends, where it may have no value or no gradient.
_MARGIN, _SUM_TOLERANCE = 1e-10, 1e-5


@dataclass
class UserFunction:
    name: str
    function: Callable[..., Any]
    ranges: dict[str, tuple[float, float]]  # of the parameters that it takes
    labels: list[Sequence[Any]]  # of the conditions and of the responses. Those that are not given are positions

    @staticmethod
    def of(name: str, function: Any, parameters: Any, labels: Sequence[Any]) -> "UserFunction":
        """Check `function` and the `parameters` that it takes, by one call in the middle of their ranges."""
        takes = inspect.signature(function).parameters
        takes_all = any(own.kind == own.VAR_KEYWORD for own in takes.values())
        ranges = {key: _checked_range(key, own) for key, own in parameters.items() if takes_all or key in takes}
        require_at_most(f"the number of parameters of {name}", len(ranges), _MOST_PARAMETERS)
        if missing := [
            key
            for key, own in takes.items()
            if own.default is own.empty and key not in ranges and own.kind != own.VAR_KEYWORD
        ]:
            raise InputError(f"{name} takes {format_labels(missing)}: give each a range in parameters, as in (0, 10)")
        model = UserFunction(name, function, ranges, list(labels))
        shape = model.table({key: torch.tensor(sum(own) / 2, dtype=torch.float64) for key, own in ranges.items()}).shape
        model.labels = [range(size) if own is None else own for own, size in zip(labels, shape, strict=True)]
        return model

    def table(self, values: Mapping[str, Tensor]) -> Tensor:
        """The function's checked result for one value of each parameter."""

        def refuse(cause: str, row: int | None = None) -> InputError:
            where = "" if row is None else f" for the condition {(self.labels[0] or range(row + 1))[row]!r}"
            return InputError(
                f"at {', '.join(f'{key} = {own:.4g}' for key, own in values.items())}, {self.name} {cause}{where}"
            )

        logs = self.function(**values)
        if not isinstance(logs, Tensor) or (
            any(own.requires_grad for own in values.values()) and not logs.requires_grad
        ):
            raise refuse("must return a tensor that torch's operations made from the parameters")
        if logs.ndim != 2 or any(
            own is not None and len(own) != size for own, size in zip(self.labels, logs.shape, strict=True)
        ):
            wanted = [
                kind if own is None else len(own)
                for own, kind in zip(self.labels, ("conditions", "responses"), strict=True)
            ]
            raise refuse(f"returned the shape {list(logs.shape)}, and not [{wanted[0]}, {wanted[1]}]")
        sums = logs.detach().double().exp().sum(1)
        for row in (~((sums - 1).abs() < _SUM_TOLERANCE)).nonzero()[:1, 0].tolist():
            cause = (
                "NaN" if sums[row].isnan() else f"log-probabilities whose chances sum to {sums[row]:.6g}, and not to 1,"
            )
            raise refuse(f"returned {cause}", row)
        return logs.cpu().double()

    def model(self, cells: Any) -> ChoiceModel:
        """The model of those `cells`, which are positions in the flattened table."""

        def log_probs(values: dict[str, Tensor]) -> tuple[Tensor, Tensor]:
            count = len(values.pop(""))
            inside = {
                key: torch.lerp(values[key][:, 0], torch.tensor(sum(own) / 2).double(), _MARGIN)
                for key, own in self.ranges.items()
            }
            logs = [self.table({key: own[at] for key, own in inside.items()}).flatten()[cells] for at in range(count)]
            return torch.stack(logs).clamp_min(LOG_ZERO), torch.ones(count, dtype=torch.bool)

        parameters = tuple(Parameter.between(key, *own) for key, own in self.ranges.items())
        # The value without a name tells the number of points, even if there is no parameter.
        return ChoiceModel(log_probs, ParameterSpace(parameters, {"": 0.0}, _GRID_POINTS), _CHUNK)


def _checked_range(name: str, given: Any) -> tuple[float, float]:
    try:
        low, high = map(float, given)
    except (TypeError, ValueError):
        low = high = math.nan
    if not -math.inf < low < high < math.inf:
        raise InputError(f"parameters[{name!r}] must be a finite range (low, high); got {given!r}")
    return low, high
