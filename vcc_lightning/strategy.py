"""Lightning's DDP, as this objective and these ensembles need it."""

from functools import reduce
from typing import Any, cast

import torch
import torch.distributed as dist
from lightning.pytorch.strategies import DDPStrategy

from vcc_lightning.internals import is_interactive, timeout_of
from vcc_lightning.ranks import Ranks


class SharedRunStrategy(DDPStrategy):
    @classmethod
    def in_place_of(cls, given: DDPStrategy) -> "SharedRunStrategy":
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
        if cast(Any, self.lightning_module).shares_weights:
            super().configure_ddp()
            cast(Any, self.model).register_comm_hook(None, _mean_in_rank_order)

    def save_checkpoint(self, checkpoint: dict[str, Any], filepath: Any, storage_options: Any = None) -> None:
        """A write that fails does so on all ranks, or the others would wait for ever."""
        write = super().save_checkpoint
        Ranks(self.global_rank, self.world_size).by_first(lambda: write(checkpoint, filepath, storage_options))


def _mean_in_rank_order(state: None, bucket: dist.GradBucket) -> torch.futures.Future[torch.Tensor]:
    """All-reduce adds in an order that depends on a gradient's place in its bucket.

    DDP moves them after its first step, so from three ranks up a resume would round differently.
    """
    parts = [torch.empty_like(bucket.buffer()) for _ in range(dist.get_world_size())]
    dist.all_gather(parts, bucket.buffer())
    mean: torch.futures.Future[torch.Tensor] = torch.futures.Future()
    mean.set_result(reduce(torch.Tensor.add_, parts).div_(len(parts)))
    return mean
