"""code.png for referential games: some games, and which hypotheses share a datum."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from torch import Tensor

from vcc_lightning.channels.base import Channel
from vcc_lightning.evaluation.code_figure import Projection, datum_colours
from vcc_lightning.evaluation.recovery_figure import are_images, as_pixels, datum_text

_GAMES, _CANDIDATES, _GROUPS = 8, 6, 8
_RIGHT, _WRONG = "tab:green", "tab:red"


@torch.no_grad()
def game_figure(
    channel: Channel, hypotheses: Tensor, names: list[str], values: list[list[str]] | None, summary: Mapping[str, Any]
) -> Figure:
    """Draw some of the games in `hypotheses` [N, D], and the hypotheses that get the commonest data.

    `names` are the coordinates', and `values` are the attributes' labels, if the hypotheses are attributes.
    """
    likelihood: Any = channel.likelihood
    data, size = channel.likeliest_data(hypotheses), likelihood.candidates + likelihood.distractors
    rows = hypotheses[:, : channel.dimension]
    heard = channel.transmit(data[None], channel.noise(len(data), 1, torch.Generator().manual_seed(0)))[0]
    texts = [datum_text(datum) for datum in data]
    # Vectors all differ, so those with the same signs count as one datum.
    keys = data[:, :3] > 0 if channel.is_continuous else data.reshape(len(data), -1)
    # A row may be dealt into several games, and is shown once.
    distinct = torch.from_numpy(np.unique(rows.numpy(), axis=0, return_index=True)[1])
    kinds = keys[distinct].unique(dim=0, return_inverse=True)[1]
    groups = [distinct[kinds == kind] for kind in kinds.bincount().argsort(descending=True, stable=True)]
    count = min(_GAMES, len(rows) if likelihood.distractors else size)
    # Each game's candidates, as positions among the rows.
    places = torch.arange(size).expand(count, -1)
    if likelihood.distractors:
        places = len(rows) + torch.arange(count * size).view(count, size)
        rows = torch.cat([rows, hypotheses[:count, : size * channel.dimension].reshape(count * size, -1)])
    games = zip(heard.split(1), places, strict=False)
    scores = torch.cat([likelihood.scores(channel.learner, own, channel.standardized(rows[at])) for own, at in games])
    likeliest = scores.softmax(-1).topk(min(_CANDIDATES, size))
    ranked = likeliest.values, places.gather(1, likeliest.indices)

    figure = Figure(figsize=(13, 7), dpi=110, layout="constrained")
    game_axes, group_axes = figure.subplots(1, 2)
    if are_images(channel.shape) or values:
        draw = _Cells(channel, rows, values)
        for target, (chances, choices) in enumerate(zip(*ranked, strict=True)):
            draw(game_axes, target, 0, target)
            game_axes.text(1.85, target + 0.4, texts[target], ha="center", va="center", fontsize=9)
            for place, (chance, choice) in enumerate(zip(chances.tolist(), choices.tolist(), strict=True)):
                colour = None if place else _RIGHT if torch.equal(rows[choice], rows[target]) else _WRONG
                draw(game_axes, choice, 3 + place, target, colour)
                game_axes.text(3.4 + place, target + 0.83, f"{chance:.2f}", ha="center", va="top", fontsize=7)
        for line, members in enumerate(groups[:_GROUPS]):
            group_axes.text(0.9, line + 0.4, texts[members[0]], ha="center", va="center", fontsize=9)
            for place, member in enumerate(members[: _CANDIDATES + 1].tolist()):
                draw(group_axes, member, 2 + place, line)
        for axes in (game_axes, group_axes):
            axes.set(xlim=(-0.1, 3 + _CANDIDATES), ylim=(_GAMES, -0.1), aspect="equal")
            axes.set_axis_off()
        game_axes.set_title(
            "The target, its datum, and the learner's likeliest candidates.\nThe choice is green if right"
        )
    else:
        _draw_points(game_axes, group_axes, channel, rows, names, ranked[1][:, 0].tolist(), texts, groups)
    shared = "signs of the first data" if channel.is_continuous else "data"
    group_axes.set_title(f"The commonest {shared},\nand the hypotheses that share each")
    shown = [name for name in ("accuracy", "accuracy_bound", "success", "distortion") if summary[name] is not None]
    figure.suptitle(f"{size:,} candidates     " + "     ".join(f"{name} {summary[name]:z.3f}" for name in shown))
    return figure


class _Cells:
    """Draws a hypothesis in a cell of a grid: as a picture, or as its attributes' labels."""

    def __init__(self, channel: Channel, rows: Tensor, values: list[list[str]] | None) -> None:
        self._rows, self._values, self._shape = rows, values, channel.shape
        self._limits = float(rows.min()), float(rows.max())

    def __call__(self, axes: Axes, index: int, column: int, line: int, frame: str | None = None) -> None:
        row = self._rows[index]
        if self._values:
            text = "\n".join(own[int(at)][:10] for own, at in list(zip(self._values, row, strict=True))[:4])
            axes.text(column + 0.4, line + 0.4, text, ha="center", va="center", fontsize=8, parse_math=False)
        else:
            picture = as_pixels(row.view(1, *self._shape), self._limits)[0]
            axes.imshow(picture, extent=(column, column + 0.8, line + 0.8, line), interpolation="nearest")
        if frame:
            corners = np.array([[0, 0.8, 0.8, 0, 0], [0, 0, 0.8, 0.8, 0]]) + np.array([[column], [line]])
            axes.plot(*corners, color=frame, linewidth=2.5)


def _draw_points(
    game_axes: Axes,
    group_axes: Axes,
    channel: Channel,
    rows: Tensor,
    names: list[str],
    choices: list[int],
    texts: list[str],
    groups: list[Tensor],
) -> None:
    """Draw the first game's candidates, with an arrow from a target to a wrong choice, and colour all rows by datum."""
    if len(names) == 1:
        spots, labels = np.column_stack([rows[:, 0], np.arange(len(rows))]), [*names, "row"]
    else:
        projection = Projection.through(channel.standardizer, rows, names)
        spots, labels = projection.project(rows), projection.labels
    x, y = spots.T
    game_axes.scatter(x[: channel.likelihood.candidates], y[: channel.likelihood.candidates], color="0.6", s=20)
    for target, choice in enumerate(choices):
        choice = target if torch.equal(rows[choice], rows[target]) else choice
        game_axes.scatter(x[target], y[target], color=_RIGHT if choice == target else _WRONG, s=60)
        game_axes.annotate(texts[target], spots[target], (5, 5), textcoords="offset points")
        if choice != target:
            game_axes.annotate("", spots[choice], spots[target], arrowprops={"arrowstyle": "->", "color": _WRONG})
    game_axes.set_title("One game's candidates, and some targets with their data.\nAn arrow leads to a wrong choice")
    for members, colour in zip(groups, datum_colours(len(groups)), strict=True):
        group_axes.scatter(x[members.numpy()], y[members.numpy()], color=colour, s=14, linewidths=0)
    for axes in (game_axes, group_axes):
        for axis, label in zip((axes.xaxis, axes.yaxis), labels, strict=True):
            axis.set_label_text(label, parse_math=False)
