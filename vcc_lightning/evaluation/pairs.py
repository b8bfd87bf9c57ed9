"""Every teacher with every learner: the scores of a pair, and the evaluator for a population."""

from collections.abc import Iterator
from functools import cached_property
from itertools import combinations
from typing import Any

import numpy as np
import pandas as pd
import torch
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.patches import Rectangle
from torch.nn.functional import cosine_similarity

from vcc_lightning._utils.seeding import seeded_generator
from vcc_lightning.agents.base import eval_mode
from vcc_lightning.channels.base import Channel
from vcc_lightning.evaluation.base import Evaluator, Summary, extra_lines
from vcc_lightning.metrics import hits
from vcc_lightning.modules.pairs import channel_of
from vcc_lightning.scoring import Scores, mean_scores, score_rows
from vcc_lightning.tables.images import Hypotheses, as_rows, row_batches, some_of

_MOST_NUMBERED, _AGREEMENT_ROWS = 12, 2_000
# Beyond so many pairs, each gets a quick score.
_MANY_PAIRS = 16
TASK_SCORES = ("accuracy", "exact_match", "success")


@torch.no_grad()
def pair_scores(channel: Channel, rows: Hypotheses, *args: Any, **options: Any) -> Scores:
    """The `score_rows` of the channel's pair, and for attributes the share of `rows` that it gets exactly right."""
    scores, generator = score_rows(channel, channel.objective, rows, *args, **options), seeded_generator(0, "matches")
    if "success" in scores.values and "accuracy" not in scores.values:
        with eval_mode(channel):
            matches = torch.cat(
                [hits(channel, batch, generator) for batch in row_batches(some_of(rows, channel.affordable(len(rows))))]
            )
        scores.values["exact_match"] = float(matches.double().mean())
    return scores


def draw_matrix(axes: Axes, values: np.ndarray, shades: np.ndarray, first: int, **style: Any) -> Any:
    """Draw a teacher in each row and a learner in each column, counted from `first`. `shades` give the colours."""
    image: Any = axes.imshow(shades, aspect="auto", **style)
    axes.set_xticks(range(values.shape[1]), map(str, range(first, first + values.shape[1])), fontsize=9)
    axes.set_xlabel("learner")
    for (row, column), value in np.ndenumerate(values) if max(values.shape) <= _MOST_NUMBERED else ():
        is_dark = np.isfinite(value) and image.norm(shades[row, column]) > 0.65
        text = f"{value:z.3f}" if abs(value) < 100 else f"{value:.3g}" if value >= 1e5 else f"{value:.0f}"
        axes.text(column, row, text, ha="center", va="center", color="white" if is_dark else "black", fontsize=9)
    return image


class PopulationEvaluator(Evaluator):
    """Its metrics are means over the pairs that meet. Those of the other pairs have the prefix `unmet_`."""

    most_training_rows = 2_000

    def _scores_of(self, pairs: list[tuple[int, int]], points: Hypotheses) -> list[Scores]:
        is_quick = len(self.module.population.all_pairs) > _MANY_PAIRS or points is not self.points
        return [
            pair_scores(channel_of(self.module, *pair), points, self.source.marginal, is_quick=is_quick)
            for pair in pairs
        ]

    @cached_property
    def by_pair(self) -> dict[tuple[int, int], Scores]:
        pairs = self.module.population.all_pairs
        return dict(zip(pairs, self._scores_of(pairs, self.points), strict=True))

    def score(self, points: Hypotheses) -> Scores:
        meetings = self.module.population.meetings
        is_scored = points is self.points
        return mean_scores(
            [self.by_pair[pair] for pair in meetings] if is_scored else self._scores_of(meetings, points)
        )

    def references(self, trained: Summary) -> dict[str, Any]:
        meetings = self.module.population.meetings
        pairs = [
            {"teacher": pair[0], "learner": pair[1], "met": pair in meetings} | scores.values
            for pair, scores in self.by_pair.items()
        ]
        unmet = pd.DataFrame(pairs).query("not met").filter(["loss", *TASK_SCORES]).mean().dropna()
        return unmet.add_prefix("unmet_").to_dict() | {"teacher_agreement": self._agreement(), "pairs": pairs}

    def _agreement(self) -> float | None:
        """The share of symbols on which two teachers' likeliest data agree, or for vectors the cosine between them."""
        rows = as_rows(some_of(self.points, self.channel.affordable(_AGREEMENT_ROWS)))
        with eval_mode(self.module):
            data = [
                channel_of(self.module, own, 0).likeliest_data(rows) for own in range(self.module.population.teachers)
            ]
        alike = cosine_similarity if self.channel.is_continuous else torch.eq
        return float(np.mean([alike(*two).double().mean() for two in combinations(data, 2)])) if data[1:] else None

    def table(self, summary: Summary) -> str:
        groups = [TASK_SCORES[:2], [f"unmet_{name}" for name in ("loss", *TASK_SCORES)], ["teacher_agreement"]]
        return "\n".join([super().table(summary), *extra_lines(summary, groups)])

    def findings(self, summary: Summary) -> Iterator[str]:
        population = self.module.population
        yield (
            f"These are means over the {len(population.meetings):,} pairs that met, of {len(population.all_pairs):,}. "
            "pairs.csv has every pair, and language.csv is teacher 0's."
        )
        yield from super().findings(summary)

    def tables(self, summary: Summary) -> dict[str, pd.DataFrame]:
        return super().tables(summary) | {"pairs.csv": pd.DataFrame(summary["pairs"])}

    def figure(self, summary: Summary) -> Figure:
        pairs = pd.DataFrame(summary["pairs"])
        names = ["loss", *[name for name in TASK_SCORES if name in pairs][:1]]
        side = float(np.clip(0.62 * (pairs[["teacher", "learner"]].max(axis=None) + 1), 3.4, 8))
        figure = Figure(figsize=(len(names) * (side + 1.2), side + 1), dpi=120, layout="constrained")
        for axes, name in zip(figure.subplots(1, len(names), squeeze=False)[0], names, strict=True):
            values = pairs.pivot(index="teacher", columns="learner", values=name).to_numpy()
            style = {"cmap": "YlOrRd"} if name == "loss" else {"cmap": "Blues", "vmin": 0, "vmax": 1}
            figure.colorbar(draw_matrix(axes, values, values, 0, **style))
            axes.set(title=name.replace("_", " "), ylabel="teacher", yticks=range(len(values)))
            for teacher, learner in pairs.loc[~pairs["met"], ["teacher", "learner"]].to_numpy():
                axes.add_patch(
                    Rectangle((learner - 0.46, teacher - 0.46), 0.92, 0.92, fill=False, ec="limegreen", lw=3)
                )
        marked = "" if pairs["met"].all() else ". Pairs in a green frame never met"
        figure.suptitle(f"On {summary['scored_points']:,} {summary['scored_on']}{marked}")
        return figure
