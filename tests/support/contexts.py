"""RSA over contexts as plain loops, and experiments that are simulated from it."""

from itertools import product

import numpy as np
import pandas as pd


def _normalised(table, axis):
    totals = table.sum(axis, keepdims=True)
    return table / np.where(totals > 0, totals, 1)


def plain_contexts(
    lexicon, alpha, depth, hypothesis_prior, data_costs, context_prior, question, informativity, utility
):
    """The speakers [Z, K, N] and the listener's p(h, z|d) [Z, K, N]. All options are given for each context."""
    listeners = {name: _normalised(table * hypothesis_prior, 1) for name, table in lexicon.items()}
    for _ in range(depth):
        speakers = []
        for name, listener in listeners.items():
            answer = listener @ np.equal.outer(question[name], question[name])
            scores = answer ** (alpha * informativity[name]) * np.exp(alpha * (utility[name] - data_costs[:, None]))
            speakers.append(_normalised(scores * (answer > 0), 0))
        joint = np.stack(
            [context_prior[name] * hypothesis_prior * q for name, q in zip(lexicon, speakers, strict=True)]
        )
        joint = _normalised(joint, (0, 2))
        listeners = dict.fromkeys(lexicon, joint.sum(0))
    return np.stack(speakers), joint


def random_contexts(seed, contexts=3, data=4, hypotheses=5, zeros=0.3):
    """The arguments of `rsa`, but for α and the depth."""
    rng, names = np.random.default_rng(seed), [f"z{at}" for at in range(contexts)]
    shape = (data, hypotheses)
    kept = np.eye(*shape, dtype=bool)
    return {
        "lexicon": {name: rng.uniform(0.1, 1, shape) * (kept | (rng.random(shape) >= zeros)) for name in names},
        "hypothesis_prior": rng.uniform(0.3, 1, hypotheses),
        "data_costs": rng.random(data),
        "context_prior": {name: rng.uniform(0.3, 1) for name in names},
        "question": {name: rng.integers(hypotheses, size=hypotheses) for name in names},
        "informativity": {name: rng.uniform(0.3, 1.5) for name in names},
        "utility": {name: rng.normal(size=shape) for name in names},
    }


class PoliteGame:
    """Two contexts with their own lexicons, and two utilities, as `calibrate` reads them."""

    def __init__(self, seed=0):
        rng, self.shape = np.random.default_rng(seed), (2, 4, 3)
        self.lexicons, self.utilities = rng.uniform(0.05, 1, self.shape), rng.normal(size=(2, *self.shape))
        labels = product(["plain", "kind"], [f"d{at}" for at in range(4)], [f"h{at}" for at in range(3)])
        self.table = pd.DataFrame(labels, columns=["context", "datum", "hypothesis"]).assign(
            game="g",
            weight=self.lexicons.ravel(),
            context_prior=np.repeat([2, 1], 12),
            utility_social=self.utilities[0].ravel(),
            utility_face=self.utilities[1].ravel(),
        )

    def chances(self, alpha, social, face):
        """The teacher's and the learner's, [2, K, N]."""
        speakers, joint = plain_contexts(
            dict(enumerate(self.lexicons)),
            alpha,
            1,
            np.ones(3),
            np.zeros(4),
            [2, 1],
            [np.arange(3)] * 2,
            [1, 1],
            social * self.utilities[0] + face * self.utilities[1],
        )
        return np.stack([(2 * speakers[0] + speakers[1]) / 3, joint.sum(0)])

    def simulated(self, trials, rng, *parameters):
        counts = [rng.multinomial(trials, table.ravel() / table.sum()) for table in self.chances(*parameters)]
        pairs = self.table[["game", "datum", "hypothesis"]][:12]
        rows = pd.concat([pairs.assign(role="teacher"), pairs.assign(role="learner")], ignore_index=True)
        return rows.assign(count=np.concatenate(counts))
