"""A batch of matrices, stored whole or as its non-zero entries alone, behind one interface.

Entries are [B, K, N] when whole and [B, 1, E] when sparse, so a [B, 1, 1] setting broadcasts over both.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, fields, is_dataclass, replace
from typing import Any, TypeVar

import torch
from torch import Tensor

from vcc_lightning.exact.memory import roomy, sparse_matrix

_SPARSE_BELOW = 0.1
_SPARSE_FROM_CELLS = 2_000
# Beside 1 it counts for nothing. An exponential that underflows takes many times longer.
NEGLIGIBLE_LOG = -300.0
# It stands for the sum of an empty line, so that 0 over that sum is 0.
SMALLEST = 1e-300
Batch = TypeVar("Batch")


class Lines(ABC):
    """The rows, or the columns. A vector [B, count] has one number for each."""

    @abstractmethod
    def spread(self, vector: Tensor) -> Tensor:
        """Each line's number, at each of its entries."""

    @abstractmethod
    def sum(self, entries: Tensor) -> Tensor: ...

    @abstractmethod
    def max(self, entries: Tensor) -> Tensor: ...

    @abstractmethod
    def dot(self, entries: Tensor, crossing: Tensor) -> Tensor:
        """Each line's sum, weighted by a vector over the lines that cross it."""

    @abstractmethod
    def matmul(self, entries: Tensor, crossing: Tensor) -> Tensor:
        """`dot` with each column of `crossing` [B, crossing count, M]."""

    def divisor(self, entries: Tensor) -> Callable[[Tensor], Tensor]:
        """`dot` plus SMALLEST, for repeated use on vectors [B, 1, count]."""
        return lambda crossing: self.dot(entries, crossing[:, 0]).add_(SMALLEST).unsqueeze(1)

    def centre(self, logs: Tensor) -> tuple[Tensor, Tensor]:
        """`logs` less each line's largest, and those largest. An empty line stays at -∞."""
        top = self.max(logs.detach())
        return roomy(torch.sub, logs, self.spread(finite_part(top))), top

    def normalise(self, logs: Tensor) -> tuple[Tensor, Tensor]:
        """The logs of lines that sum to 1, and of their former sums. An empty line gives no NaN gradient."""
        logs, top = self.centre(logs)
        total = self.sum(roomy(torch.clamp_min, logs, NEGLIGIBLE_LOG).exp_())
        log_total = total.masked_fill(top.isneginf(), 1).log()
        return roomy(torch.sub, logs, self.spread(log_total)), top + log_total


@dataclass(frozen=True)
class _WholeLines(Lines):
    along: int

    def spread(self, vector: Tensor) -> Tensor:
        return vector.unsqueeze(self.along)

    def sum(self, entries: Tensor) -> Tensor:
        return entries.sum(self.along)

    def max(self, entries: Tensor) -> Tensor:
        return entries.amax(self.along)

    def dot(self, entries: Tensor, crossing: Tensor) -> Tensor:
        return torch.bmm(crossing.unsqueeze(1), entries.mT if self.along == -1 else entries).squeeze(1)

    def divisor(self, entries: Tensor) -> Callable[[Tensor], Tensor]:
        floor, matrices = entries.new_full((), SMALLEST), entries.mT if self.along == -1 else entries
        return lambda crossing: torch.baddbmm(floor, crossing, matrices)

    def matmul(self, entries: Tensor, crossing: Tensor) -> Tensor:
        return (entries if self.along == -1 else entries.mT) @ crossing


@dataclass(frozen=True)
class _SparseLines(Lines):
    line: Tensor  # of each entry, [E]
    crossing_line: Tensor
    count: int

    def spread(self, vector: Tensor) -> Tensor:
        return vector.gather(1, self.line.expand(len(vector), -1)).unsqueeze(1)

    def sum(self, entries: Tensor) -> Tensor:
        totals = entries.new_zeros(len(entries), self.count)
        return totals.scatter_add(1, self.line.expand(len(entries), -1), entries[:, 0])

    def max(self, entries: Tensor) -> Tensor:
        top = entries.new_full((len(entries), self.count), -torch.inf)
        return top.scatter_reduce_(1, self.line.expand(len(entries), -1), entries[:, 0], "amax")

    def dot(self, entries: Tensor, crossing: Tensor) -> Tensor:
        return self.sum(entries * crossing.gather(1, self.crossing_line.expand(len(crossing), -1)).unsqueeze(1))

    def matmul(self, entries: Tensor, crossing: Tensor) -> Tensor:
        cells, shape = torch.stack([self.line, self.crossing_line]), (self.count, crossing.shape[1])
        matrices = (sparse_matrix(cells, member[0], shape) for member in entries)
        return torch.stack([matrix @ right for matrix, right in zip(matrices, crossing, strict=True)])


@dataclass(frozen=True)
class Layout:
    shape: tuple[int, int]
    rows: Lines = _WholeLines(-1)
    columns: Lines = _WholeLines(-2)
    cells: Tensor | None = None  # where each sparse entry lies in the flattened matrix, [E]

    @staticmethod
    def around(support: Tensor) -> "Layout":
        """The quicker layout for matrices that are zero outside `support` [B, K, N]."""
        _, data, hypotheses = support.shape
        used = support.any(0)
        if used.numel() < _SPARSE_FROM_CELLS or used.count_nonzero() >= _SPARSE_BELOW * used.numel():
            return Layout((data, hypotheses))
        row, column = used.nonzero().T.contiguous()
        rows, columns = _SparseLines(row, column, data), _SparseLines(column, row, hypotheses)
        return Layout((data, hypotheses), rows, columns, row * hypotheses + column)

    def bayes(self, log_teacher: Tensor, log_hypothesis_prior: Tensor) -> tuple[Tensor, Tensor]:
        """log p(h|d) ∝ q ν, and log f_T."""
        return self.rows.normalise(roomy(torch.add, log_teacher, self.columns.spread(log_hypothesis_prior)))

    def pack(self, matrices: Tensor) -> Tensor:
        return matrices if self.cells is None else matrices.flatten(1)[:, None, self.cells]

    def unpack(self, entries: Tensor, fill: float = 0) -> Tensor:
        """Whole matrices [B, K, N], with `fill` where no entry is stored."""
        if self.cells is None:
            return entries
        whole = entries.new_full((len(entries), self.shape[0] * self.shape[1]), fill)
        return whole.index_copy_(1, self.cells, entries[:, 0]).unflatten(1, self.shape)


def members(batch: Batch, chosen: Tensor) -> Batch:
    """A tensor, or a dataclass of them, cut down to the members that the mask `chosen` [B] picks."""
    return batch if bool(chosen.all()) else _cut(batch, chosen.nonzero()[:, 0])


def _cut(whole: Any, positions: Tensor) -> Any:
    if isinstance(whole, Tensor):
        return whole.index_select(0, positions)
    if is_dataclass(whole) and not isinstance(whole, Layout | type):
        return replace(whole, **{field.name: _cut(getattr(whole, field.name), positions) for field in fields(whole)})
    return whole


def joined(parts: list[tuple[Tensor, Batch]]) -> Batch:
    """One batch from dataclasses of tensors, each paired with the positions of its members."""
    positions, batches = zip(*parts, strict=True)
    if len(batches) == 1:
        return batches[0]
    order = torch.cat(positions).argsort()
    tensors = zip(*(vars(batch).values() for batch in batches), strict=True)
    return type(batches[0])(*(torch.cat(pieces)[order] for pieces in tensors))


def finite_part(logs: Tensor) -> Tensor:
    """`logs` with 0 for -∞, to go into a product whose value and gradient must not be NaN."""
    if logs.requires_grad:
        return logs.masked_fill(logs.isneginf(), 0)
    # Several times quicker than a mask.
    return logs.nan_to_num(torch.nan, torch.inf, 0)
