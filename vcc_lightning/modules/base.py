"""What both modules share: ε and δ, the agents that the user gave, and Lightning's hooks for saving and loading."""

import warnings
from collections.abc import Iterator, Mapping
from copy import deepcopy
from multiprocessing import parent_process
from pathlib import Path
from typing import Any, ClassVar, Self, get_args

import torch
from lightning.pytorch import LightningModule
from lightning.pytorch.strategies import DDPStrategy
from lightning.pytorch.utilities import AttributeDict
from torch import nn

from vcc_lightning._lightning import is_running, ranks_running
from vcc_lightning._utils.distributed import Ranks
from vcc_lightning._utils.float64 import convert_networks, has_float64
from vcc_lightning.agents.base import ROLES, Role
from vcc_lightning.errors import InputError, require_one_of
from vcc_lightning.modules.optimizers import RecipeScheduler, require_valid_rates, step_on_validation
from vcc_lightning.modules.tools import stepping_batches
from vcc_lightning.objective import Objective
from vcc_lightning.recipes.plan import RecipeName
from vcc_lightning.storage import checkpoints
from vcc_lightning.storage.descriptions import plain_hyperparameters
from vcc_lightning.storage.migrations import upgrade


def _objective_property(name: str, symbol: str) -> Any:
    def set_value(module: "AgentsModule", value: float) -> None:
        setattr(module.objective, name, value)
        module.hparams.update(module.objective.as_dict())
        module.set_by_hand.update([] if is_running(module) else [name])

    doc = f"{symbol}. It may be set at any time, and counts from the next step."
    return property(lambda module: getattr(module.objective, name), set_value, doc=doc)


class AgentsModule(LightningModule):
    """The base of both modules. Their agents are built once the data or a checkpoint have given the shapes."""

    is_on_lexicon: ClassVar[bool]
    usual_steps: ClassVar[int]  # the schedules' length, where the run's length is not known
    fixed_settings: ClassVar[tuple[str, ...]]  # the settings that must equal those of a checkpoint that is loaded
    is_built: bool  # whether there are agents
    source: Any  # of the hypotheses, while a Trainer in this process runs the module
    epsilon: float = _objective_property("epsilon", "ε")
    delta: float = _objective_property("delta", "δ")

    def __init__(
        self,
        epsilon: float,
        delta: float,
        recipe: RecipeName,
        init_from: str | None,
        frozen: Role | None,
        warm_start_ready: bool,
        rates: dict[str, float | None],
        factories: dict[str, Any],
    ) -> None:
        super().__init__()
        require_one_of("model.recipe", recipe, get_args(RecipeName))
        if frozen is not None:
            require_one_of("model.frozen", frozen, ROLES)
            if init_from is None:
                raise InputError(f"model.frozen needs model.init_from, the run whose {frozen} is to stay fixed")
        self.objective, self.recipe, self.factories = Objective(epsilon, delta), recipe, factories
        self.initial_objective, self.set_by_hand = self.objective.as_dict(), set[str]()
        self.init_from, self.frozen = None if init_from is None else Path(init_from).expanduser(), frozen
        self.given = [role for role in ROLES if isinstance(factories[role], nn.Module)]
        self.ready = [] if warm_start_ready else self.given  # the agents that only the optimiser may change
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Attribute 'channel' is an instance of")
            self.save_hyperparameters(ignore=[*self.given, "rates", "factories"])
        values = (
            dict(self.hparams) | self.objective.as_dict() | {f"{role}_learning_rate": rates[role] for role in ROLES}
        )
        self.hparams.clear()
        self.hparams.update(
            plain_hyperparameters(values, keeps_parser=not type(self).__init__.__module__.startswith(f"{__package__}."))
        )
        require_valid_rates(rates, self.hparams.get("optimizer", factories["optimizer"]))

    @property
    def hparams_initial(self) -> AttributeDict:
        """The hyperparameters for loggers. Lightning's own copy lacks the shapes, and may hold objects."""
        return AttributeDict(deepcopy(dict(self.hparams)) | self.initial_objective)

    @property
    def ranks(self) -> Ranks:
        return ranks_running(self)

    @property
    def known_steps(self) -> int | None:
        """The run's length in steps, or None if only the clock or a callback can end it."""
        return stepping_batches(self.trainer, self.source.batches_per_pass)

    def require_built(self, advice: str = "fit it, or load a checkpoint") -> None:
        if not self.is_built:
            raise InputError(f"this {type(self).__name__} has no agents yet: {advice}")

    def parameters(self, recurse: bool = True) -> Iterator[nn.Parameter]:
        # ddp_spawn lists the parameters in each new process, before `setup` has built the agents.
        if parent_process() is None:
            self.require_built("give its optimiser as the argument `optimizer`, or under a CLI as --model.optimizer")
        return super().parameters(recurse)

    def setup(self, stage: str) -> None:
        trainer = self.trainer
        if trainer.precision not in ("32-true", "64-true", "16-mixed", "bf16-mixed"):
            raise InputError(f"trainer.precision {trainer.precision} is too coarse for the objective: use a mixed one")
        if trainer.world_size > 1 and not isinstance(trainer.strategy, DDPStrategy):
            raise InputError(f"on several devices the strategy must be ddp; got {type(trainer.strategy).__name__}")

    def teardown(self, stage: str) -> None:
        del self.source

    def on_train_start(self) -> None:
        self.set_by_hand.clear()
        # Only now does a resumed Trainer know its step.
        for config in self.trainer.lr_scheduler_configs:
            if isinstance(config.scheduler, RecipeScheduler):
                config.scheduler.step()

    def on_validation_end(self) -> None:
        step_on_validation(self.trainer)

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        unsaved = [name for name in self.factories if name not in (*self.hparams, "optimizer", "lr_scheduler")]
        checkpoints.complete_checkpoint(checkpoint, self.get_extra_state(), unsaved)

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        upgrade(checkpoint, "the checkpoint")
        checkpoints.require_kind(checkpoint, type(self), "the checkpoint")
        checkpoints.require_same_settings(checkpoint, self.hparams, self.fixed_settings, "the checkpoint")

    def get_extra_state(self) -> dict[str, Any]:
        """All that a fit changes besides tensors. Strategies that spawn processes bring back only the state dict."""
        return {"objective": self.objective.as_dict(), "initial_objective": dict(self.initial_objective)}

    def set_extra_state(self, state: dict[str, Any]) -> None:
        self.initial_objective.update(state["initial_objective"])
        is_from_spawned_process = is_running(self) and not hasattr(self, "source")
        # On a resume, ε and δ come from the checkpoint, unless the user has changed them.
        for name, value in self.objective.as_dict().items():
            if is_from_spawned_process or (value == self.initial_objective[name] and name not in self.set_by_hand):
                setattr(self.objective, name, state["objective"][name])
        self.hparams.update(self.objective.as_dict())

    def load_state_dict(self, state_dict: Mapping[str, Any], strict: bool = True, assign: bool = False) -> Any:
        state_dict = checkpoints.with_own_names(state_dict, self.state_dict())
        if strict:
            checkpoints.require_same_shapes(state_dict, self.state_dict(), "the checkpoint")
        return super().load_state_dict(state_dict, strict, assign)

    @classmethod
    def load_from_checkpoint(cls, checkpoint_path: Any, *options: Any, **kwargs: Any) -> Self:
        """Lightning's `load_from_checkpoint`, which here also takes a run's folder and checkpoints of earlier releases.

        An agent that was given as an object or a lambda is not in the checkpoint. Pass it again, as `teacher=...`.
        """
        file = checkpoints.checked_copy(
            checkpoint_path, cls, kwargs, weights_only=kwargs.get("weights_only") is not False
        )
        module = super().load_from_checkpoint(file, *options, **kwargs)
        for name in kwargs.keys() & module.initial_objective.keys():
            setattr(module, name, kwargs[name])
        return module

    def to(self, *args: Any, **kwargs: Any) -> Self:
        """Move the module. A device without float64 gets only the networks, and the rest stays on the CPU."""
        target = args[0] if len(args) == 1 and not kwargs else None
        if not isinstance(target, str | torch.device) or has_float64(torch.device(target)):
            return super().to(*args, **kwargs)
        convert_networks(super().to("cpu"), torch.device(target))
        return self

    def __getstate__(self) -> dict[str, Any]:
        # A copy must not take the user's data along. A parser's factories cannot be pickled, and descriptions can.
        state = {name: value for name, value in super().__getstate__().items() if name != "source"}
        return state | {"factories": {name: self.hparams.get(name, given) for name, given in self.factories.items()}}
