"""The DataModules for CommunicationModule: fresh points from a distribution, a table's rows, or images."""

import warnings
from contextlib import suppress
from dataclasses import replace
from functools import cached_property, partial
from itertools import product
from pathlib import Path
from typing import Any, Literal, get_args
from zlib import crc32

import numpy as np
import pandas as pd
import torch
from lightning.pytorch import LightningModule
from torch import Tensor
from torch.utils.data import DataLoader

from vcc_lightning._utils.files import atomic_write
from vcc_lightning._utils.float64 import float64_device
from vcc_lightning._utils.seeding import seeded_generator
from vcc_lightning.datamodules.base import PathOrTable, checksum, path_or_table
from vcc_lightning.datamodules.hypotheses import (
    HypothesisDataModule,
    Split,
    extremes_of,
    numbered_coordinates,
    require_spread,
)
from vcc_lightning.errors import InputError, require_one_of, require_positive
from vcc_lightning.marginals import Marginal, PointCloud
from vcc_lightning.tables.attributes import bundled_attributes, select_attributes
from vcc_lightning.tables.extra_columns import ExtraColumns
from vcc_lightning.tables.images import Hypotheses, Images, array_images, as_rows, bundled_digits, loaded, open_images
from vcc_lightning.tables.points import has_only_text, row_labels, select_points, with_lists_spread
from vcc_lightning.tables.reading import Table, as_table, read_table, with_index_column
from vcc_lightning.tables.writing import write_csv

_SCORING_POINTS, _MOST_RESIDENT_ENTRIES = 100_000, 50_000_000
Bundled = Literal["digits", "attributes", "triples", "zipf"]


class MixtureDataModule(HypothesisDataModule):
    """Hypotheses drawn afresh from a distribution.

    Validation and testing each use 100,000 points of their own, which depend on the seed alone.

    Args:
        marginal: The hypothesis prior ν: a GaussianMixture, or your own Marginal by class_path.
        batch_size: The number of fresh points in each step.

    Examples:
        >>> data = vcc.MixtureDataModule(vcc.GaussianMixture([[0, 0]], [[[1, 0], [0, 1]]]), batch_size=64)
        >>> next(iter(data.train_dataloader())).shape
        torch.Size([64, 2])
    """

    def __init__(self, marginal: Marginal, batch_size: int = 600) -> None:
        super().__init__(batch_size)
        if not isinstance(marginal, Marginal):
            raise InputError(f"data.marginal must be a GaussianMixture or a Marginal; got {type(marginal).__name__}")
        self.marginal = marginal

    def load(self, seed: int) -> None:
        self.seed = seed
        points = self.sample(_SCORING_POINTS, "validation")
        name = type(self.marginal).__name__
        if points.ndim != 2 or len(points) != _SCORING_POINTS:
            raise InputError(f"{name}.sample must return [count, D] hypotheses; got shape {list(points.shape)}")
        if not points.isfinite().all():
            raise InputError(f"{name}.sample returned values that are not finite")
        self.scoring_points, self.scored_on = points, "fresh points"
        self.shape, self.coordinates = (points.shape[1],), numbered_coordinates(points.shape[1])
        self.extremes = extremes_of(points)

    def test_points(self) -> Tensor:
        self.require_loaded()
        return self.sample(_SCORING_POINTS, "test")

    def test_dataloader(self) -> DataLoader:
        return self.in_batches(self.test_points())

    def predicted_hypotheses(self) -> Tensor:
        return self.test_points()


class PointsDataModule(HypothesisDataModule):
    """Hypotheses from the rows of a table, or images.

    Args:
        path: A table, a file of embeddings, an array [N, ...] or a folder of images. In Python, also a DataFrame,
            an array or a tensor.
        columns: The columns to use, as in '[length,mass]'. By default, every numeric one but row numbers, and
            for a module with a categorical likelihood those of text too.
        holdout: The share of the rows that is kept from training and scored. With 0, all rows do both. For
            messages about attributes, it is a share of the distinct combinations.
        batch_size: The number of rows in each batch. They are drawn with replacement, unless the run counts epochs.
        bundled: The data to use if there is no path. "digits" are scikit-learn's, and "attributes" are all
            combinations of 3 attributes of 4 values. "triples" are those of 3 attributes of 10 values, and "zipf" are
            30 meanings whose frequencies follow Zipf's law.
        image_size: Resizes a folder's pictures so that the shorter side has that many pixels, and crops their middle
            square. Without it, they must all have one size.
        split_seed: Picks the held-out rows, whatever the run's seed is. By default it is 0, or for a model that was
            trained on this table, the one that it had then.
        datum_columns: The columns with a datum for each row, which both agents learn by maximum likelihood. One column
            may hold whole messages, as in language.csv.
        attribute_columns: The columns with each row's attributes, for the language's metrics alone.
        label_column: The column with each row's class, for the language's metrics alone.
        holdout_column: The column that marks the held-out rows as test or true, and the others as train or false. It
            replaces `holdout`.

    Examples:
        >>> data = vcc.PointsDataModule(torch.randn(200, 3).numpy(), holdout=0.25)
        >>> data.setup("fit")
        Read 200 rows of '0', '1', '2' from the table.
        >>> next(iter(data.val_dataloader())).shape
        torch.Size([50, 3])
    """

    marginal: PointCloud
    _takes_attributes: bool | None = False  # None stands for: if the table has text
    _sends_messages = _wants_colour = False
    _known_values: list[list[str]] | None = None  # a trained module's, or those that were declared to it
    # Of every row, from the extra columns.
    _labels: np.ndarray | None = None
    _attributes: np.ndarray | None = None
    _is_held_out: np.ndarray | None = None
    identifiers: pd.DataFrame  # of each hypothesis: its position in the input, and any file's name or row's label

    def __init__(
        self,
        path: PathOrTable | None = None,
        columns: list[str] | None = None,
        holdout: float = 0.1,
        batch_size: int = 600,
        bundled: Bundled | None = None,
        image_size: int | None = None,
        split_seed: int | None = None,
        datum_columns: list[str] | None = None,
        attribute_columns: list[str] | None = None,
        label_column: str | None = None,
        holdout_column: str | None = None,
    ) -> None:
        super().__init__(batch_size)
        if not 0 <= holdout < 1:
            raise InputError(f"data.holdout is a share, at least 0 and below 1; got {holdout}")
        self.path, table = path_or_table(path)
        self._extra = ExtraColumns(datum_columns, attribute_columns, label_column, holdout_column)
        self.image_size, self._given_split_seed, self.split_seed = image_size, split_seed, split_seed or 0
        if image_size is not None:
            require_positive("data.image_size", image_size)
            if self.path is None or Path(self.path).is_file():
                raise InputError("data.image_size is for a folder of pictures")
        if bundled is not None:
            require_one_of("data.bundled", bundled, get_args(Bundled))
        self.bundled = bundled
        self.table = None if table is None else array_images(table, "the array") or as_table(with_index_column(table))
        if self.table is not None and (isinstance(self.table, Images) or _is_plain_array(self.table)):
            self.table_file = "table.npy"
        self.columns, self.holdout = None if columns is None else [str(column) for column in columns], holdout
        if isinstance(self.table, Table):
            # Now, since a CSV file could not keep the lists.
            self.table, self.columns = with_lists_spread(self.table, self.columns)

    def serve(self, module: LightningModule) -> None:
        super().serve(module)
        takes_attributes = getattr(getattr(module, "likelihood", None), "takes_attributes", False)
        self._known_values = getattr(module, "attribute_values", None)
        # A trained module reads a table as it did in training.
        is_known = self._known_values is not None or getattr(module, "is_built", False)
        takes_attributes = self._known_values is not None if takes_attributes is None and is_known else takes_attributes
        shape: Any = getattr(module, "hparams", {}).get("hypothesis_shape") or ()
        sends_messages = bool(getattr(getattr(module, "channel", None), "length", None))
        # A module that was built for these very pictures changes nothing.
        wants_colour = len(shape) == 3 and shape[0] == 3
        self._wants_colour |= wants_colour and getattr(self, "shape", None) == tuple(shape)
        if self._takes_attributes is None and takes_attributes is not None and hasattr(self, "seed"):
            # The table itself decided, and need not be read again if the module agrees.
            self._takes_attributes = self.attribute_values is not None
        reading = takes_attributes, sends_messages, wants_colour
        has_changed = reading != (self._takes_attributes, self._sends_messages, self._wants_colour)
        self._takes_attributes, self._sends_messages, self._wants_colour = reading
        if hasattr(self, "seed") and (has_changed or self._known_values not in (None, self.attribute_values)):
            self.load(self.seed)

    @property
    def batches_per_pass(self) -> int | None:  # type: ignore[override]
        """A last batch that is too short for one game does not count."""
        if not hasattr(self, "marginal"):
            return None
        whole, left = divmod(len(self.marginal.rows), self.drawn_rows)
        return whole + (left >= self._game)

    def load(self, seed: int) -> None:
        images = self._images()
        description = self._take_images(images) if images else self._take_table()
        self.seed = seed
        self.holdout = self.holdout if self._is_held_out is None else float(self._is_held_out.mean())
        self.hold_out(self.holdout)
        self.ranks.print(description)

    def hold_out(self, share: float) -> None:
        """Split the rows at random, and keep that `share` of them for scoring."""
        rows, self._held = self._rows, torch.arange(len(self._rows))
        # A negative seed stands for a column's choice of rows.
        seed = self.split_seed if self._is_held_out is None else -1 - crc32(self._is_held_out.tobytes())
        self.split = Split(fingerprint=self.fingerprint, seed=seed, holdout=share)
        self.marginal, self.scoring_points, self.scored_on = PointCloud(rows), rows, "rows"
        if share:
            is_by_combination = self._sends_messages and self.attribute_values is not None
            groups = (
                torch.unique(rows[:, : self.dimension], dim=0, return_inverse=True)[1]
                if is_by_combination
                else torch.arange(len(rows))
            )
            order = torch.randperm(int(groups.max()) + 1, generator=seeded_generator(self.split_seed, "holdout"))
            held, kept = order.tensor_split([max(1, round(share * len(order)))])
            if is_by_combination:
                held, kept = (torch.isin(groups, part).nonzero()[:, 0] for part in (held, kept))
            if self._is_held_out is not None:
                held, kept = (torch.from_numpy(np.flatnonzero(own)) for own in (self._is_held_out, ~self._is_held_out))
            self._held = held
            self.marginal, self.scoring_points, self.scored_on = PointCloud(rows[kept]), rows[held], "held-out rows"
        labels, self.scoring_attributes = (
            None if own is None else torch.from_numpy(own)[self._held] for own in (self._labels, self._attributes)
        )
        self.scoring_labels = getattr(self.scoring_points, "labels", None) if labels is None else labels[:, 0]
        self.teardown("fit")
        self._pass: tuple[int, Tensor] | None = None  # the latest epoch, and the order of its rows

    def keep_split(self, trained: Split) -> None:
        if trained["fingerprint"] != self.fingerprint or self.scored_on == "rows":
            return
        if self.split and min(trained["seed"], self.split["seed"]) < 0:
            if trained["seed"] != self.split["seed"]:
                raise InputError("data.holdout_column holds out other rows than those that the model was kept from")
            return
        if trained["holdout"] is not None and self.holdout > trained["holdout"]:
            raise InputError(
                f"data.holdout is {self.holdout:g}, but the model was trained with {trained['holdout']:g}: "
                "it has seen some of the rows that would now be held out"
            )
        if self._given_split_seed not in (None, trained["seed"]):
            raise InputError(
                f"data.split_seed is {self.split_seed}, but the model was trained with {trained['seed']}: "
                "it has seen some of the rows that would now be held out"
            )
        self.split_seed = trained["seed"]
        self.hold_out(self.holdout)

    def identify(self, positions: Tensor) -> pd.DataFrame:
        return self.identifiers.iloc[self._held[positions].numpy()].reset_index(drop=True)

    @property
    def rows_per_step(self) -> int:  # type: ignore[override]
        return min(self.batch_size, len(self.marginal.rows)) if self.counts_epochs else self.batch_size

    def require_trainable(self, vocabulary_size: int, *, must_vary: bool) -> None:
        where = " outside the holdout" if self.holdout else ""
        rows = (
            self.marginal.rows[:, : self.dimension]
            if self.coordinates
            else self.sample(len(self.marginal.rows), "spread")
        )
        require_spread(rows, self.coordinates, vocabulary_size, self._source, where, must_vary=must_vary)

    def batch(self, number: int) -> Hypotheses:
        rows = self._training_rows
        if not self.counts_epochs:
            return _taken(
                rows,
                torch.randint(len(rows), (self.drawn_rows,), generator=seeded_generator(self.seed, "step", number)),
            )
        epoch, position = divmod(number, self.batches_per_pass or 1)
        if self._pass is None or self._pass[0] != epoch:
            generator = seeded_generator(self.seed, f"epoch {epoch}")
            self._pass = epoch, torch.randperm(len(self.marginal.rows), generator=generator)
        return _taken(rows, self._pass[1][position * self.drawn_rows :][: self.drawn_rows])

    @cached_property
    def _training_rows(self) -> Hypotheses:
        """The training rows. If they are few enough, they are read once, and kept on the Trainer's device."""
        rows, device = self.marginal.rows, self.trainer.strategy.root_device if self.trainer else torch.device("cpu")
        return loaded(rows).to(float64_device(device)) if len(rows) * self.dimension <= _MOST_RESIDENT_ENTRIES else rows

    def teardown(self, stage: str) -> None:
        vars(self).pop("_training_rows", None)

    def on_before_batch_transfer(self, batch: Tensor, dataloader_idx: int) -> Any:
        return (
            {"hypothesis": batch[:, : self.dimension], "datum": batch[:, self.dimension :]}
            if self.datum_shape
            else batch
        )

    def test_dataloader(self) -> DataLoader:
        return self.val_dataloader()

    def predicted_hypotheses(self) -> Hypotheses:
        self.require_loaded()
        return self._rows

    def save_table(self, path: Path) -> None:
        if path.suffix == ".npy":
            with atomic_write(path) as file:
                np.save(file, self.table.read().numpy() if isinstance(self.table, Images) else self.table.frame)
            return
        frame = self.table.frame
        write_csv(frame.astype(dict.fromkeys(frame.select_dtypes("floating"), "float64")), path)

    def settings_taken(self) -> dict[str, Any]:
        # A column that is added later then changes nothing.
        return {"columns": self.coordinates, "split_seed": self.split_seed}

    def prepare_scoring(self, state: dict[str, Any]) -> tuple[str, ...]:
        if self.fingerprint != state["fingerprint"]:
            self.ranks.print("These are not the rows of the run, so all of them are used.")
            self.hold_out(0)
        return ()

    def _images(self) -> Images | None:
        if self.table is not None:
            return self.table if isinstance(self.table, Images) else None
        if self.path is None and self.bundled is None:
            raise InputError("the points task needs a table: add --data.path FILE")
        if self.path is None:
            return bundled_digits() if self.bundled == "digits" else None
        opened = partial(open_images, Path(self.path), self.image_size)
        # A stored run reads its folder as it did then. Earlier releases also gave grey palettes three channels.
        for ignores_tags, is_shallow, is_colour in product((False, True), repeat=3) if self.trained_on else ():
            with suppress(InputError):
                images = opened(is_colour=is_colour, is_shallow=is_shallow, ignores_tags=ignores_tags)
                if not (images and images.names) or images.scan()[0] == self.trained_on:
                    return images
        return opened(is_colour=self._wants_colour)

    def _take_images(self, images: Images) -> str:
        if self.columns is not None or any(self._extra):
            raise InputError(
                f"data.{'columns' if self.columns else '*_column'} is for a table, and {images.source} holds images"
            )
        self.fingerprint, self.extremes = images.scan()
        self._rows: Hypotheses = images
        self._source, self.shape, self.coordinates = images.source, images.shape, None
        self.identifiers = pd.DataFrame({"row": range(len(images))} | ({"file": images.names} if images.names else {}))
        return images.description

    def _take_table(self) -> str:
        table = self.table
        if table is None and self.path is None:
            table = as_table(bundled_attributes(str(self.bundled)), "the built-in table")
        elif table is None:
            table = read_table(
                Path(str(self.path)),
                lambda header: list(range(len(header) * bool(self._takes_attributes))),
                word_vectors=not self._takes_attributes,
            )
        whole = table
        if self.columns is None:
            table = (
                replace(table, frame=table.frame.drop(columns=self._extra.not_hypotheses(table), errors="ignore"))
                if any(self._extra)
                else table
            )
        table, columns = (table, self.columns) if self._takes_attributes else with_lists_spread(table, self.columns)
        if self._takes_attributes is None and has_only_text(table, columns):
            self._takes_attributes = True
            return self._take_table()
        if self._takes_attributes:
            points, self.attribute_values = select_attributes(table, columns, self._known_values)
        else:
            points, self.attribute_values = select_points(table, columns), None
        self.fingerprint, self.dropped_rows = checksum(points.values), points.dropped
        self.refuse(points.doubts)
        with warnings.catch_warnings():
            # Nothing writes to the rows, so a file that is mapped to memory needs no copy.
            warnings.filterwarnings("ignore", "The given NumPy array is not writable")
            self._rows, self._source = torch.from_numpy(points.values), points.source
        self.shape, self.coordinates, self.extremes = (len(points.columns),), points.columns, extremes_of(self._rows)
        self.identifiers = pd.DataFrame({"row": points.rows} | row_labels(table, points))
        self._take_extra_columns(whole, points.rows)
        return points.description

    def _take_extra_columns(self, table: Table, rows: np.ndarray) -> None:
        extra = self._extra
        self._labels = extra.codes(table, None if extra.label is None else [extra.label], rows)
        self._attributes, self._is_held_out = extra.codes(table, extra.attributes, rows), extra.is_held_out(table, rows)
        if (data := extra.data(table, rows)) is not None:
            self._rows, self.datum_shape = torch.cat([as_rows(self._rows), torch.from_numpy(data)], 1), data.shape[1:]


def _taken(rows: Hypotheses, positions: Tensor) -> Hypotheses:
    return (
        rows.index_select(0, positions.to(rows.device, non_blocking=True))
        if isinstance(rows, Tensor)
        else rows[positions]
    )


def _is_plain_array(table: Table) -> bool:
    """Whether an .npy file loses nothing of `table`: it has numbers of one type, and no names."""
    frame = table.frame
    is_numeric = len(set(frame.dtypes)) == 1 and frame.to_numpy().dtype.kind in "iuf"
    return is_numeric and list(frame.columns) == list(map(str, range(frame.shape[1])))
