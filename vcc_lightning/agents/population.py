"""Several teachers and learners, of whom one pair meets in each step."""

from dataclasses import dataclass
from itertools import product

from vcc_lightning.agents.base import Role
from vcc_lightning.errors import InputError, require_at_most, require_positive

_MOST_AGENTS = 100


@dataclass
class Population:
    """How many teachers and learners there are, and who may meet. Each step trains one pair, drawn at random.

    Args:
        teachers: The number of teachers.
        learners: The number of learners.
        pairs: Each teacher and learner that may meet, counted from 0, as in [[0, 1], [1, 0]]. By default all may.
        replace_every: After each so many steps, the oldest agent starts afresh. Teachers and learners take turns.

    Examples:
        >>> population = vcc.Population(teachers=2, learners=3)
        >>> model = vcc.CommunicationModule(4, population=population, hypothesis_shape=[2])
        >>> model.pair(1, 2).encode([[0.0, 1.0]]).shape
        torch.Size([1])
    """

    teachers: int = 1
    learners: int = 1
    pairs: list[tuple[int, int]] | None = None
    replace_every: int | None = None

    def __post_init__(self) -> None:
        for name in ("teachers", "learners"):
            require_positive(f"model.population.{name}", getattr(self, name))
            require_at_most(f"model.population.{name}", getattr(self, name), _MOST_AGENTS)
        if self.replace_every is not None:
            require_positive("model.population.replace_every", self.replace_every)
        for pair in self.meetings:
            self.require_pair(pair, "model.population.pairs has")
        for role, number in self.agents:
            if all(pair[role == "learner"] != number for pair in self.meetings):
                raise InputError(f"{role} {number} is in none of model.population.pairs, so it would never learn")

    @property
    def all_pairs(self) -> list[tuple[int, int]]:
        return list(product(range(self.teachers), range(self.learners)))

    @property
    def meetings(self) -> list[tuple[int, int]]:
        """The pairs that may meet."""
        return self.all_pairs if self.pairs is None else list(dict.fromkeys(map(tuple, self.pairs)))  # type: ignore[arg-type]

    @property
    def agents(self) -> list[tuple[Role, int]]:
        """Each agent's role and number, from the oldest on."""
        counts: dict[Role, int] = {"teacher": self.teachers, "learner": self.learners}
        return [(role, number) for number in range(max(counts.values())) for role in counts if number < counts[role]]

    def newcomer(self, step: int) -> tuple[Role, int] | None:
        """The agent that starts afresh before the `step` of that number, if there is one."""
        if not (step and self.replace_every) or step % self.replace_every:
            return None
        return self.agents[(step // self.replace_every - 1) % len(self.agents)]

    def require_pair(self, pair: tuple[int, ...], place: str) -> None:
        if len(pair) != 2 or pair[0] not in range(self.teachers) or pair[1] not in range(self.learners):
            raise InputError(
                f"{place} {list(pair)}, but teachers run from 0 to {self.teachers - 1}, and learners from 0 to "
                f"{self.learners - 1}"
            )
