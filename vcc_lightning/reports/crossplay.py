"""The two matrices of cross-play, in words and as a picture."""

import re
from collections.abc import Sequence

import numpy as np
import pandas as pd
from matplotlib import colormaps
from matplotlib.colors import SymLogNorm
from matplotlib.figure import Figure

from vcc_lightning.pairings import Pairings
from vcc_lightning.reports.page import span
from vcc_lightning.reports.terminal import wrapped
from vcc_lightning.reports.verdict import NOTABLE_NATS

_TITLES = ("As they are", "After the best relabelling of the data")
_MOST_NUMBERED = 12
_LONGEST_LABEL = 48


def crossplay_text(pairings: Pairings, names: Sequence[str], scored_on: str) -> str:
    numbers = range(1, len(names) + 1)
    lines = [f"{number:>3}  {name}" for number, name in zip(numbers, names, strict=True)]
    lines += ["", f"The loss in nats, on {scored_on}."]
    for title, losses in zip(_TITLES, pairings, strict=False):
        table = pd.DataFrame(losses, *([f"{role} {number}" for number in numbers] for role in ("teacher", "learner")))
        lines += ["", f"{title}:", table.to_string(float_format="{:z.4f}".format, col_space=10)]
    strangers = ~np.eye(len(names), dtype=bool)
    before, after = (gaps[strangers] for gaps in _gaps(pairings))
    remarks = [
        f"Against self-play, a stranger's learner costs a teacher {span(before, 'z.4f')} nats as they are, and "
        f"{span(after, 'z.4f')} once relabelled.",
    ]
    if after.max() <= NOTABLE_NATS:
        remarks.append(
            f"So up to the data's labels, every learner understands every teacher, within {NOTABLE_NATS} nats."
        )
    if np.isinf(before).any():
        remarks.append("A loss of inf means that the learner's zeros rule out something that the teacher says.")
    return "\n".join([*lines, "", *map(wrapped, remarks)])


def crossplay_figure(pairings: Pairings, names: Sequence[str], scored_on: str) -> Figure:
    """The numbers are losses. Colours show the excess over self-play, which spans orders of magnitude."""
    count, gaps = len(names), _gaps(pairings)
    labels = [f"({label})  {number}" for number, label in enumerate(_distinctive(names), 1)]
    side = float(np.clip(0.62 * count if count <= _MOST_NUMBERED else 0.2 * count, 3.4, 12))
    figure = Figure(figsize=(2 * side + 2 + 0.075 * max(map(len, labels)), side + 1.3), dpi=120, layout="constrained")
    grid = figure.subplots(1, 2, sharey=True)
    finite = gaps[0][np.isfinite(gaps[0])]
    scale = SymLogNorm(0.01, vmin=0, vmax=max(1.0, finite.max()))
    colours = colormaps["YlOrRd"].with_extremes(bad="0.75")
    for axes, title, losses, excess in zip(grid, _TITLES, pairings, gaps, strict=False):
        image = axes.imshow(excess, cmap=colours, norm=scale, aspect="auto")
        axes.set(title=title, xlabel="learner")
        axes.set_xticks(range(count), map(str, range(1, count + 1)), fontsize=9)
        if count <= _MOST_NUMBERED:
            for (row, column), loss in np.ndenumerate(losses):
                is_dark = np.isfinite(loss) and scale(excess[row, column]) > 0.65
                text = f"{loss:z.3f}" if abs(loss) < 100 else f"{loss:.3g}" if loss >= 1e5 else f"{loss:.0f}"
                axes.text(
                    column, row, text, ha="center", va="center", color="white" if is_dark else "black", fontsize=9
                )
    grid[0].set_yticks(range(count), labels, parse_math=False, fontsize=9)
    grid[0].set_ylabel("teacher")
    figure.colorbar(image, ax=grid, label="nats above the teacher's self-play", format="%g")
    figure.suptitle(f"The loss in nats, on {scored_on}")
    return figure


def _gaps(pairings: Pairings) -> tuple[np.ndarray, np.ndarray]:
    own = pairings.as_they_are.diagonal()[:, None]
    return pairings.as_they_are - own, pairings.relabelled - own


def _distinctive(names: Sequence[str]) -> list[str]:
    """Each path without the parts that all of them have."""
    paths = [re.split(r"[/\\,]", name) for name in names]
    shared = set.intersection(*map(set, paths))
    labels = [" ".join(part for part in parts if part not in shared) or parts[-1] for parts in paths]
    return [label if len(label) <= _LONGEST_LABEL else f"…{label[-_LONGEST_LABEL:]}" for label in labels]
