"""The time to a success of 0.98 on 3 attributes of 4 values, against a plain REINFORCE loop.

The loop has the same networks, a running-mean baseline and an entropy bonus. It gets the best of a grid of learning
rates, bonuses and batch sizes, and is timed on the seeds that follow. Both sides are checked every 50 steps, off the
clock, by the same function. A side that never gets there counts as taking for ever.
"""

import itertools
import logging
import math
import time
import warnings
from collections.abc import Callable
from contextlib import redirect_stdout
from typing import Any

import lightning
import torch
from lightning.pytorch import Callback
from torch import Tensor
from torch.nn.functional import one_hot

import vcc_lightning as vcc
from benchmarks.timing import Race

_ROWS = torch.tensor(list(itertools.product(range(4), repeat=3)))
_CASES = ((3, 4), (4, 6), (8, 10))
_TARGET, _INTERVAL, _PATIENCE, _SEEDS = 0.98, 50, 12.0, 3
_GRID = list(itertools.product((1e-3, 3e-3), (0.02, 0.1, 0.3), (64, 256)))


class Clock(Callback):
    """Runs while a pair trains, until it succeeds."""

    def __init__(self, teacher: Callable[[Tensor], Any], learner: Callable[[Tensor], Any]) -> None:
        self._teacher, self._learner, self._started, self.seconds = teacher, learner, time.perf_counter(), math.inf

    @torch.no_grad()
    def is_done(self, step: int) -> bool:
        if step % _INTERVAL:
            return False
        now, rows = time.perf_counter(), _ROWS.repeat(30, 1)
        with torch.random.fork_rng():
            success = self._learner(self._teacher(one_hot(rows).float()).sample()).log_prob(rows).exp().mean()
        if success >= _TARGET:
            self.seconds = now - self._started
        self._started += time.perf_counter() - now
        return success >= _TARGET

    @property
    def elapsed(self) -> float:
        return time.perf_counter() - self._started

    def on_train_batch_end(self, trainer: lightning.Trainer, *_: Any) -> None:
        trainer.should_stop = bool(self.is_done(trainer.global_step))


def _module(length: int, size: int, seed: int) -> tuple[vcc.CommunicationModule, vcc.PointsDataModule]:
    lightning.seed_everything(seed, verbose=False)
    model = vcc.CommunicationModule(size, epsilon=0.5, message_length=length, likelihood="categorical")
    return model, vcc.PointsDataModule(_ROWS.numpy(), holdout=0)


def _trainer(**settings: Any) -> lightning.Trainer:
    off = dict.fromkeys(("logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"), False)
    return lightning.Trainer(accelerator="cpu", limit_val_batches=0, **off, **settings)


def ours(length: int, size: int, seed: int) -> float:
    model, data = _module(length, size, seed)
    clock = Clock(lambda rows: model.teacher(rows), lambda messages: model.learner(messages))
    with redirect_stdout(None):
        _trainer(max_steps=2000, callbacks=[clock]).fit(model, data)
    return clock.seconds


def reinforce(length: int, size: int, seed: int, settings: tuple[float, float, int], patience: float) -> float:
    (model, data), (rate, bonus, batch) = _module(length, size, seed), settings
    with redirect_stdout(None):
        # This builds the networks, and does not train them.
        _trainer().predict(model, data)
    teacher, learner = model.teacher, model.learner
    optimizer = torch.optim.Adam([*teacher.parameters(), *learner.parameters()], rate)
    clock, baseline = Clock(teacher, learner), 0.0
    for step in itertools.count(1):
        rows = _ROWS[torch.randint(len(_ROWS), (batch,))]
        choice = teacher(one_hot(rows, 4).float())
        messages = choice.sample()
        loss = -learner(messages).log_prob(rows)
        optimizer.zero_grad()
        (loss + (loss.detach() - baseline) * choice.log_prob(messages) - bonus * choice.entropy()).mean().backward()
        optimizer.step()
        baseline += (float(loss.detach().mean()) - baseline) / min(step, 20)
        if clock.is_done(step) or clock.elapsed > patience:
            break
    return clock.seconds


def main() -> None:
    logging.disable(logging.WARNING)
    warnings.simplefilter("ignore")
    for length, size in _CASES:
        best, quickest = None, _PATIENCE
        for settings in _GRID:
            if (seconds := reinforce(length, size, 0, settings, quickest)) < quickest:
                best, quickest = settings, seconds
        seeds, case = range(1, _SEEDS + 1), f"L = {length}, K = {size}: from the call to a success of {_TARGET}"
        own = [ours(length, size, seed) for seed in seeds]
        if best is None:
            print(
                f"{case}\n    {', '.join(f'{x:.1f}' for x in own)} s. No loop of the grid got there in {_PATIENCE:g} s"
            )
        else:
            theirs = [reinforce(length, size, seed, best, 3 * _PATIENCE) for seed in seeds]
            Race(own, theirs).report(case, 3, f"the loop's rate, bonus and batch: {best}; its times: {theirs}")
