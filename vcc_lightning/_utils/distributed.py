"""Collective operations between the processes of a run. With one process they return their input.

All methods but `shard` and `print` wait for the other ranks, so every rank must call them in the same order.
"""

import gc
from collections.abc import Callable
from dataclasses import dataclass
from datetime import timedelta
from functools import cache
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

from vcc_lightning._utils.terminal import echo
from vcc_lightning.errors import InputError, RunError

Value = TypeVar("Value")


@dataclass(frozen=True)
class Ranks:
    """This process's `rank` among `world_size` processes."""

    rank: int = 0
    world_size: int = 1
    timeout: timedelta | None = None  # of the main process group

    @property
    def is_global_zero(self) -> bool:
        return self.rank == 0

    @property
    def cpu_group(self) -> Any:
        """The process group for tensors on the CPU."""
        return _cpu_group(dist.group.WORLD, self.timeout) if self.world_size > 1 else None

    def print(self, text: str) -> None:
        """Print on rank 0 only."""
        if self.is_global_zero:
            echo(text)

    def shard(self, count: int) -> slice:
        """This rank's slice of `count` items. With fewer items than ranks each takes all, which changes no mean."""
        if count < self.world_size:
            return slice(0, count)
        return slice(count * self.rank // self.world_size, count * (self.rank + 1) // self.world_size)

    def all_reduce_mean(self, count: int, *means: Tensor) -> tuple[Tensor, ...]:
        """The means over all ranks' items, given `means` over this rank's `count` items.

        The gradient of any function of the result is exact once it is averaged over the ranks, as DDP does.
        """
        if self.world_size == 1:
            return means
        own = torch.cat([mean.double().flatten() for mean in means])
        totals = count * torch.cat([own.detach(), torch.ones_like(own[:1])])
        dist.all_reduce(totals)
        whole = (totals[:-1] + self.world_size * count * (own - own.detach())) / totals[-1]
        parts = whole.split([mean.numel() for mean in means])
        return tuple(part.view_as(mean).to(mean.dtype) for part, mean in zip(parts, means, strict=True))

    def offset_and_total(self, count: int) -> tuple[int, int]:
        """Where this rank's `count` items start among those of all ranks, and how many there are in all."""
        if self.world_size == 1:
            return 0, count
        counts = count * (torch.arange(self.world_size) == self.rank)
        dist.all_reduce(counts, group=self.cpu_group)
        return int(counts[: self.rank].sum()), int(counts.sum())

    def all_reduce_max(self, number: int) -> int:
        """The largest `number` on any rank."""
        if self.world_size == 1:
            return number
        shared = torch.tensor(int(number))
        dist.all_reduce(shared, dist.ReduceOp.MAX, self.cpu_group)
        return int(shared)

    def all_reduce_any(self, flag: bool) -> bool:
        """Whether `flag` is true on any rank."""
        return bool(self.all_reduce_max(flag))

    def gather_object(self, value: Value) -> list[Value]:
        """On rank 0, the list of every rank's `value`. On any other rank, a list of that rank's `value` alone."""
        if self.world_size == 1:
            return [value]
        values: list[Any] | None = [None] * self.world_size if self.is_global_zero else None
        dist.gather_object(value, values, 0, self.cpu_group)
        return values or [value]

    def all_gather_object(self, value: Value) -> list[Value]:
        """The list of every rank's `value`."""
        values = [value] * self.world_size
        if self.world_size > 1:
            dist.all_gather_object(values, value, self.cpu_group)
        return values

    def gather_shards(self, part: Tensor, count: int) -> Tensor:
        """On rank 0, the CPU tensor [count, ...] of which each rank holds its `shard` as `part`."""
        parts = self.gather_object(part.detach().cpu())
        return parts[0] if len(parts) == 1 else torch.cat(parts)[:count]

    def run_on_rank_zero(self, work: Callable[[], Value]) -> Value:
        """Call `work` on rank 0. Every rank returns its result, or raises its error."""
        if self.world_size == 1:
            return work()
        outcome: list[Any] = [None, None]
        if self.is_global_zero:
            try:
                outcome[0] = work()
            except (InputError, RunError) as error:
                outcome[1] = error
        dist.broadcast_object_list(outcome, 0, self.cpu_group)
        if outcome[1]:
            raise outcome[1]
        return outcome[0]


def destroy_process_groups() -> None:
    """End all process groups before Python exits. A thread of gloo's that is left can abort the exit."""
    _cpu_group.cache_clear()
    # A finished Trainer holds the group too, in a cycle.
    gc.collect()
    if dist.is_initialized():
        dist.destroy_process_group()


@cache
def _cpu_group(world: Any, timeout: timedelta | None) -> Any:
    """A process group on the CPU, for flags. Reading a flag from a GPU would wait for all the work queued there."""
    try:
        return world if dist.get_backend(world) == "gloo" else dist.new_group(backend="gloo", timeout=timeout)
    except RuntimeError as error:
        raise RunError(
            "the processes cannot reach each other from CPU to CPU, as when a host's name resolves to 127.0.1.1: "
            "set GLOO_SOCKET_IFNAME to the network interface between the nodes, such as eth0"
        ) from error
