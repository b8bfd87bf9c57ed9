"""Rational Speech Acts in logs, over contexts z that the listener sums out. A plain lexicon is a single context.

    literal listener    p_z(h|d) ∝ M_z(d,h) ν(h)
    answer              A_z(d,h) = Σ p_z(h'|d), over the h' that have h's label in the context's question
    speaker             q_z(d|h) ∝ exp(α [w_z log A_z(d,h) + U_z(d,h) - cost(d)])
    listener            p(h,z|d) ∝ π(z) ν(h) q_z(d|h)

A speaker who sees only an observation o takes the mean of the bracket under b(h|o), and the listener then has
Σ_o P(o|h) q_z(d|o) in place of q_z(d|h). From level 2 on, every speaker addresses the one listener p(h|d).
Entries have the batch size B·Z, with a member's contexts side by side, or B where all contexts agree.
"""

import logging
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from vcc_lightning._utils.devices import into_huge_pages
from vcc_lightning.exact.best_response import TeacherProblem
from vcc_lightning.exact.layout import DenseAxis, Layout, logsumexp_by_group, neginf_to_zero
from vcc_lightning.exact.problem import SolverInput, mask_logs, require_something_left, safe_log

PRIOR_PLACES = ("every", "pragmatic", "last")
_ACROSS_CONTEXTS = DenseAxis(1)
_CHUNK_ENTRIES = 2**22
_log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Observations:
    """The observations of the speaker, for each of B·Z members and contexts."""

    log_chances: Tensor  # log P(o|h), [B·Z, O, N]
    beliefs: Tensor  # b(h|o), [B·Z, O, N]
    prior: Tensor  # P(o), [B·Z, O]
    labels: Sequence[Any]

    @staticmethod
    def of(chances: Tensor, hypothesis_prior: Tensor, labels: Sequence[Any]) -> "Observations":
        """From P(o|h) [B, Z, O, N] and weights for ν [B, N], by Bayes' rule."""
        joint = (chances * (hypothesis_prior / hypothesis_prior.sum(1, keepdim=True))[:, None, None]).flatten(0, 1)
        chances, prior = chances.flatten(0, 1), joint.sum(-1)
        # An observation that ν rules out is read under a uniform prior.
        weights = torch.where(prior.unsqueeze(-1) > 0, joint, chances)
        sums = weights.sum(-1, keepdim=True)
        return Observations(safe_log(chances), weights / sums.masked_fill(sums == 0, 1), prior, labels)

    def expected(self, gain: Tensor) -> Tensor:
        """The mean [B·Z, K, O] of `gain` [B·Z, K, N] under each belief: -∞ if an allowed hypothesis has gain -∞."""
        allowed = (self.beliefs > 0).to(gain)
        is_unfit = (gain.isneginf().to(gain) @ allowed.mT > 0) | (allowed.sum(-1) == 0).unsqueeze(1)
        return (neginf_to_zero(gain) @ self.beliefs.mT).masked_fill(is_unfit, -torch.inf)

    def by_hypothesis(self, log_teachers: Tensor) -> Tensor:
        """log Σ_o P(o|h) q(d|o), [B·Z, K, N], from log q(d|o) [B·Z, K, O]."""
        parts = log_teachers.split(max(_CHUNK_ENTRIES // self.log_chances.numel(), 1), 1)
        return torch.cat(
            [DenseAxis(2).logsumexp(part.unsqueeze(-1) + self.log_chances.unsqueeze(1)) for part in parts], 1
        )


@dataclass(frozen=True)
class Contexts:
    """Z contexts for each of B members. An option that is None has its default in all of them."""

    log_lexicons: Tensor  # [B, Z, K, N]
    log_prior: Tensor  # [B, Z]
    questions: Tensor | None = None  # each hypothesis's label, as a number under N. [B, Z, N]
    informativity: Tensor | None = None  # [B, Z]
    utility: Tensor | None = None  # [B, Z, K, N]
    observations: Observations | None = None

    def split(self, values: Tensor) -> Tensor:
        """`values` with a dimension for the contexts, [B, Z or 1, ...]."""
        return values.unflatten(0, (len(self.log_prior), -1))

    def sum_out(self, logs: Tensor) -> Tensor:
        """log Σ_z π(z) exp(`logs`), [B, K, N]."""
        if len(logs) == len(self.log_prior):
            return logs
        return _ACROSS_CONTEXTS.logsumexp(self.split(logs) + self.log_prior[..., None, None])

    def posterior(self, log_evidence: Tensor, log_belief: Tensor) -> Tensor:
        """p(z|d) [B, K, Z] of a listener who weighs the hypotheses by `log_belief` [B, N]."""
        rows = DenseAxis(-1)
        log_likelihood = rows.logsumexp(self.split(log_evidence) + log_belief[:, None, None]).mT
        return rows.normalise(log_likelihood + self.log_prior.unsqueeze(1))[0].exp()

    def joint_posterior(self, log_evidence: Tensor, log_belief: Tensor) -> Tensor:
        """p(h,z|d) [B, Z, K, N] of the same listener."""
        logs = self.split(log_evidence) + log_belief[:, None, None] + self.log_prior[..., None, None]
        return (
            DenseAxis(-1)
            .normalise(logs.transpose(1, 2).flatten(2))[0]
            .exp()
            .unflatten(2, (logs.shape[1], -1))
            .transpose(1, 2)
        )

    def observation_posterior(self, log_teachers: Tensor, log_belief: Tensor) -> Tensor:
        """p(o|d) [B, K, O] of the same listener, from each context's log q(d|o)."""
        assert self.observations
        rows = DenseAxis(-1)
        log_weights = rows.logsumexp(self.split(self.observations.log_chances) + log_belief[:, None, None])
        return rows.normalise(self.sum_out(log_teachers + log_weights.flatten(0, 1).unsqueeze(1)))[0].exp()

    def gain(self, log_learner: Tensor) -> Tensor:
        """w log A + U, the speaker's utility before costs, against the listener `log_learner`."""
        gain = self.split(log_learner)
        if self.questions is not None:
            gain, labels = torch.broadcast_tensors(gain, self.questions.unsqueeze(2))
            gain = logsumexp_by_group(gain, labels, gain.shape[-1]).gather(-1, labels)
        if self.informativity is not None:
            gain = (neginf_to_zero(gain) * self.informativity[..., None, None]).masked_fill(gain.isneginf(), -torch.inf)
        gain = gain if self.utility is None else gain + self.utility
        if self.observations:
            return self.observations.expected(gain.expand(-1, self.log_prior.shape[1], -1, -1).flatten(0, 1))
        return gain.flatten(0, 1)

    def by_hypothesis(self, log_teachers: Tensor) -> Tensor:
        """The speakers' chances of each datum given a hypothesis, as logs."""
        return self.observations.by_hypothesis(log_teachers) if self.observations else log_teachers

    def observed_teacher(self, log_teachers: Tensor) -> Tensor:
        """log q(d|o) [B, K, O], with the context summed out."""
        assert self.observations
        log_weights = (self.observations.prior + 1e-300).log().unsqueeze(1)
        return _ACROSS_CONTEXTS.normalise(self.sum_out(log_teachers + log_weights))[0]


@dataclass(frozen=True)
class SpeechActsState:
    """The agents at the last level, as the entries of their logs."""

    log_teacher: Tensor  # given the hypothesis, with the context summed out
    log_learner: Tensor
    residual: Tensor  # of the worst speaker step, [B]
    log_teachers: Tensor  # of each context
    log_evidence: Tensor  # what the last listener takes each context's speaker to do
    log_belief: Tensor  # that listener's prior, [B, N]
    speakers: SolverInput  # the arguments, repeated for `log_teachers`
    teacher_problem: TeacherProblem  # that they solve


def uses_prior(prior_at: str, level: int, depth: int) -> bool:
    """Whether the listener at `level` weighs the hypotheses by ν."""
    return prior_at == "every" or (level > 0 and (prior_at == "pragmatic" or level == depth))


def speech_acts(problem: SolverInput, depth: int, prior_at: str, contexts: Contexts | None = None) -> SpeechActsState:
    """Run RSA to `depth`. With `contexts`, their lexicons stand in for that of `problem`."""
    layout, members = problem.layout, len(problem.matrix)
    rows, is_plain = layout.rows, contexts is None
    contexts = contexts or Contexts(problem.logs.unsqueeze(1), problem.matrix.new_zeros(members, 1))
    log_prior = safe_log(problem.vectors["hypothesis_prior"])

    def listener(evidence: Tensor, level: int) -> Tensor:
        if not uses_prior(prior_at, level, depth):
            return rows.normalise(evidence)[0]
        return layout.posterior(evidence, log_prior.repeat_interleave(len(evidence) // members, 0))[0]

    evidence = contexts.log_lexicons.flatten(0, 1)
    seen, log_teachers = contexts.observations, evidence
    if is_plain or not depth:
        literal = seen.expected(evidence) if seen else evidence
        speakers, teacher_problem = _speakers(problem, literal, seen)
        log_teachers = literal if depth else layout.columns.normalise(literal)[0]
    scales, residual = None, log_prior.new_zeros(members)
    for level in range(depth):
        _log.debug("level %d of %d", level, depth)
        gain = contexts.gain(listener(contexts.sum_out(evidence) if level else evidence, level))
        if not is_plain:
            # Questions and other contexts change what a speaker can say.
            (speakers, teacher_problem), scales = _speakers(problem, gain, seen), None
        if bool(teacher_problem.hard.any()):
            # A finite α has the costs in μ. The hard speaker weighs them itself.
            costs = speakers.vectors["data_costs"].masked_fill(teacher_problem.alpha.isfinite(), 0)
            gain = into_huge_pages(torch.sub, gain, rows.broadcast(costs))
        is_mute = _is_mute(gain) if seen else None
        found = teacher_problem.best_teacher(gain if is_mute is None else gain.masked_fill(is_mute, 0), start=scales)
        log_teachers = found.log_teacher if is_mute is None else found.log_teacher.masked_fill(is_mute, -torch.inf)
        scales = found.scales
        residual = torch.maximum(residual, contexts.split(found.residual).amax(1))
        if seen:
            # Only the hard speaker leaves a word unsaid that could be said.
            evidence = evidence.masked_fill(~teacher_problem.hard[:, None, None], -torch.inf)
        evidence = _keeping_unsaid(layout, contexts, contexts.by_hypothesis(log_teachers), evidence)
    log_teacher = contexts.sum_out(contexts.by_hypothesis(log_teachers))
    if log_teacher is not log_teachers:
        # In some contexts there may be no way to speak of a hypothesis.
        log_teacher = layout.columns.normalise(log_teacher)[0]
    log_learner = listener(contexts.sum_out(evidence), depth)
    log_belief = log_prior if uses_prior(prior_at, depth, depth) else torch.zeros_like(log_prior)
    return SpeechActsState(
        log_teacher, log_learner, residual, log_teachers, evidence, log_belief, speakers, teacher_problem
    )


def log_priors(problem: SolverInput, logs: Tensor) -> tuple[Tensor, Tensor]:
    """log μ = -α cost [B, K] and log ν [B, N], not normalised, and -∞ for each line in which `logs` is empty."""
    layout, costs, alphas = problem.layout, problem.vectors["data_costs"], problem.settings["alpha"]
    log_data_prior = -alphas.masked_fill(alphas.isinf(), 0) * (costs - costs.detach().amin(1, keepdim=True))
    return (
        mask_logs(log_data_prior, layout.rows.max(logs.detach()).isneginf()),
        mask_logs(safe_log(problem.vectors["hypothesis_prior"]), layout.columns.max(logs.detach()).isneginf()),
    )


def _speakers(problem: SolverInput, logs: Tensor, seen: Observations | None) -> tuple[SolverInput, TeacherProblem]:
    """`problem` with a member for each one of `logs`, and the problem of speakers who keep to their support."""
    speakers = problem.repeated(len(logs) // len(problem.matrix))
    if seen:
        converter = speakers.converter.with_columns(seen.labels)
        vectors = speakers.vectors | {"hypothesis_prior": seen.prior}
        speakers = replace(speakers, converter=converter, vectors=vectors, stored=Layout(converter.shape))
        logs = logs.masked_fill(_is_mute(logs), 0)
    priors = log_priors(speakers, logs)
    require_something_left(speakers, priors[1])
    return speakers, speakers.teacher_problem(logs, *priors)[0]


def _is_mute(gain: Tensor) -> Tensor:
    """Whether no datum fits any observation, [B·Z, 1, 1]. Such a speaker is solved for no gain, and then cleared."""
    return gain.isneginf().flatten(1).all(1)[:, None, None]


def _keeping_unsaid(layout: Layout, contexts: Contexts, log_teachers: Tensor, before: Tensor) -> Tensor:
    """`log_teachers`, with the rows of `before` for the words that the hard speaker says in no context."""
    tops = contexts.split(layout.rows.max(log_teachers.detach()))
    unsaid = (tops + contexts.log_prior.detach().unsqueeze(-1)).isneginf().all(1)
    if not bool(unsaid.any()):
        return log_teachers
    unsaid = layout.rows.broadcast(unsaid).unsqueeze(1)
    return torch.where(unsaid, contexts.split(before), contexts.split(log_teachers)).flatten(0, 1)
