"""What the three functions share: a checked matrix and priors, as a batch of logs."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from vcc_lightning.errors import InputError
from vcc_lightning.exact.layout import Layout
from vcc_lightning.exact.teacher import TIGHT, Teaching, slack_of
from vcc_lightning.exact.zeros import blocks_of
from vcc_lightning.solver import arguments
from vcc_lightning.solver.arguments import COST, UP_TO_INFINITY, WEIGHT
from vcc_lightning.solver.call import Call
from vcc_lightning.solver.findings import bottlenecks

# The reciprocal's gradient would overflow.
_HARD_BELOW = 1e-150
_PER_DATUM = {"data_prior", "data_costs"}


@dataclass(frozen=True)
class Problem:
    call: Call
    matrix: Tensor  # [B, K, N]
    is_cost: bool  # or else it is a lexicon
    extremes: tuple[float, float]  # of the matrix
    vectors: dict[str, Tensor]  # the priors or costs as they were given, [B, count]
    settings: dict[str, Tensor]  # delta, and epsilon or alpha, [B, 1]
    resolution: float  # a mismatch between the priors that is only their rounding

    @staticmethod
    def of(name: str, given: Any, vectors: dict[str, Any], settings: dict[str, Any]) -> "Problem":
        """Check the matrix called `name`, and the other arguments under their names."""
        matrix = arguments.matrix(name, given, COST if name == "cost" else WEIGHT)
        if name != "cost" and not matrix.extremes[0] and bool((empty := matrix.values.amax((-2, -1)) == 0).any()):
            raise InputError(f"{arguments.entry(name, empty)} is all zeros")
        lines = {}
        for key, values in vectors.items():
            side = (matrix.data, "datum") if key in _PER_DATUM else (matrix.hypotheses, "hypothesis")
            lines[key] = (arguments.costs if key == "data_costs" else arguments.prior)(key, values, *side)
        numbers = {
            key: arguments.setting(key, value, WEIGHT if key == "epsilon" else UP_TO_INFINITY)
            for key, value in settings.items()
        }
        batches = {name: matrix.values.shape[:-2]} | {key: values.shape[:-1] for key, values in lines.items()}
        batches |= {key: values.shape for key, values in numbers.items()}
        call = Call.of([given, *vectors.values(), *settings.values()], matrix, batches)
        return Problem(
            call,
            call.flat(matrix.values, 2),
            name == "cost",
            matrix.extremes,
            {key: call.flat(values, 1) for key, values in lines.items()},
            {key: call.flat(values, 0) for key, values in numbers.items()},
            1e-6 if any(line.is_floating_point() and line.itemsize < 8 for line in lines.values()) else 1e-11,
        )

    @property
    def has_zeros(self) -> bool:
        """Whether the matrix rules out some pair."""
        return self.extremes[1] == torch.inf if self.is_cost else self.extremes[0] == 0

    @cached_property
    def layout(self) -> Layout:
        if not self.has_zeros:
            return Layout((self.matrix.shape[1], self.matrix.shape[2]))
        return Layout.around(self.matrix < torch.inf if self.is_cost else self.matrix > 0)

    @cached_property
    def logs(self) -> Tensor:
        """Entries: the log-lexicon, or minus the cost."""
        entries = self.layout.pack(self.matrix)
        return -entries if self.is_cost else log_of(entries)

    @property
    def priors(self) -> dict[str, Tensor]:
        return {name: values for name, values in self.vectors.items() if name != "data_costs"}

    def teaching(
        self, logs: Tensor, log_data_prior: Tensor, log_hypothesis_prior: Tensor, *, with_blocks: bool = False
    ) -> tuple[Teaching, Any]:
        """The teacher's side of the problem on the support of `logs`, and the bottlenecks if it needs its blocks."""
        alpha, slack = self._alpha_and_slack()
        delta, blocks = self.settings["delta"], None
        if not delta.requires_grad and not bool(delta.any()):
            # Nothing can move it from 1, which leaves each teacher step a plain formula.
            slack = slack.detach()
        if bool((coupled := alpha.isinf() & (delta > 0)).any()):
            hard = "epsilon = 0" if "epsilon" in self.settings else "alpha = inf"
            instead = "epsilon = 1e-6" if "epsilon" in self.settings else "alpha = 1e6"
            raise InputError(
                f"{self.call.member(arguments.first(coupled))}{hard} needs delta = 0, since with more it has no "
                f"single answer: try {instead}"
            )
        log_priors = log_data_prior.log_softmax(1), log_hypothesis_prior.log_softmax(1)
        if with_blocks or bool((slack < TIGHT).any()):
            blocks = blocks_of(self.layout, logs, *log_priors)
        teaching = Teaching(self.layout, *log_priors, alpha, slack, blocks)
        return teaching, bottlenecks(self.call, teaching, delta, self.resolution)

    def _alpha_and_slack(self) -> tuple[Tensor, Tensor]:
        delta = self.settings["delta"]
        if "alpha" in self.settings:
            alpha = self.settings["alpha"]
            ratio = alpha.masked_fill(alpha.isinf(), 0) * delta.masked_fill(delta.isinf(), 0)
            return alpha, (1 / (1 + ratio)).masked_fill(delta.isinf(), 0)
        epsilon = self.settings["epsilon"]
        hard = epsilon < _HARD_BELOW
        return (1 / epsilon.masked_fill(hard, 1)).masked_fill(hard, torch.inf), slack_of(epsilon, delta)


def log_of(weights: Tensor) -> Tensor:
    """A zero is part of the problem's form, so its gradient is 0."""
    if not weights.requires_grad:
        return weights.log()
    zero = weights == 0
    return weights.masked_fill(zero, 1).log().masked_fill_(zero, -torch.inf)
