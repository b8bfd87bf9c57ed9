"""Independent random streams, each named by the run's seed and a purpose."""

import hashlib
import os

import torch


def global_seed() -> int:
    """The seed that `seed_everything` was given. Without one it is 0, so that all ranks still agree."""
    return int(os.environ.get("PL_GLOBAL_SEED", 0))


def derived_seed(seed: int, *purpose: str | int) -> int:
    """A 64-bit seed that is a hash of the run's `seed` and a `purpose`. Stored runs depend on these strings."""
    digest = hashlib.blake2b(repr((seed, *purpose)).encode(), digest_size=8).digest()
    return int.from_bytes(digest, "little")


def seeded_generator(seed: int, *purpose: str | int) -> torch.Generator:
    """A generator that depends on its arguments alone. It is the CPU's, so all devices get the same draws."""
    return torch.Generator().manual_seed(derived_seed(seed, *purpose))


def seed_torch(seed: int, device: torch.device) -> None:
    """Seed what agents on `device` draw from. `torch.manual_seed` visits every backend, too slowly for each step."""
    torch.default_generator.manual_seed(seed)
    if device.type != "cpu":
        torch.get_device_module(device).manual_seed(seed)
