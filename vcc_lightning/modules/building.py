"""The base of CommunicationModule: building the agents for the data's shapes, the optimiser, saving and loading."""

import math
import warnings
from collections.abc import Mapping
from dataclasses import asdict
from functools import cached_property
from pathlib import Path
from typing import Any, ClassVar, cast

import torch
from lightning.pytorch.callbacks import LearningRateFinder
from torch import Tensor, nn
from torch.optim import Optimizer

from vcc_lightning._utils.devices import has_float64
from vcc_lightning.agents.base import ROLES, Role, eval_mode, trainable_parameters
from vcc_lightning.agents.formats import DataSize, dimension_of
from vcc_lightning.agents.likelihoods import Family, Likelihood
from vcc_lightning.channels.base import Channel
from vcc_lightning.channels.flags import CHANNEL_FLAGS
from vcc_lightning.datamodules.hypotheses import HypothesisDataModule, HypothesisSource, Split
from vcc_lightning.datamodules.loaders import rows_of, source_of
from vcc_lightning.errors import InputError, ResultWarning
from vcc_lightning.metrics import ObjectiveMetric
from vcc_lightning.modules import checks, transfer
from vcc_lightning.modules.base import AgentsModule
from vcc_lightning.modules.best_response import BestResponse
from vcc_lightning.modules.queries import as_attributes, as_points
from vcc_lightning.modules.starting import resolve_skip_connection, run_start
from vcc_lightning.modules.tools import repeat_setup, stepping_batches
from vcc_lightning.recipes.annealing import AnnealingRecipe
from vcc_lightning.recipes.base import OneCycleRecipe
from vcc_lightning.recipes.choice import recipe_for
from vcc_lightning.recipes.plateau import Plateau
from vcc_lightning.storage.checkpoints import extra_state, read_run
from vcc_lightning.tables.images import Hypotheses

# A run of unknown length keeps the small rates that the recipe has this far into its usual length.
_OPEN_END = 0.9
_LEAST_TUNED_SHARE = 0.1


class ChannelModule(AgentsModule):
    """A module whose agents are joined by a Channel."""

    shares_weights, is_on_lexicon, usual_steps = True, False, 2_000
    fixed_settings = (*reversed(CHANNEL_FLAGS), "likelihood", "covariance", "candidates", "channel", "recipe")
    replaceable = (*ROLES, "channel", "likelihood")
    factory_kinds: ClassVar[dict[str, Any]]  # the annotations of the arguments `teacher` and `learner`
    channel: Channel
    likelihood: Likelihood
    standardise: bool | None
    skip_connection: bool | None
    stop_early: bool
    source: HypothesisSource  # while a Trainer runs the module
    plateau: Plateau | None = None  # under `stop_early`
    split: Split | None = None  # of the table that the agents were trained on

    def declare(self, shape: Any, observation_shape: Any, attribute_values: Any) -> None:
        """Take the shapes and the values that the user declared, and build the agents if those are complete."""
        self.coordinates: list[str] | None = None  # their names, if the data had any
        self.attribute_values = checks.declared_values(attribute_values, self.likelihood)  # in `infer`'s order
        self._best_response = BestResponse(self.objective)
        self._largest_batch = 0  # the most rows that are known to fit in memory
        if shape is not None and (self.attribute_values or not self.likelihood.takes_attributes):
            observed = observation_shape and checks.checked_shape(observation_shape, "observation_shape")
            self._build(checks.checked_shape(shape, "hypothesis_shape"), observed, self.dtype)

    def setup(self, stage: str) -> None:
        super().setup(stage)
        self.source = source = source_of(self.trainer, stage)
        vars(self).pop("transfer_batch_to_device", None)
        if not has_float64(self.trainer.strategy.root_device):
            # Hypotheses are standardised in float64. As a method, this hook would make Lightning warn on every device.
            vars(self)["transfer_batch_to_device"] = _leave_on_cpu
        dtype: Any = torch.float64 if self.trainer.precision == "64-true" else self.dtype
        if not self.is_built:
            self.attribute_values = self.attribute_values or checks.values_in(source, self.likelihood)
            self._build(source.shape, source.observation_shape, dtype)
        elif not self._trained:
            self._cast(self._keeping_digits(dtype))
        if stage == "fit" or isinstance(source, HypothesisDataModule):
            own = self.channel.shape, self.coordinates
            transfer.require_same_space((source.shape, source.coordinates), own, "the model")
        self.coordinates = self.coordinates or source.coordinates
        if trained_on := self.split if self._trained else self._initial_split():
            self.split = trained_on
            source.keep_split(trained_on)
        if stage != "fit":
            return
        self.split = source.split or self.split
        if isinstance(self.recipe, AnnealingRecipe) and any(
            isinstance(own, LearningRateFinder) for own in cast(Any, self.trainer).callbacks
        ):
            raise InputError(
                "lr_find needs one fixed loss, and this model's is annealed. Its recipe sets the rates from the "
                "networks' sizes: to try others, sweep model.teacher_learning_rate and model.learner_learning_rate"
            )
        checks.require_trainable(source, self.channel, self.epsilon, self.ranks)
        if isinstance(source, HypothesisDataModule) and self.trainer.strategy.root_device.type == "cpu":
            # An epoch's batch has no more rows than the table.
            rows = len(source.batch(0)) if source.counts_epochs and source.batches_per_pass else source.batch_size
            self._require_batch_fits(rows // self.ranks.world_size, "data.batch_size")
        self.hparams["skip_connection"] = resolve_skip_connection(self, self.skip_connection, self._trained)
        self._latest, self._were_finite = source.sample(max(2, self.likelihood.candidates), "trial"), torch.tensor(True)
        self.fixed_roles = [role for role in ROLES if not trainable_parameters(self.network(role))]
        repeat_setup(self.trainer, self)

    def _initial_split(self) -> Split | None:
        """The split of the run `init_from`. That run may be gone if this one is being resumed."""
        return (
            extra_state(read_run(self.init_from)[1]).get("split")
            if self.init_from and self.init_from.exists()
            else None
        )

    def logged_as(self, stage: str) -> str:
        own, trained = self.source.split, self.split
        is_seen = own and trained and own["fingerprint"] == trained["fingerprint"] and not own["holdout"]
        return "training_rows" if is_seen else stage

    def start(self, *, is_resumed: bool) -> None:
        if getattr(self.channel, "learn_prior", False) and self.delta:
            self.ranks.print(
                "With a learned data prior, μ follows the teacher: model.delta does not change the optimum."
            )
        if not is_resumed:
            run_start(self, self._trained)
        self.hparams["skip_connection"] = has_skip = getattr(self.channel.teacher, "skip", None) is not None
        if has_skip:
            self.ranks.print("The teacher has a skip connection, on top of its network: see model.skip_connection.")
        if not (is_resumed and self.stop_early and self.plateau and self.plateau.steps == self.total_steps):
            self.plateau = Plateau(self.total_steps) if self.stop_early else None
        elif self._saved_step >= self.plateau.last_step:
            self.trainer.should_stop = True

    def reschedule(self) -> None:
        self.recipe.set_length(self.total_steps)
        self.plateau = Plateau(self.total_steps) if self.stop_early else None

    def teardown(self, stage: str) -> None:
        super().teardown(stage)
        vars(self).pop("source", None)

    def __getstate__(self) -> dict[str, Any]:
        # A copy must not take the user's data and loaders along.
        return {name: value for name, value in super().__getstate__().items() if name != "source"}

    def network(self, role: Role) -> nn.Module:
        if not self.is_built and isinstance(self._factories[role], nn.Module):
            return self._factories[role]
        self.require_built()
        return getattr(self.channel, role)

    def rows_of(self, batch: Any) -> Tensor:
        """A loader's `batch` as rows [N, D], or with observations [N, D + O]."""
        rows = rows_of(batch, (self.channel.shape, self.channel.observation_shape))[0]
        self._require_batch_fits(len(rows), "the loader's batch_size")
        return rows.to(self.device)

    def take_batch(self, batch: Any) -> Tensor:
        """Check a training `batch`, and return its whole games as rows."""
        rows = self.rows_of(batch)
        if rows.is_cpu:
            checks.checked_rows(rows, self.channel)
        else:
            # To look at a batch on a GPU is to wait for the GPU, so there the answer is read only on logged steps.
            self._were_finite = self._were_finite & rows.isfinite().all()
            if self.is_logged_step and not self._were_finite:
                raise InputError(f"a batch up to step {self.global_step + 1:,} has NaN or infinite hypotheses")
        rows = self.channel.whole_games(rows)
        self._latest = rows if len(rows) else self._latest
        return rows

    def as_rows(self, given: Any, *, for_teacher: bool) -> Tensor:
        """The hypotheses that a user passed to `teach`, or as candidates to `infer`, as checked rows [N, D]."""
        self.require_built()
        if for_teacher and self.channel.observation_shape:
            rows = as_points(given, self.channel.observation_shape, None)
        elif self.attribute_values:
            rows = as_attributes(given, self.attribute_values, self.coordinates)
        else:
            rows = checks.checked_rows(as_points(given, self.channel.shape, self.coordinates), self.channel)
        self._require_batch_fits(len(rows), "the number of hypotheses in one call")
        return rows.to(self.device)

    @property
    def has_best_response(self) -> bool:
        return self.channel.has_best_response and self._best_response.is_solved

    def solve_potentials(self, source: HypothesisSource) -> None:
        """Solve the best response's potentials on a sample of ν, if δ > 0."""
        self._best_response.solve(self.channel, source)

    def best_response(self, hypotheses: Hypotheses) -> Tensor:
        """q(d|h) [N, K] of the best teacher for the trained learner, in float64 on the CPU."""
        return self._best_response(self.channel, hypotheses)

    @property
    def has_stopping_rule(self) -> bool:
        return self.stop_early

    @cached_property
    def known_steps(self) -> int | None:
        # An IterableDataset does not tell its length, but the warm start's sample has reached its end.
        steps = stepping_batches(self.trainer, self.source.batches_per_pass)
        return max(1, int(steps)) if 0 <= steps < math.inf else None

    @property
    def learning_rate(self) -> float | None:
        """The rate that `Tuner.lr_find` sets: the teacher's peak. The learner's keeps the recipe's ratio to it."""
        return self.teacher_learning_rate

    @learning_rate.setter
    def learning_rate(self, rate: float) -> None:
        recipe = getattr(self, "recipe", None)
        teacher, learner = recipe.peaks if isinstance(recipe, OneCycleRecipe) else (None, None)
        # The Tuner divides each change of the loss by that of the rate, so at tiny rates the batches' noise wins.
        if self.is_tuning and teacher and rate < _LEAST_TUNED_SHARE * teacher:
            warnings.warn(
                f"lr_find's {rate:.0e} comes from noise, so the recipe's {teacher:.0e} stays",
                ResultWarning,
                stacklevel=2,
            )
            rate = teacher
        self.teacher_learning_rate, self.learner_learning_rate = rate, rate * (learner or 1) / (teacher or 1)

    def recipe_optimizer(self, *, fused: bool) -> Optimizer:
        self.recipe.given_peaks = self.given_peaks
        weights = (self.channel.teacher.parameters(), self.channel.learner.parameters(), self.channel.own_parameters())
        groups = [{"params": group, "lr": rate} for group, rate in zip(weights, self.recipe.peak_rates, strict=True)]
        return torch.optim.Adam(groups, betas=self.recipe.adam_betas, fused=fused)

    def recipe_rates(self) -> list[float]:
        self.recipe.given_peaks = self.given_peaks
        last = self.known_steps - 1 if self.known_steps else int(_OPEN_END * self.total_steps)
        share = self.plateau.rate_share(self.global_step) if self.plateau else 1
        return [share * rate for rate in self.recipe.rates(min(self.global_step, last), self.total_steps)]

    def trial_loss(self) -> Tensor:
        metric, rows = ObjectiveMetric(self.objective).to(self.device), self.channel.whole_games(self._latest)
        with eval_mode(self.channel):
            metric.score(self.channel, rows.to(self.device), int(not self.channel.scores_exactly), torch.Generator())
        return metric.compute()["loss"]

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        if self._stage == "fit":
            self.solve_potentials(self.source)
        super().on_save_checkpoint(checkpoint)
        checkpoint["meaning"] = transfer.meaning_of(self.channel, self.likelihood)

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        super().on_load_checkpoint(checkpoint)
        if self.is_built:
            transfer.require_same_hypotheses(self, checkpoint, "the checkpoint")
        meaning = transfer.meaning_of(self.channel, self.likelihood)
        transfer.require_same_meaning(meaning, checkpoint, "the checkpoint", *meaning)
        self._saved_step = checkpoint["global_step"]

    def copy_agents(self, checkpoint: dict[str, Any], roles: tuple[Role, ...], source: Path) -> None:
        transfer.copy_agents(self, checkpoint, roles, source)
        self.coordinates = self.coordinates or extra_state(checkpoint)["coordinates"]
        if "teacher" in roles:
            self.hparams["skip_connection"] = has_one = getattr(self.channel.teacher, "skip", None) is not None
            if self.skip_connection not in (None, has_one):
                raise InputError(
                    f"model.skip_connection is {self.skip_connection}, but {source} was trained with {has_one}"
                )

    def get_extra_state(self) -> dict[str, Any]:
        channel, parts = self.channel, {"channel": self.channel, "likelihood": self.likelihood}
        return super().get_extra_state() | {
            "shapes": (channel.shape, channel.observation_shape) if self.is_built else None,
            "coordinates": self.coordinates,
            "attribute_values": self.attribute_values,
            "split": self.split,
            "potentials": self._best_response.potentials,
            "plateau": self.plateau and asdict(self.plateau),
            "attributes": {name: part.changed_attributes() for name, part in parts.items()},
        }

    def set_extra_state(self, state: dict[str, Any]) -> None:
        super().set_extra_state(state)
        self.coordinates, self.split = state["coordinates"] or self.coordinates, state["split"]
        self._best_response.potentials, self.plateau = (
            state["potentials"],
            state["plateau"] and Plateau(**state["plateau"]),
        )
        if self.split and self._stage:
            self.source.keep_split(self.split)

    def fit_state(self, state: Mapping[str, Any]) -> Mapping[str, Any]:
        agents = (value for name, value in state.items() if name.startswith(("channel.teacher.", "channel.learner.")))
        weight = next((value for value in agents if isinstance(value, Tensor) and value.is_floating_point()), None)
        if weight is not None and isinstance(extra := state.get("_extra_state"), dict):
            for name, attributes in extra["attributes"].items():
                vars(self.channel if name == "channel" else self.likelihood).update(attributes)
            (shape, observed), self.attribute_values = extra["shapes"], extra["attribute_values"]
            self._cast(weight.dtype) if self.is_built else self._build(
                tuple(shape), observed and tuple(observed), weight.dtype
            )
            transfer.match_buffers(self.channel, state)
        return state

    def move_weights(self, device: torch.device) -> None:
        self.channel.move_weights(device)

    def _build(self, shape: tuple[int, ...], observation_shape: tuple[int, ...] | None, dtype: Any) -> None:
        likelihood, values = self.likelihood, self.attribute_values
        if likelihood.takes_attributes and values is None:
            raise InputError(
                "a categorical model needs model.attribute_values, data or a checkpoint to give its values"
            )
        if values and shape != (len(values),):
            raise InputError(
                f"model.attribute_values has {len(values)} attributes, and a hypothesis has shape {list(shape)}"
            )
        likelihood.shape, likelihood.value_counts = shape, [len(own) for own in values] if values else None
        seen = likelihood.dimension if observation_shape is None else dimension_of(observation_shape)
        size, kinds, dtype = DataSize.of(self.channel), self.factory_kinds, self._keeping_digits(dtype)
        teacher = self.agent("teacher", kinds["teacher"], seen, size).to("cpu", dtype)
        learner = self.agent("learner", kinds["learner"], size, likelihood.dimension, Family.of(likelihood))
        self.channel.to(dtype).connect(teacher, learner.to("cpu", dtype), likelihood, observation_shape)
        with eval_mode(self.channel):
            self.channel.require_agents_fit()
        if self.frozen:
            getattr(self.channel, self.frozen).requires_grad_(False)
        self.recipe = recipe_for(self.recipe_name, self.objective, self.channel)
        self.hparams["hypothesis_shape"] = list(shape)
        found = {"observation_shape": observation_shape and list(observation_shape), "attribute_values": values}
        self.hparams.update({name: value for name, value in found.items() if value})
        self.finish_building()

    def _keeping_digits(self, dtype: Any) -> Any:
        """`dtype`, or float64 if a ready agent is in float64 and the device allows it. A cast would round weights."""
        given = [agent for agent in self._factories.values() if isinstance(agent, nn.Module)]
        is_double = any(weight.dtype == torch.float64 for agent in given for weight in agent.parameters())
        is_possible = not hasattr(self, "source") or has_float64(self.trainer.strategy.root_device)
        return torch.float64 if is_double and is_possible else dtype

    def _cast(self, dtype: Any) -> None:
        if dtype != self.channel.first_parameter.dtype:
            self.channel.cast(dtype)

    def _require_batch_fits(self, rows: int, name: str) -> None:
        # A GPU's own allocator gives a clear error.
        if rows > self._largest_batch and self.device.type == "cpu":
            checks.require_batch_fits(self.channel, rows, name)
            self._largest_batch = rows


def _leave_on_cpu(batch: Any, device: torch.device, dataloader_idx: int) -> Any:
    return batch
