"""The table of games as a function from parameters to the log-probabilities of cells.

Shapes use M parameter points and C cells.
"""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from itertools import product
from typing import Any

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from vcc_lightning.calibration.likelihood import LOG_ZERO, ChoiceModel
from vcc_lightning.calibration.parameters import CONTEXT_COLUMNS, LIMIT, Depth, ParameterSpace
from vcc_lightning.exact.alternation import solve_limit
from vcc_lightning.exact.plain_speech_acts import is_plain, plain_levels
from vcc_lightning.exact.problem import SolverInput, alternation_of, safe_log
from vcc_lightning.exact.scaling import TOLERANCE
from vcc_lightning.exact.speech_acts import Contexts, speech_acts
from vcc_lightning.tables.games import ReferenceGame

# The lapse rate stays this far inside 0 and 1, where its logs have no gradient.
_MARGIN = 1e-15
# Entries of all levels' tables that are in memory at once.
_CHUNK = 2_000_000
# For each of the contexts' free parameters, the column and the context whose value it stands for.
Replacing = Sequence[tuple[str, str]]


@dataclass(frozen=True)
class GameBatch:
    """G distinct games, padded to one shape with data, hypotheses and contexts whose weights are all 0."""

    lexicons: Tensor  # [G, Z, K, N]
    hypothesis_prior: Tensor  # [G, N]
    costs: Tensor  # [G, K]
    context_prior: Tensor  # [G, Z]
    informativity: Tensor  # [G, Z]
    questions: Tensor  # [G, Z, N]
    utilities: Tensor  # [G, U, Z, K, N]
    replaced: Tensor  # which of the context priors and informativities each of X parameters stands for, [G, X, 2, Z]
    is_plain: bool  # whether none of the last five has a say
    cells: Tensor  # the positions of its cells among all cells, [C]
    entries: Tensor  # and in its flattened tables [G, role, K, N]
    log_guess: Tensor  # of a uniform choice in each cell, [C]

    @staticmethod
    def of(games: Mapping[int, ReferenceGame], cells: pd.DataFrame, replacing: Replacing) -> "GameBatch":
        shape = np.max([game.lexicons.shape for game in games.values()], 0)
        padded = [_padded(game, shape, replacing) for game in games.values()]
        seen: dict[bytes, int] = {}
        firsts = [seen.setdefault(b"".join(part.tobytes() for part in parts), at) for at, parts in enumerate(padded)]
        kept, places = np.unique(firsts, return_inverse=True)
        positions = np.flatnonzero(cells["game"].isin(games))
        own = cells.iloc[positions]
        index = (pd.Series(places, list(games))[own["game"]], own["role"], own["datum"], own["hypothesis"])
        entries = np.ravel_multi_index(index, (len(kept), 2, *shape[1:]))
        arrays: list[Any] = [torch.from_numpy(np.stack(parts)[kept]) for parts in zip(*padded, strict=True)]
        arrays.append(not replacing and all(game.is_plain for game in games.values()))
        log_guess = -np.log(own["options"].to_numpy())
        return GameBatch(*arrays, *map(torch.from_numpy, (positions, entries, log_guess)))

    def predict(self, values: Tensor, depth: Depth, prior_at: str, has_delta: bool) -> tuple[Tensor, Tensor]:
        """The cells' log-probabilities [M, C], and whether the speakers converged [M].

        The columns of `values` [M, 3 + U + X] are α, δ, the weights of the cost and of each utility, and the contexts'
        parameters. Where the model has no answer at all to a question, it guesses.
        """
        alpha, delta, costs = values[:, :1], values[:, 1:2], values[:, 2, None, None] * self.costs
        if quick := depth != LIMIT and not has_delta and self._plain(values, costs, int(depth), prior_at):
            return quick
        if depth == LIMIT:
            problem, agents = self._limit(costs, prior_at)
        else:
            vectors = {"data_costs": costs, "hypothesis_prior": self.hypothesis_prior}
            problem = SolverInput.of("lexicon", self.lexicons.amax(1), vectors, {"alpha": alpha, "delta": delta})
            problem = problem if self.is_plain else problem.over_contexts(range(self.lexicons.shape[1]))
            agents = speech_acts(problem, depth, prior_at, self._contexts(problem, values[:, 3:]))
        teacher, learner = (
            problem.layout.unpack(logs, -torch.inf) for logs in (agents.log_teacher, agents.log_learner)
        )
        unanswered = torch.broadcast_tensors(teacher.isneginf().all(1, True), learner.isneginf().all(2, True))
        logs, guesses = (
            torch.stack(pair, 1).view(len(alpha), -1)[:, self.entries] for pair in ((teacher, learner), unanswered)
        )
        converged = (agents.residual.view(len(alpha), -1) <= TOLERANCE).all(1) & ~logs.isnan().any(1)
        return torch.where(guesses, self.log_guess, logs), converged

    def _plain(self, values: Tensor, costs: Tensor, depth: int, prior_at: str) -> tuple[Tensor, Tensor] | None:
        """The result of `predict` by the quick path, or None if that does not apply."""
        (logs, absent, places, is_absent, is_guess), alpha = self._plain_tables, values[:, :1, None]
        if not self.is_plain or not is_plain(~absent, self.hypothesis_prior, alpha, depth, logs.dtype):
            return None
        agents = plain_levels(
            logs,
            absent if absent.any() else None,
            self.hypothesis_prior,
            costs if self.costs.any() else self.costs,
            alpha,
            depth,
            prior_at,
        )
        teacher, learner = (agent[:, places[0], places[2], places[3]] for agent in agents)
        found = torch.where(places[1] == 0, teacher, learner).masked_fill(is_absent, -torch.inf)
        return torch.where(is_guess, self.log_guess, found), torch.ones(len(values), dtype=torch.bool)

    @cached_property
    def _plain_tables(self) -> tuple[Any, ...]:
        """The log-lexicons and their zeros, each cell's place in [G, role, K, N], and the cells without an answer."""
        absent = self.lexicons[:, 0] == 0
        game, role, datum, hypothesis = places = torch.unravel_index(self.entries, (len(absent), 2, *absent.shape[1:]))
        is_guess = torch.where(role == 0, absent.all(1)[game, hypothesis], absent.all(2)[game, datum])
        return (
            self.lexicons[:, 0].masked_fill(absent, 1).log(),
            absent,
            places,
            absent[game, datum, hypothesis],
            is_guess,
        )

    def _contexts(self, problem: SolverInput, weights: Tensor) -> Contexts | None:
        if self.is_plain:
            return None
        to_batch = problem.converter.to_batch
        has_questions = bool((self.questions != torch.arange(self.questions.shape[-1])).any())
        weights, own = weights.split([self.utilities.shape[1], self.replaced.shape[1]], 1)
        given = torch.stack([self.context_prior, self.informativity], 1) * (1 - self.replaced.sum(1))
        # The margin keeps a gradient at a prior of 0.
        prior, informativity = (
            (given + torch.einsum("mx,gxcz->mgcz", own + _MARGIN, self.replaced)).flatten(0, 1).unbind(1)
        )
        return Contexts(
            to_batch(self.lexicons.log(), 3),
            safe_log(prior).log_softmax(1),
            self.questions.repeat(len(weights), 1, 1) if has_questions else None,
            informativity if own.numel() or bool((self.informativity != 1).any()) else None,
            torch.einsum("mu,guzkn->mgzkn", weights, self.utilities).flatten(0, 1) if weights.numel() else None,
        )

    def _limit(self, costs: Tensor, prior_at: str) -> tuple[SolverInput, Any]:
        """Cooperative inference with μ ∝ exp(-`costs`), which is where the levels lead at α = 1."""
        lexicon, is_last = self.lexicons[:, 0], prior_at == "last"
        priors = {
            "data_prior": (-costs).masked_fill(~lexicon.any(2), -torch.inf).softmax(2),
            "hypothesis_prior": None if is_last else self.hypothesis_prior,
        }
        problem = SolverInput.of("lexicon", lexicon, priors, {"epsilon": 1.0, "delta": 0.0})
        agents = solve_limit(alternation_of(problem)[0])
        if is_last:
            log_prior = problem.converter.to_batch(self.hypothesis_prior.log(), 1)
            agents = replace(agents, log_learner=problem.layout.posterior(agents.log_teacher, log_prior)[0])
        return problem, agents


def _padded(game: ReferenceGame, shape: np.ndarray, replacing: Replacing) -> tuple[np.ndarray, ...]:
    """The arrays of a GameBatch for one `game`. A context that is added repeats the last, so that it is not empty."""
    contexts, data, hypotheses = ((0, more) for more in shape - game.lexicons.shape)
    questions = np.tile(np.arange(shape[2]), (shape[0], 1))
    questions[: len(game.contexts), : len(game.hypotheses)] = game.questions
    utilities = np.reshape(list(game.utilities.values()), (-1, *game.lexicons.shape))
    replaced = np.array([[pair == own for own in product(CONTEXT_COLUMNS, game.contexts)] for pair in replacing], float)
    # np.pad is slow even where it adds nothing.
    pad: Any = np.pad if (shape != game.lexicons.shape).any() else lambda array, *_, **__: array
    return (
        pad(pad(game.lexicons, ((0, 0), data, hypotheses)), (contexts, (0, 0), (0, 0)), "edge"),
        pad(game.hypothesis_prior, hypotheses),
        pad(game.costs, data),
        pad(game.context_prior, contexts),
        pad(game.informativity, contexts, constant_values=1),
        questions,
        pad(utilities, ((0, 0), contexts, data, hypotheses)),
        pad(replaced.reshape(-1, 2, len(game.contexts)), ((0, 0), (0, 0), contexts)),
    )


def batch_games(games: Sequence[ReferenceGame], cells: pd.DataFrame, replacing: Replacing) -> list[GameBatch]:
    """Batch the games that `cells` belong to by size, so that one large game pads no small one."""
    groups: dict[tuple[int, ...], dict[int, ReferenceGame]] = defaultdict(dict)
    for position in cells["game"].unique():
        contexts, *sides = ((side - 1).bit_length() for side in games[position].lexicons.shape)
        groups[contexts, *(max(2, side) for side in sides)][position] = games[position]
    return [GameBatch.of(group, cells, replacing) for group in groups.values()]


@dataclass(frozen=True)
class Design:
    """The cells to predict, with their games in batches."""

    batches: list[GameBatch]
    order: Tensor  # from the stacks' cells, end to end, to the cells as they were given
    log_guess: Tensor  # of a uniform choice, [C]

    @staticmethod
    def of(games: Sequence[ReferenceGame], cells: pd.DataFrame, replacing: Replacing = ()) -> "Design":
        batches = batch_games(games, cells, replacing)
        order = torch.cat([batch.cells for batch in batches]).argsort()
        return Design(batches, order, torch.cat([batch.log_guess for batch in batches])[order])

    def model(self, depth: Depth, prior_at: str, space: ParameterSpace) -> ChoiceModel:
        """Rational Speech Acts at one depth and one place of the prior, as a model of these cells."""
        entries = (2 if depth == LIMIT else depth + 1) * sum(batch.lexicons.numel() for batch in self.batches)
        function = partial(self._log_probs, depth, prior_at, [parameter.name for parameter in space.parameters])
        return ChoiceModel(function, space, max(1, _CHUNK // (entries + len(self.order))))

    def _log_probs(
        self, depth: Depth, prior_at: str, free: list[str], values: dict[str, Tensor]
    ) -> tuple[Tensor, Tensor]:
        agents = torch.cat([values[name] for name in values if name != "lapse"], 1)
        copies = torch.arange(len(agents))
        if not agents.requires_grad:
            # On a grid, many points differ only in the lapse rate.
            agents, copies = agents.unique(dim=0, return_inverse=True)
        parts = [batch.predict(agents, depth, prior_at, "delta" in free) for batch in self.batches]
        logs = torch.cat([logs for logs, _ in parts], 1)[copies[:, None], self.order].clamp_min(LOG_ZERO)
        if "lapse" in free:
            lapse = _MARGIN + (1 - 2 * _MARGIN) * values["lapse"]
            logs = torch.logaddexp(logs + (-lapse).log1p(), self.log_guess + lapse.log())
        return logs, torch.stack([converged for _, converged in parts]).all(0)[copies]
