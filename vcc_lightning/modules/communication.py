"""The LightningModule for points, images or attributes, and data that are symbols, messages or vectors."""

import math
import warnings
from collections.abc import Callable, Mapping
from contextlib import nullcontext
from copy import deepcopy
from dataclasses import fields
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import torch
from lightning.pytorch.cli import LRSchedulerCallable, OptimizerCallable
from torch import Tensor, nn
from torch.distributions import Categorical, Distribution
from torch.optim import Optimizer

from vcc_lightning._lightning import batches_taken
from vcc_lightning._utils.resources import require_memory
from vcc_lightning._utils.seeding import seeded_generator
from vcc_lightning.agents.base import Learner, Role, Teacher, eval_mode
from vcc_lightning.agents.channel import Channel, Estimates, SymbolChannel
from vcc_lightning.agents.learner import GaussianLearner
from vcc_lightning.agents.messages import Estimator
from vcc_lightning.agents.spaces import Likelihood
from vcc_lightning.agents.teacher import MLPTeacher
from vcc_lightning.datamodules.hypotheses import (
    HypothesisSource,
    LoaderSource,
    builtin_datamodule,
    hypotheses_in,
)
from vcc_lightning.errors import (
    InputError,
    ResultWarning,
    RunError,
    format_labels,
)
from vcc_lightning.exact.em import SEARCH_POINTS
from vcc_lightning.exact.gaussians import Covariance
from vcc_lightning.metrics import SCORING_DRAWS, ObjectiveMetric, scoring_noise
from vcc_lightning.modules.base import AgentsModule
from vcc_lightning.modules.best_response import BestResponse
from vcc_lightning.modules.checkpoints import require_same_shapes, to_plain
from vcc_lightning.modules.queries import as_attributes, as_data, as_points, disagreement
from vcc_lightning.modules.representation import UNBOUNDED_ADVICE, Representation
from vcc_lightning.recipes import RecipeName
from vcc_lightning.recipes.base import LearningRates
from vcc_lightning.tables.images import Hypotheses

TeacherCallable = Callable[[int, int], Teacher]
LearnerCallable = Callable[[int, int, Covariance], Learner]
# A run of unknown length keeps the small rates that the recipe has this far into its usual one.
_OPEN_END = 0.9


class CommunicationModule(AgentsModule):
    """A teacher and a learner that minimise distortion + ε · rate + δ · marginal_kl.

    A batch is hypotheses [N, ...], or a tuple or list that starts with them.

    Args:
        vocabulary_size: K, the number of symbols that the teacher chooses from. 10 if the data are not vectors.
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
        hypothesis_shape: The shape of one hypothesis, as in [D] or [C, H, W]. By default it comes from the data.
        data_dimension: J. It makes a datum a vector of J numbers, with μ = N(0, I), as in a VAE.
        likelihood: The learner's family. "bernoulli" takes values in [0, 1], and does not standardise them.
            Under "categorical" each column is an attribute, and a loader gives its values as whole numbers from 0.
        message_length: L. It makes a datum a message of L symbols, with μ uniform.
        estimator: For messages: "enumerate" sums over all, "sample" draws some, and "auto" sums up to 4,096.

    Examples:
        >>> data = vcc.MixtureDataModule(vcc.GaussianMixture([[-3.0], [3.0]], [[[1.0]], [[1.0]]]))
        >>> model = vcc.CommunicationModule(vocabulary_size=2)
        >>> Trainer(max_steps=100).fit(model, data)
        >>> sorted(model.infer([0, 1]).mean.flatten().round().tolist())
        [-3.0, 3.0]
    """

    shares_weights, is_on_lexicon, usual_steps = True, False, 2_000
    fixed_settings = (*(field.name for field in fields(Representation)), "recipe")
    channel: Channel
    source: HypothesisSource  # while it is being fitted

    def __init__(
        self,
        vocabulary_size: int | None = None,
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
        data_dimension: int | None = None,
        likelihood: Likelihood = "gaussian",
        message_length: int | None = None,
        estimator: Estimator = "auto",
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
        self.representation = Representation(
            vocabulary_size,
            data_dimension,
            message_length,
            estimator,
            likelihood,
            covariance,
            to_plain(data_prior, "data_prior"),
            learn_data_prior,
        )
        self.hparams["vocabulary_size"] = None if data_dimension else int(self.representation.data)
        self.standardise, self._recipe_name = standardise and likelihood == "gaussian", recipe
        self.coordinates: list[str] | None = None  # their names, if the data had any
        self.attribute_values: list[list[str]] | None = None  # under a categorical likelihood, in `infer`'s order
        self._best_response = BestResponse(self.objective)
        self._largest_batch = 0  # of those that are known to fit in memory
        self._metrics: dict[int, ObjectiveMetric] = {}  # one for each loader that is being scored
        if hypothesis_shape is not None and likelihood != "categorical":
            if min(hypothesis_shape, default=0) < 1:
                raise InputError(f"model.hypothesis_shape must be like [D] or [C, H, W]; got {hypothesis_shape}")
            self._build(tuple(map(int, hypothesis_shape)), self.dtype)

    def forward(self, hypotheses: Tensor) -> Distribution:
        """q(d|h) for hypotheses [N, ...], with its gradient."""
        self.require_built()
        return self.channel.teach(hypotheses.flatten(1))

    def teach(self, hypotheses: Any, *, exact: bool = False) -> Distribution:
        """The teacher's choice of datum, q(d|h).

        Args:
            hypotheses: [N, ...], in the data's own units. A DataFrame's columns are matched by name, if those of the
                training data had names. Attributes are given by their labels.
            exact: For symbols: whether to give the best response to the trained learner, in place of the teacher's
                network. Far from the training data the two can differ, and without `exact` a warning says where.

        Returns:
            A Categorical whose `probs` are [N, K], a Gaussian whose `mean` and `stddev` are [N, J], or for messages a
            distribution whose `mode` and samples are [N, L].
        """
        self.require_built()
        if self.attribute_values:
            points = as_attributes(hypotheses, self.attribute_values, self.coordinates).to(self.device)
        else:
            points = self._checked(as_points(hypotheses, self.channel.shape, self.coordinates)).to(self.device)
        self._require_batch_fits(len(points), "the number of hypotheses in one call")
        if exact:
            return Categorical(probs=self.best_response(points))
        with eval_mode(self.channel), torch.set_grad_enabled(points.requires_grad):
            choice: Any = self.channel.teach(points)
        is_checked = self._trained and self.has_best_response and not points.requires_grad
        if is_checked and (finding := disagreement(choice.probs.cpu(), self.best_response(points))):
            warnings.warn(f"{finding}. exact=True gives the best response", ResultWarning, stacklevel=2)
        return choice

    @torch.no_grad()
    def infer(self, data: Any) -> Distribution:
        """The learner's belief, p(h|d).

        Args:
            data: Indices of symbols [B], vectors [B, J], or messages [B, L].

        Returns:
            A distribution over hypotheses in the data's own units and shape, with batch shape [B]. Over attributes,
            it gives positions in `attribute_values`.
        """
        self.require_built()
        data, weight = as_data(data, self.representation.data), self.channel.weight
        with eval_mode(self.channel):
            return self.channel.infer(data.to(weight if data.is_floating_point() else weight.device))

    @property
    def has_symbols(self) -> bool:
        return isinstance(self.channel, SymbolChannel)

    @property
    def has_best_response(self) -> bool:
        return self.has_symbols and self._best_response.is_solved

    def solve_potentials(self, source: HypothesisSource) -> None:
        """Find what the best response needs to know of ν, if δ > 0."""
        if self.delta and isinstance(self.channel, SymbolChannel):
            self._best_response.solve(self.channel, source)

    def best_response(self, hypotheses: Hypotheses) -> Tensor:
        """q(d|h) [N, K] of the best teacher for the trained learner, in float64 on the CPU."""
        if not isinstance(self.channel, SymbolChannel):
            raise InputError("the exact best response is only for data that are single symbols")
        return self._best_response(self.channel, hypotheses)

    def training_step(self, batch: Any, batch_idx: int) -> Tensor:
        hypotheses, channel, recipe, ranks = self._hypotheses(batch), self.channel, self.recipe, self.ranks
        if recipe.is_imitating(self.global_step):
            return self._reaching_every_weight(recipe.imitation_loss(channel, hypotheses, ranks))
        estimates = channel(hypotheses, self._training_noise(len(hypotheses)))
        # These are means over all devices, since the KL of one device's f_T would be another objective.
        means = estimates.expectations(with_marginal=bool(self.delta))
        distortion, rate, data_marginal = ranks.all_reduce_mean(len(hypotheses), *means)
        data_marginal = recipe.control_variate(data_marginal, channel, hypotheses, ranks)
        loss = self.objective.loss(distortion, rate, estimates.marginal_kl(data_marginal) if self.delta else 0.0)
        channel.track_marginal(estimates, ranks, batch=self.global_step, is_needed=bool(self.delta))
        penalties = recipe.outlier_penalty(estimates, ranks) + recipe.rate_penalty(rate, self.global_step)
        return self._reaching_every_weight(loss + penalties)

    def validation_step(self, batch: Any, batch_idx: int, dataloader_idx: int = 0) -> None:
        draws = 1 if self.trainer.state.fn == "fit" else SCORING_DRAWS
        self._update_metric(self._checked(self._hypotheses(batch)), dataloader_idx, batch_idx, draws)

    test_step = validation_step

    def predict_step(self, batch: Any, batch_idx: int, dataloader_idx: int = 0) -> Tensor:
        """q(d|h) [N, K], a vector's means and scales [N, 2, J], or the likeliest message and its log q [N, L + 1]."""
        return self.channel.predictions(self._checked(self._hypotheses(batch)))

    def setup(self, stage: str) -> None:
        super().setup(stage)
        data = builtin_datamodule(self.trainer, stage)
        self._marginal = data.marginal if data else None
        if data or stage == "fit" or not self.is_built:
            source = data or LoaderSource(self.trainer, stage)
            dtype = torch.float64 if self.trainer.precision == "64-true" else self.dtype
            if not self.is_built:
                self.attribute_values = self.representation.attribute_values(source)
                self._build(source.shape, dtype)
            elif not self._trained:
                self._cast(dtype)
            given = source.shape, source.coordinates
            _require_same_coordinates(given, (self.channel.shape, self.coordinates), "the model")
            self.coordinates = self.coordinates or source.coordinates
            if stage == "fit":
                self.representation.require_trainable(source, self.channel, self.epsilon)
                if data and self.trainer.strategy.root_device.type == "cpu":
                    # An epoch's batch has no more rows than the table.
                    rows = len(data.batch(0)) if data.counts_epochs and data.batches_per_pass else data.batch_size
                    self._require_batch_fits(rows // self.ranks.world_size, "data.batch_size")
                self.source, self._latest, self._were_finite = source, source.sample(2, "trial"), torch.tensor(True)

    def start(self, *, is_resumed: bool) -> None:
        """Run the warm start on rank 0 and, but for a large search, on its CPU, so that no device changes it."""
        if self.representation.learn_data_prior and self.delta:
            self.ranks.print(
                "With a learned data prior, μ follows the teacher: model.delta does not change the optimum."
            )
        if is_resumed:
            return
        steps, sample = self.total_steps, partial(self.source.sample, purpose="start")

        def started() -> list[dict[str, Any]]:
            channel, recipe = self.channel, self.recipe
            if not channel.weight.is_cpu:
                channel, recipe = deepcopy(channel).cpu(), deepcopy(recipe).cpu()
            recipe.search_device = self.trainer.strategy.root_device
            if self.standardise and not self._trained:
                channel.standardizer.fit(sample(SEARCH_POINTS), isotropic=self.representation.covariance == "spherical")
            with eval_mode(channel) if self._trained else nullcontext():
                generator = seeded_generator(self.source.seed, "starts")
                recipe.start(channel, sample, generator, steps=steps, trained=self._trained)
            return [channel.state_dict(), recipe.state_dict()]

        for part, state in zip((self.channel, self.recipe), self.ranks.run_on_rank_zero(started), strict=True):
            part.load_state_dict(state)

    def on_train_batch_start(self, batch: Any, batch_idx: int) -> None:
        super().on_train_batch_start(batch, batch_idx)
        # To look at a batch on a GPU is to wait for it, so there the answer is read only on logged steps.
        self._latest = self._hypotheses(batch)
        if self._latest.is_cpu:
            self._checked(self._latest)
        else:
            self._were_finite = self._were_finite & self._latest.isfinite().all()
            if self.is_logged_step and not self._were_finite:
                raise InputError(f"a batch up to step {self.global_step + 1:,} has NaN or infinite hypotheses")
        if self.frozen:
            self.network(self.frozen).eval()
        if self.is_logged_step:
            with torch.no_grad(), eval_mode(self.channel):
                estimates = self._update_metric(self._checked(self._latest), 0, self.global_step, 1)
                if not self.has_symbols and self.ranks.all_reduce_any(self.channel.has_collapsed(estimates)):
                    raise RunError(
                        f"the loss is on its way to -∞: by step {self.global_step:,} the learner's variance has "
                        f"fallen to its floor. {UNBOUNDED_ADVICE}"
                    )
            self._log_metrics("train")
            self.log_dict(self.logged_settings(), batch_size=1)

    def on_before_optimizer_step(self, optimizer: Optimizer) -> None:
        # An optimiser would count a resting agent's zero gradients as steps.
        if self.ranks.world_size > 1 and self.recipe.is_imitating(self.global_step):
            self.channel.learner.zero_grad()
            for weight in self.channel.prior_weights():
                weight.grad = None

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
        checkpoint |= {"coordinates": self.coordinates, "potentials": self._best_response.potentials}
        checkpoint["attribute_values"] = self.attribute_values

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        super().on_load_checkpoint(checkpoint)
        self._take_coordinates(checkpoint, "the checkpoint")
        self._best_response.potentials = checkpoint.get("potentials", {})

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
        weights = (self.channel.teacher.parameters(), self.channel.learner.parameters(), self.channel.prior_weights())
        groups = [{"params": group, "lr": rate} for group, rate in zip(weights, self.recipe.peak_rates, strict=True)]
        return torch.optim.Adam(groups, betas=self.recipe.adam_betas, fused=fused)

    def recipe_rates(self) -> LearningRates:
        last = self.known_steps - 1 if self.known_steps else int(_OPEN_END * self.total_steps)
        return self.recipe.rates(min(self.global_step, last), self.total_steps)

    def trial_loss(self) -> Tensor:
        with eval_mode(self.channel):
            latest = self._latest.to(self.device)
            estimates = self.channel(latest, scoring_noise(self.channel, len(latest), 1, 0))
            distortion, rate, data_marginal = estimates.expectations()
            return self.objective.loss(distortion, rate, estimates.marginal_kl(data_marginal))

    def copy_agents(self, checkpoint: dict[str, Any], roles: tuple[Role, ...], source: Path) -> None:
        self._take_coordinates(checkpoint, source)
        ours, theirs = self.hparams["likelihood"], checkpoint["hyper_parameters"].get("likelihood", "gaussian")
        if ours != theirs:
            raise InputError(f"model.likelihood is {ours}, but {source} was trained with {theirs}")
        parts = (*roles, "standardizer", "data_logits", *(["density"] if "teacher" in roles else []))
        kept = tuple(f"channel.{part}" for part in parts)
        theirs, ours = (
            {name: value for name, value in state.items() if name.startswith(kept)}
            for state in (checkpoint["state_dict"], self.state_dict())
        )
        require_same_shapes(theirs, ours, source)
        if not self.representation.learn_data_prior:
            theirs.pop("channel.data_logits", None)
        self.channel.load_state_dict(
            {name.removeprefix("channel."): value for name, value in theirs.items()}, strict=False
        )

    def fit_state(self, state: Mapping[str, Any]) -> Mapping[str, Any]:
        if (weight := state.get("channel.data_logits", state.get("channel.density.weights"))) is not None:
            shape = tuple(state["channel.standardizer.centre"].shape)
            self._cast(weight.dtype) if self.is_built else self._build(shape, weight.dtype)
        return state

    def move_weights(self, device: torch.device) -> None:
        self.channel.move_weights(device)

    def _build(self, shape: tuple[int, ...], dtype: Any) -> None:
        data, dimension = self.representation.data, shape[0] if len(shape) == 1 else shape
        counts = [len(values) for values in self.attribute_values] if self.attribute_values else None
        if self.representation.likelihood == "categorical":
            if counts is None:
                raise InputError("a categorical model takes its attributes' values from the data or a checkpoint")
            dimension = len(counts), max(counts)
        teacher = self.agent("teacher", TeacherCallable, dimension, data).to(dtype)
        learner = self.agent("learner", LearnerCallable, data, dimension, self.representation.family).to(dtype)
        self.channel = self.representation.channel(teacher, learner, shape, counts)
        if self.frozen:
            getattr(self.channel, self.frozen).requires_grad_(False)
        self.recipe = self.representation.recipe(self._recipe_name, self.objective, self.channel, self._peaks)
        self.hparams["hypothesis_shape"] = list(shape)
        self.finish_building()

    def _cast(self, dtype: Any) -> None:
        if dtype != self.channel.weight.dtype:
            self.channel.cast(dtype)

    def _update_potentials(self) -> None:
        if hasattr(self, "source"):
            self.solve_potentials(self.source)

    def _require_batch_fits(self, rows: int, name: str) -> None:
        # A GPU's own allocator gives a clear error.
        if rows > self._largest_batch and self.device.type == "cpu":
            needed = 4 * rows * self.channel.entries_per_hypothesis()
            require_memory(needed, f"a batch of {rows:,} hypotheses", f"lower {name}, or the model's size")
            self._largest_batch = rows

    def _take_coordinates(self, checkpoint: dict[str, Any], source: Path | str) -> None:
        flat = checkpoint["state_dict"]["channel.standardizer.centre"].shape
        names, shape = checkpoint["coordinates"], tuple(checkpoint["hyper_parameters"].get("hypothesis_shape") or flat)
        if self.is_built:
            _require_same_coordinates((self.channel.shape, self.coordinates), (shape, names), source)
        self.coordinates = self.coordinates or names
        values = checkpoint.get("attribute_values")
        if self.is_built and values != self.attribute_values:
            raise InputError(f"the attributes' values are not those that {source} was trained on")
        self.attribute_values = values

    def _hypotheses(self, batch: Any) -> Tensor:
        """The batch's hypotheses, as rows [N, D]."""
        hypotheses = hypotheses_in(batch, self.channel.shape)
        self._require_batch_fits(len(hypotheses), "the loader's batch_size")
        return hypotheses.flatten(1).to(self.device)

    def _checked(self, hypotheses: Tensor) -> Tensor:
        return self.representation.checked(hypotheses, self.channel.value_counts)

    def _training_noise(self, count: int) -> Tensor | None:
        """This rank's share of the batch's noise. Neither a resume nor the number of devices changes it."""
        if not self.channel.training_draws:
            return None
        first, total = self.ranks.offset_and_total(count)
        generator = seeded_generator(self.source.seed, "data", batches_taken(self.trainer))
        noise: Any = self.channel.noise(total, self.channel.training_draws, generator)
        return noise[first : first + count]

    def _reaching_every_weight(self, loss: Tensor) -> Tensor:
        """`loss`, with a zero gradient for unused weights. DDP's own search for those would wait for the GPU."""
        return loss if self.ranks.world_size == 1 else loss + 0 * sum(weight.sum() for weight in self.parameters())

    def _update_metric(self, hypotheses: Tensor, loader: int, batch: int, draws: int) -> Estimates:
        if loader not in self._metrics:
            metric = ObjectiveMetric(
                self.objective, over_ranks=self.ranks.world_size > 1, with_success=bool(self.attribute_values)
            )
            self._metrics[loader] = metric.to(self.device)
        channel = self.channel
        for part in hypotheses.split(channel.rows_at_once) if channel.scores_exactly else [hypotheses]:
            estimates = channel(part, scoring_noise(channel, len(part), draws, batch, self.ranks.rank))
            self._metrics[loader].update(
                estimates, len(part), self._marginal.log_density(part.cpu()) if self._marginal else None
            )
        return estimates

    def _log_metrics(self, stage: str) -> None:
        metrics, self._metrics = self._metrics, {}
        for loader, metric in metrics.items():
            suffix = f"/dataloader_idx_{loader}" if len(metrics) > 1 else ""
            # Lightning reads the progress bar's values again at every step, so they must not stay on a GPU.
            for name, value in metric.compute().items():
                is_shown = stage == "train" and name in ("loss", "cc", "success")
                self.log(
                    f"{stage}/{name}{suffix}", value.cpu(), prog_bar=is_shown, batch_size=1, add_dataloader_idx=False
                )


def _require_same_coordinates(
    given: tuple[tuple[int, ...], list[str] | None],
    trained: tuple[tuple[int, ...], list[str] | None],
    source: Path | str,
) -> None:
    """Refuse another shape, or the same names in another order. Each is (shape, names)."""
    (shape, names), (trained_shape, trained_names) = given, trained
    is_reordered = names and trained_names and names != trained_names and set(names) == set(trained_names)
    if shape != trained_shape or is_reordered:
        theirs, ours = (
            format_labels(own, 12, show=str) if own else f"shape [N, {str(list(size))[1:]}"
            for size, own in (given, trained)
        )
        raise InputError(f"the hypotheses have {theirs}, but {source} was trained on {ours}")
