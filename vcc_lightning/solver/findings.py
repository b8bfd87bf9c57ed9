"""What a caller must be told about a problem or its answer, by name."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from vcc_lightning.errors import InputError
from vcc_lightning.exact.equation import TOLERANCE
from vcc_lightning.exact.teacher import Teaching
from vcc_lightning.exact.zeros import SAME_LOAD, pieces_of
from vcc_lightning.solver.arguments import first
from vcc_lightning.solver.call import Call
from vcc_lightning.solver.results import Bottleneck, named

# An entry under this, in both of the agents, is too faint to carry a change from one datum to another.
_FAINT = 1e-10


def first_named(call: Call, chosen: Tensor, kind: str) -> str:
    """The labels that the mask `chosen` [B, count] picks in the first member where it picks any."""
    labels = call.data if kind == "datum" else call.hypotheses
    row = chosen[first(chosen.any(1))]
    return named([labels[position] for position in row.nonzero()[:, 0].tolist()], kind)


def note_unconverged(call: Call, residual: Tensor, what: str) -> None:
    failed = ~(residual <= TOLERANCE)
    if bool(failed.any()):
        call.note(failed, f"{what} did not converge: its residual is {residual[failed][0]:.1e}, above {TOLERANCE:g}")


@torch.no_grad()
def bottlenecks(call: Call, teaching: Teaching, delta: Tensor, resolution: float) -> Any:
    """Each member's bottleneck, or None. One that δ = ∞ cannot pass is an error."""
    found = np.full(len(delta), None)
    if teaching.blocks is not None and not teaching.blocks.whole:
        log_priors = teaching.log_data_prior, teaching.log_hypothesis_prior
        data_loads, hypothesis_loads = (loads.cpu().numpy() for loads in teaching.blocks.log_loads(*log_priors))
        data_prior, hypothesis_prior = (logs.exp().cpu().numpy() for logs in log_priors)
        excess = (hypothesis_prior * -np.expm1(-hypothesis_loads.clip(0))).sum(1)
        for member in np.flatnonzero(excess > resolution).tolist():
            hypotheses = _overloaded(hypothesis_loads[member], hypothesis_prior[member])
            data, spare = (_overloaded(sign * data_loads[member], data_prior[member]) for sign in (1, -1))
            found[member] = Bottleneck(
                tuple(call.hypotheses[position] for position in hypotheses),
                tuple(call.data[position] for position in data),
                tuple(call.data[position] for position in spare),
                float(hypothesis_prior[member, hypotheses].sum()),
                float(data_prior[member, data].sum()),
            )
            if bool(delta[member].isinf()):
                raise InputError(
                    f"{call.member(member)}delta = inf is infeasible, since no plan has both marginals: "
                    f"{found[member]}. Use a finite delta"
                )
    found.flags.writeable = False
    return found.reshape(call.batch) if call.batch else found[0]


def _overloaded(log_loads: np.ndarray, prior: np.ndarray) -> list[int]:
    order = np.argsort(-log_loads.round(9), kind="stable")
    return order[(log_loads[order] > SAME_LOAD) & (prior[order] > 0)].tolist()


@torch.no_grad()
def has_ties(teaching: Teaching, log_lexicon: Tensor, log_teacher: Tensor) -> Tensor:
    """For each member: equal weights in a row or a column, or a limit with a cycle, which only a tie can hold. [B]"""
    layout = teaching.layout
    whole = layout.unpack(log_lexicon, -torch.inf)
    equal = [(whole.sort(side).values.diff(dim=side) == 0).flatten(1).any(1) for side in (1, 2)]
    links = _links(teaching, log_teacher)
    pieces = pieces_of(layout, links)
    numbers = torch.cat([pieces.of_data, pieces.of_hypotheses], 1)
    tree_links = (numbers != torch.arange(numbers.shape[1], device=numbers.device)).sum(1)
    return equal[0] | equal[1] | (links.sum((1, 2)) > tree_links)


@torch.no_grad()
def is_split(teaching: Teaching, log_teacher: Tensor) -> Tensor:
    """For each member: whether the plan is in pieces, so that f_T = μ could not follow a change in the priors. [B]"""
    pieces = pieces_of(teaching.layout, _links(teaching, log_teacher)).of_data
    main = pieces.gather(1, teaching.log_data_prior.argmax(1, keepdim=True))
    return ((pieces != main) & teaching.log_data_prior.isfinite()).any(1)


@torch.no_grad()
def is_on_edge(teaching: Teaching, support: Tensor, log_teacher: Tensor) -> Tensor:
    """For each member at ε = 1: whether some entry only just vanishes, which puts a corner in the limit. [B]"""
    layout = teaching.layout
    pieces = pieces_of(layout, _links(teaching, log_teacher))
    data_loads, hypothesis_loads = pieces.log_loads(teaching.log_data_prior, teaching.log_hypothesis_prior)
    level = (layout.rows.spread(data_loads) - layout.columns.spread(hypothesis_loads)).abs() < _FAINT
    return (support & level & ~pieces.inside(layout)).flatten(1).any(1)


def _links(teaching: Teaching, log_teacher: Tensor) -> Tensor:
    weighty = teaching.layout.columns.spread(teaching.log_hypothesis_prior.isfinite())
    return weighty & (torch.maximum(log_teacher, teaching.learn(log_teacher, log_teacher)).exp() > _FAINT)
