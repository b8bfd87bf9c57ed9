"""Figures, in the run's folder and in TensorBoard."""

from pathlib import Path
from typing import Any

from lightning.pytorch import Trainer
from matplotlib.figure import Figure

from vcc_lightning._utils.files import save_png
from vcc_lightning.agents.base import eval_mode
from vcc_lightning.agents.messages import MessageChannel
from vcc_lightning.callbacks.base import FolderCallback, exact_reference
from vcc_lightning.callbacks.logging import log_picture
from vcc_lightning.callbacks.summary import channel_scores
from vcc_lightning.datamodules.hypotheses import numbered_coordinates
from vcc_lightning.evaluation.code_figure import code_figure
from vcc_lightning.evaluation.heat_maps import plan_maps
from vcc_lightning.evaluation.message_figure import classes_figure, message_figure
from vcc_lightning.evaluation.vector_figure import meanings_figure, vector_figure
from vcc_lightning.metrics import lexicon_metrics
from vcc_lightning.modules.lexicon import LexiconModule

FIGURE_FILE, PLANS_FIGURE = "code.png", "plans.png"
_DRAWN_POINTS = 3_000


class CodeFigure(FolderCallback):
    """Draws what the agents have agreed on beside the exact references, when the fit ends.

    For points it is code.png: the teacher's choices, the learner's Gaussians and the use of each datum. With vectors
    it shows what the learner recovers, its samples, f_T against μ, and each dimension's rate. With messages it
    shows which position tells about which attribute. For a lexicon it is plans.png: the first member's plans and the
    exact ones. A TensorBoardLogger gets the picture too.

    Args:
        dirpath: Where to write. By default, the Trainer's `log_dir`.

    Examples:
        >>> figure = vcc.CodeFigure(dirpath="figures")
        >>> Trainer(max_steps=200, callbacks=[figure]).fit(vcc.LexiconModule(), vcc.LexiconDataModule(size=3))
        >>> figure.path.as_posix()
        'figures/plans.png'
    """

    path: Path

    def on_fit_end(self, trainer: Trainer, module: Any) -> None:
        draw, name = (_plans, PLANS_FIGURE) if isinstance(module, LexiconModule) else (_code, FIGURE_FILE)
        self.path = self.folder / name
        module.ranks.run_on_rank_zero(lambda: record_figure(draw(module), self.path, trainer))


def record_figure(figure: Figure, path: Path, trainer: Trainer) -> None:
    """Save `figure` at `path`, and log it to TensorBoard."""
    save_png(figure, path)
    log_picture(trainer, path)


def _code(module: Any) -> Figure:
    source, scores = module.source, channel_scores(module)
    names = source.coordinates or numbered_coordinates(source.dimension)
    channel, hypotheses = module.channel, source.sample(_DRAWN_POINTS, "figure")
    with eval_mode(channel):
        if isinstance(channel, MessageChannel):
            return message_figure(channel, hypotheses, names, module.attribute_values, scores)
        if module.has_symbols and module.attribute_values:
            return classes_figure(channel, names, module.attribute_values, scores)
        if not module.has_symbols:
            return vector_figure(channel, hypotheses, names, scores)
        if len(channel.shape) > 1 or module.representation.likelihood != "gaussian":
            return meanings_figure(channel, hypotheses, scores)
        return code_figure(channel, hypotheses, names, scores)


def _plans(module: LexiconModule) -> Figure:
    """Draw the first member's plans. Only rank 0 has that member."""
    ensemble, reference = module.ensemble, exact_reference(module)
    log_probs = [log_prob[:1] for log_prob in ensemble.log_probs()]
    plans = ensemble.plans(*log_probs)
    values = lexicon_metrics(ensemble, *log_probs) | reference.distances(plans, slice(1))
    title = f"member {next(iter(reference.members))}: " if module.member_count > 1 else ""
    title += ", ".join(f"{name} {values[name][0]:z.2g}" for name in ("l1_to_exact", "plan_gap", "cc") if name in values)
    trained, exact = ([module.data.labelled(plan[0]) for plan in both] for both in (plans, reference.exact_plans))
    return plan_maps(trained, exact, title)
