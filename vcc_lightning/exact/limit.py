"""Where the alternation ends.

With the best learner, the loss is H(ν) + (ε - 1) KL(P_T | μ⊗ν) + (1 + δ) KL(f_T | μ). That is a teacher's
problem at ε - 1 and 1 + δ, with no cost on the lexicon's support. Above ε = 1 it is convex and one solve gives
the limit. At ε = 1 it fixes f_T alone, and the limit is the scaling of the lexicon that has this marginal.
Below, it has many local minima, and the rounds have to be played.
"""

from dataclasses import replace

import torch
from torch import Tensor

from vcc_lightning.exact.alternation import Agents, Game, next_round, settle
from vcc_lightning.exact.equation import TOLERANCE
from vcc_lightning.exact.gradients import differentiable, guarded, tracked
from vcc_lightning.exact.layout import finite_part, joined, members
from vcc_lightning.exact.teacher import slack_of
from vcc_lightning.seeding import seeded_generator

_NUDGE = 1e-9
_JUMP = 1e-4


def limit(game: Game) -> Agents:
    epsilon, hard = game.epsilon[:, 0], game.teaching.hard
    methods = ((hard, settle), ((epsilon < 1) & ~hard, _local), (epsilon == 1, _scaled), (epsilon > 1, _convex))
    return joined([(chosen.nonzero()[:, 0], solve(members(game, chosen))) for chosen, solve in methods if chosen.any()])


@torch.no_grad()
def distance_left(game: Game, agents: Agents) -> Tensor:
    """The ℓ1 by which one more round moves the plans, or if that is nothing, the ℓ1 to the limit. [B]"""
    distance = _distance(game, agents, next_round(game, agents))
    still = distance <= TOLERANCE
    if bool(still.any()):
        game, agents = members(game, still), members(agents, still)
        distance[still] = _distance(game, agents, limit(game))
    return distance


def _distance(game: Game, one: Agents, other: Agents) -> Tensor:
    teaching, layout = game.teaching, game.teaching.layout
    teachers = layout.columns.sum(one.log_teacher.exp().sub_(other.log_teacher.exp()).abs_())
    learners = layout.rows.sum(one.log_learner.exp().sub_(other.log_learner.exp()).abs_())
    return (teachers * teaching.log_hypothesis_prior.exp()).sum(1) + (learners * teaching.log_data_prior.exp()).sum(1)


def _scaled(game: Game) -> Agents:
    return _solved(game, game.log_lexicon, torch.zeros_like(game.epsilon))


def _convex(game: Game) -> Agents:
    return _solved(game, _pattern(game.log_lexicon), _slack(game))


def _solved(game: Game, log_kernel: Tensor, slack: Tensor) -> Agents:
    found = game.teaching.solve(log_kernel, slack)
    log_learner = game.teaching.learn(found.log_teacher, found.log_teacher)
    return Agents(found.log_teacher, log_learner, found.scales, found.residual, found.steps)


def _local(game: Game) -> Agents:
    with torch.no_grad():
        agents = settle(game)
    teaching = game.teaching
    if not tracked(game.log_lexicon, game.epsilon, game.delta, teaching.log_data_prior, teaching.log_hypothesis_prior):
        return agents
    # The limit has forgotten the lexicon's weights: it solves the equation of ε > 1, with a negative slack.
    problem = teaching.scaling(_pattern(agents.log_teacher), _slack(game))
    with torch.no_grad():
        shortfall = finite_part(problem.log_data_prior) - finite_part(problem.bayes(agents.log_teacher)[1])
        scales = (shortfall / problem.kappa).masked_fill(problem.slack == 0, 0)
    log_teacher = differentiable(problem, agents.log_teacher, scales)
    reason = "any input: below epsilon = 1 this limit rests on a tie, and the smallest change moves it far"
    inputs = torch.cat([log_teacher.flatten(), game.log_lexicon.flatten()])
    log_teacher = guarded(log_teacher, inputs, lambda: _jumps(game, agents), reason)
    return replace(agents, log_teacher=log_teacher, log_learner=teaching.learn(log_teacher, agents.log_learner))


@torch.no_grad()
def _jumps(game: Game, agents: Agents) -> bool:
    """Whether a nudge to the lexicon and the priors, one way or the other, leads to another limit."""
    teaching = game.teaching
    for nudge in (_NUDGE, -_NUDGE):
        generator = seeded_generator(0, "nudge")
        lexicon, data, hypotheses = (
            logs + nudge * torch.randn(logs.shape, generator=generator, device="cpu").to(logs)
            for logs in (game.log_lexicon, teaching.log_data_prior, teaching.log_hypothesis_prior)
        )
        nudged = replace(teaching, log_data_prior=data.log_softmax(1), log_hypothesis_prior=hypotheses.log_softmax(1))
        if bool((_distance(game, agents, settle(replace(game, teaching=nudged, log_lexicon=lexicon))) > _JUMP).any()):
            return True
    return False


def _slack(game: Game) -> Tensor:
    return slack_of(game.epsilon - 1, 1 + game.delta)


def _pattern(logs: Tensor) -> Tensor:
    return torch.zeros_like(logs).masked_fill_(logs.isneginf(), -torch.inf)
