"""Taking weights from a checkpoint into a CommunicationModule, and refusing those that would mean something else."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from vcc_lightning.agents.base import Role
from vcc_lightning.agents.teacher import NetworkTeacher
from vcc_lightning.channels.base import Channel
from vcc_lightning.errors import InputError, format_labels
from vcc_lightning.storage.checkpoints import extra_state, require_same_shapes, with_own_names

_PARTS = {"teacher": ("teacher", "teacher_standardizer", "density"), "learner": ("learner", "standardizer")}
Space = tuple[tuple[int, ...], list[str] | None]  # the shape of one hypothesis, and the names of its coordinates


def meaning_of(channel: Channel, likelihood: Any) -> dict[str, str]:
    """The settings that say what the agents' weights mean, as a checkpoint keeps them."""
    return {"channel": channel.meaning, "likelihood": likelihood.name, "family": likelihood.family}


def require_same_meaning(
    ours: Mapping[str, str], checkpoint: Mapping[str, Any], source: Path | str, *keys: str
) -> None:
    """Refuse `checkpoint` unless it agrees with `ours`, which is from `meaning_of`, on each of the `keys`."""
    for key in keys:
        own, theirs = ours[key], checkpoint["meaning"][key]
        if own != theirs and key == "channel":
            raise InputError(f"{source} holds agents of another shape: it has {theirs}, and this model has {own}")
        if own != theirs:
            raise InputError(
                f"model.{key.replace('family', 'covariance')} is {own}, but {source} was trained with {theirs}"
            )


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


def require_same_hypotheses(module: Any, checkpoint: Mapping[str, Any], source: Path | str) -> None:
    """Refuse `checkpoint` unless it was trained on the kind of hypotheses that the built `module` has."""
    saved, channel = extra_state(checkpoint), module.channel
    shape, observation_shape = (tuple(own or ()) for own in saved["shapes"])
    require_same_space((channel.shape, module.coordinates), (shape, saved["coordinates"]), source)
    if saved["attribute_values"] != module.attribute_values:
        raise InputError(f"the attributes' values are not those that {source} was trained on")
    if observation_shape != (channel.observation_shape or ()):
        raise InputError(f"the teacher's observations do not have the shape that {source} was trained on")


def match_buffers(channel: Channel, state: Mapping[str, Any]) -> None:
    """Give a built-in teacher the optional buffers that the module's `state` has, such as a skip connection."""
    for teacher in channel.teacher.modules():
        if isinstance(teacher, NetworkTeacher):
            names = [name for name, part in channel.named_modules(prefix="channel") if part is teacher]
            teacher.match_buffers(state, f"{names[0]}.".replace("_orig_mod.", ""))


def copy_agents(module: Any, checkpoint: Mapping[str, Any], roles: tuple[Role, ...], source: Path) -> None:
    """Give `module` the agents of `roles` from another run's `checkpoint`, with the units that they work in."""
    channel, meaning = module.channel, meaning_of(module.channel, module.likelihood)
    require_same_meaning(meaning, checkpoint, source, "likelihood", "channel", *(["family"] * ("learner" in roles)))
    require_same_hypotheses(module, checkpoint, source)
    left_out = tuple(f"channel.{part}." for role, parts in _PARTS.items() if role not in roles for part in parts)

    def taken(state: Mapping[str, Any]) -> dict[str, Any]:
        return {
            name: value
            for name, value in state.items()
            if name.startswith("channel.") and not name.startswith(left_out)
        }

    theirs = taken(with_own_names(checkpoint["state_dict"], {}))
    match_buffers(channel, theirs)
    theirs = with_own_names(theirs, ours := taken(module.state_dict()))
    require_same_shapes(theirs, ours, source)
    # A setting such as a fixed μ stays this run's own.
    fixed = {f"channel.{name}" for name, weight in channel.named_parameters(recurse=False) if not weight.requires_grad}
    channel.load_state_dict(
        {name.removeprefix("channel."): theirs[name] for name in theirs.keys() - fixed}, strict=False
    )
