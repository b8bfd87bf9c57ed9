"""The memory and the cores that this process may use, within the limits of its container or its SLURM job."""

import math
import os
from collections.abc import Iterator
from contextlib import suppress
from functools import cache
from pathlib import Path

from vcc_lightning.errors import InputError


@cache
def memory_limit(root: Path = Path("/")) -> float:
    """In bytes, or ∞ if the system does not say. `root` is that of the file system."""
    physical = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES") if hasattr(os, "sysconf") else math.inf
    limits = [*_cgroup_values(root, "", "memory.max"), *_cgroup_values(root, "memory", "memory.limit_in_bytes")]
    return min([physical, *(limit[0] for limit in limits)])


@cache
def cpu_quota(root: Path = Path("/")) -> float:
    """The cores' worth of time that the process may use, or ∞."""
    quotas = [quota / period for quota, period in _cgroup_values(root, "", "cpu.max")]
    old = zip(*(_cgroup_values(root, "cpu", f"cpu.cfs_{name}_us") for name in ("quota", "period")), strict=False)
    return min([math.inf, *quotas, *(quota / period for (quota,), (period,) in old if quota > 0)])


def cpu_count() -> int:
    """The number of cores to plan for."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return math.ceil(min(cores, cpu_quota()))


def require_memory(needed: float, work: str, remedy: str) -> None:
    """Refuse `work` that needs more bytes than there are. The system would kill the process without a word."""
    if needed > memory_limit():
        raise InputError(
            f"{work} would need over {needed / 1e9:,.0f} GB, and this process may use {memory_limit() / 1e9:,.1f} GB: "
            f"{remedy}"
        )


def _cgroup_values(root: Path, controller: str, name: str) -> Iterator[list[float]]:
    """The numbers in the file `name` of this process's control group, and of each group above it."""
    with suppress(OSError):
        for line in (root / "proc/self/cgroup").read_text().splitlines():
            _, controllers, group = line.split(":", 2)
            for folder in (Path(group), *Path(group).parents) if controller in controllers.split(",") else ():
                # The file may be absent, or say "max".
                with suppress(OSError, ValueError):
                    text = (root / "sys/fs/cgroup" / controller / folder.relative_to("/") / name).read_text()
                    yield [float(word) for word in text.split()]
