"""Timing two things in turn, so that a change in the machine's load falls on both."""

import io
import statistics
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import chdir, contextmanager, redirect_stdout
from dataclasses import dataclass

_SHORTEST_TURN = 0.3
# NumPy's and torch's threads spin for a while after their work, which would slow the other side.
_PAUSE = 0.15

# No setting was chosen with these seeds in view.
SEEDS = range(20, 25)


@contextmanager
def scratch_run() -> Iterator[None]:
    """Throw away the files that a run writes, and what it prints."""
    with tempfile.TemporaryDirectory() as folder, chdir(folder), redirect_stdout(io.StringIO()):
        yield


def seconds(work: Callable[[], object]) -> float:
    """For one call. Quick work is repeated."""
    time.sleep(_PAUSE)
    started, calls = time.perf_counter(), 0
    while (elapsed := time.perf_counter() - started) < _SHORTEST_TURN:
        work()
        calls += 1
    return elapsed / calls


@dataclass(frozen=True)
class Race:
    ours: list[float]
    theirs: list[float]

    @staticmethod
    def of(ours: Callable[[], object], theirs: Callable[[], object], turns: int = 5) -> "Race":
        return Race(*map(list, zip(*((seconds(ours), seconds(theirs)) for _ in range(turns)), strict=True)))

    @property
    def ratios(self) -> list[float]:
        return [theirs / ours for ours, theirs in zip(self.ours, self.theirs, strict=True)]

    @property
    def ratio(self) -> float:
        return statistics.median(self.ratios)

    def report(self, case: str, target: float | None = None, remark: str = "") -> None:
        times = " against ".join(duration(statistics.median(side)) for side in (self.ours, self.theirs))
        print(f"{case}\n    {spread(self.ratios, target)}: {times}" + (f"\n    {remark}" if remark else ""), flush=True)


def spread(ratios: list[float], target: float | None = None) -> str:
    """The median with the range, and whether it reaches `target`."""
    median = statistics.median(ratios)
    verdict = "" if target is None else f", {'meets' if median >= target else 'MISSES'} {target:.3g}×"
    return f"{median:.2f}× ({min(ratios):.2f} to {max(ratios):.2f}){verdict}"


def duration(value: float) -> str:
    return f"{value:.3g} s" if value >= 0.9995 else f"{1000 * value:.3g} ms"
