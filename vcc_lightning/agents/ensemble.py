"""Pairs of a teacher and a learner over finitely many hypotheses. A single pair is an ensemble of one."""

import os
from collections.abc import Callable, Sequence

import torch
from torch import Tensor, nn
from torch.distributions import Categorical

from vcc_lightning.agents.base import Agent, Role
from vcc_lightning.agents.stack import Stack, every_context, is_perceptron
from vcc_lightning.devices import in_float64
from vcc_lightning.errors import InputError
from vcc_lightning.objective import Objective, Terms, entropy, plan_gap, success

# Given a role, the number of contexts and the number of choices.
AgentMaker = Callable[[Role, int, int], Agent]


class Ensemble(nn.Module):
    """B pairs that share the objective, the priors and the lexicon's zeros. Tables are logs in float64, [B, K, N]."""

    support: Tensor
    log_data_prior: Tensor
    log_hypothesis_prior: Tensor

    def __init__(
        self,
        make: AgentMaker,
        seeds: Sequence[int],
        support: Tensor,
        log_data_prior: Tensor,
        log_hypothesis_prior: Tensor,
        objective: Objective,
    ) -> None:
        super().__init__()
        self.objective = objective
        self.register_buffer("support", support)
        self.register_buffer("log_data_prior", log_data_prior)
        self.register_buffer("log_hypothesis_prior", log_hypothesis_prior)
        self._has_zeros = not bool(support.all())
        data, hypotheses = support.shape
        teachers, learners = [], []
        with torch.random.fork_rng(devices=[]):
            for seed in seeds:
                torch.default_generator.manual_seed(seed)
                teachers.append(make("teacher", hypotheses, data))
                learners.append(make("learner", data, hypotheses))
        _require_fit(teachers[0], "teacher", hypotheses, data)
        _require_fit(learners[0], "learner", data, hypotheses)
        self.teacher, self.learner = Stack(teachers, "teacher", hypotheses), Stack(learners, "learner", data)

    def __len__(self) -> int:
        return len(next(self.parameters()))

    def stack(self, role: Role) -> Stack:
        return self.teacher if role == "teacher" else self.learner

    def table(self, role: Role, logits: Tensor | None = None) -> Tensor:
        """log q(d|h) or log p(h|d), from the networks' forward pass unless its `logits` are at hand."""
        logits = in_float64(self.stack(role)() if logits is None else logits)
        logits, choices = (logits, 1) if role == "teacher" else (logits.mT, 2)
        if not self._has_zeros:
            return logits.log_softmax(choices)
        # A row or column that is left out would be NaN if the first mask were -∞.
        finite = logits.masked_fill(~self.support, -1e300).log_softmax(choices)
        return finite.masked_fill(~self.support, -torch.inf)

    @torch.no_grad()
    def tables(self) -> tuple[Tensor, Tensor]:
        """The teacher's and the learner's, to be reported, and so never in mixed precision."""
        with self.full_precision():
            return self.table("teacher"), self.table("learner")

    def first_tables(self) -> tuple[Tensor, Tensor]:
        """The first member's, [K, N], as copies on the CPU."""
        log_teacher, log_learner = (table[0].to("cpu", copy=True) for table in self.tables())
        return log_teacher, log_learner

    @property
    def network_device(self) -> torch.device:
        return next(self.parameters()).device

    def full_precision(self) -> torch.autocast:
        return torch.autocast(self.network_device.type, enabled=False)

    def plans(self, log_teacher: Tensor, log_learner: Tensor) -> tuple[Tensor, Tensor]:
        return (log_teacher + self.log_hypothesis_prior).exp(), (log_learner + self.log_data_prior[:, None]).exp()

    def terms(self, log_teacher: Tensor, log_learner: Tensor) -> Terms:
        return self.objective(log_teacher, log_learner, self.log_data_prior, self.log_hypothesis_prior.exp())

    def metrics(self, log_teacher: Tensor, log_learner: Tensor) -> dict[str, Tensor]:
        """Every metric of every member, [B]. The tables may be those of more members than these."""
        terms = self.terms(log_teacher, log_learner)
        teacher_plan, learner_plan = self.plans(log_teacher, log_learner)
        return {
            "loss": terms.loss,
            "cc": terms.cc(entropy(self.log_hypothesis_prior)),
            **terms._asdict(),
            "plan_gap": plan_gap(teacher_plan, learner_plan),
            "success": success(teacher_plan, log_learner.exp()),
        }


def require_room(make: AgentMaker, members: int, data: int, hypotheses: int) -> None:
    """Refuse an ensemble that cannot even be built. The system would kill the process without a word."""
    if not hasattr(os, "sysconf"):
        return
    with torch.random.fork_rng(devices=[]):
        agents = make("teacher", hypotheses, data), make("learner", data, hypotheses)
    weights = sum(weight.nbytes for agent in agents for weight in agent.parameters())
    # Stacking holds the weights twice, and a step holds several float64 tables.
    needed = members * (2 * weights + 8 * 8 * data * hypotheses)
    memory = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
    if needed > memory:
        raise InputError(
            f"{members:,} pairs of networks need over {needed / 1e9:,.0f} GB of weights and tables, and this machine "
            f"has {memory / 1e9:,.0f} GB: lower data.repeats, or the networks' width"
        )


@torch.no_grad()
def _require_fit(agent: Agent, role: Role, contexts: int, choices: int) -> None:
    """Refuse a user's agent of the wrong shape, which broadcasting could turn into a wrong loss."""
    if is_perceptron(agent):
        return
    name, weights = type(agent).__name__, [weight for weight in agent.parameters() if weight.requires_grad]
    if not weights:
        raise InputError(f"{name} has no parameters to train")
    choice = agent(every_context(role, contexts, weights[0]))
    if not isinstance(choice, Categorical) or choice.logits.shape != (contexts, choices):
        raise InputError(
            f"on this lexicon {name} must return a Categorical with logits [{contexts}, {choices}]; got {choice!r:.80}"
        )
