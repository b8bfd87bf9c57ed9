"""A context for each trial: `calibrate` against SciPy over `rsa`, and `rsa`'s gradient against five lines of torch."""

import warnings
from functools import partial
from itertools import product

import numpy as np
import pandas as pd
import torch
from scipy.optimize import minimize_scalar

import vcc_lightning as vcc
from benchmarks.timing import Race

_GAMES, _WORDS, _MEANINGS = 1_980, 100, 3


def race_of_fits() -> None:
    rng = np.random.default_rng(0)
    lexicons = rng.random((_GAMES, _WORDS, _MEANINGS)) ** 3
    said = (vcc.rsa(lexicons, alpha=3).teacher[:, :, 0].cumsum(1) < rng.random((_GAMES, 1))).sum(1)
    words = np.array([f"word {at}" for at in range(_WORDS)])
    games = pd.DataFrame(product(range(_GAMES), words, range(_MEANINGS)), columns=["game", "datum", "hypothesis"])
    choices = pd.DataFrame({"game": range(_GAMES), "role": "teacher", "datum": words[said], "hypothesis": 0})
    ours = partial(vcc.calibrate, games.assign(weight=lexicons.ravel()), choices=choices)

    def script() -> float:
        def loss(alpha: float) -> float:
            return -np.log(vcc.rsa(lexicons, alpha=alpha).teacher[range(_GAMES), said, 0]).sum()

        return minimize_scalar(loss, bounds=(0, 30)).x

    remark = f"α is {ours().models['alpha'][0]:.4f} here and {script():.4f} there. SciPy gives no interval"
    Race.of(ours, script, 3).report(f"calibrate on {_GAMES:,} games of {_WORDS} × {_MEANINGS}", 1 / 10, remark)


def race_of_gradients() -> None:
    scores = torch.randn(47_000, _WORDS, _MEANINGS, generator=torch.Generator().manual_seed(0), requires_grad=True)

    def ours() -> None:
        vcc.rsa(scores, log=True, alpha=2.0).log_learner[:, 0, 0].sum().backward()

    def script() -> None:
        (2.0 * scores.log_softmax(-1)).log_softmax(-2).log_softmax(-1)[:, 0, 0].sum().backward()

    Race.of(ours, script).report(f"rsa forward and backward on 47,000 × {_WORDS} × {_MEANINGS} in float32", 1 / 2)


def main() -> None:
    warnings.simplefilter("ignore")
    race_of_fits()
    race_of_gradients()
