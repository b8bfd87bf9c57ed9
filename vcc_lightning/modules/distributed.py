"""Training on several devices: the DDP strategy of `vcc fit`, and operations on each member's own tensors."""

from collections.abc import Callable, Mapping
from functools import reduce
from typing import Any, cast

import torch
import torch.distributed as dist
from lightning.pytorch.strategies import DDPStrategy
from torch import Tensor

from vcc_lightning._lightning import is_interactive, ranks_of, timeout_of

_OWN_STATE = ("ensemble.teacher.", "ensemble.learner.", "phases.")
TensorMap = Callable[[Tensor], Tensor]


class EnsembleDDPStrategy(DDPStrategy):
    """DDP that leaves an ensemble's members on their own ranks, and averages shared weights' gradients reproducibly."""

    @classmethod
    def in_place_of(cls, given: DDPStrategy) -> "EnsembleDDPStrategy":
        """This strategy, with the backend and the timeout of the user's own."""
        return cls(
            process_group_backend=given.process_group_backend,
            timeout=timeout_of(given),
            # Lightning allows no other in a notebook, where `vcc.fit` hands the run to a command and nothing forks.
            start_method="fork" if is_interactive() else "popen",
            # The buffers are constants, and ranks may have unequal numbers of batches to validate.
            broadcast_buffers=False,
        )

    def configure_ddp(self) -> None:
        # The wrapper would overwrite each rank's members with the first rank's, and then average them.
        if not cast(Any, self.lightning_module).is_on_lexicon:
            super().configure_ddp()
            cast(Any, self.model).register_comm_hook(None, _mean_in_rank_order)

    def save_checkpoint(self, checkpoint: dict[str, Any], filepath: Any, storage_options: Any = None) -> None:
        """Write on rank 0. If that fails, raise on all ranks, or the others would wait for ever."""
        write = super().save_checkpoint
        ranks_of(self).run_on_rank_zero(lambda: write(checkpoint, filepath, storage_options))


def _mean_in_rank_order(state: None, bucket: dist.GradBucket) -> torch.futures.Future[torch.Tensor]:
    """Average the gradients in the order of the ranks.

    All-reduce adds in an order that depends on a gradient's place in its bucket. DDP moves the gradients after its
    first step, so from three ranks up a resume would round differently.
    """
    parts = [torch.empty_like(bucket.buffer()) for _ in range(dist.get_world_size())]
    dist.all_gather(parts, bucket.buffer())
    mean: torch.futures.Future[torch.Tensor] = torch.futures.Future()
    mean.set_result(reduce(torch.Tensor.add_, parts).div_(len(parts)))
    return mean


def map_members(state: Mapping[str, Any], change: TensorMap) -> dict[str, Any]:
    """The module's `state`, with `change` applied to each tensor whose first dimension is the members."""
    return {
        name: change(value) if name.startswith(_OWN_STATE) and isinstance(value, Tensor) else value
        for name, value in state.items()
    }


def map_moments(checkpoint: dict[str, Any], change: TensorMap) -> None:
    """Apply `change` to each tensor of the optimiser's state in `checkpoint`, in place."""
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
    """Zero the members of `tensor` [B, ...] that the mask `chosen` selects, without waiting for a GPU."""
    if tensor.is_cpu:
        tensor.index_fill_(0, chosen.nonzero()[:, 0], 0)
    else:
        tensor.movedim(0, -1).masked_fill_(chosen, 0)
