"""Adam's rate within a phase of a run on a lexicon."""

from vcc_lightning.agents.stack import Stack
from vcc_lightning.recipes.paper import paper_rate
from vcc_lightning.recipes.schedules import one_cycle

_HIGHEST_PEAK = 3e-2
_PEAK_FOR_OWN_CLASS = 1e-2


def learning_rate(stack: Stack, progress: float, *, peak: float | None, tuned: bool) -> float:
    """The paper's cosine, or if `tuned`, one cycle whose peak falls with the network's width."""
    if not tuned:
        return paper_rate(progress, peak)
    usual = min(_HIGHEST_PEAK, 1 / stack.width) if stack.is_perceptron else _PEAK_FOR_OWN_CLASS
    return (peak or usual) * one_cycle(progress)
