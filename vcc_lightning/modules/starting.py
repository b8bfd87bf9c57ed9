"""Running a recipe's start for a CommunicationModule, without touching the weights that belong to the user."""

from contextlib import nullcontext
from copy import deepcopy
from functools import partial
from typing import Any

import torch

from vcc_lightning._utils.seeding import seeded_generator
from vcc_lightning.agents.base import ROLES, Role, eval_mode, trainable_parameters
from vcc_lightning.classical.em import SEARCH_POINTS
from vcc_lightning.errors import InputError
from vcc_lightning.recipes.base import Start
from vcc_lightning.recipes.fast import FastRecipe

# A ready teacher whose data tell less than this has no language to keep.
_UNTRAINED_NATS = 0.1
_TRIAL_ROWS = 500


def resolve_skip_connection(module: Any, wanted: bool | None, trained: tuple[Role, ...]) -> bool | None:
    """Whether the teacher will have a skip connection, given the setting `wanted`. None if another run decides."""
    recipe, channel = module.recipe, module.channel
    if "teacher" in trained or (module.init_from and module.frozen != "learner"):
        has_one = getattr(channel.teacher, "skip", None) is not None
        return has_one if trained else wanted
    can_skip = isinstance(recipe, FastRecipe) and recipe.can_skip(channel) and "teacher" not in module.ready
    if wanted and not can_skip:
        raise InputError(
            "model.skip_connection needs the fast recipe, single symbols, diagonal or spherical Gaussians, and a new "
            "MLPTeacher"
        )
    if can_skip:
        recipe.skip_connection = recipe.needs_skip(channel) if wanted is None else wanted
    return can_skip and recipe.skip_connection


def run_start(module: Any, trained: tuple[Role, ...]) -> None:
    """Run the start on rank 0 and, but for a large search, on its CPU, so that no device changes the result.

    `trained` are the agents that an earlier fit or a checkpoint has given their weights.
    """
    sample, steps = partial(module.source.sample, purpose="start"), module.total_steps
    fixed = {role for role in ROLES if not trainable_parameters(module.network(role))}
    kept, is_copy = {*trained, *fixed, *module.ready}, not module.channel.first_parameter.is_cpu

    def started() -> list[dict[str, Any]]:
        channel, recipe = module.channel, module.recipe
        if is_copy:
            channel, recipe = (part.cpu() for part in deepcopy((channel, recipe)))
        channel.fit_units(sample(SEARCH_POINTS), [role for role in ROLES if _takes_new_units(module, role, trained)])
        with eval_mode(channel) if kept else nullcontext():
            known = {*trained, *fixed}
            with torch.no_grad():
                if "teacher" in kept - known and not channel.is_silent(sample(_TRIAL_ROWS), _UNTRAINED_NATS):
                    known.add("teacher")
            generator, device = seeded_generator(module.source.seed, "starts"), module.trainer.strategy.root_device
            recipe.start(channel, Start(sample, generator, steps, known, kept, device))
        untouched = tuple(f"{role}." for role in kept) + tuple(
            name for name, weight in channel.named_parameters() if not weight.requires_grad
        )
        return [
            {name: value for name, value in channel.state_dict().items() if not name.startswith(untouched)},
            recipe.state_dict(),
        ]

    channel_state, recipe_state = module.ranks.run_on_rank_zero(started)
    if is_copy or not module.ranks.is_global_zero:
        module.channel.load_state_dict(channel_state, strict=False)
        module.recipe.load_state_dict(recipe_state)


def _takes_new_units(module: Any, role: Role, trained: tuple[Role, ...]) -> bool:
    """Whether that agent's inputs are to be standardised afresh. Trained weights need their old units."""
    standardizer = module.channel.teacher_standardizer if role == "teacher" else module.channel.standardizer
    is_wanted = role not in module.given_roles if module.standardise is None else module.standardise
    return is_wanted and role not in trained and not standardizer.is_fitted
