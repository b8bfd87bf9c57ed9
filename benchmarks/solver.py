"""The exact solver against POT, and against a script for RSA."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

import vcc_lightning as vcc
from benchmarks.peers import Transport, quickest
from benchmarks.timing import Race, duration, seconds, spread

_TURNS = 5


def lexicon(*shape: int) -> np.ndarray:
    return np.random.default_rng(0).random(shape)


def distances(data: int, hypotheses: int) -> np.ndarray:
    """Squared, between points in the unit square. It is what a Gaussian learner's cost is like."""
    random = np.random.default_rng(0)
    return np.square(random.random((data, 1, 2)) - random.random((hypotheses, 2))).sum(-1)


def surprisals(data: int, hypotheses: int) -> np.ndarray:
    """-log p(h|d) of a learner with log-normal weights."""
    weights = np.random.default_rng(0).lognormal(size=(data, hypotheses))
    return -np.log(weights / weights.sum(1, keepdims=True))


def race(case: str, ours: Callable[[], Any], cost: np.ndarray, **settings: float) -> Race | None:
    answer = ours()
    assert np.all(answer.converged)
    priors = (np.full(count, 1 / count) for count in cost.shape[-2:])
    peer = quickest(Transport(cost, *priors, **settings), answer.teacher_plan)
    if peer is None:
        print(f"{case}\n    {duration(seconds(ours))}; no method of POT's reached the answer in its time", flush=True)
        return None
    # POT gives one plan. Our other fields are worked out when they are read, so they are timed apart.
    turns = [
        [seconds(work) for work in (lambda: ours().teacher_plan, peer.run, lambda: vars(ours()))] for _ in range(_TURNS)
    ]
    plan, theirs, whole = map(list, zip(*turns, strict=True))
    result = Race(plan, theirs)
    result.report(case, 1.5, f"with every field read {spread(Race(whole, theirs).ratios)}; POT: {peer.name}")
    return result


def limit(case: str, *shape: int) -> Race | None:
    weights = lexicon(*shape)
    return race(case, partial(vcc.solve, weights), -np.log(weights))


def teacher_steps(kind: str, costs: Callable[[int, int], np.ndarray]) -> list[Race | None]:
    races = []
    for shape, epsilon, delta in (((50, 20_000), 0.005, math.inf), ((500, 500), 0.01, 20)):
        cost, settings = costs(*shape), {"epsilon": epsilon, "delta": delta}
        case = f"Teacher step, {shape[0]} × {shape[1]:,}, ε = {epsilon}, δ = {delta}, {kind}"
        races.append(race(case, partial(vcc.best_teacher, cost, **settings), cost, **settings))
    return races


def speech_acts(*shape: int, alpha: float = 2.5, depth: int = 5) -> None:
    weights = lexicon(*shape)

    def script() -> np.ndarray:
        listener = weights / weights.sum(-1, keepdims=True)
        for _ in range(depth):
            speaker = listener**alpha
            speaker /= speaker.sum(-2, keepdims=True)
            listener = speaker / speaker.sum(-1, keepdims=True)
        return listener

    ours = partial(vcc.rsa, weights, alpha=alpha, depth=depth)
    np.testing.assert_allclose(ours().learner, script(), atol=1e-10)
    case = f"RSA to depth {depth} on {' × '.join(f'{size:,}' for size in shape)}, against a NumPy script"
    Race.of(lambda: ours().learner, script, _TURNS).report(case, 1 if weights.size > 9 else 0.1)


def sparse_limits() -> None:
    """These have no peer: POT neither finds a bottleneck nor plays rounds."""
    random = np.random.default_rng(0)
    weights = random.lognormal(size=(3_000, 400)) * (random.random((3_000, 400)) < 0.005)
    weights[np.arange(3_000), random.integers(400, size=3_000)] = 1 + random.random(3_000)
    for epsilon, delta in ((1, 0), (0.5, 0), (0.95, 0), (0.5, 10)):
        ours = partial(vcc.solve, weights, epsilon=epsilon, delta=delta)
        assert ours().converged
        case = f"3,000 × 400 with {np.mean(weights == 0):.1%} zeros, ε = {epsilon}, δ = {delta}"
        print(f"{case}\n    {duration(seconds(ours))}", flush=True)


def main() -> None:
    limits = [
        limit("10,000 lexicons of 5 × 5", 10_000, 5, 5),
        limit("600 lexicons of 80 × 80", 600, 80, 80),
        limit("One lexicon of 3,000 × 2,500", 3_000, 2_500),
    ]
    limit("One lexicon of 3 × 3", 3, 3)
    limit("One lexicon of 50 × 50", 50, 50)
    # POT's sweeps are quick or slow according to the costs, so there is a mean for each kind.
    for kind, costs in {"uniform costs": lexicon, "distances": distances, "surprisals": surprisals}.items():
        races = [*limits, *teacher_steps(kind, costs)]
        if all(races):
            means = np.exp(np.log([result.ratios for result in races]).mean(0))
            print(f"Geometric mean of {len(races)} cases, with {kind}\n    {spread(means.tolist(), 5)}", flush=True)
    for shape in ((3, 3), (10_000, 5, 5), (500, 500), (2_000, 2_000)):
        speech_acts(*shape)
    sparse_limits()
