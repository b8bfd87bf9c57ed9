"""A teacher on the way to the solution of a scaling problem."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from vcc_lightning.exact.equation import Scaling
from vcc_lightning.exact.layout import NEGLIGIBLE_LOG, SMALLEST, finite_part

# In nats: the range within which the work can leave the logs.
_PLAIN_RANGE = 100.0
# In nats. Larger factors would take digits from the teacher's logs, so they go into the kernel.
_LARGEST_OFFSET = 4.0


@dataclass(frozen=True)
class Kernel:
    """A teacher whose columns peak at 1. It is moved itself, since large scales would lose a small step's digits."""

    logs: Tensor  # entries
    values: Tensor
    scales: Tensor  # [B, K]
    hypothesis_prior: Tensor  # [B, N]


@dataclass(frozen=True)
class Point:
    """q(d|h) = exp(offset(d)) kernel(d, h) / totals(h). A short move costs two products with the kernel."""

    problem: Scaling
    kernel: Kernel
    offset: Tensor  # [B, K]
    totals: Tensor  # [B, N]
    unusable: Tensor  # the data that no scale brings into use, [B, K]
    log_use: Tensor  # log f_T
    log_wanted: Tensor  # the equation's other side
    gap: Tensor  # log_wanted - log_use, and 0 for an unusable datum
    is_plain: bool  # whether no datum is so rare that it needs logs

    @staticmethod
    def at(problem: Scaling, scales: Tensor) -> "Point":
        kernel, _ = _kernel(problem, problem.logits(scales), scales, problem.log_hypothesis_prior.exp())
        return _point(problem, kernel, torch.zeros_like(scales), None)

    @property
    def scales(self) -> Tensor:
        return self.kernel.scales + self.offset

    def moved(self, step: Tensor) -> tuple["Point", Tensor]:
        """With the log of the factor by which each column grew, before it was normalised again."""
        kernel, offset, tops = self.kernel, self.offset + step, None
        if float(offset.abs().max()) > _LARGEST_OFFSET:
            logits = kernel.logs + self.problem.layout.rows.spread(offset)
            kernel, tops = _kernel(self.problem, logits, kernel.scales + offset, kernel.hypothesis_prior)
            offset = torch.zeros_like(offset)
        moved = _point(self.problem, kernel, offset, self.unusable)
        growth = (moved.totals / self.totals).log_()
        return moved, growth if tops is None else growth.add_(tops)

    def log_teacher(self) -> Tensor:
        return _log_teacher(self.problem, self.kernel, self.offset, self.totals)

    def agents(self) -> tuple[Tensor, Tensor]:
        """p(h|d) and q(d|h)."""
        rows, columns = self.problem.layout.rows, self.problem.layout.columns
        teacher = (self.kernel.values * rows.spread(self.offset.exp())).mul_(columns.spread(1 / self.totals))
        if not self.is_plain:
            return _exp(self.problem.bayes(self.log_teacher())[0]), teacher
        plan = teacher * columns.spread(self.kernel.hypothesis_prior)
        return plan.mul_(rows.spread(finite_part(self.log_use).neg().exp_())), teacher


def _kernel(problem: Scaling, logits: Tensor, scales: Tensor, hypothesis_prior: Tensor) -> tuple[Kernel, Tensor]:
    """It takes `logits` over, and also returns each column's largest."""
    columns = problem.layout.columns
    tops = finite_part(columns.max(logits))
    logs = logits.sub_(columns.spread(tops))
    return Kernel(logs, _exp(logs), scales, hypothesis_prior), tops


def _point(problem: Scaling, kernel: Kernel, offset: Tensor, unusable: Tensor | None) -> Point:
    rows, columns = problem.layout.rows, problem.layout.columns
    # Only an empty column is under the bound.
    totals = columns.dot(kernel.values, offset.exp()).clamp_min_(SMALLEST)
    log_use = rows.dot(kernel.values, kernel.hypothesis_prior / totals).log_().add_(offset)
    is_plain = _is_plain(log_use if unusable is None else log_use.masked_fill(unusable, 0))
    if not is_plain:
        log_use = problem.bayes(_log_teacher(problem, kernel, offset, totals))[1]
    if unusable is None:
        unusable = log_use.isneginf()
        is_plain = is_plain or _is_plain(log_use.masked_fill(unusable, 0))
    logits = problem.log_data_prior - problem.kappa * (kernel.scales + offset)
    log_wanted = logits.masked_fill_(unusable, -torch.inf).log_softmax(1)
    gap = (log_wanted - log_use).masked_fill_(unusable, 0)
    return Point(problem, kernel, offset, totals, unusable, log_use, log_wanted, gap, is_plain)


def _log_teacher(problem: Scaling, kernel: Kernel, offset: Tensor, totals: Tensor) -> Tensor:
    layout = problem.layout
    return (kernel.logs + layout.rows.spread(offset)).sub_(layout.columns.spread(totals.log()))


def _exp(logs: Tensor) -> Tensor:
    return torch.threshold_(logs.clamp_min(NEGLIGIBLE_LOG).exp_(), 2 * math.exp(NEGLIGIBLE_LOG), 0)


def _is_plain(log_use: Tensor) -> bool:
    return float(log_use.min()) > -_PLAIN_RANGE
