"""An ensemble's plans beside the exact solver's, member by member. Nothing here reaches training."""

import warnings
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import pandas as pd
import torch
from torch import Tensor

from vcc_lightning.agents.ensemble import Ensemble
from vcc_lightning.errors import ResultWarning
from vcc_lightning.lexicons import Member
from vcc_lightning.objective import plan_gap
from vcc_lightning.solver.api import solve
from vcc_lightning.solver.results import Solution

# The columns of `members_of` whose mean over the members says nothing.
_NOT_AVERAGED = [*Member._fields, "distance", "exact_distance"]
_BESIDE = ("loss", "cc", "mutual_information", "plan_gap")


def means(members: pd.DataFrame) -> dict[str, float]:
    return members.drop(columns=_NOT_AVERAGED, errors="ignore").mean(skipna=False).to_dict()


@dataclass(frozen=True)
class Comparison:
    members: Mapping[int, Member]
    lexicons: Tensor  # [B, K, N]
    settings: Mapping[str, Any]  # ε, δ and the priors, as `solve` takes them
    exact: Solution  # of tensors
    findings: list[str]  # what the solver has to say about the lexicon
    is_joint: bool

    @staticmethod
    def of(
        members: Mapping[int, Member],
        lexicons: Tensor,
        first: pd.DataFrame,
        settings: Mapping[str, Any],
        *,
        is_joint: bool,
    ) -> "Comparison":
        """`first` is the first lexicon with its labels. All members share its zeros, and so its findings."""
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always", ResultWarning)
            # The priors are tensors, so the results are too.
            named = solve(first, **settings)
            findings = [str(warning.message) for warning in caught]
            exact = named if len(lexicons) == 1 else solve(lexicons, **settings)
        if named.bottleneck:
            findings.append(f"no plan has both marginals, so the two plans differ: {named.bottleneck}")
        return Comparison(members, lexicons, settings, exact, findings, is_joint)

    @property
    def exact_plans(self) -> tuple[Tensor, Tensor]:
        return self.exact.teacher_plan.reshape(self.lexicons.shape), self.exact.learner_plan.reshape(
            self.lexicons.shape
        )

    def distances(self, plans: Sequence[Tensor], share: slice = slice(None)) -> dict[str, Tensor]:
        """ℓ1 from the teacher's and the learner's `plans` [B, K, N] to the exact ones, for the members in `share`.

        Joint minimisation has no single answer, and so no distances.
        """
        if self.is_joint:
            return {}
        gaps = (plan_gap(plan.cpu(), exact[share]) for plan, exact in zip(plans, self.exact_plans, strict=True))
        return dict(zip(("l1_to_exact", "learner_l1_to_exact"), gaps, strict=True))

    def exact_metrics(self) -> dict[str, Tensor]:
        """Those that stand beside the networks', [B]."""
        return {name: getattr(self.exact, name).reshape(-1) for name in _BESIDE}

    def movements(self, teacher_plans: Tensor) -> dict[str, Tensor]:
        """How far each member's plan, and its exact plan, are from those of its repeat without noise, [B]."""
        members = list(self.members.values())
        if len(members) == 1 or not any(member.noise_scale for member in members):
            return {}
        unperturbed = {member.repeat: at for at, member in enumerate(members) if not member.noise_scale}
        bases = torch.tensor([unperturbed[member.repeat] for member in members])
        plans = {"distance": teacher_plans, "exact_distance": self.exact_plans[0]}
        return {name: plan_gap(plan, plan[bases]) for name, plan in plans.items()}

    def table(self, columns: Mapping[str, Tensor]) -> pd.DataFrame:
        """A row for each member, with its fields and its values in `columns`."""
        numbers = {name: values.cpu().numpy() for name, values in columns.items()}
        rows = pd.DataFrame(list(self.members.values())).assign(**numbers)
        return rows.set_axis(pd.Index(self.members, name="member"))

    def members_of(self, ensemble: Ensemble, tables: Sequence[Tensor]) -> pd.DataFrame:
        """All that is known of each member, from the `tables` of the networks' own forward passes."""
        plans = [plan.cpu() for plan in ensemble.plans(*tables)]
        exact = {f"exact_{name}": values for name, values in self.exact_metrics().items()}
        return self.table(ensemble.metrics(*tables) | self.distances(plans) | exact | self.movements(plans[0]))

    def distance_after(self, rounds: int) -> float:
        """How far exact best responses would be from their limit after so few rounds, as a mean ℓ1."""
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", ResultWarning)
            early = solve(self.lexicons, rounds=rounds, **self.settings)
        return float(plan_gap(early.teacher_plan, self.exact_plans[0]).mean())
