"""Figures, in the run's folder and in TensorBoard."""

from pathlib import Path
from typing import Any

from lightning.pytorch import Trainer
from matplotlib.figure import Figure

from vcc_lightning.agents.base import evaluating
from vcc_lightning.callbacks.base import FolderCallback, comparison_of
from vcc_lightning.callbacks.summary import pair_scores
from vcc_lightning.callbacks.tensorboard import log_picture
from vcc_lightning.datamodules.hypotheses import numbered_coordinates
from vcc_lightning.modules.communication import CommunicationModule
from vcc_lightning.modules.lexicon import LexiconModule
from vcc_lightning.reports.figures import code_figure
from vcc_lightning.reports.heat_maps import plan_maps
from vcc_lightning.reports.saving import save_png

FIGURE_FILE, PLANS_FIGURE = "code.png", "plans.png"
_DRAWN_POINTS = 3_000


class CodeFigure(FolderCallback):
    """Draws what the agents have agreed on beside the exact references, when the fit ends.

    For points it is code.png: the teacher's choices, the learner's Gaussians and the use of each datum. For a lexicon
    it is plans.png: the first member's plans and the exact ones. A TensorBoardLogger gets the picture too.

    Args:
        dirpath: Where to write. By default, the Trainer's `log_dir`.
    """

    path: Path

    def on_fit_end(self, trainer: Trainer, module: Any) -> None:
        draw, name = (_plans, PLANS_FIGURE) if isinstance(module, LexiconModule) else (_code, FIGURE_FILE)
        self.path = self.folder / name
        module.ranks.by_first(lambda: record_figure(draw(module), self.path, trainer))


def record_figure(figure: Figure, path: Path, trainer: Trainer) -> None:
    save_png(figure, path)
    log_picture(trainer, path)


def _code(module: CommunicationModule) -> Figure:
    source, scores = module.source, pair_scores(module)
    names = source.coordinates or numbered_coordinates(source.dimension)
    with evaluating(module.pair):
        return code_figure(module.pair, source.sample(_DRAWN_POINTS, "figure"), names, scores)


def _plans(module: LexiconModule) -> Figure:
    """On the first rank, which has the first member."""
    ensemble, comparison = module.ensemble, comparison_of(module)
    tables = [table[:1] for table in ensemble.tables()]
    plans = ensemble.plans(*tables)
    values = ensemble.metrics(*tables) | comparison.distances(plans, slice(1))
    title = f"member {next(iter(comparison.members))}: " if module.member_count > 1 else ""
    title += ", ".join(f"{name} {values[name][0]:z.2g}" for name in ("l1_to_exact", "plan_gap", "cc") if name in values)
    trained, exact = ([module.data.labelled(plan[0]) for plan in both] for both in (plans, comparison.exact_plans))
    return plan_maps(trained, exact, title)
