"""Simulated experiments, and their likelihood as a plain NumPy script would have it."""

from dataclasses import dataclass
from itertools import product

import numpy as np
import pandas as pd
from scipy.linalg import circulant
from scipy.special import softmax

KEYS = ["game", "role", "datum", "hypothesis"]


@dataclass
class Game:
    name: str
    lexicon: pd.DataFrame
    prior: np.ndarray
    costs: np.ndarray

    def chances(self, depth=1, prior_at="every", alpha=1.0, delta=0.0, cost=1.0, lapse=0.0):
        """The teacher's and the learner's. A teacher is never given a hypothesis that no datum describes."""
        described = self.lexicon.to_numpy().any(0)
        with np.errstate(divide="ignore"):
            evidence = np.log(self.lexicon.to_numpy()[:, described])
        teacher, log_mu = softmax(evidence, 0), log_normalised(-alpha * cost * self.costs[:, None], 0)
        log_nu = log_normalised(np.log(self.prior[described]), 0)
        for level in range(depth + 1):
            weighs = {"every": True, "pragmatic": level > 0, "last": level == depth > 0}[prior_at]
            log_learner = log_normalised(evidence + weighs * log_nu, 1)
            if level < depth:
                logits = np.where(log_learner > -np.inf, alpha * np.maximum(log_learner, -1e200), -np.inf) + log_mu
                evidence = speaker(logits, log_mu, log_nu, alpha * delta)
                teacher = np.exp(evidence)
        tables = np.zeros((2, *self.lexicon.shape))
        tables[:, :, described] = teacher, np.exp(log_learner)
        teacher, learner = (1 - lapse) * tables + lapse / np.reshape(self.lexicon.shape, (2, 1, 1))
        return teacher * described, learner


def log_normalised(logs, axis):
    logs = logs - logs.max(axis, keepdims=True)
    return logs - np.log(np.exp(logs).sum(axis, keepdims=True))


def speaker(logits, log_mu, log_nu, ratio):
    """The damped fixed point u ← (u μ / f_T)^(δ / (δ + ε)), where `ratio` is δ / ε."""
    log_u = np.zeros_like(log_mu)
    for _ in range(100_000):
        log_teacher = log_normalised(logits + log_u, 0)
        log_use = np.logaddexp.reduce(log_teacher + log_nu, 1, keepdims=True)
        log_u, previous = ratio / (1 + ratio) * (log_u + log_mu - log_use), log_u
        if np.ptp(log_u - previous) < 1e-12:
            return log_teacher
    raise AssertionError("the plain iteration did not converge")


def random_games(seed, shapes):
    rng, games = np.random.default_rng(seed), []
    for number, (rows, columns) in enumerate(shapes):
        weights = (rng.random((rows, columns)) < 0.6) * rng.uniform(0.3, 1, (rows, columns))
        for at in range(max(rows, columns)):
            weights[at % rows, at % columns] = 1
        lexicon = pd.DataFrame(weights, [f"d{at}" for at in range(rows)], [f"h{at}" for at in range(columns)])
        games.append(Game(f"g{number}", lexicon, rng.uniform(0.3, 1, columns), rng.uniform(0, 1, rows)))
    return games


def games_from(table):
    return [
        Game(name, lexicon, rows.groupby("hypothesis")["hypothesis_prior"].first().to_numpy(), np.zeros(len(lexicon)))
        for name, rows in table.groupby("game")
        for lexicon in [rows.pivot(index="datum", columns="hypothesis", values="weight")]
    ]


def games_table(games):
    rows = [
        (game.name, datum, hypothesis, game.lexicon.iloc[d, h], game.prior[h], game.costs[d])
        for game in games
        for (d, datum), (h, hypothesis) in product(enumerate(game.lexicon.index), enumerate(game.lexicon.columns))
    ]
    return pd.DataFrame(rows, columns=["game", "datum", "hypothesis", "weight", "hypothesis_prior", "cost"])


def cells(games):
    rows = (product([game.name], ["teacher", "learner"], *game.lexicon.axes) for game in games)
    return pd.DataFrame([row for part in rows for row in part], columns=KEYS)


def chances(games, **model):
    """In the order of `cells`."""
    return np.concatenate([table.ravel() for game in games for table in game.chances(**model)])


def simulated(games, trials, rng, **model):
    """`trials` for each game and role. What is given is drawn uniformly."""
    tables = [table.ravel() for game in games for table in game.chances(**model)]
    counts = [rng.multinomial(trials, table / table.sum()) for table in tables]
    return cells(games).assign(count=np.concatenate(counts))


def log_likelihood(games, choices, **model):
    """`choices` are in the order of `cells`."""
    counts = choices["count"].to_numpy()
    with np.errstate(divide="ignore"):
        return counts[counts > 0] @ np.log(chances(games, **model)[counts > 0])


# By symmetry, hypotheses 0 and 2 are equally likely after datum 0 at any α. Deep models magnify their rounding.
TIED_GAME = Game("g", pd.DataFrame(circulant([1, 0.3, 0.7, 1, 0])), np.ones(5), np.zeros(5))
