"""Adam's rate within a phase of a run on a lexicon."""

from vcc_lightning.agents.stack import Stack
from vcc_lightning.recipes.paper import paper_rate
from vcc_lightning.recipes.schedules import one_cycle


def learning_rate(stack: Stack, progress: float, *, peak: float | None, tuned: bool) -> float:
    """The paper's cosine, or if `tuned`, one cycle whose peak falls with the network's width."""
    if not tuned:
        return paper_rate(progress, peak)
    if peak is None:
        width = stack.layers[-1][0].shape[-1] if stack.is_perceptron else 0
        peak = 0.3 / max(width, 30)
    return peak * one_cycle(progress)
