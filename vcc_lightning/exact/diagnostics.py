"""Properties of a problem or its answer that the caller must be told of: bottlenecks, ties, non-convergence."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from vcc_lightning.errors import InputError
from vcc_lightning.exact.best_response import TeacherProblem
from vcc_lightning.exact.conversion import Converter, first_true
from vcc_lightning.exact.results import Bottleneck, name_labels
from vcc_lightning.exact.scaling import TOLERANCE
from vcc_lightning.exact.zeros import SAME_LOAD, connected_blocks

# An entry under this, in both of the agents, is too faint to carry a change from one datum to another.
_FAINT = 1e-10


def name_first_selected(converter: Converter, chosen: Tensor, kind: str) -> str:
    """The labels that the mask `chosen` [B, count] picks in the first member where it picks any."""
    labels = converter.data if kind == "datum" else converter.hypotheses
    row = chosen[first_true(chosen.any(1))]
    return name_labels([labels[position] for position in row.nonzero()[:, 0].tolist()], kind)


def warn_if_unconverged(converter: Converter, residual: Tensor, what: str) -> None:
    failed = ~(residual <= TOLERANCE)
    if bool(failed.any()):
        converter.add_warning(
            failed, f"{what} did not converge: its residual is {residual[failed][0]:.1e}, above {TOLERANCE:g}"
        )


@torch.no_grad()
def find_bottlenecks(converter: Converter, teacher_problem: TeacherProblem, delta: Tensor, resolution: float) -> Any:
    """Each member's Bottleneck, or None. At δ = ∞ a bottleneck is an error."""
    found = np.full(len(delta), None)
    if teacher_problem.blocks is not None and not teacher_problem.blocks.whole:
        log_priors = teacher_problem.log_priors
        data_loads, hypothesis_loads = (loads.cpu().numpy() for loads in teacher_problem.blocks.log_loads(*log_priors))
        data_prior, hypothesis_prior = (logs.exp().cpu().numpy() for logs in log_priors)
        excess = (hypothesis_prior * -np.expm1(-hypothesis_loads.clip(0))).sum(1)
        for member in np.flatnonzero(excess > resolution).tolist():
            hypotheses = _overloaded(hypothesis_loads[member], hypothesis_prior[member])
            data, spare = (_overloaded(sign * data_loads[member], data_prior[member]) for sign in (1, -1))
            found[member] = Bottleneck(
                tuple(converter.hypotheses[position] for position in hypotheses),
                tuple(converter.data[position] for position in data),
                tuple(converter.data[position] for position in spare),
                float(hypothesis_prior[member, hypotheses].sum()),
                float(data_prior[member, data].sum()),
            )
            if bool(delta[member].isinf()):
                raise InputError(
                    f"{converter.member_prefix(member)}delta = inf is infeasible, since no plan has both marginals: "
                    f"{found[member]}. Use a finite delta"
                )
    found.flags.writeable = False
    return found if converter.by_context else found.reshape(converter.batch) if converter.batch else found[0]


def _overloaded(log_loads: np.ndarray, prior: np.ndarray) -> list[int]:
    order = np.argsort(-log_loads.round(9), kind="stable")
    return order[(log_loads[order] > SAME_LOAD) & (prior[order] > 0)].tolist()


@torch.no_grad()
def has_ties(teacher_problem: TeacherProblem, log_lexicon: Tensor, log_teacher: Tensor) -> Tensor:
    """Whether a row or a column has equal weights, or the limit has a cycle, which only a tie can hold. [B]"""
    layout = teacher_problem.layout
    if layout.cells is None:
        equal = [(log_lexicon.sort(side).values.diff(dim=side) == 0).flatten(1).any(1) for side in (1, 2)]
    else:
        weights, order = log_lexicon[:, 0].sort()
        by_line = [line[order].sort(stable=True) for line in layout.lines]
        equal = [((lines.diff() == 0) & (weights.gather(1, at).diff() == 0)).any(1) for lines, at in by_line]
    links = _links(teacher_problem, log_teacher)
    pieces = connected_blocks(layout, links)
    numbers = torch.cat([pieces.of_data, pieces.of_hypotheses], 1)
    tree_links = (numbers != torch.arange(numbers.shape[1], device=numbers.device)).sum(1)
    return equal[0] | equal[1] | (links.sum((1, 2)) > tree_links)


@torch.no_grad()
def is_split(teacher_problem: TeacherProblem, log_teacher: Tensor) -> Tensor:
    """Whether the plan is in separate pieces, so that f_T = μ could not follow a change in the priors. [B]"""
    pieces = connected_blocks(teacher_problem.layout, _links(teacher_problem, log_teacher)).of_data
    main = pieces.gather(1, teacher_problem.log_data_prior.argmax(1, keepdim=True))
    return ((pieces != main) & teacher_problem.log_data_prior.isfinite()).any(1)


@torch.no_grad()
def is_on_edge(teacher_problem: TeacherProblem, support: Tensor, log_teacher: Tensor) -> Tensor:
    """Whether some entry only just vanishes at ε = 1, which puts a corner in the limit. [B]"""
    layout = teacher_problem.layout
    pieces = connected_blocks(layout, _links(teacher_problem, log_teacher))
    data_loads, hypothesis_loads = pieces.log_loads(*teacher_problem.log_priors)
    level = (layout.rows.broadcast(data_loads) - layout.columns.broadcast(hypothesis_loads)).abs() < _FAINT
    return (support & level & ~pieces.inside(layout)).flatten(1).any(1)


def _links(teacher_problem: TeacherProblem, log_teacher: Tensor) -> Tensor:
    """The mask of the entries that are large enough, in either agent, to connect a datum and a hypothesis."""
    weighty = teacher_problem.layout.columns.broadcast(teacher_problem.log_hypothesis_prior.isfinite())
    return weighty & (torch.maximum(log_teacher, teacher_problem.best_learner(log_teacher, log_teacher)).exp() > _FAINT)
