"""Every teacher against every learner: with the data as they are, and after the best relabelling.

The rate and marginal_kl depend on the teacher alone, and are weighed by its own ε, δ and μ. So a learner changes only
the distortion, which is a sum over pairs of data, and the best relabelling is an assignment problem.
"""

import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import torch
from matplotlib import colormaps
from matplotlib.colors import SymLogNorm
from matplotlib.figure import Figure
from scipy.optimize import linear_sum_assignment
from torch import Tensor

from vcc_lightning._utils.terminal import wrap_text
from vcc_lightning.channels.estimates import LogProbs
from vcc_lightning.errors import format_range
from vcc_lightning.evaluation.base import NOTABLE_NATS
from vcc_lightning.evaluation.pairs import draw_matrix
from vcc_lightning.objective import Expectations, expectations, terms_from_expectations

_MOST_NUMBERED = 12
_LONGEST_LABEL = 48


class CrossplayAgents(NamedTuple):
    """One run's teacher and learner, on a batch of hypotheses, and the weights of its objective."""

    log_probs: Callable[[Tensor], LogProbs]
    epsilon: float
    delta: float


class CrossplayLosses(NamedTuple):
    """Losses in nats, with teachers in rows and learners in columns."""

    as_they_are: np.ndarray  # [R, R]
    relabelled: np.ndarray  # [R, R]
    relabellings: Any  # for each pair: the learner's symbol for each of the teacher's [K], or another kind's own form
    titles: tuple[str, str] = "As they are", "After the best relabelling of the data"
    scores: Mapping[str, np.ndarray] = {}  # accuracy or success, as they are and relabelled, [2, R, R]


@torch.no_grad()
def crossplay_losses(agents: Sequence[CrossplayAgents], batches: Iterable[tuple[Tensor, Tensor]]) -> CrossplayLosses:
    """The loss of each teacher with each learner of `agents`.

    A batch is some hypotheses and their weights under ν, [N]. The weights of all batches sum to 1.
    """
    sums: list[Tensor] = []
    for hypotheses, weights in batches:
        log_probs = zip(*(agent.log_probs(hypotheses)[:3] for agent in agents), strict=True)
        log_teacher, log_learner, log_prior = (torch.stack([part.double() for part in parts]) for parts in log_probs)
        own = expectations(log_teacher, log_learner, log_prior, weights)
        parts = [own.rate, own.data_marginal, _distortions(log_teacher, log_learner, weights)]
        sums = [total + part for total, part in zip(sums, parts, strict=True)] if sums else parts
    rate, marginal, distortions = sums

    chosen = np.array([[_best_relabelling(cost) for cost in row] for row in distortions.numpy()])
    epsilon, delta = torch.tensor([[agent.epsilon, agent.delta] for agent in agents], dtype=torch.float64).T

    def losses(by_datum: Tensor) -> np.ndarray:
        # Learners go first, so that each teacher's own terms broadcast.
        parts = Expectations(by_datum.sum(-1).T, rate, marginal)
        return terms_from_expectations(parts, log_prior, epsilon=epsilon, delta=delta).loss.T.numpy()

    matched = distortions.take_along_dim(torch.from_numpy(chosen).unsqueeze(-1), -1).squeeze(-1)
    return CrossplayLosses(losses(distortions.diagonal(dim1=-2, dim2=-1)), losses(matched), chosen)


def _distortions(log_teacher: Tensor, log_learner: Tensor, weights: Tensor) -> Tensor:
    """The distortion [t, l, d, e] if teacher t says datum d and learner l hears datum e."""
    ruled_out, pattern = log_learner.isneginf(), "tdn,len->tlde"
    plan = log_teacher.exp() * weights
    distortions = -torch.einsum(pattern, plan, log_learner.masked_fill(ruled_out, 0))
    if not ruled_out.any():
        return distortions
    return distortions.masked_fill(torch.einsum(pattern, (plan > 0).double(), ruled_out.double()) > 0, torch.inf)


def _best_relabelling(cost: np.ndarray) -> np.ndarray:
    """The assignment of least `cost` [K, K]. Labels stay unless others do better by more than rounding."""
    unchanged = np.arange(len(cost))
    try:
        best = linear_sum_assignment(cost)[1]
    except ValueError:
        # Every relabelling meets one of the learner's zeros.
        return unchanged
    return best if cost[unchanged, best].sum() < cost.trace() - 1e-9 else unchanged


def crossplay_text(losses_by_pair: CrossplayLosses, names: Sequence[str], scored_on: str) -> str:
    """Both matrices of losses as text, with what a stranger's learner costs."""
    numbers = range(1, len(names) + 1)
    lines = [f"{number:>3}  {name}" for number, name in zip(numbers, names, strict=True)]
    lines += ["", f"The loss in nats, on {scored_on}."]
    for at, title in enumerate(losses_by_pair.titles):
        matrices = {title: losses_by_pair[at]} | {
            f"{title}, the {name}": own[at] for name, own in losses_by_pair.scores.items()
        }
        for heading, values in matrices.items():
            table = pd.DataFrame(
                values, *([f"{role} {number}" for number in numbers] for role in ("teacher", "learner"))
            )
            lines += ["", f"{heading}:", table.to_string(float_format="{:z.4f}".format, col_space=10)]
    strangers = ~np.eye(len(names), dtype=bool)
    before, after = (gaps[strangers] for gaps in _gaps(losses_by_pair))
    remarks = [
        f"Against self-play, a stranger's learner costs a teacher {format_range(before, 'z.4f')} nats as they are, and "
        f"{format_range(after, 'z.4f')} once relabelled.",
    ]
    if after.max() <= NOTABLE_NATS:
        remarks.append(
            f"So up to the data's labels, every learner understands every teacher, within {NOTABLE_NATS} nats."
        )
    if np.isinf(before).any():
        remarks.append("A loss of inf means that the learner's zeros rule out something that the teacher says.")
    return "\n".join([*lines, "", *map(wrap_text, remarks)])


def crossplay_figure(losses_by_pair: CrossplayLosses, names: Sequence[str], scored_on: str) -> Figure:
    """Both matrices as heat maps. The numbers are losses, and the colours show the excess over self-play."""
    count, gaps = len(names), _gaps(losses_by_pair)
    labels = [f"({label})  {number}" for number, label in enumerate(_distinctive(names), 1)]
    side = float(np.clip(0.62 * count if count <= _MOST_NUMBERED else 0.2 * count, 3.4, 12))
    figure = Figure(figsize=(2 * side + 2 + 0.075 * max(map(len, labels)), side + 1.3), dpi=120, layout="constrained")
    grid = figure.subplots(1, 2, sharey=True)
    finite = gaps[0][np.isfinite(gaps[0])]
    scale = SymLogNorm(0.01, vmin=0, vmax=max(1.0, finite.max()))
    colours = colormaps["YlOrRd"].with_extremes(bad="0.75")
    for axes, title, losses, excess in zip(grid, losses_by_pair.titles, losses_by_pair[:2], gaps, strict=True):
        image = draw_matrix(axes, losses, excess, 1, cmap=colours, norm=scale)
        axes.set_title(title)
    grid[0].set_yticks(range(count), labels, parse_math=False, fontsize=9)
    grid[0].set_ylabel("teacher")
    figure.colorbar(image, ax=grid, label="nats above the teacher's self-play", format="%g")
    figure.suptitle(f"The loss in nats, on {scored_on}")
    return figure


def _gaps(losses_by_pair: CrossplayLosses) -> tuple[np.ndarray, np.ndarray]:
    own = losses_by_pair.as_they_are.diagonal()[:, None]
    return losses_by_pair.as_they_are - own, losses_by_pair.relabelled - own


def _distinctive(names: Sequence[str]) -> list[str]:
    """Each path without the parts that all the paths share."""
    paths = [re.split(r"[/\\,]", name) for name in names]
    shared = set.intersection(*map(set, paths))
    labels = [" ".join(part for part in parts if part not in shared) or parts[-1] for parts in paths]
    return [label if len(label) <= _LONGEST_LABEL else f"…{label[-_LONGEST_LABEL:]}" for label in labels]
