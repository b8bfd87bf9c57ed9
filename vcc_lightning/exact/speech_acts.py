"""Rational Speech Acts in logs, over contexts z that the listener sums out. A plain lexicon is a single context.

    literal listener    p_z(h|d) ∝ M_z(d,h) ν(h)
    answer              A_z(d,h) = Σ p_z(h'|d), over the h' that have h's label in the context's question
    speaker             q_z(d|h) ∝ exp(α [w_z log A_z(d,h) + U_z(d,h) - cost(d)])
    listener            p(h,z|d) ∝ π(z) ν(h) q_z(d|h)

From level 2 on, every speaker addresses the one listener p(h|d). Entries have the batch size B·Z, with a member's
contexts side by side, or B where all contexts agree.
"""

import logging
from dataclasses import dataclass

import torch
from torch import Tensor

from vcc_lightning._utils.devices import into_huge_pages
from vcc_lightning.exact.best_response import TeacherProblem
from vcc_lightning.exact.layout import DenseAxis, Layout, logsumexp_by_group, neginf_to_zero
from vcc_lightning.exact.problem import SolverInput, mask_logs, require_something_left, safe_log

PRIOR_PLACES = ("every", "pragmatic", "last")
_ACROSS_CONTEXTS = DenseAxis(1)
_log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Contexts:
    """Z contexts for each of B members. An option that is None has its default in all of them."""

    log_lexicons: Tensor  # [B, Z, K, N]
    log_prior: Tensor  # [B, Z]
    questions: Tensor | None = None  # each hypothesis's label, as a number under N. [B, Z, N]
    informativity: Tensor | None = None  # [B, Z]
    utility: Tensor | None = None  # [B, Z, K, N]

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

    def gain(self, log_learner: Tensor) -> Tensor:
        """w log A + U, which is what a speaker wants from the listener `log_learner`."""
        gain = self.split(log_learner)
        if self.questions is not None:
            gain, labels = torch.broadcast_tensors(gain, self.questions.unsqueeze(2))
            gain = logsumexp_by_group(gain, labels, gain.shape[-1]).gather(-1, labels)
        if self.informativity is not None:
            gain = (neginf_to_zero(gain) * self.informativity[..., None, None]).masked_fill(gain.isneginf(), -torch.inf)
        return (gain if self.utility is None else gain + self.utility).flatten(0, 1)


@dataclass(frozen=True)
class SpeechActsState:
    """The agents at the last level, as the entries of their logs."""

    log_teacher: Tensor  # with the context summed out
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
    if is_plain or not depth:
        speakers, teacher_problem = _speakers(problem, evidence)
    log_teachers = evidence if depth else layout.columns.normalise(evidence)[0]
    scales, residual = None, log_prior.new_zeros(members)
    for level in range(depth):
        _log.debug("level %d of %d", level, depth)
        gain = contexts.gain(listener(contexts.sum_out(evidence) if level else evidence, level))
        if not is_plain:
            # Questions and other contexts change what a speaker can say.
            (speakers, teacher_problem), scales = _speakers(problem, gain), None
        if bool(teacher_problem.hard.any()):
            # A finite α has the costs in μ. The hard speaker weighs them itself.
            costs = speakers.vectors["data_costs"].masked_fill(teacher_problem.alpha.isfinite(), 0)
            gain = into_huge_pages(torch.sub, gain, rows.broadcast(costs))
        found = teacher_problem.best_teacher(gain, start=scales)
        log_teachers, scales = found.log_teacher, found.scales
        residual = torch.maximum(residual, contexts.split(found.residual).amax(1))
        evidence = _keeping_unsaid(layout, contexts, log_teachers, evidence)
    log_teacher = contexts.sum_out(log_teachers)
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


def _speakers(problem: SolverInput, logs: Tensor) -> tuple[SolverInput, TeacherProblem]:
    """`problem` with a member for each one of `logs`, and the problem of speakers who keep to their support."""
    speakers = problem.repeated(len(logs) // len(problem.matrix))
    priors = log_priors(speakers, logs)
    require_something_left(speakers, priors[1])
    return speakers, speakers.teacher_problem(logs, *priors)[0]


def _keeping_unsaid(layout: Layout, contexts: Contexts, log_teachers: Tensor, before: Tensor) -> Tensor:
    """`log_teachers`, with the rows of `before` for the words that the hard speaker says in no context."""
    tops = contexts.split(layout.rows.max(log_teachers.detach()))
    unsaid = (tops + contexts.log_prior.detach().unsqueeze(-1)).isneginf().all(1)
    if not bool(unsaid.any()):
        return log_teachers
    unsaid = layout.rows.broadcast(unsaid).unsqueeze(1)
    return torch.where(unsaid, contexts.split(before), contexts.split(log_teachers)).flatten(0, 1)
