"""What each member of an ensemble has of its own, and so is split over the ranks and gathered from them."""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor

_OWN_STATE = ("ensemble.teacher.", "ensemble.learner.", "recipe.")
Change = Callable[[Tensor], Tensor]


def map_members(state: Mapping[str, Any], change: Change) -> dict[str, Any]:
    """The module's `state`, with `change` applied to each tensor whose first dimension is the members."""
    return {
        name: change(value) if name.startswith(_OWN_STATE) and isinstance(value, Tensor) else value
        for name, value in state.items()
    }


def map_moments(checkpoint: dict[str, Any], change: Change) -> None:
    """The same for the optimiser's state in `checkpoint`, in place."""
    for optimizer in checkpoint.get("optimizer_states", ()):
        # New dictionaries, since these are the optimiser's own.
        optimizer["state"] = {
            index: {name: change(value) if getattr(value, "ndim", 0) else value for name, value in moments.items()}
            for index, moments in optimizer["state"].items()
        }


def clip_each_member(gradients: list[Tensor], largest_norm: float) -> None:
    """Clip gradients [B, ...] by each member's own norm. One norm for all would tie the members together."""
    norms = torch.stack([gradient.flatten(1).norm(dim=1) for gradient in gradients]).norm(dim=0)
    factors = (largest_norm / (norms + 1e-6)).clamp_max(1)
    for gradient in gradients:
        gradient.movedim(0, -1).mul_(factors)


def zero_members(tensor: Tensor, chosen: Tensor) -> None:
    """Indices spare the CPU a pass over all the members, but a GPU would have to be waited for to count them."""
    if tensor.is_cpu:
        tensor.index_fill_(0, chosen.nonzero()[:, 0], 0)
    else:
        tensor.movedim(0, -1).masked_fill_(chosen, 0)
