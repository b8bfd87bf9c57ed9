"""What the solver returns. Tables are [..., K, N], and each number has the batch's shape."""

from collections.abc import Callable
from dataclasses import dataclass, field, fields
from typing import Any

from vcc_lightning.errors import listed


@dataclass(frozen=True, repr=False)
class Bottleneck:
    """Why no plan has both marginals: `hypotheses` hold more prior than all the `data` that describe them.

    Each tuple holds labels, with the worst case first.
    """

    hypotheses: tuple[Any, ...]
    data: tuple[Any, ...]
    underused_data: tuple[Any, ...]
    hypothesis_mass: float
    data_mass: float

    def __str__(self) -> str:
        # Enough digits to tell the two apart.
        digits = next(
            (count for count in range(3, 16) if f"{self.hypothesis_mass:.{count}g}" != f"{self.data_mass:.{count}g}"),
            16,
        )
        return (
            f"{named(self.hypotheses, 'hypothesis')} (prior {self.hypothesis_mass:.{digits}g}) can be taught only with "
            f"{named(self.data, 'datum')} (prior {self.data_mass:.{digits}g}), which leaves "
            f"{named(self.underused_data, 'datum')} underused"
        )

    def __repr__(self) -> str:
        return f"<Bottleneck: {self}>"


def named(labels: Any, kind: str) -> str:
    """As in: the data 'hat', 'glasses'."""
    plural = {"datum": "data", "hypothesis": "hypotheses"}[kind]
    return f"the {kind if len(labels) == 1 else plural} {listed(labels)}"


@dataclass(frozen=True)
class Deferred:
    """A field that is worked out when it is first read."""

    make: Callable[[], Any]


@dataclass(frozen=True, eq=False)
class TeacherResult:
    """The best teacher for given costs. `residual` is the error left in its optimality equation."""

    teacher: Any = field(repr=False)  # q(d|h): columns sum to 1
    teacher_plan: Any = field(repr=False)
    loss: Any
    distortion: Any
    rate: Any
    mutual_information: Any
    marginal_kl: Any
    converged: Any
    residual: Any

    def __getattribute__(self, name: str) -> Any:
        value = object.__getattribute__(self, name)
        if name == "__dict__":
            # Whatever takes all fields at once, as `vars` does, gets their values.
            for part in fields(self):
                getattr(self, part.name, None)
        elif isinstance(value, Deferred):
            object.__setattr__(self, name, value := value.make())
        return value

    def __getstate__(self) -> dict[str, Any]:
        return vars(self)


@dataclass(frozen=True, eq=False)
class Solution(TeacherResult):
    """A teacher and a learner, with their metrics in nats and the evidence that they are at the limit."""

    learner: Any = field(repr=False)  # p(h|d): rows sum to 1
    learner_plan: Any = field(repr=False)
    cc: Any
    plan_gap: Any
    success: Any
    rounds: Any
    bottleneck: Any  # a Bottleneck or None, or for a batch an array of them


@dataclass(frozen=True, eq=False)
class SpeechActs:
    """The speaker and the listener at one depth. `residual` is that of the worst speaker step, and 0 at δ = 0."""

    teacher: Any
    learner: Any
    teacher_plan: Any = field(repr=False)
    learner_plan: Any = field(repr=False)
    success: Any
    converged: Any
    residual: Any
