"""RSA over contexts against memo, teaching against a NumPy loop, and a fit for each person against the shared fit."""

import statistics
import sys
import warnings
from functools import partial

import numpy as np
import pandas as pd

import vcc_lightning as vcc
from benchmarks.timing import Race, seconds

_PEOPLE, _TRIALS = 200, 40


def episodes_in_a_loop(lexicon: np.ndarray, rounds: int, episodes: int) -> np.ndarray:
    """The mean belief in hypothesis 0 after each round. Each scaling is to 1e-10."""
    random, (data, hypotheses), beliefs = np.random.default_rng(0), lexicon.shape, np.zeros((episodes, rounds))
    for episode in range(episodes):
        belief, factors = np.full(hypotheses, 1 / hypotheses), np.ones(data)
        for completed in range(rounds):
            while np.abs((use := factors * (lexicon @ (belief / (factors @ lexicon)))) - 1 / data).sum() > 1e-10:
                factors = factors / (data * use)
            teacher = factors[:, None] * lexicon / (factors @ lexicon)
            belief = belief * teacher[random.choice(data, p=teacher[:, 0])]
            belief /= belief.sum()
            beliefs[episode, completed] = belief[0]
    return beliefs.mean(0)


def teaching(episodes: int = 10_000, timed: int = 400) -> None:
    lexicon = np.random.default_rng(0).random((10, 10))
    ours = partial(vcc.teach, lexicon, target=0, rounds=50, episodes=episodes)
    loop = partial(episodes_in_a_loop, lexicon, 50, timed)
    np.testing.assert_allclose(ours().mean_belief[1:], loop(), atol=0.06)
    race = Race.of(ours, loop, 3)
    Race(race.ours, [time * episodes / timed for time in race.theirs]).report(
        f"{episodes:,} episodes of 50 rounds on 10 × 10, against a NumPy loop", 10, f"the loop is timed on {timed}"
    )


def experiment() -> tuple[pd.DataFrame, pd.DataFrame]:
    """Ten games of 4 × 4, and listeners who each have their own α."""
    random = np.random.default_rng(0)
    lexicons = np.maximum(np.eye(4), random.uniform(0.2, 1, (10, 4, 4)) * (random.random((10, 4, 4)) < 0.6))
    games = pd.DataFrame(np.ndindex(10, 4, 4), columns=["game", "datum", "hypothesis"])
    listeners = vcc.rsa(lexicons, alpha=random.lognormal(0.7, 0.5, (_PEOPLE, 1))).learner.reshape(_PEOPLE, -1)
    choices = pd.concat(
        games.iloc[random.choice(len(games), _TRIALS, p=chances / chances.sum())].assign(participant=person)
        for person, chances in enumerate(listeners)
    )
    return games.assign(weight=lexicons.ravel()), choices.assign(role="learner")


def people() -> None:
    games, choices = experiment()
    for free in ([], ["lapse"]):
        fit = partial(vcc.calibrate, games, choices=choices, free=free)
        times = [(seconds(partial(fit, by="participant")), seconds(fit)) for _ in range(3)]
        ratio = statistics.median(by / shared for by, shared in times)
        print(
            f"{_PEOPLE} people of {_TRIALS} choices, with {' and '.join(['alpha', *free])} free\n"
            f"    {ratio:.1f} times the shared fit's {times[-1][1]:.2f} s, where 10 are allowed"
        )


def main() -> None:
    warnings.simplefilter("ignore")
    teaching()
    people()
    if sys.version_info < (3, 12):
        print("memo needs Python 3.12, so the contexts are not compared with it")
        return
    from benchmarks import memo_models

    memo_models.main()
