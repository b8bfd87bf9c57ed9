"""The callbacks that the modules bring with them: the logged metrics, the check for NaN, and the early stop."""

import random
import warnings
from collections.abc import Collection, Mapping
from contextlib import nullcontext, suppress
from dataclasses import asdict
from typing import TYPE_CHECKING, Any

import torch
from lightning.pytorch import Callback, Trainer
from torch import Tensor

from vcc_lightning._lightning import is_last_scored_batch
from vcc_lightning._utils.seeding import seeded_generator
from vcc_lightning.agents.base import eval_mode
from vcc_lightning.channels.base import Channel
from vcc_lightning.datamodules.hypotheses import HypothesisSource
from vcc_lightning.errors import InputError, ResultWarning, RunError
from vcc_lightning.metrics import METRICS, ObjectiveMetric
from vcc_lightning.modules.base import AgentsModule
from vcc_lightning.modules.checks import batch_rows, checked_rows
from vcc_lightning.modules.optimizers import RecipeScheduler
from vcc_lightning.modules.pairs import channel_of, meeting_channels, score_meetings
from vcc_lightning.modules.tools import is_logged_step
from vcc_lightning.recipes.plateau import CHECK_INTERVAL, Plateau
from vcc_lightning.scoring import Scorer, Scores, mean_scores, mean_values
from vcc_lightning.tables.images import as_rows

if TYPE_CHECKING:
    from vcc_lightning.modules.communication import CommunicationModule

_LANGUAGE_ROWS, _CAUTION_ROWS, _PLATEAU_ROWS, _LOGGED_PAIRS = 300, 1_000, 2_000, 9


class Monitor(Callback):
    """Logs a CommunicationModule's metrics: on a training batch, and on each loader of a validation or a test."""

    def __init__(self) -> None:
        self.scores: dict[int, Scores] = {}  # the latest of a validation or a test, by loader
        self._scorers: dict[int, list[Scorer]] = {}
        self._language: dict[str, Any] = {}

    def on_train_batch_start(self, trainer: Trainer, module: "CommunicationModule", batch: Any, batch_idx: int) -> None:
        channel, ranks, step = module.channel, module.ranks, trainer.global_step
        if not is_logged_step(trainer) or not len(
            rows := channel.whole_games(checked_rows(batch_rows(module, batch), channel))
        ):
            return
        generator, meetings, results = seeded_generator(0, "logged", step, ranks.rank), meeting_channels(module), []
        # Of a large population only some pairs are scored, so that logging stays cheap.
        for pair in random.Random(step).sample(meetings, min(len(meetings), _LOGGED_PAIRS)):
            metric = ObjectiveMetric(module.objective, over_ranks=ranks.world_size > 1).to(module.device)
            with torch.no_grad(), eval_mode(pair):
                metric.score(pair, rows, int(not pair.scores_exactly), generator, module.source.marginal)
                pair.require_bounded(metric.latest, ranks, step)
            results.append({f"train/{name}": float(own) for name, own in metric.compute().items() if name in METRICS})
        values = mean_values(results)
        _log(module, values | logged_settings(module), shown=("train/loss", "train/cc", "train/success"))

    def on_validation_batch_end(
        self,
        trainer: Trainer,
        module: "CommunicationModule",
        rows: Any,
        batch: Any,
        batch_idx: int,
        dataloader_idx: int = 0,
    ) -> None:
        if dataloader_idx not in self._scorers:
            options: Any = {"is_quick": trainer.state.fn == "fit", "ranks": module.ranks}
            self._scorers[dataloader_idx] = [
                Scorer(pair, module.objective, module.source.marginal, **options) for pair in meeting_channels(module)
            ]
        for scorer in self._scorers[dataloader_idx]:
            scorer.add(rows)
        # By the end of the epoch, a callback such as WeightAveraging has swapped the parameters back.
        if is_last_scored_batch(trainer):
            self._compute(trainer, module)

    def on_validation_epoch_end(self, trainer: Trainer, module: "CommunicationModule") -> None:
        if self._scorers:
            self._compute(trainer, module)
        values, prefix = dict(self._language), logged_as(module, "test" if trainer.testing else "val")
        for loader, scores in self.scores.items():
            suffix = f"/dataloader_idx_{loader}" if len(self.scores) > 1 else ""
            values |= {name + suffix: value for name, value in scores.values.items()}
        _log(module, {f"{prefix}/{name}": value for name, value in values.items() if value is not None})

    on_test_batch_end, on_test_epoch_end = on_validation_batch_end, on_validation_epoch_end  # type: ignore[assignment]

    def on_fit_end(self, trainer: Any, module: "CommunicationModule") -> None:
        is_reported = any(getattr(callback, "reports_cautions", False) for callback in trainer.callbacks)
        for sentence in (
            cautions(module.channel, module.source)
            if trainer.is_global_zero and not (is_reported or trainer.fast_dev_run)
            else ()
        ):
            warnings.warn(sentence, ResultWarning, stacklevel=2)

    def _compute(self, trainer: Any, module: "CommunicationModule") -> None:
        scorers, self._scorers, self.scores, self._language = self._scorers, {}, {}, {}
        # A trial on a few batches may lack the rows for one game.
        with suppress(InputError) if trainer.sanity_checking or trainer.fast_dev_run else nullcontext():
            self.scores = {loader: mean_scores([own.compute() for own in pairs]) for loader, pairs in scorers.items()}
        if has_language(module):
            for name, value in language_scores(module, _LANGUAGE_ROWS).items():
                self._language |= (
                    {f"{name}/{at}": own for at, own in enumerate(value)} if isinstance(value, list) else {name: value}
                )


class FiniteLoss(Callback):
    """Raises a RunError once a loss has been NaN or infinite. Only logged steps look, to spare a GPU the wait."""

    def on_fit_start(self, trainer: Trainer, module: AgentsModule) -> None:
        self.last_good_checkpoint: str | None = None  # for the message
        self._were_finite = torch.tensor(True)

    def on_train_batch_start(self, trainer: Trainer, *_: Any) -> None:
        self._is_due = is_logged_step(trainer)

    def on_train_batch_end(self, trainer: Trainer, module: AgentsModule, outputs: Any, *_: Any) -> None:
        self._were_finite = self._were_finite & outputs["loss"].isfinite() if outputs else self._were_finite
        if self._is_due:
            self._require(module, bool(self._were_finite))

    @torch.no_grad()
    def on_train_end(self, trainer: Trainer, module: AgentsModule) -> None:
        """Also try the present parameters, which the last step may have ruined. Every save calls this too."""
        self._require(module, bool(self._were_finite) and bool(module.trial_loss().isfinite()))  # type: ignore[operator]

    def _require(self, module: AgentsModule, is_finite: bool) -> None:
        if module.ranks.all_reduce_any(not is_finite):
            kept = f" The last good checkpoint is {self.last_good_checkpoint}." if self.last_good_checkpoint else ""
            rates = "model.teacher_learning_rate and model.learner_learning_rate"
            raise RunError(
                f"the loss turned NaN or infinite by step {module.global_step}.{kept} Try a smaller "
                f"{rates if module.factories['optimizer'] is None else 'lr in model.optimizer'}."
            )


class StopEarly(Callback):
    """Under the module's `stop_early`, lowers the learning rates and ends the run once steps gain nothing."""

    plateau: Plateau | None = None

    def setup(self, trainer: Trainer, *_: Any, **__: Any) -> None:
        self.plateau = self.plateau if trainer.global_step else None

    def on_train_start(self, trainer: Trainer, module: "CommunicationModule") -> None:
        steps = module.known_steps or module.usual_steps
        if not (module.stop_early and self.plateau and self.plateau.steps == steps):
            self.plateau = Plateau(steps) if module.stop_early else None
        trainer.should_stop |= bool(self.plateau and trainer.global_step >= self.plateau.last_step)

    def on_train_batch_start(self, trainer: Trainer, module: "CommunicationModule", *_: Any) -> None:
        plateau, step = self.plateau, trainer.global_step
        if not (plateau and module.plan):
            return
        if plateau.found_at is None and step >= (module.plan.opening_steps or 0) and step % CHECK_INTERVAL == 0:
            rows = module.source.sample(max(_PLATEAU_ROWS, module.likelihood.candidates), "plateau")
            plateau.update(
                step,
                module.ranks.run_on_rank_zero(lambda: score_meetings(module, rows, is_quick=True).trained_loss[0]),
            )
        for config in trainer.lr_scheduler_configs if plateau.found_at is not None else ():
            if isinstance(config.scheduler, RecipeScheduler):
                config.scheduler.share = plateau.rate_share(step)
                config.scheduler.step()

    def on_before_optimizer_step(self, trainer: Trainer, *_: Any) -> None:
        trainer.should_stop |= bool(self.plateau and trainer.global_step + 1 >= self.plateau.last_step)

    def on_save_checkpoint(self, trainer: Trainer, module: AgentsModule, checkpoint: dict[str, Any]) -> None:
        checkpoint["plateau"] = self.plateau and asdict(self.plateau)

    def on_load_checkpoint(self, trainer: Trainer, module: AgentsModule, checkpoint: dict[str, Any]) -> None:
        self.plateau = Plateau(**checkpoint["plateau"]) if checkpoint.get("plateau") else None


def logged_as(module: "CommunicationModule", stage: str) -> str:
    """The prefix of the metrics of the `stage` "val" or "test". Training rows are never called by those names."""
    own, trained = module.source.split, module.split
    return (
        "training_rows"
        if own and trained and own["fingerprint"] == trained["fingerprint"] and not own["holdout"]
        else stage
    )


def logged_settings(module: AgentsModule) -> dict[str, float]:
    """The coming step's ε, δ and learning rates, under the names that they are logged by."""
    groups = module.trainer.optimizers[0].param_groups
    rates = {"teacher_learning_rate": groups[0]["lr"], "learner_learning_rate": groups[len(groups) > 1]["lr"]}
    return {f"train/{name}": value for name, value in (module.objective.as_dict() | rates).items()}


def _log(module: AgentsModule, values: Mapping[str, float | Tensor], shown: Collection[str] = ()) -> None:
    """Log `values` that are pooled over the ranks already. Those that are `shown` go to the progress bar too."""
    for name, value in values.items():
        # Lightning reads the progress bar's values again at every step, so they must not stay on a GPU.
        module.log(
            name, torch.tensor(float(value), dtype=torch.float64), name in shown, batch_size=1, add_dataloader_idx=False
        )


def has_language(module: "CommunicationModule") -> bool:
    """Whether the language's metrics are measured: always for messages, and otherwise if attributes were given."""
    return bool(module.channel.length) or module.source.scoring_attributes is not None


def language_scores(module: "CommunicationModule", most: int, rows: Tensor | None = None) -> dict[str, Any]:
    """The language's metrics as a mean over the teachers, on `rows` or else on at `most` so many scored hypotheses."""
    source = module.source
    points, given = source.scoring_points, (source.scoring_labels, source.scoring_attributes)
    if rows is not None or (module.attribute_values and all(own is None for own in given)):
        points = as_rows(points[:100_000]).unique(dim=0) if rows is None else rows
    chosen = torch.randperm(len(points), generator=seeded_generator(source.seed, "language"))[:most]
    sample = as_rows(points[chosen]).to(module.channel.standardizer.centre.device)
    labels, attributes = (None if own is None else own[chosen] for own in given)
    with eval_mode(module):
        teachers = (channel_of(module, number, 0) for number in range(module.population.teachers))
        return mean_values([own.language_scores(sample, labels, attributes) for own in teachers])


@torch.no_grad()
def cautions(channel: Channel, source: HypothesisSource) -> list[str]:
    """Sentences on how the teacher wastes the channel on the training hypotheses."""
    with eval_mode(channel):
        return list(channel.cautions(source.sample(_CAUTION_ROWS, "cautions").to(channel.standardizer.centre.device)))
