"""A batch of matrices, stored dense or sparse, behind one interface.

The stored `entries` are [B, K, N] when dense and [B, 1, E] when sparse, so a [B, 1, 1] setting broadcasts over both.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, fields, is_dataclass, replace
from functools import cached_property
from typing import Any, TypeVar

import numpy as np
import torch
from scipy.sparse import csr_array
from torch import Tensor

from vcc_lightning._utils.devices import into_huge_pages, sparse_matrix

_SPARSE_BELOW = 0.1
_SPARSE_FROM_CELLS = 2_000
# Its products are several times quicker than a gather and a scatter, but take longer to set up.
_SCIPY_FROM_ENTRIES = 20_000
# Beside 1 it counts for nothing. An exponential that underflows takes many times longer.
NEGLIGIBLE_LOG = -300.0
# It stands for the sum of an empty line, so that 0 over that sum is 0.
SMALLEST = 1e-300
Batch = TypeVar("Batch")


class Axis(ABC):
    """Operations on every row, or on every column. A line is a row or a column, and a vector has a number per line."""

    @abstractmethod
    def broadcast(self, vector: Tensor) -> Tensor:
        """The entries that hold, everywhere in a line, that line's number in `vector` [B, count]."""

    @abstractmethod
    def sum(self, entries: Tensor) -> Tensor:
        """Each line's sum, [B, count]."""

    @abstractmethod
    def max(self, entries: Tensor) -> Tensor:
        """Each line's largest entry, [B, count]."""

    @abstractmethod
    def dot(self, entries: Tensor, crossing: Tensor) -> Tensor:
        """Each line's dot product [B, count] with `crossing`, a vector over the other axis."""

    @abstractmethod
    def matmul(self, entries: Tensor, crossing: Tensor) -> Tensor:
        """`dot` with each column of `crossing` [B, crossing count, M]."""

    def repeated_dot(self, entries: Tensor) -> Callable[[Tensor], Tensor]:
        """A quicker `dot` with fixed `entries`, for vectors [B, 1, count]. It adds SMALLEST, and so is never 0."""
        return lambda crossing: self.dot(entries, crossing[:, 0]).add_(SMALLEST).unsqueeze(1)

    def subtract_max(self, logs: Tensor) -> tuple[Tensor, Tensor]:
        """`logs` less each line's maximum, and those maxima. An empty line stays at -∞."""
        top = self.max(logs.detach())
        return into_huge_pages(torch.sub, logs, self.broadcast(neginf_to_zero(top))), top

    def normalise(self, logs: Tensor) -> tuple[Tensor, Tensor]:
        """The log-softmax and the logsumexp of each line. An empty line gives no NaN gradient."""
        logs, top = self.subtract_max(logs)
        log_total = self._log_total(logs, top)
        return into_huge_pages(torch.sub, logs, self.broadcast(log_total)), top + log_total

    def logsumexp(self, logs: Tensor) -> Tensor:
        """The second result of `normalise`."""
        logs, top = self.subtract_max(logs)
        return top + self._log_total(logs, top)

    def _log_total(self, logs: Tensor, top: Tensor) -> Tensor:
        total = self.sum(into_huge_pages(torch.clamp_min, logs, NEGLIGIBLE_LOG).exp_())
        return total.masked_fill(top.isneginf(), 1).log()


@dataclass(frozen=True)
class DenseAxis(Axis):
    along: int

    def broadcast(self, vector: Tensor) -> Tensor:
        return vector.unsqueeze(self.along)

    def sum(self, entries: Tensor) -> Tensor:
        return entries.sum(self.along)

    def max(self, entries: Tensor) -> Tensor:
        return entries.amax(self.along)

    def dot(self, entries: Tensor, crossing: Tensor) -> Tensor:
        return torch.bmm(crossing.unsqueeze(1), entries.mT if self.along == -1 else entries).squeeze(1)

    def repeated_dot(self, entries: Tensor) -> Callable[[Tensor], Tensor]:
        floor, matrices = entries.new_full((), SMALLEST), entries.mT if self.along == -1 else entries
        if len(entries) == 1:
            # One matrix may serve a whole batch of vectors.
            matrix = matrices[0]
            return lambda crossing: torch.addmm(floor, crossing[:, 0], matrix).unsqueeze(1)
        return lambda crossing: torch.baddbmm(floor, crossing, matrices)

    def matmul(self, entries: Tensor, crossing: Tensor) -> Tensor:
        return (entries if self.along == -1 else entries.mT) @ crossing


@dataclass(frozen=True)
class _SparseAxis(Axis):
    line: Tensor  # of each entry, [E]
    crossing_line: Tensor
    count: int
    as_scipy: Callable[[Tensor], Any]  # from one member's entries [E] to a matrix whose rows are these lines

    def broadcast(self, vector: Tensor) -> Tensor:
        if len(vector) == 1:
            return vector[0].index_select(0, self.line).view(1, 1, -1)
        return vector.gather(1, self.line.expand(len(vector), -1)).unsqueeze(1)

    def sum(self, entries: Tensor) -> Tensor:
        totals = entries.new_zeros(len(entries), self.count)
        return totals.scatter_add(1, self.line.expand(len(entries), -1), entries[:, 0])

    def max(self, entries: Tensor) -> Tensor:
        top = entries.new_full((len(entries), self.count), -torch.inf)
        return top.scatter_reduce_(1, self.line.expand(len(entries), -1), entries[:, 0], "amax")

    def dot(self, entries: Tensor, crossing: Tensor) -> Tensor:
        is_plain = entries.is_cpu and not (entries.requires_grad or crossing.requires_grad)
        if is_plain and len(self.line) >= _SCIPY_FROM_ENTRIES and len(entries) == len(crossing):
            pairs = zip(entries[:, 0], crossing.numpy(), strict=True)
            return torch.from_numpy(np.stack([self.as_scipy(member) @ vector for member, vector in pairs]))
        return self.sum(entries * crossing.gather(1, self.crossing_line.expand(len(crossing), -1)).unsqueeze(1))

    def matmul(self, entries: Tensor, crossing: Tensor) -> Tensor:
        cells, shape = torch.stack([self.line, self.crossing_line]), (self.count, crossing.shape[1])
        matrices = (sparse_matrix(cells, member[0], shape) for member in entries)
        return torch.stack([matrix @ right for matrix, right in zip(matrices, crossing, strict=True)])


@dataclass(frozen=True)
class _CompressedRows:
    """SciPy's form of the cells at `row` and `column`, [E], which are in the order of the rows."""

    shape: tuple[int, int]
    row: Tensor
    column: Tensor

    @cached_property
    def _indices(self) -> tuple[np.ndarray, np.ndarray]:
        starts = np.searchsorted(self.row.cpu().numpy(), np.arange(self.shape[0] + 1))
        return self.column.cpu().numpy().astype(np.int32), starts.astype(np.int32)

    def __call__(self, entries: Tensor) -> csr_array:
        return csr_array((entries.cpu().numpy(), *self._indices), self.shape)

    def transposed(self, entries: Tensor) -> Any:
        return self(entries).T


@dataclass(frozen=True)
class Layout:
    """How matrices of one `shape` are stored."""

    shape: tuple[int, int]
    rows: Axis = DenseAxis(-1)
    columns: Axis = DenseAxis(-2)
    cells: Tensor | None = None  # where each sparse entry lies in the flattened matrix, [E]

    @staticmethod
    def for_support(support: Tensor) -> "Layout":
        """The quicker layout for matrices that are zero outside `support` [B, K, N]."""
        _, data, hypotheses = support.shape
        used = support.any(0)
        if used.numel() < _SPARSE_FROM_CELLS or used.count_nonzero() >= _SPARSE_BELOW * used.numel():
            return Layout((data, hypotheses))
        return Layout.sparse((data, hypotheses), *used.nonzero().T.contiguous())

    @staticmethod
    def sparse(shape: tuple[int, int], row: Tensor, column: Tensor) -> "Layout":
        """The layout that stores only the cells at `row` and `column` [E], which are in the order of the rows."""
        matrix = _CompressedRows(shape, row, column)
        rows = _SparseAxis(row, column, shape[0], matrix)
        return Layout(shape, rows, _SparseAxis(column, row, shape[1], matrix.transposed), row * shape[1] + column)

    @property
    def lines(self) -> tuple[Tensor, Tensor]:
        """The row and the column of each entry of a sparse layout, [E]."""
        assert isinstance(self.rows, _SparseAxis)
        return self.rows.line, self.rows.crossing_line

    def as_scipy(self, entries: Tensor) -> csr_array:
        """One member of a sparse layout, from its entries [1, E]."""
        assert isinstance(self.rows, _SparseAxis)
        return self.rows.as_scipy(entries[0])

    def nonzero(self, mask: Tensor) -> tuple[Tensor, ...]:
        """The member, the row and the column of each of the entries that `mask` picks."""
        member, row, position = mask.nonzero(as_tuple=True)
        return (member, row, position) if self.cells is None else (member, *(line[position] for line in self.lines))

    def posterior(self, log_teacher: Tensor, log_hypothesis_prior: Tensor) -> tuple[Tensor, Tensor]:
        """The entries of log p(h|d) ∝ q(d|h) ν(h), and log f_T [B, K]."""
        return self.rows.normalise(
            into_huge_pages(torch.add, log_teacher, self.columns.broadcast(log_hypothesis_prior))
        )

    def pack(self, matrices: Tensor) -> Tensor:
        """The stored entries of dense `matrices` [B, K, N]."""
        return matrices if self.cells is None else matrices.flatten(1)[:, None, self.cells]

    def unpack(self, entries: Tensor, fill: float = 0) -> Tensor:
        """Dense matrices [B, K, N], with `fill` where no entry is stored."""
        if self.cells is None:
            return entries
        whole = entries.new_full((len(entries), self.shape[0] * self.shape[1]), fill)
        return whole.index_copy_(1, self.cells, entries[:, 0]).unflatten(1, self.shape)


def select_members(batch: Batch, chosen: Tensor) -> Batch:
    """The members that the mask `chosen` [B] selects from `batch`, a tensor or a dataclass of tensors."""
    return batch if bool(chosen.all()) else _index_members(batch, chosen.nonzero()[:, 0])


def _index_members(whole: Any, positions: Tensor) -> Any:
    if isinstance(whole, Tensor):
        return whole.index_select(0, positions)
    if is_dataclass(whole) and not isinstance(whole, Layout | type):
        return replace(
            whole, **{field.name: _index_members(getattr(whole, field.name), positions) for field in fields(whole)}
        )
    return whole


def merge_members(parts: list[tuple[Tensor, Batch]]) -> Batch:
    """Undo `select_members`: one batch from `parts`, each the positions of some members and their dataclass."""
    positions, batches = zip(*parts, strict=True)
    if len(batches) == 1:
        return batches[0]
    order = torch.cat(positions).argsort()
    tensors = zip(*(vars(batch).values() for batch in batches), strict=True)
    return type(batches[0])(*(torch.cat(pieces)[order] for pieces in tensors))


def logsumexp_by_group(logs: Tensor, groups: Tensor, count: int) -> Tensor:
    """The logsumexp [..., count] of those `logs` [..., M] that have the same number in `groups` [..., M]."""
    empty = logs.new_zeros(*logs.shape[:-1], count)
    top = (empty - torch.inf).scatter_reduce(-1, groups, logs.detach(), "amax")
    total = empty.scatter_add(-1, groups, (logs - neginf_to_zero(top).gather(-1, groups)).exp())
    return total.masked_fill(top.isneginf(), 1).log() + top


def neginf_to_zero(logs: Tensor) -> Tensor:
    """`logs` with 0 for -∞, to go into a product whose value and gradient must not be NaN."""
    if logs.requires_grad:
        return logs.masked_fill(logs.isneginf(), 0)
    # Several times quicker than a mask.
    return logs.nan_to_num(torch.nan, torch.inf, 0)
