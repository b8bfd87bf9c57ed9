"""Many copies of one agent, each with its own weights, run as one batch."""

from collections.abc import Sequence
from copy import deepcopy

import torch
from torch import Tensor, nn
from torch.func import functional_call, stack_module_state

from vcc_lightning.agents.base import Agent, Role
from vcc_lightning.agents.learner import CategoricalLearner
from vcc_lightning.agents.teacher import MLPTeacher


def is_perceptron(agent: Agent) -> bool:
    """Whether the agent is known to be plain layers on one-hot inputs. A subclass may be anything."""
    return type(agent) in (MLPTeacher, CategoricalLearner)


def every_context(role: Role, count: int, like: Tensor) -> Tensor:
    """A teacher sees one-hot hypotheses, and a learner the indices of data."""
    if role == "teacher":
        return torch.eye(count, dtype=like.dtype, device=like.device)
    return torch.arange(count, device=like.device)


class Stack(nn.Module):
    """Each of the agents' tensors gains a first dimension, B. Logits are [B, choices, contexts]."""

    def __init__(self, agents: Sequence[Agent], role: Role, contexts: int) -> None:
        super().__init__()
        self.role, self.contexts, self.is_perceptron = role, contexts, is_perceptron(agents[0])
        # In a tuple, so that its own weights are neither trained nor saved.
        self._template = (agents[0].eval(),)
        weights, buffers = stack_module_state([agent.eval() for agent in agents])
        # Torch keeps dots for submodules.
        for name, weight in weights.items():
            self.register_parameter(name.replace(".", "/"), nn.Parameter(weight.detach(), weight.requires_grad))
        for name, buffer in buffers.items():
            self.register_buffer(name.replace(".", "/"), buffer)

    def forward(self) -> Tensor:
        return self.output(self.features()) if self.is_perceptron else self._one_by_one()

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
        """What a perceptron's last layer sees, [B, width, contexts]. None stands for the one-hot inputs."""
        signal = None
        for layer in self.layers[:-1]:
            signal = _linear(*layer, signal).relu_()
        return signal

    def output(self, features: Tensor | None) -> Tensor:
        return _linear(*self.layers[-1], features)

    def _one_by_one(self) -> Tensor:
        (template,) = self._template
        tensors = {name.replace("/", "."): tensor for name, tensor in self.state_dict(keep_vars=True).items()}
        contexts = every_context(self.role, self.contexts, next(self.parameters()))
        members = zip(*(tensor.unbind() for tensor in tensors.values()), strict=True)
        choices = (functional_call(template, dict(zip(tensors, own, strict=True)), (contexts,)) for own in members)
        return torch.stack([choice.logits.T for choice in choices])


def _linear(weight: Tensor, bias: Tensor, signal: Tensor | None) -> Tensor:
    # torch.vmap over the agents themselves took 1.3 to 2.5 times as long.
    return weight + bias.unsqueeze(-1) if signal is None else torch.baddbmm(bias.unsqueeze(-1), weight, signal)
