"""Checks on the tensors that users pass."""

import math

import torch
from torch import Tensor

from vcc_lightning.errors import InputError


def require_finite(values: Tensor, name: str) -> None:
    # A finite sum settles it in a fifth of the time.
    if not math.isfinite(values.detach().sum()) and not values.isfinite().all():
        index = (~values.isfinite()).nonzero()[0].tolist()
        raise InputError(f"{name}{index} is {values[tuple(index)]}: no value may be NaN or infinite")


def require_batch(values: Tensor, name: str, shape: tuple[int, ...]) -> Tensor:
    """`values` as a finite batch [N, *shape]. One item of that `shape` becomes a batch of one."""
    if values.ndim == len(shape):
        values = values.reshape(-1, 1) if shape == (1,) else values.unsqueeze(0)
    if values.shape[1:] != shape:
        raise InputError(f"{name} must have shape [N, {', '.join(map(str, shape))}]; got {list(values.shape)}")
    require_finite(values, name)
    return values


def require_indices(values: Tensor, name: str, size: int) -> Tensor:
    """`values` as indices [B], each from 0 to `size` - 1."""
    indices = torch.atleast_1d(values)
    if indices.ndim != 1 or indices.is_floating_point() or indices.dtype == torch.bool:
        raise InputError(f"{name} must be integer indices of shape [B]; got {indices.dtype} {list(indices.shape)}")
    if outside := ((indices < 0) | (indices >= size)).nonzero()[:1, 0].tolist():
        raise InputError(f"{name}[{outside[0]}] is {indices[outside[0]]}, but the {name} run from 0 to {size - 1}")
    return indices.long()
