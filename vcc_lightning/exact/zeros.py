"""What a lexicon's zeros allow: the entries that vanish in the limit, and the bottleneck.

The data and hypotheses fall into blocks. At ε = 1 the limit keeps only the entries inside a block, and uses
each datum in proportion to its block's load, ν(block) / μ(block). A plan with both marginals exists if
every load is 1.
"""

import math
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from vcc_lightning.exact.flows import components, find_blocks
from vcc_lightning.exact.layout import Layout, finite_part

# Loads whose logs are closer than this are equal, but for rounding.
SAME_LOAD = 1e-11


@dataclass(frozen=True)
class Blocks:
    """The block of each datum [B, K] and hypothesis [B, N], numbered from 0 up to K + N."""

    of_data: Tensor
    of_hypotheses: Tensor

    @property
    def whole(self) -> bool:
        """Whether every member is a single block."""
        return not (self.of_data.any() or self.of_hypotheses.any())

    def inside(self, layout: Layout) -> Tensor:
        return layout.rows.spread(self.of_data) == layout.columns.spread(self.of_hypotheses)

    def log_loads(self, log_data_prior: Tensor, log_hypothesis_prior: Tensor) -> tuple[Tensor, Tensor]:
        """For each datum and each hypothesis: -∞ for a datum with nothing to teach."""
        data = self._log_mass(self.of_data, log_data_prior)
        hypotheses = self._log_mass(self.of_hypotheses, log_hypothesis_prior)
        loads = (hypotheses - finite_part(data)).masked_fill(data.isneginf(), 0)
        return loads.gather(1, self.of_data), loads.gather(1, self.of_hypotheses)

    def _log_mass(self, blocks: Tensor, log_prior: Tensor) -> Tensor:
        empty = log_prior.new_zeros(len(blocks), self.of_data.shape[1] + self.of_hypotheses.shape[1])
        top = (empty - torch.inf).scatter_reduce(1, blocks, log_prior.detach(), "amax")
        total = empty.scatter_add(1, blocks, (log_prior - finite_part(top).gather(1, blocks)).exp())
        return total.masked_fill(top.isneginf(), 1).log() + top


@torch.no_grad()
def blocks_of(layout: Layout, logs: Tensor, log_data_prior: Tensor, log_hypothesis_prior: Tensor) -> Blocks:
    """The blocks of the finite entries of `logs`. Each hypothesis with a prior needs a datum that has one too."""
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
        edges = _edges(layout.unpack(support[doubtful]) & weighty[:, :data, None] & weighty[:, None, data:])
        is_datum = np.tile(np.arange(data + hypotheses) < data, int(doubtful.sum()))
        weights = np.concatenate([_integers(log_data_prior[doubtful]), _integers(log_hypothesis_prior[doubtful])], 1)
        blocks[doubtful] = _numbered(find_blocks(*edges, weights.ravel(), is_datum), data + hypotheses).to(blocks)
    of_data, of_hypotheses = blocks[:, :data], blocks[:, data:]
    # A hypothesis of prior 0 joins any one block that describes it.
    usable = layout.rows.spread(of_data.to(log_priors.dtype).masked_fill(log_data_prior.isneginf(), -1))
    joined = layout.columns.max(torch.where(support, usable, -1)).clamp_min(0).long()
    return Blocks(of_data, torch.where(log_hypothesis_prior.isneginf(), joined, of_hypotheses))


def pieces_of(layout: Layout, support: Tensor) -> Blocks:
    """The connected pieces of the entries in `support`."""
    nodes = sum(layout.shape)
    pieces = _numbered(components(*_edges(layout.unpack(support)), len(support) * nodes), nodes).to(support.device)
    return Blocks(*pieces.split(list(layout.shape), 1))


def _numbered(groups: np.ndarray, nodes: int) -> Tensor:
    """Each group under the number of its first node, with a row for each member."""
    _, first, which = np.unique(groups, return_index=True, return_inverse=True)
    return torch.from_numpy(first[which] % nodes).long().view(-1, nodes)


def _edges(support: Tensor) -> tuple[np.ndarray, np.ndarray]:
    """One graph for the whole batch. A member's nodes are its data, then its hypotheses."""
    _, data, hypotheses = support.shape
    member, column, row = (index.astype(np.int32) for index in support.mT.cpu().numpy().nonzero())
    offset = member * (data + hypotheses)
    return offset + data + column, offset + row


def _integers(log_prior: Tensor) -> np.ndarray:
    """The smallest integers in the proportions of each member's prior. Only a prior of 0 becomes 0."""
    relative = (log_prior - log_prior.amax(1, keepdim=True)).clamp_min(-700).exp()
    fractions, exponents = np.frexp(relative.masked_fill(log_prior.isneginf(), 0).cpu().numpy())
    shifts = (exponents - exponents.min(1, keepdims=True)).astype(object)
    integers = (fractions * 2**53).astype(np.int64).astype(object) << shifts
    return integers // np.array([[math.gcd(*member)] for member in integers], dtype=object)
