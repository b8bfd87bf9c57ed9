"""Populations and given languages, on held-out rows.

Usage: python -m benchmarks.populations [PART...], with any of strangers, sizes and given.
"""

import itertools
import logging
import sys
import time
import warnings
from typing import Any

import pandas as pd
import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy, gumbel_softmax, one_hot

import vcc_lightning as vcc
from benchmarks.loops import mlp
from benchmarks.timing import SEEDS, scratch_run

_TUNING_SEED, _STEPS = 100, 3_500
_ATTRIBUTES, _VALUES, _LENGTH, _SIZE = 5, 5, 6, 10
_ROWS = torch.cartesian_prod(*[torch.arange(_VALUES)] * _ATTRIBUTES)
_MEETINGS = list(itertools.permutations(range(3), 2))


def show(name: str, results: list[dict[str, Any]], columns: str) -> None:
    table = pd.DataFrame(results).reindex(columns=columns.split()).dropna(axis=1)
    ranges = (f"{key} {own.median():.3f} ({own.min():.3f} to {own.max():.3f})" for key, own in table.items())
    print(f"{name}: {', '.join(ranges)}", flush=True)


def fit(preset: str, seed: int, **settings: Any) -> dict[str, Any]:
    began = time.perf_counter()
    with scratch_run():
        return vcc.fit(preset, seed=seed, **settings).summary | {"seconds": time.perf_counter() - began}


def gumbel_loop(seed: int, rate: float, temperature: float) -> dict[str, float]:
    """Three teachers and three learners by straight-through Gumbel-softmax. Teacher i never meets learner i."""
    torch.manual_seed(seed)
    (held_out, training), began = (
        _ROWS[torch.randperm(len(_ROWS))].tensor_split([len(_ROWS) // 10]),
        time.perf_counter(),
    )
    sizes = _ATTRIBUTES * _VALUES, _LENGTH * _SIZE
    teachers, learners = (nn.ModuleList(mlp(*own) for _ in range(3)) for own in (sizes, sizes[::-1]))

    def play(teacher: int, learner: int, rows: Tensor) -> Tensor:
        logits = teachers[teacher](one_hot(rows, _VALUES).flatten(1).float()).unflatten(1, (_LENGTH, _SIZE))
        is_training = torch.is_grad_enabled()
        message = gumbel_softmax(logits, temperature, hard=True) if is_training else one_hot(logits.argmax(2), _SIZE)
        return learners[learner](message.flatten(1).float()).unflatten(1, (_VALUES, _ATTRIBUTES))

    optimizer = torch.optim.Adam([*teachers.parameters(), *learners.parameters()], fused=True)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, rate, _STEPS, pct_start=0.1)
    for pair in torch.randint(len(_MEETINGS), (_STEPS,)):
        rows = training[torch.randint(len(training), (128,))]
        optimizer.zero_grad()
        cross_entropy(play(*_MEETINGS[pair], rows), rows).backward()
        optimizer.step()
        schedule.step()
    with torch.no_grad():
        matches = torch.stack([(play(own, own, held_out).argmax(1) == held_out).all(1) for own in range(3)])
    return {"unmet_exact_match": float(matches.float().mean()), "seconds": time.perf_counter() - began}


def strangers() -> None:
    table, columns = pd.DataFrame(_ROWS.numpy()).map("v{}".format), "exact_match unmet_exact_match teacher_agreement"
    for ordered in (True, False):
        model = {
            "channel": vcc.Messages(_SIZE, _LENGTH, ordered=ordered),
            "population": vcc.Population(3, 3, _MEETINGS),
        }
        runs = [fit("triples", seed, table=table, model=model, trainer={"max_steps": _STEPS}) for seed in SEEDS]
        show(f"3 × 3 agents, {'un' * (not ordered)}ordered", runs, f"{columns} seconds")
    grid = itertools.product((1e-3, 3e-3, 8e-3), (0.5, 1.0, 2.0, 4.0))
    best = max(grid, key=lambda settings: gumbel_loop(_TUNING_SEED, *settings)["unmet_exact_match"])
    show(f"Gumbel-softmax at {best}", [gumbel_loop(seed, *best) for seed in SEEDS], f"{columns} seconds")


def sizes() -> None:
    for size in (1, 3, 10):
        runs = [fit("referential", seed, model={"population": vcc.Population(size, size)}) for seed in SEEDS]
        show(f"{size} × {size} agents in a game on the digits", runs, "accuracy teacher_agreement seconds")


def given() -> None:
    rows = torch.cartesian_prod(*[torch.arange(10)] * 3)
    messages = [" ".join(map(str, row)) for row in ((3 * rows + 1) % 10)[:, [2, 0, 1]].tolist()]
    table = pd.DataFrame(rows.numpy(), columns=list("abc")).map("v{}".format).assign(message=messages)
    settings = {"model": {"channel": vcc.Messages(10, 3)}, "data": {"datum_columns": ["message"]}}
    runs = [fit("triples", seed, table=table, trainer={"max_steps": 300}, **settings) for seed in SEEDS]
    show("A given compositional language", runs, "teacher_accuracy learner_accuracy seconds")


def main(parts: list[str] | None = None) -> None:
    logging.disable(logging.WARNING)
    warnings.simplefilter("ignore")
    for part in parts or ("given", "strangers", "sizes"):
        globals()[part]()


if __name__ == "__main__":
    main(sys.argv[1:])
