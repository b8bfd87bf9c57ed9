"""Scores trained agents in NumPy, through `teach` and `infer` alone."""

from dataclasses import dataclass
from functools import reduce
from itertools import product

import numpy as np
import torch
from scipy.special import log_softmax, rel_entr


@dataclass
class Wire:
    """What the judge knows of a discrete channel."""

    sent: np.ndarray  # every datum, [M] or [M, L]
    prior: np.ndarray  # [M]
    heard: np.ndarray | None = None  # [H] or [H, L], if there is noise
    transition: np.ndarray | None = None  # [M, H]


def symbols(size, erased=0.0):
    transition = np.column_stack([(1 - erased) * np.eye(size), np.full(size, erased)]) if erased else None
    return Wire(np.arange(size), np.full(size, 1 / size), np.arange(size + 1) if erased else None, transition)


def messages(size, length, noise=0.0, end=None, table=None):
    """`table` has the weights of the next symbol after each symbol, and in its last row those of the first."""
    sent = np.array(list(product(range(size), repeat=length)))
    prior = np.full(len(sent), 1 / len(sent))
    if table is not None:
        chances = np.array(table) / np.sum(table, 1, keepdims=True)
        prior = chances[np.column_stack([np.full(len(sent), -1), sent[:, :-1]]), sent].prod(1)
    if end:
        has_ended = np.cumsum(sent == 0, 1) - (sent == 0) > 0
        chances = np.where(has_ended, sent == 0, np.where(sent == 0, end, (1 - end) / (size - 1))).prod(1)
        sent, prior = sent[chances > 0], chances[chances > 0]
    one = np.where(np.eye(size), 1 - noise, noise / (size - 1))
    return Wire(sent, prior, *((sent, reduce(np.kron, [one] * length)) if noise else ()))


def numbers(tensor):
    return tensor.detach().double().numpy()


def judged(agents, wire, seen, wanted, *, epsilon, candidates=None, deals=60):
    """Each metric's expectation, and its standard deviation over one draw of a datum and one deal of a game.

    `seen` is what `teach` takes, and `wanted` is what the learner is to recover. `wire` is None for vectors.
    """
    rng, choice = np.random.default_rng(0), agents.teach(seen)
    if wire is None:
        mean, scale = numbers(choice.mean), numbers(choice.stddev)
        # The last data are the likeliest ones. Each row has its own draws, and gives no weight to those of others.
        heard = np.concatenate([*(mean + scale * rng.normal(size=(200, *mean.shape))), mean])
        own = np.eye(len(mean))
        weights, likeliest = np.hstack([np.tile(own, 200) / 200, 0 * own]), np.hstack([np.tile(0 * own, 200), own])
        found = {"rate": (((mean**2 + scale**2 - 1) / 2 - np.log(scale)).sum(1).mean(), 0)}
    else:
        q = np.exp(numbers(choice.log_prob(torch.tensor(wire.sent)[:, None]))).T
        np.testing.assert_allclose(q.sum(1), 1, atol=1e-4)
        weights, likeliest, heard = q, np.eye(len(wire.sent))[q.argmax(1)], wire.sent
        if wire.transition is not None:
            weights, likeliest, heard = q @ wire.transition, likeliest @ wire.transition, wire.heard
        rate, marginal_kl = rel_entr(q, wire.prior).sum(1).mean(), rel_entr(q.mean(0), wire.prior).sum()
        found = {"rate": (rate, 0), "marginal_kl": (marginal_kl, 0), "mutual_information": (rate - marginal_kl, 0)}

    def expected(values, weights):
        """Of `values` [deals, N, H]."""
        mean = (weights * values).sum(2).mean(0)
        return mean.mean(), np.sqrt((weights * (values - mean[:, None]) ** 2).sum(2).mean())

    if candidates is None:
        belief = agents.infer(heard)
        log_p = numbers(
            belief.log_prob(
                wanted.to(belief.sample().dtype if not wanted.is_floating_point() else wanted.dtype)[:, None]
            )
        )[None]
    else:
        scores, count = numbers(agents.infer(heard, wanted).logits).T, len(weights)
        # Only the data that a row may bring are played, with the target in first place.
        kept = np.argsort(-(weights + likeliest), 1)[:, :201]
        if wire is not None and len(heard) > 201:
            drawn = [rng.choice(len(heard), 200, p=own / own.sum()) for own in weights]
            kept = np.column_stack([drawn, likeliest.argmax(1)])
            weights, likeliest = np.tile([1 / 200] * 200 + [0], (count, 1)), np.tile([0] * 200 + [1], (count, 1))
        else:
            weights, likeliest = (np.take_along_axis(own, kept, 1) for own in (weights, likeliest))
        others = rng.random((deals, count, count - 1)).argsort(2)[..., : candidates - 1] + 1
        rows = (np.concatenate([0 * others[..., :1], others], 2) + np.arange(count)[:, None]) % count
        games = log_softmax(scores[rows[:, :, None], kept[None, :, :, None]], 3)
        is_best, log_p = games >= games.max(3, keepdims=True) - 1e-5, games[..., 0]
        found["accuracy"] = expected(is_best[..., 0] / is_best.sum(3), likeliest)
    found |= {"distortion": expected(-log_p, weights), "success": expected(np.exp(log_p), weights)}
    found["loss"] = found["distortion"][0] + epsilon * found["rate"][0], found["distortion"][1]
    return found
