"""What a lexicon's zeros allow: the entries that vanish in the limit, and the bottleneck.

The data and hypotheses fall into blocks. At ε = 1 the limit keeps only the entries inside a block, and uses
each datum in proportion to its block's load, ν(block) / μ(block). A plan with both marginals exists if
every load is 1.

The blocks come from maximum flows, in which each hypothesis sends its prior to the data that describe it. The weights
are Python integers, so rounding cannot lose a rare datum or hypothesis.
"""

import math
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np
import torch
from scipy.sparse import csgraph, csr_array
from torch import Tensor

from vcc_lightning.exact.layout import Layout, logsumexp_by_group, neginf_to_zero

# Loads whose logs are closer than this are equal, but for rounding.
SAME_LOAD = 1e-11
# SciPy's capacities are int32, and it adds an edge's to that of its reverse.
_CAPACITY_BITS = 29
# A flow this many times smaller than both its ends is the rounding of a tie, as in 0.1 + 0.2 against 0.3.
_NEGLIGIBLE = 10**12


class _Flows(NamedTuple):
    """The edges in use, with each edge's flow as a Python integer."""

    hypothesis: np.ndarray
    datum: np.ndarray
    amount: np.ndarray


@dataclass(frozen=True)
class Blocks:
    """The block of each datum [B, K] and hypothesis [B, N], numbered from 0 up to K + N."""

    of_data: Tensor
    of_hypotheses: Tensor

    @cached_property
    def whole(self) -> bool:
        """Whether every member is a single block."""
        return not (self.of_data.any() or self.of_hypotheses.any())

    def inside(self, layout: Layout) -> Tensor:
        """The mask of the entries whose datum and hypothesis are in the same block."""
        return layout.rows.broadcast(self.of_data) == layout.columns.broadcast(self.of_hypotheses)

    def log_loads(self, log_data_prior: Tensor, log_hypothesis_prior: Tensor) -> tuple[Tensor, Tensor]:
        """The log-load of each datum's [B, K] and each hypothesis's [B, N] block. It is -∞ with nothing to teach."""
        count = self.of_data.shape[1] + self.of_hypotheses.shape[1]
        data = logsumexp_by_group(log_data_prior, self.of_data, count)
        hypotheses = logsumexp_by_group(log_hypothesis_prior, self.of_hypotheses, count)
        loads = (hypotheses - neginf_to_zero(data)).masked_fill(data.isneginf(), 0)
        return loads.gather(1, self.of_data), loads.gather(1, self.of_hypotheses)


@torch.no_grad()
def blocks_of(layout: Layout, logs: Tensor, log_data_prior: Tensor, log_hypothesis_prior: Tensor) -> Blocks:
    """The blocks of the finite entries of `logs`. A hypothesis with a positive prior needs a datum with one too."""
    data, hypotheses = layout.shape
    log_priors = torch.cat([log_data_prior, log_hypothesis_prior], 1)
    blocks = torch.zeros_like(log_priors, dtype=torch.int64)
    if layout.cells is None and float(logs.min()) > -torch.inf:
        return Blocks(blocks[:, :data], blocks[:, data:])
    support = logs > -torch.inf
    present = support.to(log_priors.dtype)
    # A split needs a rectangle of zeros whose sides have μ + ν ≥ 1.
    least_covered = [
        lines.dot(present, crossing.exp()).masked_fill(own.isneginf(), 1).amin(1)
        for lines, own, crossing in (
            (layout.rows, log_data_prior, log_hypothesis_prior),
            (layout.columns, log_hypothesis_prior, log_data_prior),
        )
    ]
    del present
    doubtful = least_covered[0] + least_covered[1] < 1 + 1e-9
    if bool(doubtful.any()):
        weighty = ~log_priors[doubtful].isneginf()
        usable = layout.rows.broadcast(weighty[:, :data]) & layout.columns.broadcast(weighty[:, data:])
        edges = _edges(layout, support[doubtful] & usable)
        is_datum = np.tile(np.arange(data + hypotheses) < data, int(doubtful.sum()))
        weights = np.concatenate([_integers(log_data_prior[doubtful]), _integers(log_hypothesis_prior[doubtful])], 1)
        blocks[doubtful] = _numbered(_find_blocks(*edges, weights.ravel(), is_datum), data + hypotheses).to(blocks)
    of_data, of_hypotheses = blocks[:, :data], blocks[:, data:]
    # A hypothesis of prior 0 joins any one block that describes it.
    usable = layout.rows.broadcast(of_data.to(log_priors.dtype).masked_fill(log_data_prior.isneginf(), -1))
    attached = layout.columns.max(torch.where(support, usable, -1)).clamp_min(0).long()
    return Blocks(of_data, torch.where(log_hypothesis_prior.isneginf(), attached, of_hypotheses))


def connected_blocks(layout: Layout, support: Tensor) -> Blocks:
    """The connected pieces of the entries in `support`."""
    nodes = sum(layout.shape)
    pieces = _numbered(_connected_components(*_edges(layout, support), len(support) * nodes), nodes).to(support.device)
    return Blocks(*pieces.split(list(layout.shape), 1))


def _numbered(groups: np.ndarray, nodes: int) -> Tensor:
    """Each group under the number of its first node, with a row for each member."""
    _, first, which = np.unique(groups, return_index=True, return_inverse=True)
    return torch.from_numpy(first[which] % nodes).long().view(-1, nodes)


def _edges(layout: Layout, support: Tensor) -> tuple[np.ndarray, np.ndarray]:
    """The hypothesis and datum nodes of every edge, in one graph for the batch. A member's data are numbered first."""
    data, hypotheses = layout.shape
    member, row, column = (index.int().cpu().numpy() for index in layout.nonzero(support))
    offset = member * (data + hypotheses)
    return offset + data + column, offset + row


def _integers(log_prior: Tensor) -> np.ndarray:
    """The smallest integers in the proportions of each member's prior. Only a prior of 0 becomes 0."""
    relative = (log_prior - log_prior.amax(1, keepdim=True)).clamp_min(-700).exp()
    fractions, exponents = np.frexp(relative.masked_fill(log_prior.isneginf(), 0).cpu().numpy())
    shifts = (exponents - exponents.min(1, keepdims=True)).astype(object)
    integers = (fractions * 2**53).astype(np.int64).astype(object) << shifts
    return integers // np.array([[math.gcd(*member)] for member in integers], dtype=object)


def _find_blocks(hypothesis: np.ndarray, datum: np.ndarray, weights: np.ndarray, is_datum: np.ndarray) -> np.ndarray:
    """A number for each node, equal at both ends of exactly those edges that Sinkhorn scaling keeps.

    Where the flow cannot fill a part's data evenly, the hypotheses that are left with some prior split off, with all
    that they can reach. An evenly filled part falls into its strongly connected components.
    """
    size = len(weights)
    blocks = np.arange(size) - size
    while len(hypothesis):
        part = _connected_components(hypothesis, datum, size)
        totals = np.zeros((2, size), dtype=object)
        np.add.at(totals, (is_datum.astype(int), part), weights)
        # Both sides of a part then have the same total.
        common = np.maximum(np.gcd(totals[0], totals[1]), 1)
        amounts = weights * (totals // common)[(~is_datum).astype(int), part]
        flows, left = _maximum_flow(hypothesis, datum, amounts, is_datum, part)

        overfull = np.flatnonzero((left > 0) & ~is_datum)
        uneven = np.isin(part, part[overfull])
        settled = ~uneven & (amounts > 0)
        kept = flows.amount * _NEGLIGIBLE > np.minimum(amounts[flows.hypothesis], amounts[flows.datum])
        even = settled[datum]
        residual = _graph([hypothesis[even], flows.datum[kept]], [datum[even], flows.hypothesis[kept]], size)
        blocks[settled] = csgraph.connected_components(residual, connection="strong")[1][settled] + blocks.max() + 1
        if not len(overfull):
            break
        residual = _graph([hypothesis, flows.datum], [datum, flows.hypothesis], size)
        reached = np.isfinite(csgraph.dijkstra(residual, indices=overfull, min_only=True))
        open_edges = uneven[datum] & (reached[hypothesis] == reached[datum])
        hypothesis, datum = hypothesis[open_edges], datum[open_edges]
    return blocks


def _connected_components(hypothesis: np.ndarray, datum: np.ndarray, size: int) -> np.ndarray:
    return csgraph.connected_components(_graph([hypothesis], [datum], size), directed=False)[1]


def _graph(starts: list[np.ndarray], ends: list[np.ndarray], size: int, weights: np.ndarray | None = None) -> csr_array:
    edges = np.concatenate(starts, dtype=np.int32), np.concatenate(ends, dtype=np.int32)
    return csr_array((np.ones(len(edges[0])) if weights is None else weights, edges), shape=(size, size))


def _maximum_flow(
    hypothesis: np.ndarray, datum: np.ndarray, amounts: np.ndarray, is_datum: np.ndarray, part: np.ndarray
) -> tuple[_Flows, np.ndarray]:
    """The flow on each edge in use, and what is left of each node's amount. It is found from the top bits down."""
    nodes = np.arange(len(amounts))
    source, sink, most = len(nodes), len(nodes) + 1, 2**_CAPACITY_BITS
    terminal_edges = np.where(is_datum, nodes, source), np.where(is_datum, sink, nodes)
    flows, left, part_sizes = _Flows(nodes[:0], nodes[:0], amounts[:0]), amounts.copy(), np.bincount(part)
    still_possible = amounts.max() * int(part_sizes.max())
    while still_possible:
        shift = max(0, still_possible.bit_length() - _CAPACITY_BITS)
        limits = np.minimum(np.concatenate([flows.amount, left]) >> shift, most).astype(np.int32)
        graph = _graph(
            [hypothesis, flows.datum, terminal_edges[0]],
            [datum, flows.hypothesis, terminal_edges[1]],
            sink + 1,
            np.concatenate([np.full(len(datum), most, dtype=np.int32), limits]),
        )
        added = csgraph.maximum_flow(graph, source, sink).flow
        added.eliminate_zeros()
        added = added[:source, :source].tocoo()
        start, end, units = (values[is_datum[added.col]] for values in (added.row, added.col, added.data))
        units = units.astype(object) << shift
        np.subtract.at(left, start, units)
        np.subtract.at(left, end, units)
        flows = _sum_of(flows, _Flows(start, end, units), source)
        # Rounding down hid less than one unit on each edge of the smallest cut.
        cut = part_sizes + np.bincount(part[flows.hypothesis], minlength=len(part_sizes))
        still_possible = min(left.sum(), int(cut.max()) << shift) if shift else 0
    return flows, left


def _sum_of(one: _Flows, other: _Flows, size: int) -> _Flows:
    hypothesis, datum, amount = map(np.concatenate, zip(one, other, strict=True))
    edges, which = np.unique(hypothesis * size + datum, return_inverse=True)
    totals = np.zeros(len(edges), dtype=object)
    np.add.at(totals, which, amount)
    used = totals > 0
    return _Flows(*np.divmod(edges[used], size), totals[used])
