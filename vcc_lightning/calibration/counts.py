"""An experiment's choices counted by cell, and bootstrap samples of those counts.

A question is what a participant was shown: a game, a role, and the datum or the hypothesis that was given. A cell is
one possible answer to it.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import pandas as pd
from scipy import sparse

from vcc_lightning._utils.seeding import derived_seed
from vcc_lightning.errors import InputError
from vcc_lightning.tables.experiments import ROLES, Choices, ReferenceGame

_MOST_COUNTS = 2 * 10**8


@dataclass(frozen=True)
class ChoiceCounts:
    # Positions (game, role, datum, hypothesis), then question, options, count and left_out.
    cells: pd.DataFrame
    by_participant: sparse.csr_array  # [participants, chosen cells], with no rows if they are not named

    @staticmethod
    def of(games: Sequence[ReferenceGame], choices: Choices, *, keep_ruled_out: bool) -> "ChoiceCounts":
        """Count `choices` by cell. Those that a zero rules out are left out, unless `keep_ruled_out`."""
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
        possible = [(each.lexicon > 0) & (each.hypothesis_prior > 0) for each in games]
        ruled_out = np.array([not possible[g][d, h] for g, d, h in zip(game, datum, hypothesis, strict=True)])
        cells = pd.DataFrame({"game": game, "role": role, "datum": datum, "hypothesis": hypothesis}).assign(
            question=question,
            options=options[question],
            count=np.bincount(cell, choices.count, len(question)),
            left_out=ruled_out & (not keep_ruled_out),
        )
        if choices.participant is None:
            return ChoiceCounts(cells, sparse.csr_array((0, len(_chosen(cells)))))
        shape = (choices.participant.max() + 1, len(cells))
        counts = sparse.csr_array((choices.count, (choices.participant, cell)), shape)[:, _chosen(cells).index]
        return ChoiceCounts(cells, counts[counts.sum(1) > 0])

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
        cells = len(self.chosen)
        if how_many * max(cells, self.participants or 0) > _MOST_COUNTS:
            raise InputError(
                f"{how_many:,} bootstrap samples of {cells:,} cells would not fit in memory: ask for fewer"
            )
        generator = np.random.default_rng(derived_seed(seed, "bootstrap"))
        if self.resamples_participants:
            people = self.by_participant.shape[0]
            return generator.multinomial(people, np.full(people, 1 / people), how_many) @ self.by_participant
        # From all questions together: where each was asked once, drawing within them would find no variation.
        counts = self.chosen["count"].to_numpy()
        trials = max(2, round(counts.sum()))
        return generator.multinomial(trials, counts / counts.sum(), how_many) * (counts.sum() / trials)

    def labelled(self, games: Sequence[ReferenceGame]) -> pd.DataFrame:
        """The cells under the user's labels, each with its share of its question's choices that are not left out."""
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
