"""POT at its best: every method that applies, on NumPy and on torch, at the loosest threshold that is right."""

import signal
import time
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from itertools import product
from typing import Any

import numpy as np
import ot
import torch

from benchmarks.timing import seconds

# In ℓ1, between POT's plan and ours. It is the bound that `converged` has.
ACCURACY = 1e-10
_THRESHOLDS = [10.0**-digits for digits in range(8, 15)]
_ITERATIONS = 10**7
_PATIENCE_SECONDS = 40.0
_BACKENDS = {"NumPy": np.asarray, "torch": torch.from_numpy}

Method = Callable[[float], Any]  # from a threshold to a plan


@dataclass(frozen=True)
class Transport:
    """A teacher's problem. A lexicon's limit at ε = 1 is the one with cost -log lexicon and δ = ∞."""

    cost: Any  # [K, N] or [B, K, N]
    data_prior: Any
    hypothesis_prior: Any
    epsilon: float = 1.0
    delta: float = np.inf

    def methods(self, convert: Callable[[np.ndarray], Any]) -> dict[str, Method]:
        cost, mu, nu = map(convert, (self.cost, self.data_prior, self.hypothesis_prior))
        if cost.ndim == 3:
            priors = [convert(np.tile(prior, (len(cost), 1))) for prior in (self.data_prior, self.hypothesis_prior)]

            def batch(method: str, threshold: float) -> Any:
                return ot.solve_batch(cost, self.epsilon, *priors, _ITERATIONS, threshold, method).plan

            def loop(threshold: float) -> Any:
                return [ot.sinkhorn(mu, nu, one, self.epsilon, "sinkhorn", _ITERATIONS, threshold) for one in cost]

            batches = {f"solve_batch, {method}": partial(batch, method) for method in ("sinkhorn", "log_sinkhorn")}
            return batches | {"a loop over ot.sinkhorn": loop}

        def single(method: str, threshold: float) -> Any:
            limits = {"method": method, "numItermax": _ITERATIONS, "stopThr": threshold}
            if self.delta == np.inf:
                return ot.sinkhorn(mu, nu, cost, self.epsilon, **limits)
            return ot.sinkhorn_unbalanced(mu, nu, cost, self.epsilon, (self.delta, np.inf), **limits)

        names = ["sinkhorn", "sinkhorn_stabilized", "sinkhorn_epsilon_scaling", "sinkhorn_log"]
        if self.delta < np.inf:
            names = ["sinkhorn_translation_invariant", "sinkhorn", "sinkhorn_stabilized"]
        return {name: partial(single, name) for name in names}


@dataclass(frozen=True)
class Peer:
    name: str
    run: Callable[[], Any]
    seconds: float


def quickest(problem: Transport, plan: np.ndarray) -> Peer | None:
    """The quickest way in which POT comes within ACCURACY of `plan`, if it has one."""
    best = None
    methods = {backend: problem.methods(convert) for backend, convert in _BACKENDS.items()}
    for name, backend in product(methods["NumPy"], _BACKENDS):
        patience = 0.1 + 1.5 * best.seconds if best else _PATIENCE_SECONDS
        found = _loosest(f"{name} on {backend}", methods[backend][name], plan, patience)
        if found and (best is None or found.seconds < best.seconds):
            best = found
    return best


def _loosest(name: str, method: Method, plan: np.ndarray, patience: float) -> Peer | None:
    for threshold in _THRESHOLDS:
        run, answer, started = partial(_quietly, method, threshold), None, time.perf_counter()
        with suppress(TimeoutError), _time_limit(patience):
            answer = run()
        taken = time.perf_counter() - started
        error = np.inf if answer is None else np.abs(np.asarray(answer) - plan).sum((-2, -1)).max()
        if error <= ACCURACY:
            described = f"{name}, threshold {threshold:g}; the plans differ by {error:.0e}"
            return Peer(described, run, taken if taken > 1 else seconds(run))
        # So far off, it has broken down, and a tighter threshold will not help.
        if not error < 1e-3:
            break
    return None


def _quietly(method: Method, threshold: float) -> Any:
    with warnings.catch_warnings(action="ignore"):
        return method(threshold)


@contextmanager
def _time_limit(limit: float) -> Iterator[None]:
    def expire(*_: object) -> None:
        raise TimeoutError

    signal.signal(signal.SIGALRM, expire)
    signal.setitimer(signal.ITIMER_REAL, limit)
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)
