"""Keeping tensors in float64 where the networks are not, or where a device has none, as Apple's GPUs do not."""

from typing import Any

import torch
from torch import Tensor, nn

from vcc_lightning.errors import InputError

WITHOUT_FLOAT64 = {"mps"}


class KeepsFloat64:
    """Marks a module whose own buffers stay in float64, and so stay on the CPU if the networks' device has none."""


def has_float64(device: torch.device) -> bool:
    return device.type not in WITHOUT_FLOAT64


def float64_device(device: torch.device) -> torch.device:
    """`device` if it has float64, and otherwise the CPU."""
    return device if has_float64(device) else torch.device("cpu")


def to_float64(tensor: Tensor) -> Tensor:
    """`tensor` in float64, on the CPU if its own device has none."""
    return tensor.to(float64_device(tensor.device)).double()


def network_dtype(wanted: Any, precision: str, device: torch.device) -> torch.dtype:
    """The dtype for networks that would have the dtype `wanted`, under a Trainer's `precision` on its `device`."""
    if precision == "64-true" and not has_float64(device):
        raise InputError("this accelerator has no float64: set trainer.precision to 32-true")
    return torch.float64 if precision == "64-true" else wanted if has_float64(device) else torch.float32


def convert_networks(module: nn.Module, target: torch.dtype | torch.device) -> None:
    """Give the dtype or the device `target` to all of `module` but the buffers of the parts that keep float64."""
    for part in (part for part in module.modules() if not isinstance(part, KeepsFloat64)):
        part._apply(
            lambda own: own.to(target) if own.is_floating_point() or isinstance(target, torch.device) else own,
            recurse=False,
        )
