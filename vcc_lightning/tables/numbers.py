"""Priors and costs as users type them: a list, a labelled list, or a file's name."""

import os
from fractions import Fraction
from pathlib import Path
from typing import Any

from vcc_lightning.errors import InputError, require_distinct
from vcc_lightning.tables.lexicon import read_weights
from vcc_lightning.tables.reading import file_and_sheet


def names_a_file(text: str, folder: Path = Path()) -> bool:
    # Path.is_file raises on a long list of numbers, which is too long for a name.
    return os.path.isfile(folder / file_and_sheet(Path(text))[0].expanduser())  # noqa: PTH113


def read_numbers(flag: str, text: str, folder: Path = Path()) -> list[float] | dict[str, float]:
    """From a file, which is looked for in `folder`, or from 2,1,1 or a=2,b=1/3."""
    if names_a_file(text, folder):
        weights: Any = read_weights(folder / Path(text).expanduser())
        return weights.to_dict() if hasattr(weights, "to_dict") else weights.tolist()
    items = [item.rpartition("=") for item in text.strip().removeprefix("[").removesuffix("]").split(",")]
    numbers = []
    for _, _, number in items:
        try:
            numbers.append(float(Fraction(number) if "/" in number else number))
        except (ValueError, ZeroDivisionError):
            cause = f"there is no file {text}" if len(items) == 1 else f"{number.strip()!r} is not a number"
            raise InputError(f"{flag}: {cause}. It takes a file, numbers (2,1) or labelled numbers (a=2,b=1)") from None
    labels = [label.strip() for label, sign, _ in items if sign]
    if not labels:
        return numbers
    if len(labels) < len(numbers):
        raise InputError(f"{flag} must label all of its numbers or none")
    require_distinct(flag, labels)
    return dict(zip(labels, numbers, strict=True))
