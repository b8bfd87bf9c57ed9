"""Converting users' arguments to checked tensors, and results back to the kind of object that the user gave."""

import math
import warnings
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from numbers import Integral
from typing import Any

import numpy as np
import pandas as pd
import scipy.sparse
import torch
from torch import Tensor

from vcc_lightning._utils.float64 import float64_device, has_float64
from vcc_lightning._utils.resources import require_memory
from vcc_lightning.errors import InputError, ResultWarning, format_labels, require_at_most, require_distinct
from vcc_lightning.exact.layout import Layout
from vcc_lightning.exact.results import Lazy
from vcc_lightning.exact.sparse import Pattern, from_scipy, from_series, from_tensor, is_long_series, series_pattern
from vcc_lightning.tables.cells import MOST_LEXICON_CELLS, require_lexicon_fits


@dataclass(frozen=True)
class Rule:
    """The values that an argument may have, and the words for them in an error."""

    allows: Callable[[Any], Any]  # an interval, so the extremes decide
    wording: str


_BATCH_MARK = "vcc_batch"
_ALWAYS_FITS, _MOST_ENTRIES = 10**6, 10**9
WEIGHT = Rule(lambda values: (values >= 0) & (values < torch.inf), "a finite number, 0 or more")
UP_TO_INFINITY = Rule(lambda values: values >= 0, "a number from 0 to inf")
FINITE = Rule(lambda values: abs(values) < torch.inf, "a finite number")
LOG_WEIGHT = Rule(lambda values: values < torch.inf, "a number or -inf")
COST = Rule(lambda values: values > -torch.inf, "a number or +inf")


@dataclass(frozen=True)
class LabelledMatrix:
    """A checked lexicon or cost matrix."""

    values: Tensor  # [..., K, N], or with a pattern [..., 1, E]
    data: Sequence[Any]  # labels, which are positions unless a DataFrame gave them
    hypotheses: Sequence[Any]
    extremes: tuple[float, float]
    axes: tuple[pd.Index, pd.Index] | None  # of a DataFrame
    device: torch.device | None  # of a tensor
    pattern: Pattern | None = None
    logs: Tensor | None = None  # of a lexicon that was given as logs. `values` then only marks the finite ones

    def from_logs(self) -> "LabelledMatrix":
        """The lexicon whose logs are this matrix."""
        logs, (lowest, highest) = self.values, (float(own > -math.inf) for own in self.extremes)
        dtype = logs.dtype if logs.is_floating_point() else torch.float64
        support = logs.new_ones((), dtype=dtype).expand_as(logs) if lowest else (logs > -torch.inf).to(dtype)
        return replace(self, values=support, extremes=(lowest, highest), logs=logs)


def as_matrix(name: str, given: Any, rule: Rule) -> LabelledMatrix:
    """Check the argument `name`: an array, a tensor or a DataFrame [..., K, N] whose entries follow `rule`."""
    given, axes = _without_labels(name, given)
    labels = None if axes is None else (axes[0].tolist(), axes[1].tolist())
    if hasattr(given, "toarray"):
        require_lexicon_fits(name, *given.shape)
        given = given.toarray()
    values = _tensor(name, given, labels)
    if values.ndim < 2 or not values.numel():
        raise InputError(f"{name} needs data in rows and hypotheses in columns; its shape is {tuple(values.shape)}")
    extremes = _require(name, values, rule, labels)
    data, hypotheses = labels or map(range, values.shape[-2:])
    return LabelledMatrix(values, data, hypotheses, extremes, axes, given.device if isinstance(given, Tensor) else None)


def is_mapping(given: Any) -> bool:
    """Whether `given` is a mapping by label. SciPy's dok_array is a dict too."""
    return isinstance(given, Mapping) and not scipy.sparse.issparse(given)


def require_whole_cost(cost: Any) -> None:
    """Refuse a sparse cost with absent entries. Sparse formats mean 0 by them, and a lexicon means a forbidden pair."""
    if scipy.sparse.issparse(cost):
        stored, size = cost.tocoo().nnz, math.prod(cost.shape)
    elif isinstance(cost, Tensor) and cost.layout != torch.strided:
        stored, size = cost.detach().to_sparse_coo().coalesce().values().numel(), cost.numel()
    else:
        return
    if stored < size:
        raise InputError(
            f"cost is sparse, and its {size - stored:,} absent entries could be free or forbidden: give a dense cost, "
            "with 0 or inf there"
        )


def as_lexicon(name: str, given: Any, sparse: bool | None) -> LabelledMatrix:
    """Check a lexicon. By default it is held sparse if it is a Series, or sparse and too large to be dense."""
    if sparse not in (None, True, False):
        raise InputError(f"sparse must be True, False or None; got {sparse!r}")
    is_tensor, axes = isinstance(given, Tensor) and given.layout != torch.strided and given.ndim > 1, None
    entries: Tensor | np.ndarray
    if is_tensor and (given.numel() > _MOST_ENTRIES if sparse is None else sparse):
        entries, pattern = from_tensor(given)
    elif scipy.sparse.issparse(given) and (math.prod(given.shape) > MOST_LEXICON_CELLS if sparse is None else sparse):
        entries, pattern = from_scipy(name, given)
    elif is_long_series(given):
        entries, pattern, axes = from_series(name, given)
    else:
        matrix = as_matrix(name, given, WEIGHT)
        return _as_sparse(name, matrix) if sparse else matrix
    labels = None if axes is None else (axes[0].tolist(), axes[1].tolist())
    values, layout = _tensor(name, entries).unsqueeze(-2), pattern.layout
    if not values.numel():
        raise InputError(f"{name} is all zeros")
    if bool((wrong := ~WEIGHT.allows(values.detach())).any()):
        *member, _, position = np.unravel_index(first_true(wrong), wrong.shape)
        entry = _subscript(name, [*member, *(line[position] for line in layout.lines)], labels)
        raise InputError(f"{entry} must be {WEIGHT.wording}; got {values[wrong][0].item():g}")
    data, hypotheses = labels or map(range, layout.shape)
    matrix = LabelledMatrix(
        values, data, hypotheses, (0.0, float(values.detach().max())), axes, given.device if is_tensor else None
    )
    if sparse is None or sparse:
        return replace(matrix, pattern=pattern)
    require_lexicon_fits(name, *layout.shape)
    return replace(matrix, values=layout.unpack(values[None])[0])


def _as_sparse(name: str, matrix: LabelledMatrix) -> LabelledMatrix:
    """A dense `matrix` on the pattern of its non-zero entries."""
    if matrix.device:
        entries, pattern = from_tensor(matrix.values)
    else:
        used = matrix.values.reshape(-1, *matrix.values.shape[-2:]).ne(0).any(0)
        pattern = from_scipy(name, scipy.sparse.csr_array(used.numpy()))[1]
        entries = matrix.values[..., used]
        if matrix.axes:
            pattern = series_pattern(pattern.layout, matrix.axes, ("datum", "hypothesis"))
    if not entries.numel():
        raise InputError(f"{name} is all zeros")
    return replace(matrix, values=entries.unsqueeze(-2), extremes=(0.0, matrix.extremes[1]), pattern=pattern)


def _without_labels(name: str, given: Any) -> tuple[Any, tuple[pd.Index, pd.Index] | None]:
    """The values of a DataFrame, of a batched result or of a list of DataFrames, with their rows and columns.

    A list is aligned by label to its first member. Anything else is returned as it is.
    """
    if isinstance(given, pd.DataFrame):
        batch, rows = _batch_of(given)
        for side in (rows, given.columns):
            require_distinct(name, side.tolist())
        values = given.to_numpy()
        return values.reshape(*batch, len(rows), -1) if batch else values, (rows, given.columns)
    first = given
    while isinstance(first, list | tuple) and first:
        first = first[0]
    if not isinstance(first, pd.DataFrame):
        return given, None
    members = [_without_labels(f"{name}[{position}]", member) for position, member in enumerate(given)]
    wanted, aligned = members[0][1], []
    for position, (values, axes) in enumerate(members):
        if axes is None or wanted is None:
            raise InputError(f"{name}[0] is a DataFrame, but {name}[{position}] is not")
        require_same_labels(f"{name}[0]", wanted, f"{name}[{position}]", axes)
        for side, (own, first_side) in enumerate(zip(axes, wanted, strict=True)):
            values = np.take(values, own.get_indexer(first_side), side - 2)
        aligned.append(values)
    return aligned, wanted


def require_same_labels(name: str, axes: Sequence[pd.Index], other_name: str, other_axes: Sequence[pd.Index]) -> None:
    """Refuse two tables whose rows or columns differ in more than their order."""
    for one, other in zip(axes, other_axes, strict=True):
        if unshared := [label for label in (*other, *one) if label not in one or label not in other]:
            raise InputError(f"only one of {name} and {other_name} has the label {format_labels(unshared)}")


def _batch_of(frame: pd.DataFrame) -> tuple[tuple[int, ...], pd.Index]:
    """The batch shape of a DataFrame in the form that `to_matrix` gives, and the rows of one member."""
    index = frame.index
    if isinstance(index, pd.MultiIndex) and not any(index.names[:-1]):
        *outer, rows = (index.unique(level) for level in range(index.nlevels))
        # Whole numbers throughout may be a user's own labels, unless the frame is marked as a result.
        is_result = frame.attrs.get(_BATCH_MARK) or not pd.api.types.is_integer_dtype(rows)
        if is_result and index.equals(pd.MultiIndex.from_product([*(range(len(level)) for level in outer), rows])):
            return tuple(map(len, outer)), rows
    return (), index


def _vector(name: str, given: Any, labels: Sequence[Any], of: str, default: float, rule: Rule = WEIGHT) -> Tensor:
    """Check a number for each of `labels`, [..., count]. A Series or a dict is matched by label."""
    if given is None:
        return torch.full((len(labels),), default, dtype=torch.float64, device="cpu")
    if isinstance(given, pd.Series | Mapping):
        given = matched_by_label(name, list(given.items()), labels, of)
    elif isinstance(given, pd.DataFrame) and set(given.columns) == set(labels):
        given = given[list(labels)]
    elif isinstance(given, list | tuple) and given and all(isinstance(own, pd.Series | Mapping) for own in given):
        given = [matched_by_label(f"{name}[{at}]", list(own.items()), labels, of) for at, own in enumerate(given)]
    values = _tensor(name, given)
    if values.shape[-1:] != (len(labels),):
        got = values.shape[-1] if values.ndim == 1 else f"the shape {tuple(values.shape)}"
        raise InputError(f"{name} needs {len(labels)} numbers, one for each {of}; got {got}")
    _require(name, values, rule, None if isinstance(labels, range) or values.ndim > 1 else (labels,))
    return values


def as_prior(name: str, given: Any, labels: Sequence[Any], of: str) -> Tensor:
    """Check weights [..., count] for `labels`. None gives ones. They are not normalised."""
    values = _vector(name, given, labels, of, 1.0)
    if given is not None and bool((empty := ~values.any(-1)).any()):
        raise InputError(f"{entry_name(name, empty)} is all zeros")
    return values


def as_costs(name: str, given: Any, labels: Sequence[Any], of: str) -> Tensor:
    """Check costs [..., count] for `labels`. None gives zeros."""
    return _vector(name, given, labels, of, 0.0, FINITE)


def as_setting(name: str, given: Any, rule: Rule) -> Tensor:
    """Check ε, δ or α, which may be a number or a batch of them."""
    if isinstance(given, float) and rule.allows(given):
        return torch.scalar_tensor(given, dtype=torch.float64, device="cpu")
    values = _tensor(name, given)
    _require(name, values, rule)
    return values


def as_whole_number(name: str, given: Any) -> int:
    if isinstance(given, bool) or not isinstance(given, Integral) or int(given) < 0:
        raise InputError(f"{name} must be a whole number, 0 or more; got {given!r}")
    return int(given)


def as_choice(name: str, given: Any, choices: Sequence[str]) -> str:
    if not isinstance(given, str) or given not in choices:
        raise InputError(f"{name} must be one of {format_labels(choices)}; got {given!r}")
    return str(given)


def first_true(mask: Tensor) -> int:
    """The flat position of the first entry that `mask` picks."""
    return int(mask.flatten().byte().argmax())


def entry_name(name: str, where: Tensor, labels: Sequence[Sequence[Any]] | None = None) -> str:
    """The name of the first entry that the mask `where` selects, as in `lexicon[0, 2]`."""
    return _subscript(name, np.unravel_index(first_true(where), where.shape), labels)


def _subscript(name: str, index: Sequence[Any], labels: Sequence[Sequence[Any]] | None) -> str:
    keys: list[Any] = [int(at) for at in index]
    if labels is not None:
        keys[-len(labels) :] = [side[at] for side, at in zip(labels, keys[-len(labels) :], strict=True)]
    return f"{name}[{', '.join(map(repr, keys))}]" if keys else name


def _require(
    name: str, values: Tensor, rule: Rule, labels: Sequence[Sequence[Any]] | None = None
) -> tuple[float, float]:
    """Refuse `values` that break `rule`. Returns the smallest and the largest."""
    if not values.numel():
        raise InputError(f"{name} is empty")
    lowest, highest = map(float, values.detach().aminmax())
    if not (rule.allows(lowest) and rule.allows(highest)):
        wrong = ~rule.allows(values.detach())
        raise InputError(f"{entry_name(name, wrong, labels)} must be {rule.wording}; got {values[wrong][0].item():g}")
    return lowest, highest


def matched_by_label(name: str, pairs: list[tuple[Any, Any]], labels: Sequence[Any], of: str) -> list[Any]:
    require_distinct(name, [label for label, _ in pairs])
    by_label, known = dict(pairs), set(labels)
    if unknown := [label for label in by_label if label not in known]:
        raise InputError(
            f"{name} has the unknown {of} {format_labels(unknown)}; the labels are {format_labels(labels)}"
        )
    if missing := [label for label in labels if label not in by_label]:
        raise InputError(f"{name} has no entry for the {of} {format_labels(missing)}")
    return [by_label[label] for label in labels]


def _tensor(name: str, given: Any, labels: Sequence[Sequence[Any]] | None = None) -> Tensor:
    """`given` as a tensor. It keeps its precision, which decides the result's, and may share the caller's memory."""
    if isinstance(given, Tensor):
        if given.is_complex():
            raise InputError(f"{name} holds complex numbers")
        require_room(given.numel(), name)
        return given.to_dense()
    require_unmasked(name, given)
    try:
        array = np.asarray(given)
    except (ValueError, TypeError, RuntimeError) as error:
        raise InputError(_raggedness(name, given) or f"{name} is not an array of numbers: {error}") from error
    require_room(array.size, name)
    if array.dtype.kind not in "biuf":
        array = _parsed(name, array, labels)
    array = np.asarray(array, np.float32 if array.dtype == np.float32 else np.float64, order="C")
    if array.flags.writeable:
        return torch.from_numpy(array)
    with warnings.catch_warnings():
        # Nothing writes to an argument.
        warnings.filterwarnings("ignore", "The given NumPy array is not writable")
        return torch.from_numpy(array)


def require_room(entries: int, name: str) -> None:
    if entries > _ALWAYS_FITS:
        require_at_most(f"the number of entries in {name}", entries, _MOST_ENTRIES)
        # The quickest path holds the input, the plan and one more float64 matrix.
        require_memory(3 * 8 * entries, name, "solve it in parts, or with sparse=True if it is mostly zeros")


def require_unmasked(name: str, given: Any) -> None:
    """Refuse a NumPy masked array, or a list of them, with masked entries. Conversion would drop the mask."""
    if isinstance(given, list | tuple) and given and not np.isscalar(given[0]):
        for position, member in enumerate(given):
            require_unmasked(f"{name}[{position}]", member)
    elif isinstance(given, np.ma.MaskedArray) and np.ma.is_masked(given):
        entry = entry_name(name, torch.from_numpy(np.ma.getmaskarray(given).copy()))
        raise InputError(f"{entry} is masked: say what it stands for, as in {name}.filled(0)")


def _parsed(name: str, array: np.ndarray, labels: Sequence[Sequence[Any]] | None) -> np.ndarray:
    numbers = np.empty(array.shape)
    for index, cell in np.ndenumerate(array.astype(object)):
        try:
            numbers[index] = float(cell)
        except (ValueError, TypeError):
            advice = ": move a column of labels to the index" if labels and isinstance(cell, str) else ""
            raise InputError(f"{_subscript(name, index, labels)} must be a number; got {cell!r}{advice}") from None
    return numbers


def _raggedness(name: str, rows: Any) -> str | None:
    lengths = [len(row) if isinstance(row, list | tuple | np.ndarray) else 1 for row in rows]
    for position, length in enumerate(lengths):
        if length != lengths[0]:
            return f"{name} is ragged: {name}[{position}] has length {length}, but {name}[0] has {lengths[0]}"
    return None


@dataclass(frozen=True)
class Converter:
    """Remembers the batch shape, device and labels of one call's arguments, and collects its warnings."""

    batch: tuple[int, ...]
    data: Sequence[Any]
    hypotheses: Sequence[Any]
    dtype: torch.dtype
    device: torch.device | None  # of the tensors that were given, if any were
    axes: tuple[pd.Index, pd.Index] | None  # of the DataFrame that was given
    notes: list[str]
    contexts: Sequence[Any] = ()  # their names
    by_context: bool = False  # whether each member is there once for each context
    pattern: Pattern | None = None  # of the results, if they are sparse

    @staticmethod
    def of(given: Sequence[Any], matrix: LabelledMatrix, batches: dict[str, torch.Size]) -> "Converter":
        """`given` holds the other arguments as they came. `batches` has their leading shapes."""
        try:
            batch = np.broadcast_shapes(*batches.values()) if any(batches.values()) else ()
        except ValueError:
            shapes = ", ".join(f"{name} {tuple(shape)}" for name, shape in batches.items() if shape)
            raise InputError(f"the batch shapes do not broadcast: {shapes}") from None
        device = matrix.device or next((argument.device for argument in given if isinstance(argument, Tensor)), None)
        dtype = matrix.values.dtype if matrix.values.is_floating_point() else torch.float64
        if dtype == torch.float64 and device and not has_float64(device):
            dtype = torch.float32
        shapes = ", ".join(f"{name} {tuple(shape)}" for name, shape in batches.items() if shape) if batch else ""
        require_room(math.prod(batch) * math.prod(matrix.values.shape[-2:]), f"the batch ({shapes})")
        if matrix.pattern and not matrix.device:
            if any(isinstance(argument, Tensor) and argument.requires_grad for argument in given):
                raise InputError("sparse results carry a gradient only as tensors: give the lexicon as a sparse tensor")
            device = None
        return Converter(batch, matrix.data, matrix.hypotheses, dtype, device, matrix.axes, [], pattern=matrix.pattern)

    @property
    def shape(self) -> tuple[int, int]:
        return len(self.data), len(self.hypotheses)

    def with_columns(self, labels: Sequence[Any]) -> "Converter":
        """The converter for matrices that have the columns `labels` in place of the hypotheses."""
        return replace(
            self, hypotheses=labels, axes=self.axes and (self.axes[0], pd.Index(labels, tupleize_cols=False))
        )

    def to_batch(self, values: Tensor, own_dimensions: int, dtype: torch.dtype = torch.float64) -> Tensor:
        """`values` in float64 with one batch dimension: [B, K, N], [B, count], or [B, 1] for a setting."""
        own = values.shape[values.ndim - own_dimensions :]
        device = "cpu" if self.device is None else float64_device(self.device)
        values = values.to(device).to(dtype)
        whole = values.expand((*self.batch, *own)) if self.batch else values
        return whole.reshape(math.prod(self.batch), *own or (1,))

    def to_matrix(self, values: Tensor) -> Any:
        """Matrices [B, K, N] as a tensor, a DataFrame or an array, whichever the caller gave."""
        if self.axes is None or self.device is not None:
            return self.to_array(values)
        rows, columns = self.axes
        array = self.to_array(values).reshape(-1, len(columns))
        if self.batch:
            rows = pd.MultiIndex.from_product([*map(range, self.batch), rows.to_flat_index()])
        frame = pd.DataFrame(array, index=rows, columns=columns, copy=False)
        frame.attrs.update({_BATCH_MARK: True} if self.batch else {})
        return frame

    def lazy_matrix(self, layout: Layout, entries: Callable[[], Tensor], *, are_logs: bool = False) -> Any:
        """A `lazy` field for the matrices that `layout` stores as `entries()`, in the caller's own form."""
        lazy = Lazy.in_this_mode if are_logs else self.lazy
        if pattern := self.pattern:
            return lazy(lambda: pattern.rebuild(self.to_array(entries()[:, 0])))
        return lazy(lambda: self.to_matrix(layout.unpack(entries(), -torch.inf if are_logs else 0)))

    def to_scalar(self, values: Tensor) -> Any:
        """A number for each member, [B], in the batch's shape. Outside torch, a single one is a Python number."""
        if self.device is None and not self.batch:
            return values.item()
        return self.to_array(values)

    def lazy(self, make: Callable[[], Any]) -> Any:
        """A field that is computed when it is read. Tensors are made at once, since their source may change."""
        return Lazy(make) if self.device is None else make()

    def member_prefix(self, position: int) -> str:
        """The start of a message about one member of the batch, as in `in member [2], `."""
        if self.by_context:
            member, context = divmod(position, len(self.contexts))
            return f"{replace(self, by_context=False).member_prefix(member)}in the context {self.contexts[context]!r}, "
        return f"in member {list(map(int, np.unravel_index(position, self.batch)))}, " if self.batch else ""

    def add_warning(self, about: Tensor, message: str) -> None:
        """Keep `message` for a warning, if the mask `about` [B] picks a member."""
        if bool(about.any()):
            others = int(about.sum()) - 1
            more = f" (and likewise in {others:,} more)" if others else ""
            self.notes.append(self.member_prefix(first_true(about)) + message + more)

    def warn(self) -> None:
        for note in self.notes:
            warnings.warn(note, ResultWarning, stacklevel=3)

    def to_array(self, values: Tensor) -> Any:
        """`values` [B, ...] in the batch's shape, as a tensor or an array without labels."""
        values = values.to(self.dtype) if values.is_floating_point() else values
        values = values.reshape((*self.batch, *values.shape[1:]))
        if self.device is not None:
            return values.to(self.device)
        array = values.numpy()
        array.flags.writeable = False
        return array
