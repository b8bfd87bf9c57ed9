"""The Hessian system of the scaling problem's dual, which both Newton's step and the implicit gradient solve.

    (I - (1 - leak) p qᵀ) x = right

p qᵀ is the Markov chain from a datum through the learner and back through the teacher, and `leak` is the chance of
leaving that chain. In this form every row has the same scale, however rare its datum.
"""

import math

import numpy as np
import torch
from scipy.sparse import block_array, csr_array, diags_array, eye_array, triu
from scipy.sparse.csgraph import minimum_spanning_tree, reverse_cuthill_mckee
from scipy.sparse.linalg import LinearOperator, cg, splu
from torch import Tensor

from vcc_lightning.exact.layout import Layout
from vcc_lightning.tables.cells import MOST_LEXICON_CELLS

# Keeps the system regular along the shifts that change no plan.
_RIDGE = 2e-15
_ITERATIVE_FROM_LINES = 1_000
# Conjugate gradients get a preconditioner only if they need more than the first number of iterations.
_PLAIN_ITERATIONS, _MAX_ITERATIONS = 150, 2_000
_WIDEST_BAND = 100
# A smaller diagonal is mostly rounding.
_LEAST_DIAGONAL = 1e-12


def solve_hessian(
    layout: Layout,
    agents: tuple[Tensor, Tensor],
    hypothesis_prior: Tensor,
    leak: Tensor,
    right: Tensor,
    *,
    tolerance: float,
    transposed: bool = False,
) -> tuple[Tensor, bool]:
    """Solve the system or its transpose, and say if that succeeded. `agents` holds the entries of p and of q.

    `leak`, `right` and the solution are [B, K]. A large sparse system is solved by conjugate gradients, to the
    relative `tolerance`. Any other is factorised, as is one that they fail on, if it fits.
    """
    leak, fits = leak + _RIDGE * (1 - leak), math.prod(layout.shape) <= MOST_LEXICON_CELLS
    if layout.cells is not None and (min(layout.shape) > _ITERATIVE_FROM_LINES or not fits):
        members = zip(*agents, hypothesis_prior, leak, right, strict=True)
        solutions, solved = zip(*(_iterate(layout, *member, tolerance, transposed) for member in members), strict=True)
        if all(solved) or not fits:
            return torch.from_numpy(np.stack(solutions)).to(right), all(solved)
    return _factorise(layout, *agents, leak, right, transposed), True


def _iterate(
    layout: Layout,
    learner: Tensor,
    teacher: Tensor,
    hypothesis_prior: Tensor,
    leak: Tensor,
    right: Tensor,
    tolerance: float,
    transposed: bool,
) -> tuple[np.ndarray, bool]:
    """One member by conjugate gradients. Among the hypotheses the chain is reversible, so ν makes it symmetric."""
    p, q = layout.as_scipy(learner), layout.as_scipy(teacher)
    prior, stay, given = (vector.cpu().numpy() for vector in (hypothesis_prior, 1 - leak, right))
    diagonal = np.abs(1 - layout.as_scipy(learner * teacher).T @ stay).clip(_LEAST_DIAGONAL) * prior
    scale = np.divide(1, np.sqrt(diagonal), out=np.zeros_like(prior), where=diagonal > 0)

    def product(vector: np.ndarray) -> np.ndarray:
        vector = scale * vector
        return scale * prior * (vector - q.T @ (stay * (p @ vector)))

    target = p.T @ (stay * given) if transposed else prior * (q.T @ given)
    system = LinearOperator((len(prior), len(prior)), product, dtype=np.float64)
    found, status = cg(system, scale * target, rtol=tolerance, maxiter=_PLAIN_ITERATIONS)
    if status:
        inverse = _preconditioner(q @ diags_array(prior), stay, prior, scale)
        found, status = cg(system, scale * target, found, rtol=tolerance, maxiter=_MAX_ITERATIONS, M=inverse)
    return given + (q @ (prior * scale * found) if transposed else stay * (p @ (scale * found))), status == 0


def _preconditioner(plan: csr_array, stay: np.ndarray, prior: np.ndarray, scale: np.ndarray) -> LinearOperator:
    """An approximate inverse of `_iterate`'s system, for a chain that mixes slowly, from a sparse LU factorisation.

    The system is the Schur complement of a graph's Laplacian, whose edges are the entries of `plan` [K, N]. A graph
    with a narrow band is factorised whole. Any other would fill in, so only its heaviest spanning tree is.
    """
    rows, use = plan.shape[0], plan.sum(1)
    diagonal = np.concatenate([use / stay.clip(_LEAST_DIAGONAL), prior])
    unit = np.divide(1, np.sqrt(diagonal), out=np.zeros_like(diagonal), where=diagonal > 0)
    edges = diags_array(unit) @ block_array([[None, plan], [plan.T, None]], format="csr") @ diags_array(unit)
    order = reverse_cuthill_mckee(edges, symmetric_mode=True)
    cells = edges[order][:, order].tocoo()
    if np.abs(cells.row - cells.col).max(initial=0) > _WIDEST_BAND:
        tree = minimum_spanning_tree(-triu(edges))
        edges = -(tree + tree.T)
        order = reverse_cuthill_mckee(edges, symmetric_mode=True)
    # In this order a tree's leaves come before their parents, so nothing fills in.
    matrix = ((1 + _LEAST_DIAGONAL) * eye_array(len(unit)) - edges[order][:, order]).tocsc()
    factors = splu(matrix, "NATURAL", diag_pivot_thresh=0, options={"SymmetricMode": True})
    places, back = order.argsort()[rows:], np.divide(unit[rows:], scale, out=np.zeros_like(scale), where=scale > 0)

    def solve(vector: np.ndarray) -> np.ndarray:
        right = np.zeros(len(unit))
        right[places] = back * vector
        return back * factors.solve(right)[places]

    return LinearOperator((len(prior), len(prior)), solve, dtype=np.float64)


def _factorise(
    layout: Layout, learner: Tensor, teacher: Tensor, leak: Tensor, right: Tensor, transposed: bool
) -> Tensor:
    """All members by LU, on the shorter side."""
    stay = 1 - leak
    rows, columns = layout.rows, layout.columns
    if layout.shape[0] <= layout.shape[1]:
        moves = rows.matmul(learner, layout.unpack(teacher).mT).mul_(stay.unsqueeze(-1))
        return _solve_leaky_chain(moves, leak, right, transposed)
    moves, leak = columns.matmul(teacher, layout.unpack(learner * rows.broadcast(stay))), columns.dot(teacher, leak)
    if transposed:
        return right + rows.dot(teacher, _solve_leaky_chain(moves, leak, columns.dot(learner, stay * right), True))
    return right + stay * rows.dot(learner, _solve_leaky_chain(moves, leak, columns.dot(teacher, right), False))


def _solve_leaky_chain(moves: Tensor, leak: Tensor, right: Tensor, transposed: bool) -> Tensor:
    # Summing the ways out keeps the digits that 1 - diagonal would lose.
    diagonal = moves.diagonal(dim1=-2, dim2=-1).zero_()
    leaving = moves.sum(-1) + leak
    moves.neg_()
    # Only an empty line has no way out.
    diagonal.copy_(leaving.masked_fill(leaving == 0, 1))
    solution = torch.linalg.solve_ex(moves.mT if transposed else moves, right.unsqueeze(-1)).result
    return solution.squeeze(-1)
