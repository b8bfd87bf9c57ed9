"""A large codebook against scikit-learn's GaussianMixture. Neither side's imports are timed.

`python -m benchmarks.embeddings FILE.npy K` does the same for the rows of an array.
"""

import statistics
import sys
import time
import warnings

import numpy as np
import torch
from sklearn.mixture import GaussianMixture

import vcc_lightning as vcc
from benchmarks.timing import duration, scratch_run

_SEEDS = 3


def clusters(spread: float, seed: int) -> np.ndarray:
    """20,000 rows of 64 columns from 200 clusters of variance 1, whose centres have the deviation `spread`."""
    random = np.random.default_rng(seed)
    return spread * random.normal(size=(200, 64))[random.integers(200, size=20_000)] + random.normal(size=(20_000, 64))


def ours(training: np.ndarray, held_out: np.ndarray, size: int, seed: int, **settings: object) -> tuple[float, float]:
    """The whole call's seconds, and the trained networks' loss on `held_out`."""
    with scratch_run():
        # The loss below counts the rows on which the network is not the best response.
        warnings.filterwarnings("ignore", "The network is more than")
        model, started = {"vocabulary_size": size, "learn_data_prior": True} | settings, time.perf_counter()
        run = vcc.fit("points", table=training, model=model, data={"holdout": 0}, seed=seed)
        taken = time.perf_counter() - started
        teacher, belief = run.teach(held_out).probs.double(), run.infer(list(range(size)))
    log_joint = torch.cat([belief.log_prob(rows.unsqueeze(1)) for rows in torch.tensor(held_out).split(100)])
    log_joint += torch.tensor(run.summary["data_prior"]).log()
    return taken, float((teacher.xlogy(teacher) - teacher * log_joint).sum(1).mean())


def theirs(training: np.ndarray, held_out: np.ndarray, size: int, seed: int) -> tuple[float, float]:
    started = time.perf_counter()
    mixture = GaussianMixture(size, covariance_type="diag", random_state=seed).fit(training)
    return time.perf_counter() - started, -mixture.score(held_out)


def compare(case: str, tables: list[np.ndarray], size: int) -> None:
    """A tenth of each table is held out from both sides."""
    turns = []
    for seed, table in enumerate(tables):
        # scikit-learn's variance floor is absolute, which would count against it on columns that barely vary.
        table = (table - table.mean(0)) / table.std(0)
        held_out, training = np.split(np.random.default_rng(seed).permutation(table), [len(table) // 10])
        turns.append([ours(training, held_out, size, seed), theirs(training, held_out, size, seed)])
    ratios = [own[0] / peer[0] for own, peer in turns]
    times = " against ".join(duration(statistics.median(turn[side][0] for turn in turns)) for side in (0, 1))
    print(
        f"{case}, K = {size}\n"
        f"    {statistics.median(ratios):.1f} times scikit-learn's time ({min(ratios):.1f} to "
        f"{max(ratios):.1f}), where 8 are allowed: {times}\n    held-out loss less scikit-learn's, where +0.05 is "
        f"allowed: {', '.join(f'{own[1] - peer[1]:+.3f}' for own, peer in turns)}",
        flush=True,
    )
    controls = {
        "the start alone": {"teacher_learning_rate": 1e-30, "learner_learning_rate": 1e-30},
        "no skip connection": {"skip_connection": False},
        "gradient steps alone": {"recipe": "paper", "stop_early": False},
    }
    gaps = (
        f"{name} {ours(training, held_out, size, seed, **own)[1] - turns[-1][1][1]:+.3f}"
        for name, own in controls.items()
    )
    print(f"    the same on the last seed: {', '.join(gaps)}", flush=True)


def main() -> None:
    # This pays for the imports.
    ours(*np.split(clusters(1, 0)[:200, :2], 2), 2, 0)
    for spread in (0.5, 1):
        tables = [clusters(spread, seed) for seed in range(_SEEDS)]
        compare(f"200 clusters whose centres spread by {spread}", tables, 128)


if __name__ == "__main__":
    compare(sys.argv[1], [np.load(sys.argv[1]).astype(float)] * _SEEDS, int(sys.argv[2]))
