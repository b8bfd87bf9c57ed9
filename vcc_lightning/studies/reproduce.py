"""`vcc reproduce`: the trials behind the paper's tables, and a report on the claims of its supplement."""

import time
from collections.abc import Iterable, Sequence
from contextlib import nullcontext
from pathlib import Path

import pandas as pd
import torch
from torch import Tensor

from vcc_lightning import __version__
from vcc_lightning._utils.files import display_path
from vcc_lightning._utils.seeding import seeded_generator
from vcc_lightning._utils.terminal import format_duration
from vcc_lightning.callbacks.checkpointing import StopSignals
from vcc_lightning.callbacks.figures import FIGURE_FILE, PLANS_FIGURE
from vcc_lightning.callbacks.summary import MEMBERS_FILE
from vcc_lightning.errors import RunError, format_range
from vcc_lightning.exact.api import best_teacher, solve
from vcc_lightning.objective import compute_terms, plan_gap
from vcc_lightning.studies.figure6 import figure6_section, figure6_trials
from vcc_lightning.studies.report import REPORT_FILE, Claim, ReportFigure, ReportTable, Section, write_report
from vcc_lightning.studies.trials import Trial, claimed_folder, preset_trial, run_trials
from vcc_lightning.studies.workers import Workers, divide_resources

_RECIPES = {
    "fast": "the fast recipe, which solves for what it can and takes gradient steps for the rest",
    "paper": "the paper's own recipe of gradient steps",
}
# Size: mean and standard deviation of the ℓ1 distance, from Table 1 of Hao, Jhaveri and Shafto (2023).
PAPER_TABLE1 = {5: (3e-4, 9e-5), 10: (2e-4, 6e-5), 20: (2e-4, 5e-5), 40: (3e-4, 6e-5), 80: (6e-4, 1e-4)}
_SEEDS = {"fast": 5, "paper": 3}
_TABLE2_COLUMNS = {
    "cc": "Trained cc",
    "best_teacher_cc": "Best teacher for this learner",
    "best_gaussian_cc": "Best Gaussian pair found",
    "mutual_information": "Mutual information",
}
_SIZE, _ROUNDS, _ROUNDING = 10, 5, 1e-12
_EPSILON, _DELTA = 0.7, 0.5
_DELTAS = (1e0, 1e1, 1e2, 1e4, 1e6)


def reproduce(study: str, recipe: str, out: Path, worker_count: int | None = None) -> None:
    """Run what is left of `study` ("all", or one part of the paper) under `recipe`, and write its report in `out`.

    Several runs go at once if there are several GPUs, or if `worker_count` asks for it.
    """
    parts = {
        "table1": (table1_trials, table1_section),
        "perturbation": (figure6_trials, figure6_section),
        "gaussians": (table2_trials, table2_section),
    }
    chosen, started = list(parts.values()) if study == "all" else [parts[study]], time.monotonic()
    count = worker_count or torch.cuda.device_count()
    with (
        claimed_folder(out, {"study": study, "recipe": recipe}),
        Workers(divide_resources(count, with_gpus=True) if count > 1 else []) as workers,
        StopSignals(workers.stop) if workers else nullcontext(),
    ):
        trials = {section: make_trials(recipe, out / "runs") for make_trials, section in chosen}
        for trial, failure in run_trials([trial for own in trials.values() for trial in own], out, workers):
            if failure:
                raise RunError(f"{trial.name}: {failure.cause}. The same command picks up where it stopped")
        sections = [section(own) for section, own in trials.items()] + ([theorems_section()] if study == "all" else [])
        _write_report(sections, recipe, out)
    print(f"\nDone in {format_duration(time.monotonic() - started)}. The report is {display_path(out / REPORT_FILE)}")


def _write_report(sections: list[Section], recipe: str, out: Path) -> None:
    text = (
        "The supplement of Hao, Jhaveri and Shafto, “Common Ground in Cooperative Communication” (NeurIPS 2023), "
        f"reproduced by vcc_lightning {__version__} with {_RECIPES[recipe]}. The claims are in our words, and so are "
        "the rules that judge them. The folder runs/ holds each run's settings, summary and curves."
    )
    write_report(out, "Common Ground in Cooperative Communication, reproduced", text, sections)
    for section in sections:
        for claim in section.claims:
            print(claim)


def table1_trials(recipe: str, root: Path) -> list[Trial]:
    """Two trials under `root` for each size of the paper's Table 1: by `recipe`, and by least squares in float32.

    With every phase solved, what is left is rounding. So the second tests the paper's account of its own distances.
    """
    trials = []
    for size in PAPER_TABLE1:
        for suffix, own, trainer in (("", recipe, {}), ("-float32", "fast", {"precision": "32-true"})):
            trials.append(
                preset_trial(
                    f"table1-{size}{suffix}",
                    "discrete",
                    own,
                    root,
                    {"data": {"size": size, "repeats": _SEEDS[own]}, "trainer": trainer},
                    labels={"size": size, "recipe": own},
                    outputs=(MEMBERS_FILE, PLANS_FIGURE),
                    expected_steps=50 if own == "fast" else 50_000,
                    expected_seconds=1.2 if own == "fast" else 120 + 1.2 * size,
                )
            )
    return trials


def table1_section(trials: Sequence[Trial]) -> Section:
    """Table 1 beside our distances, from the finished `table1_trials`."""
    recipe, drawn = trials[0].labels["recipe"], trials[2]
    table = pd.DataFrame(map(_table1_row, trials[::2], trials[1::2]))
    shown = pd.DataFrame(
        {
            "Size": table["size"],
            "The paper": _with_spread(table["paper_mean"], table["paper_std"], digits=0),
            "Measured": _with_spread(table["mean"], table["std"]),
            "Worst seed": table["largest"].map("{:.1e}".format),
            "Gap between the two plans": table["plan_gap"].map("{:.1e}".format),
            "Phases solved in float32": table["float32_mean"].map("{:.1e}".format),
        }
    )
    method = "least squares in float64" if recipe == "fast" else "50,000 gradient steps in float32"
    return Section(
        "Table 1: networks against cooperative inference",
        f"A teacher and a learner take turns at ε = 1 and δ = 0 on a random n × n lexicon, by {method}. The plans "
        "are the networks' own forward passes, and no network sees the exact plan.",
        [
            ReportTable(
                "table1",
                f"ℓ1 from the teacher's plan to the exact one: mean ± standard deviation over {_SEEDS[recipe]} seeds, "
                "each with its own lexicon and weights.",
                table,
                shown,
            ),
            ReportFigure(
                "table1_plans",
                f"The plans of one seed at size {drawn.labels['size']}.",
                (drawn.folder / PLANS_FIGURE).read_bytes(),
            ),
        ],
        _table1_claims(table),
    )


def _table1_row(trained: Trial, in_float32: Trial) -> dict[str, float]:
    size = trained.labels["size"]
    members, rounded = (pd.read_csv(trial.folder / MEMBERS_FILE) for trial in (trained, in_float32))
    return {
        "size": size,
        "paper_mean": PAPER_TABLE1[size][0],
        "paper_std": PAPER_TABLE1[size][1],
        "mean": members["l1_to_exact"].mean(),
        "std": members["l1_to_exact"].std(),
        "largest": members["l1_to_exact"].max(),
        "plan_gap": members["plan_gap"].mean(),
        "float32_mean": rounded["l1_to_exact"].mean(),
    }


def _table1_claims(table: pd.DataFrame) -> list[Claim]:
    ratio, below = table["plan_gap"] / table["mean"], table["paper_mean"] / table["float32_mean"]
    return [
        Claim(
            "Table 1",
            f"Alternating networks recover the plan of cooperative inference, "
            f"to {format_range(table['paper_mean'], '.0e')} in ℓ1.",
            f"The mean distances are {format_range(table['mean'])}.",
            "each size's mean is no larger than the paper's",
            list(table["mean"] <= table["paper_mean"]),
        ),
        Claim(
            "6.3.1",
            "The teacher and the learner end with the same plan.",
            f"Their plans are {format_range(table['plan_gap'])} apart.",
            "each size's gap is no larger than its distance in the paper's Table 1",
            list(table["plan_gap"] <= table["paper_mean"]),
        ),
        Claim(
            "6.3.1",
            "The gap between the two plans is about as large as their distance to the exact one.",
            f"The gap is {format_range(ratio, '.2g')} times the distance.",
            "they are within a factor of 10 at each size",
            list(ratio.between(0.1, 10)),
        ),
        Claim(
            "6.3.1",
            "The authors believe that the distances of Table 1 come from the limits of floating point.",
            f"With each phase solved, float32 networks reach {format_range(table['float32_mean'])}, which is "
            f"{format_range(below, ',.0f')} times closer than Table 1.",
            "rounding alone leaves at least a tenth of the paper's distance",
            list(below <= 10),
        ),
    ]


def _with_spread(means: Iterable[float], deviations: Iterable[float], digits: int = 1) -> list[str]:
    return [f"{mean:.{digits}e} ± {deviation:.{digits}e}" for mean, deviation in zip(means, deviations, strict=True)]


def table2_trials(recipe: str, root: Path) -> list[Trial]:
    """A trial under `root` for each marginal of the paper's Table 2."""
    steps, seconds = (2_000, 22) if recipe == "fast" else (20_000, 170)
    fields = {"outputs": (FIGURE_FILE,), "expected_steps": steps, "expected_seconds": seconds}
    return [
        preset_trial(f"gaussian{count}", f"gaussian{count}", recipe, root, {}, labels={"gaussians": count}, **fields)
        for count in (1, 3, 5)
    ]


def table2_section(trials: Sequence[Trial]) -> Section:
    """The scores and the figures of the finished `table2_trials`."""
    rows, pictures = [], []
    for trial in trials:
        count, summary = trial.labels["gaussians"], trial.summary()
        rows.append({"gaussians": count, "vocabulary_size": len(summary["data_use"])})
        rows[-1] |= {name: summary[name] for name in _TABLE2_COLUMNS}
        caption = " ".join([f"{count} {'Gaussian' if count == 1 else 'Gaussians'}.", *summary["notes"]])
        pictures.append(ReportFigure(trial.name, caption, (trial.folder / FIGURE_FILE).read_bytes()))
    table = pd.DataFrame(rows)
    shown = table.assign(**{name: table[name].map("{:z.4f}".format) for name in _TABLE2_COLUMNS})
    shown = shown.rename(columns={"gaussians": "Gaussians", "vocabulary_size": "Data, K", **_TABLE2_COLUMNS})
    return Section(
        "Table 2: mixtures of Gaussians",
        "Hypotheses are points in the plane, and each datum means a Gaussian with a diagonal covariance. The "
        "supplement gives these marginals and the training settings but no results, so it has no claim to test here. "
        "Each run stands beside two exact references instead.",
        [ReportTable("table2", "In nats, on 100,000 fresh points.", table, shown), *pictures],
    )


def theorems_section() -> Section:
    """The supplement's three derivations, each tried on a random problem. They need no training."""
    generator = seeded_generator(0, "theorems")
    logits = torch.randn(4, _SIZE, _SIZE, generator=generator, dtype=torch.float64)
    teacher, learner, mu, nu = logits[0].softmax(0), logits[1].softmax(1), *logits[2:, 0].softmax(1)
    identity, equations = _identity_error(teacher, learner, mu, nu), _equations_error(teacher, mu, nu)
    deltas = torch.tensor([*_DELTAS, torch.inf])
    best = best_teacher(-learner.log(), epsilon=_EPSILON, delta=deltas, data_prior=mu, hypothesis_prior=nu)
    plans = torch.as_tensor(best.teacher_plan)
    table = pd.DataFrame({"delta": _DELTAS, "distance": plan_gap(plans[:-1], plans[-1]).tolist()})
    distances = table["distance"]
    shown = pd.DataFrame({"δ": table["delta"].map("{:,.0f}".format), "ℓ1": distances.map("{:.2e}".format)})
    return Section(
        "The derivations",
        f"These need no training. Each is tried with random agents and uneven priors, on {_SIZE} data and hypotheses.",
        [ReportTable("theorem2_8", f"From the best teacher to the transport plan, at ε = {_EPSILON}.", table, shown)],
        [
            Claim(
                "Theorem 2.6",
                "The loss is cc plus the entropy of the hypothesis prior.",
                f"With cc taken from its definition, the two sides differ by {identity:.0e}.",
                f"they differ by less than {_ROUNDING:g}",
                [identity < _ROUNDING],
            ),
            Claim(
                "Theorem 2.8",
                "As δ grows, the best teacher's plan converges to that of entropic optimal transport.",
                f"The distance goes from {distances.iloc[0]:.0e} at δ = 1 to {distances.iloc[-1]:.0e} at δ = 10⁶.",
                "it falls at every step, to below 1e-5",
                [distances.is_monotonic_decreasing and distances.iloc[-1] < 1e-5],
            ),
            Claim(
                "6.3.1",
                "At ε = 1 and δ = 0, alternating minimisation gives the equations of cooperative inference.",
                f"After {_ROUNDS} rounds of each, the plans differ by {equations:.0e} in ℓ1.",
                f"they differ by less than {_ROUNDING:g}",
                [equations < _ROUNDING],
            ),
        ],
    )


def _identity_error(teacher: Tensor, learner: Tensor, mu: Tensor, nu: Tensor) -> float:
    def kl(one: Tensor, other: Tensor) -> Tensor:
        return (one * (one / other).log()).sum()

    plan = teacher * nu
    cc = kl(plan, learner * mu[:, None]) + (_EPSILON - 1) * kl(plan, mu.outer(nu)) + _DELTA * kl(plan.sum(1), mu)
    loss = compute_terms(
        teacher.log(), learner.log(), mu.log(), epsilon=_EPSILON, delta=_DELTA, hypothesis_prior=nu
    ).loss
    return abs(float(loss - cc + (nu * nu.log()).sum()))


def _equations_error(lexicon: Tensor, mu: Tensor, nu: Tensor) -> float:
    teacher = lexicon / lexicon.sum(0)
    for _ in range(_ROUNDS):
        learner = teacher * nu / (teacher @ nu)[:, None]
        teacher = learner * mu[:, None] / (mu @ learner)
    solution = solve(lexicon, data_prior=mu, hypothesis_prior=nu, rounds=_ROUNDS)
    return float(plan_gap(teacher * nu, torch.as_tensor(solution.teacher_plan)))
