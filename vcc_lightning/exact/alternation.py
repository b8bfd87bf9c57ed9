"""The two best responses in turn, starting from a lexicon."""

import logging
from dataclasses import dataclass
from itertools import count

import torch
from torch import Tensor

from vcc_lightning.exact.equation import TOLERANCE
from vcc_lightning.exact.layout import joined, members
from vcc_lightning.exact.teacher import Teaching

_MAX_ROUNDS = 100_000
_SETTLED = 1e-14
_PATIENCE = 50
_log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Game:
    teaching: Teaching
    log_lexicon: Tensor  # entries
    epsilon: Tensor  # [B, 1]
    delta: Tensor  # [B, 1]
    starts_from_learner: bool


@dataclass(frozen=True)
class Agents:
    log_teacher: Tensor  # entries
    log_learner: Tensor
    scales: Tensor  # the teacher's, [B, K]
    residual: Tensor  # of the equations that these agents claim to solve, [B]
    rounds: Tensor  # [B]


def play(game: Game, rounds: int) -> Agents:
    """The agents after `rounds` rounds. The residual is that of the worst teacher step on the way."""
    layout, nothing = game.teaching.layout, torch.zeros_like(game.epsilon[:, 0])
    agents = Agents(
        layout.columns.normalise(game.log_lexicon)[0],
        layout.rows.normalise(game.log_lexicon)[0],
        torch.zeros_like(game.teaching.log_data_prior),
        nothing,
        nothing,
    )
    for played in range(rounds):
        _log.debug("round %d of %d", played + 1, rounds)
        agents = next_round(game, agents)
    return agents


def next_round(game: Game, agents: Agents) -> Agents:
    teaching, log_learner = game.teaching, agents.log_learner
    if not game.starts_from_learner:
        log_learner = teaching.learn(agents.log_teacher, log_learner)
    found = teaching.respond(log_learner, start=agents.scales if bool(agents.rounds.any()) else None)
    if game.starts_from_learner:
        log_learner = teaching.learn(found.log_teacher, log_learner)
    residual = torch.maximum(agents.residual, found.residual)
    return Agents(found.log_teacher, log_learner, found.scales, residual, agents.rounds + 1)


def largest_rise(log_before: Tensor, log_after: Tensor) -> Tensor:
    """The most that a log-probability rose, [B]. Unlike the change in the plan, it shows a 1e-30 on its way up."""
    return ((log_after - log_before) / (1 - log_after)).nan_to_num(0).amax((1, 2))


def settle(game: Game) -> Agents:
    """Play until the agents answer each other, which below ε = 1 is the only way to learn where they stop.

    The residual is the teacher's `largest_rise` in the last round.
    """
    agents = play(game, 1)
    positions = torch.arange(len(game.epsilon), device=game.epsilon.device)
    lowest, waited, finished = torch.full_like(agents.residual, torch.inf), torch.zeros_like(positions), []
    for rounds in count(2):
        before, agents = agents.log_teacher.detach(), next_round(game, agents)
        rise = largest_rise(before, agents.log_teacher.detach())
        # Near ε = 1 every round does little, however far there is to go.
        rise = rise / (100 * (1 - game.epsilon.detach()[:, 0])).clamp_max(1)
        waited, lowest = (waited + 1).masked_fill(rise < lowest, 0), torch.minimum(lowest, rise)
        done = (rise <= _SETTLED) | ((rise <= TOLERANCE) & (waited > _PATIENCE)) | (rounds >= _MAX_ROUNDS)
        if _log.isEnabledFor(logging.DEBUG):
            _log.debug("round %d, residual %.1e", rounds, rise.max())
        if bool(done.any()):
            log_learner = game.teaching.learn(agents.log_teacher, agents.log_learner)
            residual = torch.maximum(agents.residual, rise)
            result = Agents(agents.log_teacher, log_learner, agents.scales, residual, agents.rounds)
            finished.append((positions[done], members(result, done)))
            if bool(done.all()):
                break
            game, agents = members(game, ~done), members(agents, ~done)
            positions, lowest, waited = positions[~done], lowest[~done], waited[~done]
    return joined(finished)
