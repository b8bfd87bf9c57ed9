"""The blocks of a zero pattern, from exact maximum flows.

Each hypothesis pours its prior into the data that describe it, and each datum holds its own prior.
Nodes are numbers; every edge runs from a hypothesis to a datum. Weights are Python integers, so no
rounding can lose a rare node.
"""

from collections import Counter

import numpy as np
from scipy.sparse import csgraph, csr_array

# SciPy's capacities are int32, and it adds an edge's to that of its reverse.
_CAPACITY_BITS = 29
# A flow this many times smaller than both its ends is the rounding of a tie, as in 0.1 + 0.2 against 0.3.
_NEGLIGIBLE = 10**12

Flows = Counter[tuple[int, int]]


def find_blocks(hypothesis: np.ndarray, datum: np.ndarray, weights: np.ndarray, is_datum: np.ndarray) -> np.ndarray:
    """A number for each node, equal at both ends of exactly those edges that Sinkhorn scaling keeps.

    Where the flow cannot fill a part's data evenly, the hypotheses that are left with some prior, and all
    that they can reach, split off. An evenly filled part falls into its strongly connected components.
    """
    size = len(weights)
    blocks = np.arange(size) - size
    while len(hypothesis):
        part = components(hypothesis, datum, size)
        totals = np.zeros((2, size), dtype=object)
        np.add.at(totals, (is_datum.astype(int), part), weights)
        # Both sides of a part then have the same total.
        common = np.maximum(np.gcd(totals[0], totals[1]), 1)
        amounts = weights * (totals // common)[(~is_datum).astype(int), part]
        flows, left = _maximum_flow(hypothesis, datum, amounts, is_datum, part)

        overfull = np.flatnonzero((left > 0) & ~is_datum)
        uneven = np.isin(part, part[overfull])
        kept = [edge for edge, flow in flows.items() if flow * _NEGLIGIBLE > min(amounts[edge[0]], amounts[edge[1]])]
        strong = csgraph.connected_components(_residual(hypothesis, datum, kept, size), connection="strong")[1]
        settled = ~uneven & (amounts > 0)
        blocks[settled] = strong[settled] + blocks.max() + 1
        if not len(overfull):
            break
        residual = _residual(hypothesis, datum, list(flows), size)
        reached = np.isfinite(csgraph.dijkstra(residual, indices=overfull, min_only=True))
        open_edges = uneven[datum] & (reached[hypothesis] == reached[datum])
        hypothesis, datum = hypothesis[open_edges], datum[open_edges]
    return blocks


def components(hypothesis: np.ndarray, datum: np.ndarray, size: int) -> np.ndarray:
    return csgraph.connected_components(_residual(hypothesis, datum, [], size), directed=False)[1]


def _residual(hypothesis: np.ndarray, datum: np.ndarray, used: list[tuple[int, int]], size: int) -> csr_array:
    """Every edge, and the reverse of those in use."""
    heads, tails = np.array(used, dtype=np.int32).reshape(-1, 2).T
    ends = np.concatenate([hypothesis, tails]), np.concatenate([datum, heads])
    return csr_array((np.ones(len(ends[0])), ends), shape=(size, size))


def _maximum_flow(
    hypothesis: np.ndarray, datum: np.ndarray, amounts: np.ndarray, is_datum: np.ndarray, part: np.ndarray
) -> tuple[Flows, np.ndarray]:
    """The flow on each edge in use, and what is left of each node's amount. It is found from the top bits down."""
    nodes = np.arange(len(amounts), dtype=np.int32)
    source, sink, most = len(nodes), len(nodes) + 1, 2**_CAPACITY_BITS
    terminal_edges = np.where(is_datum, nodes, source), np.where(is_datum, sink, nodes)
    flows: Flows = Counter()
    left = amounts.copy()
    part_sizes = np.bincount(part)
    still_possible = amounts.max() * int(part_sizes.max())
    while still_possible:
        shift = max(0, still_possible.bit_length() - _CAPACITY_BITS)
        heads, tails = np.array(list(flows), dtype=np.int32).reshape(-1, 2).T
        limits = np.minimum(np.concatenate([np.array(list(flows.values()), dtype=object), left]) >> shift, most)
        graph = csr_array(
            (
                np.concatenate([np.full(len(datum), most, dtype=np.int32), limits.astype(np.int32)]),
                (
                    np.concatenate([hypothesis, tails, terminal_edges[0]], dtype=np.int32),
                    np.concatenate([datum, heads, terminal_edges[1]], dtype=np.int32),
                ),
            ),
            shape=(sink + 1, sink + 1),
        )
        added = csgraph.maximum_flow(graph, source, sink).flow
        added.eliminate_zeros()
        added = added.tocoo()
        for start, end, units in zip(added.row.tolist(), added.col.tolist(), added.data.tolist(), strict=True):
            if start < source and end < source and is_datum[end]:
                flows[start, end] += units << shift
                left[start] -= units << shift
                left[end] -= units << shift
        flows = +flows
        # Rounding down hid less than one unit on each edge of the smallest cut.
        cut = part_sizes + np.bincount(part[[start for start, _ in flows]], minlength=len(part_sizes))
        still_possible = min(left.sum(), int(cut.max()) << shift) if shift else 0
    return flows, left
