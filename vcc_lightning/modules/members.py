"""What each member of an ensemble has of its own, and so is split over the ranks and gathered from them."""

from collections.abc import Callable
from typing import Any, NamedTuple

from torch import Tensor

_OWN_STATE = ("ensemble.teacher.", "ensemble.learner.", "recipe.")


class Standing(NamedTuple):
    tables: tuple[Tensor, Tensor]  # log q(d|h) and log p(h|d), [B, K, N]
    stopped_at: Tensor  # the steps that each member took, and 0 while it goes on

    @property
    def unfinished(self) -> int:
        return int((self.stopped_at == 0).sum())


def map_members(checkpoint: dict[str, Any], change: Callable[[Tensor], Tensor]) -> None:
    """Replace each tensor of `checkpoint` whose first dimension is the members."""
    state = checkpoint["state_dict"]
    for name, value in state.items():
        if name.startswith(_OWN_STATE) and isinstance(value, Tensor):
            state[name] = change(value)
    for optimizer in checkpoint.get("optimizer_states", ()):
        # New dictionaries, since these are the optimiser's own.
        optimizer["state"] = {
            index: {name: value if name == "step" else change(value) for name, value in moments.items()}
            for index, moments in optimizer["state"].items()
        }
