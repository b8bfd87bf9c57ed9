"""Running the start of a CommunicationModule's fit, without touching the parameters that belong to the user."""

import warnings
from contextlib import nullcontext
from copy import deepcopy
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Any

import torch
from lightning.pytorch.callbacks import LearningRateFinder

from vcc_lightning._lightning import is_running
from vcc_lightning._utils.seeding import seeded_generator
from vcc_lightning.agents.base import ROLES, Role, eval_mode, partner_of, trainable_parameters
from vcc_lightning.channels.messages import Messages
from vcc_lightning.classical.em import SEARCH_POINTS
from vcc_lightning.errors import InputError, ResultWarning
from vcc_lightning.marginals import MANY_COORDINATES
from vcc_lightning.modules.pairs import channel_of
from vcc_lightning.modules.tools import callback_of, repeat_setup
from vcc_lightning.modules.transfer import load_initial_agents
from vcc_lightning.recipes.choice import start_agents
from vcc_lightning.recipes.plan import Plan, Start
from vcc_lightning.recipes.symbols import can_skip
from vcc_lightning.recipes.warm_start import is_small

if TYPE_CHECKING:
    from vcc_lightning.modules.communication import CommunicationModule

# A ready teacher whose data tell less than this has no language to keep.
_UNTRAINED_NATS, _TRIAL_ROWS = 0.1, 64
_LEAST_TUNED_SHARE = 0.1


def start_once(module: "CommunicationModule") -> Plan:
    """The plan of the present fit. The start runs, unless the fit is resumed or the start has just run."""
    trainer, plan = module.trainer, module.plan
    if plan is None or not (trainer.ckpt_path or trainer.global_step or plan.opening_steps is None):
        plan = _start(module, ROLES if plan else load_initial_agents(module))
        adopt_plan(module, plan)
        repeat_setup(trainer, module)
        if getattr(module.channel, "learn_prior", False) and module.delta:
            module.ranks.print(
                "With a learned data prior, μ follows the teacher: model.delta does not change the optimum."
            )
        if module.hparams["skip_connection"]:
            module.ranks.print("The teacher has a skip connection, on top of its network: see model.skip_connection.")
    if plan.annealed_from and callback_of(trainer, LearningRateFinder):
        raise InputError(
            "lr_find needs one fixed loss, and this model's is annealed. Its recipe sets the rates from the "
            "networks' sizes: to try others, sweep model.teacher_learning_rate and model.learner_learning_rate"
        )
    return plan


def adopt_plan(module: "CommunicationModule", plan: Plan | None) -> None:
    """Give `module` a `plan` from a start or a checkpoint, with the settings that it has resolved."""
    module.plan = plan
    if plan:
        module.hparams["skip_connection"] = getattr(module.teacher, "skip", None) is not None
    if plan and plan.estimator and isinstance(module.channel, Messages) and module.channel.estimator == "auto":
        module.channel.use_estimator(plan.estimator)


def wants_skip_connection(module: "CommunicationModule") -> bool | None:
    """Whether the teacher will have a skip connection. None if the run `init_from` decides."""
    channel, wanted = module.channel, module.skip_connection
    if module.plan or (module.init_from and module.frozen != "learner"):
        return getattr(channel.teacher, "skip", None) is not None if module.plan else wanted
    is_possible = (
        can_skip(channel, module.exact_teacher) and "teacher" not in module.ready and not module.source.datum_shape
    )
    if wanted and not is_possible:
        raise InputError(
            "model.skip_connection needs the fast recipe, single symbols, diagonal or spherical Gaussians, and a new "
            "MLPTeacher"
        )
    # In many coordinates, imitation is slow.
    return is_possible and (
        channel.dimension >= MANY_COORDINATES and not is_small(channel.teacher) if wanted is None else wanted
    )


def tuned_rates(module: "CommunicationModule", rate: float) -> dict[str, float]:
    """Both agents' peak learning rates, if the teacher's is to be `rate`."""
    teacher, learner = (module.plan and module.plan.peaks) or (rate, rate)
    # The Tuner divides each change of the loss by that of the rate, so at tiny rates the batches' noise wins.
    finder = callback_of(module.trainer, LearningRateFinder) if is_running(module) else None
    if finder and rate < _LEAST_TUNED_SHARE * teacher:
        warnings.warn(
            f"lr_find's {rate:.0e} comes from noise, so the recipe's {teacher:.0e} stays", ResultWarning, stacklevel=3
        )
        rate = teacher
    return {"teacher_learning_rate": float(rate), "learner_learning_rate": float(rate) * learner / teacher}


def _start(module: "CommunicationModule", trained: tuple[Role, ...]) -> Plan:
    """Start on rank 0, and send the result to the other ranks. The `trained` agents come from an earlier fit."""
    sample, device = partial(module.source.sample, purpose="start"), module.trainer.strategy.root_device
    known = {*trained, *(role for role in ROLES if not trainable_parameters(getattr(module, role)))}
    kept, parts = {*known, *module.ready}, torch.nn.ModuleList([module.channel, module.exact_teacher, module.others])  # type: ignore[list-item]
    # EM's starts work in float64 with the CPU's generators.
    is_copy = module.exact_teacher is not None and not module.channel.anchor.is_cpu
    untouched = (
        *(f"0.{role}." for role in kept),
        *(name for name, own in parts.named_parameters() if not own.requires_grad),
    )

    def started() -> tuple[Plan, dict[str, Any]]:
        own: Any = deepcopy(parts).cpu() if is_copy else parts
        channel = own[0]
        channel.fit_units(
            sample(SEARCH_POINTS), [role for role in ROLES if role not in trained and _takes_units(module, role)]
        )
        with eval_mode(channel) if kept else nullcontext():
            if "teacher" in kept - known and not channel.is_silent(
                sample(_TRIAL_ROWS).to(channel.standardizer.centre.device), _UNTRAINED_NATS
            ):
                known.add("teacher")
            generator, skips = seeded_generator(module.source.seed, "starts"), bool(module.hparams["skip_connection"])
            has_data, has_population = bool(module.source.datum_shape), bool(module.others)
            start = Start(module.objective, sample, generator, known, kept, device, skips, has_data, has_population)
            plan = start_agents(module.recipe, channel, own[1], start)
            for role, number in module.population.agents[2:]:
                pair = channel_of(module, number * (role == "teacher"), number * (role == "learner"))
                start_agents(module.recipe, pair, None, replace(start, kept={*kept, partner_of(role)}))
        is_sent = is_copy or module.ranks.world_size > 1
        return plan, {
            name: value.cpu()
            for name, value in own.state_dict().items()
            if is_sent and torch.is_tensor(value) and not name.startswith(untouched)
        }

    plan, state = module.ranks.run_on_rank_zero(started)
    if is_copy or not module.ranks.is_global_zero:
        parts.load_state_dict(state, strict=False)
    return plan


def _takes_units(module: "CommunicationModule", role: Role) -> bool:
    """Whether that agent's inputs are to be standardised afresh. An agent from another fit keeps the units of that."""
    standardizer = module.channel.teacher_standardizer if role == "teacher" else module.channel.standardizer
    return (
        role not in module.given if module.standardise is None else module.standardise
    ) and not standardizer.is_fitted
