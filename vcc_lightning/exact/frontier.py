"""`frontier`: the most accurate languages for their complexity, and real languages beside them."""

import warnings
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pandas as pd
import torch
from numpy.typing import ArrayLike
from torch import Tensor

from vcc_lightning._utils.terminal import log_progress
from vcc_lightning.errors import InputError, ResultWarning, format_labels, require_at_most
from vcc_lightning.exact.bottleneck import BottleneckProblem, Code, mutual_information
from vcc_lightning.exact.conversion import WEIGHT, LabelledMatrix, as_matrix, as_prior, as_setting
from vcc_lightning.exact.results import Matrix, Weights

MOST_OBSERVATIONS, _MOST_BELIEFS, _MOST_EPSILONS = 5_000, 25_000_000, 10_000
# In nats: the curve's own accuracy.
_BEYOND = 1e-4
_COLUMNS = ["complexity", "accuracy", "epsilon", "inefficiency", "gnid"]


@dataclass(frozen=True, eq=False)
class Frontier:
    """The result of `frontier`. Each array is [E], in nats and in the order of `epsilons`.

    Attributes:
        epsilons: The values of ε, which is 1/β of the information bottleneck.
        complexity: I(o;d), what a datum tells about the observation.
        accuracy: I(h;d), what a datum tells about the hypothesis.
        loss: H(h) - accuracy + ε · complexity.
        teachers: For each ε, q(d|o) [K, O] over the K distinct data in use, with the most used first.
        converged: Whether each loss had stopped falling. Each is still only a local minimum.
        residual: The nats that the last three rounds gained.
    """

    epsilons: np.ndarray | Tensor
    complexity: np.ndarray | Tensor
    accuracy: np.ndarray | Tensor
    loss: np.ndarray | Tensor
    teachers: Sequence[Matrix] = field(repr=False)
    converged: np.ndarray | Tensor = field(repr=False)
    residual: np.ndarray | Tensor = field(repr=False)
    _problem: BottleneckProblem = field(repr=False)
    _codes: list[Code] = field(repr=False)
    _beliefs: LabelledMatrix = field(repr=False)

    def compare(self, languages: Mapping[Any, Weights]) -> pd.DataFrame:
        """Place `languages` against the frontier, at its own `epsilons`.

        Args:
            languages: By name, counts or weights with data in rows and observations in columns. A DataFrame's columns
                are matched by label. A language that never names some observation is left out, with a warning.

        Returns:
            A row for each language: its `complexity` and `accuracy`; the `epsilon` at which its loss is least above the
                frontier's, and that `inefficiency` in nats; and its `gnid` to the frontier's teacher there.
        """
        if not isinstance(languages, Mapping) or not languages:
            raise InputError("languages must be a mapping with a table for each name, as in {'english': counts}")
        rows, notes, problem = {}, [], self._problem
        for name, table in languages.items():
            counts = self._counts(f"languages[{name!r}]", table)
            if unnamed := ((counts.sum(0) == 0) & (problem.prior > 0)).nonzero()[:, 0].tolist():
                labels = format_labels([self._beliefs.data[at] for at in unnamed])
                notes.append(f"left out the language {name!r}, which never names the observation {labels}")
                continue
            teacher = counts / counts.sum(0).clamp_min(1e-300)
            complexity, accuracy = problem.measure(teacher)
            excess = [code.epsilon * complexity - accuracy - code.loss_at(code.epsilon) for code in self._codes]
            nearest = self._codes[int(np.argmin(excess))]
            rows[name] = (
                complexity,
                accuracy,
                nearest.epsilon,
                min(excess),
                _gnid(teacher, nearest.teacher, problem.prior),
            )
        if beyond := [name for name, row in rows.items() if row[3] < -_BEYOND]:
            notes.append(
                f"the language {format_labels(beyond)} lies beyond the curve, so the curve is a local minimum there"
            )
        for note in notes:
            warnings.warn(note, ResultWarning, stacklevel=2)
        return pd.DataFrame(
            list(rows.values()), pd.Index(list(rows), name="language", tupleize_cols=False), _COLUMNS, float
        )

    def _counts(self, name: str, given: Any) -> Tensor:
        """A language's counts [K, O], in the order of the beliefs' observations."""
        table, observations = as_matrix(name, given, WEIGHT), self._beliefs.data
        counts = table.values.detach().cpu().double()
        if counts.ndim == 2 and table.axes and self._beliefs.axes:
            places = self._beliefs.axes[0].get_indexer(table.axes[1])
            if unknown := table.axes[1][places < 0].tolist():
                raise InputError(
                    f"{name} has the unknown observation {format_labels(unknown)}; "
                    f"the labels are {format_labels(observations)}"
                )
            return counts.new_zeros(len(counts), len(observations)).index_add_(1, torch.from_numpy(places), counts)
        if counts.shape[1:] != (len(observations),):
            raise InputError(
                f"{name} needs {len(observations):,} columns, one for each observation; got {list(counts.shape)}"
            )
        return counts


class _Teachers(Sequence):
    """The codes' teachers, each made dense when it is read. All at once could take gigabytes."""

    def __init__(self, codes: list[Code], beliefs: LabelledMatrix) -> None:
        self._codes, self._beliefs = codes, beliefs

    def __len__(self) -> int:
        return len(self._codes)

    def __getitem__(self, index: Any) -> Any:
        if isinstance(index, slice):
            return _Teachers(self._codes[index], self._beliefs)
        teacher, axes = _as_given(self._codes[index].teacher.clone(), self._beliefs), self._beliefs.axes
        return teacher if axes is None else pd.DataFrame(teacher, columns=axes[0])


def frontier(
    beliefs: Weights, *, observation_prior: Weights | None = None, epsilons: ArrayLike | None = None
) -> Frontier:
    """Minimise H(h) - I(h;d) + ε I(o;d) over teachers q(d|o) who see only an observation o: the information bottleneck.

    Args:
        beliefs: b(h|o) [O, N], with at most 5,000 observations in rows. Each row is normalised.
        observation_prior: Weights [O]. Uniform by default. A Series or a dict is matched by label.
        epsilons: The values of ε, each 0 or more. By default, enough to resolve the whole curve. The answer at one ε
            does not depend on the others.

    Returns:
        The curve, its teachers, and `compare` for real languages.

    Examples:
        A fair bit that is seen with an error of 0.1 is worth telling below ε = (1 - 2 · 0.1)² = 0.64.

        >>> curve = vcc.frontier([[0.9, 0.1], [0.1, 0.9]], epsilons=[0.1, 0.7])
        >>> curve.accuracy.round(3).tolist(), [len(teacher) for teacher in curve.teachers]
        ([0.368, 0.0], [2, 1])
    """
    for size in getattr(beliefs, "shape", ())[:1]:
        require_at_most("the number of observations", size, MOST_OBSERVATIONS)
    table = as_matrix("beliefs", beliefs, WEIGHT)
    values = table.values.detach().cpu().double()
    prior = as_prior("observation_prior", observation_prior, table.data, "observation").detach().cpu().double()
    wanted = None if epsilons is None else as_setting("epsilons", epsilons, WEIGHT).detach().flatten().tolist()
    if values.ndim > 2 or prior.ndim > 1:
        raise InputError("frontier takes one table of beliefs and one observation_prior, and no batch")
    require_at_most("the number of observations", len(values), MOST_OBSERVATIONS)
    require_at_most("the number of entries in beliefs", values.numel(), _MOST_BELIEFS)
    require_at_most("the number of epsilons", len(wanted or ()), _MOST_EPSILONS)
    if empty := [table.data[at] for at in (values.sum(1) == 0).nonzero()[:, 0].tolist()]:
        raise InputError(f"the belief of the observation {format_labels(empty)} is all zeros")
    problem = BottleneckProblem(values / values.sum(1, keepdim=True), prior / prior.sum())
    with log_progress("tracing the frontier", delay=5):
        path = problem.path()
        codes = path if wanted is None else [problem.at(epsilon, path) for epsilon in wanted]
    if unconverged := [code.epsilon for code in codes if not code.converged]:
        warnings.warn(
            f"the frontier did not converge at epsilon = {format_labels(unconverged)}", ResultWarning, stacklevel=2
        )

    def column(values: list[Any], dtype: torch.dtype = torch.float64) -> Any:
        return _as_given(torch.tensor(values, dtype=dtype, device="cpu"), table)

    return Frontier(
        column([code.epsilon for code in codes]),
        column([code.complexity for code in codes]),
        column([code.accuracy for code in codes]),
        column([problem.entropy + code.loss_at(code.epsilon) for code in codes]),
        _Teachers(codes, table),
        column([code.converged for code in codes], torch.bool),
        column([code.residual for code in codes]),
        problem,
        codes,
        table,
    )


def _as_given(values: Tensor, beliefs: LabelledMatrix) -> Any:
    """`values` as a tensor like that of `beliefs`, or as an array."""
    if beliefs.device is None:
        return values.numpy()
    is_cast = values.is_floating_point() and beliefs.values.is_floating_point()
    return values.to(beliefs.values if is_cast else beliefs.device)


def _gnid(one: Tensor, other: Tensor, prior: Tensor) -> float:
    """The generalised normalised information distance of Zaslavsky and colleagues (2018) between two teachers."""
    shared, *own = (mutual_information((a * prior) @ b.T) for a, b in ((one, other), (one, one), (other, other)))
    return 1 - shared / max(own) if max(own) > 1e-12 else 0.0
