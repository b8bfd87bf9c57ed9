"""Who moves at each step of a run on a lexicon."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple

from vcc_lightning.agents.base import ROLES, Role

Minimisation = Literal["alternating", "joint"]

_PRETRAINING_SHARE = 20  # under joint minimisation, one step in this many
_SMALL = 20


class Phase(NamedTuple):
    aim: Literal["pretraining", "teacher", "learner", "joint"]
    start: int
    length: int
    solved: bool  # by least squares, in one step
    round: int = 0  # from 1, if the agents take turns


def usual_rounds(shape: Sequence[int]) -> int:
    """For gradient steps. A small random lexicon needs more rounds, and a large one longer phases."""
    return 25 if max(shape) < _SMALL else 10


@dataclass(frozen=True)
class Schedule:
    """A phase that is solved takes one step, and the others share the rest. All follows from the step alone."""

    minimisation: Minimisation
    pretrain: bool
    solved: Collection[Role]
    rounds: int | None  # None, if both agents are solved: until nothing changes
    steps: int
    newcomer: Role | None = None  # the only agent that moves, if the other is frozen

    def at(self, step: int) -> Phase:
        if self.newcomer:
            is_solved = self.newcomer in self.solved
            return Phase(self.newcomer, step, 1, True) if is_solved else Phase(self.newcomer, 0, self.steps, False)
        teacher, learner = (1 if role in self.solved else self._trained_length for role in ROLES)
        start = teacher if self.pretrain else 0
        if step < start:
            return Phase("pretraining", 0, teacher, "teacher" in self.solved)
        if self.minimisation == "joint":
            return Phase("joint", start, self.steps - start, solved=False)
        played = (step - start) // (learner + teacher)
        played = played if self.rounds is None else min(played, self.rounds - 1)
        start += played * (learner + teacher)
        if step < start + learner:
            return Phase("learner", start, learner, "learner" in self.solved, played + 1)
        if played + 1 == self.rounds and "teacher" not in self.solved:
            # The last phase takes the steps that did not divide.
            teacher = self.steps - start - learner
        return Phase("teacher", start + learner, teacher, "teacher" in self.solved, played + 1)

    def rounds_played(self, steps_taken: int) -> int:
        """Those whose teacher phase has ended."""
        last = self.at(max(steps_taken - 1, 0))
        has_ended = last.aim == "teacher" and steps_taken >= last.start + last.length
        return last.round if has_ended else max(last.round - 1, 0)

    def is_over(self, steps_taken: int) -> bool:
        return self.rounds_played(steps_taken) == self.rounds

    @property
    def _trained_length(self) -> int:
        if self.minimisation == "joint":
            return max(1, self.steps // _PRETRAINING_SHARE)
        assert self.rounds is not None
        phases = {"teacher": self.rounds + self.pretrain, "learner": self.rounds}
        solved = sum(phases[role] for role in self.solved)
        return max(1, (self.steps - solved) // (sum(phases.values()) - solved))
