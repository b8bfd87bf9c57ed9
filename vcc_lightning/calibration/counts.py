"""An experiment's choices counted by cell, and those counts resampled, in groups and in folds.

A question is what a participant was shown: a game, a role, and the datum or the hypothesis that was given. A cell is
one possible answer to it.
"""

from collections.abc import Sequence
from dataclasses import dataclass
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
        possible = [each.possible for each in games]
        ruled_out = np.array([not possible[g][d, h] for g, d, h in zip(game, datum, hypothesis, strict=True)])
        cells = pd.DataFrame({"game": game, "role": role, "datum": datum, "hypothesis": hypothesis}).assign(
            question=question,
            options=options[question],
            count=np.bincount(cell, choices.count, len(question)),
            ruled_out=ruled_out,
            left_out=ruled_out & (not keep_ruled_out),
        )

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
        by_participant, memberships = split(choices.participant)[0], None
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
        return ChoiceCounts(cells, by_participant, by_group, [choices.groups[at] for at in kept], memberships)

    @property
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
        """The counts in folds of equal size, [how_many, cells]: by participant, or if none is named, by trial."""
        counts, generator = self.chosen["count"].to_numpy(), np.random.default_rng(derived_seed(seed, "folds"))
        units, kind = (self.participants, "participant") if self.participants else (round(counts.sum()), "trial")
        if how_many > units:
            raise InputError(f"there are more folds ({how_many:,}) than {kind}s ({units:,})")
        self._require_room(how_many, "folds")
        if self.participants:
            fold = generator.permutation(units) % how_many
            return (sparse.csr_array((np.ones(units), (fold, np.arange(units)))) @ self.by_participant).toarray()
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

    def labelled(self, games: Sequence[ReferenceGame]) -> pd.DataFrame:
        """The cells under the user's labels, with each cell's share of the fitted choices for its question."""
        cells = self.cells
        labels = [
            (games[game].name, ROLES[role], games[game].data[datum], games[game].hypotheses[hypothesis])
            for game, role, datum, hypothesis in cells.iloc[:, :4].to_numpy().tolist()
        ]
        used = cells["count"].mask(cells["left_out"], 0)
        observed = used / used.groupby(cells["question"]).transform("sum")
        return (
            pd.DataFrame(labels, columns=cells.columns[:4]).join(cells[["count", "left_out"]]).assign(observed=observed)
        )


def _chosen(cells: pd.DataFrame) -> pd.DataFrame:
    return cells[(cells["count"] > 0) & ~cells["left_out"]]
