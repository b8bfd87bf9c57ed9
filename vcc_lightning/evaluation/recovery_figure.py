"""What the learner recovers of each hypothesis: a figure that suits any channel, and the panels that others share."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator
from torch import Tensor

from vcc_lightning.channels.base import Channel
from vcc_lightning.evaluation.code_figure import Projection

SIDE = 8  # of a grid of pictures
DOTS: dict[str, Any] = {"s": 5, "linewidths": 0}
GREY = "0.6"
_LONGEST_TEXT = 8


@torch.no_grad()
def recovery_figure(channel: Channel, hypotheses: Tensor, coordinates: list[str], summary: Mapping[str, Any]) -> Figure:
    """Draw `hypotheses` [N, D] beside what the learner recovers from their likeliest data, and the use of the data."""
    figure = Figure(figsize=(12, 5.4), dpi=120, layout="constrained")
    recovered_axes, use_axes = figure.subplots(1, 2, width_ratios=(1.5, 1))
    data = channel.likeliest_data(hypotheses)
    own = hypotheses[:, : channel.dimension]
    if are_images(channel.shape):
        count = SIDE**2 // 4
        pairs = torch.stack([own[:count], recovered_means(channel, hypotheses[:count])], 1).view(-1, *channel.shape)
        captions = [text for datum in data[:count] for text in ("", datum_text(datum))]
        draw_images(recovered_axes, pairs, (float(own.min()), float(own.max())), captions, columns=SIDE)
        recovered_axes.set_title("Each hypothesis, and to its right\nwhat the learner recovers from the datum below")
    else:
        draw_clouds(recovered_axes, channel, own, recovered_means(channel, hypotheses), "recovered", coordinates)
        recovered_axes.set_title("Hypotheses, and what the learner recovers")
    _draw_use(use_axes, data.reshape(len(data), -1), channel.size)
    names = ("loss", "cc", "success", "bits", "r_squared", "residual_kmeans_r_squared")
    figure.suptitle("     ".join(f"{name} {summary[name]:z.3f}" for name in names if summary.get(name) is not None))
    return figure


def recovered_means(channel: Channel, hypotheses: Tensor) -> Tensor:
    """The learner's mean [N, D] for the likeliest datum of each of `hypotheses`. Over attributes, its mode."""
    generator, means = torch.Generator().manual_seed(0), []
    for part in channel.in_parts(hypotheses, 1):
        heard = channel.transmit(channel.likeliest_data(part)[None], channel.noise(len(part), 1, generator))[0]
        means.append(channel.recovered(heard))
    return torch.cat(means).flatten(1).double()


def datum_text(datum: Tensor) -> str:
    """A symbol, a message or a vector as short text."""
    numbers, is_vector = datum.flatten().tolist(), datum.is_floating_point()
    shown = numbers[: 2 if is_vector else _LONGEST_TEXT]
    return " ".join(f"{number:z.1f}" if is_vector else str(number) for number in shown) + "…" * (
        len(shown) < len(numbers)
    )


def are_images(shape: tuple[int, ...]) -> bool:
    return len(shape) in (2, 3)


def as_pixels(images: Tensor, limits: tuple[float, float]) -> np.ndarray:
    """`images` [N, C, H, W] or [N, H, W] as colours [N, H, W, 3], in grey unless there are three channels."""
    images = images if images.ndim == 4 else images.unsqueeze(1)
    images = images.movedim(-1, 1) if images.shape[-1] in (1, 3, 4) and images.shape[1] > 4 else images
    images = images if images.shape[1] == 3 else images.mean(1, keepdim=True).expand(-1, 3, -1, -1)
    return ((images - limits[0]) / ((limits[1] - limits[0]) or 1)).clamp(0, 1).permute(0, 2, 3, 1).numpy()


def draw_images(
    axes: Axes, images: Tensor, limits: tuple[float, float], captions: Sequence[str] = (), columns: int | None = None
) -> None:
    """Draw `images` in rows, with any `captions` under them."""
    pixels, height = as_pixels(images, limits), 1.2 if captions else 1
    columns = columns or min(SIDE, int(np.ceil(np.sqrt(len(pixels) / 4))) * 2)
    for position, picture in enumerate(pixels):
        top, left = height * (position // columns), position % columns
        axes.imshow(picture, extent=(left, left + 0.9, top + 0.9, top), interpolation="nearest")
        if captions:
            size = 8 if len(captions[position]) < 14 else 6
            axes.text(left + 0.45, top + 0.93, captions[position], ha="center", va="top", fontsize=size)
    axes.set(xlim=(0, columns), ylim=(top + height, 0), aspect=pixels.shape[1] / pixels.shape[2])
    axes.set_axis_off()


def draw_clouds(
    axes: Axes, channel: Channel, hypotheses: Tensor, cloud: Tensor, label: str, coordinates: list[str]
) -> None:
    """Draw `cloud` [N, D] over `hypotheses` [N, D]."""
    labels = coordinates
    if len(coordinates) == 1:
        bins = np.histogram_bin_edges(hypotheses, 60).tolist()
        axes.hist(hypotheses[:, 0], bins, color=GREY, label="hypotheses")
        axes.hist(cloud[:, 0], bins, histtype="step", color="C0", label=label)
    else:
        projection = Projection.through(channel.standardizer, hypotheses, coordinates)
        labels = projection.labels
        axes.scatter(*projection.project(hypotheses).T, color=GREY, label="hypotheses", **DOTS)
        axes.set(xlim=axes.get_xlim(), ylim=axes.get_ylim())
        dots: dict[str, Any] = DOTS | {"s": 40 if len(cloud.unique(dim=0)) < 100 else 5}
        axes.scatter(*projection.project(cloud).T, color="C0", alpha=0.6, label=label, **dots)
    for axis, text in zip((axes.xaxis, axes.yaxis), labels, strict=False):
        axis.set_label_text(text, parse_math=False)
    axes.legend(frameon=False, markerscale=1.5)


def _draw_use(axes: Axes, data: Tensor, size: int) -> None:
    """Draw how often each position of `data` [N, L] has each of `size` symbols, or for vectors each one's spread."""
    if data.is_floating_point():
        axes.bar(range(data.shape[1]), data.std(0))
        axes.set(title="The spread of the teacher's means", xlabel="dimension", ylabel="standard deviation")
    else:
        shares = torch.stack([column.bincount(minlength=size) for column in data.T]) / len(data)
        image = axes.imshow(shares.numpy(), cmap="Blues", vmin=0, aspect="auto", interpolation="nearest")
        axes.figure.colorbar(image, label="share of hypotheses")
        axes.set(title="Use of each symbol", xlabel="symbol", ylabel="position")
        axes.yaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
    axes.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
