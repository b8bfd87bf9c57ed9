"""The two best responses in turn, from a lexicon: for some rounds, or to the limit.

With the best learner, the loss is H(ν) + (ε - 1) KL(P_T | μ⊗ν) + (1 + δ) KL(f_T | μ). That is a teacher's problem at
ε - 1 and 1 + δ, with no cost on the lexicon's support. Above ε = 1 it is convex, and one solve gives the limit. At
ε = 1 it fixes f_T alone, and the limit is the scaling of the lexicon that has this marginal. Below ε = 1 it has many
local minima, and the rounds have to be taken one by one.
"""

import logging
from dataclasses import dataclass, replace
from itertools import count

import torch
from torch import Tensor

from vcc_lightning._utils.seeding import seeded_generator
from vcc_lightning.exact.best_response import TeacherProblem, slack_of
from vcc_lightning.exact.gradients import forbid_gradient, needs_grad, with_implicit_gradient
from vcc_lightning.exact.layout import merge_members, neginf_to_zero, select_members
from vcc_lightning.exact.scaling import TOLERANCE

_MAX_ROUNDS = 100_000
_FIXED_POINT_TOLERANCE = 1e-14
_PATIENCE = 50
_NEAR_ONE = 9e-4
# In nats. Entries whose weights differ by more than 1e-5 of their range are then told apart.
_SHARPENED_RANGE = 1e7
_log = logging.getLogger(__name__)
_NUDGE = 1e-9
_JUMP = 1e-4


@dataclass(frozen=True)
class AlternationProblem:
    """A batch of B lexicons to start from, with their priors and weights."""

    teacher_problem: TeacherProblem
    log_lexicon: Tensor  # entries
    epsilon: Tensor  # [B, 1]
    delta: Tensor  # [B, 1]
    starts_from_learner: bool


@dataclass(frozen=True)
class AlternationState:
    """Both agents after some rounds."""

    log_teacher: Tensor  # entries
    log_learner: Tensor
    scales: Tensor  # the teacher's, [B, K]
    residual: Tensor  # of the equations that these agents claim to solve, [B]
    rounds: Tensor  # [B]


def alternate(alternation: AlternationProblem, rounds: int) -> AlternationState:
    """The agents after `rounds` rounds. The residual is that of the worst teacher step on the way."""
    layout, nothing = alternation.teacher_problem.layout, torch.zeros_like(alternation.epsilon[:, 0])
    state = AlternationState(
        layout.columns.normalise(alternation.log_lexicon)[0],
        layout.rows.normalise(alternation.log_lexicon)[0],
        torch.zeros_like(alternation.teacher_problem.log_data_prior),
        nothing,
        nothing,
    )
    for completed in range(rounds):
        _log.debug("round %d of %d", completed + 1, rounds)
        state = next_round(alternation, state)
    return state


def next_round(alternation: AlternationProblem, state: AlternationState) -> AlternationState:
    """The agents after one more best response each."""
    teacher_problem, log_learner = alternation.teacher_problem, state.log_learner
    if not alternation.starts_from_learner:
        log_learner = teacher_problem.best_learner(state.log_teacher, log_learner)
    found = teacher_problem.best_teacher(log_learner, start=state.scales if bool(state.rounds.any()) else None)
    if alternation.starts_from_learner:
        log_learner = teacher_problem.best_learner(found.log_teacher, log_learner)
    residual = torch.maximum(state.residual, found.residual)
    return AlternationState(found.log_teacher, log_learner, found.scales, residual, state.rounds + 1)


def max_log_increase(log_before: Tensor, log_after: Tensor) -> Tensor:
    """The largest relative rise of a log-probability, [B]. The rise shows growth even in an entry of 1e-30."""
    return ((log_after - log_before) / (1 - log_after)).nan_to_num(0).amax((1, 2))


def iterate_to_fixed_point(alternation: AlternationProblem) -> AlternationState:
    """Alternate until a round changes nothing. The residual is the teacher's last `max_log_increase`."""
    state = alternate(_skipping_ahead(alternation), 1)
    positions = torch.arange(len(alternation.epsilon), device=alternation.epsilon.device)
    lowest, waited, finished = torch.full_like(state.residual, torch.inf), torch.zeros_like(positions), []
    for rounds in count(2):
        before, state = state.log_teacher.detach(), next_round(alternation, state)
        rise = max_log_increase(before, state.log_teacher.detach())
        # Near ε = 1 every round does little, however far there is to go.
        rise = rise / (100 * (1 - alternation.epsilon.detach()[:, 0])).clamp(100 * _NEAR_ONE, 1)
        waited, lowest = (waited + 1).masked_fill(rise < lowest, 0), torch.minimum(lowest, rise)
        done = (rise <= _FIXED_POINT_TOLERANCE) | ((rise <= TOLERANCE) & (waited > _PATIENCE)) | (rounds >= _MAX_ROUNDS)
        if _log.isEnabledFor(logging.DEBUG):
            _log.debug("round %d, residual %.1e", rounds, rise.max())
        if bool(done.any()):
            log_learner = alternation.teacher_problem.best_learner(state.log_teacher, state.log_learner)
            residual = torch.maximum(state.residual, rise)
            result = AlternationState(state.log_teacher, log_learner, state.scales, residual, state.rounds)
            finished.append((positions[done], select_members(result, done)))
            if bool(done.all()):
                break
            alternation, state = select_members(alternation, ~done), select_members(state, ~done)
            positions, lowest, waited = positions[~done], lowest[~done], waited[~done]
    return merge_members(finished)


def _skipping_ahead(alternation: AlternationProblem) -> AlternationProblem:
    """The same problem, with the members whose ε is just below 1 started from where millions of rounds would lead.

    There, n rounds only raise the lexicon to the power ε⁻ⁿ, so slowly that it stays scaled to both marginals.
    """
    is_near = (1 - alternation.epsilon[:, 0]) < _NEAR_ONE
    if not bool(is_near.any()):
        return alternation
    near = select_members(alternation, is_near)
    logs = near.teacher_problem.layout.columns.subtract_max(near.log_lexicon)[0]
    power = _SHARPENED_RANGE / neginf_to_zero(logs).abs().amax((1, 2), keepdim=True).clamp_min(1e-3)
    found = near.teacher_problem.solve(power * logs, torch.zeros_like(near.epsilon))
    log_prior = neginf_to_zero(near.teacher_problem.log_hypothesis_prior)
    log_plan = found.log_teacher + near.teacher_problem.layout.columns.broadcast(log_prior)
    return replace(alternation, log_lexicon=alternation.log_lexicon.index_put((is_near,), log_plan))


def solve_limit(alternation: AlternationProblem) -> AlternationState:
    """The limit of the alternation. Each member is solved by the method that suits its ε."""
    epsilon, hard = alternation.epsilon[:, 0], alternation.teacher_problem.hard
    methods = (
        (hard, iterate_to_fixed_point),
        ((epsilon < 1) & ~hard, _limit_below_one),
        (epsilon == 1, _limit_at_one),
        (epsilon > 1, _limit_above_one),
    )
    return merge_members(
        [
            (chosen.nonzero()[:, 0], solve(select_members(alternation, chosen)))
            for chosen, solve in methods
            if chosen.any()
        ]
    )


@torch.no_grad()
def distance_left(alternation: AlternationProblem, state: AlternationState) -> Tensor:
    """The ℓ1 [B] by which one more round moves the plans, or if they do not move, their ℓ1 to the limit."""
    distance = _distance(alternation, state, next_round(alternation, state))
    still = distance <= TOLERANCE
    if bool(still.any()):
        alternation, state = select_members(alternation, still), select_members(state, still)
        distance[still] = _distance(alternation, state, solve_limit(alternation))
    return distance


def _distance(alternation: AlternationProblem, one: AlternationState, other: AlternationState) -> Tensor:
    """The ℓ1 distance between two teachers' plans, plus that between two learners' plans. [B]"""
    problem = alternation.teacher_problem
    teachers = problem.layout.columns.sum(one.log_teacher.exp().sub_(other.log_teacher.exp()).abs_())
    learners = problem.layout.rows.sum(one.log_learner.exp().sub_(other.log_learner.exp()).abs_())
    return (teachers * problem.log_hypothesis_prior.exp()).sum(1) + (learners * problem.log_data_prior.exp()).sum(1)


def _limit_at_one(alternation: AlternationProblem) -> AlternationState:
    return _solve_scaling(alternation, alternation.log_lexicon, torch.zeros_like(alternation.epsilon))


def _limit_above_one(alternation: AlternationProblem) -> AlternationState:
    return _solve_scaling(alternation, _pattern(alternation.log_lexicon), _slack(alternation))


def _solve_scaling(alternation: AlternationProblem, log_kernel: Tensor, slack: Tensor) -> AlternationState:
    found = alternation.teacher_problem.solve(log_kernel, slack)
    log_learner = alternation.teacher_problem.best_learner(found.log_teacher, found.log_teacher)
    return AlternationState(found.log_teacher, log_learner, found.scales, found.residual, found.steps)


def _limit_below_one(alternation: AlternationProblem) -> AlternationState:
    """Iterate to the limit, and then give it the gradient of the equation that it solves."""
    with torch.no_grad():
        state = iterate_to_fixed_point(alternation)
    teacher_problem = alternation.teacher_problem
    if not needs_grad(
        alternation.log_lexicon,
        alternation.epsilon,
        alternation.delta,
        teacher_problem.log_data_prior,
        teacher_problem.log_hypothesis_prior,
    ):
        return state
    # The limit has forgotten the lexicon's weights: it solves the equation of ε > 1, with a negative slack.
    problem = teacher_problem.scaling(_pattern(state.log_teacher), _slack(alternation))
    with torch.no_grad():
        shortfall = neginf_to_zero(problem.log_data_prior) - neginf_to_zero(problem.posterior(state.log_teacher)[1])
        scales = (shortfall / problem.kappa).masked_fill(problem.slack == 0, 0)
    log_teacher = with_implicit_gradient(problem, state.log_teacher, scales)
    reason = "any input: below epsilon = 1 this limit rests on a tie, and the smallest change moves it far"
    inputs = torch.cat([log_teacher.flatten(), alternation.log_lexicon.flatten()])
    log_teacher = forbid_gradient(log_teacher, inputs, lambda: _is_discontinuous(alternation, state), reason)
    return replace(
        state, log_teacher=log_teacher, log_learner=teacher_problem.best_learner(log_teacher, state.log_learner)
    )


@torch.no_grad()
def _is_discontinuous(alternation: AlternationProblem, state: AlternationState) -> bool:
    """Whether a tiny change to the lexicon and the priors, in either direction, leads to another limit."""
    teacher_problem = alternation.teacher_problem
    for nudge in (_NUDGE, -_NUDGE):
        generator = seeded_generator(0, "nudge")
        lexicon, data, hypotheses = (
            logs + nudge * torch.randn(logs.shape, generator=generator, device="cpu").to(logs)
            for logs in (alternation.log_lexicon, teacher_problem.log_data_prior, teacher_problem.log_hypothesis_prior)
        )
        nudged = replace(
            teacher_problem, log_data_prior=data.log_softmax(1), log_hypothesis_prior=hypotheses.log_softmax(1)
        )
        other = iterate_to_fixed_point(replace(alternation, teacher_problem=nudged, log_lexicon=lexicon))
        if bool((_distance(alternation, state, other) > _JUMP).any()):
            return True
    return False


def _slack(alternation: AlternationProblem) -> Tensor:
    return slack_of(alternation.epsilon - 1, 1 + alternation.delta)


def _pattern(logs: Tensor) -> Tensor:
    """0 where `logs` is finite, and -∞ elsewhere."""
    return torch.zeros_like(logs).masked_fill_(logs.isneginf(), -torch.inf)
