"""Finitely many data for finitely many hypotheses, in one pair of networks or an ensemble."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from vcc_lightning.agents import CategoricalLearner, Learner, MLPTeacher, Teacher
from vcc_lightning.agents.base import Agent
from vcc_lightning.agents.ensemble import ROLES, Ensemble, Role, require_room
from vcc_lightning.agents.networks import tell_apart
from vcc_lightning.agents.stack import is_perceptron
from vcc_lightning.datamodules.lexicon import LexiconDataModule
from vcc_lightning.errors import InputError, require_positive
from vcc_lightning.exact.memory import sparse_matrix
from vcc_lightning.lexicons import Roster
from vcc_lightning.modules.base import AgentsModule
from vcc_lightning.modules.members import Standing, map_members
from vcc_lightning.modules.settings import require_trainable
from vcc_lightning.recipes import RecipeName
from vcc_lightning.recipes.base import PeakRates
from vcc_lightning.recipes.discrete import DiscreteRecipe
from vcc_lightning.recipes.phases import Minimisation, Phase, Schedule, usual_rounds
from vcc_lightning.recipes.rates import learning_rate
from vcc_lightning.solver.api import game_of
from vcc_lightning.solver.problem import Problem


class DiscreteModule(AgentsModule):
    """A teacher and a learner that minimise distortion + ε · rate + δ · marginal_kl on a lexicon.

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
    """

    shares_weights = False

    def __init__(
        self,
        epsilon: float = 1.0,
        delta: float = 0.0,
        data_prior: list[float] | dict[str, float] | None = None,
        hypothesis_prior: list[float] | dict[str, float] | None = None,
        minimisation: Minimisation = "alternating",
        pretrain: bool = True,
        rounds: int | None = None,
        teacher: Callable[[int, int], Teacher] = MLPTeacher,
        learner: Callable[[int, int], Learner] = CategoricalLearner,
        recipe: RecipeName = "fast",
        teacher_learning_rate: float | None = None,
        learner_learning_rate: float | None = None,
        member: int | None = None,
    ) -> None:
        super().__init__()
        self._peaks = PeakRates(teacher_learning_rate, learner_learning_rate)
        require_trainable(epsilon, delta, self._peaks)
        if rounds is not None:
            require_positive("model.rounds", rounds)
            if minimisation == "joint":
                raise InputError("model.rounds does not apply to joint minimisation: set trainer.max_steps")
        self.settings: dict[str, Any] = {"epsilon": epsilon, "delta": delta}
        self.priors = {"data_prior": data_prior, "hypothesis_prior": hypothesis_prior}
        self.minimisation, self.pretrain, self.recipe_name = minimisation, pretrain, recipe
        self._rounds, self._member, self._resumed_from = rounds, member, 0
        self._factories = {"teacher": teacher, "learner": learner}
        # Joint minimisation ends where its start leads it, so both recipes keep the paper's start and steps.
        self._is_tuned = recipe == "fast" and minimisation == "alternating"
        self.may_solve = () if recipe == "paper" else ROLES if minimisation == "alternating" else ROLES[:1]
        self.automatic_optimization = False

    def build(self, data: LexiconDataModule, dtype: torch.dtype) -> None:
        """Make this rank's share of the ensemble, once the data have said what the lexicons are."""
        roster = Roster(data.repeats, data.scales, both_pairings=self.minimisation == "joint")
        if self._member is not None and not 0 <= self._member < len(roster):
            raise InputError(f"model.member must be from 0 to {len(roster) - 1}; got {self._member}")
        numbers = range(len(roster)) if self._member is None else [self._member]
        make = partial(self._agent, dtype=dtype)
        require_room(make, len(numbers), len(data.data_labels), len(data.hypothesis_labels))
        self.members = {number: roster[number] for number in numbers}
        self.lexicons = data.lexicons(list(self.members.values()))
        # The first lexicon alone, so that errors name its labels.
        single = Problem.of("lexicon", data.labelled(self.lexicons[0]), self.priors, self.settings)
        game_of(single)
        self.priors_in_order = {name: prior[0] for name, prior in single.vectors.items()}
        self._share = self.ranks.share(len(numbers))
        game, _ = game_of(Problem.of("lexicon", self.lexicons[self._share], self.priors_in_order, self.settings))
        teaching = game.teaching
        self.ensemble = Ensemble(
            make,
            [roster[number].weight_seed(data.seed) for number in numbers[self._share]],
            teaching.layout.unpack(game.log_lexicon[:1], -torch.inf)[0].isfinite(),
            teaching.log_data_prior[0].clone(),
            teaching.log_hypothesis_prior[0].clone(),
            **self.settings,
        )
        self.recipe = DiscreteRecipe(self.ensemble, game, may_solve=self.may_solve)

    def restore(self, checkpoint: dict[str, Any]) -> None:
        """Make a checkpoint's whole ensemble, to be scored and not trained. The lexicon is not needed."""
        saved = checkpoint["state_dict"].items()
        state = {name.removeprefix("ensemble."): value for name, value in saved if name.startswith("ensemble.")}
        weight = next(value for name, value in state.items() if name.startswith("teacher."))
        shared = state["support"], state["log_data_prior"], state["log_hypothesis_prior"]
        self.ensemble = Ensemble(partial(self._agent, dtype=weight.dtype), range(len(weight)), *shared, **self.settings)
        self.ensemble.load_state_dict(state)

    def move_weights(self, device: torch.device) -> None:
        for role in ROLES:
            self.ensemble.stack(role).to(device)

    @property
    def has_stopping_rule(self) -> bool:
        return self.ensemble.epsilon >= 1 if self.minimisation == "joint" else len(self.schedule.solved) == len(ROLES)

    def standing(self) -> Standing:
        """All ranks must ask, and the first gets every member's."""
        log_teacher, log_learner = (self._joined(table).to(self.device) for table in self.ensemble.tables())
        return Standing((log_teacher, log_learner), self._joined(self.recipe.stopped_at))

    def on_fit_start(self) -> None:
        solved = self.recipe.prepare(self.ranks)
        rounds = self._rounds or (None if len(solved) == len(ROLES) else usual_rounds(self.ensemble.support.shape))
        self.schedule = Schedule(self.minimisation, self.pretrain, solved, rounds, self.trainer.max_steps)
        self._stop_if_finished(self._resumed_from)

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        map_members(checkpoint, self._joined)

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        if self.ranks.size > 1:
            map_members(checkpoint, lambda whole: whole[self._share].clone())
        # The Trainer learns its step only after on_fit_start.
        self._resumed_from = checkpoint["global_step"]

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.Adam([{"params": self.ensemble.stack(role).parameters()} for role in ROLES], fused=True)

    def training_step(self, batch: int, batch_idx: int) -> Tensor:
        step, optimizer = self.global_step, self.trainer.optimizers[0]
        phase = self.schedule.at(step)
        if step == phase.start:
            optimizer.state.clear()
        faces_lexicon = not self.pretrain and phase.round == 1
        if phase.solved:
            losses = self.recipe.solve(phase, faces_lexicon=faces_lexicon)
        else:
            losses = self.recipe.loss(phase, step, faces_lexicon=faces_lexicon)
            # A sum, so that each member's gradient is the one that it would have alone.
            self.manual_backward(losses.sum())
            self._ready(optimizer, phase, step)
        self._stop_if_finished(step + 1)
        # Lightning counts the optimiser's steps, so a solved phase takes an empty one.
        self.optimizers().step()  # type: ignore[union-attr]
        optimizer.zero_grad()
        return losses.detach().mean()

    def validation_step(self, batch: int, batch_idx: int) -> None:
        self._log_metrics("val")

    def test_step(self, batch: int, batch_idx: int) -> None:
        self._log_metrics("test")

    def predict_step(self, batch: int, batch_idx: int) -> Tensor:
        """The first member's q(d|h), [N, K]."""
        return self.ensemble.first_tables()[0].exp().T

    def trial_loss(self) -> Tensor:
        return self.ensemble.terms(*self.ensemble.tables()).loss.mean()

    def _agent(self, role: Role, contexts: int, choices: int, *, dtype: torch.dtype) -> Agent:
        agent: Any = self._factories[role](contexts, choices).to(dtype)
        if self._is_tuned and is_perceptron(agent):
            tell_apart(list(agent.network)[:-1], _sparse_identity(contexts, dtype))
        return agent

    def _stop_if_finished(self, steps_taken: int) -> None:
        # Asking a GPU would hold up a gradient step. Finished members stay still, so a late answer changes no plan.
        is_cheap = self.device.type == "cpu" or self.minimisation != "joint" or self.is_logged(steps_taken)
        all_stopped = self.has_stopping_rule and is_cheap and not self.ranks.any(bool(self.recipe.active.any()))
        if all_stopped or self.schedule.is_over(steps_taken):
            self.trainer.should_stop = True

    def _joined(self, part: Tensor) -> Tensor:
        return self.ranks.joined(part, len(self.members))

    def _ready(self, optimizer: torch.optim.Optimizer, phase: Phase, step: int) -> None:
        """Set the step's rates, and take the momentum from members that have just finished."""
        progress = (step - phase.start) / phase.length
        for group, role, peak in zip(optimizer.param_groups, ROLES, self._peaks, strict=True):
            group["lr"] = learning_rate(self.ensemble.stack(role), progress, peak=peak, tuned=self._is_tuned)
        if phase.aim == "joint":
            finished = (self.recipe.stopped_at == step).to(self.ensemble.network_device)
            for state in optimizer.state.values():
                _zero_rows(state["exp_avg"], finished)

    def _log_metrics(self, stage: str) -> None:
        metrics = self.ensemble.metrics(*self.ensemble.tables())
        means = self.ranks.pooled(len(metrics["loss"]), *(values.mean() for values in metrics.values()))
        self.log_dict({f"{stage}/{name}": mean for name, mean in zip(metrics, means, strict=True)}, batch_size=1)


def _zero_rows(tensor: Tensor, chosen: Tensor) -> None:
    """Indices spare the CPU a pass over all the rows, but a GPU would have to be waited for to count them."""
    if tensor.is_cpu:
        tensor.index_fill_(0, chosen.nonzero()[:, 0], 0)
    else:
        tensor.movedim(0, -1).masked_fill_(chosen, 0)


def _sparse_identity(size: int, dtype: torch.dtype) -> Tensor:
    """A dense one would take gigabytes for a long lexicon."""
    diagonal = torch.arange(size).expand(2, -1)
    return sparse_matrix(diagonal, torch.ones(size, dtype=dtype), (size, size))
