"""The LightningModule for hypotheses that are points, images or attributes, over any channel."""

import os
from collections.abc import Mapping
from functools import partial
from typing import Any

import torch
from lightning.pytorch import Callback
from lightning.pytorch.cli import LRSchedulerCallable, OptimizerCallable
from numpy.typing import ArrayLike
from torch import Tensor, nn
from torch.distributions import Distribution

from vcc_lightning._lightning import batches_taken, is_searching_rate
from vcc_lightning._utils.seeding import seeded_generator
from vcc_lightning.agents.base import ROLES, Role, differentiable_rnns, eval_mode, trainable_parameters
from vcc_lightning.agents.learner import GaussianLearner
from vcc_lightning.agents.likelihoods import Likelihood, LikelihoodName
from vcc_lightning.agents.population import Population
from vcc_lightning.agents.teacher import MLPTeacher
from vcc_lightning.channels.base import Channel
from vcc_lightning.channels.flags import CHANNEL_FLAGS, channel_from_flags
from vcc_lightning.channels.messages import Estimator
from vcc_lightning.classical.gaussians import Covariance
from vcc_lightning.datamodules.hypotheses import HypothesisSource, Split
from vcc_lightning.modules import building, checks, encoding, pairs, queries, starting, transfer
from vcc_lightning.modules.base import AgentsModule
from vcc_lightning.modules.building import LearnerCallable, TeacherCallable
from vcc_lightning.modules.monitor import FiniteLoss, Monitor, StopEarly, logged_as
from vcc_lightning.modules.optimizers import optimizer_config
from vcc_lightning.modules.tools import callback_of
from vcc_lightning.recipes.exact_teacher import ExactTeacher
from vcc_lightning.recipes.plan import Plan, RecipeName, StepSettings
from vcc_lightning.recipes.rates import BETAS
from vcc_lightning.recipes.step import compile_options, compiled_step, given_loss, imitation_loss, step
from vcc_lightning.storage.descriptions import make_instance, to_plain


class CommunicationModule(AgentsModule):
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
        likelihood: The learner's family: gaussian, squared_error, bernoulli (values in [0, 1]), categorical (each
            column is an attribute), contrastive (the learner picks among candidates), or a Likelihood of your own.
        message_length: L. It makes a datum a message of L symbols.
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
        compile: Compiles the training step: true, or the keywords of torch.compile, as in {"mode": "reduce-overhead"}.
        population: Several teachers and learners, as in --model.population.teachers 3 --model.population.learners 3.

    Examples:
        >>> data = vcc.MixtureDataModule(vcc.GaussianMixture([[-3.0], [3.0]], [[[1.0]], [[1.0]]]))
        >>> model = vcc.CommunicationModule(vocabulary_size=2)
        >>> Trainer(max_steps=100).fit(model, data)
        >>> sorted(model.infer([0, 1]).mean.flatten().round().tolist())
        [-3.0, 3.0]
    """

    is_on_lexicon, usual_steps = False, 2_000
    fixed_settings = (
        *reversed(CHANNEL_FLAGS),
        "likelihood",
        "covariance",
        "candidates",
        "channel",
        "recipe",
        "population",
    )
    # These are known only after the constructor.
    source: HypothesisSource
    exact_teacher: ExactTeacher | None  # the best response to the start's learner, if EM starts this channel
    plan: Plan | None = None  # of the latest fit
    coordinates: list[str] | None = None  # their names, if the data had any
    attribute_values: list[list[str]] | None  # each attribute's labels, in the order of `infer`
    split: Split | None = None  # of the table that the agents were trained on
    potentials: dict[str, Any] | None = None  # of the best response to the trained learner, if δ > 0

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
        compile: bool | dict[str, Any] = False,
        population: Population | None = None,
    ) -> None:
        factories = {"teacher": teacher, "learner": learner, "optimizer": optimizer, "lr_scheduler": lr_scheduler}
        rates = {"teacher": teacher_learning_rate, "learner": learner_learning_rate}
        super().__init__(
            epsilon,
            delta,
            recipe,
            init_from,
            frozen,
            warm_start_ready,
            rates,
            factories | {"channel": None, "likelihood": None},
        )
        values = message_length, vocabulary_size, data_prior, learn_data_prior, data_dimension, estimator
        given = None if channel is None else make_instance(channel, Channel, "channel")
        self.channel = channel_from_flags(to_plain(dict(zip(CHANNEL_FLAGS, values, strict=True)), "model"), given)
        self.likelihood = checks.checked_likelihood(likelihood, covariance, candidates)
        if channel is None and data_dimension is None:
            self.hparams["vocabulary_size"] = self.channel.size
        self.population = Population(**population) if isinstance(population, Mapping) else population or Population()
        self.others = nn.ModuleDict()  # a population's agents, besides the channel's two
        self.standardise, self.skip_connection, self.stop_early = standardise, skip_connection, stop_early
        self.compile_options = compile_options(compile)
        self.attribute_values = checks.declared_values(attribute_values, self.likelihood)
        if hypothesis_shape is not None and (self.attribute_values or not self.likelihood.takes_attributes):
            building.build_agents(self, hypothesis_shape, observation_shape, building.widest_dtype(self, self.dtype))

    @property
    def is_built(self) -> bool:  # type: ignore[override]
        return hasattr(self.channel, "teacher")

    @property
    def teacher(self) -> nn.Module:
        """The network for q(d|h)."""
        return building.agent_of(self, "teacher")

    @property
    def learner(self) -> nn.Module:
        """The network for p(h|d)."""
        return building.agent_of(self, "learner")

    @property
    def learning_rate(self) -> float | None:
        """The rate that `Tuner.lr_find` sets: the teacher's peak. The learner's keeps the recipe's ratio to it."""
        return self.hparams["teacher_learning_rate"]

    @learning_rate.setter
    def learning_rate(self, rate: float) -> None:
        self.hparams.update(starting.tuned_rates(self, rate))

    def forward(self, hypotheses: Tensor) -> Distribution:
        """q(d|h) for hypotheses [N, ...], with its gradient."""
        self.require_built()
        with differentiable_rnns(self.channel):
            return self.channel.teach(hypotheses.flatten(1))

    def training_step(self, batch: Any, batch_idx: int) -> Tensor:
        channel, ranks = pairs.drawn_channel(self), self.ranks
        rows = channel.whole_games(checks.batch_rows(self, batch))
        if not len(rows):
            return self._zero_with_gradients()
        assert self.plan
        now, (first, total) = self.plan.at(self.global_step, self.objective), ranks.offset_and_total(len(rows))
        with differentiable_rnns(channel):
            if (data := channel.given_data(rows)) is not None:
                loss = given_loss(channel, rows, data, ranks)
                if channel.training_draws and channel.density:
                    channel.density.observe(data[None], step=self.global_step, is_needed=False)
            elif now.is_imitating and self.exact_teacher:
                loss = imitation_loss(channel, self.exact_teacher, rows, ranks)
            else:
                loss = self._objective_loss(channel, rows, now, slice(first, first + len(rows)), total)
        # Every row weighs the same, so the gradient of a short last batch counts for less.
        full = self.source.rows_per_step - self.source.rows_per_step % self.likelihood.candidates
        loss = loss if total >= full else torch.lerp(loss.detach(), loss, total / full)
        return loss if ranks.world_size == 1 else loss + self._zero_with_gradients()

    def _objective_loss(self, channel: Channel, rows: Tensor, now: StepSettings, own: slice, total: int) -> Tensor:
        """The loss on `rows`, which are this rank's `own` slice of a batch of `total` rows."""
        weights: Any = now.epsilon, now.delta
        has_delta, noise, shares = bool(now.delta), None, None
        if channel.training_draws:
            # Each rank draws the whole batch's noise, so that the number of ranks changes nothing.
            generator = seeded_generator(self.source.seed, "data", batches_taken(self.trainer))
            noise = channel.training_noise(total, own, generator)
        elif not self.compile_options and total == len(rows):
            rows, shares = channel.thinned(rows)
        run: Any = partial(step, with_marginal=has_delta)
        if self.compile_options:
            run = compiled_step(self.compile_options)
            # As tensors, so that a change of ε or δ compiles nothing again.
            weights = [channel.anchor.new_full((), weight) for weight in weights]
        terms, data = run(
            channel, rows, noise, *weights, ranks=self.ranks, shares=shares, exact_teacher=self.exact_teacher
        )
        if data is not None and channel.density:
            channel.density.observe(data, step=self.global_step, is_needed=has_delta)
        return terms.loss

    def _zero_with_gradients(self) -> Tensor:
        """DDP needs a gradient for every parameter, and its own search for unused ones would wait for the GPU."""
        return 0 * torch.stack([weight.sum() for weight in trainable_parameters(self)]).sum()

    def trial_loss(self) -> Tensor:
        """The loss on a few fixed training rows, which shows whether the present parameters are sound."""
        rows = self.source.sample(max(2, self.likelihood.candidates), "trial").to(self.device)
        noise = None if self.channel.scores_exactly else self.channel.noise(len(rows), 1, torch.Generator())
        with eval_mode(self):
            return torch.cat([torch.stack(own(rows, noise).by_row()) for own in pairs.meeting_channels(self)]).sum()

    def on_after_backward(self) -> None:
        channel = pairs.drawn_channel(self)
        if channel.training_draws:
            channel.follow_teacher(self.ranks)
        if self.ranks.world_size > 1 and self.plan:
            # An optimiser would count a resting agent's zero gradients as steps.
            moving = channel.teacher if self.plan.at(self.global_step, self.objective).is_imitating else channel
            for weight in set(self.parameters()) - set(moving.parameters()):
                weight.grad = None

    def validation_step(self, batch: Any, batch_idx: int, dataloader_idx: int = 0) -> Tensor:
        """The batch as checked rows. The Monitor scores a loader's rows as one set."""
        return checks.batch_rows(self, batch)

    test_step = validation_step

    def predict_step(self, batch: Any, batch_idx: int, dataloader_idx: int = 0) -> Tensor:
        """q(d|h) [N, K], a vector's means and scales [N, 2, J], or the likeliest message and its log q [N, L + 1]."""
        # Half precision would pick other data than `teach` does.
        with torch.autocast(self.channel.anchor.device.type, enabled=False):
            return torch.cat(
                [self.channel.predictions(part) for part in self.channel.in_parts(checks.batch_rows(self, batch), 1)]
            )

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
        return queries.teach(self, hypotheses, exact=exact)

    def infer(self, data: ArrayLike, candidates: ArrayLike | None = None) -> Distribution:
        """The learner's belief, p(h|d).

        Args:
            data: Indices of symbols [B], vectors [B, J], or messages [B, L].
            candidates: Under the contrastive likelihood, the N hypotheses to pick among, [N, ...].

        Returns:
            A distribution over hypotheses in the data's own units and shape, with batch shape [B]. Over attributes,
            it gives positions in `attribute_values`. Over candidates, it is a Categorical whose `probs` are [B, N].
        """
        return queries.infer(self, data, candidates)

    def encode(self, hypotheses: ArrayLike, *, unique: bool = False) -> Tensor:
        """The likeliest data for any number of `hypotheses`: symbols [N], messages [N, L], or vectors' means [N, J].

        With `unique`, no two rows share a message, at the least added loss that a matching finds.
        """
        return encoding.encode(self, hypotheses, unique=unique)

    def decode(self, data: ArrayLike) -> Any:
        """The learner's means [N, ...] in the data's units, or for attributes a DataFrame of the likeliest labels."""
        return encoding.decode(self, data)

    def export(self, folder: str | os.PathLike[str]) -> None:
        """Write `encode` and `decode` to encoder.pt2 and decoder.pt2, which `torch.export.load` opens."""
        encoding.export(self, folder)

    def pair(self, teacher: int, learner: int) -> "CommunicationModule":
        """That teacher and that learner of the population, as a module with `teach`, `infer`, `encode` and `decode`."""
        return pairs.view_of(self, teacher, learner)

    def configure_callbacks(self) -> list[Callback]:
        return [kind() for kind in (Monitor, FiniteLoss, StopEarly) if not callback_of(self.trainer, kind)]

    def setup(self, stage: str) -> None:
        super().setup(stage)
        building.set_up(self, stage)

    def on_fit_start(self) -> None:
        starting.start_once(self)

    def configure_optimizers(self) -> Any:
        # Lightning calls this hook before `on_fit_start`, and a scheduler needs the rates that the start finds.
        plan = starting.start_once(self)

        def rates(step: int | None = None, steps: int = 1) -> list[float]:
            peaks = plan.peak_rates(*(self.hparams[f"{role}_learning_rate"] for role in ROLES))
            shares = [1.0] * 3 if step is None else (self.plan or plan).rate_shares(step, steps)
            return [peak * share for peak, share in zip(peaks, shares, strict=True)]

        parameters = pairs.parameter_groups(self)
        groups = [{"params": group, "lr": rate} for group, rate in zip(parameters, rates(), strict=True)]
        adam = partial(torch.optim.Adam, groups, betas=(0.9, 0.999) if self.recipe == "paper" else BETAS)
        return optimizer_config(self, adam, rates, f"{logged_as(self, 'val')}/loss")

    def on_train_start(self) -> None:
        if self.plan and self.plan.opening_steps is None:
            # A search for a rate needs one loss throughout.
            share = bool(self.plan.opening_share) if is_searching_rate(self.trainer) else self.plan.opening_share
            self.plan = self.plan._replace(opening_steps=int(share * (self.known_steps or self.usual_steps)))
        for agent in (
            agent for agent in (self.teacher, self.learner, *self.others.values()) if not trainable_parameters(agent)
        ):
            agent.eval()
        super().on_train_start()

    def on_train_batch_start(self, batch: Any, batch_idx: int) -> None:
        pairs.replace_oldest(self, partial(building.new_agent, self))

    def on_validation_start(self) -> None:
        transfer.load_initial_agents(self)

    on_test_start = on_predict_start = on_validation_start

    def on_fit_end(self) -> None:
        self.potentials = queries.solved_potentials(self, self.source)

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        if hasattr(self, "source") and self.trainer.state.fn == "fit":
            self.potentials = queries.solved_potentials(self, self.source)
        super().on_save_checkpoint(checkpoint)
        checkpoint["meaning"] = transfer.meaning_of(self)
        transfer.leave_out_frozen(self, checkpoint["state_dict"])

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        super().on_load_checkpoint(checkpoint)
        transfer.require_same_meaning(self, checkpoint, "the checkpoint", ROLES)

    def get_extra_state(self) -> dict[str, Any]:
        state = super().get_extra_state() | {
            name: getattr(self, name) for name in ("coordinates", "attribute_values", "split", "potentials")
        }
        state["shapes"] = (self.channel.shape, self.channel.observation_shape) if self.is_built else None
        state["attributes"] = {name: getattr(self, name).changed_attributes() for name in ("channel", "likelihood")}
        return state | {"plan": self.plan and self.plan._asdict()}

    def set_extra_state(self, state: dict[str, Any]) -> None:
        super().set_extra_state(state)
        self.coordinates = state["coordinates"] or self.coordinates
        self.split = state["split"]
        self.potentials = state["potentials"]
        starting.adopt_plan(self, state["plan"] and Plan(**state["plan"]))
        if self.split and hasattr(self, "source"):
            self.source.keep_split(self.split)

    def load_state_dict(self, state_dict: Mapping[str, Any], strict: bool = True, assign: bool = False) -> Any:
        building.build_for_state(self, state_dict)
        return super().load_state_dict(transfer.with_frozen(self, state_dict), strict, assign)
