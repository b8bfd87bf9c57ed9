"""Four models over contexts, each written in memo (Chandra and others, 2025) and as a call of `rsa`."""

import jax
import jax.numpy as jnp
import numpy as np
from memo import memo

import vcc_lightning as vcc
from benchmarks.timing import Race

jax.config.update("jax_enable_x64", True)
Z, D, H = jnp.arange(1_000), jnp.arange(20), jnp.arange(20)


@jax.jit
def at(table, *index):
    return table[index]


@memo
def literal[z: Z, d: D, h: H](lexicons: ..., prior: ...):
    listener: knows(z, d)
    listener: chooses(h in H, wpp=at(lexicons, z, d, h) * at(prior, h))
    return Pr[listener.h == h]


@memo
def answered[z: Z, d: D, h: H](lexicons: ..., prior: ..., labels: ...):
    listener: knows(z, d)
    listener: chooses(h in H, wpp=at(lexicons, z, d, h) * at(prior, h))
    return Pr[at(labels, z, listener.h) == at(labels, z, h)]


@memo
def inferring[d: D, h: H](scores: ..., prior: ...):
    listener: thinks[
        speaker : given(z in Z, wpp=1),
        speaker : given(h in H, wpp=at(prior, h)),
        speaker : chooses(d in D, wpp=at(scores, z, d, h)),
    ]
    listener: observes[speaker.d] is d
    listener: knows(h)
    return listener[Pr[speaker.h == h]]


@memo
def uncertain[d: D, h: H](depth, alpha, lexicons: ..., prior: ...):
    listener: thinks[
        speaker : given(z in Z, wpp=1),
        speaker : given(h in H, wpp=at(prior, h)),
        speaker : chooses(
            d in D,
            wpp=(uncertain[d, h](depth - 1, alpha, lexicons, prior) if depth > 1 else literal[z, d, h](lexicons, prior))
            ** alpha,
        ),
    ]
    listener: observes[speaker.d] is d
    listener: knows(h)
    return listener[Pr[speaker.h == h]]


def main() -> None:
    random, shape = np.random.default_rng(0), (len(Z), len(D), len(H))
    lexicons = np.maximum(np.eye(len(D)), random.random(shape) < 0.4)
    prior, costs, utility = random.uniform(0.3, 1, len(H)), random.random(len(D)), random.normal(size=shape)
    labels, honesty = random.integers(5, size=(len(Z), len(H))), random.uniform(0.1, 1, len(Z))
    arrays, contexts = (jnp.asarray(lexicons), jnp.asarray(prior)), dict(enumerate(lexicons))

    def ours(**options: object) -> np.ndarray:
        return vcc.rsa(contexts, alpha=2.5, hypothesis_prior=prior, **options).learner

    models = {
        "lexical uncertainty at depth 3": (ours(depth=3), uncertain(3, 2.5, *arrays)),
        "costly words": (
            ours(data_costs=costs),
            inferring((literal(*arrays) * np.exp(-costs)[:, None]) ** 2.5, arrays[1]),
        ),
        "an uncertain question": (
            ours(question=dict(enumerate(labels))),
            inferring(answered(*arrays, jnp.asarray(labels)) ** 2.5, arrays[1]),
        ),
        "politeness": (
            ours(informativity=dict(enumerate(honesty)), utility=dict(enumerate(utility))),
            inferring((literal(*arrays) ** honesty[:, None, None] * np.exp(utility)) ** 2.5, arrays[1]),
        ),
    }
    for name, (own, theirs) in models.items():
        np.testing.assert_allclose(own, theirs, atol=1e-9, rtol=0)
        print(f"Against memo, {name}: the listeners differ by {np.abs(own - theirs).max():.0e}")
    race = Race.of(lambda: ours(depth=3), lambda: uncertain(3, 2.5, *arrays).block_until_ready())
    race.report("1,000 contexts of 20 × 20 at depth 3, against memo in float64 once it has compiled", 1)
