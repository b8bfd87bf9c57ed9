"""A referential game on 5,000 MNIST digits against two plain loops, and how a step grows with the candidates."""

import statistics
from dataclasses import replace

from benchmarks.loops import Work, ours, race, report
from benchmarks.messages import mnist


def main() -> None:
    work = Work("MNIST among 128 candidates, accuracy", mnist(), 0.2, "contrastive", 4, 10, 0.02, 1_500, 256, 128)
    curves = race(work, ("REINFORCE", "Gumbel-softmax"))
    loops = (own for name, own in curves.items() if not name.startswith("ours"))
    report(work, curves, [max(statistics.median(curve.final for curve in own) for own in loops)])
    sized = (replace(work, held_out_share=0.25, steps=100, batch=size, candidates=size) for size in (128, 1_024))
    few, many = (ours(own, 0, ordered=True).points for own in sized)
    growth = (many[1][0] - many[0][0]) / (few[1][0] - few[0][0])
    print(f"A step on one game of 1,024 takes {growth:.1f} times as long as on one of 128, for 64 times the scores")
