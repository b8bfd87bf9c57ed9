"""code.png for data that are vectors, and for symbols that stand for images or for probabilities."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator
from scipy.stats import norm
from torch import Tensor

from vcc_lightning.channels.base import SILENT_NATS, Channel
from vcc_lightning.evaluation.code_figure import datum_colours, draw_use
from vcc_lightning.evaluation.recovery_figure import DOTS, GREY, SIDE, are_images, draw_clouds, draw_images


@torch.no_grad()
def vector_figure(channel: Channel, hypotheses: Tensor, coordinates: list[str], summary: Mapping[str, Any]) -> Figure:
    """Draw what the learner recovers of `hypotheses` [N, D], its samples, f_T against μ, and each dimension's rate."""
    figure = Figure(figsize=(11, 9.5), dpi=110, layout="constrained")
    (recovered_axes, sample_axes), (data_axes, rate_axes) = figure.subplots(2, 2)
    generator = torch.Generator().manual_seed(0)
    data = torch.cat(
        [channel.draw(part, channel.noise(len(part), 1, generator))[0] for part in channel.in_parts(hypotheses, 1)]
    )
    from_prior = torch.randn(data.shape, generator=generator).to(data)
    if are_images(channel.shape):
        shown, limits = hypotheses[: SIDE**2 // 2], (float(hypotheses.min()), float(hypotheses.max()))
        recovered = channel.infer(data[: len(shown)]).mean
        draw_images(
            recovered_axes,
            torch.stack([shown.unflatten(1, channel.shape), recovered.double()], 1).flatten(0, 1),
            limits,
        )
        draw_images(sample_axes, channel.infer(from_prior[: SIDE**2]).mean, limits)
        titles = "Each hypothesis, and to its right what the learner recovers", "The learner's means for data from μ"
    else:
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(0)
            belief = channel.infer(data)
            clouds = belief.mode if channel.likelihood.value_counts else belief.mean, channel.infer(from_prior).sample()
        for axes, cloud, label in zip((recovered_axes, sample_axes), clouds, ("recovered", "samples"), strict=True):
            draw_clouds(axes, channel, hypotheses, cloud.flatten(1).double(), label, coordinates)
        titles = "Hypotheses, and what the learner recovers", "The learner's samples for data from μ"
    recovered_axes.set_title(titles[0])
    sample_axes.set_title(titles[1])
    rates = np.array(summary["dimension_rates"])
    _draw_data(data_axes, data.numpy(), np.sort(np.argsort(-rates)[:2]))
    rate_axes.bar(np.arange(len(rates)), rates, color=np.where(rates > SILENT_NATS, "C0", GREY))
    rate_axes.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
    used = f"{summary['active_dimensions']} of {len(rates)} in use"
    rate_axes.set(title=f"The rate of each dimension: {used}", xlabel="dimension", ylabel="nats")
    shown_scores = (name for name in ("loss", "cc", "log_likelihood", "best_linear_loss") if summary[name] is not None)
    figure.suptitle("     ".join(f"{name} {summary[name]:z.4f}" for name in shown_scores))
    return figure


@torch.no_grad()
def meanings_figure(channel: Channel, hypotheses: Tensor, summary: Mapping[str, Any]) -> Figure:
    """Draw the learner's mean for each symbol, on the scale of `hypotheses` [N, D], and the use of each."""
    figure = Figure(figsize=(11, 4.8), dpi=120, layout="constrained")
    mean_axes, use_axes = figure.subplots(1, 2, width_ratios=(1.3, 1))
    means, limits = channel.infer(channel.all_data()).mean, (float(hypotheses.min()), float(hypotheses.max()))
    if are_images(channel.shape):
        draw_images(mean_axes, means[: SIDE**2], limits, list(map(str, range(len(means)))))
    else:
        figure.colorbar(mean_axes.imshow(means.flatten(1), aspect="auto", vmin=limits[0], vmax=limits[1]))
        mean_axes.set(xlabel="coordinate", ylabel="datum")
        for axis in (mean_axes.xaxis, mean_axes.yaxis):
            axis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
    mean_axes.set_title("Learner: what each datum means")
    draw_use(use_axes, summary, datum_colours(len(means)))
    figure.suptitle(
        f"loss {summary['loss']:z.4f} nats     best teacher for this learner {summary['best_teacher_loss']:z.4f}"
    )
    return figure


def _draw_data(axes: Axes, data: np.ndarray, dimensions: np.ndarray) -> None:
    """Draw one or two `dimensions` of the teacher's `data` [N, J]."""
    if len(dimensions) == 1:
        axes.hist(data[:, 0], 60, density=True, color="C1", alpha=0.6, label="f_T")
        axes.plot(grid := np.linspace(-4, 4, 200), norm.pdf(grid), color="black", label="μ")
    else:
        axes.scatter(*data[:, dimensions].T, color="C1", alpha=0.6, label="f_T", **DOTS)
        circles = np.exp(2j * np.pi * np.linspace(0, 1, 100))[:, None] * [1, 2, 3]
        axes.plot(circles.real, circles.imag, color="black", linewidth=0.8, label=["μ, at 1, 2 and 3 s.d.", "_", "_"])
        axes.set(ylabel=f"dimension {dimensions[1]}", aspect="equal", adjustable="datalim")
    axes.set(title="The teacher's data against their prior", xlabel=f"dimension {dimensions[0]}")
    axes.legend(markerscale=3, loc="upper right")
