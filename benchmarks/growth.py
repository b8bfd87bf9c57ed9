"""Each main path at a usual size and at ten times the work, in processes of their own."""

import io
import os
import sys
import tempfile
import threading
import time
import warnings
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from contextlib import chdir, redirect_stderr, redirect_stdout
from functools import partial
from itertools import product
from multiprocessing import get_context
from pathlib import Path

import numpy as np
import pandas as pd

import vcc_lightning as vcc
from benchmarks.timing import duration
from vcc_lightning.cli import main as command

Work = Callable[[], object]
_RANDOM = np.random.default_rng(0)


def _side(entries: float) -> tuple[int, int]:
    return (round(entries**0.5),) * 2


def _sparse(words: int) -> Work:
    lexicon = _RANDOM.lognormal(size=(words, 400)) * (_RANDOM.random((words, 400)) < 0.02)
    lexicon[np.arange(words), np.arange(words) % 400] = 1
    return partial(vcc.solve, lexicon)


def _lexicon_file(entries: int) -> Work:
    pd.DataFrame(_RANDOM.random(_side(entries))).add_prefix("h").add_prefix("d", axis=0).to_csv("lexicon.csv")
    return partial(command, ["solve", "lexicon.csv", "--out", "plans"])


def _table(rows: int) -> Work:
    points = _RANDOM.normal(size=(rows, 8)) + 3 * _RANDOM.integers(2, size=(rows, 8))
    pd.DataFrame(points).add_prefix("x").to_csv("points.csv", index=False)
    return partial(vcc.fit, "points", data={"path": "points.csv"}, trainer={"max_steps": 500})


def _experiment(games: int) -> Work:
    table = pd.DataFrame(product(range(games), "abc", "xyz"), columns=["game", "datum", "hypothesis"])
    table["weight"] = weights = _RANDOM.lognormal(size=len(table))
    learner = vcc.rsa(weights.reshape(-1, 3, 3), alpha=2).learner
    choices = table.drop(columns="weight").assign(role="learner", count=_RANDOM.multinomial(20, learner).ravel())
    return partial(vcc.calibrate, table, choices=choices, depth=[1, 2], free="lapse")


# What grows, its usual size, and the work for a size.
CASES: dict[str, tuple[int, Callable[[int], Work]]] = {
    "solve, lexicons of 5 × 5": (10_000, lambda n: partial(vcc.solve, _RANDOM.random((n, 5, 5)))),
    "solve, entries of a square lexicon": (4_000_000, lambda n: partial(vcc.solve, _RANDOM.random(_side(n)))),
    "solve, words of a sparse lexicon": (3_000, _sparse),
    "rsa to depth 5, entries": (4_000_000, lambda n: partial(vcc.rsa, _RANDOM.random(_side(n)), alpha=2, depth=5)),
    "best_teacher, hypotheses": (
        100_000,
        lambda n: partial(vcc.best_teacher, _RANDOM.random((50, n)), epsilon=0.005, delta=np.inf),
    ),
    "vcc solve --out, cells of a CSV file": (250_000, _lexicon_file),
    "fit gaussian5, steps": (2_000, lambda n: partial(vcc.fit, trainer={"max_steps": n})),
    "fit gaussian5, data": (10, lambda n: partial(vcc.fit, model={"vocabulary_size": n}, trainer={"max_steps": 500})),
    "fit gaussian5, batch": (600, lambda n: partial(vcc.fit, data={"batch_size": n}, trainer={"max_steps": 500})),
    "fit points, rows": (100_000, _table),
    "fit perturbation, repeats": (20, lambda n: partial(vcc.fit, "perturbation", data={"size": 10, "repeats": n})),
    "calibrate, games": (20, _experiment),
}


def _resident_bytes() -> int:
    return int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE")


def measure(case: str, size: int) -> tuple[float, int]:
    """Seconds, and the most memory that the work added to the process."""
    with (
        tempfile.TemporaryDirectory() as folder,
        chdir(folder),
        redirect_stdout(said := io.StringIO()),
        redirect_stderr(said),
    ):
        warnings.simplefilter("ignore")
        work = CASES[case][1](size)
        # These pay for the imports.
        vcc.solve([[1, 2], [3, 4]])
        for name in vcc.__all__:
            getattr(vcc, name)
        before, finished = _resident_bytes(), threading.Event()
        seen = [before]

        def watch() -> None:
            while not finished.wait(0.002):
                seen[0] = max(seen[0], _resident_bytes())

        threading.Thread(target=watch, daemon=True).start()
        started = time.perf_counter()
        work()
        taken = time.perf_counter() - started
        finished.set()
        return taken, seen[0] - before


def main() -> None:
    if sys.platform != "linux":
        print("Memory is read from /proc, which only Linux has.")
        return
    with ProcessPoolExecutor(1, get_context("spawn"), max_tasks_per_child=1) as pool:
        for case, (size, _) in CASES.items():
            (seconds, memory), (longer, larger) = pool.map(partial(measure, case), (size, 10 * size))
            print(
                f"{case}: {size:,} and {10 * size:,}\n"
                f"    time {longer / seconds:.1f}× ({duration(seconds)}, {duration(longer)}), "
                f"memory {larger / memory:.1f}× ({memory / 1e6:,.0f} MB, {larger / 1e6:,.0f} MB)",
                flush=True,
            )
