"""The linear system behind both Newton's step and the implicit gradient."""

import torch
from torch import Tensor

from vcc_lightning.exact.layout import Layout

# Keeps the system regular along the shifts that change no plan.
_RIDGE = 2e-15


def solve_chain(
    layout: Layout, learner: Tensor, teacher: Tensor, leak: Tensor, right: Tensor, *, transposed: bool = False
) -> Tensor:
    """Solve (I - (1 - leak) p qᵀ) x = right, or its transpose, on the matrix's shorter side.

    p qᵀ is the Markov chain from a datum through the learner p and back through the teacher q, and
    `leak` [B, K] is the chance of leaving it. Every row has the same scale, however rare its datum.
    """
    leak = leak + _RIDGE * (1 - leak)
    stay = 1 - leak
    rows, columns = layout.rows, layout.columns
    if layout.shape[0] <= layout.shape[1]:
        moves = rows.matmul(learner, layout.unpack(teacher).mT).mul_(stay.unsqueeze(-1))
        return _solve(moves, leak, right, transposed)
    moves, leak = columns.matmul(teacher, layout.unpack(learner * rows.spread(stay))), columns.dot(teacher, leak)
    if transposed:
        return right + rows.dot(teacher, _solve(moves, leak, columns.dot(learner, stay * right), True))
    return right + stay * rows.dot(learner, _solve(moves, leak, columns.dot(teacher, right), False))


def _solve(moves: Tensor, leak: Tensor, right: Tensor, transposed: bool) -> Tensor:
    # Summing the ways out keeps the digits that 1 - diagonal would lose.
    diagonal = moves.diagonal(dim1=-2, dim2=-1).zero_()
    leaving = moves.sum(-1) + leak
    moves.neg_()
    # Only an empty line has no way out.
    diagonal.copy_(leaving.masked_fill(leaving == 0, 1))
    solution = torch.linalg.solve_ex(moves.mT if transposed else moves, right.unsqueeze(-1)).result
    return solution.squeeze(-1)
