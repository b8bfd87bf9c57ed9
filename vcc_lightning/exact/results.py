"""What `solve`, `rsa`, `teach` and `best_teacher` return."""

from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, field, fields
from typing import Any, TypeAlias

import numpy as np
import pandas as pd
import torch
from numpy.typing import ArrayLike
from scipy.sparse import sparray, spmatrix
from torch import Tensor

from vcc_lightning.errors import format_labels

Matrix: TypeAlias = np.ndarray | pd.DataFrame | Tensor | pd.Series | sparray | spmatrix
# What a function takes for a table or a vector of numbers. A Series or a mapping gives them by label.
Weights: TypeAlias = ArrayLike | Matrix | Mapping[Any, Any]
Scalar: TypeAlias = float | np.ndarray | Tensor


@dataclass(frozen=True, repr=False)
class Bottleneck:
    """Why no plan has both marginals: some hypotheses hold more prior than all the data that describe them.

    Attributes:
        hypotheses: The labels of those hypotheses, with the worst case first.
        data: The labels of the data that describe them.
        underused_data: The labels of the data that the teacher then uses less than μ says.
        hypothesis_mass: The prior of `hypotheses`.
        data_mass: The prior of `data`.
    """

    hypotheses: tuple[Hashable, ...]
    data: tuple[Hashable, ...]
    underused_data: tuple[Hashable, ...]
    hypothesis_mass: float
    data_mass: float

    def __str__(self) -> str:
        # Enough digits to tell the two apart.
        digits = next(
            (count for count in range(3, 16) if f"{self.hypothesis_mass:.{count}g}" != f"{self.data_mass:.{count}g}"),
            16,
        )
        return (
            f"{name_labels(self.hypotheses, 'hypothesis')} (prior {self.hypothesis_mass:.{digits}g}) "
            f"can be taught only with {name_labels(self.data, 'datum')} (prior {self.data_mass:.{digits}g}), "
            f"which leaves {name_labels(self.underused_data, 'datum')} underused"
        )

    def __repr__(self) -> str:
        return f"<Bottleneck: {self}>"


def name_labels(labels: Sequence[Hashable], kind: str) -> str:
    """Data or hypotheses for a message, as in `the data 'hat', 'glasses'`."""
    plural = {"datum": "data", "hypothesis": "hypotheses"}[kind]
    return f"the {kind if len(labels) == 1 else plural} {format_labels(labels)}"


@dataclass(frozen=True)
class Lazy:
    """A field that is worked out when it is first read."""

    make: Callable[[], Any]

    @staticmethod
    def in_this_mode(make: Callable[[], Any]) -> "Lazy":
        """A field that has a gradient, or has none, as if it were worked out now."""
        mode = torch.enable_grad if torch.is_grad_enabled() else torch.no_grad
        return Lazy(mode()(make))


@dataclass(frozen=True, eq=False)
class _LazyFields:
    """A result whose fields may be Lazy."""

    def __getattribute__(self, name: str) -> Any:
        value = object.__getattribute__(self, name)
        if name == "__dict__":
            # Whatever takes all fields at once, as `vars` does, gets their values.
            for part in fields(self):
                getattr(self, part.name, None)
        elif isinstance(value, Lazy):
            object.__setattr__(self, name, value := value.make())
        return value

    def __getstate__(self) -> dict[str, Any]:
        return vars(self)


@dataclass(frozen=True, eq=False)
class TeacherResult(_LazyFields):
    """The result of `best_teacher`. Metrics are in nats, and have the shape of the batch.

    Results are frozen. Unless they are tensors, some fields are computed when they are first read.

    Attributes:
        teacher: q(d|h), [..., K, N]. Each column sums to 1.
        teacher_plan: P_T = q(d|h) ν(h), [..., K, N].
        loss: distortion + ε rate + δ marginal_kl.
        distortion: The expected cost under P_T.
        rate: KL(P_T | μ⊗ν).
        mutual_information: rate - marginal_kl.
        marginal_kl: KL(f_T | μ).
        converged: Whether the residual is at most 1e-10.
        residual: The error that is left in the optimality equations.
    """

    teacher: Matrix = field(repr=False)
    teacher_plan: Matrix = field(repr=False)
    loss: Scalar
    distortion: Scalar
    rate: Scalar
    mutual_information: Scalar
    marginal_kl: Scalar
    converged: bool | np.ndarray | Tensor
    residual: Scalar


@dataclass(frozen=True, eq=False)
class Solution(TeacherResult):
    """The result of `solve`. It has all the fields of `TeacherResult`, and these.

    Attributes:
        learner: p(h|d), [..., K, N]. Each row sums to 1.
        learner_plan: P_L = p(h|d) μ(d), [..., K, N].
        cc: loss - H(ν).
        plan_gap: The ℓ1 distance between the two plans.
        success: The chance that the learner recovers the hypothesis.
        rounds: The number of rounds taken. A limit at ε ≥ 1 is solved directly, and then it counts the solver's steps.
        bottleneck: Why no plan has both marginals, or None. A batch has an array of these.
    """

    learner: Matrix = field(repr=False)
    learner_plan: Matrix = field(repr=False)
    cc: Scalar
    plan_gap: Scalar
    success: Scalar
    rounds: int | np.ndarray | Tensor
    bottleneck: Bottleneck | np.ndarray | None


@dataclass(frozen=True, eq=False)
class SpeechActs(_LazyFields):
    """The result of `rsa`.

    Attributes:
        teacher: The speaker q(d|h), [..., K, N], or with observations q(d|o), [..., K, O]. Each column sums to 1.
        learner: The listener p(h|d), [..., K, N]. Each row sums to 1.
        teacher_plan: P_T = q(d|h) ν(h), [..., K, N].
        learner_plan: P_L = p(h|d) μ(d), [..., K, N].
        success: The chance that the listener recovers the meaning.
        converged: Whether the residual is at most 1e-10.
        residual: The error of the worst speaker step. It is 0 at δ = 0.
        log_teacher: The log of `teacher`, which keeps its value and its gradient where `teacher` underflows to 0.
        log_learner: The same for `learner`.
        observation_posterior: With observations, the listener's p(o|d), [..., K, O].
    """

    teacher: Matrix
    learner: Matrix
    teacher_plan: Matrix = field(repr=False)
    learner_plan: Matrix = field(repr=False)
    success: Scalar
    converged: bool | np.ndarray | Tensor
    residual: Scalar
    log_teacher: Matrix = field(repr=False)
    log_learner: Matrix = field(repr=False)
    observation_posterior: Matrix | None = field(default=None, repr=False, kw_only=True)


@dataclass(frozen=True, eq=False)
class ContextSpeechActs(SpeechActs):
    """The result of `rsa` over contexts. It has the fields of `SpeechActs`, with the context summed out, and these.

    Attributes:
        context_posterior: p(z|d), [..., K, Z], with the contexts in the order of the lexicons.
        teachers: The speaker of each context, [..., K, N], by the context's name.
        joint_posterior: p(h,z|d), [..., K, N], by the name of the context z. These sum to `learner`.
    """

    context_posterior: Matrix
    teachers: dict[Hashable, Matrix] = field(repr=False)
    joint_posterior: dict[Hashable, Matrix] = field(repr=False)


@dataclass(frozen=True, eq=False)
class Teaching:
    """The result of `teach`, for E episodes of R rounds. Data and hypotheses are in the lexicon's order.

    Attributes:
        beliefs: The learner's belief before the first round and after each one, [E, R + 1, N].
        log_beliefs: Their logs, which keep the beliefs that underflow to 0.
        mean_belief: The belief in the target, averaged over the episodes, [R + 1].
        shown: The position of the datum of each round, [E, R].
        rate: The limit of the target's log odds over the number of rounds. It is inf if every rival is ruled out.
        converged: Whether each round's scaling has a residual of at most 1e-10.
    """

    beliefs: np.ndarray | Tensor = field(repr=False)
    log_beliefs: np.ndarray | Tensor = field(repr=False)
    mean_belief: np.ndarray | Tensor
    shown: np.ndarray | Tensor = field(repr=False)
    rate: float | Tensor
    converged: bool
