"""code.png for hypotheses that are attributes."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from torch import Tensor
from torch.special import entr

from vcc_lightning.channels.messages import Messages
from vcc_lightning.channels.symbols import Symbols
from vcc_lightning.evaluation.code_figure import datum_colours, draw_use
from vcc_lightning.metrics import format_metric

_DRAWS = 20_000
_MOST_ATTRIBUTES, _MOST_LABELS, _MOST_NUMBERS = 20, 48, 150
# The heat map has at most so many cells for each attribute, so the last values and positions may be left out.
_MOST_CELLS = 250_000


@torch.no_grad()
def message_figure(
    channel: Messages, hypotheses: Tensor, names: list[str], values: list[list[str]], summary: Mapping[str, Any]
) -> Figure:
    """Draw which position tells about which attribute of `hypotheses` [N, A], and with which symbols."""
    generator, draws, size = (
        torch.Generator().manual_seed(0),
        max(channel.affordable(_DRAWS) // len(hypotheses), 1),
        channel.size,
    )
    length = min(channel.length, max(_MOST_CELLS // (size * max(map(len, values))), 1))
    parts = channel.in_parts(hypotheses, draws)
    messages = torch.cat([channel.draw(part, channel.noise(len(part), draws, generator)) for part in parts], 1)
    shown = hypotheses[:, : len(names)].var(0).topk(min(_MOST_ATTRIBUTES, len(names))).indices.sort().values.tolist()
    names, labels = [names[at] for at in shown], [values[at][: max(_MOST_CELLS // size, 1)] for at in shown]
    joints = [
        _joint_shares(hypotheses[:, at].long(), messages[..., :length], len(own), size)
        for at, own in zip(shown, labels, strict=True)
    ]

    figure = Figure(figsize=(12, 5), dpi=120, layout="constrained")
    position_axes, symbol_axes = figure.subplots(1, 2, width_ratios=(1, 1.6))
    information = torch.stack([_mutual_information(joint) for joint in joints]).numpy()
    image = position_axes.imshow(information, cmap="Blues", vmin=0, vmax=max(information.max(), 0.1), aspect="auto")
    figure.colorbar(image, label="mutual information (nats)")
    for (row, column), nats in np.ndenumerate(information) if information.size <= _MOST_NUMBERS else ():
        colour = "white" if image.norm(nats) > 0.6 else "black"
        position_axes.text(column, row, f"{nats:.2f}", ha="center", va="center", color=colour, fontsize=9)
    position_axes.set(title="Which position tells about which attribute", xlabel="position")
    position_axes.set_xticks(range(0, length, 1 + length // 20))
    position_axes.set_yticks(range(len(names)), names, parse_math=False)

    _draw_values(symbol_axes, [(joint / joint.sum(-1, keepdim=True)).flatten(1) for joint in joints], names, labels)
    symbol_axes.vlines(np.arange(1, length) * size - 0.5, *symbol_axes.get_ylim(), color="black", linewidth=0.8)
    symbol_axes.set(title="The chance of each symbol, given a value", xlabel="the symbols of each position in turn")
    ticks = range(0, length * size, 1 if length * size <= _MOST_LABELS else size * (1 + length // 20))
    symbol_axes.set_xticks(ticks, [str(tick % size) for tick in ticks], fontsize=8)
    scores = ("loss", "loss_bound", "success", "topographic_similarity", "positional_disentanglement")
    figure.suptitle(
        "     ".join(
            f"{name} {format_metric(summary, name, 'z.3f')}" for name in scores if summary.get(name) is not None
        )
    )
    return figure


@torch.no_grad()
def classes_figure(channel: Symbols, names: list[str], values: list[list[str]], summary: Mapping[str, Any]) -> Figure:
    """Draw each symbol's chances of each attribute's `values`, and the use of each symbol."""
    figure = Figure(figsize=(11, 5), dpi=120, layout="constrained")
    value_axes, use_axes = figure.subplots(1, 2, width_ratios=(1.3, 1))
    chances = channel.infer(channel.all_data()).base_dist.probs.permute(1, 2, 0)  # type: ignore[attr-defined]
    _draw_values(value_axes, [own[: len(label)] for own, label in zip(chances, values, strict=True)], names, values)
    value_axes.set(title="Learner: what each datum means", xlabel="datum")
    value_axes.set_xticks(range(0, channel.size, 1 + channel.size // 20))
    draw_use(use_axes, summary, datum_colours(channel.size))
    figure.suptitle(
        f"loss {summary['loss']:z.4f} nats     best latent classes found {summary['best_classes_loss']:z.4f}"
    )
    return figure


def _joint_shares(attribute: Tensor, messages: Tensor, values: int, size: int) -> Tensor:
    """P(value, symbol) [V, L, K], for the first `values` of an `attribute` [N] and the drawn `messages` [S, N, L]."""
    length = messages.shape[-1]
    cells = ((attribute.unsqueeze(1) * length + torch.arange(length)) * size + messages)[:, attribute < values]
    counts = cells.flatten().bincount(minlength=values * length * size).view(values, length, size).double()
    return counts / counts[:, 0].sum()


def _mutual_information(joint: Tensor) -> Tensor:
    """Between an attribute and each position [L], in nats, from `_joint_shares`."""
    return (entr(joint.sum(0)).sum(-1) + entr(joint.sum(2)).sum(0) - entr(joint).sum((0, 2))).clamp_min(0)


def _draw_values(axes: Axes, blocks: list[Tensor], names: list[str], values: list[list[str]]) -> None:
    """Draw a block of chances [V, columns] for each attribute, one under the other."""
    image = axes.imshow(torch.cat(blocks).numpy(), cmap="Blues", vmin=0, vmax=1, aspect="auto", interpolation="nearest")
    axes.figure.colorbar(image)
    ends = np.cumsum([len(block) for block in blocks])
    axes.hlines(ends[:-1] - 0.5, *axes.get_xlim(), color="black", linewidth=0.8)
    if ends[-1] <= _MOST_LABELS:
        rows = zip(names, values, blocks, strict=True)
        labels = [f"{name}: {value}" for name, own, block in rows for value in own[: len(block)]]
        axes.set_yticks(range(ends[-1]), labels, parse_math=False, fontsize=8)
    else:
        axes.set_yticks(ends - np.diff(ends, prepend=0) / 2 - 0.5, names, parse_math=False, fontsize=8)
