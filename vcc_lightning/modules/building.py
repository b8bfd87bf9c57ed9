"""Building a CommunicationModule's agents, once its arguments, its data or a checkpoint have given their shapes."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn

from vcc_lightning._utils.float64 import has_float64, network_dtype
from vcc_lightning.agents.additive import BeamTeacher
from vcc_lightning.agents.base import LARGE_NETWORK, Learner, Role, Teacher, eval_mode
from vcc_lightning.agents.formats import DataSize, dimension_of
from vcc_lightning.agents.likelihoods import Family
from vcc_lightning.channels.base import UNLIMITED
from vcc_lightning.classical.gaussians import Covariance
from vcc_lightning.datamodules.hypotheses import HypothesisDataModule
from vcc_lightning.datamodules.loaders import source_of
from vcc_lightning.errors import InputError
from vcc_lightning.modules import checks, pairs, transfer
from vcc_lightning.modules.starting import wants_skip_connection
from vcc_lightning.modules.tools import repeat_setup
from vcc_lightning.recipes.choice import exact_teacher_for
from vcc_lightning.storage.checkpoints import extra_state, read_run, require_kind, with_own_names
from vcc_lightning.storage.descriptions import make_agent

if TYPE_CHECKING:
    from vcc_lightning.modules.communication import CommunicationModule

_FEWEST_SEQUENCES = 500
TeacherCallable = Callable[[int, int], Teacher]
LearnerCallable = Callable[[int, int, Covariance], Learner]


def agent_of(module: "CommunicationModule", role: Role) -> nn.Module:
    """The module's teacher or learner. A ready module is there before the agents are built."""
    if role in module.given and not module.is_built:
        return module.factories[role]
    module.require_built()
    return getattr(module.channel, role)


def set_up(module: "CommunicationModule", stage: str) -> None:
    """Find the hypotheses of the Trainer's `stage`, build the agents for them, and refuse those that do not fit."""
    trainer, device = module.trainer, module.trainer.strategy.root_device
    module.source = source = source_of(trainer, stage)
    vars(module).pop("transfer_batch_to_device", None)
    if not has_float64(device):
        # Hypotheses are standardised in float64. As a method, this hook would make Lightning warn on every device.
        vars(module)["transfer_batch_to_device"] = _leave_on_cpu
    dtype = network_dtype(widest_dtype(module, module.dtype), trainer.precision, device)
    if not module.is_built:
        module.attribute_values = module.attribute_values or checks.values_in(source, module.likelihood)
        build_agents(module, source.shape, source.observation_shape, dtype)
    elif not module.plan and dtype != module.channel.anchor.dtype:
        _cast(module, dtype)
    if stage == "fit" or isinstance(source, HypothesisDataModule):
        transfer.require_same_space(
            (source.shape, source.coordinates), (module.channel.shape, module.coordinates), "the model"
        )
    module.coordinates = module.coordinates or source.coordinates
    checks.use_distractors(module)
    if not module.plan:
        # The run `init_from` may be gone if this one is being resumed.
        has_run = module.init_from and module.init_from.exists()
        module.split = extra_state(read_run(module.init_from)[1]).get("split") if module.init_from and has_run else None
    if module.split:
        source.keep_split(module.split)
    if stage == "fit":
        module.split = source.split or module.split
        checks.require_trainable(module)
        module.channel.most_sequences = _most_sequences(module)
        module.hparams["skip_connection"] = wants_skip_connection(module)
        repeat_setup(trainer, module)


def build_agents(
    module: "CommunicationModule", shape: Sequence[int], observation_shape: Sequence[int] | None, dtype: Any
) -> None:
    """Make the agents for hypotheses of that `shape`, with parameters of that `dtype`."""
    channel, likelihood, values = module.channel, module.likelihood, module.attribute_values
    observed = checks.checked_shape(observation_shape, "observation_shape") if observation_shape else None
    likelihood.shape = checks.checked_shape(shape, "hypothesis_shape")
    if values and likelihood.shape != (len(values),):
        raise InputError(
            f"model.attribute_values has {len(values)} attributes, and a hypothesis has shape {list(shape)}"
        )
    likelihood.value_counts = [len(own) for own in values] if values else None
    channel.to(dtype).objective, channel.observation_shape = module.objective, observed
    channel.connect(new_agent(module, "teacher"), new_agent(module, "learner"), likelihood, observed)
    with eval_mode(channel):
        channel.require_agents_fit()
    if isinstance(channel.teacher, BeamTeacher) and module.frozen == "teacher":
        raise InputError("a BeamTeacher follows its learner, so it cannot be model.frozen: freeze the learner")
    if module.frozen:
        getattr(channel, module.frozen).requires_grad_(False)
    pairs.add_others(module, partial(new_agent, module))
    module.exact_teacher = None if pairs.is_many(module.population) else exact_teacher_for(module.recipe, channel)
    found = {
        "hypothesis_shape": list(likelihood.shape),
        "observation_shape": observed and list(observed),
        "attribute_values": values,
    }
    module.hparams.update({name: value for name, value in found.items() if value})


def new_agent(module: "CommunicationModule", role: Role) -> nn.Module:
    """A teacher or a learner for the module's channel and likelihood, on the CPU. A ready module is not copied."""
    channel, likelihood, given = module.channel, module.likelihood, module.factories[role]
    size, seen = DataSize.of(channel), dimension_of(channel.observation_shape) if channel.observation_shape else None
    if role == "teacher":
        agent = make_agent(given, TeacherCallable, role, seen or likelihood.dimension, size)
    else:
        agent = make_agent(given, LearnerCallable, role, size, likelihood.dimension, Family.of(likelihood))
    return agent.to("cpu", channel.anchor.dtype)


def build_for_state(module: "CommunicationModule", state: Mapping[str, Any]) -> None:
    """Give `module` agents with the shapes, the precision and the optional buffers of the state dictionary `state`."""
    require_kind({"state_dict": state}, type(module), "the state")
    agents = (value for name, value in state.items() if name.startswith(("channel.teacher.", "channel.learner.")))
    weight = next((value for value in agents if isinstance(value, Tensor) and value.is_floating_point()), None)
    if weight is None or not isinstance(extra := state.get("_extra_state"), dict):
        return
    for name, attributes in extra["attributes"].items():
        vars(getattr(module, name)).update(attributes)
    module.attribute_values = extra["attribute_values"]
    if not module.is_built:
        build_agents(module, extra["shapes"][0], extra["shapes"][1], widest_dtype(module, weight.dtype))
    elif weight.dtype != module.channel.anchor.dtype:
        _cast(module, weight.dtype)
    transfer.match_buffers(module, with_own_names(state, {}))


def widest_dtype(module: "CommunicationModule", dtype: Any) -> Any:
    """`dtype`, or float64 if a ready agent has that. A cast would round the agent's parameters."""
    parts = [module.factories[role] for role in module.given] + [getattr(module.channel, "prior", None)]
    given = (weight.dtype for part in parts if isinstance(part, nn.Module) for weight in part.parameters())
    return torch.float64 if torch.float64 in given else dtype


def _cast(module: "CommunicationModule", dtype: torch.dtype) -> None:
    module.channel.cast(dtype)
    module.others.to(dtype)


def _most_sequences(module: "CommunicationModule") -> int:
    """For large agents that draw messages, a tenth of the messages that training will draw, or else a small floor."""
    channel, trainer, source = module.channel, module.trainer, module.source
    if not channel.length or channel.scores_exactly or sum(map(torch.numel, channel.parameters())) < LARGE_NETWORK:
        return UNLIMITED
    by_steps = trainer.max_steps * trainer.accumulate_grad_batches
    by_epochs = (trainer.max_epochs or 0) * (source.batches_per_pass or 0)
    batches = min((count for count in (by_steps, by_epochs) if count > 0), default=0)
    return max(batches * source.rows_per_step * channel.training_draws // 10, _FEWEST_SEQUENCES)


def _leave_on_cpu(batch: Any, device: torch.device, dataloader_idx: int) -> Any:
    return batch
