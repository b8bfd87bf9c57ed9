"""An ensemble's plans beside the exact solver's, and that result in words. Nothing here reaches training."""

import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import pandas as pd
import torch
from torch import Tensor

from vcc_lightning._utils.terminal import format_table
from vcc_lightning.agents.base import partner_of
from vcc_lightning.agents.ensemble import Ensemble
from vcc_lightning.datamodules.lexicon import Member
from vcc_lightning.errors import ResultWarning, pluralize
from vcc_lightning.evaluation.perturbation import series_name
from vcc_lightning.exact.api import solve
from vcc_lightning.exact.results import Solution
from vcc_lightning.metrics import format_metrics, lexicon_metrics
from vcc_lightning.objective import plan_gap
from vcc_lightning.recipes.lexicon import SOLVED_CC

# The columns of `member_table` whose mean over the members says nothing.
_NOT_AVERAGED = [*Member._fields, "distance", "exact_distance"]
_EXACT_METRICS = ("loss", "cc", "mutual_information", "plan_gap")
# The paper's own distances to the exact plan are a little under this.
_NOTABLE_L1 = 1e-3
_SAME_CC = 1e-5


def member_means(members: pd.DataFrame) -> dict[str, float]:
    """The mean of each metric in a `member_table`."""
    return members.drop(columns=_NOT_AVERAGED, errors="ignore").mean(skipna=False).to_dict()


@dataclass(frozen=True)
class ExactReference:
    """The exact solver's limit for each of the B members of an ensemble."""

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
    ) -> "ExactReference":
        """Solve `lexicons` [B, K, N]. `first` is the first of them with its labels, for the solver's warnings."""
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always", ResultWarning)
            # The priors are tensors, so the results are too.
            named = solve(first, **settings)
            findings = [str(warning.message) for warning in caught]
            exact = named if len(lexicons) == 1 else solve(lexicons, **settings)
        if named.bottleneck:
            findings.append(f"no plan has both marginals, so the two plans differ: {named.bottleneck}")
        return ExactReference(members, lexicons, settings, exact, findings, is_joint)

    @property
    def exact_plans(self) -> tuple[Tensor, Tensor]:
        teacher, learner = (torch.as_tensor(plan) for plan in (self.exact.teacher_plan, self.exact.learner_plan))
        return teacher.reshape(self.lexicons.shape), learner.reshape(self.lexicons.shape)

    @property
    def converged(self) -> bool:
        return bool(torch.as_tensor(self.exact.converged).all())

    def distances(self, plans: Sequence[Tensor], shard: slice = slice(None)) -> dict[str, Tensor]:
        """ℓ1 from the teacher's and the learner's `plans` [B, K, N] to the exact ones, for the members in `shard`.

        Joint minimisation has no single answer, and so no distances.
        """
        if self.is_joint:
            return {}
        gaps = (plan_gap(plan.cpu(), exact[shard]) for plan, exact in zip(plans, self.exact_plans, strict=True))
        return dict(zip(("l1_to_exact", "learner_l1_to_exact"), gaps, strict=True))

    def exact_metrics(self) -> dict[str, Tensor]:
        """The limit's metrics [B] that are shown beside the networks'."""
        return {name: getattr(self.exact, name).reshape(-1) for name in _EXACT_METRICS}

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

    def member_table(self, ensemble: Ensemble, log_probs: Sequence[Tensor]) -> pd.DataFrame:
        """A row of metrics for each member, from the `log_probs` of the networks' own forward passes."""
        plans = [plan.cpu() for plan in ensemble.plans(*log_probs)]
        exact = {f"exact_{name}": values for name, values in self.exact_metrics().items()}
        return self.table(
            lexicon_metrics(ensemble, *log_probs) | self.distances(plans) | exact | self.movements(plans[0])
        )

    def distance_after(self, rounds: int) -> float:
        """How far exact best responses would be from their limit after so few rounds, as a mean ℓ1."""
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", ResultWarning)
            early = solve(self.lexicons, rounds=rounds, **self.settings)
        return float(plan_gap(torch.as_tensor(early.teacher_plan), self.exact_plans[0]).mean())


def ensemble_table(summary: Mapping[str, Any]) -> str:
    """A run's `summary` as a table, with the networks above the exact solver, and any perturbation trends."""
    members = summary["members"]
    heading = f"Means over {members:,} members:" if members > 1 else "In nats and ℓ1:"
    cells = [[heading, "loss", "cc", "plan_gap", "l1_to_exact"]]
    for label, prefix in (("networks", ""), ("exact alternation", "exact_")):
        loss, cc, gap = (summary[prefix + name] for name in ("loss", "cc", "plan_gap"))
        distance = "" if prefix or summary["l1_to_exact"] is None else f"{summary['l1_to_exact']:.1e}"
        cells.append([f"  {label}", f"{loss:z.6f}", f"{cc:z.6f}", f"{gap:.1e}", distance])
    lines = [format_table(cells), f"  {format_metrics(summary)}"]
    trends = summary["perturbation"]
    if trends and trends["exact"]["slope"] is not None:
        cells = [["Distance against noise:", "slope", "intercept", "R²"]]
        for series, trend in trends.items():
            values = (trend[name] for name in ("slope", "intercept", "r_squared"))
            cells.append([f"  {series_name(series, trends)}", *("" if x is None else f"{x:z.4f}" for x in values)])
        lines += ["", format_table(cells)]
    return "\n".join(lines)


def ensemble_notes(
    summary: Mapping[str, Any],
    findings: Sequence[str],
    *,
    pretrained: bool,
    is_solvers_path: bool,
    unfinished: int,
    distance_after: Callable[[int], float],
) -> list[str]:
    """Sentences on how training ended, and on the solver's `findings` about the lexicon.

    `distance_after` gives the ℓ1 that exact best responses have left after a number of rounds. `is_solvers_path` says
    that the run started from the lexicon and kept its ε and δ, as the exact solver does.
    """
    if summary["frozen"]:
        notes = list(_newcomer_notes(summary, unfinished))
    elif summary["minimisation"] == "joint":
        notes = list(_joint_notes(summary, pretrained, unfinished))
    else:
        notes = list(_alternating_notes(summary, unfinished, distance_after if is_solvers_path else None))
    notes += [f"{finding[0].upper()}{finding[1:]}." for finding in findings]
    if not summary["references_converged"]:
        notes.append("The exact solver did not converge, so the distances to its plans are not reliable.")
    return notes


def _newcomer_notes(summary: Mapping[str, Any], unfinished: int) -> Iterator[str]:
    frozen = summary["frozen"]
    if summary["converged"]:
        yield f"Least squares made the {partner_of(frozen)} the best response to the frozen {frozen}."
    elif summary["converged"] is None:
        yield f"Gradient steps trained the {partner_of(frozen)} against the frozen {frozen}."
    else:
        yield f"{_who(summary, unfinished)} NOT reached the best response to the frozen {frozen}."
    yield "Exact alternation moves both agents, so the distance to it is partly the frozen agent's."


def _alternating_notes(
    summary: Mapping[str, Any], unfinished: int, distance_after: Callable[[int], float] | None
) -> Iterator[str]:
    solved, rounds, largest = summary["solved_by_least_squares"], summary["rounds"], summary["largest_l1_to_exact"]
    played = pluralize(rounds, "round")
    trained = [role for role in ("teacher", "learner") if role not in solved]
    if summary["converged"]:
        yield f"Least squares solved every phase, and the alternation converged within {played}."
    elif not trained:
        yield (
            f"{_who(summary, unfinished)} NOT converged after {played}. To go on, raise trainer.max_steps, or "
            "model.rounds if it is set."
        )
    elif summary["recipe"] == "fast":
        yield (
            f"Gradient steps took over for the {' and the '.join(trained)}, over {played}: least squares needs a "
            "built-in network at least about as wide as the number of its inputs."
        )
    else:
        yield f"Gradient steps played {played}."
    which = "The furthest" if summary["members"] > 1 else "The"
    yield f"{which} teacher's plan is {largest:.1e} from the exact one in ℓ1."
    if distance_after is None:
        yield "The exact solver starts from the lexicon with the final ε and δ. This run did not, so they may differ."
        return
    if summary["converged"] and largest > _NOTABLE_L1:
        yield "So the networks have NOT found the exact solver's limit: their rounding led to another fixed point."
    if trained and summary["l1_to_exact"] > _NOTABLE_L1:
        left = distance_after(rounds)
        if left > summary["l1_to_exact"] / 2:
            yield f"Exact best responses are still {left:.1e} away after {played}: raise model.rounds."
        else:
            yield "The phases were left unsolved: the networks are too small for this lexicon, or need more steps."


def _joint_notes(summary: Mapping[str, Any], pretrained: bool, unfinished: int) -> Iterator[str]:
    excess = summary["cc"] - summary["exact_cc"]
    if summary["converged"]:
        who = "Every member" if summary["members"] > 1 else "Training"
        yield f"{who} stopped at a cc under {SOLVED_CC:g}, within {summary['steps']:,} steps."
    elif abs(excess) <= _SAME_CC < abs(summary["exact_cc"]):
        yield (
            f"The cc is within {_SAME_CC:g} nats of exact alternation's. That is not 0, so the rule to stop at "
            f"{SOLVED_CC:g} does not apply."
        )
    elif summary["converged"] is None:
        yield (
            f"The cc is {abs(excess):.1e} nats {'above' if excess > 0 else 'below'} that of exact alternation. Below "
            "epsilon = 1 there are many local minima, and no rule to stop by."
        )
    else:
        yield (
            f"{_who(summary, unfinished)} NOT converged: the cc is {excess:.1e} nats above the least possible. The "
            "networks are too small for this lexicon, or need more steps."
        )
    yield (
        "Joint minimisation has no single answer: its plans depend on the initial weights. Their mutual information "
        f"is {summary['mutual_information']:z.3f} nats, where exact alternation's is "
        f"{summary['exact_mutual_information']:z.3f}."
    )
    if not pretrained:
        yield "Without model.pretrain, only the lexicon's zeros had any effect."
    elif summary["recipe"] == "fast" and not summary["solved_by_least_squares"]:
        yield "Gradient steps fitted the teacher to the lexicon: least squares needs a wider, built-in network."


def _who(summary: Mapping[str, Any], unfinished: int) -> str:
    if summary["members"] == 1:
        return "Training has"
    return f"{unfinished:,} of {summary['members']:,} members {'has' if unfinished == 1 else 'have'}"
