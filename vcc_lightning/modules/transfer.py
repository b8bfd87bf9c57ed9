"""Taking agents from another run's checkpoint, and refusing those that would mean something else here."""

import zlib
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

from torch import Tensor
from torch.nn import Module

from vcc_lightning.agents.base import LARGE_NETWORK, ROLES, Role
from vcc_lightning.agents.teacher import NetworkTeacher
from vcc_lightning.errors import InputError, format_labels
from vcc_lightning.storage.checkpoints import (
    extra_state,
    read_run,
    require_kind,
    require_same_settings,
    require_same_shapes,
    with_own_names,
)

if TYPE_CHECKING:
    from vcc_lightning.modules.communication import CommunicationModule

_PARTS = {"teacher": ("teacher", "teacher_standardizer", "density"), "learner": ("learner", "standardizer")}
Space = tuple[tuple[int, ...], list[str] | None]  # the shape of one hypothesis, and the names of its coordinates


def load_initial_agents(module: "CommunicationModule") -> tuple[Role, ...]:
    """Copy the agents of `init_from` with their units into an untrained module, and return their roles."""
    if module.init_from is None or module.plan:
        return ()
    (source, checkpoint), channel = read_run(module.init_from), module.channel
    roles: tuple[Role, ...] = (module.frozen,) if module.frozen else ROLES
    require_kind(checkpoint, type(module), source)
    require_same_meaning(module, checkpoint, source, roles)
    left_out = tuple(f"channel.{part}." for role, parts in _PARTS.items() if role not in roles for part in parts)

    def taken(state: Mapping[str, Any]) -> dict[str, Any]:
        return {
            name: own for name, own in state.items() if name.startswith("channel.") and not name.startswith(left_out)
        }

    saved = with_frozen(module, checkpoint["state_dict"])
    match_buffers(module, theirs := taken(saved))
    theirs = with_own_names(theirs, ours := taken(module.state_dict()))
    require_same_shapes(theirs, ours, source)
    # Parameters of the same shapes may still belong to another function.
    require_same_settings(checkpoint, module.hparams, roles, source)
    # A setting such as a fixed μ stays this run's own.
    fixed = {f"channel.{name}" for name, weight in channel.named_parameters(recurse=False) if not weight.requires_grad}
    channel.load_state_dict(
        {name.removeprefix("channel."): theirs[name] for name in theirs.keys() - fixed}, strict=False
    )
    for name, part in module.others.items():
        # An agent that the earlier run lacks starts from that run's first.
        kind, own = name.partition("_")[0], f"others.{name}."
        prefix = own if any(key.startswith(own) for key in saved) else f"channel.{kind}."
        if kind.replace("density", "teacher") in roles:
            part.load_state_dict({key.removeprefix(prefix): saved[key] for key in saved if key.startswith(prefix)})
    module.coordinates = module.coordinates or extra_state(checkpoint)["coordinates"]
    if "teacher" in roles:
        module.hparams["skip_connection"] = has_skip = getattr(channel.teacher, "skip", None) is not None
        if module.skip_connection not in (None, has_skip):
            raise InputError(
                f"model.skip_connection is {module.skip_connection}, but {source} was trained with {has_skip}"
            )
    return roles


def leave_out_frozen(module: "CommunicationModule", state: dict[str, Any]) -> None:
    """Replace in `state` the frozen parameters of large ready modules with checksums. The user has those modules."""
    given = [*(module.factories[role] for role in module.given), getattr(module.channel, "prior", None)]
    # Parameters that came from `init_from` are not in the user's own copy.
    parts = [part for part in given if isinstance(part, Module) and not module.init_from]
    frozen = {weight for part in parts for weight in part.parameters() if not weight.requires_grad}
    if sum(weight.numel() for weight in frozen) >= LARGE_NETWORK:
        names = [name for name, weight in module.named_parameters(remove_duplicate=False) if weight in frozen]
        state["_extra_state"]["left_out"] = {name: _checksum(state.pop(name)) for name in names}


def with_frozen(module: "CommunicationModule", state: Mapping[str, Any]) -> dict[str, Any]:
    """`state` under plain names, with the module's own parameters for those that `leave_out_frozen` took out."""
    left_out = with_own_names(state.get("_extra_state", {}).get("left_out", {}), {})
    own = with_own_names(module.state_dict(), {}) if left_out else {}
    for name, checksum in left_out.items():
        if name not in own or _checksum(own[name]) != checksum:
            raise InputError(
                f"the checkpoint leaves out the frozen {name}: pass again the model that it was trained with"
            )
    return with_own_names(state, {}) | {name: own[name] for name in left_out}


def _checksum(weight: Tensor) -> int:
    """Of about a thousand entries, in a precision that every device has."""
    return zlib.crc32(weight.detach().flatten()[:: 1 + weight.numel() // 1_000].float().cpu().numpy().tobytes())


def meaning_of(module: "CommunicationModule") -> dict[str, str]:
    """The settings that say what the agents' parameters mean, as a checkpoint keeps them."""
    return {"likelihood": module.likelihood.name, "channel": module.channel.meaning, "family": module.likelihood.family}


def require_same_meaning(
    module: "CommunicationModule", checkpoint: Mapping[str, Any], source: Path | str, roles: Collection[Role]
) -> None:
    """Refuse `checkpoint` unless its agents of `roles` have the module's channel, likelihood and kind of hypotheses."""
    for key, own in meaning_of(module).items():
        if own != (theirs := checkpoint["meaning"][key]) and key == "channel":
            raise InputError(f"{source} holds agents of another shape: it has {theirs}, and this model has {own}")
        if own != theirs and (key != "family" or "learner" in roles):
            raise InputError(
                f"model.{key.replace('family', 'covariance')} is {own}, but {source} was trained with {theirs}"
            )
    if not module.is_built:
        return
    saved, channel = extra_state(checkpoint), module.channel
    shape, observation_shape = (tuple(own or ()) for own in saved["shapes"])
    require_same_space((channel.shape, module.coordinates), (shape, saved["coordinates"]), source)
    if saved["attribute_values"] != module.attribute_values:
        raise InputError(f"the attributes' values are not those that {source} was trained on")
    if observation_shape != (channel.observation_shape or ()):
        raise InputError(f"the teacher's observations do not have the shape that {source} was trained on")


def require_same_space(given: Space, trained: Space, source: Path | str) -> None:
    """Refuse hypotheses of another shape than those of training, or with the same coordinates in another order."""
    (shape, names), (trained_shape, trained_names) = given, trained
    is_reordered = names and trained_names and names != trained_names and set(names) == set(trained_names)
    if shape != trained_shape or is_reordered:
        theirs, ours = (
            format_labels(own, 12, show=str) if own else f"shape [N, {str(list(size))[1:]}"
            for size, own in (given, trained)
        )
        raise InputError(f"the hypotheses have {theirs}, but {source} was trained on {ours}")


def match_buffers(module: "CommunicationModule", state: Mapping[str, Any]) -> None:
    """Give each built-in teacher the optional buffers that the module's `state` has, such as a skip connection."""
    for name, teacher in module.named_modules():
        if isinstance(teacher, NetworkTeacher):
            teacher.match_buffers(state, f"{name}.".replace("_orig_mod.", ""))
