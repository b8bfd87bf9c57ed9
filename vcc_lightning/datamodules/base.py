"""What the mixture and the point cloud share: an endless seeded stream to train on, and fixed points to score."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from itertools import count, islice

import torch
from lightning.pytorch import LightningDataModule
from torch import Tensor
from torch.utils.data import DataLoader

from vcc_lightning.devices import exact_device
from vcc_lightning.errors import require_positive
from vcc_lightning.marginals import Marginal
from vcc_lightning.ranks import Ranks
from vcc_lightning.scoring import SCORING_BATCH
from vcc_lightning.seeding import seeded_generator

_ENTRIES_AHEAD = 50_000


class HypothesisDataModule(LightningDataModule, ABC):
    """Batches are float64 hypotheses [N, D] in the data's own units. Every rank draws all, and keeps its share."""

    ranks = Ranks()
    seed: int
    marginal: Marginal  # ν, as training sees it
    coordinates: list[str]
    scoring_points: Tensor  # those of validation and of the summary
    scored_on: str  # what they are, in words
    fingerprint: str | None = None  # of a table

    def __init__(self, batch_size: int) -> None:
        super().__init__()
        require_positive("data.batch_size", batch_size)
        self.batch_size = batch_size

    @abstractmethod
    def load(self, seed: int) -> None:
        """Read and check the input, and set the attributes above. This comes before any folder is made."""

    def require_trainable(self, vocabulary_size: int) -> None:
        """Refuse input on which training cannot give an answer."""

    def sample(self, size: int, purpose: str) -> Tensor:
        """Up to `size` hypotheses in random order, drawn apart from those for any other purpose."""
        return self.marginal.sample(size, seeded_generator(self.seed, purpose))

    def batch(self, step: int) -> Tensor:
        whole = self.marginal.sample(self.batch_size, seeded_generator(self.seed, "step", step))
        return whole[self.ranks.share(len(whole))]

    def transfer_batch_to_device(self, batch: Tensor, device: torch.device, dataloader_idx: int) -> Tensor:
        return super().transfer_batch_to_device(batch, exact_device(device), dataloader_idx)

    def train_dataloader(self) -> "_Stream":
        return _Stream(self)

    def val_dataloader(self) -> DataLoader:
        return self.in_batches(self.scoring_points)

    def in_batches(self, points: Tensor) -> DataLoader:
        """Lightning's own sampler would repeat rows to make the ranks' shares equal."""
        return DataLoader(points[self.ranks.share(len(points))].split(SCORING_BATCH), batch_size=None)


class _Stream:
    """One batch a step. It starts at the trainer's step, so a resumed run sees what an unbroken one would."""

    def __init__(self, datamodule: HypothesisDataModule) -> None:
        self._datamodule = datamodule

    def __iter__(self) -> Iterator[Tensor]:
        trainer = self._datamodule.trainer
        batches = map(self._datamodule.batch, count(trainer.global_step if trainer else 0))
        ahead = max(1, _ENTRIES_AHEAD // (self._datamodule.batch_size * len(self._datamodule.coordinates)))
        while True:
            # Drawn one after another, they take a third of the time that they take between steps.
            yield from list(islice(batches, ahead))
