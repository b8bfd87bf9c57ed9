"""Ensembles of teachers and learners over finitely many hypotheses. A single pair is an ensemble of one."""

from collections.abc import Callable, Sequence
from copy import deepcopy
from itertools import chain

import torch
from torch import Tensor, nn
from torch.distributions import Categorical
from torch.func import functional_call, stack_module_state

from vcc_lightning._utils.float64 import KeepsFloat64, to_float64
from vcc_lightning._utils.resources import require_memory
from vcc_lightning.agents.base import Agent, Role
from vcc_lightning.agents.learner import CategoricalLearner
from vcc_lightning.agents.teacher import MLPTeacher
from vcc_lightning.errors import InputError
from vcc_lightning.objective import Objective, Terms

# Given a role, the number of contexts and the number of choices.
AgentFactory = Callable[[Role, int, int], Agent]


def is_mlp(agent: Agent) -> bool:
    """Whether `agent` is exactly one of the built-in perceptrons. A subclass may compute anything."""
    return type(agent) in (MLPTeacher, CategoricalLearner)


def all_contexts(role: Role, count: int, like: Tensor) -> Tensor:
    """An agent's `count` possible inputs: one-hot hypotheses for a teacher, and indices of data for a learner."""
    if role == "teacher":
        return torch.eye(count, dtype=like.dtype, device=like.device)
    return torch.arange(count, device=like.device)


class StackedAgent(nn.Module):
    """B copies of one agent with their own weights, run as one batch. It returns logits [B, choices, contexts]."""

    def __init__(self, agents: Sequence[Agent], role: Role, contexts: int, dtype: torch.dtype) -> None:
        super().__init__()
        self.role, self.contexts, self.is_mlp = role, contexts, is_mlp(agents[0])
        # In a tuple, so that its own weights are neither trained nor saved.
        self._template = (agents[0].eval(),)
        weights, buffers = stack_module_state([agent.eval() for agent in agents])
        # Torch keeps dots for submodules.
        for name, weight in weights.items():
            self.register_parameter(name.replace(".", "/"), nn.Parameter(weight.detach(), weight.requires_grad))
        if not weights:
            # A hand-written agent still needs something that shows its number of members, precision and device.
            self.anchor = nn.Parameter(torch.empty(len(agents), 0, dtype=dtype), requires_grad=False)
        for name, buffer in buffers.items():
            self.register_buffer(name.replace(".", "/"), buffer)

    def forward(self) -> Tensor:
        return self.output(self.features()) if self.is_mlp else self._one_by_one()

    def member(self, index: int) -> Agent:
        """A copy of one of the agents, with the weights that it has now."""
        agent = deepcopy(self._template[0]).to(next(self.parameters()))
        agent.load_state_dict({name.replace("/", "."): own[index] for name, own in self.state_dict().items()}, False)
        return agent

    @property
    def layers(self) -> list[tuple[Tensor, Tensor]]:
        """A perceptron's weights [B, outputs, inputs] and biases [B, outputs]."""
        tensors = list(self.parameters())
        return list(zip(tensors[::2], tensors[1::2], strict=True))

    @property
    def width(self) -> int:
        """How many inputs a perceptron's last layer has."""
        return self.layers[-1][0].shape[-1]

    def features(self) -> Tensor | None:
        """The inputs of a perceptron's last layer, [B, width, contexts]. None stands for the one-hot contexts."""
        signal = None
        for layer in self.layers[:-1]:
            signal = _linear(*layer, signal).relu_()
        return signal

    def output(self, features: Tensor | None) -> Tensor:
        """A perceptron's logits, from the `features` of its last hidden layer."""
        return _linear(*self.layers[-1], features)

    def _one_by_one(self) -> Tensor:
        (template,) = self._template
        tensors = {name.replace("/", "."): tensor for name, tensor in self.state_dict(keep_vars=True).items()}
        contexts = all_contexts(self.role, self.contexts, next(self.parameters()))
        members = zip(*(tensor.unbind() for tensor in tensors.values()), strict=True)
        choices = (functional_call(template, dict(zip(tensors, own, strict=True)), (contexts,)) for own in members)
        # The agents stay in evaluation mode, where cuDNN refuses the backward pass of a recurrent layer.
        with torch.backends.cudnn.flags(enabled=False):
            return torch.stack([choice.logits.T for choice in choices])


def _linear(weight: Tensor, bias: Tensor, signal: Tensor | None) -> Tensor:
    # torch.vmap over the agents themselves took 1.3 to 2.5 times as long.
    return weight + bias.unsqueeze(-1) if signal is None else torch.baddbmm(bias.unsqueeze(-1), weight, signal)


class Ensemble(nn.Module, KeepsFloat64):
    """B pairs of agents that share the objective, the priors and the lexicon's zeros.

    Log-probabilities are in float64, with data in rows: [B, K, N].
    """

    support: Tensor
    log_data_prior: Tensor
    log_hypothesis_prior: Tensor

    def __init__(
        self,
        make: AgentFactory,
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
        like = next(chain(teachers[0].parameters(), learners[0].parameters()), log_data_prior)
        _require_output_shape(teachers[0], "teacher", hypotheses, data, like)
        _require_output_shape(learners[0], "learner", data, hypotheses, like)
        self.teacher = StackedAgent(teachers, "teacher", hypotheses, like.dtype)
        self.learner = StackedAgent(learners, "learner", data, like.dtype)

    def __len__(self) -> int:
        return len(next(self.parameters()))

    def stacked(self, role: Role) -> StackedAgent:
        return self.teacher if role == "teacher" else self.learner

    def log_prob(self, role: Role, logits: Tensor | None = None) -> Tensor:
        """log q(d|h) or log p(h|d), from the networks' forward pass unless its `logits` are given."""
        logits = to_float64(self.stacked(role)() if logits is None else logits)
        logits, choices = (logits, 1) if role == "teacher" else (logits.mT, 2)
        if not self._has_zeros:
            return logits.log_softmax(choices)
        # A row or column that is left out would be NaN if the first mask were -∞.
        finite = logits.masked_fill(~self.support, -1e300).log_softmax(choices)
        return finite.masked_fill(~self.support, -torch.inf)

    @torch.no_grad()
    def log_probs(self) -> tuple[Tensor, Tensor]:
        """log q(d|h) and log p(h|d) for reporting: without a gradient, and never in mixed precision."""
        with self.full_precision():
            return self.log_prob("teacher"), self.log_prob("learner")

    def first_log_probs(self) -> tuple[Tensor, Tensor]:
        """The first member's `log_probs`, each [K, N], as copies on the CPU."""
        log_teacher, log_learner = (log_prob[0].to("cpu", copy=True) for log_prob in self.log_probs())
        return log_teacher, log_learner

    @property
    def network_device(self) -> torch.device:
        return next(self.parameters()).device

    def full_precision(self) -> torch.autocast:
        return torch.autocast(self.network_device.type, enabled=False)

    def plans(self, log_teacher: Tensor, log_learner: Tensor) -> tuple[Tensor, Tensor]:
        """The teacher's plan q(d|h) ν(h) and the learner's plan p(h|d) μ(d)."""
        return (log_teacher + self.log_hypothesis_prior).exp(), (log_learner + self.log_data_prior[:, None]).exp()

    def terms(self, log_teacher: Tensor, log_learner: Tensor) -> Terms:
        return self.objective(log_teacher, log_learner, self.log_data_prior, self.log_hypothesis_prior.exp())


def require_ensemble_fits(make: AgentFactory, members: int, data: int, hypotheses: int) -> None:
    """Refuse an ensemble that cannot even be built."""
    with torch.random.fork_rng(devices=[]):
        agents = make("teacher", hypotheses, data), make("learner", data, hypotheses)
    weights = sum(weight.nbytes for agent in agents for weight in agent.parameters())
    # Stacking holds the weights twice, and a step holds several float64 tables.
    needed = members * (2 * weights + 8 * 8 * data * hypotheses)
    require_memory(needed, f"{members:,} pairs of networks", "lower data.repeats, or the networks' width")


@torch.no_grad()
def _require_output_shape(agent: Agent, role: Role, contexts: int, choices: int, like: Tensor) -> None:
    """Refuse a user's agent of the wrong shape, which broadcasting could turn into a wrong loss."""
    if is_mlp(agent):
        return
    name, choice = type(agent).__name__, agent.eval()(all_contexts(role, contexts, like))
    if not isinstance(choice, Categorical) or choice.logits.shape != (contexts, choices):
        raise InputError(
            f"on this lexicon {name} must return a Categorical with logits [{contexts}, {choices}]; got {choice!r:.80}"
        )
