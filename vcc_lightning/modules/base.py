"""What both modules share: the objective, the optimiser, the start, and what a checkpoint holds."""

import inspect
import io
import math
import os
import warnings
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from copy import deepcopy
from functools import cached_property
from pathlib import Path
from typing import Any, ClassVar, Self, cast, get_args

import torch
from lightning.pytorch import LightningModule
from lightning.pytorch.cli import LRSchedulerCallable, OptimizerCallable
from lightning.pytorch.strategies import DDPStrategy
from lightning.pytorch.utilities import AttributeDict
from torch import Tensor, nn
from torch.optim import Optimizer

from vcc_lightning._lightning import is_running, ranks_of
from vcc_lightning._utils.devices import float64_device, has_float64
from vcc_lightning._utils.distributed import Ranks
from vcc_lightning._utils.files import is_url
from vcc_lightning._utils.recorded import RecordsArguments
from vcc_lightning.agents.base import ROLES, Role, trainable_parameters
from vcc_lightning.errors import InputError, RunError, require_one_of, require_positive
from vcc_lightning.modules.optimizers import RecipeScheduler, rebind_optimizer, scheduler_config, step_on_validation
from vcc_lightning.modules.tools import is_tuner, repeat_setup, stepping_batches
from vcc_lightning.objective import Objective
from vcc_lightning.recipes import RecipeName
from vcc_lightning.recipes.base import PeakRates
from vcc_lightning.storage.checkpoints import (
    is_on_lexicon,
    read_checkpoint,
    read_run,
    require_same_shapes,
    with_own_names,
)
from vcc_lightning.storage.descriptions import FACTORY_BASES, describe_factory, make_factory, same_description, to_plain
from vcc_lightning.storage.migrations import CHECKPOINT_FORMAT, upgrade


class AgentsModule(LightningModule, ABC):
    """The base of both modules. Its agents are built once the data or a checkpoint have given their shapes."""

    shares_weights: ClassVar[bool]  # whether all ranks train the same weights
    is_on_lexicon: ClassVar[bool]
    usual_steps: ClassVar[int]  # the schedules' length, where the run's length is not known
    fixed_settings: ClassVar[tuple[str, ...]]  # the settings that must equal those of a checkpoint that is loaded
    replaceable: ClassVar[tuple[str, ...]] = ROLES  # the arguments that may be objects which no checkpoint can hold

    def __init__(
        self,
        *,
        epsilon: float,
        delta: float,
        teacher: Any,
        learner: Any,
        recipe: str,
        teacher_learning_rate: float | None,
        learner_learning_rate: float | None,
        optimizer: OptimizerCallable | None,
        lr_scheduler: LRSchedulerCallable | None,
        init_from: str | None,
        frozen: Role | None,
        warm_start_ready: bool,
    ) -> None:
        super().__init__()
        self.objective = Objective(epsilon, delta)
        self._initial_objective = self.objective.as_dict()
        require_one_of("model.recipe", recipe, get_args(RecipeName))
        if frozen is not None:
            require_one_of("model.frozen", frozen, ROLES)
            if init_from is None:
                raise InputError(f"model.frozen needs model.init_from, the run whose {frozen} is to stay fixed")
        self.recipe_name: Any = recipe
        self.init_from, self.frozen = None if init_from is None else Path(init_from).expanduser(), frozen
        self._factories = {"teacher": teacher, "learner": learner, "optimizer": optimizer, "lr_scheduler": lr_scheduler}
        with warnings.catch_warnings():
            # A channel is a module, but the next line replaces it with its description.
            warnings.filterwarnings("ignore", "Attribute 'channel' is an instance of")
            self.save_hyperparameters(ignore=[role for role in ROLES if isinstance(self._factories[role], nn.Module)])
        self._make_hyperparameters_plain()
        self.teacher_learning_rate, self.learner_learning_rate = teacher_learning_rate, learner_learning_rate
        # The agents that only the optimiser may change.
        self.given_roles = [role for role in ROLES if isinstance(self._factories[role], nn.Module)]
        self.ready = [] if warm_start_ready else self.given_roles
        self._stage: str | None = None  # while a Trainer in this process runs the module
        self._set_by_hand: set[str] = set()  # ε or δ, if the user has set it since the last step

        self.ranks, self.is_built, self.is_logged_step = Ranks(), False, False
        self.last_good_checkpoint: str | None = None  # for the message, should the loss turn NaN
        # The terms of the loss before the first gradient step: empty until a Summary takes them, and None if none will.
        self.initial_terms: dict[str, float] | None = None
        self.is_summarised = False  # whether the Trainer has a Summary
        # Lightning's Tuner takes trial steps, and then restores the weights that the start gave.
        self.is_tuning = self._has_unused_start = False
        self._trained: tuple[Role, ...] = ()  # the agents whose weights are not random
        # A stock LightningCLI makes its --optimizer before there are agents, and torch refuses an empty one.
        self._placeholder = nn.Parameter(torch.empty(0))

    @property
    def epsilon(self) -> float:
        """ε. It may be set at any time, and counts from the next step."""
        return self.objective.epsilon

    @epsilon.setter
    def epsilon(self, value: float) -> None:
        self.set_weight("epsilon", value)
        self._set_by_hand.add("epsilon")

    @property
    def delta(self) -> float:
        """δ. It may be set at any time, and counts from the next step."""
        return self.objective.delta

    @delta.setter
    def delta(self, value: float) -> None:
        self.set_weight("delta", value)
        self._set_by_hand.add("delta")

    @property
    def teacher_learning_rate(self) -> float | None:
        """The teacher's peak learning rate, if it is not left to the recipe."""
        return self.hparams.get("teacher_learning_rate")

    @teacher_learning_rate.setter
    def teacher_learning_rate(self, rate: float | None) -> None:
        self._set_rate("teacher", rate)

    @property
    def learner_learning_rate(self) -> float | None:
        """The learner's peak learning rate, if it is not left to the recipe."""
        return self.hparams.get("learner_learning_rate")

    @learner_learning_rate.setter
    def learner_learning_rate(self, rate: float | None) -> None:
        self._set_rate("learner", rate)

    @property
    def given_peaks(self) -> PeakRates:
        return PeakRates(self.teacher_learning_rate, self.learner_learning_rate)

    @property
    def hparams_initial(self) -> AttributeDict:
        """The hyperparameters for loggers. Lightning's own copy lacks the shapes, and may hold objects."""
        return AttributeDict(deepcopy(dict(self.hparams)) | self._initial_objective)

    @property
    def teacher(self) -> nn.Module:
        """The network for q(d|h)."""
        return self.network("teacher")

    @property
    def learner(self) -> nn.Module:
        """The network for p(h|d)."""
        return self.network("learner")

    @abstractmethod
    def network(self, role: Role) -> nn.Module: ...

    @property
    def has_stopping_rule(self) -> bool:
        """Whether the run can be found to have converged, and so finish before the last step."""
        return False

    @cached_property
    def known_steps(self) -> int | None:
        """The run's length in steps, or None if only the clock or a callback can end it."""
        steps = stepping_batches(self.trainer)
        return max(1, int(steps)) if 0 <= steps < math.inf else None

    @property
    def total_steps(self) -> int:
        """The length that schedules follow."""
        return self.known_steps or self.usual_steps

    def require_built(self) -> None:
        if not self.is_built:
            raise InputError(f"this {type(self).__name__} has no agents yet: fit it, or load a checkpoint")

    def setup(self, stage: str) -> None:
        trainer = self.trainer
        if trainer.precision not in ("32-true", "64-true", "16-mixed", "bf16-mixed"):
            raise InputError(f"precision {trainer.precision} is too coarse for the objective: use a mixed one")
        if trainer.world_size > 1 and not isinstance(trainer.strategy, DDPStrategy):
            raise InputError(f"on several devices the strategy must be ddp; got {type(trainer.strategy).__name__}")
        self.ranks, self._stage = ranks_of(trainer.strategy), stage
        self._is_started, self._finite = False, torch.tensor(True)
        self.is_tuning = stage == "fit" and any(map(is_tuner, cast(Any, trainer).callbacks))
        vars(self).pop("known_steps", None)

    @abstractmethod
    def start(self, *, is_resumed: bool) -> None:
        """Prepare for a fit's first step, once any checkpoint is loaded."""

    def reschedule(self) -> None:
        """Fit the schedules of a start that was made for the Tuner to the run that follows."""

    def on_fit_start(self) -> None:
        self._start_once()
        if self._has_unused_start:
            vars(self).pop("known_steps", None)
            self.reschedule()
        self.is_tuning, self._has_unused_start, self._finite = False, False, torch.tensor(True)

    def _start_once(self) -> None:
        if self._is_started:
            return
        self._is_started, trainer = True, self.trainer
        is_resumed = bool(trainer.ckpt_path or (trainer.global_step and self._trained))
        self.load_initial_agents()
        self.start(is_resumed=is_resumed or self._has_unused_start)
        if not is_resumed:
            self.initial_terms = {} if self.is_summarised else None
            repeat_setup(trainer, self)
        self._trained, self._has_unused_start = ROLES, not is_resumed and (self.is_tuning or self._has_unused_start)

    def teardown(self, stage: str) -> None:
        self.is_summarised, self._stage = False, None

    def on_validation_start(self) -> None:
        self.load_initial_agents()

    on_test_start = on_predict_start = on_validation_start

    @abstractmethod
    def copy_agents(self, checkpoint: dict[str, Any], roles: tuple[Role, ...], source: Path) -> None:
        """Take the weights of `roles` from another run's checkpoint, with the units and buffers that they need."""

    def load_initial_agents(self) -> None:
        """Copy the agents of `init_from`, unless this module is trained already. So a resume does not need that run."""
        if self.init_from is None or self._trained:
            return
        (path, checkpoint), roles = read_run(self.init_from), (self.frozen,) if self.frozen else ROLES
        self._require_own_kind(checkpoint, path)
        self.copy_agents(checkpoint, roles, path)
        for role in roles:
            theirs, ours = (hparams.get(role) for hparams in (checkpoint["hyper_parameters"], self.hparams))
            # Weights of the same shapes may still belong to another function.
            if theirs and ours and not same_description(ours, theirs):
                raise InputError(f"model.{role} is {ours}, but {path} was trained with {theirs}")
        self._trained = roles

    @abstractmethod
    def recipe_optimizer(self, *, fused: bool) -> Optimizer:
        """Adam at the recipe's peak rates, with the teacher's weights in the first group and the learner's next."""

    @abstractmethod
    def recipe_rates(self) -> Sequence[float]:
        """The learning rate of each of that optimiser's groups, for the coming step."""

    def configure_optimizers(self) -> Any:
        # Lightning calls this hook first, and the warm start is what finds the recipe's rates.
        self._start_once()
        if self._factories["optimizer"] is None:
            # Lightning cannot clip a fused optimiser's gradients under mixed precision.
            fused = not (self.trainer.gradient_clip_val and "mixed" in self.trainer.precision)
            optimizer = self.recipe_optimizer(fused=fused)
        else:
            optimizer = self.factory("optimizer", OptimizerCallable)(trainable_parameters(self))
        if self._factories["lr_scheduler"] is not None:
            scheduler = self.factory("lr_scheduler", LRSchedulerCallable)(optimizer)
        elif self._factories["optimizer"] is None:
            scheduler = RecipeScheduler(optimizer, self.recipe_rates)
        else:
            return optimizer
        return {
            "optimizer": optimizer,
            "lr_scheduler": scheduler_config(scheduler, self.trainer, f"{self.logged_as('val')}/loss"),
        }

    def logged_as(self, stage: str) -> str:
        """The prefix under which the metrics of the `stage` "val" or "test" are logged."""
        return stage

    def on_validation_end(self) -> None:
        if self._stage == "fit" and not self.trainer.sanity_checking:
            step_on_validation(self.trainer)

    def on_train_start(self) -> None:
        # Only now does a resumed Trainer know its step.
        for config in self.trainer.lr_scheduler_configs:
            if isinstance(config.scheduler, RecipeScheduler):
                config.scheduler.step()

    def on_train_batch_start(self, batch: Any, batch_idx: int) -> None:
        # self.log is dear, so it is called only on steps that are written, or that a monitor may read.
        trainer, steps_taken = cast(Any, self.trainer), self.global_step + 1
        is_written = trainer.log_every_n_steps and steps_taken % trainer.log_every_n_steps == 0
        self.is_logged_step = bool(is_written or trainer.is_last_batch or steps_taken == trainer.max_steps)

    def on_train_batch_end(self, outputs: Any, batch: Any, batch_idx: int) -> None:
        # The answer is read only on logged steps, to spare a GPU the wait.
        self._finite = self._finite & outputs["loss"].isfinite() if outputs else self._finite
        self._set_by_hand.clear()
        if self.is_logged_step:
            self._require_finite(bool(self._finite))

    def on_train_end(self) -> None:
        self.require_finite_loss()

    @abstractmethod
    def trial_loss(self) -> Tensor:
        """The loss of this rank's present weights, which stay unchanged."""

    @torch.no_grad()
    def require_finite_loss(self) -> None:
        """Raise if any loss so far was not finite, or if the last step has ruined the weights."""
        self._require_finite(bool(self._finite) and bool(self.trial_loss().isfinite()))

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        checkpoint["format_version"] = CHECKPOINT_FORMAT
        # Under weight averaging, the state is that of a copy which was made before the first step.
        checkpoint["state_dict"]["_extra_state"] = self.get_extra_state()
        checkpoint["unsaved_agents"] = [name for name in self.replaceable if name not in self.hparams]
        # In torch 2.8 the scheduler of stochastic weight averaging saves a function, which `weights_only` refuses.
        averaging = checkpoint.get("callbacks", {}).get("StochasticWeightAveraging", {}).get("scheduler_state") or {}
        for scheduler in (*checkpoint.get("lr_schedulers", ()), averaging):
            scheduler.pop("anneal_func", None)

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        upgrade(checkpoint, "the checkpoint")
        self._require_own_kind(checkpoint, "the checkpoint")
        saved = checkpoint["hyper_parameters"]
        for name in self.fixed_settings:
            if name in saved and to_plain(saved[name], name) != self.hparams[name]:
                raise InputError(
                    f"model.{name} is {self.hparams[name]}, but the checkpoint was trained with {saved[name]}"
                )

    def get_extra_state(self) -> dict[str, Any]:
        """All that a fit changes besides tensors. Strategies that spawn processes bring back only the state dict."""
        return {
            "objective": self.objective.as_dict(),
            "initial_objective": self._initial_objective,
            "initial_terms": self.initial_terms,
        }

    def set_extra_state(self, state: dict[str, Any]) -> None:
        self._initial_objective, self.initial_terms = state["initial_objective"], state["initial_terms"]
        is_from_spawned_process = is_running(self) and not self._stage
        # On a resume, ε and δ come from the checkpoint, unless the user has changed them.
        for name, value in self.objective.as_dict().items():
            if is_from_spawned_process or (value == self._initial_objective[name] and name not in self._set_by_hand):
                self.set_weight(name, state["objective"][name])

    def __getstate__(self) -> dict[str, Any]:
        # A parser's factories cannot be pickled, and their descriptions can.
        factories = {name: self.hparams.get(name, given) for name, given in self._factories.items()}
        return super().__getstate__() | {"_factories": factories}

    @abstractmethod
    def fit_state(self, state: Mapping[str, Any]) -> Mapping[str, Any]:
        """Build the agents for `state` if there are none, and give them its precision. Returns this rank's part."""

    def load_state_dict(self, state_dict: Mapping[str, Any], strict: bool = True, assign: bool = False) -> Any:
        if not self.is_built:
            self._require_own_kind({"state_dict": state_dict}, "the state")
        state_dict = with_own_names(self.fit_state(with_own_names(state_dict, {})), self.state_dict())
        if strict:
            require_same_shapes(state_dict, self.state_dict(), "the checkpoint")
        self._trained, self._has_unused_start = ROLES, self._has_unused_start and is_running(self)
        return super().load_state_dict(state_dict, strict, assign)

    @classmethod
    def load_from_checkpoint(
        cls,
        checkpoint_path: Any,
        map_location: Any = None,
        hparams_file: Any = None,
        strict: bool | None = None,
        weights_only: bool | None = None,
        **kwargs: Any,
    ) -> Self:
        """Lightning's `load_from_checkpoint`, which here also takes a run's folder and checkpoints of earlier releases.

        An agent that was given as an object or a lambda is not in the checkpoint. Pass it again, as `teacher=...`.
        """
        checkpoint_path = cls._upgraded(checkpoint_path, kwargs, weights_only is not False)
        module = super().load_from_checkpoint(
            checkpoint_path, map_location, hparams_file, strict, weights_only, **kwargs
        )
        for name in kwargs.keys() & {"epsilon", "delta"}:
            setattr(module, name, kwargs[name])
        return module

    @abstractmethod
    def move_weights(self, device: torch.device) -> None:
        """Move all that is trained, and nothing else."""

    def to(self, *args: Any, **kwargs: Any) -> Self:
        """Move the module. A device without float64 gets only the weights, and all else stays on the CPU."""
        target = args[0] if len(args) == 1 and not kwargs else None
        if not isinstance(target, str | torch.device) or has_float64(torch.device(target)):
            return super().to(*args, **kwargs)
        super().to(float64_device(torch.device(target)))
        self.move_weights(torch.device(target))
        return self

    def factory(self, name: str, kind: Any) -> Callable[..., Any]:
        """The constructor's argument of that name, as a callable of that `kind`."""
        self._factories[name] = make_factory(self._factories[name], kind, name)
        return self._factories[name]

    def agent(self, role: Role, kind: Any, *shapes: Any) -> Any:
        """The network that the user gave, or a new one from the factory."""
        given = self._factories[role]
        return given if isinstance(given, nn.Module) else self.factory(role, kind)(*shapes)

    def finish_building(self) -> None:
        """Mark the agents as built, and give their weights to an optimiser that a stock LightningCLI has made."""
        if not self.is_built:
            del self._placeholder
        self.is_built = True
        if "configure_optimizers" in vars(self):
            rebind_optimizer(self.configure_optimizers(), list(self.parameters()))

    def logged_settings(self) -> dict[str, float]:
        groups = self.trainer.optimizers[0].param_groups
        rates = {"teacher_learning_rate": groups[0]["lr"], "learner_learning_rate": groups[len(groups) > 1]["lr"]}
        return {f"train/{name}": value for name, value in (self.objective.as_dict() | rates).items()}

    def set_weight(self, name: str, value: float) -> None:
        """Set "epsilon" or "delta" as a schedule does. Unlike a value set by hand, a checkpoint may replace it."""
        setattr(self.objective, name, value)
        self.hparams.update(self.objective.as_dict())

    def _set_rate(self, role: Role, rate: float | None) -> None:
        name = f"{role}_learning_rate"
        if (rate := to_plain(rate, f"model.{name}")) is not None:
            require_positive(f"model.{name}", rate)
            if self._factories["optimizer"] is not None:
                raise InputError(f"model.{name} is for the recipe: give model.optimizer its own lr")
        if rate is not None or name in self.hparams:
            self.hparams[name] = rate

    def _make_hyperparameters_plain(self) -> None:
        """Objects, Paths or NumPy numbers among them would break `weights_only` loading."""
        values = dict(self.hparams) | self.objective.as_dict()
        for name, base in FACTORY_BASES.items():
            if values.get(name) is not None and (described := describe_factory(values.pop(name), base)):
                values[name] = described
        for name in ("channel", "likelihood"):
            if isinstance(values.get(name), RecordsArguments):
                given = values.pop(name)
                # A class that cannot be imported is passed again to load_from_checkpoint, as a ready agent is.
                with suppress(InputError):
                    values[name] = to_plain(given, name)
        for name, value in values.items():
            # A subclass answers for its own arguments.
            with suppress(InputError):
                values[name] = to_plain(value, name)
        if type(self).__init__.__module__.startswith(f"{__package__}."):
            # These constructors take descriptions as they are, and need no parser to be loaded.
            values.pop("_instantiator", None)
        self.hparams.clear()
        self.hparams.update(values)

    @classmethod
    def _upgraded(cls, run: Any, given: Mapping[str, Any], weights_only: bool) -> io.BytesIO:
        if isinstance(run, str | os.PathLike) and not is_url(run):
            path, checkpoint = read_run(run, weights_only=weights_only)
        else:
            path, checkpoint = run, read_checkpoint(run, weights_only=weights_only)
        cls._require_own_kind(checkpoint, path)
        takes = inspect.signature(cls).parameters
        if missing := [role for role in checkpoint.get("unsaved_agents", ()) if role in takes and role not in given]:
            raise InputError(
                f"the {missing[0]} of {path} was given as an object or a function, which a checkpoint cannot hold: "
                f"pass it again, as in {cls.__name__}.load_from_checkpoint(path, {missing[0]}=...)"
            )
        torch.save(checkpoint, file := io.BytesIO())
        file.seek(0)
        return file

    @classmethod
    def _require_own_kind(cls, checkpoint: Mapping[str, Any], source: Path | str) -> None:
        if is_on_lexicon(checkpoint) != cls.is_on_lexicon:
            other = "CommunicationModule" if cls.is_on_lexicon else "LexiconModule"
            raise InputError(f"{source} is that of a {other}, and does not fit a {cls.__name__}")

    def _require_finite(self, finite: bool) -> None:
        # A search for a learning rate is meant to go too far.
        if not self.is_tuning and self.ranks.all_reduce_any(not finite):
            kept = f" The last good checkpoint is {self.last_good_checkpoint}." if self.last_good_checkpoint else ""
            rates = "model.teacher_learning_rate and model.learner_learning_rate"
            raise RunError(
                f"the loss turned NaN or infinite by step {self.global_step}.{kept} Try a smaller "
                f"{rates if self._factories['optimizer'] is None else 'lr in model.optimizer'}."
            )
