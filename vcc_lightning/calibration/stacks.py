"""Games of like size in one batch, and what Rational Speech Acts predicts in their cells."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from vcc_lightning.exact.equation import TOLERANCE
from vcc_lightning.solver.api import speech_acts_of
from vcc_lightning.solver.problem import Problem
from vcc_lightning.tables.games import Game

# It stands in for log 0, whose product with a count of 0 would be NaN.
_LOG_ZERO = -1e100


@dataclass(frozen=True)
class Stack:
    """Distinct games, padded with data that are true of nothing and hypotheses that nothing describes."""

    lexicon: Tensor  # [G, K, N]
    hypothesis_prior: Tensor  # [G, N]
    costs: Tensor  # [G, K]
    cells: Tensor  # the positions of its cells among all cells, [C]
    entries: Tensor  # and in its flattened tables [G, role, K, N]
    log_guess: Tensor  # of a uniform choice in each cell, [C]

    @staticmethod
    def of(games: Mapping[int, Game], cells: pd.DataFrame) -> "Stack":
        data, hypotheses = np.max([game.lexicon.shape for game in games.values()], 0)
        # The last row holds the prior and the last column the costs, so that copies of a game can be found.
        bordered = np.zeros((len(games), data + 1, hypotheses + 1))
        for whole, game in zip(bordered, games.values(), strict=True):
            rows, columns = game.lexicon.shape
            whole[:rows, :columns], whole[-1, :columns], whole[:rows, -1] = (
                game.lexicon,
                game.hypothesis_prior,
                game.costs,
            )
        seen: dict[bytes, int] = {}
        firsts = [seen.setdefault(whole.tobytes(), at) for at, whole in enumerate(bordered)]
        kept, places = np.unique(firsts, return_inverse=True)
        positions = np.flatnonzero(cells["game"].isin(games))
        own = cells.iloc[positions]
        index = (pd.Series(places, list(games))[own["game"]], own["role"], own["datum"], own["hypothesis"])
        entries = np.ravel_multi_index(index, (len(kept), 2, data, hypotheses))
        distinct = torch.from_numpy(bordered[kept])
        parts = distinct[:, :-1, :-1], distinct[:, -1, :-1], distinct[:, :-1, -1]
        log_guess = -np.log(own["options"].to_numpy())
        return Stack(*parts, *map(torch.from_numpy, (positions, entries, log_guess)))

    def predict(self, alpha: Tensor, delta: Tensor, cost: Tensor, depth: int, prior_at: str) -> tuple[Tensor, Tensor]:
        """For parameters [M, 1]: the cells' log-probabilities [M, C], and whether the speakers converged [M].

        Where the model has no answer at all to a question, it guesses.
        """
        vectors = {"data_costs": cost.unsqueeze(-1) * self.costs, "hypothesis_prior": self.hypothesis_prior}
        problem = Problem.of("lexicon", self.lexicon, vectors, {"alpha": alpha, "delta": delta})
        _, agents = speech_acts_of(problem, depth, prior_at)
        teacher, learner = (
            problem.layout.unpack(logs, -torch.inf) for logs in (agents.log_teacher, agents.log_learner)
        )
        unanswered = torch.broadcast_tensors(teacher.isneginf().all(1, True), learner.isneginf().all(2, True))
        logs, guesses = (
            torch.stack(pair, 1).view(len(alpha), -1)[:, self.entries] for pair in ((teacher, learner), unanswered)
        )
        converged = (agents.residual.view(len(alpha), -1) <= TOLERANCE).all(1) & ~logs.isnan().any(1)
        return torch.where(guesses, self.log_guess, logs.clamp_min(_LOG_ZERO)), converged


def stacked(games: Sequence[Game], cells: pd.DataFrame) -> list[Stack]:
    """The games that `cells` belong to. Sides are rounded up to powers of 2, so one large game pads no small one."""
    groups: dict[tuple[int, ...], dict[int, Game]] = defaultdict(dict)
    for position in cells["game"].unique():
        size = tuple(max(2, (side - 1).bit_length()) for side in games[position].lexicon.shape)
        groups[size][position] = games[position]
    return [Stack.of(group, cells) for group in groups.values()]
