"""A run's summary in words."""

from collections.abc import Iterator, Mapping
from typing import Any

from vcc_lightning.usage import unused_data

# Gaps below this are within what two searches, or two samples, differ by.
NOTABLE_NATS = 0.02
_SILENT_NATS = 0.01
_OTHER_ROWS = ("held-out rows", "validation rows")


def score_table(summary: Mapping[str, Any]) -> str:
    """The trained result above its two references."""
    names = ("loss",) if summary["cc"] is None else ("loss", "cc")
    rows = {
        "trained teacher and learner": "",
        "best teacher for this learner": "best_teacher_",
        "best Gaussian pair found": "best_gaussian_",
    }
    lines = [
        f"In nats, on {summary['scored_points']:,} {summary['scored_on']}:".ljust(34)
        + "".join(f"{n:>10}" for n in names)
    ]
    for label, prefix in rows.items():
        lines.append(f"  {label:<32}" + "".join(f"{_shown(summary[prefix + name]):>10}" for name in names))
    terms = ("distortion", "rate", "mutual_information", "marginal_kl")
    lines.append("  " + ", ".join(f"{name} {_shown(summary[name])}" for name in terms))
    if summary["scored_on"] in _OTHER_ROWS:
        lines.append(f"  loss on the training rows {_shown(summary['training_loss'])}")
    return "\n".join(lines)


def notes(summary: Mapping[str, Any], *, delta: float) -> list[str]:
    """What the gaps to the references mean, and whatever else a reader of the numbers should know."""
    return [*_gaps(summary, delta), *_cautions(summary)]


def _gaps(summary: Mapping[str, Any], delta: float) -> Iterator[str]:
    teacher_gap = summary["loss"] - summary["best_teacher_loss"]
    learner_gap = summary["best_teacher_loss"] - summary["best_gaussian_loss"]
    few_rows = summary["scored_on"] in _OTHER_ROWS and summary["scored_points"] < 1_000
    chance = f" On {summary['scored_points']} {summary['scored_on']}, chance alone can do that." if few_rows else ""
    sampled = summary["scored_on"] != "rows"
    bias = delta * (len(summary["data_use"]) - 1) / (2 * summary["scored_points"]) if sampled else 0
    if teacher_gap > NOTABLE_NATS and teacher_gap < 3 * bias:
        yield (
            f"The teacher is {teacher_gap:.3f} nats short of the best response to its learner, which is fitted to "
            f"the scored points. Their sampling error alone adds about {bias:.3f} at this δ."
        )
    elif teacher_gap > NOTABLE_NATS:
        yield (
            f"The teacher is {teacher_gap:.3f} nats short of the best response to its learner: its network is "
            f"too small, or it needs more steps.{chance}"
        )
    if learner_gap > NOTABLE_NATS:
        yield (
            f"The learner is {learner_gap:.3f} nats short of the best Gaussians found: it sits in a local minimum, "
            f"or its network or its teacher holds it back.{chance}"
        )
    elif learner_gap < -NOTABLE_NATS:
        yield f"The learner is {-learner_gap:.3f} nats better than any that the reference's search found.{chance}"
    if teacher_gap <= NOTABLE_NATS and abs(learner_gap) <= NOTABLE_NATS:
        price = summary["cc"] is not None and summary["cc"] > NOTABLE_NATS
        yield f"Each agent is within {NOTABLE_NATS} nats of its reference." + (
            " The cc that remains is the price of these settings, not a failure of training." if price else ""
        )


def _cautions(summary: Mapping[str, Any]) -> Iterator[str]:
    use = summary["data_use"]
    information = summary.get("training_mutual_information", summary["mutual_information"])
    if len(use) > 1 and information < _SILENT_NATS:
        speaks = summary["best_gaussian_mutual_information"] >= _SILENT_NATS
        failed = speaks and summary["loss"] - summary["best_gaussian_loss"] > NOTABLE_NATS
        yield "The teacher is silent: its choice of datum says nothing about the hypothesis. " + (
            "The best Gaussian pair does better by speaking, so training or the networks' size is the cause."
            if failed
            else "The best Gaussian pair does no better, so these settings give nothing to gain by speaking."
        )
    unused = unused_data(use)
    if unused:
        yield (
            f"The teacher leaves {_data(unused)} unused. Lower model.vocabulary_size, or raise model.delta "
            "under a fixed data prior."
        )
    on_floor = [datum for datum in summary["data_on_floor"] if datum not in unused]
    if on_floor:
        yield (
            f"The learner rests on the variance floor for {_data(on_floor)}, so the loss depends on that floor. "
            "Repeated values or dependent columns do this: leave such columns out, lower model.vocabulary_size "
            "or set model.learner.variance_floor."
        )
    if not summary["references_converged"]:
        yield "The references had not converged, so the best losses may be lower than those shown."


def _data(indices: list[int]) -> str:
    return f"{'datum' if len(indices) == 1 else 'data'} {', '.join(map(str, indices))}"


def _shown(value: float) -> str:
    return f"{value:z.4f}"
