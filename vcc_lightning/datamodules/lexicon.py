"""The DataModule for LexiconModule, and the lexicon that each member of an ensemble starts from."""

from collections.abc import Iterator, Sequence
from itertools import count
from pathlib import Path
from typing import Any, Literal, NamedTuple

import pandas as pd
import torch
from torch import Tensor
from torch.utils.data import DataLoader

from vcc_lightning._utils.seeding import derived_seed, seeded_generator
from vcc_lightning.datamodules.base import PathOrTable, SeededDataModule, checksum, path_or_table, unsplit_loader
from vcc_lightning.errors import InputError, require_distinct, require_positive
from vcc_lightning.exact.conversion import WEIGHT, as_matrix
from vcc_lightning.tables.cells import require_lexicon_fits
from vcc_lightning.tables.lexicon import open_lexicon
from vcc_lightning.tables.writing import write_labelled

_DEFAULT_SIZE = 20


class Member(NamedTuple):
    """One pair of networks. Its weights, lexicon and noise follow from these fields and the run's seed."""

    repeat: int
    noise_scale: float = 0.0
    fresh_weights: bool = False  # or else those of its repeat's unperturbed member

    def weight_seed(self, seed: int) -> int:
        scale = repr(self.noise_scale) if self.fresh_weights else ""
        return derived_seed(seed, "weights", self.repeat, scale)

    def lexicon(self, seed: int, given: Tensor | int) -> Tensor:
        """M + s M_ε, where M is the `given` lexicon or a random one of that size. M and M_ε each sum to 1."""
        if isinstance(given, int):
            given = _lognormal((given, given), seed, "lexicon", self.repeat)
        if not self.noise_scale:
            return given
        noise = _lognormal(given.shape, seed, "noise", self.repeat) * (given > 0)
        # The sum of the largest finite weights would overflow.
        scaled = given / given.max()
        return scaled / scaled.sum() + self.noise_scale * noise / noise.sum()


class MemberGrid:
    """An ensemble's members by number: each repeat's unperturbed member, followed by its perturbed members."""

    def __init__(self, repeats: int, noise_scales: Sequence[float], *, both_pairings: bool) -> None:
        pairings = (False, True) if both_pairings else (True,)
        self._repeats = repeats
        self._kinds = [(0.0, False), *((scale, fresh) for fresh in pairings for scale in noise_scales)]

    def __len__(self) -> int:
        return self._repeats * len(self._kinds)

    def __getitem__(self, number: int) -> Member:
        repeat, kind = divmod(range(len(self))[number], len(self._kinds))
        return Member(repeat, *self._kinds[kind])


def _lognormal(shape: Sequence[int], seed: int, *purpose: str | int) -> Tensor:
    return torch.randn(tuple(shape), generator=seeded_generator(seed, *purpose), dtype=torch.float64).exp()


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

    Examples:
        >>> data = vcc.LexiconDataModule(size=4, repeats=3)  # three random 4 × 4 lexicons
        >>> model = vcc.LexiconModule()
        >>> Trainer(max_steps=200).fit(model, data)
        >>> model.teach([0, 1]).probs.shape
        torch.Size([2, 4])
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
            file = self.path and open_lexicon(Path(self.path), long=self.long, labels=self.labels)
            frame = file.weights if file else self.table
            frame = frame.T if self.transpose else frame
            self._given, self.fingerprint = torch.tensor(frame.to_numpy()).contiguous(), checksum(frame.to_numpy())
            self.data_labels, self.hypothesis_labels = list(frame.index), list(frame.columns)
            if file:
                self.refuse(file.doubts)
                self.ranks.print(file.description)
        self.seed = seed

    @property
    def all_labels(self) -> dict[str, list[str]]:
        return {"data": self.data_labels, "hypotheses": self.hypothesis_labels}

    def lexicons(self, members: Sequence[Member]) -> Tensor:
        """The lexicon that each of `members` starts from, [B, K, N]."""
        return torch.stack([member.lexicon(self.seed, self._given) for member in members])

    def labelled(self, matrix: Tensor) -> pd.DataFrame:
        return pd.DataFrame(matrix.cpu().numpy(), self.data_labels, self.hypothesis_labels)

    def batches(self, first: int) -> Iterator[int]:
        """Every step sums over the whole lexicon, so a batch is only its number."""
        return count(first)

    def val_dataloader(self) -> DataLoader:
        return unsplit_loader(range(1))

    test_dataloader = predict_dataloader = val_dataloader

    def predicted_hypotheses(self) -> None:
        """None, since a LexiconModule predicts for every hypothesis of the lexicon."""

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
    matrix = as_matrix("table", table, WEIGHT)
    if matrix.values.ndim != 2:
        raise InputError(f"table must be one lexicon; its shape is {tuple(matrix.values.shape)}")
    sides = [[str(label).strip() for label in side] for side in (matrix.data, matrix.hypotheses)]
    for side in sides:
        require_distinct("table", side)
        if "" in side:
            raise InputError("table has an empty label")
    return pd.DataFrame(matrix.values.detach().cpu().double().numpy(), *sides)
