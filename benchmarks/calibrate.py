"""`vcc.calibrate` against a NumPy script that gives each bootstrap sample to SciPy's L-BFGS-B.

Usage: python benchmarks/calibrate.py FOLDER, which holds the pragmods games.csv and choices.csv. Both fit α and a lapse
rate in 15 models, with 200 samples each. The script has one start for each sample, and computes no profiles.
"""

import sys
import time
from itertools import product
from pathlib import Path

import numpy as np
import pandas as pd
from scipy.optimize import minimize

import vcc_lightning as vcc

DEPTHS, PLACES, SAMPLES, REPEATS = range(1, 6), ("every", "pragmatic", "last"), 200, 3


def normalised(weights: np.ndarray, axis: int) -> np.ndarray:
    return weights / np.maximum(weights.sum(axis, keepdims=True), 1e-300)


def script(games: pd.DataFrame, choices: pd.DataFrame) -> dict[tuple[int, str], float]:
    """Each model's log-likelihood. All the games are in one array, and every choice is a learner's."""
    sides = [pd.Index(games[name].unique(), name=name) for name in ("game", "datum", "hypothesis")]
    rows, cells = (tuple(side.get_indexer(table[side.name]) for side in sides) for table in (games, choices))
    lexicon, prior = np.zeros([len(side) for side in sides]), np.zeros((len(sides[0]), 1, len(sides[2])))
    lexicon[rows], prior[rows[0], 0, rows[2]] = games["weight"], games["hypothesis_prior"]

    def loss(values: np.ndarray, counts: np.ndarray, depth: int, prior_at: str) -> float:
        (alpha, lapse), teacher = values, lexicon
        for level in range(depth + 1):
            weighs = prior_at == "every" or level == depth or (level > 0 and prior_at == "pragmatic")
            learner = normalised(teacher * prior if weighs else teacher, 2)
            if level < depth:
                teacher = normalised(learner**alpha, 1)
        return -counts @ np.log((1 - lapse) * learner[cells] + lapse / len(sides[2]))

    counts, heights, bounds = choices["count"].to_numpy(), {}, [(0.01, 10), (1e-6, 1)]
    samples = np.random.default_rng(0).multinomial(round(counts.sum()), counts / counts.sum(), SAMPLES)
    for model in product(DEPTHS, PLACES):
        best = minimize(loss, [1, 0.1], (counts, *model), bounds=bounds)
        heights[model] = -best.fun
        for sample in samples:
            minimize(loss, best.x, (sample, *model), bounds=bounds)
    return heights


def main() -> None:
    games, choices = (pd.read_csv(Path(sys.argv[1], f"{name}.csv")) for name in ("games", "choices"))
    calibrate = vcc.calibrate
    for _ in range(REPEATS):
        started = time.perf_counter()
        result = calibrate(games, choices=choices, depth=DEPTHS, prior_at=PLACES, free="lapse", bootstrap=SAMPLES)
        between = time.perf_counter()
        heights = script(games, choices)
        ours, theirs = between - started, time.perf_counter() - between
        gaps = result.models.set_index(["depth", "prior_at"])["log_likelihood"] - pd.Series(heights).rename_axis(
            ["depth", "prior_at"]
        )
        print(
            f"vcc.calibrate {ours:.1f} s, the script {theirs:.1f} s ({theirs / ours:.1f}×); "
            f"log-likelihoods differ by {gaps.abs().max():.0e} at most"
        )


if __name__ == "__main__":
    main()
