"""What the three DataModules share: one seed, input that is read once, and batches that follow from their number."""

import hashlib
import os
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from itertools import islice
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
from lightning.pytorch import LightningDataModule, LightningModule
from torch.utils.data import DataLoader, DistributedSampler

from vcc_lightning._lightning import batches_taken, ranks_of, validation_interval
from vcc_lightning._utils.distributed import Ranks
from vcc_lightning._utils.seeding import global_seed
from vcc_lightning.errors import InputError
from vcc_lightning.tables.arrays import as_numpy
from vcc_lightning.tables.doubts import refuse_doubts

# A command line can only name a file. Python may give a Path, a DataFrame or an array too.
if TYPE_CHECKING:
    PathOrTable = Any
else:
    PathOrTable = str
# Lightning validates and saves at an epoch's end, and a validation costs as much as dozens of steps.
DEFAULT_EPOCH = 250


class SeededDataModule(LightningDataModule, ABC):
    """A DataModule whose random draws all follow from the seed of `seed_everything`, or from 0 without one."""

    seed: int
    batches_per_pass: int | None = None  # None if the data have no end
    fingerprint: str | None = None  # of the user's own table
    table: Any = None  # one that was given in place of a path
    table_file = "table.csv"  # where a run keeps that
    trained_on: str | None = None  # the fingerprint in the checkpoint that is being resumed or scored
    _is_fitting = False

    @abstractmethod
    def load(self, seed: int) -> None:
        """Read and check the input, and set the attributes above."""

    @abstractmethod
    def batches(self, first: int) -> Iterator[Any]:
        """This rank's training batches, without end, from the one with that number."""

    def save_table(self, path: Path) -> None:
        """Write `table` to a file."""
        raise NotImplementedError

    def settings_taken(self) -> dict[str, Any]:
        """The arguments that make a later run read the table, or its saved copy, as this one did."""
        return {}

    def prepare_scoring(self, state: dict[str, Any]) -> tuple[str, ...]:
        """Get ready to score a run whose DataModule had `state`. Returns the settings that must be that run's."""
        return ()

    @property
    def ranks(self) -> Ranks:
        return ranks_of(self.trainer.strategy) if self.trainer else Ranks()

    @property
    def counts_epochs(self) -> bool:
        """Whether an epoch is a pass over the data. It is not in a run that only counts steps."""
        return self.trainer is None or self.trainer.max_epochs not in (None, -1)

    def serve(self, module: LightningModule) -> None:
        """Take the settings of `module` that change how the input is read, such as the likelihood."""

    def setup(self, stage: str | None = None) -> None:
        if self.trainer and self.trainer.lightning_module:
            self.serve(self.trainer.lightning_module)
        self._is_fitting = stage == "fit"
        self.require_loaded()

    def require_loaded(self) -> None:
        if not hasattr(self, "seed"):
            self.load(global_seed())

    def train_dataloader(self) -> "Batches":
        self.require_loaded()
        if self.trainer is None or self.counts_epochs:
            return Epoch(self, self.batches_per_pass or DEFAULT_EPOCH)
        if validation_interval(self.trainer) is not None:
            return Batches(self)
        whole_run = self.trainer.max_steps * self.trainer.accumulate_grad_batches
        usual = DEFAULT_EPOCH * self.trainer.accumulate_grad_batches
        return Epoch(self, min(usual, whole_run) if whole_run > 0 else usual)

    def state_dict(self) -> dict[str, Any]:
        """The seed and the table's checksum, with which a resume draws the same batches and notices another table."""
        return {"fingerprint": self.fingerprint, "seed": self.seed}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self.require_loaded()
        if self._is_fitting:
            self.require_same_input(state_dict)
        if state_dict["seed"] != self.seed:
            self.load(state_dict["seed"])

    def refuse(self, doubts: list[str]) -> None:
        """Refuse a table that may have been misread, unless the stored run was trained on that very reading."""
        if self.fingerprint != self.trained_on:
            refuse_doubts(doubts)

    def require_same_input(self, state: dict[str, Any]) -> None:
        if self.fingerprint != state["fingerprint"]:
            source = getattr(self, "path", None) or "the table"
            raise InputError(f"{source} does not hold the rows that the checkpoint was trained on")


class Batches:
    """An endless training loader. It starts at the Trainer's batch, so a resume sees what an unbroken run would."""

    def __init__(self, datamodule: SeededDataModule) -> None:
        self._datamodule, self._next = datamodule, 0

    def __iter__(self) -> Iterator[Any]:
        trainer: Any = self._datamodule.trainer
        if trainer:
            self._next = 0 if trainer.overfit_batches else batches_taken(trainer)
        for batch in self._datamodule.batches(self._next):
            self._next += 1
            yield batch


class Epoch(Batches):
    """The same stream of batches, cut into epochs of `length`."""

    def __init__(self, datamodule: SeededDataModule, length: int) -> None:
        super().__init__(datamodule)
        self._length = length

    def __len__(self) -> int:
        return self._length

    def __iter__(self) -> Iterator[Any]:
        return islice(super().__iter__(), self._length)

    def state_dict(self) -> dict[str, Any]:
        """Tells Lightning that an epoch can be resumed midway. The Trainer's own count is all that takes."""
        return {}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        pass


def unsplit_loader(batches: Any, load: Callable[[Any], Any] | None = None) -> DataLoader:
    """A loader of one rank's `batches`, which Lightning would otherwise split again, and pad with repeats."""
    sampler: Any = DistributedSampler(batches, 1, 0, shuffle=False)
    return DataLoader(batches, batch_size=None, sampler=sampler, collate_fn=load)


def path_or_table(given: Any) -> tuple[str | None, Any]:
    """Split the argument `path` into a file's name and a table, of which one is None."""
    if isinstance(given, str | os.PathLike):
        return os.fspath(given), None
    return None, as_numpy(given)


def checksum(values: np.ndarray) -> str:
    """A hash of `values`. It is stored with a run, to tell later whether a table's numbers have changed."""
    digest = hashlib.blake2b(digest_size=16)
    for part in np.array_split(values, 1 + values.size // 10**6):
        digest.update(np.ascontiguousarray(part, np.float64 if part.dtype == np.float32 else None).data)
    return digest.hexdigest()
