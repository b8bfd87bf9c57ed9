"""The LightningModule for hypotheses that are points, images or attributes, over any channel."""

import warnings
from collections.abc import Callable
from typing import Any

import torch
from lightning.pytorch.cli import LRSchedulerCallable, OptimizerCallable
from numpy.typing import ArrayLike
from torch import Tensor
from torch.distributions import Categorical, Distribution
from torch.optim import Optimizer

from vcc_lightning._lightning import batches_taken
from vcc_lightning._utils.seeding import seeded_generator
from vcc_lightning.agents.base import Learner, Role, Teacher, differentiable_rnns, eval_mode, trainable_parameters
from vcc_lightning.agents.learner import GaussianLearner
from vcc_lightning.agents.likelihoods import ContrastiveLikelihood, Likelihood, LikelihoodName
from vcc_lightning.agents.teacher import MLPTeacher
from vcc_lightning.channels.base import Channel
from vcc_lightning.channels.flags import channel_from_flags
from vcc_lightning.channels.messages import Estimator
from vcc_lightning.classical.gaussians import Covariance
from vcc_lightning.errors import InputError, ResultWarning
from vcc_lightning.metrics import METRICS, ObjectiveMetric
from vcc_lightning.modules.building import ChannelModule
from vcc_lightning.modules.checks import checked_likelihood, checked_rows
from vcc_lightning.modules.monitor import MetricLog, fixed_sample_loss, log_values, warn_of_waste
from vcc_lightning.modules.queries import as_tensor, disagreement
from vcc_lightning.recipes import RecipeName
from vcc_lightning.recipes.base import Step
from vcc_lightning.recipes.plateau import CHECK_INTERVAL
from vcc_lightning.storage.descriptions import make_instance, to_plain

TeacherCallable = Callable[[int, int], Teacher]
LearnerCallable = Callable[[int, int, Covariance], Learner]


class CommunicationModule(ChannelModule):
    """A teacher and a learner that minimise distortion + ε · rate + δ · marginal_kl.

    A batch is hypotheses [N, ...], or a tuple or list that starts with them. In a mapping
    `{"observation": x, "hypothesis": y}`, the teacher sees x and the learner wants y.

    Args:
        vocabulary_size: K, the number of symbols that the teacher chooses from. 10 if the data are not vectors.
        epsilon: ε, the weight of the rate. Below 1 codes grow sharp; above 1 they fade into silence.
        delta: δ, the weight that holds the teacher's use of the data to the data prior.
        covariance: The form of the learner's covariance.
        data_prior: μ, as K positive weights. Uniform by default.
        learn_data_prior: Whether μ is trained too.
        teacher: The network for q(d|h). Size it with --model.teacher.depth and --model.teacher.width.
        learner: The network for p(h|d). Size it with --model.learner.depth and --model.learner.width.
        recipe: How to train: with a warm start or annealing, or as in the paper.
        standardise: Whether the networks see hypotheses with mean 0 and variance 1. By default all do but ready
            modules. Results are in the data's own units either way.
        teacher_learning_rate: Replaces the recipe's peak rate for the teacher.
        learner_learning_rate: Replaces the recipe's peak rate for the learner.
        optimizer: Replaces the recipe's Adam and its rates, as in SGD with --model.optimizer.lr 0.01.
        lr_scheduler: Replaces the recipe's schedule. It counts steps under max_steps, and otherwise epochs.
        init_from: A run's folder or a checkpoint, whose agents training starts from.
        frozen: The agent of init_from that stays fixed. The other starts afresh.
        hypothesis_shape: The shape of one hypothesis, as in [D] or [C, H, W]. By default it comes from the data.
        data_dimension: J. It makes a datum a vector of J numbers, with μ = N(0, I), as in a VAE.
        likelihood: The learner's family: gaussian, bernoulli (values in [0, 1]), categorical (each column is an
            attribute), contrastive (the learner picks among candidates), or a Likelihood of your own.
        message_length: L. It makes a datum a message of L symbols, with μ uniform.
        estimator: For messages: "enumerate" sums over all, "sample" and "gumbel" draw some, and "auto" picks one.
        channel: What a datum is: Symbols, Vectors, Messages or your own. It replaces vocabulary_size,
            data_dimension, message_length, estimator and the data prior, and has rarer options too.
        candidates: Under the contrastive likelihood, how many hypotheses the learner picks among. 16 by default.
        attribute_values: For each attribute, its number of values or a list of them. By default, from the data.
        observation_shape: The shape of what the teacher sees, if that is not the hypothesis. By default, from the data.
        skip_connection: Whether an MLPTeacher starts as the exact best response, to which its network adds a
            correction. By default it does from 16 coordinates on.
        stop_early: Whether the run ends once steps on the objective gain nothing.
        warm_start_ready: Whether the recipe's start may also change an agent that was given as a ready module.

    Examples:
        >>> data = vcc.MixtureDataModule(vcc.GaussianMixture([[-3.0], [3.0]], [[[1.0]], [[1.0]]]))
        >>> model = vcc.CommunicationModule(vocabulary_size=2)
        >>> Trainer(max_steps=100).fit(model, data)
        >>> sorted(model.infer([0, 1]).mean.flatten().round().tolist())
        [-3.0, 3.0]
    """

    factory_kinds = {"teacher": TeacherCallable, "learner": LearnerCallable}  # noqa: RUF012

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
        standardise: bool | None = None,
        teacher_learning_rate: float | None = None,
        learner_learning_rate: float | None = None,
        optimizer: OptimizerCallable | None = None,
        lr_scheduler: LRSchedulerCallable | None = None,
        init_from: str | None = None,
        frozen: Role | None = None,
        hypothesis_shape: list[int] | None = None,
        data_dimension: int | None = None,
        likelihood: LikelihoodName | Likelihood = "gaussian",
        message_length: int | None = None,
        estimator: Estimator = "auto",
        channel: Channel | None = None,
        candidates: int | None = None,
        attribute_values: list[int] | list[list[str | int]] | None = None,
        observation_shape: list[int] | None = None,
        skip_connection: bool | None = None,
        stop_early: bool = False,
        warm_start_ready: bool = False,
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
            warm_start_ready=warm_start_ready,
        )
        flags = {"vocabulary_size": vocabulary_size, "message_length": message_length, "estimator": estimator}
        flags |= {"data_dimension": data_dimension, "data_prior": data_prior, "learn_data_prior": learn_data_prior}  # type: ignore[dict-item]
        given = None if channel is None else make_instance(channel, Channel, "channel")
        self.channel = channel_from_flags(to_plain(flags, "model"), given)
        self.likelihood = checked_likelihood(likelihood, covariance, candidates)
        if channel is None and data_dimension is None:
            self.hparams["vocabulary_size"] = self.channel.size
        self.standardise, self.skip_connection, self.stop_early = standardise, skip_connection, stop_early
        self.metric_log = MetricLog()
        self.declare(hypothesis_shape, observation_shape, attribute_values)

    def forward(self, hypotheses: Tensor) -> Distribution:
        """q(d|h) for hypotheses [N, ...], with its gradient."""
        self.require_built()
        with differentiable_rnns(self.channel):
            return self.channel.teach(hypotheses.flatten(1))

    def training_step(self, batch: Any, batch_idx: int) -> Tensor:
        hypotheses = self.channel.whole_games(self.rows_of(batch))
        if not len(hypotheses):
            return self._touch_unused_parameters()
        first, total = self.ranks.offset_and_total(len(hypotheses))
        noise = self._noise(total)[first : first + len(hypotheses)] if self.channel.training_draws else None
        with differentiable_rnns(self.channel):
            loss = self.recipe.loss(self.channel, Step(self.global_step, hypotheses, noise, self.ranks))
        # Every row weighs the same, so the gradient of a short last batch counts for less.
        full = self.source.rows_per_step - self.source.rows_per_step % self.likelihood.candidates
        loss = loss if total >= full else torch.lerp(loss.detach(), loss, total / full)
        return loss if self.ranks.world_size == 1 else loss + self._touch_unused_parameters()

    def validation_step(self, batch: Any, batch_idx: int, dataloader_idx: int = 0) -> None:
        self.metric_log.add(self, checked_rows(self.rows_of(batch), self.channel), dataloader_idx)

    test_step = validation_step

    def predict_step(self, batch: Any, batch_idx: int, dataloader_idx: int = 0) -> Tensor:
        """q(d|h) [N, K], a vector's means and scales [N, 2, J], or the likeliest message and its log q [N, L + 1]."""
        # Half precision would pick other data than `teach` does.
        with torch.autocast(self.channel.first_parameter.device.type, enabled=False):
            return self.channel.predictions(checked_rows(self.rows_of(batch), self.channel))

    def teach(self, hypotheses: ArrayLike, *, exact: bool = False) -> Distribution:
        """The teacher's choice of datum, q(d|h).

        Args:
            hypotheses: [N, ...], in the data's own units. A DataFrame's columns are matched by name, if the training
                data's columns had names. Attributes are given by their labels. A teacher that was trained on
                observations takes observations.
            exact: For symbols: whether to give the best response to the trained learner, in place of the teacher's
                network. Far from the training data the two can differ, and without `exact` a warning says where.

        Returns:
            A Categorical whose `probs` are [N, K], a Gaussian whose `mean` and `stddev` are [N, J], or for messages a
            distribution whose `mode` and samples are [N, L].
        """
        points = self.as_rows(hypotheses, for_teacher=True)
        if exact:
            return Categorical(probs=self.best_response(points))
        with eval_mode(self.channel), differentiable_rnns(self.channel), torch.set_grad_enabled(points.requires_grad):
            choice: Any = self.channel.teach(points)
        is_checked = self._trained and self.has_best_response and not points.requires_grad
        if is_checked and (finding := disagreement(choice.probs.cpu(), self.best_response(points))):
            warnings.warn(f"{finding}. exact=True gives the best response", ResultWarning, stacklevel=2)
        return choice

    @torch.no_grad()
    def infer(self, data: ArrayLike, candidates: ArrayLike | None = None) -> Distribution:
        """The learner's belief, p(h|d).

        Args:
            data: Indices of symbols [B], vectors [B, J], or messages [B, L].
            candidates: Under the contrastive likelihood, the N hypotheses to pick among, [N, ...].

        Returns:
            A distribution over hypotheses in the data's own units and shape, with batch shape [B]. Over attributes,
            it gives positions in `attribute_values`. Over candidates, it is a Categorical whose `probs` are [B, N].
        """
        self.require_built()
        channel, likelihood = self.channel, self.likelihood
        if isinstance(likelihood, ContrastiveLikelihood) == (candidates is None):
            raise InputError("infer takes candidates under the likelihood contrastive alone, and needs them there")
        heard = channel.checked_data(as_tensor(data, "data"))
        heard = heard.to(channel.first_parameter if heard.is_floating_point() else channel.first_parameter.device)
        with eval_mode(channel):
            if not isinstance(likelihood, ContrastiveLikelihood):
                return channel.infer(heard)
            rows = channel.standardized(self.as_rows(candidates, for_teacher=False))
            return Categorical(logits=likelihood.scores(channel.learner, heard, rows))

    def on_train_batch_start(self, batch: Any, batch_idx: int) -> None:
        super().on_train_batch_start(batch, batch_idx)
        hypotheses, step = self.take_batch(batch), self.global_step
        for role in self.fixed_roles:
            self.network(role).eval()
        plateau = self.plateau
        is_due = step >= self.recipe.opening_steps and step % CHECK_INTERVAL == 0 and not self.is_tuning
        if plateau and plateau.found_at is None and is_due:
            plateau.update(
                step, self.ranks.run_on_rank_zero(lambda: fixed_sample_loss(self.channel, self.objective, self.source))
            )
        if self.is_logged_step and len(hypotheses):
            metric = ObjectiveMetric(self.objective, over_ranks=self.ranks.world_size > 1).to(self.device)
            draws, generator = (
                int(not self.channel.scores_exactly),
                seeded_generator(0, "logged", step, self.ranks.rank),
            )
            with torch.no_grad(), eval_mode(self.channel):
                metric.score(
                    self.channel, checked_rows(hypotheses, self.channel), draws, generator, self.source.marginal
                )
                if not self.is_tuning:
                    self.channel.require_bounded(metric.latest, self.ranks, step)
            values = {f"train/{name}": value for name, value in metric.compute().items() if name in METRICS}
            log_values(self, values, shown=("train/loss", "train/cc", "train/success"))
            self.log_dict(self.logged_settings(), batch_size=1)

    def on_before_optimizer_step(self, optimizer: Optimizer) -> None:
        # An optimiser would count a resting agent's zero gradients as steps.
        if self.ranks.world_size > 1 and self.recipe.is_resting_learner(self.global_step):
            for weight in (*self.channel.learner.parameters(), *self.channel.own_parameters()):
                weight.grad = None
        if self.plateau and self.global_step + 1 >= self.plateau.last_step:
            self.trainer.should_stop = True

    def on_validation_epoch_end(self) -> None:
        self.metric_log.log(self, "val")

    def on_test_epoch_end(self) -> None:
        self.metric_log.log(self, "test")

    def on_fit_end(self) -> None:
        self.solve_potentials(self.source)
        if self.ranks.is_global_zero and not self.is_summarised and not self.trainer.fast_dev_run:  # type: ignore[attr-defined]
            warn_of_waste(self.channel, self.source)

    def _noise(self, count: int) -> Tensor:
        """The noise for the `count` rows of all ranks. Neither a resume nor the number of devices changes it."""
        return self.channel.training_noise(
            count, seeded_generator(self.source.seed, "data", batches_taken(self.trainer))
        )

    def _touch_unused_parameters(self) -> Tensor:
        """0, with a gradient. DDP needs one for every parameter, and its own search for them would wait for the GPU."""
        return 0 * torch.stack([weight.sum() for weight in trainable_parameters(self)]).sum()
