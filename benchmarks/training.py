"""Training on `gaussian5`, against the paper's recipe as a plain loop. Neither side's imports are timed."""

import time
import warnings
from typing import Any

from lightning.pytorch import Callback, Trainer

import vcc_lightning as vcc
from benchmarks import paper_loop
from benchmarks.timing import Race, scratch_run
from vcc_lightning.runs.trainer import quiet_lightning

TARGET_CC = 0.085
_SEEDS, _STEP_TURNS, _TIMED_STEPS = 3, 5, 2_000
_DEMO_STEPS = 750  # as in the Makefile


class Stopwatch(Callback):
    """Seconds from its making."""

    def __init__(self) -> None:
        self._started, self.validations = time.perf_counter(), []

    @property
    def now(self) -> float:
        return time.perf_counter() - self._started

    def on_train_start(self, *_: Any) -> None:
        self.first_step = self.now

    def on_validation_end(self, trainer: Trainer, _: Any) -> None:
        self.validations.append((self.now, float(trainer.callback_metrics["val/cc"])))

    def on_train_end(self, *_: Any) -> None:
        self.last_step = self.now


def _fit(preset: str, seed: int, **trainer: int) -> tuple[Stopwatch, float]:
    """A run with all that it logs and writes, and its whole time."""
    with scratch_run():
        watch = Stopwatch()
        vcc.fit(preset, seed=seed, trainer={"callbacks": [watch], "accelerator": "cpu", **trainer})
        return watch, watch.now


def _bare_step() -> float:
    """The seconds for one step of the same module, with no callback, logger or validation."""
    module, watch = vcc.CommunicationModule(recipe="paper", standardise=False), Stopwatch()
    with quiet_lightning():
        warnings.filterwarnings("ignore", ".*barebones")
        trainer = Trainer(
            accelerator="cpu", max_steps=_TIMED_STEPS, barebones=True, limit_val_batches=0, callbacks=watch
        )
        trainer.fit(module, vcc.MixtureDataModule(vcc.GaussianMixture(**paper_loop.MIXTURE)))
    return (watch.last_step - watch.first_step) / _TIMED_STEPS


def one_step() -> None:
    ours, bare, plain, framed, products = [], [], [], [], []
    for seed in range(_STEP_TURNS):
        # One validation, which is this many steps' share of those in the preset's whole run.
        watch, _ = _fit("paper/gaussian5", seed, max_steps=_TIMED_STEPS, val_check_interval=_TIMED_STEPS)
        ours.append((watch.last_step - watch.first_step) / _TIMED_STEPS)
        bare.append(_bare_step())
        plain.append(paper_loop.train(_TIMED_STEPS, seed)[0] / _TIMED_STEPS)
        framed.append(paper_loop.train_in_lightning(_TIMED_STEPS, seed) / _TIMED_STEPS)
        products.append(paper_loop.large_products(_TIMED_STEPS) / _TIMED_STEPS)
    Race(ours, plain).report("One step of paper/gaussian5, with logging, validation and checkpoints")
    Race(ours, framed).report("The same against the plain step in a bare Lightning Trainer", 1)
    Race(bare, framed).report("Our module's step against the plain one, both in that bare Trainer")
    Race(ours, products).report("The same against its three large matrix products alone")


def time_to_target() -> None:
    reached, whole, demo, plain, ends = [], [], [], [], []
    for seed in range(_SEEDS):
        watch, taken = _fit("gaussian5", seed)
        reached.append(next((at for at, cc in watch.validations if cc <= TARGET_CC), float("inf")))
        whole.append(taken)
        short, taken = _fit("gaussian5", seed, max_steps=_DEMO_STEPS)
        demo.append(taken)
        taken, cc = paper_loop.train(paper_loop.STEPS, seed)
        plain.append(taken)
        ends.append((watch.validations[-1][1], short.validations[-1][1], cc))
    ours, briefly, theirs = (", ".join(f"{cc:.3f}" for cc in side) for side in zip(*ends, strict=True))
    case = f"gaussian5, from the call to the first validation with cc ≤ {TARGET_CC}"
    Race(reached, plain).report(case, 12, f"the runs end at cc {ours}, and the plain loops at {theirs}")
    Race(whole, plain).report("The whole call, with its references and figure")
    Race(demo, plain).report(f"make demo's whole call, of {_DEMO_STEPS} steps", 8, f"it ends at cc {briefly}")


def main() -> None:
    # This pays for the imports on both sides.
    _fit("paper/gaussian5", 0, max_steps=10)
    one_step()
    time_to_target()
