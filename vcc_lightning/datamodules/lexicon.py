"""A user's lexicon or random ones, with their repeats and perturbations."""

from collections.abc import Iterator, Sequence
from itertools import count
from pathlib import Path
from typing import Any, Literal

import pandas as pd
import torch
from lightning.pytorch import LightningDataModule
from torch import Tensor
from torch.utils.data import DataLoader

from vcc_lightning.errors import InputError, require_positive
from vcc_lightning.files import fingerprint
from vcc_lightning.lexicons import Member
from vcc_lightning.tables.lexicon import read_lexicon
from vcc_lightning.tables.limits import require_lexicon_fits

_DEFAULT_SIZE = 20


class LexiconDataModule(LightningDataModule):
    """A lexicon from a file, or a random one as in the paper.

    Args:
        path: A text table, an .xlsx workbook or an .npy array, with data in rows and hypotheses in columns.
        size: n, for a random n × n lexicon in place of a file. It is 20 if neither is given.
        repeats: How many pairs to train, each from its own weights and its own random lexicon.
        noise_scales: For each repeat and each scale s, one more pair starts from the lexicon plus noise of ℓ1
            norm s, as in '[0.02,0.1]'.
        long: A long table's datum, hypothesis and (optional) weight columns, as in '[word,meaning,count]'.
        labels: What a wide table labels. By default it is detected.
        transpose: Whether the table has hypotheses in rows.
    """

    fingerprint: str | None = None  # of the user's own lexicon, once it is read

    def __init__(
        self,
        path: str | None = None,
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
        self.scales = list(noise_scales or ())
        for index, scale in enumerate(self.scales):
            require_positive(f"data.noise_scales[{index}]", scale)
            if scale in self.scales[:index]:
                raise InputError(f"data.noise_scales has {scale} more than once")
        if long is not None and (len(long) not in (2, 3) or labels):
            raise InputError("data.long takes 2 or 3 column names, and does not go with data.labels")
        self.path, self.size, self.repeats = path, size, repeats
        self.long, self.labels, self.transpose = long, labels, transpose
        self.table: pd.DataFrame | None = None  # stands in for `path`

    def load(self, seed: int) -> None:
        """Read and check the input. This comes before any folder is made."""
        self.seed = seed
        self._given: Tensor | int
        if self.table is None and self.path is None:
            if self.long or self.labels or self.transpose:
                raise InputError("data.long, data.labels and data.transpose describe a file: add --data.path FILE")
            self._given = self.size or _DEFAULT_SIZE
            self.data_labels = self.hypothesis_labels = [str(position) for position in range(self._given)]
            return
        if self.size is not None:
            raise InputError("data.size is for a random lexicon: give either it or your own, not both")
        frame = self.table
        if frame is None:
            frame = read_lexicon(Path(str(self.path)), long=self.long, labels=self.labels)
        frame = frame.T if self.transpose else frame
        self._given, self.fingerprint = torch.tensor(frame.to_numpy()).contiguous(), fingerprint(frame.to_numpy())
        self.data_labels, self.hypothesis_labels = list(frame.index), list(frame.columns)

    def lexicons(self, members: Sequence[Member]) -> Tensor:
        """What each member starts from, [B, K, N]."""
        return torch.stack([member.lexicon(self.seed, self._given) for member in members])

    def labelled(self, matrix: Tensor) -> pd.DataFrame:
        return pd.DataFrame(matrix.cpu().numpy(), self.data_labels, self.hypothesis_labels)

    def train_dataloader(self) -> "_Steps":
        return _Steps()

    def val_dataloader(self) -> DataLoader:
        return DataLoader(range(1), batch_size=None)  # type: ignore[arg-type]

    test_dataloader = predict_dataloader = val_dataloader

    def state_dict(self) -> dict[str, Any]:
        """Lets a resume tell whether it was given the lexicon that the run was."""
        return {"fingerprint": self.fingerprint}


class _Steps:
    """Every step sums over the whole lexicon, so a batch is only a tick."""

    def __iter__(self) -> Iterator[int]:
        return count()
