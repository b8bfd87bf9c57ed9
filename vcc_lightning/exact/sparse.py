"""Sparse lexicons: their stored entries, and results on the same pattern and in the same library."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
import scipy.sparse
import torch
from torch import Tensor

from vcc_lightning._utils.devices import sparse_matrix
from vcc_lightning._utils.float64 import float64_device
from vcc_lightning.errors import InputError
from vcc_lightning.exact.layout import Layout


@dataclass(frozen=True)
class Pattern:
    """The cells that a sparse lexicon stores, row by row."""

    layout: Layout
    rebuild: Callable[[Any], Any]  # from entries [..., E] to the caller's kind of sparse matrix


def is_long_series(given: Any) -> bool:
    """Whether `given` has a weight for each pair of a datum and a hypothesis in its index."""
    return isinstance(given, pd.Series) and given.index.nlevels == 2


def from_scipy(name: str, given: Any) -> tuple[np.ndarray, Pattern]:
    """The entries [E] of a SciPy matrix or array. Results are CSR, unless it is CSC or COO."""
    if given.ndim != 2:
        raise InputError(f"{name} needs data in rows and hypotheses in columns; its shape is {given.shape}")
    matrix = scipy.sparse.csr_array(given, copy=True)
    matrix.sum_duplicates()
    plain = scipy.sparse.csr_matrix if scipy.sparse.isspmatrix(given) else scipy.sparse.csr_array
    kind = type(given) if given.format in ("csc", "coo") else plain
    indices, starts, shape = matrix.indices, matrix.indptr, matrix.shape

    def rebuild(entries: np.ndarray) -> Any:
        members = np.empty(entries.shape[:-1], dtype=object)
        for member in np.ndindex(members.shape):
            members[member] = kind(scipy.sparse.csr_array((entries[member], indices, starts), shape, copy=True))
        return members[()]

    rows = np.repeat(np.arange(shape[0]), np.diff(starts))
    layout = Layout.sparse(shape, torch.from_numpy(rows), torch.from_numpy(indices).long())
    return matrix.data, Pattern(layout, rebuild)


def from_tensor(given: Tensor) -> tuple[Tensor, Pattern]:
    """The entries [..., E] of a tensor [..., K, N], on the cells that any member stores. Batched results are COO."""
    matrix = (given.to_dense() if given.dense_dim() else given).to_sparse_coo().coalesce()
    *batch, data, hypotheses = given.shape
    *members, rows, columns = matrix.indices()
    cells, positions = (rows * hypotheses + columns).unique(return_inverse=True)
    entries = matrix.values().new_zeros(*batch, len(cells)).index_put((*members, positions), matrix.values())
    storage, cells = given.layout, cells.to(float64_device(cells.device))

    def rebuild(entries: Tensor) -> Tensor:
        shape = (*entries.shape[:-1], data, hypotheses)
        flat = torch.arange(math.prod(shape[:-2]), device=cells.device).unsqueeze(1) * (data * hypotheses) + cells
        where = torch.stack(torch.unravel_index(flat.flatten(), shape)).to(entries.device)
        result = sparse_matrix(where, entries.flatten(), shape, is_coalesced=True)
        keeps_storage = len(shape) == 2 and storage in (torch.sparse_csr, torch.sparse_csc)
        return result.to_sparse(layout=storage) if keeps_storage else result

    return entries, Pattern(Layout.sparse((data, hypotheses), cells // hypotheses, cells % hypotheses), rebuild)


def from_series(name: str, given: pd.Series) -> tuple[np.ndarray, Pattern, tuple[pd.Index, pd.Index]]:
    """The entries [E] of a long Series, and the labels of its data and hypotheses in the order they first appear."""
    if any((codes < 0).any() for codes in given.index.codes):
        raise InputError(f"{name} has a missing label in its index")
    (rows, data), (columns, hypotheses) = map(pd.factorize, given.index.codes)
    axes = given.index.levels[0][data], given.index.levels[1][hypotheses]
    cells = rows * len(hypotheses) + columns
    order = cells.argsort(kind="stable")
    if (repeated := np.diff(cells[order]) == 0).any():
        raise InputError(f"{name} has the pair {given.index[order[repeated.argmax()]]!r} more than once")
    layout = Layout.sparse((len(data), len(hypotheses)), *(torch.from_numpy(side[order]) for side in (rows, columns)))
    return given.to_numpy()[order], series_pattern(layout, axes, given.index.names, order.argsort()), axes


def series_pattern(layout: Layout, axes: tuple[pd.Index, pd.Index], names: Any, order: Any = slice(None)) -> Pattern:
    """The pattern whose results are long Series, with the entries in `order`. A batch adds outer levels."""

    def rebuild(entries: np.ndarray) -> pd.Series:
        batch, cells = entries.shape[:-1], [line.numpy()[order] for line in layout.lines]
        members = np.indices(batch).reshape(len(batch), math.prod(batch)).repeat(entries.shape[-1], 1)
        codes = [*members, *(np.tile(line, math.prod(batch)) for line in cells)]
        levels = [*map(range, batch), *(side.to_flat_index() for side in axes)]
        index = pd.MultiIndex(levels, codes, names=[*(None for _ in batch), *names], verify_integrity=False)
        return pd.Series(entries[..., order].ravel(), index, name="weight")

    return Pattern(layout, rebuild)
