"""Reading the files in which people keep arrays and embeddings."""

import csv
import pickle
import re
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import torch

from vcc_lightning.errors import InputError, format_labels
from vcc_lightning.tables.cells import SNIFFED_ROWS, is_value, mostly_text

ARRAY_SUFFIXES = (".npy", ".npz", ".pt", ".pth", ".safetensors")
_LIST = re.compile(r"\s*[\[(]\s*[-+.\d][^\])]*[,\s][^\])]*[\])]\s*")


def read_array(path: Path) -> np.ndarray:
    """The one array in a file with one of the ARRAY_SUFFIXES. An .npy file is mapped to memory, and not read."""
    try:
        match path.suffix.lower():
            case ".npy":
                return np.lib.format.open_memmap(path, "r")
            case ".npz":
                content: Any = np.load(path)
            case ".safetensors":
                from safetensors.torch import load_file

                content = load_file(path)
            case _:
                content = torch.load(path, "cpu", weights_only=True)
        if hasattr(content, "keys"):
            if len(names := list(content)) != 1:
                raise InputError(
                    f"{path} holds {len(names)} arrays ({format_labels(names)}): save the one to use by itself"
                )
            content = content[names[0]]
    except InputError:
        raise
    except ImportError as error:
        raise InputError(f"reading {path} needs a package: pip install {error.name}") from error
    except pickle.UnpicklingError as error:
        raise InputError(
            f"{path} is damaged, or holds Python objects, which could run code: save an array as .npy"
        ) from error
    except Exception as error:  # Each library has errors of its own for a damaged file.
        raise InputError(f"cannot read {path}: {error}") from error
    if not isinstance(content, np.ndarray | torch.Tensor):
        raise InputError(f"{path} holds a {type(content).__name__}, and not an array: save an array as .npy")
    return as_numpy(content)


def as_numpy(array: Any) -> Any:
    """A tensor as a NumPy array, which has no bfloat16. Anything else stays as it is."""
    if not isinstance(array, torch.Tensor):
        return array
    array = array.detach().cpu().to_dense()
    return (array.float() if array.is_floating_point() and array.dtype != torch.float64 else array).numpy()


def read_parquet(path: Path) -> pd.DataFrame:
    try:
        return pd.read_parquet(path)
    except ImportError as error:
        raise InputError(f"reading {path} needs a package: pip install pyarrow") from error


def read_word_vectors(path: Path) -> pd.DataFrame | None:
    """The vectors in a text file of word2vec's or GloVe's, indexed by their words. None for any other file.

    Such a file has no header and no quoting. Word2vec's first line counts the words and the dimensions.
    """
    with path.open(encoding="utf-8-sig", errors="replace") as file:
        head = [re.split(r"[ \t]+", line.strip(" \t\r\n")) for line in islice(file, SNIFFED_ROWS) if line.strip()]
    is_counted = (
        len(head) > 1 and len(head[0]) == 2 and "".join(head[0]).isdecimal() and int(head[0][1]) == len(head[1]) - 1
    )
    rows = head[is_counted:]
    are_vectors = all(len(row) > 2 and all(map(is_value, row[1:])) for row in rows[:2])
    # Whole numbers in the first line may be a header.
    if not (
        rows and are_vectors and (is_counted or ("." in "".join(rows[0][1:]) and mostly_text([row[0] for row in rows])))
    ):
        return None
    if any("," in cell for cell in rows[0][1:]):
        return None
    frame = pd.read_csv(
        path,
        sep=r"\s+",
        header=None,
        skiprows=int(is_counted),
        quoting=csv.QUOTE_NONE,
        dtype={0: str},
        keep_default_na=False,
        encoding="utf-8-sig",
        encoding_errors="replace",
    )
    if is_counted and len(frame) != int(head[0][0]):
        raise InputError(f"the first line of {path} promises {int(head[0][0]):,} words, and it has {len(frame):,}")
    return frame.iloc[:, 1:].set_axis(frame[0].rename(None)).set_axis(range(frame.shape[1] - 1), axis=1)


def list_columns(frame: pd.DataFrame) -> list[str]:
    """The names of the columns whose cells are lists of numbers, or such lists as text."""
    firsts = ((name, cells.dropna().head(1)) for name, cells in frame.select_dtypes(exclude="number").items())
    return [
        name
        for name, first in firsts
        for cell in first
        if (_LIST.fullmatch(cell) if isinstance(cell, str) else _is_numbers(cell))
    ]


def spread_lists(cells: pd.Series, source: str) -> pd.DataFrame:
    """A column of lists of D numbers as D columns, named as in `embedding[0]`. An empty cell gives missing values."""
    given = cells.dropna().map(
        lambda cell: cell.strip().strip("[]()").replace(",", " ").split() if isinstance(cell, str) else as_numpy(cell)
    )
    try:
        values = np.array(given.tolist(), dtype=np.float64).reshape(len(given), -1)
    except (ValueError, TypeError) as error:
        raise InputError(
            f"{source}, column {cells.name!r} must have as many numbers in each of its lists, and nothing else"
        ) from error
    return pd.DataFrame(values, given.index).reindex(cells.index).rename(columns=lambda at: f"{cells.name}[{at}]")


def _is_numbers(cell: Any) -> bool:
    return isinstance(cell, list | tuple | np.ndarray | torch.Tensor) and np.asarray(as_numpy(cell)).dtype.kind in "iuf"
