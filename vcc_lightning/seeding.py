"""Independent random streams, each named by the run's seed and a purpose."""

import hashlib

import torch


def seeded_generator(seed: int, *purpose: str | int) -> torch.Generator:
    """A CPU generator that depends on its arguments alone, whatever was drawn before."""
    digest = hashlib.blake2b(repr((seed, *purpose)).encode(), digest_size=8).digest()
    return torch.Generator().manual_seed(int.from_bytes(digest, "little"))
