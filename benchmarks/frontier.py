"""The frontier of colour naming, against a NumPy loop of Blahut and Arimoto's method, and against embo.

It needs the folder VCC_REAL_DATA, with the World Color Survey's chips.
"""

import os
import time
from multiprocessing import get_context
from pathlib import Path

import numpy as np
import pandas as pd
from scipy.spatial.distance import cdist
from scipy.special import entr, softmax

import vcc_lightning as vcc
from benchmarks.timing import duration, spread

_ACCURACY, _PATIENCE = 1e-4, 300
_TOLERANCES = (1e-4, 1e-5, 1e-6, 1e-7, 1e-8)


def blahut_arimoto(beliefs: np.ndarray, epsilons: np.ndarray, tolerance: float) -> np.ndarray:
    """The loss at each of the rising `epsilons`, by reverse annealing from one datum for each observation."""
    teacher, losses, size = np.eye(len(beliefs)), [], len(beliefs)
    for epsilon in epsilons:
        loss = np.inf
        while True:
            teacher = teacher[teacher.mean(1) > 1e-12]
            use = teacher.mean(1, keepdims=True)
            cost = -np.log(teacher @ beliefs / (size * use) + 1e-300) @ beliefs.T
            teacher = softmax(np.log(use) - cost / epsilon, 0)
            rate = -(entr(teacher) + teacher * np.log(use)).sum() / size
            loss, previous = (teacher * cost).sum() / size + epsilon * rate, loss
            if previous - loss < tolerance:
                break
        losses.append(loss)
    return np.array(losses)


def _embo(beliefs: np.ndarray) -> None:
    from embo import InformationBottleneck

    InformationBottleneck(pxy=beliefs / len(beliefs), numbeta=30, minbeta=1, maxbeta=5).get_bottleneck()


def main() -> None:
    if "VCC_REAL_DATA" not in os.environ:
        print(__doc__)
        return
    chips = pd.read_csv(Path(os.environ["VCC_REAL_DATA"], "wcs/chips.csv"), index_col="chip")
    beliefs, times = softmax(-cdist(chips, chips, "sqeuclidean") / 128, 1), []
    for _ in range(3):
        started, curve = time.perf_counter(), vcc.frontier(beliefs)
        times.append(time.perf_counter() - started)
    order = [at for at in curve.epsilons.argsort() if curve.epsilons[at] > 0]
    print(f"{len(order)} values of ε take us {duration(np.median(times))}. The loop stops once a round gains under:")
    for tolerance in _TOLERANCES:
        started, losses = time.perf_counter(), blahut_arimoto(beliefs, curve.epsilons[order], tolerance)
        taken, gap = time.perf_counter() - started, (losses - curve.loss[order]).max()
        ratios = spread([taken / own for own in times], 5)
        print(f"    {tolerance:g}: {duration(taken)}, at most {gap:.1e} above our losses, {ratios}", flush=True)
        if gap < _ACCURACY:
            break
    started, process = time.perf_counter(), get_context("spawn").Process(target=_embo, args=(beliefs,))
    process.start()
    process.join(_PATIENCE)
    outcome = {None: "had not finished", 0: "finished"}.get(process.exitcode, "failed")
    process.kill()
    print(f"embo, on 30 values of β, {outcome} after {duration(time.perf_counter() - started)}")
