"""The supplement's three derivations, each tried on a random 10 × 10 problem."""

from pathlib import Path

import pandas as pd
import torch
from torch import Tensor

from vcc_lightning.objective import objective, plan_gap
from vcc_lightning.reports.page import Claim, Section, Table
from vcc_lightning.seeding import seeded_generator
from vcc_lightning.solver.api import best_teacher, solve
from vcc_lightning.studies.jobs import Job

_SIZE, _ROUNDS, _ROUNDING = 10, 5, 1e-12
_EPSILON, _DELTA = 0.7, 0.5
_DELTAS = (1e0, 1e1, 1e2, 1e4, 1e6)


def jobs(recipe: str) -> list[Job]:
    return []


def section(recipe: str, root: Path) -> Section:
    generator = seeded_generator(0, "theorems")
    logits = torch.randn(4, _SIZE, _SIZE, generator=generator, dtype=torch.float64)
    teacher, learner, mu, nu = logits[0].softmax(0), logits[1].softmax(1), *logits[2:, 0].softmax(1)
    identity, equations = _identity_error(teacher, learner, mu, nu), _equations_error(teacher, mu, nu)
    deltas = torch.tensor([*_DELTAS, torch.inf])
    plans = best_teacher(
        -learner.log(), epsilon=_EPSILON, delta=deltas, data_prior=mu, hypothesis_prior=nu
    ).teacher_plan
    table = pd.DataFrame({"delta": _DELTAS, "distance": plan_gap(plans[:-1], plans[-1]).tolist()})
    distances = table["distance"]
    shown = pd.DataFrame({"δ": table["delta"].map("{:,.0f}".format), "ℓ1": distances.map("{:.2e}".format)})
    return Section(
        "The derivations",
        f"These need no training. Each is tried with random agents and uneven priors, on {_SIZE} data and hypotheses.",
        [Table("theorem2_8", f"From the best teacher to the transport plan, at ε = {_EPSILON}.", table, shown)],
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
    loss = objective(teacher.log(), learner.log(), mu.log(), epsilon=_EPSILON, delta=_DELTA, hypothesis_prior=nu).loss
    return abs(float(loss - cc + (nu * nu.log()).sum()))


def _equations_error(lexicon: Tensor, mu: Tensor, nu: Tensor) -> float:
    teacher = lexicon / lexicon.sum(0)
    for _ in range(_ROUNDS):
        learner = teacher * nu / (teacher @ nu)[:, None]
        teacher = learner * mu[:, None] / (mu @ learner)
    return float(
        plan_gap(teacher * nu, solve(lexicon, data_prior=mu, hypothesis_prior=nu, rounds=_ROUNDS).teacher_plan)
    )
