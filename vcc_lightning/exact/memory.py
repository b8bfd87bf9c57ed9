"""Room for large results. Much of a quick solve goes in the first write to each page of them."""

import numpy as np
import torch
from torch import Tensor


def room_like(values: Tensor) -> Tensor:
    """`torch.empty_like` for float64. On the CPU it comes from NumPy, which asks the system for huge pages."""
    return torch.from_numpy(np.empty(values.shape)) if values.is_cpu else torch.empty_like(values)


def product(matrices: Tensor, factors: Tensor) -> Tensor:
    """`matrices * factors`, without a gradient."""
    return torch.mul(matrices, factors, out=room_like(matrices))
