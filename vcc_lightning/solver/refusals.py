"""The gradients that a result lacks. Asking for one raises, and every other input is joined to the result."""

from collections.abc import Callable
from typing import Any

from torch import Tensor

from vcc_lightning.exact.gradients import guarded
from vcc_lightning.exact.teacher import Teaching
from vcc_lightning.solver.findings import is_on_edge, is_split
from vcc_lightning.solver.problem import Problem


def refusals(problem: Problem, teaching: Teaching, log_teacher: Tensor, *, limit_of: Tensor | None = None) -> Tensor:
    """A zero to add to the results. For a limit, `limit_of` is the log-lexicon."""
    settings, priors = problem.settings, problem.vectors
    delta, hard = settings["delta"][:, 0], teaching.hard
    log_teacher, constrained = log_teacher.detach(), delta.isinf()
    rules: list[tuple[Tensor, Callable[[], Any], str]] = [
        # Above and below ε = 1 a limit forgets the weights, and their gradient is 0.
        (problem.logs, lambda: False, ""),
        (settings["delta"], constrained.any, "delta at inf"),
        *((values, hard.any, f"{name} for the hard teacher") for name, values in settings.items()),
    ]

    def split() -> Tensor:
        return constrained.any() and (constrained & is_split(teaching, log_teacher)).any()

    reason = "at delta = inf: the plan is in separate pieces, and each must keep its two priors equal"
    rules += [(values, split, f"{name} {reason}") for name, values in priors.items()]
    if limit_of is not None:
        at_one = settings["epsilon"][:, 0] == 1

        def on_edge() -> Tensor:
            return at_one.any() and (at_one & is_on_edge(teaching, limit_of.isfinite(), log_teacher)).any()

        reason = "here: an entry only just vanishes in the limit, which has a corner at these priors"
        rules += [(values, on_edge, f"{name} {reason}") for name, values in priors.items()]
        rules += [(settings["epsilon"], at_one.any, "epsilon at 1, where the limit jumps: give a number of rounds")]
    zero = log_teacher.new_zeros(())
    for source, refuse, why in rules:
        zero = guarded(zero, source, refuse, why)
    return zero
