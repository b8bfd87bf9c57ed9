"""Trained agents, as a notebook sees them."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import torch
from torch import Tensor
from torch.distributions import Categorical, Distribution

from vcc_lightning.agents.pair import Pair
from vcc_lightning.errors import InputError, listed


class Run(ABC):
    """What `fit` and `load` return.

    Attributes:
        summary: The content of summary.json, or None if there is none for these weights.
        folder: The run's folder, or None if there is none.
    """

    def __init__(self, folder: Path | None, summary: dict[str, Any] | None) -> None:
        self.folder, self.summary = folder and folder.resolve(), summary

    def __repr__(self) -> str:
        loss = f", loss={self.summary['loss']:.4f}" if self.summary else ""
        return f"Run(folder={self.folder}{loss})"

    @abstractmethod
    def teach(self, hypotheses: Any) -> Categorical:
        """q(d|h), so `.probs` is [N, K]."""

    @abstractmethod
    def infer(self, data: Any) -> Distribution:
        """p(h|d) for indices of data [B], with batch shape [B]."""


class ContinuousRun(Run):
    """Agents for continuous hypotheses."""

    def __init__(self, pair: Pair, coordinates: list[str], folder: Path | None, summary: dict[str, Any] | None) -> None:
        super().__init__(folder, summary)
        self._pair, self._coordinates = pair.cpu().eval().requires_grad_(False), coordinates

    def teach(self, hypotheses: Any) -> Categorical:
        """q(d|h) for hypotheses [N, D] in the data's own units, so `.probs` is [N, K].

        A DataFrame's columns are matched by name.
        """
        if isinstance(hypotheses, pd.DataFrame):
            hypotheses = hypotheses.rename(columns=str)
            if missing := [name for name in self._coordinates if name not in hypotheses]:
                raise InputError(f"hypotheses has no column {missing[0]!r}")
            hypotheses = hypotheses[self._coordinates].to_numpy(na_value=np.nan)
        points, dimension = _tensor(hypotheses, "hypotheses", np.float64), len(self._coordinates)
        if points.ndim == 1:
            points = points.reshape(-1, 1) if dimension == 1 else points.unsqueeze(0)
        if points.ndim != 2 or points.shape[1] != dimension:
            raise InputError(f"hypotheses must have shape [N, {dimension}]; got {list(points.shape)}")
        if not points.isfinite().all():
            row, column = (~points.isfinite()).nonzero()[0].tolist()
            raise InputError(f"hypotheses[{row}, {column}] is {points[row, column]}")
        return self._pair.teach(points)

    def infer(self, data: Any) -> Distribution:
        """p(h|d) for indices of data [B], in the data's own units, with batch shape [B]."""
        return self._pair.infer(_indices(data, "data", len(self._pair.data)))


class DiscreteRun(Run):
    """The first member's agents on a lexicon. Both take indices or labels."""

    def __init__(
        self,
        tables: Sequence[Tensor],
        labels: dict[str, list[str]],
        folder: Path | None,
        summary: dict[str, Any] | None,
    ) -> None:
        super().__init__(folder, summary)
        log_teacher, log_learner = tables
        self._tables, self._labels = {"hypotheses": log_teacher.T, "data": log_learner}, labels

    def teach(self, hypotheses: Any) -> Categorical:
        return self._given("hypotheses", hypotheses)

    def infer(self, data: Any) -> Categorical:
        return self._given("data", data)

    def _given(self, name: str, contexts: Any) -> Categorical:
        labels = self._labels[name]
        asked = [] if isinstance(contexts, Tensor) else np.ravel(np.array(contexts, dtype=object)).tolist()
        if asked and all(isinstance(label, str) for label in asked):
            positions = {label: position for position, label in enumerate(labels)}
            if unknown := [label for label in asked if label not in positions]:
                raise InputError(f"{name} has the unknown label {listed(unknown)}; the labels are {listed(labels)}")
            contexts = [positions[label] for label in asked]
        indices = _indices(contexts, name, len(labels))
        logits = self._tables[name][indices]
        if idle := indices[logits.isneginf().all(1)].tolist():
            raise InputError(f"{labels[idle[0]]!r} was left out of the run's {name}: it has no link or no prior")
        return Categorical(logits=logits)


def _indices(values: Any, name: str, size: int) -> Tensor:
    indices = torch.atleast_1d(_tensor(values, name, None))
    if indices.ndim != 1 or indices.is_floating_point() or indices.dtype == torch.bool:
        raise InputError(f"{name} must be integer indices of shape [B]; got {indices.dtype} {list(indices.shape)}")
    if outside := ((indices < 0) | (indices >= size)).nonzero()[:1, 0].tolist():
        raise InputError(f"{name}[{outside[0]}] is {indices[outside[0]]}, but the {name} run from 0 to {size - 1}")
    return indices.long()


def _tensor(values: Any, name: str, dtype: type | None) -> Tensor:
    try:
        return values.cpu() if isinstance(values, Tensor) else torch.from_numpy(np.array(values, dtype=dtype))
    except (ValueError, TypeError) as error:
        raise InputError(f"{name} must be an array of numbers: {error}") from error
