"""An experiment's choices counted by cell, and those counts resampled, in groups and in folds.

A question is what a participant was shown: a game, a role, and the datum or the hypothesis that was given. A cell is
one possible answer to it.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import chain
from typing import NamedTuple

import numpy as np
import pandas as pd
from scipy import sparse

from vcc_lightning._utils.seeding import derived_seed
from vcc_lightning.errors import InputError
from vcc_lightning.tables.choices import ROLES, Choices
from vcc_lightning.tables.games import ReferenceGame

_MOST_COUNTS = 2 * 10**8
# NumPy's limit for drawing without replacement.
_MOST_DEALT = 10**9


class Memberships(NamedTuple):
    """The U pairs of a participant's id and a group that have choices."""

    counts: sparse.csr_array  # [U, chosen cells]
    participant: np.ndarray  # [U]
    group: np.ndarray  # [U]


@dataclass(frozen=True)
class ChoiceCounts:
    # Positions (game, role, datum, hypothesis), then question, options, count, ruled_out and left_out.
    cells: pd.DataFrame
    by_participant: sparse.csr_array  # [participants, chosen cells], with no rows if they are not named
    by_group: sparse.csr_array  # likewise
    groups: list[str]  # their labels
    people: list[str]  # the participants' labels
    memberships: Memberships | None = None  # if some group has several participants

    @staticmethod
    def of(games: Sequence[ReferenceGame], choices: Choices, *, keep_ruled_out: bool) -> "ChoiceCounts":
        """Count `choices` by cell. Choices that a zero weight rules out are left out, unless `keep_ruled_out`."""
        teaches = choices.role == ROLES.index("teacher")
        given, answer = np.where(teaches, [choices.hypothesis, choices.datum], [choices.datum, choices.hypothesis])
        questions, asked = np.unique(np.stack([choices.game, choices.role, given], 1), axis=0, return_inverse=True)
        options = np.array([games[game].lexicon.shape[role] for game, role, _ in questions])
        starts = options.cumsum() - options
        question = np.repeat(np.arange(len(questions)), options)
        game, role, given = questions[question].T
        option = np.arange(len(question)) - starts[question]
        datum, hypothesis = np.where(role == ROLES.index("teacher"), [option, given], [given, option])
        cell = starts[asked.ravel()] + answer
        firsts, widths = (
            np.cumsum([0, *(own.lexicon.size for own in games)]),
            np.array([len(own.hypotheses) for own in games]),
        )
        ruled_out = ~np.concatenate([own.possible.ravel() for own in games])[
            firsts[game] + widths[game] * datum + hypothesis
        ]
        cells = pd.DataFrame({"game": game, "role": role, "datum": datum, "hypothesis": hypothesis}).assign(
            question=question,
            options=options[question],
            ruled_out=ruled_out,
            left_out=ruled_out & (not keep_ruled_out),
        )
        return ChoiceCounts._in_cells(cells, cell, choices)

    @staticmethod
    def of_responses(choices: Choices, conditions: int, responses: int) -> "ChoiceCounts":
        """Count `choices` in the cells of a function's table [conditions, responses], row by row."""
        cells = pd.DataFrame({"question": np.arange(conditions).repeat(responses), "options": responses})
        return ChoiceCounts._in_cells(
            cells.assign(ruled_out=False, left_out=False), choices.game * responses + choices.datum, choices
        )

    @staticmethod
    def _in_cells(cells: pd.DataFrame, cell: np.ndarray, choices: Choices) -> "ChoiceCounts":
        cells = cells.assign(count=np.bincount(cell, choices.count, len(cells)))

        def split(part: np.ndarray | None) -> tuple[sparse.csr_array, np.ndarray]:
            """The counts of each `part` that has choices in the likelihood, and the positions of those parts."""
            if part is None:
                return sparse.csr_array((0, len(_chosen(cells)))), np.arange(0)
            counts = sparse.csr_array((choices.count, (part, cell)), (part.max() + 1, len(cells)))[
                :, _chosen(cells).index
            ]
            kept = np.flatnonzero(counts.sum(1) > 0)
            return counts[kept], kept

        by_group, kept = split(choices.group)
        (by_participant, people), memberships = split(choices.participant), None
        if choices.participant is not None and choices.group is not None:
            by_pair, pairs = split(
                (codes := np.unique(choices.participant * len(choices.groups) + choices.group, return_inverse=True))[1]
            )
            participant, group = np.divmod(codes[0][pairs], len(choices.groups))
            memberships = (
                Memberships(by_pair, participant, np.asarray(kept.searchsorted(group)))
                if len(pairs) > len(kept)
                else None
            )
        labels = [choices.groups[at] for at in kept], [choices.people[at] for at in people]
        return ChoiceCounts(cells, by_participant, by_group, labels[0], labels[1], memberships)

    @cached_property
    def chosen(self) -> pd.DataFrame:
        """The cells that enter the likelihood."""
        return _chosen(self.cells)

    @property
    def participants(self) -> int | None:
        return self.by_participant.shape[0] or None

    @property
    def resamples_participants(self) -> bool:
        return self.by_participant.shape[0] > 1

    def samples(self, how_many: int, seed: int) -> np.ndarray:
        """Bootstrap counts for the chosen cells, [how_many, cells]."""
        self._require_room(how_many, "bootstrap samples", self.participants or 0)
        generator = np.random.default_rng(derived_seed(seed, "bootstrap"))
        if self.resamples_participants:
            people = self.by_participant.shape[0]
            return generator.multinomial(people, np.full(people, 1 / people), how_many) @ self.by_participant
        # From all questions together: where each was asked once, drawing within them would find no variation.
        counts = self.chosen["count"].to_numpy()
        trials = max(2, round(counts.sum()))
        return generator.multinomial(trials, counts / counts.sum(), how_many) * (counts.sum() / trials)

    def group_counts(self) -> np.ndarray:
        """Each group's counts for the chosen cells, [groups, cells]."""
        self._require_room(len(self.groups), "groups")
        return self.by_group.toarray()

    def folds(self, how_many: int, seed: int) -> np.ndarray:
        """Folds of equal size: 1 for each one's participants [how_many, people], or else counts [how_many, cells]."""
        counts, generator = self.chosen["count"].to_numpy(), np.random.default_rng(derived_seed(seed, "folds"))
        units, kind = (self.participants, "participant") if self.participants else (round(counts.sum()), "trial")
        if how_many > units:
            raise InputError(f"there are more folds ({how_many:,}) than {kind}s ({units:,})")
        self._require_room(how_many, "folds")
        if self.participants:
            return np.eye(how_many)[:, generator.permutation(units) % how_many]
        if (counts % 1).any() or units >= _MOST_DEALT:
            raise InputError(f"without a participant column, folds need whole counts that sum to under {_MOST_DEALT:,}")
        left, folds = counts.astype(np.int64), []
        for remaining in range(how_many, 0, -1):
            folds.append(generator.multivariate_hypergeometric(left, left.sum() // remaining))
            left = left - folds[-1]
        return np.array(folds, dtype=np.float64)

    def _require_room(self, how_many: int, what: str, people: int = 0) -> None:
        if how_many * max(cells := len(self.chosen), people) > _MOST_COUNTS:
            raise InputError(f"{how_many:,} {what} of {cells:,} cells would not fit in memory: ask for fewer")

    def labels(self, games: Sequence[ReferenceGame]) -> pd.DataFrame:
        """Each cell's game, role, datum and hypothesis, under the user's labels."""
        game, columns = self.cells["game"].to_numpy(), {"role": np.array(ROLES, dtype=object)[self.cells["role"]]}
        for name, sides in (("datum", [own.data for own in games]), ("hypothesis", [own.hypotheses for own in games])):
            places = np.cumsum([0, *map(len, sides)])[game] + self.cells[name]
            columns[name] = np.array(list(chain(*sides)), dtype=object)[places]
        return pd.DataFrame({"game": np.array([own.name for own in games], dtype=object)[game]} | columns)

    def labelled(self, labels: pd.DataFrame) -> pd.DataFrame:
        """The cells' `labels`, with each cell's count and its share of the fitted choices for its question."""
        used = self.cells["count"].mask(self.cells["left_out"], 0)
        observed = used / used.groupby(self.cells["question"]).transform("sum")
        return labels.join(self.cells[["count", "left_out"]]).assign(observed=observed)


def _chosen(cells: pd.DataFrame) -> pd.DataFrame:
    return cells[(cells["count"] > 0) & ~cells["left_out"]]
