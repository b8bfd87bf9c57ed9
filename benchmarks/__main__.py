"""Usage: python -m benchmarks [PART...], with any of the parts below."""

import os
import platform
import sys
from importlib import import_module

import ot
import torch

PARTS = (
    "solver",
    "sparse",
    "pragmatics",
    "contexts",
    "training",
    "steps",
    "embeddings",
    "commands",
    "growth",
    "vae",
    "messages",
    "tokens",
    "games",
    "populations",
    "frontier",
)


def main() -> None:
    parts = sys.argv[1:] or PARTS
    if not set(parts) <= set(PARTS):
        sys.exit(f"{__doc__}\n{' '.join(PARTS)}")
    print(
        f"{platform.system()} {platform.machine()}, {os.cpu_count()} cores, {torch.get_num_threads()} threads; "
        f"Python {platform.python_version()}, torch {torch.__version__}, POT {ot.__version__}\n"
        "Each ratio is the peer's time over ours: the median of the turns, and their range."
    )
    for part in parts:
        print(f"\n== {part}", flush=True)
        import_module(f"benchmarks.{part}").main()


if __name__ == "__main__":
    main()
