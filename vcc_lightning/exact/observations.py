"""Checking the argument `observations` of `rsa`: P(o|h), as one table or as one for each context."""

from collections.abc import Hashable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import pandas as pd
import torch
from torch import Tensor

from vcc_lightning.errors import InputError, format_labels
from vcc_lightning.exact.conversion import WEIGHT, LabelledMatrix, as_matrix, is_mapping, matched_by_label

# Probabilities that were typed with two decimals may have sums that differ by so much.
_UNEVEN = 0.05


class ObservationTables(NamedTuple):
    """P(o|h) in each of Z contexts, over the observations that any of them has."""

    chances: Tensor  # [..., Z, O, N]. A context has zeros for the observations that it lacks
    labels: Sequence[Any]
    notes: list[str]


def as_observations(given: Any, lexicon: LabelledMatrix, contexts: Sequence[Hashable]) -> ObservationTables:
    """Check `given` against the hypotheses of `lexicon`. A context that a mapping leaves out sees the hypothesis."""
    if is_mapping(given):
        if unknown := [name for name in given if name not in contexts]:
            raise InputError(
                f"observations has the unknown context {format_labels(unknown)}; the contexts are "
                f"{format_labels(contexts)}"
            )
        hypotheses = list(lexicon.hypotheses)
        identity = pd.DataFrame(torch.eye(len(hypotheses)).numpy(), hypotheses, hypotheses)
        named = {f"observations[{name!r}]": given.get(name, identity) for name in contexts}
    else:
        named = {"observations": given}
    tables = {name: _by_hypothesis(name, as_matrix(name, table, WEIGHT), lexicon) for name, table in named.items()}
    labels = list(dict.fromkeys(label for table in tables.values() for label in table.data))
    places, chances, notes = {label: place for place, label in enumerate(labels)}, [], []
    for name, table in tables.items():
        values = table.values.double()
        sums = values.sum(-2, keepdim=True)
        lowest = sums.detach().reshape(-1, sums.shape[-1]).amin(0)
        if empty := [lexicon.hypotheses[at] for at in (lowest == 0).nonzero()[:, 0].tolist()]:
            raise InputError(f"{name} gives no observation at all for the hypothesis {format_labels(empty)}")
        if bool((sums.amin(-1) < (1 - _UNEVEN) * sums.amax(-1)).any()):
            notes.append(
                f"the columns of {name} have unequal sums: each is P(o|h) for one hypothesis, and was scaled to 1"
            )
        rows = torch.tensor([places[label] for label in table.data], device=values.device)
        chances.append(
            values.new_zeros(*values.shape[:-2], len(labels), values.shape[-1]).index_add(-2, rows, values / sums)
        )
    device = next((part.device for part in chances if not part.is_cpu), chances[0].device)
    try:
        stacked = torch.stack(torch.broadcast_tensors(*(part.to(device) for part in chances)), -3)
    except RuntimeError:
        raise InputError("the batch shapes in observations do not broadcast") from None
    return ObservationTables(stacked.expand(*stacked.shape[:-3], max(len(contexts), 1), -1, -1), labels, notes)


def _by_hypothesis(name: str, table: LabelledMatrix, lexicon: LabelledMatrix) -> LabelledMatrix:
    """`table`, with its columns in the order of the lexicon's. They are matched by label if both have labels."""
    if table.axes and lexicon.axes:
        order = matched_by_label(
            name,
            list(zip(table.hypotheses, range(len(table.hypotheses)), strict=True)),
            lexicon.hypotheses,
            "hypothesis",
        )
        return replace(table, values=table.values[..., order])
    if len(table.hypotheses) != len(lexicon.hypotheses):
        raise InputError(
            f"{name} needs {len(lexicon.hypotheses)} columns, one for each hypothesis; got {len(table.hypotheses)}"
        )
    return table
