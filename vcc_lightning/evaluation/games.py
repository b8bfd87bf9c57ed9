"""The evaluator for referential games: dealing the games, the bounds that no agents can beat, and the figure."""

import math
from collections.abc import Iterator
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd
import torch
from matplotlib.figure import Figure
from scipy.stats import binom

from vcc_lightning._utils.seeding import seeded_generator
from vcc_lightning._utils.terminal import format_table
from vcc_lightning.evaluation.base import Evaluator, Summary
from vcc_lightning.evaluation.game_figure import game_figure
from vcc_lightning.evaluation.messages import language_summary, language_table
from vcc_lightning.metrics import format_metrics, hits
from vcc_lightning.tables.images import Hypotheses, as_rows, row_batches

# Rows are dealt again, into other games, until there have been so many targets, numbers or deals.
_MOST_TARGETS, _MOST_ENTRIES, _MOST_DEALS = 100_000, 10_000_000, 20
_NAMES = ("accuracy", "success", "distortion")


def dealt(points: Hypotheses, candidates: int, seed: int) -> Hypotheses:
    """Whole games of `candidates` rows each, from seeded shuffles of `points`. A game has no row twice."""
    generator, entries = seeded_generator(seed, "games"), math.prod(points[:1].shape[-3:])
    most = max(min(_MOST_TARGETS, _MOST_ENTRIES // entries), candidates)
    each = min(len(points), most) // candidates * candidates
    deals = range(min(max(most // len(points), 1), _MOST_DEALS))
    return points[torch.cat([torch.randperm(len(points), generator=generator)[:each] for _ in deals])]


def game_bounds(log_count: float, candidates: int) -> tuple[float, float]:
    """The highest accuracy and the least distortion that any agents with exp(`log_count`) data can expect.

    Both come from an even, deterministic split of ν, under which the target's datum fits 1 + Y candidates.
    """
    chance, others = math.exp(-min(log_count, 700)), np.arange(candidates)
    weights = binom.pmf(others, candidates - 1, chance)
    return float(weights @ (1 / (1 + others))), float(weights @ np.log1p(others))


class GameEvaluator(Evaluator):
    @cached_property
    def points(self) -> Hypotheses:
        return self.training_points(self.source.scoring_points)

    def training_points(self, rows: Hypotheses) -> Hypotheses:
        return dealt(rows, self.channel.likelihood.candidates, self.source.seed)

    def references(self, trained: Summary) -> dict[str, Any]:
        channel, candidates = self.channel, self.channel.likelihood.candidates
        accuracy, distortion = game_bounds(math.log(channel.count), candidates)
        accuracy_bound = None if channel.is_continuous else accuracy
        values = {
            "candidates": candidates,
            "games": len(self.points) // candidates,
            "accuracy_bound": accuracy_bound,
            "success_bound": accuracy_bound,
            "distortion_bound": max(distortion, math.log(candidates) - trained["mutual_information"]),
        }
        return values | self._standard_errors() | (language_summary(self) if channel.length else {})

    def table(self, summary: Summary) -> str:
        heading = "In {games:,} games of {candidates:,}, on {scored_points:,} {scored_on}:".format_map(summary)
        trained = [f"{summary[name]:z.4f} ± {summary[f'{name}_standard_error']:.4f}" for name in _NAMES]
        bounds = ["" if summary[f"{name}_bound"] is None else f"{summary[f'{name}_bound']:z.4f}" for name in _NAMES]
        chance = [f"{1 / summary['candidates']:.4f}"] * 2 + [f"{math.log(summary['candidates']):.4f}"]
        rows = {"trained teacher and learner": trained, "bound for any agents": bounds, "chance": chance}
        table = format_table([[heading, *_NAMES], *([f"  {label}", *cells] for label, cells in rows.items())])
        others = format_metrics({**summary, "success": None, "distortion": None})
        return f"{table}\n  loss {summary['loss']:z.4f}, {others}"

    def findings(self, summary: Summary) -> Iterator[str]:
        if summary["scored_on"].startswith("rows"):
            yield "These are the training rows, which agents can learn by heart: the bounds hold for held-out rows."
        else:
            yield "The bounds hold in expectation, so a score may pass one by its standard error."
        if self.draws(self.points):
            yield "These scores draw the data, so marginal_kl is a lower bound and mutual_information an upper one."
        rows = as_rows(self.points[: summary["candidates"]])[:, : self.channel.dimension]
        if (repeats := len(rows) - len(rows.unique(dim=0))) > 0:
            yield (
                f"Candidates repeat: {repeats:,} of the first game's {len(rows):,} are copies of others. A copy of the "
                "target shares its chance, so no agents can reach the bounds."
            )
        yield from super().findings(summary)

    def figure(self, summary: Summary) -> Figure:
        size = self.channel.likelihood.candidates
        hypotheses = as_rows(self.points[: max(512 // size, 1) * size])
        return game_figure(self.channel, hypotheses, self.coordinates, self.module.attribute_values, summary)

    def tables(self) -> dict[str, pd.DataFrame]:
        return language_table(self) if self.channel.length else {}

    def _standard_errors(self) -> dict[str, float]:
        """How much each score would vary with other rows. Dealing the same rows again does not make that smaller."""
        channel, generator, values = self.channel, seeded_generator(self.source.seed, "errors"), []
        rows = min(len(self.points), len(self.source.scoring_points))
        for batch in row_batches(channel.whole_games(self.points[:rows]), channel.likelihood.candidates):
            for part in channel.in_parts(batch, 1):
                noise = channel.noise(len(part), 1, generator)
                log_learner = channel.log_learner_of(part, channel.transmit(channel.draw(part, noise), noise))[0]
                values.append(torch.stack([hits(channel, part, generator), log_learner.exp(), -log_learner]))
        errors = torch.cat(values, 1).double().std(1) / math.sqrt(rows)
        return {f"{name}_standard_error": error for name, error in zip(_NAMES, errors.tolist(), strict=True)}
