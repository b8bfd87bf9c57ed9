"""What a CommunicationModule measures while it runs: its logged metrics, its language, and whether steps still gain."""

import warnings
from collections.abc import Collection, Mapping
from contextlib import nullcontext, suppress
from typing import Any

import torch
from torch import Tensor

from vcc_lightning._lightning import is_last_scored_batch
from vcc_lightning._utils.seeding import seeded_generator
from vcc_lightning.agents.base import eval_mode
from vcc_lightning.channels.base import Channel
from vcc_lightning.datamodules.hypotheses import HypothesisSource
from vcc_lightning.errors import InputError, ResultWarning
from vcc_lightning.objective import Objective
from vcc_lightning.scoring import Scorer, Scores, score_rows
from vcc_lightning.tables.images import as_rows

_LANGUAGE_ROWS = 300
_CAUTION_ROWS, _PLATEAU_ROWS = 1_000, 2_000


class MetricLog:
    """Scores the rows of each loader of a validation or a test, and then logs the result."""

    def __init__(self) -> None:
        self.scores: dict[int, Scores] = {}  # the latest, by loader
        self._scorers: dict[int, Scorer] = {}
        self._language: dict[str, Any] = {}

    def add(self, module: Any, rows: Tensor, loader: int) -> None:
        """Take a batch of `rows` [N, D] from the `loader` of that number."""
        if loader not in self._scorers:
            options = {"is_quick": module.trainer.state.fn == "fit", "ranks": module.ranks}
            self._scorers[loader] = Scorer(module.channel, module.objective, module.source.marginal, **options)
        self._scorers[loader].add(rows)
        # By the end of the epoch, a callback such as WeightAveraging has swapped the weights back.
        if is_last_scored_batch(module.trainer):
            self._compute(module)

    def log(self, module: Any, stage: str) -> None:
        """Log the metrics of all the rows since the last call, for the `stage` "val" or "test"."""
        if self._scorers:
            self._compute(module)
        values, prefix = dict(self._language), module.logged_as(stage)
        for loader, scores in self.scores.items():
            suffix = f"/dataloader_idx_{loader}" if len(self.scores) > 1 else ""
            values |= {name + suffix: value for name, value in scores.values.items()}
        log_values(module, {f"{prefix}/{name}": value for name, value in values.items() if value is not None})

    def _compute(self, module: Any) -> None:
        scorers, self._scorers, self.scores = self._scorers, {}, {}
        # A trial on a few batches may lack the rows for one game.
        with suppress(InputError) if module.trainer.sanity_checking or module.trainer.fast_dev_run else nullcontext():
            self.scores = {loader: scorer.compute() for loader, scorer in scorers.items()}
        self._language = _language_scores(module) if module.channel.length else {}


def log_values(module: Any, values: Mapping[str, float | Tensor], shown: Collection[str] = ()) -> None:
    """Log `values` that are pooled over the ranks already. Those that are `shown` go to the progress bar too."""
    for name, value in values.items():
        # Lightning reads the progress bar's values again at every step, so they must not stay on a GPU.
        number = torch.tensor(float(value), dtype=torch.float64)
        module.log(name, number, name in shown, batch_size=1, add_dataloader_idx=False)


def _language_scores(module: Any) -> dict[str, Any]:
    """The structure of the teacher's messages, on a fixed sample of the hypotheses that are scored."""
    hypotheses, labels = labelled_sample(module.source, _LANGUAGE_ROWS, distinct=bool(module.attribute_values))
    scores: dict[str, Any] = {}
    for name, value in module.channel.language_scores(hypotheses.to(module.device), labels).items():
        scores |= {f"{name}/{at}": own for at, own in enumerate(value)} if isinstance(value, list) else {name: value}
    return scores


def labelled_sample(source: HypothesisSource, most: int, *, distinct: bool) -> tuple[Tensor, Tensor | None]:
    """At most `most` scored hypotheses [N, D], with their labels [N]. `distinct` drops unlabelled repeats."""
    points, labels = source.scoring_points, source.scoring_labels
    if distinct and labels is None:
        points = as_rows(points[:100_000]).unique(dim=0)
    chosen = torch.randperm(len(points), generator=seeded_generator(source.seed, "language"))[:most]
    return as_rows(points[chosen]), None if labels is None else labels[chosen]


@torch.no_grad()
def cautions(channel: Channel, source: HypothesisSource) -> list[str]:
    """Sentences on how the teacher wastes the channel on the training hypotheses."""
    with eval_mode(channel):
        return list(channel.cautions(source.sample(_CAUTION_ROWS, "cautions").to(channel.standardizer.centre.device)))


def warn_of_waste(channel: Channel, source: HypothesisSource) -> None:
    for sentence in cautions(channel, source):
        warnings.warn(sentence, ResultWarning, stacklevel=2)


def fixed_sample_loss(channel: Channel, objective: Objective, source: HypothesisSource) -> float:
    """The loss on training hypotheses and draws that are the same at every call."""
    rows = source.sample(max(_PLATEAU_ROWS, channel.likelihood.candidates), "plateau")
    return score_rows(channel, objective, rows, is_quick=True).values["loss"]
