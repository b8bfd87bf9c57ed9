"""A user's lexicon or random ones, with their repeats and perturbations."""

from collections.abc import Iterator, Sequence
from itertools import count
from pathlib import Path
from typing import Any, Literal

import pandas as pd
import torch
from torch import Tensor
from torch.utils.data import DataLoader

from vcc_lightning.datamodules.base import PathOrTable, SeededDataModule, own_share, path_or_table
from vcc_lightning.errors import InputError, require_distinct, require_positive
from vcc_lightning.files import fingerprint
from vcc_lightning.lexicons import Member
from vcc_lightning.solver import arguments
from vcc_lightning.tables.lexicon import read_lexicon
from vcc_lightning.tables.limits import require_lexicon_fits
from vcc_lightning.tables.writing import write_labelled

_DEFAULT_SIZE = 20


class LexiconDataModule(SeededDataModule):
    """A lexicon from a file, or a random one as in the paper.

    Args:
        path: A text table, an .xlsx workbook or an .npy array, with data in rows and hypotheses in columns.
            In Python, also a DataFrame or an array.
        size: n, for a random n × n lexicon in place of a file. It is 20 if neither is given.
        repeats: How many pairs to train, each from its own weights and its own random lexicon.
        noise_scales: For each repeat and each scale s, one more pair starts from the lexicon plus noise of ℓ1
            norm s, as in '[0.02,0.1]'.
        long: A long table's datum, hypothesis and (optional) weight columns, as in '[word,meaning,count]'.
        labels: What a wide table labels. By default it is detected.
        transpose: Whether the table has hypotheses in rows.
    """

    batches_per_pass = 1

    def __init__(
        self,
        path: PathOrTable | None = None,
        size: int | None = None,
        repeats: int = 1,
        noise_scales: list[float] | None = None,
        long: list[str] | None = None,
        labels: Literal["both", "rows", "columns", "none"] | None = None,
        transpose: bool = False,
    ) -> None:
        super().__init__()
        require_positive("data.repeats", repeats)
        if size is not None:
            require_positive("data.size", size)
            require_lexicon_fits("data.size", size, size)
        self.scales = [] if noise_scales is None else [float(scale) for scale in noise_scales]
        for index, scale in enumerate(self.scales):
            require_positive(f"data.noise_scales[{index}]", scale)
            if scale in self.scales[:index]:
                raise InputError(f"data.noise_scales has {scale} more than once")
        if long is not None and (len(long) not in (2, 3) or labels):
            raise InputError("data.long takes 2 or 3 column names, and does not go with data.labels")
        self.path, table = path_or_table(path)
        if table is not None and long:
            raise InputError("table must be a wide lexicon, with data in rows: pivot it, and leave data.long out")
        self.table = None if table is None else _labelled(table)
        self.size, self.repeats = None if size is None else int(size), int(repeats)
        self.long, self.labels, self.transpose = long, labels, transpose

    def setup(self, stage: str | None = None) -> None:
        self._is_fitting = stage == "fit"
        # Trained networks are scored without the lexicon, whose file may be gone.
        if stage in ("fit", None):
            self.require_loaded()

    def load(self, seed: int) -> None:
        self._given: Tensor | int
        if self.table is None and self.path is None:
            if self.long or self.labels or self.transpose:
                raise InputError("data.long, data.labels and data.transpose describe a file: add --data.path FILE")
            self._given = self.size or _DEFAULT_SIZE
            self.data_labels = self.hypothesis_labels = [str(position) for position in range(self._given)]
        elif self.size is not None:
            raise InputError("data.size is for a random lexicon: give either it or your own, not both")
        else:
            frame = self.table
            if frame is None:
                frame = read_lexicon(Path(str(self.path)), long=self.long, labels=self.labels)
            frame = frame.T if self.transpose else frame
            self._given, self.fingerprint = torch.tensor(frame.to_numpy()).contiguous(), fingerprint(frame.to_numpy())
            self.data_labels, self.hypothesis_labels = list(frame.index), list(frame.columns)
        self.seed = seed

    @property
    def all_labels(self) -> dict[str, list[str]]:
        return {"data": self.data_labels, "hypotheses": self.hypothesis_labels}

    def lexicons(self, members: Sequence[Member]) -> Tensor:
        """What each member starts from, [B, K, N]."""
        return torch.stack([member.lexicon(self.seed, self._given) for member in members])

    def labelled(self, matrix: Tensor) -> pd.DataFrame:
        return pd.DataFrame(matrix.cpu().numpy(), self.data_labels, self.hypothesis_labels)

    def batches(self, first: int) -> Iterator[int]:
        """Every step sums over the whole lexicon, so a batch is only its number."""
        return count(first)

    def val_dataloader(self) -> DataLoader:
        return own_share(range(1))

    test_dataloader = predict_dataloader = val_dataloader

    def scoring_in_words(self) -> str:
        has_several = self.repeats > 1 or self.scales
        return "the whole lexicon" + (", as means over the members" if has_several else "")

    def save_table(self, path: Path) -> None:
        write_labelled(self.table, path)

    def settings_taken(self) -> dict[str, Any]:
        return {} if self.table is None else {"labels": "both"}

    def prepare_scoring(self, state: dict[str, Any]) -> tuple[str, ...]:
        return "seed_everything", "data"

    def state_dict(self) -> dict[str, Any]:
        self.require_loaded()
        return super().state_dict() | {"labels": self.all_labels, "noise_scales": self.scales}

    def require_same_input(self, state: dict[str, Any]) -> None:
        if self.all_labels != state["labels"]:
            raise InputError("the lexicon does not have the labels that the checkpoint was trained on")
        if self.scales != state["noise_scales"]:
            raise InputError(
                f"data.noise_scales is {self.scales}, but the checkpoint was trained with {state['noise_scales']}"
            )
        super().require_same_input(state)


def _labelled(table: Any) -> pd.DataFrame:
    """A lexicon given in Python, with the text labels that its saved copy will have."""
    matrix = arguments.matrix("table", table, arguments.WEIGHT)
    if matrix.values.ndim != 2:
        raise InputError(f"table must be one lexicon; its shape is {tuple(matrix.values.shape)}")
    sides = [[str(label).strip() for label in side] for side in (matrix.data, matrix.hypotheses)]
    for side in sides:
        require_distinct("table", side)
        if "" in side:
            raise InputError("table has an empty label")
    return pd.DataFrame(matrix.values.detach().cpu().double().numpy(), *sides)
