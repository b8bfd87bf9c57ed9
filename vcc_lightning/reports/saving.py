"""Writing a figure."""

import sys
import warnings
from pathlib import Path

from matplotlib.figure import Figure

from vcc_lightning.files import replacing


def save_png(figure: Figure, path: Path) -> None:
    """Matplotlib warns once for each letter that its font lacks. This says it once."""
    with warnings.catch_warnings(record=True) as caught, replacing(path) as file:
        warnings.simplefilter("always")
        figure.savefig(file, format="png")
    if any("Glyph" in str(warning.message) for warning in caught):
        print(f"vcc: warning: Matplotlib's font lacks some of the labels' letters in {path.name}", file=sys.stderr)
