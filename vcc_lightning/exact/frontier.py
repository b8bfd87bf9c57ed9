"""`frontier`: the most accurate languages for their complexity, and real languages beside them."""

import math
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import torch
from numpy.typing import ArrayLike
from torch import Tensor

from vcc_lightning._utils.terminal import log_progress
from vcc_lightning.errors import InputError, ResultWarning, format_labels, require_at_most
from vcc_lightning.exact.bottleneck import BottleneckProblem, Code, mutual_information
from vcc_lightning.exact.conversion import WEIGHT, LabelledMatrix, as_matrix, as_prior, as_setting, as_whole_number
from vcc_lightning.exact.results import Matrix, Weights

MOST_OBSERVATIONS, _MOST_BELIEFS, _MOST_EPSILONS, _MOST_PERMUTATIONS = 5_000, 25_000_000, 10_000, 100_000
# In nats: the curve's own accuracy.
_BEYOND = 1e-4
_SAME_NATS = 1e-10
# A language's ε is bracketed this closely, relative to ε itself, and so is its gNID.
_EPSILON_SHARE, _GNID_STEP, _MOST_BISECTIONS = 4e-3, 2e-3, 14
_CONTROL_COLUMNS = ["permuted_inefficiency", "permuted_gnid", "p_value"]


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
    _curve: "_Curve" = field(repr=False)
    _beliefs: LabelledMatrix = field(repr=False)

    def compare(self, languages: Mapping[Any, Weights], *, permutations: int = 0, seed: int = 0) -> pd.DataFrame:
        """Place `languages` against the whole frontier, whatever its `epsilons` are.

        Args:
            languages: By name, counts or weights with data in rows and observations in columns. A DataFrame's columns
                are matched by label. A language that never names some observation is left out, with a warning.
            permutations: The number of copies of each language, with the observations permuted, to set it against.
            seed: Fixes those permutations.

        Returns:
            A row for each language, with its `complexity` and `accuracy`; the `epsilon` at which its loss above the
                frontier's, divided by ε, is least; that loss above the frontier's as its `inefficiency`, in nats; and
                its `gnid` to the frontier's teacher there. With `permutations`, the copies' means are
                `permuted_inefficiency` and `permuted_gnid`, and `p_value` is the share, among the copies and the
                language itself, that are at least as efficient.
        """
        if not isinstance(languages, Mapping) or not languages:
            raise InputError("languages must be a mapping with a table for each name, as in {'english': counts}")
        require_at_most("permutations", as_whole_number("permutations", permutations), _MOST_PERMUTATIONS)
        rows, notes, is_possible = {}, [], self._curve.problem.prior > 0
        generator = np.random.default_rng(as_whole_number("seed", seed))
        orders = [torch.from_numpy(generator.permutation(int(is_possible.sum()))) for _ in range(permutations)]
        with log_progress("placing the languages", delay=5):
            for name, table in languages.items():
                counts = self._counts(f"languages[{name!r}]", table)
                if unnamed := ((counts.amax(0) == 0) & is_possible).nonzero()[:, 0].tolist():
                    labels = format_labels([self._beliefs.data[at] for at in unnamed])
                    notes.append(f"left out the language {name!r}, which never names the observation {labels}")
                else:
                    rows[name] = self._row(_normalised(counts, 0), orders)
        if beyond := [name for name, row in rows.items() if row[3] < -_BEYOND]:
            notes.append(
                f"the language {format_labels(beyond)} lies beyond the curve, so the curve is a local minimum there"
            )
        for note in notes:
            warnings.warn(note, ResultWarning, stacklevel=2)
        index, columns = pd.Index(list(rows), name="language", tupleize_cols=False), list(_Placement._fields)
        return pd.DataFrame(list(rows.values()), index, columns + _CONTROL_COLUMNS * bool(permutations), float)

    def _row(self, teacher: Tensor, orders: list[Tensor]) -> tuple[float, ...]:
        """The table's row for a language q(d|o) [K, O]. Each of `orders` permutes the possible observations."""
        own, possible = self._curve.place(teacher), self._curve.problem.prior.nonzero()[:, 0]
        if not orders:
            return own
        copies = [self._curve.place(teacher.index_copy(1, possible, teacher[:, possible[order]])) for order in orders]
        inefficiencies, distances = np.array([(copy.inefficiency, copy.gnid) for copy in copies]).T
        as_efficient = (inefficiencies <= own.inefficiency + _SAME_NATS).sum()
        return *own, inefficiencies.mean(), distances.mean(), (1 + as_efficient) / (1 + len(orders))

    def _counts(self, name: str, given: Any) -> Tensor:
        """A language's counts [K, O], in the order of the beliefs' observations."""
        table, observations = as_matrix(name, given, WEIGHT), self._beliefs.data
        counts = table.values.detach().cpu().double()
        if counts.ndim == 2 and table.axes and (places := self._places(name, table.axes[1])) is not None:
            # Scaled first, since a repeated label's weights add up.
            counts = counts / 2 ** math.ceil(math.log2(len(places)))
            return counts.new_zeros(len(counts), len(observations)).index_add_(1, torch.from_numpy(places), counts)
        if counts.shape[1:] != (len(observations),):
            raise InputError(
                f"{name} needs {len(observations):,} columns, one for each observation; got {list(counts.shape)}"
            )
        return counts

    def _places(self, name: str, labels: pd.Index) -> np.ndarray | None:
        """Where each of a language's `labels` stands among the observations. None if the columns are in order."""
        if self._beliefs.axes:
            places = self._beliefs.axes[0].get_indexer(labels)
        else:
            numbers = pd.Index(pd.to_numeric(labels, errors="coerce"))
            places = pd.RangeIndex(len(self._beliefs.data)).get_indexer(numbers)
            if len(numbers) == len(self._beliefs.data) and (np.diff(numbers) > 0).all():
                return None
        if unknown := labels[places < 0].tolist():
            advice = "" if self._beliefs.axes else ". To use other labels, give the beliefs as a DataFrame"
            raise InputError(
                f"{name} has the unknown observation {format_labels(unknown)}; "
                f"the labels are {format_labels(self._beliefs.data)}{advice}"
            )
        return places


class _Placement(NamedTuple):
    complexity: float
    accuracy: float
    epsilon: float
    inefficiency: float
    gnid: float


class _Curve:
    """The codes along the whole path, and those that have been solved between them."""

    def __init__(self, problem: BottleneckProblem) -> None:
        self.problem, self.path, self._between = problem, problem.path(), dict[float, Code]()

    def place(self, teacher: Tensor) -> _Placement:
        """Fit the language `teacher` [K, O] the ε of least ΔF_β, which is its loss above the frontier's over ε.

        ΔF_β is convex in β = 1/ε, and least where the frontier has the language's accuracy. Bisection finds that ε.
        """
        complexity, accuracy = self.problem.measure(teacher)

        def excess(epsilon: float, *codes: Code) -> float:
            return epsilon * complexity - accuracy - min(code.loss_at(epsilon) for code in codes)

        def distance(code: Code) -> float:
            return _gnid(teacher, code.teacher, self.problem.prior)

        best = 1 + int(np.argmin([excess(code.epsilon, code) / code.epsilon for code in self.path[1:]]))
        is_below = self.path[best].accuracy >= accuracy - _SAME_NATS and best + 1 < len(self.path)
        low, high = self.path[best - 1 + is_below], self.path[best + is_below]
        for _ in range(_MOST_BISECTIONS):
            is_narrow = high.epsilon - low.epsilon < _EPSILON_SHARE * high.epsilon
            if is_narrow and abs(distance(low) - distance(high)) < _GNID_STEP:
                break
            middle = self._halfway(low, high)
            low, high = (middle, high) if middle.accuracy >= accuracy + _SAME_NATS else (low, middle)
        # Between two codes, the frontier changes from one to the other where their losses meet.
        meeting = (low.accuracy - high.accuracy) / max(low.complexity - high.complexity, _SAME_NATS)
        options = [own for own in (low.epsilon, high.epsilon, min(max(meeting, low.epsilon), high.epsilon)) if own > 0]
        epsilon = min(options, key=lambda own: round(excess(own, low, high) / own / _SAME_NATS))
        inefficiency = excess(epsilon, low, high)
        # Several teachers may be optimal there, and the language itself may be one of them.
        gnid = 0.0 if abs(inefficiency) < _SAME_NATS * epsilon else min(distance(low), distance(high))
        return _Placement(complexity, accuracy, epsilon, inefficiency, gnid)

    def _halfway(self, low: Code, high: Code) -> Code:
        """The code halfway between two others. All languages bisect the same intervals, and so share the work."""
        if (epsilon := (low.epsilon + high.epsilon) / 2) not in self._between:
            self._between[epsilon] = self.problem.at(epsilon, [low, high])
        return self._between[epsilon]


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
    if empty := [table.data[at] for at in (values.amax(1) == 0).nonzero()[:, 0].tolist()]:
        raise InputError(f"the belief of the observation {format_labels(empty)} is all zeros")
    if observation_prior is None and _is_joint(values):
        warnings.warn(
            "the beliefs look like joint counts, whose rows' sums differ, but every observation is taken as equally "
            "likely: to weigh them by those sums, give the sums as observation_prior (--observation_prior)",
            ResultWarning,
            stacklevel=2,
        )
    problem = BottleneckProblem(_normalised(values, 1), _normalised(prior, 0))
    with log_progress("tracing the frontier", delay=5):
        path = (curve := _Curve(problem)).path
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
        curve,
        table,
    )


def _normalised(weights: Tensor, dim: int) -> Tensor:
    """`weights` scaled to sum to 1 along `dim`, or left at 0. Their plain sum could overflow."""
    largest = weights.amax(dim, keepdim=True)
    scaled = weights / largest.where(largest > 0, 1)
    return scaled / scaled.sum(dim, keepdim=True).clamp_min(1)


def _is_joint(values: Tensor) -> bool:
    """Whether `values` [O, N] are counts, or shares of one total, whose rows have clearly different sums."""
    sums = values.sum(1)
    is_shares = any(math.isclose(sums.sum(), total, rel_tol=0.02) for total in (1, 100))
    return bool(sums.max() > 1.1 * sums.min() and (is_shares or not (values % 1).any()))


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
