"""One call's batch, device and labels: how its arguments go in and its results come out."""

import math
import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from vcc_lightning.devices import exact_device, has_float64
from vcc_lightning.errors import InputError, ResultWarning
from vcc_lightning.solver.arguments import Matrix, first
from vcc_lightning.solver.results import Deferred


@dataclass(frozen=True)
class Call:
    batch: tuple[int, ...]
    data: Sequence[Any]
    hypotheses: Sequence[Any]
    dtype: torch.dtype
    device: torch.device | None  # of the tensors that were given, if any were
    axes: tuple[pd.Index, pd.Index] | None  # of the DataFrame that was given
    notes: list[str]

    @staticmethod
    def of(given: Sequence[Any], matrix: Matrix, batches: dict[str, torch.Size]) -> "Call":
        """`given` holds the arguments as they came, the matrix first. `batches` has their leading shapes."""
        try:
            batch = np.broadcast_shapes(*batches.values()) if any(batches.values()) else ()
        except ValueError:
            shapes = ", ".join(f"{name} {tuple(shape)}" for name, shape in batches.items() if shape)
            raise InputError(f"the batch shapes do not broadcast: {shapes}") from None
        device = next((argument.device for argument in given if isinstance(argument, Tensor)), None)
        whole_dtype = torch.float32 if device and not has_float64(device) else torch.float64
        dtype = matrix.values.dtype if matrix.values.is_floating_point() else whole_dtype
        axes = (given[0].index, given[0].columns) if isinstance(given[0], pd.DataFrame) else None
        return Call(batch, matrix.data, matrix.hypotheses, dtype, device, axes, [])

    def flat(self, values: Tensor, own_dimensions: int) -> Tensor:
        """In float64 with one batch dimension: [B, K, N], [B, count], or [B, 1] for a setting."""
        own = values.shape[values.ndim - own_dimensions :]
        device = "cpu" if self.device is None else exact_device(self.device)
        values = values.to(device).double()
        whole = values.expand((*self.batch, *own)) if self.batch else values
        return whole.reshape(math.prod(self.batch), *own or (1,))

    def table(self, values: Tensor) -> Any:
        """Matrices [B, K, N] as the kind of thing that the caller gave."""
        if self.axes is None or self.device is not None:
            return self._shaped(values.to(self.dtype))
        rows, columns = self.axes
        array = self._shaped(values.to(self.dtype)).reshape(-1, len(columns))
        if self.batch:
            rows = pd.MultiIndex.from_product([*map(range, self.batch), rows.to_flat_index()])
        return pd.DataFrame(array, index=rows, columns=columns, copy=False)

    def number(self, values: Tensor) -> Any:
        """One number for each member, [B]. Outside torch, that of a single one is a plain Python number."""
        if self.device is None and not self.batch:
            return values.item()
        return self._shaped(values.to(self.dtype) if values.is_floating_point() else values)

    def later(self, make: Callable[[], Any]) -> Any:
        """A field that few callers read. Tensors are made at once, since the caller may change their source."""
        return Deferred(make) if self.device is None else make()

    def member(self, position: int) -> str:
        """The start of a message about one member of the batch."""
        return f"in member {list(map(int, np.unravel_index(position, self.batch)))}, " if self.batch else ""

    def note(self, about: Tensor, message: str) -> None:
        """Keep `message` for a warning, if the mask `about` [B] picks a member."""
        if bool(about.any()):
            others = int(about.sum()) - 1
            more = f" (and likewise in {others:,} more)" if others else ""
            self.notes.append(self.member(first(about)) + message + more)

    def warn(self) -> None:
        for note in self.notes:
            warnings.warn(note, ResultWarning, stacklevel=3)

    def _shaped(self, values: Tensor) -> Any:
        values = values.reshape((*self.batch, *values.shape[1:]))
        if self.device is not None:
            return values.to(self.device)
        array = values.numpy()
        array.flags.writeable = False
        return array
