"""One model's log-likelihood, Σ count · log p, for many parameter values and many samples at once."""

from collections.abc import Sequence
from dataclasses import dataclass

import pandas as pd
import torch
from torch import Tensor

from vcc_lightning.calibration.parameters import Space
from vcc_lightning.calibration.stacks import Stack, stacked
from vcc_lightning.tables.games import Game

# The lapse rate stays this far inside 0 and 1, where its logs have no gradient.
_MARGIN = 1e-15
# Entries of all levels' tables that are in memory at once.
_CHUNK = 2_000_000


@dataclass(frozen=True)
class Design:
    """The cells to predict."""

    stacks: list[Stack]
    order: Tensor  # from the stacks' cells, end to end, to the cells as they were given
    log_guess: Tensor  # of a uniform choice, [C]

    @staticmethod
    def of(games: Sequence[Game], cells: pd.DataFrame) -> "Design":
        stacks = stacked(games, cells)
        order = torch.cat([stack.cells for stack in stacks]).argsort()
        return Design(stacks, order, torch.cat([stack.log_guess for stack in stacks])[order])


@dataclass(frozen=True)
class Model:
    design: Design
    depth: int
    prior_at: str
    space: Space

    def log_chances(self, points: Tensor) -> tuple[Tensor, Tensor]:
        """Each cell's log-probability [M, C] at `points` [M, P], and whether it can be trusted [M]."""
        values, log_guess = self.space.values(points), self.design.log_guess
        agents = torch.cat([values[name] for name in ("alpha", "delta", "cost")], 1)
        copies = torch.arange(len(points))
        if not points.requires_grad:
            # On a grid, many points differ only in the lapse rate.
            agents, copies = agents.unique(dim=0, return_inverse=True)
        alpha, delta, cost = agents.split(1, 1)
        parts = [stack.predict(alpha, delta, cost, self.depth, self.prior_at) for stack in self.design.stacks]
        logs = torch.cat([logs for logs, _ in parts], 1)[copies[:, None], self.design.order]
        if any(parameter.name == "lapse" for parameter in self.space.parameters):
            lapse = _MARGIN + (1 - 2 * _MARGIN) * values["lapse"]
            logs = torch.logaddexp(logs + (-lapse).log1p(), log_guess + lapse.log())
        return logs, torch.stack([converged for _, converged in parts]).all(0)[copies]

    def table(self, points: Tensor, samples: Tensor) -> Tensor:
        """The log-likelihood [M, S] of each of `samples` [S, C] at each point. One prediction serves them all."""
        rows = []
        for chunk in points.split(self._chunk):
            logs, trusted = self.log_chances(chunk)
            rows.append((logs @ samples.T).masked_fill(~trusted[:, None], -torch.inf))
        return torch.cat(rows)

    def heights(self, points: Tensor, samples: Tensor, sample: Tensor) -> Tensor:
        """The log-likelihood [M] at each point of its own `sample` [M]."""
        heights = []
        for chunk, own in zip(points.split(self._chunk), sample.split(self._chunk), strict=True):
            logs, trusted = self.log_chances(chunk)
            heights.append((logs * samples[own]).sum(1).masked_fill(~trusted, -torch.inf))
        return torch.cat(heights)

    def slopes(self, points: Tensor, samples: Tensor, sample: Tensor) -> tuple[Tensor, Tensor]:
        """`heights`, and their gradients [M, P]."""
        heights, gradients = [], []
        for chunk, own in zip(points.split(self._chunk), sample.split(self._chunk), strict=True):
            with torch.enable_grad():
                chunk = chunk.clone().requires_grad_()
                height = self.heights(chunk, samples, own)
                (gradient,) = torch.autograd.grad(height.sum(), chunk)
            heights.append(height.detach().masked_fill(~gradient.isfinite().all(1), -torch.inf))
            gradients.append(gradient.nan_to_num(0, 0, 0))
        return torch.cat(heights), torch.cat(gradients)

    @property
    def _chunk(self) -> int:
        entries = (self.depth + 1) * sum(stack.lexicon.numel() for stack in self.design.stacks)
        return max(1, _CHUNK // (entries + len(self.design.order)))
