"""The LightningModule for hypotheses that are points, and data that are one of K symbols."""

import math
import warnings
from collections.abc import Callable, Mapping
from contextlib import nullcontext
from copy import deepcopy
from functools import cached_property, partial
from pathlib import Path
from typing import Any, get_args

import torch
from lightning.pytorch.cli import LRSchedulerCallable, OptimizerCallable
from torch import Tensor, nn
from torch.distributions import Categorical, Distribution
from torch.optim import Optimizer

from vcc_lightning._utils.resources import require_memory
from vcc_lightning._utils.seeding import seeded_generator
from vcc_lightning.agents.base import DEFAULT_VARIANCE_FLOOR, MOST_GAUSSIANS, Learner, Role, Teacher, eval_mode
from vcc_lightning.agents.channel import SymbolChannel
from vcc_lightning.agents.learner import GaussianLearner
from vcc_lightning.agents.teacher import MLPTeacher
from vcc_lightning.datamodules.hypotheses import (
    SCORING_BATCH,
    HypothesisSource,
    LoaderSource,
    builtin_datamodule,
    hypotheses_in,
    require_finite,
)
from vcc_lightning.errors import (
    InputError,
    ResultWarning,
    normalised_weights,
    require_at_most,
    require_one_of,
    require_positive,
)
from vcc_lightning.exact.best_response import log_teacher_from_potentials, sampled_best_teacher
from vcc_lightning.exact.em import SEARCH_POINTS, GaussianProblem
from vcc_lightning.exact.gaussians import Covariance
from vcc_lightning.metrics import ObjectiveMetric
from vcc_lightning.modules.base import AgentsModule
from vcc_lightning.modules.checkpoints import require_same_shapes, to_plain
from vcc_lightning.modules.queries import as_indices, as_points, disagreement
from vcc_lightning.objective import expectations
from vcc_lightning.recipes import RECIPES, RecipeName
from vcc_lightning.recipes.base import LearningRates

TeacherCallable = Callable[[int, int], Teacher]
LearnerCallable = Callable[[int, int, Covariance], Learner]
# A run of unknown length keeps the small rates that the recipe has this far into its usual one.
_OPEN_END = 0.9
_POTENTIAL_ENTRIES = 200_000


class CommunicationModule(AgentsModule):
    """A teacher and a learner that minimise distortion + ε · rate + δ · marginal_kl.

    A batch is hypotheses [N, D], or a tuple or list that starts with them.

    Args:
        vocabulary_size: K, the number of data that the teacher chooses from.
        epsilon: ε, the weight of the rate. Below 1 codes grow sharp; above 1 they fade into silence.
        delta: δ, the weight that holds the teacher's use of the data to the data prior.
        covariance: The form of the learner's covariance.
        data_prior: μ, as K positive weights. Uniform by default.
        learn_data_prior: Whether μ is trained too.
        teacher: The network for q(d|h). Size it with --model.teacher.depth and --model.teacher.width.
        learner: The network for p(h|d). Size it with --model.learner.depth and --model.learner.width.
        recipe: How to train: from an exact warm start, or as in the paper.
        standardise: Whether the networks see hypotheses with mean 0 and variance 1. Results are in the
            data's own units either way.
        teacher_learning_rate: Replaces the recipe's peak rate for the teacher.
        learner_learning_rate: Replaces the recipe's peak rate for the learner.
        optimizer: Replaces the recipe's Adam and its rates, as in SGD with --model.optimizer.lr 0.01.
        lr_scheduler: Replaces the recipe's schedule. It counts steps under max_steps, and otherwise epochs.
        init_from: A run's folder or a checkpoint, whose agents training starts from.
        frozen: The agent of init_from that stays fixed. The other starts afresh.
        hypothesis_shape: [D]. By default it comes from the data.

    Examples:
        >>> data = vcc.MixtureDataModule(vcc.GaussianMixture([[-3.0], [3.0]], [[[1.0]], [[1.0]]]))
        >>> model = vcc.CommunicationModule(vocabulary_size=2)
        >>> Trainer(max_steps=100).fit(model, data)
        >>> sorted(model.infer([0, 1]).mean.flatten().round().tolist())
        [-3.0, 3.0]
    """

    shares_weights, is_on_lexicon, usual_steps = True, False, 2_000
    fixed_settings = ("vocabulary_size", "covariance", "data_prior", "learn_data_prior", "recipe")
    source: HypothesisSource  # while it is being fitted

    def __init__(
        self,
        vocabulary_size: int = 10,
        epsilon: float = 1.0,
        delta: float = 0.0,
        covariance: Covariance = "diagonal",
        data_prior: list[float] | None = None,
        learn_data_prior: bool = False,
        teacher: TeacherCallable = MLPTeacher,
        learner: LearnerCallable = GaussianLearner,
        recipe: RecipeName = "fast",
        standardise: bool = True,
        teacher_learning_rate: float | None = None,
        learner_learning_rate: float | None = None,
        optimizer: OptimizerCallable | None = None,
        lr_scheduler: LRSchedulerCallable | None = None,
        init_from: str | None = None,
        frozen: Role | None = None,
        hypothesis_shape: list[int] | None = None,
    ) -> None:
        super().__init__(
            epsilon=epsilon,
            delta=delta,
            teacher=teacher,
            learner=learner,
            recipe=recipe,
            teacher_learning_rate=teacher_learning_rate,
            learner_learning_rate=learner_learning_rate,
            optimizer=optimizer,
            lr_scheduler=lr_scheduler,
            init_from=init_from,
            frozen=frozen,
        )
        require_positive("model.vocabulary_size", vocabulary_size)
        require_at_most("model.vocabulary_size", vocabulary_size, MOST_GAUSSIANS)
        require_one_of("model.covariance", covariance, get_args(Covariance))
        prior = normalised_weights("model.data_prior", to_plain(data_prior, "data_prior"), vocabulary_size, of="datum")
        if 0 in prior:
            raise InputError(
                f"model.data_prior[{prior.index(0)}] is 0, which rules that datum out: lower model.vocabulary_size"
            )
        self.vocabulary_size, self.covariance, self.standardise = int(vocabulary_size), covariance, standardise
        self.learn_data_prior, self._recipe_class = learn_data_prior, RECIPES[recipe]
        self._log_prior = torch.tensor(prior, dtype=torch.float64).log()
        self.coordinates: list[str] | None = None  # their names, if the data had any
        self._potentials: dict[str, Any] = {}  # of the best response, with the objective that they were solved for
        self._largest_batch = 0  # of those that are known to fit in memory
        self._metrics: dict[int, ObjectiveMetric] = {}  # one for each loader that is being scored
        if hypothesis_shape is not None:
            if len(hypothesis_shape) != 1 or hypothesis_shape[0] < 1:
                raise InputError(f"model.hypothesis_shape must be [D], for D coordinates; got {hypothesis_shape}")
            self._build(int(hypothesis_shape[0]), self.dtype)

    def forward(self, hypotheses: Tensor) -> Categorical:
        """q(d|h) for hypotheses [N, D], with its gradient."""
        self.require_built()
        return self.channel.teach(hypotheses)

    def teach(self, hypotheses: Any, *, exact: bool = False) -> Categorical:
        """The teacher's choice of datum, q(d|h).

        Args:
            hypotheses: Points [N, D] in the data's own units. A DataFrame's columns are matched by name, if those
                of the training data had names.
            exact: Whether to give the best response to the trained learner, in place of the teacher's network.
                Far from the training data the two can differ, and without `exact` a warning says where.

        Returns:
            A distribution over the data, whose `probs` are [N, K].
        """
        self.require_built()
        points = as_points(hypotheses, self.dimension, self.coordinates).to(self.device)
        self._require_batch_fits(len(points), "the number of hypotheses in one call")
        if exact:
            return Categorical(probs=self.best_response(points))
        with eval_mode(self.channel), torch.set_grad_enabled(points.requires_grad):
            choice = self.channel.teach(points)
        is_checked = self._trained and self.has_best_response and not points.requires_grad
        if is_checked and (finding := disagreement(choice.probs.cpu(), self.best_response(points))):
            warnings.warn(f"{finding}. exact=True gives the best response", ResultWarning, stacklevel=2)
        return choice

    @property
    def has_best_response(self) -> bool:
        """With δ > 0 the best response depends on ν, through potentials that `solve_potentials` finds."""
        return not self.delta or self._potentials.get("objective") == self.objective.as_dict()

    @torch.no_grad()
    def solve_potentials(self, source: HypothesisSource) -> None:
        """Solve for the best response to the learner as it is now, on a sample of ν from `source`."""
        cost, log_prior = self._cost(
            source.sample(max(_POTENTIAL_ENTRIES // self.vocabulary_size, 2_000), "potentials")
        )
        self._potentials = {}
        if cost.isfinite().all():
            found = sampled_best_teacher(cost, log_prior, epsilon=self.epsilon, delta=self.delta)
            if found.converged:
                self._potentials = {
                    "objective": self.objective.as_dict(),
                    "potentials": found.potentials,
                    "epsilon": found.epsilon,
                }

    @torch.no_grad()
    def best_response(self, hypotheses: Tensor) -> Tensor:
        """q(d|h) [N, K] of the best teacher for the trained learner, in float64 on the CPU."""
        if not self.has_best_response:
            raise InputError("with delta > 0 the best response needs the training data: fit at this epsilon and delta")
        cost, log_prior = self._cost(hypotheses)
        solved: dict[str, Any] = (
            self._potentials if self.delta else {"potentials": torch.zeros_like(log_prior), "epsilon": self.epsilon}
        )
        return log_teacher_from_potentials(cost, solved["potentials"].cpu(), log_prior, solved["epsilon"]).exp().T

    def _cost(self, hypotheses: Tensor) -> tuple[Tensor, Tensor]:
        """-log p(h|d) [K, N] and log μ [K], in float64 on the CPU."""
        with eval_mode(self.channel):
            parts = [self.channel.log_learner(part.to(self.device)).cpu() for part in hypotheses.split(SCORING_BATCH)]
        return -torch.cat(parts, 1).double(), self.channel.log_data_prior.cpu().double().log_softmax(0)

    @torch.no_grad()
    def infer(self, data: Any) -> Distribution:
        """The learner's belief, p(h|d).

        Args:
            data: Indices of data, [B].

        Returns:
            A distribution over points in the data's own units, with batch shape [B] and event shape [D].
        """
        self.require_built()
        with eval_mode(self.channel):
            return self.channel.infer(
                as_indices(data, "data", self.vocabulary_size).to(self.channel.data_logits.device)
            )

    def training_step(self, batch: Any, batch_idx: int) -> Tensor:
        hypotheses, channel, recipe, ranks = self._hypotheses(batch), self.channel, self.recipe, self.ranks
        if recipe.is_imitating(self.global_step):
            return self._reaching_every_weight(recipe.imitation_loss(channel, hypotheses, ranks))
        log_probs = channel(hypotheses)  # log q(d|h), log p(h|d) and log μ(d)
        # These are means over all devices, since the KL of one device's f_T would be another objective.
        distortion, rate, data_marginal = ranks.all_reduce_mean(len(hypotheses), *expectations(*log_probs))
        data_marginal = recipe.control_variate(data_marginal, channel, hypotheses, ranks)
        loss = self.objective.loss(distortion, rate, data_marginal, log_probs.log_data_prior)
        return self._reaching_every_weight(loss + recipe.outlier_penalty(log_probs, ranks))

    def validation_step(self, batch: Any, batch_idx: int, dataloader_idx: int = 0) -> None:
        self._update_metric(self._finite_hypotheses(batch), dataloader_idx)

    test_step = validation_step

    def predict_step(self, batch: Any, batch_idx: int, dataloader_idx: int = 0) -> Tensor:
        """q(d|h), [N, K]."""
        return self(self._finite_hypotheses(batch)).probs

    def setup(self, stage: str) -> None:
        super().setup(stage)
        data = builtin_datamodule(self.trainer, stage)
        self._marginal = data.marginal if data else None
        if data or stage == "fit" or not self.is_built:
            source = data or LoaderSource(self.trainer, stage)
            dtype = torch.float64 if self.trainer.precision == "64-true" else self.dtype
            if not self.is_built:
                self._build(source.dimension, dtype)
            elif not self._trained:
                self._cast(dtype)
            given = source.dimension, source.coordinates
            _require_same_coordinates(given, (self.dimension, self.coordinates), "the model")
            self.coordinates = self.coordinates or source.coordinates
            if stage == "fit":
                source.require_trainable(self.vocabulary_size)
                if data and self.trainer.strategy.root_device.type == "cpu":
                    # An epoch's batch has no more rows than the table.
                    rows = len(data.batch(0)) if data.counts_epochs and data.batches_per_pass else data.batch_size
                    self._require_batch_fits(rows // self.ranks.world_size, "data.batch_size")
                self.source, self._latest, self._were_finite = source, source.sample(2, "trial"), torch.tensor(True)

    def start(self, *, is_resumed: bool) -> None:
        """Run the warm start on the CPU of rank 0, so that it is the same whatever the devices are."""
        if self.learn_data_prior and self.delta:
            self.ranks.print(
                "With a learned data prior, μ follows the teacher: model.delta does not change the optimum."
            )
        if is_resumed:
            return
        steps, sample = self.total_steps, partial(self.source.sample, purpose="start")

        def started() -> list[dict[str, Any]]:
            channel, recipe = self.channel, self.recipe
            if not channel.data_logits.is_cpu:
                channel, recipe = deepcopy(channel).cpu(), deepcopy(recipe).cpu()
            if self.standardise and not self._trained:
                channel.standardizer.fit(sample(SEARCH_POINTS), isotropic=self.covariance == "spherical")
            with eval_mode(channel) if self._trained else nullcontext():
                generator = seeded_generator(self.source.seed, "starts")
                recipe.start(channel, sample, generator, steps=steps, trained=self._trained)
            return [channel.state_dict(), recipe.state_dict()]

        for part, state in zip((self.channel, self.recipe), self.ranks.run_on_rank_zero(started), strict=True):
            part.load_state_dict(state)

    def on_train_batch_start(self, batch: Any, batch_idx: int) -> None:
        super().on_train_batch_start(batch, batch_idx)
        # To look at a batch on a GPU is to wait for it, so there the answer is read only on logged steps.
        self._latest = self._finite_hypotheses(batch) if self.device.type == "cpu" else self._hypotheses(batch)
        if not self._latest.is_cpu:
            self._were_finite = self._were_finite & self._latest.isfinite().all()
            if self.is_logged_step and not self._were_finite:
                raise InputError(f"a batch up to step {self.global_step + 1:,} has NaN or infinite hypotheses")
        if self.frozen:
            self.network(self.frozen).eval()
        if self.is_logged_step:
            with torch.no_grad(), eval_mode(self.channel):
                self._update_metric(self._latest, 0)
            self._log_metrics("train")
            self.log_dict(self.logged_settings(), batch_size=1)

    def on_before_optimizer_step(self, optimizer: Optimizer) -> None:
        # An optimiser would count a resting agent's zero gradients as steps.
        if self.ranks.world_size > 1 and self.recipe.is_imitating(self.global_step):
            self.channel.learner.zero_grad()
            self.channel.data_logits.grad = None

    def on_fit_end(self) -> None:
        self._update_potentials()

    def on_validation_epoch_end(self) -> None:
        self._log_metrics("val")

    def on_test_epoch_end(self) -> None:
        self._log_metrics("test")

    def teardown(self, stage: str) -> None:
        vars(self).pop("source", None)

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        super().on_save_checkpoint(checkpoint)
        self._update_potentials()
        checkpoint |= {"coordinates": self.coordinates, "potentials": self._potentials}

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        super().on_load_checkpoint(checkpoint)
        self._take_coordinates(checkpoint, "the checkpoint")
        self._potentials = checkpoint.get("potentials", {})

    def network(self, role: Role) -> nn.Module:
        if not self.is_built and isinstance(self._factories[role], nn.Module):
            return self._factories[role]
        self.require_built()
        return getattr(self.channel, role)

    @cached_property
    def known_steps(self) -> int | None:
        steps, epochs, batches = super().known_steps, self.trainer.max_epochs or 0, self.source.batches_per_pass
        if steps is None and epochs > 0 and batches:
            # An IterableDataset does not tell its length, but the warm start's sample has reached its end.
            steps = epochs * math.ceil(batches / self.trainer.accumulate_grad_batches)
        return steps

    def recipe_optimizer(self, *, fused: bool) -> Optimizer:
        weights = (self.channel.teacher.parameters(), self.channel.learner.parameters(), [self.channel.data_logits])
        groups = [{"params": group, "lr": rate} for group, rate in zip(weights, self.recipe.peak_rates, strict=True)]
        return torch.optim.Adam(groups, betas=self.recipe.adam_betas, fused=fused)

    def recipe_rates(self) -> LearningRates:
        last = self.known_steps - 1 if self.known_steps else int(_OPEN_END * self.total_steps)
        return self.recipe.rates(min(self.global_step, last), self.total_steps)

    def trial_loss(self) -> Tensor:
        with eval_mode(self.channel):
            return self.objective(*self.channel(self._latest.to(self.device))).loss

    def copy_agents(self, checkpoint: dict[str, Any], roles: tuple[Role, ...], source: Path) -> None:
        self._take_coordinates(checkpoint, source)
        kept = tuple(f"channel.{part}" for part in (*roles, "standardizer", "data_logits"))
        theirs, ours = (
            {name: value for name, value in state.items() if name.startswith(kept)}
            for state in (checkpoint["state_dict"], self.state_dict())
        )
        require_same_shapes(theirs, ours, source)
        if not self.learn_data_prior:
            del theirs["channel.data_logits"]
        self.channel.load_state_dict(
            {name.removeprefix("channel."): value for name, value in theirs.items()}, strict=False
        )

    def fit_state(self, state: Mapping[str, Any]) -> Mapping[str, Any]:
        if "channel.data_logits" in state:
            dtype = state["channel.data_logits"].dtype
            self._cast(dtype) if self.is_built else self._build(len(state["channel.standardizer.centre"]), dtype)
        return state

    def move_weights(self, device: torch.device) -> None:
        self.channel.teacher.to(device)
        self.channel.learner.to(device)
        self.channel.data_logits = nn.Parameter(self.channel.data_logits.detach().to(device), self.learn_data_prior)

    def _build(self, dimension: int, dtype: Any) -> None:
        size, self.dimension = self.vocabulary_size, dimension
        teacher = self.agent("teacher", TeacherCallable, dimension, size).to(dtype)
        learner = self.agent("learner", LearnerCallable, size, dimension, self.covariance).to(dtype)
        log_prior = self._log_prior.to(dtype, copy=True)
        self.channel = SymbolChannel(
            teacher, learner, log_prior, learn_data_prior=self.learn_data_prior, dimension=dimension
        )
        self.channel.require_agents_fit()
        if self.frozen:
            getattr(self.channel, self.frozen).requires_grad_(False)
        floor = getattr(learner, "variance_floor", DEFAULT_VARIANCE_FLOOR)
        self.problem = GaussianProblem(
            self.objective, self._log_prior, self.learn_data_prior, self.covariance, floor, self.channel.components
        )
        self.recipe = self._recipe_class(self.problem, dimension, self._peaks)
        self.hparams["hypothesis_shape"] = [dimension]
        self.finish_building()

    def _cast(self, dtype: Any) -> None:
        """Cast the weights, and leave the standardizer in float64. μ is taken afresh, to have all its digits."""
        if dtype != self.channel.data_logits.dtype:
            self.channel.teacher.to(dtype)
            self.channel.learner.to(dtype)
            self.channel.data_logits.data = self._log_prior.to(self.channel.data_logits.device, dtype, copy=True)

    def _update_potentials(self) -> None:
        if self.delta and hasattr(self, "source"):
            self.solve_potentials(self.source)

    def _require_batch_fits(self, rows: int, name: str) -> None:
        """A step holds each unit's activation, and several tables over the data and the coordinates, for each row."""
        if rows > self._largest_batch:
            units = sum(layer.out_features for layer in self.channel.teacher.modules() if isinstance(layer, nn.Linear))
            needed = 4 * rows * (units + self.problem.gaussian_count * (2 * self.dimension + 4))
            # A GPU's own allocator gives a clear error.
            if self.device.type == "cpu":
                require_memory(needed, f"a batch of {rows:,} hypotheses", f"lower {name}, or the model's size")
            self._largest_batch = rows

    def _take_coordinates(self, checkpoint: dict[str, Any], source: Path | str) -> None:
        names, dimension = checkpoint["coordinates"], len(checkpoint["state_dict"]["channel.standardizer.centre"])
        if self.is_built:
            _require_same_coordinates((self.dimension, self.coordinates), (dimension, names), source)
        self.coordinates = self.coordinates or names

    def _hypotheses(self, batch: Any) -> Tensor:
        hypotheses = hypotheses_in(batch, self.dimension)
        self._require_batch_fits(len(hypotheses), "the loader's batch_size")
        return hypotheses.to(self.device)

    def _finite_hypotheses(self, batch: Any) -> Tensor:
        hypotheses = self._hypotheses(batch)
        require_finite(hypotheses, "batch")
        return hypotheses

    def _reaching_every_weight(self, loss: Tensor) -> Tensor:
        """`loss`, with a zero gradient for unused weights. DDP's own search for those would wait for the GPU."""
        return loss if self.ranks.world_size == 1 else loss + 0 * sum(weight.sum() for weight in self.parameters())

    def _update_metric(self, hypotheses: Tensor, loader: int) -> None:
        if loader not in self._metrics:
            metric = ObjectiveMetric(self.vocabulary_size, self.objective, over_ranks=self.ranks.world_size > 1)
            self._metrics[loader] = metric.to(self.device)
        log_density = self._marginal.log_density(hypotheses.cpu()) if self._marginal else None
        self._metrics[loader].update(self.channel(hypotheses), log_density)

    def _log_metrics(self, stage: str) -> None:
        metrics, self._metrics = self._metrics, {}
        for loader, metric in metrics.items():
            suffix = f"/dataloader_idx_{loader}" if len(metrics) > 1 else ""
            # Lightning reads the progress bar's values again at every step, so they must not stay on a GPU.
            for name, value in metric.compute().items():
                is_shown = stage == "train" and name in ("loss", "cc")
                self.log(
                    f"{stage}/{name}{suffix}", value.cpu(), prog_bar=is_shown, batch_size=1, add_dataloader_idx=False
                )


def _require_same_coordinates(
    given: tuple[int, list[str] | None], trained: tuple[int, list[str] | None], source: Path | str
) -> None:
    """Refuse another number of coordinates, or the same names in another order. Each is (number, names)."""
    (count, names), (trained_count, trained_names) = given, trained
    is_reordered = names and trained_names and names != trained_names and set(names) == set(trained_names)
    if count != trained_count or is_reordered:
        theirs, ours = (", ".join(own) if own else f"shape [N, {size}]" for size, own in (given, trained))
        raise InputError(f"the hypotheses have {theirs}, but {source} was trained on {ours}")
