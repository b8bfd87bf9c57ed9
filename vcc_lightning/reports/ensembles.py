"""The summary of a run on a lexicon, in words."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from vcc_lightning.agents.base import partner_of
from vcc_lightning.errors import counted
from vcc_lightning.recipes.discrete import SOLVED_CC
from vcc_lightning.reports.trends import series_name

# The paper's own distances to the exact plan are a little under this.
_NOTABLE_L1 = 1e-3
_NOTABLE_NATS = 1e-5


def ensemble_table(summary: Mapping[str, Any]) -> str:
    """The networks above the exact solver, and the perturbation's trends if there are any."""
    members = summary["members"]
    heading = f"Means over {members:,} members:" if members > 1 else "In nats and ℓ1:"
    lines = [f"{heading:<26}{'loss':>11}{'cc':>11}{'plan_gap':>11}{'l1_to_exact':>13}"]
    for label, prefix in (("networks", ""), ("exact alternation", "exact_")):
        loss, cc, gap = (summary[prefix + name] for name in ("loss", "cc", "plan_gap"))
        distance = "" if prefix or summary["l1_to_exact"] is None else f"{summary['l1_to_exact']:.1e}"
        lines.append(f"  {label:<24}{loss:z11.6f}{cc:z11.6f}{gap:11.1e}{distance:>13}".rstrip())
    terms = ("distortion", "rate", "mutual_information", "marginal_kl", "success")
    lines.append("  " + ", ".join(f"{name} {summary[name]:z.4f}" for name in terms))
    trends = summary["perturbation"]
    if trends and trends["exact"]["slope"] is not None:
        lines += ["", f"{'Distance against noise:':<26}{'slope':>11}{'intercept':>11}{'R²':>11}"]
        for series, trend in trends.items():
            cells = (
                "" if trend[name] is None else f"{trend[name]:z.4f}" for name in ("slope", "intercept", "r_squared")
            )
            lines.append(f"  {series_name(series, trends):<24}" + "".join(f"{cell:>11}" for cell in cells))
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
    """`distance_after` gives the ℓ1 that exact best responses have left after a number of rounds.

    `is_solvers_path` says that the run started from the lexicon and kept its ε and δ, as the exact solver does.
    """
    if summary["frozen"]:
        notes = list(_newcomer(summary, unfinished))
    elif summary["minimisation"] == "joint":
        notes = list(_joint(summary, pretrained, unfinished))
    else:
        notes = list(_alternating(summary, unfinished, distance_after if is_solvers_path else None))
    notes += [f"{finding[0].upper()}{finding[1:]}." for finding in findings]
    if not summary["references_converged"]:
        notes.append("The exact solver did not converge, so the distances to its plans are not reliable.")
    return notes


def _newcomer(summary: Mapping[str, Any], unfinished: int) -> Iterator[str]:
    frozen = summary["frozen"]
    if summary["converged"]:
        yield f"Least squares made the {partner_of(frozen)} the best response to the frozen {frozen}."
    elif summary["converged"] is None:
        yield f"Gradient steps trained the {partner_of(frozen)} against the frozen {frozen}."
    else:
        yield f"{_who(summary, unfinished)} NOT reached the best response to the frozen {frozen}."
    yield "Exact alternation moves both agents, so the distance to it is partly the frozen agent's."


def _alternating(
    summary: Mapping[str, Any], unfinished: int, distance_after: Callable[[int], float] | None
) -> Iterator[str]:
    solved, rounds, largest = summary["solved_by_least_squares"], summary["rounds"], summary["largest_l1_to_exact"]
    played = counted(rounds, "round")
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


def _joint(summary: Mapping[str, Any], pretrained: bool, unfinished: int) -> Iterator[str]:
    excess = summary["cc"] - summary["exact_cc"]
    if summary["converged"]:
        who = "Every member" if summary["members"] > 1 else "Training"
        yield f"{who} stopped at a cc under {SOLVED_CC:g}, within {summary['steps']:,} steps."
    elif abs(excess) <= _NOTABLE_NATS < abs(summary["exact_cc"]):
        yield (
            f"The cc is within {_NOTABLE_NATS:g} nats of exact alternation's. That is not 0, so the rule to stop at "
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
