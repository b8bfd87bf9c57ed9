"""The pairs of a CommunicationModule. Its channel holds teacher 0 and learner 0, and `others` holds any more agents."""

from copy import copy, deepcopy
from typing import TYPE_CHECKING, Any

import torch
from torch import nn

from vcc_lightning._utils.seeding import derived_seed
from vcc_lightning.agents.additive import BeamTeacher
from vcc_lightning.agents.base import Role
from vcc_lightning.agents.population import Population
from vcc_lightning.channels.base import Channel
from vcc_lightning.errors import InputError
from vcc_lightning.scoring import Scores, mean_scores, score_rows
from vcc_lightning.tables.images import Hypotheses

if TYPE_CHECKING:
    from vcc_lightning.modules.communication import CommunicationModule


def add_others(module: "CommunicationModule", make: Any) -> None:
    """Build the population's other agents with `make(role)`. Each teacher has an f_T, and so a density, of its own."""
    channel, population = module.channel, module.population
    if isinstance(channel.teacher, BeamTeacher) and is_many(population):
        raise InputError("a BeamTeacher belongs to one learner, so it does not go with model.population")
    for role, number in population.agents:
        if role in module.given and (number or population.replace_every):
            raise InputError(f"model.population makes new {role}s, so give the {role} as a class, and not as a module")
        if number:
            module.others[f"{role}_{number}"] = agent = make(role)
            vars(agent)["_vcc_standardizer"] = getattr(channel, role)._vcc_standardizer
            agent.requires_grad_(False) if role == module.frozen else None
        if number and role == "teacher" and getattr(channel, "density", None):
            module.others[f"density_{number}"] = deepcopy(channel.density)


def is_many(population: Population) -> bool:
    return len(population.agents) > 2 or bool(population.replace_every)


def channel_of(module: "CommunicationModule", teacher: int, learner: int) -> Channel:
    """The module's channel between those two agents. It shares their parameters."""
    numbers = {"teacher": teacher, "density": teacher, "learner": learner}
    parts = {
        part: module.others[name] for part, number in numbers.items() if (name := f"{part}_{number}") in module.others
    }
    return module.channel.with_parts(parts) if parts else module.channel


def meeting_channels(module: "CommunicationModule") -> list[Channel]:
    return [channel_of(module, *pair) for pair in module.population.meetings]


def drawn_channel(module: "CommunicationModule") -> Channel:
    """The channel of the pair that the coming step trains. Every rank draws the same."""
    if not len(module.others):
        return module.channel
    meetings = module.population.meetings
    return channel_of(module, *meetings[derived_seed(module.source.seed, "pair", module.global_step) % len(meetings)])


def score_meetings(module: "CommunicationModule", rows: Hypotheses, *args: Any, **options: Any) -> Scores:
    """The mean of `score_rows` over the pairs that meet."""
    return mean_scores([score_rows(own, module.objective, rows, *args, **options) for own in meeting_channels(module)])


def view_of(module: "CommunicationModule", teacher: int, learner: int) -> "CommunicationModule":
    """A module that shares all with `module`, and has those two agents as its own."""
    module.require_built()
    module.population.require_pair((teacher, learner), "the pair is")
    view = copy(module)
    view._modules = module._modules | {"channel": channel_of(module, teacher, learner), "others": nn.ModuleDict()}
    view.population, view._hparams = Population(), copy(module.hparams)
    view.hparams["population"] = None
    return view


def agents_of(module: "CommunicationModule", role: Role) -> list[nn.Module]:
    """The agents of that `role` besides the first."""
    return [agent for name, agent in module.others.items() if name.startswith(role)]


def parameter_groups(module: "CommunicationModule") -> list[list[nn.Parameter]]:
    """The parameters of all teachers, of all learners, and of the rest, such as μ."""
    groups = module.channel.parameter_groups()
    for group, role in zip(groups, ("teacher", "learner"), strict=False):
        group.extend(weight for agent in agents_of(module, role) for weight in agent.parameters())  # type: ignore[arg-type]
    return groups


@torch.no_grad()
def replace_oldest(module: "CommunicationModule", make: Any) -> None:
    """If a newcomer is due, give the oldest agent the parameters of `make(role)`, and forget its optimiser's state."""
    if not (newcomer := module.population.newcomer(module.global_step)) or newcomer[0] == module.frozen:
        return
    role, number = newcomer
    agent = module.others[f"{role}_{number}"] if number else getattr(module.channel, role)
    with torch.random.fork_rng([]):
        torch.default_generator.manual_seed(derived_seed(module.source.seed, "newcomer", module.global_step))
        fresh = make(role)
    for weight, new in zip(agent.parameters(), fresh.parameters(), strict=True):
        weight.copy_(new)
        module.trainer.optimizers[0].state.pop(weight, None)
