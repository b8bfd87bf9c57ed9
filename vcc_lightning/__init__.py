"""Cooperative communication between a teacher and a learner.

The names in `__all__` are the public interface. Each is imported on first use, so that importing the
package loads neither torch nor Lightning.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from vcc_lightning.agents import (
        CategoricalLearner,
        ConvLearner,
        ConvTeacher,
        GaussianLearner,
        GRULearner,
        GRUTeacher,
        Learner,
        MixtureLearner,
        MLPLearner,
        MLPTeacher,
        Teacher,
    )
    from vcc_lightning.agents.likelihoods import Likelihood
    from vcc_lightning.calibration.api import calibrate
    from vcc_lightning.callbacks.annealing import Anneal
    from vcc_lightning.callbacks.checkpointing import SafeStop
    from vcc_lightning.callbacks.figures import CodeFigure
    from vcc_lightning.callbacks.plans import PerturbationMetrics, PlanDistance
    from vcc_lightning.callbacks.summary import Summary
    from vcc_lightning.channels import Channel, Messages, Symbols, Vectors
    from vcc_lightning.datamodules.lexicon import LexiconDataModule
    from vcc_lightning.datamodules.points import MixtureDataModule, PointsDataModule
    from vcc_lightning.exact.api import best_teacher, rsa, solve
    from vcc_lightning.exact.frontier import frontier
    from vcc_lightning.exact.teaching import teach
    from vcc_lightning.language import language_metrics
    from vcc_lightning.marginals import GaussianMixture, Marginal
    from vcc_lightning.modules.communication import CommunicationModule
    from vcc_lightning.modules.lexicon import LexiconModule
    from vcc_lightning.runs.api import fit, load

__version__ = "0.1.0"
__all__ = [
    "Anneal",
    "CategoricalLearner",
    "Channel",
    "CodeFigure",
    "CommunicationModule",
    "ConvLearner",
    "ConvTeacher",
    "GRULearner",
    "GRUTeacher",
    "GaussianLearner",
    "GaussianMixture",
    "Learner",
    "LexiconDataModule",
    "LexiconModule",
    "Likelihood",
    "MLPLearner",
    "MLPTeacher",
    "Marginal",
    "Messages",
    "MixtureDataModule",
    "MixtureLearner",
    "PerturbationMetrics",
    "PlanDistance",
    "PointsDataModule",
    "SafeStop",
    "Summary",
    "Symbols",
    "Teacher",
    "Vectors",
    "best_teacher",
    "calibrate",
    "fit",
    "frontier",
    "language_metrics",
    "load",
    "rsa",
    "solve",
    "teach",
]

_EXPORTS = {
    "agents": (
        "CategoricalLearner",
        "GaussianLearner",
        "Learner",
        "MixtureLearner",
        "MLPLearner",
        "MLPTeacher",
        "Teacher",
    ),
    "agents.convolutional": ("ConvLearner", "ConvTeacher"),
    "agents.recurrent": ("GRULearner", "GRUTeacher"),
    "agents.likelihoods": ("Likelihood",),
    "calibration.api": ("calibrate",),
    "callbacks.annealing": ("Anneal",),
    "callbacks.checkpointing": ("SafeStop",),
    "callbacks.figures": ("CodeFigure",),
    "callbacks.plans": ("PerturbationMetrics", "PlanDistance"),
    "callbacks.summary": ("Summary",),
    "channels": ("Channel", "Messages", "Symbols", "Vectors"),
    "datamodules.lexicon": ("LexiconDataModule",),
    "datamodules.points": ("MixtureDataModule", "PointsDataModule"),
    "exact.api": ("best_teacher", "rsa", "solve"),
    "exact.frontier": ("frontier",),
    "exact.teaching": ("teach",),
    "language": ("language_metrics",),
    "marginals": ("GaussianMixture", "Marginal"),
    "modules.communication": ("CommunicationModule",),
    "modules.lexicon": ("LexiconModule",),
    "runs.api": ("fit", "load"),
}


def __getattr__(name: str) -> Any:
    for module, names in _EXPORTS.items():
        if name in names:
            return getattr(import_module(f"{__name__}.{module}"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
