"""The members of an ensemble, and the lexicon that each starts from (the paper's sections 6.3.1 and 6.3.2)."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from vcc_lightning.seeding import derived_seed, seeded_generator


class Member(NamedTuple):
    """One pair of networks. All that is random about it follows from these fields and the run's seed."""

    repeat: int
    noise_scale: float = 0.0
    fresh_weights: bool = False  # or else those of its repeat's unperturbed member

    def weight_seed(self, seed: int) -> int:
        scale = repr(self.noise_scale) if self.fresh_weights else ""
        return derived_seed(seed, "weights", self.repeat, scale)

    def lexicon(self, seed: int, given: Tensor | int) -> Tensor:
        """M + s M_ε, where M is the `given` lexicon or a random one of that size. M and M_ε each sum to 1."""
        if isinstance(given, int):
            given = _lognormal((given, given), seed, "lexicon", self.repeat)
        if not self.noise_scale:
            return given
        noise = _lognormal(given.shape, seed, "noise", self.repeat) * (given > 0)
        # The sum of the largest finite weights would overflow.
        scaled = given / given.max()
        return scaled / scaled.sum() + self.noise_scale * noise / noise.sum()


class Roster:
    """The members by number: each repeat's unperturbed one, followed by its perturbed ones."""

    def __init__(self, repeats: int, noise_scales: Sequence[float], *, both_pairings: bool) -> None:
        pairings = (False, True) if both_pairings else (True,)
        self._repeats = repeats
        self._kinds = [(0.0, False), *((scale, fresh) for fresh in pairings for scale in noise_scales)]

    def __len__(self) -> int:
        return self._repeats * len(self._kinds)

    def __getitem__(self, number: int) -> Member:
        repeat, kind = divmod(range(len(self))[number], len(self._kinds))
        return Member(repeat, *self._kinds[kind])


def _lognormal(shape: Sequence[int], seed: int, *purpose: str | int) -> Tensor:
    return torch.randn(tuple(shape), generator=seeded_generator(seed, *purpose), dtype=torch.float64).exp()
