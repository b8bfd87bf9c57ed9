"""Adam's rate within a phase of a run on a lexicon."""

from vcc_lightning.agents.stack import Stack
from vcc_lightning.recipes.paper import paper_rate
from vcc_lightning.recipes.schedules import one_cycle

_HIGHEST_PEAK = 3e-2
_PEAK_FOR_OWN_CLASS = 1e-2


def peak_rate(stack: Stack, *, peak: float | None, tuned: bool) -> float:
    """The given `peak`, or else the paper's, or if `tuned`, one that falls with the network's width."""
    if not tuned:
        return paper_rate(0, peak)
    return peak or (min(_HIGHEST_PEAK, 1 / stack.width) if stack.is_perceptron else _PEAK_FOR_OWN_CLASS)


def learning_rate(stack: Stack, progress: float, *, peak: float | None, tuned: bool) -> float:
    """The paper's cosine, or if `tuned`, one cycle."""
    return peak_rate(stack, peak=peak, tuned=True) * one_cycle(progress) if tuned else paper_rate(progress, peak)
