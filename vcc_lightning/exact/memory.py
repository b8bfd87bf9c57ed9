"""Room for large matrices. Much of a quick solve goes in the first write to each page of them."""

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

# From this size NumPy asks the system for huge pages, which torch does not.
_LARGE_BYTES = 2**22


def room_like(values: Tensor) -> Tensor:
    """`torch.empty_like`, but contiguous."""
    if values.is_cpu and values.dtype == torch.float64 and values.nbytes >= _LARGE_BYTES:
        return torch.from_numpy(np.empty(values.shape))
    return values.new_empty(values.shape)


def roomy(operation: Callable[..., Tensor], entries: Tensor, other: Tensor | float) -> Tensor:
    """`operation(entries, other)`, whose result has the shape of `entries`."""
    if entries.nbytes < _LARGE_BYTES or entries.requires_grad or getattr(other, "requires_grad", False):
        return operation(entries, other)
    return operation(entries, other, out=room_like(entries))


def sparse_matrix(cells: Tensor, values: Tensor, shape: tuple[int, int]) -> Tensor:
    """With `values` at `cells` [2, E], which are not checked."""
    # torch 2.11 warns unless its global switch is set, whatever `check_invariants` says.
    with torch.sparse.check_sparse_tensor_invariants(False):
        return torch.sparse_coo_tensor(cells, values, shape, device=cells.device)
