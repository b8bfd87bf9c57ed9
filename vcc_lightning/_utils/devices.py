"""Where tensors live: the names of devices, and memory for large matrices."""

import os
from collections.abc import Callable
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

# From this size NumPy asks the system for huge pages, which torch does not.
_LARGE_BYTES = 2**22


def device_name(device: torch.device) -> str:
    """The kind of `device`, and a GPU's model, as in `cpu` or `cuda (NVIDIA A100)`."""
    return f"cuda ({torch.cuda.get_device_name(device)})" if device.type == "cuda" else device.type


def unusable_gpu() -> str | None:
    """Why torch cannot use this machine's NVIDIA GPU. None if it can, or if there is none, or if it was hidden."""
    if torch.cuda.is_available() or os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1"):
        return None
    # The count asks NVIDIA's driver, which answers even if it is too old for this torch.
    if not (torch.cuda.device_count() or any(Path("/dev").glob("nvidia[0-9]*"))):
        return None
    if torch.version.cuda is None:
        return f"torch {torch.__version__} was built without CUDA"
    return f"torch {torch.__version__} needs a driver for CUDA {torch.version.cuda}, which nvidia-smi must show"


def empty_like_huge_pages(values: Tensor) -> Tensor:
    """A contiguous `torch.empty_like` in huge pages. Much of a quick solve goes in first writes to small pages."""
    if values.is_cpu and values.dtype == torch.float64 and values.nbytes >= _LARGE_BYTES:
        return torch.from_numpy(np.empty(values.shape))
    return values.new_empty(values.shape)


def into_huge_pages(operation: Callable[..., Tensor], entries: Tensor, other: Tensor | float) -> Tensor:
    """`operation(entries, other)`, written into huge pages if `entries` is large and needs no gradient."""
    if entries.nbytes < _LARGE_BYTES or entries.requires_grad or getattr(other, "requires_grad", False):
        return operation(entries, other)
    return operation(entries, other, out=empty_like_huge_pages(entries))


def sparse_matrix(cells: Tensor, values: Tensor, shape: tuple[int, ...], is_coalesced: bool | None = None) -> Tensor:
    """A COO tensor with `values` [E] at the positions in `cells` [dimensions, E], which are not checked."""
    # torch 2.11 warns unless its global switch is set, whatever `check_invariants` says.
    with torch.sparse.check_sparse_tensor_invariants(False):
        return torch.sparse_coo_tensor(cells, values, shape, device=cells.device, is_coalesced=is_coalesced)
