"""code.png: which datum the teacher picks where, what each datum means, and how often it is used."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from matplotlib import colormaps, patheffects
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.patches import Ellipse
from matplotlib.ticker import MaxNLocator
from torch import Tensor

from vcc_lightning.agents.standardizer import Standardizer
from vcc_lightning.channels.symbols import Symbols
from vcc_lightning.classical.gaussians import Gaussians

_GRID = 250
_MOST_NUMBERED = 30
_FAINTEST_COMPONENT = 0.005
_GREY = "0.55"


@dataclass(frozen=True)
class Projection:
    """An affine map from the agents' units to a figure's two axes."""

    standardizer: Standardizer
    matrix: Tensor  # [D, 2]
    offset: Tensor  # [2]
    labels: list[str]

    @classmethod
    def through(cls, standardizer: Standardizer, hypotheses: Tensor, coordinates: list[str]) -> "Projection":
        """Project onto the data's own axes in two dimensions, or else onto the first two principal components."""
        if len(coordinates) == 2:
            return cls(standardizer, standardizer.scale.diag(), standardizer.centre, coordinates)
        standard = standardizer(hypotheses)
        _, lengths, directions = torch.linalg.svd(standard - standard.mean(0), full_matrices=False)
        matrix, shares = directions[:2].T, (lengths[:2].square() / lengths.square().sum()).tolist()
        labels = [f"principal component {rank} ({share:.0%} of variance)" for rank, share in enumerate(shares, 1)]
        return cls(standardizer, matrix, -standard.mean(0) @ matrix, labels)

    def project(self, hypotheses: Tensor) -> np.ndarray:
        return (self.standardizer(hypotheses) @ self.matrix + self.offset).numpy()

    def project_gaussians(self, gaussians: Gaussians) -> tuple[np.ndarray, np.ndarray]:
        """Means [K, 2] and covariances [K, 2, 2] of Gaussians that are in the agents' units."""
        means = gaussians.mean @ self.matrix + self.offset
        return means.numpy(), (self.matrix.T @ gaussians.covariance_matrix @ self.matrix).numpy()


@torch.no_grad()
def code_figure(channel: Symbols, hypotheses: Tensor, coordinates: list[str], summary: Mapping[str, Any]) -> Figure:
    """Draw the teacher, the learner and the use of each datum, over a sample [N, D] of `hypotheses`."""
    figure = Figure(figsize=(13, 4.4), dpi=120, layout="constrained")
    teacher_axes, learner_axes, use_axes = figure.subplots(1, 3, width_ratios=(1, 1, 0.8))
    colours = datum_colours(channel.size)
    if len(coordinates) == 1:
        _draw_line(teacher_axes, learner_axes, channel, hypotheses, colours)
        labels = coordinates
    else:
        projection = Projection.through(channel.standardizer, hypotheses, coordinates)
        _draw_teacher(teacher_axes, channel, hypotheses, projection, colours)
        _draw_learner(learner_axes, channel, hypotheses, projection, colours)
        learner_axes.set(xlim=teacher_axes.get_xlim(), ylim=teacher_axes.get_ylim())
        labels = projection.labels
    for axes in (teacher_axes, learner_axes):
        for axis, label in zip((axes.xaxis, axes.yaxis), labels, strict=False):
            axis.set_label_text(label, parse_math=False)
    draw_use(use_axes, summary, colours)
    name = "loss" if summary["cc"] is None else "cc"
    figure.suptitle(
        f"{name} {summary[name]:z.4f} nats     best teacher for this learner {summary[f'best_teacher_{name}']:z.4f}"
        f"     best Gaussian pair found {summary[f'best_gaussian_{name}']:z.4f}"
    )
    return figure


def datum_colours(count: int) -> np.ndarray:
    if count > 20:
        return colormaps["turbo"](np.arange(count) * 0.382 % 1)[:, :3]
    paired = colormaps["tab20"](np.arange(20))[:, :3]
    return np.concatenate([paired[::2], paired[1::2]])[:count]


def _draw_teacher(
    axes: Axes, channel: Symbols, hypotheses: Tensor, projection: Projection, colours: np.ndarray
) -> None:
    """Colour each hypothesis by q(d|h), so that a blend shows where the teacher is unsure."""
    shades = (channel.predictions(hypotheses).numpy() @ colours).clip(0, 1)
    x, y = projection.project(hypotheses).T
    axes.scatter(x, y, c=shades, s=_dot_size(hypotheses), linewidths=0, zorder=2)
    axes.set_title("Teacher: the datum picked for each hypothesis")
    if hypotheses.shape[1] == 2:
        extent = (*axes.get_xlim(), *axes.get_ylim())
        across, up = (torch.linspace(*limits, _GRID, dtype=torch.float64) for limits in (extent[:2], extent[2:]))
        grid = torch.cartesian_prod(up, across).flip(1)
        regions = (channel.predictions(grid).numpy() @ colours).clip(0, 1).reshape(_GRID, _GRID, 3)
        axes.imshow(regions, extent=extent, origin="lower", aspect="auto", alpha=0.25)


def _draw_learner(
    axes: Axes, channel: Symbols, hypotheses: Tensor, projection: Projection, colours: np.ndarray
) -> None:
    x, y = projection.project(hypotheses).T
    axes.scatter(x, y, color=_GREY, s=_dot_size(hypotheses), alpha=0.5, linewidths=0)
    mixtures = channel.mixtures()
    means, covariances = projection.project_gaussians(mixtures.components)
    weights = mixtures.log_weights.exp().numpy()
    data, drawn = np.arange(weights.size) // weights.shape[1], weights.ravel() > _FAINTEST_COMPONENT
    # A datum's heaviest component has the full line.
    strengths = (weights / weights.max(1, keepdims=True)).ravel()
    for index in np.flatnonzero(drawn):
        variances, directions = np.linalg.eigh(covariances[index])
        width, height = 4 * np.sqrt(variances.clip(0))
        angle = np.degrees(np.arctan2(directions[1, 0], directions[0, 0]))
        colour, strength = colours[data[index]], strengths[index]
        style = {"fc": (*colour, 0.12 * strength), "ec": colour, "linewidth": 0.4 + 1.4 * strength}
        axes.add_patch(Ellipse(means[index], width, height, angle=angle, **style))
    if drawn.sum() <= _MOST_NUMBERED:
        _number_data(axes, means[drawn], data[drawn])
    axes.set_title("Learner: what each datum means (2 s.d.)")


def _number_data(axes: Axes, means: np.ndarray, data: np.ndarray) -> None:
    halo = [patheffects.withStroke(linewidth=2.5, foreground="white")]
    for crowd in group_nearby(means / np.ptp([axes.get_xlim(), axes.get_ylim()], axis=1), 0.03):
        label = ",".join(map(str, np.unique(data[crowd])))
        axes.annotate(label, means[crowd[0]], ha="center", va="center", weight="bold", path_effects=halo)


def _draw_line(
    teacher_axes: Axes, learner_axes: Axes, channel: Symbols, hypotheses: Tensor, colours: np.ndarray
) -> None:
    low, high = hypotheses.min().item(), hypotheses.max().item()
    grid = torch.linspace(low, high, 4 * _GRID, dtype=torch.float64).unsqueeze(1)
    log_teacher, log_learner, log_prior = channel.log_teacher(grid), channel.log_learner(grid), channel.log_data_prior
    learner_axes.hist(hypotheses[:, 0], bins=50, density=True, color=_GREY, alpha=0.4)
    for datum, colour in enumerate(colours):
        teacher_axes.plot(grid, log_teacher[datum].exp(), color=colour)
        learner_axes.plot(grid, (log_learner[datum] + log_prior[datum]).exp(), color=colour)
    teacher_axes.set(title="Teacher: the chance of each datum", ylabel="q(d|h)")
    learner_axes.set(title="Learner: what each datum means", ylabel="p(h|d) μ(d)")


def draw_use(axes: Axes, summary: Mapping[str, Any], colours: np.ndarray) -> None:
    data = np.arange(len(colours))
    axes.bar(data, summary["data_use"], color=colours)
    axes.hlines(summary["data_prior"], data - 0.45, data + 0.45, color="black", label="data prior μ")
    axes.xaxis.set_major_locator(
        MaxNLocator(min(len(data) + 1, 13 if len(data) < 100 else 7), integer=True, min_n_ticks=1)
    )
    axes.set(title="Use of each datum", xlabel="datum", ylabel="share of hypotheses", xlim=(-0.6, len(data) - 0.4))
    axes.set_ylim(0, 1.15 * axes.get_ylim()[1])
    axes.legend(loc="upper right", frameon=False)


def _dot_size(hypotheses: Tensor) -> float:
    return float(np.clip(12_000 / len(hypotheses), 4, 16))


def group_nearby(spots: np.ndarray, reach: float | tuple[float, float]) -> list[list[int]]:
    """Group the indices of `spots` [N, 2] that lie within `reach` of each other, so that they can share a label."""
    groups: dict[int, list[int]] = {}
    for index, spot in enumerate(spots):
        first = next((other for other in groups if (np.abs(spots[other] - spot) < reach).all()), index)
        groups.setdefault(first, []).append(index)
    return list(groups.values())
