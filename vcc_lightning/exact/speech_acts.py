"""Rational Speech Acts: a few rounds that start from the literal listener."""

import logging

import torch
from torch import Tensor

from vcc_lightning.exact.alternation import Agents
from vcc_lightning.exact.memory import roomy
from vcc_lightning.exact.teacher import Teaching

PRIOR_PLACES = ("every", "pragmatic", "last")
_log = logging.getLogger(__name__)


def recurse(
    teaching: Teaching, log_lexicon: Tensor, log_prior: Tensor, costs: Tensor, *, depth: int, prior_at: str
) -> Agents:
    """The speaker and the listener at `depth`. `log_prior` [B, N] is the listeners', and `costs` is [B, K]."""
    rows, columns = teaching.layout.rows, teaching.layout.columns
    # A finite α has the costs in μ. The hard speaker weighs them itself.
    penalty = rows.spread(costs.masked_fill(teaching.alpha.isfinite(), 0))
    log_teacher, evidence = columns.normalise(log_lexicon)[0], log_lexicon
    scales, residual = torch.zeros_like(costs), torch.zeros_like(costs[:, 0])
    for level in range(depth + 1):
        _log.debug("level %d of %d", level, depth)
        weighs_prior = prior_at == "every" or (level > 0 and (prior_at == "pragmatic" or level == depth))
        log_learner = (teaching.layout.bayes(evidence, log_prior) if weighs_prior else rows.normalise(evidence))[0]
        if level < depth:
            found = teaching.respond(roomy(torch.sub, log_learner, penalty), start=scales if level else None)
            log_teacher, scales, residual = found.log_teacher, found.scales, torch.maximum(residual, found.residual)
            # A word that the hard speaker never says keeps its meaning.
            unsaid = rows.max(log_teacher.detach()).isneginf()
            evidence = torch.where(rows.spread(unsaid), evidence, log_teacher) if unsaid.any() else log_teacher
    return Agents(log_teacher, log_learner, scales, residual, torch.full_like(residual, depth))
