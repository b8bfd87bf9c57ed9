"""The processes that share a run, and what they tell each other. A single process is the same code, with no talk.

All methods but `share` and `say` wait for the other ranks, so every rank must call them in the same order.
"""

import gc
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

from vcc_lightning.errors import InputError, RunError

Value = TypeVar("Value")


@dataclass(frozen=True)
class Ranks:
    rank: int = 0
    size: int = 1

    @property
    def is_first(self) -> bool:
        return self.rank == 0

    @property
    def host_group(self) -> Any:
        """The process group for tensors on the CPU."""
        return _host_group(dist.group.WORLD) if self.size > 1 else None

    def say(self, text: str) -> None:
        if self.is_first:
            print(text, flush=True)

    def share(self, count: int) -> slice:
        """This rank's part of `count` items. Of fewer items than ranks each takes all, which changes no mean."""
        if count < self.size:
            return slice(0, count)
        return slice(count * self.rank // self.size, count * (self.rank + 1) // self.size)

    def pooled(self, count: int, *means: Tensor) -> tuple[Tensor, ...]:
        """Means over all ranks' items, from `means` over this rank's `count` of them.

        The gradient of any function of them is exact once it is averaged over the ranks, as DDP does.
        """
        if self.size == 1:
            return means
        own = torch.cat([mean.double().flatten() for mean in means])
        totals = count * torch.cat([own.detach(), torch.ones_like(own[:1])])
        dist.all_reduce(totals)
        whole = (totals[:-1] + self.size * count * (own - own.detach())) / totals[-1]
        parts = whole.split([mean.numel() for mean in means])
        return tuple(part.view_as(mean).to(mean.dtype) for part, mean in zip(parts, means, strict=True))

    def largest(self, number: int) -> int:
        if self.size == 1:
            return number
        shared = torch.tensor(int(number))
        dist.all_reduce(shared, dist.ReduceOp.MAX, self.host_group)
        return int(shared)

    def any(self, flag: bool) -> bool:
        return bool(self.largest(flag))

    def gathered(self, value: Value) -> list[Value]:
        """Every rank's `value` on the first rank, and its own on any other."""
        if self.size == 1:
            return [value]
        values: list[Any] | None = [None] * self.size if self.is_first else None
        dist.gather_object(value, values, 0, self.host_group)
        return values or [value]

    def joined(self, part: Tensor, count: int) -> Tensor:
        """On the first rank, the tensor of `count` rows of which each rank has its `share`. It is on the CPU."""
        parts = self.gathered(part.detach().cpu())
        return parts[0] if len(parts) == 1 else torch.cat(parts)[:count]

    def by_first(self, work: Callable[[], Value]) -> Value:
        """The first rank does `work`, and all get its result or its error."""
        if self.size == 1:
            return work()
        outcome: list[Any] = [None, None]
        if self.is_first:
            try:
                outcome[0] = work()
            except (InputError, RunError) as error:
                outcome[1] = error
        dist.broadcast_object_list(outcome, 0, self.host_group)
        if outcome[1]:
            raise outcome[1]
        return outcome[0]


def disband() -> None:
    """Before Python exits. Gloo's threads end only with their group, and one that is left can abort the exit."""
    _host_group.cache_clear()
    # A finished Trainer holds the group too, in a cycle.
    gc.collect()
    if dist.is_initialized():
        dist.destroy_process_group()


@cache
def _host_group(world: Any) -> Any:
    """Flags go from CPU to CPU. Through a GPU, reading one would wait for all the work queued there."""
    return world if dist.get_backend(world) == "gloo" else dist.new_group(backend="gloo")
