"""Measures of the structure of a language, for any array of messages."""

from typing import Any, Literal, get_args

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike
from scipy.spatial.distance import pdist
from scipy.stats import entropy, spearmanr

from vcc_lightning.errors import InputError, require_one_of

Distance = Literal["hamming", "edit", "l1"]
# Topographic similarity takes all pairs among at most so many rows.
MOST_PAIRED_ROWS = 1_000


def language_metrics(
    messages: ArrayLike,
    attributes: ArrayLike | None = None,
    labels: ArrayLike | None = None,
    *,
    variable_length: bool | None = None,
    distance: Distance | None = None,
) -> dict[str, Any]:
    """Score a language: one message for each of N hypotheses.

    Topographic similarity is from Brighton and Kirby (2006). Both kinds of disentanglement are from Chaabouni,
    Kharitonov, Bouchacourt, Dupoux and Baroni (2020).

    Args:
        messages: Whole numbers from 0, [N, L].
        attributes: The hypotheses' attributes [N, A], as numbers or labels.
        labels: A class for each hypothesis, [N].
        variable_length: Whether symbol 0 ends a message. By default it does if L > 1, some message has a 0, and only 0
            ever follows a 0.
        distance: Between two messages, for the topographic similarity: "hamming", "edit", or for symbols that are
            levels "l1". By default it is "edit" if messages vary in length, and otherwise "hamming".

    Returns:
        `mean_length`, `distinct_messages`, and for each position its `position_entropy` in nats and its
        `position_use`, the number of distinct symbols. With `attributes`, also `topographic_similarity` (on at most
        1,000 rows), `positional_disentanglement` and `bag_of_symbols_disentanglement`. With `labels`, also
        `normalised_mutual_information`. A measure that is undefined, as where all messages are the same, is None.

    Examples:
        >>> attributes = [["red", "star"], ["red", "cross"], ["blue", "star"], ["blue", "cross"]]
        >>> scores = vcc.language_metrics([[1, 3], [1, 4], [2, 3], [2, 4]], attributes)
        >>> round(scores["topographic_similarity"], 6), scores["distinct_messages"]
        (1.0, 4)
    """
    symbols = _array(messages, "messages", 2)
    if symbols.dtype.kind not in "iuf" or not ((symbols >= 0) & (symbols % 1 == 0)).all():
        raise InputError("messages must be whole numbers from 0")
    symbols = symbols.astype(np.int64)
    has_ended = np.cumsum(symbols == 0, 1) > 0
    if variable_length is None:
        variable_length = bool(symbols.shape[1] > 1 and has_ended.any() and not symbols[has_ended].any())
    if variable_length:
        symbols = np.where(has_ended, 0, symbols)
    lengths = (~has_ended).sum(1) if variable_length else np.full(len(symbols), symbols.shape[1])
    distance = distance or ("edit" if variable_length else "hamming")
    require_one_of("distance", distance, get_args(Distance))
    identities = np.unique(symbols, axis=0, return_inverse=True)[1].ravel()
    scores: dict[str, Any] = {
        "mean_length": float(lengths.mean()),
        "distinct_messages": int(identities.max()) + 1,
        "position_entropy": [_entropy(column) for column in symbols.T],
        "position_use": [len(np.unique(column)) for column in symbols.T],
    }
    if attributes is not None:
        values = np.column_stack(
            [_codes(column, "attributes") for column in _array(attributes, "attributes", 2, len(symbols)).T]
        )
        counts = [(symbols == symbol).sum(1) for symbol in np.unique(symbols) if symbol or not variable_length]
        scores |= {
            "topographic_similarity": topographic_similarity(values, symbols, distance, lengths),
            "positional_disentanglement": _disentanglement(values, list(symbols.T)),
            "bag_of_symbols_disentanglement": _disentanglement(values, counts),
        }
    if labels is not None:
        classes = _codes(_array(labels, "labels", 1, len(symbols)), "labels")
        mean_entropy = (_entropy(classes) + _entropy(identities)) / 2
        scores["normalised_mutual_information"] = (
            _information(classes, identities) / mean_entropy if mean_entropy else None
        )
    return scores


def _array(values: Any, name: str, dimensions: int, rows: int | None = None) -> np.ndarray:
    wanted = f"{name} must have shape {'[N]' if dimensions == 1 else '[N, L]' if rows is None else '[N, A]'}"
    try:
        array = np.asarray(values.detach().cpu() if hasattr(values, "detach") else values)
    except ValueError as error:
        raise InputError(f"{wanted}: pad short messages with 0") from error
    array = array[:, None] if array.ndim == 1 and dimensions == 2 else array
    if array.ndim != dimensions or not array.size or rows not in (None, len(array)):
        raise InputError(f"{wanted}{'' if rows is None else f' with N = {rows}'}; got {list(array.shape)}")
    return array


def _codes(column: np.ndarray, name: str) -> np.ndarray:
    """Each value of `column` [N] as a number from 0."""
    codes = pd.factorize(column)[0]
    if codes.min() < 0:
        raise InputError(f"{name}[{codes.argmin()}] has a missing value")
    return codes


def _entropy(values: np.ndarray) -> float:
    return float(entropy(np.unique(values, return_counts=True)[1]))


def _information(one: np.ndarray, other: np.ndarray) -> float:
    """The mutual information in nats between two columns [N] of whole numbers."""
    return max(_entropy(one) + _entropy(other) - _entropy(one * (other.max() + 1) + other), 0.0)


def _disentanglement(attributes: np.ndarray, parts: list[np.ndarray]) -> float | None:
    """The mean of (I(part; a₁) - I(part; a₂)) / H(part) over the `parts` [N] that vary.

    a₁ and a₂ are the two attributes that the part tells most about, so one attribute alone has no score.
    """
    gaps = []
    for part in parts:
        if attributes.shape[1] > 1 and (own := _entropy(part)) > 0:
            *_, second, first = sorted(_information(attribute, part) for attribute in attributes.T)
            gaps.append((first - second) / own)
    return float(np.mean(gaps)) if gaps else None


def topographic_similarity(
    attributes: np.ndarray, symbols: np.ndarray, distance: str, lengths: Any = None
) -> float | None:
    """Spearman's correlation, over pairs of rows, of the distances between hypotheses and between their messages."""
    rows = np.arange(len(symbols))
    rows = np.random.default_rng(0).permutation(rows)[:MOST_PAIRED_ROWS] if len(rows) > MOST_PAIRED_ROWS else rows
    spoken = (
        _edit_distances(symbols[rows], lengths[rows])
        if distance == "edit"
        else pdist(symbols[rows], distance.replace("l1", "cityblock"))
    )
    distances = pdist(attributes[rows], "hamming"), spoken
    return float(spearmanr(*distances).statistic) if all(len(np.unique(side)) > 1 for side in distances) else None


def _edit_distances(symbols: np.ndarray, lengths: np.ndarray) -> np.ndarray:
    """Levenshtein's distance for each pair of messages [N, L] of those `lengths`, in the order of `pdist`."""
    first, second = np.triu_indices(len(symbols), 1)
    symbols, steps = symbols[:, : lengths.max()], np.arange(lengths.max() + 1, dtype=np.int16)
    row, others, distances = np.tile(steps, (len(first), 1)), symbols[second], lengths[second].copy()
    for position in range(symbols.shape[1]):
        replaced = row[:, :-1] + (others != symbols[first, position, None])
        row = row + 1
        row[:, 1:] = np.minimum(row[:, 1:], replaced)
        # Insertions, for the whole row at once.
        row = np.minimum.accumulate(row - steps, 1) + steps
        done = np.flatnonzero(lengths[first] == position + 1)
        distances[done] = row[done, lengths[second[done]]]
    return distances
