"""Where float64 work is done: on a tensor's own device, unless that has none."""

import torch
from torch import Tensor

WITHOUT_FLOAT64 = {"mps"}


def has_float64(device: torch.device) -> bool:
    return device.type not in WITHOUT_FLOAT64


def exact_device(device: torch.device) -> torch.device:
    return device if has_float64(device) else torch.device("cpu")


def in_float64(tensor: Tensor) -> Tensor:
    return tensor.to(exact_device(tensor.device)).double()
