"""The evaluator for referential games: the bounds that no agents can beat, the table and the figure."""

import math
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from matplotlib.figure import Figure
from scipy.stats import binom
from torch import Tensor

from vcc_lightning._utils.seeding import seeded_generator
from vcc_lightning._utils.terminal import format_table
from vcc_lightning.channels.messages import Messages
from vcc_lightning.evaluation.base import Evaluator, Summary, bounds_in_words, extra_lines, shown
from vcc_lightning.evaluation.best_teacher import best_teacher_notes, estimated_best_teacher
from vcc_lightning.evaluation.game_figure import game_figure
from vcc_lightning.metrics import format_metrics
from vcc_lightning.tables.images import Hypotheses, as_rows, some_of

_SHOWN_ROWS = 512
_NAMES = ("accuracy", "success", "distortion")


def game_bounds(log_count: float, candidates: int) -> tuple[float, float]:
    """The highest accuracy and the least distortion that any agents with exp(`log_count`) data can expect.

    Both come from an even, deterministic split of ν, under which the target's datum fits 1 + Y candidates.
    """
    chance, others = math.exp(-min(log_count, 700)), np.arange(candidates)
    weights = binom.pmf(others, candidates - 1, chance)
    return float(weights @ (1 / (1 + others))), float(weights @ np.log1p(others))


class GameEvaluator(Evaluator):
    def references(self, trained: Summary) -> dict[str, Any]:
        channel, likelihood = self.channel, self.channel.likelihood
        candidates = likelihood.candidates + likelihood.distractors
        accuracy, distortion = game_bounds(math.log(channel.count), candidates)
        accuracy_bound = None if channel.is_continuous else accuracy
        values = {
            "candidates": candidates,
            "games": self.scored.targets // likelihood.candidates,
            "accuracy_bound": accuracy_bound,
            "success_bound": accuracy_bound,
            "distortion_bound": max(distortion, math.log(candidates) - channel.capacity),
            **{name: trained.get(name) for name in _NAMES},
            **{f"{name}_standard_error": self.scored.standard_errors.get(name) for name in _NAMES},
        }
        if likelihood.distractors:
            # The bounds are for rivals that are drawn at random.
            values |= dict.fromkeys(f"{name}_bound" for name in _NAMES)
        if isinstance(channel, Messages):
            errors = {"loss_standard_error": self.scored.standard_errors["loss"]}
            values |= estimated_best_teacher(channel, self.points, {**trained, **errors})
        return values

    def table(self, summary: Summary) -> str:
        heading = "In {games:,} games of {candidates:,}, on {scored_points:,} {scored_on}:".format_map(summary)
        trained, bounds = ([shown(summary, name + suffix) for name in _NAMES] for suffix in ("", "_bound"))
        chance = [f"{1 / summary['candidates']:.4f}"] * 2 + [f"{math.log(summary['candidates']):.4f}"]
        rows = {"trained teacher and learner": trained, "bound for any agents": bounds, "chance": chance}
        table = format_table(
            [[heading, *_NAMES], *([f"  {label}", *cells] for label, cells in rows.items() if any(cells))]
        )
        others = format_metrics({**summary, "success": None, "distortion": None})
        extras = [*extra_lines(summary, [["best_teacher_loss"]]), *extra_lines(summary)]
        return "\n".join([table, f"  loss {summary['loss']:z.4f}, {others}", *extras])

    def findings(self, summary: Summary) -> Iterator[str]:
        if self.channel.likelihood.distractors:
            yield "Each row played against its own distractors, so no bounds are known."
        elif summary["scored_on"].startswith("rows"):
            yield "These are the training rows, which agents can learn by heart: the bounds hold for held-out rows."
        else:
            yield "The bounds hold in expectation, so a score may pass one by its standard error."
        if not self.channel.scores_exactly:
            yield f"These scores draw the data.{bounds_in_words(summary)}"
        if isinstance(self.channel, Messages):
            yield from best_teacher_notes(self.channel, summary)
        if summary["accuracy"] is None:
            yield "The channel has a forward of its own and no transition_matrix, so accuracy and success are unknown."
        rows = self._some_games()[: self.channel.likelihood.candidates, : self.channel.dimension]
        if (repeats := len(rows) - len(rows.unique(dim=0))) > 0:
            yield (
                f"Candidates repeat: {repeats:,} of the first game's {len(rows):,} are copies of others. A copy of the "
                "target shares its chance, so no agents can reach the bounds."
            )
        yield from super().findings(summary)

    def figure(self, summary: Summary) -> Figure:
        return game_figure(self.channel, self._some_games(), self.coordinates, self.module.attribute_values, summary)

    def _some_games(self) -> Tensor:
        """Rows [N, D] in random order, for at least one game."""
        order = torch.randperm(len(self.points), generator=seeded_generator(0, "games"))
        return as_rows(
            self.points[order[: self.channel.affordable(max(_SHOWN_ROWS, self.channel.likelihood.candidates))]]
        )

    def training_points(self, rows: Hypotheses) -> Hypotheses:
        return some_of(rows, max(int(self.most_training_rows), 2 * self.channel.likelihood.candidates))
