"""What users pass to `teach` and `infer`, as checked tensors, and how far an answer is from the exact one."""

from typing import Any

import numpy as np
import pandas as pd
import torch
from torch import Tensor
from torch.distributions import Categorical

from vcc_lightning._utils.checks import require_batch, require_indices
from vcc_lightning.errors import InputError, format_labels
from vcc_lightning.exact.conversion import require_unmasked
from vcc_lightning.tables.attributes import encode
from vcc_lightning.tables.cells import as_label
from vcc_lightning.tables.reading import spelling_in

_APART = 0.1  # in total variation


def as_points(hypotheses: Any, shape: tuple[int, ...], coordinates: list[str] | None) -> Tensor:
    """`hypotheses` of that `shape` as finite rows [N, D]. A DataFrame's columns are matched to `coordinates`."""
    if isinstance(hypotheses, pd.DataFrame) and coordinates:
        hypotheses = _columns_of(hypotheses, coordinates).to_numpy(na_value=np.nan)
    points = as_tensor(hypotheses, "hypotheses", np.float64)
    return require_batch(points, "hypotheses", shape).flatten(1)


def as_attributes(hypotheses: Any, values: list[list[str]], coordinates: list[str] | None) -> Tensor:
    """The positions [N, A] among their attributes' `values` of `hypotheses`, which are labels."""
    if isinstance(hypotheses, pd.DataFrame):
        labels = _columns_of(hypotheses, coordinates) if coordinates else hypotheses
    else:
        cells = np.array(hypotheses.tolist() if isinstance(hypotheses, Tensor) else hypotheses, dtype=object)
        labels = pd.DataFrame(cells.reshape(-1, 1) if len(values) == 1 else np.atleast_2d(cells))
    return torch.from_numpy(encode(labels.map(as_label), values, lambda row, name: f"hypotheses[{row}, {name!r}]"))


def _columns_of(hypotheses: pd.DataFrame, coordinates: list[str]) -> pd.DataFrame:
    hypotheses = hypotheses.rename(columns=str)
    coordinates = [spelling_in(hypotheses.columns, name) for name in coordinates]
    if missing := [name for name in coordinates if name not in hypotheses]:
        raise InputError(f"hypotheses has no column {missing[0]!r}")
    return hypotheses[coordinates]


def conditional_of(contexts: Any, name: str, labels: list[str], log_table: Tensor) -> Categorical:
    """A Categorical over the rows of `log_table` that `contexts` name, by index or by label."""
    asked = [] if isinstance(contexts, Tensor) else np.ravel(np.array(contexts, dtype=object)).tolist()
    if asked and all(isinstance(label, str) for label in asked):
        positions = {label: position for position, label in enumerate(labels)}
        if unknown := [label for label in asked if label not in positions]:
            raise InputError(
                f"{name} has the unknown label {format_labels(unknown)}; the labels are {format_labels(labels)}"
            )
        contexts = [positions[label] for label in asked]
    indices = require_indices(as_tensor(contexts, name), name, len(labels)).cpu()
    logits = log_table[indices]
    if idle := indices[logits.isneginf().all(1)].tolist():
        raise InputError(f"{labels[idle[0]]!r} was left out of the run's {name}: it has no link or no prior")
    return Categorical(logits=logits)


def disagreement(network: Tensor, exact: Tensor) -> str | None:
    """In words, the rows on which two teachers [N, K] give some data probabilities more than 0.1 apart."""
    rows = ((network.double() - exact).abs().sum(1) / 2 > _APART).nonzero()[:, 0].tolist()
    if not rows:
        return None
    return (
        f"The network is more than {_APART} from the best response to its learner on {len(rows):,} of {len(exact):,} "
        f"hypotheses (counted from 0: {format_labels(rows)})"
    )


def as_tensor(values: Any, name: str, dtype: type | None = None) -> Tensor:
    require_unmasked(name, values)
    try:
        return values if isinstance(values, Tensor) else torch.from_numpy(np.array(values, dtype=dtype))
    except (ValueError, TypeError) as error:
        raise InputError(f"{name} must be an array of numbers: {error}") from error
