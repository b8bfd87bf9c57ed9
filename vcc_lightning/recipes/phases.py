"""The phases of a run on a lexicon: which agent moves at each step, and at what learning rate."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple

from vcc_lightning.agents.base import ROLES, Role
from vcc_lightning.agents.ensemble import StackedAgent
from vcc_lightning.recipes.rates import one_cycle, paper_rate

Minimisation = Literal["alternating", "joint"]
_PRETRAINING_SHARE = 20  # under joint minimisation, one step in this many
_SMALL = 20
_HIGHEST_PEAK = 3e-2
_PEAK_FOR_OWN_CLASS = 1e-2


class Phase(NamedTuple):
    """Consecutive steps that minimise one loss over the same agents."""

    kind: Literal["pretraining", "teacher", "learner", "joint"]
    start: int
    length: int
    solved: bool  # by least squares, in one step
    round: int = 0  # from 1, if the agents take turns


def default_rounds(shape: Sequence[int]) -> int:
    """The number of rounds under gradient steps. A small lexicon needs more rounds, and a large one longer phases."""
    return 25 if max(shape) < _SMALL else 10


@dataclass(frozen=True)
class PhaseSchedule:
    """Divides a run into phases. A phase solved by least squares takes one step, and other phases share the rest."""

    minimisation: Minimisation
    pretrain: bool
    solved: Collection[Role]
    rounds: int | None  # None, if both agents are solved: until nothing changes
    steps: int
    newcomer: Role | None = None  # the only agent that moves, if the other is frozen

    def at(self, step: int) -> Phase:
        """The phase that `step` belongs to."""
        if self.newcomer:
            is_solved = self.newcomer in self.solved
            return Phase(self.newcomer, step, 1, True) if is_solved else Phase(self.newcomer, 0, self.steps, False)
        teacher, learner = (1 if role in self.solved else self._trained_length for role in ROLES)
        start = teacher if self.pretrain else 0
        if step < start:
            return Phase("pretraining", 0, teacher, "teacher" in self.solved)
        if self.minimisation == "joint":
            return Phase("joint", start, self.steps - start, solved=False)
        completed = (step - start) // (learner + teacher)
        completed = completed if self.rounds is None else min(completed, self.rounds - 1)
        start += completed * (learner + teacher)
        if step < start + learner:
            return Phase("learner", start, learner, "learner" in self.solved, completed + 1)
        if completed + 1 == self.rounds and "teacher" not in self.solved:
            # The last phase takes the steps that did not divide.
            teacher = self.steps - start - learner
        return Phase("teacher", start + learner, teacher, "teacher" in self.solved, completed + 1)

    def rounds_completed(self, steps_taken: int) -> int:
        """The number of rounds whose teacher phase has ended."""
        last = self.at(max(steps_taken - 1, 0))
        has_ended = last.kind == "teacher" and steps_taken >= last.start + last.length
        return last.round if has_ended else max(last.round - 1, 0)

    def is_over(self, steps_taken: int) -> bool:
        return self.rounds_completed(steps_taken) == self.rounds

    @property
    def _trained_length(self) -> int:
        if self.minimisation == "joint":
            return max(1, self.steps // _PRETRAINING_SHARE)
        assert self.rounds is not None
        phases = {"teacher": self.rounds + self.pretrain, "learner": self.rounds}
        solved = sum(phases[role] for role in self.solved)
        return max(1, (self.steps - solved) // (sum(phases.values()) - solved))


def peak_rate(stacked: StackedAgent, *, peak: float | None, tuned: bool) -> float:
    """The given `peak`, or else the paper's rate, or if `tuned`, a rate that falls with the network's width."""
    if not tuned:
        return paper_rate(0, peak)
    return peak or (min(_HIGHEST_PEAK, 1 / stacked.width) if stacked.is_mlp else _PEAK_FOR_OWN_CLASS)


def learning_rate(stacked: StackedAgent, progress: float, *, peak: float | None, tuned: bool) -> float:
    """The paper's cosine, or if `tuned`, one cycle."""
    return peak_rate(stacked, peak=peak, tuned=True) * one_cycle(progress) if tuned else paper_rate(progress, peak)
