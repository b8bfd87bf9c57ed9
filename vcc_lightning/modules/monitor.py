"""What a CommunicationModule measures while it runs: its logged metrics, its language, and whether steps still gain."""

import warnings
from typing import Any

import torch
from torch import Tensor

from vcc_lightning._utils.seeding import seeded_generator
from vcc_lightning.agents.base import eval_mode
from vcc_lightning.channels.base import Channel
from vcc_lightning.datamodules.hypotheses import HypothesisSource
from vcc_lightning.errors import ResultWarning
from vcc_lightning.metrics import ObjectiveMetric, scoring_draws
from vcc_lightning.objective import Objective
from vcc_lightning.tables.images import as_rows

_LANGUAGE_ROWS = 300
_CAUTION_ROWS, _PLATEAU_ROWS = 1_000, 2_000


class MetricLog:
    """Sums the objective over the batches of each loader, and then logs it."""

    def __init__(self) -> None:
        self._metrics: dict[int, ObjectiveMetric] = {}

    def add(self, module: Any, hypotheses: Tensor, *, loader: int, batch: int, draws: int) -> ObjectiveMetric:
        """Score a `batch` of `hypotheses` [N, D] from that `loader`, with so many `draws` unless sums are exact."""
        if loader not in self._metrics:
            metric = ObjectiveMetric(module.objective, over_ranks=module.ranks.world_size > 1)
            self._metrics[loader] = metric.to(module.device)
        channel, key = module.channel, (batch, module.ranks.rank)
        self._metrics[loader].score(
            channel, hypotheses, module.source.marginal, draws=scoring_draws(channel, draws), key=key
        )
        return self._metrics[loader]

    def log(self, module: Any, stage: str) -> None:
        """Log the metrics since the last call, under `stage`."""
        metrics, self._metrics = self._metrics, {}
        for loader, metric in metrics.items():
            suffix = f"/dataloader_idx_{loader}" if len(metrics) > 1 else ""
            for name, value in metric.compute().items():
                is_shown = stage == "train" and name in ("loss", "cc", "success")
                # Lightning reads the progress bar's values again at every step, so they must not stay on a GPU.
                module.log(f"{stage}/{name}{suffix}", value.cpu(), is_shown, batch_size=1, add_dataloader_idx=False)


def log_language(module: Any, stage: str) -> None:
    """Log the structure of the teacher's messages, on a fixed sample of the hypotheses that are scored."""
    if not module.channel.length:
        return
    hypotheses, labels = labelled_sample(module.source, _LANGUAGE_ROWS, distinct=bool(module.attribute_values))
    for name, value in module.channel.language_scores(hypotheses.to(module.device), labels).items():
        values = {f"{name}/{at}": own for at, own in enumerate(value)} if isinstance(value, list) else {name: value}
        for key, own in values.items():
            if own is not None:
                module.log(f"{stage}/{key}", torch.tensor(float(own)), batch_size=1, add_dataloader_idx=False)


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


@torch.no_grad()
def fixed_sample_loss(channel: Channel, objective: Objective, source: HypothesisSource) -> float:
    """The loss on training hypotheses and draws that are the same at every call."""
    device, size = channel.standardizer.centre.device, max(_PLATEAU_ROWS, channel.likelihood.candidates)
    metric, rows = ObjectiveMetric(objective).to(device), channel.whole_games(source.sample(size, "plateau"))
    with eval_mode(channel):
        metric.score(channel, rows.to(device), draws=scoring_draws(channel, 1))
    return float(metric.compute()["loss"]) if len(rows) else 0.0
