"""A model's parameters, and its log-likelihood Σ count · log p for many parameter values and samples at once.

Shapes use M parameter points, P free parameters, C cells and S samples.
"""

import math
from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import product

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from vcc_lightning.exact.problem import SolverInput, speech_acts_of
from vcc_lightning.exact.scaling import TOLERANCE
from vcc_lightning.tables.experiments import ReferenceGame

# It stands in for log 0, whose product with a count of 0 would be NaN.
_LOG_ZERO = -1e100
# The lapse rate stays this far inside 0 and 1, where its logs have no gradient.
_MARGIN = 1e-15
# Entries of all levels' tables that are in memory at once.
_CHUNK = 2_000_000


@dataclass(frozen=True)
class Parameter:
    """One parameter and its range. The search coordinate is log(1 + value / unit): steps are ratios, yet reach 0."""

    name: str
    fixed: float  # its value unless it is free
    unit: float
    most: float
    grid: int  # how many values are tried before Newton's method starts
    limit: float = math.inf  # what `most` stands in for

    @property
    def upper(self) -> float:
        return math.log1p(self.most / self.unit)

    def value(self, coordinate: float) -> float:
        return self.most if coordinate >= self.upper else self.unit * math.expm1(coordinate)


PARAMETERS = {
    parameter.name: parameter
    for parameter in (
        Parameter("alpha", fixed=1.0, unit=0.1, most=100.0, grid=29),
        Parameter("delta", fixed=0.0, unit=0.1, most=100.0, grid=7),
        Parameter("cost", fixed=1.0, unit=0.1, most=100.0, grid=7),
        Parameter("lapse", fixed=0.0, unit=0.01, most=1.0, grid=9, limit=1.0),
    )
}


@dataclass(frozen=True)
class ParameterSpace:
    """The free parameters of one model. A point has a coordinate for each, from 0 to its `upper`."""

    parameters: tuple[Parameter, ...]

    @staticmethod
    def of(free: Collection[str], depth: int, cost_range: float) -> "ParameterSpace":
        """The space of those `free` parameters that have an effect. The cost's weight is in units of `cost_range`."""
        known = {"lapse": PARAMETERS["lapse"]} if depth == 0 else dict(PARAMETERS)
        if (cost := known.get("cost")) and cost_range:
            known["cost"] = replace(cost, unit=cost.unit / cost_range, most=cost.most / cost_range)
        elif cost:
            del known["cost"]
        return ParameterSpace(tuple(parameter for name, parameter in known.items() if name in free))

    @property
    def upper(self) -> Tensor:
        return torch.from_numpy(np.array([parameter.upper for parameter in self.parameters], dtype=np.float64))

    def values(self, points: Tensor) -> dict[str, Tensor]:
        """The values [M, 1] of every parameter, free or not, at `points` [M, P]."""
        values = {name: points.new_full((len(points), 1), each.fixed) for name, each in PARAMETERS.items()}
        return values | {each.name: each.unit * points[:, [at]].expm1() for at, each in enumerate(self.parameters)}

    def grid(self) -> Tensor:
        """A regular grid [M, P]. Without free parameters it is a single point."""
        sides = (np.linspace(0, parameter.upper, parameter.grid) for parameter in self.parameters)
        return torch.from_numpy(np.array(list(product(*sides)), dtype=np.float64))


def cost_range(games: Sequence[ReferenceGame]) -> float:
    """The largest difference between the costs of two data that a teacher could choose."""
    return max(float(np.ptp(game.costs[game.lexicon.any(1)])) for game in games)


@dataclass(frozen=True)
class GameBatch:
    """G distinct games, padded to one shape with data and hypotheses whose weights are all 0."""

    lexicon: Tensor  # [G, K, N]
    hypothesis_prior: Tensor  # [G, N]
    costs: Tensor  # [G, K]
    cells: Tensor  # the positions of its cells among all cells, [C]
    entries: Tensor  # and in its flattened tables [G, role, K, N]
    log_guess: Tensor  # of a uniform choice in each cell, [C]

    @staticmethod
    def of(games: Mapping[int, ReferenceGame], cells: pd.DataFrame) -> "GameBatch":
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
        return GameBatch(*parts, *map(torch.from_numpy, (positions, entries, log_guess)))

    def predict(self, alpha: Tensor, delta: Tensor, cost: Tensor, depth: int, prior_at: str) -> tuple[Tensor, Tensor]:
        """For parameters [M, 1]: the cells' log-probabilities [M, C], and whether the speakers converged [M].

        Where the model has no answer at all to a question, it guesses.
        """
        vectors = {"data_costs": cost.unsqueeze(-1) * self.costs, "hypothesis_prior": self.hypothesis_prior}
        problem = SolverInput.of("lexicon", self.lexicon, vectors, {"alpha": alpha, "delta": delta})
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


def batch_games(games: Sequence[ReferenceGame], cells: pd.DataFrame) -> list[GameBatch]:
    """Batch the games that `cells` belong to by size, so that one large game pads no small one."""
    groups: dict[tuple[int, ...], dict[int, ReferenceGame]] = defaultdict(dict)
    for position in cells["game"].unique():
        size = tuple(max(2, (side - 1).bit_length()) for side in games[position].lexicon.shape)
        groups[size][position] = games[position]
    return [GameBatch.of(group, cells) for group in groups.values()]


@dataclass(frozen=True)
class Design:
    """The cells to predict, with their games in batches."""

    batches: list[GameBatch]
    order: Tensor  # from the stacks' cells, end to end, to the cells as they were given
    log_guess: Tensor  # of a uniform choice, [C]

    @staticmethod
    def of(games: Sequence[ReferenceGame], cells: pd.DataFrame) -> "Design":
        batches = batch_games(games, cells)
        order = torch.cat([batch.cells for batch in batches]).argsort()
        return Design(batches, order, torch.cat([batch.log_guess for batch in batches])[order])


@dataclass(frozen=True)
class ChoiceModel:
    """Rational Speech Acts at one depth and one place of the prior, as a model of choices."""

    design: Design
    depth: int
    prior_at: str
    space: ParameterSpace

    def log_probs(self, points: Tensor) -> tuple[Tensor, Tensor]:
        """Each cell's log-probability [M, C] at `points` [M, P], and whether the speakers converged [M]."""
        values, log_guess = self.space.values(points), self.design.log_guess
        agents = torch.cat([values[name] for name in ("alpha", "delta", "cost")], 1)
        copies = torch.arange(len(points))
        if not points.requires_grad:
            # On a grid, many points differ only in the lapse rate.
            agents, copies = agents.unique(dim=0, return_inverse=True)
        alpha, delta, cost = agents.split(1, 1)
        parts = [batch.predict(alpha, delta, cost, self.depth, self.prior_at) for batch in self.design.batches]
        logs = torch.cat([logs for logs, _ in parts], 1)[copies[:, None], self.design.order]
        if any(parameter.name == "lapse" for parameter in self.space.parameters):
            lapse = _MARGIN + (1 - 2 * _MARGIN) * values["lapse"]
            logs = torch.logaddexp(logs + (-lapse).log1p(), log_guess + lapse.log())
        return logs, torch.stack([converged for _, converged in parts]).all(0)[copies]

    def log_likelihood_grid(self, points: Tensor, samples: Tensor) -> Tensor:
        """The log-likelihood [M, S] of each of `samples` [S, C] at each point. One prediction serves them all."""
        rows = []
        for chunk in points.split(self._chunk):
            logs, trusted = self.log_probs(chunk)
            rows.append((logs @ samples.T).masked_fill(~trusted[:, None], -torch.inf))
        return torch.cat(rows)

    def log_likelihoods(self, points: Tensor, samples: Tensor, sample: Tensor) -> Tensor:
        """The log-likelihood [M] at each point of the row of `samples` [S, C] that `sample` [M] names."""
        log_likelihoods = []
        for chunk, own in zip(points.split(self._chunk), sample.split(self._chunk), strict=True):
            logs, trusted = self.log_probs(chunk)
            log_likelihoods.append((logs * samples[own]).sum(1).masked_fill(~trusted, -torch.inf))
        return torch.cat(log_likelihoods)

    def value_and_grad(self, points: Tensor, samples: Tensor, sample: Tensor) -> tuple[Tensor, Tensor]:
        """`log_likelihoods` [M], and their gradients [M, P]."""
        log_likelihoods, gradients = [], []
        for chunk, own in zip(points.split(self._chunk), sample.split(self._chunk), strict=True):
            with torch.enable_grad():
                chunk = chunk.clone().requires_grad_()
                log_likelihood = self.log_likelihoods(chunk, samples, own)
                (gradient,) = torch.autograd.grad(log_likelihood.sum(), chunk)
            log_likelihoods.append(log_likelihood.detach().masked_fill(~gradient.isfinite().all(1), -torch.inf))
            gradients.append(gradient.nan_to_num(0, 0, 0))
        return torch.cat(log_likelihoods), torch.cat(gradients)

    @property
    def _chunk(self) -> int:
        entries = (self.depth + 1) * sum(batch.lexicon.numel() for batch in self.design.batches)
        return max(1, _CHUNK // (entries + len(self.design.order)))
