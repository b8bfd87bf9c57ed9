"""The checked arguments of a call, and the problems that they pose for the solver."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import pandas as pd
import torch
from torch import Tensor

from vcc_lightning.errors import InputError, require_at_most
from vcc_lightning.exact.alternation import AlternationProblem
from vcc_lightning.exact.best_response import TIGHT, TeacherProblem, slack_of
from vcc_lightning.exact.conversion import (
    COST,
    UP_TO_INFINITY,
    WEIGHT,
    Converter,
    LabelledMatrix,
    as_costs,
    as_lexicon,
    as_matrix,
    as_prior,
    as_setting,
    entry_name,
    first_true,
)
from vcc_lightning.exact.diagnostics import find_bottlenecks, is_on_edge, is_split, name_first_selected
from vcc_lightning.exact.gradients import forbid_gradient
from vcc_lightning.exact.layout import Layout
from vcc_lightning.exact.zeros import blocks_of
from vcc_lightning.objective import LARGEST_EPSILON
from vcc_lightning.tables.lexicon import describe_totals

# The reciprocal's gradient would overflow.
_HARD_BELOW = 1e-150
_PER_DATUM = {"data_prior", "data_costs"}


@dataclass(frozen=True)
class SolverInput:
    """A matrix, priors and settings, checked and broadcast to one float64 batch of B members."""

    converter: Converter
    matrix: Tensor  # [B, K, N], or the entries of `stored`
    is_cost: bool  # or else it is a lexicon
    extremes: tuple[float, float]  # of the matrix
    vectors: dict[str, Tensor]  # the priors or costs as they were given, [B, count]
    settings: dict[str, Tensor]  # delta, and epsilon or alpha, [B, 1]
    resolution: float  # a mismatch between the priors that is only their rounding
    stored: Layout | None = None  # of `matrix`, if the solver must keep to it
    given_logs: Tensor | None = None  # [B, K, N], of a lexicon that was given as logs

    @staticmethod
    def of(
        name: str,
        given: Any,
        vectors: dict[str, Any],
        settings: dict[str, Any],
        others: dict[str, torch.Size] | None = None,
        sparse: bool | None = False,
        dtype: torch.dtype = torch.float64,
    ) -> "SolverInput":
        """Check the matrix called `name`, and the other arguments under their names.

        `others` has the batch shapes of any arguments that were checked elsewhere. `dtype` is that of the matrix.
        """
        matrix = given
        if not isinstance(given, LabelledMatrix):
            matrix = as_matrix(name, given, COST) if name == "cost" else as_lexicon(name, given, sparse)
        if name != "cost" and not matrix.extremes[0] and bool((empty := matrix.values.amax((-2, -1)) == 0).any()):
            raise InputError(f"{entry_name(name, empty)} is all zeros")
        lines = {}
        for key, values in vectors.items():
            side = (matrix.data, "datum") if key in _PER_DATUM else (matrix.hypotheses, "hypothesis")
            lines[key] = (as_costs if key == "data_costs" else as_prior)(key, values, *side)
        numbers = {
            key: as_setting(key, value, WEIGHT if key == "epsilon" else UP_TO_INFINITY)
            for key, value in settings.items()
        }
        if "epsilon" in numbers:
            # A cost has units, and ε has the same.
            scale = max([1.0, *(abs(value) for value in matrix.extremes if name == "cost" and value < math.inf)])
            require_at_most("epsilon", float(numbers["epsilon"].detach().max()), LARGEST_EPSILON * scale)
        batches = {name: matrix.values.shape[:-2]} | {key: values.shape[:-1] for key, values in lines.items()}
        batches |= {key: values.shape for key, values in numbers.items()} | (others or {})
        converter = Converter.of([*vectors.values(), *settings.values()], matrix, batches)
        if name != "cost" and isinstance(given, pd.DataFrame) and matrix.values.ndim == 2:
            values = given.to_numpy(float) if matrix.pattern else matrix.values.numpy()
            weights = pd.DataFrame(values, matrix.data, matrix.hypotheses, copy=False)
            converter.notes.extend(
                f"{total}, but is taken as part of the lexicon" for total in describe_totals(weights)
            )
        elif name != "cost" and isinstance(given, pd.Series):
            converter.notes.extend(f"{total}, but is taken as part of the lexicon" for total in describe_totals(given))
        return SolverInput(
            converter,
            converter.to_batch(matrix.values, 2, dtype),
            name == "cost",
            matrix.extremes,
            {key: converter.to_batch(values, 1) for key, values in lines.items()},
            {key: converter.to_batch(values, 0) for key, values in numbers.items()},
            1e-6 if any(line.is_floating_point() and line.itemsize < 8 for line in lines.values()) else 1e-11,
            matrix.pattern.layout if matrix.pattern else None,
            None if matrix.logs is None else converter.to_batch(matrix.logs, 2, dtype),
        )

    @property
    def has_zeros(self) -> bool:
        """Whether the matrix rules out some pair."""
        return self.extremes[1] == torch.inf if self.is_cost else self.extremes[0] == 0

    @cached_property
    def layout(self) -> Layout:
        if self.stored or not self.has_zeros:
            return self.stored or Layout(self.converter.shape)
        return Layout.for_support(self.matrix < torch.inf if self.is_cost else self.matrix > 0)

    @cached_property
    def logs(self) -> Tensor:
        """The stored entries of the log-lexicon, or of minus the cost."""
        if self.given_logs is not None:
            return self.layout.pack(self.given_logs)
        entries = self.matrix if self.stored else self.layout.pack(self.matrix)
        return -entries if self.is_cost else safe_log(entries)

    def in_float64(self) -> "SolverInput":
        logs = None if self.given_logs is None else self.given_logs.double()
        return replace(self, matrix=self.matrix.double(), given_logs=logs)

    @property
    def priors(self) -> dict[str, Tensor]:
        return {name: values for name, values in self.vectors.items() if name != "data_costs"}

    def over_contexts(self, names: Sequence[Any]) -> "SolverInput":
        """These arguments for the contexts `names`. The lexicons are dense, since a question widens a support."""
        return replace(self, converter=replace(self.converter, contexts=names), stored=Layout(self.converter.shape))

    def repeated(self, times: int) -> "SolverInput":
        """The same arguments with each member `times` in a row, once for each of its contexts."""
        if times == 1:
            return self
        vectors, settings = (
            {name: values.repeat_interleave(times, 0) for name, values in group.items()}
            for group in (self.vectors, self.settings)
        )
        return replace(self, converter=replace(self.converter, by_context=True), vectors=vectors, settings=settings)

    def teacher_problem(
        self, logs: Tensor, log_data_prior: Tensor, log_hypothesis_prior: Tensor, *, with_blocks: bool = False
    ) -> tuple[TeacherProblem, Any]:
        """The teacher's problem on the support of `logs`, and each member's bottleneck if the blocks were needed."""
        alpha, slack = self._alpha_and_slack()
        delta, blocks = self.settings["delta"], None
        if not delta.requires_grad and not bool(delta.any()):
            # Nothing can move it from 1, which leaves each teacher step a plain formula.
            slack = slack.detach()
        if bool((coupled := alpha.isinf() & (delta > 0)).any()):
            hard = "epsilon = 0" if "epsilon" in self.settings else "alpha = inf"
            instead = "epsilon = 1e-6" if "epsilon" in self.settings else "alpha = 1e6"
            raise InputError(
                f"{self.converter.member_prefix(first_true(coupled))}{hard} needs delta = 0, since with more it has no "
                f"single answer: try {instead}"
            )
        log_priors = log_data_prior.log_softmax(1), log_hypothesis_prior.log_softmax(1)
        if with_blocks or bool((slack < TIGHT).any()):
            blocks = blocks_of(self.layout, logs, *log_priors)
        teacher_problem = TeacherProblem(self.layout, *log_priors, alpha, slack, blocks)
        return teacher_problem, find_bottlenecks(self.converter, teacher_problem, delta, self.resolution)

    def _alpha_and_slack(self) -> tuple[Tensor, Tensor]:
        delta = self.settings["delta"]
        if "alpha" in self.settings:
            alpha = self.settings["alpha"]
            ratio = alpha.masked_fill(alpha.isinf(), 0) * delta.masked_fill(delta.isinf(), 0)
            return alpha, (1 / (1 + ratio)).masked_fill(delta.isinf(), 0)
        epsilon = self.settings["epsilon"]
        hard = epsilon < _HARD_BELOW
        return (1 / epsilon.masked_fill(hard, 1)).masked_fill(hard, torch.inf), slack_of(epsilon, delta)


def safe_log(weights: Tensor, *, has_zeros: bool = False) -> Tensor:
    """log `weights`, with a gradient of 0 at a zero, which is part of the problem's form."""
    if not weights.requires_grad:
        if not has_zeros:
            return weights.log()
        # The log of 0 takes ten times as long as another, and log(½) / 0 is the same.
        present = weights.sign()
        return (1 - present).div_(2).add_(weights).log_().div_(present.abs_())
    zero = weights == 0
    return weights.masked_fill(zero, 1).log().masked_fill_(zero, -torch.inf)


def forbid_undefined_gradients(
    problem: SolverInput, teacher_problem: TeacherProblem, log_teacher: Tensor, *, limit_of: Tensor | None = None
) -> Tensor:
    """A zero to add to the results, whose backward pass raises for any gradient that does not exist.

    It also joins every input to the results. For a limit, `limit_of` is the log-lexicon.
    """
    settings, priors = problem.settings, problem.vectors
    delta, hard = settings["delta"][:, 0], teacher_problem.hard
    log_teacher, constrained = log_teacher.detach(), delta.isinf()
    rules: list[tuple[Tensor, Callable[[], Any], str]] = [
        # Above and below ε = 1 a limit forgets the weights, and their gradient is 0.
        (problem.logs, lambda: False, ""),
        (settings["delta"], constrained.any, "delta at inf"),
        *((values, hard.any, f"{name} for the hard teacher") for name, values in settings.items()),
    ]

    def split() -> Tensor:
        return constrained.any() and (constrained & is_split(teacher_problem, log_teacher)).any()

    reason = "at delta = inf: the plan is in separate pieces, and each must keep its two priors equal"
    rules += [(values, split, f"{name} {reason}") for name, values in priors.items()]
    if limit_of is not None:
        at_one = settings["epsilon"][:, 0] == 1

        def on_edge() -> Tensor:
            return at_one.any() and (at_one & is_on_edge(teacher_problem, limit_of.isfinite(), log_teacher)).any()

        reason = "here: an entry only just vanishes in the limit, which has a corner at these priors"
        rules += [(values, on_edge, f"{name} {reason}") for name, values in priors.items()]
        rules += [(settings["epsilon"], at_one.any, "epsilon at 1, where the limit jumps: give a number of rounds")]
    zero = log_teacher.new_zeros(())
    for source, refuse, why in rules:
        zero = forbid_gradient(zero, source, refuse, why)
    return zero


def alternation_of(problem: SolverInput, start: str = "teacher") -> tuple[AlternationProblem, Any]:
    """The alternation that starts from the lexicon of `problem`, and each member's bottleneck."""
    log_lexicon, *log_priors = _without_idle_lines(problem)
    teacher_problem, bottleneck = problem.teacher_problem(log_lexicon, *log_priors, with_blocks=True)
    epsilon, delta = problem.settings["epsilon"], problem.settings["delta"]
    return AlternationProblem(teacher_problem, log_lexicon, epsilon, delta, start == "learner"), bottleneck


def _without_idle_lines(problem: SolverInput) -> tuple[Tensor, Tensor, Tensor]:
    """The log-lexicon and both log-priors, with -∞ for each datum and hypothesis that can play no part."""
    converter, rows, columns = problem.converter, problem.layout.rows, problem.layout.columns
    log_data_prior, log_hypothesis_prior = map(safe_log, problem.vectors.values())
    weightless = log_data_prior.isneginf(), log_hypothesis_prior.isneginf()
    logs = mask_logs(mask_logs(problem.logs, rows.broadcast(weightless[0])), columns.broadcast(weightless[1]))
    idle = rows.max(logs).isneginf(), columns.max(logs).isneginf()
    log_priors = mask_logs(log_data_prior, idle[0]), mask_logs(log_hypothesis_prior, idle[1])
    require_something_left(problem, log_priors[1])
    for kind, chosen, reason in (
        ("datum", weightless[0], "with a prior of 0"),
        ("hypothesis", weightless[1], "with a prior of 0"),
        ("datum", idle[0] & ~weightless[0], "true of no hypothesis"),
        ("hypothesis", idle[1] & ~weightless[1], "described by no datum"),
    ):
        if bool(chosen.any()):
            names = name_first_selected(converter, chosen, kind)
            converter.add_warning(
                chosen.any(1), f"left out {names}, {reason}: the priors are renormalised over the rest"
            )
    return logs, *log_priors


def require_something_left(problem: SolverInput, log_hypothesis_prior: Tensor) -> None:
    empty = log_hypothesis_prior.isneginf().all(1)
    if bool(empty.any()):
        member = problem.converter.member_prefix(first_true(empty))
        raise InputError(f"{member}lexicon is zero wherever {' and '.join(problem.priors)} give any weight")


def mask_logs(logs: Tensor, absent: Tensor) -> Tensor:
    """`logs` with -∞ where `absent` is true."""
    return logs.masked_fill(absent, -torch.inf) if bool(absent.any()) else logs
