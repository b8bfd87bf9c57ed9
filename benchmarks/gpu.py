"""How much quicker a GPU is than this machine's CPU. tests/modules/test_gpu.py checks that their answers agree."""

import sys
from functools import partial
from typing import Any

import torch

import vcc_lightning as vcc
from benchmarks import steps
from benchmarks.embeddings import clusters
from benchmarks.timing import Race, scratch_run

_TURNS, _STEPS = 3, 500


def _solved(call: Any, lexicon: torch.Tensor) -> float:
    # Reading a number waits for the device.
    return float(call(lexicon).success.sum())


def _fitted(preset: str, settings: dict[str, Any], accelerator: str) -> None:
    with scratch_run():
        vcc.fit(preset, trainer={"accelerator": accelerator, "max_steps": _STEPS}, **settings)


def main(device: str) -> None:
    print(f"Each ratio is the time on the CPU, with {torch.get_num_threads()} threads, over that on {device}.")
    for name, call in {"solve": vcc.solve, "rsa to depth 5": partial(vcc.rsa, alpha=2.5, depth=5)}.items():
        for shape in ((10_000, 5, 5), (3_000, 2_500)):
            lexicon = torch.rand(shape, dtype=torch.float64, generator=torch.Generator().manual_seed(0))
            sides = (partial(_solved, call, lexicon.to(where)) for where in (device, "cpu"))
            Race.of(*sides, _TURNS).report(f"{name} on {' × '.join(f'{size:,}' for size in shape)}")
    runs = {
        "symbols": ("gaussian5", {}),
        "vectors": ("vae", {}),
        "messages": ("attributes", {}),
        "128 symbols for 64 columns": ("points", {"table": clusters(0.5, 0), "model": {"vocabulary_size": 128}}),
    }
    for name, run in runs.items():
        sides = (partial(_fitted, *run, where) for where in (device, "cpu"))
        Race.of(*sides, _TURNS).report(f"fit with {name}, the whole call of {_STEPS} steps")
    steps.main(device)


if __name__ == "__main__":
    main(sys.argv[1] if sys.argv[1:] else "cuda")
