"""`vcc reproduce` against the 1,200 runs of the paper's Figure 6.1 as plain PyTorch loops.

The loops are timed for a few thousand steps at each size, before and after the command, and scaled to 50,000.
"""

import os
import resource
import statistics
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from itertools import product
from multiprocessing import get_context

import torch
from torch import nn

RUNS, STEPS, TIMED_STEPS = 1_200, 50_000, 2_000
CASES = list(product((5, 10, 20, 40, 80), (False, True)))


def plain_loop(case: tuple[int, bool]) -> float:
    """Seconds for a whole run on one thread. Under alternation, the resting agent's table is computed once."""
    size, joint = case
    torch.set_num_threads(1)
    teacher, learner = (
        nn.Sequential(nn.Linear(size, 256), nn.ReLU(), nn.Linear(256, 256), nn.ReLU(), nn.Linear(256, size))
        for _ in range(2)
    )
    one_hot = torch.eye(size)
    optimizer = torch.optim.Adam([*teacher.parameters(), *(learner.parameters() if joint else ())], 5e-4)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, TIMED_STEPS, 1e-5)
    resting = torch.randn(size, size).log_softmax(1)
    started = time.perf_counter()
    for _ in range(TIMED_STEPS):
        log_teacher = teacher(one_hot).log_softmax(1).T
        log_learner = learner(one_hot).log_softmax(1) if joint else resting
        loss = (log_teacher.exp() * (log_teacher - log_learner)).sum() / size
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        schedule.step()
    return (time.perf_counter() - started) * STEPS / TIMED_STEPS


def all_loops(cores: int) -> float:
    """Seconds for all the runs, one after another, timed while every core is busy."""
    with ProcessPoolExecutor(cores, get_context("spawn")) as pool:
        return RUNS * statistics.mean(pool.map(plain_loop, CASES))


def main() -> None:
    cores = os.cpu_count() or 1
    before = all_loops(cores)
    with tempfile.TemporaryDirectory() as folder:
        started = time.perf_counter()
        subprocess.run([sys.executable, "-m", "vcc_lightning", "reproduce", "--out", folder], check=True)
        seconds = time.perf_counter() - started
    # Linux counts kilobytes.
    peak = resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss * 1024 / 1e9
    print(f"\nvcc reproduce: {seconds:.0f} s on {cores} cores, {peak:.2f} GB at its peak")
    for when, loops in (("before", before), ("after", all_loops(cores))):
        print(
            f"plain loops, timed {when}: {loops / 3600:.1f} h one after another ({loops / seconds:.0f}×), "
            f"{loops / cores / 3600:.1f} h with one on each core ({loops / cores / seconds:.0f}×)"
        )


if __name__ == "__main__":
    main()
