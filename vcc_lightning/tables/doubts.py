"""Rules that notice when part of a table is not data: totals, numbers that are labels, and misspelt labels.

Readers collect their doubts, and the caller refuses the table unless a stored run was trained on that very reading.
"""

import re
import unicodedata
from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from difflib import SequenceMatcher
from functools import lru_cache
from itertools import product
from typing import Any

import numpy as np

from vcc_lightning.errors import InputError

_TOTAL = re.compile(r".*\b(total|sum)s?\b.*", re.IGNORECASE)
_MEAN = re.compile(r".*\b(mean|average)s?\b.*", re.IGNORECASE)
_IDENTIFIER = re.compile(r"(.*[ _.])?(id|index|no|nr|row[ _.]?(names?|number|num|id)?)\.?|#|\.\.\.1", re.IGNORECASE)
_MOST_COMPARED_LABELS = 100
_SIMILAR = 0.75


def refuse_doubts(doubts: Sequence[str]) -> None:
    """Raise the first of `doubts`, if there is one."""
    if doubts:
        raise InputError(doubts[0])


def find_totals(numbers: np.ndarray, first: Collection[Any], last: Collection[Any], *, named_only: bool) -> int | None:
    """The index, -1 or 0, of a row of `numbers` [N, D] that is the sum or the mean of the others.

    `first` and `last` are the texts in those two rows. A mean needs a name that says so. A sum does not, unless
    `named_only`, or unless it could be chance: in a table of 0 and 1, "animal" is rightly "dog" plus "cat".
    """
    for index, texts, others in ((-1, last, numbers[:-1]), (0, first, numbers[1:])):
        if len(others) < 2:
            break
        row, sums = numbers[index], np.nansum(others, 0)
        words = [text for text in texts if isinstance(text, str)]
        if any(map(_MEAN.fullmatch, words)) and _agree(row, sums / len(others), 1):
            return index
        if _agree(row, sums, len(others)):
            is_evident = np.abs(row).max() > 1 or (others % 1).any()
            if any(map(_TOTAL.fullmatch, words)) or (not named_only and is_evident and _is_no_chance(others)):
                return index
    return None


def _agree(written: np.ndarray, computed: np.ndarray, terms: int) -> bool:
    """Whether two sets of values are equal, but for the rounding of `terms` numbers with decimals."""
    gap = np.abs(written - computed)
    is_rounded = terms == 1 or bool((computed % 1).any() or (written % 1).any())
    return bool(written.any() and (gap <= (min(0.005 * terms, 0.02) if is_rounded else 1e-9) * np.abs(written)).all())


def _is_no_chance(terms: np.ndarray) -> bool:
    """Whether sums of `terms` [N, D] are more than copies, and too many or too long to be a coincidence."""
    return np.count_nonzero(terms) > terms.shape[1] and (terms.shape[1] > 1 or len(terms) > 10)


def may_be_labels(first: np.ndarray, rest: np.ndarray, *, has_word_in_corner: bool) -> bool:
    """Whether `first` [N], a table's first row or column, looks like labels beside the weights in `rest` [M, N].

    Labels differ from each other, and are unlike the weights: in their order, their size or their decimals.
    """
    if len(first) < 2 or not len(rest) or len(first) + len(rest) < 4 or len(set(first)) < len(first):
        return False
    is_whole, is_binary = not (first % 1).any(), np.isin(rest, (0, 1)).all()
    if len(first) == 2 and is_whole and first.max() <= 2 and not is_binary:
        # So pandas and R number two columns. With a name for the row, they are more likely two small weights.
        return first[1] == first[0] + 1 and not has_word_in_corner
    if is_binary and np.isin(first, (0, 1)).all():
        return False
    is_apart = first.min() > 2 * rest.max() or (is_whole and is_binary) or ((first % 1).all() and not (rest % 1).any())
    is_normalised = any(np.allclose(rest.sum(axis), 1, atol=0.02) for axis in (0, 1)) and abs(first.sum() - 1) > 0.05
    steps, others = np.diff(first), np.diff(rest)
    if not ((steps > 0).all() or (steps < 0).all()):
        return bool(first.min() > 10 * rest.max() or (is_whole and is_normalised))
    if is_apart or is_normalised or (is_whole and (rest % 1).any() and len(first) > 2):
        return True
    # Order alone is evidence only if the weights do not have it too.
    if (np.sign(others) == np.sign(steps)).all() and first.min() <= rest.max():
        return False
    # Three small weights are often evenly spaced by chance.
    is_counted = first[0] in (0, 1) and steps[0] == 1
    is_even = len(first) > 2 and np.allclose(steps, steps[0]) and (len(first) > 3 or is_counted or first.max() > 9)
    return bool(is_even or len(first) > 5 or (has_word_in_corner and len(first) > 2 and steps[0] > 0))


def is_row_numbers(name: str, values: np.ndarray) -> bool:
    """Whether a numeric column counts its rows from 0 or 1, or is named as an identifier and never repeats."""
    if len(values) < 3 or not (values == values.round()).all():
        return False
    if values[0] in (0, 1) and (np.diff(values) == 1).all():
        return True
    return bool(_IDENTIFIER.fullmatch(name)) and len(np.unique(values)) == len(values)


def misspellings(labels: Sequence[str], trusted: Collection[str] | None) -> Iterator[tuple[str, str]]:
    """Yield each of `labels` that may be a misspelling, with the label that it resembles.

    Labels that differ only in case, width, spaces or punctuation are always named. So is one that occurs once, is not
    among the `trusted`, and is a letter or so from another. If `trusted` is None, that second rule is off.
    """
    counts, spellings = Counter(labels), dict[str, str]()
    for label, _ in counts.most_common():
        if (usual := spellings.setdefault(_folded(label), label)) != label:
            yield label, usual
    if trusted is not None and len(spellings) <= _MOST_COMPARED_LABELS:
        suspects = dict.fromkeys(own for own in spellings.values() if counts[own] == 1 and own not in trusted)
        for rare, usual in product(suspects, (own for own in spellings.values() if own not in suspects)):
            if _are_alike(rare, usual):
                yield rare, usual


# Thousands of games may share their labels.
@lru_cache(100_000)
def _folded(label: str) -> str:
    return re.sub(r"(?<=[^\W\d_])[\s_.-]+|[\s_]+", "", unicodedata.normalize("NFKC", label)).casefold()


@lru_cache(100_000)
def _are_alike(rare: str, usual: str) -> bool:
    # Labels such as face1 and face2 are meant to be alike.
    is_numbered = re.sub(r"\D", "", rare) != re.sub(r"\D", "", usual)
    return not is_numbered and SequenceMatcher(None, rare, usual).ratio() >= _SIMILAR
