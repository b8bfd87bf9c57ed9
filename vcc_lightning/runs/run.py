"""A trained module with its folder and its summary, as a notebook sees it."""

from pathlib import Path
from typing import Any

from torch.distributions import Categorical, Distribution

from vcc_lightning.errors import InputError


class Run:
    """What `fit` and `load` return. It may stand for its folder, as in `init_from=run`.

    Attributes:
        summary: The content of summary.json, or None if there is none for these weights.
        folder: The run's folder, or None if there is none.
    """

    def __init__(self, module: Any, folder: Path | None, summary: dict[str, Any] | None) -> None:
        # The Trainer would keep the optimiser's state and the data alive.
        module.trainer = None
        self._module, self.folder, self.summary = module.cpu(), folder and folder.resolve(), summary

    def __repr__(self) -> str:
        loss = f", loss={self.summary['loss']:.4f}" if self.summary else ""
        return f"Run(folder={self.folder}{loss})"

    def __fspath__(self) -> str:
        if self.folder is None:
            raise InputError("this run has no folder: give the path of its checkpoint")
        return str(self.folder)

    def teach(self, hypotheses: Any) -> Categorical:
        """q(d|h), so `.probs` is [N, K]. It takes points [N, D], or on a lexicon indices or labels [N]."""
        return self._module.teach(hypotheses)

    def infer(self, data: Any) -> Distribution:
        """p(h|d) for indices of data [B], with batch shape [B]. On a lexicon it takes labels too."""
        return self._module.infer(data)
