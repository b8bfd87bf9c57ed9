"""Cooperative communication between a teacher and a learner.

The names in `__all__` are the public interface. Each is imported on first use, so that importing the
package loads neither torch nor Lightning.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from vcc_lightning.agents import CategoricalLearner, GaussianLearner, Learner, MixtureLearner, MLPTeacher, Teacher
    from vcc_lightning.calibration.api import calibrate
    from vcc_lightning.callbacks.annealing import Anneal
    from vcc_lightning.callbacks.figures import CodeFigure
    from vcc_lightning.callbacks.plans import PerturbationMetrics, PlanDistance
    from vcc_lightning.callbacks.stopping import SafeStop
    from vcc_lightning.callbacks.summary import Summary
    from vcc_lightning.datamodules.lexicon import LexiconDataModule
    from vcc_lightning.datamodules.mixture import MixtureDataModule
    from vcc_lightning.datamodules.points import PointsDataModule
    from vcc_lightning.marginals import GaussianMixture, Marginal
    from vcc_lightning.modules.communication import CommunicationModule
    from vcc_lightning.modules.lexicon import LexiconModule
    from vcc_lightning.runs.api import fit, load
    from vcc_lightning.solver.api import best_teacher, rsa, solve

__version__ = "0.1.0"
__all__ = [
    "Anneal",
    "CategoricalLearner",
    "CodeFigure",
    "CommunicationModule",
    "GaussianLearner",
    "GaussianMixture",
    "Learner",
    "LexiconDataModule",
    "LexiconModule",
    "MLPTeacher",
    "Marginal",
    "MixtureDataModule",
    "MixtureLearner",
    "PerturbationMetrics",
    "PlanDistance",
    "PointsDataModule",
    "SafeStop",
    "Summary",
    "Teacher",
    "best_teacher",
    "calibrate",
    "fit",
    "load",
    "rsa",
    "solve",
]

_HOMES = {
    "CategoricalLearner": "agents",
    "GaussianLearner": "agents",
    "Learner": "agents",
    "MLPTeacher": "agents",
    "MixtureLearner": "agents",
    "Teacher": "agents",
    "calibrate": "calibration.api",
    "GaussianMixture": "marginals",
    "Marginal": "marginals",
    "CommunicationModule": "modules.communication",
    "LexiconModule": "modules.lexicon",
    "LexiconDataModule": "datamodules.lexicon",
    "MixtureDataModule": "datamodules.mixture",
    "PointsDataModule": "datamodules.points",
    "Anneal": "callbacks.annealing",
    "CodeFigure": "callbacks.figures",
    "PerturbationMetrics": "callbacks.plans",
    "PlanDistance": "callbacks.plans",
    "SafeStop": "callbacks.stopping",
    "Summary": "callbacks.summary",
    "fit": "runs.api",
    "load": "runs.api",
    "best_teacher": "solver.api",
    "rsa": "solver.api",
    "solve": "solver.api",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
