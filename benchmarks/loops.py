"""Races on messages: our default recipe against the loops that users write, on networks of the same size.

Each loop takes the best of a grid of settings on a seed of its own, and then both sides run on five other seeds. One
function scores both on held-out rows, by the likeliest message, every 50 steps and off the clock.
"""

import itertools
import logging
import math
import statistics
import time
import warnings
from collections.abc import Callable, Sequence
from contextlib import redirect_stdout
from dataclasses import dataclass, field
from typing import Any

import lightning
import torch
from lightning.pytorch import Callback
from torch import Tensor, nn
from torch.distributions import Bernoulli, Categorical, Distribution, Independent
from torch.nn.functional import cross_entropy, gumbel_softmax, one_hot

import vcc_lightning as vcc
from benchmarks.timing import SEEDS

_INTERVAL, _TUNING_SEED, _RATES = 50, 100, (1e-3, 3e-3, 8e-3, 2e-2)
# Each method's own setting: the entropy bonus, the temperature, or the gain before the tanh, which can saturate.
_KNOBS = {"REINFORCE": (0.03, 0.15, 0.6), "Gumbel-softmax": (0.5, 1.0, 2.0), "FSQ": (0.03, 0.1, 1.0)}


@dataclass(frozen=True)
class Work:
    """Rows [N, D] to talk about. The score is R², `success` or a game's `accuracy`, according to the likelihood."""

    name: str
    rows: Tensor
    held_out_share: float
    likelihood: str
    length: int
    size: int
    epsilon: float
    steps: int
    batch: int = 128
    candidates: int | None = None

    def split(self, seed: int) -> Sequence[Tensor]:
        """The held-out rows, and the training rows."""
        order = torch.randperm(len(self.rows), generator=torch.Generator().manual_seed(seed), device="cpu")
        return self.rows[order].to(torch.get_default_device()).tensor_split([round(self.held_out_share * len(order))])

    def score(self, understand: Callable[[Tensor], Distribution], rows: Tensor) -> float:
        """`understand` gives the learner's belief after the likeliest message for each of some rows."""
        if self.candidates:
            games = rows[: len(rows) - len(rows) % self.candidates].split(self.candidates)
            return statistics.mean(
                float((understand(game).mode == torch.arange(len(game))).float().mean()) for game in games
            )
        if self.likelihood == "categorical":
            return float(understand(rows).log_prob(rows).exp().mean())
        return float(1 - (understand(rows).mean - rows).square().sum() / (rows - rows.mean(0)).square().sum())


@dataclass(eq=False)
class Curve(Callback):
    """Scores against the seconds of training."""

    score: Callable[[], float]
    points: list[tuple[float, float]] = field(default_factory=list)
    started: float = field(default_factory=time.perf_counter)

    @torch.no_grad()
    def check(self, step: int) -> None:
        if step % _INTERVAL == 0:
            now = time.perf_counter()
            self.points.append((now - self.started, self.score()))
            self.started += time.perf_counter() - now

    def on_train_batch_end(self, trainer: lightning.Trainer, *_: Any) -> None:
        self.check(trainer.global_step)

    @property
    def final(self) -> float:
        return self.points[-1][1]

    def seconds_to(self, target: float) -> float:
        return next((seconds for seconds, score in self.points if score >= target), math.inf)


def ours(work: Work, seed: int, ordered: bool) -> Curve:
    lightning.seed_everything(seed, verbose=False)
    (held_out, training), channel = work.split(seed), vcc.Messages(work.size, work.length, ordered=ordered)
    model = vcc.CommunicationModule(
        channel=channel, likelihood=work.likelihood, candidates=work.candidates, epsilon=work.epsilon
    )

    def understand(rows: Tensor) -> Distribution:
        return model.infer(model.teach(rows).mode, rows if work.candidates else None)

    data = vcc.PointsDataModule(training.numpy(), holdout=0, batch_size=work.batch)
    off = dict.fromkeys(("logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"), False)
    curve = Curve(lambda: work.score(understand, held_out))
    trainer = lightning.Trainer(accelerator="cpu", max_steps=work.steps, limit_val_batches=0, callbacks=[curve], **off)
    with redirect_stdout(None):
        trainer.fit(model, data)
    return curve


def mlp(inputs: int, outputs: int) -> nn.Module:
    return nn.Sequential(nn.Linear(inputs, 256), nn.SiLU(), nn.Linear(256, 256), nn.SiLU(), nn.Linear(256, outputs))


def loop(work: Work, seed: int, method: str, rate: float, knob: float) -> Curve:
    torch.manual_seed(seed)
    (held_out, training), size, is_attributes = work.split(seed), work.size, work.likelihood == "categorical"
    curve, values = Curve(lambda: work.score(lambda rows: hear(speak(rows, False)[0], rows), held_out)), 0
    if is_attributes:
        values = int(training.max()) + 1
    else:
        centre, spread = training.mean(0), training.var(0).mean().sqrt()
    width, code = training.shape[1] * max(values, 1), work.length * (1 if method == "FSQ" else size)
    networks = nn.ModuleList([mlp(width, code), mlp(code, 64 if work.candidates else width)])
    networks.extend([mlp(width, 64)] if work.candidates else [])

    def seen(rows: Tensor) -> Tensor:
        return one_hot(rows, values).flatten(1).float() if is_attributes else (rows - centre) / spread

    def speak(rows: Tensor, is_training: bool) -> tuple[Tensor, Any]:
        outputs = networks[0](seen(rows))
        if method == "FSQ":
            levels = ((knob * outputs).tanh() + 1) * (size - 1) / 2
            return (levels + (levels.round() - levels).detach()) * 2 / (size - 1) - 1, None
        choice = Categorical(logits=outputs.unflatten(1, (-1, size)), validate_args=False)
        if method == "Gumbel-softmax" and is_training:
            return gumbel_softmax(choice.logits, knob, hard=True).flatten(1), None
        symbols = choice.sample() if is_training else choice.mode
        return one_hot(symbols, size).flatten(1).float(), (choice.log_prob(symbols).sum(1), choice.entropy().sum(1))

    def hear(messages: Tensor, rows: Tensor) -> Any:
        outputs = networks[1](messages)
        if work.candidates:
            heard, candidates = (part.view(-1, work.candidates, 64) for part in (outputs, networks[2](seen(rows))))
            return Categorical(logits=(heard @ candidates.mT).flatten(0, 1), validate_args=False)
        if is_attributes:
            return Independent(Categorical(logits=outputs.unflatten(1, (-1, values)), validate_args=False), 1)
        return Independent(Bernoulli(logits=outputs, validate_args=False), 1, validate_args=False)

    optimizer, baseline = torch.optim.Adam(networks.parameters(), fused=True), 0.0
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, rate, work.steps, pct_start=0.1)
    for step in range(1, work.steps + 1):
        rows = training[torch.randint(len(training), (work.batch,))]
        messages, scored = speak(rows, True)
        belief = hear(messages, rows)
        if work.candidates:
            losses = cross_entropy(belief.logits, torch.arange(work.batch) % work.candidates, reduction="none")
        else:
            losses = -belief.log_prob(rows)
        if scored:
            baseline += (float(losses.detach().mean()) - baseline) / min(step, 10)
            losses = losses + (losses.detach() - baseline) * scored[0] - knob * scored[1]
        optimizer.zero_grad()
        losses.mean().backward()
        optimizer.step()
        schedule.step()
        curve.check(step)
    return curve


def race(work: Work, methods: Sequence[str] = tuple(_KNOBS)) -> dict[str, list[Curve]]:
    """Each side's curves, under a name that gives a loop's settings."""
    logging.disable(logging.WARNING)
    warnings.simplefilter("ignore")
    curves = {
        f"ours, {'un' * (not ordered)}ordered": [ours(work, s, ordered) for s in SEEDS] for ordered in (True, False)
    }
    for method in methods:
        grid = itertools.product(_RATES, _KNOBS[method])
        best = max(grid, key=lambda settings: loop(work, _TUNING_SEED, method, *settings).final)
        curves[f"{method} at {best}"] = [loop(work, seed, method, *best) for seed in SEEDS]
    return curves


def report(work: Work, curves: dict[str, list[Curve]], targets: Sequence[float]) -> None:
    print(f"{work.name}: the median final score with its range, and the median seconds to the end and to each target")
    for name, own in curves.items():
        finals, whole = [curve.final for curve in own], statistics.median(curve.points[-1][0] for curve in own)
        times = [f"{t:.3f} in {statistics.median(curve.seconds_to(t) for curve in own):.1f}" for t in targets]
        score = f"{statistics.median(finals):.3f} ({min(finals):.3f} to {max(finals):.3f})"
        print(f"    {name}: {score} in {whole:.1f}; {', '.join(times)}", flush=True)
