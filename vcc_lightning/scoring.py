"""How a set of rows is scored. The logs, the summary and `vcc test` all ask this module.

Where data are drawn or games are dealt, the rows are first put in an order that depends on their values alone. So a
score does not depend on the order of the rows, on the size of their batches, or on a column's unit.
"""

import math
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.special import entr

from vcc_lightning._utils.distributed import Ranks
from vcc_lightning._utils.sampling import MOST_ENTRIES, Reservoir
from vcc_lightning._utils.seeding import seeded_generator
from vcc_lightning.agents.base import eval_mode
from vcc_lightning.channels.base import UNLIMITED, Channel
from vcc_lightning.errors import InputError, pluralize
from vcc_lightning.marginals import Marginal
from vcc_lightning.metrics import ObjectiveMetric
from vcc_lightning.objective import Objective
from vcc_lightning.tables.images import Hypotheses, row_batches, split

# Few rows are drawn for or dealt again, until a final score has about so many samples. A quick score takes a share.
_SAMPLES, _SAMPLE_ENTRIES, _QUICK_SHARE = 20_000, 200_000_000, 0.1
_MOST_DEALS, _ROW_ENTRIES = 20, 30_000_000
# The mutual information compares at most so many data with the hypotheses, at the cost of about so many numbers.
_MOST_DATA, _FEWEST_DATA, _INFORMATION_ENTRIES = 4_096, 128, 100_000_000


class Scores(NamedTuple):
    """The result for one set of rows."""

    values: dict[str, float]  # the loss, its terms, and any cc, success and accuracy
    standard_errors: dict[str, float]  # how much each mean would vary with other rows
    bounds: dict[str, list[float]]  # of marginal_kl and mutual_information, if data were drawn for a final score
    data_marginal: Tensor  # f_T [K], if the sums were exact
    rows: int  # how many were scored
    targets: int  # in games, how many rounds those rows played
    draws: int  # of a datum for each row, or 0 for exact sums

    @property
    def trained_loss(self) -> tuple[float, float]:
        """The loss that training descends, and its standard error. With given data, that is their likelihood's."""
        name = "given_loss" if "given_loss" in self.values else "loss"
        return self.values[name], self.standard_errors[name]


class Scorer:
    """Takes rows in batches of any size, and scores them as one set. Every rank must call `compute`.

    `marginal` gives ν's density for cc. A score that `is_quick`, as during a fit, draws less and finds no bounds.
    """

    def __init__(
        self,
        channel: Channel,
        objective: Objective,
        marginal: Marginal | None = None,
        *,
        is_quick: bool = False,
        ranks: Ranks | None = None,
    ) -> None:
        self._channel, self._marginal, self._ranks = channel, marginal, ranks or Ranks()
        self._effort, self._device = _QUICK_SHARE if is_quick else 1.0, channel.standardizer.centre.device
        self._candidates, self._draws, self._fillers = channel.likelihood.candidates, 0, 0
        self._sums_hypotheses = bool(channel.likelihood.value_counts) and not channel.observation_shape
        # Games need rows of all kinds to meet, and a sum over the hypotheses needs them all.
        self._is_pooled = self._candidates > 1 or (self._sums_hypotheses and not channel.scores_exactly)
        over_ranks = self._ranks.world_size > 1 and not self._is_pooled
        self._metric = ObjectiveMetric(objective, over_ranks=over_ranks).to(self._device)
        self._generator, self._rows = seeded_generator(0, "scoring"), torch.empty(0)
        self._waiting = self._reservoir()

    def add(self, rows: Tensor) -> None:
        """Take a batch of `rows` [N, D]."""
        if self._channel.scores_exactly and not self._is_pooled:
            self._score(rows)
            return
        if not self._is_pooled and self._waiting.seen and self._waiting.seen + len(rows) > self._waiting.room:
            self._score_set(self._waiting.rows())
        self._waiting.least = max(self._candidates, 0 if self._is_pooled else len(rows))
        self._waiting.add(rows.detach().cpu().double())

    def compute(self) -> Scores:
        """The scores of all the rows so far."""
        if self._waiting.seen:
            own = self._waiting.rows()
            self._score_set(torch.cat(self._ranks.all_gather_object(own)) if self._is_pooled else own)
        found = {name: float(value) for name, value in self._metric.compute().items()}
        targets = round(found.pop("count"))
        rows = len(self._rows) if self._is_pooled else targets
        values = {name: value for name, value in found.items() if not name.endswith("_deviation")}
        errors = {
            name: found[key] / math.sqrt(max(rows - 1, 1)) for name in values if (key := f"{name}_deviation") in found
        }
        bounds = self._bounds(values) if self._draws and (self._effort == 1 or self._sums_hypotheses) else {}
        return Scores(
            values, errors, bounds, self._metric.data_marginal.cpu(), rows, targets + self._fillers, self._draws
        )

    def _reservoir(self) -> Reservoir:
        return Reservoir(seeded_generator(0, "scored sample", self._ranks.rank))

    def _score_set(self, rows: Tensor) -> None:
        channel, self._waiting, most = (
            self._channel,
            self._reservoir(),
            self._channel.affordable(UNLIMITED, 0.35 * self._effort),
        )
        self._rows = shuffled(rows)[:most]
        played = dealt(self._rows, self._candidates, self._effort) if self._candidates > 1 else self._rows
        played = channel.whole_games(played[:most])
        if not channel.scores_exactly:
            entries = channel.entries_per_hypothesis(1)
            samples = min(self._effort * min(_SAMPLES, _SAMPLE_ENTRIES // entries), most)
            self._draws = max(min(int(samples / len(played)), _ROW_ENTRIES // entries), 1)
        # The rows that fill up a deal's last game would otherwise count twice in an exact sum.
        count, fillers = len(self._rows), 0 if self._draws else -len(self._rows) % self._candidates
        is_target = torch.arange(len(played)) % (count + fillers) < count
        self._fillers += int((~is_target).sum())
        parts = split(played, self._candidates)
        for part, mask in zip(parts, is_target.split([len(part) for part in parts]), strict=True):
            self._score(part, mask if fillers else None)

    @torch.no_grad()
    def _score(self, rows: Tensor, is_target: Tensor | None = None) -> None:
        # Without autocast, so that the scores are those of `teach` and `infer`.
        with eval_mode(self._channel), torch.autocast(self._channel.anchor.device.type, enabled=False):
            rows = rows.to(self._device)
            self._metric.score(self._channel, rows, self._draws, self._generator, self._marginal, is_target)

    def _bounds(self, values: dict[str, float]) -> dict[str, list[float]]:
        """Bounds on marginal_kl and mutual_information. If they meet, `values` are corrected in place.

        The fitted density gives the least marginal_kl. The mutual information about some of the hypotheses is, in
        expectation, at most that about them all.
        """
        pairs = self._channel.affordable(
            max(_INFORMATION_ENTRIES // self._channel.entries_per_pair, 4), 0.06 * self._effort
        )
        rows = self._rows[: math.isqrt(pairs)]
        is_whole = (
            self._sums_hypotheses
            and len(self._rows[:, : self._channel.dimension].unique(dim=0)) * _FEWEST_DATA <= pairs
        )
        information = self._mutual_information(self._rows if is_whole else rows, pairs)
        low, high = values["marginal_kl"], max(values["rate"] - information, 0.0)
        if is_whole:
            change = self._metric.objective.delta * (high - low)
            values |= {name: values[name] + change for name in ("loss", "cc") if name in values}
            values |= {"marginal_kl": (low := high), "mutual_information": values["rate"] - high}
        both = [low, max(low, high)]
        return {"marginal_kl": both, "mutual_information": [values["rate"] - end for end in reversed(both)]}

    @torch.no_grad()
    def _mutual_information(self, rows: Tensor, pairs: int) -> float:
        """H(h) - H(h|d) if h is one of `rows` [N, D], from about so many `pairs` of a drawn datum and a hypothesis."""
        channel = self._channel
        rows = rows[:, : channel.dimension] if self._sums_hypotheses else rows
        distinct, counts = (
            rows.unique(dim=0, return_counts=True) if self._sums_hypotheses else (rows, torch.ones(len(rows)))
        )
        prior = counts.double() / len(rows)
        count = max(
            int(min(self._effort * _MOST_DATA, pairs // len(distinct))), channel.affordable(_FEWEST_DATA, 0.004)
        )
        speakers, entropies = rows[:count].to(self._device), []
        with eval_mode(channel), torch.autocast(channel.anchor.device.type, enabled=False):
            choices = [channel.teach(part) for part in channel.in_parts(distinct.to(self._device), 1)]
            draws = max(count // len(speakers), 1)
            for part in channel.in_parts(speakers, draws):
                data = channel.draw(part, channel.noise(len(part), draws, self._generator)).flatten(0, 1)
                for some in data.split(max(_INFORMATION_ENTRIES // (10 * channel.entries_per_pair * len(distinct)), 1)):
                    log_teacher = torch.cat([channel.log_teacher_of(choice, some).cpu() for choice in choices], 1)
                    entropies.append(entr((log_teacher + prior.log()).softmax(1)).sum(1))
        return max(float(entr(prior).sum() - torch.cat(entropies).mean()), 0.0)


def score_rows(channel: Channel, objective: Objective, rows: Hypotheses, *args: Any, **options: Any) -> Scores:
    """The scores of `rows` in this process alone. The other arguments are those of `Scorer`."""
    scorer = Scorer(channel, objective, *args, **options)
    for batch in row_batches(rows):
        scorer.add(batch)
    return scorer.compute()


def mean_scores(scores: list[Scores]) -> Scores:
    """The mean of several pairs' `scores` on the same rows."""
    if len(scores) == 1:
        return scores[0]
    values, errors, bounds = (mean_values([own[at] for own in scores]) for at in range(3))  # type: ignore[misc]
    return scores[0]._replace(values=values, standard_errors=errors, bounds=bounds)


def mean_values(results: list[dict[str, Any]]) -> dict[str, Any]:
    """The mean of each number or list of numbers in `results`, among those in which it is not None."""
    found = {name: [own[name] for own in results if own[name] is not None] for name in results[0]}
    return (
        results[0]
        if len(results) == 1
        else {name: np.mean(own, 0).tolist() if own else None for name, own in found.items()}
    )


def shuffled(rows: Tensor) -> Tensor:
    """`rows` [N, D] in a random order that depends neither on their present order nor on a column's unit."""
    generator, spread = seeded_generator(0, "order"), rows.std(0, correction=0)
    direction = torch.randn(rows.shape[1], generator=generator, dtype=rows.dtype) / spread.where(spread > 0, 1)
    order = ((rows - rows.mean(0)) @ direction).argsort()
    return rows[order[torch.randperm(len(rows), generator=generator)]]


def dealt(rows: Tensor, candidates: int, effort: float = 1.0) -> Tensor:
    """Whole games of `candidates` rows each, from shuffles of `rows` [N, D]. Every row plays in some game."""
    if len(rows) < candidates:
        raise InputError(
            f"{pluralize(len(rows), 'row')} to score are too few for one game of {candidates:,} candidates"
        )
    generator, most = seeded_generator(0, "games"), effort * min(_SAMPLES, MOST_ENTRIES // rows.shape[1])
    orders = [
        torch.randperm(len(rows), generator=generator) for _ in range(min(max(int(most / len(rows)), 1), _MOST_DEALS))
    ]
    # The rows of the first game fill up the last one.
    return rows[torch.cat([torch.cat([order, order[: -len(rows) % candidates]]) for order in orders])]
