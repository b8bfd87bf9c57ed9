"""The LightningModule for finitely many data and hypotheses, in one pair of networks or an ensemble."""

from collections.abc import Callable, Mapping, Sequence
from copy import deepcopy
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple, cast, get_args

import torch
from lightning.pytorch import Callback
from lightning.pytorch.cli import LRSchedulerCallable, OptimizerCallable
from torch import Tensor, nn
from torch.distributions import Categorical
from torch.optim import Optimizer

from vcc_lightning._lightning import data_source
from vcc_lightning._utils.devices import sparse_matrix
from vcc_lightning._utils.distributed import Ranks
from vcc_lightning._utils.float64 import convert_networks, network_dtype
from vcc_lightning.agents.base import (
    ROLES,
    Agent,
    Learner,
    Role,
    Teacher,
    data_dependent_init_,
    partner_of,
    trainable_parameters,
)
from vcc_lightning.agents.ensemble import Ensemble, is_mlp, require_ensemble_fits
from vcc_lightning.agents.learner import CategoricalLearner
from vcc_lightning.agents.teacher import MLPTeacher
from vcc_lightning.datamodules.lexicon import LexiconDataModule, Member, MemberGrid
from vcc_lightning.errors import InputError, require_one_of, require_positive
from vcc_lightning.exact.api import best_teacher
from vcc_lightning.exact.problem import SolverInput, alternation_of
from vcc_lightning.metrics import MemberMetric, lexicon_metrics
from vcc_lightning.modules.base import AgentsModule
from vcc_lightning.modules.distributed import (
    EnsembleDDPStrategy,
    clip_each_member,
    map_members,
    map_moments,
    zero_members,
)
from vcc_lightning.modules.monitor import FiniteLoss, logged_settings
from vcc_lightning.modules.optimizers import optimizer_config
from vcc_lightning.modules.queries import conditional_of
from vcc_lightning.modules.tools import callback_of, is_logged_step, is_tuner, is_weight_average
from vcc_lightning.recipes.lexicon import LexiconRecipe
from vcc_lightning.recipes.phases import Minimisation, Phase, PhaseSchedule, default_rounds, learning_rate, peak_rate
from vcc_lightning.recipes.plan import RecipeName
from vcc_lightning.storage.checkpoints import read_run, require_kind, require_same_settings, require_same_shapes
from vcc_lightning.storage.descriptions import make_agent, to_plain_prior

TeacherCallable = Callable[[int, int], Teacher]
LearnerCallable = Callable[[int, int], Learner]
# Least squares can finish before Lightning's first interval is over.
_EARLY_INTERVAL = 4
_SAVED = ("starts_from_lexicon", "kept_objective")


class Members(NamedTuple):
    """What an ensemble's members are about, and how the ranks share them."""

    labels: dict[str, list[str]]  # of the data and of the hypotheses
    total: int  # over all ranks
    shard: slice  # this rank's


class LexiconModule(AgentsModule):
    """A teacher and a learner that minimise distortion + ε · rate + δ · marginal_kl on a lexicon.

    It takes a LexiconDataModule. Its networks are in float64, unless `.float()` or a mixed precision asks otherwise.

    Args:
        epsilon: ε, the weight of the rate.
        delta: δ, the weight that holds the teacher's use of the data to the data prior.
        data_prior: μ, as weights in the lexicon's order (2,1), with labels (a=2,b=1), or in a file. Uniform
            by default.
        hypothesis_prior: ν, in the same forms.
        minimisation: Whether the agents move in turn, or both at every step.
        pretrain: Whether the teacher is first fitted to the lexicon. If not, the first learner phase faces
            the lexicon itself.
        rounds: How many rounds to alternate. By default, until nothing changes if least squares solves the
            phases, and 10 or 25 if gradient steps do.
        teacher: The network for q(d|h). Size it with --model.teacher.depth and --model.teacher.width.
        learner: The network for p(h|d). Size it with --model.learner.depth and --model.learner.width.
        recipe: How to solve a phase: by least squares where that applies, or by gradient steps alone.
        teacher_learning_rate: Replaces the recipe's peak rate for the teacher.
        learner_learning_rate: Replaces the recipe's peak rate for the learner.
        member: Train only this member of the ensemble, by its number in members.csv.
        optimizer: Replaces the recipe's Adam and its rates, in the phases that take gradient steps.
        lr_scheduler: Replaces the recipe's schedule. It counts steps under max_steps, and otherwise epochs.
        init_from: A run's folder or a checkpoint, whose agents training starts from.
        frozen: The agent of init_from that stays fixed. The other starts afresh.
        warm_start_ready: Whether least squares may also set an agent that was given as a ready module.

    Examples:
        The networks end where the exact solver does.

        >>> lexicon = [[2, 1], [1, 3]]
        >>> model = vcc.LexiconModule()
        >>> Trainer(max_steps=200).fit(model, vcc.LexiconDataModule(lexicon))
        >>> model.infer([0]).probs.numpy().round(4), vcc.solve(lexicon).learner[0].round(4)
        (array([[0.7101, 0.2899]]), array([0.7101, 0.2899]))
    """

    is_on_lexicon, usual_steps = True, 20_000
    fixed_settings = ("data_prior", "hypothesis_prior", "minimisation", "pretrain", "recipe", "member")
    # These are known only after the constructor.
    source: LexiconDataModule
    ensemble: Ensemble  # this rank's members
    phases: LexiconRecipe  # solves phases, and tracks each member's progress
    schedule: PhaseSchedule
    members: Members
    is_trained = False

    def __init__(
        self,
        epsilon: float = 1.0,
        delta: float = 0.0,
        data_prior: list[float] | dict[str, float] | None = None,
        hypothesis_prior: list[float] | dict[str, float] | None = None,
        minimisation: Minimisation = "alternating",
        pretrain: bool = True,
        rounds: int | None = None,
        teacher: TeacherCallable = MLPTeacher,
        learner: LearnerCallable = CategoricalLearner,
        recipe: RecipeName = "fast",
        teacher_learning_rate: float | None = None,
        learner_learning_rate: float | None = None,
        member: int | None = None,
        optimizer: OptimizerCallable | None = None,
        lr_scheduler: LRSchedulerCallable | None = None,
        init_from: str | None = None,
        frozen: Role | None = None,
        warm_start_ready: bool = False,
    ) -> None:
        factories = {"teacher": teacher, "learner": learner, "optimizer": optimizer, "lr_scheduler": lr_scheduler}
        rates = {"teacher": teacher_learning_rate, "learner": learner_learning_rate}
        super().__init__(epsilon, delta, recipe, init_from, frozen, warm_start_ready, rates, factories)
        require_one_of("model.minimisation", minimisation, get_args(Minimisation))
        if rounds is not None:
            require_positive("model.rounds", rounds)
            if minimisation == "joint" or frozen:
                case = "a frozen agent" if frozen else "joint minimisation"
                raise InputError(f"model.rounds does not apply to {case}: set trainer.max_steps")
        priors = {"data_prior": data_prior, "hypothesis_prior": hypothesis_prior}
        self._priors = {name: to_plain_prior(prior, f"model.{name}") for name, prior in priors.items()}
        self.hparams.update(self._priors)
        self.minimisation, self.pretrain = minimisation, pretrain
        self._rounds, self._member = rounds, member
        self.double()

    @property
    def is_built(self) -> bool:  # type: ignore[override]
        return hasattr(self, "ensemble")

    @property
    def teacher(self) -> nn.Module:
        """A copy of the first member's teacher. It takes one-hot hypotheses, and masks no zeros."""
        self.require_built()
        return self.ensemble.teacher.member(0)

    @property
    def learner(self) -> nn.Module:
        """A copy of the first member's learner. It takes indices of data, and masks no zeros."""
        self.require_built()
        return self.ensemble.learner.member(0)

    @property
    def is_joint(self) -> bool:
        return self.minimisation == "joint" and not self.frozen

    @property
    def _is_tuned(self) -> bool:
        # Joint minimisation ends where its start leads it, so both recipes keep the paper's start and steps.
        return self.recipe == "fast" and not self.is_joint

    @property
    def _may_solve(self) -> tuple[Role, ...]:
        """The agents whose phases the recipe would solve by least squares."""
        moving = (partner_of(self.frozen),) if self.frozen else ROLES[:1] if self.is_joint else ROLES
        return () if self.recipe == "paper" else moving

    def teach(self, hypotheses: Any, *, exact: bool = False) -> Categorical:
        """The first member's choice of datum, q(d|h).

        Args:
            hypotheses: Indices or labels of hypotheses, [B].
            exact: Whether to give the best response to the trained learner, in place of the teacher's network.

        Returns:
            A distribution over the data, whose `probs` are [B, K].
        """
        self.require_built()
        log_teacher = self.best_response().log() if exact else self.ensemble.first_log_probs()[0].T
        return conditional_of(hypotheses, "hypotheses", self.members.labels["hypotheses"], log_teacher)

    def best_response(self) -> Tensor:
        """q(d|h) [N, K] of the best teacher for the first member's learner, for all hypotheses."""
        ensemble = self.ensemble
        priors = {name: getattr(ensemble, f"log_{name}").exp().cpu() for name in self._priors}
        found = best_teacher(-ensemble.first_log_probs()[1], **self.objective.as_dict(), **priors)
        return torch.as_tensor(found.teacher).T

    def infer(self, data: Any) -> Categorical:
        """The first member's belief, p(h|d).

        Args:
            data: Indices or labels of data, [B].

        Returns:
            A distribution over the hypotheses, whose `probs` are [B, N].
        """
        self.require_built()
        return conditional_of(data, "data", self.members.labels["data"], self.ensemble.first_log_probs()[1])

    def training_step(self, batch: int, batch_idx: int) -> Tensor | None:
        ensemble, phases, phase = self.ensemble, self.phases, self.schedule.at(self.global_step)
        if phase.solved and getattr(self.trainer.precision_plugin, "scaler", None):
            # A solved phase has no gradient, and a GradScaler refuses a step without one.
            return None
        if phase.kind == "pretraining" and not phase.solved:
            return phases.total(phases.pretraining_loss())
        terms = ensemble.terms(*phases.log_probs(phase, faces_lexicon=self._faces_lexicon(phase)))
        if phase.kind == "joint":
            phases.stop_solved_members(terms, self.global_step)
        return phases.total(terms.loss)

    def validation_step(self, batch: int, batch_idx: int) -> None:
        self.log_dict(self._mean_metrics("val"), batch_size=1)

    def test_step(self, batch: int, batch_idx: int) -> None:
        self.log_dict(self._mean_metrics("test"), batch_size=1)

    def predict_step(self, batch: int, batch_idx: int) -> Tensor:
        """The first member's q(d|h), [N, K]."""
        return self.ensemble.first_log_probs()[0].exp().T

    def setup(self, stage: str) -> None:
        super().setup(stage)
        trainer = self.trainer
        data = getattr(data_source(trainer, stage), "instance", None)
        if not isinstance(data, LexiconDataModule):
            raise InputError("a LexiconModule sums over a whole lexicon, and takes no loader: give a LexiconDataModule")
        for tool in (
            callback for callback in cast(Any, trainer).callbacks if is_tuner(callback) or is_weight_average(callback)
        ):
            raise InputError(
                f"{type(tool).__name__} needs one loss that gradient steps descend, and a LexiconModule has phases"
            )
        if stage == "fit" and trainer.world_size > 1 and not isinstance(trainer.strategy, EnsembleDDPStrategy):
            raise InputError(
                "Lightning's own ddp would overwrite each device's members of the ensemble with those of the first: "
                "use one device, or vcc fit --trainer.devices N, which splits them"
            )
        # `vcc fit` sets the module up before the Trainer does.
        if (stage == "fit" and getattr(self, "source", None) is not data) or not self.is_built:
            data.require_loaded()
            self._build_for(data, self.ranks if stage == "fit" else Ranks())
        self.source = data

    def configure_callbacks(self) -> list[Callback]:
        return [] if callback_of(self.trainer, FiniteLoss) else [FiniteLoss()]

    def configure_optimizers(self) -> Any:
        def rates(step: int | None = None, steps: int = 1) -> list[float]:
            both = [(self.ensemble.stacked(role), self.hparams[f"{role}_learning_rate"]) for role in ROLES]
            if step is None:
                return [peak_rate(stacked, peak=peak, tuned=self._is_tuned) for stacked, peak in both]
            phase = self.schedule.at(self.global_step)
            progress = min(1.0, (self.global_step - phase.start) / max(1, phase.length))
            return [learning_rate(stacked, progress, peak=peak, tuned=self._is_tuned) for stacked, peak in both]

        groups = [
            {"params": self.ensemble.stacked(role).parameters(), "lr": rate}
            for role, rate in zip(ROLES, rates(), strict=True)
        ]
        config = optimizer_config(self, partial(torch.optim.Adam, groups), rates, "val/loss")
        # Each phase restarts the optimiser, and some, such as Adagrad, make their state only when they are built.
        state = (config["optimizer"] if isinstance(config, dict) else config).state
        self.phases.first_optimizer_state = {weight: deepcopy(own) for weight, own in state.items()}
        return config

    def on_validation_start(self) -> None:
        """Copy the agents of `init_from`, unless this module is trained already. So a resume does not need that run."""
        if self.init_from is not None and not self.is_trained:
            (source, checkpoint), roles = read_run(self.init_from), (self.frozen,) if self.frozen else ROLES
            require_kind(checkpoint, type(self), source)
            self._copy_agents(checkpoint["state_dict"], roles, source)
            require_same_settings(checkpoint, self.hparams, roles, source)

    on_test_start = on_predict_start = on_validation_start

    def on_fit_start(self) -> None:
        self.on_validation_start()
        phases = self.phases
        if not (self.trainer.ckpt_path or (self.global_step and self.is_trained)):
            phases.starts_from_lexicon = not (self.is_trained or self.init_from or self.frozen)
            phases.kept_objective = True
            phases.latest_objective = self.objective.as_dict()
        lexicons = self.source.lexicons(list(self.members_of(self.source).values())[self.members.shard])
        solved, self.is_trained = phases.prepare(lexicons, self.priors_on(self.source), self.ranks), True
        if unsolved := [role for role in self._may_solve if role not in solved]:
            # The run is then a hundred times longer, which should not come as a surprise.
            self.ranks.print(
                f"Least squares does not apply to the {' or the '.join(unsolved)}: gradient steps take over."
            )
        rounds = self._rounds or (None if len(solved) == len(ROLES) else default_rounds(self.ensemble.support.shape))
        pretrain, newcomer = self.pretrain and phases.starts_from_lexicon, self.frozen and partner_of(self.frozen)
        self.schedule = PhaseSchedule(
            self.minimisation, pretrain, solved, rounds, self.known_steps or self.usual_steps, newcomer
        )

    def on_train_start(self) -> None:
        super().on_train_start()
        if self.phases.latest_objective == self.objective.as_dict():
            self._stop_if_finished(self.global_step)

    def on_train_batch_start(self, batch: int, batch_idx: int) -> None:
        self.phases.is_reported = False
        # Under gradient accumulation a step has several batches, all alike.
        if batch_idx % self.trainer.accumulate_grad_batches:
            return
        phase = self.schedule.at(self.global_step)
        self.phases.follow_objective()
        if self.global_step == phase.start:
            state = self.trainer.optimizers[0].state
            state.clear()
            state.update({weight: deepcopy(own) for weight, own in self.phases.first_optimizer_state.items()})
        if phase.solved:
            self.phases.solve(phase, faces_lexicon=self._faces_lexicon(phase))

    def _faces_lexicon(self, phase: Phase) -> bool:
        """Whether the learner of `phase` responds to the lexicon itself, and not to the teacher's network."""
        return self.phases.starts_from_lexicon and not self.pretrain and phase.round == 1

    def configure_gradient_clipping(
        self, optimizer: Optimizer, gradient_clip_val: float | None = None, gradient_clip_algorithm: str | None = None
    ) -> None:
        gradients = [weight.grad for weight in self.parameters() if weight.grad is not None]
        if gradients and gradient_clip_algorithm == "value":
            self.clip_gradients(optimizer, gradient_clip_val, gradient_clip_algorithm)
        elif gradients and gradient_clip_val:
            clip_each_member(gradients, gradient_clip_val)

    def optimizer_step(self, epoch: int, batch_idx: int, optimizer: Any, optimizer_closure: Any = None) -> None:
        """Take the step, and put finished members back, whatever momentum or weight decay did to them."""
        is_joint, is_own = self.schedule.at(self.global_step).kind == "joint", self.factories["optimizer"] is not None
        before = [(weight, weight.detach().clone()) for weight in self.parameters()] if is_joint and is_own else []
        super().optimizer_step(epoch, batch_idx, optimizer, optimizer_closure)
        for weight, kept in before:
            active, now = self.phases.active.to(weight.device), weight.detach().movedim(0, -1)
            now.copy_(torch.where(active, now, kept.movedim(0, -1)))
        self._end_step(self.global_step + 1)

    def on_before_optimizer_step(self, optimizer: Optimizer) -> None:
        # For the recipe's Adam it is enough, and far quicker, to take the momentum from those that have just finished.
        if self.factories["optimizer"] is None and self.schedule.at(self.global_step).kind == "joint":
            finished = (self.phases.stopped_at == self.global_step).to(self.ensemble.network_device)
            for state in optimizer.state.values():
                zero_members(state["exp_avg"], finished)

    def teardown(self, stage: str) -> None:
        super().teardown(stage)
        if stage == "fit" and len(self.ensemble) < self.members.total:
            # Every rank is left with all members, as if it had loaded the checkpoint.
            joined = map_members(self.state_dict(), self._gather_members)
            state = self.ranks.run_on_rank_zero(lambda: joined)
            self._build_like(state)
            self.load_state_dict(state)

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        super().on_save_checkpoint(checkpoint)
        if len(self.ensemble) < self.members.total:
            checkpoint["state_dict"] = map_members(checkpoint["state_dict"], self._gather_members)
            map_moments(checkpoint, self._gather_members)

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        super().on_load_checkpoint(checkpoint)
        if self.is_built and len(self.ensemble) < self.members.total:
            map_moments(checkpoint, lambda whole: whole[self.members.shard].clone())

    def get_extra_state(self) -> dict[str, Any]:
        saved = (
            {name: getattr(self.phases, name) for name in _SAVED} | {"labels": self.members.labels}
            if self.is_built
            else {}
        )
        return super().get_extra_state() | saved

    def set_extra_state(self, state: dict[str, Any]) -> None:
        super().set_extra_state(state)
        self.members, self.is_trained = self.members._replace(labels=state["labels"]), True
        vars(self.phases).update({name: state[name] for name in _SAVED}, latest_objective=state["objective"])

    def load_state_dict(self, state_dict: Mapping[str, Any], strict: bool = True, assign: bool = False) -> Any:
        require_kind({"state_dict": state_dict}, type(self), "the state")
        if not self.is_built:
            self._build_like(state_dict)
        if (count := len(state_dict["phases.stopped_at"])) != self.members.total:
            raise InputError(f"the checkpoint has {count:,} members, and this run has {self.members.total:,}")
        convert_networks(self, _weight_dtype(state_dict))
        return super().load_state_dict(map_members(state_dict, lambda whole: whole[self.members.shard]), strict, assign)

    @property
    def has_stopping_rule(self) -> bool:
        """Whether the run can be found to have converged, and so finish before the last step."""
        return self.epsilon >= 1 if self.is_joint else len(self.schedule.solved) == (1 if self.frozen else len(ROLES))

    def members_of(self, data: LexiconDataModule) -> dict[int, Member]:
        """The members that this module has on `data`, by their numbers."""
        grid = self._member_grid(data)
        if self._member is not None and not 0 <= self._member < len(grid):
            raise InputError(f"model.member must be from 0 to {len(grid) - 1}; got {self._member}")
        return {number: grid[number] for number in (range(len(grid)) if self._member is None else [self._member])}

    def priors_on(self, data: LexiconDataModule) -> dict[str, Tensor]:
        """The weights of μ and ν in the order of the lexicon, under the names that the exact solver takes."""
        return {name: prior[0] for name, prior in self._first_problem(data).vectors.items()}

    def all_gather_members(self, values: Tensor) -> Tensor:
        """Every member's values [B, ...] in float64 on the CPU, from this rank's values. Every rank must call this."""
        metric = MemberMetric(self.members.total, values.shape[1:], self.ranks)
        metric.update(self.members.shard, values)
        # torchmetrics squeezes a single number.
        return metric.compute().view(self.members.total, *values.shape[1:])

    def report(self, values: Mapping[str, float], step: int, shown: Sequence[str] = ()) -> None:
        """Log `values` at `step`, whether or not Lightning logs that step."""
        for name, value in values.items():
            # As a tensor, or Lightning would move it to the GPU and read it back at every step.
            self.log(name, torch.tensor(value), prog_bar=name in shown, logger=False, batch_size=1)
        for logger in self.trainer.loggers:
            logger.log_metrics(dict(values), step)

    def trial_loss(self) -> Tensor:
        return self.ensemble.terms(*self.ensemble.log_probs()).loss.mean()

    def _copy_agents(self, state: Mapping[str, Any], roles: tuple[Role, ...], source: Path | str) -> None:
        """Copy the agents of `roles` from a `state` member for member, or from a single pair to every member."""
        support = self.ensemble.support
        if state["_extra_state"]["labels"] != self.members.labels or not torch.equal(
            state["ensemble.support"], support.cpu()
        ):
            raise InputError(f"{source} was trained on a lexicon with other labels, another shape or other zeros")
        if (count := len(state["phases.stopped_at"])) not in (1, self.members.total):
            raise InputError(f"{source} has {count:,} members, where this run needs 1 or {self.members.total:,}")
        state = map_members(state, lambda whole: whole.expand(self.members.total, *whole.shape[1:])[self.members.shard])
        for role in roles:
            prefix = f"ensemble.{role}."
            theirs = {name: value for name, value in state.items() if name.startswith(prefix)}
            require_same_shapes(theirs, self.ensemble.stacked(role).state_dict(prefix=prefix), source)
            self.ensemble.stacked(role).load_state_dict({name.removeprefix(prefix): theirs[name] for name in theirs})

    def _build_for(self, data: LexiconDataModule, ranks: Ranks) -> None:
        """Make this rank's share of the ensemble. Agents that were trained before keep their weights."""
        trainer = self.trainer
        earlier = self.state_dict() if self.is_trained else None
        dtype = network_dtype(
            torch.float32 if "mixed" in trainer.precision else self.dtype,
            trainer.precision,
            trainer.strategy.root_device,
        )
        count = len(self._member_grid(data)) if self._member is None else 1
        require_ensemble_fits(
            partial(self._agent, dtype=dtype), count, len(data.data_labels), len(data.hypothesis_labels)
        )
        members = self.members_of(data)
        alternation, _ = alternation_of(self._first_problem(data))
        self.members = Members(data.all_labels, len(members), ranks.shard(len(members)))
        self._build(
            [member.weight_seed(data.seed) for member in members.values()][self.members.shard],
            alternation.teacher_problem.layout.unpack(alternation.log_lexicon, -torch.inf)[0].isfinite(),
            [
                alternation.teacher_problem.log_data_prior[0].clone(),
                alternation.teacher_problem.log_hypothesis_prior[0].clone(),
            ],
            dtype,
        )
        if earlier:
            self._copy_agents(earlier, ROLES, "this model")
        each = f" for each of {len(members):,} members" if len(members) > 1 else ""
        self.ranks.print(f"{len(data.data_labels):,} data and {len(data.hypothesis_labels):,} hypotheses{each}.")
        if len(members) < ranks.world_size:
            self.ranks.print("There are more devices than members, so each trains them all, and no time is saved.")

    def _member_grid(self, data: LexiconDataModule) -> MemberGrid:
        return MemberGrid(data.repeats, data.scales, both_pairings=self.minimisation == "joint")

    def _first_problem(self, data: LexiconDataModule) -> SolverInput:
        """The first lexicon with its labels, for errors to name. All members share its zeros and its priors."""
        first = data.labelled(data.lexicons([self._member_grid(data)[self._member or 0]])[0])
        return SolverInput.of("lexicon", first, self._priors, self.objective.as_dict())

    def _build_like(self, state: Mapping[str, Any]) -> None:
        """Make the whole ensemble of a checkpoint's `state`. The lexicon is not needed."""
        support, count = state["ensemble.support"], len(state["phases.stopped_at"])
        self.members = Members(state["_extra_state"]["labels"], count, slice(0, count))
        priors = [state[f"ensemble.log_{name}"].cpu().clone() for name in self._priors]
        self._build(range(self.members.total), support.cpu().clone(), priors, _weight_dtype(state))

    def _build(self, seeds: Sequence[int], support: Tensor, log_priors: list[Tensor], dtype: torch.dtype) -> None:
        data_prior, hypothesis_prior = log_priors
        make = partial(self._agent, dtype=dtype)
        self.ensemble = Ensemble(make, seeds, support, data_prior, hypothesis_prior, self.objective)
        if self.frozen:
            self.ensemble.stacked(self.frozen).requires_grad_(False)
        fixed = [role for role in ROLES if not trainable_parameters(self.ensemble.stacked(role))]
        if len(fixed) == len(ROLES):
            raise InputError("both agents are frozen, so there are no parameters to train")
        self.frozen = fixed[0] if fixed else None
        self.phases = LexiconRecipe(
            self.ensemble, may_solve=tuple(role for role in self._may_solve if role not in self.ready)
        )

    def _agent(self, role: Role, contexts: int, choices: int, *, dtype: torch.dtype) -> Agent:
        kind = TeacherCallable if role == "teacher" else LearnerCallable
        agent = make_agent(self.factories[role], kind, role, contexts, choices)
        if agent is self.factories[role]:
            # Every member starts from the weights of a ready network.
            return deepcopy(agent).to("cpu", dtype)
        agent = agent.to(dtype)
        if self._is_tuned and is_mlp(agent):
            data_dependent_init_(list(agent.network)[:-1], _sparse_identity(contexts, dtype))
        return agent

    def _end_step(self, steps_taken: int) -> None:
        self._stop_if_finished(steps_taken)
        interval = self.trainer.log_every_n_steps  # type: ignore[attr-defined]
        is_early = steps_taken < interval and steps_taken % _EARLY_INTERVAL == 0
        self.phases.is_reported = is_logged_step(self.trainer) or is_early or self.trainer.should_stop
        if self.phases.is_reported:
            values = self._mean_metrics("train") | logged_settings(self)
            values["train/unfinished_members"] = float(self.all_gather_members(self.phases.active).sum())
            self.report(
                {name: float(value) for name, value in values.items()}, steps_taken, shown=("train/loss", "train/cc")
            )

    def _stop_if_finished(self, steps_taken: int) -> None:
        # Asking a GPU would hold up a gradient step. Finished members stay still, so a late answer changes no plan.
        is_cheap = self.device.type == "cpu" or not self.is_joint or is_logged_step(self.trainer)
        all_stopped = (
            self.has_stopping_rule and is_cheap and not self.ranks.all_reduce_any(bool(self.phases.active.any()))
        )
        if all_stopped or self.schedule.is_over(steps_taken):
            self.trainer.should_stop = True

    def _gather_members(self, part: Tensor) -> Tensor:
        return self.ranks.gather_shards(part, self.members.total)

    def _mean_metrics(self, stage: str) -> dict[str, Any]:
        metrics = lexicon_metrics(self.ensemble, *self.ensemble.log_probs())
        means = self.all_gather_members(torch.stack(list(metrics.values()), 1)).mean(0)
        return {f"{stage}/{name}": mean for name, mean in zip(metrics, means, strict=True)}


def _weight_dtype(state: Mapping[str, Any]) -> torch.dtype:
    return next(value for name, value in state.items() if name.startswith("ensemble.teacher.")).dtype


def _sparse_identity(size: int, dtype: torch.dtype) -> Tensor:
    """A sparse identity matrix. A dense identity would take gigabytes for a long lexicon."""
    diagonal = torch.arange(size).expand(2, -1)
    return sparse_matrix(diagonal, torch.ones(size, dtype=dtype), (size, size))
