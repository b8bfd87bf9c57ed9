"""Sparse lexicons with Zipf's frequencies, against plain SciPy loops."""

import sys
import warnings
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from multiprocessing import get_context
from pathlib import Path

import numpy as np
from scipy.sparse import csr_array

import vcc_lightning as vcc
from benchmarks.timing import Race, duration, seconds

_WORDS, _ALPHA, _DEPTH = 100_000, 2.5, 5
_ACCURACY, _MOST_ITERATIONS = 1e-10, 3_000


def zipf(words: int, exponent: float = 1.0) -> csr_array:
    """Counts for 3 meanings to 10 words, with about 16 entries for a word, most of them among the common meanings."""
    random, meanings = np.random.default_rng(0), 3 * words // 10
    chances = np.arange(1, meanings + 1) ** -exponent
    rows = np.concatenate([np.arange(words), random.integers(words, size=16 * words)])
    columns = np.concatenate(
        [np.arange(words) % meanings, random.choice(meanings, 16 * words, p=chances / chances.sum())]
    )
    return csr_array((random.zipf(2, len(rows)).astype(float), (rows, columns)), (words, meanings))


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


def race(lexicon: csr_array) -> list[float]:
    """Returns our seconds for `solve` and for `rsa`."""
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
    return [min(limit.ours), min(levels.ours)]


def main() -> None:
    warnings.simplefilter("ignore")
    usual, larger = race(zipf(_WORDS)), race(zipf(10 * _WORDS))
    print("Ten times the entries take " + " and ".join(f"{b / a:.1f}×" for a, b in zip(usual, larger, strict=True)))
    if sys.platform == "linux":
        with ProcessPoolExecutor(1, get_context("spawn")) as pool:
            print(f"The process's peak at the usual size is {pool.submit(_peak_megabytes, _WORDS).result():,.0f} MB")
    lexicon = zipf(_WORDS)
    cases = {
        "ν by Zipf's law": {"hypothesis_prior": 1 / np.arange(1, lexicon.shape[1] + 1)},
        "ε = 2, δ = 1": {"epsilon": 2, "delta": 1},
    }
    for name, settings in cases.items():
        print(f"solve with {name}, which has no peer\n    {duration(seconds(partial(vcc.solve, lexicon, **settings)))}")
