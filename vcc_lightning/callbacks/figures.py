"""Figures, in the run's folder and in TensorBoard."""

from typing import Any

from lightning.pytorch import Trainer
from matplotlib.figure import Figure

from vcc_lightning._utils.files import Target, save_png
from vcc_lightning.agents.base import eval_mode
from vcc_lightning.callbacks.base import FolderCallback, exact_reference
from vcc_lightning.callbacks.logging import log_picture
from vcc_lightning.callbacks.summary import channel_scores
from vcc_lightning.evaluation.choice import evaluator_for
from vcc_lightning.evaluation.heat_maps import plan_maps
from vcc_lightning.metrics import lexicon_metrics
from vcc_lightning.modules.communication import CommunicationModule
from vcc_lightning.modules.lexicon import LexiconModule

FIGURE_FILE, PLANS_FIGURE = "code.png", "plans.png"


class CodeFigure(FolderCallback):
    """Draws what the agents have agreed on beside the exact references, when the fit ends.

    For a CommunicationModule the file is code.png, and what it shows depends on the channel and the likelihood. For a
    lexicon it is plans.png: the first member's plans and the exact ones. A TensorBoardLogger gets the picture too.

    Args:
        dirpath: Where to write. By default, the Trainer's `log_dir`.

    Examples:
        >>> figure = vcc.CodeFigure(dirpath="figures")
        >>> Trainer(max_steps=200, callbacks=[figure]).fit(vcc.LexiconModule(), vcc.LexiconDataModule(size=3))
        >>> figure.path.as_posix()
        'figures/plans.png'
    """

    path: Any  # a Path, or a URL

    def on_fit_end(self, trainer: Trainer, module: CommunicationModule | LexiconModule) -> None:
        self.path = self.file(PLANS_FIGURE if module.is_on_lexicon else FIGURE_FILE)
        module.ranks.run_on_rank_zero(
            lambda: record_figure(
                _plans(module) if isinstance(module, LexiconModule) else _code(module), self.path, trainer
            )
        )


def record_figure(figure: Figure, path: Target, trainer: Trainer) -> None:
    """Save `figure` at `path`, and log it to TensorBoard."""
    save_png(figure, path)
    log_picture(trainer, path)


def _code(module: CommunicationModule) -> Figure:
    with eval_mode(module):
        return evaluator_for(module).figure(channel_scores(module))


def _plans(module: LexiconModule) -> Figure:
    """Draw the first member's plans. Only rank 0 has that member."""
    ensemble, reference = module.ensemble, exact_reference(module)
    log_probs = [log_prob[:1] for log_prob in ensemble.log_probs()]
    plans = ensemble.plans(*log_probs)
    values = lexicon_metrics(ensemble, *log_probs) | reference.distances(plans, slice(1))
    title = f"member {next(iter(reference.members))}: " if module.members.total > 1 else ""
    title += ", ".join(f"{name} {values[name][0]:z.2g}" for name in ("l1_to_exact", "plan_gap", "cc") if name in values)
    trained, exact = ([module.source.labelled(plan[0]) for plan in both] for both in (plans, reference.exact_plans))
    return plan_maps(trained, exact, title)
