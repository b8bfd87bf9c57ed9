"""Finitely many data for continuous hypotheses."""

from collections.abc import Callable
from functools import partial
from typing import Any, cast

import torch
from torch import Tensor, nn

from vcc_lightning.agents import GaussianLearner, Learner, MLPTeacher, Teacher
from vcc_lightning.agents.pair import Pair
from vcc_lightning.datamodules.base import HypothesisDataModule
from vcc_lightning.errors import InputError, normalised_weights, require_positive
from vcc_lightning.exact.em import GaussianProblem
from vcc_lightning.exact.gaussians import Covariance
from vcc_lightning.exact.search import SEARCH_POINTS
from vcc_lightning.metrics import ObjectiveMetric
from vcc_lightning.modules.base import AgentsModule
from vcc_lightning.modules.settings import require_trainable
from vcc_lightning.objective import objective
from vcc_lightning.recipes import RECIPES, RecipeName
from vcc_lightning.recipes.base import PeakRates
from vcc_lightning.seeding import derived_seed, seed_torch, seeded_generator


class SemiContinuousModule(AgentsModule):
    """A teacher and a learner that minimise distortion + ε · rate + δ · marginal_kl.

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
    """

    shares_weights = True
    has_stopping_rule = False

    def __init__(
        self,
        vocabulary_size: int = 10,
        epsilon: float = 1.0,
        delta: float = 0.0,
        covariance: Covariance = "diagonal",
        data_prior: list[float] | None = None,
        learn_data_prior: bool = False,
        teacher: Callable[[int, int], Teacher] = MLPTeacher,
        learner: Callable[[int, int, Covariance], Learner] = GaussianLearner,
        recipe: RecipeName = "fast",
        standardise: bool = True,
        teacher_learning_rate: float | None = None,
        learner_learning_rate: float | None = None,
    ) -> None:
        super().__init__()
        require_positive("model.vocabulary_size", vocabulary_size)
        self._peaks = PeakRates(teacher_learning_rate, learner_learning_rate)
        require_trainable(epsilon, delta, self._peaks)
        prior = normalised_weights("model.data_prior", data_prior, vocabulary_size, of="datum")
        if 0 in prior:
            raise InputError(
                f"model.data_prior[{prior.index(0)}] is 0, which rules that datum out: lower model.vocabulary_size"
            )
        self.vocabulary_size, self.epsilon, self.delta = vocabulary_size, epsilon, delta
        self.covariance, self.standardise, self.learn_data_prior = covariance, standardise, learn_data_prior
        self._log_prior = torch.tensor(prior, dtype=torch.float64).log()
        self._make_teacher, self._make_learner = teacher, learner
        self._recipe_class = RECIPES[recipe]

    def build(self, coordinates: list[str], dtype: torch.dtype) -> None:
        """Make the agents, once the data have said what a hypothesis is."""
        self.coordinates, dimension = coordinates, len(coordinates)
        teacher = self._make_teacher(dimension, self.vocabulary_size).to(dtype)
        learner = self._make_learner(self.vocabulary_size, dimension, self.covariance).to(dtype)
        log_prior = self._log_prior.to(dtype, copy=True)
        self.pair = Pair(teacher, learner, log_prior, learn_data_prior=self.learn_data_prior, dimension=dimension)
        self.pair.require_agents_fit()
        self.problem = GaussianProblem(
            self.epsilon,
            self.delta,
            self._log_prior,
            self.learn_data_prior,
            self.covariance,
            learner.variance_floor,
            self.pair.components,
        )
        self.recipe = self._recipe_class(self.problem, dimension, self._peaks)
        self.metric = ObjectiveMetric(
            self.vocabulary_size, epsilon=self.epsilon, delta=self.delta, over_ranks=self.ranks.size > 1
        )

    def restore(self, checkpoint: dict[str, Any]) -> None:
        """Make a checkpoint's agents, in its own precision. The data are not needed."""
        self.build(checkpoint["coordinates"], checkpoint["state_dict"]["pair.data_logits"].dtype)
        self.load_state_dict(checkpoint["state_dict"])

    @property
    def datamodule(self) -> HypothesisDataModule:
        return cast(Any, self.trainer).datamodule

    def move_weights(self, device: torch.device) -> None:
        self.pair.teacher.to(device)
        self.pair.learner.to(device)
        self.pair.data_logits = nn.Parameter(self.pair.data_logits.detach().to(device), self.learn_data_prior)

    def warm_start(self, data: HypothesisDataModule, steps: int) -> None:
        """On the first rank's CPU, so that the start is the same whatever the devices are."""

        def started() -> dict[str, Any]:
            sample = partial(data.sample, purpose="start")
            if self.standardise:
                self.pair.units.standardise(sample(SEARCH_POINTS), isotropic=self.covariance == "spherical")
            self.recipe.start(self.pair, sample, seeded_generator(data.seed, "starts"), steps=steps)
            return self.state_dict()

        self.load_state_dict(self.ranks.by_first(started))

    def configure_optimizers(self) -> torch.optim.Optimizer:
        groups = (self.pair.teacher.parameters(), self.pair.learner.parameters(), [self.pair.data_logits])
        # Lightning cannot clip a fused optimiser's gradients under mixed precision.
        fused = not (self.trainer.gradient_clip_val and "mixed" in self.trainer.precision)
        return torch.optim.Adam([{"params": group} for group in groups], betas=self.recipe.adam_betas, fused=fused)

    def training_step(self, batch: Tensor, batch_idx: int) -> Tensor:
        step = self.global_step
        rates = self.recipe.rates(step, self.trainer.max_steps)
        for group, rate in zip(self.trainer.optimizers[0].param_groups, rates, strict=True):
            group["lr"] = rate
        # An agent with dropout then draws in a resumed run what it would in an unbroken one.
        seed_torch(
            derived_seed(self.datamodule.seed, "agents", step, self.ranks.rank), self.trainer.strategy.root_device
        )
        # self.log is dear, so it is called only on the steps that are written.
        if self.is_logged(step + 1):
            self._update_metric(batch)
            self._log_metric("train", prog_bar=True)
            self.log_dict({"train/teacher_learning_rate": rates.teacher, "train/learner_learning_rate": rates.learner})
        loss = self.recipe.loss(self.pair, batch, step, self.ranks)
        if self.ranks.size == 1:
            return loss
        # DDP wants a gradient for every weight. Its search for unused ones would wait for the GPU.
        return loss + 0 * sum(weight.sum() for weight in self.parameters())

    def on_before_optimizer_step(self, optimizer: torch.optim.Optimizer) -> None:
        # Adam would count a resting agent's zero gradients as steps.
        for group in optimizer.param_groups:
            if not group["lr"]:
                for weight in group["params"]:
                    weight.grad = None

    def validation_step(self, batch: Tensor, batch_idx: int) -> None:
        self._update_metric(batch)

    def on_validation_epoch_end(self) -> None:
        self._log_metric("val")

    test_step = validation_step

    def on_test_epoch_end(self) -> None:
        self._log_metric("test")

    def predict_step(self, batch: Tensor, batch_idx: int) -> tuple[Tensor, Tensor]:
        """The hypotheses, and q(d|h) for each as [N, K]."""
        return batch, self.pair.teach(batch).probs

    def trial_loss(self) -> Tensor:
        """On the next batch. In training mode a user's agent might draw numbers, or update its statistics."""
        modes = {module: module.training for module in self.pair.modules()}
        tables = self.pair.eval()(self.datamodule.batch(self.global_step))
        for module, was_training in modes.items():
            module.training = was_training
        return objective(*tables, epsilon=self.epsilon, delta=self.delta).loss

    @torch.no_grad()
    def _update_metric(self, batch: Tensor) -> None:
        self.metric.update(self.pair(batch), self.datamodule.marginal.log_density(batch.cpu()))

    def _log_metric(self, stage: str, *, prog_bar: bool = False) -> None:
        # Lightning reads the progress bar's values again at every step, so they must not stay on a GPU.
        values = {f"{stage}/{name}": value.cpu() for name, value in self.metric.compute().items()}
        self.log_dict(values, prog_bar=prog_bar)
        self.metric.reset()
