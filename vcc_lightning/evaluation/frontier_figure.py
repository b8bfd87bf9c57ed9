"""The plane of complexity and accuracy, with the frontier and each language on it."""

import numpy as np
import pandas as pd
from matplotlib.figure import Figure

from vcc_lightning.evaluation.solutions import short_label

_MOST_NAMED = 20


def frontier_figure(curve: pd.DataFrame, languages: pd.DataFrame | None) -> Figure:
    """Draw accuracy against complexity, for the `curve` and for any `languages`."""
    figure = Figure(figsize=(7, 5), dpi=130, layout="constrained")
    axes, ordered = figure.subplots(), curve.sort_values("complexity")
    across, up = ordered["complexity"].to_numpy(), ordered["accuracy"].to_numpy()
    points = curve if languages is None else pd.concat([curve, languages])
    right, top = (1.08 * max(points[name].max(), 1e-3) for name in ("complexity", "accuracy"))
    axes.plot(across, up, color="black", marker="." if len(curve) < 30 else None, label="the frontier")
    axes.fill_between(np.append(across, right), np.append(up, up[-1]), top, color="0.92", label="beyond it")
    if languages is not None and len(languages):
        axes.scatter(languages["complexity"], languages["accuracy"], s=18, zorder=3, label="languages", clip_on=False)
        for name, row in languages.iterrows() if len(languages) <= _MOST_NAMED else ():
            spot = row["complexity"], row["accuracy"]
            side = "right" if spot[0] > 0.8 * right else "left"
            axes.annotate(
                short_label(name),
                spot,
                (4 if side == "left" else -4, -11),
                textcoords="offset points",
                ha=side,
                parse_math=False,
            )
    axes.set(xlim=(0, right), ylim=(0, top), xlabel="complexity, I(o;d) in nats", ylabel="accuracy, I(h;d) in nats")
    axes.legend(loc="lower right", frameon=False)
    return figure
