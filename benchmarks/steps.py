"""The cost of one logged training step, eager and compiled, against a plain loop on networks of the same size."""

import logging
import time
import warnings
from contextlib import nullcontext
from typing import Any

import torch
from lightning.pytorch import Callback, Trainer
from sklearn.datasets import load_digits

import vcc_lightning as vcc
from benchmarks.loops import Work, loop
from benchmarks.timing import Race, scratch_run

_TURNS, _STEPS, _WARM_UP = 5, 500, 100


class Clock(Callback):
    """Measures the seconds of a step, once any compiling is over."""

    def on_train_batch_end(self, trainer: Trainer, module: Any, outputs: Any, *_: Any) -> None:
        if trainer.global_step in (_WARM_UP, _STEPS - 1):
            # Reading a number waits for the device.
            float(outputs["loss"])
            self.started, self.ended = getattr(self, "ended", None), time.perf_counter()


def our_step(work: Work, ordered: bool, device: str, **settings: Any) -> float:
    channel = vcc.Messages(work.size, work.length, ordered=ordered)
    model = vcc.CommunicationModule(channel=channel, likelihood=work.likelihood, epsilon=work.epsilon, **settings)
    data, clock = vcc.PointsDataModule(work.rows.numpy(), holdout=0, batch_size=work.batch), Clock()
    with scratch_run():
        trainer = Trainer(accelerator=device, devices=1, max_steps=_STEPS, limit_val_batches=0, callbacks=[clock])
        trainer.fit(model, data)
    return (clock.ended - clock.started) / (_STEPS - 1 - _WARM_UP)


def plain_step(work: Work, method: str, device: str) -> float:
    # A device's context slows every operation, so the CPU does without it.
    with nullcontext() if device == "cpu" else torch.device(device):
        seconds = [point[0] for point in loop(work, 0, method, 3e-3, 1.0).points]
    return (seconds[-1] - seconds[1]) / (_STEPS - _WARM_UP)


def main(device: str = "cpu") -> None:
    logging.disable(logging.WARNING)
    warnings.simplefilter("ignore")
    digits, triples = torch.tensor(load_digits().data / 16).float(), torch.cartesian_prod(*[torch.arange(10)] * 3)
    modes = {"eager": False, "compiled": True} | (
        {} if device == "cpu" else {"CUDA graphs": {"mode": "reduce-overhead"}}
    )
    for work, ordered, method in (
        (Work("Ordered symbols on the digits", digits, 0.1, "bernoulli", 4, 16, 0.1, _STEPS), True, "FSQ"),
        (Work("triples", triples, 0.1, "categorical", 4, 20, 0.1, _STEPS), False, "Gumbel-softmax"),
    ):
        for name, mode in modes.items():
            turns = [
                (
                    our_step(work, ordered, device, **({"compile": mode} if mode else {})),
                    plain_step(work, method, device),
                )
                for _ in range(_TURNS)
            ]
            Race(*map(list, zip(*turns, strict=True))).report(f"{work.name}, {name}: a step against {method}", 1 / 1.5)
