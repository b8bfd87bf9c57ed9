"""Sparse lexicons with Zipf's frequencies, against plain SciPy loops."""

import sys
import warnings
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from multiprocessing import get_context
from pathlib import Path

import numpy as np
from scipy.sparse import csr_array, diags_array

import vcc_lightning as vcc
from benchmarks.timing import Race, duration, seconds

_WORDS, _ALPHA, _DEPTH = 100_000, 2.5, 5
_ACCURACY, _MOST_ITERATIONS = 1e-10, 3_000


def zipf(words: int, own: int = 2) -> csr_array:
    """Counts for 3 meanings to 10 words. A word has `own` meanings by turns, and about 15 by Zipf's law.

    With only one of their own, some rare meanings have too few words, and no plan has both marginals.
    """
    random, meanings = np.random.default_rng(0), 3 * words // 10
    chances = 1 / np.arange(1, meanings + 1)
    common = random.choice(meanings, 15 * words, p=chances / chances.sum())
    rows = np.concatenate([*(random.permutation(words) for _ in range(own)), random.integers(words, size=len(common))])
    columns = np.concatenate([np.arange(own * words) % meanings, common])
    return csr_array((random.zipf(2, len(rows)).astype(float), (rows, columns)), (words, meanings))


def tridiagonal(words: int) -> csr_array:
    bands = np.random.default_rng(0).uniform(0.5, 1.5, (3, words))
    return diags_array([bands[0, 1:], bands[1], bands[2, 1:]], offsets=[-1, 0, 1], format="csr")


def zipf_rows(words: int) -> csr_array:
    """1 meaning to 3 words, and about 4 entries to a word: one by turns, and the rest dealt to words by Zipf's law."""
    random, meanings, chances = np.random.default_rng(0), words // 3, 1 / np.arange(1, words + 1)
    rows = np.concatenate([np.arange(words), random.choice(words, 4 * words, p=chances / chances.sum())])
    columns = np.concatenate([np.arange(words) % meanings, random.integers(meanings, size=4 * words)])
    return csr_array((random.lognormal(size=len(rows)), (rows, columns)), (words, meanings))


def slow_mixing() -> None:
    for name, make, words in (("tridiagonal", tridiagonal, 10_000), ("Zipf's law over the rows", zipf_rows, 60_000)):
        small, large = (partial(vcc.solve, make(size), sparse=True) for size in (words // 10, words))
        assert large().converged
        growth = Race.of(small, large, 3)
        times = " and ".join(duration(min(side)) for side in (growth.ours, growth.theirs))
        print(f"{name}, to {words:,} words: ten times the size takes {growth.ratio:.1f} times as long, of 25: {times}")


def scaling_loop(lexicon: csr_array) -> tuple[csr_array, int]:
    """The teacher's plan for uniform priors, and the number of iterations."""
    (words, meanings), factors = lexicon.shape, np.ones(lexicon.shape[0])
    for iterations in range(1, _MOST_ITERATIONS + 1):  # noqa: B007
        shares = 1 / (meanings * (lexicon.T @ factors))
        use = factors * (lexicon @ shares)
        if np.abs(use - 1 / words).sum() < _ACCURACY:
            break
        factors = factors / (words * use)
    plan = lexicon.copy()
    plan.data *= np.repeat(factors, np.diff(lexicon.indptr)) * shares[lexicon.indices]
    return plan, iterations


def rsa_loop(lexicon: csr_array) -> csr_array:
    agent, lengths = lexicon.copy(), np.diff(lexicon.indptr)
    for level in range(_DEPTH + 1):
        if level:
            agent.data **= _ALPHA
            agent.data /= agent.sum(0)[agent.indices]
        agent.data /= np.repeat(agent.sum(1), lengths)
    return agent


def _peak_megabytes(words: int) -> float:
    """The most that a new process holds, with its imports, to solve a lexicon and read every field."""
    lexicon = zipf(words)
    for call in (vcc.solve, partial(vcc.rsa, alpha=_ALPHA, depth=_DEPTH)):
        vars(call(lexicon))
    return int(Path("/proc/self/status").read_text().partition("VmHWM:")[2].split()[0]) * 1024 / 1e6


def race(lexicon: csr_array) -> list[Race]:
    """Returns the races of `solve` and of `rsa`."""
    case = f"{lexicon.shape[0]:,} × {lexicon.shape[1]:,} with {lexicon.nnz:,} entries"
    answer, (plan, iterations) = vcc.solve(lexicon), scaling_loop(lexicon)
    assert answer.converged
    limit = Race.of(lambda: vcc.solve(lexicon).teacher_plan, partial(scaling_loop, lexicon), 3)
    remark = f"after {iterations:,} iterations the loop is {abs(answer.teacher_plan - plan).sum():.0e} from our plan"
    limit.report(f"solve on {case}", 1 / 3, remark)
    ours = partial(vcc.rsa, lexicon, alpha=_ALPHA, depth=_DEPTH)
    assert abs(ours().learner - rsa_loop(lexicon)).max() < 1e-9
    levels = Race.of(lambda: ours().learner, partial(rsa_loop, lexicon), 3)
    levels.report(f"rsa to depth {_DEPTH} on the same", 1 / 3)
    return [limit, levels]


def main() -> None:
    warnings.simplefilter("ignore")
    slow_mixing()
    usual, larger = race(zipf(_WORDS)), race(zipf(10 * _WORDS))
    for name, (small, large) in zip(("solve", "rsa"), zip(usual, larger, strict=True), strict=True):
        ours, theirs = min(large.ours) / min(small.ours), min(large.theirs) / min(small.theirs)
        print(f"Ten times the entries take {name} {ours:.1f} times as long, and its loop {theirs:.1f} times")
    if sys.platform == "linux":
        with ProcessPoolExecutor(1, get_context("spawn")) as pool:
            print(f"The process's peak at the usual size is {pool.submit(_peak_megabytes, _WORDS).result():,.0f} MB")
    lexicon = zipf(_WORDS)
    cases = {
        "a bottleneck": partial(vcc.solve, zipf(_WORDS, own=1)),
        "ν by Zipf's law": partial(vcc.solve, lexicon, hypothesis_prior=1 / np.arange(1, lexicon.shape[1] + 1)),
        "ε = 2 and δ = 1": partial(vcc.solve, lexicon, epsilon=2, delta=1),
    }
    for name, ours in cases.items():
        print(f"solve with {name}, which has no peer\n    {duration(seconds(ours))}", flush=True)
